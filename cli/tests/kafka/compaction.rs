//! Compacted topics, as Kafka's clients see them.

use asof_kafka::ErrorCode;
use asof_proto::batch::{Compression, Header, Record};
use bytes::Bytes;

use crate::{
    client::{Kafka, batch_of, batches, fetching, record, records},
    cluster_with, connect, stories,
    support::{TestCluster, eventually},
};

const EAGER: [(&str, &str); 3] =
    [("cleanup.policy", "compact"), ("max.compaction.lag.ms", "1"), ("delete.retention.ms", "0")];

#[test]
fn on_one_node() {
    stories!(
        &cluster_with(1, &[]),
        a_null_key_refuses_its_batch_and_an_empty_one_does_not,
        survivors_keep_their_headers_times_and_codec,
        every_removed_offset_leads_to_the_next_record,
        the_logs_time_stays_on_what_survives,
    );
}

fn keyed(key: &'static str, timestamp: i64) -> Record {
    Record { key: Some(key.into()), ..record(timestamp, key.repeat(500)) }
}

fn plain(records: &[Record]) -> Bytes {
    batch_of(records, Compression::None, None)
}

fn offsets(kafka: &mut Kafka, topic: &str, from: i64) -> Vec<u64> {
    records(&kafka.fetch(topic, from)).into_iter().map(|(offset, _)| offset).collect()
}

#[track_caller]
fn await_offsets(kafka: &mut Kafka, topic: &str, expected: &[u64]) {
    eventually("the topic is compacted", || {
        let found = offsets(kafka, topic, 0);
        (found == expected).then_some(()).ok_or(found)
    });
}

fn a_null_key_refuses_its_batch_and_an_empty_one_does_not(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("keys", 1, &EAGER);
    for codec in [Compression::None, Compression::Gzip] {
        let batch = batch_of(&[keyed("a", 1), record(1, "x")], codec, None);
        assert_eq!(kafka.produce("keys", batch), Err(ErrorCode::INVALID_RECORD));
    }
    assert_eq!(kafka.produce("keys", plain(&[keyed("", 1), keyed("", 1)])), Ok(0));
    await_offsets(&mut kafka, "keys", &[1]);
}

fn survivors_keep_their_headers_times_and_codec(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    let header = |(key, value): (&'static str, &'static str)| Header {
        key: key.into(),
        value: Some(value.into()),
    };
    let first = Record { headers: vec![header(("old", "0"))], ..keyed("k", 90) };
    let headers = [("a", "1"), ("b", "2"), ("a", "3")].map(header).into();
    let large = Record { key: Some("large".into()), ..record(70, [7; 200_000]) };
    let written = [first, Record { headers, ..keyed("k", 50) }, large];
    let codecs = [Compression::Gzip, Compression::Snappy, Compression::Lz4, Compression::Zstd];
    for codec in codecs {
        kafka.create(&codec.to_string(), 1, &EAGER);
        assert_eq!(kafka.produce(&codec.to_string(), batch_of(&written, codec, None)), Ok(0));
    }
    for codec in codecs {
        let topic = &codec.to_string();
        await_offsets(&mut kafka, topic, &[1, 2]);
        let fetched = kafka.fetch(topic, 0);
        assert!(records(&fetched) == [(1, written[1].clone()), (2, written[2].clone())]);
        let [batch] = &batches(&fetched)[..] else { panic!("{codec}") };
        assert_eq!((batch.compression(), batch.verify_checksum()), (codec, Ok(())));
        let payload = &batch.bytes()[61..];
        match codec {
            Compression::Snappy => assert_eq!(&payload[..16], b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01"),
            Compression::Lz4 => assert_ne!(payload[4] & 0x20, 0, "the blocks are independent"),
            _ => {}
        }
        let found = [0, 60, 80, -3].map(|time| kafka.offset_at(topic, time).unwrap());
        assert_eq!(found, [(1, 50), (2, 70), (-1, -1), (2, 70)]);
    }
}

fn every_removed_offset_leads_to_the_next_record(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("holes", 1, &EAGER);
    let tombstone = Record { value: None, ..keyed("c", 1) };
    for keys in [["a", "b", "c"], ["b", "c", "b"]] {
        kafka.produce("holes", plain(&keys.map(|key| keyed(key, 1)))).unwrap();
    }
    assert_eq!(kafka.produce("holes", plain(&[keyed("b", 1), tombstone])), Ok(6));
    await_offsets(&mut kafka, "holes", &[0, 6]);
    let last = batches(&kafka.fetch("holes", 7)).pop().unwrap();
    assert_eq!((last.count(), last.end_offset().0), (0, 8), "a consumer can reach the end");

    cluster.asof("topic alter holes --set max.compaction.lag.ms=3600000").ok();
    assert_eq!(kafka.produce("holes", plain(&[keyed("d", 1)])), Ok(8));
    for (from, next) in [(1, 6), (2, 6), (3, 6), (4, 6), (5, 6), (7, 8)] {
        // Even with room for one batch only, since not every client can pass an empty one.
        let mut request = fetching("holes", &[from], 0);
        request.topics[0].partitions[0].partition_max_bytes = 1;
        let found = records(&kafka.call(&request).responses[0].partitions[0]);
        assert_eq!(found.last().map(|(offset, _)| *offset), Some(next), "from {from}");
    }
}

fn the_logs_time_stays_on_what_survives(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("stamped", 1, &[("message.timestamp.type", "LogAppendTime")]);
    for keys in [["a", "b"], ["b", "c"]] {
        kafka.produce("stamped", plain(&keys.map(|key| keyed(key, 1)))).unwrap();
    }
    let mut before = records(&kafka.fetch("stamped", 0));
    before.remove(1);
    cluster.asof("topic alter stamped --set cleanup.policy=compact --set segment.ms=1").ok();
    await_offsets(&mut kafka, "stamped", &[0, 2, 3]);
    let fetched = kafka.fetch("stamped", 0);
    assert_eq!(records(&fetched), before);
    assert!(batches(&fetched).iter().all(|batch| batch.append_time().is_some()));
}
