//! Compaction, as native clients and the disk see it.

use std::{fs, path::PathBuf};

use asof_client::{Client, Item, Stop};
use asof_proto::v1::{
    Producer, ReadRequest, Record, Records,
    append_request::Payload,
    append_response::Outcome,
    read_request::{From, Until},
};
use futures_util::{StreamExt, TryStreamExt};
use serde_json::json;

use crate::support::{
    PATIENCE, TestCluster, append_request, block_on, eventually, paths_under, wait_until,
};

/// Has every record compacted within a second or so.
const EAGER: &str = "--set cleanup.policy=compact --set max.compaction.lag.ms=1";

fn run(cluster: &TestCluster, args: &str) -> Vec<serde_json::Value> {
    cluster.asof(args).arg("--timeout=60s").arg("--json").ok().json()
}

/// Writes one batch of `KEY=VALUE` and, for a tombstone, `KEY`.
fn send(
    cluster: &TestCluster,
    via: u32,
    topic: &str,
    pairs: &[impl AsRef<str>],
    producer: Option<Producer>,
) -> u64 {
    let record = |pair: &str| {
        let mut parts = pair.split('=').map(|part| part.to_owned().into());
        Record { key: parts.next(), value: parts.next(), ..Record::default() }
    };
    let records = pairs.iter().map(|pair| record(pair.as_ref())).collect();
    let mut request = append_request(topic, 0, &[""]);
    request.payload = Some(Payload::Records(Records { records, producer }));
    match cluster.grpc(via).append(request) {
        Outcome::Committed(committed) => committed.offset,
        other => panic!("{other:?}"),
    }
}

fn put(cluster: &TestCluster, topic: &str, pairs: &[impl AsRef<str>]) -> u64 {
    send(cluster, 1, topic, pairs, None)
}

/// What one node serves: each offset and key, with a `-` for a tombstone.
fn read_from(cluster: &TestCluster, id: u32, topic: &str, from: Option<From>) -> Vec<String> {
    let until = Some(Until::UntilEnd(true));
    let request =
        ReadRequest { topic: topic.into(), from, until, timeout_ms: 30_000, ..<_>::default() };
    let (records, outcome) = cluster.grpc(id).read(request);
    outcome.unwrap();
    let show = |Record { offset, key, value, .. }| {
        let key = String::from_utf8(key.unwrap_or_default().into()).unwrap();
        format!("{offset}{key}{}", if value.is_none() { "-" } else { "" })
    };
    records.into_iter().map(show).collect()
}

fn read(cluster: &TestCluster, id: u32, topic: &str) -> Vec<String> {
    read_from(cluster, id, topic, None)
}

#[track_caller]
fn await_records(cluster: &TestCluster, id: u32, topic: &str, expected: &[impl AsRef<str>]) {
    eventually(&format!("node {id} has compacted {topic}"), || {
        let found = read(cluster, id, topic);
        found.iter().eq(expected.iter().map(AsRef::as_ref)).then_some(()).ok_or(found)
    });
}

/// Waits until the topic `clock` has been through two rounds, in which time others have had a turn.
fn await_sweep(cluster: &TestCluster, via: u32) {
    for _ in 0..2 {
        let offset = send(cluster, via, "clock", &["a=", "a="], None);
        await_records(cluster, via, "clock", &[format!("{}a", offset + 1)]);
    }
}

fn segments(cluster: &TestCluster, id: u32) -> Vec<PathBuf> {
    let mut paths = paths_under(&cluster.node(id).spec.data.join("groups/16-0"));
    paths.retain(|path| path.extension().is_some_and(|kind| kind == "seg"));
    paths
}

fn segment_bytes(cluster: &TestCluster, id: u32) -> u64 {
    segments(cluster, id).iter().filter_map(|path| path.metadata().ok()).map(|it| it.len()).sum()
}

#[test]
fn space_comes_back_and_lagging_wiped_and_damaged_replicas_end_up_the_same() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create t");
    let producer = Some(Producer { id: 1 << 62, epoch: 0, sequence: 0 });
    assert_eq!(send(&cluster, 1, "t", &["k0=first"], producer), 0);
    let pairs: Vec<_> = (0..12).map(|key| format!("k{key}={}", "v".repeat(200_000))).collect();
    for _ in 0..4 {
        put(&cluster, "t", &pairs);
    }
    cluster.heal();
    wait_until("the records are in segments", || segment_bytes(&cluster, 3) > 9_600_000);
    cluster.kill(&[3]);
    run(&cluster, &format!("topic alter t {EAGER}"));
    let expected: Vec<_> = (0..12).map(|key| format!("{}k{key}", 37 + key)).collect();
    await_records(&cluster, 1, "t", &expected);
    wait_until("the space is given back", || segment_bytes(&cluster, 1) < 2_600_000);

    cluster.heal();
    cluster.kill(&[2]);
    cluster.node_mut(2).wipe().unwrap();
    cluster.heal();
    cluster.stop(&[1]);
    let largest = segments(&cluster, 1).into_iter().max_by_key(|it| it.metadata().unwrap().len());
    let mut bytes = fs::read(largest.as_ref().unwrap()).unwrap();
    bytes[500_000] ^= 1;
    fs::write(largest.unwrap(), bytes).unwrap();
    cluster.kill(&[2, 3]);
    cluster.heal();
    for id in cluster.ids() {
        assert_eq!(read(&cluster, id, "t"), expected, "node {id}");
        assert_eq!(read_from(&cluster, id, "t", Some(From::FromOffset(5))), expected);
        assert_eq!(read_from(&cluster, id, "t", Some(From::FromTimestamp(0))), expected);
        wait_until("the space is given back", || segment_bytes(&cluster, id) < 2_600_000);
    }
    run(&cluster, "status --verify");
    assert_eq!(send(&cluster, 2, "t", &["k0=first"], producer), 0, "a repeat is still known");
    assert_eq!(put(&cluster, "t", &["next="]), 49);
}

#[test]
fn a_tombstone_waits_for_a_stopped_follower_which_never_brings_the_value_back() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, &format!("topic create t {EAGER} --set delete.retention.ms=0"));
    put(&cluster, "t", &["k=v", "other="]);
    cluster.heal();
    let leader = cluster.leader("t");
    let [follower, third] = cluster.others(leader)[..] else { unreachable!() };
    assert_eq!(read(&cluster, follower, "t"), ["0k", "1other"]);
    cluster.kill(&[follower]);
    send(&cluster, leader, "t", &["k"], None);
    for offset in [3, 5, 7] {
        send(&cluster, leader, "t", &["other=", "other="], None);
        await_records(&cluster, leader, "t", &["2k-".to_owned(), format!("{}other", offset + 1)]);
    }

    cluster.heal();
    await_records(&cluster, follower, "t", &["8other"]);
    // The longest log leads.
    cluster.kill(&[third]);
    send(&cluster, leader, "t", &["last="], None);
    cluster.kill(&[leader, follower]);
    cluster.launch(&[follower, third]);
    assert_eq!(cluster.leader_via(follower, "t", 0), follower);
    for id in [follower, third] {
        assert_eq!(read(&cluster, id, "t"), ["8other", "9last"]);
    }
}

#[test]
fn what_is_owed_to_a_frozen_audit_trail_is_not_compacted() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create trail --replicas 1");
    run(
        &cluster,
        &format!("topic create t {EAGER} --set audit.topic=trail --set audit.required=true"),
    );
    run(&cluster, &format!("topic create clock --partitions 1 {EAGER}"));
    let holder = cluster.leader("trail");
    cluster.kill(&[holder]);
    let via = cluster.others(holder)[0];
    send(&cluster, via, "t", &["k=1", "k=2", "k=3"], None);
    await_sweep(&cluster, via);
    assert_eq!(read(&cluster, via, "t"), ["0k", "1k", "2k"]);

    cluster.heal();
    await_records(&cluster, via, "t", &["2k"]);
    assert_eq!(run(&cluster, "consume trail --to-end").len(), 3);
}

#[test]
fn on_one_node() {
    let cluster = TestCluster::start(1);
    run(&cluster, &format!("topic create clock {EAGER}"));
    readers_are_told_of_gaps_and_a_backup_keeps_them(&cluster);
    the_settings_are_honoured(&cluster);
    retention_applies_only_with_delete(&cluster);
    a_read_to_the_end_misses_no_key(&cluster);
    a_cut_holds_compaction_back(&cluster);
}

fn readers_are_told_of_gaps_and_a_backup_keeps_them(cluster: &TestCluster) {
    run(cluster, &format!("topic create t {EAGER} --set delete.retention.ms=0"));
    put(cluster, "t", &["a=1", "b=1", "a=2", "c=1", "c"]);
    await_records(cluster, 1, "t", &["1b", "2a"]);
    let gap = |offset, end| json!({"topic": "t", "partition": 0, "offset": offset, "end": end, "gap": "compacted"});
    let lines = run(cluster, "consume t --to-end --gaps");
    assert_eq!((lines.len(), &lines[0], &lines[3]), (4, &gap(0, 1), &gap(3, 5)));
    assert_eq!(run(cluster, "consume t --to-end"), lines[1..3]);
    assert_eq!(run(cluster, "consume t --to-end --gaps --group g"), lines);
    assert_eq!(run(cluster, "group describe g")[0]["lag"], 0, "a pointer passes a last gap");
    let plain = cluster.asof("consume t --from 3 --until 4 --gaps").ok().says("3 to 3: compacted");
    assert_eq!(plain.text(), "");

    let request =
        ReadRequest { topic: "t".into(), until: Some(Until::UntilEnd(true)), ..<_>::default() };
    let responses = block_on(cluster.grpc(1).log().read(request)).unwrap().into_inner();
    let gaps = block_on(responses.map_ok(|response| response.gaps).try_concat()).unwrap();
    let gaps: Vec<_> = gaps.iter().map(|it| (it.offset, it.end, it.kind().as_str_name())).collect();
    assert_eq!(gaps, [(0, 1, "GAP_KIND_COMPACTED"), (3, 5, "GAP_KIND_COMPACTED")]);

    let dir = cluster.dir().join("backup");
    cluster.asof("backup --topic t --timeout 60s").arg(&dir).ok();
    run(cluster, "topic delete t --yes");
    cluster.asof("restore --no-schemas --timeout 60s").arg(&dir).ok();
    assert_eq!(run(cluster, "consume t --to-end --gaps"), lines);
    assert_eq!(put(cluster, "t", &["b=2"]), 5);
    await_records(cluster, 1, "t", &["2a", "5b"]);
}

fn the_settings_are_honoured(cluster: &TestCluster) {
    let refused = |args: &str, why| drop(cluster.asof(args).input("x\n").run().exits(3).says(why));
    refused(&format!("topic create no {EAGER} --set immutable=true"), "immutable");
    refused("topic alter clock --set immutable=true", "immutable");
    refused("topic trim clock --before 0 --yes", "cleanup.policy");
    refused("produce clock", "key");
    run(cluster, "topic create forever --set immutable=true");
    refused("topic alter forever --set cleanup.policy=compact", "immutable");

    run(cluster, "topic create off --set max.compaction.lag.ms=1");
    run(cluster, "topic create lazy --set cleanup.policy=compact");
    run(cluster, &format!("topic create kept {EAGER}"));
    run(
        cluster,
        "topic create young --set cleanup.policy=compact --set segment.ms=1 --set min.compaction.lag.ms=3600000",
    );
    let dated =
        |timestamp| json!({"key": "k", "value": "", "timestamp": timestamp}).to_string() + "\n";
    cluster.asof("produce young --format records").input(dated(1) + &dated(2)).ok();
    for topic in ["off", "lazy", "kept", "young"] {
        put(cluster, topic, &["k=1", "k"]);
    }
    await_records(cluster, 1, "kept", &["1k-"]);
    await_records(cluster, 1, "young", &["1k", "2k", "3k-"]);
    await_sweep(cluster, 1);
    for (topic, count) in [("off", 2), ("lazy", 2), ("kept", 1), ("young", 3)] {
        assert_eq!(read(cluster, 1, topic).len(), count, "{topic}");
    }
}

fn retention_applies_only_with_delete(cluster: &TestCluster) {
    run(cluster, &format!("topic create both {EAGER} --set retention.ms=3600000"));
    let old = json!({"key": "old", "value": "", "timestamp": 1}).to_string();
    cluster.asof("produce both --format records").input(old).ok();
    put(cluster, "both", &["a=1", "a=2", "b=1"]);
    await_records(cluster, 1, "both", &["0old", "2a", "3b"]);
    run(cluster, "topic alter both --set cleanup.policy=compact,delete");
    await_records(cluster, 1, "both", &["2a", "3b"]);
    run(cluster, "topic trim both --before 3 --yes");
    put(cluster, "both", &["c=1", "c=2"]);
    await_records(cluster, 1, "both", &["3b", "5c"]);
}

fn a_cut_holds_compaction_back(cluster: &TestCluster) {
    run(cluster, &format!("topic create held {EAGER}"));
    put(cluster, "held", &["k=1"]);
    run(cluster, "cut create monday held");
    put(cluster, "held", &["k=2"]);
    await_sweep(cluster, 1);
    assert_eq!(run(cluster, "consume held --as-of monday")[0]["value"], "1");
    run(cluster, "cut delete monday --yes");
    await_records(cluster, 1, "held", &["1k"]);
}

fn a_read_to_the_end_misses_no_key(cluster: &TestCluster) {
    run(cluster, &format!("topic create table {EAGER}"));
    // More than a reader and its node hold between them.
    for key in 0..12 {
        put(cluster, "table", &[format!("{key}={}", "v".repeat(1 << 20))]);
    }
    put(cluster, "table", &["last=1"]);
    let client = Client::builder(cluster.addresses()).timeout(PATIENCE).build().unwrap();
    let reader = client.reader("table", 0).until(Stop::End).read_ahead_bytes(0);
    let reader = block_on(reader.open()).unwrap();
    assert_eq!(put(cluster, "table", &["last=2"]), 13);
    let compacted = || cluster.grpc(1).offsets("table", 0).unwrap().compacted_before;
    wait_until("the first of the two goes", || compacted() == Some(14));
    let items: Vec<_> = block_on(reader.with_gaps().map(Result::unwrap).collect());
    assert!(matches!(&items[12..], [Item::Gap(_), Item::Record(last)] if last.offset.0 == 13));
}
