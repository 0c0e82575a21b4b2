//! Transactions, as Kafka's requests and native readers see them.

mod compacted;
mod cuts;
mod faults;
mod native;
mod producer;
mod workers;

use std::collections::BTreeSet;

use asof_kafka::{
    ErrorCode, delete_topics, describe_producers, describe_transactions, fetch, find_coordinator,
    list_offsets, list_transactions, offset_fetch,
};
use asof_proto::batch::{Compression, Stamp};

use self::{
    native::*,
    producer::{Outcome, Producer, persistently},
    workers::a_worker_decides_only_on_what_committed,
};
use crate::{
    client::*,
    connect, stories,
    support::{TestCluster, wait_until},
};

#[test]
fn a_cut_splits_no_transaction() {
    cuts::while_two_producers_overlap(&TestCluster::start(3));
}

#[test]
fn on_three_nodes() {
    stories!(
        &TestCluster::start(3),
        an_open_transaction_hides_everything_from_its_first_offset,
        aborted_transactions_are_listed_from_any_offset,
        a_late_end_leaves_the_next_transaction_alone,
        a_write_outside_an_open_transaction_is_refused,
        a_new_producer_aborts_what_the_old_one_left,
        a_transaction_that_outlasts_its_timeout_is_aborted,
        offsets_move_only_with_a_commit,
        a_deleted_topic_holds_no_transaction_up,
        transactions_are_described_and_listed,
        native_readers_see_only_what_committed,
        only_what_committed_is_mirrored,
        a_worker_decides_only_on_what_committed,
        a_backup_holds_only_what_committed,
    );
}

/// A connection to node 1, which has made these topics.
fn with_topics(cluster: &TestCluster, topics: &[&str]) -> Kafka {
    let mut kafka = connect(cluster, 1);
    topics.iter().for_each(|topic| kafka.create(topic, 1, &[]));
    kafka
}

fn stable_fetching(topic: &str, offset: i64, max_wait_ms: i32) -> fetch::Request {
    fetch::Request { isolation_level: 1, ..fetching(topic, &[offset], max_wait_ms) }
}

#[track_caller]
fn fetch_stable(kafka: &mut Kafka, topic: &str, offset: i64) -> fetch::PartitionResponse {
    let fetch = || {
        let fetched =
            kafka.call(&stable_fetching(topic, offset, 0)).responses.remove(0).partitions.remove(0);
        checked(fetched.error_code, fetched)
    };
    persistently(fetch).unwrap()
}

/// What a `read_committed` consumer delivers of a response. As KafkaJS does, it takes up at most
/// one aborted transaction for each batch, in the order listed.
fn delivered(fetched: &fetch::PartitionResponse) -> Vec<String> {
    let mut listed = fetched.aborted_transactions.iter().flatten().peekable();
    let (mut aborting, mut values) = (BTreeSet::new(), Vec::new());
    for batch in batches(fetched) {
        let begun = listed.next_if(|it| it.first_offset <= batch.base_offset().0 as i64);
        aborting.extend(begun.map(|it| it.producer_id));
        if let Some(marker) = batch.marker() {
            aborting.remove(&marker.producer);
        } else if !batch.stamp().is_some_and(|stamp| aborting.contains(&stamp.id)) {
            let records = batch.records().unwrap().map(|record| record.unwrap().1.value.unwrap());
            values.extend(records.map(|value| String::from_utf8(value.into()).unwrap()));
        }
    }
    values
}

/// What is delivered from `offset` on, once no transaction is open.
#[track_caller]
fn committed(kafka: &mut Kafka, topic: &str, mut offset: i64) -> Vec<String> {
    let mut values = Vec::new();
    wait_until("the topic is read to its end", || {
        let fetched = fetch_stable(kafka, topic, offset);
        values.extend(delivered(&fetched));
        offset = batches(&fetched).last().map_or(offset, |last| last.end_offset().0 as i64);
        offset == fetched.high_watermark
    });
    values
}

fn group_offset(kafka: &mut Kafka, group: &str, topic: &str, require_stable: bool) -> Outcome<i64> {
    let topics = Some(vec![offset_fetch::Topic { name: topic.into(), partition_indexes: vec![0] }]);
    let request =
        offset_fetch::Request { group_id: group.into(), topics, require_stable, groups: vec![] };
    persistently(|| {
        let answer = kafka.call_at(7, &request);
        checked(answer.error_code, ())?;
        let partition = &answer.topics[0].partitions[0];
        checked(partition.error_code, partition.committed_offset)
    })
}

/// The group's offset, once no transaction holds it.
#[track_caller]
fn settled_offset(kafka: &mut Kafka, group: &str, topic: &str) -> i64 {
    crate::support::eventually("the offset is stable", || group_offset(kafka, group, topic, true))
}

fn describe(kafka: &mut Kafka, name: &str) -> Outcome<describe_transactions::Transaction> {
    let request = describe_transactions::Request { transactional_ids: vec![name.into()] };
    persistently(|| {
        let described = kafka.call(&request).transaction_states.remove(0);
        checked(described.error_code, described)
    })
}

fn an_open_transaction_hides_everything_from_its_first_offset(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    // With one replica, two of the nodes have to ask the third.
    assert_eq!(kafka.try_create(new_topic("open", 1, 1, &[])).error_code, ErrorCode::NONE);
    let mut producer = Producer::new(cluster, 2, "open");
    assert_eq!(producer.write("open", "in"), Ok(0));
    assert_eq!(kafka.produce("open", one("plain")), Ok(1));
    let mut readers = cluster.ids().into_iter().map(|id| connect(cluster, id)).collect::<Vec<_>>();
    for reader in &mut readers {
        let fetched = fetch_stable(reader, "open", 0);
        assert_eq!((fetched.last_stable_offset, fetched.high_watermark), (0, 2));
        assert!(batches(&fetched).is_empty());
        assert_eq!(values(&reader.fetch("open", 0)), ["in", "plain"]);
        for (timestamp, stable, whole) in [(LATEST, 0, 2), (1, -1, 0)] {
            let partitions = vec![list_offsets::Partition { timestamp, ..<_>::default() }];
            let topics = vec![list_offsets::Topic { name: "open".into(), partitions }];
            let request = list_offsets::Request { isolation_level: 1, topics, ..<_>::default() };
            assert_eq!(reader.call(&request).topics[0].partitions[0].offset, stable);
            assert_eq!(reader.offset_at("open", timestamp).unwrap().0, whole);
        }
        reader.send(12, &stable_fetching("open", 0, PATIENCE_MS));
    }
    producer.end(true).unwrap();
    for reader in &mut readers {
        let fetched = reader.receive::<fetch::Request>(12).responses.remove(0).partitions.remove(0);
        assert_eq!(
            (delivered(&fetched), fetched.last_stable_offset),
            (vec!["in".into(), "plain".into()], 3)
        );
    }
}

fn aborted_transactions_are_listed_from_any_offset(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["aborts"]);
    let mut producer = Producer::older(cluster, 1, "aborts");
    producer.transact("aborts", "before", true);
    for (value, is_commit) in [("lost", false), ("kept", true), ("lost", false)] {
        producer.transact("aborts", value, is_commit);
    }
    assert_eq!(committed(&mut kafka, "aborts", 2), ["kept"]);
    let listed = fetch_stable(&mut kafka, "aborts", 2).aborted_transactions.unwrap();
    let listed: Vec<_> = listed.iter().map(|it| (it.producer_id, it.first_offset)).collect();
    assert_eq!(listed, [(producer.id, 2), (producer.id, 6)]);

    // A reader that starts at 10 meets these two in the opposite order to that of their starts.
    let mut other = Producer::new(cluster, 2, "aborts too");
    assert_eq!((producer.write("aborts", "lost"), other.write("aborts", "lost")), (Ok(8), Ok(9)));
    assert_eq!((other.write("aborts", "lost"), producer.write("aborts", "lost")), (Ok(10), Ok(11)));
    assert_eq!((producer.end(false), other.end(false)), (Ok(()), Ok(())));
    producer.transact("aborts", "after", true);
    for offset in 5..=14 {
        assert_eq!(committed(&mut kafka, "aborts", offset), ["after"], "from {offset}");
    }
}

fn a_late_end_leaves_the_next_transaction_alone(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["late"]);
    let mut producer = Producer::new(cluster, 3, "late");
    for is_commit in [true, false] {
        let (late_write, late_end) = (producer.batch("late", "first"), producer.ending(is_commit));
        producer.transact("late", &format!("first {is_commit}"), is_commit);
        producer.write("late", &format!("second {}", !is_commit)).unwrap();
        assert_eq!(kafka.call_at(5, &late_end).error_code, ErrorCode::PRODUCER_FENCED);
        assert_eq!(
            producer.produce_at(12, "late", late_write),
            Err(ErrorCode::INVALID_PRODUCER_EPOCH)
        );
        producer.transact("late", &format!("third {}", !is_commit), !is_commit);
    }
    assert_eq!(committed(&mut kafka, "late", 0), ["first true", "second true", "third true"]);
}

fn a_write_outside_an_open_transaction_is_refused(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["stray", "unwritten"]);
    let mut producer = Producer::older(cluster, 1, "stray");
    let faults = [ErrorCode::OPERATION_NOT_ATTEMPTED, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION];
    assert_eq!(producer.add(&["stray", "absent"]), faults);
    assert_eq!(producer.end(true), Err(ErrorCode::INVALID_TXN_STATE));
    let batch = producer.batch("stray", "never");
    assert_eq!(producer.produce_at(7, "stray", batch.clone()), Err(ErrorCode::INVALID_TXN_STATE));
    assert_eq!(
        producer.produce_at(11, "stray", batch.clone()),
        Err(ErrorCode::TRANSACTION_ABORTABLE)
    );
    assert_eq!(
        kafka.produce("stray", batch),
        Err(ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED)
    );
    let request = producer.offset_request("stray", "stray", 0);
    assert_eq!(producer.offset_at(3, &request), Err(ErrorCode::INVALID_TXN_STATE));

    assert_eq!(producer.write("stray", "in"), Ok(0));
    assert_eq!(producer.add(&["unwritten"]), [ErrorCode::NONE]);
    let stamp = Some(Stamp { id: producer.id, epoch: producer.epoch, sequence: 1 });
    let plain = batch_of(&[record(1, "never")], Compression::None, stamp);
    assert_eq!(kafka.produce("stray", plain), Err(ErrorCode::INVALID_TXN_STATE));
    producer.end(true).unwrap();
    for topic in ["stray", "unwritten"] {
        let late = producer.batch(topic, "never");
        assert_eq!(producer.produce_at(7, topic, late), Err(ErrorCode::INVALID_TXN_STATE));
    }
    assert_eq!(committed(&mut kafka, "stray", 0), ["in"]);
    assert_eq!(kafka.offset_at("unwritten", LATEST), Ok((0, -1)));
}

fn a_new_producer_aborts_what_the_old_one_left(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["fence"]);
    let mut old = Producer::new(cluster, 1, "fence");
    assert_eq!((old.write("fence", "old"), old.send_offset("fence", "fence", 1)), (Ok(0), Ok(())));
    let mut new = Producer::new(cluster, 2, "fence");
    assert_eq!(group_offset(&mut kafka, "fence", "fence", true), Ok(-1));
    assert_eq!(new.write("fence", "new"), Ok(2));
    assert_eq!(old.write("fence", "old"), Err(ErrorCode::INVALID_PRODUCER_EPOCH));
    assert_eq!(old.send_offset("fence", "fence", 1), Err(ErrorCode::INVALID_PRODUCER_EPOCH));
    assert_eq!(old.end(true), Err(ErrorCode::PRODUCER_FENCED));
    assert_eq!(kafka.call_at(1, &old.ending(true)).error_code, ErrorCode::INVALID_PRODUCER_EPOCH);
    assert_eq!(old.init(1000), Err(ErrorCode::PRODUCER_FENCED));
    new.end(true).unwrap();
    assert_eq!(committed(&mut kafka, "fence", 0), ["new"]);
}

fn a_transaction_that_outlasts_its_timeout_is_aborted(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["slow"]);
    for timeout_ms in [-1, 0, 900_001] {
        let refused = Producer::with_timeout(cluster, 1, "slow", timeout_ms).err();
        assert_eq!(refused, Some(ErrorCode::INVALID_TRANSACTION_TIMEOUT));
    }
    let mut producer = Producer::with_timeout(cluster, 1, "slow", 200).unwrap();
    // On a slow machine the timeout may pass before the write is in.
    while producer.write("slow", "late").is_err() {
        producer.init(200).unwrap();
    }
    kafka.produce("slow", one("plain")).unwrap();
    assert_eq!(committed(&mut kafka, "slow", 0), ["plain"]);
    assert_eq!(producer.end(true), Err(ErrorCode::PRODUCER_FENCED));
    persistently(|| producer.init(600_000)).unwrap();
    producer.transact("slow", "in time", true);
    assert_eq!(committed(&mut kafka, "slow", 0), ["plain", "in time"]);
}

fn offsets_move_only_with_a_commit(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["input"]);
    kafka.produce("input", batch_of(&vec![record(1, "v"); 9], Compression::None, None)).unwrap();
    for mut producer in
        [Producer::older(cluster, 2, "reads"), Producer::new(cluster, 3, "reads v2")]
    {
        let (group, mut standing) = (producer.name.clone(), -1);
        for (offset, is_commit) in [(3, false), (4, true), (5, false), (6, true)] {
            producer.send_offset(&group, "input", offset).unwrap();
            assert_eq!(group_offset(&mut kafka, &group, "input", false), Ok(standing));
            let unstable = group_offset(&mut kafka, &group, "input", true);
            assert_eq!(unstable, Err(ErrorCode::UNSTABLE_OFFSET_COMMIT));
            producer.end(is_commit).unwrap();
            standing = if is_commit { offset } else { standing };
            assert_eq!(settled_offset(&mut kafka, &group, "input"), standing);
        }
        assert_eq!(producer.send_offset(&group, "input", 10), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
        let mut zombie = producer.offset_request(&group, "input", 7);
        (zombie.member_id, zombie.generation_id) = ("evicted".into(), 1);
        assert_eq!(producer.offset_at(3, &zombie), Err(ErrorCode::UNKNOWN_MEMBER_ID));
        producer.end(true).unwrap();
        assert_eq!(settled_offset(&mut kafka, &group, "input"), 6);
    }
}

fn a_deleted_topic_holds_no_transaction_up(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["doomed", "spared"]);
    let mut producer = Producer::new(cluster, 1, "doomed");
    assert_eq!((producer.write("doomed", "a"), producer.write("spared", "a")), (Ok(0), Ok(0)));
    let topics = vec![delete_topics::Topic { name: Some("doomed".into()), ..<_>::default() }];
    let deleted = kafka.call(&delete_topics::Request { topics, ..<_>::default() });
    assert_eq!(deleted.responses[0].error_code, ErrorCode::NONE);
    producer.end(true).unwrap();
    producer.transact("spared", "b", true);
    assert_eq!(committed(&mut kafka, "spared", 0), ["a", "b"]);
}

fn transactions_are_described_and_listed(cluster: &TestCluster) {
    let mut kafka = with_topics(cluster, &["shown"]);
    assert_eq!(describe(&mut kafka, "shown").err(), Some(ErrorCode::TRANSACTIONAL_ID_NOT_FOUND));
    let mut producer = Producer::new(cluster, 1, "shown");
    assert_eq!(describe(&mut kafka, "shown").unwrap().transaction_state, "Empty");
    kafka.produce("shown", one("plain")).unwrap();
    producer.write("shown", "a").unwrap();
    let open = describe(&mut kafka, "shown").unwrap();
    assert_eq!((&*open.transaction_state, open.producer_id), ("Ongoing", producer.id));
    assert_eq!(
        open.topics,
        [describe_transactions::Topic { topic: "shown".into(), partitions: vec![0] }]
    );

    let topics =
        vec![describe_producers::Topic { name: "shown".into(), partition_indexes: vec![0] }];
    let mut known =
        connect(cluster, cluster.leader("shown")).call(&describe_producers::Request { topics });
    assert_eq!(
        known.topics.remove(0).partitions[0].active_producers[0].current_txn_start_offset,
        1
    );

    let listers = |state: &str, duration_filter, producer_id| -> Vec<u32> {
        let (state_filters, producer_id_filters) = (vec![state.into()], vec![producer_id]);
        let request =
            list_transactions::Request { state_filters, producer_id_filters, duration_filter };
        let lists = |&id: &u32| !connect(cluster, id).call(&request).transaction_states.is_empty();
        cluster.ids().into_iter().filter(lists).collect()
    };
    assert_eq!(listers("Ongoing", -1, producer.id), [coordinator(&mut kafka, "shown")]);
    assert!(listers("Ongoing", 3_600_000, producer.id).is_empty());
    assert!(listers("Empty", -1, producer.id).is_empty());
    producer.end(true).unwrap();
    wait_until("it is complete", || {
        describe(&mut kafka, "shown").unwrap().transaction_state == "CompleteCommit"
    });
}

fn coordinator(kafka: &mut Kafka, name: &str) -> u32 {
    let find = find_coordinator::Request { key: name.into(), key_type: 1, ..<_>::default() };
    let found = persistently(|| {
        let found = kafka.call_at(2, &find);
        checked(found.error_code, found.node_id as u32)
    });
    found.unwrap()
}
