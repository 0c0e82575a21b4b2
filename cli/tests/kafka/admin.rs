//! Metadata, and changes to topics.

use asof_kafka::{
    ErrorCode, Uuid, alter_configs, create_partitions, create_topics, delete_topics,
    describe_cluster, describe_configs, find_coordinator, incremental_alter_configs, metadata,
};
use asof_local::Port;
use rustix::process::Signal;

use crate::{
    client::*,
    cluster_with, connect, stories,
    support::{TestCluster, asof, scratch_dir},
};

const TOPIC: i8 = 2;

#[test]
fn on_a_healthy_cluster() {
    stories!(
        &cluster_with(3, &["--auto-create-topics", "--default-partitions=2"]),
        every_node_names_every_broker,
        an_empty_list_of_topics_means_all_only_in_version_0,
        a_topic_is_created_on_demand_only_if_the_client_allows_it,
        each_fault_in_a_new_topic_has_its_code,
        settings_are_changed_or_refused_by_name,
        partitions_are_only_added,
        a_topic_is_deleted_by_name_or_id,
    );
}

fn every_node_names_every_broker(cluster: &TestCluster) {
    let expected: Vec<_> = (1..).zip(cluster.kafka_addresses()).collect();
    for id in cluster.ids() {
        let mut kafka = connect(cluster, id);
        let all = kafka.call(&metadata::Request::default());
        let brokers = all.brokers.iter().map(|b| (b.node_id, format!("{}:{}", b.host, b.port)));
        assert_eq!(Vec::from_iter(brokers), expected);
        let described = kafka.call(&describe_cluster::Request::default());
        assert_eq!(described.cluster_id, cluster.grpc(1).status().unwrap().cluster);
        assert_eq!((Some(described.cluster_id), described.brokers.len()), (all.cluster_id, 3));
    }
}

fn an_empty_list_of_topics_means_all_only_in_version_0(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("listed", 1, &[]);
    // Has the coordinators' own partitions made, which must not show.
    kafka.call_at(0, &find_coordinator::Request { key: "g".into(), ..Default::default() });
    let mut names = |version, topics| {
        let all = kafka.call_at(version, &metadata::Request { topics, ..Default::default() });
        Vec::from_iter(all.topics.into_iter().filter_map(|topic| topic.name))
    };
    assert_eq!(names(0, Some(vec![])), ["listed"]);
    assert_eq!(names(1, None), ["listed"]);
    assert_eq!(names(1, Some(vec![])), [""; 0]);
    let twice = metadata_of("listed", false).topics.map(|topics| [topics.clone(), topics].concat());
    assert_eq!(names(12, twice), ["listed"]);
}

fn a_topic_is_created_on_demand_only_if_the_client_allows_it(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 2);
    assert_eq!(kafka.topic("demanded").error_code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    let made = kafka.call(&metadata_of("demanded", true)).topics.remove(0);
    assert_eq!((made.error_code, made.partitions.len()), (ErrorCode::NONE, 2));
    for partition in made.partitions {
        assert_eq!(partition.isr_nodes.len(), 3);
        assert!(partition.replica_nodes.contains(&partition.leader_id), "{partition:?}");
    }
    let bad = kafka.call(&metadata_of("../x", true)).topics.remove(0);
    assert_eq!(bad.error_code, ErrorCode::INVALID_TOPIC_EXCEPTION);
}

fn each_fault_in_a_new_topic_has_its_code(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 3);
    let made = kafka.try_create(new_topic("made", -1, -1, &[]));
    assert_eq!((made.num_partitions, made.replication_factor), (2, 3));
    assert_eq!(made.topic_id, kafka.topic("made").topic_id);
    let assignments = vec![create_topics::Assignment { partition_index: 0, broker_ids: vec![1] }];
    let assigned = create_topics::Topic { assignments, ..new_topic("t", -1, -1, &[]) };
    for (topic, code) in [
        (new_topic("made", 1, 1, &[]), ErrorCode::TOPIC_ALREADY_EXISTS),
        (new_topic("a b", 1, 1, &[]), ErrorCode::INVALID_TOPIC_EXCEPTION),
        (new_topic("t", 0, 1, &[]), ErrorCode::INVALID_PARTITIONS),
        (new_topic("t", -2, 1, &[]), ErrorCode::INVALID_PARTITIONS),
        (new_topic("t", i32::MAX, 1, &[]), ErrorCode::INVALID_PARTITIONS),
        (new_topic("t", 1, 0, &[]), ErrorCode::INVALID_REPLICATION_FACTOR),
        (new_topic("t", 1, 5, &[]), ErrorCode::INVALID_REPLICATION_FACTOR),
        (new_topic("t", 1, 1, &[("flush.ms", "1")]), ErrorCode::INVALID_CONFIG),
        (new_topic("t", 1, 1, &[("min.insync.replicas", "2")]), ErrorCode::INVALID_CONFIG),
        (assigned, ErrorCode::INVALID_REPLICA_ASSIGNMENT),
    ] {
        assert_eq!(kafka.try_create(topic.clone()).error_code, code, "{topic:?}");
    }
    let topics = vec![new_topic("t", 1, 1, &[])];
    let rehearsal = create_topics::Request { topics, validate_only: true, timeout_ms: 60_000 };
    assert_eq!(kafka.call(&rehearsal).topics[0].error_code, ErrorCode::NONE);
    assert_eq!(kafka.topic("t").error_code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
}

/// The settings of the topic `set` that are not at their defaults.
fn overridden(kafka: &mut Kafka) -> Vec<String> {
    use describe_configs::{Request, Resource};
    let resource =
        Resource { resource_type: TOPIC, resource_name: "set".into(), ..Default::default() };
    let mut all = kafka.call(&Request { resources: vec![resource], ..Default::default() }).results;
    let set = all.remove(0).configs.into_iter().filter(|config| config.config_source == 1);
    set.map(|config| format!("{}={}", config.name, config.value.unwrap())).collect()
}

fn settings_are_changed_or_refused_by_name(cluster: &TestCluster) {
    let (mut kafka, mut other) = (connect(cluster, 1), connect(cluster, 2));
    kafka.create("set", 1, &[("segment.ms", "5")]);
    let mut change = |name: &str, config_operation, value: &str| {
        use incremental_alter_configs::{Config, Request, Resource};
        let configs =
            vec![Config { name: name.into(), config_operation, value: Some(value.into()) }];
        let resources =
            vec![Resource { resource_type: TOPIC, resource_name: "set".into(), configs }];
        kafka.call(&Request { resources, validate_only: false }).responses.remove(0)
    };
    assert_eq!(change("max.message.bytes", 0, "200").error_code, ErrorCode::NONE);
    assert_eq!(overridden(&mut other), ["max.message.bytes=200", "segment.ms=5"]);
    assert_eq!(other.produce("set", one([0; 200])), Err(ErrorCode::MESSAGE_TOO_LARGE));
    assert_eq!(change("segment.ms", 1, "").error_code, ErrorCode::NONE);
    for (name, operation, value) in
        [("flush.ms", 0, "1"), ("retention.ms", 0, "x"), ("segment.ms", 2, "1")]
    {
        let refused = change(name, operation, value);
        assert_eq!(refused.error_code, ErrorCode::INVALID_CONFIG);
        assert!(refused.error_message.unwrap().contains(name));
    }
    assert_eq!(overridden(&mut other), ["max.message.bytes=200"]);

    use alter_configs::{Config, Request, Resource};
    let configs = vec![Config { name: "immutable".into(), value: Some("true".into()) }];
    let resources = vec![Resource { resource_type: TOPIC, resource_name: "set".into(), configs }];
    kafka.call(&Request { resources, validate_only: false });
    assert_eq!(overridden(&mut other), ["immutable=true"], "the rest go back to their defaults");
    assert_eq!(delete(&mut kafka, Some("set"), Uuid(0)), ErrorCode::POLICY_VIOLATION);
}

fn partitions_are_only_added(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("grown", 2, &[]);
    for (name, count, code) in [
        ("grown", 4, ErrorCode::NONE),
        ("grown", 4, ErrorCode::INVALID_PARTITIONS),
        ("grown", -1, ErrorCode::INVALID_PARTITIONS),
        ("missing", 4, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION),
    ] {
        let topics = vec![create_partitions::Topic { name: name.into(), count, assignments: None }];
        let grown = kafka.call(&create_partitions::Request { topics, ..Default::default() });
        assert_eq!(grown.results[0].error_code, code);
    }
    let mut other = connect(cluster, 3);
    assert_eq!(other.topic("grown").partitions.len(), 4);
    other.submit(&production("grown", 3, one("v")));
    assert_eq!(other.outcome(), Ok(0));
}

fn delete(kafka: &mut Kafka, name: Option<&str>, topic_id: Uuid) -> ErrorCode {
    let topics = vec![delete_topics::Topic { name: name.map(Into::into), topic_id }];
    kafka.call(&delete_topics::Request { topics, ..Default::default() }).responses[0].error_code
}

fn a_topic_is_deleted_by_name_or_id(cluster: &TestCluster) {
    let (mut kafka, mut reader) = (connect(cluster, 1), connect(cluster, 2));
    let first = kafka.try_create(new_topic("gone", 1, 3, &[])).topic_id;
    reader.send(12, &fetching("gone", &[0], 2 * PATIENCE_MS));
    assert_eq!(delete(&mut kafka, Some("gone"), Uuid(0)), ErrorCode::NONE);
    let woken = reader.receive::<asof_kafka::fetch::Request>(12);
    assert_eq!(woken.responses[0].partitions[0].error_code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(delete(&mut kafka, Some("gone"), Uuid(0)), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);

    let topic_id = kafka.try_create(new_topic("gone", 1, 3, &[])).topic_id;
    assert_eq!(delete(&mut kafka, None, first), ErrorCode::UNKNOWN_TOPIC_ID);
    let topics = Some(vec![metadata::Topic { topic_id, name: None }]);
    let by_id = reader.call(&metadata::Request { topics, ..Default::default() });
    assert_eq!(by_id.topics[0].name.as_deref(), Some("gone"));
    assert_eq!(delete(&mut kafka, None, topic_id), ErrorCode::NONE);
}

#[test]
fn a_node_advertises_what_it_is_told_and_creates_nothing_unasked() {
    let cluster = cluster_with(1, &["--kafka-advertise=[::1]:19092"]);
    let all = connect(&cluster, 1).call(&metadata_of("t", true));
    assert_eq!((all.brokers[0].host.as_str(), all.brokers[0].port), ("::1", 19092));
    assert_eq!(all.topics[0].error_code, ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
}

#[test]
fn dev_prints_its_kafka_addresses_and_creates_topics_on_demand() {
    let (dir, [grpc, kafka]) = (scratch_dir(), [0, 1].map(|_| Port::reserve().unwrap()));
    let dev =
        format!("dev --nodes 1 --kafka-single-address --listen {grpc} --kafka-listen {kafka}");
    let mut dev = asof(&dev).env("TMPDIR", dir.path()).spawn();
    while dev.line().trim() != format!("Kafka clients: {kafka}") {}
    let all = Kafka::connect(&kafka.to_string()).call(&metadata_of("t", true));
    assert_eq!((all.brokers[0].node_id, all.topics[0].partitions.len()), (0, 1));
    dev.signal(Signal::INT);
    dev.finish().exits(0);
}
