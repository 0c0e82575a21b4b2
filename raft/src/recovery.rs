//! The way back from a majority that is lost for good, on a store that no node is using.
//!
//! Each surviving replica of a group without a majority gets one more entry, which makes the
//! survivors its only voters. Its term is that of the entry before it plus a constant, so the logs
//! keep their order, and two such entries share an id only if the logs before them are the same.
//! Until it commits, an election needs every survivor: the longest log wins, and nothing that any
//! survivor knew to be committed is lost.
//!
//! That holds only among the members that a replica knows of. One whose group may have moved on
//! without it is passed over, since its new term would overwrite the longer logs of the others.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use asof_log::{GroupLog, LogId, LogIndex, Store, Term, Vote};
use asof_proto::{GroupId, NodeId};
use prost::Message;

use crate::{
    Machine, Members, ReplicaId,
    adapter::storage::READ_BYTES,
    env::durably,
    identity::{Identity, list},
    types, wire,
};

/// More elections than the lost replicas can have held without a survivor's hearing of one.
const TERM_LEAP: u64 = 1 << 16;

/// A number that never falls along a log, and that rises wherever the log was cut short by a
/// recovery or begun again. So it tells a position from the same one in the history that was lost.
pub fn era(term: Term) -> u64 {
    term.0 / TERM_LEAP
}

/// Where the log of a refounded group ends at first, given the group's floor so far. It leaps
/// twice, as the lost log may have been recovered since that floor.
pub fn floor_anew(floor: Option<LogId>) -> LogId {
    let term = floor.map_or(0, |floor| floor.term.0) + 2 * TERM_LEAP;
    LogId { term: Term(term), index: LogIndex(1) }
}

/// Appends a membership that no leader proposed, to a log that no replica is using.
pub(crate) async fn impose(log: &GroupLog, id: LogId, members: &Members) -> io::Result<()> {
    let term = log.vote().map_or(id.term, |vote| vote.term.max(id.term));
    let vote = Vote { term, node: NodeId(0), incarnation: 0, committed: false };
    // If either of these fails, so does the append.
    log.save_vote(vote, Box::new(drop));
    log.lower_doubt(None, Box::new(drop));
    durably(|done| log.append(vec![types::membership_entry(id, members)], done)).await
}

/// A group that a recovery revives.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Revival {
    /// The group.
    pub group: GroupId,
    /// The nodes that still hold it.
    pub survivors: BTreeSet<NodeId>,
    /// Its last entry on this node.
    pub last: LogId,
    members: Members,
}

/// What the cluster's record says of a group, which a replica's own log may be too short to show.
#[derive(Clone, Debug, Default)]
pub struct Placed {
    /// An entry that was committed after its last move.
    pub floor: Option<LogId>,
    /// The surviving nodes that hold it, apart from those that a move under way began with.
    pub holders: BTreeSet<NodeId>,
}

impl Placed {
    /// Whether the group may have gone on to other members than those of a log that ends at `last`.
    fn may_have_passed(&self, members: &Members, last: LogId) -> bool {
        let known: BTreeSet<NodeId> = members.all().iter().map(|member| member.node).collect();
        Some(last) < self.floor || !self.holders.is_subset(&known)
    }
}

/// What must change in one node's store.
pub struct Recovery {
    store: Store,
    identity: Identity,
    revivals: Vec<Revival>,
    passed_over: BTreeSet<GroupId>,
}

/// Replays the whole of a group's log into `machine`, committed or not, and returns its members.
pub fn replay(log: &GroupLog, machine: Option<&dyn Machine>) -> io::Result<Members> {
    let (mut members, mut from) = (Members::default(), log.first_index().unwrap_or(LogIndex(0)));
    let mut is_blind = log.purged().is_some();
    if let Some((at, bytes)) = log.load_checkpoint().filter(|(at, _)| Some(*at) >= log.purged()) {
        let saved = wire::Checkpoint::decode(bytes)?;
        machine.map(|machine| machine.restore(saved.machine)).transpose()?;
        (members, from, is_blind) =
            (saved.membership.unwrap_or_default().into(), at.index.next(), false);
    }
    loop {
        let entries = log.read(from..LogIndex(u64::MAX), READ_BYTES).map_err(io::Error::other)?;
        let Some(last) = entries.last() else { return Ok(members) };
        from = last.id.index.next();
        for entry in entries {
            let index = entry.id.index;
            match (types::raft_entry(entry)?.payload, machine) {
                (openraft::EntryPayload::Membership(it), _) => members = (&it).into(),
                (openraft::EntryPayload::Normal(fold), Some(machine)) if fold.is_fold => {
                    machine.restore(wire::Fold::decode(fold.body().clone())?.machine)?;
                    is_blind = false;
                }
                (openraft::EntryPayload::Normal(command), Some(machine)) if !is_blind => {
                    machine.apply(index, &command)?;
                }
                _ => {}
            }
        }
    }
}

/// The membership that lets the survivors go on, unless they are a majority as it is.
fn revived(members: &Members, is_lost: impl Fn(ReplicaId) -> bool) -> Option<Members> {
    let mut survivors = members.all();
    survivors.retain(|&member| !is_lost(member));
    // A node that was replacing its disk survives only as its successor.
    let voters = members.voters();
    let learning: BTreeSet<NodeId> = survivors.difference(&voters).map(|it| it.node).collect();
    survivors.retain(|member| !voters.contains(member) || !learning.contains(&member.node));
    if members.is_quorum(|voter| survivors.contains(&voter)) {
        return None;
    }
    let each = survivors.iter().filter(|_| survivors.len() > 1).map(|&it| BTreeSet::from([it]));
    let configs = each.chain([survivors.clone()]).collect();
    Some(Members { configs, learners: BTreeSet::new() })
}

impl Recovery {
    /// Works out how this node can go on without the nodes `lost`. Reads, and changes nothing.
    /// A group that is not in `placed` is judged by its own log alone.
    pub fn plan(
        store: Store,
        lost: &BTreeSet<NodeId>,
        placed: &BTreeMap<GroupId, Placed>,
    ) -> io::Result<Self> {
        let refuse = |why: String| io::Error::new(io::ErrorKind::InvalidInput, why);
        let identity = Identity::decode(&store.node_state())?;
        let mut identity = identity
            .filter(|it| it.founding.is_some() && !it.removed)
            .ok_or_else(|| refuse("it does not belong to a cluster".to_owned()))?;
        identity.check_level().map_err(|error| refuse(error.to_string()))?;
        let me = identity.replica;
        if lost.contains(&me.node) {
            return Err(refuse(format!("it belongs to node {}, which is named as lost", me.node)));
        } else if identity.generation != store.generation() {
            return Err(refuse(
                "part of its journal is lost, so it cannot vouch for its logs".into(),
            ));
        }
        let (mut revivals, mut known) = (Vec::new(), BTreeSet::new());
        let mut passed_over = BTreeSet::new();
        for log in store.groups().into_iter().filter_map(|group| store.group(group)) {
            let group = log.id();
            let members = replay(&log, None)
                .map_err(|error| io::Error::other(format!("group {group}: {error}")))?;
            known.extend(members.all().iter().map(|member| member.node));
            let is_lost = |member: ReplicaId| {
                lost.contains(&member.node) || (member.node == me.node && member != me)
            };
            identity.given_up.extend(members.all().iter().filter(|it| lost.contains(&it.node)));
            let revived = revived(&members, is_lost).filter(|revived| revived.is_voter(me));
            let (Some(revived), Some(last)) = (revived, log.last_id()) else { continue };
            if placed.get(&group).is_some_and(|it| it.may_have_passed(&members, last)) {
                passed_over.insert(group);
            } else {
                let survivors = revived.all().iter().map(|member| member.node).collect();
                revivals.push(Revival { group, survivors, last, members: revived });
            }
        }
        known.extend(identity.given_up.iter().map(|member| member.node));
        match lost.iter().find(|node| !known.contains(node)) {
            Some(node) => {
                Err(refuse(format!("its cluster has nodes {}, and no node {node}", list(&known))))
            }
            None => Ok(Self { store, identity, revivals, passed_over }),
        }
    }

    /// The node that the store belongs to.
    pub fn node(&self) -> NodeId {
        self.identity.replica.node
    }

    /// The groups here that have no majority left.
    pub fn revivals(&self) -> &[Revival] {
        &self.revivals
    }

    /// The groups that have no majority by their logs here, but may have moved on since.
    pub fn passed_over(&self) -> &BTreeSet<GroupId> {
        &self.passed_over
    }

    /// Fences the lost nodes, and then revives the groups. If it is interrupted, plan it again.
    pub async fn carry_out(self) -> io::Result<()> {
        let state = wire::Identity::from(&self.identity).encode_to_vec();
        durably(|done| self.store.set_node_state(state.into(), done)).await?;
        let mut changes = Vec::new();
        for Revival { group, last, members, .. } in &self.revivals {
            let Some(log) = self.store.group(*group) else { continue };
            let id = LogId { term: Term(last.term.0 + TERM_LEAP), index: last.index.next() };
            changes.push(async move { impose(&log, id, members).await });
        }
        futures_util::future::try_join_all(changes).await.map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn id(node: u32) -> ReplicaId {
        ReplicaId { node: NodeId(node), incarnation: 0 }
    }

    fn after(members: &Members, lost: &[u32]) -> Option<Members> {
        revived(members, |member| lost.contains(&member.node.0))
    }

    #[test]
    fn a_group_that_has_its_majority_is_left_alone() {
        assert_eq!(after(&Members::new([1, 2, 3].map(id), []), &[3]), None);
    }

    fn at(term: u64, index: u64) -> LogId {
        LogId { term: Term(term), index: LogIndex(index) }
    }

    #[test]
    fn a_copy_that_ends_below_the_floor_is_passed_over() {
        let founders = Members::new([1, 2, 3].map(id), []);
        let placed = Placed { floor: Some(at(2, 50)), holders: [NodeId(1)].into() };
        assert!(placed.may_have_passed(&founders, at(2, 49)));
        assert!(placed.may_have_passed(&founders, at(1, 60)));
        assert!(!placed.may_have_passed(&founders, at(2, 50)));
        assert!(!Placed::default().may_have_passed(&founders, at(0, 0)), "it has never moved");
    }

    #[test]
    fn a_copy_that_has_not_heard_of_a_surviving_holder_is_passed_over() {
        let placed = Placed { floor: None, holders: [NodeId(4)].into() };
        assert!(placed.may_have_passed(&Members::new([1, 2, 3].map(id), []), at(1, 9)));
        assert!(!placed.may_have_passed(&Members::new([1, 2, 3].map(id), [id(4)]), at(1, 9)));
    }

    #[test]
    fn an_election_among_survivors_needs_them_all() {
        let three = Members::new([1, 2, 3].map(id), []);
        assert_eq!(after(&three, &[2, 3]), Some(Members::new([id(1)], [])));
        let revived = after(&Members::new([1, 2, 3].map(id), [4, 5].map(id)), &[2, 3]).unwrap();
        assert!(revived.is_quorum(|voter| [1, 4, 5].contains(&voter.node.0)));
        assert!(!revived.is_quorum(|voter| [4, 5].contains(&voter.node.0)));
    }
}
