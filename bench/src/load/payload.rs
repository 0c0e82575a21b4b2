//! The records that are sent. They are made, encoded and compressed once, before any load.

use anyhow::Result;
use asof_proto::batch::{Batch, BatchBuilder, Compression, Record};
use bytes::Bytes;
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};

const VARIANTS: usize = 32;
const EVENT_BYTES: usize = 200;

/// One batch's worth of records, in the two forms that clients take.
pub struct Variant {
    pub records: Vec<Record>,
    pub batch: Batch,
}

pub struct Payload {
    pub variants: Vec<Variant>,
    pub compression: Compression,
    pub batch_records: u32,
    /// The size of a value, which is what throughput counts.
    pub record_bytes: usize,
}

impl Payload {
    /// Values of 1 KiB that do not compress.
    pub fn random(batch_records: u32) -> Result<Self> {
        Self::new(batch_records, Compression::None, |dice| {
            let mut value = vec![0; 1024];
            dice.fill_bytes(&mut value);
            Record { value: Some(value.into()), ..Record::default() }
        })
    }

    /// Keyed JSON of 200 bytes, under gzip.
    pub fn events(batch_records: u32) -> Result<Self> {
        Self::new(batch_records, Compression::Gzip, event)
    }

    fn new(
        batch_records: u32,
        compression: Compression,
        make: impl Fn(&mut SmallRng) -> Record,
    ) -> Result<Self> {
        let mut dice = SmallRng::seed_from_u64(1);
        let mut variants = Vec::new();
        for _ in 0..VARIANTS {
            let records: Vec<_> = (0..batch_records).map(|_| make(&mut dice)).collect();
            let mut builder = BatchBuilder::new();
            records.iter().for_each(|record| builder.push(record));
            variants.push(Variant { records, batch: builder.finish(compression, None)? });
        }
        let record_bytes = variants[0].records[0].value.as_ref().map_or(0, Bytes::len);
        Ok(Self { variants, compression, batch_records, record_bytes })
    }

    pub fn megabytes(&self, records: u64) -> f64 {
        records as f64 * self.record_bytes as f64 / 1e6
    }
}

fn event(dice: &mut SmallRng) -> Record {
    const KINDS: [&str; 4] = ["order.placed", "order.paid", "order.shipped", "order.returned"];
    const WORDS: [&str; 8] = ["leave", "at", "the", "door", "gift", "wrap", "call", "first"];
    let key = format!("customer-{:07}", dice.random_range(0..10_000_000));
    let mut json = format!(
        r#"{{"id":"{:032x}","kind":"{}","customer":"{key}","at":{},"cents":{},"note":""#,
        dice.random::<u128>(),
        KINDS.choose(dice).unwrap_or(&""),
        dice.random_range(1_767_225_600_000u64..1_767_225_700_000),
        dice.random_range(100..100_000),
    );
    while json.len() < EVENT_BYTES {
        json.extend([WORDS.choose(dice).unwrap_or(&""), " "]);
    }
    json.truncate(EVENT_BYTES - 2);
    json += "\"}";
    Record { key: Some(key.into()), value: Some(json.into()), ..Record::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_keyed_json_of_200_bytes() {
        let payload = Payload::events(8).unwrap();
        for record in payload.variants.iter().flat_map(|variant| &variant.records) {
            let value = record.value.as_ref().unwrap();
            let json: serde_json::Value = serde_json::from_slice(value).unwrap();
            assert_eq!(value.len(), 200);
            assert_eq!(json["customer"].as_str().unwrap().as_bytes(), record.key.as_ref().unwrap());
        }
    }
}
