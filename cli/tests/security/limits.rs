//! Limits on connections, idle time and bytes a second.

use std::{io::Write, net::TcpStream};

use asof_kafka::{ErrorCode, api_versions};
use asof_proto::batch::{BatchBuilder, Compression, Record};

use crate::{
    doors::drain,
    kafka::{Kafka, one, production, values},
    secured::{ADMIN, Secured, password},
    support::{PATIENCE, TestCluster, eventually, wait_until},
};

fn silent(address: &str) -> TcpStream {
    let socket = TcpStream::connect(address).unwrap();
    socket.set_read_timeout(Some(PATIENCE)).unwrap();
    socket
}

#[test]
fn strangers_are_shown_out_and_users_keep_to_their_limits() {
    let cluster = Secured::start(1, &["--max-connections-per-user=8"]);
    let spec = &cluster.node(1).spec;
    let mute = [&spec.listen, &spec.kafka_listen, &spec.http_listen, &spec.peers[&1]];
    let mute = mute.map(|address| silent(address));
    let (mut idler, mut seated) = (cluster.kafka_stranger(1), cluster.kafka(1, ADMIN));

    let mut boaster = cluster.kafka_stranger(1);
    boaster.socket.write_all(&(1u32 << 20).to_be_bytes()).unwrap();
    assert_eq!(boaster.frame(), None);
    assert!(cluster.log(1).contains("a frame of 1048576 bytes without logging in"));

    connections_are_counted_over_all_doors(&cluster);
    a_quota_slows_only_its_user(&cluster);
    a_quota_counts_what_reaches_a_trail(&cluster);

    mute.into_iter().for_each(|socket| drop(drain(socket)));
    assert_eq!(idler.frame(), None);
    assert!(seated.try_call(&api_versions::Request::default()).is_some());
}

fn connections_are_counted_over_all_doors(cluster: &Secured) {
    cluster.add_user("many", &[]);
    let password = password("many");
    let login = ("many", &*password);
    let mut held: Vec<_> = (0..8).map(|_| cluster.kafka(1, "many")).collect();
    assert_eq!(cluster.kafka_stranger(1).plain(login), None);
    assert_eq!(cluster.http(1, Some(login), "GET /nothing", "").0, 503);
    let refused = cluster.rpc(1, Some(login), "asof.v1.Admin/ListTopics", "{}").unwrap_err();
    assert!(refused.message().contains("--max-connections-per-user"), "{refused}");
    held.pop();
    eventually("there is room again", || cluster.kafka_stranger(1).plain(login).ok_or(()));
}

/// At one byte a second, the first batch is allowed, and its debt outlasts the test.
fn a_quota_slows_only_its_user(cluster: &Secured) {
    cluster.admin("topic create orders").ok();
    cluster.add_user("slow", &["read,write --topic orders"]);
    cluster.admin("user quota * --write 1 --read 1").ok();
    let large = "x".repeat(10_000);
    let mut kafka = cluster.kafka(1, "slow");
    assert_eq!(kafka.produce("orders", one(&large)), Ok(0));
    kafka.submit(&production("orders", 0, one("over")));
    assert_eq!(kafka.outcome(), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
    let append = r#"{"topic": "orders", "records": {"records": [{"value": "b3Zlcg=="}]}}"#;
    let answer = cluster.rpc(1, Some(("slow", &password("slow"))), "asof.v1.Log/Append", append);
    assert!(answer.as_ref().unwrap().contains("over its quota of 1 bytes a second"), "{answer:?}");
    cluster.admin("produce orders").input("unlimited\n").ok();

    assert_eq!(values(&kafka.fetch("orders", 0)), [&*large]);
    // A reader that is held back outlasts its timeout, since the node says why.
    let reader = cluster.by("slow", "consume orders --from 1 --to-end --timeout 2s").spawn();
    (0..8).for_each(|_| assert_eq!(values(&kafka.fetch("orders", 1)), [""; 0]));
    cluster.admin("user quota slow --write 1GiB --read 1GiB").ok();
    assert_eq!(reader.finish().exits(0).lines(), ["unlimited"]);
    assert_eq!(kafka.produce("orders", one("within")), Ok(2));
}

/// The batch is within a second's worth as it is sent, and over half an hour's as an entry.
fn a_quota_counts_what_reaches_a_trail(cluster: &Secured) {
    cluster.admin("topic create audited --set audit.required=true").ok();
    cluster.add_user("dense", &["write --topic audited --topic orders"]);
    cluster.admin("user quota dense --write 1000").ok();
    let mut builder = BatchBuilder::new();
    builder.push(&Record { value: Some(vec![0; 2 << 20].into()), ..Record::default() });
    let batch = builder.finish(Compression::Zstd, None).unwrap().into_bytes();
    assert!(batch.len() < 300);
    let mut kafka = cluster.kafka(1, "dense");
    assert!(kafka.produce("orders", batch.clone()).is_ok());
    assert_eq!(kafka.produce("audited", batch.clone()), Ok(0));
    kafka.submit(&production("audited", 0, batch));
    assert_eq!(kafka.outcome(), Err(ErrorCode::NOT_LEADER_OR_FOLLOWER));
}

#[test]
fn a_full_listener_turns_clients_away_until_an_idle_one_is_closed() {
    let mut cluster = TestCluster::planned(1);
    let flags = ["--max-connections=4", "--idle-timeout=3s"];
    cluster.node_mut(1).spec.flags.extend(flags.map(Into::into));
    cluster.heal();
    let spec = &cluster.node(1).spec;
    let idle_grpc = silent(&spec.listen);
    let is_served = |kafka: &mut Kafka| kafka.try_call(&api_versions::Request::default()).is_some();
    let mut held = Vec::new();
    wait_until("a client is turned away", || {
        held.retain_mut(is_served);
        assert!(held.len() <= 4);
        held.push(Kafka::connect(&spec.kafka_listen));
        !is_served(held.last_mut().unwrap())
    });
    assert!(cluster.node(1).log_tail(50).contains("--max-connections"));
    held.iter_mut().for_each(|kafka| assert_eq!(kafka.frame(), None));
    drain(idle_grpc);
    wait_until("there is room again", || is_served(&mut Kafka::connect(&spec.kafka_listen)));
}
