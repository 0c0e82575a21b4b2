//! Asof's own client, with its default batching. It encodes, compresses, checks and
//! decodes every record, as it would for an application.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use asof_client::{Client, NewTopic, Offset, Outcome, Record, Start, Verdict};
use futures_util::StreamExt;

use super::{Pipeline, Spec, now_ms, persist, pump, tally, together};
use crate::load::{Burst, PATIENCE, Shared, Source};

/// For each node, a client that prefers it.
#[derive(Clone)]
pub struct Grpc(Vec<Client>);

impl Grpc {
    pub fn new(addresses: &[String]) -> Result<Self> {
        let client = |first| {
            let servers = addresses.iter().cycle().skip(first).take(addresses.len());
            Client::builder(servers).timeout(PATIENCE).build()
        };
        Ok(Self((0..addresses.len()).map(client).collect::<Result<_, _>>()?))
    }

    pub async fn create(&self, spec: &Spec<'_>) -> Result<()> {
        let topic = NewTopic::new(spec.name).partitions(spec.partitions).replicas(3);
        let topic = spec.settings().into_iter().fold(topic, |it, (key, value)| it.set(key, value));
        self.0[0].create_topic(topic).await?;
        Ok(())
    }

    pub async fn delete(&self, topic: &str, _partitions: u32) -> Result<()> {
        Ok(self.0[0].delete_topic(topic).await?)
    }

    pub async fn settled_leader(&self, topic: &str) -> Result<usize> {
        ensure!(self.0[0].status().await?.healthy, "it is not healthy");
        let leader = self.0[0].partition_offsets(topic, 0).await?.leader;
        Ok(leader.context("the partition is frozen")?.0 as usize - 1)
    }

    pub async fn first_offset(&self, topic: &str) -> Result<u64> {
        Ok(self.0[0].partition_offsets(topic, 0).await?.start.0)
    }

    pub async fn audit_lag(&self, topic: &str) -> Result<u64> {
        Ok(self.0[0].offsets(topic).await?.iter().filter_map(|it| it.audit_lag).sum())
    }

    pub async fn produce(&self, topic: &str, _number: usize, source: Source) -> Result<()> {
        let payload = &source.shape.payload.clone();
        let producer = &self.0[0].producer(topic).compression(payload.compression).open().await?;
        let send = |burst: Burst| async move {
            let (mut receipt, now_ms) = (None, now_ms());
            for content in &burst.content(payload).records {
                let mut record = Record::default().partition(burst.partition).timestamp(now_ms);
                (record.key, record.value) = (content.key.clone(), content.value.clone());
                receipt = Some(producer.send(record).await);
            }
            // If an earlier record fails, the partition's end will not match the count.
            let receipt = receipt.context("an empty batch")?;
            Ok(async move {
                match receipt.await {
                    Outcome::Committed { offset, .. } => Ok(offset.0 + 1),
                    outcome => bail!("a write was not committed: {outcome:?}"),
                }
            })
        };
        pump(source, send).await
    }

    /// Takes windows, in whichever partition, until there are none left.
    pub async fn decide(&self, job: &Pipeline) -> Result<()> {
        let mut worker = self.0[0].worker(&job.target, [&job.source]).max_records(job.window);
        if job.records != Pipeline::ENDLESS {
            worker = worker.until_caught_up();
        }
        let mut worker = worker.open().await?;
        while let Some(mut window) = worker.next().await? {
            for record in window.records().iter() {
                let mut copy = Record::default().partition(record.partition);
                (copy.key, copy.value) =
                    (Some(Pipeline::key(record.offset.0)), record.value.clone());
                window.emit(&job.target, copy);
            }
            let verdict = window.decide().await?;
            ensure!(matches!(verdict, Verdict::Decided(_)), "a decision ended as {verdict:?}");
        }
        Ok(())
    }

    /// Reads each partition from its leader, as Kafka's consumers do.
    pub async fn consume(&self, topic: &str, partitions: Range<u32>, to: &Shared) -> Result<()> {
        let routes =
            &persist(|| async { Ok(self.0[0].describe_topic(topic).await?) }).await?.routes;
        let read = |partition: u32| async move {
            let leader = routes.get(partition as usize).and_then(|route| route.leader);
            let client = &self.0[leader.map_or(0, |node| node.0 as usize - 1)];
            let start = Start::Offset(Offset(to.ledger.lock().position(partition)));
            let reader = client.reader(topic, partition).from(start).open().await?;
            tally(reader.map(|record| Ok(record?.offset.0)), partition, to).await
        };
        together(partitions.map(read)).await
    }
}
