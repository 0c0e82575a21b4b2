//! Asof's storage: one journal and many segmented logs.
//!
//! A [`Store`] holds a node's [`GroupLog`]s. A change is visible as soon as it is submitted, and
//! its [`Done`] is called once it survives power loss. One [`Worker`] makes the changes of all
//! groups durable together, with one sync of a shared journal.
//!
//! Invariant: a read returns the bytes that were appended or an error, and recovery either finds
//! every durable change or says that it did not, through [`GroupLog::damaged`],
//! [`GroupLog::doubt`] or [`Store::generation`].
//!
//! This crate knows nothing of replication or the network. `docs/disk-format.md` describes the
//! files and the order in which they are written.
//!
//! This crate is implementation, and may change in any release.

mod cache;
mod checkpoint;
mod codec;
mod disk;
mod error;
mod files;
mod group;
mod index;
mod inspect;
mod journal;
mod layout;
mod ledger;
mod live;
mod manifest;
mod options;
mod queue;
mod read;
mod real_disk;
mod record;
mod recovery;
mod repair;
mod replay;
mod scrub;
mod segment;
mod shared;
#[cfg(any(test, feature = "sim"))]
pub mod sim;
mod slots;
mod staging;
mod state;
mod stopped;
mod store;
#[cfg(test)]
mod tests;
mod types;
mod walker;
mod worker;
mod writer;

pub use asof_proto::{GroupId, NodeId, Offset};
pub use disk::{Access, DirEntry, Disk, DiskFile};
pub use error::{OpenError, ReadError};
pub use group::GroupLog;
pub use inspect::{GroupInspection, Inspection, Problem, Severity, inspect};
pub use options::Options;
pub use real_disk::RealDisk;
pub use scrub::Scrubbed;
pub use stopped::Stopped;
pub use store::{Stats, Store};
pub use types::{Body, Done, Entry, LogId, LogIndex, RecordSpan, Term, Vote};
pub use worker::{Worker, WorkerThreads};
