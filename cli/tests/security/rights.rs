//! Rights on three nodes: through forwarding, revocation, a lost quorum and a restart.

use asof_client::{Outcome, Reason, Record};
use asof_kafka::{
    ErrorCode, api_versions, consumer_group_describe, consumer_group_heartbeat, fetch,
};

use crate::{
    kafka::{PATIENCE_MS, fetching, newest, one, values},
    secured::{SECRET, Secured, password},
    support::{block_on, eventually},
};

const DENIED: ErrorCode = ErrorCode::TOPIC_AUTHORIZATION_FAILED;

#[test]
fn rights_hold_on_every_node_whatever_becomes_of_the_cluster() {
    let mut cluster = Secured::start(3, &[]);
    cluster.admin("topic create orders --replicas 1").ok();
    cluster.admin("topic create payroll").ok();
    cluster.add_user("shop", &["write --topic orders"]);
    cluster.add_user("billing", &["read --topic ord --group bill --prefix"]);
    let holder = cluster.admin("offsets orders --json").ok().json()[0]["leader"].as_u64().unwrap();
    let holder = holder as u32;

    commands_say_what_is_missing(&cluster);
    every_node_judges_what_it_forwards(&cluster);
    a_pattern_matches_only_what_its_member_may_see(&cluster);
    the_audit_trail_names_the_user(&cluster);
    ordinary_rights_are_enough_for_audits_and_schemas(&cluster);
    revocation_reaches_what_is_open(&cluster, cluster.others(holder)[0]);
    the_local_copy_serves_without_a_quorum(&mut cluster, holder);
    for id in cluster.ids() {
        assert!(!cluster.log(id).contains(SECRET), "node {id} logged a password");
    }
}

fn commands_say_what_is_missing(cluster: &Secured) {
    cluster.by("shop", "produce orders").input("paid\n").ok();
    let read = cluster.by("billing", "consume orders --group billing --count 1").ok();
    assert_eq!(read.lines(), ["paid"]);
    let topics = cluster.by("shop", "topic list --json").ok().json();
    assert_eq!(topics.iter().map(|topic| &topic["name"]).collect::<Vec<_>>(), ["orders"]);

    let denied = cluster.by("billing", "produce orders").input("forged\n").run();
    denied.exits(3).says("the user \"billing\" lacks the right write on the topic \"orders\"");
    // Whether a topic exists is not given away.
    for topic in ["payroll", "absent"] {
        cluster.by("shop", &format!("offsets {topic}")).run().exits(3).says("lacks the right");
    }
    cluster.by("nobody", "topic list").run().exits(3).says("the password is wrong, or there is no");
    let anonymous = cluster.asof("topic list").env("ASOF_TLS_CA", cluster.tls("ca.crt"));
    anonymous.run().exits(3).says("needs a user and a password");
    cluster.asof("topic list --timeout 2s").run().exits(1).says("Give --tls-ca");
    let create = cluster.admin("user create admin").env("ASOF_NEW_PASSWORD", "x");
    create.run().exits(3).says("is the administrator");
    cluster.admin("acl deny shop --operation all --topic pay*").run().exits(2).says("--prefix");
    assert!(!cluster.admin("user create --help").ok().text().contains(SECRET));
}

fn every_node_judges_what_it_forwards(cluster: &Secured) {
    for id in cluster.ids() {
        let (mut shop, mut billing) = (cluster.kafka(id, "shop"), cluster.kafka(id, "billing"));
        let offset = eventually("it is written", || shop.produce("orders", one(id.to_string())));
        assert_eq!(values(&billing.fetch("orders", offset)), [id.to_string()]);
        assert_eq!(billing.produce("orders", one("forged")), Err(DENIED));
        assert_eq!(shop.fetch("orders", 0).error_code, DENIED);
        assert_eq!(send(cluster, id, "billing"), Err(Reason::Denied));
    }
}

/// Writes a record through one node.
fn send(cluster: &Secured, id: u32, user: &str) -> Result<(), Reason> {
    let client = cluster.client(id, user);
    block_on(async {
        let producer = client.producer("orders").open().await.map_err(|e| e.reason().unwrap())?;
        settled(producer.send(Record::new(user.to_owned())).await.await)
    })
}

fn settled(outcome: Outcome) -> Result<(), Reason> {
    match outcome {
        Outcome::Committed { .. } => Ok(()),
        Outcome::Refused(refusal) => Err(refusal.reason),
        unknown => panic!("{unknown:?}"),
    }
}

fn the_audit_trail_names_the_user(cluster: &Secured) {
    cluster.admin("topic create loans --set audit.topic=trail --set audit.required=true").ok();
    cluster.add_user("clerk", &["write --topic loans"]);
    cluster.by("clerk", "produce loans").input("native\n").ok();
    eventually("it is written", || cluster.kafka(1, "clerk").produce("loans", one("kafka")));
    for line in cluster.admin("consume trail --count 2 --json").ok().lines() {
        assert!(line.contains("clerk"), "{line}");
    }
}

fn ordinary_rights_are_enough_for_audits_and_schemas(cluster: &Secured) {
    cluster.add_user("auditor", &["read --topic trail"]);
    cluster.by("auditor", "audit checkpoint trail").ok();
    let backup = cluster.by("auditor", "backup --topic trail");
    backup.arg(cluster.dir().join("backup")).run().exits(3).says("describe-configs");

    cluster.admin("topic create typed --set schema.validation=payload").ok();
    cluster.add_user("app", &["read,write --topic typed", "all --subject typed-value"]);
    let secret = password("app");
    let call = |line: &str, body: &str| cluster.http(1, Some(("app", &secret)), line, body).0;
    let register = |body: &str| call("POST /subjects/typed-value/versions", body);
    assert_eq!(register(r#"{"schema": "\"long\""}"#), 200);
    cluster.by("app", "produce typed").input("17\n").ok();
    assert_eq!(cluster.by("app", "consume typed --to-end").ok().lines(), ["17"]);

    // Ids belong to all subjects, so only a right on the cluster lets an import skip any.
    assert_eq!(call("PUT /mode/typed-value?force=true", r#"{"mode": "IMPORT"}"#), 200);
    let import = |id: u32| register(&format!(r#"{{"schema": "\"int\"", "id": {id}}}"#));
    assert_eq!(import(1000), 403);
    cluster.admin("acl allow app --operation alter-configs --cluster").ok();
    assert_eq!((import(2_147_483_647), import(1000)), (422, 200));
}

fn a_pattern_matches_only_what_its_member_may_see(cluster: &Secured) {
    let mut kafka = cluster.kafka(1, "billing");
    let request = consumer_group_heartbeat::Request {
        group_id: "bills".into(),
        member_id: "a".into(),
        rebalance_timeout_ms: PATIENCE_MS,
        subscribed_topic_regex: Some("orders|payroll".into()),
        topic_partitions: Some(Vec::new()),
        ..Default::default()
    };
    let assigned = eventually("it is assigned a topic", || {
        let topics = kafka.call(&request).assignment.map(|it| it.topic_partitions);
        topics.filter(|topics| !topics.is_empty()).ok_or(())
    });
    assert!(assigned.iter().map(|it| it.topic_id).eq([kafka.topic("orders").topic_id]));

    cluster.add_user("viewer", &["describe --group bills"]);
    let request =
        consumer_group_describe::Request { group_ids: vec!["bills".into()], ..Default::default() };
    assert_eq!(cluster.kafka(1, "viewer").call(&request).groups[0].error_code, DENIED);
}

fn revocation_reaches_what_is_open(cluster: &Secured, id: u32) {
    cluster.add_user("temp", &["read,write --topic orders"]);
    let end = cluster.admin("consume orders --to-end").ok().lines().len() as i64;
    let mut follower = cluster.by("temp", "consume orders").spawn();
    (0..end).for_each(|_| drop(follower.line()));
    let mut kafka = cluster.kafka(id, "temp");
    kafka.send(newest::<fetch::Request>(), &fetching("orders", &[end], PATIENCE_MS));

    cluster.admin("acl remove temp --operation read --topic orders").ok();
    let client = cluster.client(id, "temp");
    let producer = block_on(client.producer("orders").open()).unwrap();
    let write = || settled(block_on(async { producer.send(Record::new("later")).await.await }));
    assert_eq!(write(), Ok(()));
    let fetched = kafka.receive::<fetch::Request>(newest::<fetch::Request>());
    assert_eq!(fetched.responses[0].partitions[0].error_code, DENIED);
    assert_eq!(follower.finish().exits(3).says("lacks the right read").text(), "");

    cluster.admin("user password temp").env("ASOF_NEW_PASSWORD", "another").ok();
    assert_eq!(write(), Err(Reason::Unauthenticated));
    assert_eq!(kafka.try_call(&api_versions::Request::default()), None);
    let status = |password: &str| cluster.http(id, Some(("temp", password)), "GET /nothing", "").0;
    assert_eq!((status(&password("temp")), status("another")), (401, 404));
    cluster.admin("user delete temp --yes").ok();
    assert_eq!(status("another"), 401);
    assert_eq!(cluster.admin("acl list temp --json").ok().text(), "");
}

fn the_local_copy_serves_without_a_quorum(cluster: &mut Secured, holder: u32) {
    let others = cluster.others(holder);
    cluster.kill(&others);
    assert_eq!(send(cluster, holder, "shop"), Ok(()));
    assert_eq!(send(cluster, holder, "billing"), Err(Reason::Denied));
    cluster.admin("acl allow billing --operation all --cluster --timeout 3s").run().exits(3);

    // From its first answer on, the node is closed to whoever it was closed to.
    cluster.node_mut(holder).restart().unwrap();
    let billing = cluster.client(holder, "billing");
    assert_eq!(block_on(billing.status()).unwrap_err().reason(), Some(Reason::Denied));
    assert_eq!(send(cluster, holder, "shop"), Ok(()));
    assert_eq!(send(cluster, holder, "billing"), Err(Reason::Denied));
}
