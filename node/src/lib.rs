//! An Asof node: state machines, one service layer over them, and gRPC, Kafka and HTTP doors.
//!
//! A record's way is a straight line. `grpc` or `kafka` hands it to `service`, which checks it and
//! finds its partition's leader. There, `partition::gate` checks for a quorum, gives it an offset
//! and proposes it. Once it commits, `partition` applies it and wakes the readers.
//!
//! [`Server`] is a node on real disks and sockets. [`Node`] is the same logic on whatever it
//! is given, which is how the simulator runs it.
//!
//! This crate is implementation, and may change in any release.

mod access;
mod audit;
mod call;
mod catalog;
mod compaction;
#[cfg(test)]
mod documented;
mod groups;
mod grpc;
mod http;
mod kafka;
mod metrics;
mod node;
mod partition;
mod relay;
mod schemas;
mod server;
mod service;

pub use access::{Admin, Caller, Identity, Operation, PeerTls, Resource, Security};
pub use asof_raft::{Fault, describe_identity};
pub use call::CallError;
pub use catalog::View;
#[cfg(test)]
use documented::documented;
pub use groups::limits::SESSION_TIMEOUT_MS;
pub use http::http_routes;
pub use node::Node;
pub use partition::stored_batches;
pub use server::{Config, RunError, Server, StartError};
pub use service::{Recovery, Revived};

#[allow(clippy::large_enum_variant)]
mod wire {
    tonic::include_proto!("asof.node");
}
