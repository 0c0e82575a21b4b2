//! Batches, their records, and the numbers that come with a write.

use std::time::{SystemTime, UNIX_EPOCH};

use asof_proto::{
    batch::{Compression, HEADER_BYTES},
    v1::{
        AppendRequest, BeginRestoreRequest, ClaimRequest, CreateTopicRequest, FillRequest,
        append_request::Payload, restore_client::RestoreClient,
    },
};
use bytes::Bytes;

use crate::{
    case::{Answer, Case, case},
    kafka::{batch_of, forged, one, record},
    node::{Node, TIMEOUT_MS, call, coded},
    support::append_request,
};

/// Around a value of some megabytes, in a record with no key and no headers.
const RECORD_BYTES: usize = 13;

fn append(node: &Node, topic: &str, batch: Bytes) -> Answer {
    let payload = Some(Payload::Batch(batch));
    node.append(AppendRequest { payload, ..append_request(topic, 0, &[""]) })
}

fn varint(number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    prost::encoding::encode_varint(2 * number as u64, &mut bytes);
    bytes
}

fn with_payload(codec: Compression, payload: &[u8]) -> Bytes {
    forged(&one(""), |batch| {
        batch[22] = codec as u8;
        batch.splice(HEADER_BYTES.., payload.iter().copied());
    })
}

/// A batch of one record, which after its null key has `fields` and `zeros`. The zstd frame is
/// written out here, so that it can hold what no builder would make.
fn squeezed(fields: &[u8], zeros: usize) -> Bytes {
    const BLOCK_BYTES: usize = 128 << 10;
    let [raw, run, last] = [0, 2, 1];
    let block = |kind: usize, bytes: usize| (kind | (bytes << 3)).to_le_bytes()[..3].to_vec();
    let head = [&varint(4 + fields.len() + zeros)[..], &[0, 0, 0, 1], fields].concat();
    let mut frame = [vec![0x28, 0xb5, 0x2f, 0xfd, 0, 0x38], block(raw, head.len()), head].concat();
    for start in (0..zeros).step_by(BLOCK_BYTES) {
        frame.extend(block(run, BLOCK_BYTES.min(zeros - start)));
        frame.push(0);
    }
    frame.extend(block(last, 0));
    with_payload(Compression::Zstd, &frame)
}

fn record_of(bytes: usize) -> Bytes {
    squeezed(&varint(bytes - RECORD_BYTES), bytes - RECORD_BYTES + 1)
}

fn inflated(node: &Node, bytes: usize) -> Answer {
    if bytes >= 1 << 30 {
        let mebibyte = batch_of(&[record(1, vec![0; 1 << 20])], Compression::Gzip, None);
        let bomb = with_payload(Compression::Gzip, &mebibyte[HEADER_BYTES..].repeat(bytes >> 20));
        let code = node.kafka().produce("t", bomb).unwrap_err();
        assert_eq!(coded(code, None), Err("MESSAGE_TOO_LARGE: ".into()));
    }
    append(node, &node.topic(""), record_of(bytes))
}

fn ahead(node: &Node, lead_ms: usize) -> Answer {
    let topic = node.topic("--set retention.ms=86400000");
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64;
    append(node, &topic, batch_of(&[record(now_ms + lead_ms as i64, "")], Compression::None, None))
}

fn claim(node: &Node, number: usize) -> Answer {
    let (topic, number) = (node.topic(""), Some(number as u64));
    let request = ClaimRequest { topic, number, timeout_ms: TIMEOUT_MS, ..Default::default() };
    call(node.cluster.grpc(1).log().claim(request)).map(drop)
}

/// Begins to restore a new topic, and gives its name.
pub fn begin_restore(node: &Node, backup: String) -> Result<String, String> {
    let topic =
        CreateTopicRequest { name: node.fresh(), timeout_ms: TIMEOUT_MS, ..Default::default() };
    let request = BeginRestoreRequest { topic: Some(topic), backup, ..Default::default() };
    call(RestoreClient::new(node.channel()).begin_restore(request)).map(|topic| topic.name)
}

fn restore_at(node: &Node, offset: usize) -> Answer {
    let (topic, offset) = (begin_restore(node, "b".into()).unwrap(), offset as u64);
    let request = FillRequest { topic, offset, timeout_ms: TIMEOUT_MS, ..Default::default() };
    call(RestoreClient::new(node.channel()).fill(request)).map(drop)
}

pub fn cases() -> Vec<Case> {
    vec![
        case("A batch as it is stored, unless `max.message.bytes` is set", "is {}", |node, n| {
            append(node, &node.topic(""), one(vec![0; n - HEADER_BYTES - RECORD_BYTES]))
        }),
        case("A batch's records once decompressed", "more than {} bytes", inflated).and(1 << 30),
        case("Headers of a record", "more than {} headers", |node, n| {
            append(node, "t", squeezed(&[vec![1], varint(n)].concat(), 2 * n))
        })
        .and(30_000_000),
        case(
            "A record that is [mirrored](audit.md), uncompressed, with its key and headers",
            "may have {}",
            |node, n| append(node, &node.topic("--set audit.required=true"), record_of(n)),
        ),
        // The clock moves on while the batch is on its way.
        case(
            "A timestamp's lead on the node's clock, by default, with `retention.ms` or `min.compaction.lag.ms`",
            "is {}",
            ahead,
        )
        .give_or_take(TIMEOUT_MS as usize),
        case("A [claim's](conditions.md) number", "from 1 to {}", claim),
        case("The offset at which a restore or an import starts", "at most {}", restore_at),
    ]
}
