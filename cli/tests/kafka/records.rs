//! Writing and reading records on a healthy cluster.

use std::{ops::Range, time::SystemTime};

use asof_kafka::{
    ErrorCode, delete_records, fetch, init_producer_id, offset_for_leader_epoch, produce,
};
use asof_proto::{
    batch::{Compression, Header, Record, Stamp},
    v1::{AppendRequest, ReadRequest, append_request::Payload, read_request::Until},
};
use bytes::Bytes;

use crate::{
    client::*,
    connect, stories,
    support::{TestCluster, block_on, eventually, wait_until},
};

#[test]
fn on_a_healthy_cluster() {
    let mut cluster = TestCluster::start(3);
    stories!(
        &cluster,
        each_door_reads_the_bytes_that_the_other_wrote,
        every_version_writes_and_reads,
        a_fetch_from_inside_a_batch_gets_all_of_it,
        the_end_is_empty_and_beyond_it_is_out_of_range,
        limits_bind_all_but_the_first_batch,
        a_waiting_fetch_wakes_for_any_partition_on_any_node,
        a_fetch_waits_for_min_bytes,
        pipelined_writes_keep_their_order_through_any_node,
        a_repeated_batch_is_written_once,
        an_unknown_producer_carries_on_unless_its_last_batch_failed,
        every_timestamp_finds_its_record,
        lookups_use_the_records_and_not_the_header,
        a_trimmed_log_says_where_it_starts,
        the_brokers_time_replaces_one_far_ahead,
        a_consumer_under_retention_gets_every_record_or_an_error,
        no_epoch_was_ever_truncated,
    );

    connect(&cluster, 1).create("nulls", 1, &[]);
    let sent = nulls_and_headers();
    connect(&cluster, 1).produce("nulls", batch_of(&sent, Compression::None, None)).unwrap();
    let expected: Vec<_> = (0..).zip(sent).collect();
    assert_eq!(records(&connect(&cluster, 2).fetch("nulls", 0)), expected);
    connect(&cluster, 1).create("resumed", 1, &[]);
    write_numbers(&mut connect(&cluster, 1), "resumed", 0..1000);
    cluster.kill_all().unwrap();
    cluster.heal();
    std::thread::scope(|scope| {
        let (mut writer, mut reader) = (connect(&cluster, 1), connect(&cluster, 2));
        scope.spawn(move || write_numbers(&mut writer, "resumed", 1000..1500));
        let mut next = 990;
        while next < 1500 {
            next = read_numbers(&mut reader, "resumed", next).unwrap();
        }
    });
    assert_eq!(records(&connect(&cluster, 3).fetch("nulls", 0)), expected);
}

/// Null, empty and "x" in every place, and a repeated header.
fn nulls_and_headers() -> Vec<Record> {
    let kinds = [None, Some(Bytes::new()), Some(Bytes::from("x"))];
    let pairs = kinds.iter().flat_map(|key| kinds.iter().map(move |value| (key, value)));
    let header = |(key, value): (&'static str, Option<Bytes>)| Header { key: key.into(), value };
    let with = |headers: Vec<_>| Record { headers, ..record(1, "v") };
    let repeated = [("a", "1"), ("b", "2"), ("a", "3")].map(|(k, v)| header((k, Some(v.into()))));
    pairs
        .map(|(key, value)| Record { key: key.clone(), value: value.clone(), ..Record::default() })
        .chain([with(["a", "b", "c"].into_iter().zip(kinds.clone()).map(header).collect())])
        .chain([with(repeated.into())])
        .collect()
}

fn timed(timestamps: impl IntoIterator<Item = i64>) -> Vec<Record> {
    timestamps.into_iter().map(|timestamp| record(timestamp, timestamp.to_string())).collect()
}

/// Writes records that are dated now and hold their own offsets, ten to a batch.
fn write_numbers(kafka: &mut Kafka, topic: &str, offsets: Range<i64>) {
    for base in offsets.step_by(10) {
        let records = Vec::from_iter((base..base + 10).map(|n| record(now_ms(), n.to_string())));
        assert_eq!(kafka.produce(topic, batch_of(&records, Compression::None, None)), Ok(base));
    }
}

/// Waits for such records, which must go on from `next` without a gap, and gives their end.
fn read_numbers(kafka: &mut Kafka, topic: &str, next: i64) -> Result<i64, ErrorCode> {
    let response = kafka.call(&fetching(topic, &[next], PATIENCE_MS));
    let fetched = &response.responses[0].partitions[0];
    let values = values(checked(fetched.error_code, fetched)?);
    let end = next + values.len() as i64;
    assert_eq!(values, Vec::from_iter((next..end).map(|number| number.to_string())));
    Ok(end)
}

fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64
}

fn each_door_reads_the_bytes_that_the_other_wrote(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("doors", 1, &[]);
    let mut sent = Vec::new();
    for codec in Compression::ALL {
        let batch = batch_of(&nulls_and_headers(), codec, None);
        kafka.produce("doors", batch.clone()).unwrap();
        let payload = Some(Payload::Batch(batch.clone()));
        cluster.grpc(2).append(AppendRequest {
            topic: "doors".into(),
            payload,
            ..Default::default()
        });
        sent.extend([batch.slice(16..), batch.slice(16..)]);
    }
    let fetched = batches(&connect(cluster, 3).fetch("doors", 0));
    let fetched: Vec<_> = fetched.into_iter().map(|batch| batch.into_bytes()).collect();
    // All but the offset and the leader's epoch, which come first.
    assert_eq!(Vec::from_iter(fetched.iter().map(|batch| batch.slice(16..))), sent);

    let until = Some(Until::UntilEnd(true));
    let read = ReadRequest { topic: "doors".into(), until, raw: true, ..Default::default() };
    let native = block_on(async {
        let (mut stream, mut all) = (cluster.grpc(1).log().read(read).await?.into_inner(), vec![]);
        while let Some(response) = stream.message().await? {
            all.extend(response.batches);
        }
        Ok::<_, tonic::Status>(all)
    });
    assert_eq!(native.unwrap(), fetched);
}

fn every_version_writes_and_reads(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 2);
    kafka.create("versions", 1, &[]);
    for (offset, (written_at, read_at)) in (0..).zip((3..=11).zip(4..=12)) {
        let written = kafka.call_at(written_at, &production("versions", 0, one("v")));
        assert_eq!(written.responses[0].partition_responses[0].base_offset, offset);
        let read = kafka.call_at(read_at, &fetching("versions", &[offset], PATIENCE_MS));
        let fetched = &read.responses[0].partitions[0];
        assert_eq!((values(fetched), read.session_id), (vec!["v".to_owned()], 0));
        assert_eq!((fetched.high_watermark, fetched.last_stable_offset), (offset + 1, offset + 1));
    }
}

fn a_fetch_from_inside_a_batch_gets_all_of_it(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("inside", 1, &[]);
    for codec in [Compression::None, Compression::Gzip] {
        let base = kafka.produce("inside", batch_of(&timed(0..10), codec, None)).unwrap();
        let expected: Vec<_> = (base as u64..).zip(timed(0..10)).collect();
        assert_eq!(records(&kafka.fetch("inside", base + 5)), expected);
    }
}

fn the_end_is_empty_and_beyond_it_is_out_of_range(cluster: &TestCluster) {
    connect(cluster, 1).create("ends", 1, &[]);
    for (end, id) in (0..).zip(cluster.ids()) {
        let mut kafka = connect(cluster, id);
        let fetched = kafka.fetch("ends", end);
        assert_eq!((batches(&fetched).len(), fetched.high_watermark), (0, end));
        for offset in [end + 1, i64::MAX, -1, i64::MIN] {
            let fetched = kafka.fetch("ends", offset);
            assert_eq!(fetched.error_code, ErrorCode::OFFSET_OUT_OF_RANGE);
            assert_eq!(fetched.records, Some(Bytes::new()));
        }
        assert_eq!(kafka.produce("ends", one("v")), Ok(end));
    }
    let unknown = ErrorCode::UNKNOWN_TOPIC_OR_PARTITION;
    let mut kafka = connect(cluster, 1);
    let both = kafka.call(&fetching("ends", &[0, 0], PATIENCE_MS)).responses.remove(0).partitions;
    assert_eq!((values(&both[0]).len(), both[1].error_code), (3, unknown));
    assert_eq!(kafka.fetch("missing", 0).error_code, unknown);
    assert_eq!(kafka.produce("missing", one("v")), Err(unknown));
    assert_eq!(kafka.offset_at("no/such", LATEST), Err(unknown));
}

fn limits_bind_all_but_the_first_batch(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("limits", 2, &[]);
    let batch = one(vec![b'x'; 700_000]);
    for partition in [0, 0, 0, 0, 1, 1] {
        kafka.submit(&production("limits", partition, batch.clone()));
        kafka.outcome().unwrap();
    }
    let size = batch.len() as i32;
    for (max_bytes, each_max_bytes, expected) in [
        (i32::MAX, i32::MAX, [4, 2]),
        (1, 1, [1, 0]),
        (i32::MAX, 1, [1, 0]),
        (i32::MAX, 2 * size - 1, [1, 1]),
        (3 * size, size * 2, [2, 1]),
    ] {
        let mut request = fetch::Request { max_bytes, ..fetching("limits", &[0, 0], 0) };
        request.topics[0]
            .partitions
            .iter_mut()
            .for_each(|p| p.partition_max_bytes = each_max_bytes);
        let fetched = kafka.call(&request).responses.remove(0).partitions;
        assert_eq!(Vec::from_iter(fetched.iter().map(|p| batches(p).len())), expected);
    }
}

/// With one replica, two partitions in three are held elsewhere.
fn a_waiting_fetch_wakes_for_any_partition_on_any_node(cluster: &TestCluster) {
    let (mut reader, mut writer) = (connect(cluster, 1), connect(cluster, 2));
    assert_eq!(writer.try_create(new_topic("wakes", 30, 1, &[])).error_code, ErrorCode::NONE);
    let mut offsets = [0; 30];
    for partition in [0, 1, 2, 29, 1, 0, 2] {
        // Longer than the socket's timeout, so only a record can end the wait.
        reader.send(12, &fetching("wakes", &offsets, 2 * PATIENCE_MS));
        writer.submit(&production("wakes", partition as i32, one("v")));
        writer.outcome().unwrap();
        offsets[partition] += 1;
        let fetched = reader.receive::<fetch::Request>(12).responses.remove(0).partitions;
        assert_eq!(values(&fetched[partition]), ["v"]);
        assert_eq!(Vec::from_iter(fetched.iter().map(|p| p.high_watermark)), offsets);
    }
}

fn a_fetch_waits_for_min_bytes(cluster: &TestCluster) {
    let (mut reader, mut writer) = (connect(cluster, 3), connect(cluster, 2));
    writer.create("least", 1, &[]);
    let min_bytes = 3 * one("v").len() as i32;
    reader.send(12, &fetch::Request { min_bytes, ..fetching("least", &[0], 2 * PATIENCE_MS) });
    (0..3).for_each(|offset| assert_eq!(writer.produce("least", one("v")), Ok(offset)));
    assert_eq!(values(&reader.receive::<fetch::Request>(12).responses[0].partitions[0]).len(), 3);
    let late = reader.call(&fetch::Request { min_bytes, ..fetching("least", &[2], 600) });
    assert_eq!(values(&late.responses[0].partitions[0]).len(), 1, "what there is at the timeout");
}

/// Large compressed batches are checked slowly, and must not be overtaken by small ones.
fn pipelined_writes_keep_their_order_through_any_node(cluster: &TestCluster) {
    connect(cluster, 1).create("order", 1, &[]);
    let noise: Vec<u8> =
        (0..10_000_u32).flat_map(|n| crc32c::crc32c(&n.to_be_bytes()).to_be_bytes()).collect();
    let slow = batch_of(&[record(1, noise)], Compression::Gzip, None);
    let mut end = 0;
    for id in cluster.ids() {
        let mut kafka = connect(cluster, id);
        for number in 0..400 {
            let batch = if number % 20 == 0 { slow.clone() } else { one("v") };
            match number % 4 {
                3 => kafka.post(&produce::Request { acks: 0, ..production("order", 0, batch) }),
                _ => kafka.submit(&production("order", 0, batch)),
            }
        }
        for number in (0..400).filter(|number| number % 4 != 3) {
            assert_eq!(kafka.outcome(), Ok(end + number));
        }
        end += 400;
        assert_eq!(kafka.offset_at("order", LATEST), Ok((end, -1)));
    }
}

fn trim(kafka: &mut Kafka, topic: &str, offset: i64) -> Result<i64, ErrorCode> {
    let partitions = vec![delete_records::Partition { partition_index: 0, offset }];
    let topics = vec![delete_records::Topic { name: topic.into(), partitions }];
    let response = kafka.call(&delete_records::Request { topics, timeout_ms: 60_000 });
    let trimmed = &response.topics[0].partitions[0];
    checked(trimmed.error_code, trimmed.low_watermark)
}

fn a_repeated_batch_is_written_once(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("once", 1, &[]);
    let id = kafka.call(&init_producer_id::Request::default()).producer_id;
    assert!((0..1 << 62).contains(&id));
    assert_ne!(kafka.call(&init_producer_id::Request::default()).producer_id, id);
    let stamped = |epoch, sequence, time| {
        batch_of(&timed([time, time]), Compression::None, Some(Stamp { id, epoch, sequence }))
    };
    assert_eq!(kafka.produce("once", stamped(0, 0, 1)), Ok(0));
    assert_eq!(kafka.produce("once", stamped(0, 2, 1)), Ok(2));
    assert_eq!(connect(cluster, 2).produce("once", stamped(0, 0, 99)), Ok(0), "new timestamps");
    let gap = kafka.produce("once", stamped(0, 6, 1));
    assert_eq!(gap, Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(trim(&mut kafka, "once", LATEST), Ok(4));
    assert_eq!(kafka.produce("once", stamped(0, 2, 1)), Ok(2), "after its records have gone");
    assert_eq!(kafka.produce("once", stamped(1, 0, 1)), Ok(4));
    assert_eq!(kafka.produce("once", stamped(0, 4, 1)), Err(ErrorCode::INVALID_PRODUCER_EPOCH));

    // KafkaJS, when it is not idempotent.
    let anonymous = forged(&one("v"), |batch| batch[51..57].fill(0));
    assert_eq!(kafka.produce("once", anonymous.clone()), Ok(6));
    assert_eq!(kafka.produce("once", anonymous), Ok(7));
}

/// As after its topic was deleted and made again. A refusal here is fatal to librdkafka.
fn an_unknown_producer_carries_on_unless_its_last_batch_failed(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("anew", 1, &[("max.message.bytes", "200")]);
    let stamped = |id, sequence, bytes| {
        let stamp = Some(Stamp { id, epoch: 0, sequence });
        batch_of(&[record(1, vec![0; bytes])], Compression::None, stamp)
    };
    (7..12).for_each(|sequence| kafka.submit(&production("anew", 0, stamped(1, sequence, 1))));
    (0..5).for_each(|offset| assert_eq!(kafka.outcome(), Ok(offset)));

    assert_eq!(kafka.produce("anew", stamped(2, 0, 200)), Err(ErrorCode::MESSAGE_TOO_LARGE));
    let overtaking = kafka.produce("anew", stamped(2, 1, 1));
    assert_eq!(overtaking, Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(kafka.produce("anew", stamped(2, 0, 1)), Ok(5));
}

fn every_timestamp_finds_its_record(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 2);
    for codec in Compression::ALL {
        let topic = &format!("time-{codec}");
        assert_eq!(kafka.try_create(new_topic(topic, 1, 1, &[])).error_code, ErrorCode::NONE);
        kafka.produce(topic, batch_of(&timed(1..=50), codec, None)).unwrap();
        (1..=50).for_each(|time| assert_eq!(kafka.offset_at(topic, time), Ok((time - 1, time))));
    }
    kafka.create("gaps", 1, &[]);
    assert_eq!(kafka.offset_at("gaps", -3), Ok((-1, -1)));
    kafka.produce("gaps", batch_of(&timed([2, 4, 6, 8]), Compression::None, None)).unwrap();
    let found = |kafka: &mut Kafka| [3, 5, 7, 9].map(|time| kafka.offset_at("gaps", time).unwrap());
    assert_eq!(found(&mut kafka), [(1, 4), (2, 6), (3, 8), (-1, -1)]);
    assert_eq!(trim(&mut kafka, "gaps", LATEST), Ok(4));
    assert_eq!(found(&mut kafka), [(-1, -1); 4]);
}

fn lookups_use_the_records_and_not_the_header(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 3);
    kafka.create("header", 1, &[]);
    let batch = batch_of(&timed([9, 100, 100, 20]), Compression::Gzip, None);
    let understated = forged(&batch, |batch| batch[35..43].copy_from_slice(&9_i64.to_be_bytes()));
    kafka.produce("header", understated).unwrap();
    kafka.produce("header", batch_of(&timed([50, 99]), Compression::None, None)).unwrap();
    assert_eq!(kafka.offset_at("header", 10), Ok((1, 100)));
    assert_eq!(kafka.offset_at("header", -3), Ok((1, 100)));
}

fn a_trimmed_log_says_where_it_starts(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("trimmed", 1, &[]);
    kafka.produce("trimmed", batch_of(&timed(0..10), Compression::None, None)).unwrap();
    assert_eq!(trim(&mut kafka, "trimmed", 11), Err(ErrorCode::OFFSET_OUT_OF_RANGE));
    assert_eq!(trim(&mut kafka, "trimmed", 4), Ok(4));
    assert_eq!(trim(&mut kafka, "trimmed", 2), Ok(4));
    for id in cluster.ids() {
        let mut kafka = connect(cluster, id);
        assert_eq!(kafka.offset_at("trimmed", EARLIEST), Ok((4, -1)));
        assert_eq!(kafka.offset_at("trimmed", 0), Ok((4, 4)));
        assert_eq!(kafka.fetch("trimmed", 3).error_code, ErrorCode::OFFSET_OUT_OF_RANGE);
        assert_eq!(kafka.fetch("trimmed", 4).log_start_offset, 4);
    }
}

fn the_brokers_time_replaces_one_far_ahead(cluster: &TestCluster) {
    let ahead = batch_of(&timed([now_ms() + 10 * 365 * 86_400_000]), Compression::Lz4, None);
    let mut kafka = connect(cluster, 1);
    kafka.create("created", 1, &[("retention.ms", "1000")]);
    assert_eq!(kafka.produce("created", ahead.clone()), Err(ErrorCode::INVALID_TIMESTAMP));

    let appended = ("message.timestamp.type", "LogAppendTime");
    kafka.create("appended", 1, &[appended]);
    let before = now_ms();
    let written = kafka.call(&production("appended", 0, ahead.clone()));
    let time = written.responses[0].partition_responses[0].log_append_time_ms;
    assert!((before..=now_ms()).contains(&time));
    assert_eq!(records(&kafka.fetch("appended", 0))[0].1.timestamp, time);

    kafka.create("expires", 1, &[appended, ("retention.ms", "1")]);
    kafka.produce("expires", ahead).unwrap();
    eventually("the record expires", || match kafka.fetch("expires", 0).error_code {
        ErrorCode::OFFSET_OUT_OF_RANGE => Ok(()),
        other => Err(other),
    });
}

fn a_consumer_under_retention_gets_every_record_or_an_error(cluster: &TestCluster) {
    let (mut writer, mut reader) = (connect(cluster, 1), connect(cluster, 2));
    writer.create("brief", 1, &[("retention.ms", "1000"), ("segment.ms", "1000")]);
    write_numbers(&mut writer, "brief", 0..10);
    wait_until("they expire", || reader.offset_at("brief", EARLIEST) == Ok((10, -1)));
    assert_eq!(reader.fetch("brief", 0).error_code, ErrorCode::OFFSET_OUT_OF_RANGE);
    std::thread::scope(|scope| {
        scope.spawn(move || write_numbers(&mut writer, "brief", 10..1510));
        let mut next = 10;
        while next < 1510 {
            next = read_numbers(&mut reader, "brief", next).unwrap_or_else(|code| {
                let (start, _) = reader.offset_at("brief", EARLIEST).unwrap();
                assert!(code == ErrorCode::OFFSET_OUT_OF_RANGE && start > next, "{code} at {next}");
                start
            });
        }
    });
}

fn no_epoch_was_ever_truncated(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("epochs", 1, &[]);
    kafka.produce("epochs", one("v")).unwrap();
    let stored = kafka.fetch("epochs", 0).records.unwrap();
    let leader_epoch = i32::from_be_bytes(stored[12..16].try_into().unwrap());
    assert!(kafka.topic("epochs").partitions[0].leader_epoch >= leader_epoch);
    for current_leader_epoch in [-1, 0, i32::MAX] {
        use offset_for_leader_epoch::{Partition, Request, Topic};
        let partitions = vec![Partition { partition: 0, current_leader_epoch, leader_epoch }];
        let topics = vec![Topic { topic: "epochs".into(), partitions }];
        let end = &kafka.call(&Request { topics, replica_id: -1 }).topics[0].partitions[0];
        assert_eq!(
            checked(end.error_code, (end.leader_epoch, end.end_offset)),
            Ok((leader_epoch, 1))
        );
    }
}
