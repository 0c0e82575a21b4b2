//! The coordinator of Kafka's transactions. No I/O, and time is an argument.
//!
//! A transactional id is hashed to a shard as a group's name is, and shares that shard's quorum
//! checks and entries.
//!
//! ```text
//! Empty -> Ongoing -> PrepareCommit -> CompleteCommit -> Ongoing ...
//!                  -> PrepareAbort  -> CompleteAbort
//!    a participant    EndTxn, a timeout    every participant
//!    is added         or a new producer    has its marker
//! ```
//!
//! Invariant: a participant is recorded before it may be written to, and an outcome before any
//! marker is sent. An id begins its next transaction only once every participant has the last
//! one's marker. Markers are safe to repeat, so a new leader simply sends them all again.

mod agenda;
mod ledger;
mod pointers;
#[cfg(test)]
mod tests;

use std::{collections::BTreeSet, time::Duration};

use asof_proto::{
    GroupId,
    v1::{Reason, Refusal},
};

pub(super) use self::{agenda::Agenda, ledger::Transactions};
use self::{
    agenda::{Due, Held},
    ledger::{Entry, PARTICIPANT_BYTES, RECORD_BYTES},
};
use super::{
    Caller,
    coordinator::{Coordinator, Moment},
    limits::{MAX_ID_BYTES, MAX_NAME_BYTES},
};
use crate::{
    call::{invalid, quoted},
    partition::not_open,
    wire::{
        EndTransaction, Participant, ProducerEpoch, TransactionAnswer, TransactionCall,
        TransactionChange, TransactionMarker, TransactionRecord, TransactionState as State,
        group_answer, group_change, transaction_call::Kind as Call,
        transaction_change::Kind as Change,
    },
};

/// Kafka's `transaction.max.timeout.ms`.
const MAX_TIMEOUT_MS: u32 = 15 * 60 * 1000;
/// Kafka's `transactional.id.expiration.ms`.
const EXPIRY: Duration = Duration::from_secs(7 * 24 * 60 * 60);
/// In a shard that is full, an id that has been idle this long makes room.
const EARLY_EXPIRY: Duration = Duration::from_secs(10 * 60);
/// The highest epoch that a producer is given, which leaves one for the marker that fences it.
const LAST_EPOCH: i32 = i16::MAX as i32 - 1;
/// How long the news that a transaction is complete waits for another change to share an entry.
const COMPLETION_DELAY: Duration = Duration::from_secs(1);

/// Who is speaking for a transaction.
#[derive(Clone, Copy)]
pub(crate) struct Transactor<'a> {
    pub id: &'a str,
    pub producer: ProducerEpoch,
    /// Whether it speaks transactions v2: a write adds its own participant, and each
    /// transaction has an epoch to itself.
    pub is_v2: bool,
}

/// A transactional id as it is described: its record, and its partitions by name.
pub(crate) struct Described {
    pub record: TransactionRecord,
    pub partitions: Vec<(String, u32)>,
}

/// A marker that is owed to some participants.
#[derive(Debug, PartialEq)]
pub(crate) struct MarkerOrder {
    pub id: String,
    pub marker: TransactionMarker,
    pub participants: Vec<GroupId>,
}

enum Step {
    Answer(TransactionAnswer),
    AnswerOnceMarked(TransactionAnswer),
    RepeatOnceMarked,
}

fn answer_with(record: &TransactionRecord) -> TransactionAnswer {
    TransactionAnswer { producer: record.producer, serial: record.serial, ..<_>::default() }
}

fn refused(refusal: Refusal) -> TransactionAnswer {
    TransactionAnswer { refusal: Some(refusal), ..<_>::default() }
}

fn fenced(record: &TransactionRecord, producer: Option<ProducerEpoch>) -> Refusal {
    let id = quoted(&record.id);
    let message = match record.is_timed_out && producer == record.previous {
        true => format!("the transaction of {id} was aborted after {} ms", record.timeout_ms),
        false => format!("the transactional id {id} has moved on to another epoch"),
    };
    Refusal::new(Reason::ProducerSealed, message)
}

fn unknown(id: &str) -> Refusal {
    let message =
        format!("the transactional id {} has expired, or has another producer", quoted(id));
    Refusal::new(Reason::UnknownTransactionalId, message)
}

/// Kafka's producers have ids below 2^62.
fn new_producer(moment: Moment) -> ProducerEpoch {
    ProducerEpoch { id: (moment.nonce as u64 >> 2).cast_signed(), epoch: 0 }
}

fn successor(moment: Moment, producer: ProducerEpoch) -> ProducerEpoch {
    match producer.epoch < LAST_EPOCH {
        true => ProducerEpoch { epoch: producer.epoch + 1, ..producer },
        false => new_producer(moment),
    }
}

impl Coordinator {
    /// Takes up the transactions that an earlier leader left.
    pub(super) fn resume_transactions(&mut self, moment: Moment) {
        for id in self.ledger.transactions.ids.keys().cloned().collect::<Vec<_>>() {
            self.await_next(moment, &id);
        }
    }

    pub(super) fn handle_transaction(&mut self, moment: Moment, to: Caller, call: TransactionCall) {
        let id = call.id.clone();
        let held = match self.step(moment, &call) {
            Ok(Step::Answer(answer)) => return self.answer_transaction(to, answer),
            Ok(Step::AnswerOnceMarked(answer)) => Held::Answer(answer),
            Ok(Step::RepeatOnceMarked) => Held::Call(call),
            Err(refusal) => return self.answer_transaction(to, refused(refusal)),
        };
        if let Some(held) = self.agenda.hold(moment.now, &id, to, held) {
            self.stop_holding(to, held);
        }
    }

    /// Serves the id whose time came first, if any has come.
    pub(super) fn handle_transaction_timeout(&mut self, moment: Moment) {
        let next = self.agenda.next().filter(|(at, _)| *at <= moment.now);
        let Some((_, id)) = next.cloned() else { return };
        match (self.agenda.due(&id), self.transaction(&id).map(|entry| entry.record.clone())) {
            (Some(Due::Abort(_)), Some(record)) => {
                tracing::info!(id = %quoted(&id), "aborting a transaction that has timed out");
                let record = TransactionRecord { is_timed_out: true, ..record };
                self.prepare(moment, record, EndTransaction::FENCE, true);
            }
            (Some(Due::Complete(_)), Some(_)) => self.complete(moment, &id),
            (Some(Due::Markers), Some(_)) => {
                for (to, held) in self.agenda.release(&id, Some(moment.now)) {
                    self.stop_holding(to, held);
                }
            }
            _ => self.forget_transaction(id),
        }
    }

    fn answer_transaction(&mut self, to: Caller, answer: TransactionAnswer) {
        self.work.answers.push((to, group_answer::Kind::Transaction(answer)));
    }

    /// An outcome is durable, so it can be told before its markers are written.
    fn stop_holding(&mut self, to: Caller, held: Held) {
        let answer = match held {
            Held::Answer(answer) => answer,
            Held::Call(_) => refused(Refusal::new(
                Reason::TransactionEnding,
                "the last transaction's markers are still being written; try again",
            )),
        };
        self.answer_transaction(to, answer);
    }

    fn step(&mut self, moment: Moment, call: &TransactionCall) -> Result<Step, Refusal> {
        let TransactionCall { id, producer, kind } = call;
        self.complete(moment, id);
        let answer = match kind.as_ref().ok_or_else(|| invalid("a request of a newer release"))? {
            &Call::Init(timeout_ms) => return self.init(moment, id, *producer, timeout_ms),
            Call::Add(added) => return self.enlist(moment, id, *producer, &added.participants),
            &Call::End(end) => return self.end(moment, id, *producer, end),
            &Call::Verify(participant) => {
                let Entry { record, participants } = self.owned(id, *producer)?;
                if record.state() != State::Ongoing || !participants.contains(&participant.into()) {
                    return Err(not_open());
                }
                answer_with(record)
            }
            Call::Describe(_) => {
                let records = self.transaction(id).map(Entry::whole).into_iter().collect();
                TransactionAnswer { records, ..<_>::default() }
            }
            Call::List(_) => TransactionAnswer { records: self.list(moment), ..<_>::default() },
            &Call::Marked(marker) => {
                self.handle_marked(moment, id, marker);
                TransactionAnswer::default()
            }
            Call::Commit(commit) => {
                let producer = producer.unwrap_or_default().id;
                let objection = self.commit_pending(moment, producer, commit)?.err();
                TransactionAnswer { objection, ..<_>::default() }
            }
            &Call::Marker(marker) => {
                self.end_pending(marker);
                TransactionAnswer::default()
            }
        };
        Ok(Step::Answer(answer))
    }

    fn transaction(&self, id: &str) -> Option<&Entry> {
        self.ledger.transactions.ids.get(id)
    }

    /// The id's entry, if `producer` holds it now.
    fn owned(&self, id: &str, producer: Option<ProducerEpoch>) -> Result<&Entry, Refusal> {
        let entry = self.transaction(id).ok_or_else(|| unknown(id))?;
        let record = &entry.record;
        let has_its_id = |it: Option<ProducerEpoch>| it.map(|it| it.id) == producer.map(|it| it.id);
        if producer == record.producer {
            Ok(entry)
        } else if has_its_id(record.producer) || has_its_id(record.previous) {
            Err(fenced(record, producer))
        } else {
            Err(unknown(id))
        }
    }

    /// Gives the id a new epoch, after aborting what the last one left open. A producer that
    /// states what it `had` is only recovering, and fences nobody who came after it.
    fn init(
        &mut self,
        moment: Moment,
        id: &str,
        had: Option<ProducerEpoch>,
        timeout_ms: u32,
    ) -> Result<Step, Refusal> {
        if !(1..=MAX_NAME_BYTES).contains(&id.len()) {
            return Err(invalid(format!("a transactional id has 1 to {MAX_NAME_BYTES} bytes")));
        } else if !(1..=MAX_TIMEOUT_MS).contains(&timeout_ms) {
            let message = format!("a transaction's timeout is from 1 to {MAX_TIMEOUT_MS} ms");
            return Err(Refusal::new(Reason::TransactionTimeout, message));
        }
        let mut record = match self.transaction(id).map(|entry| entry.record.clone()) {
            None => {
                self.make_room(moment, RECORD_BYTES + id.len(), id)?;
                let producer = Some(new_producer(moment));
                TransactionRecord { id: id.to_owned(), producer, ..<_>::default() }
            }
            Some(record) if had.is_some() && ![record.producer, record.previous].contains(&had) => {
                return Err(fenced(&record, had));
            }
            Some(record) if record.marker.is_some() => return Ok(Step::RepeatOnceMarked),
            // A repeat, or it has not heard of the epoch that its last transaction left it.
            Some(record) if had.is_some() && had == record.previous => match record.state() {
                State::Ongoing => return Ok(Step::Answer(answer_with(&record))),
                _ => record,
            },
            Some(record) if record.state() == State::Ongoing => {
                self.prepare(moment, record, EndTransaction::FENCE, had.is_some());
                return Ok(Step::RepeatOnceMarked);
            }
            Some(record) => {
                let producer = record.producer.map(|producer| successor(moment, producer));
                TransactionRecord { producer, previous: had, ..record }
            }
        };
        record.set_state(State::Empty);
        (record.timeout_ms, record.is_timed_out) = (timeout_ms, false);
        Ok(Step::Answer(self.advance(moment, record)))
    }

    /// Adds participants to the open transaction, or begins one with them.
    fn enlist(
        &mut self,
        moment: Moment,
        id: &str,
        producer: Option<ProducerEpoch>,
        wanted: &[Participant],
    ) -> Result<Step, Refusal> {
        let Entry { record, participants } = self.owned(id, producer)?;
        if record.marker.is_some() {
            return Ok(Step::RepeatOnceMarked);
        }
        let new = wanted.iter().map(|&it| GroupId::from(it));
        let new: BTreeSet<_> = new.filter(|it| !participants.contains(it)).collect();
        let participants = new.into_iter().map(Participant::from).collect();
        let mut record = TransactionRecord { participants, ..record.clone() };
        self.make_room(moment, PARTICIPANT_BYTES * record.participants.len(), id)?;
        if record.state() != State::Ongoing {
            record.set_state(State::Ongoing);
            record.serial += 1;
            (record.started_ms, record.is_timed_out) = (moment.wall_clock_ms, false);
            return Ok(Step::Answer(self.advance(moment, record)));
        }
        let answer = answer_with(&record);
        if !record.participants.is_empty() {
            self.change_transactions(Change::Put(record));
        }
        Ok(Step::Answer(answer))
    }

    fn end(
        &mut self,
        moment: Moment,
        id: &str,
        producer: Option<ProducerEpoch>,
        end: EndTransaction,
    ) -> Result<Step, Refusal> {
        let record = self.transaction(id).ok_or_else(|| unknown(id))?.record.clone();
        let outcome = match record.state() {
            State::Empty | State::Ongoing => None,
            State::PrepareCommit | State::CompleteCommit => Some(true),
            State::PrepareAbort | State::CompleteAbort => Some(false),
        };
        // With an epoch for each transaction, a repeat has the one before the current.
        let is_repeat = match end.is_last_of_epoch {
            true => outcome.is_some() && producer.is_some() && producer == record.previous,
            false => outcome.is_some() && producer == record.producer,
        };
        let conflict = |why: &str| Err(Refusal::new(Reason::TransactionState, why));
        if is_repeat {
            return match (outcome == Some(end.is_commit), record.marker) {
                (true, Some(_)) => Ok(Step::AnswerOnceMarked(answer_with(&record))),
                (true, None) => Ok(Step::Answer(answer_with(&record))),
                (false, _) if record.is_timed_out => Err(fenced(&record, producer)),
                (false, _) => conflict("the transaction has already ended the other way"),
            };
        }
        self.owned(id, producer)?;
        if record.marker.is_some() {
            Ok(Step::RepeatOnceMarked)
        } else if record.state() == State::Ongoing {
            Ok(Step::AnswerOnceMarked(self.prepare(moment, record, end, true)))
        } else if end.is_last_of_epoch && !end.is_commit {
            // A write that would have begun the transaction may still be on its way.
            let next = producer.map(|producer| successor(moment, producer));
            let mut record = TransactionRecord { producer: next, previous: producer, ..record };
            record.set_state(State::CompleteAbort);
            record.is_timed_out = false;
            Ok(Step::Answer(self.advance(moment, record)))
        } else {
            conflict("no transaction is open")
        }
    }

    /// Decides the open transaction. If that ends its epoch, the next one `is_inherited` by the
    /// same producer, or else belongs to another.
    fn prepare(
        &mut self,
        moment: Moment,
        mut record: TransactionRecord,
        EndTransaction { is_commit, is_last_of_epoch }: EndTransaction,
        is_inherited: bool,
    ) -> TransactionAnswer {
        let old = record.producer.unwrap_or_default();
        let (epoch, serial) = (old.epoch + i32::from(is_last_of_epoch), record.serial);
        record.marker = Some(TransactionMarker { producer: old.id, epoch, serial, is_commit });
        record.set_state(if is_commit { State::PrepareCommit } else { State::PrepareAbort });
        record.previous = (is_last_of_epoch && is_inherited).then_some(old);
        if is_last_of_epoch {
            record.producer = Some(successor(moment, old));
        }
        self.advance(moment, record)
    }

    fn handle_marked(&mut self, moment: Moment, id: &str, marker: TransactionMarker) {
        if self.transaction(id).is_none_or(|entry| entry.record.marker != Some(marker)) {
            return;
        }
        let released = self.agenda.release(id, None);
        self.agenda.set_due(id, Due::Complete(moment.now + COMPLETION_DELAY));
        for (to, held) in released {
            match held {
                Held::Answer(answer) => self.answer_transaction(to, answer),
                Held::Call(call) => self.handle_transaction(moment, to, call),
            }
        }
    }

    /// Records that the id's transaction is complete, if its markers have been written.
    fn complete(&mut self, moment: Moment, id: &str) {
        if matches!(self.agenda.due(id), Some(Due::Complete(_)))
            && let Some(mut record) = self.transaction(id).map(|entry| entry.record.clone())
        {
            let is_commit = record.marker.take().is_some_and(|marker| marker.is_commit);
            record.set_state(if is_commit { State::CompleteCommit } else { State::CompleteAbort });
            self.advance(moment, record);
        }
    }

    fn list(&mut self, moment: Moment) -> Vec<TransactionRecord> {
        let ending = self.ledger.transactions.ids.iter().filter(|it| it.1.record.marker.is_some());
        for id in ending.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.complete(moment, &id);
        }
        self.ledger.transactions.ids.values().map(|entry| entry.record.clone()).collect()
    }

    /// Records an id's next state.
    fn advance(&mut self, moment: Moment, mut record: TransactionRecord) -> TransactionAnswer {
        record.updated_ms = moment.wall_clock_ms;
        let (id, answer) = (record.id.clone(), answer_with(&record));
        self.change_transactions(Change::Put(record));
        self.await_next(moment, &id);
        answer
    }

    /// Sets in motion whatever takes the id out of its present state.
    fn await_next(&mut self, moment: Moment, id: &str) {
        let Some(Entry { record, participants }) = self.ledger.transactions.ids.get(id) else {
            return;
        };
        // Another leader's clock can shorten a wait, and never lengthen it.
        let passed_ms = moment.wall_clock_ms.saturating_sub(record.updated_ms).max(0);
        let passed = Duration::from_millis(passed_ms.unsigned_abs());
        let due = if let Some(marker) = record.marker {
            let participants = participants.iter().copied().collect();
            self.work.markers.push(MarkerOrder { id: id.to_owned(), marker, participants });
            Due::Markers
        } else if record.state() == State::Ongoing {
            let timeout = Duration::from_millis(record.timeout_ms.into());
            Due::Abort(moment.now + timeout.saturating_sub(passed))
        } else {
            Due::Expire(moment.now + EXPIRY.saturating_sub(passed))
        };
        self.agenda.set_due(id, due);
    }

    /// Sees to it that the ids can grow by `bytes` on behalf of `id`.
    fn make_room(&mut self, moment: Moment, bytes: usize, id: &str) -> Result<(), Refusal> {
        while bytes > 0 && self.ledger.transactions.id_bytes + bytes > MAX_ID_BYTES {
            let latest = moment.now + (EXPIRY - EARLY_EXPIRY);
            let idlest = self.agenda.idlest(id).filter(|(at, _)| *at <= latest);
            let Some((_, idle)) = idlest.cloned() else {
                let message = "the coordinator has no room for more transactional ids or their \
                               partitions, until some have been idle for 10 minutes";
                return Err(Refusal::new(Reason::TooManyTransactions, message));
            };
            self.forget_transaction(idle);
        }
        Ok(())
    }

    fn forget_transaction(&mut self, id: String) {
        self.agenda.remove(&id);
        self.change_transactions(Change::Forget(id));
    }

    fn change_transactions(&mut self, change: Change) {
        self.change("", group_change::Kind::Transaction(TransactionChange { kind: Some(change) }));
    }
}

impl EndTransaction {
    const FENCE: Self = Self { is_commit: false, is_last_of_epoch: true };
}
