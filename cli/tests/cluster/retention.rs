//! Trimming, retention and growth.

use std::time::{SystemTime, UNIX_EPOCH};

use asof_proto::v1::{
    Producer, ReadRequest, Reason, Refusal, TrimRequest,
    append_request::Payload,
    append_response::Outcome,
    read_request::{From, Until},
};

use crate::{
    cluster_with, numbered, produce,
    support::{Grpc, TestCluster, append_request, block_on, paths_under, wait_until},
};

const YEAR_MS: i64 = 365 * 24 * 60 * 60 * 1000;

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

fn trim(grpc: &Grpc, before: Option<u64>) -> Result<u64, Reason> {
    let request = TrimRequest { topic: "t".into(), before, timeout_ms: 30_000, ..<_>::default() };
    let trimmed = block_on(async { grpc.admin().trim(request).await });
    trimmed
        .map(|reply| reply.into_inner().start)
        .map_err(|s| Refusal::from_status(&s).unwrap().reason())
}

fn read(grpc: &Grpc, from: Option<From>) -> Result<Vec<(u64, String)>, Refusal> {
    let until = Some(Until::UntilEnd(true));
    let request =
        ReadRequest { topic: "t".into(), from, until, timeout_ms: 30_000, ..<_>::default() };
    let (records, outcome) = grpc.read(request);
    outcome.map_err(|status| Refusal::from_status(&status).unwrap())?;
    let text = |value: Option<bytes::Bytes>| String::from_utf8(value.unwrap().into()).unwrap();
    Ok(records.into_iter().map(|record| (record.offset, text(record.value))).collect())
}

fn append_at(grpc: &Grpc, timestamp: i64, producer: Option<Producer>) -> Outcome {
    let mut request = append_request("t", 0, &["x"]);
    let Some(Payload::Records(records)) = &mut request.payload else { unreachable!() };
    (records.records[0].timestamp, records.producer) = (Some(timestamp), producer);
    grpc.append(request)
}

fn offset_of(outcome: Outcome) -> u64 {
    let Outcome::Committed(committed) = outcome else { panic!("{outcome:?}") };
    committed.offset
}

fn start(cluster: &TestCluster) -> u64 {
    cluster.grpc(1).offsets("t", 0).unwrap().start
}

fn with_settings(settings: &str) -> TestCluster {
    let cluster = TestCluster::start(3);
    cluster.asof(&format!("topic create t --timeout 30s {settings}")).ok();
    cluster
}

#[test]
fn a_lagging_and_a_wiped_replica_get_every_retained_record_and_the_same_start() {
    let mut cluster = cluster_with(&numbered(0..100));
    let a = cluster.leader("t");
    let [b, c] = cluster.others(a)[..] else { unreachable!() };
    cluster.kill(&[b]);
    for hundred in 1..4 {
        produce(&cluster, &numbered(hundred * 100..hundred * 100 + 100));
    }
    assert_eq!(trim(&cluster.grpc(c), Some(250)), Ok(250));
    assert_eq!(trim(&cluster.grpc(c), Some(10)), Ok(250), "a start never moves back");
    assert_eq!(trim(&cluster.grpc(c), Some(401)), Err(Reason::OutOfRange));
    cluster.heal();
    cluster.kill(&[c]);
    cluster.node_mut(c).wipe().unwrap();
    cluster.heal();
    cluster.kill(&[a, b, c]);
    cluster.heal();

    let retained: Vec<_> = (250..).zip(numbered(250..400)).collect();
    for id in cluster.ids() {
        let grpc = cluster.grpc(id);
        assert_eq!(read(&grpc, None).unwrap(), retained, "node {id}");
        assert_eq!(read(&grpc, Some(From::FromTimestamp(0))).unwrap(), retained);
        let lost = read(&grpc, Some(From::FromOffset(7))).unwrap_err();
        assert_eq!((lost.reason(), lost.start), (Reason::OutOfRange, Some(250)));
        assert!(lost.message.contains("7 to 249"), "{lost}");
    }
    cluster.kill(&[a]);
    assert_eq!(produce(&cluster, &["next"]), [400]);
}

#[test]
fn a_trim_gives_space_back_and_keeps_producers() {
    let mut cluster = cluster_with(&vec!["x".repeat(100_000); 40]);
    let (grpc, producer) = (cluster.grpc(1), Producer { id: 1 << 62, epoch: 0, sequence: 0 });
    assert_eq!(offset_of(append_at(&grpc, 1, Some(producer))), 40);
    let segment_bytes = |cluster: &TestCluster| -> u64 {
        let segments = paths_under(cluster.dir()).into_iter();
        let segments = segments.filter(|path| path.extension().is_some_and(|kind| kind == "seg"));
        segments.filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum()
    };
    wait_until("the records are in segments", || segment_bytes(&cluster) > 12_000_000);
    assert_eq!(trim(&grpc, None), Ok(41));
    wait_until("the space is given back", || segment_bytes(&cluster) < 1_000_000);

    cluster.kill(&[1, 2, 3]);
    cluster.heal();
    assert_eq!(offset_of(append_at(&cluster.grpc(1), 2, Some(producer))), 40);
    assert_eq!(read(&cluster.grpc(1), None).unwrap(), []);
    assert_eq!(cluster.grpc(1).offsets("t", 0).unwrap().end, 41);
}

#[test]
fn a_record_expires_only_with_all_those_before_it() {
    let cluster = with_settings("--set retention.ms=3600000");
    let (grpc, now, old) = (cluster.grpc(1), now_ms(), now_ms() - YEAR_MS);
    for timestamp in [old, old, now, old, now] {
        offset_of(append_at(&grpc, timestamp, None));
    }
    // A change of settings has retention checked at once.
    cluster.asof("topic alter t --set retention.ms=3500000").ok();
    wait_until("the old records expire", || start(&cluster) >= 2);
    assert_eq!(start(&cluster), 2);

    let Outcome::Refused(refusal) = append_at(&grpc, now + YEAR_MS, None) else { panic!() };
    assert_eq!(refusal.reason(), Reason::InvalidTimestamp);
    assert!(matches!(append_at(&grpc, -1, None), Outcome::Refused(_)), "it would expire at once");
}

#[test]
fn under_log_append_time_a_record_dated_years_ahead_expires() {
    let cluster =
        with_settings("--set retention.ms=500 --set message.timestamp.type=LogAppendTime");
    let Outcome::Committed(committed) = append_at(&cluster.grpc(1), now_ms() + 10 * YEAR_MS, None)
    else {
        panic!()
    };
    assert!(committed.append_time.is_some_and(|time| time <= now_ms()));
    wait_until("it expires", || start(&cluster) == 1);
}

#[test]
fn retention_by_size_keeps_at_least_that_much_and_can_wait_for_groups() {
    let cluster = with_settings("--set retention.wait.for.groups=true");
    let grpc = cluster.grpc(1);
    for _ in 0..50 {
        grpc.commit("t", 0, &["x".repeat(10_000)]);
    }
    cluster.asof("consume t --group slow --count 5 --timeout 30s").ok();
    cluster.asof("topic alter t --set retention.bytes=100000").ok();
    wait_until("retention reaches the group", || start(&cluster) > 0);
    assert_eq!(start(&cluster), 5);

    cluster.asof("consume t --group slow --to-end --timeout 30s").ok();
    wait_until("retention goes on", || start(&cluster) >= 40);
    assert_eq!(start(&cluster), 40);
}

#[test]
fn an_immutable_topic_refuses_trim_and_retention() {
    let cluster = with_settings("--set immutable=true");
    cluster.grpc(1).commit("t", 0, &["kept"]);
    assert_eq!(trim(&cluster.grpc(2), None), Err(Reason::Immutable));
    cluster.asof("topic alter t --set retention.ms=1").run().exits(3).says("immutable");
    assert_eq!(cluster.grpc(3).history("t", 0), ["kept"]);
}

#[test]
fn partitions_can_be_added_after_every_founder_was_replaced_but_never_removed() {
    let mut cluster = cluster_with(&["first"]);
    for id in [1, 2] {
        cluster.kill(&[id]);
        cluster.node_mut(id).wipe().unwrap();
        cluster.heal();
    }
    cluster.asof("topic alter t --partitions 3 --timeout 30s").ok();
    assert_eq!(cluster.grpc(1).commit("t", 2, &["in a new partition"]), 0);
    assert_eq!(cluster.grpc(2).history("t", 0), ["first"]);
    cluster.asof("topic alter t --partitions 2").run().exits(3).says("cannot lose");
}

#[test]
fn retention_that_waits_keeps_partitions_where_a_group_has_no_pointer_yet() {
    let cluster = with_settings("--set retention.wait.for.groups=true");
    let grpc = cluster.grpc(1);
    grpc.commit("t", 0, &["read"]);
    cluster.asof("consume t --group g --to-end --timeout 30s").ok();
    cluster.asof("topic alter t --partitions 2 --timeout 30s").ok();
    grpc.commit("t", 1, &["unread"]);
    cluster.asof("topic alter t --set retention.ms=0").ok();
    wait_until("what was read goes", || start(&cluster) == 1);
    assert_eq!(cluster.asof("group describe g --json").ok().json()[0]["lag"], 1);
    assert_eq!(cluster.asof("consume t --group g --to-end --timeout 30s").ok().lines(), ["unread"]);
}

#[test]
fn a_group_that_starts_at_the_end_reads_an_added_partition_from_its_start() {
    let cluster = cluster_with(&["old"]);
    let mut member =
        cluster.asof("consume t --group g --from latest --count 1 --timeout 30s").spawn();
    let describe = || cluster.asof("group describe g --json").run();
    wait_until("the member has joined", || describe().text().contains("stable"));
    cluster.asof("topic alter t --partitions 2 --timeout 30s").ok();
    cluster.grpc(1).commit("t", 1, &["new"]);
    assert_eq!(member.line(), "new");
}
