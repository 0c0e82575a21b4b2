//! The checkers catch each planted bug, and find nothing in the same story without it.

use asof_jepsen::{
    check::Anomaly,
    schedule::{Action::*, Cut},
    sim::{Simulation, simulate},
};
use asof_raft::Bug;

use crate::{Told, cast, exact_end, links_of, passes, three_nodes};

#[track_caller]
fn exposes(bug: Bug, anomaly: Anomaly, story: fn(&mut Simulation) -> Told) {
    for seed in 0..2 {
        let mut setup = three_nodes(seed);
        passes(setup.clone(), story);
        setup.bug = Some(bug);
        let verdict = simulate(setup, story).unwrap().verdict;
        assert!(verdict.has(anomaly), "seed {seed} shows no {anomaly}:\n{verdict}");
    }
}

#[test]
fn acknowledging_before_the_sync_loses_a_write() {
    exposes(Bug::AckBeforeSync, Anomaly::LostWrite, |sim| {
        let [a, b, c] = cast(sim)?;
        sim.act([Hold(500), HangDisk(a), HangDisk(b), HangDisk(c)])?;
        sim.append(a, 0, 500)?;
        sim.cut_power_now(&[a, b, c], 0.0)
    });
}

#[test]
fn serving_uncommitted_records_shows_two_at_one_offset() {
    exposes(Bug::ServeUncommitted, Anomaly::InconsistentOffsets, |sim| {
        let [a, b, c] = cast(sim)?;
        let end = exact_end(sim, a)?;
        sim.act([Hold(500), HangDisk(b), HangDisk(c)])?;
        sim.append(a, 0, 200)?;
        sim.read(a, 0, end, end + 1)?;
        sim.cut_power_now(&[a, b, c], 0.0)?;
        sim.act([ThawDisk(b), ThawDisk(c), Start(vec![b, c]), ExpectCommits])
    });
}

#[test]
fn an_end_without_a_quorum_check_is_stale() {
    exposes(Bug::StaleEnd, Anomaly::StaleEnd, |sim| {
        let [a, b, _] = cast(sim)?;
        sim.act([Cut(Cut::Stall, links_of(a))])?;
        sim.commit(b, 0)?;
        sim.end(a, 0).map(drop)
    });
}

#[test]
fn without_deduplication_a_retry_is_a_duplicate() {
    exposes(Bug::NoDeduplication, Anomaly::Duplicate, |sim| sim.act([Hold(3000)]));
}

#[test]
fn without_the_admission_check_an_outage_leaves_a_ghost() {
    exposes(Bug::NoAdmissionCheck, Anomaly::Ghost, |sim| {
        let [a, b, c] = cast(sim)?;
        sim.act([Pause(vec![b, c])])?;
        sim.append(a, 0, 200)?;
        sim.act([Hold(100), Resume(vec![b, c])])
    });
}

#[test]
fn voting_after_a_wipe_loses_a_write() {
    exposes(Bug::VoteAfterWipe, Anomaly::LostWrite, |sim| {
        let [a, b, c] = cast(sim)?;
        let end = exact_end(sim, a)?;
        sim.act([Hold(500), Kill(vec![c])])?;
        sim.commit(a, 0)?;
        sim.act([Kill(vec![a, b]), Wipe(b), Start(vec![b, c]), Hold(2000)])?;
        sim.append(c, 0, 1000)?;
        sim.read(c, 0, end, end + 1).map(drop)
    });
}
