//! The `sim` subcommand.

use std::{
    fs::{self, File},
    ops::Range,
    path::PathBuf,
};

use anyhow::{Context, Result};
use asof_jepsen::{
    report,
    sim::{self, Setup, Totals},
    workloads::Workloads,
};
use clap::{ArgGroup, Args};

use crate::{conclude, count, tell};

const PROGRESS_SEEDS: u64 = 500;

#[derive(Args)]
#[command(group(ArgGroup::new("which").required(true)))]
pub struct Arguments {
    /// Runs one seed, and keeps its history and report
    #[arg(long, group = "which")]
    seed: Option<u64>,
    /// Runs the seeds from A up to, and without, B
    #[arg(long, group = "which", value_name = "A..B", value_parser = range)]
    seeds: Option<Range<u64>>,
    /// How many seeds run side by side
    #[arg(long, default_value_t = 1, value_parser = count(256), conflicts_with = "seed")]
    jobs: usize,
    /// The workloads beside the plain log's, separated by commas, or `none` [default: the seed's]
    #[arg(long)]
    workloads: Option<Workloads>,
    /// Where the history and report go [default: a new temporary directory]
    #[arg(long, conflicts_with = "seeds")]
    dir: Option<PathBuf>,
    /// Keeps what the nodes log too, filtered as by RUST_LOG
    #[arg(long, value_name = "FILTER", conflicts_with = "seeds")]
    #[arg(num_args = 0..=1, default_missing_value = "info,openraft=off")]
    logs: Option<String>,
}

impl Arguments {
    pub fn execute(self) -> Result<bool> {
        let workloads = self.workloads.as_ref();
        match self.seed {
            Some(seed) => run_one(seed, workloads, self.dir, self.logs),
            None => run_many(self.seeds.unwrap_or_default(), workloads, self.jobs),
        }
    }
}

fn run_one(
    seed: u64,
    workloads: Option<&Workloads>,
    dir: Option<PathBuf>,
    logs: Option<String>,
) -> Result<bool> {
    let dir = match dir {
        Some(dir) => dir,
        None => tempfile::Builder::new().prefix("asof-sim-").tempdir()?.keep(),
    };
    fs::create_dir_all(&dir).with_context(|| format!("creating {dir:?}"))?;
    let Setup { nodes, replicas, partitions, .. } = Setup::new(seed);
    let title = format!(
        "simulated seed {seed} (nodes: {nodes}, replicas: {replicas}, partitions: {partitions})"
    );
    tell(format_args!("{title}, in {dir:?}"));
    let run = || sim::run_with(seed, workloads);
    let outcome = match logs {
        Some(filter) => sim::with_logs(File::create(dir.join("nodes.log"))?, &filter, run)?,
        None => run()?,
    };
    let (history, verdict) = (&outcome.history, &outcome.verdict);
    let (page, command) = (dir.join("report.html"), repeat(seed, workloads));
    fs::write(dir.join("history.jsonl"), history.to_json_lines())?;
    fs::write(&page, report::html(&title, &command, history, verdict))?;
    let mut totals = Totals::default();
    totals.add(seed, &outcome);
    let trace = outcome.fingerprint;
    conclude(
        format_args!(
            "{totals}\n{verdict}\ntrace:  {trace:016x}\nreport: {page:?}\nrepeat: {command}\n"
        ),
        verdict.passed(),
    )
}

fn run_many(seeds: Range<u64>, workloads: Option<&Workloads>, jobs: usize) -> Result<bool> {
    let totals = sim::campaign(seeds, workloads, jobs, |seed, outcome, totals| {
        if let Some(first) = outcome.verdict.findings.first() {
            tell(format_args!("seed {seed} FAILED, {}: {:?}", first.anomaly, first.message));
        }
        if totals.seeds % PROGRESS_SEEDS == 0 {
            tell(format_args!("{} seeds, {} failed", totals.seeds, totals.failed.len()));
        }
    })?;
    let line = |&seed: &u64| format!("repeat: {}\n", repeat(seed, workloads));
    let repeats: String = totals.failed.iter().map(line).collect();
    conclude(format_args!("{totals}{repeats}"), totals.failed.is_empty())
}

fn repeat(seed: u64, workloads: Option<&Workloads>) -> String {
    sim::command(seed) + &workloads.map(|it| format!(" --workloads {it}")).unwrap_or_default()
}

fn range(text: &str) -> Result<Range<u64>, &'static str> {
    let parse = || text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    parse()
        .filter(|seeds| !seeds.is_empty())
        .ok_or("it must be A..B with A below B, such as 0..300")
}
