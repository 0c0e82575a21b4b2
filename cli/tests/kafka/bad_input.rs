//! Bad input costs its sender's connection at most, and writes nothing.

use std::{io::Write, net::Shutdown};

use asof_kafka::{
    AnyRequest, ApiKey, ErrorCode, MAX_REQUEST_BYTES, Request, Visitor, api_versions,
    decode_request, decode_response, encode_request, produce, sample::Sampler,
};
use asof_proto::batch::{Compression, HEADER_BYTES};
use bytes::Bytes;

use crate::{client::*, connect, stories, support::TestCluster};

#[test]
fn on_one_node() {
    let cluster = TestCluster::start(1);
    let mut bystander = connect(&cluster, 1);
    bystander.create("t", 1, &[]);
    bystander.create("kept", 1, &[("immutable", "true")]);
    bystander.produce("kept", one("before")).unwrap();
    stories!(
        &cluster,
        a_bad_frame_closes_its_connection_after_earlier_replies,
        a_client_that_is_too_new_is_told_what_there_is,
        a_bad_batch_is_refused_with_kafkas_code,
        both_framings_of_snappy_give_the_same_records,
        announced_frames_hold_up_nobody,
        damaged_batches_are_refused_or_readable,
        any_request_gets_an_answer_or_a_close,
    );
    assert_eq!(bystander.produce("kept", one("after")), Ok(1));
    assert_eq!(values(&bystander.fetch("kept", 0)), ["before", "after"]);
}

fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

fn a_bad_frame_closes_its_connection_after_earlier_replies(cluster: &TestCluster) {
    let request = |key: u8, version: u8, body: &[u8]| {
        framed(&[&[0, key, 0, version, 0, 0, 0, 1, 0xff, 0xff], body].concat())
    };
    let many = [&200_000_u32.to_be_bytes()[..], &[0; 400_000]].concat();
    for bad in [
        (MAX_REQUEST_BYTES as u32 + 1).to_be_bytes().to_vec(),
        vec![0xff; 4],
        framed(b"\0\x03"),
        b"GET / HTTP/1.1\r\n\r\n".to_vec(),
        request(3, 1, b"\x7f\xff\xff\xff"),
        request(3, 9, b"\0\xff\xff\xff\xff\x0f"),
        request(3, 1, &many),
        request(3, 13, b""),
        request(0, 2, b"\0\x01\0\0\0\0\0\0\0\0"),
        request(200, 0, b""),
    ] {
        let mut kafka = connect(cluster, 1);
        kafka.send(0, &api_versions::Request::default());
        kafka.socket.write_all(&bad).unwrap();
        assert_eq!(kafka.receive::<api_versions::Request>(0).error_code, ErrorCode::NONE);
        assert_eq!(kafka.frame(), None);
    }
}

fn a_client_that_is_too_new_is_told_what_there_is(cluster: &TestCluster) {
    let (mut kafka, request) = (connect(cluster, 1), api_versions::Request::default());
    kafka.send(5, &request);
    let refused = kafka.receive::<api_versions::Request>(0);
    assert_eq!(refused.error_code, ErrorCode::UNSUPPORTED_VERSION);
    let served = kafka.call_at(4, &request);
    assert_eq!((served.error_code, &served.api_keys), (ErrorCode::NONE, &refused.api_keys));
    // Older releases of librdkafka compress only if Produce is listed from 0.
    assert_eq!(
        served.api_keys[0],
        api_versions::Api { api_key: 0, min_version: 0, max_version: 12 }
    );
}

/// A batch whose records are `payload`, said to be compressed with `codec`.
fn with_payload(like: &[u8], codec: Compression, payload: &[u8]) -> Bytes {
    forged(like, |batch| {
        batch[22] = codec as u8;
        batch.splice(HEADER_BYTES.., payload.iter().copied());
    })
}

fn a_bad_batch_is_refused_with_kafkas_code(cluster: &TestCluster) {
    let (mut kafka, good) = (connect(cluster, 1), one("value"));
    let mut flipped = good.to_vec();
    flipped[HEADER_BYTES + 8] ^= 1;
    let zeros = |codec| batch_of(&[record(1, vec![0; 1 << 20])], codec, None);
    // Both formats allow streams end to end, so a gigabyte takes a megabyte or less.
    let bomb = |codec| with_payload(&good, codec, &zeros(codec)[HEADER_BYTES..].repeat(1024));
    let linked = forged(&zeros(Compression::Lz4), |batch| batch[HEADER_BYTES + 4] &= !0x20);
    for (batch, code) in [
        (flipped.into(), ErrorCode::CORRUPT_MESSAGE),
        (Bytes::new(), ErrorCode::INVALID_RECORD),
        (good.slice(..good.len() - 1), ErrorCode::INVALID_RECORD),
        (good.repeat(2).into(), ErrorCode::INVALID_RECORD),
        (forged(&good, |batch| batch[16] = 1), ErrorCode::INVALID_RECORD),
        (forged(&good, |batch| batch[57] = 0x7f), ErrorCode::INVALID_RECORD),
        (forged(&good, |batch| batch[22] = 0x10), ErrorCode::TRANSACTIONAL_ID_AUTHORIZATION_FAILED),
        (forged(&good, |batch| batch[22] = 0x20), ErrorCode::INVALID_RECORD),
        (linked, ErrorCode::INVALID_RECORD),
        (bomb(Compression::Gzip), ErrorCode::MESSAGE_TOO_LARGE),
        (bomb(Compression::Zstd), ErrorCode::MESSAGE_TOO_LARGE),
        (one(vec![0; 9 << 20]), ErrorCode::MESSAGE_TOO_LARGE),
    ] {
        assert_eq!(kafka.produce("t", batch.clone()), Err(code), "{:?}", batch.get(..HEADER_BYTES));
    }
    kafka.submit(&produce::Request { acks: 2, ..production("t", 0, good.clone()) });
    assert_eq!(kafka.outcome(), Err(ErrorCode::INVALID_REQUIRED_ACKS));
    let old = kafka.call_at(6, &production("t", 0, zeros(Compression::Zstd)));
    let code = old.responses[0].partition_responses[0].error_code;
    assert_eq!(code, ErrorCode::UNSUPPORTED_COMPRESSION_TYPE);
    assert_eq!(kafka.offset_at("t", LATEST), Ok((0, -1)));

    kafka.post(&produce::Request { acks: 0, ..production("t", 0, good.slice(1..)) });
    assert_eq!(kafka.frame(), None, "closing is the only way to tell a sender of acks=0");
}

fn both_framings_of_snappy_give_the_same_records(cluster: &TestCluster) {
    let sent: Vec<_> = (1..=100).map(|time| record(time, [time as u8; 1000])).collect();
    let plain = batch_of(&sent, Compression::None, None);
    // A raw block: the length as a varint, then one literal whose length takes four bytes.
    let length = (plain.len() - HEADER_BYTES) as u32;
    let varint = [length as u8 | 0x80, (length >> 7) as u8 | 0x80, (length >> 14) as u8];
    let block = [&varint[..], &[63 << 2], &(length - 1).to_le_bytes(), &plain[HEADER_BYTES..]];
    let raw = with_payload(&plain, Compression::Snappy, &block.concat());
    let mut kafka = connect(cluster, 1);
    for (topic, batch) in [("raw", raw), ("xerial", batch_of(&sent, Compression::Snappy, None))] {
        kafka.create(topic, 1, &[]);
        assert_eq!(kafka.produce(topic, batch), Ok(0));
        assert_eq!(records(&kafka.fetch(topic, 0)), Vec::from_iter((0..).zip(sent.clone())));
        assert_eq!(kafka.offset_at(topic, 77), Ok((76, 77)));
    }
}

/// Together these announce many times the node's budget for large frames.
fn announced_frames_hold_up_nobody(cluster: &TestCluster) {
    let mut idlers: Vec<_> = (0..64).map(|_| connect(cluster, 1)).collect();
    for idler in &mut idlers {
        idler.socket.write_all(&(MAX_REQUEST_BYTES as u32).to_be_bytes()).unwrap();
    }
    let mut kafka = connect(cluster, 1);
    kafka.create("large", 1, &[]);
    let value = vec![b'x'; 5 << 20];
    assert_eq!(kafka.produce("large", one(&value)), Ok(0));
    assert!(records(&kafka.fetch("large", 0)) == [(0, record(1, value))]);
}

fn damaged_batches_are_refused_or_readable(cluster: &TestCluster) {
    let (mut kafka, mut sampler) = (connect(cluster, 1), Sampler::new(3, &[]));
    kafka.create("damaged", 1, &[]);
    let mut accepted = 0;
    for codec in Compression::ALL {
        let good = batch_of(&[record(1, "first"), record(2, [7; 100])], codec, None);
        for _ in 0..200 {
            let damaged = sampler.mutate(&good[21..]);
            let batch = forged(&good, |batch| drop(batch.splice(21.., damaged)));
            if let Ok(offset) = kafka.produce("damaged", batch) {
                assert_eq!(offset, accepted);
                accepted += 2;
            }
        }
    }
    assert!((2..1000).contains(&accepted), "{accepted} records were accepted");
    assert_eq!(records(&kafka.fetch("damaged", 0)).len() as i64, accepted);
}

struct Fuzz<'a> {
    cluster: &'a TestCluster,
    sampler: Sampler,
    answered: usize,
}

/// Whether a request may rightly take long: by waiting, or by making many partitions.
fn is_slow(request: &AnyRequest) -> bool {
    let is_many = |count: i32| (20..100_000).contains(&count);
    match request {
        AnyRequest::Fetch(fetch) => fetch.max_wait_ms > 100,
        AnyRequest::JoinGroup(join) => join.session_timeout_ms > 100,
        AnyRequest::CreateTopics(r) => r.topics.iter().any(|topic| is_many(topic.num_partitions)),
        AnyRequest::CreatePartitions(r) => r.topics.iter().any(|topic| is_many(topic.count)),
        _ => false,
    }
}

impl Visitor for Fuzz<'_> {
    fn visit<R: Request>(&mut self) {
        for version in R::KEY.versions() {
            for round in 0..16 {
                let request: R = self.sampler.message(version);
                let mut body = encode_request(&request, version, 1, "f").into_bytes()[4..].to_vec();
                if round % 2 == 1 {
                    let damaged = self.sampler.mutate(&body[8..]);
                    body.splice(8.., damaged);
                }
                let decoded = decode_request(body.clone().into()).map(|(_, request)| request);
                if decoded.as_ref().is_ok_and(is_slow) {
                    continue;
                }
                let mut kafka = connect(self.cluster, 1);
                kafka.socket.write_all(&framed(&body)).unwrap();
                match decoded {
                    Ok(AnyRequest::Produce(produce::Request { acks: 0, .. })) => {
                        drop(kafka.socket.shutdown(Shutdown::Write));
                        assert_eq!(kafka.frame(), None);
                    }
                    Ok(request) => {
                        let frame = kafka.frame().unwrap_or_else(|| panic!("{request:?}"));
                        decode_response::<R>(frame, version).unwrap();
                        self.answered += 1;
                    }
                    Err(_) => assert_eq!(kafka.frame(), None),
                }
            }
        }
    }
}

fn any_request_gets_an_answer_or_a_close(cluster: &TestCluster) {
    let words = ["t", "kept", "damaged", "new", "consumer", "retention.ms", "1", "../\u{1b}"];
    let mut fuzz = Fuzz { cluster, sampler: Sampler::new(4, &words), answered: 0 };
    ApiKey::ALL.iter().for_each(|key| key.visit(&mut fuzz));
    assert!(fuzz.answered > 1000, "only {} were answered", fuzz.answered);
}
