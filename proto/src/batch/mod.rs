//! The record batch, in Kafka's v2 format: what is sent, stored and served.
//!
//! Invariant: a [`Batch`] holds exactly one batch whose header is well formed,
//! so its accessors cannot fail. Its records are trusted only after
//! [`Batch::validate`], and no length in them is believed before it has been
//! compared with the bytes that are left.

mod builder;
mod codec;
mod gaps;
mod partitioner;
mod records;
#[cfg(test)]
mod tests;
mod transaction;
mod varint;

use std::fmt;

use bytes::Bytes;

use crate::Offset;
pub use builder::BatchBuilder;
pub use codec::Compression;
pub use gaps::{GapKind, Item, Items};
pub use partitioner::partition_for_key;
pub use records::{Part, Records, Survey};
pub use transaction::Marker;

/// The size of a batch's header, which the records follow.
pub const HEADER_BYTES: usize = 61;

/// Where each big-endian field of the header begins.
mod at {
    pub const BASE_OFFSET: usize = 0;
    /// Counts the bytes from `LEADER_EPOCH` on.
    pub const LENGTH: usize = 8;
    pub const LEADER_EPOCH: usize = 12;
    pub const MAGIC: usize = 16;
    /// Covers the bytes from `ATTRIBUTES` on.
    pub const CHECKSUM: usize = 17;
    pub const ATTRIBUTES: usize = 21;
    pub const LAST_OFFSET_DELTA: usize = 23;
    pub const BASE_TIMESTAMP: usize = 27;
    pub const MAX_TIMESTAMP: usize = 35;
    pub const PRODUCER_ID: usize = 43;
    pub const PRODUCER_EPOCH: usize = 51;
    pub const SEQUENCE: usize = 53;
    pub const COUNT: usize = 57;
}

const MAGIC: u8 = 2;
const CODEC_BITS: u16 = 0b111;
const LOG_APPEND_TIME_BIT: u16 = 1 << 3;
const TRANSACTIONAL_BIT: u16 = 1 << 4;
const CONTROL_BIT: u16 = 1 << 5;

/// One of a record's headers. Order and repeated keys are kept. Kafka's format fixes its fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Header {
    /// The header's name.
    pub key: Bytes,
    /// `None` is null, which differs from empty.
    pub value: Option<Bytes>,
}

/// A record, without its offset.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// `None` is null, which differs from empty.
    pub key: Option<Bytes>,
    /// `None` is null, which differs from empty.
    pub value: Option<Bytes>,
    /// The headers, in order.
    pub headers: Vec<Header>,
}

/// Names a batch, so that sending it again cannot write it twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    /// The producer. Never negative.
    pub id: i64,
    /// The producer's epoch.
    pub epoch: i16,
    /// How many records the producer sent to the partition before this batch, modulo 2^31.
    pub sequence: i32,
}

/// The sequence of the batch that follows one of `count` records at `sequence`.
pub fn next_sequence(sequence: i32, count: u32) -> i32 {
    sequence.wrapping_add_unsigned(count) & i32::MAX
}

/// Why bytes are not a batch, or records cannot become one.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BatchError {
    /// The bytes end before the batch does.
    #[error("the batch is cut short: {present_bytes} of {needed_bytes} bytes")]
    Truncated {
        /// What the header asks for.
        needed_bytes: usize,
        /// What there is.
        present_bytes: usize,
    },
    /// A format other than v2.
    #[error("the batch has format version {0}, and only version 2 is supported")]
    Magic(u8),
    /// Codec bits that name no codec.
    #[error("the batch has unknown compression codec {0}")]
    UnknownCodec(u8),
    /// A batch without records.
    #[error("the batch has no records")]
    Empty,
    /// The bytes differ from those that were checksummed.
    #[error("the batch's checksum is {stored:#010x}, but its bytes give {computed:#010x}")]
    Checksum {
        /// The checksum in the header.
        stored: u32,
        /// The checksum of the bytes.
        computed: u32,
    },
    /// The records take too much room once decompressed.
    #[error("the batch's records take more than {limit_bytes} bytes uncompressed")]
    TooLarge {
        /// The most they may take.
        limit_bytes: usize,
    },
    /// A record has more headers than a reader could be asked to hold.
    #[error("a record has more than {limit} headers")]
    TooManyHeaders {
        /// The most it may have.
        limit: usize,
    },
    /// The codec failed.
    #[error("the batch's {codec} data is invalid: {message}")]
    Codec {
        /// The codec that the header names.
        codec: Compression,
        /// What it said.
        message: String,
    },
    /// A field that breaks the format.
    #[error("the batch is malformed: {0}")]
    Malformed(&'static str),
}

/// One record batch. Clones share the bytes.
#[derive(Clone, PartialEq, Eq)]
pub struct Batch {
    bytes: Bytes,
    compression: Compression,
}

impl Batch {
    /// Takes `bytes` as exactly one batch, checking its header only.
    pub fn parse(bytes: Bytes) -> Result<Self, BatchError> {
        if framed_bytes(&bytes)? != bytes.len() {
            return Err(BatchError::Malformed("bytes follow the batch"));
        }
        let codec = u16::from_be_bytes(field(&bytes, at::ATTRIBUTES)) & CODEC_BITS;
        let batch = Self { compression: Compression::from_bits(codec as u8)?, bytes };
        if batch.i32_at(at::COUNT) < 0 {
            return Err(BatchError::Malformed("the count is negative"));
        }
        if batch.i32_at(at::LAST_OFFSET_DELTA) < 0 {
            return Err(BatchError::Malformed("the last offset delta is negative"));
        }
        Ok(batch)
    }

    /// Parses batches that lie end to end. Stops after the first error.
    pub fn split(mut bytes: Bytes) -> impl Iterator<Item = Result<Self, BatchError>> {
        std::iter::from_fn(move || {
            if bytes.is_empty() {
                return None;
            }
            let batch = framed_bytes(&bytes).and_then(|len| Self::parse(bytes.split_to(len)));
            if batch.is_err() {
                bytes.clear();
            }
            Some(batch)
        })
    }

    /// The whole batch, header included.
    pub fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    /// The whole batch, header included.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// The first record's offset. It means nothing until a leader has set it.
    pub fn base_offset(&self) -> Offset {
        Offset(u64::from_be_bytes(field(&self.bytes, at::BASE_OFFSET)))
    }

    /// The offset after the last one that the batch covers.
    pub fn end_offset(&self) -> Offset {
        self.base_offset().plus(self.offset_count())
    }

    /// How many records the header declares. A producer's batch has one for each offset.
    pub fn count(&self) -> u32 {
        self.i32_at(at::COUNT).unsigned_abs()
    }

    /// The latest timestamp that the header declares. [`Self::validate`] finds the true one.
    pub fn max_timestamp(&self) -> i64 {
        self.i64_at(at::MAX_TIMESTAMP)
    }

    /// How the records are compressed.
    pub fn compression(&self) -> Compression {
        self.compression
    }

    /// The producer's stamp, if the batch has one.
    pub fn stamp(&self) -> Option<Stamp> {
        let id = self.i64_at(at::PRODUCER_ID);
        (id >= 0).then(|| Stamp {
            id,
            epoch: i16::from_be_bytes(field(&self.bytes, at::PRODUCER_EPOCH)),
            sequence: self.i32_at(at::SEQUENCE),
        })
    }

    /// Whether the batch is part of a Kafka transaction.
    pub fn is_transactional(&self) -> bool {
        self.has(TRANSACTIONAL_BIT)
    }

    /// Whether the batch holds a transaction marker in place of data.
    pub fn is_control(&self) -> bool {
        self.has(CONTROL_BIT)
    }

    /// Checks the CRC-32C, which covers all but the base offset, length and leader epoch.
    pub fn verify_checksum(&self) -> Result<(), BatchError> {
        let stored = u32::from_be_bytes(field(&self.bytes, at::CHECKSUM));
        let computed = crc32c::crc32c(&self.bytes[at::ATTRIBUTES..]);
        if stored == computed { Ok(()) } else { Err(BatchError::Checksum { stored, computed }) }
    }

    /// Checks everything that a producer's batch must satisfy, and returns its
    /// records' latest timestamp.
    pub fn validate(&self) -> Result<i64, BatchError> {
        self.survey().map(|survey| survey.max_timestamp)
    }

    /// Like [`Self::validate`], and says more of what it found.
    pub fn survey(&self) -> Result<Survey, BatchError> {
        self.survey_each(|_, _| {})
    }

    /// Like [`Self::survey`], and shows `visit` each record's index and parts on the way.
    pub fn survey_each(&self, visit: impl FnMut(u32, Part<'_>)) -> Result<Survey, BatchError> {
        self.verify_checksum()?;
        if self.count() == 0 {
            return Err(BatchError::Empty);
        } else if self.count() != self.offset_count() {
            return Err(BatchError::Malformed("the last offset delta disagrees with the count"));
        }
        records::validate(self, visit)
    }

    /// The records with their offsets, as slices of the batch or of its
    /// decompressed form. Does not check the checksum.
    pub fn records(&self) -> Result<Records, BatchError> {
        Records::new(self)
    }

    /// Appends the batch to `out` with its base offset and leader epoch set.
    pub fn write_stamped(&self, out: &mut Vec<u8>, base: Offset, leader_epoch: i32) {
        let start = out.len();
        out.extend_from_slice(&self.bytes);
        put(&mut out[start..], at::BASE_OFFSET, base.0.to_be_bytes());
        put(&mut out[start..], at::LEADER_EPOCH, leader_epoch.to_be_bytes());
    }

    /// A copy of the batch under another producer's stamp, with a fresh checksum.
    #[must_use]
    pub fn with_stamp(&self, stamp: Stamp) -> Self {
        let mut bytes = self.bytes.to_vec();
        sign(&mut bytes, Some(stamp));
        Self { bytes: bytes.into(), compression: self.compression }
    }

    /// A copy of the batch whose records all carry the log's time, with a fresh checksum.
    #[must_use]
    pub fn with_append_time(&self, time_ms: i64) -> Self {
        let mut bytes = self.bytes.to_vec();
        let attributes = u16::from_be_bytes(field(&bytes, at::ATTRIBUTES)) | LOG_APPEND_TIME_BIT;
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        put(&mut bytes, at::MAX_TIMESTAMP, time_ms.to_be_bytes());
        sign(&mut bytes, self.stamp());
        Self { bytes: bytes.into(), compression: self.compression }
    }

    fn has(&self, bit: u16) -> bool {
        u16::from_be_bytes(field(&self.bytes, at::ATTRIBUTES)) & bit != 0
    }

    fn i32_at(&self, at: usize) -> i32 {
        i32::from_be_bytes(field(&self.bytes, at))
    }

    fn i64_at(&self, at: usize) -> i64 {
        i64::from_be_bytes(field(&self.bytes, at))
    }
}

/// Shows the header and never the records, which may be large or private.
impl fmt::Debug for Batch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch")
            .field("base_offset", &self.base_offset())
            .field("count", &self.count())
            .field("len_bytes", &self.bytes.len())
            .field("compression", &self.compression)
            .field("stamp", &self.stamp())
            .finish()
    }
}

/// The size of the batch that `bytes` begin with, all of which is present.
fn framed_bytes(bytes: &[u8]) -> Result<usize, BatchError> {
    let truncated =
        |needed_bytes| BatchError::Truncated { needed_bytes, present_bytes: bytes.len() };
    match bytes.get(at::MAGIC) {
        Some(&MAGIC) => {}
        Some(&other) => return Err(BatchError::Magic(other)),
        None => return Err(truncated(HEADER_BYTES)),
    }
    let length = usize::try_from(i32::from_be_bytes(field(bytes, at::LENGTH)));
    match length.map(|length| length + at::LEADER_EPOCH) {
        Ok(total) if total > bytes.len() => Err(truncated(total)),
        Ok(total) if total >= HEADER_BYTES => Ok(total),
        _ => Err(BatchError::Malformed("the length is less than a header's")),
    }
}

/// Writes the producer's fields, then the checksum.
fn sign(batch: &mut [u8], stamp: Option<Stamp>) {
    let stamp = stamp.unwrap_or(Stamp { id: -1, epoch: -1, sequence: -1 });
    put(batch, at::PRODUCER_ID, stamp.id.to_be_bytes());
    put(batch, at::PRODUCER_EPOCH, stamp.epoch.to_be_bytes());
    put(batch, at::SEQUENCE, stamp.sequence.to_be_bytes());
    let checksum = crc32c::crc32c(&batch[at::ATTRIBUTES..]);
    put(batch, at::CHECKSUM, checksum.to_be_bytes());
}

fn field<const N: usize>(header: &[u8], at: usize) -> [u8; N] {
    let mut field = [0; N];
    field.copy_from_slice(&header[at..at + N]);
    field
}

fn put<const N: usize>(header: &mut [u8], at: usize, field: [u8; N]) {
    header[at..at + N].copy_from_slice(&field);
}
