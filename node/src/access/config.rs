//! How a node is to be secured.

use std::{fmt, path::PathBuf, time::Duration};

use super::{rules::check_user_name, scram::check_password};

/// A node's TLS, authentication and limits on connections. By default there is no TLS and no
/// authentication, and the node listens only on loopback.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Security {
    /// TLS for gRPC, Kafka and HTTP clients.
    pub tls: Option<Identity>,
    /// Mutual TLS between nodes.
    pub peer_tls: Option<PeerTls>,
    /// With an administrator, credentials are required and ACLs are enforced.
    pub admin: Option<Admin>,
    /// Lets a listener that takes anyone have an address beyond loopback.
    pub allow_unauthenticated: bool,
    /// Connections that each listener holds at once.
    pub max_connections: usize,
    /// Connections that one user holds at once, over all of the node's listeners.
    pub max_connections_per_user: Option<usize>,
    /// How long a client's connection may carry nothing.
    pub idle_timeout: Duration,
}

impl Default for Security {
    fn default() -> Self {
        Self {
            tls: None,
            peer_tls: None,
            admin: None,
            allow_unauthenticated: false,
            max_connections: 10_000,
            max_connections_per_user: None,
            idle_timeout: Duration::from_secs(600),
        }
    }
}

impl Security {
    /// Whether the parts fit together, on a node that does or does not take peers.
    pub fn check(&self, takes_peers: bool) -> Result<(), String> {
        let Some(admin) = &self.admin else {
            return match self.max_connections_per_user {
                Some(_) => Err("--max-connections-per-user needs --auth".to_owned()),
                None => Ok(()),
            };
        };
        if self.tls.is_none() {
            return Err("--auth needs --tls-cert and --tls-key, or passwords would cross the \
                        network in the clear; `asof certs` makes certificates"
                .to_owned());
        }
        if takes_peers && self.peer_tls.is_none() {
            return Err("--auth needs --peer-tls-ca, or anyone could pass as a node".to_owned());
        }
        check_user_name(&admin.user).map_err(|refusal| format!("--admin-user: {refusal}"))?;
        check_password(&admin.password).map_err(|refusal| format!("the administrator: {refusal}"))
    }
}

/// A certificate and its private key, in PEM files. They are read again when they change.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The certificate, followed by any intermediates.
    pub cert: PathBuf,
    /// The key.
    pub key: PathBuf,
}

/// What makes a node known to the others, and them to it.
#[derive(Clone, Debug)]
pub struct PeerTls {
    /// This node's certificate.
    pub identity: Identity,
    /// The authorities that sign nodes' certificates, in a PEM file.
    pub ca: PathBuf,
    /// The DNS name that every node's certificate has, and nobody else's.
    pub name: String,
}

/// The user that may do everything. It is not stored in the cluster.
#[derive(Clone)]
pub struct Admin {
    /// Its name.
    pub user: String,
    /// Its password.
    pub password: String,
}

impl fmt::Debug for Admin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Admin").field("user", &self.user).finish_non_exhaustive()
    }
}
