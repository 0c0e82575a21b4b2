//! What names a decision.

use std::{fmt, str::FromStr};

use crate::v1;

/// The header in which every output names its decision. Anyone can write such a header, so it
/// counts only if that decision lists the record's offset.
pub const DECISION_HEADER: &str = "asof.decision";

/// The topic in which the cluster records every decision.
pub const DECISIONS_TOPIC: &str = "asof.decisions";

/// A decision, written `SHARD.NUMBER`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct DecisionId {
    /// The shard of the group coordinator that holds its group.
    pub shard: u32,
    /// How many decisions that shard had committed before it.
    pub number: u64,
}

impl fmt::Display for DecisionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.shard, self.number)
    }
}

impl FromStr for DecisionId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(shard, number): (&str, &str)| {
            Some(Self { shard: shard.parse().ok()?, number: number.parse().ok()? })
        };
        text.split_once('.').and_then(parse).ok_or("a decision's id is SHARD.NUMBER, such as 3.17")
    }
}

impl From<v1::DecisionId> for DecisionId {
    fn from(v1::DecisionId { shard, number }: v1::DecisionId) -> Self {
        Self { shard, number }
    }
}

impl From<DecisionId> for v1::DecisionId {
    fn from(DecisionId { shard, number }: DecisionId) -> Self {
        Self { shard, number }
    }
}
