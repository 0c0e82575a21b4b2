//! The flags that every client command takes.

use std::{path::PathBuf, time::Duration};

use asof_client::{Client, ClientBuilder};

use super::Failure;
use crate::secret;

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

    #[command(flatten)]
    pub login: Login,
}

#[derive(Clone, clap::Args)]
pub struct Login {
    /// Connect over TLS, and trust the authorities in this PEM file
    #[arg(long, env = "ASOF_TLS_CA", value_name = "FILE")]
    tls_ca: Option<PathBuf>,

    /// The name to expect in the nodes' certificates [default: each node's host]
    #[arg(long, env = "ASOF_TLS_NAME", value_name = "NAME", requires = "tls_ca")]
    tls_name: Option<String>,

    /// Log in as this user
    #[arg(
        id = "login_user",
        long = "user",
        env = "ASOF_USER",
        value_name = "NAME",
        requires = "tls_ca"
    )]
    user: Option<String>,

    /// A file that holds the user's password [default: the variable ASOF_PASSWORD]
    #[arg(long, env = "ASOF_PASSWORD_FILE", value_name = "FILE", requires = "login_user")]
    password_file: Option<PathBuf>,
}

impl Login {
    pub fn apply(&self, mut builder: ClientBuilder) -> Result<ClientBuilder, Failure> {
        if let Some(path) = &self.tls_ca {
            builder = builder.tls(secret::read_small(path).map_err(Failure::usage)?);
        }
        if let Some(name) = &self.tls_name {
            builder = builder.tls_name(name);
        }
        if let Some(user) = &self.user {
            let file = self.password_file.as_deref();
            let password = secret::password(file, "--password-file", "ASOF_PASSWORD");
            builder = builder.credentials(user, password.map_err(Failure::usage)?);
        }
        Ok(builder)
    }
}

impl Connection {
    pub fn client(&self) -> Result<Client, Failure> {
        let servers = self.servers.iter().filter(|server| !server.trim().is_empty());
        Ok(self.login.apply(Client::builder(servers))?.timeout(self.timeout).build()?)
    }
}

/// Longer ones could overflow the clock that they are added to.
const MAX_DURATION: Duration = Duration::from_secs(36_525 * 24 * 60 * 60);

/// A duration with its unit, more than zero.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    match humantime::parse_duration(text) {
        Ok(duration) if duration.is_zero() => Err("it must be more than zero".into()),
        Ok(duration) if duration > MAX_DURATION => Err("it must be at most 100 years".into()),
        Ok(duration) => Ok(duration),
        Err(error) => Err(error.to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_duration_fits_the_clock() {
        assert_eq!(parse_duration("100years"), Ok(MAX_DURATION));
        assert!(parse_duration("18446744073709551615s").is_err());
    }
}
