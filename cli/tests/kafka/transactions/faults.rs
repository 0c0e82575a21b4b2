//! Transactions while nodes fail.

use asof_kafka::{ErrorCode, delete_records};

use super::{
    Producer, committed, coordinator, describe, group_offset, native::items, settled_offset,
    with_topics,
};
use crate::{
    client::*,
    connect,
    support::{TestCluster, asof, wait_until},
};

#[test]
fn on_three_nodes() {
    let mut cluster = TestCluster::start(3);
    let mut kafka = with_topics(&cluster, &["in", "out"]);
    (0..3).for_each(|_| _ = kafka.produce("in", one("input")).unwrap());
    records_and_offsets_commit_together_under_new_leaders(&mut cluster);
    a_new_worker_carries_on_where_a_cut_off_commit_left_it(&mut cluster);
    a_commit_reaches_a_partition_that_was_down(&mut cluster);
}

fn records_and_offsets_commit_together_under_new_leaders(cluster: &mut TestCluster) {
    let mut producer = Producer::new(cluster, 1, "worker");
    assert_eq!(producer.write("out", "0"), Ok(0));
    for is_coordinator in [true, false] {
        let victim = match is_coordinator {
            true => coordinator(&mut connect(cluster, 1), "worker"),
            false => cluster.leader("out"),
        };
        cluster.kill(&[victim]);
        producer.kafka = connect(cluster, cluster.others(victim)[0]);
        producer.send_offset("g", "in", 1).unwrap();
        if !is_coordinator {
            producer.end(true).unwrap();
        }
        cluster.heal();
    }
    let mut kafka = connect(cluster, 1);
    assert_eq!(committed(&mut kafka, "out", 0), ["0"]);
    assert_eq!(settled_offset(&mut kafka, "g", "in"), 1);
}

fn a_new_worker_carries_on_where_a_cut_off_commit_left_it(cluster: &mut TestCluster) {
    let cut_off = coordinator(&mut connect(cluster, 1), "worker");
    let via = cluster.others(cut_off)[0];
    let (mut old, mut kafka) = (Producer::new(cluster, cut_off, "worker"), connect(cluster, via));
    old.write("out", "1").unwrap();
    old.send_offset("g", "in", 2).unwrap();
    assert_eq!(group_offset(&mut kafka, "g", "in", true), Err(ErrorCode::UNSTABLE_OFFSET_COMMIT));
    let commit = old.ending(true);
    old.kafka.send(5, &commit);
    cluster.pause(&[cut_off]);

    let mut new = Producer::new(cluster, via, "worker");
    for input in group_offset(&mut kafka, "g", "in", true).unwrap()..3 {
        new.write("out", &input.to_string()).unwrap();
        new.send_offset("g", "in", input + 1).unwrap();
        // What the old coordinator still has to say arrives in the middle of this transaction.
        cluster.resume(&[cut_off]);
        new.end(true).unwrap();
    }
    cluster.heal();
    assert_eq!(committed(&mut kafka, "out", 0), ["0", "1", "2"]);
}

fn a_commit_reaches_a_partition_that_was_down(cluster: &mut TestCluster) {
    let created = connect(cluster, 1).try_create(new_topic("lone", 1, 1, &[]));
    assert_eq!(created.error_code, ErrorCode::NONE);
    let holder = cluster.leader("lone");
    let mut producer = Producer::new(cluster, cluster.others(holder)[0], "lone");
    producer.write("lone", "kept").unwrap();
    cluster.kill(&[holder]);
    producer.end(true).unwrap();
    assert_eq!(describe(&mut producer.kafka, "lone").unwrap().transaction_state, "PrepareCommit");
    // No client asks again: the shard's next leader finds the outcome in its log.
    cluster.kill(&cluster.others(holder));
    cluster.heal();
    assert_eq!(committed(&mut connect(cluster, holder), "lone", 0), ["kept"]);
}

#[test]
fn aborts_stay_aborted_after_leaving_memory_and_after_a_trim_and_a_restart() {
    const TRANSACTIONS: i64 = 300;
    let mut cluster = TestCluster::start(1);
    let mut kafka = with_topics(&cluster, &["t"]);
    let (mut producer, mut long) =
        (Producer::new(&cluster, 1, "a"), Producer::new(&cluster, 1, "b"));
    // Transaction n begins at 2n, or later by the long one's three offsets.
    for n in 0..TRANSACTIONS {
        match n {
            5 | 40 => drop(long.write("t", "lost").unwrap()),
            200 => long.end(false).unwrap(),
            _ => {}
        }
        producer.transact("t", &n.to_string(), n % 25 == 0);
    }
    long.write("t", "open").unwrap();
    let partitions = vec![delete_records::Partition { partition_index: 0, offset: 30 }];
    let topics = vec![delete_records::Topic { name: "t".into(), partitions }];
    let trimmed = kafka.call(&delete_records::Request { topics, timeout_ms: PATIENCE_MS });
    assert_eq!(trimmed.topics[0].partitions[0].low_watermark, 30);
    cluster.kill(&[1]);
    cluster.heal();

    let mut expected: Vec<_> = (25..TRANSACTIONS).step_by(25).map(|n| n.to_string()).collect();
    let mut native = items(&cluster, 1, "t");
    native.retain(|item| item != "aborted" && item != "marker");
    assert_eq!(native, expected);
    long.kafka = connect(&cluster, 1);
    long.end(true).unwrap();
    expected.push("open".into());
    assert_eq!(committed(&mut long.kafka, "t", 30), expected);
    assert_eq!(committed(&mut long.kafka, "t", 280), expected[5..]);
    wait_until("all is stable", || cluster.grpc(1).offsets("t", 0).unwrap().end == 605);
}

#[test]
fn a_transaction_whose_coordinator_is_lost_for_good_is_aborted() {
    let mut cluster = TestCluster::planned(4);
    for node in cluster.nodes_mut() {
        let address = node.spec.peers.remove(&4).unwrap();
        if node.spec.id == 4 {
            node.spec.flags.push(format!("--peer-advertise={address}").into());
        }
    }
    let run = |cluster: &TestCluster, args| cluster.asof(args).arg("--timeout=60s").run();
    cluster.launch(&[1, 2, 3]);
    for args in ["status --wait", "node balance --automatic false", "topic create t"] {
        run(&cluster, args).exits(0);
    }
    let mut producer = Producer::new(&cluster, 1, "a");
    producer.transact("t", "kept", true);
    producer.write("t", "lost").unwrap();
    connect(&cluster, 1).produce("t", one("plain")).unwrap();
    cluster.heal();
    wait_until("it moves", || run(&cluster, "node move t 0 --to 4 --wait").code == Some(0));
    cluster.heal();
    cluster.stop(&[4]);
    cluster.kill(&[1, 2, 3]);

    asof("node recover --lost 1,2,3 --yes --data").arg(&cluster.node(4).spec.data).ok();
    cluster.launch(&[4]);
    wait_until("the shards are refounded", || {
        run(&cluster, "node refound (groups) --yes").stderr.contains("Refounded")
    });
    assert_eq!(committed(&mut connect(&cluster, 4), "t", 0), ["kept", "plain"]);
}
