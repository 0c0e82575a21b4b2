//! Records as JSON lines. Invariant: `parse` recovers every byte, null and
//! header of what `Printed` shows.

use asof_client::{Gap, Header, Record, StoredRecord};
use base64::{Engine, prelude::BASE64_STANDARD};
use bytes::Bytes;
use serde::{
    Deserialize, Serialize, Serializer,
    de::IgnoredAny,
    ser::{SerializeMap, SerializeSeq},
};

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// Each line is one value
    Lines,
    /// Each line is a record, as `asof consume --json` prints it
    Records,
}

/// A record as `consume --json` prints it.
pub struct Printed<'a>(pub &'a StoredRecord);

impl Serialize for Printed<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let record = self.0;
        let mut object = serializer.serialize_map(None)?;
        object.serialize_entry("topic", &*record.topic)?;
        object.serialize_entry("partition", &record.partition)?;
        object.serialize_entry("offset", &record.offset.0)?;
        object.serialize_entry("timestamp", &record.timestamp)?;
        put_pair(&mut object, record.key.as_deref(), record.value.as_deref())?;
        object.serialize_entry("headers", &PrintedHeaders(&record.headers))?;
        object.end()
    }
}

/// A gap as `consume --json --gaps` prints it.
#[derive(Serialize)]
pub struct PrintedGap<'a> {
    topic: &'a str,
    partition: u32,
    offset: u64,
    end: u64,
    gap: String,
}

impl<'a> From<&'a Gap> for PrintedGap<'a> {
    fn from(Gap { topic, partition, offsets, kind, .. }: &'a Gap) -> Self {
        let (offset, end) = (offsets.start.0, offsets.end.0);
        Self { topic, partition: *partition, offset, end, gap: kind.to_string() }
    }
}

/// A record's key, value and headers alone.
pub struct Contents<'a>(pub &'a Record);

impl Serialize for Contents<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        put_pair(&mut object, self.0.key.as_deref(), self.0.value.as_deref())?;
        object.serialize_entry("headers", &PrintedHeaders(&self.0.headers))?;
        object.end()
    }
}

struct PrintedHeaders<'a>(&'a [Header]);

impl Serialize for PrintedHeaders<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut array = serializer.serialize_seq(None)?;
        self.0.iter().try_for_each(|header| array.serialize_element(&PrintedHeader(header)))?;
        array.end()
    }
}

struct PrintedHeader<'a>(&'a Header);

impl Serialize for PrintedHeader<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut object = serializer.serialize_map(None)?;
        put_pair(&mut object, Some(&self.0.key), self.0.value.as_deref())?;
        object.end()
    }
}

fn put_pair<M: SerializeMap>(
    object: &mut M,
    key: Option<&[u8]>,
    value: Option<&[u8]>,
) -> Result<(), M::Error> {
    for (name, name_base64, bytes) in [("key", "key_base64", key), ("value", "value_base64", value)]
    {
        match bytes.map(str::from_utf8).transpose() {
            Ok(text) => object.serialize_entry(name, &text)?,
            Err(_) => {
                object.serialize_entry(name_base64, &bytes.map(|it| BASE64_STANDARD.encode(it)))?
            }
        }
    }
    Ok(())
}

/// Unknown fields are errors: other JSON would silently become null records.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a record")]
struct Parsed {
    #[serde(rename = "topic")]
    _topic: Option<IgnoredAny>,
    partition: Option<u32>,
    #[serde(rename = "offset")]
    _offset: Option<IgnoredAny>,
    timestamp: Option<i64>,
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
    headers: Option<Vec<ParsedHeader>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a header with a key and a value")]
struct ParsedHeader {
    key: Option<String>,
    key_base64: Option<String>,
    value: Option<String>,
    value_base64: Option<String>,
}

/// The record on a line, with the partition that it came from.
pub fn parse(line: &[u8]) -> Result<Record, String> {
    let parsed: Parsed = parse_object(line)?;
    let mut record = Record::default();
    record.partition = parsed.partition;
    record.timestamp = parsed.timestamp;
    record.key = either("key", parsed.key, parsed.key_base64)?;
    record.value = either("value", parsed.value, parsed.value_base64)?;
    for header in parsed.headers.unwrap_or_default() {
        let key = either("key", header.key, header.key_base64)?.ok_or("a header has no key")?;
        record
            .headers
            .push(Header { key, value: either("value", header.value, header.value_base64)? });
    }
    Ok(record)
}

/// Parses a line that must be one JSON object.
pub fn parse_object<'a, T: Deserialize<'a>>(line: &'a [u8]) -> Result<T, String> {
    if !line.trim_ascii_start().starts_with(b"{") {
        return Err("it is not a JSON object".into());
    }
    serde_json::from_slice(line).map_err(|error| {
        // The parser sees one line at a time, so its own line number is always 1.
        error.to_string().replace(" at line 1 column ", " at column ")
    })
}

fn either(
    name: &str,
    text: Option<String>,
    base64: Option<String>,
) -> Result<Option<Bytes>, String> {
    match (text, base64) {
        (text, None) => Ok(text.map(Bytes::from)),
        (None, Some(base64)) => match BASE64_STANDARD.decode(base64) {
            Ok(bytes) => Ok(Some(bytes.into())),
            Err(error) => Err(format!("{name}_base64 is not base64: {error}")),
        },
        (Some(_), Some(_)) => Err(format!("it has both {name} and {name}_base64")),
    }
}
