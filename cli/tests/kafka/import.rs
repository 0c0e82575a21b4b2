//! `asof import kafka`, with another Asof cluster's Kafka door as the source. `interop/` has the
//! same from Apache Kafka.

use asof_client::{Client, Offset};
use asof_proto::batch::{Compression, Header, Record};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{
    client::{batch_of, record},
    connect,
    support::{Asof, PATIENCE, TestCluster, block_on, wait_until},
};

fn on(cluster: &TestCluster, args: &str) -> Asof {
    cluster.asof(args).arg("--timeout=60s")
}

fn import(source: &TestCluster, target: &TestCluster, flags: &str) -> Asof {
    let brokers: Vec<_> = source.nodes().iter().map(|node| &*node.spec.kafka_listen).collect();
    on(target, &format!("import kafka --source {} --json {flags}", brokers.join(",")))
}

fn records(cluster: &TestCluster, topic: &str) -> Vec<Value> {
    let mut records = on(cluster, &format!("consume {topic} --to-end --json")).ok().json();
    records.sort_by_key(|record| (record["partition"].as_u64(), record["offset"].as_u64()));
    records
}

fn client(cluster: &TestCluster) -> Client {
    Client::builder(cluster.addresses()).timeout(PATIENCE).build().unwrap()
}

#[test]
fn an_import_follows_resumes_and_cuts_over_at_the_same_offsets() {
    let (mut source, target) = (TestCluster::start(3), TestCluster::start(1));
    let settings = "--set retention.bytes=999999999 --set segment.ms=5000";
    on(&source, &format!("topic create orders --partitions 2 {settings}")).ok();
    on(&source, "topic create empty").ok();
    let header =
        |value: Option<&'static str>| Header { key: "twice".into(), value: value.map(Into::into) };
    let odd = Record {
        key: Some("".into()),
        headers: vec![header(None), header(Some("b"))],
        ..<_>::default()
    };
    for codec in Compression::ALL {
        let batch = batch_of(&[record(7, "a"), odd.clone(), record(5, [0xff])], codec, None);
        connect(&source, 1).produce("orders", batch).unwrap();
    }
    on(&source, "topic trim orders --partition 0 --before 1 --yes").ok();

    let following = import(&source, &target, "--follow").spawn();
    let has = |end| target.grpc(1).offsets("orders", 1).is_ok_and(|at| at.end == end);
    for (round, leader) in [(1, None), (2, Some(source.leader_via(1, "orders", 1)))] {
        source.kill(leader.as_slice());
        on(&source, "produce orders --partition 1").input("x\ny\n").ok();
        wait_until("the copy has followed", || has(2 * round));
    }
    following.signal(Signal::INT);
    following.finish().exits(0).says("segment.ms").says("To cut over");
    source.heal();
    on(&target, "produce orders").input("early\n").run().exits(3).says("being restored");

    // What the source removes while nobody follows it is declared, and not passed over.
    on(&source, "produce orders --partition 1").input("lost\nkept\n").ok();
    on(&source, "topic trim orders --partition 1 --before 5 --yes").ok();
    let mut member = on(&source, "consume orders --group billing").spawn();
    member.line();
    let pointers = || block_on(client(&source).group_pointers("billing")).unwrap();
    wait_until("the group has committed", || {
        pointers().iter().map(|it| it.offset).eq([Offset(15), Offset(6)])
    });
    import(&source, &target, "")
        .run()
        .exits(3)
        .says("offsets 4 to 4 of orders/1")
        .says("has members");
    member.signal(Signal::INT);
    member.finish();
    on(&source, "produce orders --partition 0").input("next\n").ok();

    let done =
        import(&source, &target, "").ok().says("2 topics and 1 group").says("verified").json();
    assert!(done.contains(&json!({"topic": "orders", "partition": 0, "end": 16, "copied": 1})));
    assert!(
        done.contains(&json!({"group": "billing", "topic": "orders", "partition": 1, "offset": 6}))
    );
    let mut copy = records(&target, "orders");
    let trimmed_since: Vec<_> = copy.drain(15..19).map(|it| it["offset"].clone()).collect();
    assert_eq!(
        (copy, trimmed_since),
        (records(&source, "orders"), [0, 1, 2, 3].map(Value::from).into())
    );
    let gaps = on(&target, "consume orders --partition 1 --from 4 --to-end --gaps --json").ok();
    assert!(gaps.lines()[0].contains("absent"), "{}", gaps.text());
    assert_eq!(on(&target, "consume orders --group billing --count 1").ok().text(), "next\n");
    assert_eq!(
        block_on(client(&target).describe_topic("orders")).unwrap().topic.overridden,
        ["retention.bytes"]
    );
    assert_eq!(target.grpc(1).commit("orders", 0, &["new"]), 16);
    import(&source, &target, "").ok().says("Skipping orders");
}

#[test]
fn an_import_touches_no_other_topic_and_opens_no_copy_that_differs() {
    let (source, target) = (TestCluster::start(1), TestCluster::start(1));
    for topic in ["taken", "forged", "remade"] {
        on(&source, &format!("topic create {topic}")).ok();
    }
    on(&target, "topic create taken").ok();
    import(&source, &target, "").run().exits(3).says("[\"taken\"]").says("Nothing was imported");
    import(&source, &target, "--topic typo").run().exits(1).says("UNKNOWN_TOPIC");
    import(&source, &target, "--topic forged --group typo")
        .run()
        .exits(1)
        .says("no group \"typo\"");
    assert_eq!(on(&target, "topic list --json").ok().json().len(), 1);
    on(&target, "import kafka --source nowhere").run().exits(2).says("HOST:PORT");

    let mut following = import(&source, &target, "--topic forged --topic remade --follow").spawn();
    following.line();
    drop(following);
    let forged = block_on(client(&target).describe_topic("forged")).unwrap().topic;
    let one = |timestamp| batch_of(&[record(timestamp, "same")], Compression::None, None);
    block_on(client(&target).fill(&forged, 0, Offset(0), one(1))).unwrap();
    import(&source, &target, "--topic forged").run().exits(1).says("does not match");
    connect(&source, 1).produce("forged", one(2)).unwrap();
    import(&source, &target, "--topic forged").run().exits(1).says("differs at offset 0");
    assert!(block_on(client(&target).describe_topic("forged")).unwrap().topic.is_restoring);

    on(&source, "topic delete remade --yes").ok();
    on(&source, "topic create remade").ok();
    import(&source, &target, "--topic remade").run().exits(3).says("no copies of Kafka's");
    on(&target, "topic delete remade --yes").ok();
    import(&source, &target, "--topic remade --follow --until-idle 100ms")
        .ok()
        .says("now take writes");
}
