//! Cuts: what they hold, and what they hold back. Their lineage is tested with decisions.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use asof_client::{Client, Cut, Offset, Reason, Record, Start};
use asof_proto::v1::ReadRequest;
use futures_util::TryStreamExt;
use serde_json::{Value, json};

use crate::support::{Finished, PATIENCE, TestCluster, block_on, eventually, wait_until};

fn run(cluster: &TestCluster, command: &str) -> Finished {
    cluster.asof(&format!("{command} --timeout 60s")).run()
}

fn client(cluster: &TestCluster) -> Client {
    block_on(async { Client::builder(cluster.addresses()).timeout(PATIENCE).build().unwrap() })
}

fn start(cluster: &TestCluster, topic: &str) -> u64 {
    cluster.grpc(1).offsets(topic, 0).unwrap().start
}

/// Repeats `work` on another thread for as long as `during` takes.
fn meanwhile(work: impl Fn() + Sync, during: impl FnOnce()) {
    struct Over<'a>(&'a AtomicBool);
    impl Drop for Over<'_> {
        fn drop(&mut self) {
            self.0.store(true, Ordering::Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                work();
            }
        });
        let _over = Over(&is_over);
        during();
    });
}

#[test]
fn a_cut_reads_the_same_through_everything_until_it_is_deleted() {
    let mut cluster = TestCluster::start(3);
    for topic in ["t --partitions 2", "other"] {
        run(&cluster, &format!("topic create {topic}")).exits(0);
    }
    cluster.grpc(1).commit("t", 0, &["gone", "a", "b"]);
    cluster.grpc(1).commit("t", 1, &["c"]);
    run(&cluster, "topic trim t --partition 0 --before 1 --yes").exits(0);
    let made = run(&cluster, "cut create close t t --json").exits(0).json();
    let held = json!([
        {"topic": "t", "partition": 0, "start": 1, "end": 3},
        {"topic": "t", "partition": 1, "start": 0, "end": 1},
    ]);
    assert_eq!(made[0]["partitions"], held);

    run(&cluster, "topic alter t --partitions 3 --set retention.ms=0").exits(0);
    for partition in 0..3 {
        cluster.grpc(1).commit("t", partition, &["late"]);
    }
    run(&cluster, "topic trim t --before end --yes").exits(3).says("a cut holds");
    run(&cluster, "topic delete t --yes").exits(3).says("a cut holds");
    cluster.kill(&[1, 2, 3]);
    cluster.heal();
    // By the time that retention has been through another topic twice, it has seen this one.
    run(&cluster, "topic alter other --set retention.ms=0").exits(0);
    for _ in 0..2 {
        let offset = cluster.grpc(1).commit("other", 0, &["brief"]);
        wait_until("retention has run", || start(&cluster, "other") > offset);
    }
    for id in cluster.ids() {
        let read = cluster.asof_via(id, "consume t --as-of close --timeout 60s").ok();
        assert_eq!(read.lines(), ["a", "b", "c"], "node {id}");
    }
    let part = run(&cluster, "consume t --as-of close --partition 0 --from 2").exits(0);
    assert_eq!(part.lines(), ["b"]);
    assert_eq!(run(&cluster, "cut list --json").exits(0).json(), made);

    let backup = cluster.asof("backup --timeout 60s").arg(cluster.dir().join("backup"));
    backup.ok().says("holds no cuts, and these topics have 1");

    for (command, complaint) in [
        ("cut create close other", "already exists"),
        ("cut create a/b t", "not a valid cut name"),
        ("cut create new t absent", "no topic \"absent\""),
        ("cut describe absent", "no cut \"absent\""),
        ("cut delete absent --yes", "no cut \"absent\""),
        ("consume other --as-of close", "no cut \"close\" of \"other\""),
        ("consume t --as-of close --partition 0 --from 4", "out of range"),
    ] {
        run(&cluster, command).exits(3).says(complaint);
    }
    run(&cluster, "cut delete close").exits(2).says("--yes");

    cluster.kill(&[2, 3]);
    let frozen = cluster.asof_via(1, "consume t --as-of close --timeout 60s").ok();
    assert_eq!(frozen.lines(), ["a", "b", "c"], "a cut is no question about the present");
    cluster.heal();

    run(&cluster, "cut delete close --yes").exits(0);
    wait_until("retention resumes", || start(&cluster, "t") == 4);
    run(&cluster, "topic delete t --yes").exits(0);
}

#[test]
fn a_cut_that_cannot_be_made_leaves_no_hold() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create lone --replicas 1").exits(0);
    run(&cluster, "topic create t").exits(0);
    cluster.grpc(1).commit("lone", 0, &["a"]);
    run(&cluster, "cut create whole lone").exits(0);
    cluster.grpc(1).commit("lone", 0, &["late"]);
    for id in cluster.ids() {
        let request = ReadRequest { topic: "lone".into(), cut: "whole".into(), ..<_>::default() };
        let (records, outcome) = cluster.grpc(id).read(request);
        assert_eq!((records.len(), outcome.is_ok()), (1, true), "node {id}, replica or none");
    }
    run(&cluster, "cut delete whole --yes").exits(0);

    let holder = cluster.leader("lone");
    cluster.kill(&[holder]);
    let survivor = cluster.others(holder)[0];
    eventually("the cut is refused for the partition that is lost", || {
        let attempt = cluster.asof_via(survivor, "cut create close t lone --timeout 2s").run();
        assert_ne!(attempt.code, Some(0));
        attempt.stderr.contains("lone/0 is frozen").then_some(()).ok_or(attempt)
    });
    assert_eq!(run(&cluster, "cut list --json").exits(0).json(), [] as [Value; 0]);
    wait_until("the hold has ended", || run(&cluster, "topic delete t --yes").code == Some(0));
}

#[test]
fn cuts_under_load() {
    let cluster = TestCluster::start(3);
    no_trim_lands_after_a_cut(&cluster);
    a_trail_has_every_earlier_entry_and_none_without_its_record(&cluster);
}

fn no_trim_lands_after_a_cut(cluster: &TestCluster) {
    run(cluster, "topic create trimmed").exits(0);
    let (client, node) = (client(cluster), cluster.grpc(2));
    let topic = block_on(client.describe_topic("trimmed")).unwrap().topic;
    let trim = || {
        let offset = node.commit("trimmed", 0, &["a", "b"]);
        if let Err(error) = block_on(client.trim(&topic, 0, Offset(offset + 1))) {
            assert_eq!(error.reason(), Some(Reason::HeldByCut), "{error}");
        }
    };
    meanwhile(trim, || {
        for _ in 0..10 {
            let before = start(cluster, "trimmed");
            wait_until("trims are under way", || start(cluster, "trimmed") > before);
            let cut = block_on(client.create_cut("brief", ["trimmed"])).unwrap();
            let (held, end) = (&cut.topics["trimmed"][0], node.end("trimmed", 0));
            wait_until("any trim under way has ended", || node.end("trimmed", 0) > end);
            assert_eq!(start(cluster, "trimmed"), held.start.0);
            block_on(client.delete_cut("brief")).unwrap();
        }
    });
}

fn a_trail_has_every_earlier_entry_and_none_without_its_record(cluster: &TestCluster) {
    let create = "topic create paid --set audit.required=true --set audit.topic=trail";
    run(cluster, create).exits(0);
    let client = client(cluster);
    let producer = block_on(client.producer("paid").open()).unwrap();
    let pay = || drop(block_on(async { producer.send(Record::new("payment")).await.await }));
    let end = |cut: &Cut, topic: &str| cut.topics[topic][0].end;
    meanwhile(pay, || {
        for number in 0..5 {
            let (name, last) = (format!("c{number}"), cluster.grpc(1).commit("paid", 0, &["last"]));
            let cut = block_on(client.create_cut(&name, ["trail", "paid"])).unwrap();
            let entries: Vec<_> = block_on(async {
                let reader = client.reader("trail", 0).from(Start::Offset(Offset(last)));
                reader.as_of(&name).open().await?.try_collect().await
            })
            .unwrap();
            // The trail has one source, so an entry has its record's offset.
            assert_eq!(entries.first().map(|entry| entry.offset), Some(Offset(last)));
            assert!(end(&cut, "trail") <= end(&cut, "paid"), "{cut:?}");
        }
    });
}
