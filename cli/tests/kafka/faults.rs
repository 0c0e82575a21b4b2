//! The gate, the ends and the order of writes while nodes fail.

use std::net::{Shutdown, TcpStream};

use asof_kafka::{ErrorCode, find_coordinator, metadata, produce};
use asof_proto::batch::{Compression, Stamp};

use crate::{
    client::*,
    cluster_with, connect,
    support::{TestCluster, eventually, wait_until},
};

/// Three nodes with a topic `t` that holds "before", and its leader.
fn cluster_with_history(flags: &[&str]) -> (TestCluster, u32) {
    let mut cluster = cluster_with(3, flags);
    connect(&cluster, 1).create("t", 1, &[]);
    assert_eq!(connect(&cluster, 1).produce("t", one("before")), Ok(0));
    cluster.heal();
    let leader = cluster.leader("t");
    (cluster, leader)
}

/// Heals the cluster, and asserts that the next write directly follows "before".
#[track_caller]
fn assert_nothing_was_written(cluster: &mut TestCluster) {
    cluster.heal();
    assert_eq!(connect(cluster, 1).produce("t", one("after")), Ok(1));
    for id in cluster.ids() {
        assert_eq!(values(&connect(cluster, id).fetch("t", 0)), ["before", "after"]);
    }
}

#[test]
fn without_a_quorum_every_acks_is_refused_and_only_the_past_is_served() {
    let (mut cluster, leader) = cluster_with_history(&[]);
    let mut senders = [-1, 1, 0].map(|acks| (acks, connect(&cluster, leader)));
    cluster.pause(&cluster.others(leader));
    for (acks, sender) in &mut senders {
        sender.submit(&produce::Request { acks: *acks, ..production("t", 0, one("refused")) });
    }
    let [(_, all), (_, one), (_, none)] = &mut senders;
    assert_eq!(all.outcome(), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    assert_eq!(one.outcome(), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    assert_eq!(none.frame(), None);

    let mut kafka = connect(&cluster, leader);
    wait_until("it gives up the lead", || kafka.topic("t").partitions[0].leader_id == -1);
    let metadata = kafka.call(&metadata_of("t", false));
    assert_eq!(metadata.topics[0].partitions[0].error_code, ErrorCode::LEADER_NOT_AVAILABLE);
    // A client that was told of this node alone would never find the majority.
    wait_until("it has lost both", || kafka.topic("t").partitions[0].isr_nodes == [leader as i32]);
    assert_eq!(kafka.call(&metadata_of("t", false)).brokers.len(), 3);
    let past = kafka.fetch("t", 0);
    assert_eq!((values(&past), past.high_watermark), (vec!["before".to_owned()], -1));
    // Any of these, answered from what the node knows, would make a consumer reset.
    for offset in [1, 2] {
        assert_eq!(kafka.fetch("t", offset).error_code, ErrorCode::NOT_LEADER_OR_FOLLOWER);
    }
    assert_eq!(kafka.offset_at("t", LATEST), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    assert_eq!(kafka.topic("unheard-of").error_code, ErrorCode::LEADER_NOT_AVAILABLE);
    assert_eq!(kafka.fetch("unheard-of", 0).error_code, ErrorCode::NOT_LEADER_OR_FOLLOWER);
    assert_eq!(kafka.try_create(new_topic("u", 1, 1, &[])).error_code, ErrorCode::NOT_CONTROLLER);
    assert_nothing_was_written(&mut cluster);
}

#[test]
fn a_node_that_has_just_started_lists_every_broker() {
    let (mut cluster, _) = cluster_with_history(&[]);
    for id in cluster.ids() {
        cluster.kill(&[id]);
        cluster.node_mut(id).start().unwrap();
        let address = &cluster.node(id).spec.kafka_listen;
        wait_until("it listens", || TcpStream::connect(address).is_ok());
        let no_topics = metadata::Request { topics: Some(Vec::new()), ..Default::default() };
        let first = eventually("it answers", || {
            connect(&cluster, id).try_call(&no_topics).ok_or("it closed the connection")
        });
        assert_eq!(Vec::from_iter(first.brokers.iter().map(|b| b.node_id as u32)), cluster.ids());
        cluster.heal();
    }
}

#[test]
fn a_sender_that_leaves_withdraws_its_write_unless_it_never_meant_to_wait() {
    let (mut cluster, leader) = cluster_with_history(&[]);
    let mut senders = [0, 1].map(|_| connect(&cluster, leader));
    // The first leaves while its write waits for a quorum, and the second before it is read.
    for (sender, paused) in senders.iter_mut().zip([cluster.others(leader), vec![leader]]) {
        sender.topic("t");
        cluster.pause(&paused);
        sender.submit(&production("t", 0, one("withdrawn")));
        sender.socket.shutdown(Shutdown::Write).unwrap();
        cluster.resume(&[leader]);
        // The node closes once it has seen the sender go, and the quorum returns right then.
        sender.frame();
        cluster.resume(&paused);
    }
    assert_nothing_was_written(&mut cluster);

    let mut kafka = connect(&cluster, cluster.leader("t"));
    for _ in 0..1000 {
        kafka.post(&produce::Request { acks: 0, ..production("t", 0, one("posted")) });
    }
    drop(kafka);
    let mut kafka = connect(&cluster, 1);
    wait_until("all are written", || kafka.offset_at("t", LATEST) == Ok((1002, -1)));
}

#[test]
fn a_deposed_leader_does_not_pass_off_its_end_as_current() {
    let (cluster, old) = cluster_with_history(&[]);
    let mut readers = [0, 1, 2].map(|_| connect(&cluster, old));
    readers.iter_mut().for_each(|reader| assert_eq!(reader.fetch("t", 1).high_watermark, 1));
    cluster.pause(&[old]);
    let mut kafka = connect(&cluster, cluster.others(old)[0]);
    let epoch = eventually("another node leads", || match kafka.topic("t").partitions.remove(0) {
        led if led.leader_id > 0 && led.leader_id != old as i32 => Ok(led.leader_epoch),
        other => Err(other),
    });
    assert_eq!(kafka.produce("t", one("after")), Ok(1));
    let stored = kafka.fetch("t", 0).records.unwrap();
    assert!(epoch > i32::from_be_bytes(stored[12..16].try_into().unwrap()));

    (0..).zip(&mut readers).for_each(|(offset, r)| r.send(12, &fetching("t", &[offset], 100)));
    cluster.resume(&[old]);
    for reader in &mut readers {
        let response = reader.receive::<asof_kafka::fetch::Request>(12);
        let fetched = &response.responses[0].partitions[0];
        assert_ne!(fetched.error_code, ErrorCode::OFFSET_OUT_OF_RANGE);
        assert!([-1, 2].contains(&fetched.high_watermark), "{fetched:?}");
    }
}

/// Writes through a follower with five requests in flight, and kills the leader midway.
fn write_through_a_failover(is_idempotent: bool) -> (Vec<Result<i64, ErrorCode>>, Vec<String>) {
    let (mut cluster, leader) = cluster_with_history(&[]);
    let via = cluster.others(leader)[0];
    let (mut kafka, mut outcomes) = (connect(&cluster, via), Vec::new());
    for sequence in 0..200 {
        let stamp = is_idempotent.then_some(Stamp { id: 7, epoch: 0, sequence });
        let batch = batch_of(&[record(1, sequence.to_string())], Compression::None, stamp);
        kafka.submit(&production("t", 0, batch));
        if sequence == 100 {
            cluster.kill(&[leader]);
        }
        outcomes.extend((sequence >= 4).then(|| kafka.outcome()));
    }
    outcomes.extend((0..4).map(|_| kafka.outcome()));
    let brokers = kafka.call(&metadata_of("t", false)).brokers;
    assert_eq!(Vec::from_iter(brokers.iter().map(|b| b.node_id as u32)), cluster.others(leader));
    (outcomes, values(&kafka.fetch("t", 0)))
}

#[test]
fn an_idempotent_producer_never_notices_a_failover() {
    let (outcomes, log) = write_through_a_failover(true);
    assert_eq!(outcomes, Vec::from_iter((1..=200).map(Ok)));
    assert_eq!(log[1..], Vec::from_iter((0..200).map(|number| number.to_string())));
}

#[test]
fn a_plain_producer_is_told_only_of_writes_that_are_in_doubt() {
    let (outcomes, log) = write_through_a_failover(false);
    assert!(outcomes.iter().filter(|outcome| outcome.is_err()).count() <= 5, "{outcomes:?}");
    for (number, outcome) in outcomes.into_iter().enumerate() {
        match outcome {
            Ok(offset) => assert_eq!(log[offset as usize], number.to_string()),
            Err(code) => assert_eq!(code, ErrorCode::REQUEST_TIMED_OUT),
        }
    }
    let numbers = log[1..].iter().map(|value| value.parse::<u32>().unwrap());
    assert!(numbers.is_sorted_by(|a, b| a < b), "{log:?}");
}

#[test]
fn in_single_address_mode_every_node_is_the_same_one_broker() {
    let (mut cluster, _) = cluster_with_history(&["--kafka-single-address"]);
    connect(&cluster, 1).create("wide", 6, &[]);
    for (round, id) in (0..).zip(cluster.ids()) {
        let mut kafka = connect(&cluster, id);
        let metadata = kafka.call(&metadata_of("wide", false));
        let [broker] = &metadata.brokers[..] else { panic!("{metadata:?}") };
        assert_eq!(format!("{}:{}", broker.host, broker.port), cluster.node(id).spec.kafka_listen);
        assert_eq!((broker.node_id, metadata.controller_id), (0, 0));
        let find = find_coordinator::Request { key: "g".into(), ..Default::default() };
        let coordinator = kafka.call_at(2, &find);
        assert_eq!((coordinator.node_id, coordinator.port), (0, broker.port));
        for partition in &metadata.topics[0].partitions {
            assert_eq!(partition.leader_id, 0);
            kafka.submit(&production("wide", partition.partition_index, one("v")));
            assert_eq!(kafka.outcome(), Ok(round));
        }
    }

    // A consumer has nowhere else to go, so it waits, and resumes by itself.
    let mut reader = connect(&cluster, 1);
    cluster.kill(&[2, 3]);
    let frozen = reader.fetch("t", 1);
    assert_eq!((frozen.error_code, frozen.high_watermark), (ErrorCode::NONE, -1));
    reader.send(12, &fetching("t", &[1], 2 * PATIENCE_MS));
    cluster.heal();
    assert_eq!(connect(&cluster, 2).produce("t", one("after")), Ok(1));
    let resumed = reader.receive::<asof_kafka::fetch::Request>(12);
    assert_eq!(values(&resumed.responses[0].partitions[0]), ["after"]);
}
