//! Schedules that random choice rarely finds. Each ends as every run does: the cluster is
//! healed, every replica is read whole, and the checkers must find nothing.

use asof_jepsen::{
    check::Anomaly,
    history::Step,
    schedule::{self, Action::*, Cut},
    sim::{Simulation, Trap, simulate},
};

use crate::{Told, cast, exact_end, links_of, passes, three_nodes, times};

const DOUBTS: &str = "recovery: torn tails held in doubt";

/// Neither node takes a write or calls its end exact, however long they are left.
fn stay_frozen(sim: &mut Simulation, nodes: [u32; 2]) -> Told {
    sim.act([Hold(5000)])?;
    for node in nodes {
        assert!(matches!(sim.append(node, 0, 1500)?, (_, Step::Fail { .. })));
        assert!(matches!(sim.end(node, 0)?, Step::Fail { .. }));
    }
    Ok(())
}

#[test]
fn a_new_majority_has_what_its_one_old_member_synced() {
    passes(three_nodes(1), |sim| {
        let [a, b, c] = cast(sim)?;
        sim.act([Cut(Cut::Refuse, links_of(c)), Pause(vec![c])])?;
        sim.commit(a, 0)?;
        sim.cut_power_now(&[b], 0.0)?;
        sim.act([Pause(vec![a]), HealNetwork, Cut(Cut::Refuse, links_of(a))])?;
        sim.act([Start(vec![b]), Resume(vec![c]), ExpectCommits])
    });
}

#[test]
fn a_wiped_node_and_a_stale_one_stay_frozen_until_the_third_returns() {
    passes(three_nodes(2), |sim| {
        let [a, b, c] = cast(sim)?;
        sim.act([Stop(c)])?;
        sim.commit(a, 0)?;
        sim.act([Stop(a), Kill(vec![b]), Wipe(b), Start(vec![b, c])])?;
        stay_frozen(sim, [b, c])
    });
}

#[test]
fn a_cluster_whose_last_write_is_torn_on_every_node_restarts_unaided() {
    let outcome = passes(three_nodes(3), |sim| {
        let nodes @ [a, ..] = cast(sim)?;
        let end = exact_end(sim, a)?;
        sim.act([Hold(500)])?;
        nodes.iter().for_each(|&node| sim.set_trap(node, Some(Trap::Kill(1))));
        let (value, _) = sim.append(a, 0, 500)?;
        nodes.iter().try_for_each(|&node| sim.expect_exit(node))?;
        // Each node wrote the frame and did not sync it. All of it lands but the record's sector.
        sim.cut_power_now(&nodes, 1.0)?;
        assert!(nodes.iter().all(|&node| sim.rot(node, value)));
        sim.act([Start(nodes.into()), ExpectHealth])?;
        assert_eq!(exact_end(sim, a)?, end);
        Ok(())
    });
    assert_eq!(times(&outcome, DOUBTS), 3);
}

#[test]
fn power_cuts_in_the_middle_of_writing_lose_nothing() {
    let mut setup = three_nodes(4);
    (setup.pace_ms, setup.store.direct_threshold_bytes) = (15, 8 << 10);
    let outcome = passes(setup, |sim| {
        (0..20).try_for_each(|_| {
            let nodes = sim.nodes();
            nodes.iter().for_each(|&node| sim.set_trap(node, Some(Trap::Kill(1))));
            sim.act([Hold(40)])?;
            sim.cut_power_now(&nodes, 0.6)?;
            sim.act([Start(nodes), ExpectCommits])
        })
    });
    assert!(times(&outcome, DOUBTS) > 0);
}

#[test]
fn an_acknowledged_last_write_that_rots_is_not_taken_for_a_torn_one() {
    let outcome = passes(three_nodes(5), |sim| {
        let [a, b, c] = cast(sim)?;
        sim.act([Stop(c), Hold(500)])?;
        let value = sim.commit(a, 0)?;
        // The mark that says the frame was synced is itself unsynced, and goes.
        sim.cut_power_now(&[a, b], 0.0)?;
        assert!(sim.rot(b, value));
        sim.act([Start(vec![b, c])])?;
        stay_frozen(sim, [b, c])
    });
    assert_eq!(times(&outcome, DOUBTS), 1);
}

#[test]
fn a_failed_sync_stops_the_node_before_it_acknowledges() {
    let outcome = passes(three_nodes(6), |sim| {
        let [a, b, c] = cast(sim)?;
        sim.act([Stop(c), Hold(500)])?;
        sim.set_trap(b, Some(Trap::FailSync));
        assert!(matches!(sim.append(a, 0, 3000)?, (_, Step::Info { .. })));
        assert!(!sim.is_up(b));
        Ok(())
    });
    assert_eq!(times(&outcome, "disk: failed syncs that stopped a node"), 1);
}

#[test]
fn a_different_record_damaged_on_each_replica_loses_nothing() {
    let outcome = passes(three_nodes(7), |sim| {
        let nodes @ [a, ..] = cast(sim)?;
        let values = [sim.commit(a, 0)?, sim.commit(a, 0)?, sim.commit(a, 0)?];
        sim.act([Hold(500), Kill(nodes.into())])?;
        assert!(nodes.into_iter().zip(values).all(|(node, value)| sim.rot(node, value)));
        Ok(())
    });
    assert!(times(&outcome, "recovery: entries mended from peers") >= 3);
}

#[test]
fn a_record_damaged_on_every_replica_is_an_error_and_never_skipped() {
    let outcome = simulate(three_nodes(8), |sim| {
        let nodes @ [a, ..] = cast(sim)?;
        let offset = exact_end(sim, a)?;
        let value = sim.commit(a, 0)?;
        sim.commit(a, 0)?;
        sim.act([Hold(500)])?;
        sim.act(nodes.map(Stop))?;
        assert!(nodes.iter().all(|&node| sim.rot(node, value)));
        sim.act([Start(nodes.into()), Hold(1000)])?;
        for node in nodes {
            let outcome = sim.read(node, 0, offset, offset + 2)?;
            assert!(
                matches!(&outcome, Step::Fail { error, .. } if error.starts_with("Damaged")),
                "{outcome:?}"
            );
        }
        Ok(())
    });
    // With no intact copy left the partition stays frozen, and nothing else is wrong.
    let verdict = outcome.unwrap().verdict;
    assert!(verdict.counts.keys().eq(&[Anomaly::NoProgress]), "{verdict}");
}

#[test]
fn a_replica_that_is_behind_a_trim_or_wiped_gets_every_retained_record() {
    for is_wiped in [false, true] {
        passes(three_nodes(9), |sim| {
            let [a, _, c] = cast(sim)?;
            sim.act([Kill(vec![c])])?;
            (0..6).try_for_each(|_| sim.commit(a, 0).map(drop))?;
            sim.trim(a, 0, 3)?;
            sim.act(is_wiped.then_some(Wipe(c)))?;
            sim.act([Hold(500)])
        });
    }
}

#[test]
fn damage_that_a_read_stops_short_of_is_mended_unasked() {
    passes(three_nodes(10), |sim| {
        let [a, b, _] = cast(sim)?;
        let offset = exact_end(sim, a)?;
        sim.commit(a, 0)?;
        let value = sim.commit(a, 0)?;
        // A clean stop saves a checkpoint, so the restart reads neither entry.
        sim.act([Hold(500), Stop(b)])?;
        assert!(sim.rot(b, value));
        sim.act([Start(vec![b]), Hold(1000), ExpectHealth])?;
        assert_eq!(sim.mended(), 0);
        assert!(matches!(sim.read(b, 0, offset, offset + 1)?, Step::Ok(_)));
        sim.act([ExpectHealth])?;
        assert_eq!(sim.mended(), 1);
        Ok(())
    });
}

#[test]
fn a_move_to_one_node_survives_a_power_cut_there_at_every_step() {
    passes(three_nodes(12), |sim| {
        let [a, b, _] = cast(sim)?;
        for operations in 0..16 {
            sim.set_trap(a, Some(Trap::CutPower(operations)));
            sim.act([Order(b, schedule::Order::Gather(a)), Hold(1500)])?;
            sim.cut_power_now(&[a], 0.0)?;
            sim.act([Start(vec![a]), ExpectSettled(b)])?;
            sim.commit(a, 0)?;
            sim.act([Order(b, schedule::Order::Restore), ExpectSettled(b), ExpectHealth])?;
        }
        Ok(())
    });
}
