//! Asof's promises, on real processes under real signals.
//!
//! One binary holds them all, since linking takes longer than most of the tests.

#[path = "../support/mod.rs"]
mod support;

mod bad_input;
mod compaction;
mod conditions;
mod cuts;
mod damage;
#[cfg(target_os = "linux")]
mod deposed;
mod failover;
mod frozen;
mod gate;
mod invariants;
#[cfg(target_os = "linux")]
mod memory;
#[cfg(target_os = "linux")]
mod namespaces;
mod placement;
mod rejoin;
mod retention;
mod serve;
mod tools;

use std::ops::Range;

use support::TestCluster;

/// Three nodes with a topic `t` of one partition that holds `history`.
#[track_caller]
fn cluster_with(history: &[impl AsRef<str>]) -> TestCluster {
    let mut cluster = TestCluster::start(3);
    cluster.asof("topic create t --timeout 30s").ok();
    assert_eq!(produce(&cluster, history), Vec::from_iter(0..history.len() as u64));
    cluster.heal();
    cluster
}

/// Sends lines to `t` through `asof produce`, and returns their offsets.
#[track_caller]
fn produce(cluster: &TestCluster, values: &[impl AsRef<str>]) -> Vec<u64> {
    let input: String = values.iter().map(|value| format!("{}\n", value.as_ref())).collect();
    let acknowledged = cluster.asof("produce t --json --timeout 30s").input(input).ok().json();
    acknowledged.iter().map(|line| line["offset"].as_u64().unwrap()).collect()
}

/// Asserts that each node's own replica of `t` holds `expected` and nothing more.
#[track_caller]
fn assert_everywhere(cluster: &TestCluster, expected: &[impl AsRef<str>]) {
    let expected: Vec<_> = expected.iter().map(AsRef::as_ref).collect();
    for id in cluster.ids() {
        assert_eq!(cluster.grpc(id).history("t", 0), expected, "node {id}");
    }
}

/// A distinct value for each number.
fn numbered(numbers: Range<u64>) -> Vec<String> {
    numbers.map(|number| format!("record-{number:06}")).collect()
}
