//! What may be done to trails, to mirrored topics and to immutable ones.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
};

use asof_kafka::ErrorCode;
use asof_proto::{
    batch::Compression,
    v1::{Reason, Refusal, TrimRequest, append_response::Outcome},
};

use crate::{
    DEFAULT_TRAIL,
    client::Kafka,
    entries,
    mirror::batch_of,
    patiently, records, run,
    support::{TestCluster, append_request, block_on, eventually, wait_until},
};

#[track_caller]
fn refused(cluster: &TestCluster, command: &str, why: &str) {
    patiently(cluster, command).run().exits(3).says(why);
}

pub fn no_door_writes_to_a_trail(cluster: &TestCluster) {
    let end = cluster.grpc(1).end(DEFAULT_TRAIL, 0);
    for (id, address) in (1..).zip(cluster.kafka_addresses()) {
        let outcome = cluster.grpc(id).append(append_request(DEFAULT_TRAIL, 0, &["{}"]));
        assert!(matches!(outcome, Outcome::Refused(why) if why.reason() == Reason::Denied));
        let batch = batch_of(["{}".into()], Compression::None);
        let outcome = Kafka::connect(&address).produce(DEFAULT_TRAIL, batch);
        assert_eq!(outcome, Err(ErrorCode::TOPIC_AUTHORIZATION_FAILED));
    }
    let produced = patiently(cluster, "produce asof.audit --audit").input("{}\n").run();
    produced.exits(3).says("only the cluster writes");
    refused(cluster, "topic delete asof.audit --yes", "immutable");
    refused(cluster, "topic alter asof.audit --set retention.ms=1", "immutable");
    refused(cluster, "topic alter asof.audit --reset immutable", "immutable");
    assert_eq!(cluster.grpc(1).end(DEFAULT_TRAIL, 0), end);
}

pub fn only_a_topic_that_never_held_a_record_becomes_a_trail(cluster: &TestCluster) {
    run(cluster, "topic create seeded --partitions 2");
    cluster.grpc(1).commit("seeded", 1, &["{}"]);
    let create = "topic create victim --set audit.topic=seeded";
    refused(cluster, create, "clients may have written");
    run(cluster, "topic trim seeded --before end --yes");
    refused(cluster, create, "clients may have written");
    cluster.grpc(1).commit("seeded", 0, &["it is still an ordinary topic"]);

    // Of a write and an adoption that race, one wins.
    run(cluster, "topic create source");
    for round in 0..4 {
        let trail = format!("contested-{round}");
        run(cluster, &format!("topic create {trail}"));
        let alter = patiently(cluster, &format!("topic alter source --set audit.topic={trail}"));
        let produce = patiently(cluster, &format!("produce {trail}")).input("{}\n");
        let alter = alter.spawn();
        let mut codes = [produce.run().code, alter.finish().code];
        codes.sort_unstable();
        assert_eq!(codes, [Some(0), Some(3)]);
    }
}

pub fn cycles_are_refused(cluster: &TestCluster) {
    run(cluster, "topic create a");
    run(cluster, "topic create b");
    run(cluster, "topic create c");
    refused(cluster, "topic alter a --set audit.topic=a", "its own audit trail");
    run(cluster, "topic alter a --set audit.topic=b");
    refused(cluster, "topic alter b --set audit.topic=a", "never mirrored");
    refused(cluster, "topic alter b --set audit.required=true", "never mirrored");
    refused(cluster, "topic alter c --set audit.topic=a", "mirrored itself");
    refused(cluster, "topic create c --set audit.topic=unwanted", "already exists");
    assert!(!run(cluster, "topic list").text().contains("unwanted"));
}

pub fn topics_and_trails_go_once_nothing_is_owed(cluster: &TestCluster) {
    run(cluster, "topic create first");
    run(cluster, "topic create busy --set audit.required=true --set audit.topic=first");
    cluster.grpc(1).commit("busy", 0, &["1"]);
    refused(cluster, "topic delete first --yes", "is the audit trail of \"busy\"");
    assert_eq!(entries(cluster, "busy", "first").len(), 1);
    run(cluster, "topic alter busy --set audit.topic=second");
    eventually("the old trail is deleted", || {
        let deleted = patiently(cluster, "topic delete first --yes").run();
        (deleted.code == Some(0)).then_some(()).ok_or(deleted)
    });

    // The topic goes while it is being written, and takes no acknowledged record's entry with it.
    let acknowledged = thread::scope(|scope| {
        let writer = scope.spawn(|| {
            let append = || cluster.grpc(2).append(append_request("busy", 0, &["2"]));
            std::iter::repeat_with(append)
                .take_while(|it| matches!(it, Outcome::Committed(_)))
                .count()
        });
        wait_until("it is being written", || cluster.grpc(1).end("busy", 0) > 5);
        wait_until("it is deleted", || {
            patiently(cluster, "topic delete busy --yes").run().code == Some(0)
        });
        writer.join().unwrap()
    });
    assert_eq!(records(cluster, "second", 0).len(), acknowledged);
}

pub fn no_trim_lands_after_a_topic_was_made_immutable(cluster: &TestCluster) {
    run(cluster, "topic create kept");
    let start = || eventually("a start", || cluster.grpc(1).offsets("kept", 0)).start;
    let has_failed = AtomicBool::new(false);
    let trim_for_ever = |id| {
        let node = cluster.grpc(id);
        while !has_failed.load(Relaxed) {
            node.commit("kept", 0, &["x"]);
            let request = TrimRequest { topic: "kept".into(), ..TrimRequest::default() };
            let refusal = block_on(node.admin().trim(request)).err();
            let refusal = refusal.as_ref().and_then(Refusal::from_status);
            if refusal.is_some_and(|refusal| refusal.reason() == Reason::Immutable) {
                return;
            }
        }
    };
    let start_then = thread::scope(|scope| {
        cluster.ids().into_iter().for_each(|id| drop(scope.spawn(move || trim_for_ever(id))));
        wait_until("trims are landing", || start() > 3);
        let altered = patiently(cluster, "topic alter kept --set immutable=true").run();
        has_failed.store(altered.code != Some(0), Relaxed);
        altered.exits(0);
        start()
    });
    assert_eq!(start(), start_then);
}
