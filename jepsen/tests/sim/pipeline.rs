//! The pipeline's checker catches each bug that is planted in decisions, lineage and cuts.

use asof_jepsen::{
    check::Anomaly,
    schedule::{Action::*, Cut},
    sim::Simulation,
    workloads::Workload::Pipeline,
};
use asof_raft::Bug;

use crate::{Told, links_of, workload_exposes};

fn calm(sim: &mut Simulation) -> Told {
    sim.act([Hold(1500)])
}

/// Deliveries and their answers are held up or lost, as each node in turn is cut off.
fn cuts(sim: &mut Simulation) -> Told {
    (1..=3).try_for_each(|node| {
        sim.act([Cut(Cut::Stall, links_of(node)), Hold(1200), HealNetwork, Hold(300)])
    })
}

/// Connections are reset at random, some between a delivery and its answer.
fn resets(sim: &mut Simulation) -> Told {
    sim.act([Disrupt(0), Hold(4000)])
}

#[test]
fn a_window_that_starts_before_the_pointer_decides_an_input_twice() {
    workload_exposes(Pipeline, Bug::DecideAnyWindow, Anomaly::DecidedTwice, calm);
}

#[test]
fn a_window_that_starts_beyond_the_pointer_leaves_an_input_undecided() {
    workload_exposes(Pipeline, Bug::DecideAnyWindow, Anomaly::Undecided, calm);
}

#[test]
fn without_the_fence_a_zombie_decides() {
    workload_exposes(Pipeline, Bug::DecideWhenFenced, Anomaly::Zombie, calm);
}

#[test]
fn a_read_that_is_not_checked_is_an_uncommitted_input() {
    workload_exposes(Pipeline, Bug::DecideUncommitted, Anomaly::UncommittedInput, calm);
}

#[test]
fn a_refusal_after_the_commit_is_an_aborted_read() {
    workload_exposes(Pipeline, Bug::RefuseDecided, Anomaly::AbortedRead, calm);
}

#[test]
fn outputs_that_change_places_are_a_backward_send() {
    workload_exposes(Pipeline, Bug::ReorderOutputs, Anomaly::BackwardSend, calm);
}

#[test]
fn a_delivery_that_is_taken_again_duplicates_an_output() {
    workload_exposes(Pipeline, Bug::DeliverTwice, Anomaly::DuplicateOutput, resets);
}

#[test]
fn a_delivery_that_is_given_up_loses_an_output() {
    workload_exposes(Pipeline, Bug::DeliverOnce, Anomaly::LostOutput, cuts);
}

#[test]
fn a_window_that_is_recorded_wrongly_is_false_lineage() {
    workload_exposes(Pipeline, Bug::MisplacedLineage, Anomaly::FalseLineage, calm);
}

#[test]
fn a_cut_that_does_not_wait_for_delivery_is_stale() {
    workload_exposes(Pipeline, Bug::CutBeforeDelivery, Anomaly::StaleCut, calm);
}

#[test]
fn a_cut_that_is_not_raised_along_lineage_is_torn() {
    workload_exposes(Pipeline, Bug::CutWithoutInputs, Anomaly::TornCut, calm);
}

#[test]
fn a_cut_that_follows_the_end_is_unstable() {
    workload_exposes(Pipeline, Bug::CutMoves, Anomaly::UnstableCut, calm);
}
