//! The compaction workload: its planted bugs, and a replica that is left behind.

use asof_jepsen::{
    check::Anomaly,
    schedule::{Action::*, Cut},
    sim::Simulation,
    workloads::Workload,
};
use asof_raft::Bug;

use crate::{Told, links_of, passes, three_nodes, workload_exposes};

fn calm(sim: &mut Simulation) -> Told {
    sim.act([Hold(2500)])
}

#[test]
fn dropping_the_latest_record_of_a_key_loses_a_write() {
    workload_exposes(Workload::Compaction, Bug::CompactLatest, Anomaly::LostWrite, calm);
}

#[test]
fn dropping_a_tombstone_with_its_values_brings_one_back() {
    workload_exposes(Workload::Compaction, Bug::DropTombstoneEarly, Anomaly::Resurrected, calm);
}

#[test]
fn a_replica_that_is_cut_off_for_longer_than_tombstones_last_misleads_no_reader() {
    let mut setup = three_nodes(1);
    setup.workloads.0.push(Workload::Compaction);
    let outcome = passes(setup, |sim| {
        sim.act([Hold(1500), Cut(Cut::Stall, links_of(3)), Hold(8000), HealNetwork, Hold(7000)])
    });
    let expired = outcome.verdict.evidence.workloads["compaction: tombstones seen to expire"];
    assert!(expired > 0);
}
