//! One partition's part of a history, indexed for the checkers.
//!
//! Invariant: nothing here judges. Where the history contradicts itself, every
//! claim is kept in `claims`, and the maps hold the earliest.

use std::{collections::BTreeMap, ops::RangeInclusive};

use super::{Anomaly, Finding, Verdict};
use crate::history::{Call, Event, History, OpId, Operation, Reply, Seen, Step, Value};

/// A statement, by an acknowledgement, a settlement or a read, that an offset holds a value.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub offset: u64,
    pub value: Value,
    pub by: OpId,
    pub read: bool,
}

/// An append.
pub struct Batch<'a> {
    pub op: Operation<'a>,
    pub values: &'a [Value],
    /// The settlement that told its fate, and the offset if it committed.
    pub settled: Option<(Operation<'a>, Option<u64>)>,
}

impl<'a> Batch<'a> {
    /// Where its sender was told that it is, and by which operation.
    pub fn acknowledged(&self) -> Option<(Operation<'a>, u64)> {
        match (self.op.reply(), self.settled) {
            (Some(&Reply::Appended { offset, .. }), _) => Some((self.op, offset)),
            (_, Some((settle, Some(offset)))) => Some((settle, offset)),
            _ => None,
        }
    }
}

pub struct Facts<'a> {
    history: &'a History,
    partition: u32,
    /// In the order invoked.
    pub operations: Vec<Operation<'a>>,
    /// In the order invoked.
    pub batches: Vec<Batch<'a>>,
    pub claims: Vec<Claim>,
    /// The first claim about each value.
    pub placed: BTreeMap<Value, Claim>,
    /// The first reading of each value.
    pub read: BTreeMap<Value, Claim>,
}

impl<'a> Facts<'a> {
    pub fn gather(history: &'a History, all: &[Operation<'a>], partition: u32) -> Self {
        let operations: Vec<_> =
            all.iter().filter(|op| op.actor.partition == Some(partition)).copied().collect();

        let mut fates = BTreeMap::new();
        for &op in &operations {
            if let Some(Reply::Settled { fates: told }) = op.reply() {
                fates.extend(told.iter().map(|fate| (fate.append, (op, fate.offset))));
            }
        }

        let (mut batches, mut claims) = (Vec::new(), Vec::new());
        for &op in &operations {
            if let Call::Append { values } = op.call {
                let batch = Batch { op, values, settled: fates.get(&op.id).copied() };
                if let Some((by, first)) = batch.acknowledged() {
                    claims.extend((0..).zip(values).map(|(nth, &value)| Claim {
                        offset: first.saturating_add(nth),
                        value,
                        by: by.id,
                        read: false,
                    }));
                }
                batches.push(batch);
            }
            let reading =
                |s: &Seen| Claim { offset: s.offset, value: s.value, by: op.id, read: true };
            claims.extend(records(&op).iter().map(reading));
        }

        let (mut placed, mut read) = (BTreeMap::new(), BTreeMap::new());
        for &claim in &claims {
            placed.entry(claim.value).or_insert(claim);
            if claim.read {
                read.entry(claim.value).or_insert(claim);
            }
        }
        Self { history, partition, operations, batches, claims, placed, read }
    }

    /// The first claim about any of the batch's records.
    pub fn place_of(&self, batch: &Batch<'_>) -> Option<Claim> {
        batch.values.iter().find_map(|value| self.placed.get(value)).copied()
    }

    /// Whether `first` had completed when `second` was invoked.
    pub fn precedes(&self, first: OpId, second: OpId) -> bool {
        let found = self.operations.binary_search_by_key(&first, |op| op.id);
        found.is_ok_and(|at| self.operations[at].completed_at < second.0)
    }

    /// The final reads that succeeded, each with the end that it was told.
    pub fn final_reads(&self) -> impl Iterator<Item = (&Operation<'a>, u64)> {
        let finals = self.operations.iter().filter(|op| *op.call == Call::FinalRead);
        finals.filter_map(|op| Some((op, exact_end(op)?)))
    }

    /// Reports an anomaly that `ops` prove. Of their reads, only `offsets` are shown.
    pub fn flag(
        &self,
        verdict: &mut Verdict,
        anomaly: Anomaly,
        ops: &[OpId],
        offsets: &[RangeInclusive<u64>],
        message: String,
    ) {
        verdict.add(anomaly, || {
            let events = self.history.events().iter().filter(|event| ops.contains(&event.op));
            let proof = events.map(|event| narrowed(event, offsets)).collect();
            Finding { anomaly, partition: Some(self.partition), message, proof }
        });
    }
}

fn narrowed(event: &Event, offsets: &[RangeInclusive<u64>]) -> Event {
    let mut event = event.clone();
    if let Step::Ok(Reply::Records { records, .. } | Reply::Retained { records, .. }) =
        &mut event.step
    {
        records.retain(|seen| offsets.iter().any(|range| range.contains(&seen.offset)));
    }
    event
}

/// The range of one offset.
pub fn only(offset: u64) -> RangeInclusive<u64> {
    offset..=offset
}

/// The records that an operation received.
pub fn records<'a>(op: &Operation<'a>) -> &'a [Seen] {
    match op.reply() {
        Some(Reply::Records { records, .. } | Reply::Retained { records, .. }) => records,
        _ => &[],
    }
}

/// Where a final read began.
pub fn first_retained(op: &Operation<'_>) -> u64 {
    match op.reply() {
        Some(&Reply::Retained { start, .. }) => start,
        _ => 0,
    }
}

/// The end that an operation was told is exact.
pub fn exact_end(op: &Operation<'_>) -> Option<u64> {
    match op.reply()? {
        Reply::End { end } | Reply::Retained { end, .. } => Some(*end),
        Reply::Records { end, .. } => *end,
        _ => None,
    }
}

/// How far an answer that is not an acknowledgement shows the log to be committed.
pub fn least_end(op: &Operation<'_>) -> Option<u64> {
    match &op.completion?.step {
        Step::Ok(Reply::Records { records, as_of, end }) => {
            let read = records.iter().map(|seen| seen.offset.saturating_add(1));
            read.chain([*as_of]).chain(*end).max()
        }
        Step::Ok(Reply::End { end } | Reply::Retained { end, .. }) => Some(*end),
        Step::Fail { known_end, .. } => *known_end,
        _ => None,
    }
}
