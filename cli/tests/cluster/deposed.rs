//! A leader that was paused, and replaced meanwhile, reports no stale end.

use std::{fs, thread};

use asof_proto::v1::{
    OffsetsRequest, PartitionOffsets, ReadRequest, Reason, Refusal, read_request::Until,
};

use crate::support::{TestCluster, block_on, wait_until};

/// Bytes that the kernel holds for the process that listens at `address`.
fn unread_bytes(address: &str) -> usize {
    let port: u16 = address.rsplit_once(':').unwrap().1.parse().unwrap();
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let sockets = table.lines().map(|line| line.split_whitespace().collect::<Vec<_>>());
    let ours = sockets.filter(|fields| fields[1].ends_with(&format!(":{port:04X}")));
    let queues = ours.map(|fields| usize::from_str_radix(&fields[4][9..], 16).unwrap());
    queues.max().unwrap_or(0)
}

/// Deposes a paused leader at an end of 1, commits up to 3, and wakes it with two
/// questions in its socket. Returns its end, and how far it read "to the end".
fn ask_a_deposed_leader(alone: bool) -> (PartitionOffsets, Result<usize, Reason>) {
    // A long name makes the questions stand out from HTTP/2's own frames.
    let topic = "t".repeat(200);
    let cluster = TestCluster::start(3);
    cluster.asof("topic create --timeout 30s").arg(&topic).ok();
    let old = cluster.leader(&topic);
    let (others, node) = (cluster.others(old), cluster.grpc(old));
    node.commit(&topic, 0, &["old"]);

    cluster.pause(&[old]);
    assert_ne!(cluster.leader_via(others[0], &topic, 0), old);
    assert_eq!(cluster.grpc(others[0]).commit(&topic, 0, &["new", "newer"]), 1);
    if alone {
        cluster.pause(&others);
    }

    let timeout_ms = if alone { 2_000 } else { 30_000 };
    let offsets = OffsetsRequest { topic: topic.clone(), partitions: vec![], timeout_ms };
    let until = Some(Until::UntilEnd(true));
    let read = ReadRequest { topic: topic.clone(), until, timeout_ms, ..Default::default() };
    thread::scope(|scope| {
        let offsets = scope.spawn(|| block_on(node.log().offsets(offsets)));
        let read = scope.spawn(|| node.read_once(read));
        let listen = &cluster.node(old).spec.listen;
        wait_until("both questions wait", || unread_bytes(listen) >= 2 * topic.len());
        cluster.resume(&[old]);
        let (records, outcome) = read.join().unwrap();
        let outcome = outcome.map_err(|status| Refusal::from_status(&status).unwrap().reason());
        let offsets = offsets.join().unwrap().unwrap().into_inner().partitions.remove(0);
        cluster.resume(&others);
        assert_eq!(node.end(&topic, 0), 3);
        (offsets, outcome.map(|()| records.len()))
    })
}

#[test]
fn a_deposed_leader_reports_the_true_end_or_says_frozen() {
    let (offsets, read) = ask_a_deposed_leader(false);
    assert!(offsets.leader.is_none() || offsets.end == 3, "{offsets:?}");
    assert!(matches!(read, Ok(3) | Err(Reason::Frozen)), "{read:?}");
}

#[test]
fn a_deposed_leader_that_wakes_alone_says_frozen() {
    let (offsets, read) = ask_a_deposed_leader(true);
    assert_eq!((offsets.leader, read), (None, Err(Reason::Frozen)));
}
