//! Single requests to a leader or a coordinator, which is taken not to move.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use asof_kafka::{ErrorCode, Request, find_coordinator, init_producer_id, produce};
use asof_proto::batch::{Batch, BatchBuilder, Compression, Record, Stamp};
use tokio::time::sleep;

use super::{Connection, Kafka, TIMEOUT_MS, check, is_passing, metadata_of};
use crate::{
    driver::{now_ms, persist},
    load::PATIENCE,
};

/// Far less than clients wait, so that the figure is the broker's.
const RETRY_DELAY: Duration = Duration::from_millis(2);
const WAITS: [ErrorCode; 4] = [
    ErrorCode::CONCURRENT_TRANSACTIONS,
    ErrorCode::COORDINATOR_LOAD_IN_PROGRESS,
    ErrorCode::COORDINATOR_NOT_AVAILABLE,
    ErrorCode::NOT_COORDINATOR,
];

/// Sends `request` until it is not told to wait. `code` finds the outcome in a response.
pub async fn insist<R: Request>(
    connection: &mut Connection,
    request: &R,
    code: impl Fn(&R::Response) -> Option<ErrorCode>,
) -> Result<R::Response> {
    let start = Instant::now();
    loop {
        let response = connection.call(request).await?;
        let code = code(&response).context("an empty response")?;
        if !(WAITS.contains(&code) || is_passing(code)) || start.elapsed() > PATIENCE {
            return check(code).with_context(|| format!("{:?}", R::KEY)).map(|()| response);
        }
        sleep(RETRY_DELAY).await;
    }
}

pub fn write(
    topic: &str,
    index: i32,
    batch: Batch,
    transactional_id: Option<&str>,
) -> produce::Request {
    let partition_data = vec![produce::Partition { index, records: Some(batch.into_bytes()) }];
    produce::Request {
        transactional_id: transactional_id.map(str::to_owned),
        acks: -1,
        timeout_ms: TIMEOUT_MS,
        topic_data: vec![produce::Topic { name: topic.into(), partition_data }],
    }
}

/// The outcome of a [`write()`].
pub fn produced(response: &produce::Response) -> Option<ErrorCode> {
    Some(response.responses.first()?.partition_responses.first()?.error_code)
}

impl Kafka {
    async fn node(&self, id: i32) -> Result<Connection> {
        let address = usize::try_from(id - 1).ok().and_then(|index| self.addresses.get(index));
        Connection::open(address.context("it has no node yet")?).await
    }

    pub(super) async fn leader(&self, topic: &str, partition: u32) -> Result<Connection> {
        persist(|| async {
            let topics = self.ask(&metadata_of(topic)).await?.topics;
            let mut all = topics.into_iter().flat_map(|topic| topic.partitions);
            let found = all.find(|it| it.partition_index == partition as i32);
            self.node(found.context("no such partition")?.leader_id).await
        })
        .await
    }

    pub(super) async fn coordinator(&self, key_type: i8, key: &str) -> Result<Connection> {
        let coordinator_keys = vec![key.to_owned()];
        let request = find_coordinator::Request { key_type, coordinator_keys, key: String::new() };
        persist(|| async {
            let found = self.ask(&request).await?.coordinators.pop();
            self.node(found.context("an empty response")?.node_id).await
        })
        .await
    }

    /// Is an idempotent producer that connects, writes one record to the first partition, and goes.
    pub async fn write_once(&self, topic: &str) -> Result<()> {
        let mut leader = self.leader(topic, 0).await?;
        let init = init_producer_id::Request::default();
        let given = insist(&mut leader, &init, |it| Some(it.error_code)).await?;
        let stamp = Stamp { id: given.producer_id, epoch: given.producer_epoch, sequence: 0 };
        let mut builder = BatchBuilder::new();
        builder.push(&Record { timestamp: now_ms(), ..Record::default() });
        let request = write(topic, 0, builder.finish(Compression::None, Some(stamp))?, None);
        insist(&mut leader, &request, produced).await.map(drop)
    }
}
