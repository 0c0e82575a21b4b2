//! The seven invariants, each by its name.

use std::thread;

use asof_proto::v1::{
    AppendRequest, Header, ReadRequest, Reason, Record, Records, Refusal,
    append_request::Payload,
    append_response::Outcome,
    read_request::{From, Until},
};
use bytes::Bytes;
use serde_json::json;

use crate::{
    assert_everywhere, cluster_with, numbered, produce,
    support::{append_request, block_on},
};

#[test]
fn truth_advances_only_on_success() {
    let mut cluster = cluster_with(&["first"]);
    let leader = cluster.leader("t");
    let [holder, absent] = cluster.others(leader)[..] else { unreachable!() };

    // Acknowledged means on a majority: the one follower that was up must have it.
    cluster.kill(&[absent]);
    assert_eq!(produce(&cluster, &["acknowledged"]), [1]);
    cluster.kill(&[holder]);
    cluster.asof("produce t --timeout 2s").input("refused\n").run().exits(3);

    cluster.kill(&[leader]);
    cluster.launch(&[holder, absent]);
    assert_eq!(cluster.grpc(absent).history("t", 0), ["first", "acknowledged"]);
    cluster.heal();
    assert_everywhere(&cluster, &["first", "acknowledged"]);
}

#[test]
fn failure_pauses_time() {
    let mut cluster = cluster_with(&numbered(0..200));
    for round in 0..2 {
        let before = cluster.asof("consume t --to-end --json --timeout 30s").ok();
        cluster.kill_all().unwrap();
        cluster.heal();
        let after = cluster.asof("consume t --to-end --json --timeout 30s").ok();
        assert_eq!(after.text(), before.text());
        let next = 200 + round;
        assert_eq!(produce(&cluster, &numbered(next..next + 1)), [next], "nothing fills the gap");
    }
    assert_everywhere(&cluster, &numbered(0..202));
}

#[test]
fn published_records_are_immutable() {
    let mut cluster = cluster_with(&numbered(0..10));
    cluster.asof("topic create ledger --set immutable=true --timeout 30s").ok();
    cluster.asof("produce ledger --timeout 30s").input("kept\n").ok();

    // Three leaders in turn add to the log, and none changes what was there.
    for end in [10, 20, 30] {
        let leader = cluster.leader("t");
        cluster.kill(&[leader]);
        produce(&cluster, &numbered(end..end + 10));
        cluster.heal();
        assert_everywhere(&cluster, &numbered(0..end + 10));
    }

    for removal in ["topic delete ledger --yes", "topic alter ledger --set immutable=false"] {
        cluster.asof(removal).arg("--timeout=30s").run().exits(3).says("immutable");
    }
    assert_eq!(cluster.grpc(1).history("ledger", 0), ["kept"]);
}

#[test]
fn correctness_beats_freshness() {
    let mut cluster = cluster_with(&numbered(0..100));
    let mut consumer = cluster.asof("consume t --count 400 --timeout 30s").spawn();

    // Whichever node the consumer reads from dies under it.
    for (id, end) in cluster.ids().into_iter().zip([100, 200, 300]) {
        for expected in numbered(end - 100..end) {
            assert_eq!(consumer.line(), expected);
        }
        cluster.kill(&[id]);
        produce(&cluster, &numbered(end..end + 100));
        cluster.heal();
    }
    assert_eq!(consumer.finish().exits(0).lines(), numbered(300..400));

    // A position outside the log is an error, never a jump to a nearby one.
    let from = Some(From::FromOffset(401));
    let (records, outcome) =
        cluster.grpc(1).read(ReadRequest { topic: "t".into(), from, ..ReadRequest::default() });
    let refusal = Refusal::from_status(&outcome.unwrap_err()).unwrap();
    assert_eq!(records, []);
    assert_eq!(
        (refusal.reason(), refusal.start, refusal.end),
        (Reason::OutOfRange, Some(0), Some(400))
    );
}

#[test]
fn knowledge_is_historical() {
    let cluster = cluster_with(&numbered(0..1));
    let nodes: Vec<_> = cluster.ids().into_iter().map(|id| cluster.grpc(id)).collect();

    // The instant a write is acknowledged by one node, every node's end includes it.
    for end in 2..=30 {
        nodes[end as usize % 3].commit("t", 0, &numbered(end - 1..end));
        for node in nodes.iter().rev() {
            assert_eq!(node.end("t", 0), end);
        }
    }

    // A consumer joins a position, and is told as of which offset it reads.
    let from = Some(From::FromLatest(true));
    let request = ReadRequest { topic: "t".into(), from, ..ReadRequest::default() };
    let mut stream = block_on(nodes[0].log().read(request)).unwrap().into_inner();
    let first = block_on(stream.message()).unwrap().unwrap();
    assert_eq!((first.next_offset, first.as_of, first.records.len()), (30, 30, 0));
}

#[test]
fn the_log_informs_and_never_acts() {
    let cluster = cluster_with(&["first"]);
    let bytes = |bytes: &[u8]| Some(Bytes::copy_from_slice(bytes));
    let header = |key: &'static str, value| Header { key: key.into(), value };
    let every_byte: Vec<u8> = (0..=255).collect();
    let contents = [
        (None, None),
        (bytes(b""), bytes(b"")),
        (bytes(b"same key"), bytes(br#"{"op":"delete","topic":"t"}"#)),
        // To a log that looked at content, this would be a tombstone.
        (bytes(b"same key"), None),
        (bytes(&every_byte), bytes(&every_byte)),
    ];
    let record = |((key, value), offset)| Record {
        key,
        value,
        headers: vec![header("h", bytes(b"2")), header("h", None), header("", bytes(b"\xff"))],
        timestamp: Some(1_000 - offset as i64),
        offset,
    };
    let sent: Vec<_> = contents.into_iter().zip(1..).map(record).collect();
    let payload = Some(Payload::Records(Records { records: sent.clone(), producer: None }));
    let outcome =
        cluster.grpc(1).append(AppendRequest { payload, ..append_request("t", 0, &[""]) });
    assert!(matches!(outcome, Outcome::Committed(_)), "{outcome:?}");

    for id in cluster.ids() {
        let (records, outcome) = cluster.grpc(id).read(ReadRequest {
            topic: "t".into(),
            from: Some(From::FromOffset(1)),
            until: Some(Until::UntilEnd(true)),
            ..ReadRequest::default()
        });
        outcome.unwrap();
        assert_eq!(records, sent, "node {id}");
    }
}

#[test]
fn truth_is_monotonic() {
    let mut cluster = cluster_with(&numbered(0..5));
    let nodes: Vec<_> = cluster.ids().into_iter().map(|id| cluster.grpc(id)).collect();

    thread::scope(|scope| {
        let faults = scope.spawn(|| {
            for end in [5, 10, 15] {
                let leader = cluster.leader("t");
                cluster.kill(&[leader]);
                assert_eq!(
                    produce(&cluster, &numbered(end..end + 5)),
                    Vec::from_iter(end..end + 5)
                );
                cluster.heal();
            }
        });
        let (mut highest, mut answers) = (0, 0);
        for node in nodes.iter().cycle().take_while(|_| !faults.is_finished()) {
            if let Some(offsets) = node.offsets("t", 0).ok().filter(|o| o.leader.is_some()) {
                assert!(offsets.end >= highest, "the end went from {highest} to {}", offsets.end);
                (highest, answers) = (offsets.end, answers + 1);
            }
        }
        assert!(answers > 0);
    });

    let leader = cluster.leader("t");
    assert_eq!(
        cluster.asof("offsets t --json").ok().json(),
        [json!({"partition": 0, "start": 0, "end": 20, "leader": leader, "state": "live"})],
        "three elections and three restarts used no offsets"
    );
}
