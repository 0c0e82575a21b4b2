//! Consume, process, emit, exactly once: by Kafka's transactions, or by Asof's decisions.
//!
//! Invariant: the job is done only when a reader of committed records has every copy.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use tokio::time::timeout;

use super::{Session, jvm::WARM_SHARE};
use crate::{
    cluster::usage::Snapshot,
    driver::{Pipeline, kafka::Kafka},
    load::{PATIENCE, Shape, Topic},
    results::{Values, values},
};

/// The cases: how many records are committed together.
pub const WINDOWS: [u32; 2] = [10, 500];
const PARTITIONS: u32 = 6;
/// For each second of `--seconds`, a partition's backlog has this many windows or this many
/// records, whichever is less.
const BACKLOG: (f64, f64) = (50.0, 5_000.0);
/// A round that takes this many times `--seconds`, and a minute more, is stuck.
const MAX_ROUND: f64 = 10.0;
/// The share of `--jvm-warmup` for the code of transactions, which other loads leave cold.
/// It is spent once in a cluster's life.
const WARMUP_SHARE: f64 = 0.25;

impl Session<'_> {
    /// Copies one backlog at least twice, and gives the figures of the last time.
    pub(super) async fn pipeline(&mut self, window: u32) -> Result<Values> {
        let shape = Shape { partitions: PARTITIONS, producers: 1, ..Shape::bulk(window)? };
        let windows = BACKLOG.0.min(BACKLOG.1 / f64::from(window)) * self.settings.seconds;
        let mut source = self.create(shape, None).await?;
        source.fill(&self.driver, windows.ceil() as u64 * u64::from(PARTITIONS)).await?;

        self.copy(&source, window).await?;
        let figures = loop {
            let start = Instant::now();
            let figures = self.copy(&source, window).await?;
            let is_warm = figures["compiler_cores"] <= figures["servers_cores"] * WARM_SHARE;
            self.pipeline_warmup += start.elapsed();
            if is_warm
                || self.pipeline_warmup.as_secs_f64() > self.settings.jvm_warmup * WARMUP_SHARE
            {
                break figures;
            }
        };
        self.delete(source).await?;
        Ok(figures)
    }

    async fn copy(&mut self, source: &Topic, window: u32) -> Result<Values> {
        let target = self.create(source.shape.clone(), None).await?;
        let records = source.ends[0];
        let job = Pipeline {
            source: source.name.clone(),
            target: target.name.clone(),
            window,
            records,
            abort_every: None,
        };
        let (reader, pids) = (Kafka::new(&self.cluster.addresses.kafka), self.cluster.pids());
        let before = Snapshot::take(&pids)?;
        let workers = try_join_all((0..PARTITIONS).map(|it| self.driver.work(&job, it)));
        let readers = try_join_all((0..PARTITIONS).map(|it| reader.read_copies(&job, it)));
        let limit = PATIENCE + Duration::from_secs_f64(MAX_ROUND * self.settings.seconds);
        let both = timeout(limit, async { tokio::try_join!(workers, readers) });
        both.await.context("the copies did not all arrive")??;
        let after = Snapshot::take(&pids)?;
        self.delete(target).await?;

        let seconds = after.seconds_since(&before);
        let records_per_s = (records * u64::from(PARTITIONS)) as f64 / seconds;
        let commits_per_s = records_per_s / f64::from(window);
        let servers_cores: f64 = after.cores_since(&before).sum();
        Ok(values([
            ("records_per_s", records_per_s),
            ("commits_per_s", commits_per_s),
            ("servers_cpu_ms_per_commit", servers_cores * 1e3 / commits_per_s),
            ("servers_cores", servers_cores),
            ("compiler_cores", after.compiler_cores_since(&before)),
            ("generator_cores", (after.generator_cpu_s - before.generator_cpu_s) / seconds),
            ("measured_s", seconds),
        ]))
    }
}
