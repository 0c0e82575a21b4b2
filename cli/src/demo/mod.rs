//! `asof demo`: the seven invariants, and then a decision, shown on a real cluster.
//!
//! Invariant: every line that says `ok` follows a check of what the nodes
//! answered, and the first check that fails ends the demo with status 1.

mod stage;
mod steps;
mod worker;

use std::time::Instant;

use anyhow::{Context, Result};
use clap::Args;

use self::stage::Stage;
use crate::{failure::Failure, output::narrate, signals::Stop};

#[derive(Args)]
#[command(after_help = "\
Starts three nodes on free ports, in a temporary directory that it removes. The exit status is 0 \
only if every check holds.

Example:
  asof demo")]
pub struct Demo {}

impl Demo {
    pub async fn run(self) -> Result<(), Failure> {
        Ok(Stop::listen()?.interrupts(perform()).await?)
    }
}

async fn perform() -> Result<()> {
    let start = Instant::now();
    let mut stage = Stage::open().await.context("the demo's cluster did not start")?;
    let mut number = 0;
    macro_rules! show {
        ($name:literal, $step:path) => {
            number += 1;
            narrate(format!("\n{number}. {}", $name));
            $step(&mut stage).await.with_context(|| format!("step {number} failed"))?;
        };
    }
    show!("Truth advances only on success", steps::only_on_success);
    show!("Failure pauses time", steps::failure_pauses_time);
    show!("Published records are immutable", steps::immutable);
    show!("Correctness beats freshness", steps::correctness_beats_freshness);
    show!("Knowledge is historical", steps::historical);
    show!("The log informs and never acts", steps::never_acts);
    show!("Truth is monotonic", steps::monotonic);
    narrate("\nAnd the same for what a worker concludes");
    worker::killed_and_explained(&stage).await.context("the worker's step failed")?;
    drop(stage);
    let seconds = start.elapsed().as_secs_f64();
    narrate(format!("\nEverything held, in {seconds:.0} s. The nodes and their files are gone."));
    narrate("Next: `asof dev` runs a cluster for your own data.");
    Ok(())
}
