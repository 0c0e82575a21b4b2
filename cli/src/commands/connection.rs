//! The flags that every client command takes.

use std::{path::PathBuf, time::Duration};

use asof_client::{Client, ClientBuilder};

use crate::{failure::Failure, secret, values::parse_duration};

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
