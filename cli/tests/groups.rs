//! Consumer groups on real nodes: as a user of the commands, and as a member speaking gRPC.

mod support;

use std::{collections::BTreeSet, ops::Range};

use asof_client::{Client, Event, Reason, Stop};
use asof_proto::{
    consumer,
    v1::{self, Ground, Membership, Pointer, groups_client::GroupsClient},
};
use rustix::process::Signal;
use serde_json::{Value, json};
use support::{Asof, Running, TestCluster, asof, block_on, eventually, wait_until};
use tonic::{Status, transport::Channel};

const TIMEOUT_MS: u32 = 30_000;

/// A command with time to spare, so that a busy machine fails no test.
fn run(cluster: &TestCluster, args: &str) -> Asof {
    cluster.asof(args).arg("--timeout=60s")
}

/// A cluster with the topic `t`.
fn cluster_with(nodes: u32, partitions: u32) -> TestCluster {
    let cluster = TestCluster::start(nodes);
    run(&cluster, &format!("topic create t --partitions {partitions}")).ok();
    cluster
}

fn numbers(range: Range<u32>) -> Vec<String> {
    range.map(|number| number.to_string()).collect()
}

fn produce(cluster: &TestCluster, partition: u32, range: Range<u32>) {
    run(cluster, &format!("produce t --partition {partition}"))
        .input(numbers(range).join("\n"))
        .ok();
}

fn consume(cluster: &TestCluster, flags: &str) -> Vec<String> {
    run(cluster, &format!("consume t --group g {flags}")).ok().lines()
}

fn take(member: &mut Running, count: usize) -> Vec<String> {
    (0..count).map(|_| member.line()).collect()
}

fn describe(cluster: &TestCluster) -> Value {
    run(cluster, "group describe g --json").ok().json().remove(0)
}

fn column(described: &Value, name: &str) -> Value {
    described["partitions"].as_array().unwrap().iter().map(|row| row[name].clone()).collect()
}

/// Waits until the group is stable with `members`, and has committed everything.
fn caught_up(cluster: &TestCluster, members: usize) -> Value {
    eventually("the group has caught up", || {
        let described =
            run(cluster, "group describe g --json").run().json().pop().ok_or(Value::Null)?;
        let is_done = described["state"] == "stable"
            && described["members"].as_array().unwrap().len() == members
            && column(&described, "lag").as_array().unwrap().iter().all(|lag| lag == 0);
        if is_done { Ok(described) } else { Err(described) }
    })
}

/// The group `g`, through one node.
struct Door(GroupsClient<Channel>);

fn door(cluster: &TestCluster, node: u32) -> Door {
    Door(GroupsClient::new(cluster.grpc(node).channel))
}

fn at(offset: u64) -> Pointer {
    Pointer { topic: "t".into(), offset: Some(offset), ..Pointer::default() }
}

impl Door {
    /// Joins as the only member, a static one, and syncs.
    fn enter(&mut self) -> Membership {
        let metadata = consumer::encode_subscription(&["t".to_owned()].into());
        let instance_id = Some("worker".to_owned());
        let request = v1::JoinRequest {
            group: "g".into(),
            instance_id: instance_id.clone(),
            session_timeout_ms: 600_000,
            protocol_type: consumer::PROTOCOL_TYPE.into(),
            protocols: vec![v1::Protocol { name: "range".into(), metadata }],
            timeout_ms: TIMEOUT_MS,
            ..Default::default()
        };
        let joined = eventually("it joins", || block_on(self.0.join(request.clone()))).into_inner();
        assert_eq!(joined.objection, None);
        let who =
            Membership { member_id: joined.member_id, instance_id, generation: joined.generation };
        let (group, member) = ("g".into(), Some(who.clone()));
        let request = v1::SyncRequest { group, member, ..Default::default() };
        let synced = eventually("it syncs", || block_on(self.0.sync(request.clone())));
        assert_eq!(synced.into_inner().objection, None);
        who
    }

    fn beat(&mut self, who: &Membership) -> Option<Ground> {
        let request =
            v1::HeartbeatRequest { group: "g".into(), member: Some(who.clone()), timeout_ms: 0 };
        let answer =
            eventually("a coordinator answers", || block_on(self.0.heartbeat(request.clone())));
        answer.into_inner().objection.map(|objection| objection.ground())
    }

    fn try_commit(
        &mut self,
        who: Option<&Membership>,
        pointer: Pointer,
    ) -> Result<Pointer, Status> {
        let (group, member, pointers) = ("g".into(), who.cloned(), vec![pointer]);
        let request = v1::CommitRequest { group, member, pointers, ..Default::default() };
        Ok(block_on(self.0.commit(request))?.into_inner().pointers.remove(0))
    }

    /// Where the pointer stands afterwards.
    fn commit(&mut self, who: Option<&Membership>, pointer: Pointer) -> Result<u64, Ground> {
        let answer = eventually("a coordinator answers", || self.try_commit(who, pointer.clone()));
        answer.objection.as_ref().map_or(Ok(answer.offset()), |objection| Err(objection.ground()))
    }

    fn try_fetch(&mut self) -> Result<Pointer, Status> {
        let partitions = vec![v1::TopicPartition { topic: "t".into(), partition: 0 }];
        let request =
            v1::FetchPointersRequest { group: "g".into(), partitions, ..Default::default() };
        Ok(block_on(self.0.fetch_pointers(request))?.into_inner().pointers.remove(0))
    }

    fn fetch(&mut self) -> Pointer {
        eventually("a coordinator answers", || self.try_fetch())
    }
}

fn coordinator(cluster: &TestCluster) -> u32 {
    describe(cluster)["coordinator"].as_u64().unwrap() as u32
}

#[test]
fn a_group_resumes_after_a_restart_of_everything_without_a_gap() {
    let mut cluster = cluster_with(3, 1);
    assert_eq!(run(&cluster, "group list --json").ok().text(), "");
    produce(&cluster, 0, 0..1000);
    assert_eq!(consume(&cluster, "--count 990"), numbers(0..990));
    cluster.kill(&[1, 2, 3]);
    cluster.heal();

    let described = describe(&cluster);
    assert_eq!((&described["state"], &described["lag"]), (&json!("empty"), &json!(10)));
    let mut member = run(&cluster, "consume t --group g --from latest").spawn();
    produce(&cluster, 0, 1000..1100);
    assert_eq!(take(&mut member, 110), numbers(990..1100));
    member.signal(Signal::INT);
    assert_eq!(member.finish().exits(0).lines(), numbers(0..0));
    assert_eq!(run(&cluster, "group list --json").ok().json()[0]["members"], 0);
    assert_eq!(consume(&cluster, "--to-end"), numbers(0..0));

    assert_eq!(run(&cluster, "topic list --json").ok().json().len(), 1);
    let status = cluster.grpc(1).status().unwrap();
    let shards = status.partitions.iter().filter(|it| it.topic == "(groups)");
    assert_eq!((status.topic_count, status.partition_count, shards.count()), (1, 1, 6));
}

#[test]
fn a_killed_members_partitions_and_new_ones_go_to_the_survivor() {
    let cluster = cluster_with(1, 2);
    let start = || run(&cluster, "consume t --group g --session-timeout 6s").spawn();
    let (mut survivor, mut victim) = (start(), start());
    caught_up(&cluster, 2);
    produce(&cluster, 0, 0..1);
    produce(&cluster, 1, 1..2);
    assert_eq!(
        BTreeSet::from([survivor.line(), victim.line()]),
        numbers(0..2).into_iter().collect()
    );
    caught_up(&cluster, 2);

    drop(victim);
    run(&cluster, "topic alter t --partitions 3").ok();
    (0..3).for_each(|partition| produce(&cluster, partition, partition + 2..partition + 3));
    wait_until("the survivor has all three", || {
        column(&caught_up(&cluster, 1), "offset") == json!([2, 2, 1])
    });
    survivor.signal(Signal::TERM);
    let mut lines = survivor.finish().exits(0).lines();
    lines.sort();
    assert_eq!(lines, numbers(2..5));
}

#[test]
fn a_member_rides_out_its_coordinators_death_without_a_rebalance() {
    let mut cluster = cluster_with(3, 1);
    let mut member = run(&cluster, "consume t --group g --session-timeout 60s").spawn();
    produce(&cluster, 0, 0..5);
    let before = caught_up(&cluster, 1);
    let dead = coordinator(&cluster);
    cluster.kill(&[dead]);
    produce(&cluster, 0, 5..10);
    assert_eq!(take(&mut member, 10), numbers(0..10));
    let after = caught_up(&cluster, 1);
    assert_ne!(after["coordinator"], dead);
    assert_eq!(
        (&after["generation"], &after["members"]),
        (&before["generation"], &before["members"])
    );
}

#[test]
fn a_restarted_static_member_fences_its_old_self_on_any_coordinator() {
    let mut cluster = cluster_with(3, 1);
    produce(&cluster, 0, 0..10);
    let (old, new) = (door(&cluster, 1).enter(), door(&cluster, 2).enter());
    assert_eq!(old.generation, new.generation);
    let dead = coordinator(&cluster);
    cluster.kill(&[dead]);

    let mut door = door(&cluster, cluster.others(dead)[0]);
    assert_eq!([&new, &old].map(|who| door.beat(who)), [None, Some(Ground::FencedInstance)]);
    assert_eq!(door.commit(Some(&new), at(4)), Ok(4));
    assert_eq!(door.commit(Some(&old), at(9)), Err(Ground::FencedInstance));
    let stale = Membership { generation: new.generation - 1, ..new };
    assert_eq!(door.commit(Some(&stale), at(9)), Err(Ground::IllegalGeneration));
    assert_eq!(door.commit(None, at(9)), Err(Ground::UnknownMember));
    assert_eq!(door.fetch().offset, Some(4));
}

#[test]
fn a_consumer_that_was_left_behind_cannot_commit_and_joins_again() {
    let cluster = cluster_with(1, 1);
    produce(&cluster, 0, 0..3);
    let client = Client::builder(cluster.addresses()).timeout(support::PATIENCE).build().unwrap();
    let options = client.consumer("g", ["t"]).until(Stop::End);
    let slow = options.rebalance_timeout(std::time::Duration::from_secs(5));
    let mut slow_one = block_on(slow.clone().open()).unwrap();
    assert_eq!(block_on(slow_one.next()), Ok(Some(Event::Assigned(vec![("t".into(), 0)]))));
    assert!(matches!(block_on(slow_one.next()), Ok(Some(Event::Record(_)))));

    // It does not let go, so the rebalance goes on without it.
    let mut other = block_on(slow.open()).unwrap();
    while block_on(other.next()).unwrap().is_some() {}
    block_on(other.commit()).unwrap();
    block_on(other.close()).unwrap();
    assert_eq!(block_on(slow_one.commit()).unwrap_err().reason(), Some(Reason::Rebalanced));
    wait_until("it is told", || block_on(slow_one.next()).unwrap() == Some(Event::Revoking));
    assert!(matches!(block_on(slow_one.next()), Ok(Some(Event::Assigned(_)))));
    assert_eq!(block_on(slow_one.next()), Ok(None));
}

#[test]
fn a_replaced_instance_of_the_command_stops() {
    let cluster = cluster_with(1, 1);
    let old = run(&cluster, "consume t --group g --instance one").spawn();
    caught_up(&cluster, 1);
    let _new = run(&cluster, "consume t --group g --instance one").spawn();
    old.finish().exits(3).says("instance id");
}

#[test]
fn a_coordinator_without_a_quorum_answers_nothing_and_keeps_nothing() {
    let mut cluster = cluster_with(3, 1);
    produce(&cluster, 0, 0..10);
    assert_eq!(door(&cluster, 1).commit(None, at(3)), Ok(3));
    let alone = coordinator(&cluster);
    let mut door = door(&cluster, alone);
    assert_eq!(door.commit(None, at(4)), Ok(4));
    let others = cluster.others(alone);
    cluster.kill(&others);
    for status in [door.try_commit(None, at(4)), door.try_fetch()].map(Result::unwrap_err) {
        assert_eq!(v1::Refusal::from_status(&status).unwrap().reason(), v1::Reason::Frozen);
    }
    assert!(v1::Refusal::from_status(&door.try_commit(None, at(9)).unwrap_err()).is_some());
    cluster.heal();
    assert_eq!(door.fetch().offset, Some(4));
}

#[test]
fn a_deposed_coordinator_gives_no_stale_pointer_and_admits_no_stale_member() {
    let cluster = cluster_with(3, 1);
    produce(&cluster, 0, 0..10);
    let old = door(&cluster, 1).enter();
    let deposed = coordinator(&cluster);
    let (mut stale, mut fresh) =
        (door(&cluster, deposed), door(&cluster, cluster.others(deposed)[0]));
    assert_eq!(stale.commit(Some(&old), at(3)), Ok(3));
    cluster.pause(&[deposed]);
    let new = fresh.enter();
    assert_eq!(fresh.commit(Some(&new), at(7)), Ok(7));

    // It wakes with nobody to tell it that it has been replaced.
    cluster.pause(&cluster.others(deposed));
    cluster.resume(&[deposed]);
    stale.try_fetch().unwrap_err();
    stale.try_commit(Some(&old), at(9)).unwrap_err();
    cluster.resume(&cluster.others(deposed));
    assert_eq!((stale.fetch().offset, stale.beat(&old)), (Some(7), Some(Ground::FencedInstance)));
}

#[test]
fn a_topic_is_trimmed_by_time_or_to_its_end_and_its_settings_are_reset() {
    let cluster = cluster_with(1, 2);
    let record = |second: u32| format!("{}\n", json!({"value": "x", "timestamp": second * 1000}));
    let records: String = (0..10).map(record).collect();
    run(&cluster, "produce t --partition 1 --format records").input(records).ok();
    let trim =
        |flags: &str| run(&cluster, &format!("topic trim t {flags} --yes --json")).ok().json();
    let starts = [json!({"partition": 0, "start": 0}), json!({"partition": 1, "start": 4})];
    assert_eq!(trim("--before 1970-01-01T00:00:04Z"), starts);
    assert_eq!(trim("--partition 1 --before 2"), starts[1..]);
    assert_eq!(trim("--partition 1 --before end")[0]["start"], 10);

    let alter = |flags: &str| run(&cluster, &format!("topic alter t {flags} --json")).run();
    let retention = |flags| alter(flags).exits(0).json()[0]["settings"]["retention.ms"].clone();
    assert_eq!(retention("--set retention.ms=60000"), "60000");
    assert_eq!(retention("--reset retention.ms"), "-1");
    alter("--partitions 1").exits(3);
    alter("").exits(2);
}

#[test]
fn a_pointer_moves_back_only_by_a_seek_and_never_past_the_end() {
    let cluster = cluster_with(1, 2);
    let records =
        (0..10).map(|n| format!("{}\n", json!({"value": n.to_string(), "timestamp": n * 1000})));
    run(&cluster, "produce t --partition 0 --format records")
        .input(records.collect::<String>())
        .ok();
    let mut door = door(&cluster, 1);
    assert_eq!(door.commit(None, at(11)), Err(Ground::OutOfRange));
    assert_eq!(
        door.commit(None, Pointer { partition: 2, ..at(0) }),
        Err(Ground::UnknownTopicOrPartition)
    );
    assert_eq!(
        door.commit(None, Pointer { metadata: "x".repeat(4097), ..at(1) }),
        Err(Ground::MetadataTooLarge)
    );
    run(&cluster, "group describe g").run().exits(3).says("no group");
    assert_eq!([10, 2].map(|offset| door.commit(None, at(offset))), [Ok(10), Ok(10)]);

    let seek = |flags: &str| run(&cluster, &format!("group seek g t {flags} --json")).run();
    // Partition 1 is empty, so neither moves.
    seek("--to 5").exits(3).says("out of range");
    assert_eq!(door.fetch().offset, Some(10));
    let moved = seek("--partition 0 --to 1970-01-01T00:00:06.5Z").exits(0).json();
    assert_eq!(moved, [json!({"topic": "t", "partition": 0, "offset": 7})]);
    assert_eq!(consume(&cluster, "--to-end"), numbers(7..10));
    seek("--to earliest").exits(0);
    assert_eq!(consume(&cluster, "--count 2"), numbers(0..2));

    let member = run(&cluster, "consume t --group g").spawn();
    caught_up(&cluster, 1);
    seek("--to earliest").exits(3).says("has members");
    run(&cluster, "group delete g --yes").run().exits(3).says("has members");
    member.signal(Signal::INT);
    member.finish().exits(0);
    run(&cluster, "group delete g").run().exits(2).says("--yes");
    run(&cluster, "group delete g --yes").ok();
    assert_eq!(door.fetch().offset, None);
}

#[test]
fn a_group_that_was_overtaken_is_told_what_it_lost_and_stays_put() {
    let cluster = cluster_with(1, 1);
    produce(&cluster, 0, 0..10);
    assert_eq!(consume(&cluster, "--count 2"), numbers(0..2));
    run(&cluster, "topic trim t --before 6").run().exits(2).says("--yes");
    run(&cluster, "topic trim t --before 11 --yes").run().exits(3).says("out of range");
    let trimmed = run(&cluster, "topic trim t --before 6 --yes --json").ok().json();
    assert_eq!(trimmed, [json!({"partition": 0, "start": 6})]);

    let lost = run(&cluster, "consume t --group g --to-end").run().exits(3).says("offsets 2 to 5");
    assert_eq!(lost.lines(), numbers(0..0));
    assert_eq!(column(&describe(&cluster), "state"), json!(["overtaken"]));
    run(&cluster, "group seek g t --to 5").run().exits(3).says("out of range");
    run(&cluster, "group seek g t --to earliest").ok();
    assert_eq!(consume(&cluster, "--to-end"), numbers(6..10));
}

#[test]
fn a_topic_made_again_is_read_afresh_and_from_latest_is_remembered() {
    let cluster = cluster_with(1, 1);
    produce(&cluster, 0, 0..3);
    assert_eq!(consume(&cluster, "--to-end --from latest"), numbers(0..0));
    produce(&cluster, 0, 3..4);
    assert_eq!(consume(&cluster, "--to-end --from latest"), numbers(3..4));
    run(&cluster, "topic delete t --yes").ok();
    run(&cluster, "topic create t").ok();
    assert_eq!(column(&describe(&cluster), "offset"), json!([]));
    produce(&cluster, 0, 10..16);
    assert_eq!(consume(&cluster, "--to-end"), numbers(10..16));
}

#[test]
fn what_standard_output_did_not_take_is_not_committed() {
    let cluster = cluster_with(1, 1);
    produce(&cluster, 0, 0..3);
    let mut command = std::process::Command::new(support::BINARY);
    command.args(["consume", "t", "--group=g", "--to-end", "--timeout=60s", "--servers"]);
    let full = std::fs::File::options().write(true).open("/dev/full").unwrap();
    let ended = command.arg(cluster.addresses().join(",")).stdout(full).output().unwrap();
    assert_eq!(ended.status.code(), Some(1), "{ended:?}");
    assert_eq!(consume(&cluster, "--to-end"), numbers(0..3));
}

#[test]
fn many_commits_leave_a_short_log_that_a_lagging_replica_can_lead_from() {
    const COMMITS: u64 = 800;
    let mut cluster = cluster_with(3, 1);
    produce(&cluster, 0, 0..COMMITS as u32);
    let who = door(&cluster, 1).enter();
    let first = coordinator(&cluster);
    let [laggard, third] = cluster.others(first)[..] else { unreachable!() };
    let noted = |offset| Pointer {
        metadata: format!("{offset:4000}"),
        leader_epoch: Some(3),
        ..at(offset)
    };
    cluster.kill(&[laggard]);
    for offset in 1..COMMITS {
        assert_eq!(door(&cluster, first).commit(Some(&who), noted(offset)), Ok(offset));
    }
    cluster.heal();

    // Only the laggard and the first have this commit, so the laggard must lead next.
    cluster.kill(&[third]);
    assert_eq!(door(&cluster, laggard).commit(Some(&who), noted(COMMITS)), Ok(COMMITS));
    cluster.kill(&[first]);
    cluster.launch(&[third]);
    let mut door = door(&cluster, laggard);
    let pointer = door.fetch();
    assert_eq!((pointer.offset, pointer.leader_epoch), (Some(COMMITS), Some(3)));
    assert_eq!((pointer.metadata, door.beat(&who)), (noted(COMMITS).metadata, None));

    cluster.heal();
    cluster.stop(&[1, 2, 3]);
    for id in cluster.ids() {
        let found = asof("inspect --json").arg(&cluster.node(id).spec.data).ok().json().remove(0);
        let is_shard = |group: &&Value| group["group"].as_str().unwrap().starts_with("1-");
        let shards: Vec<_> = found["groups"].as_array().unwrap().iter().filter(is_shard).collect();
        let bytes: u64 = shards.iter().map(|shard| shard["bytes"].as_u64().unwrap()).sum();
        assert!(shards.len() == 6 && bytes < 1 << 20, "node {id} holds {shards:?}");
    }
}

#[test]
fn a_commit_that_moved_only_some_pointers_is_not_called_refused() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create t --partitions 2 --replicas 1").ok();
    (0..2).for_each(|partition| _ = cluster.grpc(1).commit("t", partition, &["x"]));
    let timeout = std::time::Duration::from_secs(15);
    let client = Client::builder(cluster.addresses()).timeout(timeout).build().unwrap();
    let mut consumer = block_on(client.consumer("g", ["t"]).until(Stop::End).open()).unwrap();
    while block_on(consumer.next()).unwrap().is_some() {}

    // Without its only replica, nothing can show that a pointer is within partition 1.
    let holder = cluster.leader_via(1, "t", 1);
    cluster.kill(&[holder]);
    let error = block_on(consumer.commit()).unwrap_err();
    assert!(matches!(error, asof_client::Error::Unknown(_)), "{error:?}");
    let described = block_on(client.describe_group("g")).unwrap();
    assert_eq!(described.partitions.iter().filter(|it| it.pointer.is_some()).count(), 1);
}
