//! What many partitions and long logs cost Asof.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::Signal;
use tokio::time::sleep;

use super::Session;
use crate::{
    cluster::usage::{Snapshot, open_files, resident_mib},
    driver::kafka::{Connection, batches, offset_at, wanted},
    load::{Shape, Topic},
    report::Spread,
    results::{Values, values},
};

/// A node is measured over the last part of this time after the last write.
const REST: Duration = Duration::from_secs(15);
const REST_MEASURED: Duration = Duration::from_secs(3);
const FILES_INTERVAL: Duration = Duration::from_millis(500);
const GROWTH_BATCH_RECORDS: u32 = 16;
const RESTARTS: usize = 3;
const LOOKUPS: usize = 50;
const CHECKS: usize = 1000;
/// The timestamp that asks for the end offset.
const LATEST: i64 = -1;

impl Session<'_> {
    pub(super) async fn partitions(&mut self, partitions: u32) -> Result<Values> {
        let (shape, start) = (Shape::trickle(partitions)?, Instant::now());
        let mut topic = self.create_with(shape, None, &[]).await?;
        let mut figures = values([("create_s", start.elapsed().as_secs_f64())]);
        let mut most_files = 0.0;
        for (prefix, first) in [("", "write_all_s"), ("down_", "down_write_all_s")] {
            let start = Instant::now();
            let mut pids = self.cluster.pids();
            if !prefix.is_empty() {
                self.cluster.signal(0, Signal::KILL)?;
                self.cluster.kill(0);
                pids.remove(0);
            }
            let phase = async {
                topic.fill(&self.driver, partitions.into()).await?;
                let written = start.elapsed();
                sleep(REST - REST_MEASURED).await;
                anyhow::Ok(written)
            };
            let written = tokio::select! {
                written = phase => written?,
                Err(error) = watch_files(&pids, &mut most_files) => return Err(error),
            };
            let (observer, before) = (self.observer(REST_MEASURED)?, Snapshot::take(&pids)?);
            sleep(REST_MEASURED).await;
            let cores = Snapshot::take(&pids)?.cores_since(&before).fold(0.0, f64::max);
            figures.insert(first.into(), written.as_secs_f64());
            figures.insert(format!("{prefix}idle_cpu_percent"), cores * 100.0);
            figures.insert(format!("{prefix}resident_mib"), resident_mib(&pids)?);
            observer.wait().await?;
        }
        figures.insert("most_open_files".into(), most_files);
        figures.insert("restart_s".into(), self.restart(&mut topic).await?);
        figures.insert("partitions".into(), partitions.into());
        topic.verify(&self.driver).await?;
        Ok(figures)
    }

    /// Kills all nodes, and gives the seconds from a cold start to a commit in every partition.
    async fn restart(&mut self, topic: &mut Topic) -> Result<f64> {
        self.cluster.check()?;
        self.cluster.kill_all();
        self.cluster.evict().await?;
        let start = Instant::now();
        self.cluster.start()?;
        topic.fill(&self.driver, topic.shape.partitions.into()).await?;
        Ok(start.elapsed().as_secs_f64())
    }

    /// One partition of small batches, at two sizes.
    pub(super) async fn growth(&mut self) -> Result<Vec<Values>> {
        let shape = Shape::bulk(GROWTH_BATCH_RECORDS)?;
        let mut topic = self.create(Shape { partitions: 1, consumers: 1, ..shape }, None).await?;
        let Shape { payload, producers, .. } = topic.shape.clone();
        let round_mb = payload.megabytes((producers * GROWTH_BATCH_RECORDS).into());
        let rounds = (f64::from(self.settings.growth_mb) / round_mb).ceil() as u64;
        let mut trials = vec![Values::new(); RESTARTS];
        for (size, more) in [("1x", rounds), ("10x", 9 * rounds)] {
            topic.fill(&self.driver, more).await?;
            for figures in &mut trials {
                let restart_s = self.restart(&mut topic).await?;
                let [by_offset, by_time] = self.lookups(&topic).await?;
                figures.extend([
                    (format!("restart_{size}_s"), restart_s),
                    (format!("resident_{size}_mib"), resident_mib(&self.cluster.pids())?),
                    (format!("by_offset_{size}_ms"), by_offset),
                    (format!("by_time_{size}_ms"), by_time),
                ]);
            }
        }
        for figures in &mut trials {
            figures.extend(self.quorum_check(&topic).await?);
        }
        topic.verify(&self.driver).await?;
        Ok(trials)
    }

    /// What the check before each write costs in time. The end offset takes that same check and
    /// nothing else, so it is timed beside a request that the leader answers alone.
    async fn quorum_check(&self, topic: &Topic) -> Result<Values> {
        let leader = self.driver.settled_leader(&topic.name).await?;
        let mut connection = Connection::open(&self.cluster.addresses.kafka[leader]).await?;
        let (mut alone, mut checked) = (Vec::new(), Vec::new());
        for _ in 0..CHECKS {
            let start = Instant::now();
            connection.call(&asof_kafka::api_versions::Request::default()).await?;
            let between = Instant::now();
            offset_at(&mut connection, &topic.name, LATEST).await?;
            checked.push(between.elapsed().as_secs_f64() * 1e3);
            alone.push((between - start).as_secs_f64() * 1e3);
        }
        let median = |all| Spread::of(all).map_or(f64::NAN, |it| it.median);
        Ok(values([
            ("unchecked_request_ms", median(alone)),
            ("checked_request_ms", median(checked)),
        ]))
    }

    /// The median milliseconds to fetch a batch at a random offset, and then to find its time.
    async fn lookups(&self, topic: &Topic) -> Result<[f64; 2]> {
        let leader = self.driver.settled_leader(&topic.name).await?;
        let mut connection = Connection::open(&self.cluster.addresses.kafka[leader]).await?;
        let (mut by_offset, mut by_time, mut found) = (Vec::new(), Vec::new(), Vec::new());
        // Both sizes are read from the disk, or else the smaller would soon be all in memory.
        for _ in 0..LOOKUPS {
            let offset = rand::random_range(0..topic.ends[0]);
            self.cluster.evict().await?;
            let start = Instant::now();
            let response = connection.call(&wanted(&topic.name, &[(0, offset)], 1)).await?;
            by_offset.push(start.elapsed().as_secs_f64() * 1e3);
            let answers = response.responses.into_iter().flat_map(|topic| topic.partitions);
            let batch = answers.flat_map(batches).next().context("a fetch found nothing")??;
            let range = batch.base_offset().0..batch.end_offset().0;
            ensure!(range.contains(&offset), "a fetch at {offset} gave {range:?}");
            found.push((range.start, batch.max_timestamp()));
        }
        for (base, time) in found {
            self.cluster.evict().await?;
            let start = Instant::now();
            let offset = offset_at(&mut connection, &topic.name, time).await?;
            by_time.push(start.elapsed().as_secs_f64() * 1e3);
            ensure!(offset <= base, "the time of offset {base} was first found at {offset}");
        }
        Ok([by_offset, by_time].map(|all| Spread::of(all).map_or(f64::NAN, |it| it.median)))
    }
}

async fn watch_files(pids: &[u32], most: &mut f64) -> Result<()> {
    loop {
        *most = open_files(pids)?.max(*most);
        sleep(FILES_INTERVAL).await;
    }
}
