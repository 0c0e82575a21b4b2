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
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use tokio::{
    process::{Child, Command},
    time::sleep,
};

use crate::{
    cluster::{Cluster, Programs, usage::Snapshot},
    driver::{Driver, Spec},
    load::{Payload, Schema, Shape, Topic},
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
    topics: u32,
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
        self.driver.create(&Spec { name: &name, partitions, retention, set }).await?;
        Ok(Topic { name, shape, ends: vec![0; partitions as usize], loaded: Duration::ZERO })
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
            self.register(&topic, schema).context("cannot register the schema")?;
        }
        self.settle().await?;
        Ok(topic)
    }

    fn register(&self, Topic { name, .. }: &Topic, schema: Schema) -> Result<()> {
        let url =
            format!("http://{}/subjects/{name}-value/versions", self.cluster.addresses.http[0]);
        let request = ureq::post(url).config().proxy(None).build();
        let mut response = request.send_json(schema.registration())?;
        let answer: serde_json::Value = response.body_mut().read_json()?;
        ensure!(answer["id"] == Schema::ID, "it was answered with {answer}");
        Ok(())
    }

    async fn delete(&self, topic: Topic) -> Result<()> {
        self.driver.delete(&topic.name, topic.shape.partitions).await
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
