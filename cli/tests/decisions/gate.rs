//! What the gate refuses. After each refusal, nothing has changed.

use asof_client::{Event, Reason as Why, Start};
use asof_proto::v1::{
    self, DecideRequest, GiveUp, Output, Reason, RenewRequest, Span, TakeRequest,
    groups_client::GroupsClient,
};

use crate::{
    client, decision, delivered, history, moved, output, patiently, pointer, run, stage,
    support::{TestCluster, block_on},
    taking,
};

#[track_caller]
fn refuses(cluster: &TestCluster, request: &DecideRequest, reason: Reason, text: &str) {
    let refusal = cluster.grpc(1).decide(request).unwrap_err();
    assert!(refusal.reason() == reason && refusal.message.contains(text), "{refusal:?}");
}

pub fn a_window_must_start_at_the_pointer_and_be_committed(cluster: &TestCluster) {
    stage(cluster, "start", &["a", "b", "c"]);
    let (grpc, out) = (cluster.grpc(1), |value| vec![output("start-out", value)]);
    let window = grpc.take(&taking("start", "w"));
    let over = |start, end| decision(&moved(&window, start, end), out("never"));
    refuses(cluster, &over(1, 3), Reason::NotAtPointer, "pointer in start/0 is at 0");
    refuses(cluster, &over(0, 4), Reason::OutOfRange, "offset 3 is not committed");
    refuses(cluster, &over(0, 0), Reason::Invalid, "at least one offset");
    let read = |topic: &str, end| vec![Span { topic: topic.into(), end, ..Span::default() }];
    let early = DecideRequest { reads: read("start-out", 1), ..over(0, 3) };
    refuses(cluster, &early, Reason::OutOfRange, "start-out/0 ends at 0");
    let unknown = DecideRequest { reads: read("nowhere", 0), ..over(0, 3) };
    refuses(cluster, &unknown, Reason::UnknownTopic, "nowhere");
    assert_eq!(pointer(cluster, "start"), None);

    let first = decision(&moved(&window, 0, 1), out("A"));
    grpc.decide(&DecideRequest { keep_lease: true, ..first }).unwrap();
    refuses(cluster, &over(0, 3), Reason::NotAtPointer, "is at 1");
    refuses(cluster, &over(2, 3), Reason::NotAtPointer, "is at 1");
    grpc.decide(&decision(&moved(&window, 1, 2), out("B"))).unwrap();
    refuses(cluster, &over(2, 3), Reason::WorkerFenced, "is void");
    assert_eq!(delivered(cluster, "start-out"), ["A", "B"]);
    assert_eq!(pointer(cluster, "start"), Some(2));
}

pub fn a_zombie_is_fenced(cluster: &TestCluster) {
    stage(cluster, "zombie", &["a"]);
    let (grpc, out) = (cluster.grpc(1), |value| vec![output("zombie-out", value)]);
    let slow = grpc.take(&TakeRequest { lease_ms: 100, ..taking("zombie", "slow") });
    let crashed = grpc.take(&taking("zombie", "next"));
    assert_eq!(grpc.try_take(&taking("zombie", "third")).unwrap().window, None);
    let restarted = grpc.take(&taking("zombie", "next"));
    for zombie in [&slow, &crashed] {
        // Its window does start at the pointer.
        assert_eq!(zombie.span, restarted.span);
        refuses(cluster, &decision(zombie, out("stale")), Reason::WorkerFenced, "is void");
        let renew =
            RenewRequest { window: Some(zombie.clone()), release: true, timeout_ms: 30_000 };
        assert!(!block_on(grpc.decisions().renew(renew)).unwrap().into_inner().held);
    }
    grpc.decide(&decision(&restarted, out("fresh"))).unwrap();
    refuses(cluster, &decision(&slow, out("stale")), Reason::WorkerFenced, "is void");
    assert_eq!(delivered(cluster, "zombie-out"), ["fresh"]);
}

pub fn a_decision_that_is_sent_again_counts_once(cluster: &TestCluster) {
    stage(cluster, "again", &["a", "b"]);
    let (grpc, one) = (cluster.grpc(1), TakeRequest { max_records: 1, ..taking("again", "w") });
    let first = decision(&grpc.take(&one), vec![output("again-out", "A")]);
    let id = grpc.decide(&first).unwrap();
    assert_eq!(grpc.decide(&first), Ok(id));
    grpc.decide(&decision(&grpc.take(&one), vec![output("again-out", "B")])).unwrap();
    refuses(cluster, &first, Reason::WorkerFenced, "is void");
    assert_eq!(delivered(cluster, "again-out"), ["A", "B"]);
}

pub fn one_output_that_is_not_admitted_refuses_the_whole_decision(cluster: &TestCluster) {
    stage(cluster, "whole", &["a"]);
    run(cluster, "topic create small --set max.message.bytes=200 --set retention.ms=86400000");
    run(cluster, "topic create strict --set schema.validation=id");
    run(cluster, "topic create mirrored --set audit.topic=whole-trail");
    block_on(client(cluster).claim("mirrored", 0)).unwrap();
    run(cluster, "topic create keyed --set cleanup.policy=compact");
    let grpc = cluster.grpc(1);
    let window = grpc.take(&taking("whole", "w"));
    let mut future = output("small", "x");
    future.record.as_mut().unwrap().timestamp = Some(i64::MAX / 2);
    for (bad, reason, text) in [
        (output("nowhere", "x"), Reason::UnknownTopic, "nowhere"),
        (Output { partition: Some(1), ..output("small", "x") }, Reason::UnknownPartition, "small"),
        (output("small", &"x".repeat(200)), Reason::TooLarge, "max.message.bytes"),
        (output("whole-out", &"x".repeat(10 << 20)), Reason::TooLarge, "at most 10 MiB"),
        (output("strict", "x"), Reason::SchemaViolation, "strict/0"),
        (output("mirrored", "x"), Reason::WriterFenced, "claim"),
        (output("keyed", "x"), Reason::Invalid, "needs a key"),
        (output("whole-trail", "x"), Reason::Denied, "audit trail"),
        (output("asof.decisions", "x"), Reason::Invalid, "only the cluster"),
        (future, Reason::InvalidTimestamp, "ahead"),
    ] {
        refuses(cluster, &decision(&window, vec![output("whole-out", "never"), bad]), reason, text);
    }
    assert_eq!((pointer(cluster, "whole"), history(cluster, "whole")), (None, Vec::new()));
    grpc.decide(&decision(&window, vec![output("whole-out", "A"), output("small", "B")])).unwrap();
    assert_eq!([delivered(cluster, "whole-out"), delivered(cluster, "small")], [["A"], ["B"]]);
}

pub fn malformed_requests_are_told_why(cluster: &TestCluster) {
    stage(cluster, "odd", &["a"]);
    let (grpc, good) = (cluster.grpc(1), || taking("odd", "w"));
    for (bad, text) in [
        (TakeRequest { group: String::new(), ..good() }, "a group's name"),
        (TakeRequest { topics: Vec::new(), ..good() }, "at least one topic"),
        (TakeRequest { worker: "w".repeat(256), ..good() }, "a worker's name"),
        (TakeRequest { lease_ms: 1, ..good() }, "a lease lasts"),
    ] {
        let refusal = grpc.try_take(&bad).unwrap_err();
        assert!(refusal.message.contains(text), "{refusal}");
    }
    let window = grpc.take(&good());
    let good = || decision(&window, Vec::new());
    let backwards = Span { topic: "odd".into(), start: 1, ..Span::default() };
    for (bad, text) in [
        (DecideRequest::default(), "needs a window"),
        (DecideRequest { give_up: Some(GiveUp::default()), ..good() }, "needs a reason"),
        (DecideRequest { outputs: vec![Output::default()], ..good() }, "has no record"),
        (DecideRequest { reads: vec![backwards.clone(); 257], ..good() }, "at most 256"),
        (DecideRequest { reads: vec![backwards], ..good() }, "run backwards"),
    ] {
        refuses(cluster, &bad, Reason::Invalid, text);
    }
    assert_eq!(pointer(cluster, "odd"), None);
}

pub fn nothing_moves_a_decided_pointer_unrecorded(cluster: &TestCluster) {
    stage(cluster, "moved", &["a", "b", "c"]);
    let (grpc, client) = (cluster.grpc(1), client(cluster));
    let one = TakeRequest { max_records: 1, ..taking("moved", "w") };
    grpc.decide(&decision(&grpc.take(&one), Vec::new())).unwrap();

    let mut consumer = block_on(client.consumer("moved", ["moved"]).open()).unwrap();
    while !matches!(block_on(consumer.next()).unwrap(), Some(Event::Record(_))) {}
    let refused = block_on(consumer.commit()).unwrap_err();
    assert!(refused.to_string().contains("only a decision"), "{refused}");
    assert_eq!(grpc.try_take(&one).unwrap_err().reason(), Reason::GroupActive);
    block_on(consumer.close()).unwrap();

    let mut groups = GroupsClient::new(grpc.channel.clone());
    let (group, topic) = ("moved".to_owned(), "moved".to_owned());
    let pointers = vec![v1::Pointer { topic: topic.clone(), offset: Some(0), ..<_>::default() }];
    let rewind =
        v1::CommitRequest { group: group.clone(), pointers, rewind: true, ..<_>::default() };
    assert!(block_on(groups.commit(rewind)).unwrap().get_ref().pointers[0].objection.is_some());
    let partitions = vec![v1::TopicPartition { topic, partition: 0 }];
    let unset = v1::DeletePointersRequest { group, partitions, timeout_ms: 30_000 };
    assert!(
        block_on(groups.delete_pointers(unset)).unwrap().get_ref().pointers[0].objection.is_some()
    );

    let held = grpc.take(&one);
    let seek = || block_on(client.seek_group("moved", "moved", &[], Start::Latest));
    assert_eq!(seek().unwrap_err().reason(), Some(Why::GroupActive));
    assert_eq!(
        block_on(client.delete_group("moved")).unwrap_err().reason(),
        Some(Why::GroupActive)
    );
    assert_eq!(pointer(cluster, "moved"), Some(1));
    grpc.decide(&decision(&held, Vec::new())).unwrap();
    seek().unwrap();
    run(cluster, "group seek moved moved --to 1");
    block_on(client.delete_group("moved")).unwrap();
    let story =
        history(cluster, "moved").into_iter().map(|it| format!("{:?} {}", it.kind, it.window));
    assert_eq!(
        story.collect::<Vec<_>>(),
        [
            "Processed moved/0@0",
            "Processed moved/0@1",
            "Seek moved/0@2",
            "Seek moved/0@3..1",
            "GroupDeleted moved/0@1..1"
        ]
    );
}

pub fn a_worker_never_jumps_over_removed_records(cluster: &TestCluster) {
    stage(cluster, "lost", &["a", "b", "c", "d", "e"]);
    let (grpc, one) = (cluster.grpc(1), TakeRequest { max_records: 1, ..taking("lost", "w") });
    run(cluster, "topic trim lost --before 1 --yes");
    let first = grpc.take(&one);
    assert_eq!(first, moved(&first, 1, 2), "a new group begins at the start");
    grpc.decide(&decision(&first, Vec::new())).unwrap();
    run(cluster, "topic trim lost --before 4 --yes");
    let pipe = || patiently(cluster, "pipe lost lost-out --group lost --to-end -- cat");
    pipe().run().exits(3).says("offsets 2 to 3 of lost/0 were removed");
    run(cluster, "group seek lost lost --to earliest");
    pipe().ok();
    assert_eq!(delivered(cluster, "lost-out"), ["e"]);
}
