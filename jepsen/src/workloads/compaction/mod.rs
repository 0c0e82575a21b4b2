//! Writes and deletions of a few keys in a topic that is compacted all the time, and readers that
//! build its table, beginning on one node and ending on another.
//!
//! Invariant: every record, tombstones included, carries a number that no other has.

mod check;
mod clients;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(crate) use self::{check::check, clients::Clients};

const TOPIC: &str = "table";
const PARTITIONS: u32 = 2;
/// The topic's `delete.retention.ms`.
const TOMBSTONE_MS: u64 = 3_000;

/// A record.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Write {
    /// Its number.
    pub id: u64,
    /// Its key.
    pub key: u32,
    /// Whether it is a tombstone.
    pub deletes: bool,
}

/// What is asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Appends a batch to a partition.
    Put(u32, Vec<Write>),
    /// Reads a partition from its start to its end.
    Scan(u32),
    /// The same after healing, from this node alone.
    FinalScan(u32, u32),
}

/// What is answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// The batch is at this offset.
    Put(u64),
    /// Where the read ended, and its records with their offsets.
    Scanned(u64, Vec<(u64, Write)>),
}
