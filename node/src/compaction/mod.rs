//! Compaction: keeping only the latest record of each key. No I/O.
//!
//! No entry is ever rewritten. In a *round*, the leader reads its partition from the start and
//! appends what survives, in entries that each stand in for a *stretch* of offsets. Readers are
//! served from those below the *point*, and from the original entries beyond it. A fold then drops
//! the entries that nothing refers to. So replicas hold the same bytes, a round that is cut short
//! has done only whole steps, and repair and catch-up need to know nothing of compaction.
//!
//! Invariants:
//! - A record goes only in favour of a later, committed one with its key.
//! - Below the point, no key occurs twice.
//! - A tombstone goes only `delete.retention.ms` after every replica was seen to have its point
//!   beyond it. From then on no reader can be given an earlier value of its key.
//!
//! The price is that survivors cross the network once a round, and that the disk holds them twice
//! until the round ends.

mod due;
mod sieve;
mod state;
#[cfg(test)]
mod tests;

use std::ops::Range;

use asof_proto::{Offset, batch::Batch};

pub(crate) use self::{
    due::Backlog,
    sieve::{Latest, Sieve},
};

/// What survives of a stretch of offsets.
#[derive(Clone, Debug)]
pub(crate) struct Kept {
    /// They cover consecutive offsets, and are no part of any transaction.
    pub batches: Vec<Batch>,
    /// Where the round ends.
    pub reach: Offset,
    pub max_timestamp: i64,
    /// From its first tombstone to its last. Empty if it has none.
    pub tombstones: Range<Offset>,
}

impl Kept {
    pub(crate) fn offsets(&self) -> Range<Offset> {
        let ends = self.batches.first().zip(self.batches.last());
        ends.map(|(first, last)| first.base_offset()..last.end_offset()).unwrap_or_default()
    }

    pub(crate) fn bytes(&self) -> usize {
        self.batches.iter().map(|batch| batch.bytes().len()).sum()
    }
}
