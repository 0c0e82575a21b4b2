//! The simulator's tests: random seeds, planted bugs, and scripted stories.

mod compaction;
mod conditions;
mod pipeline;
mod planted;
mod seeds;
mod stories;
mod transactions;

use std::collections::BTreeSet;

use asof_jepsen::{
    check::Anomaly,
    history::{Reply, Step},
    schedule::Link,
    sim::{Outcome, Setup, Simulation, Violation, simulate},
    workloads::Workload,
};
use asof_raft::Bug;
use parking_lot::Mutex;

type Told = Result<(), Violation>;

/// Three nodes with one partition, on quick links.
fn three_nodes(seed: u64) -> Setup {
    let mut setup = Setup::new(seed);
    (setup.nodes, setup.replicas, setup.partitions) = (3, 3, 1);
    (setup.pace_ms, setup.network_latency_ms) = (40, 1);
    (setup.churns_topics, setup.trims, setup.forms_in_a_storm) = (false, false, false);
    setup.mirrors = false;
    setup.workloads.0.clear();
    setup
}

/// Runs a story that nothing may be found wrong with.
#[track_caller]
fn passes(setup: Setup, story: impl FnOnce(&mut Simulation) -> Told) -> Outcome {
    let seed = setup.seed;
    let outcome = simulate(setup, story).unwrap();
    assert!(outcome.verdict.passed(), "seed {seed}:\n{}", outcome.verdict);
    outcome
}

/// Runs a workload under a story until a seed shows the anomaly, and then runs that seed without
/// the bug. Its clients choose at random, so not every seed gives the bug its chance.
#[track_caller]
fn workload_exposes(
    workload: Workload,
    bug: Bug,
    anomaly: Anomaly,
    story: fn(&mut Simulation) -> Told,
) {
    /// The runs without a bug that some test has taken on.
    static CLEARED: Mutex<BTreeSet<(&str, u64, usize)>> = Mutex::new(BTreeSet::new());

    let mut found = Vec::new();
    for seed in 0..8 {
        let mut setup = three_nodes(seed);
        setup.workloads.0.push(workload);
        let mut buggy = setup.clone();
        buggy.bug = Some(bug);
        let verdict = simulate(buggy, story).unwrap().verdict;
        if verdict.has(anomaly) {
            if CLEARED.lock().insert((workload.name(), seed, story as usize)) {
                passes(setup, story);
            }
            return;
        }
        found.push(verdict.counts);
    }
    panic!("no seed shows {anomaly}, but only {found:?}");
}

/// Ends the background clients, and names three nodes, the leader first.
fn cast(sim: &mut Simulation) -> Result<[u32; 3], Violation> {
    sim.stop_clients();
    let leader = sim.leaders(1)?[0];
    sim.commit(leader, 0)?;
    Ok([leader, leader % 3 + 1, (leader + 1) % 3 + 1])
}

/// Every link to and from one of three nodes.
fn links_of(node: u32) -> Vec<Link> {
    (1..=3)
        .filter(|&other| other != node)
        .flat_map(|other| [(node, other), (other, node)])
        .collect()
}

fn exact_end(sim: &mut Simulation, node: u32) -> Result<u64, Violation> {
    match sim.end(node, 0)? {
        Step::Ok(Reply::End { end }) => Ok(end),
        other => panic!("node {node} gave no exact end: {other:?}"),
    }
}

fn times(outcome: &Outcome, what: &str) -> u64 {
    outcome.tally.get(what).copied().unwrap_or(0)
}
