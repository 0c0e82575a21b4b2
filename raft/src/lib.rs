//! Many Raft groups on one node. The only crate that names openraft.
//!
//! openraft replicates and counts votes. Everything that it would do by a timer in
//! each group is done here once for each pair of nodes, so an idle group costs nothing:
//!
//! - `peer` keeps two links to every other node, and learns over them who is up and
//!   which groups each node claims to lead.
//! - `replica` starts an election when a majority has no such claim, checks for a quorum
//!   on request, mends damage from peers, and changes the members as `plan` decides.
//! - `adapter` fits the store, the links and a [`Machine`] to openraft's traits.
//!
//! Safety never rests on a clock: timeouts only decide when something is tried.
//!
//! This crate is implementation, and may change in any release.

mod adapter;
mod env;
mod guards;
mod host;
mod identity;
mod members;
mod peer;
mod plan;
mod recovery;
mod replica;
mod roster;
mod scrub;
mod types;
mod wire;

#[cfg(test)]
mod tests;

pub use adapter::machine::Machine;
pub use env::{Bug, Env, Pipe, blocking};
pub use host::{Application, Fault, Host, HostConfig};
pub use identity::{Founding, IdentityError, describe_identity, is_removed};
pub use members::{Members, ReplicaId};
pub use peer::{Lane, LinkDown, PeerInfo, grpc};
pub use plan::Goal;
pub use recovery::{Placed, Recovery, Revival, era, floor_anew, replay};
pub use replica::{Health, NoQuorum, Proposal, Replica, Unreadable};
pub use roster::{Contact, LEVEL, PeerAddress, Roster};
pub use scrub::ScrubProgress;
pub use types::{Command, is_command};
pub use wire::Frame;
