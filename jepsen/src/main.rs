//! The `asof-jepsen` command.
//!
//! Invariant: it exits 0 only if everything that it ran passed. A failed check
//! is 1; wrong usage, or work that the harness could not do, is 2.

mod simulate;

use std::{
    collections::BTreeSet,
    env, fs,
    io::{self, Write},
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use asof_jepsen::{
    campaign,
    check::check,
    history::History,
    run::{self, Options, Sandbox},
    schedule::Shape,
    workloads::Workloads,
};
use clap::{Args, Parser, Subcommand, builder::RangedU64ValueParser};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Runs real Asof clusters under faults, and checks what their clients saw.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Runs one cluster under a seeded schedule of faults
    Run {
        /// The cluster's size: 3 or 5
        #[arg(long, default_value_t = 3, value_parser = three_or_five)]
        nodes: u32,
        /// Replicas of each partition: 3 or 5 [default: one on every node]
        #[arg(long, value_parser = three_or_five)]
        replicas: Option<u32>,
        /// How many faults [default: each shape once]
        #[arg(long, value_parser = count(100_000))]
        faults: Option<usize>,
        #[command(flatten)]
        common: Common,
    },
    /// Runs every shape once, in a few minutes
    Smoke {
        /// How many clusters run side by side
        #[arg(long, default_value_t = 2, value_parser = count(64))]
        jobs: usize,
        #[command(flatten)]
        common: Common,
    },
    /// Runs many clusters of 3 and 5 nodes; the same --dir resumes
    #[command(mut_arg("dir", |dir| dir.required(true)))]
    Campaign {
        /// The fewest faults in all
        #[arg(long, default_value_t = 1000, value_parser = count(1_000_000))]
        faults: usize,
        /// The fewest faults of each shape
        #[arg(long, default_value_t = 20, value_parser = count(10_000))]
        least: usize,
        /// How many clusters run side by side
        #[arg(long, default_value_t = 1, value_parser = count(64))]
        jobs: usize,
        #[command(flatten)]
        common: Common,
    },
    /// Runs the real node logic on simulated time, network and disks
    Sim(simulate::Arguments),
    /// Checks a recorded history again
    Check {
        /// A run's history.jsonl
        history: PathBuf,
    },
}

#[derive(Args)]
struct Common {
    /// Decides the schedule [default: random, or 1 for a campaign]
    #[arg(long)]
    seed: Option<u64>,
    /// Where data, logs, histories and reports go [default: a new temporary directory]
    #[arg(long)]
    dir: Option<PathBuf>,
    /// The server to test [default: `asof` beside this program]
    #[arg(long)]
    binary: Option<PathBuf>,
    /// The shapes of fault, separated by commas [default: all]
    #[arg(long, value_delimiter = ',')]
    shapes: Vec<Shape>,
    /// The workloads beside the plain log's, separated by commas, or `none`
    #[arg(long, default_value_t = Workloads::all())]
    workloads: Workloads,
    /// Fail, rather than skip shapes, if root or a tool is missing
    #[arg(long)]
    require_root: bool,
    /// Partitions of the topic under test
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..=64))]
    partitions: u32,
    /// The mean time between one client's requests
    #[arg(long, default_value = "100ms", value_parser = duration)]
    pace: Duration,
    /// How long the cluster may take to commit, recover or repair
    #[arg(long, default_value = "30s", value_parser = duration)]
    patience: Duration,
}

impl Common {
    /// The shapes asked for that this machine can do.
    fn possible_shapes(&self) -> Result<Vec<Shape>> {
        let mut shapes =
            if self.shapes.is_empty() { Shape::ALL.into() } else { self.shapes.clone() };
        for need in shapes.iter().filter_map(|shape| shape.need()).collect::<BTreeSet<_>>() {
            let Err(why) = run::probe(need) else { continue };
            let lacking = shapes.extract_if(.., |shape| shape.need() == Some(need));
            let names = lacking.map(Shape::name).collect::<Vec<_>>().join(", ");
            ensure!(!self.require_root, "cannot run {names}: {why:#}");
            tell(format_args!("skipping {names}: {why:#}"));
        }
        ensure!(!shapes.is_empty(), "none of these shapes can run here");
        Ok(shapes)
    }

    /// Options for three nodes and no faults yet.
    fn options(self, shapes: Vec<Shape>) -> Result<Options> {
        let binary = match self.binary {
            Some(binary) => binary,
            None => env::current_exe()?.with_file_name("asof"),
        };
        let missing = || format!("no server at {binary:?}: run `cargo build`, or give --binary");
        let binary = binary.canonicalize().with_context(missing)?;
        let dir = match self.dir {
            Some(dir) => dir,
            None => tempfile::Builder::new().prefix("asof-jepsen-").tempdir()?.keep(),
        };
        let seed = self.seed.unwrap_or_else(|| rand::random::<u32>().into());
        let Self { partitions, workloads, pace, patience, .. } = self;
        Ok(Options {
            binary,
            dir,
            seed,
            nodes: 3,
            replicas: 3,
            partitions,
            shapes,
            workloads,
            faults: 0,
            pace,
            patience,
        })
    }
}

fn main() -> ExitCode {
    match execute(Cli::parse().command) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            tell(format_args!("error: {error:#}"));
            ExitCode::from(2)
        }
    }
}

fn execute(command: Command) -> Result<bool> {
    match command {
        Command::Run { nodes, replicas, faults, common } => {
            run_one(nodes, replicas.unwrap_or(nodes), faults, common)
        }
        Command::Smoke { jobs, common } => {
            let shapes = common.possible_shapes()?;
            let base = common.options(shapes)?;
            let used = base.dir.read_dir().is_ok_and(|mut entries| entries.next().is_some());
            ensure!(!used, "{:?} is not empty", base.dir);
            run_many(&base, &campaign::smoke(&base), jobs)
        }
        Command::Campaign { faults, least, jobs, common } => {
            let shapes = common.possible_shapes()?;
            let base = Common { seed: common.seed.or(Some(1)), ..common }.options(shapes)?;
            run_many(&base, &campaign::plan(&base, faults, least), jobs)
        }
        Command::Sim(arguments) => arguments.execute(),
        Command::Check { history } => {
            let reading = || format!("reading {history:?}");
            let text = fs::read_to_string(&history).with_context(reading)?;
            let verdict =
                check(&History::from_json_lines(&text).with_context(reading)?, &run::STANDARD);
            conclude(&verdict, verdict.passed())
        }
    }
}

fn run_one(nodes: u32, replicas: u32, faults: Option<usize>, common: Common) -> Result<bool> {
    ensure!(replicas <= nodes, "{nodes} nodes cannot hold {replicas} replicas");
    let shapes = common.possible_shapes()?;
    let round = shapes.iter().filter(|shape| shape.fits(nodes)).count();
    ensure!(round > 0, "these shapes need more than {nodes} nodes");
    let sandbox =
        shapes.iter().any(|shape| shape.need().is_some()).then(Sandbox::enter).transpose()?;
    let options =
        Options { nodes, replicas, faults: faults.unwrap_or(round), ..common.options(shapes)? };

    tell(format_args!("seed {}, in {:?}", options.seed, options.dir));
    let mut done = 0;
    let verdict = run::run(&options, sandbox.as_ref(), |fault, took| {
        done += 1;
        tell(format_args!("{done:>4}/{} {:<18}{took:>8.1?}", options.faults, fault.shape));
    })?;
    let (report, command) = (options.dir.join("report.html"), options.command());
    conclude(format_args!("{verdict}\nreport: {report:?}\nrepeat: {command}\n"), verdict.passed())
}

fn run_many(base: &Options, runs: &[Options], jobs: usize) -> Result<bool> {
    tell(format_args!("{} runs from seed {}, in {:?}", runs.len(), base.seed, base.dir));
    let tally = campaign::conduct(&base.binary, &base.dir, runs, jobs, |run, output| {
        let faults: u64 = run.faults.values().sum();
        if run.anomalies.is_empty() {
            tell(format_args!("seed {} passed: {faults} faults on {} nodes", run.seed, run.nodes));
        } else {
            let said = fs::read_to_string(output).unwrap_or_default();
            tell(format_args!("seed {} FAILED:\n{said}", run.seed));
        }
    })?;
    conclude(&tally, tally.passed())
}

fn conclude(details: impl std::fmt::Display, passed: bool) -> Result<bool> {
    writeln!(io::stdout(), "{details}{}", if passed { "PASSED" } else { "FAILED" })?;
    Ok(passed)
}

/// A closed standard error must not end a run.
fn tell(message: std::fmt::Arguments<'_>) {
    let _ = writeln!(io::stderr(), "{message}");
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=most)
}

fn three_or_five(text: &str) -> Result<u32, &'static str> {
    text.parse().ok().filter(|count| matches!(count, 3 | 5)).ok_or("it must be 3 or 5")
}

fn duration(text: &str) -> Result<Duration> {
    let duration = humantime::parse_duration(text)?;
    let sensible = Duration::from_millis(1)..=Duration::from_secs(3600);
    ensure!(sensible.contains(&duration), "it must be from 1ms to 1h");
    Ok(duration)
}
