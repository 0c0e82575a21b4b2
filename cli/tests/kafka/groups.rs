//! Consumer groups, as Kafka's requests see them.

use asof_kafka::{
    ErrorCode, delete_groups, describe_groups, find_coordinator, heartbeat, join_group,
    leave_group, list_groups, offset_commit, offset_delete, offset_fetch, sync_group,
};
use asof_proto::batch::Compression;

use crate::{
    client::*,
    connect, stories,
    support::{TestCluster, eventually, wait_until},
};

/// The shortest that Kafka allows by default.
const SHORT_SESSION_MS: i32 = 6_000;

#[test]
fn on_three_nodes() {
    let mut cluster = TestCluster::start(3);
    let mut kafka = connect(&cluster, 1);
    kafka.create("t", 2, &[]);
    kafka.produce("t", batch_of(&vec![record(1, "v"); 10], Compression::None, None)).unwrap();
    stories!(
        &cluster,
        a_member_lives_at_every_version,
        a_second_member_starts_a_generation_that_fences_the_first,
        offsets_are_kept_at_every_version,
        the_offsets_that_kafkajs_resets_with_name_the_two_ends,
        members_that_never_finish_joining_do_not_block_a_group,
    );
    a_static_member_outlives_its_coordinator(&mut cluster);
}

fn joining(group: &str, member_id: &str, instance: Option<&str>) -> join_group::Request {
    join_group::Request {
        group_id: group.into(),
        session_timeout_ms: PATIENCE_MS,
        rebalance_timeout_ms: PATIENCE_MS,
        member_id: member_id.into(),
        group_instance_id: instance.map(Into::into),
        protocol_type: "test".into(),
        protocols: vec![join_group::Protocol { name: "range".into(), metadata: "wants".into() }],
        reason: None,
    }
}

/// A member of one generation.
#[derive(Clone)]
struct Member {
    group: String,
    id: String,
    instance: Option<String>,
    generation: i32,
}

impl Member {
    #[track_caller]
    fn join(kafka: &mut Kafka, version: i16, mut request: join_group::Request) -> Self {
        let mut joined = kafka.call_at(version, &request);
        if version >= 4 && request.member_id.is_empty() && request.group_instance_id.is_none() {
            assert_eq!(joined.error_code, ErrorCode::MEMBER_ID_REQUIRED);
            request.member_id = joined.member_id;
            joined = kafka.call_at(version, &request);
        }
        Self::of(request, joined)
    }

    #[track_caller]
    fn of(request: join_group::Request, joined: join_group::Response) -> Self {
        assert_eq!(checked(joined.error_code, joined.protocol_name), Ok(Some("range".into())));
        let (group, instance) = (request.group_id, request.group_instance_id);
        Self { group, id: joined.member_id, instance, generation: joined.generation_id }
    }

    fn outsider(group: &str) -> Self {
        Self { group: group.into(), id: String::new(), instance: None, generation: -1 }
    }

    /// Assigns "all" to itself, which counts if it leads.
    #[track_caller]
    fn sync(&self, kafka: &mut Kafka, version: i16) {
        let own = sync_group::Assignment { member_id: self.id.clone(), assignment: "all".into() };
        let request = sync_group::Request {
            group_id: self.group.clone(),
            generation_id: self.generation,
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
            assignments: vec![own],
            ..Default::default()
        };
        let synced = kafka.call_at(version, &request);
        assert_eq!(checked(synced.error_code, synced.assignment), Ok("all".into()));
    }

    fn heartbeat(&self, kafka: &mut Kafka, version: i16) -> ErrorCode {
        let request = heartbeat::Request {
            group_id: self.group.clone(),
            generation_id: self.generation,
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
        };
        kafka.call_at(version, &request).error_code
    }

    fn leave(&self, kafka: &mut Kafka, version: i16) -> ErrorCode {
        let (group_id, member_id) = (self.group.clone(), self.id.clone());
        let members =
            vec![leave_group::Member { member_id: self.id.clone(), ..Default::default() }];
        let left = kafka.call_at(version, &leave_group::Request { group_id, member_id, members });
        left.members.first().map_or(left.error_code, |member| member.error_code)
    }

    fn commit(&self, kafka: &mut Kafka, version: i16, committed_offset: i64) -> ErrorCode {
        use offset_commit::{Partition, Request, Topic};
        let committed_metadata = Some("note".into());
        let partition = Partition { committed_offset, committed_metadata, ..Default::default() };
        let request = Request {
            group_id: self.group.clone(),
            generation_id_or_member_epoch: self.generation,
            member_id: self.id.clone(),
            group_instance_id: self.instance.clone(),
            retention_time_ms: -1,
            topics: vec![Topic { name: "t".into(), partitions: vec![partition] }],
        };
        kafka.call_at(version, &request).topics[0].partitions[0].error_code
    }
}

/// A group's offset and note in each of `partitions`, or in all that it has.
#[track_caller]
fn committed(
    kafka: &mut Kafka,
    version: i16,
    group: &str,
    partitions: &[i32],
) -> Vec<(i64, String)> {
    use offset_fetch::{Group, Request, Topic};
    let topic = Topic { name: "t".into(), partition_indexes: partitions.into() };
    let topics = (!partitions.is_empty()).then(|| vec![topic]);
    let groups = vec![Group { group_id: group.into(), topics: topics.clone(), ..Group::default() }];
    let request = Request { group_id: group.into(), topics, groups, require_stable: true };
    let response = kafka.call_at(version, &request);
    let topics = response.groups.into_iter().flat_map(|group| group.topics).chain(response.topics);
    let partitions = topics.flat_map(|topic| topic.partitions);
    partitions
        .map(|p| checked(p.error_code, (p.committed_offset, p.metadata.unwrap())).unwrap())
        .collect()
}

fn the_offsets_that_kafkajs_resets_with_name_the_two_ends(cluster: &TestCluster) {
    let (mut kafka, admin) = (connect(cluster, 2), Member::outsider("reset"));
    for (sentinel, offset) in [(-1, 10), (-2, 0)] {
        assert_eq!(admin.commit(&mut kafka, 5, sentinel), ErrorCode::NONE);
        assert_eq!(committed(&mut kafka, 4, "reset", &[0]), [(offset, "note".to_owned())]);
    }
    assert_eq!(admin.commit(&mut kafka, 5, -3), ErrorCode::OFFSET_OUT_OF_RANGE);
}

fn describe(kafka: &mut Kafka, group: &str) -> describe_groups::Group {
    let groups = vec![group.into()];
    kafka.call(&describe_groups::Request { groups, ..Default::default() }).groups.remove(0)
}

fn delete(kafka: &mut Kafka, group: &str) -> ErrorCode {
    kafka.call(&delete_groups::Request { groups_names: vec![group.into()] }).results[0].error_code
}

fn coordinator(kafka: &mut Kafka, group: &str) -> Result<u32, ErrorCode> {
    let coordinator_keys = vec![group.into()];
    let found = kafka.call(&find_coordinator::Request { coordinator_keys, ..Default::default() });
    checked(found.coordinators[0].error_code, found.coordinators[0].node_id as u32)
}

fn a_member_lives_at_every_version(cluster: &TestCluster) {
    let live = |version: i16| {
        let (kafka, group) =
            (&mut connect(cluster, version as u32 % 3 + 1), &format!("v{version}"));
        let member = Member::join(kafka, version, joining(group, "", None));
        member.sync(kafka, version.min(5));
        assert_eq!(member.heartbeat(kafka, version.min(4)), ErrorCode::NONE);
        let described = describe(kafka, group);
        assert_eq!((&*described.group_state, &*described.protocol_data), ("Stable", "range"));
        let shown = &described.members[0];
        assert_eq!((&*shown.client_id, &*shown.client_host), ("test", "/127.0.0.1"));
        let stable =
            list_groups::Request { states_filter: vec!["stable".into()], types_filter: vec![] };
        let listed =
            cluster.ids().into_iter().flat_map(|id| connect(cluster, id).call(&stable).groups);
        assert_eq!(listed.filter(|listed| listed.group_id == *group).count(), 1);
        assert_eq!(delete(kafka, group), ErrorCode::NON_EMPTY_GROUP);
        assert_eq!(member.leave(kafka, version.min(5)), ErrorCode::NONE);
        assert_eq!(member.leave(kafka, version.min(5)), ErrorCode::UNKNOWN_MEMBER_ID);
    };
    coordinator(&mut connect(cluster, 1), "v0").unwrap();
    // Together, since a new group waits a moment for more members.
    std::thread::scope(|scope| {
        (0..=9).for_each(|version| drop(scope.spawn(move || live(version))))
    });
}

fn a_second_member_starts_a_generation_that_fences_the_first(cluster: &TestCluster) {
    let (kafka, other) = (&mut connect(cluster, 1), &mut connect(cluster, 2));
    let old = Member::join(kafka, 3, joining("pair", "", None));
    old.sync(kafka, 3);
    other.send(3, &joining("pair", "", None));
    wait_until("it hears", || old.heartbeat(kafka, 3) == ErrorCode::REBALANCE_IN_PROGRESS);
    assert_eq!(old.commit(kafka, 7, 3), ErrorCode::NONE, "it may still hand its work over");
    let again = kafka.call_at(3, &joining("pair", &old.id, None));
    assert_eq!((&again.leader, again.members.len()), (&old.id, 2));
    let second = other.receive::<join_group::Request>(3);
    assert_eq!((second.generation_id, second.members.len()), (old.generation + 1, 0));
    Member { generation: again.generation_id, ..old.clone() }.sync(kafka, 3);
    assert_eq!(old.commit(kafka, 7, 1), ErrorCode::ILLEGAL_GENERATION);
    assert_eq!(committed(other, 7, "pair", &[0]), [(3, "note".into())]);
}

fn offsets_are_kept_at_every_version(cluster: &TestCluster) {
    let (kafka, other) = (&mut connect(cluster, 2), &mut connect(cluster, 3));
    let outsider = Member::outsider("plain");
    for version in 2..=8 {
        // Each is further back, as a seek would be.
        let at = (10 - i64::from(version), "note".to_owned());
        assert_eq!(outsider.commit(kafka, version, at.0), ErrorCode::NONE);
        assert_eq!(committed(other, version - 1, "plain", &[0, 1]), [at.clone(), (-1, "".into())]);
        assert_eq!(committed(other, version, "plain", &[]), [at]);
    }
    assert_eq!(outsider.commit(kafka, 8, 11), ErrorCode::OFFSET_OUT_OF_RANGE);

    let partitions = vec![offset_delete::Partition { partition_index: 0 }];
    let topics = vec![offset_delete::Topic { name: "t".into(), partitions }];
    let deleted = kafka.call(&offset_delete::Request { group_id: "plain".into(), topics });
    assert_eq!(deleted.topics[0].partitions[0].error_code, ErrorCode::NONE);
    assert_eq!(committed(other, 8, "plain", &[]), []);
    assert_eq!(outsider.commit(kafka, 8, 1), ErrorCode::NONE);
    assert_eq!(delete(kafka, "plain"), ErrorCode::NONE);
    assert_eq!(delete(kafka, "plain"), ErrorCode::GROUP_ID_NOT_FOUND);
    assert_eq!(describe(other, "plain").group_state, "Dead");
}

fn members_that_never_finish_joining_do_not_block_a_group(cluster: &TestCluster) {
    let kafka = &mut connect(cluster, 1);
    let brief = |group| join_group::Request {
        session_timeout_ms: SHORT_SESSION_MS,
        rebalance_timeout_ms: SHORT_SESSION_MS,
        ..joining(group, "", None)
    };
    Member::join(kafka, 5, brief("pending")).sync(kafka, 3);
    assert_eq!(kafka.call(&brief("pending")).error_code, ErrorCode::MEMBER_ID_REQUIRED);
    let idle = Member::join(kafka, 5, brief("unsynced"));
    wait_until("it is dropped", || idle.heartbeat(kafka, 3) == ErrorCode::UNKNOWN_MEMBER_ID);
    for group in ["pending", "unsynced"] {
        Member::join(kafka, 5, joining(group, "", None)).sync(kafka, 3);
    }
}

fn a_static_member_outlives_its_coordinator(cluster: &mut TestCluster) {
    let lost = coordinator(&mut connect(cluster, 1), "static").unwrap();
    let kafka = &mut connect(cluster, cluster.others(lost)[0]);
    let old = Member::join(kafka, 9, joining("static", "", Some("worker")));
    old.sync(kafka, 5);
    let new = Member::join(kafka, 9, joining("static", "", Some("worker")));
    new.sync(kafka, 5);
    assert_eq!((new.generation, new.commit(kafka, 8, 4)), (old.generation, ErrorCode::NONE));

    cluster.kill(&[lost]);
    eventually("another node coordinates", || checked(new.heartbeat(kafka, 4), ()));
    assert_ne!(coordinator(kafka, "static"), Ok(lost));
    assert_eq!(committed(kafka, 8, "static", &[0]), [(4, "note".into())]);
    assert_eq!(new.commit(kafka, 8, 5), ErrorCode::NONE);
    assert_eq!(old.heartbeat(kafka, 4), ErrorCode::FENCED_INSTANCE_ID);
    assert_eq!(old.commit(kafka, 8, 6), ErrorCode::FENCED_INSTANCE_ID);
}
