//! The journal's descriptors.
//!
//! Invariant: every change to a store is one [`Record`], and the same records in the same order
//! give the same state, byte positions included.

use asof_proto::GroupId;
use bytes::Bytes;

use crate::codec::{Wire, wire_struct};
use crate::segment::{Head, SegmentId, Shape};
use crate::types::{LogId, LogIndex, Vote};

/// No record is longer, apart from the bytes that [`Record::frame_bytes`] adds.
const MAX_RECORD_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub(crate) struct Append {
    pub head: Head,
    /// Set if the entry starts a new segment.
    pub opens: Option<Shape>,
    /// Whether the body was synced in its segment beforehand. Otherwise it rides in the frame.
    pub direct: bool,
}
wire_struct!(Append { head, opens, direct });

/// A change to an existing group.
#[derive(Clone, Debug)]
pub(crate) enum Change {
    Append(Append),
    Truncate(LogIndex),
    Purge(LogId),
    Vote(Vote),
    Commit(LogId),
    LowerDoubt(Option<LogId>),
}

#[derive(Clone, Debug)]
pub(crate) enum Record {
    NodeState(Bytes),
    /// The first entry's body lies inside the descriptor, and so shares its two copies.
    Create {
        group: GroupId,
        birth: u64,
        first: Option<(Append, Bytes)>,
    },
    Remove(GroupId),
    Change(GroupId, Change),
}

/// What a durable record leaves to be deleted.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Garbage {
    Segment(SegmentId),
    Directory(GroupId),
}

impl Garbage {
    pub fn group(self) -> GroupId {
        match self {
            Self::Segment(segment) => segment.group,
            Self::Directory(group) => group,
        }
    }
}

impl Record {
    pub fn append(&self) -> Option<&Append> {
        match self {
            Self::Create { first: Some((append, _)), .. }
            | Self::Change(_, Change::Append(append)) => Some(append),
            _ => None,
        }
    }

    /// At least the bytes that this record and its body take in a frame.
    pub fn frame_bytes(&self) -> usize {
        MAX_RECORD_BYTES
            + match (self, self.append()) {
                (Self::NodeState(state), _) => state.len(),
                (_, Some(append)) if !append.direct => append.head.body_bytes as usize,
                _ => 0,
            }
    }

    /// The bytes that this record writes straight to a segment.
    pub fn direct_bytes(&self) -> usize {
        self.append().filter(|append| append.direct).map_or(0, |a| a.head.body_bytes as usize)
    }
}

fn tagged(out: &mut Vec<u8>, tag: u8, value: &impl Wire) {
    tag.put(out);
    value.put(out);
}

impl Wire for Change {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Append(append) => tagged(out, 1, append),
            Self::Truncate(index) => tagged(out, 2, index),
            Self::Purge(id) => tagged(out, 3, id),
            Self::Vote(vote) => tagged(out, 4, vote),
            Self::Commit(id) => tagged(out, 5, id),
            Self::LowerDoubt(id) => tagged(out, 6, id),
        }
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        match u8::get(input)? {
            1 => Wire::get(input).map(Self::Append),
            2 => Wire::get(input).map(Self::Truncate),
            3 => Wire::get(input).map(Self::Purge),
            4 => Wire::get(input).map(Self::Vote),
            5 => Wire::get(input).map(Self::Commit),
            6 => Wire::get(input).map(Self::LowerDoubt),
            _ => None,
        }
    }
}

impl Wire for Record {
    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::NodeState(state) => tagged(out, 1, state),
            Self::Create { group, birth, first } => {
                tagged(out, 2, &(*group, *birth));
                first.put(out);
            }
            Self::Remove(group) => tagged(out, 3, group),
            Self::Change(group, change) => {
                tagged(out, 4, group);
                change.put(out);
            }
        }
    }

    fn get(input: &mut &[u8]) -> Option<Self> {
        match u8::get(input)? {
            1 => Wire::get(input).map(Self::NodeState),
            2 => {
                Wire::get(input).map(|((group, birth), first)| Self::Create { group, birth, first })
            }
            3 => Wire::get(input).map(Self::Remove),
            4 => Wire::get(input).map(|(group, change)| Self::Change(group, change)),
            _ => None,
        }
    }
}
