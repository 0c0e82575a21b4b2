//! The `asof` binary: a node, the client commands, and tools that run a local cluster.
//!
//! Invariant: data goes to standard output, messages and logs go to standard
//! error, and every command ends through [`Failure`], which owns the exit statuses.

mod bench;
mod certs;
mod commands;
mod completions;
mod demo;
mod dev;
mod failure;
#[cfg(test)]
mod help_tests;
mod inspect;
mod logging;
mod output;
mod sandbox;
mod secret;
mod serve;
mod signals;
mod small_file;
mod values;

use std::process::ExitCode;

use anyhow::Context;
use clap::{Parser, Subcommand};

use crate::failure::Failure;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const AFTER_HELP: &str = "\
Examples:
  asof demo      # watch a cluster keep its promises through crashes
  asof dev       # run three nodes here, then in another terminal:
  asof topic create events
  asof produce events input.jsonl
  asof consume events --to-end

Exit status:
  0  done
  1  another error
  2  wrong usage
  3  refused or frozen: what was not reported as committed is not written and never will be
  4  unknown outcome: the message says which lines, and how to settle them";

/// A replicated log in which a record exists once a majority has it on disk, and never before.
#[derive(Parser)]
#[command(name = "asof", version, after_help = AFTER_HELP)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Show the seven invariants on a real cluster, under real crashes
    Demo(demo::Demo),
    /// Run a local cluster until Ctrl-C
    Dev(dev::Dev),
    /// Run one node
    Serve(Box<serve::Serve>),
    #[command(flatten)]
    Client(commands::Command),
    /// Make an authority and a certificate for TLS
    Certs(certs::Certs),
    /// Measure throughput, latency and syncs, next to what the disk can do
    Bench(bench::Bench),
    /// Check a stopped node's files
    Inspect(inspect::Inspect),
    /// Print a script with which a shell completes commands and flags
    Completions(completions::Completions),
}

impl Command {
    async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Demo(demo) => demo.run().await,
            Self::Dev(dev) => dev.run().await,
            Self::Serve(serve) => serve.run().await,
            Self::Client(command) => command.run().await,
            Self::Certs(certs) => certs.run(),
            Self::Bench(bench) => bench.run().await,
            Self::Inspect(inspect) => inspect.run(),
            Self::Completions(completions) => completions.run(),
        }
    }
}

fn run(command: Command) -> Result<(), Failure> {
    // A node's settings say how it logs.
    if !matches!(command, Command::Serve(_)) {
        logging::init(logging::Format::Text).map_err(Failure::usage)?;
    }
    let runtime = tokio::runtime::Runtime::new().context("cannot start the runtime")?;
    let outcome = runtime.block_on(command.run());
    // Dropping the runtime would wait for threads stuck on a dead disk or an idle standard input.
    runtime.shutdown_background();
    outcome
}

fn main() -> ExitCode {
    run(Cli::parse().command).map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}
