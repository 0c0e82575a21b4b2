//! A producer's records arrive once and in order, whatever happens to the leader.

use std::{fs, io::Write, thread};

use rand::{Rng, SeedableRng, rngs::StdRng};

use crate::{
    assert_everywhere, cluster_with, numbered,
    support::{Running, TestCluster, eventually},
};

const BIG_FILE_BYTES: usize = 105_000_000;

/// Numbered lines of up to 2 KiB, cut from random text.
fn big_file() -> (Vec<u8>, u64) {
    let mut random = StdRng::seed_from_u64(1);
    let text: Vec<u8> = (0..1 << 16).map(|_| b'!' + (random.next_u32() % 94) as u8).collect();
    let (mut file, mut lines) = (Vec::new(), 0);
    while file.len() < BIG_FILE_BYTES {
        let (start, length) = (random.next_u32() % 60_000, random.next_u32() % 2_048);
        write!(file, "{lines} é ").unwrap();
        file.extend_from_slice(&text[start as usize..][..length as usize]);
        file.push(b'\n');
        lines += 1;
    }
    (file, lines)
}

#[track_caller]
fn expect_acknowledged(producer: &mut Running, offsets: std::ops::Range<u64>) {
    for offset in offsets {
        assert_eq!(producer.line(), format!(r#"{{"partition":0,"offset":{offset}}}"#));
    }
}

#[test]
fn a_big_file_survives_a_killed_leader_and_a_killed_cluster() {
    let mut cluster = TestCluster::start(3);
    let ((file, lines), path) = (big_file(), cluster.dir().join("input.txt"));
    fs::write(&path, &file).unwrap();
    cluster.asof("topic create t --timeout 30s").ok();
    let leader = cluster.leader("t");

    // The producer cannot finish early: it blocks on acknowledgements that are not read.
    let mut producer = cluster.asof("produce t --json --timeout 60s").arg(&path).spawn();
    expect_acknowledged(&mut producer, 0..lines / 10);
    let end = cluster.grpc(leader).end("t", 0);
    cluster.kill(&[leader]);
    assert!(end < lines, "the leader was killed too late to matter");
    expect_acknowledged(&mut producer, lines / 10..lines);
    assert_eq!(producer.finish().exits(0).text(), "");

    let assert_file_everywhere = |cluster: &TestCluster| {
        for id in cluster.ids() {
            let read = cluster.asof_via(id, "consume t --to-end --timeout 60s").ok().stdout;
            assert!(read == file, "node {id} gave other bytes: {} of {}", read.len(), file.len());
        }
    };
    cluster.heal();
    assert_file_everywhere(&cluster);
    cluster.kill_all().unwrap();
    cluster.heal();
    assert_file_everywhere(&cluster);

    // With its peers gone, the replica that had to catch up can only be reading its own copy.
    let others = cluster.others(leader);
    cluster.kill(&others);
    let own = cluster.asof_via(leader, &format!("consume t --until {lines} --timeout 60s")).ok();
    assert!(own.stdout == file, "the restarted leader's own copy differs");
}

#[test]
fn a_stopping_leader_hands_over_before_it_goes() {
    let mut cluster = cluster_with(&["before"]);
    let old = cluster.leader("t");
    cluster.stop(&[old]);
    let new = cluster.leader_via(cluster.others(old)[0], "t", 0);

    // Had it merely exited, its successor would have seen it go and only then stood for election.
    let (took_over, saw_it_go) = eventually("the successor has logged both", || {
        let log = cluster.node(new).log_tail(usize::MAX);
        let both =
            log.rfind("leading group=16-0").zip(log.rfind(&format!("peer is down node={old}")));
        both.ok_or(log)
    });
    assert!(took_over < saw_it_go);
}

#[test]
fn a_rolling_restart_gives_a_producer_no_error() {
    let mut cluster = TestCluster::start(3);
    cluster.asof("topic create t --timeout 30s").ok();
    let mut producer = cluster.asof("produce t --json --timeout 30s").spawn();

    let sent = thread::scope(|scope| {
        let restarts = scope.spawn(|| {
            for _ in 0..3 {
                let leader = cluster.leader("t");
                cluster.stop(&[leader]);
                assert_ne!(cluster.leader_via(cluster.others(leader)[0], "t", 0), leader);
                cluster.heal();
            }
        });
        let mut sent = 0;
        while !restarts.is_finished() {
            producer.write(numbered(sent..sent + 10).join("\n") + "\n");
            expect_acknowledged(&mut producer, sent..sent + 10);
            sent += 10;
        }
        sent
    });
    producer.finish().exits(0);
    assert_everywhere(&cluster, &numbered(0..sent));
}
