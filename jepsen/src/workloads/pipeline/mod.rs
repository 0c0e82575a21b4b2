//! A pipeline of three stages, with several workers a stage, and its lineage and cuts.
//!
//! Stage N decides on topic N and emits to topic N + 1. What it gives up on is copied to the
//! last topic.
//!
//! Invariant: every decision that is proposed has outputs with values of its own, and is the
//! only one with its lease and window. So the topics and the lineage both say which committed.

mod check;
mod clients;
mod survey;
#[cfg(test)]
mod tests;
mod wire;
mod worker;

use std::fmt;

use serde::{Deserialize, Serialize};

pub(crate) use self::{check::check, clients::Clients};
use crate::history::{Seen, Value};

/// Each topic's name and number of partitions.
const TOPICS: [(&str, u32); 4] = [("raw", 2), ("parsed", 2), ("priced", 2), ("booked", 1)];
const STAGES: usize = 3;
const DEAD_LETTERS: Lane = Lane(STAGES, 0);

/// A topic, by its place in the pipeline, and one of its partitions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Lane(pub usize, pub u32);

impl Lane {
    fn of(topic: usize) -> impl Iterator<Item = Self> {
        (0..TOPICS[topic].1).map(move |partition| Self(topic, partition))
    }

    fn topic(self) -> &'static str {
        TOPICS.get(self.0).map_or("another topic", |(name, _)| name)
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.topic(), self.1)
    }
}

/// Consecutive offsets.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Span {
    /// Where.
    pub lane: Lane,
    /// The first.
    pub start: u64,
    /// Exclusive.
    pub end: u64,
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}..{}", self.lane, self.start, self.end)
    }
}

/// A decision's shard and number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Id(pub u32, pub u64);

/// A decision, as its worker proposed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Proposal {
    /// Its inputs.
    pub window: Span,
    /// The lease that it was sent under.
    pub lease: u64,
    /// What else it relied on.
    pub reads: Vec<Span>,
    /// In order.
    pub outputs: Vec<(Lane, Value)>,
    /// The worker gave up, and the outputs are the window's own records.
    pub gave_up: bool,
}

/// A decision, as the lineage tells it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recorded {
    /// Its name.
    pub id: Id,
    /// Its inputs.
    pub window: Span,
    /// The lease that it was sent under.
    pub lease: u64,
    /// What else it relied on.
    pub reads: Vec<Span>,
    /// Those that have been delivered, by lane.
    pub outputs: Vec<Span>,
    /// The worker gave up.
    pub gave_up: bool,
}

/// What is asked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Appends a batch to the first topic.
    Feed(Lane, Vec<Value>),
    /// Leases a window for this stage.
    Take(usize),
    /// Proposes a decision, perhaps more than once.
    Decide(Proposal),
    /// Asks which decision wrote the record at this offset.
    Why(Lane, u64),
    /// Makes the cut with this name.
    Cut(String),
    /// Asks what that cut holds.
    DescribeCut(String),
    /// Reads one lane of that cut, from this offset on.
    ReadCut(String, Lane, u64),
    /// Reads everything, once the pipeline has drained.
    Survey,
}

/// What is answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Reply {
    /// The batch is at this offset.
    Fed(u64),
    /// A window, its lease and its records.
    Window(Span, u64, Vec<Seen>),
    /// There was no window to take.
    Nothing,
    /// The decision is committed.
    Decided(Id),
    /// The decision that wrote the record, unless a producer did.
    Because(Option<Recorded>),
    /// What the cut holds.
    Cut(Vec<Span>),
    /// What was read of it.
    Records(Vec<Seen>),
    /// Everything.
    Survey(Survey),
}

/// The pipeline at rest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Survey {
    /// Every lane, whole.
    pub logs: Vec<(Lane, Vec<Seen>)>,
    /// How far each lane has been decided on.
    pub pointers: Vec<(Lane, u64)>,
    /// Every stage's decisions.
    pub decisions: Vec<Recorded>,
    /// Which decision wrote each record, unless a producer did.
    pub origins: Vec<(Span, Option<Id>)>,
}
