//! What an operator asks of the cluster, as the requests that say it. No I/O.

use asof_proto::v1;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::IndexedRandom};

/// How long a node may take over one request.
const TIMEOUT_MS: u32 = 2_000;

/// A change of membership or placement.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// Moves every partition to one or three nodes, chosen from this seed.
    Scatter(u64),
    /// Moves every partition to this node alone.
    Gather(u32),
    /// Moves every partition back to where it was created.
    Restore,
    /// Moves every replica off this node.
    Drain(u32),
    /// Lets it have replicas again.
    Undrain(u32),
    /// Takes this drained node out of the cluster.
    Remove(u32),
}

/// One request of an order.
#[derive(Clone, Debug)]
pub enum Request {
    /// To move a partition.
    Move(v1::MovePartitionRequest),
    /// To drain a node, or stop.
    Drain(v1::DrainNodesRequest),
    /// To remove a node.
    Remove(v1::RemoveNodesRequest),
}

impl Order {
    /// Whether the cluster must take it. A harmed one may refuse a move that would cost a quorum.
    pub fn is_due(self, world: &super::World) -> bool {
        world.is_whole() || !matches!(self, Self::Scatter(_))
    }

    /// The requests for a cluster of `nodes`, given each partition's topic, number and first nodes.
    pub fn requests<'a>(
        self,
        nodes: u32,
        partitions: impl Iterator<Item = (&'a str, u32, &'a [u32])>,
    ) -> Vec<Request> {
        let timeout_ms = TIMEOUT_MS;
        let to = |topic: &str, partition, nodes| {
            let topic = topic.to_owned();
            Request::Move(v1::MovePartitionRequest { topic, partition, nodes, timeout_ms })
        };
        match self {
            Self::Scatter(seed) => {
                let (mut dice, all) =
                    (Xoshiro256PlusPlus::seed_from_u64(seed), Vec::from_iter(1..=nodes));
                let scatter = |(topic, partition, _)| {
                    let count = if dice.random_ratio(1, 3) { 1 } else { 3 };
                    to(topic, partition, all.sample(&mut dice, count).copied().collect())
                };
                partitions.map(scatter).collect()
            }
            Self::Gather(node) => {
                partitions.map(|(topic, p, _)| to(topic, p, vec![node])).collect()
            }
            Self::Restore => {
                partitions.map(|(topic, p, first)| to(topic, p, first.to_vec())).collect()
            }
            Self::Drain(node) | Self::Undrain(node) => {
                let (nodes, undo) = (vec![node], self == Self::Undrain(node));
                vec![Request::Drain(v1::DrainNodesRequest { nodes, undo, timeout_ms })]
            }
            Self::Remove(node) => {
                vec![Request::Remove(v1::RemoveNodesRequest { nodes: vec![node], timeout_ms })]
            }
        }
    }
}

/// Fails, saying what is left, while anything moves or has to.
pub fn check_settled(listed: &v1::ListNodesResponse) -> Result<(), String> {
    match (listed.moves.as_slice(), listed.queued) {
        ([], 0) => Ok(()),
        (moves, queued) => Err(format!("{queued} queued, and under way: {moves:?}")),
    }
}
