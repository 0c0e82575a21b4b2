//! One run on real `asof serve` processes: faults, healing, final reads, verdict.
//!
//! Invariant: a run passes only if its whole schedule was carried out and its
//! history checks. What the cluster did wrong is a finding in the verdict; an
//! error means that the harness itself could not do its work.

mod auditor;
mod damage;
mod disk;
mod following;
mod kafka;
mod members;
mod nemesis;
mod pinned;
mod proxy;
mod recorder;
mod sandbox;
mod testbed;
mod venue;
mod watch;
mod workload;

use std::{
    collections::BTreeMap,
    fmt, fs,
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use nemesis::Nemesis;
use recorder::Recorder;
pub use sandbox::{Sandbox, probe};
use serde::{Deserialize, Serialize};
use testbed::Testbed;
use watch::Watch;
use workload::Load;

use crate::{
    check::{Anomaly, Evidence, Standard, Verdict, check},
    history::Note,
    report,
    schedule::{Fault, Shape, World, schedule},
    workloads::{Company, Workloads},
};

const TOPIC: &str = "jepsen";
const TRIMMED_TOPIC: &str = "trimmed";
const GROUP: &str = "readers";

/// What runs on real processes are held to.
pub const STANDARD: Standard =
    Standard { least_batches: 10, ghost_grace_ns: 200_000_000, search_steps: 50_000_000 };

/// What to run.
#[derive(Clone, Debug)]
pub struct Options {
    /// The `asof` binary.
    pub binary: PathBuf,
    /// An empty or new directory, for the nodes' data and the run's output.
    pub dir: PathBuf,
    /// Decides the schedule.
    pub seed: u64,
    /// 3 or 5.
    pub nodes: u32,
    /// Of each partition: 3 or 5.
    pub replicas: u32,
    /// Of the topic that keeps everything. The trimmed one has a single partition.
    pub partitions: u32,
    /// One round of the schedule.
    pub shapes: Vec<Shape>,
    /// Those that run beside the plain log's clients.
    pub workloads: Workloads,
    /// How many faults in all.
    pub faults: usize,
    /// The mean time between one client's requests.
    pub pace: Duration,
    /// How long the cluster may take over anything that it must do.
    pub patience: Duration,
}

impl Options {
    /// The faults that the run will inject.
    pub fn schedule(&self) -> Vec<Fault> {
        schedule(self.seed, self.nodes, &self.shapes, self.faults)
    }

    /// The arguments of `asof-jepsen` that repeat the schedule.
    pub fn arguments(&self) -> Vec<String> {
        let Self { seed, nodes, replicas, partitions, faults, workloads, .. } = self;
        let (pace, patience) = (self.pace.as_millis(), self.patience.as_millis());
        let mut line = format!(
            "run --seed {seed} --nodes {nodes} --replicas {replicas} --partitions {partitions} \
             --faults {faults} --pace {pace}ms --patience {patience}ms --workloads {workloads}"
        );
        if self.shapes != Shape::ALL {
            let names: Vec<_> = self.shapes.iter().map(|shape| shape.name()).collect();
            line += &format!(" --shapes {}", names.join(","));
        }
        if self.shapes.iter().any(|shape| shape.need().is_some()) {
            line += " --require-root";
        }
        line.split(' ').map(String::from).collect()
    }

    /// The command that repeats the schedule.
    pub fn command(&self) -> String {
        format!("asof-jepsen {}", self.arguments().join(" "))
    }
}

/// A finished run in brief, as `summary.json` holds it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Summary {
    /// The schedule's seed.
    pub seed: u64,
    /// The cluster's size.
    pub nodes: u32,
    /// The faults that the cluster recovered from, by shape.
    pub faults: BTreeMap<String, u64>,
    /// What was found. Empty: the run passed.
    pub anomalies: BTreeMap<Anomaly, u64>,
    /// What the checkers examined.
    pub evidence: Evidence,
}

/// Something that the cluster did wrong, which ends the schedule.
#[derive(Debug)]
struct Violation(Anomaly, String);

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.0, self.1)
    }
}

/// Runs a schedule, telling `progress` of each fault survived and how long it took.
///
/// Leaves `history.jsonl`, `report.html`, `summary.json` and the nodes' logs in
/// the directory, and the nodes' data too unless the run passed.
pub fn run(
    options: &Options,
    sandbox: Option<&Sandbox>,
    mut progress: impl FnMut(Fault, Duration),
) -> Result<Verdict> {
    let dir = &options.dir;
    fs::create_dir_all(dir).with_context(|| format!("creating {dir:?}"))?;
    ensure!(fs::read_dir(dir)?.next().is_none(), "{dir:?} is not empty");

    let runtime =
        tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let mut testbed = Testbed::start(options, sandbox, &runtime)?;
    let recorder = Recorder::new();
    let (addresses, partitions, pace) = (testbed.addresses(), options.partitions, options.pace);
    let kafka_addresses = testbed.kafka_addresses();
    let mirrors_all = options.seed % 2 == 1;
    let load = Load {
        recorder: recorder.clone(),
        addresses,
        kafka_addresses,
        partitions,
        pace,
        mirrors_all,
        company: Company::new(&options.workloads, options.nodes, pace.as_millis() as u64),
    };
    let watch = Watch::new(&runtime, &load, options.patience)?;

    let mut faults = BTreeMap::new();
    if let Some(replicas) = noting(&recorder, watch.set_up(&mut testbed, options))? {
        recorder.note(Note::Setup { replicas: replicas.clone() });
        load.company.notes().for_each(|note| recorder.note(note));
        let whole = World::new(options.nodes, replicas.clone());

        let mut nemesis = Nemesis::start(&mut testbed, &watch, &load, whole.clone(), options.seed)?;
        let outcome = nemesis.warm_up().and_then(|()| {
            options.schedule().into_iter().try_for_each(|fault| {
                let began = Instant::now();
                nemesis.inflict(fault)?;
                *faults.entry(fault.shape.name().to_owned()).or_default() += 1;
                progress(fault, began.elapsed());
                anyhow::Ok(())
            })?;
            nemesis.expect_feats()
        });
        drop(nemesis);
        noting(&recorder, outcome)?;

        noting(&recorder, testbed.heal())?;
        recorder.note(Note::Healed);
        noting(&recorder, watch.repair(&mut testbed))?;
        noting(&recorder, watch.commits(&mut testbed, &whole))?;
        noting(&recorder, watch.final_reads(&mut testbed, &replicas))?;
        noting(&recorder, watch.trails(&mut testbed, &recorder))?;
        noting(&recorder, watch.finish_workloads(&mut testbed))?;
        noting(&recorder, testbed.expect_no_exit())?;
    }
    noting(&recorder, testbed.expect_no_panic())?;

    let history = recorder.take();
    fs::write(dir.join("history.jsonl"), history.to_json_lines())?;
    let verdict = check(&history, &STANDARD);
    let title = format!("seed {} on {} nodes", options.seed, options.nodes);
    fs::write(
        dir.join("report.html"),
        report::html(&title, &options.command(), &history, &verdict),
    )?;
    if verdict.passed() {
        testbed.discard()?;
    }
    let (anomalies, evidence) = (verdict.counts.clone(), verdict.evidence.clone());
    let summary = Summary { seed: options.seed, nodes: options.nodes, faults, anomalies, evidence };
    fs::write(dir.join("summary.json"), serde_json::to_string(&summary)? + "\n")?;
    Ok(verdict)
}

/// Moves a violation into the history. Other errors remain errors.
fn noting<T>(recorder: &Recorder, result: Result<T>) -> Result<Option<T>> {
    result.map(Some).or_else(|error| {
        let Violation(anomaly, message) = error.downcast()?;
        recorder.note(Note::Violation { anomaly, message });
        Ok(None)
    })
}
