//! A worker that copies one partition in transactions (KIP-890), and the reader of the copies.
//!
//! Invariant: nothing is aborted unless the job asks for it. Any answer but "wait" fails the workload.

use anyhow::{Result, ensure};
use asof_kafka::{end_txn, fetch, init_producer_id, produce, txn_offset_commit};
use asof_proto::batch::{BatchBuilder, Compression, Record, Stamp};

use super::{
    Connection, Kafka, TIMEOUT_MS, batches,
    calls::{insist, produced, write},
    wanted,
};
use crate::driver::{Pipeline, now_ms};

const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;
const READ_COMMITTED: i8 = 1;
const PAGE_BYTES: i32 = 1 << 20;
/// The committed records of one partition, from its start.
struct Committed<'a> {
    leader: Connection,
    topic: &'a str,
    partition: u32,
    position: u64,
}

impl Committed<'_> {
    async fn page(&mut self) -> Result<Vec<(u64, Record)>> {
        let request = wanted(self.topic, &[(self.partition, self.position)], PAGE_BYTES);
        let request = fetch::Request { isolation_level: READ_COMMITTED, ..request };
        let code =
            |it: &fetch::Response| Some(it.responses.first()?.partitions.first()?.error_code);
        let response = insist(&mut self.leader, &request, code).await?;
        let mut records = Vec::new();
        for answer in response.responses.into_iter().flat_map(|topic| topic.partitions) {
            ensure!(answer.aborted_transactions.iter().flatten().count() == 0, "one was aborted");
            for batch in batches(answer) {
                let batch = batch?;
                self.position = batch.end_offset().0;
                for record in batch.records()?.filter(|_| !batch.is_control()) {
                    records.push(record.map(|(offset, record)| (offset.0, record))?);
                }
            }
        }
        Ok(records)
    }
}

impl Kafka {
    async fn committed<'a>(&self, topic: &'a str, partition: u32) -> Result<Committed<'a>> {
        let leader = self.leader(topic, partition).await?;
        Ok(Committed { leader, topic, partition, position: 0 })
    }

    /// Returns once it has read the copy of each of a partition's records, once and in order.
    pub async fn read_copies(&self, job: &Pipeline, partition: u32) -> Result<()> {
        let (mut copies, mut count) = (self.committed(&job.target, partition).await?, 0);
        while count < job.records {
            for (offset, record) in copies.page().await? {
                let is_next = count < job.records && record.key == Some(Pipeline::key(count));
                ensure!(is_next, "offset {offset} of partition {partition} is not copy {count}");
                count += 1;
            }
        }
        Ok(())
    }

    /// Copies a partition. It joins no group, but commits its position to one.
    pub async fn transact(&self, job: &Pipeline, partition: u32) -> Result<()> {
        let id = format!("{}-{partition}", job.target);
        let mut source = self.committed(&job.source, partition).await?;
        let mut target = self.leader(&job.target, partition).await?;
        let mut group = self.coordinator(GROUP_KEY, &job.target).await?;
        let mut coordinator = self.coordinator(TRANSACTION_KEY, &id).await?;
        let init = init_producer_id::Request {
            transactional_id: Some(id.clone()),
            transaction_timeout_ms: TIMEOUT_MS,
            ..Default::default()
        };
        let given = insist(&mut coordinator, &init, |it| Some(it.error_code)).await?;
        let mut stamp = Stamp { id: given.producer_id, epoch: given.producer_epoch, sequence: 0 };

        let mut count = 0u64;
        while source.position < job.records {
            for window in source.page().await?.chunks(job.window as usize) {
                let mut is_committed = false;
                while !is_committed {
                    let (write, commit) = requests(job, partition, &id, stamp, window)?;
                    let written = insist(&mut target, &write, produced);
                    let committed = insist(&mut group, &commit, |it| {
                        Some(it.topics.first()?.partitions.first()?.error_code)
                    });
                    tokio::try_join!(written, committed)?;
                    count += 1;
                    is_committed = job.abort_every.is_none_or(|every| !count.is_multiple_of(every));
                    let end = end_txn::Request {
                        transactional_id: id.clone(),
                        producer_id: stamp.id,
                        producer_epoch: stamp.epoch,
                        committed: is_committed,
                    };
                    let ended = insist(&mut coordinator, &end, |it| Some(it.error_code)).await?;
                    (stamp.id, stamp.epoch) = (ended.producer_id, ended.producer_epoch);
                }
            }
        }
        Ok(())
    }
}

/// The write of a window's copies, and the commit of the position after it.
fn requests(
    job: &Pipeline,
    partition: u32,
    id: &str,
    stamp: Stamp,
    window: &[(u64, Record)],
) -> Result<(produce::Request, txn_offset_commit::Request)> {
    let (mut builder, timestamp, index) = (BatchBuilder::new(), now_ms(), partition as i32);
    for (offset, record) in window {
        let (key, value) = (Some(Pipeline::key(*offset)), record.value.clone());
        builder.push(&Record { timestamp, key, value, headers: Vec::new() });
    }
    let batch = builder.finish(Compression::None, Some(stamp))?.in_transaction();
    let write = write(&job.target, index, batch, Some(id));
    let partitions = vec![txn_offset_commit::Partition {
        partition_index: index,
        committed_offset: window.last().map_or(0, |(offset, _)| *offset as i64 + 1),
        ..Default::default()
    }];
    let commit = txn_offset_commit::Request {
        transactional_id: id.into(),
        group_id: job.target.clone(),
        producer_id: stamp.id,
        producer_epoch: stamp.epoch,
        topics: vec![txn_offset_commit::Topic { name: job.source.clone(), partitions }],
        ..Default::default()
    };
    Ok((write, commit))
}
