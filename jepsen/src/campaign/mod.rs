//! Many runs, side by side and resumable.
//!
//! Invariant: all the runs in one directory test one build. Each is a process
//! of its own, started from copies of the binaries, so that neither another
//! run's faults nor a rebuild meanwhile can reach it.

mod ledger;

use std::{
    collections::{BTreeMap, BTreeSet},
    env, fmt,
    fs::{self, File},
    path::{Path, PathBuf},
    process::Command,
    thread,
};

use anyhow::{Context, Result, ensure};
use ledger::Ledger;
use parking_lot::Mutex;
use sha2::{Digest, Sha256};

use crate::{
    run::{Options, Summary},
    schedule::Shape,
};

/// The cluster sizes and replica counts that a campaign takes in turn.
const LAYOUTS: [(u32, u32); 4] = [(3, 3), (5, 5), (3, 3), (5, 3)];

/// Runs of one round each, from `base`'s seed on, until they hold `faults`
/// faults and `least` of each of its shapes. Their directories are inside `base`'s.
/// Each has half of its workloads, and every layout gets each half in turn.
pub fn plan(base: &Options, faults: usize, least: usize) -> Vec<Options> {
    let mut counts: BTreeMap<Shape, usize> = base.shapes.iter().map(|&shape| (shape, 0)).collect();
    let mut runs = Vec::new();
    for (nth, &(nodes, replicas)) in (0..).zip(LAYOUTS.iter().cycle()) {
        let enough =
            counts.values().sum::<usize>() >= faults && counts.values().all(|&n| n >= least);
        if enough || counts.is_empty() {
            break;
        }
        // What small clusters cannot have, large ones have twice.
        let mut shapes = base.shapes.clone();
        shapes.extend(base.shapes.iter().filter(|shape| !shape.fits(3)));
        let workloads = base.workloads.share(nth + nth / LAYOUTS.len() as u64, 2);
        let run = Options { workloads, ..round(base, nth, nodes, replicas, shapes) };
        run.schedule().iter().for_each(|fault| *counts.entry(fault.shape).or_default() += 1);
        runs.push(run);
    }
    runs.retain(|run| run.faults > 0);
    runs
}

/// Each of `base`'s shapes once: on three nodes if it fits and does not need a
/// larger minority to differ from another shape, and else on five. Each of
/// its workloads is in one of the runs.
pub fn smoke(base: &Options) -> Vec<Options> {
    use Shape::{KillMinority, PacketSplit, PauseMinority, Split};
    let large = |shape: &Shape| {
        !shape.fits(3) || matches!(shape, KillMinority | PauseMinority | Split | PacketSplit)
    };
    let (on_five, on_three): (Vec<_>, Vec<_>) = base.shapes.iter().copied().partition(large);
    let (first, second) = on_three.split_at(on_three.len() / 2);
    let runs = [
        round(base, 0, 3, 3, second.into()),
        round(base, 1, 3, 3, first.into()),
        round(base, 2, 5, 5, on_five),
    ];
    let mut runs: Vec<_> = runs.into_iter().filter(|run| run.faults > 0).collect();
    let shares = runs.len() as u64;
    runs.iter_mut().for_each(|run| run.workloads = base.workloads.share(run.seed, shares));
    runs
}

fn round(base: &Options, nth: u64, nodes: u32, replicas: u32, shapes: Vec<Shape>) -> Options {
    let seed = base.seed.wrapping_add(nth);
    let faults = shapes.iter().filter(|shape| shape.fits(nodes)).count();
    Options {
        dir: base.dir.join(format!("run-{seed}")),
        seed,
        nodes,
        replicas,
        shapes,
        faults,
        ..base.clone()
    }
}

/// Carries out the runs that `dir`'s ledger lacks, `jobs` at a time, and tells
/// `finished` of each along with the file that holds its output.
pub fn conduct(
    binary: &Path,
    dir: &Path,
    runs: &[Options],
    jobs: usize,
    finished: impl Fn(&Summary, &Path) + Sync,
) -> Result<Tally> {
    fs::create_dir_all(dir).with_context(|| format!("creating {dir:?}"))?;
    let build = fingerprint(binary)?;
    let ledger = Ledger::open(&dir.join("ledger.jsonl"), &build)?;
    let asof = copy(binary, &dir.join("bin/asof"))?;
    ensure!(fingerprint(&asof)? == build, "{binary:?} changed while it was being copied");
    let harness = copy(&env::current_exe()?, &dir.join("bin/asof-jepsen"))?;

    let waiting: Vec<_> = runs.iter().filter(|run| !ledger.runs.contains_key(&run.seed)).collect();
    let (waiting, ledger) = (Mutex::new(waiting.into_iter()), Mutex::new(ledger));
    let work = || -> Result<()> {
        loop {
            let Some(run) = waiting.lock().next() else { return Ok(()) };
            // Held by the run as its input, so that nobody resumes while it is still going.
            let lock = ledger.lock().lock()?;
            let output = run.dir.with_extension("txt");
            let summary = run_apart(&harness, &asof, run, lock, &output)?;
            ledger.lock().add(summary.clone())?;
            finished(&summary, &output);
        }
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..jobs).map(|_| scope.spawn(work)).collect();
        workers.into_iter().try_for_each(|worker| worker.join().ok().context("a job panicked")?)
    })?;
    Ok(Tally { build, runs: ledger.into_inner().runs.into_values().collect() })
}

fn run_apart(
    harness: &Path,
    asof: &Path,
    run: &Options,
    lock: File,
    output: &Path,
) -> Result<Summary> {
    let summary = run.dir.join("summary.json");
    let read = || serde_json::from_slice::<Summary>(&fs::read(&summary).ok()?).ok();
    // An interrupted campaign may have left it unfinished, or failed and not yet in the ledger.
    if let Some(failed) = read().filter(|summary| !summary.anomalies.is_empty()) {
        return Ok(failed);
    } else if run.dir.exists() {
        fs::remove_dir_all(&run.dir)?;
    }
    let log = File::create(output)?;
    let mut command = Command::new(harness);
    command.args(run.arguments()).arg("--binary").arg(asof).arg("--dir").arg(&run.dir);
    let status = command.stdin(lock).stdout(log.try_clone()?).stderr(log).status()?;
    read().with_context(|| format!("seed {} gave no verdict ({status}): see {output:?}", run.seed))
}

fn fingerprint(binary: &Path) -> Result<String> {
    let bytes = fs::read(binary).with_context(|| format!("reading {binary:?}"))?;
    Ok(Sha256::digest(bytes).iter().map(|byte| format!("{byte:02x}")).collect())
}

/// By way of another name, as `from` may be `to`, and `to` may be running.
fn copy(from: &Path, to: &Path) -> Result<PathBuf> {
    let partial = to.with_extension("partial");
    fs::create_dir_all(to.parent().context("no parent directory")?)?;
    fs::copy(from, &partial).with_context(|| format!("copying {from:?}"))?;
    fs::rename(partial, to)?;
    Ok(to.canonicalize()?)
}

/// Every run in a ledger. Displays as a table of counts.
#[derive(Clone, Debug)]
pub struct Tally {
    build: String,
    runs: Vec<Summary>,
}

impl Tally {
    /// Whether there were runs, and all of them passed.
    pub fn passed(&self) -> bool {
        !self.runs.is_empty() && self.runs.iter().all(|run| run.anomalies.is_empty())
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<48}{:>10}{:>10}{:>10}", "", "3 nodes", "5 nodes", "all")?;
        let mut row = |name: &str, count: &dyn Fn(&Summary) -> u64| {
            let on =
                |nodes| self.runs.iter().filter(|run| run.nodes == nodes).map(count).sum::<u64>();
            writeln!(f, "{name:<48}{:>10}{:>10}{:>10}", on(3), on(5), on(3) + on(5))
        };
        for shape in Shape::ALL {
            row(shape.name(), &|run| run.faults.get(shape.name()).copied().unwrap_or(0))?;
        }
        row("all faults", &|run| run.faults.values().sum())?;
        row("runs", &|_| 1)?;
        row("failed runs", &|run| u64::from(!run.anomalies.is_empty()))?;
        row("batches acknowledged", &|run| run.evidence.acknowledged)?;
        row("batches refused", &|run| run.evidence.refused)?;
        row("batches unknown", &|run| run.evidence.unknown)?;
        row("batches settled", &|run| run.evidence.settled)?;
        row("given up without a quorum", &|run| run.evidence.given_up_in_outage)?;
        row("records read", &|run| run.evidence.records_read)?;
        row("records fetched by Kafka", &|run| run.evidence.records_fetched)?;
        row("records read in a group", &|run| run.evidence.records_consumed)?;
        row("pointers committed", &|run| run.evidence.commits)?;
        row("trims", &|run| run.evidence.trims)?;
        row("audit entries", &|run| run.evidence.audit_entries)?;
        row("operations linearized", &|run| run.evidence.linearized)?;
        let counted = self.runs.iter().flat_map(|run| run.evidence.workloads.keys());
        for what in counted.collect::<BTreeSet<_>>() {
            row(what, &|run| run.evidence.workloads.get(what).copied().unwrap_or(0))?;
        }
        for run in self.runs.iter().filter(|run| !run.anomalies.is_empty()) {
            let names: Vec<_> = run.anomalies.keys().map(ToString::to_string).collect();
            writeln!(f, "seed {} failed: {}", run.seed, names.join(", "))?;
        }
        writeln!(f, "SHA-256 of asof: {}", self.build)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::workloads::{Workload, Workloads};

    fn base(shapes: &[Shape]) -> Options {
        Options {
            binary: "asof".into(),
            dir: "campaign".into(),
            seed: 1,
            nodes: 3,
            replicas: 3,
            partitions: 3,
            shapes: shapes.into(),
            workloads: Workloads::all(),
            faults: 0,
            pace: Duration::ZERO,
            patience: Duration::ZERO,
        }
    }

    fn counts(runs: &[Options]) -> Vec<usize> {
        let faults: Vec<_> = runs.iter().flat_map(Options::schedule).collect();
        Shape::ALL.iter().map(|&shape| faults.iter().filter(|f| f.shape == shape).count()).collect()
    }

    #[test]
    fn a_campaign_has_enough_of_everything_and_a_longer_one_extends_it() {
        let runs = plan(&base(Shape::ALL), 1000, 20);
        assert!(counts(&runs).iter().sum::<usize>() >= 1000);
        assert!(counts(&runs).iter().all(|&count| count >= 20));
        assert!(counts(&plan(&base(Shape::ALL), 1, 20)).iter().all(|&count| count >= 20));
        let longer = plan(&base(Shape::ALL), 2000, 20);
        assert!(runs.iter().zip(&longer).all(|(a, b)| a.command() == b.command()));
    }

    #[test]
    fn a_campaign_of_a_shape_that_needs_five_nodes_has_no_empty_run() {
        assert!(plan(&base(&[Shape::Ring]), 5, 1).iter().map(|run| run.nodes).eq([5, 5, 5]));
    }

    #[test]
    fn every_workload_is_in_smoke_once_and_in_a_campaign_on_every_layout() {
        let (smoke, campaign) = (smoke(&base(Shape::ALL)), plan(&base(Shape::ALL), 1, 8));
        for workload in Workload::ALL {
            let has_it = |run: &&Options| run.workloads.0.contains(workload);
            assert_eq!(smoke.iter().filter(has_it).count(), 1);
            let layouts = campaign.iter().filter(has_it).map(|run| (run.nodes, run.replicas));
            assert_eq!(layouts.collect::<BTreeSet<_>>(), LAYOUTS.into());
        }
    }

    #[test]
    fn smoke_has_every_shape_once() {
        assert_eq!(counts(&smoke(&base(Shape::ALL))), vec![1; Shape::ALL.len()]);
    }
}
