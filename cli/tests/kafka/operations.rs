//! What an operator's tools ask.

use asof_kafka::{
    ErrorCode, alter_partition_reassignments as alter, describe_log_dirs, describe_producers,
    describe_transactions, elect_leaders, list_partition_reassignments as list, list_transactions,
};
use asof_proto::batch::{Compression, Stamp};

use crate::{
    client::*,
    cluster_with, connect,
    support::{eventually, wait_until},
};

fn reassign(kafka: &mut Kafka, replicas: Option<&[i32]>) -> ErrorCode {
    let partitions =
        vec![alter::Partition { partition_index: 0, replicas: replicas.map(Vec::from) }];
    let topics = vec![alter::Topic { name: "t".into(), partitions }];
    kafka.call(&alter::Request { topics, ..<_>::default() }).responses[0].partitions[0].error_code
}

fn moves(kafka: &mut Kafka) -> Vec<list::PartitionResponse> {
    let listed = kafka.call(&list::Request::default());
    assert_eq!(listed.error_code, ErrorCode::NONE);
    listed.topics.into_iter().flat_map(|topic| topic.partitions).collect()
}

fn elect(kafka: &mut Kafka, election_type: i8) -> ErrorCode {
    let topic_partitions =
        Some(vec![elect_leaders::Topic { topic: "t".into(), partitions: vec![0] }]);
    let request = elect_leaders::Request { election_type, topic_partitions, ..<_>::default() };
    kafka.call(&request).replica_election_results[0].partition_result[0].error_code
}

#[test]
fn partitions_are_described_moved_and_given_their_preferred_leaders() {
    let mut cluster = cluster_with(3, &[]);
    cluster.asof("node balance --automatic false").ok();
    let mut kafka = connect(&cluster, 2);
    kafka.create("t", 1, &[]);
    let stamp = Stamp { id: 7, epoch: 0, sequence: 0 };
    let batch = batch_of(&[record(1, "a"), record(2, "b")], Compression::None, Some(stamp));
    assert_eq!(kafka.produce("t", batch.clone()), Ok(0));

    let topics =
        vec![describe_producers::Topic { name: "t".into(), partition_indexes: vec![0, 9] }];
    let (known, unknown) = eventually("node 2 has the batch", || {
        let described = kafka.call(&describe_producers::Request { topics: topics.clone() });
        let partitions = &described.topics[0].partitions;
        partitions[0]
            .active_producers
            .first()
            .map(|it| (it.clone(), partitions[1].error_code))
            .ok_or(())
    });
    assert_eq!((known.producer_id, known.last_sequence), (7, 1));
    assert_eq!(unknown, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    let directory = kafka.call(&describe_log_dirs::Request { topics: None }).results.remove(0);
    assert_eq!(directory.topics[0].partitions[0].partition_size, batch.len() as i64);

    for bad in [&[][..], &[1, 2], &[1, 2, 2], &[9], &[-1]] {
        assert_eq!(
            reassign(&mut kafka, Some(bad)),
            ErrorCode::INVALID_REPLICA_ASSIGNMENT,
            "{bad:?}"
        );
    }
    assert_eq!(reassign(&mut kafka, None), ErrorCode::NO_REASSIGNMENT_IN_PROGRESS);
    assert_eq!(reassign(&mut kafka, Some(&[2])), ErrorCode::NONE);
    wait_until("the move ends", || moves(&mut kafka).is_empty());
    assert_eq!(kafka.topic("t").partitions[0].replica_nodes, [2]);

    // A move to a node that is down waits, and can be called off.
    cluster.stop(&[3]);
    eventually("the move is taken", || checked(reassign(&mut kafka, Some(&[3, 2, 1])), ()));
    let moving = moves(&mut kafka).remove(0);
    assert_eq!((moving.adding_replicas, moving.removing_replicas), (vec![3, 1], vec![]));
    assert_eq!(reassign(&mut kafka, None), ErrorCode::NONE);
    wait_until("the move is called off", || moves(&mut kafka).is_empty());
    assert_eq!(kafka.topic("t").partitions[0].replica_nodes, [2]);
    cluster.launch(&[3]);
    assert_eq!(reassign(&mut kafka, Some(&[3, 2, 1])), ErrorCode::NONE);
    wait_until("node 3 leads", || {
        moves(&mut kafka).is_empty() && elect(&mut kafka, 0) == ErrorCode::ELECTION_NOT_NEEDED
    });

    let mut unseat = |kafka: &mut Kafka| {
        cluster.stop(&[3]);
        wait_until("another leads", || (1..3).contains(&kafka.topic("t").partitions[0].leader_id));
        assert_eq!(elect(kafka, 0), ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE);
        assert_eq!(elect(kafka, 1), ErrorCode::ELECTION_NOT_NEEDED);
        cluster.heal();
    };
    unseat(&mut kafka);
    eventually("the election succeeds", || {
        let code = elect(&mut kafka, 0);
        // A hand-over that was reported as too slow may still complete, and proves nothing.
        if code == ErrorCode::ELECTION_NOT_NEEDED {
            unseat(&mut kafka);
        }
        checked(code, ())
    });
    assert_eq!(cluster.leader("t"), 3);
    assert_eq!(values(&kafka.fetch("t", 0)), ["a", "b"]);

    let described =
        kafka.call(&describe_transactions::Request { transactional_ids: vec!["x".into()] });
    assert_eq!(described.transaction_states[0].error_code, ErrorCode::TRANSACTIONAL_ID_NOT_FOUND);
    let state_filters = vec!["Ongoing".into(), "Odd".into()];
    let listed = kafka.call(&list_transactions::Request { state_filters, ..<_>::default() });
    assert_eq!(
        (listed.unknown_state_filters, listed.transaction_states),
        (vec!["Odd".into()], vec![])
    );
}
