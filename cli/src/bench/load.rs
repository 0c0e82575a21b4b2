//! Sends records to every partition in turn, and times their acknowledgements.
//!
//! Invariant: at a fixed rate, latency counts from when a record was due, not
//! from when it could be sent, so a stall cannot hide the records it held up.

use std::{
    cell::RefCell,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use asof_client::{Bytes, Outcome, Producer, Receipt, Record};
use futures_util::{TryStreamExt, stream::FuturesUnordered};
use hdrhistogram::Histogram;
use rand::Rng;
use tokio::{runtime::Handle, sync::mpsc};

use super::report::{Sample, Workload};

/// Several batches' worth, so that no batch holds the same bytes twice.
const POOL_BYTES: u64 = 4 << 20;
/// For each partition. The producer's buffer fills long before.
const MAX_UNANSWERED: usize = 1 << 20;
/// Keeps a high rate from costing a wake-up for each record.
const SHORTEST_NAP: Duration = Duration::from_micros(250);
/// A fixed-rate run that has fallen this far behind has shown enough.
const MAX_LAG: Duration = Duration::from_secs(10);

type Sent = (Instant, Receipt);

/// When to stop sending: whichever comes first.
#[derive(Clone, Copy)]
pub struct Extent {
    pub duration: Duration,
    pub records: u64,
}

/// Runs the workload on an empty topic. Also returns how many records each partition took.
pub async fn run(
    producer: Producer,
    workload: Workload,
    extent: Extent,
) -> Result<(Sample, Vec<u64>)> {
    let channels = (0..workload.partitions).map(|_| mpsc::channel(MAX_UNANSWERED));
    let (queues, receipts): (Vec<_>, Vec<_>) = channels.unzip();
    let generator =
        Generator { producer, workload, queues, values: Values::new(workload.record_bytes) };
    let latency_us = RefCell::new(Histogram::new(3)?);

    let start = Instant::now();
    let sender = tokio::task::spawn_blocking(move || {
        Handle::current().block_on(generator.send(start, extent))
    });
    let collectors = receipts.into_iter().enumerate().map(async |(partition, receipts)| {
        anyhow::Ok((partition, collect(receipts, &latency_us).await?))
    });
    let mut counts: Vec<_> = FuturesUnordered::from_iter(collectors).try_collect().await?;
    let elapsed = start.elapsed();
    sender.await.context("the generator failed")?;

    counts.sort_unstable();
    let counts = counts.into_iter().map(|(_, count)| count).collect();
    Ok((Sample { elapsed, latency_us: latency_us.into_inner() }, counts))
}

/// Random values, cut from one pool so that making them costs nothing.
struct Values {
    pool: Bytes,
    record_bytes: u32,
}

impl Values {
    fn new(record_bytes: u32) -> Self {
        let mut pool = vec![0; POOL_BYTES as usize + record_bytes as usize];
        rand::rng().fill_bytes(&mut pool);
        Self { pool: pool.into(), record_bytes }
    }

    /// A partition's values follow each other in the pool, from a start of its own.
    fn get(&self, partition: u32, offset: u64) -> Bytes {
        let start = u64::from(partition) * 1_000_003 + offset * u64::from(self.record_bytes);
        let start = (start % POOL_BYTES) as usize;
        self.pool.slice(start..start + self.record_bytes as usize)
    }
}

struct Generator {
    producer: Producer,
    workload: Workload,
    values: Values,
    queues: Vec<mpsc::Sender<Sent>>,
}

impl Generator {
    /// Needs a thread of its own: it sleeps there, as tokio's timer would add a millisecond.
    async fn send(self, start: Instant, extent: Extent) {
        let partitions = u64::from(self.workload.partitions);
        for number in 0..extent.records {
            let now = Instant::now();
            let due =
                self.workload.rate.map_or(now, |rate| start + Duration::from_secs(number) / rate);
            if due > now {
                thread::sleep((due - now).max(SHORTEST_NAP));
            }
            if number > 0 && (due - start >= extent.duration || now > due + MAX_LAG) {
                return;
            }
            let partition = (number % partitions) as u32;
            let record = Record::new(self.values.get(partition, number / partitions));
            let receipt = self.producer.send(record.partition(partition)).await;
            if self.queues[partition as usize].send((due, receipt)).await.is_err() {
                return;
            }
        }
    }
}

/// Times one partition's records, whose outcomes come in order, and counts them.
async fn collect(
    mut receipts: mpsc::Receiver<Sent>,
    latency_us: &RefCell<Histogram<u64>>,
) -> Result<u64> {
    let mut count = 0;
    while let Some((due, receipt)) = receipts.recv().await {
        match receipt.await {
            Outcome::Committed { partition, offset, .. } => {
                ensure!(
                    offset.0 == count,
                    "record {count} of partition {partition} got offset {offset}"
                );
            }
            Outcome::Refused(refusal) => return Err(asof_client::Error::from(refusal).into()),
            Outcome::Unknown(_) => bail!("contact with the cluster was lost during the run"),
        }
        latency_us.borrow_mut().record(due.elapsed().as_micros() as u64)?;
        count += 1;
    }
    Ok(count)
}

#[cfg(test)]
mod tests {
    use asof_proto::batch::{self, BatchBuilder, Compression};

    use super::*;

    #[test]
    fn a_full_batch_of_values_does_not_compress() {
        let (values, mut builder) = (Values::new(1024), BatchBuilder::new());
        for offset in 4_000..5_024 {
            builder
                .push(&batch::Record { value: Some(values.get(7, offset)), ..Default::default() });
        }
        assert!(builder.finish(Compression::Zstd, None).unwrap().bytes().len() >= 1 << 20);
    }
}
