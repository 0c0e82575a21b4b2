//! The consumer group coordinator.
//!
//! Groups are spread over a fixed number of shards. Each shard is a Raft group of its own, so
//! commits never pass through the metadata group, and its leader coordinates its groups.
//!
//! - `group` is one group's membership by the classic protocol, `consumers` by the consumer
//!   protocol, and `protocol` by either. `coordinator` is all the groups of a shard with their
//!   pointers. All are pure: time is an argument, and they return what to do.
//! - `transactions` coordinates Kafka's transactions on the same shards.
//! - `ledger` is what the shard replicates.
//! - `leases` says which worker has which partition, `docket` holds their decisions until they are
//!   delivered, and `outputs` hands those to the relay.
//! - `shard` is the task that connects them: check the quorum, decide, replicate, answer.
//!
//! Invariant: no answer leaves a shard before everything it reflects is committed.

mod consumers;
mod coordinator;
mod docket;
mod group;
mod leases;
mod ledger;
pub(crate) mod limits;
mod outputs;
mod protocol;
mod shard;
#[cfg(test)]
mod tests;
mod transactions;

use asof_proto::TopicId;

pub(crate) use self::{coordinator::non_empty, shard::Shard};

pub(crate) use self::transactions::{Described, MarkerOrder, Transactor};

/// The internal topic whose partitions are the shards.
pub(crate) const TOPIC: TopicId = crate::catalog::GROUPS_TOPIC_ID;
/// Its name in status reports. Users' topics cannot have parentheses.
pub(crate) const TOPIC_NAME: &str = "(groups)";
pub(crate) const SHARDS: u32 = 6;

/// The shard that holds a group. Stored state depends on it, so it can never change.
pub(crate) fn shard_of(group: &str) -> u32 {
    const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const FNV_PRIME: u64 = 0x0100_0000_01b3;
    let step = |hash: u64, byte: u8| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME);
    let hash = group.bytes().fold(FNV_BASIS, step);
    ((hash ^ (hash >> 32)) % u64::from(SHARDS)) as u32
}

/// Names a request whose answer may come later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Caller(u64);
