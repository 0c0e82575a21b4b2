//! `asof produce --expect-offset`. Invariant: input that fits one batch commits whole or not at
//! all. Longer input goes in batches, each of which must directly follow the one before.

use asof_client::{Offset, PartitionOffsets, Producer, Receipt, Record};

use crate::failure::Failure;

/// The most that a batch takes besides its records, and a record or a header besides its fields.
const BATCH_FRAMING_BYTES: usize = 61;
const RECORD_FRAMING_BYTES: usize = 36;
const HEADER_FRAMING_BYTES: usize = 10;

/// The lines that will be the next batch.
pub struct Gathered {
    partition: u32,
    expected: Offset,
    lines: Vec<(u64, Record)>,
    size_bytes: usize,
}

impl Gathered {
    pub fn new(partition: u32, expected: Offset) -> Self {
        Self { partition, expected, lines: Vec::new(), size_bytes: BATCH_FRAMING_BYTES }
    }

    /// Adds a line. If that takes a new batch, sends the old one and gives its receipts.
    pub async fn add(
        &mut self,
        producer: &Producer,
        line: u64,
        record: Record,
    ) -> Vec<(u64, Receipt)> {
        let size_bytes = size_bytes(&record);
        let fits = self.size_bytes + size_bytes <= producer.max_message_bytes();
        let receipts = if fits { Vec::new() } else { self.send(producer).await };
        self.lines.push((line, record));
        self.size_bytes += size_bytes;
        receipts
    }

    pub async fn send(&mut self, producer: &Producer) -> Vec<(u64, Receipt)> {
        if self.lines.is_empty() {
            return Vec::new();
        }
        let next = Self::new(self.partition, self.expected.plus(self.lines.len() as u32));
        let Self { partition, expected, lines, .. } = std::mem::replace(self, next);
        let (lines, records): (Vec<_>, Vec<_>) = lines.into_iter().unzip();
        let first = producer.append_at(partition, expected, records).await;
        lines.into_iter().zip(0..).map(|(line, place)| (line, first.plus(place))).collect()
    }
}

/// Tests the conditions where there was no record to carry them, so that a success always means
/// that they held.
pub fn check_alone(
    now: &PartitionOffsets,
    expected: Option<Offset>,
    claim: Option<u64>,
) -> Result<(), Failure> {
    let why = match (expected, claim) {
        _ if now.is_frozen() => "the partition is frozen".to_owned(),
        (_, Some(claim)) if now.claim != Some(claim) => {
            format!("claim {claim} is not the partition's current claim")
        }
        (Some(expected), _) if expected != now.end => {
            format!("the partition ends at offset {}, not {expected}", now.end)
        }
        _ => return Ok(()),
    };
    Err(Failure::refused(format!("the input is empty, and {why}")))
}

fn size_bytes(record: &Record) -> usize {
    let len = |field: &Option<bytes::Bytes>| field.as_ref().map_or(0, bytes::Bytes::len);
    let headers =
        record.headers.iter().map(|it| HEADER_FRAMING_BYTES + it.key.len() + len(&it.value));
    RECORD_FRAMING_BYTES + len(&record.key) + len(&record.value) + headers.sum::<usize>()
}
