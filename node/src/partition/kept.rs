//! A partition's part in [compaction](crate::compaction): its entries, and reading below its point.

use std::{io, ops::Range};

use asof_log::{Entry, LogIndex, Term};
use asof_proto::{Offset, batch::Batch};
use asof_raft::Unreadable;

use super::{
    PAGE_BYTES, Partition,
    command::{self, Action},
    state::State,
};
use crate::{
    compaction::{Backlog, Kept},
    wire::Compacted,
};

/// What an entry of compaction does.
pub(crate) enum Step {
    Keep(Kept),
    /// Every replica has been compacted up to here.
    Horizon(Offset),
}

/// A step, and what it was decided under.
pub(crate) struct Compact {
    pub step: Step,
    /// In another term, another leader's round may have come between.
    pub term: Term,
    pub revision: u64,
}

impl State {
    pub(super) fn compact(&mut self, step: &Step, index: LogIndex, time_ms: i64) {
        match step {
            Step::Keep(kept) => {
                self.compacted.keep(kept, index);
                self.release();
            }
            Step::Horizon(offset) => self.compacted.raise_horizon(*offset, time_ms),
        }
    }

    /// The entries that first held the offsets before this one may have been dropped.
    pub(super) fn original_start(&self) -> Offset {
        self.start.max(Offset(self.compacted.point))
    }

    /// Forgets what the start or the point has passed.
    pub(super) fn release(&mut self) {
        self.compacted.trim(self.start);
        let start = self.original_start();
        self.sizes.trim(start, self.end);
        self.transactions.aborts.forget_before(start);
    }

    pub(super) fn retained_bytes(&self) -> u64 {
        self.sizes.retained() + self.compacted.bytes
    }

    /// The bytes of all the batches that no reader can be given any more.
    pub(super) fn freed_bytes(&self) -> u64 {
        self.sizes.trimmed + self.compacted.freed_bytes
    }

    /// The latest start known to keep at least `bytes`.
    pub(super) fn start_keeping(&self, bytes: u64) -> Option<Offset> {
        let earlier = || self.compacted.start_keeping(bytes.saturating_sub(self.sizes.retained()));
        self.sizes.start_keeping(bytes).or_else(earlier)
    }
}

impl Partition {
    pub(crate) fn compacted<T>(&self, look: impl FnOnce(&Compacted) -> T) -> T {
        look(&self.ledger.state.lock().compacted)
    }

    /// Just after a page from `offset` was read: a record of it may have gone in favour of any
    /// before the offset that this gives, which is 0 if compaction has not passed there.
    pub(crate) fn compacting_to(&self, offset: Offset) -> Offset {
        match offset < self.position().compacted {
            true => Offset(self.compacted(|it| it.reach)),
            false => Offset(0),
        }
    }

    /// The offsets that a round may take in: stable ones, that the relay is not owed.
    pub(crate) fn dirty(&self) -> Range<Offset> {
        let state = self.ledger.state.lock();
        state.original_start()..state.trim_limit().min(state.last_stable())
    }

    /// What a round that ends at `limit` would find.
    pub(crate) fn backlog(&self, limit: Offset, age_ms: u64) -> Backlog {
        let state = self.ledger.state.lock();
        let dirty_bytes = match limit > state.original_start() {
            true => state.sizes.retained_before(limit, state.end).max(1),
            false => 0,
        };
        Backlog { clean_bytes: state.compacted.bytes, dirty_bytes, age_ms }
    }

    /// The leader's time when it admitted `offset`, which compaction must not have passed.
    pub(crate) async fn admitted_at(&self, offset: Offset) -> Result<Option<i64>, Unreadable> {
        let Some(index) = self.replica.find_offset(offset).await? else { return Ok(None) };
        let entry = self.replica.read(index, 0).await?.pop();
        let decoded = entry.map(|entry| command::decode(entry.body.bytes().clone())).transpose();
        Ok(decoded.map_err(Unreadable::Io)?.map(|(time_ms, _)| time_ms))
    }

    /// What survives from `offset` on, which is below the point. Nothing if the log's start has
    /// passed it, or if this replica has yet to apply the entry that took over from a dropped one.
    pub(super) async fn kept_page(&self, offset: Offset) -> Result<Vec<Batch>, Unreadable> {
        let mut tried = None;
        loop {
            let located = self.compacted(|it| it.locate(offset));
            let Some(first) = located.filter(|_| located != tried) else { return Ok(Vec::new()) };
            if !self.replica.wait_applied(first).await {
                return Err(Unreadable::Removed);
            }
            let (mut next, mut max_bytes) = (first, 0);
            loop {
                let entries = self.replica.read(next, max_bytes).await?;
                if entries.first().is_none_or(|entry| entry.id.index != next) {
                    break;
                }
                for entry in &entries {
                    if let Some(batches) = kept_from(entry, offset).map_err(Unreadable::Io)? {
                        return Ok(batches);
                    }
                    next = entry.id.index.next();
                }
                max_bytes = PAGE_BYTES;
            }
            tried = located;
        }
    }
}

fn kept_from(entry: &Entry, offset: Offset) -> io::Result<Option<Vec<Batch>>> {
    if !asof_raft::is_command(entry) || entry.records.is_some() {
        return Ok(None);
    }
    Ok(match command::decode(entry.body.bytes().clone())? {
        (_, Action::Compact(Step::Keep(mut kept))) if kept.offsets().contains(&offset) => {
            kept.batches.retain(|batch| batch.end_offset() > offset);
            Some(kept.batches)
        }
        _ => None,
    })
}
