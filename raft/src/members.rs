//! Who belongs to a group, what counts as a quorum, and how a member that lost its disk
//! is replaced. No I/O.

use std::{collections::BTreeSet, fmt};

use asof_proto::NodeId;

/// A replica's name in Raft. A node that has lost its votes or the extent of its logs
/// takes a new incarnation, so nobody mistakes it for the member that made those promises.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ReplicaId {
    /// The node that holds the replica.
    pub node: NodeId,
    /// Random, and durable before its first use.
    pub incarnation: u64,
}

impl fmt::Display for ReplicaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}#{:016x}", self.node, self.incarnation)
    }
}

/// A group's membership.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Members {
    /// The voters. Two sets while one replaces the other.
    pub(crate) configs: Vec<BTreeSet<ReplicaId>>,
    pub(crate) learners: BTreeSet<ReplicaId>,
}

/// One step towards a membership in which every member is its node's live incarnation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    AddLearner(ReplicaId),
    RemoveLearner(ReplicaId),
    /// Wait until this learner has the whole history, then make these the voters.
    Promote(ReplicaId, BTreeSet<ReplicaId>),
    /// Complete a replacement that an earlier leader began.
    Finish(BTreeSet<ReplicaId>),
}

impl Members {
    /// A membership with no change under way.
    pub fn new(
        voters: impl IntoIterator<Item = ReplicaId>,
        learners: impl IntoIterator<Item = ReplicaId>,
    ) -> Self {
        Self {
            configs: vec![voters.into_iter().collect()],
            learners: learners.into_iter().collect(),
        }
    }

    /// Voters and learners.
    pub fn all(&self) -> BTreeSet<ReplicaId> {
        self.voters().union(&self.learners).copied().collect()
    }

    pub(crate) fn voters(&self) -> BTreeSet<ReplicaId> {
        self.configs.iter().flatten().copied().collect()
    }

    pub(crate) fn is_voter(&self, replica: ReplicaId) -> bool {
        self.configs.iter().any(|voters| voters.contains(&replica))
    }

    /// Whether the voters that `agree` are a majority of every set.
    pub(crate) fn is_quorum(&self, agrees: impl Fn(ReplicaId) -> bool) -> bool {
        let is_majority = |voters: &BTreeSet<ReplicaId>| {
            voters.iter().filter(|&&voter| agrees(voter)).count() * 2 > voters.len()
        };
        !self.configs.is_empty() && self.configs.iter().all(is_majority)
    }

    /// Whether `replica` has yet to take its predecessor's place.
    pub(crate) fn is_rejoining(&self, replica: ReplicaId) -> bool {
        let all = self.all();
        !all.contains(&replica) || all.iter().any(|m| m.node == replica.node && *m != replica)
    }

    /// What the leader should do next, given the incarnation of each node that is up.
    pub(crate) fn next_change(&self, live: impl Fn(NodeId) -> Option<ReplicaId>) -> Option<Change> {
        let voters = match self.configs.as_slice() {
            [voters] => voters,
            joint => return joint.last().cloned().map(Change::Finish),
        };
        let all = self.all();
        let (stale, successor) = all
            .iter()
            .filter_map(|&member| Some((member, live(member.node)?)))
            .filter(|(member, successor)| member != successor)
            // Voters come last, so that waiting for a promotion holds up no other step.
            .min_by_key(|(member, successor)| voters.contains(member) && all.contains(successor))?;
        Some(if !all.contains(&successor) {
            Change::AddLearner(successor)
        } else if voters.contains(&stale) {
            let replace = |&voter| if voter == stale { successor } else { voter };
            Change::Promote(successor, voters.iter().map(replace).collect())
        } else {
            Change::RemoveLearner(stale)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn id(node: u32, incarnation: u64) -> ReplicaId {
        ReplicaId { node: NodeId(node), incarnation }
    }
    const A: ReplicaId = id(1, 0);
    const B: ReplicaId = id(2, 0);
    const C: ReplicaId = id(3, 0);
    const B2: ReplicaId = id(2, 2);
    const B3: ReplicaId = id(2, 3);

    fn next(members: &Members, live: &[ReplicaId]) -> Option<Change> {
        members.next_change(|node| live.iter().copied().find(|replica| replica.node == node))
    }

    #[test]
    fn a_wiped_voter_is_replaced_by_way_of_a_learner() {
        let whole = Members::new([A, B, C], []);
        assert_eq!(next(&whole, &[A, B, C]), None);
        assert_eq!(next(&whole, &[A, C]), None, "a node that is only down keeps its place");
        assert_eq!(next(&whole, &[A, B2, C]), Some(Change::AddLearner(B2)));
        let learning = Members::new([A, B, C], [B2]);
        assert_eq!(next(&learning, &[A, B2, C]), Some(Change::Promote(B2, [A, B2, C].into())));
        assert!(learning.is_rejoining(B2) && !learning.is_rejoining(A));
    }

    #[test]
    fn a_learner_that_is_wiped_in_turn_is_dropped() {
        let members = Members::new([A, B, C], [B2, B3]);
        assert_eq!(next(&members, &[A, B3, C]), Some(Change::RemoveLearner(B2)));
    }

    #[test]
    fn a_joint_membership_needs_both_majorities_and_gets_finished() {
        let configs = vec![[A, B, C].into(), [A, B2, C].into()];
        let joint = Members { configs, learners: BTreeSet::new() };
        assert!(joint.is_quorum(|voter| [A, C].contains(&voter)));
        assert!(!joint.is_quorum(|voter| [A, B2].contains(&voter)));
        assert_eq!(next(&joint, &[A, C]), Some(Change::Finish([A, B2, C].into())));
    }

    #[test]
    fn an_empty_membership_has_no_quorum() {
        assert!(!Members::default().is_quorum(|_| true));
    }
}
