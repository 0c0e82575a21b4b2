//! Kafka transactions that read one topic, write to it, and commit how far they have read.
//!
//! Transactional id N consumes partition N, and writes to any. So transactions read from one
//! another, and each partition's committed transactions must consume it exactly once.
//!
//! Invariant: every record and every offset that is sent belongs to one transaction, and names
//! it. A commit is asked for only if all that the transaction sent was acknowledged.

mod check;
mod clients;
mod producer;
mod readers;
#[cfg(test)]
mod tests;

use serde::{Deserialize, Serialize};

pub(crate) use self::{check::check, clients::Clients};
use crate::history::{Seen, Value};

const TOPIC: &str = "ledger";
const PARTITIONS: u32 = 2;
const GROUP: &str = "bookkeepers";
const WAIT_MS: u32 = 1_000;

/// Names a transaction, or a plain write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Txn(pub u64);

/// The ways to read only what is committed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reader {
    /// Kafka's Fetch, with `read_committed`.
    Kafka,
    /// The same, as part of a transaction.
    Within(Txn),
    /// The native Read.
    Native,
    /// A worker's Take.
    Worker,
}

/// What is asked. Each life of a producer is a process.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Takes this transactional id, which fences whoever had it.
    Init(String),
    /// Sends a batch to a partition, as part of a transaction.
    Send(Txn, u32, Vec<Value>),
    /// Appends a batch to a partition, outside any transaction.
    Append(Txn, u32, Vec<Value>),
    /// Makes it part of a transaction that a partition is consumed from one offset to another.
    Consume(Txn, u32, u64, u64),
    /// Commits a transaction.
    Commit(Txn),
    /// Aborts it.
    Abort(Txn),
    /// Delivers an EndTxn of a transaction that is over, to commit if true.
    LateEnd(Txn, bool),
    /// Reads some of the topic.
    Read(Reader),
    /// Asks for the group's offset in a partition, unless a transaction is about to move it.
    Position(u32),
    /// After healing, asks whether a transaction is open in a partition.
    Stability(u32),
}

/// What a reader was given of one partition.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// The partition.
    pub partition: u32,
    /// Where the read began.
    pub from: u64,
    /// Where it would go on.
    pub next: u64,
    /// In the order received.
    pub records: Vec<Seen>,
}

/// What is answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// The producer's id and epoch.
    Producer(i64, i16),
    /// The batch is at this offset.
    Sent(u64),
    /// It is done.
    Done,
    /// What was read.
    Page(Page),
    /// The group's offset, and the transaction that committed it.
    Position(u64, Option<Txn>),
    /// A transaction is about to move the group's offset.
    Unstable,
    /// The last stable offset, and the end.
    Stability(u64, u64),
}
