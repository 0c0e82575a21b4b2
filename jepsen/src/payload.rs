//! The bytes of the records that a run writes.
//!
//! Invariant: a record's key, value and headers follow from its [`Value`]
//! alone, so a reader can check every byte without being told what was sent.
//! They include what a careless log would change: null beside empty, bytes that
//! are not text, and repeated header keys.

use std::sync::LazyLock;

use asof_proto::{
    batch::{self, Batch, BatchBuilder, BatchError, Compression, Stamp},
    v1::{Header, Record},
};
use bytes::Bytes;
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus};

use crate::history::{Seen, Value};

/// The size of a large record's value: enough to bypass the journal by itself.
pub const LARGE_BYTES: usize = 132 << 10;

const NOISE_STARTS: usize = 1 << 16;
const NAME: &[u8] = b"value";

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; NOISE_STARTS + LARGE_BYTES];
    Xoshiro256PlusPlus::seed_from_u64(0).fill_bytes(&mut noise);
    noise.into()
});

/// Gives out values, each once.
#[derive(Debug, Default)]
pub struct Values {
    issued: u64,
}

impl Values {
    /// A value not given out before. Large records have the odd values.
    pub fn fresh(&mut self, large: bool) -> Value {
        self.issued += 1;
        Value(self.issued * 2 + u64::from(large))
    }
}

/// The record to send for `value`.
pub fn record(value: Value) -> Record {
    let mut dice = Xoshiro256PlusPlus::seed_from_u64(value.0);
    let mut field = |least: usize, spread: usize| {
        let [kind, start, length] = [(); 3].map(|()| dice.next_u32() as usize);
        let start = start % NOISE_STARTS;
        match kind % 8 {
            0 if least == 0 => None,
            1 if least == 0 => Some(Bytes::new()),
            _ => Some(NOISE.slice(start..start + least + length % spread)),
        }
    };
    let header = |key, value| Header { key: Bytes::from_static(key), value };
    Record {
        key: field(0, 24),
        value: if value.0 % 2 == 1 { field(LARGE_BYTES, 1) } else { field(0, 300) },
        headers: vec![
            header(NAME, Some(value.0.to_string().into())),
            header(b"twice", field(0, 12)),
            header(b"twice", field(0, 12)),
        ],
        ..Record::default()
    }
}

/// Says which record this is, and whether every byte is as it was sent.
pub fn identify(found: &Record) -> Seen {
    let name = found.headers.first().and_then(|header| header.value.as_deref());
    let value = Value(name.and_then(|name| str::from_utf8(name).ok()?.parse().ok()).unwrap_or(0));
    let sent = record(value);
    let altered =
        found.key != sent.key || found.value != sent.value || found.headers != sent.headers;
    Seen { offset: found.offset, value, altered }
}

/// The same records in Kafka's format.
pub fn batch(values: &[Value], codec: Compression, stamp: Stamp) -> Result<Batch, BatchError> {
    let mut builder = BatchBuilder::new();
    for Record { key, value, headers, .. } in values.iter().copied().map(record) {
        let headers =
            headers.into_iter().map(|h| batch::Header { key: h.key, value: h.value }).collect();
        builder.push(&batch::Record { timestamp: 1, key, value, headers });
    }
    builder.finish(codec, Some(stamp))
}

/// Checks a batch, and identifies each of its records.
pub fn identify_batch(batch: &Batch) -> Result<Vec<Seen>, BatchError> {
    batch.verify_checksum()?;
    let mut seen = Vec::new();
    for record in batch.records()? {
        let (offset, batch::Record { key, value, headers, .. }) = record?;
        let headers = headers.into_iter().map(|h| Header { key: h.key, value: h.value }).collect();
        seen.push(identify(&Record { key, value, headers, timestamp: None, offset: offset.0 }));
    }
    Ok(seen)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_recognised() {
        let mut values = Values::default();
        for large in [false, true] {
            let value = values.fresh(large);
            let sent = Record { offset: 9, ..record(value) };
            assert_eq!(identify(&sent), Seen { offset: 9, value, altered: false });
            assert_eq!(sent.value.is_some_and(|bytes| bytes.len() == LARGE_BYTES), large);
        }
    }

    #[test]
    fn any_change_is_noticed() {
        let with_null_key = (1..).map(|n| record(Value(n * 2))).find(|r| r.key.is_none()).unwrap();
        let changes: [fn(&mut Record); 4] = [
            |r| r.key = Some(Bytes::new()),
            |r| r.value = Some(Bytes::from_static(b"other")),
            |r| drop(r.headers.pop()),
            |r| r.headers.clear(),
        ];
        for change in changes {
            let mut changed = with_null_key.clone();
            change(&mut changed);
            assert!(identify(&changed).altered, "{changed:?}");
        }
    }
}
