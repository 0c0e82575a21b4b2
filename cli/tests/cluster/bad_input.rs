//! A bad request gets one clear refusal, and changes nothing.

use asof_proto::{
    batch::{BatchBuilder, Compression, Record},
    limits::DEFAULT_BATCH_BYTES,
    v1::{
        AppendRequest, CreateTopicRequest, Reason, Refusal, append_request::Payload,
        append_response::Outcome,
    },
};

use crate::{
    assert_everywhere, cluster_with,
    support::{Grpc, TestCluster, append_request, block_on, paths_under},
};

fn batch_of(value: &[u8]) -> Vec<u8> {
    let mut builder = BatchBuilder::new();
    builder.push(&Record { value: Some(value.to_vec().into()), ..Record::default() });
    builder.finish(Compression::None, None).unwrap().into_bytes().into()
}

fn raw(batch: Vec<u8>) -> AppendRequest {
    AppendRequest { payload: Some(Payload::Batch(batch.into())), ..append_request("t", 0, &[""]) }
}

#[track_caller]
fn assert_refused(node: &Grpc, request: AppendRequest, reason: Reason, complaint: &str) {
    let outcome = node.append(request);
    let Outcome::Refused(refusal) = &outcome else { panic!("{complaint}: {outcome:?}") };
    assert!(refusal.reason() == reason && refusal.message.contains(complaint), "{refusal:?}");
}

#[test]
fn a_bad_append_is_refused_by_every_node_and_uses_no_offset() {
    let cluster = cluster_with(&["before"]);
    let good = batch_of(b"after");
    let mut flipped = good.clone();
    flipped[good.len() - 2] ^= 1;
    let cut_short = good[..good.len() - 1].to_vec();
    let too_large = vec![b'x'; DEFAULT_BATCH_BYTES];

    for node in cluster.ids().into_iter().map(|id| cluster.grpc(id)) {
        for (request, reason, complaint) in [
            (raw(flipped.clone()), Reason::CorruptBatch, "checksum"),
            (raw(cut_short.clone()), Reason::CorruptBatch, "cut short"),
            (raw(batch_of(&too_large)), Reason::TooLarge, "8388608"),
            (append_request("t", 0, &[&too_large]), Reason::TooLarge, "8388608"),
            (append_request("nowhere", 0, &["x"]), Reason::UnknownTopic, "nowhere"),
            (append_request("t", 1, &["x"]), Reason::UnknownPartition, "partition"),
            (AppendRequest { payload: None, ..raw(Vec::new()) }, Reason::Invalid, ""),
        ] {
            assert_refused(&node, request, reason, complaint);
        }
    }

    let outcome = cluster.grpc(1).append(raw(good));
    assert!(matches!(&outcome, Outcome::Committed(at) if at.offset == 1), "{outcome:?}");
    assert_everywhere(&cluster, &["before", "after"]);
}

#[test]
fn the_commands_name_what_is_wrong() {
    let cluster = cluster_with(&["only"]);
    for (command, complaint) in [
        ("produce nowhere", "nowhere"),
        ("consume nowhere --to-end", "nowhere"),
        ("offsets nowhere", "nowhere"),
        ("topic create t", "exists"),
        ("topic create wide --replicas 5", "3 nodes"),
        ("consume t --from 2 --to-end", "offset 2"),
    ] {
        let finished = cluster.asof(command).arg("--timeout=30s").input("x\n").run();
        assert!(matches!(finished.code, Some(1 | 3)) && finished.stdout.is_empty(), "{finished:?}");
        finished.says(complaint);
    }
    let too_large = vec![b'x'; DEFAULT_BATCH_BYTES + 1];
    let finished = cluster.asof("produce t --timeout 30s").input(too_large).run();
    assert!(matches!(finished.code, Some(1 | 3)), "{finished:?}");
    finished.says("line 1");

    assert_eq!(cluster.grpc(1).status().unwrap().topic_count, 1);
    assert_everywhere(&cluster, &["only"]);
}

#[test]
fn names_never_become_paths() {
    let cluster = TestCluster::start(1);
    let create = |name: &str| {
        let name = name.to_owned();
        let request = CreateTopicRequest { name, timeout_ms: 30_000, ..Default::default() };
        block_on(cluster.grpc(1).admin().create_topic(request))
    };
    let absolute = cluster.dir().join("escaped").to_str().unwrap().to_owned();
    let long = "x".repeat(250);
    for name in ["", ".", "..", "../escaped", &absolute, "a b", "a\0b", "a\x1b[2J\n", &long] {
        let refusal = Refusal::from_status(&create(name).unwrap_err()).unwrap();
        assert_eq!(refusal.reason(), Reason::Invalid, "{name:?}");
        assert!(!refusal.message.contains(char::is_control), "{refusal:?}");
    }
    create("escaped").unwrap();
    cluster.grpc(1).commit("escaped", 0, &["x"]);

    let paths = paths_under(cluster.dir());
    assert!(
        paths.len() > 3 && !paths.iter().any(|path| path.to_str().unwrap().contains("escaped")),
        "{paths:?}"
    );
}
