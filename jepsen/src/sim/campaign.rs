//! Many seeds side by side, and the nodes' logs of one.
//!
//! Invariant: a seed runs on one thread from start to end, so the totals do not depend on how
//! many run at once.

use std::{fmt, fs::File, io, ops::Range, sync::Arc, thread};

use parking_lot::Mutex;
use tracing_subscriber::{EnvFilter, fmt::format::Writer};

use super::{Outcome, Tally, process::Moment, run_with};
use crate::workloads::Workloads;

/// What a range of seeds came to.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Totals {
    /// How many seeds ran.
    pub seeds: u64,
    /// Those that failed, in order.
    pub failed: Vec<u64>,
    /// Simulated time, over all of them.
    pub elapsed_ms: u64,
    /// What they exercised.
    pub tally: Tally,
}

impl Totals {
    /// Counts one more run.
    pub fn add(&mut self, seed: u64, outcome: &Outcome) {
        self.seeds += 1;
        self.elapsed_ms += outcome.elapsed_ms;
        if !outcome.verdict.passed() {
            self.failed.insert(self.failed.partition_point(|&other| other < seed), seed);
        }
        for (what, times) in &outcome.tally {
            *self.tally.entry(what.clone()).or_default() += times;
        }
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (what, times) in &self.tally {
            writeln!(f, "{times:>10}  {what}")?;
        }
        let faults = self.tally.iter().filter(|(what, _)| what.starts_with("fault:"));
        let (faults, seconds) =
            (faults.map(|(_, times)| times).sum::<u64>(), self.elapsed_ms / 1000);
        let (seeds, failed) = (self.seeds, self.failed.len());
        writeln!(f, "seeds: {seeds}, failed: {failed}, faults: {faults}, simulated: {seconds} s")
    }
}

/// Runs `seeds` on `jobs` threads, and tells `progress` of each as it ends. Any `workloads` take
/// the place of each seed's own.
pub fn campaign(
    seeds: Range<u64>,
    workloads: Option<&Workloads>,
    jobs: usize,
    progress: impl Fn(u64, &Outcome, &Totals) + Sync,
) -> io::Result<Totals> {
    let (seeds, totals) = (Mutex::new(seeds), Mutex::new(Totals::default()));
    let work = || {
        for seed in std::iter::from_fn(|| seeds.lock().next()) {
            let outcome = run_with(seed, workloads)?;
            let mut totals = totals.lock();
            totals.add(seed, &outcome);
            progress(seed, &outcome, &totals);
        }
        io::Result::Ok(())
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(totals.into_inner())
}

/// Runs `simulation`, writing to `file` what its nodes log, each line with its simulated time
/// and its node. `filter` is as in `RUST_LOG`.
pub fn with_logs<T>(file: File, filter: &str, simulation: impl FnOnce() -> T) -> T {
    let stamp: fn(&mut Writer<'_>) -> fmt::Result = |line| match Moment::current() {
        Some(Moment { process, now_ms, .. }) => write!(line, "{now_ms:>6} ms  node {process}"),
        None => write!(line, "{:>17}", "script"),
    };
    let logger = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(filter))
        .with_timer(stamp)
        .with_ansi(false)
        .with_writer(Arc::new(file));
    tracing::subscriber::with_default(logger.finish(), simulation)
}
