//! Whether to call an election, decided from a canvass of the other voters. No I/O.
//!
//! The canvass does the job of Raft's pre-vote: a term is spent only when a majority has no
//! leader and would vote for the candidate.

use std::collections::BTreeMap;

use asof_log::LogId;
use asof_proto::NodeId;

use crate::{Members, ReplicaId, wire};

/// A voter's answer to a canvass.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Standing {
    pub last: Option<LogId>,
    /// It may have acknowledged entries up to here that it no longer holds.
    pub doubt: Option<LogId>,
    pub following: bool,
    pub leading: bool,
    pub eligible: bool,
}

pub(super) struct Canvass<'a> {
    pub me: ReplicaId,
    pub members: &'a Members,
    pub preference: &'a [NodeId],
    /// This replica's own standing included.
    pub answers: BTreeMap<ReplicaId, Standing>,
}

impl Canvass<'_> {
    /// While `deferring`, a better candidate is left to call the election. That ends after a
    /// few rounds, since the better one may be unable to reach a majority.
    pub(super) fn should_stand(&self, deferring: bool) -> bool {
        let Some(own) = self.answers.get(&self.me).filter(|own| own.eligible) else { return false };
        let would_vote = |voter| {
            self.answers.get(&voter).is_some_and(|answer: &Standing| {
                !answer.following && answer.last.max(answer.doubt) <= own.last
            })
        };
        let merit = |replica: ReplicaId, answer: &Standing| {
            let rank = self.preference.iter().position(|&node| node == replica.node);
            (answer.last, std::cmp::Reverse((rank.unwrap_or(usize::MAX), replica)))
        };
        let is_better = |(&replica, answer): (&ReplicaId, &Standing)| {
            answer.eligible && !answer.following && merit(replica, answer) > merit(self.me, own)
        };
        self.members.is_quorum(would_vote)
            && !self.answers.values().any(|answer| answer.leading)
            && !(deferring && self.answers.iter().any(is_better))
    }

    /// Once every voter has answered, the most that any of them holds whole. What lies beyond
    /// it was torn everywhere, and need not be doubted any more.
    pub(super) fn most_held(&self) -> Option<Option<LogId>> {
        let voters = self.members.voters();
        let everyone = !voters.is_empty() && voters.iter().all(|v| self.answers.contains_key(v));
        everyone.then(|| self.answers.values().filter_map(|answer| answer.last).max())
    }
}

impl From<wire::Standing> for Standing {
    fn from(standing: wire::Standing) -> Self {
        let wire::Standing { last, doubt, following, leading, eligible } = standing;
        let (last, doubt) = (last.map(Into::into), doubt.map(Into::into));
        Self { last, doubt, following, leading, eligible }
    }
}

impl From<Standing> for wire::Standing {
    fn from(standing: Standing) -> Self {
        let Standing { last, doubt, following, leading, eligible } = standing;
        let (last, doubt) = (last.map(Into::into), doubt.map(Into::into));
        Self { last, doubt, following, leading, eligible }
    }
}

#[cfg(test)]
mod tests {
    use asof_log::{LogIndex, Term};

    use super::*;

    fn replica(node: u32) -> ReplicaId {
        ReplicaId { node: NodeId(node), incarnation: 0 }
    }

    fn id(index: u64) -> Option<LogId> {
        Some(LogId { term: Term(1), index: LogIndex(index) })
    }

    fn holds(index: u64) -> Standing {
        Standing { last: id(index), eligible: true, ..Standing::default() }
    }

    fn doubts(holds: u64, doubt: u64) -> Standing {
        Standing { last: id(holds), doubt: id(doubt), ..Standing::default() }
    }

    /// Node 2's canvass of nodes 1, 2 and 3, which are preferred in that order.
    fn ask<T>(answers: &[(u32, Standing)], question: impl FnOnce(&Canvass<'_>) -> T) -> T {
        question(&Canvass {
            me: replica(2),
            members: &Members::new([1, 2, 3].map(replica), []),
            preference: &[1, 2, 3].map(NodeId),
            answers: answers.iter().map(|&(node, answer)| (replica(node), answer)).collect(),
        })
    }

    fn stands(answers: &[(u32, Standing)]) -> bool {
        ask(answers, |canvass| canvass.should_stand(true))
    }

    #[test]
    fn a_majority_must_have_lost_its_leader() {
        assert!(stands(&[(2, holds(5)), (3, holds(5))]));
        assert!(!stands(&[(2, holds(5))]));
        assert!(!stands(&[(2, holds(5)), (3, Standing { following: true, ..holds(5) })]));
        let leader = Standing { leading: true, ..holds(4) };
        assert!(!stands(&[(1, leader), (2, holds(5)), (3, holds(5))]));
    }

    #[test]
    fn the_longest_log_stands_and_preference_breaks_a_tie() {
        assert!(stands(&[(1, holds(4)), (2, holds(5))]));
        assert!(!stands(&[(2, holds(5)), (3, holds(6))]));
        let tie = [(1, holds(5)), (2, holds(5))];
        assert!(!stands(&tie));
        assert!(ask(&tie, |canvass| canvass.should_stand(false)));
    }

    #[test]
    fn a_doubtful_replica_votes_as_if_it_held_its_tail_and_does_not_stand() {
        assert!(!stands(&[(2, holds(5)), (3, doubts(4, 7))]));
        assert!(stands(&[(2, holds(7)), (3, doubts(4, 7))]));
        assert!(!stands(&[(2, doubts(4, 7)), (3, holds(4))]));
    }

    #[test]
    fn doubt_is_lowered_only_when_everyone_has_answered() {
        let two = [(1, doubts(6, 7)), (2, doubts(4, 7))];
        assert_eq!(ask(&two, |canvass| canvass.most_held()), None);
        let all = [two[0], two[1], (3, holds(5))];
        assert_eq!(ask(&all, |canvass| canvass.most_held()), Some(id(6)));
    }
}
