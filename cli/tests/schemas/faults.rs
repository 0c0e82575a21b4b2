//! Races, deaths, restarts and moves.

use std::{collections::BTreeSet, thread};

use asof_proto::v1::Reason;
use serde_json::{Value, json};

use crate::{
    rest::{Rest, avro, with_id},
    support::{TestCluster, append_request, block_on},
    validation::{ONE, client, framed, refusal},
};

/// Runs `work` on nine threads at once, three for each node.
fn race<T: Send>(cluster: &TestCluster, work: impl Fn(usize, Rest) -> T + Sync) -> Vec<T> {
    let (nodes, work) = ([1, 2, 3].map(|node| Rest::new(cluster, node)), &work);
    thread::scope(|scope| {
        let racers = nodes.into_iter().cycle().take(9).enumerate();
        let racers: Vec<_> = racers.map(|(n, rest)| scope.spawn(move || work(n, rest))).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    })
}

pub fn racing_registrations_agree(cluster: &TestCluster) {
    let rest = Rest::new(cluster, 1);
    let distinct = |ids: Vec<u32>| BTreeSet::from_iter(ids).len();
    assert_eq!(distinct(race(cluster, |_, via| via.register("same", &with_id("Same", "int")))), 1);
    assert_eq!(rest.ok("GET /subjects/same/versions"), json!([1]));

    let optional =
        |n| avro("Many", json!([{ "name": format!("f{n}"), "type": "int", "default": 0 }]));
    assert_eq!(distinct(race(cluster, |n, via| via.register("many", &optional(n)))), 9);
    assert_eq!(rest.ok("GET /subjects/many/versions"), json!(Vec::from_iter(1..=9)));

    // Each suits the empty subject, and none suits another.
    let rival = |n| with_id(&format!("Rival{n}"), "int");
    let results = race(cluster, |n, via| via.call("POST /subjects/rivals/versions", &rival(n)));
    assert_eq!(results.iter().filter(|it| matches!(it, Err((409, _)))).count(), 8, "{results:?}");
    assert_eq!(rest.ok("GET /subjects/rivals/versions"), json!([1]));
}

pub fn an_export_makes_the_same_registry_elsewhere(cluster: &TestCluster) {
    let rest = Rest::new(cluster, 1);
    let last_id = rest.register("last", &with_id("Last", "int"));
    rest.ok("DELETE /subjects/last");
    rest.ok("DELETE /subjects/last?permanent=true");
    rest.send("PUT /mode/normal", &json!({ "mode": "READONLY" }));
    let elsewhere = TestCluster::start(1);
    block_on(async {
        let (export, copy) = (client(cluster).export_schemas().await.unwrap(), client(&elsewhere));
        assert!(export.versions.iter().any(|version| version.deleted));
        for _ in 0..2 {
            copy.import_schemas(&export).await.unwrap();
            assert_eq!(copy.export_schemas().await.unwrap(), export);
        }
    });
    assert_eq!(Rest::new(&elsewhere, 1).register("new", &with_id("New", "int")), last_id + 1);
}

#[test]
fn the_registry_survives_deaths_and_what_is_deleted_stays_deleted() {
    let mut cluster = TestCluster::planned(3);
    for node in cluster.nodes_mut() {
        node.spec.flags.push("--segment-bytes=65536".into());
    }
    cluster.heal();
    let nodes = [1, 2, 3].map(|node| Rest::new(&cluster, node));
    let mut ids = vec![nodes[0].register("gone", &with_id("Gone", "int"))];
    nodes[1].ok("DELETE /subjects/gone");
    // Each node dies in turn, so the leader does. The schemas are large enough to fill segments.
    for dead in 1..=3 {
        cluster.kill(&[dead]);
        let doc = "x".repeat(100_000);
        let schema = avro(
            "Kept",
            json!([{ "name": format!("f{dead}"), "type": "int", "default": 0, "doc": doc }]),
        );
        ids.push(nodes[dead as usize % 3].register("kept", &schema));
        cluster.heal();
        assert_eq!(
            nodes[dead as usize - 1].ok("GET /subjects/kept/versions/latest")["version"],
            dead
        );
    }
    ids.push(nodes[2].register("gone", &with_id("Highest", "int")));
    nodes[0].ok("DELETE /subjects/gone");
    assert_eq!(nodes[1].ok("DELETE /subjects/gone?permanent=true"), json!([1, 2]));
    assert_eq!(ids, [1, 2, 3, 4, 5]);

    // From the log after a crash, and from a checkpoint after a clean stop.
    for end in [TestCluster::kill, TestCluster::stop] {
        end(&mut cluster, &[1, 2, 3]);
        cluster.heal();
        for rest in [1, 2, 3].map(|node| Rest::new(&cluster, node)) {
            assert_eq!(rest.ok("GET /subjects?deleted=true"), json!(["kept"]));
            rest.fails("GET /schemas/ids/5", 40403);
        }
    }
    assert_eq!(Rest::new(&cluster, 1).register("gone", &with_id("Other", "int")), 6);
}

#[test]
fn a_frozen_registry_answers_nothing_and_stops_no_write_with_a_known_id() {
    let mut cluster = TestCluster::start(3);
    cluster.asof("topic create t --replicas 1 --set schema.validation=payload --timeout 60s").ok();
    let survivor = cluster.leader("t");
    let (rest, grpc) = (Rest::new(&cluster, survivor), cluster.grpc(survivor));
    let id = rest.register("t-value", &with_id("T", "int"));
    let others = cluster.others(survivor);
    cluster.kill(&others);

    assert_eq!(rest.once("GET /subjects", &Value::Null).unwrap_err().0, 50004);
    let lost = rest.once("POST /subjects/lost/versions", &with_id("Lost", "int"));
    assert_eq!(lost.unwrap_err().0, 50004);
    assert_eq!(grpc.commit("t", 0, &[framed(id, ONE)]), 0);
    let why = |value| refusal(grpc.append_once(append_request("t", 0, &[value]))).reason();
    assert_eq!(why(framed(id, &[])), Reason::SchemaViolation);
    assert_eq!(why(framed(id + 1, ONE)), Reason::Frozen, "it may exist, for all this node knows");

    cluster.heal();
    assert_eq!(rest.ok("GET /subjects"), json!(["t-value"]));
}
