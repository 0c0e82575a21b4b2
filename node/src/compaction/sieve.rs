//! A round's two passes: finding each key's latest offset, and packing what survives.

use std::{collections::HashMap, mem, ops::Range};

use asof_proto::{
    Offset,
    batch::{Batch, BatchBuilder, BatchError, Compression, Item, Record},
    limits::MAX_BATCH_BYTES,
};
use ring::digest::{SHA256, digest};

use super::Kept;

/// As many keys as fill a table of 50 MiB.
const MAX_KEYS: usize = 7 << 18;
/// A new batch takes no record that would make it larger than this, uncompressed.
const BATCH_BYTES: usize = 256 << 10;
/// A batch this large that loses nothing is kept as it is.
const WHOLE_BATCH_BYTES: usize = 16 << 10;
/// An entry takes no more batches once it is this large.
const ENTRY_BYTES: usize = 1 << 20;

/// Half of a key's SHA-256. Nobody can find a second key with a given one.
type Fingerprint = [u8; 16];

fn fingerprint(key: &[u8]) -> Fingerprint {
    digest(&SHA256, key).as_ref().first_chunk().copied().unwrap_or_default()
}

/// The latest offset of each key among some consecutive offsets.
pub(crate) struct Latest {
    /// Never iterated, so its order has no effect.
    offsets: HashMap<Fingerprint, Offset>,
    max_keys: usize,
    records: u64,
    /// Where the offsets that it has seen end.
    pub reach: Offset,
}

impl Latest {
    pub(crate) fn new(from: Offset) -> Self {
        Self::with_room(from, MAX_KEYS)
    }

    pub(super) fn with_room(from: Offset, max_keys: usize) -> Self {
        Self { offsets: HashMap::new(), max_keys, records: 0, reach: from }
    }

    /// Takes in a batch's offsets from `reach` up to `limit`. False if it has no room for all.
    pub(crate) fn add(&mut self, batch: &Batch, limit: Offset) -> Result<bool, BatchError> {
        for item in batch.items(self.reach..limit)? {
            let item = item?;
            if let Item::Record(offset, Record { key: Some(key), .. }) = &item {
                let key = fingerprint(key);
                if let Some(latest) = self.offsets.get_mut(&key) {
                    *latest = *offset;
                } else if self.offsets.len() < self.max_keys {
                    self.offsets.insert(key, *offset);
                } else {
                    return Ok(false);
                }
                self.records += 1;
            }
            self.reach = item.end();
        }
        Ok(true)
    }

    /// About how many of its records' `bytes` will survive.
    pub(crate) fn surviving(&self, bytes: u64) -> u64 {
        (bytes as f64 * self.offsets.len() as f64 / self.records.max(1) as f64) as u64
    }
}

/// What the records of one batch have in common.
#[derive(Clone, Copy, PartialEq)]
struct Form {
    compression: Compression,
    append_time: Option<i64>,
    leader_epoch: i32,
}

impl Form {
    fn of(batch: &Batch) -> Self {
        Self {
            compression: batch.compression(),
            append_time: batch.append_time(),
            leader_epoch: batch.leader_epoch(),
        }
    }
}

/// Turns a partition's batches, in order, into the entries that replace them.
///
/// A new batch covers the gap before its first record and ends with its last, so that a Kafka
/// consumer who asks for a removed offset is given the next record that is left.
pub(crate) struct Sieve {
    latest: Latest,
    /// Tombstones before this offset go.
    pub expired_before: Offset,
    /// For the simulator: lose each key's latest record too.
    pub drops_latest: bool,
    /// Where the offsets that it has seen end.
    pub next: Offset,
    /// The batch under way, its first offset and its form.
    open: Option<(BatchBuilder, Offset, Form)>,
    /// Where the batches end, that one included.
    covered: Offset,
    entry: Kept,
    entry_bytes: usize,
    finished: Vec<Kept>,
}

impl Sieve {
    pub(crate) fn new(latest: Latest, start: Offset, expired_before: Offset) -> Self {
        Self {
            entry: empty(latest.reach),
            latest,
            expired_before,
            drops_latest: false,
            next: start,
            open: None,
            covered: start,
            entry_bytes: 0,
            finished: Vec::new(),
        }
    }

    /// Where the round ends.
    pub(crate) fn reach(&self) -> Offset {
        self.latest.reach
    }

    fn survives(&self, offset: Offset, record: &Record) -> bool {
        // One without a key was written before the topic was compacted, and nothing replaces it.
        let Some(key) = &record.key else { return true };
        let latest = self.latest.offsets.get(&fingerprint(key));
        latest.is_none_or(|&latest| latest <= offset && !self.drops_latest)
            && (record.value.is_some() || offset >= self.expired_before)
    }

    /// Takes in a batch's offsets from `next` on. Markers and aborted records must come as gaps.
    pub(crate) fn add(&mut self, batch: &Batch) -> Result<(), BatchError> {
        let all = batch.base_offset()..batch.end_offset();
        let wanted = self.next.max(all.start)..self.reach().min(all.end);
        let items = batch.items(wanted.clone())?;
        let mut is_whole =
            wanted == all && batch.bytes().len() >= WHOLE_BATCH_BYTES && !batch.is_transactional();
        for item in items.clone() {
            match item? {
                _ if !is_whole => break,
                Item::Record(offset, record) => is_whole = self.survives(offset, &record),
                Item::Gap(..) => {}
            }
        }
        if is_whole {
            self.cover(all.start)?;
        }
        for item in items {
            let Item::Record(offset, record) = item? else { continue };
            if is_whole {
                self.note(offset, &record);
            } else if self.survives(offset, &record) {
                self.push(offset, &record, Form::of(batch))?;
            }
        }
        if is_whole {
            self.covered = all.end;
            self.store(batch.clone());
        }
        self.next = self.next.max(wanted.end);
        Ok(())
    }

    fn push(&mut self, offset: Offset, record: &Record, form: Form) -> Result<(), BatchError> {
        let is_near = |first: Offset| offset.0 - first.0 < u64::from(Batch::MAX_OFFSETS);
        let fits = |(builder, first, open): &(BatchBuilder, Offset, Form)| {
            *open == form && is_near(*first) && builder.len_bytes_with(record) <= BATCH_BYTES
        };
        if !self.open.as_ref().is_some_and(fits) {
            self.close()?;
            if !is_near(self.covered) {
                self.cover(offset)?;
            }
        }
        let covered = mem::replace(&mut self.covered, offset.plus(1));
        let (builder, ..) = self.open.get_or_insert_with(|| (BatchBuilder::new(), covered, form));
        builder.skip((offset.0 - covered.0) as u32);
        builder.push(record);
        self.note(offset, record);
        Ok(())
    }

    fn note(&mut self, offset: Offset, record: &Record) {
        let Kept { max_timestamp, tombstones, .. } = &mut self.entry;
        *max_timestamp = record.timestamp.max(*max_timestamp);
        if record.key.is_some() && record.value.is_none() {
            let first = if tombstones.is_empty() { offset } else { tombstones.start };
            *tombstones = first..offset.plus(1);
        }
    }

    fn close(&mut self) -> Result<(), BatchError> {
        let Some((builder, first, form)) = self.open.take() else { return Ok(()) };
        let mut batch = builder.finish_within(MAX_BATCH_BYTES, form.compression, None)?;
        if batch.bytes().len() > MAX_BATCH_BYTES {
            return Err(BatchError::TooLarge { limit_bytes: MAX_BATCH_BYTES });
        }
        if let Some(time_ms) = form.append_time {
            batch = batch.with_append_time(time_ms);
        }
        self.store(placed(&batch, first, form.leader_epoch)?);
        Ok(())
    }

    /// Closes the batch under way, and declares the offsets from there to `end` a gap.
    fn cover(&mut self, end: Offset) -> Result<(), BatchError> {
        self.close()?;
        while self.covered < end {
            let offsets = (end.0 - self.covered.0).min(Batch::MAX_OFFSETS.into()) as u32;
            self.store(Batch::gap(self.covered, offsets, <_>::default()));
            self.covered = self.covered.plus(offsets);
        }
        Ok(())
    }

    fn store(&mut self, batch: Batch) {
        self.entry_bytes += batch.bytes().len();
        self.entry.batches.push(batch);
        if self.entry_bytes >= ENTRY_BYTES {
            self.finish_entry();
        }
    }

    fn finish_entry(&mut self) {
        self.finished.push(mem::replace(&mut self.entry, empty(self.latest.reach)));
        self.entry_bytes = 0;
    }

    /// The entries that are complete. Once `next` is at the round's end, that is all of them.
    pub(crate) fn take(&mut self) -> Result<Vec<Kept>, BatchError> {
        if self.next >= self.reach() {
            self.cover(self.reach())?;
            if !self.entry.batches.is_empty() {
                self.finish_entry();
            }
        }
        Ok(mem::take(&mut self.finished))
    }
}

fn empty(reach: Offset) -> Kept {
    Kept { batches: Vec::new(), reach, max_timestamp: i64::MIN, tombstones: Range::default() }
}

fn placed(batch: &Batch, first: Offset, leader_epoch: i32) -> Result<Batch, BatchError> {
    let mut bytes = Vec::new();
    batch.write_stamped(&mut bytes, first, leader_epoch);
    Batch::parse(bytes.into())
}
