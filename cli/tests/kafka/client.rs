//! A blocking Kafka connection.
//!
//! Invariant: a request goes to one node, once. Nothing here retries or looks for a leader.

use std::{
    io::{ErrorKind, Read, Write},
    net::TcpStream,
};

use asof_kafka::{
    ErrorCode, Request, create_topics, decode_response, encode_request, fetch, list_offsets,
    metadata, produce,
};
use asof_proto::batch::{Batch, BatchBuilder, Compression, Record, Stamp};
use bytes::Bytes;

use crate::support::PATIENCE;

pub const LATEST: i64 = -1;
pub const EARLIEST: i64 = -2;
pub const PATIENCE_MS: i32 = PATIENCE.as_millis() as i32;

pub struct Kafka<S = TcpStream> {
    pub socket: S,
    sent: i32,
    received: i32,
}

pub fn newest<R: Request>() -> i16 {
    R::KEY.newest_by_name()
}

impl Kafka {
    #[track_caller]
    pub fn connect(address: &str) -> Self {
        let socket = TcpStream::connect(address).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self::over(socket)
    }
}

impl<S: Read + Write> Kafka<S> {
    pub fn over(socket: S) -> Self {
        Self { socket, sent: 0, received: 0 }
    }

    /// The response, or nothing if the node closes the connection. None may be outstanding.
    #[allow(dead_code)]
    #[track_caller]
    pub fn try_call<R: Request>(&mut self, request: &R) -> Option<R::Response> {
        let frame = encode_request(request, newest::<R>(), 0, "test").into_bytes();
        self.socket.write_all(&frame).ok()?;
        Some(decode_response::<R>(self.frame()?, newest::<R>()).unwrap().1)
    }

    #[track_caller]
    pub fn send<R: Request>(&mut self, version: i16, request: &R) {
        self.sent += 1;
        let frame = encode_request(request, version, self.sent, "test");
        self.socket.write_all(&frame.into_bytes()).unwrap();
    }

    /// Sends a request that has no response.
    #[track_caller]
    pub fn post(&mut self, request: &produce::Request) {
        self.socket.write_all(&encode_request(request, 7, -1, "test").into_bytes()).unwrap();
    }

    /// The next frame, or nothing if the node has closed the connection.
    #[track_caller]
    pub fn frame(&mut self) -> Option<Bytes> {
        let mut size = [0; 4];
        match self.socket.read_exact(&mut size).map_err(|error| error.kind()) {
            // TLS writes what it still holds before it reads, so a read can meet a broken pipe.
            Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe) => {
                return None;
            }
            outcome => outcome.unwrap(),
        }
        let mut frame = vec![0; u32::from_be_bytes(size) as usize];
        self.socket.read_exact(&mut frame).unwrap();
        Some(frame.into())
    }

    /// The next response, which must answer the oldest request.
    #[track_caller]
    pub fn receive<R: Request>(&mut self, version: i16) -> R::Response {
        let frame = self.frame().expect("the node closed the connection");
        let (id, response) = decode_response::<R>(frame, version).unwrap();
        self.received += 1;
        assert_eq!(id, self.received);
        response
    }

    #[track_caller]
    pub fn call_at<R: Request>(&mut self, version: i16, request: &R) -> R::Response {
        self.send(version, request);
        self.receive::<R>(version)
    }

    #[track_caller]
    pub fn call<R: Request>(&mut self, request: &R) -> R::Response {
        self.call_at(newest::<R>(), request)
    }

    #[track_caller]
    pub fn try_create(&mut self, topic: create_topics::Topic) -> create_topics::TopicResponse {
        self.call(&create_topics::Request { topics: vec![topic], ..Default::default() })
            .topics
            .remove(0)
    }

    /// Creates a topic with the default number of replicas.
    #[track_caller]
    pub fn create(&mut self, name: &str, partitions: i32, settings: &[(&str, &str)]) {
        let created = self.try_create(new_topic(name, partitions, -1, settings));
        assert_eq!(created.error_code, ErrorCode::NONE, "{created:?}");
    }

    #[track_caller]
    pub fn topic(&mut self, name: &str) -> metadata::TopicResponse {
        self.call(&metadata_of(name, false)).topics.remove(0)
    }

    /// The outcome of the oldest produce request, which was sent at the newest version.
    #[track_caller]
    pub fn outcome(&mut self) -> Result<i64, ErrorCode> {
        let response = self.receive::<produce::Request>(newest::<produce::Request>());
        let partition = &response.responses[0].partition_responses[0];
        checked(partition.error_code, partition.base_offset)
    }

    #[track_caller]
    pub fn submit(&mut self, request: &produce::Request) {
        self.send(newest::<produce::Request>(), request);
    }

    /// Writes a batch to a topic's first partition.
    #[track_caller]
    pub fn produce(&mut self, topic: &str, batch: Bytes) -> Result<i64, ErrorCode> {
        self.submit(&production(topic, 0, batch));
        self.outcome()
    }

    /// Reads a topic's first partition, without waiting.
    #[track_caller]
    pub fn fetch(&mut self, topic: &str, offset: i64) -> fetch::PartitionResponse {
        self.call(&fetching(topic, &[offset], 0)).responses.remove(0).partitions.remove(0)
    }

    /// The offset and timestamp that a topic's first partition has for `timestamp`.
    #[track_caller]
    pub fn offset_at(&mut self, topic: &str, timestamp: i64) -> Result<(i64, i64), ErrorCode> {
        let partitions = vec![list_offsets::Partition { timestamp, ..Default::default() }];
        let topics = vec![list_offsets::Topic { name: topic.into(), partitions }];
        let response = self.call(&list_offsets::Request { topics, ..Default::default() });
        let found = &response.topics[0].partitions[0];
        checked(found.error_code, (found.offset, found.timestamp))
    }
}

pub fn checked<T>(code: ErrorCode, value: T) -> Result<T, ErrorCode> {
    if code == ErrorCode::NONE { Ok(value) } else { Err(code) }
}

pub fn new_topic(
    name: &str,
    num_partitions: i32,
    replication_factor: i16,
    settings: &[(&str, &str)],
) -> create_topics::Topic {
    let config = |&(name, value): &(&str, &str)| create_topics::Config {
        name: name.into(),
        value: Some(value.into()),
    };
    let (name, configs) = (name.into(), settings.iter().map(config).collect());
    create_topics::Topic { name, num_partitions, replication_factor, configs, assignments: vec![] }
}

pub fn metadata_of(name: &str, allow_auto_topic_creation: bool) -> metadata::Request {
    let topics = Some(vec![metadata::Topic { name: Some(name.into()), ..Default::default() }]);
    metadata::Request { topics, allow_auto_topic_creation, ..Default::default() }
}

pub fn production(topic: &str, index: i32, batch: Bytes) -> produce::Request {
    let partition_data = vec![produce::Partition { index, records: Some(batch) }];
    let topic_data = vec![produce::Topic { name: topic.into(), partition_data }];
    produce::Request { transactional_id: None, acks: -1, timeout_ms: 60_000, topic_data }
}

/// A fetch of a topic's first partitions, each from its offset.
pub fn fetching(topic: &str, offsets: &[i64], max_wait_ms: i32) -> fetch::Request {
    let partitions = (0..).zip(offsets).map(|(partition, &fetch_offset)| fetch::Partition {
        partition,
        fetch_offset,
        partition_max_bytes: i32::MAX,
        ..Default::default()
    });
    let (topic, partitions) = (topic.into(), partitions.collect());
    let topics = vec![fetch::Topic { topic, partitions, ..Default::default() }];
    fetch::Request { max_wait_ms, min_bytes: 1, topics, ..Default::default() }
}

pub fn record(timestamp: i64, value: impl AsRef<[u8]>) -> Record {
    Record { timestamp, value: Some(Bytes::copy_from_slice(value.as_ref())), ..Record::default() }
}

pub fn batch_of(records: &[Record], codec: Compression, stamp: Option<Stamp>) -> Bytes {
    let mut builder = BatchBuilder::new();
    records.iter().for_each(|record| builder.push(record));
    builder.finish(codec, stamp).unwrap().into_bytes()
}

/// A plain batch of one record.
pub fn one(value: impl AsRef<[u8]>) -> Bytes {
    batch_of(&[record(1, value)], Compression::None, None)
}

/// `batch` after `change`, with its length and checksum made good.
pub fn forged(batch: &[u8], change: impl FnOnce(&mut Vec<u8>)) -> Bytes {
    let mut batch = batch.to_vec();
    change(&mut batch);
    let length = batch.len() as u32 - 12;
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    let checksum = crc32c::crc32c(&batch[21..]);
    batch[17..21].copy_from_slice(&checksum.to_be_bytes());
    batch.into()
}

/// A fetch's batches. It must have succeeded.
#[track_caller]
pub fn batches(fetched: &fetch::PartitionResponse) -> Vec<Batch> {
    assert_eq!(fetched.error_code, ErrorCode::NONE);
    Batch::split(fetched.records.clone().expect("null records")).map(Result::unwrap).collect()
}

/// A fetch's records, with their offsets.
#[track_caller]
pub fn records(fetched: &fetch::PartitionResponse) -> Vec<(u64, Record)> {
    let all = batches(fetched).into_iter().flat_map(|batch| batch.records().unwrap());
    all.map(Result::unwrap).map(|(offset, record)| (offset.0, record)).collect()
}

#[track_caller]
pub fn values(fetched: &fetch::PartitionResponse) -> Vec<String> {
    let text = |(_, record): (_, Record)| String::from_utf8(record.value.unwrap().into()).unwrap();
    records(fetched).into_iter().map(text).collect()
}
