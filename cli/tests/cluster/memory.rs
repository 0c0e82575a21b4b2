//! Clients that offer too much, or take too little, meet back-pressure.
//!
//! Each test would have a node hold over a gibibyte if it buffered freely.

use std::{
    fs,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use asof_proto::v1::{ReadRequest, append_response::Outcome, read_request::Until};
use futures_util::{StreamExt, stream};

use crate::{
    cluster_with,
    support::{Grpc, TestCluster, append_request, block_on, settled},
};

const MIB: usize = 1 << 20;
const CLIENTS: u64 = 16;
const STALL: Duration = Duration::from_secs(2);

/// A number from one of a node's files in `/proc`.
fn kernel_says(cluster: &TestCluster, id: u32, file: &str, field: &str) -> u64 {
    let pid = cluster.node(id).pid().unwrap();
    let text = fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap();
    let value = text.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    value.split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
fn assert_memory_stayed_bounded(cluster: &TestCluster) {
    for id in cluster.ids() {
        let peak_mib = kernel_says(cluster, id, "status", "VmHWM:") >> 10;
        println!("node {id} peaked at {peak_mib} MiB");
        assert!(peak_mib < 640, "node {id} peaked at {peak_mib} MiB");
    }
}

#[test]
fn readers_that_stop_reading_hold_little_memory_and_lose_nothing() {
    const RECORDS: u64 = 96;
    let cluster = TestCluster::start(1);
    cluster.asof("topic create t --timeout 30s").ok();
    let node = cluster.grpc(1);
    for number in 0..RECORDS {
        node.commit("t", 0, &[vec![number as u8; MIB]]);
    }

    let until = Some(Until::UntilEnd(true));
    let request = ReadRequest { topic: "t".into(), until, ..ReadRequest::default() };
    let open = |_| block_on(cluster.grpc(1).log().read(request.clone())).unwrap().into_inner();
    let mut readers: Vec<_> = (0..CLIENTS).map(open).collect();
    settled("the node stops growing", STALL, || kernel_says(&cluster, 1, "status", "VmHWM:") >> 10);
    assert_memory_stayed_bounded(&cluster);

    assert_eq!(node.commit("t", 0, &["others go on"]), RECORDS);
    let mut next = 0;
    while let Some(response) = block_on(readers[0].message()).unwrap() {
        for record in response.records {
            assert!(record.offset == next && record.value.unwrap() == vec![next as u8; MIB]);
            next += 1;
        }
    }
    assert_eq!(next, RECORDS);
}

#[test]
fn a_flood_of_writers_is_held_back() {
    const BATCHES_EACH: usize = 128;
    const ENOUGH: u64 = 256;
    let cluster = cluster_with(&["before"]);
    let leader = cluster.leader("t");
    let offered = Arc::new(AtomicU64::new(0));
    let [answered, committed, most_unanswered] = [0; 3].map(AtomicU64::new);
    let flood = |node: Grpc| {
        let counter = offered.clone();
        let requests = stream::repeat(append_request("t", 0, &[vec![b'x'; MIB]]));
        let requests =
            requests.take(BATCHES_EACH).inspect(move |_| _ = counter.fetch_add(1, Relaxed));
        let mut responses = block_on(node.log().append_stream(requests)).unwrap().into_inner();
        while committed.load(Relaxed) < ENOUGH
            && let Some(response) = block_on(responses.message()).unwrap()
        {
            let is_committed = matches!(response.outcome, Some(Outcome::Committed(_)));
            committed.fetch_add(is_committed.into(), Relaxed);
            let answered = answered.fetch_add(1, Relaxed);
            most_unanswered.fetch_max(offered.load(Relaxed).saturating_sub(answered), Relaxed);
        }
    };

    // Nor may the leader keep in memory what a paused follower has yet to receive.
    cluster.pause(&cluster.others(leader)[..1]);
    thread::scope(|scope| {
        for node in (0..CLIENTS).map(|_| cluster.grpc(leader)) {
            scope.spawn(|| flood(node));
        }
    });
    assert!(committed.into_inner() >= ENOUGH, "the flood was refused, not held back");
    let most_unanswered = most_unanswered.into_inner();
    println!("at most {most_unanswered} MiB were unanswered");
    assert!(most_unanswered < 400, "the writers got {most_unanswered} MiB ahead");
    assert_memory_stayed_bounded(&cluster);
    cluster.grpc(leader).commit("t", 0, &["after"]);
}
