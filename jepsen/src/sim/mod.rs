//! A whole cluster in one thread, on simulated time, network and disks.
//!
//! The nodes are the real ones, openraft and the store included. Each runs in a tokio runtime
//! of its own (`process`), and `cluster` gives them turns. Clients (`workload`) write and read
//! while a script, by default the seed's (`plan`), harms the cluster through a [`Simulation`].
//! The history goes to the same checkers as a run on real processes.
//!
//! Invariant: one [`Setup`] and one script give one trace. Nothing reads a real clock, and
//! every random choice, tokio's among them, follows from the seed.
//!
//! Not simulated: gRPC, sled, the client library, and races between the threads of one node.

mod auditor;
mod campaign;
mod client;
mod cluster;
mod damage;
mod disk;
mod env;
mod expect;
mod net;
mod orders;
mod plan;
mod process;
mod producer;
mod recorder;
mod server;
mod simulation;
mod trace;
mod trimmer;
mod venue;
mod workload;

use std::io;

pub use campaign::{Totals, campaign, with_logs};
pub use disk::Trap;
pub use plan::random_faults;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus as Dice};
pub use simulation::Simulation;
pub use trace::Tally;

use crate::{
    check::{Anomaly, Standard, Verdict, check},
    history::History,
    workloads::{Workload, Workloads},
};

const TOPIC: &str = "sim";
/// One seed in this many also runs a workload that has its own checker.
const SEEDS_A_WORKLOAD: u64 = 8;

const STANDARD: Standard = Standard {
    least_batches: 10,
    ghost_grace_ns: (net::CLIENT_HOP_MS + 1) * 1_000_000,
    search_steps: 1_000_000,
};

/// The cluster to simulate, and its conditions.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// Decides every random choice.
    pub seed: u64,
    /// 3 or 5.
    pub nodes: u32,
    /// Of each partition: 3 or 5.
    pub replicas: u32,
    /// Of the topic under test.
    pub partitions: u32,
    /// The mean time between one client's requests.
    pub pace_ms: u64,
    /// The longest that a packet takes on a sound link. At least 1.
    pub network_latency_ms: u64,
    /// The longest that most disk work takes.
    pub disk_latency_ms: u64,
    /// A client creates and deletes a second topic throughout.
    pub churns_topics: bool,
    /// A client trims partition 0 throughout.
    pub trims: bool,
    /// A client has the topic mirrored, and changes its audit trail throughout.
    pub mirrors: bool,
    /// Nodes and links fail while the cluster forms.
    pub forms_in_a_storm: bool,
    /// Those that run beside the plain log's clients.
    pub workloads: Workloads,
    /// Every node's store.
    pub store: asof_log::Options,
    /// The bug that every node has.
    #[cfg(feature = "planted-bugs")]
    pub bug: Option<asof_raft::Bug>,
}

impl Setup {
    /// The seed's choice of everything.
    pub fn new(seed: u64) -> Self {
        let mut dice = Dice::seed_from_u64(seed);
        let mut pick = |choices: &[u32]| choices[dice.random_range(0..choices.len())];
        let mut store = asof_log::Options::tiny();
        store.journal_file_bytes = (pick(&[64, 128, 256]) << 10).into();
        store.segment_bytes = (pick(&[4, 16, 64]) << 10).into();
        store.direct_threshold_bytes = pick(&[600, 1200, 4096]) as usize;
        store.cache_bytes = pick(&[1 << 10, 16 << 10, 1 << 20]) as usize;
        let nodes = pick(&[3, 3, 5]);
        let workloads = match seed.is_multiple_of(SEEDS_A_WORKLOAD) {
            true => Workloads::all().share(seed / SEEDS_A_WORKLOAD, Workload::ALL.len() as u64),
            false => Workloads::default(),
        };
        Self {
            seed,
            nodes,
            replicas: pick(&[3, nodes, nodes]),
            partitions: pick(&[1, 1, 2]),
            pace_ms: pick(&[40, 80, 150]).into(),
            network_latency_ms: pick(&[1, 3, 12]).into(),
            disk_latency_ms: pick(&[1, 4, 15]).into(),
            churns_topics: pick(&[0, 1, 2, 3]) == 0,
            forms_in_a_storm: pick(&[0, 1, 2, 3, 4, 5, 6, 7]) == 0,
            trims: pick(&[0, 1]) == 0,
            mirrors: pick(&[0, 1, 2]) == 0,
            workloads,
            store,
            #[cfg(feature = "planted-bugs")]
            bug: None,
        }
    }
}

/// Something that the cluster did wrong, which ends a script.
#[derive(Clone, Debug)]
pub struct Violation(pub Anomaly, pub String);

/// What came of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// What the clients asked and were told.
    pub history: History,
    /// What the checkers make of it.
    pub verdict: Verdict,
    /// A hash of every delivery, disk operation and history event, each with its time.
    pub fingerprint: u64,
    /// What the run exercised.
    pub tally: Tally,
    /// How long it took, in simulated time.
    pub elapsed_ms: u64,
}

/// Forms a cluster, starts its clients and runs `script`. Then heals, demands health and
/// progress, reads every replica whole, and checks the history.
///
/// An error means that this build cannot simulate.
pub fn simulate(
    setup: Setup,
    script: impl FnOnce(&mut Simulation) -> Result<(), Violation>,
) -> io::Result<Outcome> {
    let mut sim = Simulation::new(setup)?;
    let begun = sim.begin();
    if sim.noting(begun) {
        let scripted = script(&mut sim);
        sim.noting(scripted);
        sim.finish();
    }
    let (history, trace) = (sim.recorder.history(), &sim.cluster.trace);
    trace.record(history.to_json_lines());
    let verdict = check(&history, &STANDARD);
    let evidence = &verdict.evidence;
    trace.count("writes: acknowledged", evidence.acknowledged);
    trace.count("writes: refused", evidence.refused);
    trace.count("writes: of unknown outcome", evidence.unknown);
    trace.count("writes: settled", evidence.settled);
    trace.count("writes: given up without a quorum", evidence.given_up_in_outage);
    trace.count("reads: records compared", evidence.records_read);
    trace.count("reads: exact ends", evidence.ends);
    trace.count("reads: audit entries compared", evidence.audit_entries);
    evidence.workloads.iter().for_each(|(what, &times)| trace.count(what, times));
    let (fingerprint, tally, elapsed_ms) = (trace.fingerprint(), trace.tally(), trace.now_ms());
    Ok(Outcome { history, verdict, fingerprint, tally, elapsed_ms })
}

/// Runs the seed's own cluster under the seed's own faults.
pub fn run(seed: u64) -> io::Result<Outcome> {
    run_with(seed, None)
}

/// The same, with these workloads in place of the seed's own.
pub fn run_with(seed: u64, workloads: Option<&Workloads>) -> io::Result<Outcome> {
    let own = Setup::new(seed);
    simulate(Setup { workloads: workloads.unwrap_or(&own.workloads).clone(), ..own }, random_faults)
}

/// The command that repeats [`run`].
pub fn command(seed: u64) -> String {
    format!("asof-jepsen sim --seed {seed}")
}
