//! The cluster's nodes, and moving replicas between them. Invariant: every request here is safe
//! to send twice, and returns once it is recorded, not once the replicas have moved.

use std::collections::BTreeMap;

use asof_proto::v1;

use crate::{Client, Error, NodeId, Offset};

/// Whether a node may be given replicas.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NodeState {
    /// It may.
    Active,
    /// Its replicas are being moved away.
    Draining,
    /// It holds nothing, and can be removed.
    Drained,
}

/// A node, and what it holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeInfo {
    /// Its id.
    pub id: NodeId,
    /// Whether it may be given replicas.
    pub state: NodeState,
    /// Whether the node that answered reaches it.
    pub up: bool,
    /// Where it takes clients, if that is known.
    pub address: Option<String>,
    /// Where it takes its peers, if that is known.
    pub peer_address: Option<String>,
    /// Its `--rack`.
    pub rack: Option<String>,
    /// What its release understands, if it is up.
    pub level: Option<u32>,
    /// Its replicas, those on their way in or out included.
    pub replicas: u32,
    /// How many of them lead.
    pub leads: u32,
    /// How many of them are on their way in or out.
    pub moving: u32,
    /// Whether it votes in the metadata group.
    pub votes: bool,
}

/// A partition on its way to other nodes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Move {
    /// Empty for the metadata group.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// The nodes that held it.
    pub from: Vec<NodeId>,
    /// The nodes that will, the preferred leader first.
    pub to: Vec<NodeId>,
    /// The partition's end.
    pub end: Offset,
    /// How far every newcomer has it.
    pub copied: Offset,
    /// What it waits for, if it cannot go on by itself.
    pub obstacle: Option<String>,
}

/// The nodes and the moves between them, as one node knows them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Layout {
    /// In order of id.
    pub nodes: Vec<NodeInfo>,
    /// The moves under way.
    pub moves: Vec<Move>,
    /// Partitions that have to move, and have not begun to.
    pub queued: u32,
    /// What every node is known to understand.
    pub level: u32,
    /// Whether replicas and leaders are moved to even out the nodes.
    pub balancing: bool,
    /// The most that one node sends to replicas that are moving in. 0: no limit.
    pub move_bytes_per_second: u64,
}

/// What can be done about a topic's frozen partitions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Refounding {
    /// Those of which no copy is left.
    pub lost: Vec<u32>,
    /// The others, and why a copy of each may be left.
    pub kept: BTreeMap<u32, String>,
}

fn stated(text: String) -> Option<String> {
    Some(text).filter(|text| !text.is_empty())
}

fn ids(nodes: &[NodeId]) -> Vec<u32> {
    nodes.iter().map(|node| node.0).collect()
}

impl Layout {
    fn from_wire(listed: v1::ListNodesResponse) -> Self {
        let node = |node: v1::NodeInfo| NodeInfo {
            id: NodeId(node.id),
            state: match node.state() {
                v1::NodeState::Draining => NodeState::Draining,
                v1::NodeState::Drained => NodeState::Drained,
                _ => NodeState::Active,
            },
            up: node.up,
            address: stated(node.address),
            peer_address: stated(node.peer_address),
            rack: stated(node.rack),
            level: node.level,
            replicas: node.replicas,
            leads: node.leads,
            moving: node.moving,
            votes: node.votes,
        };
        let moving = |it: v1::Move| Move {
            topic: it.topic,
            partition: it.partition,
            from: it.from.into_iter().map(NodeId).collect(),
            to: it.to.into_iter().map(NodeId).collect(),
            end: Offset(it.end),
            copied: Offset(it.copied),
            obstacle: stated(it.obstacle),
        };
        Self {
            nodes: listed.nodes.into_iter().map(node).collect(),
            moves: listed.moves.into_iter().map(moving).collect(),
            queued: listed.queued,
            level: listed.level,
            balancing: listed.balancing,
            move_bytes_per_second: listed.move_bytes_per_second,
        }
    }
}

impl Client {
    /// The nodes, and the moves under way. Works without a quorum.
    pub async fn layout(&self) -> Result<Layout, Error> {
        let listed = self.ask(self.plan(), |connection, _| async move {
            connection.nodes().list_nodes(v1::ListNodesRequest {}).await
        });
        Ok(Layout::from_wire(listed.await?.0.into_inner()))
    }

    /// Starts moving every replica off `nodes`, or with `draining` false, lets them have replicas
    /// again. Refused if too few nodes would be left.
    pub async fn set_draining(&self, nodes: &[NodeId], draining: bool) -> Result<(), Error> {
        let changed = self.change(|connection, timeout_ms| async move {
            let request = v1::DrainNodesRequest { nodes: ids(nodes), undo: !draining, timeout_ms };
            connection.nodes().drain_nodes(request).await
        });
        changed.await.map(drop)
    }

    /// Takes drained nodes out of the cluster, whether they are up or down.
    pub async fn remove_nodes(&self, nodes: &[NodeId]) -> Result<(), Error> {
        let changed = self.change(|connection, timeout_ms| async move {
            let request = v1::RemoveNodesRequest { nodes: ids(nodes), timeout_ms };
            connection.nodes().remove_nodes(request).await
        });
        changed.await.map(drop)
    }

    /// Starts moving a partition to `nodes`, the preferred leader first, and keeps balancing away
    /// from it. With no nodes, calls off its move and leaves it to balancing again.
    pub async fn move_partition(
        &self,
        topic: &str,
        partition: u32,
        nodes: &[NodeId],
    ) -> Result<(), Error> {
        let changed = self.change(|connection, timeout_ms| async move {
            let (topic, nodes) = (topic.to_owned(), ids(nodes));
            let request = v1::MovePartitionRequest { topic, partition, nodes, timeout_ms };
            connection.nodes().move_partition(request).await
        });
        changed.await.map(drop)
    }

    /// Starts giving every partition of a topic 1, 3 or 5 replicas.
    pub async fn set_replicas(&self, topic: &str, replicas: u32) -> Result<(), Error> {
        let changed = self.change(|connection, timeout_ms| async move {
            let request = v1::SetReplicasRequest { topic: topic.to_owned(), replicas, timeout_ms };
            connection.nodes().set_replicas(request).await
        });
        changed.await.map(drop)
    }

    /// Finds which of `partitions`, or with none named of all a topic's, have no copy left.
    /// The name `(groups)` stands for the groups' coordinator.
    pub async fn plan_refounding(
        &self,
        topic: &str,
        partitions: &[u32],
    ) -> Result<Refounding, Error> {
        self.ask_refound(topic, partitions, true).await
    }

    /// Begins those again, empty. Everything that they held is given up for good.
    pub async fn refound(&self, topic: &str, partitions: &[u32]) -> Result<Refounding, Error> {
        self.ask_refound(topic, partitions, false).await
    }

    async fn ask_refound(
        &self,
        topic: &str,
        partitions: &[u32],
        validate_only: bool,
    ) -> Result<Refounding, Error> {
        let answer = self.change(|connection, timeout_ms| async move {
            let (topic, partitions) = (topic.to_owned(), partitions.to_vec());
            let request = v1::RefoundRequest { topic, partitions, validate_only, timeout_ms };
            connection.nodes().refound(request).await
        });
        let v1::RefoundResponse { refounded, kept } = answer.await?.into_inner();
        Ok(Refounding { lost: refounded, kept })
    }

    /// Changes [`Layout::balancing`], [`Layout::move_bytes_per_second`], or both.
    pub async fn set_balancing(
        &self,
        automatic: Option<bool>,
        move_bytes_per_second: Option<u64>,
    ) -> Result<(), Error> {
        let changed = self.change(|connection, timeout_ms| async move {
            let request = v1::SetBalancingRequest { automatic, move_bytes_per_second, timeout_ms };
            connection.nodes().set_balancing(request).await
        });
        changed.await.map(drop)
    }
}
