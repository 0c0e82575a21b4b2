//! A page of one partition's records. Invariant: a page is bounded in records and in bytes, and
//! says what it has cut short and as of which offset it holds.

use std::sync::Arc;

use asof_proto::v1::{self, read_request::From};
use bytes::Bytes;
use futures_util::TryStreamExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, TIMEOUT_MS};
use crate::{Node, access::Caller, call::Deadline};

const PAGE_RECORDS: usize = 25;
const PAGE_GAPS: usize = 2 * PAGE_RECORDS;
const SHOWN_BYTES: usize = 16 << 10;
const SHOWN_HEADERS: usize = 32;
const SHOWN_HEADER_BYTES: usize = 512;
/// A larger payload is not decoded.
const DECODED_BYTES: usize = 1 << 20;
/// How many responses without a record a page waits through. The first never has one.
const EMPTY_RESPONSES: usize = 3;

#[derive(Deserialize)]
pub(super) struct Wanted {
    topic: String,
    #[serde(default)]
    partition: u32,
    /// With neither an offset nor a time, the last page is shown.
    offset: Option<u64>,
    time: Option<i64>,
    /// Wait a moment for records after `offset`, and skip to the last page if that is further.
    #[serde(default)]
    tail: bool,
}

pub(super) async fn page(node: Arc<Node>, caller: Caller, wanted: Wanted) -> Answer {
    let Wanted { topic, partition, offset, time, tail } = wanted;
    let (partitions, timeout_ms) = (vec![partition], TIMEOUT_MS);
    let request = v1::OffsetsRequest { topic: topic.clone(), partitions, timeout_ms };
    let bounds = node.offsets(&caller, request).await?.partitions.pop().unwrap_or_default();
    let last_page = bounds.end.saturating_sub(PAGE_RECORDS as u64).max(bounds.start);
    let from = Some(match (offset, time) {
        (Some(offset), _) if tail => From::FromOffset(offset.max(last_page)),
        (None, Some(time)) => From::FromTimestamp(time),
        (offset, _) => From::FromOffset(offset.unwrap_or(last_page)),
    });
    let request = v1::ReadRequest { topic, partition, from, timeout_ms, ..<_>::default() };
    let mut responses = node.read(&caller, request).await?;
    let (mut first, mut next, mut as_of) = (None, 0, bounds.end);
    let (mut records, mut gaps, mut empty) = (Vec::new(), Vec::new(), 0);
    while let Some(response) = responses.try_next().await? {
        first.get_or_insert(response.next_offset);
        let unshown = [
            response.records.get(PAGE_RECORDS - records.len()).map(|record| record.offset),
            response.gaps.get(PAGE_GAPS - gaps.len()).map(|gap| gap.offset),
        ];
        let unshown = unshown.into_iter().flatten().min();
        (next, as_of) = (unshown.unwrap_or(response.next_offset), as_of.max(response.as_of));
        empty += usize::from(response.records.is_empty());
        for record in response.records.iter().take_while(|record| record.offset < next) {
            records.push(show(&node, &caller, record).await);
        }
        gaps.extend(response.gaps.iter().take_while(|gap| gap.offset < next).map(gap));
        let is_full = unshown.is_some() || records.len() == PAGE_RECORDS;
        let is_at_end = next >= bounds.end && !(tail && first == Some(next));
        if is_full || is_at_end || empty == EMPTY_RESPONSES {
            break;
        }
    }
    Ok(json!({
        "records": records,
        "gaps": gaps,
        "first": first,
        "next": next,
        "start": bounds.start,
        "asOf": as_of,
        "frozen": bounds.leader.is_none(),
    }))
}

fn gap(gap: &v1::Gap) -> Value {
    let kind = gap.kind().as_str_name().trim_start_matches("GAP_KIND_").to_lowercase();
    json!({ "offset": gap.offset, "end": gap.end, "kind": kind })
}

async fn show(node: &Node, caller: &Caller, record: &v1::Record) -> Value {
    let header = |it: &v1::Header| {
        let plain = |bytes: &Bytes| plain(bytes, SHOWN_HEADER_BYTES);
        json!({ "key": plain(&it.key), "value": it.value.as_ref().map(plain) })
    };
    json!({
        "offset": record.offset,
        "timestamp": record.timestamp,
        "key": payload(node, caller, record.key.as_ref()).await,
        "value": payload(node, caller, record.value.as_ref()).await,
        "headers": record.headers.iter().take(SHOWN_HEADERS).map(header).collect::<Value>(),
        "headerCount": record.headers.len(),
    })
}

/// As its schema reads it if it has one, and otherwise as it is.
async fn payload(node: &Node, caller: &Caller, bytes: Option<&Bytes>) -> Value {
    let Some(bytes) = bytes else { return Value::Null };
    let mut shown = plain(bytes, SHOWN_BYTES);
    if bytes.len() > DECODED_BYTES {
        return shown;
    }
    match node.decode(caller, bytes, Deadline::after_ms(TIMEOUT_MS)).await {
        Ok(None) => {}
        Ok(Some(decoded)) => {
            match decoded.json {
                Ok(json) => shown = plain(json.as_bytes(), SHOWN_BYTES),
                Err(problem) => shown["problem"] = problem.into(),
            }
            let (subject, version) = (decoded.version.subject.to_string(), decoded.version.number);
            shown["schema"] = json!({ "subject": subject, "version": version });
            shown["bytes"] = bytes.len().into();
        }
        Err(refusal) => shown["problem"] = refusal.message.into(),
    }
    shown
}

/// As text if it is UTF-8, and otherwise in hexadecimal, in at most `limit` bytes.
pub(super) fn plain(bytes: &[u8], limit: usize) -> Value {
    let (form, text, is_cut) = match str::from_utf8(bytes) {
        Ok(text) => {
            ("text", text[..text.floor_char_boundary(limit)].to_owned(), text.len() > limit)
        }
        Err(_) => {
            let pairs: Vec<_> =
                bytes.iter().take(limit / 3).map(|it| format!("{it:02x}")).collect();
            ("hex", pairs.join(" "), pairs.len() < bytes.len())
        }
    };
    json!({ "form": form, "text": text, "cut": is_cut, "bytes": bytes.len() })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_too_long_is_cut_between_characters_and_says_so() {
        let shown = |form, text, cut, bytes| json!({ "form": form, "text": text, "cut": cut, "bytes": bytes });
        assert_eq!(plain("aé".as_bytes(), 3), shown("text", "aé", false, 3));
        assert_eq!(plain("aé".as_bytes(), 2), shown("text", "a", true, 3));
        assert_eq!(plain(b"\xff\x00\x01", 6), shown("hex", "ff 00", true, 3));
    }
}
