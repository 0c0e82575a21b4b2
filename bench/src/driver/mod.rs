//! The three clients, behind one face.

mod grpc;
pub mod kafka;
mod nats;

use std::{
    ops::Range,
    pin::pin,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream::FuturesUnordered};
use tokio::time::{sleep, timeout};

use crate::{
    cluster::Addresses,
    load::{Burst, PATIENCE, Shared, Source},
    system::{Server, System},
};
use grpc::Grpc;
use kafka::Kafka;
use nats::Nats;

/// Between attempts.
const BACKOFF: Duration = Duration::from_millis(50);
/// How long a vigilant client waits for one node before it asks another.
const SILENCE: Duration = Duration::from_millis(250);

/// A topic to create. It has three replicas.
pub struct Spec<'a> {
    pub name: &'a str,
    pub partitions: u32,
    pub retention: Option<Duration>,
    /// More settings, by the names that Asof and Kafka share.
    pub set: &'a [(String, String)],
}

impl Spec<'_> {
    fn settings(&self) -> Vec<(String, String)> {
        let mut settings = self.set.to_vec();
        if let Some(ms) = self.retention.map(|retention| retention.as_millis()) {
            settings.push(("retention.ms".into(), ms.to_string()));
            settings.push(("segment.ms".into(), ms.to_string()));
        }
        settings
    }
}

/// A job that copies each record of `source` to the same partition of `target`. Its group is
/// named after the target.
pub struct Pipeline {
    pub source: String,
    pub target: String,
    /// The most records in one transaction or decision.
    pub window: u32,
    /// How many each partition has.
    pub records: u64,
    /// Each transaction of this many is aborted, and then made again.
    pub abort_every: Option<u64>,
}

impl Pipeline {
    /// The `records` of a source that is still being written to.
    pub const ENDLESS: u64 = u64::MAX;

    /// A copy's key is its original's offset.
    fn key(offset: u64) -> Bytes {
        Bytes::copy_from_slice(&offset.to_be_bytes())
    }
}

#[derive(Clone)]
enum Protocol {
    Kafka(Kafka),
    Grpc(Grpc),
    Nats(Nats),
}

#[derive(Clone)]
pub struct Driver {
    protocol: Protocol,
    /// Asof's own word on its health, which Kafka's protocol does not carry.
    asof: Option<Grpc>,
}

macro_rules! each {
    ($driver:ident . $($call:tt)*) => {
        match &$driver.protocol {
            Protocol::Kafka(client) => client.$($call)*.await,
            Protocol::Grpc(client) => client.$($call)*.await,
            Protocol::Nats(client) => client.$($call)*.await,
        }
    };
}

impl Driver {
    pub fn new(system: System, addresses: &Addresses) -> Result<Self> {
        let grpc = || Grpc::new(&addresses.native);
        let protocol = match system {
            System::AsofGrpc | System::AsofGrpcSet => Protocol::Grpc(grpc()?),
            System::Nats | System::NatsSync => Protocol::Nats(Nats::new(&addresses.native)),
            _ => Protocol::Kafka(Kafka::new(&addresses.kafka)),
        };
        Ok(Self { protocol, asof: (system.server() == Server::Asof).then(grpc).transpose()? })
    }

    /// Waits for the cluster to form, if need be.
    pub async fn create(&self, spec: &Spec<'_>) -> Result<()> {
        each!(self.create(spec)).with_context(|| format!("cannot create topic {}", spec.name))
    }

    pub async fn delete(&self, topic: &str, partitions: u32) -> Result<()> {
        each!(self.delete(topic, partitions)).with_context(|| format!("cannot delete {topic}"))
    }

    /// The node that leads a topic's first partition, once all its replicas are current.
    pub async fn settled_leader(&self, topic: &str) -> Result<usize> {
        let ask = async || match &self.asof {
            Some(asof) => asof.settled_leader(topic).await,
            None => each!(self.settled_leader(topic)),
        };
        persist(ask).await.context("the cluster did not become whole")
    }

    /// Where a topic's first partition starts.
    pub async fn first_offset(&self, topic: &str) -> Result<u64> {
        persist(async || each!(self.first_offset(topic))).await
    }

    /// How many of a topic's records are not in its audit trail yet.
    pub async fn audit_lag(&self, topic: &str) -> Result<u64> {
        self.asof.as_ref().context("only Asof has audit trails")?.audit_lag(topic).await
    }

    /// Is one producer, with connections of its own, until `source` is finished.
    pub async fn produce(&self, topic: &str, number: usize, source: Source) -> Result<()> {
        each!(self.produce(topic, number, source))
    }

    /// Is one of a job's workers, of which there is one for each partition.
    pub async fn work(&self, job: &Pipeline, number: u32) -> Result<()> {
        match &self.protocol {
            Protocol::Kafka(client) => client.transact(job, number).await,
            Protocol::Grpc(client) => client.decide(job).await,
            Protocol::Nats(_) => bail!("NATS has no transactions"),
        }
    }

    /// Is one consumer, for ever. It reads each partition from its position in the ledger.
    pub async fn consume(&self, topic: &str, partitions: Range<u32>, to: &Shared) -> Result<()> {
        each!(self.consume(topic, partitions, to))
    }
}

/// Tries again until there is an answer or no more patience.
pub async fn persist<T, F: Future<Output = Result<T>>>(attempt: impl Fn() -> F) -> Result<T> {
    let start = Instant::now();
    loop {
        match timeout(PATIENCE, attempt()).await.context("no answer came")? {
            Err(_) if start.elapsed() < PATIENCE => sleep(BACKOFF).await,
            outcome => return outcome,
        }
    }
}

/// Runs a producer whose `send` queues a batch, and gives a future for the offset after it.
async fn pump<Sent, Answer>(mut source: Source, mut send: impl FnMut(Burst) -> Sent) -> Result<()>
where
    Sent: Future<Output = Result<Answer>>,
    Answer: Future<Output = Result<u64>>,
{
    let mut answers = FuturesUnordered::new();
    loop {
        while let Some(burst) = source.take() {
            let answer = send(burst).await?;
            answers.push(async move { (burst, answer.await) });
        }
        if source.is_finished() {
            return Ok(());
        }
        tokio::select! {
            Some((burst, end)) = answers.next() => source.done(burst, end?),
            () = source.ready() => {}
        }
    }
}

/// Enters the offsets of a partition's records in the ledger, as they come.
async fn tally(
    offsets: impl Stream<Item = Result<u64>>,
    partition: u32,
    to: &Shared,
) -> Result<()> {
    to.ledger.lock().opened += 1;
    let mut chunks = pin!(offsets.ready_chunks(256));
    while let Some(chunk) = chunks.next().await {
        let from = to.ledger.lock().position(partition);
        let end = from + chunk.len() as u64;
        for (wanted, offset) in (from..).zip(chunk) {
            let offset = offset?;
            ensure!(offset == wanted, "partition {partition} gave {offset} in place of {wanted}");
        }
        to.ledger.lock().arrive(partition, from, end, Instant::now())?;
    }
    bail!("the reader of partition {partition} ended")
}

/// Runs futures that end only by failing, and wakes each on its own.
async fn together(all: impl Iterator<Item = impl Future<Output = Result<()>>>) -> Result<()> {
    let mut all: FuturesUnordered<_> = all.collect();
    all.next().await.unwrap_or(Ok(()))
}

pub fn now_ms() -> i64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as i64
}
