//! The flags. Invariant: whatever changes the meaning of a figure of `run` is in [`Settings`].

use std::{
    path::{Path, PathBuf},
    time::{Duration, SystemTime},
};

use clap::{Args, value_parser};
use serde::{Deserialize, Serialize};

use crate::{
    load::Schema,
    system::{System, Workload},
};

/// Which Asof is measured, and where.
#[derive(Args)]
pub struct Site {
    /// Where results go [default: bench/runs/TIME]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The Asof binary [default: the one beside this program]
    #[arg(long, visible_alias = "binary", value_name = "PATH")]
    pub asof: Option<PathBuf>,
    /// A directory on the disk to measure [default: --out]
    #[arg(long, value_name = "DIR")]
    pub data: Option<PathBuf>,
    /// Leave each cluster's data directories behind
    #[arg(long)]
    pub keep_data: bool,
}

impl Site {
    pub fn out(&self) -> PathBuf {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        self.out.clone().unwrap_or_else(|| in_repository("bench/runs").join(time.replace(':', "")))
    }
}

/// Where the other servers are installed.
#[derive(Args, Clone, Default)]
pub struct Peers {
    /// The directory of Kafka's jars
    #[arg(long, value_name = "DIR", default_value_os_t = in_repository("interop/.build/jars"))]
    pub kafka_jars: PathBuf,
    /// The NATS server
    #[arg(long, value_name = "PATH", default_value_os_t = in_repository("bench/.build/nats-server"))]
    pub nats: PathBuf,
}

/// The flags of `soak`.
#[derive(Args)]
pub struct Soak {
    /// How long the load lasts. The first five minutes are not judged
    #[arg(long, default_value_t = 30, value_parser = value_parser!(u32).range(8..))]
    pub minutes: u32,
    /// Multiplies every rate of the load
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = factor)]
    pub scale: f64,
    #[command(flatten)]
    pub site: Site,
}

/// The flags of `run`.
#[derive(Args)]
pub struct Options {
    #[command(flatten)]
    pub site: Site,
    /// The systems to run [default: all six, and with --set the two that it changes]
    #[arg(long, value_delimiter = ',')]
    pub systems: Vec<System>,
    /// The workloads to run. A latency workload brings its peak's with it [default: all]
    #[arg(long, value_delimiter = ',')]
    pub workloads: Vec<Workload>,
    /// How many times each system is started and measured
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    pub repeats: u32,
    #[command(flatten)]
    pub peers: Peers,
    /// Start this shell command with each measured interval, and wait for it afterwards. It gets
    /// PIDS (the servers', with commas), GENERATOR (a pid), DURATION (seconds), LABEL and DATA
    #[arg(long, value_name = "COMMAND")]
    pub during: Option<String>,
    #[command(flatten)]
    pub settings: Settings,
}

/// What all the results in one directory have in common.
#[derive(Args, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    /// How long a peak is measured, and for how long faults are repeated
    #[arg(long, default_value = "5", value_parser = seconds)]
    pub seconds: f64,
    /// How long latency is measured at each rate
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    pub latency_seconds: f64,
    /// How long a peak's load runs before it is measured
    #[arg(long, value_name = "SECONDS", default_value = "3", value_parser = seconds)]
    pub warmup: f64,
    /// The longest that Kafka is loaded, once in a run, to compile its code
    #[arg(long, value_name = "SECONDS", default_value = "240", value_parser = seconds)]
    pub jvm_warmup: f64,
    /// How long the event bus keeps records, or 0 for ever. It is measured once some have gone
    #[arg(long, value_name = "SECONDS", default_value_t = 6)]
    pub retention: u16,
    /// Records a second for the latency workloads [default: half the slower system's peak]
    #[arg(long, value_parser = value_parser!(u32).range(1..))]
    pub rate: Option<u32>,
    /// Records in a bulk batch
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u32).range(1..=900))]
    pub bulk_batch: u32,
    /// Records in an event bus batch
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u32).range(1..=900))]
    pub bus_batch: u32,
    /// Batches that each of the event bus's producers may have unacknowledged
    #[arg(long, value_name = "N", default_value_t = 30, value_parser = value_parser!(u32).range(1..))]
    pub bus_window: u32,
    /// The size of the backlog that is replayed
    #[arg(long, value_name = "MB", default_value_t = 1000, value_parser = value_parser!(u32).range(1..))]
    pub backlog_mb: u32,
    /// The size of the partitions workload, which also runs with a tenth as many
    #[arg(long, value_name = "N", default_value_t = 10_000, value_parser = value_parser!(u32).range(10..))]
    pub partitions: u32,
    /// The smaller log of the growth workload. The larger is ten times that
    #[arg(long, value_name = "MB", default_value_t = 200, value_parser = value_parser!(u32).range(1..))]
    pub growth_mb: u32,
    /// Also run Asof with this topic setting, and report its cost
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub set: Vec<(String, String)>,
    /// Give every event a schema's id and encoding. The systems of --set register it, and skip bulk
    #[arg(long)]
    pub schema: Option<Schema>,
    /// A broker setting for Kafka
    #[arg(long, value_name = "KEY=VALUE", value_parser = pair)]
    pub kafka_set: Vec<(String, String)>,
    /// The generator's threads
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub threads: u16,
}

impl Settings {
    pub fn retention(&self) -> Option<Duration> {
        (self.retention > 0).then(|| Duration::from_secs(self.retention.into()))
    }
}

fn in_repository(path: &str) -> PathBuf {
    let bench = Path::new(env!("CARGO_MANIFEST_DIR"));
    bench.parent().unwrap_or(bench).join(path)
}

fn seconds(text: &str) -> Result<f64, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.1..=86_400.0).contains(seconds));
    seconds.ok_or("expected a number of seconds from 0.1 to 86400")
}

fn factor(text: &str) -> Result<f64, &'static str> {
    let factor = text.parse().ok().filter(|factor| (0.1..=100.0).contains(factor));
    factor.ok_or("expected a number from 0.1 to 100")
}

fn pair(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.into(), value.into()))
}
