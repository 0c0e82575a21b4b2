//! A client of Kafka's protocol that does as little work as it can, for Asof and Kafka alike.

mod calls;
mod connection;
mod consumer;
mod lanes;
mod pipeline;
mod producer;
mod routes;

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use anyhow::{Context, Result, anyhow, ensure};
use asof_kafka::{ErrorCode, Request, create_topics, delete_topics, list_offsets, metadata};

use super::{Spec, persist};
use crate::load::{PATIENCE, Shared, Source};
pub use connection::Connection;
pub use consumer::{batches, wanted};
use routes::Router;

const EARLIEST: i64 = -2;
const TIMEOUT_MS: i32 = PATIENCE.as_millis() as i32;

#[derive(Clone)]
pub struct Kafka {
    addresses: Arc<[String]>,
    /// The node to ask for what any can answer.
    contact: Arc<AtomicUsize>,
}

fn check(code: ErrorCode) -> Result<()> {
    ensure!(code == ErrorCode::NONE, "{code}");
    Ok(())
}

/// Whether a later attempt may succeed.
fn is_passing(code: ErrorCode) -> bool {
    const BROKER_NOT_AVAILABLE: ErrorCode = ErrorCode(8);
    const NOT_ENOUGH_REPLICAS: ErrorCode = ErrorCode(19);
    const NOT_ENOUGH_REPLICAS_AFTER_APPEND: ErrorCode = ErrorCode(20);
    matches!(
        code,
        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
            | ErrorCode::LEADER_NOT_AVAILABLE
            | ErrorCode::NOT_LEADER_OR_FOLLOWER
            | ErrorCode::REQUEST_TIMED_OUT
            | ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER
            | ErrorCode::KAFKA_STORAGE_ERROR
            | BROKER_NOT_AVAILABLE
            | NOT_ENOUGH_REPLICAS
            | NOT_ENOUGH_REPLICAS_AFTER_APPEND
    )
}

fn metadata_of(topic: &str) -> metadata::Request {
    let topics = Some(vec![metadata::Topic { name: Some(topic.into()), ..Default::default() }]);
    metadata::Request { topics, allow_auto_topic_creation: false, ..Default::default() }
}

/// The offset that the first partition has for a time.
pub async fn offset_at(leader: &mut Connection, topic: &str, timestamp: i64) -> Result<u64> {
    let partitions = vec![list_offsets::Partition { timestamp, ..Default::default() }];
    let topics = vec![list_offsets::Topic { name: topic.into(), partitions }];
    let response = leader.call(&list_offsets::Request { topics, ..Default::default() }).await?;
    let mut answers = response.topics.into_iter().flat_map(|topic| topic.partitions);
    let answer = answers.next().context("an empty response")?;
    check(answer.error_code)?;
    u64::try_from(answer.offset).context("no record is that late")
}

impl Kafka {
    pub fn new(addresses: &[String]) -> Self {
        Self { addresses: addresses.into(), contact: Arc::default() }
    }

    fn contact(&self) -> &str {
        &self.addresses[self.contact.load(Ordering::Relaxed) % self.addresses.len()]
    }

    fn move_on(&self) {
        self.contact.fetch_add(1, Ordering::Relaxed);
    }

    async fn ask<R: Request>(&self, request: &R) -> Result<R::Response> {
        let answer = async { Connection::open(self.contact()).await?.call(request).await };
        answer.await.inspect_err(|_| self.move_on())
    }

    pub async fn create(&self, spec: &Spec<'_>) -> Result<()> {
        let config = |(name, value)| create_topics::Config { name, value: Some(value) };
        let topic = create_topics::Topic {
            name: spec.name.into(),
            num_partitions: spec.partitions as i32,
            replication_factor: 3,
            configs: spec.settings().into_iter().map(config).collect(),
            assignments: Vec::new(),
        };
        let request = create_topics::Request { topics: vec![topic], ..Default::default() };
        let attempt = || async {
            let answer = self.ask(&request).await?.topics.pop().context("an empty response")?;
            let error =
                anyhow!("{}: {}", answer.error_code, answer.error_message.unwrap_or_default());
            match answer.error_code {
                ErrorCode::NONE | ErrorCode::TOPIC_ALREADY_EXISTS => Ok(Ok(())),
                ErrorCode::INVALID_CONFIG | ErrorCode::INVALID_PARTITIONS => Ok(Err(error)),
                _ => Err(error),
            }
        };
        persist(attempt).await?
    }

    pub async fn delete(&self, topic: &str, _partitions: u32) -> Result<()> {
        let topics = vec![delete_topics::Topic { name: Some(topic.into()), ..Default::default() }];
        let request =
            delete_topics::Request { topics, timeout_ms: TIMEOUT_MS, topic_names: vec![] };
        let attempt = || async {
            let answer = self.ask(&request).await?.responses.pop().context("an empty response")?;
            match answer.error_code {
                // An earlier attempt may have done it.
                ErrorCode::NONE | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION => Ok(()),
                code => Err(anyhow!("{code}: {}", answer.error_message.unwrap_or_default())),
            }
        };
        persist(attempt).await
    }

    pub async fn settled_leader(&self, topic: &str) -> Result<usize> {
        let mut leader = -1;
        // Each broker has its own idea, and one that was cut off is the last to learn.
        for address in self.addresses.iter() {
            let response = Connection::open(address).await?.call(&metadata_of(topic)).await?;
            let mut all = response.topics.into_iter().flat_map(|topic| topic.partitions);
            let first = all.find(|it| it.partition_index == 0).context("no such topic")?;
            ensure!(first.isr_nodes.len() == 3, "only {:?} are in sync", first.isr_nodes);
            ensure!([-1, first.leader_id].contains(&leader), "the brokers disagree");
            leader = first.leader_id;
        }
        usize::try_from(leader - 1).context("the partition has no leader")
    }

    pub async fn first_offset(&self, topic: &str) -> Result<u64> {
        let leader = self.settled_leader(topic).await?;
        offset_at(&mut Connection::open(&self.addresses[leader]).await?, topic, EARLIEST).await
    }

    pub async fn produce(&self, topic: &str, _number: usize, source: Source) -> Result<()> {
        producer::run(self, topic, source).await
    }

    pub async fn consume(&self, topic: &str, partitions: Range<u32>, to: &Shared) -> Result<()> {
        consumer::run(self, topic, partitions, to).await
    }
}
