//! Offsets that hold no record.
//!
//! Invariant: a partition's batches cover its offsets without a break. A batch may hold fewer
//! records than it covers offsets, or none, and then says why under its checksum. It does so in
//! two bits of its attributes that Kafka does not use and its clients pass over.

use std::{fmt, ops::Range};

use super::{
    Batch, BatchBuilder, BatchError, Compression, LOG_APPEND_TIME_BIT, Record, Records, at, field,
    put, records, sign,
};
use crate::{Offset, v1};

const KIND_SHIFT: u32 = 8;
const KIND_BITS: u16 = 0b11 << KIND_SHIFT;

/// Why offsets hold no record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GapKind {
    /// Compaction removed what was there, which may have been a gap of another kind.
    #[default]
    Compacted,
    /// The marker that ends a Kafka transaction.
    Marker,
    /// Records of a Kafka transaction that was aborted.
    Aborted,
    /// The source of an import had no record there, or the cut that is being read leaves out a
    /// transaction that had not ended.
    Absent,
}

impl GapKind {
    pub(super) fn attributes(self) -> u16 {
        (self as u16) << KIND_SHIFT
    }
}

impl fmt::Display for GapKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Compacted => "compacted",
            Self::Marker => "marker",
            Self::Aborted => "aborted",
            Self::Absent => "absent",
        })
    }
}

impl From<GapKind> for v1::GapKind {
    fn from(kind: GapKind) -> Self {
        match kind {
            GapKind::Compacted => Self::Compacted,
            GapKind::Marker => Self::Marker,
            GapKind::Aborted => Self::Aborted,
            GapKind::Absent => Self::Absent,
        }
    }
}

/// What lies at some of a batch's offsets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    /// A record, at its offset.
    Record(Offset, Record),
    /// One or more offsets without one.
    Gap(Range<Offset>, GapKind),
}

impl Item {
    /// The offset after it.
    pub fn end(&self) -> Offset {
        match self {
            Self::Record(offset, _) => offset.plus(1),
            Self::Gap(offsets, _) => offsets.end,
        }
    }
}

/// Records and gaps that account for each offset of a range once, in order. Ends after the first
/// error.
#[derive(Clone, Debug)]
pub struct Items {
    records: Records,
    kind: GapKind,
    left: Range<Offset>,
    /// The record after the gap that was just given.
    ahead: Option<(Offset, Record)>,
}

impl Items {
    fn read(&mut self) -> Result<Item, BatchError> {
        let Range { start, end } = self.left;
        let is_due = |it: &Result<(Offset, _), _>| !matches!(it, Ok((at, _)) if *at < start);
        let record = match self.ahead.take() {
            Some(record) => Some(record),
            None => self.records.find(is_due).transpose()?,
        };
        Ok(match record {
            Some((offset, record)) if offset == start => Item::Record(offset, record),
            later => {
                let until = later.as_ref().map_or(end, |(offset, _)| end.min(*offset));
                self.ahead = later;
                Item::Gap(start..until, self.kind)
            }
        })
    }
}

impl Iterator for Items {
    type Item = Result<Item, BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = (!self.left.is_empty()).then(|| self.read())?;
        self.left.start = item.as_ref().map_or(self.left.end, Item::end);
        Some(item)
    }
}

impl Batch {
    /// The most offsets that one batch can cover.
    pub const MAX_OFFSETS: u32 = i32::MAX as u32;

    /// A batch without records that covers from 1 to [`Self::MAX_OFFSETS`] offsets.
    pub fn gap(first: Offset, offsets: u32, kind: GapKind) -> Self {
        let mut builder = BatchBuilder::new();
        builder.skip(offsets.clamp(1, Self::MAX_OFFSETS));
        builder.gaps_are(kind);
        let mut bytes = builder.seal(None, None);
        put(&mut bytes, at::BASE_OFFSET, first.0.to_be_bytes());
        Self { bytes: bytes.into(), compression: Compression::None }
    }

    /// How many offsets the batch covers. At least 1, and at least [`Self::count`].
    pub fn offset_count(&self) -> u32 {
        self.i32_at(at::LAST_OFFSET_DELTA).unsigned_abs() + 1
    }

    /// Why those of its offsets that hold no record hold none.
    fn gap_kind(&self) -> GapKind {
        let bits = u16::from_be_bytes(field(&self.bytes, at::ATTRIBUTES)) & KIND_BITS;
        let others = [GapKind::Marker, GapKind::Aborted, GapKind::Absent];
        others.into_iter().find(|kind| kind.attributes() == bits).unwrap_or_default()
    }

    /// A copy of the batch whose gaps are of this kind, with a fresh checksum.
    #[must_use]
    pub fn with_gap_kind(&self, kind: GapKind) -> Self {
        let mut bytes = self.bytes.to_vec();
        let attributes = u16::from_be_bytes(field(&bytes, at::ATTRIBUTES)) & !KIND_BITS;
        put(&mut bytes, at::ATTRIBUTES, (attributes | kind.attributes()).to_be_bytes());
        sign(&mut bytes, self.stamp());
        Self { bytes: bytes.into(), compression: self.compression }
    }

    /// The time of all its records, if the log gave it and not their producer.
    pub fn append_time(&self) -> Option<i64> {
        self.has(LOG_APPEND_TIME_BIT).then(|| self.max_timestamp())
    }

    /// The epoch of the leader that gave the batch its offsets.
    pub fn leader_epoch(&self) -> i32 {
        self.i32_at(at::LEADER_EPOCH)
    }

    /// Like [`Self::validate`], but allows gaps. Gives `i64::MIN` if there are no records.
    pub fn validate_sparse(&self) -> Result<i64, BatchError> {
        self.verify_checksum()?;
        records::validate(self, |_, _| {}).map(|survey| survey.max_timestamp)
    }

    /// Its records and gaps, as far as they lie within `range`. Does not check the checksum.
    pub fn items(&self, range: Range<Offset>) -> Result<Items, BatchError> {
        let left = range.start.max(self.base_offset())..range.end.min(self.end_offset());
        Ok(Items { records: self.records()?, kind: self.gap_kind(), left, ahead: None })
    }

    /// The part of the batch that lies within `range`, which must not be empty. If that is not
    /// the whole, it has no producer.
    pub fn within(&self, range: Range<Offset>) -> Result<Self, BatchError> {
        if range.start <= self.base_offset() && self.end_offset() <= range.end {
            return Ok(self.clone());
        }
        let first = range.start.max(self.base_offset());
        let mut builder = BatchBuilder::new();
        builder.gaps_are(self.gap_kind());
        for item in self.items(range)? {
            match item? {
                Item::Record(_, record) => builder.push(&record),
                Item::Gap(offsets, _) => builder.skip((offsets.end.0 - offsets.start.0) as u32),
            }
        }
        let mut part = builder.finish(self.compression, None)?;
        if let Some(time_ms) = self.append_time() {
            part = part.with_append_time(time_ms);
        }
        let mut bytes = Vec::new();
        part.write_stamped(&mut bytes, first, self.leader_epoch());
        Ok(Self { bytes: bytes.into(), ..part })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offsets 10 to 19, with records at 12, 13 and 17.
    fn sparse() -> Batch {
        let mut builder = BatchBuilder::new();
        builder.gaps_are(GapKind::Absent);
        for (skipped, timestamp) in [(2, 12), (0, 13), (3, 17)] {
            builder.skip(skipped);
            builder.push(&Record { timestamp, ..Record::default() });
        }
        builder.skip(2);
        let mut bytes = Vec::new();
        builder.finish(Compression::Lz4, None).unwrap().write_stamped(&mut bytes, Offset(10), 4);
        Batch::parse(bytes.into()).unwrap()
    }

    fn shown(batch: &Batch, range: Range<u64>) -> String {
        let show = |item: Result<Item, _>| match item.unwrap() {
            Item::Record(offset, record) => format!("{offset}@{}", record.timestamp),
            Item::Gap(Range { start, end }, kind) => format!("{kind} {start}..{end}"),
        };
        let items = batch.items(Offset(range.start)..Offset(range.end)).unwrap();
        items.map(show).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn every_offset_is_a_record_or_in_a_gap_of_the_batchs_kind() {
        let all = "absent 10..12, 12@12, 13@13, absent 14..17, 17@17, absent 18..20";
        assert_eq!(shown(&sparse(), 0..99), all);
        assert_eq!(shown(&sparse(), 13..16), "13@13, absent 14..16");
        for kind in [GapKind::Compacted, GapKind::Marker, GapKind::Aborted, GapKind::Absent] {
            let gap = Batch::parse(Batch::gap(Offset(5), 3, kind).into_bytes()).unwrap();
            assert_eq!(shown(&gap, 6..99), format!("{kind} 6..8"));
            assert_eq!(shown(&sparse().with_gap_kind(kind), 18..99), format!("{kind} 18..20"));
        }
    }

    #[test]
    fn a_part_of_a_batch_holds_what_the_batch_held_there() {
        for (start, end) in (10..20).flat_map(|start| (start + 1..=20).map(move |end| (start, end)))
        {
            let part = sparse().within(Offset(start)..Offset(end)).unwrap();
            assert!(part.validate_sparse().is_ok());
            assert_eq!(shown(&part, 0..99), shown(&sparse(), start..end));
        }
    }

    #[test]
    fn a_producer_cannot_send_gaps() {
        assert_eq!(sparse().validate_sparse(), Ok(17));
        assert!(matches!(sparse().validate(), Err(BatchError::Malformed(_))));
        assert_eq!(Batch::gap(Offset(0), 1, GapKind::Marker).validate(), Err(BatchError::Empty));
    }
}
