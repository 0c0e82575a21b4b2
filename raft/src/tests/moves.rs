//! Moving a group between nodes, and reviving one that has lost its majority.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_log::{LogId, LogIndex, Options, Store, sim::SimDisk};
use asof_proto::{GroupId, NodeId};
use futures_util::FutureExt;
use tokio::time::{Instant, sleep, timeout};

use super::cluster::{Cluster, GROUP, Recorder, command, until};
use crate::{Fault, Goal, Members, Placed, Recovery, wire::Body};

const ALL: [u32; 4] = [1, 2, 3, 4];

/// Three founders, the leader first, and node 4, which has joined them and holds nothing.
async fn with_a_fourth() -> (Cluster, [u32; 3]) {
    add_a_fourth(Cluster::of_three().await).await
}

async fn add_a_fourth((mut cluster, founders): (Cluster, [u32; 3])) -> (Cluster, [u32; 3]) {
    cluster.disks.insert(4, SimDisk::new(4));
    cluster.start(4).await;
    (cluster, founders)
}

/// Has whoever leads among `ids` pursue these voters until they are reached.
async fn reach(cluster: &Cluster, ids: &[u32], voters: &[u32]) -> LogId {
    let goal = Goal { voters: voters.iter().copied().map(NodeId).collect(), learners: vec![] };
    let pursue = async {
        loop {
            let (_, leader, term) = cluster.leader_among(ids).await;
            if let Some(floor) = leader.reach(term, goal.clone()).await {
                return floor;
            }
        }
    };
    timeout(Duration::from_secs(60), pursue).await.unwrap()
}

async fn members(cluster: &Cluster, id: u32) -> Vec<u32> {
    cluster.replica(id).await.members().all().iter().map(|member| member.node.0).collect()
}

#[tokio::test(start_paused = true)]
async fn a_move_is_finished_by_the_next_leader() {
    let (mut cluster, [a, b, c]) = with_a_fourth().await;
    cluster.hold(|_, to, body| to == 4 && matches!(body, Body::Append(_)));
    let stalled = timeout(Duration::from_secs(5), reach(&cluster, &[a], &[a, b, 4])).await;
    assert!(stalled.is_err(), "a newcomer without the history got a vote");
    assert_eq!(members(&cluster, b).await, ALL);
    cluster.crash(a).await;
    cluster.release();
    reach(&cluster, &[b, c, 4], &[a, b, 4]).await;
    cluster.crash(c).await;
    cluster.write_among(&[b, 4], "moved").await;
    cluster.agree(&["first", "moved"]).await;
}

#[tokio::test(start_paused = true)]
async fn a_group_moves_to_a_node_that_never_held_it() {
    let (cluster, [a, ..]) = with_a_fourth().await;
    reach(&cluster, &ALL, &[a]).await;
    reach(&cluster, &ALL, &[4]).await;
    cluster.hold(|_, _, _| true);
    cluster.write_among(&[4], "alone").await;
    assert_eq!(members(&cluster, 4).await, [4]);
}

#[tokio::test(start_paused = true)]
async fn handing_the_lead_over_leaves_no_write_in_doubt() {
    let (cluster, [a, _, c]) = Cluster::of_three().await;
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    let write = async {
        let mut proposals = Vec::new();
        while let Ok(proposal) = leader.propose(term, command("x")).await {
            proposals.push(tokio::spawn(proposal.committed()));
            sleep(Duration::from_millis(1)).await;
        }
        proposals
    };
    let hand = sleep(Duration::from_millis(20)).then(|()| leader.hand_lead(NodeId(c)));
    let (proposals, is_handed) = tokio::join!(write, hand);
    assert!(is_handed && proposals.len() >= 10);
    assert_eq!(cluster.leader_among(&ALL).await.0, c);
    for proposal in proposals {
        assert!(proposal.await.unwrap().is_some());
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_made_anew_does_not_help_a_member_that_missed_its_leaving() {
    for has_floor in [true, false] {
        let (cluster, [a, b, c]) = with_a_fourth().await;
        cluster.hold(move |from, to, _| from == c || to == c);
        let floor = reach(&cluster, &[a], &[a]).await;
        cluster.write_among(&[a], "after").await;
        // To c, the voters are still a, b and c, and b has forgotten that they are not.
        let host = &cluster.nodes[&b].host;
        host.retire(GROUP, floor).await;
        assert!(host.store().group(GROUP).is_none());
        if has_floor {
            host.set_floor(GROUP, floor);
        }
        cluster.hold(move |from, to, _| from == a || to == a);
        host.open(GROUP, &Members::default(), Vec::new(), Arc::new(Recorder::default()));
        sleep(Duration::from_secs(20)).await;
        let is_split = cluster.replica(c).await.leading().is_some();
        assert_eq!(is_split, !has_floor);
    }
}

#[tokio::test(start_paused = true)]
async fn a_replica_that_was_taken_back_is_not_deleted_for_having_left() {
    let (cluster, [a, b, c]) = Cluster::of_three().await;
    let floor = reach(&cluster, &[a], &[a]).await;
    reach(&cluster, &[a], &[a, b, c]).await;
    cluster.nodes[&b].host.retire(GROUP, floor).await;
    assert!(cluster.nodes[&b].host.store().group(GROUP).is_some());
}

/// A leader with 8 MiB of history, which it may send at 1 MiB a second. It has all of it in memory,
/// or none.
async fn with_a_throttled_history(is_cached: bool) -> (Cluster, [u32; 3]) {
    let mut options = Options::tiny();
    if is_cached {
        options.cache_bytes = 64 << 20;
    }
    let (cluster, [a, b, c]) = add_a_fourth(Cluster::of_three_with(options).await).await;
    for _ in 0..16 {
        cluster.write(&"x".repeat(512 << 10)).await;
    }
    let log = cluster.nodes[&a].host.store().group(GROUP).unwrap();
    assert_eq!(log.cached(LogIndex(3)..LogIndex(4), 0).is_some(), is_cached);
    cluster.nodes[&a].host.set_move_rate(1 << 20);
    (cluster, [a, b, c])
}

#[tokio::test(start_paused = true)]
async fn history_is_sent_to_a_newcomer_at_the_rate_that_is_set() {
    for is_cached in [false, true] {
        let (cluster, [a, b, _]) = with_a_throttled_history(is_cached).await;
        let began = Instant::now();
        reach(&cluster, &[a], &[a, b, 4]).await;
        // The last request is paid for after it is sent.
        assert!((5..10).contains(&began.elapsed().as_secs()), "{is_cached} {:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn the_rate_still_holds_for_a_newcomer_that_was_down_for_a_while() {
    for is_cached in [false, true] {
        let (mut cluster, [a, b, _]) = with_a_throttled_history(is_cached).await;
        let cut_short = timeout(Duration::from_secs(1), reach(&cluster, &[a], &[a, b, 4])).await;
        assert!(cut_short.is_err(), "{is_cached}");
        cluster.crash(4).await;
        sleep(Duration::from_secs(30)).await;
        cluster.start(4).await;
        let began = Instant::now();
        reach(&cluster, &[a], &[a, b, 4]).await;
        assert!((3..10).contains(&began.elapsed().as_secs()), "{is_cached} {:?}", began.elapsed());
    }
}

#[tokio::test(start_paused = true)]
async fn no_write_waits_for_the_rate_when_the_newcomer_gets_its_vote() {
    let (cluster, [a, ..]) = with_a_throttled_history(false).await;
    reach(&cluster, &[a], &[a]).await;
    cluster.nodes[&a].host.set_move_rate(64 << 10);
    let write = async {
        loop {
            let written = timeout(Duration::from_secs(1), cluster.write_among(&[a], "new")).await;
            written.expect("a write was held up");
            sleep(Duration::from_secs(1)).await;
        }
    };
    let (_, leader, term) = cluster.leader_among(&[a]).await;
    let goal = Goal { voters: vec![NodeId(a), NodeId(4)], learners: vec![] };
    tokio::select! {
        floor = timeout(Duration::from_secs(200), leader.reach(term, goal)) => {
            assert!(floor.unwrap().is_some());
        }
        () = write => {}
    }
}

#[tokio::test(start_paused = true)]
async fn a_short_history_waits_for_what_other_moves_have_sent() {
    let (cluster, [a, b, _]) = with_a_fourth().await;
    let host = &cluster.nodes[&a].host;
    host.set_move_rate(1 << 20);
    host.shared.throttle.pay(20 << 20).now_or_never();
    let began = Instant::now();
    reach(&cluster, &[a], &[a, b, 4]).await;
    assert!((20..25).contains(&began.elapsed().as_secs()), "{:?}", began.elapsed());
}

#[tokio::test(start_paused = true)]
async fn the_metadata_does_not_wait_for_what_other_moves_have_sent() {
    let (cluster, [a, b, _]) = Cluster::of_three().await;
    let open = |id: u32, members: Members| {
        let (host, machine) = (&cluster.nodes[&id].host, Arc::new(Recorder::default()));
        host.open(GroupId::METADATA, &members, vec![NodeId(a)], machine)
    };
    let host = &cluster.nodes[&a].host;
    let leader = open(a, Members::new([host.shared.me], []));
    open(b, Members::default());
    let term = until("a leader", || leader.leading()).await;
    host.set_move_rate(1 << 20);
    host.shared.throttle.pay(20 << 20).now_or_never();
    let goal = Goal { voters: vec![NodeId(a), NodeId(b)], learners: vec![] };
    assert!(timeout(Duration::from_secs(5), leader.reach(term, goal)).await.unwrap().is_some());
}

#[tokio::test(start_paused = true)]
async fn the_rate_of_a_move_ends_with_the_term_that_pursued_it() {
    let (cluster, [a, b, _]) = with_a_throttled_history(false).await;
    let cut_short = timeout(Duration::from_secs(1), reach(&cluster, &[a], &[a, b, 4])).await;
    assert!(cut_short.is_err());
    let (leader, newcomer) = (cluster.replica(a).await, cluster.nodes[&4].host.shared.me);
    assert!(leader.local().is_newcomer(newcomer));
    assert!(leader.hand_lead(NodeId(b)).await);
    assert!(!leader.local().is_newcomer(newcomer));
}

#[tokio::test(start_paused = true)]
async fn a_survivor_goes_on_alone_and_turns_the_lost_nodes_away() {
    let (mut cluster, [a, b, c]) = Cluster::of_three().await;
    sleep(Duration::from_secs(1)).await;
    cluster.crash(c).await;
    cluster.write_among(&[a], "lost with the majority").await;
    cluster.crash(a).await;
    cluster.crash(b).await;

    let (store, mut worker) = Store::open(cluster.disks[&c].mount(), Options::tiny()).unwrap();
    let plan = |placed: Placed| {
        let placed = BTreeMap::from([(GROUP, placed)]);
        Recovery::plan(store.clone(), &[a, b].map(NodeId).into(), &placed).unwrap()
    };
    let unheard_of = plan(Placed { floor: None, holders: [NodeId(4)].into() });
    assert!(unheard_of.revivals().is_empty() && unheard_of.passed_over().contains(&GROUP));
    let recovery = plan(Placed::default());
    drop((unheard_of, store));
    assert_eq!(recovery.revivals().len(), 1);
    let recovered = tokio::spawn(recovery.carry_out());
    until("the recovery", || (!worker.step() && recovered.is_finished()).then_some(())).await;
    recovered.await.unwrap().unwrap();
    worker.close().unwrap();

    cluster.start(c).await;
    cluster.write_among(&[c], "after").await;
    cluster.agree(&["first", "after"]).await;
    cluster.start(a).await;
    let fault = timeout(Duration::from_secs(10), cluster.nodes[&a].host.fault()).await;
    assert!(matches!(fault, Ok(Fault::Removed)), "{fault:?}");
}
