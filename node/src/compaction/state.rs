//! Where a partition's compacted offsets are to be found, in bounded space.

use std::ops::Range;

use asof_log::LogIndex;
use asof_proto::Offset;

use super::Kept;
use crate::wire::{Compacted, Horizon, Stretch};

/// With more, neighbours share a stretch, and a read may pass some entries to find its own.
pub(super) const MAX_STRETCHES: usize = 1 << 14;
pub(super) const MAX_HORIZONS: usize = 64;

impl Compacted {
    /// Lets the entry at `index` stand in for whatever held its offsets.
    pub(crate) fn keep(&mut self, kept: &Kept, index: LogIndex) {
        let Range { start: Offset(first), end: Offset(end) } = kept.offsets();
        let tombstone = (!kept.tombstones.is_empty()).then_some(kept.tombstones.start.0);
        let (bytes, max_timestamp) = (kept.bytes() as u64, kept.max_timestamp);
        // A stretch can begin before this one and reach into it only at the log's start.
        let from = self.stretches.partition_point(|earlier| earlier.end <= first);
        self.free(from..self.stretches.partition_point(|earlier| earlier.end <= end));
        if let Some(after) = self.stretches.get_mut(from) {
            after.first = after.first.max(end);
        }
        let stretch = Stretch { first, end, index: index.0, bytes, max_timestamp, tombstone };
        self.stretches.insert(from, stretch);
        self.bytes += bytes;
        self.point = self.point.max(end);
        self.reach = self.reach.max(kept.reach.0);
        self.tombstones_end = self.tombstones_end.max(kept.tombstones.end.0);
        if self.stretches.len() > MAX_STRETCHES {
            self.coarsen();
        }
    }

    /// Forgets the stretches that lie wholly before `start`.
    pub(crate) fn trim(&mut self, start: Offset) {
        self.free(0..self.stretches.partition_point(|stretch| stretch.end <= start.0));
    }

    fn free(&mut self, places: Range<usize>) {
        let bytes: u64 = self.stretches.drain(places).map(|stretch| stretch.bytes).sum();
        (self.bytes, self.freed_bytes) = (self.bytes - bytes, self.freed_bytes + bytes);
    }

    /// Every round begins at the start, so neighbours whose entries are in order are of one round,
    /// and no entry between them covers their offsets.
    fn coarsen(&mut self) {
        let limit = 4 * self.bytes.div_ceil(MAX_STRETCHES as u64);
        self.stretches.dedup_by(|later, kept| {
            let joins = kept.index < later.index && kept.bytes + later.bytes <= limit;
            if joins {
                (kept.end, kept.bytes) = (later.end, kept.bytes + later.bytes);
                kept.max_timestamp = kept.max_timestamp.max(later.max_timestamp);
                kept.tombstone = kept.tombstone.or(later.tombstone);
            }
            joins
        });
    }

    fn stretches_from(&self, offset: Offset) -> &[Stretch] {
        &self.stretches[self.stretches.partition_point(|stretch| stretch.end <= offset.0)..]
    }

    /// The entry from which to look for `offset`, if a stretch holds it.
    pub(crate) fn locate(&self, offset: Offset) -> Option<LogIndex> {
        let stretch = self.stretches_from(offset).first().filter(|it| it.first <= offset.0)?;
        Some(LogIndex(stretch.index))
    }

    /// The first offsets from `from` on that may hold a record dated `timestamp` or later.
    pub(crate) fn reaching(&self, from: Offset, timestamp: i64) -> Option<Range<Offset>> {
        let stretch = self.stretches_from(from).iter().find(|it| it.max_timestamp >= timestamp)?;
        Some(from.max(Offset(stretch.first))..Offset(stretch.end))
    }

    /// The earliest entry that a stretch needs.
    pub(crate) fn first_index(&self) -> Option<LogIndex> {
        self.stretches.iter().map(|stretch| LogIndex(stretch.index)).min()
    }

    /// The latest start known to keep at least `bytes` of the stretches.
    pub(crate) fn start_keeping(&self, bytes: u64) -> Option<Offset> {
        let mut kept = 0;
        let keeps_enough = |stretch: &&Stretch| {
            kept += stretch.bytes;
            kept >= bytes
        };
        self.stretches.iter().rev().find(keeps_enough).map(|stretch| Offset(stretch.first))
    }

    fn first_tombstone(&self) -> Option<u64> {
        self.stretches.iter().find_map(|stretch| stretch.tombstone)
    }

    /// Whether a tombstone lies beyond every horizon, so that its time has not begun.
    pub(crate) fn needs_horizon(&self) -> bool {
        self.tombstones_end > self.horizons.last().map_or(0, |last| last.offset)
    }

    /// Notes that every replica has been compacted up to `offset`.
    pub(crate) fn raise_horizon(&mut self, offset: Offset, time_ms: i64) {
        let (offset, first) = (offset.0, self.first_tombstone().unwrap_or(u64::MAX));
        self.horizons.retain(|horizon| horizon.offset > first);
        if self.horizons.last().is_none_or(|last| last.offset < offset) {
            self.horizons.push(Horizon { offset, time_ms });
        }
        if self.horizons.len() > MAX_HORIZONS {
            // Its tombstones then wait for the next one, which is only later.
            let delay = |&at: &usize| {
                self.horizons[at + 1].time_ms.saturating_sub(self.horizons[at - 1].time_ms)
            };
            let least = (1..MAX_HORIZONS).min_by_key(delay).unwrap_or_default();
            self.horizons.remove(least);
        }
    }

    /// The offset before which tombstones may go, if there are any.
    pub(crate) fn expired_before(&self, now_ms: i64, retention_ms: u64) -> Option<Offset> {
        let is_over = |it: &&Horizon| it.time_ms.saturating_add_unsigned(retention_ms) <= now_ms;
        let before = self.horizons.iter().take_while(is_over).last()?.offset;
        let earlier = self.stretches.iter().take_while(|stretch| stretch.first < before);
        let mut tombstones = earlier.filter_map(|stretch| stretch.tombstone);
        tombstones.any(|tombstone| tombstone < before).then_some(Offset(before))
    }
}
