//! Where log lines go, and which ones.
//!
//! Invariant: logs never reach standard output, and carry colour only on a terminal.

use std::{
    env,
    io::{self, IsTerminal},
    sync::OnceLock,
};

use tracing_subscriber::EnvFilter;

/// openraft narrates each group's every step and reports routine events, such as
/// a peer being down, as errors. The node logs what an operator needs of them.
const LIBRARIES: &str = "openraft=off,sled=error,h2=error";

static FORMAT: OnceLock<Format> = OnceLock::new();

/// How a line of the log is written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

pub fn is_json() -> bool {
    FORMAT.get() == Some(&Format::Json)
}

/// Starts logging at `info`, or as `ASOF_LOG` says.
pub fn init(format: Format) -> Result<(), String> {
    let wanted = env::var_os("ASOF_LOG").filter(|value| !value.is_empty());
    let wanted = wanted.map_or("info".into(), |value| value.to_string_lossy().into_owned());
    // Of two directives for one target the later wins, so `ASOF_LOG=openraft=debug` works.
    let filter = EnvFilter::builder()
        .parse(format!("info,{LIBRARIES},{wanted}"))
        .map_err(|error| format!("ASOF_LOG={wanted:?}: {error}"))?;
    let colour = io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none_or(|v| v.is_empty());
    let logger = tracing_subscriber::fmt()
        .with_env_filter(filter)
        .with_writer(io::stderr)
        // Reporting a failed write would panic, and a closed log must not stop a node.
        .log_internal_errors(false);
    match FORMAT.get_or_init(|| format) {
        Format::Text => logger.with_ansi(colour).init(),
        Format::Json => logger.json().flatten_event(true).init(),
    }
    Ok(())
}
