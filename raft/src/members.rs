//! Who belongs to a group, and what counts as a quorum. No I/O.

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

    #[test]
    fn a_successor_is_rejoining_until_its_predecessor_has_gone() {
        let learning = Members::new([A, B, C], [B2]);
        assert!(learning.is_rejoining(B2) && !learning.is_rejoining(A));
        assert!(!Members::new([A, B2, C], []).is_rejoining(B2));
    }

    #[test]
    fn a_joint_membership_needs_both_majorities() {
        let configs = vec![[A, B, C].into(), [A, B2, C].into()];
        let joint = Members { configs, learners: BTreeSet::new() };
        assert!(joint.is_quorum(|voter| [A, C].contains(&voter)));
        assert!(!joint.is_quorum(|voter| [A, B2].contains(&voter)));
    }

    #[test]
    fn an_empty_membership_has_no_quorum() {
        assert!(!Members::default().is_quorum(|_| true));
    }
}
