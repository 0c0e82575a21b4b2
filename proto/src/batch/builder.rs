//! Encoding. Invariant: the buffer is a header's worth of room followed by
//! `count` whole records, so an uncompressed batch is finished in place.

use super::{
    Batch, BatchError, Compression, GapKind, HEADER_BYTES, MAGIC, Record, Stamp, at, put, sign,
    varint,
};
use crate::limits::MAX_INFLATED_BYTES;

/// Gathers records into a [`Batch`], copying each once.
#[derive(Debug)]
pub struct BatchBuilder {
    buffer: Vec<u8>,
    count: u32,
    /// How many offsets the records and the gaps among them cover.
    offsets: u32,
    gap_kind: GapKind,
    base_timestamp: i64,
    max_timestamp: i64,
}

impl Default for BatchBuilder {
    fn default() -> Self {
        Self::new()
    }
}

impl BatchBuilder {
    /// An empty batch.
    pub fn new() -> Self {
        Self::with_capacity(256)
    }

    /// An empty batch that can grow to `capacity_bytes` without moving.
    pub fn with_capacity(capacity_bytes: usize) -> Self {
        let mut buffer = Vec::with_capacity(capacity_bytes.max(HEADER_BYTES));
        buffer.resize(HEADER_BYTES, 0);
        let gap_kind = GapKind::default();
        Self { buffer, count: 0, offsets: 0, gap_kind, base_timestamp: -1, max_timestamp: -1 }
    }

    /// Adds a record.
    pub fn push(&mut self, record: &Record) {
        if self.count == 0 {
            (self.base_timestamp, self.max_timestamp) = (record.timestamp, record.timestamp);
        }
        self.max_timestamp = self.max_timestamp.max(record.timestamp);
        let timestamp_delta = self.timestamp_delta(record);
        let body_bytes = body_bytes(record, timestamp_delta, self.offsets);
        let out = &mut self.buffer;
        out.reserve(varint::len(body_bytes as i64) + body_bytes);
        varint::put(out, body_bytes as i64);
        out.push(0); // The record's attributes, none of which is defined.
        varint::put(out, timestamp_delta);
        varint::put(out, self.offsets.into());
        put_field(out, record.key.as_deref());
        put_field(out, record.value.as_deref());
        varint::put(out, record.headers.len() as i64);
        for header in &record.headers {
            put_field(out, Some(&header.key));
            put_field(out, header.value.as_deref());
        }
        self.count = self.count.saturating_add(1);
        self.skip(1);
    }

    /// Leaves this many offsets without a record. No node takes such a batch from a producer.
    pub fn skip(&mut self, offsets: u32) {
        self.offsets = self.offsets.saturating_add(offsets);
    }

    /// Says why offsets were skipped. By default, they were compacted.
    pub(super) fn gaps_are(&mut self, kind: GapKind) {
        self.gap_kind = kind;
    }

    /// How many records have been added.
    pub fn count(&self) -> u32 {
        self.count
    }

    /// The size of the batch if it were finished now, uncompressed.
    pub fn len_bytes(&self) -> usize {
        self.buffer.len()
    }

    /// What [`Self::len_bytes`] would be after pushing `record`.
    pub fn len_bytes_with(&self, record: &Record) -> usize {
        let body_bytes = body_bytes(record, self.timestamp_delta(record), self.offsets);
        self.buffer.len() + varint::len(body_bytes as i64) + body_bytes
    }

    /// The size of an uncompressed batch that holds only `record`.
    pub fn len_bytes_alone(record: &Record) -> usize {
        let body_bytes = body_bytes(record, 0, 0);
        HEADER_BYTES + varint::len(body_bytes as i64) + body_bytes
    }

    /// Completes the batch, with base offset 0. Fails if it is empty or too large to be read.
    pub fn finish(
        self,
        compression: Compression,
        stamp: Option<Stamp>,
    ) -> Result<Batch, BatchError> {
        self.finish_within(usize::MAX, compression, stamp)
    }

    /// Like [`Self::finish`], but leaves the batch uncompressed if the codec,
    /// which can make data grow, would give more than `limit_bytes`.
    pub fn finish_within(
        self,
        limit_bytes: usize,
        compression: Compression,
        stamp: Option<Stamp>,
    ) -> Result<Batch, BatchError> {
        if self.offsets == 0 {
            return Err(BatchError::Empty);
        }
        if self.offsets > Batch::MAX_OFFSETS {
            return Err(BatchError::Malformed("it covers too many offsets"));
        }
        if self.buffer.len() - HEADER_BYTES > MAX_INFLATED_BYTES {
            return Err(BatchError::TooLarge { limit_bytes: MAX_INFLATED_BYTES });
        }
        let deflated = compression.deflate(&self.buffer, HEADER_BYTES)?;
        let deflated = deflated.filter(|deflated| deflated.len() <= limit_bytes && self.count > 0);
        let compression = if deflated.is_some() { compression } else { Compression::None };
        let bytes = self.seal(deflated.map(|deflated| (deflated, compression)), stamp);
        Ok(Batch { bytes: bytes.into(), compression })
    }

    /// Writes the header, before the records or before their compressed form.
    pub(super) fn seal(
        self,
        deflated: Option<(Vec<u8>, Compression)>,
        stamp: Option<Stamp>,
    ) -> Vec<u8> {
        let (mut bytes, compression) = deflated.unwrap_or((self.buffer, Compression::None));
        let attributes = compression as u16 | self.gap_kind.attributes();
        let length = (bytes.len() - at::LEADER_EPOCH) as u32;
        put(&mut bytes, at::LENGTH, length.to_be_bytes());
        put(&mut bytes, at::LEADER_EPOCH, (-1i32).to_be_bytes());
        put(&mut bytes, at::MAGIC, [MAGIC]);
        put(&mut bytes, at::ATTRIBUTES, attributes.to_be_bytes());
        put(&mut bytes, at::LAST_OFFSET_DELTA, (self.offsets - 1).to_be_bytes());
        put(&mut bytes, at::BASE_TIMESTAMP, self.base_timestamp.to_be_bytes());
        put(&mut bytes, at::MAX_TIMESTAMP, self.max_timestamp.to_be_bytes());
        put(&mut bytes, at::COUNT, self.count.to_be_bytes());
        sign(&mut bytes, stamp);
        bytes
    }

    fn timestamp_delta(&self, record: &Record) -> i64 {
        if self.count == 0 { 0 } else { record.timestamp.wrapping_sub(self.base_timestamp) }
    }
}

/// The size of a record without its leading length.
fn body_bytes(record: &Record, timestamp_delta: i64, offset_delta: u32) -> usize {
    let headers = record.headers.iter();
    1 + varint::len(timestamp_delta)
        + varint::len(offset_delta.into())
        + field_bytes(record.key.as_deref())
        + field_bytes(record.value.as_deref())
        + varint::len(record.headers.len() as i64)
        + headers
            .map(|header| field_bytes(Some(&header.key)) + field_bytes(header.value.as_deref()))
            .sum::<usize>()
}

fn field_bytes(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| varint::len(bytes.len() as i64) + bytes.len())
}

fn put_field(out: &mut Vec<u8>, field: Option<&[u8]>) {
    varint::put(out, field.map_or(-1, |bytes| bytes.len() as i64));
    out.extend_from_slice(field.unwrap_or_default());
}
