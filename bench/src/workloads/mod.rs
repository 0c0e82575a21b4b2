//! One cluster's life, and what its workloads share.
//!
//! Invariant: a workload gives figures only if all that it wrote was read back and counted,
//! and no server ended by itself. It starts on a cluster that has gone quiet.

mod failover;
mod jvm;
mod pipeline;
mod scale;
mod speed;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::{
    cluster::{Cluster, NODES, Programs, usage::Snapshot},
    driver::{Driver, Spec},
    load::{Payload, Shape, Topic},
    options::{Options, Settings},
    results::{Job, Values, values},
    system::{System, Workload},
};
use failover::Fault;
pub use pipeline::WINDOWS;

/// The cases of the partitions workload.
pub const SMALL: &str = "tenth";
pub const LARGE: &str = "all";

/// Servers are quiet when together they use less than this.
const QUIET_CORES: f64 = 0.25;
const QUIET_INTERVAL: Duration = Duration::from_millis(200);
const MAX_SETTLING: Duration = Duration::from_secs(4);

pub struct Session<'a> {
    options: &'a Options,
    settings: &'a Settings,
    system: System,
    cluster: Cluster,
    driver: Driver,
    first_topic: String,
    first_commit: Duration,
    /// The event bus's topic, which takes long to create and to age.
    bus: Option<Topic>,
    /// How many topics have been made.
    topics: u32,
    /// Those that have not been deleted, with their partitions.
    live: BTreeMap<String, u32>,
    is_parked: bool,
    /// For how long the code of transactions has been warmed.
    pipeline_warmup: Duration,
    label: String,
}

impl Shape {
    fn bulk(batch_records: u32) -> Result<Self> {
        Ok(Self {
            payload: Arc::new(Payload::random(batch_records)?),
            partitions: 6,
            producers: 4,
            consumers: 2,
            window: 30,
            max_delay: None,
            is_keyed: false,
            is_vigilant: false,
        })
    }

    fn bus(settings: &Settings) -> Result<Self> {
        Ok(Self {
            payload: Arc::new(Payload::events(settings.bus_batch, settings.schema)?),
            partitions: 300,
            producers: 100,
            consumers: 3,
            window: settings.bus_window,
            max_delay: settings.retention().map(|retention| retention / 4),
            is_keyed: true,
            is_vigilant: false,
        })
    }

    /// One producer, with one record under way for each partition.
    fn trickle(partitions: u32) -> Result<Self> {
        Ok(Self { partitions, producers: 1, consumers: 1, window: partitions, ..Self::bulk(1)? })
    }
}

impl<'a> Session<'a> {
    /// Starts the cluster that `job` needs, and commits one record.
    pub async fn start(options: &'a Options, programs: &Programs, job: &Job) -> Result<Self> {
        let (system, shape) = (job.system, Shape::trickle(1)?);
        let cluster = programs.cluster(system)?;
        cluster.write_back().await?;
        let mut session = Self {
            options,
            settings: &options.settings,
            system,
            driver: Driver::new(system, &cluster.addresses)?,
            cluster,
            first_topic: String::new(),
            first_commit: Duration::ZERO,
            bus: None,
            topics: 0,
            live: BTreeMap::new(),
            is_parked: false,
            pipeline_warmup: Duration::ZERO,
            label: String::new(),
        };
        let start = Instant::now();
        session.cluster.start()?;
        let outcome = async {
            let mut topic = session.create_with(shape, None, &[]).await?;
            topic.fill(&session.driver, 1).await?;
            session.first_commit = start.elapsed();
            session.first_topic.clone_from(&topic.name);
            topic.verify(&session.driver).await
        };
        let outcome = outcome.await;
        session.cluster.check().and(outcome)?;
        let (pids, dir) = (session.cluster.pids(), session.cluster.dir().display());
        eprintln!("{system} has pids {pids:?} and its data in {dir}");
        Ok(session)
    }

    /// One set of figures for each trial. `rate` is for the latency workloads.
    pub async fn run(&mut self, job: &Job, rate: f64) -> Result<Vec<Values>> {
        (self.system, self.label) = (job.system, job.label());
        let outcome = self.dispatch(job, rate).await;
        self.cluster.check().and(outcome)
    }

    async fn dispatch(&mut self, job: &Job, rate: f64) -> Result<Vec<Values>> {
        if job.workload > Workload::BusLatency
            && let Some(bus) = self.bus.take()
        {
            self.delete(bus).await?;
        }
        Ok(vec![match job.workload {
            Workload::Start => values([("first_commit_s", self.first_commit.as_secs_f64())]),
            Workload::Bus => self.bus().await?,
            Workload::BusLatency => self.bus_latency(rate).await?,
            Workload::BusKept => self.bus_kept().await?,
            Workload::Bulk => self.bulk().await?,
            Workload::BulkLatency => self.bulk_latency(rate).await?,
            Workload::Replay => self.replay().await?,
            Workload::Pipeline => self.pipeline(job.case.parse()?).await?,
            Workload::Cut => return self.failover(Fault::Cut).await,
            Workload::Kill => return self.failover(Fault::Kill).await,
            Workload::Partitions => {
                let share = if job.case == SMALL { 10 } else { 1 };
                self.partitions(self.settings.partitions / share).await?
            }
            Workload::Growth => return self.growth().await,
        }])
    }

    async fn create_with(
        &mut self,
        shape: Shape,
        retention: Option<Duration>,
        set: &[(String, String)],
    ) -> Result<Topic> {
        self.topics += 1;
        let (name, partitions) = (format!("bench{}", self.topics), shape.partitions);
        self.live.insert(name.clone(), partitions);
        self.driver.create(&Spec { name: &name, partitions, retention, set }).await?;
        Ok(Topic::new(name, shape))
    }

    /// A topic with the system's settings, on a quiet cluster.
    async fn create(&mut self, shape: Shape, retention: Option<Duration>) -> Result<Topic> {
        let set = match self.system {
            System::KafkaSync => flush_every_message().to_vec(),
            system if system.is_set() => self.settings.set.clone(),
            _ => Vec::new(),
        };
        let topic = self.create_with(shape, retention, &set).await?;
        if let Some(schema) = self.settings.schema.filter(|_| self.system.is_set()) {
            let outcome = schema.register(&self.cluster.addresses.http[0], &topic.name);
            outcome.context("cannot register the schema")?;
        }
        self.settle().await?;
        Ok(topic)
    }

    async fn delete(&mut self, topic: Topic) -> Result<()> {
        self.driver.delete(&topic.name, topic.shape.partitions).await?;
        self.live.remove(&topic.name);
        Ok(())
    }

    /// Deletes every load's topic. Fails if the cluster is not fit to go on.
    pub async fn clear(&mut self) -> Result<()> {
        self.cluster.check()?;
        ensure!(self.cluster.pids().len() == NODES, "a server has ended");
        self.bus = None;
        for (name, partitions) in std::mem::take(&mut self.live) {
            if name != self.first_topic {
                self.driver.delete(&name, partitions).await?;
            }
        }
        self.driver.settled_leader(&self.first_topic).await.map(drop)
    }

    /// Waits for what the last workload left behind: deletions, and dirty pages.
    async fn settle(&self) -> Result<()> {
        let (start, pids) = (Instant::now(), self.cluster.pids());
        while start.elapsed() < MAX_SETTLING {
            let before = Snapshot::take(&pids)?;
            sleep(QUIET_INTERVAL).await;
            if Snapshot::take(&pids)?.cores_since(&before).sum::<f64>() < QUIET_CORES {
                break;
            }
        }
        self.cluster.write_back().await
    }

    /// Starts the command of `--during`.
    fn observer(&self, duration: Duration) -> Result<Observer> {
        let Some(script) = &self.options.during else { return Ok(Observer(None)) };
        let pids: Vec<_> = self.cluster.pids().iter().map(u32::to_string).collect();
        let mut command = Command::new("sh");
        command.arg("-c").arg(script).env("PIDS", pids.join(",")).env("LABEL", &self.label);
        command.env("GENERATOR", std::process::id().to_string()).env("DATA", self.cluster.dir());
        command.env("DURATION", duration.as_secs_f64().to_string());
        Ok(Observer(Some(command.kill_on_drop(true).spawn()?)))
    }
}

fn flush_every_message() -> [(String, String); 1] {
    [("flush.messages".into(), "1".into())]
}

struct Observer(Option<Child>);

impl Observer {
    async fn wait(self) -> Result<()> {
        if let Some(mut child) = self.0 {
            child.wait().await?;
        }
        Ok(())
    }
}
