//! The next step from a group's membership towards its goal. No I/O.
//!
//! Invariant: a replica gets a vote only once it has the whole history, no step leaves the
//! voters without a majority that is up, and a leader never removes itself.

use std::collections::BTreeSet;

use asof_proto::NodeId;

use crate::{Members, ReplicaId};

/// The nodes that should hold a group, each in its live incarnation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Goal {
    /// Those that vote, the preferred leader first.
    pub voters: Vec<NodeId>,
    /// Those that only follow.
    pub learners: Vec<NodeId>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Step {
    AddLearner(ReplicaId),
    RemoveLearner(ReplicaId),
    /// By way of joint consensus. Whoever loses its vote stays as a learner.
    SetVoters(BTreeSet<ReplicaId>),
    HandLead(ReplicaId),
    /// A replica that is up has to catch up first.
    CatchUp,
    /// A node that is down has to return first.
    Blocked,
    Reached,
}

/// What a leader knows.
pub(crate) struct Outlook<'a> {
    pub me: ReplicaId,
    pub members: &'a Members,
    /// The incarnation of a node that is up.
    pub live: &'a dyn Fn(NodeId) -> Option<ReplicaId>,
    pub is_caught_up: &'a dyn Fn(ReplicaId) -> bool,
}

impl Goal {
    /// The same nodes as now, so that only incarnations change.
    pub(crate) fn keeping(members: &Members) -> Self {
        let nodes = |replicas: &BTreeSet<ReplicaId>| replicas.iter().map(|it| it.node).collect();
        Self { voters: nodes(&members.voters()), learners: nodes(&members.learners) }
    }

    fn wants(&self, node: NodeId) -> bool {
        self.voters.contains(&node) || self.learners.contains(&node)
    }
}

impl Outlook<'_> {
    fn is_up(&self, replica: ReplicaId) -> bool {
        (self.live)(replica.node) == Some(replica)
    }

    fn is_ready(&self, replica: ReplicaId) -> bool {
        replica == self.me || (self.is_up(replica) && (self.is_caught_up)(replica))
    }

    pub(crate) fn next_step(&self, goal: &Goal) -> Step {
        let voters = match self.members.configs.as_slice() {
            [] => return Step::Blocked,
            [voters] => voters,
            // One who won the lead on its way out stays, until it has handed the lead over.
            [.., last] => return Step::SetVoters(last.iter().copied().chain([self.me]).collect()),
        };
        let (learners, all) = (&self.members.learners, self.members.all());
        let wanted = goal.voters.iter().chain(&goal.learners).filter_map(|&node| (self.live)(node));
        if let Some(missing) = wanted.into_iter().find(|replica| !all.contains(replica)) {
            return Step::AddLearner(missing);
        }
        let is_superseded =
            |replica: ReplicaId| (self.live)(replica.node).is_some_and(|live| live != replica);
        if let Some(&spare) = learners.iter().find(|it| !goal.wants(it.node) || is_superseded(**it))
        {
            return Step::RemoveLearner(spare);
        }
        // A voter that has lost its disk is replaced without waiting for the rest of a move.
        let successor = |voter: &ReplicaId| {
            (self.live)(voter.node).filter(|&it| learners.contains(&it) && self.is_ready(it))
        };
        if let Some((stale, successor)) = voters.iter().find_map(|it| Some((it, successor(it)?))) {
            let replace = |voter: &ReplicaId| if voter == stale { successor } else { *voter };
            return Step::SetVoters(voters.iter().map(replace).collect());
        }

        // A node that is only down keeps its vote.
        let seat = |&node: &NodeId| {
            (self.live)(node).or_else(|| voters.iter().copied().find(|voter| voter.node == node))
        };
        let seats: Vec<ReplicaId> = goal.voters.iter().filter_map(seat).collect();
        if seats.iter().any(|&it| !voters.contains(&it) && !self.is_ready(it)) {
            return Step::CatchUp;
        }
        let target: BTreeSet<ReplicaId> = seats.iter().copied().collect();
        let is_majority = |holds: &dyn Fn(ReplicaId) -> bool| {
            target.iter().filter(|&&it| holds(it)).count() * 2 > target.len()
        };
        if seats.len() < goal.voters.len() {
            Step::Blocked
        } else if target == *voters {
            Step::Reached
        } else if !is_majority(&|it| self.is_up(it)) {
            Step::Blocked
        } else if !is_majority(&|it| self.is_ready(it)) {
            Step::CatchUp
        } else if target.contains(&self.me) {
            Step::SetVoters(target)
        } else if let Some(&heir) =
            seats.iter().find(|&&it| voters.contains(&it) && self.is_ready(it))
        {
            Step::HandLead(heir)
        } else {
            Step::SetVoters(target.into_iter().chain([self.me]).collect())
        }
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
    const D: ReplicaId = id(4, 0);
    const B2: ReplicaId = id(2, 2);
    const B3: ReplicaId = id(2, 3);

    /// A's step towards `voters`, or with none, towards the same nodes.
    fn step(members: &Members, voters: &[u32], up: &[ReplicaId], behind: &[ReplicaId]) -> Step {
        let goal = match voters {
            [] => Goal::keeping(members),
            _ => Goal { voters: voters.iter().copied().map(NodeId).collect(), learners: vec![] },
        };
        let live = |node| up.iter().copied().find(|replica| replica.node == node);
        let is_caught_up = |replica| !behind.contains(&replica);
        Outlook { me: A, members, live: &live, is_caught_up: &is_caught_up }.next_step(&goal)
    }

    #[test]
    fn a_wiped_voter_is_replaced_by_way_of_a_learner() {
        let whole = Members::new([A, B, C], []);
        assert_eq!(step(&whole, &[], &[A, B, C], &[]), Step::Reached);
        assert_eq!(step(&whole, &[], &[A, C], &[]), Step::Reached, "down is not gone");
        assert_eq!(step(&whole, &[], &[A, B2, C], &[]), Step::AddLearner(B2));
        let learning = Members::new([A, B, C], [B2]);
        assert_eq!(step(&learning, &[], &[A, B2, C], &[B2]), Step::CatchUp);
        assert_eq!(step(&learning, &[], &[A, B2, C], &[]), Step::SetVoters([A, B2, C].into()));
        let swapped = Members::new([A, B2, C], [B]);
        assert_eq!(step(&swapped, &[], &[A, B2, C], &[]), Step::RemoveLearner(B));
    }

    #[test]
    fn a_learner_that_is_wiped_in_turn_is_dropped() {
        let members = Members::new([A, B, C], [B2, B3]);
        assert_eq!(step(&members, &[], &[A, B3, C], &[]), Step::RemoveLearner(B2));
    }

    #[test]
    fn a_joint_membership_is_finished_whatever_the_goal() {
        let configs = vec![[A, B, C].into(), [A, B2, C].into()];
        let joint = Members { configs, learners: BTreeSet::new() };
        assert_eq!(step(&joint, &[1, 2, 4], &[A, C], &[]), Step::SetVoters([A, B2, C].into()));
    }

    #[test]
    fn an_outgoing_voter_that_leads_a_joint_membership_keeps_its_vote() {
        let joint = Members { configs: vec![[A, B, C].into(), [B].into()], learners: [].into() };
        assert_eq!(step(&joint, &[2], &[A, B, C], &[]), Step::SetVoters([A, B].into()));
        assert_eq!(step(&Members::new([A, B], []), &[2], &[A, B, C], &[]), Step::HandLead(B));
    }

    #[test]
    fn a_move_adds_then_promotes_then_removes() {
        let (goal, up) = ([1, 2, 4], [A, B, C, D]);
        assert_eq!(step(&Members::new([A, B, C], []), &goal, &up, &[]), Step::AddLearner(D));
        let learning = Members::new([A, B, C], [D]);
        assert_eq!(step(&learning, &goal, &up, &[D]), Step::CatchUp);
        assert_eq!(step(&learning, &goal, &[A, B, C], &[]), Step::Blocked);
        assert_eq!(step(&learning, &goal, &up, &[]), Step::SetVoters([A, B, D].into()));
        assert_eq!(step(&learning, &[1, 2, 3], &up, &[]), Step::RemoveLearner(D), "cancelled");
        assert_eq!(step(&Members::new([A, B, D], [C]), &goal, &up, &[]), Step::RemoveLearner(C));
        assert_eq!(step(&Members::new([A, B, D], []), &goal, &up, &[]), Step::Reached);
    }

    #[test]
    fn no_step_costs_the_quorum() {
        let members = Members::new([A, B, C], []);
        assert_eq!(step(&members, &[2], &[A, C], &[]), Step::Blocked);
        assert_eq!(step(&members, &[2], &[A, B, C], &[B]), Step::CatchUp);
    }

    #[test]
    fn a_leader_that_must_go_hands_over_first() {
        let up = [A, B, C, D];
        assert_eq!(step(&Members::new([A, B, C], [D]), &[4, 3, 2], &up, &[]), Step::HandLead(C));
        assert_eq!(step(&Members::new([A], [D]), &[4], &up, &[]), Step::SetVoters([A, D].into()));
        assert_eq!(step(&Members::new([A, D], []), &[4], &up, &[]), Step::HandLead(D));
    }
}
