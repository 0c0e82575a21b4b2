//! Where replicas live, and that a client need not know.

use std::{collections::BTreeSet, time::Duration};

use asof_proto::v1::{DescribeTopicRequest, Route};
use futures_util::stream;
use tonic_health::pb::{
    HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
};
use tonic_reflection::pb::v1::{
    ServerReflectionRequest, server_reflection_client::ServerReflectionClient,
    server_reflection_request::MessageRequest, server_reflection_response::MessageResponse,
};

use crate::support::{TestCluster, block_on, eventually, settled};

fn routes(cluster: &TestCluster, topic: &str) -> Vec<Route> {
    let request = DescribeTopicRequest { name: topic.into(), timeout_ms: 30_000 };
    block_on(cluster.grpc(1).admin().describe_topic(request)).unwrap().into_inner().routes
}

#[test]
fn any_of_five_nodes_takes_any_request() {
    let cluster = TestCluster::start(5);
    for id in 1..=5 {
        let log = cluster.node(id).log_tail(usize::MAX);
        assert!(
            !log.contains("an existing cluster"),
            "a founder took itself for a newcomer:\n{log}"
        );
    }
    for replicas in [1, 3, 5] {
        let topic = format!("r{replicas}");
        let create = format!("topic create {topic} --partitions 5 --replicas {replicas}");
        cluster.asof_via(replicas, &create).arg("--timeout=30s").ok();

        let routes = routes(&cluster, &topic);
        for route in &routes {
            assert_eq!(BTreeSet::from_iter(&route.replicas).len(), replicas as usize, "{route:?}");
        }
        for id in cluster.ids() {
            let held = routes.iter().filter(|route| route.replicas.contains(&id)).count();
            assert_eq!(held, replicas as usize, "node {id} has an uneven share of {routes:?}");
        }

        // Plain gRPC follows no leader, so a node without a replica must pass requests on.
        for id in cluster.ids() {
            assert_eq!(cluster.grpc(id).commit(&topic, 2, &[id.to_string()]), u64::from(id - 1));
        }
        for id in cluster.ids() {
            assert_eq!(cluster.grpc(id).history(&topic, 2), ["1", "2", "3", "4", "5"]);
            assert_eq!(cluster.grpc(id).end(&topic, 2), 5);
        }
    }
}

#[test]
fn five_replicas_outlive_two_nodes_but_not_three() {
    let mut cluster = TestCluster::start(5);
    cluster.asof("topic create t --replicas 5 --timeout 30s").ok();
    let leader = cluster.leader("t");
    let others = cluster.others(leader);
    cluster.kill(&[leader, others[0]]);
    cluster.asof("produce t --timeout 30s").input("three of five\n").ok();
    cluster.kill(&[others[1]]);
    cluster.asof("produce t --timeout 2s").input("two of five\n").run().exits(3);
    cluster.heal();
    crate::assert_everywhere(&cluster, &["three of five"]);
}

#[test]
fn partitions_work_while_the_metadata_group_is_frozen() {
    let mut cluster = TestCluster::start(5);
    cluster.asof("topic create t --partitions 5 --replicas 3 --timeout 30s").ok();
    cluster.heal();

    // Keep two nodes: a majority of one partition, with its leader, but not of the metadata.
    let metadata = cluster.grpc(1).status().unwrap().metadata.unwrap().replicas;
    let pairs = routes(&cluster, "t").into_iter().map(|route| {
        let leader = cluster.leader_via(1, "t", route.partition);
        let follower = route.replicas.into_iter().find(|&id| id != leader).unwrap();
        (route.partition, [leader, follower])
    });
    let freezes_metadata = |(_, kept): &(u32, [u32; 2])| {
        2 * metadata.iter().filter(|replica| kept.contains(&replica.node)).count() < metadata.len()
    };
    let (partition, kept) = pairs.into_iter().find(freezes_metadata).unwrap();
    let lost: Vec<_> = cluster.ids().into_iter().filter(|id| !kept.contains(id)).collect();
    cluster.kill(&lost);

    cluster.asof("topic create refused --timeout 2s").run().exits(3);
    let to = format!("t --partition {partition} --timeout 30s");
    cluster.asof(&format!("produce {to}")).input("written\n").ok();
    assert_eq!(cluster.asof(&format!("consume {to} --to-end")).ok().lines(), ["written"]);

    cluster.heal();
    let topics = cluster.asof("topic list --json --timeout 30s").ok().json();
    assert_eq!(topics.len(), 1, "the refused topic appeared: {topics:?}");
}

#[test]
fn a_node_serves_health_and_reflection() {
    let cluster = TestCluster::start(1);
    let channel = cluster.grpc(1).channel;
    eventually("the node reports itself healthy", || {
        let check = HealthCheckRequest::default();
        let status = block_on(HealthClient::new(channel.clone()).check(check)).unwrap();
        let status = status.into_inner().status();
        (status == ServingStatus::Serving).then_some(()).ok_or(status)
    });

    let message_request = Some(MessageRequest::ListServices(String::new()));
    let request = stream::iter([ServerReflectionRequest { host: String::new(), message_request }]);
    let mut reflection = ServerReflectionClient::new(channel.clone());
    let mut answers = block_on(reflection.server_reflection_info(request)).unwrap().into_inner();
    let answer = block_on(answers.message()).unwrap().unwrap().message_response;
    let Some(MessageResponse::ListServicesResponse(list)) = answer else { panic!("{answer:?}") };
    let names: Vec<_> = list.service.iter().map(|service| service.name.as_str()).collect();
    assert!(names.contains(&"asof.v1.Log") && names.contains(&"asof.v1.Admin"), "{names:?}");
    for name in names.into_iter().filter(|name| name.starts_with("asof.")) {
        let check = HealthCheckRequest { service: name.into() };
        let status = block_on(HealthClient::new(channel.clone()).check(check)).expect(name);
        assert_eq!(status.into_inner().status(), ServingStatus::Serving, "{name}");
    }
}

#[test]
fn idle_groups_stay_quiet() {
    let mut cluster = TestCluster::start(3);
    cluster.asof("topic create t --partitions 30 --timeout 30s").ok();
    let node = cluster.grpc(1);
    (0..30).for_each(|partition| assert_eq!(node.commit("t", partition, &["x"]), 0));
    cluster.heal();

    // Longer than a node waits to checkpoint. Questions and idle readers cost no sync either.
    let _consumer = cluster.asof("consume t").spawn();
    settled("the nodes make no more syncs", Duration::from_secs(11), || {
        node.offsets("t", 0).unwrap();
        node.status().unwrap().nodes.iter().map(|node| node.syncs).sum::<u64>()
    });
}
