//! What a reader is told of offsets that hold no record.

use std::{ops::Range, sync::Arc};

use asof_proto::{Offset, batch::GapKind};

use crate::StoredRecord;

/// Offsets of a partition that hold no record for a reader, and why.
///
/// A run of such offsets may come as several gaps.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Gap {
    /// The topic's name.
    pub topic: Arc<str>,
    /// The partition.
    pub partition: u32,
    /// The offsets. Never empty.
    pub offsets: Range<Offset>,
    /// What they were.
    pub kind: GapKind,
}

/// A record or a gap, and never anything else. Each begins where the one before it ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    /// A committed record.
    Record(StoredRecord),
    /// Offsets without one.
    Gap(Gap),
}

impl Item {
    /// Its partition.
    pub fn partition(&self) -> u32 {
        match self {
            Self::Record(record) => record.partition,
            Self::Gap(gap) => gap.partition,
        }
    }

    /// The offsets that it accounts for.
    pub fn offsets(&self) -> Range<Offset> {
        match self {
            Self::Record(record) => record.offset..record.offset.plus(1),
            Self::Gap(gap) => gap.offsets.clone(),
        }
    }
}
