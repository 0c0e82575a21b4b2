//! Why a node did not start, or stopped.

use std::{io, path::PathBuf};

use asof_proto::NodeId;
use asof_raft::Fault;

/// Why a node did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// It has peers, and no address to give them.
    #[error("--peers does not name this node, {0}, so it needs --peer-advertise")]
    NotAPeer(NodeId),
    /// A listener could not be opened.
    #[error("cannot listen on {address:?} ({flag}): {cause}")]
    Listen {
        /// The flag that sets the address.
        flag: &'static str,
        /// The address.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A listener would take anyone from beyond this machine.
    #[error(
        "anyone who can reach {address:?} ({flag}) could read, change and delete everything: \
         add {remedy}, or --allow-unauthenticated on a network that you trust"
    )]
    Exposed {
        /// The flag that sets the address.
        flag: &'static str,
        /// The address.
        address: String,
        /// The flag that would protect it.
        remedy: &'static str,
    },
    /// The settings for security do not fit together, or a certificate cannot be used.
    #[error("{0}")]
    Security(String),
    /// The data directory cannot be used.
    #[error("cannot use the data directory {path:?}: {cause}")]
    Data {
        /// The directory.
        path: PathBuf,
        /// What is wrong with it.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

/// Why a node stopped by itself, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// It could not go on.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// A listener failed.
    #[error("a listener failed: {0}")]
    Listener(String),
    /// The store could not be closed.
    #[error("cannot close the data directory: {0}")]
    Close(io::Error),
}
