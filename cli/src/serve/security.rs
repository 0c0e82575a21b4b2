//! `serve`'s flags for TLS, authentication and limits on connections.
//!
//! Invariant: a flag that would have no effect is an error, so that a node is never less
//! secure than its flags suggest.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use asof_node::{Admin, Identity, PeerTls, Security};
use clap::{Args, builder::BoolishValueParser};

use crate::{
    secret,
    values::{parse_count, parse_duration},
};

pub const DEFAULT_PEER_NAME: &str = "asof-peer";
const ADMIN_PASSWORD: &str = "ASOF_ADMIN_PASSWORD";

#[derive(Args, Debug, Default, PartialEq, Eq)]
#[command(next_help_heading = "Security")]
pub struct SecuritySettings {
    /// A PEM certificate, to serve gRPC, Kafka and HTTP over TLS. Read again when it changes
    #[arg(long, env = "ASOF_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// The private key of --tls-cert
    #[arg(long, env = "ASOF_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// The authorities that sign nodes' certificates, to use mutual TLS between nodes
    #[arg(long, env = "ASOF_PEER_TLS_CA", value_name = "FILE")]
    pub peer_tls_ca: Option<PathBuf>,

    /// The certificate that this node shows to the others [default: --tls-cert]
    #[arg(long, env = "ASOF_PEER_TLS_CERT", value_name = "FILE")]
    pub peer_tls_cert: Option<PathBuf>,

    /// The private key of --peer-tls-cert
    #[arg(long, env = "ASOF_PEER_TLS_KEY", value_name = "FILE")]
    pub peer_tls_key: Option<PathBuf>,

    /// The DNS name that every node's certificate has, and nobody else's [default: asof-peer]
    #[arg(long, env = "ASOF_PEER_TLS_NAME", value_name = "NAME")]
    pub peer_tls_name: Option<String>,

    /// Require a user and a password, and enforce ACLs. Set it on every node
    #[arg(long, env = "ASOF_AUTH", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub auth: Option<bool>,

    /// The user that may do everything [default: admin]
    #[arg(long, env = "ASOF_ADMIN_USER", value_name = "NAME")]
    pub admin_user: Option<String>,

    /// A file that holds its password [default: the variable ASOF_ADMIN_PASSWORD]
    #[arg(long, env = "ASOF_ADMIN_PASSWORD_FILE", value_name = "FILE")]
    pub admin_password_file: Option<PathBuf>,

    /// Listen beyond loopback without --auth, or for peers without --peer-tls-ca
    #[arg(long, env = "ASOF_ALLOW_UNAUTHENTICATED", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub allow_unauthenticated: Option<bool>,

    /// Connections that each listener for clients holds at once [default: 10000]
    #[arg(long, env = "ASOF_MAX_CONNECTIONS", value_name = "N", value_parser = parse_count)]
    pub max_connections: Option<usize>,

    /// Connections that one user holds on this node [default: no limit]
    #[arg(long, env = "ASOF_MAX_CONNECTIONS_PER_USER", value_name = "N", value_parser = parse_count)]
    pub max_connections_per_user: Option<usize>,

    /// Close a client's connection that carries nothing for this long [default: 10m]
    #[arg(long, env = "ASOF_IDLE_TIMEOUT", value_name = "DURATION", value_parser = parse_duration)]
    pub idle_timeout: Option<Duration>,
}

fn identity(
    cert: Option<PathBuf>,
    key: Option<PathBuf>,
    prefix: &str,
) -> Result<Option<Identity>, String> {
    match (cert, key) {
        (Some(cert), Some(key)) => Ok(Some(Identity { cert, key })),
        (None, None) => Ok(None),
        _ => Err(format!("{prefix}-cert and {prefix}-key go together")),
    }
}

impl SecuritySettings {
    /// Takes from `fallback` whatever is not set here.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            tls_cert: self.tls_cert.or(fallback.tls_cert),
            tls_key: self.tls_key.or(fallback.tls_key),
            peer_tls_ca: self.peer_tls_ca.or(fallback.peer_tls_ca),
            peer_tls_cert: self.peer_tls_cert.or(fallback.peer_tls_cert),
            peer_tls_key: self.peer_tls_key.or(fallback.peer_tls_key),
            peer_tls_name: self.peer_tls_name.or(fallback.peer_tls_name),
            auth: self.auth.or(fallback.auth),
            admin_user: self.admin_user.or(fallback.admin_user),
            admin_password_file: self.admin_password_file.or(fallback.admin_password_file),
            allow_unauthenticated: self.allow_unauthenticated.or(fallback.allow_unauthenticated),
            max_connections: self.max_connections.or(fallback.max_connections),
            max_connections_per_user: (self.max_connections_per_user)
                .or(fallback.max_connections_per_user),
            idle_timeout: self.idle_timeout.or(fallback.idle_timeout),
        }
    }

    /// Makes relative paths start at `directory`.
    pub fn anchor(&mut self, directory: &Path) {
        let Self { tls_cert, tls_key, peer_tls_ca, peer_tls_cert, peer_tls_key, .. } = self;
        let password = &mut self.admin_password_file;
        let paths = [tls_cert, tls_key, peer_tls_ca, peer_tls_cert, peer_tls_key, password];
        paths.into_iter().flatten().for_each(|path| *path = directory.join(&*path));
    }

    /// Reads the administrator's password. Certificates are left to the node.
    pub fn into_security(self) -> Result<Security, String> {
        let mut security = Security::default();
        security.tls = identity(self.tls_cert, self.tls_key, "--tls")?;
        let own = identity(self.peer_tls_cert, self.peer_tls_key, "--peer-tls")?;
        security.peer_tls = match self.peer_tls_ca {
            Some(ca) => Some(PeerTls {
                identity: (own.or_else(|| security.tls.clone()))
                    .ok_or("--peer-tls-ca needs a certificate: --peer-tls-cert or --tls-cert")?,
                ca,
                name: self.peer_tls_name.unwrap_or_else(|| DEFAULT_PEER_NAME.to_owned()),
            }),
            None if own.is_none() && self.peer_tls_name.is_none() => None,
            None => return Err("TLS between nodes needs --peer-tls-ca".to_owned()),
        };
        let file = self.admin_password_file.as_deref();
        let names_an_admin = file.is_some()
            || self.admin_user.is_some()
            || std::env::var_os(ADMIN_PASSWORD).is_some();
        security.admin = match self.auth {
            Some(true) => Some(Admin {
                user: self.admin_user.unwrap_or_else(|| "admin".to_owned()),
                password: secret::password(file, "--admin-password-file", ADMIN_PASSWORD)?,
            }),
            None if names_an_admin => {
                return Err("an administrator has no effect without --auth; add it, or say \
                            --auth=false"
                    .to_owned());
            }
            _ => None,
        };
        security.allow_unauthenticated = self.allow_unauthenticated.unwrap_or(false);
        security.max_connections = self.max_connections.unwrap_or(security.max_connections);
        security.max_connections_per_user = self.max_connections_per_user;
        security.idle_timeout = self.idle_timeout.unwrap_or(security.idle_timeout);
        Ok(security)
    }
}
