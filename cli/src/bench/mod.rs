//! `asof bench`: what the cluster does, next to what its disk can do.
//!
//! Invariant: a figure is printed only after the end offsets have been found to
//! match what was acknowledged. Each run has a new topic, which it removes.

mod decisions;
mod load;
mod report;

use std::{
    env,
    fmt::Display,
    fs,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use asof_client::{Client, NewTopic};
use asof_local::disk;
use asof_proto::limits::DEFAULT_BATCH_BYTES;
use clap::{Args, value_parser};
use serde::Serialize;

use self::{
    load::Extent,
    report::{Comparison, Run, Sample, Syncs, Workload},
};
use crate::{
    commands::Login,
    failure::Failure,
    output::{print, say},
    sandbox::{PATIENCE, Sandbox},
    signals::Stop,
    values::parse_duration,
};

/// Leaves room in a batch for its framing.
const MAX_RECORD_BYTES: i64 = DEFAULT_BATCH_BYTES as i64 - 1024;
/// A generous guess at what a record takes on disk beyond its value.
const OVERHEAD_BYTES: u64 = 128;
const MAX_DISK_TEST: Duration = Duration::from_secs(3);
/// Covers what a node still does once its journal is empty, such as deleting files.
const QUIET: Duration = Duration::from_millis(500);

const AFTER_HELP: &str = "\
Without --servers, each run gets new local nodes, which are removed afterwards. The disk's
limit is measured under --data, so with --servers it says something only if they share that disk.

Examples:
  asof bench
  asof bench --rate 5000 --record-bytes 100
  asof bench --rate 5000 --record-bytes 100 --compare-partitions 3,300
  asof bench --workers 16 --window 100 --record-bytes 100";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Bench {
    /// Drive this cluster [default: start three nodes here]
    #[arg(long, env = "ASOF_SERVERS", value_name = "HOST:PORT,...", value_delimiter = ',')]
    servers: Vec<String>,

    /// A directory on the disk to use [default: a temporary one that is not in memory]
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,

    /// The size of each record's value, which is incompressible
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = value_parser!(u32).range(1..=MAX_RECORD_BYTES))]
    record_bytes: u32,

    /// Records go to each of this many partitions in turn
    #[arg(long, value_name = "N", default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    partitions: u32,

    /// Copies of each partition: 1, 3 or 5 [default: 3, or 1 on a smaller cluster]
    #[arg(long, value_name = "N", value_parser = parse_replicas)]
    replicas: Option<u32>,

    /// How long each run sends
    #[arg(long, default_value = "10s", value_parser = parse_duration)]
    duration: Duration,

    /// Send this many records a second, and time each from when it was due [default: flat out]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    rate: Option<u32>,

    /// Run at --rate with each of two partition counts, and compare the syncs
    #[arg(long, value_name = "N,M", requires = "rate", conflicts_with = "partitions", value_parser = parse_pair)]
    compare_partitions: Option<[u32; 2]>,

    /// Measure decisions: this many workers copy a topic, which has at least as many partitions
    #[arg(long, value_name = "N", conflicts_with = "rate", value_parser = value_parser!(u32).range(1..=1000))]
    workers: Option<u32>,

    /// The records in each worker's window [default: 1]
    #[arg(long, value_name = "N", requires = "workers", value_parser = value_parser!(u32).range(1..=10_000))]
    window: Option<u32>,

    /// How long to go without progress
    #[arg(long, default_value = "30s", value_parser = parse_duration)]
    timeout: Duration,

    /// Print one JSON object for each run, and one for a comparison
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    login: Login,
}

impl Bench {
    pub async fn run(self) -> Result<(), Failure> {
        let mut stop = Stop::listen()?;
        let mut servers = self.servers.clone();
        servers.retain(|server| !server.trim().is_empty());
        let given = (!servers.is_empty()).then(|| self.client(&servers)).transpose()?;
        let dir = self.directory()?;
        if let Some(workers) = self.workers {
            return self.run_workers(given, &dir, workers, &mut stop).await;
        }
        say(format!("Measuring the disk under {dir:?}"));
        let (place, duration) = (dir.clone(), self.duration.min(MAX_DISK_TEST));
        let limit = tokio::task::spawn_blocking(move || disk::measure(&place, duration));
        let limit = stop.interrupts(async { anyhow::Ok(limit.await??) }).await;
        let limit = limit.context("the disk was not measured")?;

        let mut runs = Vec::new();
        for partitions in self.compare_partitions.map_or(vec![self.partitions], Vec::from) {
            let (workload, sample, syncs) = match &given {
                Some(client) => self.on_given(client, partitions, &mut stop).await?,
                None => stop.interrupts(self.on_own(&dir, partitions)).await?,
            };
            let run = Run::new(workload, &sample, syncs, limit);
            self.print(&run)?;
            runs.push(run);
        }
        if let [few, many] = &runs[..] {
            self.print(&Comparison::new([few, many]))?;
        }
        Ok(())
    }

    async fn run_workers(
        &self,
        given: Option<Client>,
        dir: &Path,
        workers: u32,
        stop: &mut Stop,
    ) -> Result<(), Failure> {
        let mut sandbox = None;
        let client = match given {
            Some(client) => client,
            None => {
                let own =
                    sandbox.insert(Sandbox::temporary(dir, self.replicas.unwrap_or(3).max(3))?);
                stop.interrupts(own.heal(PATIENCE)).await?;
                Client::builder(own.cluster.addresses()).timeout(self.timeout).build()?
            }
        };
        let input = format!("asof-bench-{:016x}", rand::random::<u64>());
        let (output, partitions) = (format!("{input}-out"), self.partitions.max(workers));
        let measured = async {
            self.create(&client, &input, partitions).await?;
            let workload = self.create(&client, &output, partitions).await?;
            let job = decisions::Job { workload, workers, window: self.window.unwrap_or(1) };
            say(format!("Deciding for {:?}", self.duration));
            let run = decisions::run(&client, [&input, &output], job, self.duration);
            Ok::<_, Failure>(stop.interrupts(run).await?)
        };
        let measured = measured.await;
        let tidy = async {
            client.delete_topic(&input).await?;
            client.delete_topic(&output).await?;
            anyhow::Ok(client.delete_group(&input).await?)
        };
        if sandbox.is_none()
            && let Err(error) = stop.interrupts(tidy).await
        {
            say(format!("The topics and the group named {input} may be left over: {error}"));
        }
        self.print(&measured?)
    }

    fn client(&self, servers: &[String]) -> Result<Client, Failure> {
        Ok(self.login.apply(Client::builder(servers))?.timeout(self.timeout).build()?)
    }

    fn directory(&self) -> Result<PathBuf> {
        let candidates = [env::temp_dir(), "/var/tmp".into(), ".".into()];
        let on_disk =
            || candidates.into_iter().find(|dir| dir.is_dir() && !disk::is_in_memory(dir));
        let dir = self.data.clone().or_else(on_disk);
        let dir = dir.context("found no directory on a real disk; name one with --data")?;
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {dir:?}"))?;
        if disk::is_in_memory(&dir) {
            say(format!("{dir:?} is in memory, so these figures say nothing about a disk"));
        }
        Ok(dir)
    }

    async fn on_own(&self, dir: &Path, partitions: u32) -> Result<Measured, Failure> {
        let replicas = self.replicas.unwrap_or(3);
        let mut sandbox = Sandbox::temporary(dir, replicas.max(3))?;
        sandbox.heal(PATIENCE).await?;
        let room_bytes = disk::free_bytes(dir).context("cannot tell how full the disk is")? / 2;
        let fit =
            room_bytes / (u64::from(self.record_bytes) + OVERHEAD_BYTES) / u64::from(replicas);
        let client = Client::builder(sandbox.cluster.addresses()).timeout(self.timeout).build()?;
        let workload = self.create(&client, "bench", partitions).await?;
        let measured = self.measure(&client, "bench", workload, fit.max(1)).await?;
        if measured.1.latency_us.len() >= fit {
            say("The run was cut short, so as to leave half of the disk's free space");
        }
        Ok(measured)
    }

    async fn on_given(
        &self,
        client: &Client,
        partitions: u32,
        stop: &mut Stop,
    ) -> Result<Measured, Failure> {
        let topic = format!("asof-bench-{:016x}", rand::random::<u64>());
        // A request to stop waits for this: a topic cannot be removed before it exists.
        let workload = self.create(client, &topic, partitions).await?;
        let measured = stop.interrupts(self.measure(client, &topic, workload, u64::MAX)).await;
        if let Err(error) =
            stop.interrupts(async { anyhow::Ok(client.delete_topic(&topic).await?) }).await
        {
            say(format!("Topic {topic} may be left over: {error}"));
        }
        measured
    }

    async fn create(
        &self,
        client: &Client,
        name: &str,
        partitions: u32,
    ) -> Result<Workload, Failure> {
        let topic = NewTopic::new(name).partitions(partitions);
        let topic = self.replicas.into_iter().fold(topic, NewTopic::replicas);
        let replicas = client.create_topic(topic).await?.replicas;
        Ok(Workload { record_bytes: self.record_bytes, partitions, replicas, rate: self.rate })
    }

    async fn measure(
        &self,
        client: &Client,
        topic: &str,
        workload: Workload,
        records: u64,
    ) -> Result<Measured, Failure> {
        say("Waiting for the nodes to fall quiet");
        let before = syncs_once_quiet(client).await?;
        let producer = client.producer(topic).fail_stop(true).open().await?;
        let duration = self.duration;
        say(format!("Sending to {} partitions for {duration:?}", workload.partitions));
        let (sample, counts) = load::run(producer, workload, Extent { duration, records }).await?;
        say("Waiting for the checkpoint that follows, whose syncs count too");
        let after = syncs_once_quiet(client).await?;

        let ends = client.offsets(topic).await?.into_iter();
        let ends: Vec<_> = ends.map(|at| at.leader.map(|_| at.end.0)).collect();
        expect_ends(&ends, &counts)?;
        let count =
            after.count.checked_sub(before.count).context("a node restarted during the run")?;
        Ok((workload, sample, Syncs { count, exact: before.exact && after.exact }))
    }

    fn print(&self, result: &(impl Serialize + Display)) -> Result<(), Failure> {
        print(|output| match self.json {
            true => output.json(result),
            false => result.to_string().lines().try_for_each(|line| output.line(line)),
        })
    }
}

type Measured = (Workload, Sample, Syncs);

/// The cluster's syncs so far, once it is healthy and no checkpoint is still to come.
async fn syncs_once_quiet(client: &Client) -> Result<Syncs, Failure> {
    let start = Instant::now();
    let (mut count, mut since) = (0, start);
    loop {
        let status = client.status().await?;
        let now = status.nodes.iter().map(|node| node.syncs).sum();
        let checkpointed = status.nodes.iter().all(|node| node.journal_bytes == 0);
        if now != count || !status.healthy || !checkpointed {
            (count, since) = (now, Instant::now());
        }
        let exact = since.elapsed() >= QUIET;
        if exact || start.elapsed() >= PATIENCE {
            return Ok(Syncs { count, exact });
        }
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
}

/// `ends` has `None` for a frozen partition.
fn expect_ends(ends: &[Option<u64>], acknowledged: &[u64]) -> Result<()> {
    for (partition, &count) in acknowledged.iter().enumerate() {
        let end = ends.get(partition).copied().flatten();
        let end = end.with_context(|| format!("partition {partition} is frozen after the run"))?;
        ensure!(
            end == count,
            "partition {partition} acknowledged {count} records but ends at {end}"
        );
    }
    Ok(())
}

fn parse_replicas(text: &str) -> Result<u32, String> {
    text.parse().ok().filter(|count| [1, 3, 5].contains(count)).ok_or("expected 1, 3 or 5".into())
}

fn parse_pair(text: &str) -> Result<[u32; 2], String> {
    let count = |text: &str| text.trim().parse().ok().filter(|&count| count > 0);
    let pair = text.split_once(',').and_then(|(few, many)| Some([count(few)?, count(many)?]));
    pair.ok_or("expected two partition counts, such as 3,300".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ends_must_match_what_was_acknowledged() {
        assert!(expect_ends(&[Some(2), Some(1)], &[2, 1]).is_ok());
        for ends in [&[Some(2), Some(0)][..], &[Some(3), Some(1)], &[Some(2), None], &[Some(2)]] {
            assert!(expect_ends(ends, &[2, 1]).is_err(), "{ends:?}");
        }
    }
}
