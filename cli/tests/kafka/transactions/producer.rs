//! A transactional producer that sends each request once, to one node.

use std::collections::BTreeMap;

use asof_kafka::{
    ErrorCode, add_offsets_to_txn, add_partitions_to_txn, end_txn, init_producer_id, produce,
    txn_offset_commit,
};
use asof_proto::batch::{Batch, Compression, Record, Stamp};
use bytes::Bytes;

use crate::{
    client::*,
    connect,
    support::{TestCluster, eventually},
};

pub type Outcome<T = ()> = Result<T, ErrorCode>;

/// Whether a client would send the request again.
pub fn is_passing(code: ErrorCode) -> bool {
    use ErrorCode as E;
    let coordinator =
        [E::NOT_COORDINATOR, E::COORDINATOR_NOT_AVAILABLE, E::CONCURRENT_TRANSACTIONS];
    let others = [E::COORDINATOR_LOAD_IN_PROGRESS, E::NOT_LEADER_OR_FOLLOWER, E::REQUEST_TIMED_OUT];
    coordinator.contains(&code) || others.contains(&code)
}

/// The first outcome that a client would not try again for.
#[track_caller]
pub fn persistently<T>(mut attempt: impl FnMut() -> Outcome<T>) -> Outcome<T> {
    eventually("a request is settled", || match attempt() {
        Err(code) if is_passing(code) => Err(code),
        outcome => Ok(outcome),
    })
}

pub struct Producer {
    pub kafka: Kafka,
    pub name: String,
    pub id: i64,
    pub epoch: i16,
    pub is_v2: bool,
    key: Option<Bytes>,
    sequences: BTreeMap<(String, i16), i32>,
}

impl Producer {
    /// One that speaks transactions v2.
    #[track_caller]
    pub fn new(cluster: &TestCluster, via: u32, name: &str) -> Self {
        Self::with_timeout(cluster, via, name, 600_000).unwrap()
    }

    #[track_caller]
    pub fn older(cluster: &TestCluster, via: u32, name: &str) -> Self {
        Self { is_v2: false, ..Self::new(cluster, via, name) }
    }

    pub fn with_timeout(cluster: &TestCluster, via: u32, name: &str, ms: i32) -> Outcome<Self> {
        let (kafka, sequences) = (connect(cluster, via), BTreeMap::new());
        let mut new =
            Self { kafka, name: name.into(), id: -1, epoch: -1, is_v2: true, key: None, sequences };
        persistently(|| new.init(ms))?;
        Ok(new)
    }

    /// Has it give each of its records this key.
    pub fn with_key(self, key: &'static str) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    pub fn init(&mut self, transaction_timeout_ms: i32) -> Outcome {
        let answer = self.kafka.call(&init_producer_id::Request {
            transactional_id: Some(self.name.clone()),
            transaction_timeout_ms,
            producer_id: self.id,
            producer_epoch: self.epoch,
        });
        let given = (answer.producer_id, answer.producer_epoch);
        (self.id, self.epoch) = checked(answer.error_code, given)?;
        Ok(())
    }

    /// The outcome for the first partition of each topic.
    pub fn add(&mut self, topics: &[&str]) -> Vec<ErrorCode> {
        let topic =
            |&name: &&str| add_partitions_to_txn::Topic { name: name.into(), partitions: vec![0] };
        let answer = self.kafka.call(&add_partitions_to_txn::Request {
            transactional_id: self.name.clone(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            topics: topics.iter().map(topic).collect(),
        });
        answer.results.iter().map(|topic| topic.results[0].partition_error_code).collect()
    }

    pub fn batch(&self, topic: &str, value: &str) -> Bytes {
        let sequence = self.sequences.get(&(topic.into(), self.epoch)).copied().unwrap_or(0);
        let stamp = Some(Stamp { id: self.id, epoch: self.epoch, sequence });
        let batch = batch_of(
            &[Record { key: self.key.clone(), ..record(1, value) }],
            Compression::None,
            stamp,
        );
        Batch::parse(batch).unwrap().in_transaction().into_bytes()
    }

    pub fn produce_at(&mut self, version: i16, topic: &str, batch: Bytes) -> Outcome<i64> {
        let transactional_id = Some(self.name.clone());
        let request = produce::Request { transactional_id, ..production(topic, 0, batch) };
        let answer =
            self.kafka.call_at(version, &request).responses.remove(0).partition_responses.remove(0);
        checked(answer.error_code, answer.base_offset)
    }

    /// Writes to a topic's first partition, which an older producer adds first.
    #[track_caller]
    pub fn write(&mut self, topic: &str, value: &str) -> Outcome<i64> {
        if !self.is_v2 {
            persistently(|| checked(self.add(&[topic])[0], ()))?;
        }
        let (version, batch) = (if self.is_v2 { 12 } else { 7 }, self.batch(topic, value));
        let offset = persistently(|| self.produce_at(version, topic, batch.clone()))?;
        *self.sequences.entry((topic.into(), self.epoch)).or_default() += 1;
        Ok(offset)
    }

    pub fn offset_request(
        &self,
        group: &str,
        topic: &str,
        offset: i64,
    ) -> txn_offset_commit::Request {
        let partition = txn_offset_commit::Partition { committed_offset: offset, ..<_>::default() };
        txn_offset_commit::Request {
            transactional_id: self.name.clone(),
            group_id: group.into(),
            producer_id: self.id,
            producer_epoch: self.epoch,
            topics: vec![txn_offset_commit::Topic {
                name: topic.into(),
                partitions: vec![partition],
            }],
            ..<_>::default()
        }
    }

    pub fn offset_at(&mut self, version: i16, request: &txn_offset_commit::Request) -> Outcome {
        checked(self.kafka.call_at(version, request).topics[0].partitions[0].error_code, ())
    }

    #[track_caller]
    pub fn send_offset(&mut self, group: &str, topic: &str, offset: i64) -> Outcome {
        if !self.is_v2 {
            let add = add_offsets_to_txn::Request {
                transactional_id: self.name.clone(),
                producer_id: self.id,
                producer_epoch: self.epoch,
                group_id: group.into(),
            };
            persistently(|| checked(self.kafka.call(&add).error_code, ()))?;
        }
        let request = self.offset_request(group, topic, offset);
        persistently(|| self.offset_at(if self.is_v2 { 5 } else { 3 }, &request))
    }

    pub fn ending(&self, committed: bool) -> end_txn::Request {
        let (producer_id, producer_epoch) = (self.id, self.epoch);
        end_txn::Request {
            transactional_id: self.name.clone(),
            producer_id,
            producer_epoch,
            committed,
        }
    }

    #[track_caller]
    pub fn end(&mut self, committed: bool) -> Outcome {
        let (version, request) = (if self.is_v2 { 5 } else { 3 }, self.ending(committed));
        let given = persistently(|| {
            let answer = self.kafka.call_at(version, &request);
            checked(answer.error_code, (answer.producer_id, answer.producer_epoch))
        })?;
        if self.is_v2 {
            (self.id, self.epoch) = given;
        }
        Ok(())
    }

    /// One transaction of one record.
    #[track_caller]
    pub fn transact(&mut self, topic: &str, value: &str, committed: bool) {
        self.write(topic, value).unwrap();
        self.end(committed).unwrap();
    }
}
