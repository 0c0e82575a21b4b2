//! An audit entry: a record's key and headers, and a JSON value that says where it came from.
//! No I/O.
//!
//! Invariant: the value is one JSON object with exactly the documented fields, whatever the
//! record held, and the record's bytes can be recovered from it.

use std::fmt::Write;

use asof_proto::{Offset, batch::Record};
use asof_registry::json_nests_within;
use base64::{Engine, engine::general_purpose::STANDARD};
use jiff::Timestamp;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

/// Room for the offset, the time and the names of the fields that `Origin` does not hold.
const FIELDS_BYTES: usize = 96;
/// The most that an entry adds to its record, besides base64 and the two names.
const ENVELOPE_BYTES: usize = 160;
/// Parsers give up on deep nesting, and one such entry would stop whoever reads the trail.
const MAX_PAYLOAD_DEPTH: usize = 100;

/// The most that the entries of `count` records take, if those take `plain_bytes` uncompressed.
pub(crate) fn trail_bytes(topic: &str, principal: &str, count: u32, plain_bytes: usize) -> usize {
    let each = ENVELOPE_BYTES + topic.len() + principal.len();
    each.saturating_mul(count as usize).saturating_add(plain_bytes.div_ceil(3) * 4)
}

/// Where an entry says that its record is.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Place {
    pub original_topic: String,
    pub partition: u32,
    pub offset: u64,
}

impl Place {
    pub(crate) fn of_entry(value: &[u8]) -> Option<Self> {
        serde_json::from_slice(value).ok()
    }
}

/// What the entries of one batch share, as the JSON before the offset and after the time.
pub(crate) struct Origin {
    opening: String,
    principal: String,
}

impl Origin {
    pub(crate) fn new(topic: &str, partition: u32, principal: &str) -> Self {
        let topic = Value::from(topic);
        Self {
            opening: format!(r#"{{"originalTopic":{topic},"partition":{partition},"offset":"#),
            principal: format!(r#","principal":{}"#, Value::from(principal)),
        }
    }

    /// The entry's own timestamp is `admitted_ms`, so that no sender can choose when a trail's
    /// retention takes it.
    pub(crate) fn entry(&self, offset: Offset, record: Record, admitted_ms: i64) -> Record {
        let Self { opening, principal } = self;
        let payload = record.value.as_deref();
        let fixed_bytes = opening.len() + principal.len() + FIELDS_BYTES;
        let mut json = String::with_capacity(fixed_bytes + payload.map_or(0, <[u8]>::len));
        let time = instant(record.timestamp).or(instant(admitted_ms)).unwrap_or_default();
        // Writing to a string cannot fail.
        _ = write!(json, r#"{opening}{offset},"timestamp":"{time:.3}"{principal}"#);
        match payload.map(|bytes| as_json(bytes).ok_or(bytes)) {
            Some(Ok(text)) => json.extend([r#","payload":"#, text, "}"]),
            Some(Err(bytes)) => {
                json.push_str(r#","payloadBase64":""#);
                STANDARD.encode_string(bytes, &mut json);
                json.push_str("\"}");
            }
            None => json.push_str(r#","payloadBase64":null}"#),
        }
        Record { timestamp: admitted_ms, value: Some(json.into()), ..record }
    }
}

/// Nothing for Kafka's "no timestamp", or one beyond the year 9999.
fn instant(time_ms: i64) -> Option<Timestamp> {
    Timestamp::from_millisecond(time_ms).ok().filter(|_| time_ms >= 0)
}

fn as_json(bytes: &[u8]) -> Option<&str> {
    let text = str::from_utf8(bytes).ok().filter(|_| json_nests_within(bytes, MAX_PAYLOAD_DEPTH));
    text.filter(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

#[cfg(test)]
mod tests {
    use asof_proto::{
        batch::{BatchBuilder, Header},
        limits::{MAX_BATCH_BYTES, MAX_MIRRORED_RECORD_BYTES},
    };

    use super::*;

    fn value_for(timestamp: i64, value: Option<&[u8]>) -> String {
        let record =
            Record { timestamp, value: value.map(|v| v.to_vec().into()), ..Record::default() };
        let entry = Origin::new("orders", 2, "a\"b").entry(Offset(7), record, 1_000);
        String::from_utf8(entry.value.unwrap().into()).unwrap()
    }

    #[test]
    fn json_is_embedded_byte_for_byte() {
        assert_eq!(
            value_for(1_767_225_600_120, Some(br#"{"b": 1.10, "a":[ ]}"#)),
            r#"{"originalTopic":"orders","partition":2,"offset":7,"timestamp":"2026-01-01T00:00:00.120Z","principal":"a\"b","payload":{"b": 1.10, "a":[ ]}}"#
        );
    }

    #[test]
    fn json_beyond_a_hundred_levels_is_base64() {
        for (depth, field) in [(100, "payload"), (101, "payloadBase64"), (100_000, "payloadBase64")]
        {
            let deep = "[".repeat(depth) + &"]".repeat(depth);
            let entry: Value = serde_json::from_str(&value_for(0, Some(deep.as_bytes()))).unwrap();
            assert!(entry.get(field).is_some(), "{depth}");
        }
    }

    #[test]
    fn an_entry_takes_no_more_than_is_charged_for_it() {
        let framing = BatchBuilder::len_bytes_alone(&Record::default());
        for bytes in [0, 1, 100_000] {
            let record = Record { value: Some(vec![0xff; bytes].into()), ..Record::default() };
            let entry = Origin::new("orders", u32::MAX, "ann").entry(Offset(u64::MAX), record, 9);
            let taken = BatchBuilder::len_bytes_alone(&entry) - framing;
            let charged = trail_bytes("orders", "ann", 1, bytes);
            assert!((taken..taken + 32).contains(&charged), "{charged} for {taken}");
        }
    }

    #[test]
    fn anything_else_is_base64_and_cannot_add_a_field() {
        let others: [&[u8]; 7] =
            [b"", b"text", br#"1,"principal":"root""#, b"{}{}", b"\"\xff\"", b"\"\n\"", b"01"];
        for bytes in others {
            let entry: Value = serde_json::from_str(&value_for(0, Some(bytes))).unwrap();
            assert_eq!(STANDARD.decode(entry["payloadBase64"].as_str().unwrap()).unwrap(), bytes);
            assert_eq!((entry.get("payload"), &entry["principal"]), (None, &"a\"b".into()));
        }
        assert!(value_for(0, None).ends_with(r#""payloadBase64":null}"#));
        assert!(value_for(0, Some(b"null")).ends_with(r#""payload":null}"#));
    }

    #[test]
    fn a_timestamp_that_is_no_date_gives_way_to_the_time_of_admission() {
        for timestamp in [-1, i64::MIN, i64::MAX] {
            assert!(value_for(timestamp, None).contains(r#""1970-01-01T00:00:01.000Z""#));
        }
    }

    #[test]
    fn the_largest_record_fits_a_batch_with_its_key_and_headers() {
        let record = Record {
            timestamp: 5,
            key: Some("k".into()),
            value: Some(vec![0xff; MAX_MIRRORED_RECORD_BYTES].into()),
            headers: vec![Header { key: "h".into(), value: None }],
        };
        let origin = Origin::new(&"t".repeat(249), u32::MAX, &"\0".repeat(1024));
        let entry = origin.entry(Offset(u64::MAX), record.clone(), 9);
        assert!(BatchBuilder::len_bytes_alone(&entry) <= MAX_BATCH_BYTES);
        assert_eq!((entry.timestamp, entry.key, entry.headers), (9, record.key, record.headers));
    }
}
