//! What the layer above relies on.

use std::{sync::atomic::Ordering, time::Duration};

use asof_log::{Options, Store, Term, Vote};
use tokio::time::sleep;

use super::cluster::{Cluster, command, until};
use crate::{IdentityError, LEVEL, NoQuorum, ReplicaId, Roster, identity::Identity, wire::Body};

#[tokio::test(start_paused = true)]
async fn an_idle_group_sends_nothing_and_syncs_nothing() {
    let (cluster, _) = Cluster::of_three().await;
    sleep(Duration::from_secs(1)).await;
    let syncs = || cluster.nodes.values().map(|node| node.host.store().stats().syncs).sum::<u64>();
    let before = syncs();
    cluster.net.seen.lock().clear();
    sleep(Duration::from_secs(20)).await;
    assert_eq!(*cluster.net.seen.lock(), []);
    assert_eq!(syncs(), before);
}

#[tokio::test(start_paused = true)]
async fn the_quorum_check_fails_the_moment_the_followers_are_silent() {
    let (cluster, [a, ..]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    cluster.hold(|_, _, _| true);
    assert_eq!(leader.confirm(term, true).await, Err(NoQuorum::Unconfirmed));
}

#[tokio::test(start_paused = true)]
async fn an_entry_that_is_overwritten_is_unknown_and_a_late_proposal_is_refused() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    let (_, old, term) = cluster.leader_among(&[a]).await;
    cluster.hold(move |from, to, _| from == a || to == a);
    let proposal = old.propose(term, command("overwritten")).await.unwrap();
    cluster.write_among(&[b, c], "kept").await;
    cluster.release();
    cluster.agree(&["first", "kept"]).await;
    assert_eq!(proposal.committed().await, None);
    assert!(old.propose(term, command("late")).await.is_err());
}

#[tokio::test(start_paused = true)]
async fn one_cut_link_causes_no_election() {
    let (cluster, [a, b, _]) = Cluster::of_three().await;
    let term = cluster.leader_among(&[a]).await.2;
    cluster.net.seen.lock().clear();
    cluster.hold(move |from, to, _| (from, to) == (a, b));
    for _ in 0..10 {
        sleep(Duration::from_secs(1)).await;
        cluster.write_among(&[a], "x").await;
    }
    assert_eq!(cluster.replica(a).await.leading(), Some(term));
    assert!(!cluster.net.seen.lock().iter().any(|body| matches!(body, Body::Ballot(_))));
}

#[tokio::test(start_paused = true)]
async fn a_leader_whose_disk_hangs_is_replaced_and_returns_as_a_follower() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    cluster.nodes[&a].disk_hangs.store(true, Ordering::Relaxed);
    cluster.write("stuck on the leader").await;
    cluster.write_among(&[b, c], "under another").await;
    let old = cluster.replica(a).await;
    until("the claim is dropped", || old.leading().is_none().then_some(())).await;
    cluster.nodes[&a].disk_hangs.store(false, Ordering::Relaxed);
    cluster.agree(&["first", "stuck on the leader", "under another"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_running_replica_gets_past_a_damaged_entry_that_its_peers_have_dropped() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    // The follower gets an entry too large for its cache, and never hears that it committed.
    cluster.hold(move |_, to, body| {
        to == b && matches!(body, Body::Append(it) if it.entries.is_empty())
    });
    let large = "x".repeat(40_000);
    cluster.write(&large).await;
    let (follower, index) = (cluster.replica(b).await, leader.applied());
    until("the follower syncs it", || (follower.local().log.durable() == index).then_some(()))
        .await;
    cluster.hold(move |from, to, _| from == b || to == b);
    leader.fold(term, None).await.unwrap();
    for node in [a, c] {
        let log = cluster.replica(node).await.local().log.clone();
        until("the purge", || log.purged()).await;
    }
    let disk = &cluster.disks[&b];
    let (segment, _) = disk.files().into_iter().rfind(|(name, _)| name.ends_with(".seg")).unwrap();
    disk.flip_bit(&segment, 8 * 20_000).unwrap();

    cluster.release();
    until("the damage is met", || follower.local().log.damaged()).await;
    cluster.agree(&["first", &large]).await;
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_only_waits_on_a_read_is_replaced_too() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    sleep(Duration::from_secs(1)).await;
    cluster.net.hung_reads.lock().insert(a, Vec::new());
    let leader = cluster.replica(a).await;
    tokio::spawn(async move { leader.find_time(0).await });
    cluster.write_among(&[b, c], "under another").await;
}

async fn until_steady(cluster: &Cluster) {
    for &node in cluster.nodes.keys() {
        let replica = cluster.replica(node).await;
        until("openraft stops", || replica.raft().is_none().then_some(())).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_settled_group_commits_with_openraft_stopped_and_only_on_a_majority() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    until_steady(&cluster).await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    for node in [b, c] {
        cluster.nodes[&node].disk_hangs.store(true, Ordering::Relaxed);
    }
    let proposal = tokio::spawn(leader.propose(term, command("x")).await.unwrap().committed());
    sleep(Duration::from_secs(1)).await;
    assert!(!proposal.is_finished());
    cluster.nodes[&b].disk_hangs.store(false, Ordering::Relaxed);
    assert!(proposal.await.unwrap().is_some());
    cluster.agree(&["first", "x"]).await;
    for node in [a, b, c] {
        assert!(cluster.replica(node).await.raft().is_none());
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_keeps_its_term_and_its_proposals_while_openraft_starts_and_stops() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    let replicas = [leader.clone(), cluster.replica(b).await, cluster.replica(c).await];
    let texts: Vec<_> = (0..600).map(|number| number.to_string()).collect();
    let mut proposals = Vec::new();
    for (number, text) in texts.iter().enumerate() {
        proposals
            .push(tokio::spawn(leader.propose(term, command(text)).await.unwrap().committed()));
        if number % 47 == 0 {
            replicas[number % 3].awake().await.unwrap();
        }
        sleep(Duration::from_millis(number as u64 % 7)).await;
    }
    for proposal in proposals {
        assert!(proposal.await.unwrap().is_some());
    }
    let expected: Vec<_> = ["first"].into_iter().chain(texts.iter().map(String::as_str)).collect();
    cluster.agree(&expected).await;
    assert_eq!(leader.leading(), Some(term));
    until_steady(&cluster).await;
}

#[tokio::test(start_paused = true)]
async fn a_steady_leader_sends_a_returning_follower_what_it_missed() {
    let (mut cluster, [a, b, _]) = Cluster::of_three().await;
    sleep(Duration::from_secs(1)).await;
    cluster.crash(b).await;
    cluster.write("missed").await;
    cluster.start(b).await;
    cluster.agree(&["first", "missed"]).await;
    assert!(cluster.replica(a).await.raft().is_none());
}

#[tokio::test(start_paused = true)]
async fn a_follower_whose_own_connection_broke_catches_up_without_another_write() {
    let (cluster, [a, b, _]) = Cluster::of_three().await;
    let (_, leader, _) = cluster.leader_among(&[a]).await;
    // Only the pings of b go missing, so the claim that it knows stays the same.
    cluster.hold(move |from, to, body| (from, to) == (b, a) && matches!(body, Body::Ping(_)));
    let follower = cluster.nodes[&b].host.me();
    let is_down = || leader.local().shared.peers.member(follower).is_none();
    until("b is taken for down", || is_down().then_some(())).await;
    leader.awake().await.unwrap();
    until_steady(&cluster).await;
    cluster.write_among(&[a], "missed").await;
    cluster.release();
    cluster.agree(&["first", "missed"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_deposed_leader_gets_past_damage_in_an_entry_that_only_it_held() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    until_steady(&cluster).await;
    let (_, old, term) = cluster.leader_among(&[a]).await;
    cluster.hold(move |from, to, _| from == a || to == a);
    // Too large for the cache.
    old.propose(term, command(&"x".repeat(40_000))).await.unwrap();
    cluster.write_among(&[b, c], "kept").await;
    let disk = &cluster.disks[&a];
    let (segment, _) = disk.files().into_iter().rfind(|(name, _)| name.ends_with(".seg")).unwrap();
    disk.flip_bit(&segment, 8 * 20_000).unwrap();
    cluster.release();
    cluster.agree(&["first", "kept"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_returns_with_a_later_term_and_cannot_stand_is_not_left_behind() {
    let (cluster, [a, b, _]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    cluster.hold(move |from, to, body| (from, to) == (b, a) && matches!(body, Body::Ping(_)));
    let (host, log) = (&cluster.nodes[&b].host, cluster.replica(b).await.local().log.clone());
    host.shared.retiring.send_replace(true);
    let is_down = || leader.local().shared.peers.member(host.me()).is_none();
    until("b is taken for down", || is_down().then_some(())).await;
    leader.awake().await.unwrap();
    until_steady(&cluster).await;
    cluster.write_among(&[a], "missed").await;
    let ReplicaId { node, incarnation } = host.me();
    let vote = Vote { term: Term(term.0 + 1), node, incarnation, committed: false };
    log.save_vote(vote, Box::new(drop));
    cluster.release();
    cluster.agree(&["first", "missed"]).await;
}

#[tokio::test(start_paused = true)]
async fn reads_that_succeed_do_not_hide_writes_that_hang() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    cluster.nodes[&a].disk_hangs.store(true, Ordering::Relaxed);
    cluster.write("stuck on the leader").await;
    let leader = cluster.replica(a).await;
    tokio::spawn(async move {
        while leader.find_time(0).await.is_ok() {
            sleep(Duration::from_millis(50)).await;
        }
    });
    cluster.write_among(&[b, c], "under another").await;
}

#[tokio::test(start_paused = true)]
async fn a_node_whose_cluster_has_outgrown_its_release_stops_and_stays_stopped() {
    let (mut cluster, [a, ..]) = Cluster::of_three().await;
    let host = cluster.nodes[&a].host.clone();
    host.set_roster(Roster { level: LEVEL + 1, ..Roster::default() });
    let fault = tokio::time::timeout(Duration::from_secs(60), host.fault()).await.unwrap();
    assert!(fault.to_string().contains("run the release that wrote it"), "{fault}");

    cluster.crash(a).await;
    let (store, _worker) = Store::open(cluster.disks[&a].mount(), Options::tiny()).unwrap();
    let identity = Identity::decode(&store.node_state()).unwrap().unwrap();
    let refusal = identity.check(identity.replica.node, &<_>::default(), true).unwrap_err();
    assert!(matches!(refusal, IdentityError::NewerLevel(level) if level == LEVEL + 1));
}
