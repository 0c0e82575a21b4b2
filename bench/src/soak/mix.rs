//! The load of a soak. Every activity has a fixed rate.
//!
//! Invariant: any activity's failure fails the whole. At the end, each record that was written has
//! been read once, and retention, compaction and the audit trail have done their work.

use std::{collections::BTreeMap, rc::Rc, sync::Arc, time::Instant};

use anyhow::{Context, Result, bail, ensure};
use asof_client::Client;
use asof_proto::DECISIONS_TOPIC;
use futures_util::{
    FutureExt, StreamExt, TryStreamExt, future::LocalBoxFuture, stream::FuturesUnordered,
};
use hdrhistogram::Histogram;
use parking_lot::Mutex;

use super::{
    Work,
    chores::{Chore, GUEST_BOOK},
    followers,
    gauges::KeptTopics,
};
use crate::{
    cluster::Addresses,
    driver::{Driver, Pipeline, Spec, persist},
    load::{Load, PATIENCE, Pace, Payload, Schema, Shape, Topic},
    system::System::{self, AsofGrpc, AsofKafka},
};

/// The activity whose latency the progress line shows.
pub const MAIN: &str = "kafka";
/// Space is given back twice a minute, so that a minute's mean takes in whole cycles. Records are kept
/// for a cycle and a half: with a whole number, chance would decide how many segments remain.
const RETENTION: [(&str, &str); 2] = [("segment.ms", "30000"), ("retention.ms", "45000")];
const BATCH_RECORDS: u32 = 8;
const ABORT_EVERY: u64 = 5;
const TRAIL: &str = "asof.audit";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Plain,
    Audited,
    Validated,
    Compacted,
    Grouped,
    /// By transactions over Kafka's protocol, and by decisions over gRPC.
    Copied,
}

/// The topic, its clients, what is special about it, its partitions, and its batches a second.
const FLOWS: [(&str, System, Kind, u32, f64); 8] = [
    (MAIN, AsofKafka, Kind::Plain, 12, 60.0),
    ("native", AsofGrpc, Kind::Plain, 12, 40.0),
    ("audited", AsofGrpc, Kind::Audited, 3, 10.0),
    ("validated", AsofKafka, Kind::Validated, 3, 10.0),
    ("compacted", AsofKafka, Kind::Compacted, 3, 10.0),
    ("group", AsofGrpc, Kind::Grouped, 6, 10.0),
    ("transactions", AsofKafka, Kind::Copied, 2, 8.0),
    ("decisions", AsofGrpc, Kind::Copied, 2, 8.0),
];

/// How many of each are done a second. A partition remembers 10,000 producers, and there are enough
/// of Kafka's guests to fill that table while the soak settles.
const CHORES: [(&str, Chore, f64); 4] = [
    ("kafka-guests", Chore::KafkaGuest, 40.0),
    ("native-guests", Chore::NativeGuest, 3.0),
    ("topics", Chore::Topic, 0.5),
    ("scrapes", Chore::Scrape, 1.0),
];

/// A topic under load.
struct Flow {
    name: &'static str,
    kind: Kind,
    per_s: f64,
    topic: Topic,
    load: Load,
}

struct Routine {
    name: &'static str,
    per_s: f64,
    timings: Rc<Mutex<Histogram<u64>>>,
}

/// They never end, except by failing.
#[derive(Default)]
struct Tasks(FuturesUnordered<LocalBoxFuture<'static, Result<()>>>);

impl Tasks {
    fn add(&mut self, name: &'static str, task: impl Future<Output = Result<()>> + 'static) {
        let named = async move {
            task.await.with_context(|| format!("{name} failed"))?;
            bail!("{name} ended")
        };
        self.0.push(named.boxed_local());
    }

    async fn during<T>(&mut self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = wait => outcome,
            Some(Err(error)) = self.0.next() => Err(error),
        }
    }
}

pub struct Mix {
    client: Client,
    flows: Vec<Flow>,
    routines: Vec<Routine>,
    tasks: Tasks,
}

impl Mix {
    pub async fn start(addresses: &Addresses, scale: f64) -> Result<Self> {
        let client = Client::builder(&addresses.native).timeout(PATIENCE).build()?;
        let (mut flows, mut routines, mut tasks) = (Vec::new(), Vec::new(), Tasks::default());
        let admin = Driver::new(AsofKafka, addresses)?;
        create(&admin, GUEST_BOOK, 1, Kind::Plain).await?;
        let payload = Arc::new(Payload::events(BATCH_RECORDS, Some(Schema::Json))?);

        for (name, system, kind, partitions, per_s) in FLOWS {
            create(&admin, name, partitions, kind).await?;
            let shape = Shape {
                payload: payload.clone(),
                partitions,
                producers: partitions.div_ceil(3),
                consumers: 2,
                window: 30,
                max_delay: None,
                is_keyed: true,
                is_vigilant: false,
            };
            let topic = Topic::new(name.into(), shape);
            let (driver, mut load) =
                (Driver::new(system, addresses)?, Load::new(&topic.ends, true));
            let (client, to, worker) = (client.clone(), load.shared(), driver.clone());
            match kind {
                Kind::Plain | Kind::Audited => load.consume(&driver, &topic).await?,
                Kind::Validated => {
                    Schema::Json.register(&addresses.http[0], name)?;
                    load.consume(&driver, &topic).await?;
                }
                Kind::Compacted => tasks.add(name, async move {
                    followers::compacted(&client, name, partitions, &to).await
                }),
                Kind::Grouped => {
                    tasks.add(name, async move { followers::group(&client, name, &to).await });
                }
                Kind::Copied => {
                    let job = Pipeline {
                        source: name.into(),
                        target: format!("{name}-copies"),
                        window: 500,
                        records: Pipeline::ENDLESS,
                        abort_every: Some(ABORT_EVERY),
                    };
                    create(&admin, &job.target, partitions, Kind::Plain).await?;
                    tasks.add(name, async move {
                        followers::copies(&client, &worker, &job, partitions, &to).await
                    });
                }
            }
            let per_s = per_s * scale;
            load.produce(&driver, &topic, Pace::Rate(per_s * f64::from(BATCH_RECORDS)));
            flows.push(Flow { name, kind, per_s, topic, load });
        }

        for (name, chore, per_s) in CHORES {
            let (per_s, timings) = (per_s * scale, Rc::new(Mutex::new(Histogram::new(3)?)));
            routines.push(Routine { name, per_s, timings: timings.clone() });
            let (client, addresses) = (client.clone(), addresses.clone());
            tasks
                .add(name, async move { chore.repeat(per_s, &client, &addresses, &timings).await });
        }
        Ok(Self { client, flows, routines, tasks })
    }

    /// Waits for the first decision, with which the archive is made.
    pub async fn kept_topics(&mut self) -> Result<KeptTopics> {
        let client = &self.client;
        let find = || async move {
            let trail = client.describe_topic(TRAIL).await?.topic.id;
            anyhow::Ok(KeptTopics {
                trail,
                archive: client.describe_topic(DECISIONS_TOPIC).await?.topic.id,
            })
        };
        self.tasks.during(persist(find)).await
    }

    /// Keeps the load going until `wait` is over.
    pub async fn during(&mut self, wait: impl Future<Output = Result<()>>) -> Result<()> {
        self.tasks.during(wait).await?;
        for Flow { name, load, .. } in &mut self.flows {
            load.check().with_context(|| format!("{name} failed"))?;
        }
        Ok(())
    }

    /// What was completed since the last call, which was a minute ago.
    pub fn take_minute(&mut self) -> Result<BTreeMap<&'static str, Work>> {
        let mut all = BTreeMap::new();
        for Flow { name, per_s, load, .. } in &self.flows {
            all.insert(*name, work(*per_s, &load.ledger().take_latencies(Instant::now())?));
        }
        for Routine { name, per_s, timings } in &self.routines {
            let mut timings = timings.lock();
            all.insert(*name, work(*per_s, &timings));
            timings.reset();
        }
        Ok(all)
    }

    pub async fn finish(mut self) -> Result<()> {
        for flow in &mut self.flows {
            let name = flow.name;
            let outcome = self.tasks.during(flow.finish(&self.client)).await;
            outcome.with_context(|| format!("at the end of {name}"))?;
        }
        Ok(())
    }
}

impl Flow {
    async fn finish(&mut self, client: &Client) -> Result<()> {
        let Self { name, kind, topic, load, .. } = self;
        load.finish(topic).await?;
        load.until(|load| load.ledger().has_read(&topic.ends)).await?;
        let (written, read) = (topic.ends.iter().sum::<u64>(), load.ledger().read);
        ensure!(written == read, "{written} records were written, and {read} read");

        let name: &str = name;
        // Retention may take the first record just as it is asked for.
        let first = || async move {
            client.reader(name, 0).open().await?.try_next().await?.context("nothing is left")
        };
        let first = persist(first).await?;
        ensure!(first.offset.0 > 0, "neither retention nor compaction has removed anything");
        if *kind == Kind::Audited {
            let is_whole = || async move {
                let entries = client.partition_offsets(TRAIL, 0).await?.end.0;
                ensure!(entries == written, "{written} records have {entries} audit entries");
                anyhow::Ok(())
            };
            persist(is_whole).await?;
        }
        Ok(())
    }
}

async fn create(driver: &Driver, name: &str, partitions: u32, kind: Kind) -> Result<()> {
    let setting = match kind {
        Kind::Audited => Some(("audit.required", "true")),
        Kind::Validated => Some(("schema.validation", "payload")),
        Kind::Compacted => Some(("cleanup.policy", "compact")),
        Kind::Plain | Kind::Grouped | Kind::Copied => None,
    };
    let set = RETENTION.into_iter().chain(setting);
    let set: Vec<_> = set.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    driver.create(&Spec { name, partitions, retention: None, set: &set }).await
}

fn work(per_s: f64, timings: &Histogram<u64>) -> Work {
    let [p50_ms, p99_ms] = [0.5, 0.99].map(|it| timings.value_at_quantile(it) as f64 / 1e3);
    Work { offered: per_s * 60.0, done: timings.len() as f64, p50_ms, p99_ms }
}
