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

use asof_log::{LogIndex, RecordSpan, Term};
use asof_proto::{
    Offset,
    batch::Batch,
    v1::{Committed, Reason, Refusal},
};
use asof_raft::{Bug, Command, Host, NoQuorum, Replica};
use tokio::sync::{OwnedSemaphorePermit, mpsc};

use super::{
    Compact, Fill, Ledger, command,
    condition::Attempt,
    state::{State, Verdict},
};
use crate::{
    call::{CallError, no_quorum, ticket::Ticket},
    relay::Progress,
    wire::{ClaimChange, Condition, Enlistment, Note, TransactionMarker, note, reply},
};

/// An entry takes no more batches once it is this large.
const ENTRY_BYTES: usize = 2 << 20;

pub(crate) enum Write {
    /// A validated batch.
    Batch {
        batch: Batch,
        max_timestamp: i64,
        mark: u64,
        /// The revision of the topic under which it was validated.
        revision: u64,
        note: Option<Box<note::Kind>>,
        /// For a batch that may open its transaction here.
        enlistment: Option<Enlistment>,
        condition: Option<Box<Condition>>,
    },
    Claim(ClaimChange),
    Seal {
        producer: i64,
        epoch: i16,
        mark: u64,
    },
    Trim {
        before: Offset,
        revision: u64,
    },
    /// The relay has got this far.
    Delivered(Progress),
    /// Refuse, from now on, what was decided under an earlier revision of the topic.
    Fence {
        revision: u64,
    },
    /// Put records back at their old offsets.
    Fill(Fill),
    /// End a transaction.
    Marker(TransactionMarker),
    /// Drop the log before the start.
    Fold,
    /// Start a segment on every replica, and say where the partition then ends.
    Roll,
    Compact(Compact),
}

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
    fn admit(self) -> Option<Self> {
        if self.ticket.admit() {
            return Some(self);
        }
        self.refuse(no_quorum(NoQuorum::Unconfirmed));
        None
    }

    fn answer(self, answer: Answer) {
        self.ticket.answer(answer);
    }

    fn refuse(self, refusal: Refusal) {
        self.answer(Answer::Final(Err(refusal.into())));
    }
}

/// An entry, and what each of its senders is to be told when it commits.
struct Draft {
    command: Command,
    senders: Vec<(Sender, reply::Kind)>,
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

    /// Takes one entry's worth of writes from the front, and advances the tip past them.
    fn draft(&self, term: Term, tip: &mut State, waiting: &mut VecDeque<Waiting>) -> Option<Draft> {
        let time_ms = self.host.env().wall_clock_ms();

        if let Some(alone) = waiting.pop_front_if(|next| !matches!(next.write, Write::Batch { .. }))
        {
            let sender = alone.sender.admit()?;
            let (body, answer) = match alone.write {
                Write::Seal { producer, epoch, mark } => (
                    command::seal(time_ms, producer, epoch),
                    reply::Kind::Settled(tip.seal(producer, epoch, mark, time_ms)),
                ),
                Write::Trim { before, revision } => {
                    if let Err(refusal) = check_trim(tip, before, revision) {
                        sender.refuse(refusal);
                        return None;
                    }
                    (command::trim(time_ms, before), reply::Kind::Trimmed(tip.trim(before).0))
                }
                Write::Claim(change) => {
                    // One that is refused makes an entry too, so its answer is a committed one.
                    let answer = tip.change_claim(change);
                    let answer = answer.map_or_else(reply::Kind::Refused, reply::Kind::Claimed);
                    (command::claim(time_ms, tip.claim), answer)
                }
                Write::Delivered(to) => {
                    tip.outbox.settle(to);
                    (command::delivered(time_ms, to), reply::Kind::Done(<_>::default()))
                }
                Write::Fence { revision } => {
                    tip.revision = tip.revision.max(revision);
                    (command::fence(time_ms, revision), reply::Kind::Done(<_>::default()))
                }
                Write::Fill(fill) if fill.revision < tip.revision => {
                    sender.refuse(outdated());
                    return None;
                }
                Write::Fill(fill) => {
                    let command = fill.draft(tip, term, time_ms);
                    let senders = vec![(sender, reply::Kind::Filled(tip.end.0))];
                    return Some(Draft { command, senders });
                }
                Write::Marker(marker) => {
                    let command = tip.draft_marker(marker, term, time_ms).ok()?;
                    let senders = vec![(sender, reply::Kind::Done(<_>::default()))];
                    return Some(Draft { command, senders });
                }
                Write::Compact(it) if it.term != term || it.revision < tip.revision => {
                    sender.refuse(outdated());
                    return None;
                }
                Write::Compact(Compact { step, .. }) => {
                    // Nothing is read by way of the tip, so any rising number will do for an index.
                    tip.compact(&step, LogIndex(tip.mark), time_ms);
                    (command::compact(time_ms, &step), reply::Kind::Done(<_>::default()))
                }
                Write::Batch { .. } | Write::Fold | Write::Roll => return None,
            };
            tip.finish(time_ms);
            let command = Command::new(body.into(), None);
            return Some(Draft { command, senders: vec![(sender, answer)] });
        }

        let (mut count, mut bytes) = (0, 0);
        while bytes < ENTRY_BYTES
            && let Some(Waiting { write: Write::Batch { batch, .. }, .. }) = waiting.get(count)
        {
            (count, bytes) = (count + 1, bytes + batch.bytes().len());
        }
        let mut body = command::begin_records(time_ms, bytes);
        let mut span = RecordSpan { first: tip.end, end: tip.end, max_timestamp: i64::MIN };
        let (mut senders, mut notes) = (Vec::with_capacity(count), Vec::new());
        for Waiting { write, sender } in waiting.drain(..count) {
            let (
                Write::Batch {
                    batch,
                    max_timestamp,
                    mark,
                    revision,
                    enlistment,
                    mut note,
                    condition,
                },
                Some(sender),
            ) = (write, sender.admit())
            else {
                continue;
            };
            if revision < tip.revision {
                sender.refuse(outdated());
                continue;
            }
            // A source keeps to one partition of a topic, so that its order is kept.
            if let Some(to) = note.as_deref_mut().and_then(note::Kind::intent_mut) {
                to.partition = tip.outbox.partition_in(to.topic).unwrap_or(to.partition);
            }
            if let Some(note::Kind::Receipt(receipt)) = note.as_deref()
                && !tip.inbox.accepts(receipt)
                && !Bug::DeliverTwice.is_planted(self.host.env())
            {
                // From committed state: the courier will pass over what it is told of.
                let reached = self.ledger.state.lock().inbox.reached(receipt);
                sender.answer(Answer::Final(Ok(reply::Kind::Reached(reached))));
                continue;
            }
            let condition = condition.map_or_else(Condition::default, |condition| *condition);
            let attempt = Attempt { stamp: batch.stamp(), count: batch.count(), condition };
            let verdict = match Bug::NoDeduplication.is_planted(self.host.env()) {
                true => Verdict::New,
                false => tip.judge_attempt(attempt, mark),
            };
            if verdict != Verdict::New {
                sender.answer(turn_away(verdict, self.ledger.position.borrow().mark));
                continue;
            }
            // What was admitted elsewhere cannot be taken back: deliveries.
            let is_owed = matches!(note.as_deref(), Some(note::Kind::Receipt(_)));
            if !is_owed && tip.unmet(condition).is_some_and(|unmet| !self.overlooks(&unmet)) {
                sender.answer(Answer::Unmet(tip.mark + u64::from(!senders.is_empty())));
                continue;
            }
            let began = match tip.transactions.judge(&batch, enlistment) {
                Ok(began) => began,
                Err(refusal) => {
                    // From committed state: the tip's endings may never commit.
                    let endings = || self.ledger.state.lock().transactions.endings.count();
                    sender.refuse(Refusal { mark: refusal.mark.map(|_| endings()), ..refusal });
                    continue;
                }
            };
            let offset = tip.add(batch.stamp(), batch.count(), batch.bytes().len(), time_ms);
            // A transaction's note comes before the intent that it holds back.
            for kind in began.into_iter().chain(note.map(|kind| *kind)).chain(attempt.note()) {
                tip.note(&kind, offset..tip.end);
                notes.push(Note { batch: senders.len() as u32, kind: Some(kind) });
            }
            batch.write_stamped(&mut body, offset, i32::try_from(term.0).unwrap_or(i32::MAX));
            (span.end, span.max_timestamp) = (tip.end, span.max_timestamp.max(max_timestamp));
            let committed = Committed {
                offset: offset.0,
                count: batch.count(),
                mark: tip.mark + 1,
                append_time: None,
            };
            senders.push((sender, reply::Kind::Committed(committed)));
        }
        if senders.is_empty() {
            return None;
        }
        tip.finish(time_ms);
        command::end_records(&mut body, notes);
        Some(Draft { command: Command::new(body.into(), Some(span)), senders })
    }

    fn overlooks(&self, unmet: &Refusal) -> bool {
        let is_fenced = unmet.reason() == Reason::WriterFenced;
        let bug = if is_fenced { Bug::IgnoreClaim } else { Bug::IgnoreExpectedOffset };
        bug.is_planted(self.host.env())
    }
}

fn outdated() -> Refusal {
    Refusal::new(Reason::Busy, "the topic's settings changed meanwhile; try again")
}

fn check_trim(tip: &State, before: Offset, revision: u64) -> Result<(), Refusal> {
    let limit = tip.trim_limit();
    if revision < tip.revision {
        Err(outdated())
    } else if before.min(tip.end) > limit {
        let message = format!(
            "the records from offset {limit} on are kept until {} of them have been relayed; try \
             again when `asof topic describe` shows no lag",
            tip.outbox.owed()
        );
        Err(Refusal::new(Reason::Undelivered, message))
    } else {
        Ok(())
    }
}

fn turn_away(verdict: Verdict, committed_mark: u64) -> Answer {
    let refusal = match verdict {
        Verdict::New | Verdict::Repeat(_) => return Answer::Repeat,
        Verdict::OutOfSequence { expected } => Refusal::new(
            Reason::OutOfSequence,
            format!("the producer's next batch must have sequence {expected}"),
        ),
        Verdict::Sealed => {
            Refusal::new(Reason::ProducerSealed, "the producer was settled, or has a newer epoch")
        }
        Verdict::Forgotten => Refusal {
            mark: Some(committed_mark),
            ..Refusal::new(
                Reason::ProducerForgotten,
                "the partition may have forgotten the producer",
            )
        },
    };
    Answer::Final(Err(refusal.into()))
}
