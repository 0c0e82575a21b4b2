//! The flags that every client command takes.

use std::time::Duration;

use asof_client::Client;

use super::Failure;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Connection and output")]
pub struct Connection {
    /// Nodes of the cluster; any one that is live is enough
    #[arg(
        long,
        env = "ASOF_SERVERS",
        value_name = "HOST:PORT,...",
        value_delimiter = ',',
        default_value = "127.0.0.1:7400"
    )]
    pub servers: Vec<String>,

    /// How long to go without progress, such as 500ms, 5s or 2m
    #[arg(long, value_name = "DURATION", default_value = "5s", value_parser = parse_duration)]
    pub timeout: Duration,

    /// Print JSON, one object a line
    #[arg(long)]
    pub json: bool,
}

impl Connection {
    pub fn client(&self) -> Result<Client, Failure> {
        let servers = self.servers.iter().filter(|server| !server.trim().is_empty());
        Ok(Client::builder(servers).timeout(self.timeout).build()?)
    }
}

/// A duration with its unit, more than zero.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration.is_zero() => Err("it must be more than zero".into()),
        Ok(duration) => Ok(duration),
        Err(error) => Err(error.to_string()),
    }
}
