//! One test for each row of the table in `guards.rs`, in its order.

use std::{sync::atomic::Ordering, time::Duration};

use asof_log::{LogId, LogIndex, Term};
use futures_util::{FutureExt, StreamExt, stream};
use openraft::{
    Config, RaftLogReader, RaftNetworkFactory,
    entry::RaftEntry as _,
    network::{NetStreamAppend, RPCOption},
    raft::AppendEntriesRequest,
    storage::{RaftLogStorage, RaftLogStorageExt},
};
use tokio::time::{Instant, sleep};

use super::{
    cluster::{Cluster, command, until},
    suite::empty_storage,
};
use crate::{
    NoQuorum, Replica,
    adapter::network::Network,
    guards,
    replica::Role,
    types::{RaftEntry, RaftLogId, RaftVote, raft_id, raft_vote},
    wire::Body,
};

fn is_elected(replica: &Replica) -> bool {
    matches!(replica.role(), Role::Leader(_))
}

fn id(term: u64, index: u64) -> RaftLogId {
    raft_id(LogId { term: Term(term), index: LogIndex(index) })
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_crashed_before_its_own_flush_does_not_resume_its_term() {
    let (mut cluster, [a, ..]) = Cluster::of_three().await;
    cluster.nodes[&a].disk_hangs.store(true, Ordering::Relaxed);
    cluster.write("on the followers only").await;
    cluster.hold(|_, _, _| true);
    cluster.crash(a).await;
    cluster.start(a).await;
    let restarted = cluster.replica(a).await;
    sleep(Duration::from_millis(100)).await;
    let _running = restarted.awake().await.unwrap();
    assert_eq!(restarted.role(), Role::Follower);

    cluster.release();
    cluster.write("next").await;
    cluster.agree(&["first", "on the followers only", "next"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_deposed_leader_fails_the_quorum_check_whatever_replies_arrive_late() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    let (_, old, term) = cluster.leader_among(&[a]).await;
    cluster.hold(move |_, to, body| to == a && matches!(body, Body::Appended(_)));
    let _pending = old.propose(term, command("acknowledged late")).await.unwrap();
    sleep(Duration::from_millis(50)).await;
    cluster.hold(move |from, to, _| from == a || to == a);
    cluster.write_among(&[b, c], "after the election").await;

    // Everything but word of the new term reaches the old leader.
    cluster.hold(move |from, to, body| match body {
        Body::Append(_) => to == a,
        Body::Appended(reply) => reply.higher_vote.is_some() && from != a,
        _ => false,
    });
    until("the old leader believes again", || old.leading()).await;
    assert_eq!(old.leading(), Some(term));
    assert_eq!(old.barrier().await, Err(NoQuorum::Unconfirmed));
    assert_eq!(old.confirm(term, true).await, Err(NoQuorum::Unconfirmed));
}

#[tokio::test(start_paused = true)]
async fn the_lease_neither_lapses_in_silence_nor_delays_an_election() {
    let (mut cluster, [a, b, c]) = Cluster::of_three().await;
    sleep(Duration::from_secs(60)).await;
    cluster.write_among(&[a], "after a quiet minute").await;
    cluster.crash(a).await;
    let crashed_at = Instant::now();
    cluster.write_among(&[b, c], "after failover").await;
    assert!(crashed_at.elapsed() < Duration::from_millis(250), "in simulated time");
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_openraft_starts_again_refuses_no_write() {
    let (cluster, [a, ..]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    until("openraft stops", || leader.raft().is_none().then_some(())).await;
    let slow_until = Instant::now() + Duration::from_millis(200);
    cluster
        .hold(move |_, _, body| matches!(body, Body::Appended(_)) && Instant::now() < slow_until);
    let _running = leader.awake().await.unwrap();
    assert!(leader.propose(term, command("x")).await.unwrap().committed().await.is_some());
}

#[tokio::test(start_paused = true)]
async fn a_stale_stream_does_not_pass_on_a_later_terms_commit() {
    let (cluster, [a, b, _]) = Cluster::of_three().await;
    let (sender, target) = (&cluster.nodes[&a].host, cluster.nodes[&b].host.me());
    let mut network = Network(cluster.replica(a).await.local().clone());
    let mut follower = network.new_client(target, &()).await;
    for (commit, is_sent) in [(id(0, 0), true), (id(9, 5), false)] {
        let request = AppendEntriesRequest {
            vote: RaftVote::new_committed(0, sender.me()),
            prev_log_id: None,
            entries: Vec::new(),
            leader_commit: Some(commit),
        };
        cluster.net.seen.lock().clear();
        let option = RPCOption::new(Duration::from_secs(1));
        follower.stream_append(stream::iter([request]), option).await.unwrap().count().await;
        let Body::Append(sent) = cluster.net.seen.lock().remove(0) else { panic!() };
        assert_eq!(sent.committed.is_some(), is_sent);
    }
}

#[tokio::test(start_paused = true)]
async fn membership_waits_for_the_leaders_first_commit() {
    let (mut cluster, [a, b, c]) = Cluster::of_three().await;
    cluster.hold(|_, _, body| matches!(body, Body::Append(_)));
    for node in [a, b] {
        cluster.crash(node).await;
    }
    cluster.disks[&b].wipe();
    for node in [a, b] {
        cluster.start(node).await;
    }
    let voters = [cluster.replica(a).await, cluster.replica(c).await];
    let is_leader = |replica: &&Replica| is_elected(replica);
    let leader = until("an election", || voters.iter().find(is_leader)).await;
    sleep(Duration::from_secs(3)).await;
    let newcomer = cluster.nodes[&b].host.me();
    assert!(leader.local().shared.peers.member(newcomer).is_some());
    assert!(!leader.members().all().contains(&newcomer));

    cluster.release();
    until("the newcomer votes", || leader.members().is_voter(newcomer).then_some(())).await;
}

#[tokio::test(start_paused = true)]
async fn handing_over_works_with_the_preferred_successor_dead() {
    let (mut cluster, [a, b, c]) = Cluster::of_three().await;
    cluster.crash(b.min(c)).await;
    cluster.nodes[&a].host.hand_over().await;
    cluster.write_among(&[b.max(c)], "under the successor").await;
    cluster.agree(&["first", "under the successor"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_burst_does_not_deadlock_the_channels() {
    let (ours, default) = (guards::config(false), Config::default());
    assert_eq!(ours.notification_channel_size, default.notification_channel_size);
    assert_eq!(ours.api_channel_size, default.api_channel_size);
    let (cluster, [a, ..]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    let _running = leader.awake().await.unwrap();
    let mut proposals = Vec::new();
    for _ in 0..500 {
        proposals.push(leader.propose(term, command("burst")).await.unwrap());
    }
    for proposal in proposals {
        assert!(proposal.committed().await.is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_follower_on_a_new_connection_catches_up_without_another_write() {
    let (mut cluster, [a, b, _]) = Cluster::of_three().await;
    let term = cluster.leader_among(&[a]).await.2;
    cluster.crash(b).await;
    cluster.write("missed").await;
    cluster.start(b).await;
    cluster.agree(&["first", "missed"]).await;
    assert_eq!(cluster.replica(a).await.leading(), Some(term));
}

#[tokio::test(start_paused = true)]
async fn a_stream_to_a_dead_peer_waits_rather_than_fails() {
    let (mut cluster, [a, b, _]) = Cluster::of_three().await;
    let target = cluster.nodes[&b].host.me();
    cluster.crash(b).await;
    let mut network = Network(cluster.replica(a).await.local().clone());
    let mut follower = network.new_client(target, &()).await;
    let requests = stream::poll_fn(|_| panic!("a request was read for a peer that is down"));
    let option = RPCOption::new(Duration::from_secs(1));
    let mut replies = follower.stream_append(requests, option).await.unwrap();
    assert!(replies.next().now_or_never().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_read_for_replication_returns_nothing_from_a_purged_start() {
    let mut storage = empty_storage().await;
    storage.blocking_append((0..5).map(|index| RaftEntry::new_blank(id(1, index)))).await.unwrap();
    storage.purge(id(1, 2)).await.unwrap();
    assert!(storage.limited_get_log_entries(1, 5).await.unwrap().is_empty());
    assert_eq!(storage.limited_get_log_entries(3, 5).await.unwrap().len(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_checkpoint_is_never_ahead_of_the_durable_log() {
    let (mut cluster, [a, ..]) = Cluster::of_three().await;
    cluster.nodes[&a].disk_hangs.store(true, Ordering::Relaxed);
    cluster.write("applied but not flushed").await;
    let leader = cluster.replica(a).await;
    assert!(leader.save_checkpoint().now_or_never().is_none(), "it must wait for the flush");
    // The process dies, but the page cache would keep a checkpoint that had been written.
    assert!(leader.local().log.load_checkpoint().is_none());
    cluster.crash(a).await;
    cluster.start(a).await;
    cluster.agree(&["first", "applied but not flushed"]).await;
    assert_eq!(cluster.replica(a).await.local().log.purged(), None);
}

#[tokio::test(start_paused = true)]
async fn a_wiped_follower_does_not_count_until_it_has_rejoined() {
    let (mut cluster, [a, b, c]) = Cluster::of_three().await;
    cluster.crash(c).await;
    cluster.write("on a and b").await;
    cluster.crash(a).await;
    cluster.crash(b).await;
    cluster.disks[&b].wipe();
    cluster.start(b).await;
    cluster.start(c).await;
    sleep(Duration::from_secs(10)).await;
    for node in [b, c] {
        assert!(!is_elected(&cluster.replica(node).await));
    }

    cluster.start(a).await;
    cluster.agree(&["first", "on a and b"]).await;
    cluster.crash(a).await;
    cluster.write_among(&[b, c], "with b's vote").await;
}

#[tokio::test(start_paused = true)]
async fn a_new_replica_gets_every_entry_of_a_long_log() {
    let (mut cluster, [a, b, _]) = Cluster::of_three().await;
    cluster.crash(b).await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    // Past the point where openraft would by default build a snapshot and purge.
    let mut expected = vec!["first"];
    for _ in 0..6_500 {
        leader.propose(term, command("x")).await.unwrap();
        expected.push("x");
    }
    cluster.disks[&b].wipe();
    cluster.start(b).await;
    cluster.agree(&expected).await;
    let newcomer = cluster.replica(b).await;
    assert_eq!(newcomer.local().log.first_index(), Some(LogIndex(0)));
}

/// Writes "kept" while `b` is down, and folds away everything before it.
async fn folded_without_b() -> (Cluster, [u32; 3], LogIndex) {
    let (mut cluster, [a, b, c]) = Cluster::of_three().await;
    cluster.crash(b).await;
    cluster.write("dropped").await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    let through = leader.applied().unwrap();
    cluster.write("kept").await;
    leader.fold(term, Some(through)).await.unwrap();
    for node in [a, c] {
        let log = cluster.replica(node).await.local().log.clone();
        until("the purge", || log.purged().filter(|purged| purged.index == through)).await;
    }
    (cluster, [a, b, c], through)
}

#[tokio::test(start_paused = true)]
async fn a_dead_follower_holds_back_no_purge_and_later_gets_every_retained_entry() {
    for is_wiped in [false, true] {
        let (mut cluster, [a, b, _], through) = folded_without_b().await;
        if is_wiped {
            cluster.disks[&b].wipe();
        }
        cluster.start(b).await;
        cluster.agree(&["first", "dropped", "kept"]).await;
        let entries = cluster.replica(b).await.read(LogIndex(through.0 + 1), 1).await.unwrap();
        assert_eq!(entries[0].body.bytes(), "kept");
        cluster.crash(a).await;
        cluster.write("with its vote").await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_skip_is_durable_when_answered_and_ignored_if_the_log_holds_it() {
    let (mut cluster, [a, b, c], through) = folded_without_b().await;
    cluster.net.seen.lock().clear();
    cluster.start(b).await;
    let is_answered = || cluster.net.seen.lock().iter().any(|body| matches!(body, Body::Voted(_)));
    until("the skip is answered", || is_answered().then_some(())).await;
    cluster.hold(|_, _, _| true);
    cluster.crash(b).await;
    cluster.start(b).await;
    assert_eq!(cluster.replica(b).await.local().log.purged().unwrap().index, through);

    let (leader, follower) = (cluster.replica(a).await, cluster.replica(c).await);
    let vote = raft_vote(leader.local().log.vote().unwrap());
    let last = follower.local().log.last_id().map(Into::into);
    let skip = Body::Skip(crate::wire::Skip { vote: Some(vote.into()), through: last });
    assert!(follower.answer(skip).await.is_some());
    assert_eq!(follower.local().log.purged().unwrap().index, through);
}

#[tokio::test(start_paused = true)]
async fn a_folded_group_restarts_everywhere_from_its_log_alone() {
    let (mut cluster, [a, b, c], _) = folded_without_b().await;
    for node in [a, c] {
        cluster.crash(node).await;
    }
    for node in [a, b, c] {
        cluster.start(node).await;
    }
    cluster.write("after").await;
    cluster.agree(&["first", "dropped", "kept", "after"]).await;
}
