//! Where entries lie in a segment, and the header before each.
//!
//! Invariant: a position in a segment is given to one entry, ever. A truncation or a crash seals
//! the segment, and no two segments share a serial, so a late write or a racing read can never
//! meet another entry's bytes.

use asof_proto::GroupId;

use crate::codec::{Magic, disclose, enclose, salt, wire_struct};
use crate::disk::BLOCK_BYTES;
use crate::files::Part;
use crate::layout::group_dir;
use crate::types::{Body, Entry, LogId, LogIndex, RecordSpan};

pub(crate) const ENTRY_MAGIC: Magic = *b"\xa5EN\x01";
pub(crate) const HEADER_BYTES: usize = 58;
/// A serial is the number of the run that issued it, above a counter of this many bits.
pub(crate) const SERIAL_COUNTER_BITS: u32 = 32;

/// Everything about an entry but its body's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Head {
    pub id: LogId,
    pub kind: u8,
    pub body_bytes: u32,
    pub body_crc: u32,
    pub records: Option<RecordSpan>,
}
wire_struct!(Head { id, kind, body_bytes, body_crc, records });

impl Head {
    pub fn of(entry: &Entry) -> Self {
        let Entry { id, kind, records, ref body } = *entry;
        Self { id, kind, records, body_bytes: body.bytes().len() as u32, body_crc: body.crc() }
    }

    pub fn with(self, body: Body) -> Entry {
        Entry { id: self.id, kind: self.kind, records: self.records, body }
    }
}

/// Upper bounds on the offsets and timestamps of some entries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Bounds {
    pub end_offset: u64,
    pub max_timestamp: i64,
}
wire_struct!(Bounds { end_offset, max_timestamp });

impl Bounds {
    pub const EMPTY: Self = Self { end_offset: 0, max_timestamp: i64::MIN };

    pub fn with(self, records: Option<RecordSpan>) -> Self {
        records.map_or(self, |span| Self {
            end_offset: self.end_offset.max(span.end.0),
            max_timestamp: self.max_timestamp.max(span.max_timestamp),
        })
    }
}

/// A place between two entries of a segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cursor {
    /// The entry that comes next.
    pub index: LogIndex,
    /// Where the one before it ends.
    pub position: u64,
    /// Covers the segment's entries so far.
    pub bounds: Bounds,
}
wire_struct!(Cursor { index, position, bounds });

/// What is fixed when a segment is started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    pub serial: u64,
    /// Entries with a body this long start and end on block boundaries.
    pub large_bytes: u32,
    pub stride_bytes: u32,
}
wire_struct!(Shape { serial, large_bytes, stride_bytes });

impl Shape {
    pub fn is_large(self, head: &Head) -> bool {
        head.body_bytes >= self.large_bytes
    }

    fn align(self, head: &Head, position: u64) -> u64 {
        if self.is_large(head) { position.next_multiple_of(BLOCK_BYTES) } else { position }
    }

    /// Where an entry starts, given where the one before it ends.
    pub fn start(self, before: Cursor, head: &Head) -> u64 {
        self.align(head, before.position)
    }

    /// The cursor after an entry that starts at `start`.
    pub fn after(self, before: Cursor, start: u64, head: &Head) -> Cursor {
        Cursor {
            index: head.id.index.next(),
            position: self.align(head, start + HEADER_BYTES as u64 + u64::from(head.body_bytes)),
            bounds: before.bounds.with(head.records),
        }
    }
}

/// Enough to find and check a segment's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct SegmentId {
    pub group: GroupId,
    pub first: LogIndex,
    pub shape: Shape,
}
wire_struct!(SegmentId { group, first, shape });

impl SegmentId {
    pub fn name(self, part: Part) -> String {
        let extension = match part {
            Part::Entries => "seg",
            Part::Index => "idx",
        };
        format!("{:020}-{:016x}.{extension}", self.first.0, self.shape.serial)
    }

    pub fn path(self, part: Part) -> String {
        format!("{}/{}", group_dir(self.group), self.name(part))
    }

    /// The serial in the name of a segment's file.
    pub fn serial_in(name: &str) -> Option<u64> {
        let stem = name.strip_suffix(".seg").or_else(|| name.strip_suffix(".idx"))?;
        u64::from_str_radix(stem.split_once('-')?.1, 16).ok()
    }

    pub fn origin(self) -> Cursor {
        Cursor { index: self.first, position: 0, bounds: Bounds::EMPTY }
    }

    /// The checksum's start value for what lies at `position` of this segment or its index.
    pub fn salt(self, secret: u64, position: u64) -> u32 {
        let GroupId { topic, partition } = self.group;
        salt(&[secret, topic.0, partition.into(), self.shape.serial, position])
    }

    pub fn put_header(self, out: &mut Vec<u8>, secret: u64, start: u64, head: &Head) {
        enclose(out, ENTRY_MAGIC, self.salt(secret, start), head, HEADER_BYTES);
    }

    pub fn get_header(self, bytes: &[u8], secret: u64, start: u64) -> Option<Head> {
        let bytes = bytes.get(..HEADER_BYTES).filter(|bytes| bytes.starts_with(&ENTRY_MAGIC))?;
        disclose(bytes, ENTRY_MAGIC, self.salt(secret, start))
    }
}

/// A run of a log's entries in one file.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub id: SegmentId,
    /// After the last entry. A truncation lowers only the index: the rest stay as upper bounds.
    pub tip: Cursor,
    /// Covers this segment and all before it, so that segments can be bisected.
    pub reach: Bounds,
    /// Whether it takes no more entries.
    pub sealed: bool,
}
wire_struct!(Segment { id, tip, reach, sealed });

/// An entry's place.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Place {
    pub segment: SegmentId,
    pub before: Cursor,
}
