//! A consumer that counts records by their batches' headers and checksums, and inflates nothing.
//!
//! Invariant: its positions are in the ledger alone, so a fetch can be dropped at any point.
//! Like the Java client it has one fetch under way at each leader, in a session if it gets one.

use std::{collections::BTreeSet, ops::Range, time::Instant};

use anyhow::{Result, ensure};
use asof_kafka::{ErrorCode, fetch};
use asof_proto::batch::{Batch, BatchError};
use tokio::time::sleep;

use super::{Connection, Kafka, Router, is_passing};
use crate::{
    cluster::NODES,
    driver::{BACKOFF, together},
    load::Shared,
};

// The Java client's defaults.
const MAX_WAIT_MS: i32 = 500;
const MAX_BYTES: i32 = 50 << 20;
const PARTITION_MAX_BYTES: i32 = 1 << 20;

pub async fn run(kafka: &Kafka, topic: &str, partitions: Range<u32>, to: &Shared) -> Result<()> {
    let mut router = Router::new(kafka, topic, false);
    router.leaders.changed().await?;
    to.ledger.lock().opened += partitions.len() as u32;
    loop {
        let leaders = router.leaders.borrow_and_update().clone();
        let leader = |partition: u32| leaders.get(partition as usize).copied().flatten();
        if partitions.clone().all(|partition| leader(partition).is_some()) {
            let led = |node| (node, partitions.clone().filter(move |&it| leader(it) == Some(node)));
            let shares = (0..NODES).map(led).map(|(node, it)| (node, BTreeSet::from_iter(it)));
            let shares: Vec<_> = shares.filter(|(_, share)| !share.is_empty()).collect();
            let fetch =
                |(node, share): (usize, _)| follow(&kafka.addresses[node], topic, share, to);
            together(shares.into_iter().map(fetch)).await?;
        }
        router.refresh();
        sleep(BACKOFF).await;
    }
}

/// Returns when a partition may have moved.
async fn follow(address: &str, topic: &str, share: BTreeSet<u32>, to: &Shared) -> Result<()> {
    let Ok(mut connection) = Connection::open(address).await else { return Ok(()) };
    let (mut session_id, mut session_epoch) = (0, 0);
    let mut changed = Vec::from_iter(share.iter().copied());
    loop {
        let partitions = {
            let ledger = to.ledger.lock();
            changed.drain(..).map(|it| (it, ledger.position(it))).collect::<Vec<_>>()
        };
        let request = wanted(topic, &partitions, PARTITION_MAX_BYTES);
        let request = fetch::Request { session_id, session_epoch, ..request };
        let response = connection.call(&request).await.ok();
        let Some(response) = response.filter(|it| it.error_code == ErrorCode::NONE) else {
            return Ok(());
        };
        let now = Instant::now();
        for answer in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            let (partition, code) = (answer.partition_index as u32, answer.error_code);
            if is_passing(code) {
                return Ok(());
            }
            ensure!(code == ErrorCode::NONE, "partition {partition} said {code}");
            for batch in batches(answer) {
                let batch = batch?;
                let from = batch.base_offset().0;
                to.ledger.lock().arrive(partition, from, from + u64::from(batch.count()), now)?;
                if changed.last() != Some(&partition) {
                    changed.push(partition);
                }
            }
        }
        session_id = response.session_id;
        if session_id == 0 {
            changed = Vec::from_iter(share.iter().copied());
        } else {
            session_epoch += 1;
        }
    }
}

/// A fetch of these partitions, each from its offset.
pub fn wanted(topic: &str, offsets: &[(u32, u64)], partition_max_bytes: i32) -> fetch::Request {
    let partition = |&(partition, offset): &(u32, u64)| fetch::Partition {
        partition: partition as i32,
        fetch_offset: offset as i64,
        partition_max_bytes,
        ..Default::default()
    };
    let partitions: Vec<_> = offsets.iter().map(partition).collect();
    let topic = (!partitions.is_empty()).then(|| fetch::Topic {
        topic: topic.into(),
        partitions,
        ..Default::default()
    });
    fetch::Request {
        max_wait_ms: MAX_WAIT_MS,
        min_bytes: 1,
        max_bytes: MAX_BYTES,
        topics: topic.into_iter().collect(),
        ..Default::default()
    }
}

/// The whole batches of an answer, with their checksums verified. Kafka may cut the last short.
pub fn batches(
    answer: fetch::PartitionResponse,
) -> impl Iterator<Item = Result<Batch, BatchError>> {
    Batch::split(answer.records.unwrap_or_default())
        .take_while(|batch| !matches!(batch, Err(BatchError::Truncated { .. })))
        .map(|batch| batch.and_then(|batch| batch.verify_checksum().map(|()| batch)))
}
