//! The consumer protocol (KIP-848), and the fetches by id that its members send.

use asof_kafka::{
    ErrorCode, Uuid, consumer_group_describe,
    consumer_group_heartbeat::{Request, TopicPartitions},
    fetch, list_groups, offset_commit, offset_fetch,
};

use crate::{
    client::*,
    cluster_with, connect, stories,
    support::{TestCluster, eventually, wait_until},
};

#[test]
fn on_three_nodes() {
    let mut cluster = TestCluster::start(3);
    stories!(
        &cluster,
        a_pattern_follows_the_topics,
        an_id_never_reads_a_later_topic_of_the_same_name,
        a_reader_that_missed_a_leader_is_told_where_it_is,
    );
    a_handover_outlives_its_coordinator(&mut cluster);
}

struct Member(Request);

impl Member {
    fn new(group: &str, id: &str, topic: &str) -> Self {
        Self(Request {
            group_id: group.into(),
            member_id: id.into(),
            rebalance_timeout_ms: PATIENCE_MS,
            subscribed_topic_names: Some(vec![topic.into()]),
            topic_partitions: Some(Vec::new()),
            ..Request::default()
        })
    }

    /// What it is assigned, which its next heartbeat will say that it owns.
    fn beat(&mut self, kafka: &mut Kafka) -> Result<Vec<TopicPartitions>, ErrorCode> {
        let response = kafka.call(&self.0);
        let assigned = checked(response.error_code, response.assignment)?.unwrap().topic_partitions;
        (self.0.member_epoch, self.0.topic_partitions) =
            (response.member_epoch, Some(assigned.clone()));
        Ok(assigned)
    }

    #[track_caller]
    fn wait_for(&mut self, kafka: &mut Kafka, wanted: &[(Uuid, &[i32])]) {
        let share = |&(topic_id, partitions): &(Uuid, &[i32])| TopicPartitions {
            topic_id,
            partitions: partitions.to_vec(),
        };
        let wanted = Ok(wanted.iter().map(share).collect());
        wait_until("the member has its partitions", || self.beat(kafka) == wanted);
    }

    fn commit(&self, kafka: &mut Kafka, epoch: i32, partition_index: i32) -> ErrorCode {
        let partitions = vec![offset_commit::Partition { partition_index, ..Default::default() }];
        let request = offset_commit::Request {
            group_id: self.0.group_id.clone(),
            member_id: self.0.member_id.clone(),
            generation_id_or_member_epoch: epoch,
            topics: vec![offset_commit::Topic { name: "shared".into(), partitions }],
            ..Default::default()
        };
        kafka.call(&request).topics[0].partitions[0].error_code
    }

    fn read_pointers(&self, kafka: &mut Kafka, member_epoch: i32) -> ErrorCode {
        let (group_id, member_id) = (self.0.group_id.clone(), Some(self.0.member_id.clone()));
        let groups = vec![offset_fetch::Group { group_id, member_id, member_epoch, topics: None }];
        kafka.call(&offset_fetch::Request { groups, ..Default::default() }).groups[0].error_code
    }
}

fn create(kafka: &mut Kafka, name: &str, partitions: i32) -> Uuid {
    kafka.create(name, partitions, &[]);
    kafka.topic(name).topic_id
}

fn delete(kafka: &mut Kafka, topic_id: Uuid) {
    use asof_kafka::delete_topics::{Request, Topic};
    let topics = vec![Topic { topic_id, name: None }];
    let deleted = kafka.call(&Request { topics, ..Default::default() });
    assert_eq!(deleted.responses[0].error_code, ErrorCode::NONE);
}

fn a_handover_outlives_its_coordinator(cluster: &mut TestCluster) {
    let kafka = &mut connect(cluster, 1);
    let topic = create(kafka, "shared", 2);
    let [mut a, mut b] = ["a", "b"].map(|id| Member::new("g", id, "shared"));
    a.wait_for(kafka, &[(topic, &[0, 1])]);
    b.wait_for(kafka, &[]);
    a.wait_for(kafka, &[(topic, &[0])]);
    let old = a.0.member_epoch;

    let shown = cluster.asof("group describe g --json").ok().json().remove(0);
    assert_eq!((&shown["protocol"], &shown["state"]), (&"consumer".into(), &"rebalancing".into()));
    assert_eq!(shown["members"][0]["epoch"], old);
    assert_eq!(shown["partitions"][0]["member"], "a");
    let coordinator = shown["coordinator"].as_u64().unwrap() as u32;
    cluster.kill(&[coordinator]);

    let kafka = &mut connect(cluster, coordinator % 3 + 1);
    assert_eq!(eventually("there is a coordinator", || b.beat(kafka)), []);
    wait_until("the holder commits", || a.commit(kafka, old, 1) == ErrorCode::NONE);
    a.wait_for(kafka, &[(topic, &[0])]);
    b.wait_for(kafka, &[(topic, &[1])]);
    assert_eq!([a.0.member_epoch, b.0.member_epoch], [old + 1; 2]);
    assert_eq!(a.commit(kafka, old, 0), ErrorCode::NONE);
    assert_eq!(a.commit(kafka, old, 1), ErrorCode::STALE_MEMBER_EPOCH);
    assert_eq!(a.read_pointers(kafka, old), ErrorCode::STALE_MEMBER_EPOCH);
    assert_eq!(a.read_pointers(kafka, old + 1), ErrorCode::NONE);

    let request =
        consumer_group_describe::Request { group_ids: vec!["g".into()], ..<_>::default() };
    let group = kafka.call(&request).groups.remove(0);
    assert_eq!((&*group.group_state, &*group.assignor_name), ("Stable", "uniform"));
    assert_eq!(group.members[1].assignment.topic_partitions[0].topic_id, topic);
}

fn a_pattern_follows_the_topics(cluster: &TestCluster) {
    let kafka = &mut connect(cluster, 2);
    let first = create(kafka, "log-1", 1);
    create(kafka, "log-10", 1);
    let mut member = Member::new("patterns", "a", "absent");
    member.0.subscribed_topic_regex = Some("log-[".into());
    assert_eq!(member.beat(kafka), Err(ErrorCode::INVALID_REGULAR_EXPRESSION));
    member.0.subscribed_topic_regex = Some(r"log-\d".into());
    member.wait_for(kafka, &[(first, &[0])]);
    member.0.subscribed_topic_regex = None;
    let second = create(kafka, "log-2", 2);
    member.wait_for(kafka, &[(first, &[0]), (second, &[0, 1])]);
    delete(kafka, first);
    member.wait_for(kafka, &[(second, &[0, 1])]);

    let count = |kind: &str| {
        let request = list_groups::Request { types_filter: vec![kind.into()], ..<_>::default() };
        cluster.ids().into_iter().flat_map(|id| connect(cluster, id).call(&request).groups).count()
    };
    assert_eq!((count("Consumer"), count("classic")), (1, 0));
}

fn fetch_by_id(kafka: &mut Kafka, topic_id: Uuid, leader_epoch: i32) -> fetch::Response {
    let mut request = fetching("", &[0], 0);
    request.topics[0].topic_id = topic_id;
    request.topics[0].partitions[0].current_leader_epoch = leader_epoch;
    let response = kafka.call_at(16, &request);
    assert_eq!(response.responses[0].topic_id, topic_id);
    response
}

fn an_id_never_reads_a_later_topic_of_the_same_name(cluster: &TestCluster) {
    let kafka = &mut connect(cluster, 3);
    let read =
        |kafka: &mut Kafka, id| fetch_by_id(kafka, id, -1).responses[0].partitions[0].clone();
    let old = create(kafka, "reborn", 1);
    kafka.produce("reborn", one("old")).unwrap();
    assert_eq!(values(&read(kafka, old)), ["old"]);
    delete(kafka, old);
    let new = create(kafka, "reborn", 1);
    kafka.produce("reborn", one("new")).unwrap();
    // The connection remembers the old id's name the first time, and not the second.
    for _ in 0..2 {
        let refused = read(kafka, old);
        assert_eq!(refused.error_code, ErrorCode::UNKNOWN_TOPIC_ID);
        assert_eq!(refused.records.unwrap().len(), 0);
    }
    assert_eq!(values(&read(kafka, new)), ["new"]);
}

fn a_reader_that_missed_a_leader_is_told_where_it_is(cluster: &TestCluster) {
    let kafka = &mut connect(cluster, 1);
    assert_eq!(kafka.try_create(new_topic("alone", 1, 1, &[])).error_code, ErrorCode::NONE);
    kafka.produce("alone", one("v")).unwrap();
    let topic = kafka.topic("alone");
    let (leader_id, leader_epoch) =
        (topic.partitions[0].leader_id, topic.partitions[0].leader_epoch);
    let kafka = &mut connect(cluster, leader_id as u32 % 3 + 1);
    wait_until("it knows the leader", || kafka.topic("alone").partitions == topic.partitions);

    let current = fetch_by_id(kafka, topic.topic_id, leader_epoch);
    assert_eq!(values(&current.responses[0].partitions[0]), ["v"]);
    let stale = fetch_by_id(kafka, topic.topic_id, leader_epoch - 1);
    let partition = &stale.responses[0].partitions[0];
    assert_eq!(partition.error_code, ErrorCode::NOT_LEADER_OR_FOLLOWER);
    assert_eq!(partition.current_leader, fetch::Leader { leader_id, leader_epoch });
    let address = stale.node_endpoints.iter().map(|it| format!("{}:{}", it.host, it.port));
    assert!(address.eq([cluster.node(leader_id as u32).spec.kafka_listen.clone()]));
}

#[test]
fn a_silent_member_is_dropped_after_the_session_that_the_node_sets() {
    let cluster = cluster_with(1, &["--kafka-session-timeout=1s"]);
    let kafka = &mut connect(&cluster, 1);
    let topic = create(kafka, "t", 1);
    let [mut a, mut b] = ["a", "b"].map(|id| Member::new("g", id, "t"));
    a.wait_for(kafka, &[(topic, &[0])]);
    wait_until("the other takes over", || match b.beat(kafka) {
        Ok(assigned) => !assigned.is_empty(),
        // On a slow machine, its own session has ended too.
        Err(_) => {
            b.0.member_epoch = 0;
            false
        }
    });
    assert_eq!(a.beat(kafka), Err(ErrorCode::UNKNOWN_MEMBER_ID));
}
