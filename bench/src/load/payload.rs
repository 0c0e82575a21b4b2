//! The records that are sent. They are made, encoded and compressed once, before any load.

use anyhow::{Result, ensure};
use asof_proto::batch::{Batch, BatchBuilder, Compression, Record};
use bytes::Bytes;
use clap::ValueEnum;
use rand::{Rng, RngExt, SeedableRng, rngs::SmallRng, seq::IndexedRandom};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

const VARIANTS: usize = 32;
const EVENT_BYTES: usize = 200;

/// How events are encoded where a topic checks them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Schema {
    Json,
    Avro,
}

impl Schema {
    /// That of the first schema in a registry.
    const ID: u32 = 1;

    /// Makes it the schema of a topic's values, through the node whose HTTP address is given.
    pub fn register(self, address: &str, topic: &str) -> Result<()> {
        let url = format!("http://{address}/subjects/{topic}-value/versions");
        let request = ureq::post(url).config().proxy(None).build();
        let answer: Value = request.send_json(self.registration())?.body_mut().read_json()?;
        ensure!(answer["id"] == Self::ID, "the schema's registration was answered with {answer}");
        Ok(())
    }

    fn registration(self) -> Value {
        let names = ["id", "kind", "customer", "at", "cents", "note"];
        let fields = |number| {
            names.map(|it| (it, if matches!(it, "at" | "cents") { number } else { "string" }))
        };
        let (format, schema) = match self {
            Self::Json => {
                let properties =
                    fields("integer").map(|(name, of)| (name.into(), json!({ "type": of })));
                let properties = Map::from_iter(properties);
                ("JSON", json!({ "type": "object", "properties": properties, "required": names }))
            }
            Self::Avro => {
                let fields = fields("long").map(|(name, of)| json!({ "name": name, "type": of }));
                ("AVRO", json!({ "type": "record", "name": "Event", "fields": fields }))
            }
        };
        json!({ "schemaType": format, "schema": schema.to_string() })
    }
}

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

    /// Keyed events of 200 bytes, under gzip. Without a schema they are bare JSON.
    pub fn events(batch_records: u32, schema: Option<Schema>) -> Result<Self> {
        Self::new(batch_records, Compression::Gzip, |dice| event(dice, schema))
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

fn event(dice: &mut SmallRng, schema: Option<Schema>) -> Record {
    const KINDS: [&str; 4] = ["order.placed", "order.paid", "order.shipped", "order.returned"];
    const WORDS: [&str; 8] = ["leave", "at", "the", "door", "gift", "wrap", "call", "first"];
    let id = format!("{:032x}", dice.random::<u128>());
    let kind = KINDS.choose(dice).unwrap_or(&"");
    let key = format!("customer-{:07}", dice.random_range(0..10_000_000));
    let at = dice.random_range(1_767_225_600_000u64..1_767_225_700_000);
    let cents = dice.random_range(100..100_000);

    let mut value = Vec::new();
    if schema.is_some() {
        value.push(0);
        value.extend(Schema::ID.to_be_bytes());
    }
    let tail: &[u8] = if schema == Some(Schema::Avro) {
        for text in [id.as_str(), kind, &key] {
            avro_long(&mut value, text.len() as u64);
            value.extend(text.bytes());
        }
        avro_long(&mut value, at);
        avro_long(&mut value, cents);
        // The note is always long enough for its length to take two bytes.
        let note_bytes = EVENT_BYTES - value.len() - 2;
        avro_long(&mut value, note_bytes as u64);
        b""
    } else {
        value.extend(format!(r#"{{"id":"{id}","kind":"{kind}","customer":"{key}","#).bytes());
        value.extend(format!(r#""at":{at},"cents":{cents},"note":""#).bytes());
        b"\"}"
    };
    while value.len() < EVENT_BYTES {
        value.extend(WORDS.choose(dice).unwrap_or(&"").bytes().chain(*b" "));
    }
    value.truncate(EVENT_BYTES - tail.len());
    value.extend(tail);
    Record { key: Some(key.into()), value: Some(value.into()), ..Record::default() }
}

fn avro_long(out: &mut Vec<u8>, natural: u64) {
    let mut zigzag = natural << 1;
    while zigzag >= 0x80 {
        out.push(zigzag as u8 | 0x80);
        zigzag >>= 7;
    }
    out.push(zigzag as u8);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_is_keyed_json_of_200_bytes() {
        let payload = Payload::events(8, None).unwrap();
        for record in payload.variants.iter().flat_map(|variant| &variant.records) {
            let value = record.value.as_ref().unwrap();
            let json: serde_json::Value = serde_json::from_slice(value).unwrap();
            assert_eq!(value.len(), 200);
            assert_eq!(json["customer"].as_str().unwrap().as_bytes(), record.key.as_ref().unwrap());
        }
    }
}
