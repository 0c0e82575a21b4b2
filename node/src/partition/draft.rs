//! Turning the writes that wait at the gate into entries.
//!
//! Invariant: the tip advances by exactly what applying the entry will do to the state.

use std::collections::VecDeque;

use asof_log::{LogIndex, RecordSpan, Term};
use asof_proto::{
    Offset,
    v1::{Committed, Reason, Refusal},
};
use asof_raft::{Bug, Command};

use super::{
    Compact, Write, command,
    condition::Attempt,
    gate::{Answer, Gate, Sender, Waiting},
    state::{State, Verdict},
};
use crate::wire::{Condition, Note, note, reply};

/// An entry takes no more batches once it is this large.
const ENTRY_BYTES: usize = 2 << 20;

/// An entry, and what each of its senders is to be told when it commits.
pub(super) struct Draft {
    pub command: Command,
    pub senders: Vec<(Sender, reply::Kind)>,
}

impl Gate {
    /// Takes one entry's worth of writes from the front, and advances the tip past them.
    pub(super) fn draft(
        &self,
        term: Term,
        tip: &mut State,
        waiting: &mut VecDeque<Waiting>,
    ) -> Option<Draft> {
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
