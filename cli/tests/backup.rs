//! `asof backup` and `asof restore`, between real clusters.

mod support;

use std::{fs, os::unix::fs::PermissionsExt, path::Path};

use asof_client::{Client, NewTopic, Offset, Schema};
use asof_proto::{
    batch::{BatchBuilder, Compression, Record},
    v1::{FillRequest, restore_client::RestoreClient},
};
use bytes::Bytes;
use serde_json::{Value, json};
use support::{
    Asof, PATIENCE, TestCluster, asof, block_on, eventually, paths_under, scratch_dir, wait_until,
};

const SCHEMA: &str = r#"{"type":"record","name":"A","fields":[{"name":"a","type":"int"}]}"#;

fn on(cluster: &TestCluster, args: &str) -> Asof {
    cluster.asof(args).arg("--timeout=60s")
}

fn client(cluster: &TestCluster) -> Client {
    Client::builder(cluster.addresses()).timeout(PATIENCE).build().unwrap()
}

fn records(cluster: &TestCluster, topic: &str) -> Vec<Value> {
    let mut records = on(cluster, &format!("consume {topic} --to-end --json")).ok().json();
    records.sort_by_key(|record| (record["partition"].as_u64(), record["offset"].as_u64()));
    records
}

/// All that a user can see of a topic, but for its id and its leaders.
fn everything(cluster: &TestCluster, name: &str) -> impl PartialEq + std::fmt::Debug + use<> {
    let client = client(cluster);
    let topic = block_on(client.describe_topic(name)).unwrap().topic;
    let offsets = block_on(client.offsets(name)).unwrap();
    let spans: Vec<_> = offsets.iter().map(|at| (at.start, at.end)).collect();
    (
        topic.settings,
        topic.overridden,
        topic.is_trail,
        topic.replicas,
        spans,
        records(cluster, name),
    )
}

fn one_batch(value: &'static str) -> Bytes {
    let mut builder = BatchBuilder::new();
    builder.push(&Record { value: Some(value.into()), ..Record::default() });
    builder.finish(Compression::None, None).unwrap().into_bytes()
}

fn manifest(dir: &Path) -> Value {
    serde_json::from_slice(&fs::read(dir.join("manifest.json")).unwrap()).unwrap()
}

#[test]
fn a_restored_cluster_shows_what_the_old_one_did_and_goes_on_from_there() {
    let old = TestCluster::start(3);
    on(&old, "topic create orders --partitions 3 --set max.message.bytes=4000000").ok();
    on(&old, "topic create paid --set audit.required=true --set immutable=true").ok();
    on(&old, "topic create stamped --set message.timestamp.type=LogAppendTime").ok();
    let odd = [
        json!({"key": null, "value": "", "timestamp": 5, "headers": [{"key": "a", "value": null}]}),
        json!({"key": "", "value": null, "timestamp": 3}),
        json!({"key_base64": "/w==", "value_base64": "AP8=", "timestamp": 4,
               "headers": [{"key": "a", "value": "1"}, {"key": "a", "value": "2"}]}),
    ];
    let odd: String = odd.iter().map(|record| format!("{record}\n")).collect();
    old.grpc(1).commit("orders", 0, &["a secret", "another secret", "kept"]);
    on(&old, "produce orders --partition 0 --format records --compression zstd").input(odd).ok();
    on(&old, "topic trim orders --partition 0 --before 2 --yes").ok();
    old.grpc(1).commit("orders", 1, &["all", "gone"]);
    on(&old, "topic trim orders --partition 1 --before end --yes").ok();
    on(&old, "produce paid").input("1\n2\n3\n").ok();
    on(&old, "produce stamped").input(format!("{}\n", "x".repeat(10_000)).repeat(300)).ok();
    on(&old, "group seek billing orders --partition 0 --to 4").ok();
    for subject in ["gone", "orders-value"] {
        let schema = Schema::avro(SCHEMA.replace("\"A\"", &format!("\"A{}\"", subject.len())));
        block_on(client(&old).register_schema(subject, &schema)).unwrap();
    }
    block_on(client(&old).delete_schemas("gone", None)).unwrap();

    let dir = old.dir().join("a backup");
    let saved = on(&old, "backup --json").arg(&dir).ok().json().remove(0);
    assert_eq!((&saved["records"], &saved["topics"]), (&json!(4 + 3 + 3 + 300), &json!(4)));
    for file in paths_under(&dir) {
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600, "{file:?}");
        assert!(!String::from_utf8_lossy(&fs::read(file).unwrap()).contains("secret"));
    }

    let mut new = TestCluster::start(3);
    // Through one node, so that batches are forwarded.
    new.asof_via(2, "restore --timeout 60s").arg(&dir).ok().says("Restored 310 records");
    new.kill_all().unwrap();
    new.node_mut(1).wipe().unwrap();
    new.heal();
    for topic in ["orders", "paid", "stamped", "asof.audit"] {
        assert_eq!(everything(&new, topic), everything(&old, topic), "{topic}");
    }
    let pointers = block_on(client(&new).group_pointers("billing")).unwrap();
    assert_eq!(pointers.iter().map(|it| (it.partition, it.offset.0)).collect::<Vec<_>>(), [(0, 4)]);
    let schemas = |cluster| block_on(client(cluster).export_schemas()).unwrap();
    assert_eq!(schemas(&new), schemas(&old));
    let by_time = "consume orders --partition 0 --from 1970-01-01T00:00:00.004Z --count 1";
    assert_eq!(on(&new, by_time).ok().lines(), ["kept"]);

    assert_eq!(new.grpc(1).commit("orders", 1, &["next"]), 2);
    on(&new, "produce paid").input("4\n").ok();
    wait_until("the trail goes on", || new.grpc(1).end("asof.audit", 0) >= 4);
    let repeated = on(&new, "restore").arg(&dir).ok().says("Skipping").says("\"orders\"");
    repeated.says("Restored 0 records in 0 topics, 0 groups and 0 schemas");
    assert_eq!((new.grpc(1).end("orders", 1), records(&new, "asof.audit").len()), (3, 4));

    // Restoring one topic leaves a registry that is in use as it is.
    block_on(client(&new).delete_schemas("orders-value", None)).unwrap();
    let in_use = schemas(&new);
    on(&new, "topic delete stamped --yes").ok();
    on(&new, "restore --topic stamped").arg(&dir).ok().says("Skipping the schemas");
    assert_eq!(schemas(&new), in_use);

    // Nothing adds to a trail once it is live, whether it was restored or not.
    on(&new, "produce asof.audit").input("forged\n").run().exits(3);
    for cluster in [&old, &new] {
        let (topic, offset) = ("asof.audit".into(), cluster.grpc(1).end("asof.audit", 0));
        let request = FillRequest { topic, offset, batches: one_batch("forged"), ..<_>::default() };
        let refused = block_on(RestoreClient::new(cluster.grpc(1).channel).fill(request));
        assert!(refused.unwrap_err().message().contains("is not being restored"));
    }
    let again = NewTopic::new("asof.audit");
    assert!(block_on(client(&old).begin_restore(again, "another", true)).is_err());
    on(&old, "restore").arg(&dir).run().exits(3).says("exist already");
}

#[test]
fn a_damaged_backup_writes_nothing_and_an_interrupted_restore_carries_on() {
    let (old, new) = (TestCluster::start(1), TestCluster::start(1));
    for topic in ["a", "b"] {
        on(&old, &format!("topic create {topic} --set retention.bytes=1000000")).ok();
        for value in ["one", "two", "three"] {
            old.grpc(1).commit(topic, 0, &[value]);
        }
    }
    let dir = old.dir().join("backup");
    on(&old, "backup --topic nothing").arg(&dir).run().exits(3).says("no topic");
    on(&old, "backup").arg(&dir).ok();
    on(&old, "backup").arg(&dir).run().exits(1).says("not empty");
    asof("restore --check").arg(&dir).ok().says("Verified 6 records");

    for file in paths_under(&dir) {
        let whole = fs::read(&file).unwrap();
        let flipped = |at: usize| {
            let mut bytes = whole.clone();
            bytes[at] ^= 1;
            Some(bytes)
        };
        // A batch's own checksum does not cover its byte 13.
        let cut = Some(whole[..whole.len() * 2 / 3].to_vec());
        for damaged in [flipped(0), flipped(9), flipped(13), flipped(whole.len() - 3), cut, None] {
            match damaged {
                Some(bytes) => fs::write(&file, bytes).unwrap(),
                None => fs::remove_file(&file).unwrap(),
            }
            on(&new, "restore").arg(&dir).run().exits(1).says("backup");
        }
        fs::write(&file, whole).unwrap();
    }
    assert!(block_on(client(&new).list_topics()).unwrap().is_empty());

    // As a restore leaves it that was killed after its first batch.
    let (client, manifest) = (client(&new), manifest(&dir));
    let plan = NewTopic::new("a").set("retention.bytes", "1000000");
    let begun =
        block_on(client.begin_restore(plan, manifest["id"].as_str().unwrap(), false)).unwrap();
    let stored = fs::read(dir.join(format!("{}-0.batches", manifest["topics"][0]["id"]))).unwrap();
    let first =
        asof_proto::batch::Batch::split(stored.into()).next().unwrap().unwrap().into_bytes();
    for _repeat in 0..2 {
        assert_eq!(block_on(client.fill(&begun, 0, Offset(0), first.clone())), Ok(Offset(1)));
    }
    on(&new, "produce a").input("early\n").run().exits(3).says("being restored");
    on(&new, "topic alter a --set immutable=true").run().exits(3).says("being restored");
    on(&new, "topic create c --set audit.topic=a").run().exits(3).says("being restored");
    on(&new, "backup").arg(new.dir().join("half")).run().exits(3).says("being restored");

    on(&new, "topic create b").ok();
    on(&new, "restore").arg(&dir).run().exits(3).says("exist already: [\"b\"]");
    on(&new, "restore --topic a --replicas 3").arg(&dir).run().exits(3).says("--replicas");
    on(&new, "restore --topic a").arg(&dir).ok().says("Restored 2 records in 1 topic");
    assert_eq!(everything(&new, "a"), everything(&old, "a"));
    assert!(records(&new, "b").is_empty());

    on(&new, "topic trim a --partition 0 --before 1 --yes").ok();
    on(&new, "restore --topic a").arg(&dir).run().exits(3).says("now starts at 1");
}

#[test]
fn a_backup_that_cannot_finish_is_no_backup() {
    let mut cluster = TestCluster::start(3);
    on(&cluster, "topic create t --partitions 3 --replicas 1").ok();
    cluster.kill(&[3]);
    let dir = scratch_dir();
    eventually("the backup meets the frozen partition", || {
        let failed = on(&cluster, "backup").arg(dir.path()).run().exits(3);
        if failed.stderr.contains("its end is not known") { Ok(()) } else { Err(failed) }
    });
    asof("restore --check").arg(dir.path()).run().exits(1).says("did not finish");
}
