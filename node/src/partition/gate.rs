//! Admission on a partition's leader.
//!
//! Invariant: a write enters the log only after a quorum has answered a question asked after
//! the write arrived, and only while its sender still waits. Plain Raft would let a leader
//! that has just lost its followers append anyway, and commit that when they return.
//!
//! One check serves everything that is waiting, which then shares an entry. Offsets are given
//! here, from the *tip*: the state that the partition will have once all that this leader has
//! proposed is applied.

use std::{collections::VecDeque, sync::Arc};

use asof_log::Term;
use asof_proto::v1::Refusal;
use asof_raft::{Host, NoQuorum, Replica};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{Ledger, Write, draft::Draft, state::State};
use crate::{
    call::{CallError, no_quorum, ticket::Ticket},
    wire::reply,
};

pub(super) enum Answer {
    Final(Result<reply::Kind, CallError>),
    /// An earlier attempt is in the log. It must be answered from committed state.
    Repeat,
    /// Its condition fails at this mark. It too must be answered from committed state.
    Unmet(u64),
}

pub(super) struct Waiting {
    pub write: Write,
    pub sender: Sender,
}

pub(super) struct Sender {
    pub ticket: Ticket<Answer>,
    /// The write's share of the node's memory. It is what bounds the gate's queue.
    pub _memory: OwnedSemaphorePermit,
}

impl Sender {
    pub(super) fn admit(self) -> Option<Self> {
        if self.ticket.admit() {
            return Some(self);
        }
        self.refuse(no_quorum(NoQuorum::Unconfirmed));
        None
    }

    pub(super) fn answer(self, answer: Answer) {
        self.ticket.answer(answer);
    }

    pub(super) fn refuse(self, refusal: Refusal) {
        self.answer(Answer::Final(Err(refusal.into())));
    }
}

pub(super) struct Gate {
    pub host: Host,
    pub replica: Replica,
    pub ledger: Arc<Ledger>,
    pub tip: Option<(Term, State)>,
}

impl Gate {
    pub(super) async fn run(mut self, mut queue: mpsc::UnboundedReceiver<Waiting>) {
        let mut arrived = Vec::new();
        while queue.recv_many(&mut arrived, usize::MAX).await > 0 {
            let mut waiting = VecDeque::from(std::mem::take(&mut arrived));
            if let Err(cause) = self.admit(&mut waiting).await {
                waiting.into_iter().for_each(|write| write.sender.refuse(no_quorum(cause)));
            }
        }
    }

    async fn admit(&mut self, waiting: &mut VecDeque<Waiting>) -> Result<(), NoQuorum> {
        let term = self.replica.leading().ok_or(NoQuorum::Unconfirmed)?;
        let mut tip = match self.tip.take() {
            Some((tip_term, tip)) if tip_term == term => tip,
            // Nothing but this gate proposes, so with the whole log applied, this is the tip.
            _ => self.replica.apply_whole_log().await.map(|()| self.ledger.state.lock().clone())?,
        };
        self.host.wait_for_disk().await;
        let has_records = waiting
            .iter()
            .any(|w| matches!(w.write, Write::Batch { .. } | Write::Fill(_) | Write::Compact(_)));
        let confirmed = self.replica.confirm(term, has_records).await;
        while confirmed.is_ok() && !waiting.is_empty() {
            if let Some(fold) = waiting.pop_front_if(|next| matches!(next.write, Write::Fold)) {
                match self.fold(term).await {
                    true => {
                        fold.sender.answer(Answer::Final(Ok(reply::Kind::Done(<_>::default()))))
                    }
                    false => fold.sender.refuse(no_quorum(NoQuorum::Unconfirmed)),
                }
                continue;
            }
            if let Some(roll) = waiting.pop_front_if(|next| matches!(next.write, Write::Roll)) {
                match self.replica.roll(term).await {
                    Ok(_) => {
                        roll.sender.answer(Answer::Final(Ok(reply::Kind::Compacted(tip.end.0))))
                    }
                    Err(cause) => roll.sender.refuse(no_quorum(cause)),
                }
                continue;
            }
            let Some(Draft { command, senders }) = self.draft(term, &mut tip, waiting) else {
                continue;
            };
            let proposal = match self.replica.propose(term, command).await {
                Ok(proposal) => proposal,
                Err(cause) => {
                    // The tip has passed an entry that is not in the log, so it is dropped.
                    senders.into_iter().for_each(|(sender, _)| sender.refuse(no_quorum(cause)));
                    return Err(cause);
                }
            };
            tokio::spawn(async move {
                let is_committed = proposal.committed().await.is_some();
                for (sender, answer) in senders {
                    let answer = match answer {
                        _ if !is_committed => Err(CallError::lost_quorum()),
                        reply::Kind::Refused(refusal) => Err(refusal.into()),
                        answer => Ok(answer),
                    };
                    sender.answer(Answer::Final(answer));
                }
            });
        }
        self.tip = Some((term, tip));
        confirmed
    }
}
