//! What a run does to audit settings, and what it makes of a trail's entries.
//!
//! Invariant: `audit.required` is only ever turned on, so whatever comes of the other changes,
//! every write that begins after one success must be mirrored.

use asof_proto::v1::{self, AlterTopicRequest, CreateTopicRequest, Record};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use rand::{Rng, RngExt};
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{history::Mirrored, payload};

/// The cluster makes the first. The second may have been made as an ordinary topic beforehand.
pub const TRAILS: [&str; 2] = ["trail-made", "trail-adopted"];

/// A request to the cluster.
#[derive(Clone, Debug)]
pub enum Change {
    /// Makes an empty topic, to be named as a trail.
    Create(CreateTopicRequest),
    /// Gives a trail more partitions.
    Grow(AlterTopicRequest),
    /// Turns `audit.required` on, and names a trail.
    Require(AlterTopicRequest),
}

impl Change {
    /// Some change that concerns `topic`.
    pub fn random(dice: &mut impl Rng, topic: &str, timeout_ms: u32) -> Self {
        let trail = TRAILS[dice.random_range(0..TRAILS.len())].to_owned();
        match dice.random_range(0..5) {
            0 => Self::Create(CreateTopicRequest {
                name: TRAILS[1].into(),
                timeout_ms,
                ..<_>::default()
            }),
            1 => Self::Grow(AlterTopicRequest {
                name: trail,
                partitions: Some(2),
                timeout_ms,
                ..<_>::default()
            }),
            _ => Self::require(topic, &trail, timeout_ms),
        }
    }

    /// Has `topic` mirrored to `trail`.
    pub fn require(topic: &str, trail: &str, timeout_ms: u32) -> Self {
        let settings = [("audit.required", "true"), ("audit.topic", trail)];
        let settings = settings.into_iter().map(|(k, v)| (k.into(), v.into())).collect();
        Self::Require(AlterTopicRequest {
            name: topic.into(),
            settings,
            timeout_ms,
            ..<_>::default()
        })
    }
}

/// Once nothing is owed, a request to read each partition of each trail whole.
pub fn final_reads(status: &v1::StatusResponse) -> Result<Vec<v1::ReadRequest>, String> {
    if !status.healthy || !status.audit_lags.is_empty() {
        return Err(format!("healthy: {}, lag: {:?}", status.healthy, status.audit_lags));
    }
    let trails = status.partitions.iter().filter(|it| TRAILS.contains(&it.topic.as_str()));
    let read = |trail: &v1::PartitionStatus| v1::ReadRequest {
        topic: trail.topic.clone(),
        partition: trail.partition,
        until: Some(v1::read_request::Until::UntilEnd(true)),
        ..v1::ReadRequest::default()
    };
    Ok(trails.map(read).collect())
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Entry {
    original_topic: String,
    partition: u32,
    offset: u64,
    #[serde(default, deserialize_with = "even_null")]
    payload: Option<Box<RawValue>>,
    payload_base64: Option<String>,
}

fn even_null<'de, D: serde::Deserializer<'de>>(json: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Box::deserialize(json).map(Some)
}

/// Rebuilds the record that an entry stands for, and identifies it. `place` gives the history's
/// number for a topic's partition.
pub fn identify(found: &Record, place: impl Fn(&str, u32) -> u32) -> Mirrored {
    let rebuilt = || {
        let json = found.value.as_deref()?;
        let entry: Entry = serde_json::from_slice(json).ok()?;
        let value = match (entry.payload, entry.payload_base64) {
            // From the bytes, since a parser drops the white space around a value.
            (Some(_), None) => {
                let (_, text) = str::from_utf8(json).ok()?.split_once(r#","payload":"#)?;
                Some(Bytes::copy_from_slice(text.strip_suffix('}')?.as_bytes()))
            }
            (None, Some(text)) => Some(STANDARD.decode(text).ok()?.into()),
            (None, None) => None,
            (Some(_), Some(_)) => return None,
        };
        let seen = payload::identify(&Record { value, offset: entry.offset, ..found.clone() });
        Some(Mirrored { partition: place(&entry.original_topic, entry.partition), seen })
    };
    rebuilt().unwrap_or_else(|| Mirrored { partition: u32::MAX, seen: payload::identify(found) })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::history::{Seen, Value};

    #[test]
    fn an_entry_is_held_to_every_byte_of_its_record() {
        let value = Value(3);
        let sent = payload::record(value);
        let seen = |field: String| {
            let json = format!(r#"{{"originalTopic":"t","partition":1,"offset":9,{field}}}"#);
            identify(&Record { value: Some(json.into()), ..sent.clone() }, |_, p| p + 4)
        };
        let base64 = STANDARD.encode(sent.value.as_ref().unwrap());
        let whole = Mirrored { partition: 5, seen: Seen { offset: 9, value, altered: false } };
        assert_eq!(seen(format!(r#""payloadBase64":"{base64}""#)), whole);
        for other in [r#""payloadBase64":"AA==""#, r#""payloadBase64":null"#, r#""payload":1"#] {
            assert!(seen(other.into()).seen.altered, "{other}");
        }
        assert_eq!(seen("rubbish".into()).partition, u32::MAX);
    }
}
