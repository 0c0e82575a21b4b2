//! Decoding. Invariant: validating and reading share one parser, so a batch
//! that validates can always be read.

use std::ops::Range;

use bytes::{Buf, Bytes};

use super::{
    Batch, BatchError, BatchError::Malformed, HEADER_BYTES, Header, LOG_APPEND_TIME_BIT, Record,
    at, varint,
};
use crate::{DECISION_HEADER, Offset, limits::MAX_HEADERS};

const DISORDERED: BatchError = Malformed("the offset deltas do not rise within the batch");
const TOO_MANY_HEADERS: BatchError = BatchError::TooManyHeaders { limit: MAX_HEADERS };
const TRAILING: BatchError = Malformed("bytes follow the last record");

/// The records of a [`Batch`], with their offsets. Ends after the first error.
#[derive(Clone, Debug)]
pub struct Records {
    rest: Bytes,
    remaining: u32,
    base: Offset,
    /// The offset deltas that the remaining records may have.
    deltas: Range<u32>,
    clock: Clock,
}

impl Records {
    pub(super) fn new(batch: &Batch) -> Result<Self, BatchError> {
        let payload = batch.bytes.slice(HEADER_BYTES..);
        Ok(Self {
            rest: if batch.count() == 0 { payload } else { batch.compression.inflate(payload)? },
            deltas: 0..batch.offset_count(),
            remaining: batch.count(),
            base: batch.base_offset(),
            clock: if batch.has(LOG_APPEND_TIME_BIT) {
                Clock::Appended(batch.max_timestamp())
            } else {
                Clock::Created { base: batch.i64_at(at::BASE_TIMESTAMP) }
            },
        })
    }

    fn read(&mut self) -> Result<(Offset, Record), BatchError> {
        let own = |slice: &[u8]| self.rest.slice_ref(slice);
        let mut cursor = &self.rest[..];
        let mut headers = Vec::new();
        let raw = take_record(&mut cursor, |key, value| {
            headers.push(Header { key: own(key), value: value.map(own) });
        })?;
        if self.remaining == 0 && !cursor.is_empty() {
            return Err(TRAILING);
        }
        take_delta(&mut self.deltas, raw.offset_delta)?;
        let offset = self.base.plus(raw.offset_delta);
        let timestamp = self.clock.timestamp(raw.timestamp_delta);
        let record =
            Record { timestamp, key: raw.key.map(own), value: raw.value.map(own), headers };
        self.rest.advance(self.rest.len() - cursor.len());
        Ok((offset, record))
    }
}

impl Iterator for Records {
    type Item = Result<(Offset, Record), BatchError>;

    fn next(&mut self) -> Option<Self::Item> {
        self.remaining = self.remaining.checked_sub(1)?;
        Some(self.read().inspect_err(|_| self.remaining = 0))
    }
}

/// What a walk over a valid batch's records found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Survey {
    /// The latest timestamp.
    pub max_timestamp: i64,
    /// The size of all the records, uncompressed.
    pub plain_bytes: usize,
    /// The size of the largest, uncompressed.
    pub largest_record_bytes: usize,
    /// The index of the first whose key is null.
    pub first_null_key: Option<u32>,
}

fn take_delta(left: &mut Range<u32>, delta: u32) -> Result<(), BatchError> {
    left.contains(&delta).then(|| left.start = delta + 1).ok_or(DISORDERED)
}

/// What a walk meets in a record: each of its headers, and then the rest.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    /// A header's key and value.
    Header(&'a [u8], Option<&'a [u8]>),
    /// The record's key and value.
    Body(Option<&'a [u8]>, Option<&'a [u8]>),
}

pub(super) fn validate(
    batch: &Batch,
    mut visit: impl FnMut(u32, Part<'_>),
) -> Result<Survey, BatchError> {
    let records = Records::new(batch)?;
    let mut cursor = &records.rest[..];
    let mut deltas = records.deltas.clone();
    let mut survey = Survey {
        max_timestamp: i64::MIN,
        plain_bytes: cursor.len(),
        largest_record_bytes: 0,
        first_null_key: None,
    };
    for index in 0..records.remaining {
        let before = cursor.len();
        let (mut headers, mut names_decision) = (0, false);
        let raw = take_record(&mut cursor, |key, value| {
            headers += 1;
            names_decision |= key == DECISION_HEADER.as_bytes();
            visit(index, Part::Header(key, value));
        })?;
        if headers > MAX_HEADERS + usize::from(names_decision) {
            return Err(TOO_MANY_HEADERS);
        }
        survey.largest_record_bytes = survey.largest_record_bytes.max(before - cursor.len());
        take_delta(&mut deltas, raw.offset_delta)?;
        if raw.key.is_none() {
            survey.first_null_key.get_or_insert(index);
        }
        visit(index, Part::Body(raw.key, raw.value));
        survey.max_timestamp =
            survey.max_timestamp.max(records.clock.timestamp(raw.timestamp_delta));
    }
    if cursor.is_empty() { Ok(survey) } else { Err(TRAILING) }
}

/// Whose time a batch's records carry.
#[derive(Clone, Copy, Debug)]
enum Clock {
    Created { base: i64 },
    Appended(i64),
}

impl Clock {
    fn timestamp(self, delta: i64) -> i64 {
        match self {
            Self::Created { base } => base.wrapping_add(delta),
            Self::Appended(timestamp) => timestamp,
        }
    }
}

struct RawRecord<'a> {
    timestamp_delta: i64,
    offset_delta: u32,
    key: Option<&'a [u8]>,
    value: Option<&'a [u8]>,
}

fn take_record<'a>(
    bytes: &mut &'a [u8],
    mut on_header: impl FnMut(&'a [u8], Option<&'a [u8]>),
) -> Result<RawRecord<'a>, BatchError> {
    let Some([_attributes, body @ ..]) = take_field(bytes)? else {
        return Err(Malformed("a record has no body"));
    };
    let mut body = body;
    let timestamp_delta = varint::take_long(&mut body)?;
    let offset_delta = u32::try_from(varint::take_int(&mut body)?)
        .map_err(|_| Malformed("an offset delta is negative"))?;
    let key = take_field(&mut body)?;
    let value = take_field(&mut body)?;
    let header_count = varint::take_int(&mut body)?;
    if !usize::try_from(header_count).is_ok_and(|count| count <= body.len() / 2) {
        return Err(Malformed("a record's header count is impossible"));
    } else if header_count as usize > MAX_HEADERS + 1 {
        return Err(TOO_MANY_HEADERS);
    }
    for _ in 0..header_count {
        let key = take_field(&mut body)?.ok_or(Malformed("a header's key is null"))?;
        on_header(key, take_field(&mut body)?);
    }
    if !body.is_empty() {
        return Err(Malformed("a record is longer than its fields"));
    }
    Ok(RawRecord { timestamp_delta, offset_delta, key, value })
}

/// Takes a length and that many bytes. A length of -1 is null.
fn take_field<'a>(bytes: &mut &'a [u8]) -> Result<Option<&'a [u8]>, BatchError> {
    match varint::take_int(bytes)? {
        -1 => Ok(None),
        length => usize::try_from(length)
            .ok()
            .and_then(|length| bytes.split_off(..length))
            .map(Some)
            .ok_or(Malformed("a length does not fit its record")),
    }
}
