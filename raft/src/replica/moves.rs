//! Changing a group's members. Its leader takes one step after another towards a [`Goal`], each
//! decided from the membership alone, so any leader can carry on where another stopped. With no
//! goal, it only replaces members whose nodes have come back as new incarnations.
//!
//! A node that has deleted its replica of a group has forgotten its votes there, and may be
//! given the group again under the same id. What keeps that safe is the group's *floor*: an entry
//! that was committed after the last member left. Nobody heeds a leader or a candidate from
//! before the floor, and only those could still count on the forgotten votes.

use std::{collections::BTreeSet, convert::Infallible, sync::atomic::Ordering, time::Duration};

use asof_log::{LogId, LogIndex, Term};
use asof_proto::{GroupId, NodeId};
use openraft::{ChangeMembers, Precondition};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{Local, Replica};
use crate::{
    Goal, ReplicaId,
    plan::{Outlook, Step},
    types::Raft,
    wire::{self, Body},
};

const POLL: Duration = Duration::from_millis(50);
/// A replica has caught up if it holds what was applied at most this long ago.
const ALLOWANCE: Duration = Duration::from_secs(1);
const STEP_TIMEOUT: Duration = Duration::from_secs(5);
/// How long writes are refused for the sake of an heir: first while it catches up, and then
/// while it stands.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(1);
const HAND_OVER_POLL: Duration = Duration::from_millis(2);

/// What a leader has been asked to make of its group.
pub(crate) struct Pursuit {
    term: Term,
    goal: Goal,
    /// The nodes that are sent the log at the throttled rate, and how far.
    throttled: (Vec<NodeId>, Option<LogIndex>),
    reached: Option<oneshot::Sender<LogId>>,
}

/// Refuses proposals for as long as it lives.
struct Yielding<'a>(&'a Local);

impl Drop for Yielding<'_> {
    fn drop(&mut self) {
        self.0.is_yielding.store(false, Ordering::Relaxed);
    }
}

impl Local {
    /// Whether the entry at `index` is history that `follower` gets only because of a move.
    pub(crate) fn is_throttled(&self, follower: ReplicaId, index: LogIndex) -> bool {
        self.pursuit.lock().as_ref().is_some_and(|pursuit| {
            let (nodes, through) = &pursuit.throttled;
            nodes.contains(&follower.node)
                && Some(index) <= *through
                && self.log.vote().is_some_and(|vote| vote.term == pursuit.term)
        })
    }

    /// Whether `follower` is moving in, and so is sent its history at the throttled rate.
    pub(crate) fn is_newcomer(&self, follower: ReplicaId) -> bool {
        self.is_throttled(follower, LogIndex(0))
    }

    /// Pays for `bytes` of history sent to `follower`, and waits for all that this node owes.
    /// The wait ends once the follower is to vote, since commits may then depend on it.
    pub(crate) async fn pause_for(&self, follower: ReplicaId, bytes: usize) {
        let mut woken = self.woken.subscribe();
        let has_arrived =
            async { while self.is_newcomer(follower) && woken.changed().await.is_ok() {} };
        tokio::select! {
            biased;
            () = self.shared.throttle.pay(bytes) => {}
            () = has_arrived => {}
        }
    }

    fn stop_throttling(&self, voters: &BTreeSet<ReplicaId>) {
        if let Some(pursuit) = self.pursuit.lock().as_mut() {
            pursuit.throttled.0.retain(|&node| voters.iter().all(|voter| voter.node != node));
        }
        self.wake();
    }

    fn floor(&self) -> Option<LogId> {
        self.shared.floors.read().get(&self.log.id()).copied()
    }

    pub(super) fn is_below_floor(&self) -> bool {
        self.floor().is_some_and(|floor| self.log.last_id() < Some(floor))
    }

    /// Whether `request` comes from a leader or a candidate that the floor has passed.
    pub(super) fn is_outdated(&self, request: &Body) -> bool {
        let Some(floor) = self.floor() else { return false };
        match request {
            Body::Append(wire::Append { vote, .. }) | Body::Skip(wire::Skip { vote, .. }) => {
                vote.is_none_or(|vote| vote.term < floor.term.0)
            }
            Body::Confirm(confirm) => confirm.term < floor.term.0,
            Body::Ballot(ballot) => ballot.last.map(LogId::from) < Some(floor),
            _ => false,
        }
    }
}

impl Replica {
    /// Whether the group may have gone on without this replica, which is on its way in or out.
    pub fn is_outside(&self) -> bool {
        let local = &self.0.local;
        self.is_running()
            && (!self.membership().is_voter(local.shared.me) || local.is_below_floor())
    }

    /// Makes `goal` the group's for the rest of `term`, and waits until it is committed. Returns
    /// the new floor, or `None` if the lead or the goal changed first.
    ///
    /// The goal must be no older than the lead, or it could undo what another leader reached.
    pub async fn reach(&self, term: Term, goal: Goal) -> Option<LogId> {
        let (local, (reached, floor)) = (&self.0.local, oneshot::channel());
        let throttled = (self.newcomers(term, &goal), local.log.last_id().map(|id| id.index));
        *local.pursuit.lock() =
            Some(Box::new(Pursuit { term, goal, throttled, reached: Some(reached) }));
        self.wake();
        let mut claim = self.0.claim.subscribe();
        tokio::select! {
            biased;
            floor = floor => floor.ok(),
            _ = claim.wait_for(|&claim| claim != Some(term)) => None,
        }
    }

    /// The voters of `goal` whose history is to be throttled. The metadata's never is, since a
    /// node that lacks it cannot serve.
    fn newcomers(&self, term: Term, goal: &Goal) -> Vec<NodeId> {
        if self.group() == GroupId::METADATA {
            return Vec::new();
        }
        let (members, history) = (self.membership(), self.applied());
        let mut holders = members.all();
        holders.retain(|&it| members.is_voter(it) || self.matched(it) >= history);
        let mut nodes = goal.voters.clone();
        nodes.retain(|&node| holders.iter().all(|holder| holder.node != node));
        // One that is about to vote may not show as caught up while openraft starts.
        if let Some(last) = self.0.local.pursuit.lock().as_ref().filter(|it| it.term == term) {
            nodes.retain(|it| !last.goal.voters.contains(it) || last.throttled.0.contains(it));
        }
        nodes
    }

    pub(super) async fn keep_members(&self) -> Infallible {
        let mut changes = self.changes();
        loop {
            let Some(term) = self.leading() else {
                changes.next().await;
                continue;
            };
            let is_awaited = self
                .0
                .local
                .pursuit
                .lock()
                .as_ref()
                .is_some_and(|pursuit| pursuit.term == term && pursuit.reached.is_some());
            match self.next_step(term, None) {
                Step::Blocked => changes.next().await,
                Step::Reached if !is_awaited => changes.next().await,
                _ => {
                    // Whatever did not happen is tried again by the next round, or the next leader.
                    drop(timeout(STEP_TIMEOUT, Box::pin(self.take_step(term))).await);
                    sleep(POLL).await;
                }
            }
        }
    }

    /// With no `history` to hold, every replica counts as caught up.
    fn next_step(&self, term: Term, history: Option<LogIndex>) -> Step {
        let (shared, members) = (&self.0.local.shared, self.membership());
        let pursuit = self.0.local.pursuit.lock();
        let goal = pursuit.as_ref().filter(|it| it.term == term).map(|it| it.goal.clone());
        drop(pursuit);
        let live = |node| match node == shared.me.node {
            true => Some(shared.me),
            false => shared.peers.live(node).map(|session| session.replica),
        };
        let is_caught_up = |replica| history.is_none() || self.matched(replica) >= history;
        Outlook { me: shared.me, members: &members, live: &live, is_caught_up: &is_caught_up }
            .next_step(&goal.unwrap_or_else(|| Goal::keeping(&members)))
    }

    async fn take_step(&self, term: Term) {
        let (group, history) = (self.group(), self.applied());
        let until = Instant::now() + ALLOWANCE;
        let change = loop {
            match self.next_step(term, history) {
                Step::CatchUp if Instant::now() < until => sleep(POLL).await,
                Step::CatchUp | Step::Blocked => return,
                Step::Reached => return self.report_reached(term).await,
                Step::HandLead(heir) => {
                    self.hand_lead(heir.node).await;
                    return;
                }
                Step::AddLearner(learner) => {
                    tracing::info!(%group, %learner, "adding a learner");
                    break ChangeMembers::AddNodes([(learner, ())].into());
                }
                Step::RemoveLearner(learner) => {
                    tracing::info!(%group, %learner, "removing a learner");
                    break ChangeMembers::RemoveNodes([learner].into());
                }
                Step::SetVoters(voters) => {
                    let names: Vec<_> = voters.iter().map(ToString::to_string).collect();
                    tracing::info!(%group, voters = names.join(","), "changing the voters");
                    self.0.local.stop_throttling(&voters);
                    break ChangeMembers::ReplaceAllVoters(voters);
                }
            }
        };
        if let Some(raft) = self.awake().await {
            self.change_members(&raft, term, change).await;
        }
    }

    /// The quorum check comes after the goal was set, so any later leader knows of that goal.
    async fn report_reached(&self, term: Term) {
        let local = &self.0.local;
        let awaited = || {
            let pursuit = local.pursuit.lock();
            pursuit.as_ref().filter(|it| it.term == term).map(|it| it.goal.clone())
        };
        let Some(goal) = awaited() else { return };
        if self.apply_whole_log().await.is_err()
            || self.confirm(term, false).await.is_err()
            || self.next_step(term, None) != Step::Reached
        {
            return;
        }
        let floor = local.applied.borrow().filter(|applied| applied.term == term);
        let mut pursuit = local.pursuit.lock();
        if let (Some(pursuit), Some(floor)) = (pursuit.as_mut().filter(|it| it.goal == goal), floor)
        {
            pursuit.throttled = <_>::default();
            _ = pursuit.reached.take().map(|reached| reached.send(floor));
        }
    }

    /// The index of the membership entry, once it has committed in `term`.
    pub(super) async fn change_members(
        &self,
        raft: &Raft,
        term: Term,
        change: ChangeMembers<ReplicaId, ()>,
    ) -> Option<LogIndex> {
        let same_term = Precondition::CommittedLeaderId { committed_leader_id: term.0.into() };
        let written = raft.change_membership_if(change, true, [same_term]).await.ok()?;
        Some(LogIndex(written.log_id.index))
    }

    /// Has the voter on `node` take the lead, and says whether this replica has lost it. Writes
    /// under way are finished first and later ones refused, so none is left in doubt.
    pub async fn hand_lead(&self, node: NodeId) -> bool {
        let local = &self.0.local;
        let heir =
            local.shared.peers.live(node).filter(|session| {
                session.level >= 1 && self.membership().is_voter(session.replica)
            });
        let (Some(heir), Some(term)) = (heir, self.leading()) else { return false };
        let holds = |index: Option<LogIndex>| {
            let replica = heir.replica;
            async move {
                while self.matched(replica) < index {
                    sleep(HAND_OVER_POLL).await;
                }
            }
        };
        // An heir that is far behind, or unfit, is not worth stopping the writes for.
        let is_fit = async {
            holds(self.applied()).await;
            let answer = heir.control.call(Some(self.group()), Body::Canvass(wire::Empty {})).await;
            matches!(answer, Ok(Body::Standing(standing)) if standing.eligible)
        };
        if timeout(HAND_OVER_TIMEOUT, is_fit).await != Ok(true)
            || local.is_yielding.swap(true, Ordering::Relaxed)
        {
            return false;
        }
        let _yielding = Yielding(local);
        let is_level = async {
            self.apply_whole_log().await.ok()?;
            holds(local.log.last_id().map(|id| id.index)).await;
            Some(())
        };
        if timeout(HAND_OVER_TIMEOUT, is_level).await != Ok(Some(())) {
            return false;
        }
        tracing::info!(group = %self.group(), heir = %node, "handing the lead over");
        let request = Body::Succeed(wire::Succeed { term: term.0 });
        let has_succeeded = async {
            if let Ok(Body::Yes(_)) = heir.control.call(Some(self.group()), request).await {
                self.not_leading().await;
            }
        };
        drop(timeout(HAND_OVER_TIMEOUT, has_succeeded).await);
        self.leading().is_none()
    }

    /// Stands for election at the wish of the leader of `term`.
    pub(super) async fn answer_succeed(&self, term: Term) -> Option<Body> {
        let is_wanted = self.followed().is_some_and(|claim| claim.term == term);
        (is_wanted && self.standing().eligible).then_some(())?;
        let raft = self.awake().await?;
        *self.0.election_until.lock() = Some(Instant::now() + HAND_OVER_TIMEOUT);
        raft.trigger().elect(false).await.ok()?;
        let mut claim = self.0.claim.subscribe();
        timeout(HAND_OVER_TIMEOUT, claim.wait_for(Option::is_some)).await.ok().map(|_| wire::YES)
    }
}
