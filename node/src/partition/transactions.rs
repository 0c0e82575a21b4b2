//! A partition as a participant in Kafka's transactions. No I/O.
//!
//! Invariant: a transaction is open here only while its coordinator has yet to be told that this
//! partition has its marker, so none can hang. A marker ends no later transaction than its own,
//! however late it comes.
//!
//! The *last stable offset* is where the earliest open transaction began, or else the end.

use std::collections::BTreeMap;

use asof_log::{RecordSpan, Term};
use asof_proto::{
    Offset,
    batch::{Batch, BatchError, Marker},
    v1::{Reason, Refusal},
};
use asof_raft::Command;

use super::{
    Partition, Position, command,
    endings::{Endings, not_open},
    state::State,
};
use crate::{
    relay::{Debt, Progress},
    wire::{
        AbortIndex, AbortedTransaction, EndedTransaction, Enlistment, Note, OpenTransaction,
        PartitionTransactions, TransactionMarker, note,
    },
};

const MAX_OPEN: usize = 10_000;

/// What a reader sees of transactions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum View {
    /// Only the records of those that committed.
    #[default]
    Committed,
    /// Kafka's `read_committed`: those that have ended, and a list of the aborted ones.
    Stable,
    /// Kafka's `read_uncommitted`: every batch.
    Whole,
}

impl View {
    pub(crate) fn end(self, stable: Offset, high_watermark: Offset) -> Offset {
        if self == Self::Whole { high_watermark } else { stable }
    }

    pub(crate) fn end_of(self, position: &Position) -> Offset {
        self.end(position.stable, position.end)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Transactions {
    open: BTreeMap<i64, OpenTransaction>,
    /// The producer of each, by its first offset.
    by_first: BTreeMap<u64, i64>,
    pub endings: Endings,
    pub aborts: AbortIndex,
}

impl Transactions {
    /// Whether a new batch may be written, and its note if it opens a transaction.
    pub(super) fn judge(
        &self,
        batch: &Batch,
        word: Option<Enlistment>,
    ) -> Result<Option<note::Kind>, Refusal> {
        let Some(stamp) = batch.stamp() else { return Ok(None) };
        let (producer, epoch) = (stamp.id, i32::from(stamp.epoch));
        match (self.open.get(&producer), batch.is_transactional()) {
            (None, false) => Ok(None),
            (Some(_), false) => {
                let message = "the producer has an open transaction, and the batch is not in it";
                Err(Refusal::new(Reason::TransactionState, message))
            }
            (Some(open), true) => match word {
                Some(word) if word.serial == open.serial && epoch == open.epoch => Ok(None),
                Some(_) => Err(not_open()),
                None if epoch == open.epoch => Ok(None),
                None => self.endings.judge(producer, None).map(|_| None),
            },
            (None, true) if self.open.len() >= MAX_OPEN => {
                let message = format!("the partition has {MAX_OPEN} open transactions; try again");
                Err(Refusal::new(Reason::Busy, message))
            }
            (None, true) => {
                let serial = self.endings.judge(producer, word)?;
                let began = OpenTransaction { producer, epoch, serial, ..<_>::default() };
                Ok(Some(note::Kind::Began(began)))
            }
        }
    }

    pub(super) fn begin(&mut self, open: OpenTransaction) {
        self.by_first.insert(open.first, open.producer);
        self.open.insert(open.producer, open);
    }

    /// Takes in the marker at `offset`.
    pub(super) fn end(&mut self, ended: &EndedTransaction, offset: Offset) {
        let TransactionMarker { producer, serial, is_commit, .. } =
            ended.marker.unwrap_or_default();
        self.endings.add(producer, serial);
        let Some(OpenTransaction { first, .. }) = self.open.remove(&producer) else { return };
        self.by_first.remove(&first);
        if !is_commit {
            let aborted = AbortedTransaction { producer, first, last: offset.0 };
            self.aborts.add(aborted, ended.archive.as_ref());
        }
    }

    /// Whether no transaction has ever begun here.
    pub(super) fn is_unused(&self) -> bool {
        self.open.is_empty() && self.endings.count() == 0
    }

    fn earliest(&self) -> Option<&OpenTransaction> {
        self.open.get(self.by_first.first_key_value()?.1)
    }

    pub(super) fn save(&self) -> PartitionTransactions {
        PartitionTransactions {
            open: self.open.values().copied().collect(),
            endings: Some(self.endings.save()),
            aborts: Some(self.aborts.clone()),
        }
    }

    pub(super) fn restore(saved: PartitionTransactions) -> Self {
        let mut transactions = Self {
            endings: Endings::restore(saved.endings.unwrap_or_default()),
            aborts: saved.aborts.unwrap_or_default(),
            ..Self::default()
        };
        saved.open.into_iter().for_each(|open| transactions.begin(open));
        transactions
    }
}

impl State {
    pub(super) fn last_stable(&self) -> Offset {
        self.transactions.earliest().map_or(self.end, |open| Offset(open.first).max(self.start))
    }

    /// What the relay may deliver now: nothing from the last stable offset on.
    pub(super) fn stable_debt(&self) -> Debt {
        let debt = self.outbox.debt();
        let Some(open) = self.transactions.earliest() else { return debt };
        let position = debt.to.position.min(open.first);
        Debt { to: Progress { position, count: open.outputs_before }, ..debt }
    }

    /// The entry for a marker, with this state advanced past it. It takes an offset only if it
    /// ends a transaction. Otherwise it is a repeat, or the transaction wrote nothing here.
    pub(super) fn draft_marker(
        &mut self,
        marker: TransactionMarker,
        term: Term,
        time_ms: i64,
    ) -> Result<Command, BatchError> {
        let TransactionMarker { producer, serial, .. } = marker;
        let open = self.transactions.open.get(&producer).filter(|open| open.serial <= serial);
        let Some(&open) = open else {
            self.transactions.endings.add(producer, serial);
            self.finish(time_ms);
            return Ok(Command::new(command::unopened(time_ms, producer, serial).into(), None));
        };
        // An earlier transaction is still open only if a forced recovery lost its marker.
        let is_commit = marker.is_commit && open.serial == serial;
        let epoch = i16::try_from(marker.epoch).unwrap_or(i16::MAX);
        let batch = Marker { producer, epoch, is_commit }.into_batch(time_ms)?;
        let offset = self.add(batch.stamp(), 1, batch.bytes().len(), time_ms);
        let aborted = AbortedTransaction { producer, first: open.first, last: offset.0 };
        let ended = note::Kind::Ended(EndedTransaction {
            marker: Some(TransactionMarker { is_commit, ..marker }),
            archive: if is_commit { None } else { self.transactions.aborts.archive_with(aborted) },
        });
        self.note(&ended, offset..self.end);
        self.finish(time_ms);

        let mut body = command::begin_records(time_ms, batch.bytes().len());
        batch.write_stamped(&mut body, offset, i32::try_from(term.0).unwrap_or(i32::MAX));
        command::end_records(&mut body, vec![Note { batch: 0, kind: Some(ended) }]);
        let span = RecordSpan { first: offset, end: self.end, max_timestamp: time_ms };
        Ok(Command::new(body.into(), Some(span)))
    }
}

impl Partition {
    /// The producer's transaction, if this replica knows it to have begun and not to have ended.
    pub(crate) fn open_transaction(&self, producer: i64) -> Option<OpenTransaction> {
        self.ledger.state.lock().transactions.open.get(&producer).copied()
    }

    pub(crate) fn open_transactions(&self) -> Vec<OpenTransaction> {
        self.ledger.state.lock().transactions.open.values().copied().collect()
    }

    /// The mark for an [`Enlistment`] that is about to be asked for.
    pub(crate) fn endings(&self) -> u64 {
        self.ledger.state.lock().transactions.endings.count()
    }
}

#[cfg(test)]
mod tests {
    use asof_proto::batch::{BatchBuilder, Compression, Record, Stamp};

    use super::*;
    use crate::wire::PartitionCheckpoint;

    fn write(state: &mut State, id: i64, serial: Option<u64>) -> Result<u64, Reason> {
        let mut builder = BatchBuilder::new();
        builder.push(&Record::default());
        let stamp = Some(Stamp { id, epoch: 0, sequence: 0 });
        let batch = builder.finish(Compression::None, stamp).unwrap().in_transaction();
        let word = serial.map(|serial| Enlistment { serial, mark: 0 });
        let began = state.transactions.judge(&batch, word).map_err(|why| why.reason())?;
        let offset = state.add(stamp, 1, 10, 0);
        began.inspect(|began| state.note(began, offset..offset.plus(1)));
        Ok(offset.0)
    }

    /// The last stable offset and the end.
    fn mark(state: &mut State, producer: i64, serial: u64, is_commit: bool) -> (u64, u64) {
        let marker = TransactionMarker { producer, epoch: 0, serial, is_commit };
        state.draft_marker(marker, Term(1), 0).unwrap();
        (state.last_stable().0, state.end.0)
    }

    #[test]
    fn the_stable_offset_waits_for_the_earliest_transaction() {
        let mut state = State::default();
        assert_eq!(write(&mut state, 1, None), Err(Reason::TransactionUnchecked));
        assert_eq!(write(&mut state, 1, Some(1)), Ok(0));
        assert_eq!(write(&mut state, 2, Some(1)), Ok(1));
        assert_eq!(write(&mut state, 1, None), Ok(2));
        assert_eq!(mark(&mut state, 2, 1, false), (0, 4));
        assert_eq!(State::from(PartitionCheckpoint::from(&state)), state);
        assert_eq!(mark(&mut state, 1, 1, true), (5, 5));
        let aborted = AbortedTransaction { producer: 2, first: 1, last: 3 };
        assert_eq!(state.transactions.aborts.recent, [aborted]);
    }

    #[test]
    fn a_marker_that_overtakes_its_write_keeps_it_out() {
        let mut state = State::default();
        assert_eq!(mark(&mut state, 1, 1, false), (0, 0));
        assert_eq!(write(&mut state, 1, Some(1)), Err(Reason::TransactionState));
        assert_eq!(write(&mut state, 1, Some(2)), Ok(0));
    }

    #[test]
    fn a_late_marker_leaves_the_next_transaction_open() {
        let mut state = State::default();
        assert_eq!(write(&mut state, 1, Some(1)), Ok(0));
        assert_eq!(mark(&mut state, 1, 1, true), (2, 2));
        assert_eq!(write(&mut state, 1, Some(2)), Ok(2));
        assert_eq!(mark(&mut state, 1, 1, true), (2, 3));
        assert_eq!(write(&mut state, 1, Some(1)), Err(Reason::TransactionState));
    }

    #[test]
    fn the_relay_is_owed_nothing_that_is_unstable() {
        let mut state = State::default();
        for (producer, offset) in [(1, 0), (2, 1)] {
            assert_eq!(write(&mut state, producer, Some(1)), Ok(offset));
            state.note(&note::Kind::Intent(<_>::default()), Offset(offset)..Offset(offset + 1));
        }
        assert_eq!(state.stable_debt().outputs(), 0);
        mark(&mut state, 1, 1, true);
        assert_eq!(state.stable_debt().outputs(), 1);
        mark(&mut state, 2, 1, false);
        assert_eq!(state.stable_debt().outputs(), 2);
    }

    #[test]
    fn open_transactions_stop_at_the_documented_limit() {
        let mut state = State::default();
        let most = crate::documented("Open transactions in a partition") as i64;
        assert!((1..=most).all(|id| write(&mut state, id, Some(1)).is_ok()));
        assert_eq!(write(&mut state, most + 1, Some(1)), Err(Reason::Busy));
        mark(&mut state, 1, 1, true);
        assert!(write(&mut state, most + 1, Some(1)).is_ok());
    }
}
