//! What everything other than a Kafka client sees of transactions.

use asof_proto::v1::{Reason, append_request::Payload, append_response::Outcome};
use serde_json::Value;

use super::{Producer, committed, with_topics};
use crate::{
    client::*,
    connect,
    support::{Finished, TestCluster, append_request, asof, wait_until},
};

#[track_caller]
fn run(cluster: &TestCluster, command: &str) -> Finished {
    cluster.asof(&format!("{command} --timeout 60s")).ok()
}

/// Each value, and the kind of each gap, that node `via` gives up to the end.
#[track_caller]
pub fn items(cluster: &TestCluster, via: u32, topic: &str) -> Vec<String> {
    let command = format!("consume {topic} --to-end --json --gaps --timeout 60s");
    let shown = |line: &Value| line["value"].as_str().or(line["gap"].as_str()).unwrap().to_owned();
    cluster.asof_via(via, &command).ok().json().iter().map(shown).collect()
}

fn end(cluster: &TestCluster, topic: &str) -> u64 {
    cluster.grpc(1).offsets(topic, 0).unwrap().end
}

pub fn native_readers_see_only_what_committed(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["native"]);
    let mut follower = cluster.asof("consume native --timeout 60s").spawn();
    let (mut first, mut second) =
        (Producer::new(cluster, 1, "n1"), Producer::new(cluster, 2, "n2"));
    kafka.produce("native", one("before")).unwrap();
    assert_eq!((first.write("native", "lost"), second.write("native", "kept")), (Ok(1), Ok(2)));
    second.end(true).unwrap();
    assert_eq!(end(cluster, "native"), 1);
    for via in cluster.ids() {
        assert_eq!(items(cluster, via, "native"), ["before"]);
    }

    let mut joining = append_request("native", 0, &["never"]);
    joining.payload = Some(Payload::Batch(first.batch("native", "never")));
    let outcome = cluster.grpc(1).append(joining);
    assert!(
        matches!(&outcome, Outcome::Refused(why) if why.reason() == Reason::Invalid),
        "{outcome:?}"
    );

    first.end(false).unwrap();
    wait_until("the end moves", || end(cluster, "native") == 5);
    for via in cluster.ids() {
        let mut items = items(cluster, via, "native");
        items.dedup();
        assert_eq!(items, ["before", "aborted", "kept", "marker"]);
    }
    assert_eq!([follower.line(), follower.line()], ["before", "kept"]);
}

pub fn only_what_committed_is_mirrored(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("audited", 1, &[("audit.required", "true"), ("audit.topic", "audited.trail")]);
    let lag = || cluster.grpc(1).offsets("audited", 0).unwrap().audit_lag;
    let mirrored = || -> Vec<_> {
        let entries = run(cluster, "consume audited.trail --to-end").json();
        entries.iter().map(|entry| entry["offset"].as_u64().unwrap()).collect()
    };
    let (mut first, mut second) =
        (Producer::new(cluster, 1, "a1"), Producer::new(cluster, 2, "a2"));
    kafka.produce("audited", one("plain")).unwrap();
    assert_eq!((first.write("audited", "lost"), second.write("audited", "kept")), (Ok(1), Ok(2)));
    wait_until("only the transactions are owed", || lag() == Some(2));
    assert_eq!(mirrored(), [0]);
    first.end(false).unwrap();
    wait_until("the aborted one is passed over", || lag() == Some(1));
    assert_eq!(mirrored(), [0]);
    second.end(true).unwrap();
    first.transact("audited", "lost", false);
    wait_until("nothing is owed", || lag() == Some(0));
    assert_eq!(mirrored(), [0, 2]);
}

pub fn a_backup_holds_only_what_committed(cluster: &TestCluster) {
    with_topics(cluster, &["saved"]);
    let mut producer = Producer::new(cluster, 1, "saved");
    producer.transact("saved", "lost", false);
    producer.transact("saved", "kept", true);
    assert_eq!(producer.write("saved", "open"), Ok(4));
    let dir = cluster.dir().join("backup");
    cluster.asof("backup --timeout 60s --topic saved").arg(&dir).ok();
    producer.end(true).unwrap();

    let new = TestCluster::start(1);
    new.asof("restore --replicas 1 --timeout 60s").arg(&dir).ok();
    assert_eq!(items(&new, 1, "saved"), ["aborted", "marker", "kept", "marker"]);
    assert_eq!(committed(&mut connect(&new, 1), "saved", 0), ["kept"]);
}

#[test]
fn a_checkpoint_covers_what_committed_whether_it_is_verified_online_or_on_disk() {
    let mut cluster = TestCluster::start(1);
    connect(&cluster, 1).create("t", 1, &[("immutable", "true")]);
    let (mut first, mut second) =
        (Producer::new(&cluster, 1, "a"), Producer::new(&cluster, 1, "b"));
    first.transact("t", "lost", false);
    assert_eq!((first.write("t", "kept"), second.write("t", "later")), (Ok(2), Ok(3)));
    // It ends at 3, before the marker of the record at 2.
    first.end(true).unwrap();
    wait_until("the first is stable", || end(&cluster, "t") == 3);
    let checkpoint = run(&cluster, "audit checkpoint t").lines().remove(0);
    second.end(false).unwrap();
    run(&cluster, &format!("audit verify {checkpoint}"));
    cluster.stop(&[1]);
    asof(&format!("audit verify {checkpoint} --data")).arg(&cluster.node(1).spec.data).ok();
}
