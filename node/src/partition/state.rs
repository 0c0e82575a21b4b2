//! What a partition knows besides its records: its end, its recent producers, and its part in the
//! relay. No I/O.
//!
//! The table of producers is bounded, so it forgets. To tell a new producer from a forgotten
//! one without trusting any clock, it counts commands: that count is the *mark*. A batch
//! that was first sent after its sender saw mark `m` can only be in a command after `m`. So
//! if nothing after `m` has been forgotten, an unknown producer has never written here.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use asof_proto::{
    Offset,
    batch::{Stamp, next_sequence},
    limits::PRODUCER_WINDOW,
    v1::{SettleResponse, SettledBatch},
};

use super::condition::Attempt;
use super::transactions::Transactions;
use crate::wire::OpenTransaction;
use crate::{
    relay::Inbox,
    wire::{
        BatchRecord, Claim, Compacted, Met, Outbox, PartitionCheckpoint, ProducerRecord, Sizes,
        note,
    },
};

/// Lower ids are those of Kafka's producers, which know nothing of marks.
const FIRST_NATIVE_PRODUCER: i64 = 1 << 62;
/// In place of a mark: the node that took this Kafka batch knows of no earlier one that failed.
/// So an unknown producer's earlier batches went to a topic that has since been made anew.
pub(crate) const NOTHING_MISSING: u64 = u64::MAX;

const MAX_PRODUCERS: usize = 10_000;
/// This many are kept however long they have been idle, which also limits the harm of a
/// leader whose clock jumps ahead.
const MIN_PRODUCERS: usize = 256;
const PRODUCER_EXPIRY_MS: i64 = 24 * 60 * 60 * 1000;

/// What is to become of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    New,
    /// It is in the log already, at this offset.
    Repeat(Offset),
    OutOfSequence {
        expected: i32,
    },
    Sealed,
    Forgotten,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct State {
    pub start: Offset,
    pub end: Offset,
    pub sizes: Sizes,
    /// How many commands have been applied.
    pub mark: u64,
    /// The earliest revision of the topic that a write or a trim may have been decided under.
    pub revision: u64,
    pub outbox: Outbox,
    pub inbox: Inbox,
    pub compacted: Compacted,
    pub transactions: Transactions,
    pub claim: Claim,
    /// The latest command whose producer has been forgotten.
    forgotten_through: u64,
    producers: BTreeMap<i64, ProducerRecord>,
    /// Each producer's `last_mark` and id.
    by_age: BTreeSet<(u64, i64)>,
}

impl State {
    pub(super) fn judge(&self, stamp: Option<Stamp>, count: u32, mark: u64) -> Verdict {
        let Some(stamp) = stamp else { return Verdict::New };
        let epoch = i32::from(stamp.epoch);
        let expected = match self.producers.get(&stamp.id) {
            // As in Kafka, one that may have been forgotten carries on from where it is.
            None if stamp.id < FIRST_NATIVE_PRODUCER
                && (self.forgotten_through > 0 || mark == NOTHING_MISSING) =>
            {
                stamp.sequence
            }
            None if mark < self.forgotten_through => return Verdict::Forgotten,
            None => 0,
            Some(known) if known.epoch > epoch => return Verdict::Sealed,
            Some(known) if known.epoch < epoch => 0,
            Some(known) => {
                let is_same = |b: &&BatchRecord| (b.sequence, b.count) == (stamp.sequence, count);
                if let Some(batch) = known.recent.iter().find(is_same) {
                    return Verdict::Repeat(Offset(batch.offset));
                } else if known.sealed {
                    return Verdict::Sealed;
                }
                known.recent.last().map_or(0, |last| next_sequence(last.sequence, last.count))
            }
        };
        if stamp.sequence == expected { Verdict::New } else { Verdict::OutOfSequence { expected } }
    }

    /// Like [`Self::judge`], but a batch with a fingerprint repeats only one that had the same.
    /// KafkaJS gives the sequence of a batch that it has given up on to the next, and that one's
    /// sender must not be told that its condition held.
    pub(super) fn judge_attempt(&self, attempt: Attempt, mark: u64) -> Verdict {
        let Attempt { stamp, count, condition } = attempt;
        if condition.fingerprint.is_some()
            && let Some(stamp) = stamp
            && let Some(known) = self.producers.get(&stamp.id)
            && known.epoch == i32::from(stamp.epoch)
        {
            let namesakes = || known.recent.iter().filter(|batch| batch.sequence == stamp.sequence);
            if let Some(same) = namesakes().find(|it| it.fingerprint == condition.fingerprint) {
                return Verdict::Repeat(Offset(same.offset));
            } else if namesakes().next().is_some() {
                return if known.sealed { Verdict::Sealed } else { Verdict::New };
            }
        }
        self.judge(stamp, count, mark)
    }

    pub(super) fn producers(&self) -> Vec<ProducerRecord> {
        self.producers.values().cloned().collect()
    }

    /// Adds a batch of the current command, and returns its offset.
    pub(super) fn add(
        &mut self,
        stamp: Option<Stamp>,
        count: u32,
        bytes: usize,
        time_ms: i64,
    ) -> Offset {
        let offset = self.end;
        self.sizes.add(offset, bytes);
        self.end = offset.plus(count);
        if let Some(stamp) = stamp {
            let recent = &mut self.touch(stamp.id, stamp.epoch, time_ms).recent;
            // A marker has no sequence.
            if stamp.sequence < 0 {
                return offset;
            }
            if recent.len() == PRODUCER_WINDOW {
                recent.remove(0);
            }
            let (sequence, offset) = (stamp.sequence, offset.0);
            recent.push(BatchRecord { sequence, count, offset, fingerprint: None });
        }
        offset
    }

    /// Takes note of what committed with the batch at `offsets`.
    pub(super) fn note(&mut self, note: &note::Kind, offsets: Range<Offset>) {
        if let Some(to) = note.intent() {
            self.outbox.add(to.topic, to.partition, offsets.start.0..offsets.end.0);
        }
        if let note::Kind::Receipt(receipt) = note {
            self.inbox.add(receipt, offsets.start.0);
        }
        if let &note::Kind::Began(began) = note {
            let (first, outputs_before) = (offsets.start.0, self.outbox.count);
            self.transactions.begin(OpenTransaction { first, outputs_before, ..began });
        } else if let note::Kind::Ended(ended) = note {
            self.transactions.end(ended, offsets.start);
        }
        if let &note::Kind::Met(Met { taken, producer, fingerprint }) = note {
            if let Some(number) = taken {
                self.claim = Claim { number, held: true, request_id: 0 };
            }
            let producer = producer.and_then(|id| self.producers.get_mut(&id));
            let mut recent = producer.into_iter().flat_map(|producer| &mut producer.recent);
            if let Some(batch) = recent.find(|batch| batch.offset == offsets.start.0) {
                batch.fingerprint = fingerprint;
            }
        }
    }

    /// The furthest that the start may move: what the relay still owes is kept.
    pub(super) fn trim_limit(&self) -> Offset {
        self.outbox.held_from().map_or(self.end, Offset)
    }

    /// Seals a producer in the current command, and says what it committed after `mark`.
    pub(super) fn seal(&mut self, id: i64, epoch: i16, mark: u64, time_ms: i64) -> SettleResponse {
        let current = self.mark + 1;
        let producer = self.touch(id, epoch, time_ms);
        if producer.epoch > i32::from(epoch) {
            return SettleResponse { committed: Vec::new(), too_late: true, mark: current };
        }
        producer.sealed = true;
        let settled =
            |&BatchRecord { sequence, count, offset, .. }| SettledBatch { sequence, count, offset };
        SettleResponse {
            committed: producer.recent.iter().map(settled).collect(),
            too_late: mark < producer.blind_through,
            mark: current,
        }
    }

    /// Moves the start in the current command, and returns it. It never moves back.
    pub(super) fn trim(&mut self, before: Offset) -> Offset {
        self.start = self.start.max(before.min(self.trim_limit()));
        self.release();
        self.start
    }

    /// Ends the current command.
    pub(super) fn finish(&mut self, time_ms: i64) {
        self.mark += 1;
        while self.producers.len() > MIN_PRODUCERS
            && let Some(&(last_mark, id)) = self.by_age.first()
        {
            let is_fresh =
                |p: &ProducerRecord| time_ms.saturating_sub(p.last_time_ms) < PRODUCER_EXPIRY_MS;
            if self.producers.len() <= MAX_PRODUCERS
                && self.producers.get(&id).is_some_and(is_fresh)
            {
                break;
            }
            self.by_age.pop_first();
            self.producers.remove(&id);
            self.forgotten_through = last_mark;
        }
    }

    fn touch(&mut self, id: i64, epoch: i16, time_ms: i64) -> &mut ProducerRecord {
        let (epoch, blind_through) = (i32::from(epoch), self.forgotten_through);
        let fresh = || ProducerRecord { id, epoch, blind_through, ..ProducerRecord::default() };
        let producer = self.producers.entry(id).or_insert_with(fresh);
        self.by_age.remove(&(producer.last_mark, id));
        if producer.epoch < epoch {
            *producer = ProducerRecord { blind_through: producer.blind_through, ..fresh() };
        }
        (producer.last_mark, producer.last_time_ms) = (self.mark + 1, time_ms);
        self.by_age.insert((producer.last_mark, id));
        producer
    }
}

impl From<&State> for PartitionCheckpoint {
    fn from(state: &State) -> Self {
        Self {
            start: state.start.0,
            end: state.end.0,
            sizes: Some(state.sizes.clone()),
            mark: state.mark,
            forgotten_through: state.forgotten_through,
            producers: state.producers.values().cloned().collect(),
            revision: state.revision,
            outbox: Some(state.outbox.clone()),
            inbox: state.inbox.save(),
            compacted: (state.compacted.point > 0).then(|| state.compacted.clone()),
            transactions: Some(state.transactions.save()),
            claim: Some(state.claim),
        }
    }
}

impl From<PartitionCheckpoint> for State {
    fn from(saved: PartitionCheckpoint) -> Self {
        Self {
            start: Offset(saved.start),
            end: Offset(saved.end),
            sizes: saved.sizes.unwrap_or_default(),
            mark: saved.mark,
            revision: saved.revision,
            outbox: saved.outbox.unwrap_or_default(),
            compacted: saved.compacted.unwrap_or_default(),
            inbox: Inbox::restore(&saved.inbox),
            transactions: Transactions::restore(saved.transactions.unwrap_or_default()),
            claim: saved.claim.unwrap_or_default(),
            forgotten_through: saved.forgotten_through,
            by_age: saved.producers.iter().map(|p| (p.last_mark, p.id)).collect(),
            producers: saved.producers.into_iter().map(|p| (p.id, p)).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stamp(id: i64, sequence: i32) -> Option<Stamp> {
        Some(Stamp { id: FIRST_NATIVE_PRODUCER + id, epoch: 0, sequence })
    }

    fn write(state: &mut State, id: i64, sequence: i32, count: u32, time_ms: i64) -> Offset {
        assert_eq!(state.judge(stamp(id, sequence), count, state.mark), Verdict::New);
        let offset = state.add(stamp(id, sequence), count, 10, time_ms);
        state.finish(time_ms);
        offset
    }

    #[test]
    fn every_batch_of_the_window_is_answered_with_its_first_offset() {
        let mut state = State::default();
        write(&mut state, 9, 0, 5, 0);
        let offsets: Vec<_> = (0..8).map(|n| write(&mut state, 1, n * 2, 2, 0)).collect();
        for (n, offset) in (0..).zip(offsets) {
            assert_eq!(state.judge(stamp(1, n * 2), 2, 0), Verdict::Repeat(offset));
        }
        assert_eq!(state.end, Offset(21));
    }

    #[test]
    fn a_batch_cannot_overtake_its_predecessor() {
        let mut state = State::default();
        assert_eq!(state.judge(stamp(1, 3), 1, 0), Verdict::OutOfSequence { expected: 0 });
        write(&mut state, 1, 0, 3, 0);
        assert_eq!(state.judge(stamp(1, 4), 1, 0), Verdict::OutOfSequence { expected: 3 });
    }

    #[test]
    fn a_seal_reports_what_committed_and_stops_the_rest() {
        let mut state = State::default();
        write(&mut state, 1, 0, 2, 0);
        let settled = state.seal(FIRST_NATIVE_PRODUCER + 1, 0, 0, 0);
        assert_eq!(settled.committed, [SettledBatch { sequence: 0, count: 2, offset: 0 }]);
        assert_eq!(state.judge(stamp(1, 2), 1, 0), Verdict::Sealed);
        assert!(state.seal(FIRST_NATIVE_PRODUCER + 2, 0, 0, 0).committed.is_empty());
        assert_eq!(state.judge(stamp(2, 0), 1, 0), Verdict::Sealed, "a first batch that is late");
    }

    #[test]
    fn a_forgotten_producer_is_never_taken_for_a_new_one() {
        let mut state = State::default();
        for id in 0..=MAX_PRODUCERS as i64 {
            write(&mut state, id, 0, 1, 0);
        }
        assert_eq!(state.producers.len(), MAX_PRODUCERS);
        assert_eq!(state.judge(stamp(0, 0), 1, 0), Verdict::Forgotten);
        assert_eq!(state.judge(stamp(1 << 40, 0), 1, state.mark), Verdict::New);
        for _repeat in 0..2 {
            assert!(state.seal(FIRST_NATIVE_PRODUCER, 0, 0, 0).too_late);
            state.finish(0);
        }
    }

    #[test]
    fn a_kafka_producer_may_start_anywhere_only_once_producers_have_been_forgotten() {
        let mut state = State::default();
        let seventh = Some(Stamp { id: 5, epoch: 0, sequence: 7 });
        assert_eq!(state.judge(seventh, 1, 0), Verdict::OutOfSequence { expected: 0 });
        for id in 0..300 {
            write(&mut state, id, 0, 1, id * PRODUCER_EXPIRY_MS);
        }
        assert_eq!(state.judge(seventh, 1, 0), Verdict::New);
    }

    #[test]
    fn a_trim_keeps_its_producers_and_never_moves_back_or_past_the_end() {
        let mut state = State::default();
        write(&mut state, 1, 0, 5, 0);
        assert_eq!(state.trim(Offset(9)), Offset(5));
        assert_eq!(state.trim(Offset(2)), Offset(5));
        assert_eq!(state.judge(stamp(1, 0), 5, 0), Verdict::Repeat(Offset(0)));
    }

    #[test]
    fn a_trim_stops_at_what_is_owed_and_a_checkpoint_keeps_the_debt() {
        let mut state = State { revision: 3, ..State::default() };
        write(&mut state, 1, 0, 9, 0);
        state.note(&note::Kind::Intent(<_>::default()), Offset(4)..Offset(6));
        state.note(&note::Kind::Receipt(<_>::default()), Offset(6)..Offset(9));
        assert_eq!(state.trim(Offset(9)), Offset(4));
        assert_eq!(State::from(PartitionCheckpoint::from(&state)), state);
        state.outbox.settle(state.outbox.debt().to);
        assert_eq!(state.trim(Offset(9)), Offset(9));
    }

    #[test]
    fn idle_producers_expire_but_the_newest_are_kept() {
        let mut state = State::default();
        for id in 0..300 {
            write(&mut state, id, 0, 1, 0);
        }
        write(&mut state, 300, 0, 1, PRODUCER_EXPIRY_MS - 1);
        assert_eq!(state.producers.len(), 301);
        write(&mut state, 300, 1, 1, PRODUCER_EXPIRY_MS);
        assert_eq!(state.producers.len(), MIN_PRODUCERS);
        assert_eq!(state.judge(stamp(299, 0), 1, 0), Verdict::Repeat(Offset(299)));
        assert_eq!(State::from(PartitionCheckpoint::from(&state)), state);
    }
}
