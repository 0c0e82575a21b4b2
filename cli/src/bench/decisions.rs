//! `asof bench --workers`: one group's workers copy a topic, as fast as they can.
//!
//! Invariant: figures are given only if each input that was decided on has been read from the
//! output topic, once and in order. Workers wait for each decision, so the latencies are those of
//! a closed loop.

use std::{
    cell::{Cell, RefCell},
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use asof_client::{Bytes, Client, Outcome, Producer, Receipt, Record, Verdict};
use futures_util::{TryStreamExt, future::try_join_all};
use hdrhistogram::Histogram;
use rand::Rng;
use serde::Serialize;

use super::report::{Latency, Workload};

/// A partition is refilled with this many records at a time, or with four windows if that is more.
const REFILL_RECORDS: u64 = 256;

/// What the workers do.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Job {
    #[serde(flatten)]
    pub workload: Workload,
    pub workers: u32,
    pub window: u32,
}

#[derive(Debug, Serialize)]
pub struct Decided {
    #[serde(flatten)]
    job: Job,
    decisions: u64,
    records: u64,
    seconds: f64,
    decisions_per_second: f64,
    records_per_second: f64,
    /// From sending a decision to hearing that it is committed.
    commit_ms: Latency,
    /// From sending a decision to a reader's having an output.
    visible_ms: Latency,
}

struct Trial<'a> {
    client: &'a Client,
    input: &'a str,
    output: &'a str,
    job: Job,
    producer: Producer,
    value: Bytes,
    began: Instant,
    /// For each partition, how many records have been sent, decided on, and read as outputs.
    counts: Vec<[Cell<u64>; 3]>,
    commit_us: RefCell<Histogram<u64>>,
    visible_us: RefCell<Histogram<u64>>,
}

/// Runs the job between two empty topics, as a group named after the first.
pub async fn run(
    client: &Client,
    [input, output]: [&str; 2],
    job: Job,
    duration: Duration,
) -> Result<Decided> {
    let mut value = vec![0; job.workload.record_bytes as usize];
    rand::rng().fill_bytes(&mut value);
    let partitions = 0..job.workload.partitions;
    let trial = Trial {
        client,
        input,
        output,
        job,
        producer: client.producer(input).fail_stop(true).open().await?,
        value: value.into(),
        began: Instant::now(),
        counts: partitions.clone().map(|_| <_>::default()).collect(),
        commit_us: RefCell::new(Histogram::new(3)?),
        visible_us: RefCell::new(Histogram::new(3)?),
    };
    for partition in partitions.clone() {
        let last = trial.refill(partition).await.context("nothing was sent")?;
        ensure!(matches!(last.await, Outcome::Committed { .. }), "the input was not committed");
    }
    let work = async {
        // The first decision makes the coordinators and the topic of decisions, and is not timed.
        trial.work(Instant::now()).await?;
        trial.drain().await?;
        let before = trial.decided();
        trial.commit_us.borrow_mut().reset();
        trial.visible_us.borrow_mut().reset();
        let start = Instant::now();
        try_join_all((0..job.workers).map(|_| trial.work(start + duration))).await?;
        let seconds = start.elapsed().as_secs_f64();
        trial.drain().await?;
        anyhow::Ok((trial.decided() - before, seconds))
    };
    let (records, seconds) = tokio::select! {
        done = work => done?,
        ended = try_join_all(partitions.map(|partition| trial.watch(partition))) => {
            ended?;
            bail!("the readers stopped");
        }
    };
    let decisions = trial.commit_us.borrow().len();
    Ok(Decided {
        job,
        decisions,
        records,
        seconds,
        decisions_per_second: decisions as f64 / seconds,
        records_per_second: records as f64 / seconds,
        commit_ms: Latency::of(&trial.commit_us.borrow()),
        visible_ms: Latency::of(&trial.visible_us.borrow()),
    })
}

impl Trial<'_> {
    fn decided(&self) -> u64 {
        self.counts.iter().map(|[_, decided, _]| decided.get()).sum()
    }

    /// Keeps a partition's backlog from running out. Gives the last receipt, if it sent anything.
    async fn refill(&self, partition: u32) -> Option<Receipt> {
        let [sent, decided, _] = &self.counts[partition as usize];
        let (batch, mut last) = (REFILL_RECORDS.max(4 * u64::from(self.job.window)), None);
        while sent.get() <= decided.get() + batch {
            sent.set(sent.get() + batch);
            for _ in 0..batch {
                let record = Record::new(self.value.clone()).partition(partition);
                last = Some(self.producer.send(record).await);
            }
        }
        last
    }

    /// Decides at least once, and until `end`.
    async fn work(&self, end: Instant) -> Result<()> {
        let worker = self.client.worker(self.input, [self.input]).max_records(self.job.window);
        let mut worker = worker.until_caught_up().open().await?;
        loop {
            if let Some(mut window) = worker.next().await? {
                let (sent_at, records) = (Instant::now(), window.records());
                let sent_us = (sent_at - self.began).as_micros() as u64;
                for record in records.iter() {
                    let stamp = [record.offset.0, sent_us].map(u64::to_be_bytes).concat();
                    let copy = Record::new(record.value.clone().unwrap_or_default());
                    window.emit(self.output, copy.header("sent", stamp));
                }
                let verdict = window.decide().await?;
                ensure!(matches!(verdict, Verdict::Decided(_)), "a decision was {verdict:?}");
                self.commit_us.borrow_mut().record(sent_at.elapsed().as_micros() as u64)?;
                let partition = window.span().partition;
                let [_, decided, _] = &self.counts[partition as usize];
                decided.set(decided.get() + records.len() as u64);
                self.refill(partition).await;
            }
            if Instant::now() >= end {
                return Ok(());
            }
        }
    }

    async fn watch(&self, partition: u32) -> Result<()> {
        let mut reader = self.client.reader(self.output, partition).open().await?;
        let [.., read] = &self.counts[partition as usize];
        while let Some(record) = reader.try_next().await? {
            let stamp = record.headers.first().and_then(|header| header.value.as_deref());
            let ([source, sent_us], []) = stamp.unwrap_or_default().as_chunks() else {
                bail!("an output has lost its header");
            };
            let (source, offset) = (u64::from_be_bytes(*source), record.offset.0);
            ensure!(source == offset, "input {source} of partition {partition} is output {offset}");
            let taken_us = self.began.elapsed().as_micros() as u64 - u64::from_be_bytes(*sent_us);
            self.visible_us.borrow_mut().record(taken_us)?;
            read.set(read.get() + 1);
        }
        Ok(())
    }

    /// Waits until the readers have every output, and checks that there are no others.
    async fn drain(&self) -> Result<()> {
        self.client.await_delivery_to([self.output]).await?;
        let ends = self.client.offsets(self.output).await?.into_iter();
        let ends: Vec<_> = ends.map(|at| at.leader.map(|_| at.end.0)).collect();
        let decided: Vec<_> = self.counts.iter().map(|[_, decided, _]| decided.get()).collect();
        super::expect_ends(&ends, &decided)?;
        let give_up_at = Instant::now() + self.client.timeout();
        while self.counts.iter().any(|[_, decided, read]| read.get() < decided.get()) {
            ensure!(Instant::now() < give_up_at, "the readers did not get every output");
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(())
    }
}

impl fmt::Display for Decided {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { decisions, records, seconds, decisions_per_second, records_per_second, .. } =
            self;
        let Job { workload: Workload { record_bytes, partitions, replicas, .. }, workers, window } =
            self.job;
        writeln!(
            f,
            "workload    workers {workers}, window {window}, {record_bytes}-byte records, \
             partitions {partitions}, replicas {replicas}"
        )?;
        writeln!(
            f,
            "committed   {decisions} decisions on {records} records in {seconds:.2} s; each output \
             was read once"
        )?;
        writeln!(
            f,
            "throughput  {decisions_per_second:.0} decisions/s, {records_per_second:.0} records/s"
        )?;
        writeln!(f, "commit ms   {}", self.commit_ms)?;
        writeln!(f, "visible ms  {}", self.visible_ms)
    }
}
