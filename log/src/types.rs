//! What a log holds.
//!
//! Invariant: a [`Body`]'s checksum is that of its bytes.

use std::{fmt, io};

use asof_proto::{NodeId, Offset};
use bytes::Bytes;

/// A period with at most one leader.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Term(pub u64);

/// An entry's position in its log. Never a record's [`Offset`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogIndex(pub u64);

impl LogIndex {
    /// The index after this one.
    #[must_use]
    pub fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }

    /// The index before this one, if there is one.
    pub fn previous(self) -> Option<Self> {
        self.0.checked_sub(1).map(Self)
    }
}

/// Names one entry on every replica. Ordered by term, then index.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LogId {
    /// The term in which the entry was proposed.
    pub term: Term,
    /// Its position.
    pub index: LogIndex,
}

/// Whom a replica supports in a term.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Vote {
    /// The term.
    pub term: Term,
    /// The node voted for.
    pub node: NodeId,
    /// Which of that node's successive replicas.
    pub incarnation: u64,
    /// Whether a quorum is known to have granted this vote.
    pub committed: bool,
}

impl fmt::Display for Term {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for LogIndex {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl fmt::Display for LogId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (term {})", self.index, self.term)
    }
}

impl fmt::Display for Vote {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let granted = if self.committed { ", granted" } else { "" };
        write!(f, "node {}.{} in term {}{granted}", self.node, self.incarnation, self.term)
    }
}

/// An entry's opaque bytes and their crc32c, which is computed once.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Body {
    bytes: Bytes,
    crc: u32,
}

impl Body {
    /// The longest body that a log accepts.
    pub const MAX_BYTES: usize = 64 << 20;

    /// Computes the checksum.
    pub fn new(bytes: Bytes) -> Self {
        Self { crc: crc32c::crc32c(&bytes), bytes }
    }

    /// `None` unless `crc` is the crc32c of `bytes`.
    pub fn checked(bytes: Bytes, crc: u32) -> Option<Self> {
        Some(Self::new(bytes)).filter(|body| body.crc == crc)
    }

    /// The bytes.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// Their crc32c.
    pub fn crc(&self) -> u32 {
        self.crc
    }

    /// A copy that keeps no larger buffer alive.
    pub(crate) fn detached(&self) -> Self {
        Self { bytes: Bytes::copy_from_slice(&self.bytes), crc: self.crc }
    }
}

impl fmt::Debug for Body {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Body({} bytes, crc {:08x})", self.bytes.len(), self.crc)
    }
}

/// The records in an entry. Spans in one log never overlap or go back; gaps are legal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordSpan {
    /// The first record's offset.
    pub first: Offset,
    /// The offset after the last record's.
    pub end: Offset,
    /// The latest timestamp among them.
    pub max_timestamp: i64,
}

/// One entry of a log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its name.
    pub id: LogId,
    /// How the caller reads the body. Opaque here.
    pub kind: u8,
    /// The records it holds, if any.
    pub records: Option<RecordSpan>,
    /// Its content.
    pub body: Body,
}

/// Called when a change is durable or has failed: in submission order across the whole store,
/// with no lock held. It runs on the writer's thread, so it must not block.
pub type Done = Box<dyn FnOnce(io::Result<()>) + Send>;
