//! Raft's normal case, while openraft is stopped: a leader that has committed in its own term
//! appends, followers that agree with it extend their logs, and a majority's syncs commit.
//! The messages are those that openraft sends, so neither side knows how the other runs.
//!
//! Invariant: nothing here changes a vote or the membership, or truncates a log.
//! A step that would have to gives `None`, and openraft takes over.

use std::{collections::VecDeque, io, sync::Arc};

use asof_log::{Entry, LogId, LogIndex, Term, Vote};
use tokio::sync::oneshot;

use super::{Replica, outbox::Outbox};
use crate::{
    Command, Fault, Members, ReplicaId,
    adapter::{
        machine::Applied,
        network::PIPELINE_REQUESTS,
        storage::{READ_BYTES, append},
    },
    types::{self, raft_vote},
    wire,
};

/// A leader's request, checked to be consecutive entries after `previous`.
pub(super) struct Offer {
    pub vote: Vote,
    pub previous: Option<LogId>,
    pub committed: Option<LogId>,
    pub entries: Vec<Entry>,
}

pub(super) struct Steady {
    lead: Option<Lead>,
}

struct Lead {
    vote: Vote,
    members: Arc<Members>,
    /// How far this replica has synced.
    synced: Option<LogIndex>,
    followers: Vec<Follower>,
}

struct Follower {
    id: ReplicaId,
    /// How far it has synced. Unknown only if it has been down ever since openraft last ran.
    matched: Option<LogIndex>,
    route: Option<Route>,
}

/// What a follower has been told over one session.
struct Route {
    outbox: Arc<Outbox>,
    sent: LogIndex,
    /// Where each request with entries ends, until the follower has synced that far.
    unsynced: VecDeque<LogIndex>,
    committed: Option<LogIndex>,
    is_queued: bool,
    /// It must be asked whether it agrees, even if there is nothing new.
    is_probe_due: bool,
}

/// The last entry that a majority holds.
fn commit_point(
    members: &Members,
    held: impl Fn(ReplicaId) -> Option<LogIndex>,
) -> Option<LogIndex> {
    let voters = members.configs.iter().flatten();
    let is_held = |index: &LogIndex| members.is_quorum(|voter| held(voter) >= Some(*index));
    voters.filter_map(|&voter| held(voter)).filter(is_held).max()
}

impl Steady {
    pub(super) fn follower() -> Self {
        Self { lead: None }
    }

    /// `None` unless the leader's term and membership are established, and all that its
    /// followers lack is in memory and may be sent at once. Only openraft's requests are paced.
    pub(super) fn leader(
        replica: &Replica,
        term: Term,
        members: Arc<Members>,
        matched: impl Fn(ReplicaId) -> Option<LogIndex>,
    ) -> Option<Self> {
        let (local, shared) = (replica.local(), &replica.local().shared);
        let vote = local.log.vote().filter(|vote| vote.committed && vote.term == term)?;
        let applied = local.applied.borrow().filter(|applied| applied.term == term)?;
        let is_cached = |after: LogIndex| {
            local.log.id_at(after).is_some()
                && local.log.cached(after.next()..LogIndex(u64::MAX), 0).is_some()
        };
        let followers: Vec<_> = (members.all().into_iter().filter(|&id| id != shared.me))
            .map(|id| Follower { id, matched: matched(id), route: None })
            .collect();
        let is_near = |follower: &Follower| {
            let is_ready =
                |at: LogIndex| is_cached(at) && !local.is_throttled(follower.id, at.next());
            shared.peers.member(follower.id).is_none() || follower.matched.is_some_and(is_ready)
        };
        let is_established = raft_vote(vote).leader_id.voted_for == shared.me
            && members.configs.len() == 1
            && members.is_voter(shared.me)
            && replica.0.applier.members() == *members;
        (is_established && is_cached(applied.index) && followers.iter().all(is_near)).then(|| {
            Self { lead: Some(Lead { vote, members, synced: local.log.durable(), followers }) }
        })
    }

    /// Picks up whatever openraft left under way.
    pub(super) fn resume(&mut self, replica: &Replica) -> Option<()> {
        let log = &replica.local().log;
        let Some(lead) = &mut self.lead else { return apply(replica) };
        let last = log.last_id()?;
        if log.committed() < Some(last) || lead.synced < Some(last.index) {
            Outbox::append(replica, last, Vec::new());
        }
        apply(replica)?;
        lead.notify(replica, true)
    }

    pub(super) fn matched(&self, follower: ReplicaId) -> Option<LogIndex> {
        self.lead.as_ref()?.followers.iter().find(|known| known.id == follower)?.matched
    }

    /// Takes a leader's entries, and signals once they and all before them are synced.
    pub(super) fn accept(
        &mut self,
        replica: &Replica,
        offer: &Offer,
    ) -> Option<oneshot::Receiver<io::Result<()>>> {
        let (local, log) = (replica.local(), &replica.local().log);
        let holds = |id: LogId| log.id_at(id.index) == Some(id);
        let previous = offer.previous.filter(|&previous| holds(previous))?;
        (self.lead.is_none() && log.vote() == Some(offer.vote)).then_some(())?;
        let repeated = offer.entries.iter().take_while(|entry| holds(entry.id)).count();
        let new = &offer.entries[repeated..];
        let last = offer.entries.last().map_or(previous, |entry| entry.id).index;
        if let Some(first) = new.first() {
            let is_next = first.id.index == log.last_id()?.index.next();
            let changes_members = |entry: &Entry| {
                types::is_membership(entry)
                    && *entry != types::membership_entry(entry.id, &replica.membership())
            };
            (is_next && !new.iter().any(changes_members)).then_some(())?;
        }
        let is_synced = new.is_empty() && log.durable() >= Some(last);
        let (done, synced) = oneshot::channel();
        if is_synced {
            drop(done.send(Ok(())));
        } else {
            append(local, new.to_vec(), Box::new(|result| drop(done.send(result))));
        }
        if let Some(committed) = offer.committed {
            log.set_committed(committed.index.min(last));
        }
        // If this gives way, openraft is offered entries that the log holds, which is harmless.
        apply(replica)?;
        Some(synced)
    }

    /// Appends `command`, unless this replica does not lead in `term`.
    pub(super) fn propose(
        &mut self,
        replica: &Replica,
        term: Term,
        command: &Command,
    ) -> Option<Option<oneshot::Receiver<Applied>>> {
        self.append(replica, term, |id, _| types::command_entry(id, command.clone()))
    }

    /// Appends the membership as it is, unless this replica does not lead in `term`.
    pub(super) fn restate(
        &mut self,
        replica: &Replica,
        term: Term,
    ) -> Option<Option<oneshot::Receiver<Applied>>> {
        self.append(replica, term, types::membership_entry)
    }

    fn append(
        &mut self,
        replica: &Replica,
        term: Term,
        entry: impl FnOnce(LogId, &Members) -> Entry,
    ) -> Option<Option<oneshot::Receiver<Applied>>> {
        let Some(lead) = self.lead.as_mut().filter(|lead| lead.vote.term == term) else {
            return Some(None);
        };
        // First, since giving way must leave the log as it was. Nothing is sent until this
        // step is over.
        lead.notify(replica, false)?;
        let index = replica.local().log.last_id()?.index.next();
        let id = LogId { term, index };
        let applied = replica.0.applier.expect(id);
        Outbox::append(replica, id, vec![entry(id, &lead.members)]);
        Some(Some(applied))
    }

    /// Asks every follower that is up whether it agrees, and tells it what it has missed.
    pub(super) fn probe(&mut self, replica: &Replica) -> Option<()> {
        self.lead.as_mut().map_or(Some(()), |lead| lead.notify(replica, true))
    }

    /// Takes up a follower that is back and has missed something. It usually says so itself, but
    /// not if it has a later term and is unfit to stand.
    pub(super) fn handle_liveness(&mut self, replica: &Replica) -> Option<()> {
        let local = replica.local();
        let is_neglected = |follower: &Follower| {
            follower.route.as_ref().is_none_or(|route| route.outbox.is_closed())
                && follower.matched < local.log.last_id().map(|id| id.index)
                && local.shared.peers.member(follower.id).is_some()
        };
        match &mut self.lead {
            Some(lead) if lead.followers.iter().any(is_neglected) => lead.notify(replica, false),
            _ => Some(()),
        }
    }

    /// The request that is due to the follower behind `outbox`, and whether it needs a reply.
    pub(super) fn poll_request(
        &mut self,
        replica: &Replica,
        outbox: &Arc<Outbox>,
    ) -> Option<Option<(wire::Append, bool)>> {
        let log = &replica.local().log;
        let Some(Lead { vote, followers, .. }) = &mut self.lead else { return Some(None) };
        let mut routes = followers.iter_mut().filter_map(|it| Some((it.id, it.route.as_mut()?)));
        let Some((id, route)) = routes.find(|(_, route)| Arc::ptr_eq(&route.outbox, outbox)) else {
            return Some(None);
        };
        (!replica.local().is_throttled(id, route.sent.next())).then_some(())?;
        let previous = log.id_at(route.sent)?;
        route.is_queued = false;
        // A group whose follower is stuck must not take the whole of the session's window.
        let has_room = route.unsynced.len() < PIPELINE_REQUESTS;
        let end = if has_room { LogIndex(u64::MAX) } else { route.sent };
        let entries = log.cached(route.sent.next()..end, READ_BYTES)?;
        if let Some(last) = entries.last() {
            route.sent = last.id.index;
            route.unsynced.push_back(route.sent);
            route.queue_if_behind(replica);
        }
        let committed = log.committed();
        let learns = committed.map(|id| id.index.min(route.sent));
        let is_news = std::mem::replace(&mut route.committed, learns) < learns;
        let needs_reply = std::mem::take(&mut route.is_probe_due) || !entries.is_empty();
        Some((needs_reply || is_news).then(|| {
            let request = wire::Append {
                vote: Some(raft_vote(*vote).into()),
                previous: Some(previous.into()),
                committed: committed.map(Into::into),
                entries: entries.into_iter().map(Into::into).collect(),
            };
            (request, needs_reply)
        }))
    }

    /// Notes that `member`, which may be this replica, has synced the log through `id`.
    pub(super) fn handle_synced(
        &mut self,
        replica: &Replica,
        member: ReplicaId,
        id: LogId,
    ) -> Option<()> {
        let (me, log) = (replica.local().shared.me, &replica.local().log);
        let Some(lead) = self.lead.as_mut().filter(|_| log.id_at(id.index) == Some(id)) else {
            return Some(());
        };
        let held = match lead.followers.iter_mut().find(|follower| follower.id == member) {
            Some(Follower { matched, route, .. }) => {
                if let Some(route) = route {
                    route.unsynced.retain(|&end| end > id.index);
                    route.queue_if_behind(replica);
                }
                matched
            }
            None if member == me => &mut lead.synced,
            None => return Some(()),
        };
        *held = Some(id.index).max(*held);

        let held = |voter| match lead.followers.iter().find(|follower| follower.id == voter) {
            Some(follower) => follower.matched,
            None => lead.synced,
        };
        let committed = log.committed().map(|id| id.index);
        let Some(point) = commit_point(&lead.members, held).filter(|&at| Some(at) > committed)
        else {
            return Some(());
        };
        log.set_committed(point);
        apply(replica)?;
        lead.notify(replica, false)
    }
}

impl Lead {
    /// Has each follower that is up sent whatever is new to it.
    fn notify(&mut self, replica: &Replica, is_probe: bool) -> Option<()> {
        for Follower { id, matched, route } in &mut self.followers {
            if route.as_ref().is_none_or(|route| route.outbox.is_closed()) {
                *route = match Outbox::to(&replica.local().shared, *id) {
                    Some(outbox) => Some(Route::new(outbox, (*matched)?)),
                    None => None,
                };
            }
            if let Some(route) = route {
                route.is_probe_due |= is_probe;
                route.queue(replica);
            }
        }
        Some(())
    }
}

impl Route {
    fn new(outbox: Arc<Outbox>, matched: LogIndex) -> Self {
        Self {
            outbox,
            sent: matched,
            unsynced: VecDeque::new(),
            committed: None,
            is_queued: false,
            is_probe_due: true,
        }
    }

    fn queue_if_behind(&mut self, replica: &Replica) {
        if Some(self.sent) < replica.local().log.last_id().map(|id| id.index) {
            self.queue(replica);
        }
    }

    fn queue(&mut self, replica: &Replica) {
        if !std::mem::replace(&mut self.is_queued, true) {
            self.outbox.queue(replica.clone());
        }
    }
}

/// Applies what is committed, from memory.
fn apply(replica: &Replica) -> Option<()> {
    let local = replica.local();
    let end = local.log.committed().map_or(LogIndex(0), |id| id.index.next());
    let from = replica.applied().map_or(LogIndex(0), LogIndex::next);
    if from >= end {
        return Some(());
    }
    let entries = local.log.cached(from..end, usize::MAX)?;
    (entries.first()?.id.index == from).then_some(())?;
    for entry in entries {
        let applied =
            types::raft_entry(entry).and_then(|entry| replica.0.applier.apply_entry(entry));
        if let Err(error) = applied {
            local.shared.fail(Fault::Replica { group: replica.group(), cause: error.to_string() });
            local.stopped.cancel();
            return None;
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use asof_proto::NodeId;

    use super::*;

    fn point<const N: usize>(voters: u32, held: [Option<u64>; N]) -> Option<u64> {
        let id = |node| ReplicaId { node: NodeId(node), incarnation: 0 };
        let members = Members::new((0..voters).map(id), (voters..N as u32).map(id));
        commit_point(&members, |member| held[member.node.0 as usize].map(LogIndex)).map(|at| at.0)
    }

    #[test]
    fn a_majority_of_the_voters_commits_and_learners_do_not_count() {
        assert_eq!(point(1, [Some(4)]), Some(4));
        assert_eq!(point(3, [Some(9), Some(4), Some(6)]), Some(6));
        assert_eq!(point(3, [Some(9), None, None]), None);
        assert_eq!(point(3, [Some(9), Some(4), None, Some(9), Some(9)]), Some(4));
        assert_eq!(point(5, [Some(9), Some(8), Some(2), Some(3), None]), Some(3));
    }
}
