//! Asof, Kafka and NATS side by side. The method is in `bench/README.md`.
//!
//! `schedule` starts each `cluster` in turn and runs its `workloads`. A workload puts a `load` on
//! it through a `driver`, and adds rows to the `results`, from which alone the `report` is made.
//! A `soak` puts many loads on one cluster of Asof, for long.

mod cluster;
mod driver;
mod load;
mod options;
mod report;
mod results;
mod schedule;
mod soak;
mod system;
mod workloads;

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
};

use crate::{
    options::{Options, Soak},
    results::Results,
};

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Asof, Kafka and NATS side by side
#[derive(Parser)]
enum Command {
    /// Measure what DIR does not hold yet, and write the report
    Run(Box<Options>),
    /// Keep Asof under a mixed load, and fail unless memory, files and latency stay flat
    Soak(Soak),
    /// Make the table and the plots again from a run's results
    Report {
        /// The run's directory
        dir: PathBuf,
    },
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::Report { dir } => report::write(&Results::read(&dir)?),
        Command::Run(options) => {
            let interrupted = "interrupted; to carry on, run again with the same --out";
            block_on(schedule::run(&options), options.settings.threads, interrupted)
        }
        Command::Soak(options) => block_on(soak::run(&options), 1, "interrupted"),
    }
}

fn block_on(work: impl Future<Output = Result<()>>, threads: u16, interrupted: &str) -> Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let mut builder = Builder::new_current_thread();
    if threads > 1 {
        builder = Builder::new_multi_thread();
        builder.worker_threads(threads.into());
    }
    builder.enable_all().build()?.block_on(async {
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            outcome = work => return outcome,
            _ = tokio::signal::ctrl_c() => {}
            _ = terminate.recv() => {}
        }
        bail!("{interrupted}")
    })
}
