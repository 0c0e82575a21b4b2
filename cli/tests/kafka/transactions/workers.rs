//! Workers, on a topic that transactions write to.

use asof_kafka::ErrorCode;
use asof_proto::v1::{DecideRequest, Span, Window, decisions_client::DecisionsClient};

use super::{Producer, items, settled_offset, with_topics};
use crate::{
    client::*,
    support::{TestCluster, block_on, wait_until},
};

pub fn a_worker_decides_only_on_what_committed(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["worked", "worked-out"]);
    let pipe = || {
        let pipe = "pipe worked worked-out --group worked --window 1 --to-end --timeout 60s -- cat";
        cluster.asof(pipe).ok();
        items(cluster, 1, "worked-out")
    };
    let (mut first, mut second) =
        (Producer::new(cluster, 1, "w1"), Producer::new(cluster, 2, "w2"));
    kafka.produce("worked", one("before")).unwrap();
    assert_eq!((first.write("worked", "lost"), second.write("worked", "kept")), (Ok(1), Ok(2)));
    second.send_offset("worked", "worked", 0).unwrap();
    assert_eq!(pipe(), ["before"]);

    let span = Some(Span { topic: "worked".into(), start: 1, end: 2, ..Span::default() });
    let window = Some(Window { group: "worked".into(), span, lease: 1 });
    let early = DecideRequest { window, timeout_ms: 30_000, ..DecideRequest::default() };
    let refused = block_on(DecisionsClient::new(cluster.grpc(1).channel).decide(early));
    let refused = refused.unwrap_err();
    assert!(refused.message().contains("offset 1 is not committed"), "{refused}");

    // Neither an offset that was pending nor a new one moves a pointer that a decision has moved.
    assert_eq!(first.send_offset("worked", "worked", 0), Err(ErrorCode::INVALID_REQUEST));
    second.end(true).unwrap();
    first.end(false).unwrap();
    wait_until("the end moves", || cluster.grpc(1).end("worked", 0) == 5);
    assert_eq!(settled_offset(&mut kafka, "worked", "worked"), 1);
    assert_eq!(pipe(), ["before", "kept"]);
    assert_eq!(settled_offset(&mut kafka, "worked", "worked"), 5, "the markers are decided on too");
}
