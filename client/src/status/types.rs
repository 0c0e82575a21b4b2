//! The state of a cluster, as the API shows it. Plain data, with no I/O.

use std::fmt;

use asof_proto::{NodeId, Offset, v1};

/// The cluster as one node sees it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The cluster's identity. `None` until it has formed.
    pub cluster: Option<String>,
    /// The node that answered.
    pub node: NodeId,
    /// Every node.
    pub nodes: Vec<NodeStatus>,
    /// The group that says which topics exist.
    pub metadata: PartitionStatus,
    /// Those that are frozen or have a replica that is not current.
    pub partitions: Vec<PartitionStatus>,
    /// How many topics there are.
    pub topic_count: u32,
    /// How many partitions they have together.
    pub partition_count: u32,
    /// All nodes are up, nothing is frozen, and every replica is current.
    pub healthy: bool,
    /// The partitions that have records which are not yet known to be in their audit trail.
    pub audit_lags: Vec<AuditLag>,
}

/// How far a partition's audit trail is behind it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct AuditLag {
    /// The topic's name.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// How many of its records are waiting.
    pub records: u64,
}

/// One node.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its `--id`.
    pub id: NodeId,
    /// `HOST:PORT` for clients, if the node that answered has met it.
    pub address: Option<String>,
    /// Whether it is in contact.
    pub up: bool,
    /// How many replicas it holds.
    pub replicas: u32,
    /// How many of them lead.
    pub leads: u32,
    /// File and directory syncs since it started.
    pub syncs: u64,
    /// Entries mended from peers since it started.
    pub repaired: u64,
    /// What its journal holds that no checkpoint has covered yet.
    pub journal_bytes: u64,
}

/// One partition, or the metadata group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionStatus {
    /// The topic's name. Empty for the metadata group.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// `None` if it is frozen.
    pub leader: Option<NodeId>,
    /// Its replicas.
    pub replicas: Vec<ReplicaStatus>,
}

/// One copy of a partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ReplicaStatus {
    /// The node that holds it.
    pub node: NodeId,
    /// How it is doing.
    pub state: ReplicaState,
    /// The end that it knows to be committed.
    pub end: Offset,
}

/// How a replica is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ReplicaState {
    /// Caught up and voting.
    Current,
    /// Starting, or voting but behind.
    Behind,
    /// A new incarnation, which does not vote until it has the whole history.
    Rejoining,
    /// Fetching damaged or doubtful entries from its peers.
    Repairing,
    /// Damaged, and no reachable peer has an intact copy.
    Damaged,
    /// Its node is out of contact.
    Down,
    /// A state that this client does not know.
    Other,
}

/// One lower-case word.
impl fmt::Display for ReplicaState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Current => "current",
            Self::Behind => "behind",
            Self::Rejoining => "rejoining",
            Self::Repairing => "repairing",
            Self::Damaged => "damaged",
            Self::Down => "down",
            Self::Other => "other",
        })
    }
}

/// How far one node has got with checking its files.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeVerification {
    /// The node.
    pub node: NodeId,
    /// How much it has read.
    pub checked_bytes: u64,
    /// How many entries it has mended.
    pub repaired: u64,
    /// A line for each replica that is still damaged, or for a node that could not be checked.
    pub problems: Vec<String>,
    /// Whether it has finished.
    pub done: bool,
}

impl ClusterStatus {
    pub(super) fn from_wire(status: v1::StatusResponse) -> Self {
        let lag =
            |v1::AuditLag { topic, partition, records }| AuditLag { topic, partition, records };
        Self {
            cluster: Some(status.cluster).filter(|cluster| !cluster.is_empty()),
            node: NodeId(status.node),
            nodes: status.nodes.into_iter().map(NodeStatus::from_wire).collect(),
            metadata: PartitionStatus::from_wire(status.metadata.unwrap_or_default()),
            partitions: status.partitions.into_iter().map(PartitionStatus::from_wire).collect(),
            topic_count: status.topic_count,
            partition_count: status.partition_count,
            healthy: status.healthy,
            audit_lags: status.audit_lags.into_iter().map(lag).collect(),
        }
    }
}

impl NodeStatus {
    fn from_wire(status: v1::NodeStatus) -> Self {
        let node = status.node.unwrap_or_default();
        Self {
            id: NodeId(node.id),
            address: Some(node.address).filter(|address| !address.is_empty()),
            up: node.up,
            replicas: status.replicas,
            leads: status.leads,
            syncs: status.syncs,
            repaired: status.repaired,
            journal_bytes: status.journal_bytes,
        }
    }
}

impl PartitionStatus {
    /// Whether it has no leader with a quorum.
    pub fn is_frozen(&self) -> bool {
        self.leader.is_none()
    }

    fn from_wire(status: v1::PartitionStatus) -> Self {
        Self {
            topic: status.topic,
            partition: status.partition,
            leader: status.leader.map(NodeId),
            replicas: status.replicas.iter().map(ReplicaStatus::from_wire).collect(),
        }
    }
}

impl ReplicaStatus {
    fn from_wire(status: &v1::ReplicaStatus) -> Self {
        let state = match status.state() {
            v1::ReplicaState::Current => ReplicaState::Current,
            v1::ReplicaState::Behind => ReplicaState::Behind,
            v1::ReplicaState::Rejoining => ReplicaState::Rejoining,
            v1::ReplicaState::Repairing => ReplicaState::Repairing,
            v1::ReplicaState::Damaged => ReplicaState::Damaged,
            v1::ReplicaState::Down => ReplicaState::Down,
            v1::ReplicaState::Unspecified => ReplicaState::Other,
        };
        Self { node: NodeId(status.node), state, end: Offset(status.end) }
    }
}

impl NodeVerification {
    pub(super) fn from_wire(report: v1::NodeVerification) -> Self {
        let v1::NodeVerification { node, checked_bytes, repaired, problems, done } = report;
        Self { node: NodeId(node), checked_bytes, repaired, problems, done }
    }
}
