//! The checker of transactions catches each bug that is planted in them.

use asof_jepsen::{
    check::Anomaly, schedule::Action::Hold, sim::Simulation, workloads::Workload::Transactions,
};
use asof_raft::Bug;

use crate::{Told, workload_exposes};

/// The clients bring their own faults: they stall, vanish, and deliver requests late.
fn calm(sim: &mut Simulation) -> Told {
    sim.act([Hold(2500)])
}

#[test]
fn ignoring_aborts_is_an_aborted_read() {
    workload_exposes(Transactions, Bug::ServeAborted, Anomaly::AbortedRead, calm);
}

#[test]
fn serving_open_transactions_is_a_precommitted_read() {
    workload_exposes(Transactions, Bug::ServeUnstable, Anomaly::PrecommittedRead, calm);
}

#[test]
fn serving_open_transactions_lets_two_read_from_each_other() {
    workload_exposes(Transactions, Bug::ServeUnstable, Anomaly::Cycle, calm);
}

#[test]
fn a_late_end_that_is_obeyed_commits_part_of_the_next_transaction() {
    workload_exposes(Transactions, Bug::LateEndTxn, Anomaly::AbortedRead, calm);
}

#[test]
fn without_the_fence_a_zombie_commits() {
    workload_exposes(Transactions, Bug::CommitWhenFenced, Anomaly::Zombie, calm);
}

#[test]
fn a_marker_that_is_skipped_tears_a_transaction() {
    workload_exposes(Transactions, Bug::SkipMarker, Anomaly::TornTransaction, calm);
}

#[test]
fn the_offsets_of_an_aborted_transaction_are_stray() {
    workload_exposes(Transactions, Bug::CommitAbortedOffsets, Anomaly::StrayOffset, calm);
}

#[test]
fn a_late_write_that_is_not_verified_hangs() {
    workload_exposes(Transactions, Bug::UnverifiedTransaction, Anomaly::HungTransaction, calm);
}
