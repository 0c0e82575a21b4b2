//! Transactions in a compacted topic.

use super::{Producer, committed};
use crate::{
    client::*,
    connect,
    support::{TestCluster, wait_until},
};

#[test]
fn what_was_aborted_replaces_nothing_and_comes_back_from_no_replica() {
    let mut cluster = TestCluster::start(3);
    let settings = [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1")];
    connect(&cluster, 1).create("t", 1, &settings);
    let leader = cluster.leader("t");
    let [follower, third] = cluster.others(leader)[..] else { unreachable!() };
    let keyed = |name: &'static str| Producer::new(&cluster, leader, name).with_key(name);
    let (mut a, mut b) = (keyed("a"), keyed("b"));
    let await_point = |cluster: &TestCluster, point| {
        let reached = || cluster.grpc(leader).offsets("t", 0).unwrap().compacted_before;
        wait_until("it is compacted", || reached() >= Some(point));
        assert_eq!(reached(), Some(point));
    };
    a.transact("t", "replaced", true);
    a.transact("t", "a1", true);
    assert_eq!(a.write("t", "lost"), Ok(4));
    cluster.heal();
    cluster.kill(&[follower]);

    // The point comes to lie between an aborted record and its marker.
    assert_eq!(b.write("t", "open"), Ok(5));
    a.end(false).unwrap();
    a.transact("t", "lost", false);
    await_point(&cluster, 5);
    assert_eq!(
        values(&connect(&cluster, leader).fetch("t", 0)),
        ["a1", "open", "", "lost", ""].map(marked)
    );
    b.end(false).unwrap();
    b.transact("t", "b1", true);
    assert_eq!(committed(&mut connect(&cluster, leader), "t", 0), ["a1", "b1"]);
    await_point(&cluster, 12);
    assert_eq!(values(&connect(&cluster, leader).fetch("t", 0)), ["a1", "b1"]);

    // The longest log leads.
    cluster.heal();
    cluster.kill(&[third]);
    b.transact("t", "lost", false);
    cluster.kill(&[leader, follower]);
    cluster.launch(&[follower, third]);
    assert_eq!(cluster.leader_via(follower, "t", 0), follower);
    cluster.heal();
    for id in cluster.ids() {
        assert_eq!(committed(&mut connect(&cluster, id), "t", 0), ["a1", "b1"], "node {id}");
        assert_eq!(
            cluster.asof_via(id, "consume t --to-end --timeout 60s").ok().lines(),
            ["a1", "b1"]
        );
    }
}

/// A marker's value is six zeros.
fn marked(value: &str) -> &str {
    if value.is_empty() { "\0\0\0\0\0\0" } else { value }
}
