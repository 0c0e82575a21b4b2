//! The three outcomes of a write: a refusal is final, and an unknown can be settled.

use asof_proto::v1::{
    AppendRequest, Producer, Reason, SettleRequest, SettleResponse, append_request::Payload,
    append_response::Outcome,
};

use crate::{
    assert_everywhere, cluster_with, produce,
    support::{Grpc, TestCluster, append_request, block_on},
};

/// Takes the quorum away from `survivor` and writes to it at once, before it can have noticed.
fn refused_write_never_appears(
    choose_survivor: fn(&TestCluster) -> u32,
    outage: fn(&mut TestCluster, &[u32]),
) {
    let mut cluster = cluster_with(&["before"]);
    let survivor = choose_survivor(&cluster);
    let (lost, node) = (cluster.others(survivor), cluster.grpc(survivor));
    let mut command = cluster.asof_via(survivor, "produce t --json --timeout 3s").spawn();
    assert_eq!(node.commit("t", 0, &["connected"]), 1);

    outage(&mut cluster, &lost);
    command.write("refused to the command\n");
    let request = AppendRequest { timeout_ms: 3_000, ..append_request("t", 0, &["refused"]) };
    let outcome = node.append_once(request);
    assert!(
        matches!(&outcome, Outcome::Refused(why) if why.reason() == Reason::Frozen),
        "{outcome:?}"
    );
    assert_eq!(command.finish().exits(3).text(), "");

    cluster.heal();
    assert_eq!(produce(&cluster, &["after"]), [2]);
    assert_everywhere(&cluster, &["before", "connected", "after"]);
}

fn the_leader(cluster: &TestCluster) -> u32 {
    cluster.leader("t")
}

fn a_follower(cluster: &TestCluster) -> u32 {
    cluster.others(cluster.leader("t"))[0]
}

#[test]
fn a_leader_whose_followers_are_killed_refuses_for_good() {
    refused_write_never_appears(the_leader, TestCluster::kill);
}

#[test]
fn a_leader_whose_followers_are_paused_refuses_for_good() {
    refused_write_never_appears(the_leader, |cluster, ids| cluster.pause(ids));
}

#[test]
fn a_follower_whose_leader_and_peer_are_paused_refuses_for_good() {
    refused_write_never_appears(a_follower, |cluster, ids| cluster.pause(ids));
}

const PRODUCER: i64 = (1 << 62) + 7;

fn in_sequence(sequence: i32, value: &str) -> AppendRequest {
    let mut request = append_request("t", 0, &[value]);
    let Some(Payload::Records(records)) = &mut request.payload else { unreachable!() };
    records.producer = Some(Producer { id: PRODUCER, epoch: 0, sequence });
    request
}

fn settle(node: &Grpc) -> SettleResponse {
    let request = SettleRequest {
        topic: "t".into(),
        producer_id: PRODUCER,
        timeout_ms: 30_000,
        ..SettleRequest::default()
    };
    block_on(node.log().settle(request)).unwrap().into_inner()
}

#[test]
fn settling_tells_what_committed_and_seals_the_rest() {
    let mut cluster = cluster_with(&["before"]);
    let leader = cluster.leader("t");
    let follower = cluster.others(leader)[0];
    let node = cluster.grpc(leader);
    assert!(matches!(node.append(in_sequence(0, "committed")), Outcome::Committed(_)));

    // The second write is in flight to a leader that has gone silent.
    cluster.pause(&[leader]);
    let in_flight = std::thread::spawn(move || node.append_once(in_sequence(1, "unknown")));
    cluster.leader_via(follower, "t", 0);
    let settled = settle(&cluster.grpc(follower));
    let committed: Vec<_> = settled.committed.iter().map(|b| (b.sequence, b.offset)).collect();
    assert_eq!((committed, settled.too_late), (vec![(0, 1)], false));

    // It arrives at last, with a quorum at hand, and cannot commit.
    cluster.heal();
    let late = in_flight.join().unwrap();
    assert!(!matches!(late, Outcome::Committed(_)), "{late:?}");
    let again = cluster.grpc(leader).append(in_sequence(1, "unknown"));
    assert!(
        matches!(&again, Outcome::Refused(why) if why.reason() == Reason::ProducerSealed),
        "{again:?}"
    );
    assert_eq!(settle(&cluster.grpc(leader)).committed, settled.committed);
    assert_everywhere(&cluster, &["before", "committed"]);
}

#[test]
fn a_write_repeated_after_every_node_crashed_is_written_once() {
    let mut cluster = cluster_with(&["before"]);
    for id in cluster.ids() {
        let outcome = cluster.grpc(id).append(in_sequence(0, "once"));
        assert!(matches!(&outcome, Outcome::Committed(at) if at.offset == 1), "{outcome:?}");
        cluster.kill_all().unwrap();
        cluster.heal();
    }
    assert_everywhere(&cluster, &["before", "once"]);
}

#[test]
fn the_command_says_how_to_settle_an_unknown_outcome() {
    let mut cluster = cluster_with(&["before"]);
    let mut command = cluster.asof("produce t --json --timeout 2s").spawn();
    command.write("committed\n");
    assert_eq!(command.line(), r#"{"partition":0,"offset":1}"#);

    // The line goes into the socket of a node that will never answer.
    cluster.pause(&[1, 2, 3]);
    command.write("unknown\n");
    let stderr = command.finish().exits(4).says("line 2").stderr;
    let advice = stderr.lines().find_map(|line| line.trim().strip_prefix("asof settle ")).unwrap();
    cluster.kill_all().unwrap();
    cluster.heal();

    let settled = cluster.asof(&format!("settle {advice} --json --timeout 30s")).run().exits(3);
    assert_eq!(settled.json()[0]["outcome"], "sealed");
    assert_everywhere(&cluster, &["before", "committed"]);
}
