//! Encoding. Invariant: the buffer is a header's worth of room followed by
//! `count` whole records, so an uncompressed batch is finished in place.

use super::{
    Batch, BatchError, Compression, HEADER_BYTES, MAGIC, Record, Stamp, at, put, sign, varint,
};
use crate::limits::MAX_INFLATED_BYTES;

/// Gathers records into a [`Batch`], copying each once.
#[derive(Debug)]
pub struct BatchBuilder {
    buffer: Vec<u8>,
    count: u32,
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
        Self { buffer, count: 0, base_timestamp: 0, max_timestamp: i64::MIN }
    }

    /// Adds a record.
    pub fn push(&mut self, record: &Record) {
        if self.count == 0 {
            self.base_timestamp = record.timestamp;
        }
        self.max_timestamp = self.max_timestamp.max(record.timestamp);
        let timestamp_delta = self.timestamp_delta(record);
        let body_bytes = body_bytes(record, timestamp_delta, self.count);
        let out = &mut self.buffer;
        out.reserve(varint::len(body_bytes as i64) + body_bytes);
        varint::put(out, body_bytes as i64);
        out.push(0); // The record's attributes, none of which is defined.
        varint::put(out, timestamp_delta);
        varint::put(out, self.count.into());
        put_field(out, record.key.as_deref());
        put_field(out, record.value.as_deref());
        varint::put(out, record.headers.len() as i64);
        for header in &record.headers {
            put_field(out, Some(&header.key));
            put_field(out, header.value.as_deref());
        }
        self.count = self.count.saturating_add(1);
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
        let body_bytes = body_bytes(record, self.timestamp_delta(record), self.count);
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
        if self.count == 0 {
            return Err(BatchError::Empty);
        }
        if self.buffer.len() - HEADER_BYTES > MAX_INFLATED_BYTES {
            return Err(BatchError::TooLarge { limit_bytes: MAX_INFLATED_BYTES });
        }
        let (mut bytes, compression) = match compression.deflate(&self.buffer, HEADER_BYTES)? {
            Some(deflated) if deflated.len() <= limit_bytes => (deflated, compression),
            _ => (self.buffer, Compression::None),
        };
        let length = (bytes.len() - at::LEADER_EPOCH) as u32;
        put(&mut bytes, at::LENGTH, length.to_be_bytes());
        put(&mut bytes, at::LEADER_EPOCH, (-1i32).to_be_bytes());
        put(&mut bytes, at::MAGIC, [MAGIC]);
        put(&mut bytes, at::ATTRIBUTES, (compression as u16).to_be_bytes());
        put(&mut bytes, at::LAST_OFFSET_DELTA, (self.count - 1).to_be_bytes());
        put(&mut bytes, at::BASE_TIMESTAMP, self.base_timestamp.to_be_bytes());
        put(&mut bytes, at::MAX_TIMESTAMP, self.max_timestamp.to_be_bytes());
        put(&mut bytes, at::COUNT, self.count.to_be_bytes());
        sign(&mut bytes, stamp);
        Ok(Batch { bytes: bytes.into(), compression })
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
