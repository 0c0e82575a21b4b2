//! The Kafka door, on real processes, with the project's own codec as the client.
//!
//! A test that needs no faults is a story told on a cluster that it shares with others.

#[path = "../support/mod.rs"]
mod support;

mod admin;
mod bad_input;
mod client;
mod compaction;
mod conditions;
mod consumers;
mod faults;
mod groups;
mod import;
mod operations;
mod records;
mod transactions;

use client::Kafka;
use support::TestCluster;

type Story = fn(&TestCluster);

/// A healthy cluster whose nodes all have `flags`.
#[track_caller]
fn cluster_with(size: u32, flags: &[&str]) -> TestCluster {
    let mut cluster = TestCluster::planned(size);
    for node in cluster.nodes_mut() {
        node.spec.flags.extend(flags.iter().map(Into::into));
    }
    cluster.heal();
    cluster
}

/// A new connection to node `id`.
#[track_caller]
fn connect(cluster: &TestCluster, id: u32) -> Kafka {
    Kafka::connect(&cluster.node(id).spec.kafka_listen)
}

/// Tells each story, and fails at the end with the names of those that failed.
#[track_caller]
fn tell(cluster: &TestCluster, stories: &[(&str, Story)]) {
    let fails = |story: Story| {
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| story(cluster))).is_err()
    };
    let failed: Vec<_> = stories.iter().filter(|(_, story)| fails(*story)).map(|s| s.0).collect();
    assert!(failed.is_empty(), "failed: {failed:#?}");
}

/// [`tell`], naming each story after its function.
#[macro_export]
macro_rules! stories {
    ($cluster:expr, $($story:ident),* $(,)?) => {
        $crate::tell($cluster, &[$((stringify!($story), $story)),*])
    };
}
