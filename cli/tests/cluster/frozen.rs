//! A node without a quorum serves the past and says nothing false about the present.

use serde_json::json;

use crate::{cluster_with, numbered, produce, support::TestCluster};

#[track_caller]
fn assert_frozen_with_history(cluster: &TestCluster, survivor: u32, end: u64) {
    let offsets = cluster.asof_via(survivor, "offsets t --json --timeout 2s").run().exits(3);
    let frozen = json!({"partition": 0, "start": 0, "end": end, "leader": null, "state": "frozen"});
    assert_eq!(offsets.json(), [frozen]);
    let range = format!("consume t --until {end} --timeout 30s");
    assert_eq!(cluster.asof_via(survivor, &range).ok().lines(), numbered(0..end));
    cluster.asof_via(survivor, "consume t --to-end --timeout 1s").run().exits(3).says("frozen");
}

#[test]
fn a_frozen_partition_serves_its_committed_history_even_after_a_restart() {
    let mut cluster = cluster_with(&numbered(0..50));
    let survivor = cluster.others(cluster.leader("t"))[0];
    assert_eq!(cluster.grpc(survivor).history("t", 0).len(), 50);
    let lost = cluster.others(survivor);
    cluster.kill(&lost);
    assert_frozen_with_history(&cluster, survivor, 50);

    cluster.kill(&[survivor]);
    cluster.launch(&[survivor]);
    assert_frozen_with_history(&cluster, survivor, 50);
}

#[test]
fn a_tailing_consumer_waits_out_a_freeze_and_resumes_by_itself() {
    let mut cluster = cluster_with(&["before"]);
    let mut consumer = cluster.asof("consume t --timeout 1s").spawn();
    assert_eq!(consumer.line(), "before");

    // The freeze outlasts the consumer's timeout, which is not a limit on waiting.
    cluster.kill(&[1, 2]);
    cluster.asof("produce t --timeout 3s").input("refused\n").run().exits(3);
    cluster.heal();
    produce(&cluster, &["after"]);
    assert_eq!(consumer.line(), "after");
}
