//! Throughput, latency and replay.
//!
//! Invariant: a peak is what was committed, and read where there are consumers, within an
//! interval that lies inside the load. Neither the start nor the drain is in it.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use asof_local::disk;

use super::{Observer, Session};
use crate::{
    cluster::usage::{Snapshot, resident_mib},
    load::{Ledger, Load, PATIENCE, Pace, Shape, Topic},
    results::{Values, values},
    system::Server,
};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
const DISK_PROBE: Duration = Duration::from_millis(1500);
/// Lets every producer connect before latency is measured.
const LEAD_IN: Duration = Duration::from_secs(1);
/// What fell due while they did must first be read, to within this much of the schedule.
const LEVEL: Duration = Duration::from_millis(100);
const MAX_CATCH_UP: Duration = Duration::from_secs(5);
/// About 20 MB/s.
const WRITES_DURING_REPLAY: Pace = Pace::Rate(20_000.0);

impl Session<'_> {
    async fn take_bus(&mut self) -> Result<Topic> {
        match self.bus.take() {
            Some(topic) => Ok(topic),
            None => self.create(Shape::bus(self.settings)?, self.settings.retention()).await,
        }
    }

    /// For how much longer a topic must be written to before retention has work.
    fn youth(&self, topic: &Topic) -> Duration {
        // Kafka removes whole segments, and the first is closed after one such time.
        let periods = if self.system.server() == Server::Kafka { 2 } else { 1 };
        (self.settings.retention().unwrap_or_default() * periods).saturating_sub(topic.loaded)
    }

    pub(super) async fn begin(
        &self,
        topic: &Topic,
        pace: Pace,
        has_consumers: bool,
    ) -> Result<Load> {
        let mut load = Load::new(&topic.ends, matches!(pace, Pace::Rate(_)));
        if has_consumers {
            load.consume(&self.driver, topic).await?;
        }
        load.produce(&self.driver, topic, pace);
        load.until(|load| load.ledger().written > 0).await?;
        Ok(load)
    }

    pub(super) async fn bus(&mut self) -> Result<Values> {
        let mut topic = self.take_bus().await?;
        let mut load = self.begin(&topic, Pace::Peak, true).await?;
        load.run_for(Duration::from_secs_f64(self.settings.warmup).max(self.youth(&topic))).await?;
        let (mut figures, observer) =
            self.interval(&mut load, &topic, self.settings.seconds).await?;
        load.finish(&mut topic).await?;
        figures.extend(self.drain_audit(&topic).await?);
        observer.wait().await?;
        let removed = self.driver.first_offset(&topic.name).await?;
        ensure!(
            removed > 0 || self.settings.retention == 0,
            "retention removed nothing: run for longer"
        );
        figures
            .extend(values([("removed_percent", 100.0 * removed as f64 / topic.ends[0] as f64)]));
        self.bus = Some(topic);
        Ok(figures)
    }

    /// The event bus without retention, to show how much of its cost is in closing segments.
    pub(super) async fn bus_kept(&mut self) -> Result<Values> {
        let mut topic = self.create(Shape::bus(self.settings)?, None).await?;
        let mut load = self.begin(&topic, Pace::Peak, true).await?;
        load.run_for(Duration::from_secs_f64(self.settings.warmup)).await?;
        let (figures, observer) = self.interval(&mut load, &topic, self.settings.seconds).await?;
        load.finish(&mut topic).await?;
        observer.wait().await?;
        self.delete(topic).await?;
        Ok(figures)
    }

    pub(super) async fn bulk(&mut self) -> Result<Values> {
        let mut topic = self.create(Shape::bulk(self.settings.bulk_batch)?, None).await?;
        let mut disk_mb_per_s = f64::NAN;
        if self.system.server() == Server::Asof {
            disk_mb_per_s = disk::measure(self.cluster.dir(), DISK_PROBE)?.bytes_per_second / 1e6;
            self.cluster.write_back().await?;
        }
        let start = Instant::now();
        let mut load = self.begin(&topic, Pace::Peak, false).await?;
        load.run_for(Duration::from_secs_f64(self.settings.warmup)).await?;
        let (mut figures, observer) =
            self.interval(&mut load, &topic, self.settings.seconds).await?;
        load.finish(&mut topic).await?;
        figures.extend(self.drain_audit(&topic).await?);
        self.cluster.write_back().await?;
        let megabytes = topic.shape.payload.megabytes(load.ledger().written);
        figures.extend(values([
            ("on_disk_mb_per_s", megabytes / start.elapsed().as_secs_f64()),
            ("disk_limit_mb_per_s", disk_mb_per_s),
        ]));
        observer.wait().await?;
        topic.verify(&self.driver).await?;
        self.delete(topic).await?;
        Ok(figures)
    }

    pub(super) async fn bus_latency(&mut self, rate: f64) -> Result<Values> {
        let mut topic = self.take_bus().await?;
        let lead_in = LEAD_IN.max(self.youth(&topic));
        let figures = self.latency(&mut topic, rate, lead_in).await?;
        self.bus = Some(topic);
        Ok(figures)
    }

    pub(super) async fn bulk_latency(&mut self, rate: f64) -> Result<Values> {
        let mut topic = self.create(Shape::bulk(self.settings.bulk_batch)?, None).await?;
        let figures = self.latency(&mut topic, rate, LEAD_IN).await?;
        self.delete(topic).await?;
        Ok(figures)
    }

    async fn latency(&self, topic: &mut Topic, rate: f64, lead_in: Duration) -> Result<Values> {
        let mut load = self.begin(topic, Pace::Rate(rate), true).await?;
        load.run_for(lead_in).await?;
        let is_level = |load: &Load| {
            load.ledger().read as f64 >= rate * load.age().saturating_sub(LEVEL).as_secs_f64()
        };
        load.until(|load| is_level(load) || load.age() > lead_in + MAX_CATCH_UP).await?;
        let from = Instant::now();
        let (mut figures, observer) =
            self.interval(&mut load, topic, self.settings.latency_seconds).await?;
        let to = Instant::now();
        load.finish(topic).await?;
        observer.wait().await?;
        self.drain_audit(topic).await?;
        let [acknowledged, read] = load.ledger().latencies(from, to)?;
        figures.retain(|name, _| name == "records_per_s" || name.ends_with("_cores"));
        figures.extend(values([
            ("offered_per_s", rate),
            ("batches_timed", read.len() as f64),
            ("ack_p99_ms", acknowledged.value_at_quantile(0.99) as f64 / 1e3),
            ("p50_ms", read.value_at_quantile(0.5) as f64 / 1e3),
            ("p99_ms", read.value_at_quantile(0.99) as f64 / 1e3),
            ("max_ms", read.max() as f64 / 1e3),
        ]));
        Ok(figures)
    }

    /// Waits for the audit trail, if there is one. What it still owed is not in the peak's cost.
    async fn drain_audit(&self, topic: &Topic) -> Result<Values> {
        if !self.system.is_set() {
            return Ok(Values::new());
        }
        let (start, owed) = (Instant::now(), self.driver.audit_lag(&topic.name).await?);
        let (mut left, mut moved) = (owed, start);
        while left > 0 {
            ensure!(moved.elapsed() < PATIENCE, "the audit trail is stuck {left} records behind");
            tokio::time::sleep(SAMPLE_INTERVAL).await;
            let now_left = self.driver.audit_lag(&topic.name).await?;
            if now_left < left {
                (left, moved) = (now_left, Instant::now());
            }
        }
        let seconds = start.elapsed().as_secs_f64();
        Ok(values([("audit_owed_records", owed as f64), ("audit_drain_s", seconds)]))
    }

    /// Measures a load that is running.
    async fn interval(
        &self,
        load: &mut Load,
        topic: &Topic,
        seconds: f64,
    ) -> Result<(Values, Observer)> {
        let (duration, pids) = (Duration::from_secs_f64(seconds), self.cluster.pids());
        let observer = self.observer(duration)?;
        let counts = |ledger: &Ledger| (ledger.written, ledger.read, ledger.opened > 0);
        let (before, (written_before, read_before, _)) =
            (Snapshot::take(&pids)?, counts(&load.ledger()));
        let mut resident = 0.0;
        while let Some(left) = duration.checked_sub(before.at.elapsed()) {
            load.run_for(left.min(SAMPLE_INTERVAL)).await?;
            resident = resident_mib(&pids)?.max(resident);
        }
        let (after, (written, read, has_consumers)) =
            (Snapshot::take(&pids)?, counts(&load.ledger()));

        let mut records = written - written_before;
        if has_consumers {
            records = records.min(read - read_before);
        }
        ensure!(records > 0, "no record got through in {seconds} s");
        let (seconds, megabytes) =
            (after.seconds_since(&before), topic.shape.payload.megabytes(records));
        let servers_cores: f64 = after.cores_since(&before).sum();
        let generator_s = after.generator_cpu_s - before.generator_cpu_s;
        let mut figures = values([
            ("records_per_s", records as f64 / seconds),
            ("mb_per_s", megabytes / seconds),
            ("servers_cpu_s_per_gb", servers_cores * seconds / megabytes * 1e3),
            ("generator_cpu_s_per_gb", generator_s / megabytes * 1e3),
            ("servers_cores", servers_cores),
            ("generator_cores", generator_s / seconds),
            ("idle_cores", (after.idle_s - before.idle_s) / seconds),
            ("resident_mib", resident),
            ("dirty_growth_mb", after.dirty_mb - before.dirty_mb),
        ]);
        if self.system.server() == Server::Kafka {
            figures.insert("compiler_cores".into(), after.compiler_cores_since(&before));
        }
        Ok((figures, observer))
    }

    /// Reads one backlog twice, first from the disk, while more is written behind it.
    pub(super) async fn replay(&mut self) -> Result<Values> {
        let mut topic = self.create(Shape::bulk(self.settings.bulk_batch)?, None).await?;
        let (payload, pids) = (topic.shape.payload.clone(), self.cluster.pids());
        // A slow writer gets a smaller backlog, so that it does not take up the whole run.
        let deadline = Instant::now() + Duration::from_secs_f64(self.settings.seconds);
        let backlog_mb = f64::from(self.settings.backlog_mb);
        let is_full = |load: &Load| payload.megabytes(load.ledger().written) >= backlog_mb;
        let mut load = self.begin(&topic, Pace::Peak, false).await?;
        load.until(|load| is_full(load) || Instant::now() > deadline).await?;
        load.finish(&mut topic).await?;
        self.cluster.evict().await?;

        let mut figures = values([("backlog_mb", payload.megabytes(topic.ends.iter().sum()))]);
        let mut load = self.begin(&topic, WRITES_DURING_REPLAY, false).await?;
        let observer = self.observer(Duration::from_secs_f64(self.settings.seconds))?;
        let (start, written) = (Instant::now(), load.ledger().written);
        for pass in ["cold", "warm"] {
            let before = Snapshot::take(&pids)?;
            let megabytes = payload.megabytes(topic.read(&self.driver).await?);
            let after = Snapshot::take(&pids)?;
            figures.insert(format!("{pass}_mb_per_s"), megabytes / after.seconds_since(&before));
            figures.insert(format!("{pass}_from_disk_mb"), after.read_mb - before.read_mb);
        }
        let written_mb = payload.megabytes(load.ledger().written - written);
        figures.insert("writes_mb_per_s".into(), written_mb / start.elapsed().as_secs_f64());
        load.finish(&mut topic).await?;
        observer.wait().await?;
        topic.verify(&self.driver).await?;
        self.delete(topic).await?;
        Ok(figures)
    }
}
