//! Conditions on a write: the offset that it must get, and the claim that it must hold.
//!
//! Invariant: a claim's number is above that of every claim before it, so a writer that has
//! been fenced stays fenced. The gate judges a condition by its tip, but a failure is reported
//! only from committed state: the tip may hold entries that never commit.

use asof_proto::{
    batch::Stamp,
    v1::{ClaimResponse, Committed, Reason, Refusal},
};
use asof_raft::NoQuorum;
use tokio::time::{Instant, timeout_at};

use super::{
    Partition,
    state::{State, Verdict},
};
use crate::{
    call::{CallError, no_quorum},
    wire::{Claim, ClaimChange, Condition, Met, note, reply},
};

/// What tells a batch from the others of its producer.
#[derive(Clone, Copy, Default)]
pub(super) struct Attempt {
    pub stamp: Option<Stamp>,
    pub count: u32,
    pub condition: Condition,
}

impl Attempt {
    /// What must commit with the batch.
    pub(super) fn note(self) -> Option<note::Kind> {
        let Condition { claim, takes, fingerprint, .. } = self.condition;
        let met = Met {
            taken: claim.filter(|_| takes),
            producer: self.stamp.map(|stamp| stamp.id),
            fingerprint,
        };
        (takes || fingerprint.and(self.stamp).is_some()).then_some(note::Kind::Met(met))
    }
}

impl Claim {
    /// Its number, until it is released.
    pub(super) fn current(self) -> Option<u64> {
        self.held.then_some(self.number)
    }

    fn admits(self, number: Option<u64>, takes: bool) -> bool {
        if takes { number > Some(self.number) } else { number == self.current() }
    }

    fn objection(self, number: Option<u64>, takes: bool) -> String {
        let latest = self.number;
        match number {
            None => format!("the partition is claimed, and only claim {latest} may write to it"),
            Some(own) if takes => format!("a new claim must be above {latest}, and {own} is not"),
            Some(own) if own < latest => format!("claim {own} has been replaced by claim {latest}"),
            Some(own) if own == latest => format!("claim {own} has been released"),
            Some(own) => format!("claim {own} has not been made"),
        }
    }
}

impl State {
    /// Why a client's batch may not be next, if it may not.
    pub(super) fn unmet(&self, condition: Condition) -> Option<Refusal> {
        let Condition { offset, claim, takes, .. } = condition;
        if !self.claim.admits(claim, takes) {
            return Some(self.fenced(claim, takes));
        }
        let (expected, end) = (offset.filter(|&offset| offset != self.end.0)?, self.end.0);
        let message = format!("the partition ends at offset {end}, not {expected}");
        Some(Refusal { end: Some(end), ..Refusal::new(Reason::UnexpectedOffset, message) })
    }

    /// Makes or releases a claim in the current command.
    pub(super) fn change_claim(&mut self, change: ClaimChange) -> Result<ClaimResponse, Refusal> {
        let (ClaimChange { number, request_id, release }, old) = (change, self.claim);
        if release {
            if number != Some(old.number) {
                return Err(self.fenced(number, false));
            }
            self.claim = Claim { number: old.number, held: false, request_id: 0 };
        } else if request_id == 0 || request_id != old.request_id {
            let number = number.unwrap_or(old.number.saturating_add(1));
            if !old.admits(Some(number), true) {
                return Err(self.fenced(Some(number), true));
            }
            self.claim = Claim { number, held: true, request_id };
        }
        Ok(ClaimResponse { claim: self.claim.number, end: self.end.0, mark: self.mark + 1 })
    }

    fn fenced(&self, number: Option<u64>, takes: bool) -> Refusal {
        let refusal = Refusal::new(Reason::WriterFenced, self.claim.objection(number, takes));
        Refusal { end: Some(self.end.0), claim: self.claim.number, ..refusal }
    }

    /// The answer to a batch that is in the log already.
    pub(super) fn repeated(&self, attempt: Attempt) -> Option<reply::Kind> {
        let Verdict::Repeat(offset) = self.judge_attempt(attempt, u64::MAX) else { return None };
        let (offset, count, mark) = (offset.0, attempt.count, self.mark);
        Some(reply::Kind::Committed(Committed { offset, count, mark, append_time: None }))
    }
}

impl Partition {
    /// Answers a batch that the gate turned away when its tip was at `mark`.
    ///
    /// The gate had checked its quorum, so a state with that mark holds all that was committed
    /// when the batch arrived, whichever leader brought it there.
    pub(super) async fn explain_unmet(
        &self,
        attempt: Attempt,
        mark: u64,
        refuse_at: Instant,
    ) -> Result<reply::Kind, CallError> {
        let mut position = self.ledger.position.subscribe();
        let reached = async {
            tokio::select! {
                biased;
                is_open = async { position.wait_for(|at| at.mark >= mark).await.is_ok() } => is_open,
                () = self.replica.not_leading() => false,
            }
        };
        if timeout_at(refuse_at, reached).await != Ok(true) {
            return Err(no_quorum(NoQuorum::Unconfirmed).into());
        }
        let state = self.ledger.state.lock();
        state.repeated(attempt).ok_or_else(|| {
            let changed =
                || Refusal::new(Reason::Busy, "the partition changed meanwhile; try again");
            state.unmet(attempt.condition).unwrap_or_else(changed).into()
        })
    }
}

#[cfg(test)]
mod tests {
    use asof_proto::Offset;

    use super::*;
    use crate::wire::PartitionCheckpoint;

    fn under(claim: Option<u64>) -> Condition {
        Condition { claim, ..Condition::default() }
    }

    fn claim(state: &mut State, number: Option<u64>, request_id: u64) -> Result<u64, String> {
        let made = state.change_claim(ClaimChange { number, request_id, release: false });
        made.map(|made| made.claim).map_err(|refusal| refusal.message)
    }

    fn release(state: &mut State, number: u64) -> bool {
        state
            .change_claim(ClaimChange { number: Some(number), request_id: 0, release: true })
            .is_ok()
    }

    fn writers(state: &State) -> Vec<Option<u64>> {
        let all = [None, Some(0), Some(1), Some(2), Some(3)];
        all.into_iter().filter(|&claim| state.unmet(under(claim)).is_none()).collect()
    }

    #[test]
    fn only_the_end_is_the_expected_offset() {
        let mut state = State::default();
        state.add(None, 5, 10, 0);
        for (offset, end) in [(4, Some(5)), (5, None), (6, Some(5))] {
            let unmet = state.unmet(Condition { offset: Some(offset), ..under(None) });
            assert_eq!(unmet.and_then(|refusal| refusal.end), end);
        }
    }

    #[test]
    fn only_the_current_claim_writes_and_an_old_one_never_does_again() {
        let mut state = State::default();
        assert_eq!(writers(&state), [None]);
        assert_eq!(claim(&mut state, None, 7), Ok(1));
        assert_eq!(claim(&mut state, None, 7), Ok(1), "a repeat");
        assert_eq!(writers(&state), [Some(1)]);
        assert_eq!(claim(&mut state, None, 8), Ok(2));
        assert!(!release(&mut state, 1));
        assert_eq!(writers(&state), [Some(2)]);
        assert_eq!(State::from(PartitionCheckpoint::from(&state)), state);
        assert!(release(&mut state, 2) && release(&mut state, 2));
        assert_eq!(writers(&state), [None]);
        assert!(claim(&mut state, Some(2), 8).unwrap_err().contains("above 2"));
        assert_eq!(claim(&mut state, Some(40), 9), Ok(40));
        assert_eq!(claim(&mut state, None, 0), Ok(41));
        assert_eq!(claim(&mut state, None, 0), Ok(42));
    }

    #[test]
    fn other_records_under_a_used_sequence_are_not_taken_for_a_repeat() {
        let attempt = |sequence, fingerprint| Attempt {
            stamp: Some(Stamp { id: 5, epoch: 0, sequence }),
            count: 1,
            condition: Condition { fingerprint: Some(fingerprint), ..under(None) },
        };
        let mut state = State::default();
        for written in [attempt(0, 11), attempt(0, 22)] {
            assert_eq!(state.judge_attempt(written, 0), Verdict::New);
            let offset = state.add(written.stamp, 1, 10, 0);
            state.note(&written.note().unwrap(), offset..state.end);
        }
        assert_eq!(state.judge_attempt(attempt(0, 11), 0), Verdict::Repeat(Offset(0)));
        assert_eq!(state.judge_attempt(attempt(0, 22), 0), Verdict::Repeat(Offset(1)));
        assert_eq!(state.judge_attempt(attempt(1, 33), 0), Verdict::New);
        assert_eq!(state.judge_attempt(attempt(2, 33), 0), Verdict::OutOfSequence { expected: 1 });
    }
}
