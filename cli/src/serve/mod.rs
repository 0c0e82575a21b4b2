//! `asof serve`: one node, as a process.
//!
//! Invariant: the process never runs on in part. A panic in any thread or a
//! fatal fault ends all of it at once; only a signal leads to a clean stop.

mod file;
mod security;
mod settings;

use std::{env, io, os::unix::process::CommandExt, panic, path::PathBuf, process, thread};

use anyhow::Context;
use asof_node::{Fault, RunError, Server, StartError};
use clap::Args;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::oneshot;
use tracing::{info, warn};

pub use self::security::DEFAULT_PEER_NAME;
use self::settings::Settings;
use crate::{failure::Failure, signals::Stop};

const AFTER_HELP: &str = "\
Starting the nodes with the same --peers forms the cluster: there is no format or init step.
SIGTERM or Ctrl-C hands leadership over and stops; a second one stops at once.
ASOF_LOG sets what is logged, as in ASOF_LOG=debug or ASOF_LOG=asof_raft=debug.

Examples:
  asof serve --data /var/lib/asof
  asof serve --id 1 --data /var/lib/asof --listen 0.0.0.0:7400 --advertise-host a \\
             --peers 1=a:7500,2=b:7500,3=c:7500 \\
             --tls-cert tls.crt --tls-key tls.key --peer-tls-ca ca.crt \\
             --auth --admin-password-file admin.txt
  asof serve --id 4 --data /var/lib/asof --join 127.0.0.1:7500 --peer-advertise 127.0.0.1:7504
  asof serve --config asof.toml

A configuration file:
  id = 1
  data = \"/var/lib/asof\"
  peers = \"1=a:7500,2=b:7500,3=c:7500\"";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct Serve {
    /// A TOML file whose keys are these flags. A flag overrides a variable, and both the file
    #[arg(long, env = "ASOF_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// Die when the parent does, which holds standard input open
    #[arg(long, hide = true)]
    exit_with_parent: bool,

    #[command(flatten)]
    settings: Settings,
}

impl Serve {
    pub async fn run(self) -> Result<(), Failure> {
        abort_on_panic();
        if self.exit_with_parent {
            exit_with_parent().context("cannot watch the parent process")?;
        }
        let mut settings = self.settings;
        if let Some(path) = &self.config {
            settings = settings.or(file::read(path).map_err(Failure::usage)?);
        }
        crate::logging::init(settings.log_format.unwrap_or_default()).map_err(Failure::usage)?;
        let config = settings.into_config().map_err(Failure::usage)?;
        raise_open_file_limit();
        let stop = stop_on_signal()?;
        let (id, rejoins) = (config.id, config.rejoin);
        let server = Server::start(config).await.map_err(|error| match error {
            StartError::Exposed { .. } | StartError::Security(_) => Failure::usage(error),
            error => Failure::other(error),
        })?;
        let version = env!("CARGO_PKG_VERSION");
        let (grpc, kafka) = (server.address(), server.kafka_address());
        info!("node {id} (asof {version}) takes clients on {grpc}, and Kafka clients on {kafka}");
        info!("node {id} serves HTTP on {}", server.http_address());
        match server.run_until(stop).await {
            Err(RunError::Fault(Fault::Removed)) if rejoins => return Err(start_again().into()),
            ended => ended.map_err(anyhow::Error::from)?,
        }
        info!("node {id} stopped cleanly");
        Ok(())
    }
}

/// Replaces this process with a new run of the same command. Returns only if it cannot.
fn start_again() -> anyhow::Error {
    let exec = |program| process::Command::new(program).args(env::args_os().skip(1)).exec();
    anyhow::Error::new(env::current_exe().map_or_else(|error| error, exec))
        .context("cannot start again as a new node")
}

/// Resolves at the first request to stop. The second ends the process, which loses nothing.
fn stop_on_signal() -> anyhow::Result<impl Future<Output = ()>> {
    let mut signals = Stop::listen()?;
    let (stop, stopped) = oneshot::channel();
    tokio::spawn(async move {
        signals.requested().await;
        info!("stopping; signal again to stop at once");
        let _ = stop.send(());
        signals.requested().await;
        warn!("stopping at once");
        process::exit(1);
    });
    Ok(async { stopped.await.unwrap_or(()) })
}

/// Makes a build that unwinds behave like the release build.
fn abort_on_panic() {
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        process::abort();
    }));
}

fn exit_with_parent() -> io::Result<()> {
    // A paused process cannot notice its input closing.
    #[cfg(target_os = "linux")]
    rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL))?;
    thread::Builder::new().name("parent-watch".into()).spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        process::exit(1)
    })?;
    Ok(())
}

fn raise_open_file_limit() {
    /// macOS reports no hard limit, yet may refuse a soft one above this.
    const OPEN_MAX: u64 = 10_240;
    let Rlimit { current: Some(current), maximum } = getrlimit(Resource::Nofile) else { return };
    let wanted = maximum.unwrap_or(OPEN_MAX);
    if wanted > current
        && let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: Some(wanted), maximum })
    {
        warn!("cannot raise the limit of {current} open files: {error}");
    }
}
