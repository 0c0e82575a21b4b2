//! Who a node is, and how a cluster forms. No I/O.
//!
//! A cluster forms once: when the node with the lowest id has met all the others and none
//! has belonged to a cluster. The founding record names their incarnations, which were
//! durable before they were told. Any other incarnation is a newcomer, even under an old id.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::NodeId;
use prost::Message;

use crate::{LEVEL, ReplicaId, wire};

/// The record of a cluster's forming.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Founding {
    /// Random, to tell this cluster from every other.
    pub cluster: u64,
    /// In order of node id.
    pub founders: Vec<ReplicaId>,
    /// What all of them understood.
    pub level: u32,
}

impl Founding {
    pub(crate) fn nodes(&self) -> BTreeSet<NodeId> {
        self.founders.iter().map(|founder| founder.node).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    pub replica: ReplicaId,
    pub generation: u64,
    pub founding: Option<Founding>,
    pub veteran: bool,
    pub level: u32,
    pub removed: bool,
    pub given_up: BTreeSet<ReplicaId>,
    pub raised_level: u32,
}

/// A data directory that this node must not use.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum IdentityError {
    /// It was made under another `--id`.
    #[error("it belongs to node {0}; start it with --id {0}, or use another directory")]
    OtherNode(NodeId),
    /// It was made under other `--peers`.
    #[error(
        "it belongs to another cluster, of nodes {}, but --peers names {}; \
         start it with that cluster's --peers, or use another directory",
        list(.founded), list(.configured)
    )]
    OtherNodes {
        /// The nodes of the directory's cluster.
        founded: BTreeSet<NodeId>,
        /// The nodes that were named.
        configured: BTreeSet<NodeId>,
    },
    /// Its cluster has reached this level, which only a later release understands.
    #[error(
        "its cluster has reached level {0}, and this release understands up to {LEVEL}; \
         run the release that wrote it, or a later one"
    )]
    NewerLevel(u32),
    /// The identity could not be read or saved.
    #[error("its identity cannot be read or saved: {0}")]
    Io(#[from] std::io::Error),
}

pub(crate) fn list(nodes: &BTreeSet<NodeId>) -> String {
    nodes.iter().map(NodeId::to_string).collect::<Vec<_>>().join(",")
}

impl Identity {
    pub(crate) fn new(replica: ReplicaId, generation: u64) -> Self {
        let (founding, given_up) = (None, BTreeSet::new());
        Self {
            replica,
            generation,
            founding,
            veteran: false,
            level: LEVEL,
            removed: false,
            given_up,
            raised_level: 0,
        }
    }

    pub(crate) fn cluster(&self) -> Option<u64> {
        self.founding.as_ref().map(|founding| founding.cluster)
    }

    /// What every node of the cluster is known to understand.
    pub(crate) fn cluster_level(&self) -> u32 {
        self.founding.as_ref().map_or(0, |founding| founding.level).max(self.raised_level)
    }

    /// Refuses data that may have fields which this release would drop without noticing.
    pub(crate) fn check_level(&self) -> Result<(), IdentityError> {
        let level = self.cluster_level();
        if level > LEVEL { Err(IdentityError::NewerLevel(level)) } else { Ok(()) }
    }

    pub(crate) fn decode(state: &[u8]) -> std::io::Result<Option<Self>> {
        Ok((!state.is_empty()).then(|| wire::Identity::decode(state)).transpose()?.map(Self::from))
    }

    /// Checks a stored identity against how the node was started. A node that `joins` finds
    /// its peers whoever they now are.
    pub(crate) fn check(
        &self,
        node: NodeId,
        nodes: &BTreeSet<NodeId>,
        joins: bool,
    ) -> Result<(), IdentityError> {
        self.check_level()?;
        if self.replica.node != node {
            return Err(IdentityError::OtherNode(self.replica.node));
        }
        match self.founding.as_ref().map(Founding::nodes) {
            Some(founded) if !joins && founded != *nodes => {
                Err(IdentityError::OtherNodes { founded, configured: nodes.clone() })
            }
            _ => Ok(()),
        }
    }

    /// The founding that a node without one should record, given the peers it has `met`. A cluster
    /// that it was `called_by` is joined only in place of a new one: a call may be misdirected.
    pub(crate) fn form(
        &self,
        nodes: &BTreeSet<NodeId>,
        met: &BTreeMap<NodeId, Self>,
        called_by: Option<Founding>,
        new_cluster: impl FnOnce() -> Option<u64>,
    ) -> Option<Founding> {
        let mut known = met.values().filter_map(|peer| peer.founding.as_ref());
        if let Some(first) = known.next() {
            // Peers that disagree sort it out first: the odd one stops.
            return known.all(|other| other == first).then(|| first.clone());
        }
        let everyone = || met.values().chain([self]).filter(|it| nodes.contains(&it.replica.node));
        if everyone().count() < nodes.len() || !nodes.contains(&self.replica.node) {
            return None;
        } else if called_by.is_some() {
            return called_by;
        } else if nodes.first() != Some(&self.replica.node) || everyone().any(|it| it.veteran) {
            return None;
        }
        let founders: BTreeSet<ReplicaId> = everyone().map(|node| node.replica).collect();
        let level = everyone().map(|node| node.level).min().unwrap_or(0);
        Some(Founding { cluster: new_cluster()?, founders: founders.into_iter().collect(), level })
    }

    /// The cluster that most of `nodes` belong to, if this node belongs to another.
    pub(crate) fn outvoted_by(&self, nodes: usize, met: &BTreeMap<NodeId, Self>) -> Option<u64> {
        let own = self.cluster()?;
        let others = || met.values().filter_map(Self::cluster).filter(|&cluster| cluster != own);
        others().find(|&cluster| others().filter(|&other| other == cluster).count() * 2 > nodes)
    }
}

/// A store's node state in words, if it holds an identity.
pub fn describe_identity(node_state: &[u8]) -> Option<String> {
    let identity = Identity::decode(node_state).ok()??;
    let ReplicaId { node, incarnation } = identity.replica;
    let cluster = match &identity.founding {
        Some(founding) => {
            format!("cluster {:016x} of nodes {}", founding.cluster, list(&founding.nodes()))
        }
        None => "no cluster yet".to_owned(),
    };
    let removed = if identity.removed { ", removed" } else { "" };
    Some(format!("node {node}, incarnation {incarnation:016x}, {cluster}{removed}"))
}

/// Whether a store's node state is that of a node that its cluster has removed.
pub fn is_removed(node_state: &[u8]) -> bool {
    Identity::decode(node_state).is_ok_and(|identity| identity.is_some_and(|it| it.removed))
}

impl From<wire::Identity> for Identity {
    fn from(identity: wire::Identity) -> Self {
        Self {
            replica: identity.replica.unwrap_or_default().into(),
            generation: identity.generation,
            founding: identity.founding.map(|founding| Founding {
                cluster: founding.cluster,
                founders: founding.founders.into_iter().map(Into::into).collect(),
                level: founding.level,
            }),
            veteran: identity.veteran,
            level: identity.level,
            removed: identity.removed,
            given_up: identity.given_up.into_iter().map(Into::into).collect(),
            raised_level: identity.raised_level,
        }
    }
}

impl From<&Identity> for wire::Identity {
    fn from(identity: &Identity) -> Self {
        Self {
            replica: Some(identity.replica.into()),
            generation: identity.generation,
            founding: identity.founding.as_ref().map(|founding| wire::Founding {
                cluster: founding.cluster,
                founders: founding.founders.iter().copied().map(Into::into).collect(),
                level: founding.level,
            }),
            veteran: identity.veteran,
            level: identity.level,
            removed: identity.removed,
            given_up: identity.given_up.iter().copied().map(Into::into).collect(),
            raised_level: identity.raised_level,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn empty(node: u32) -> Identity {
        let replica = ReplicaId { node: NodeId(node), incarnation: u64::from(node) * 10 };
        Identity::new(replica, 0)
    }

    fn member(node: u32, cluster: u64) -> Identity {
        let founders = (1..=3).map(|node| empty(node).replica).collect();
        Identity { founding: Some(Founding { cluster, founders, level: LEVEL }), ..empty(node) }
    }

    fn met(peers: &[Identity]) -> BTreeMap<NodeId, Identity> {
        peers.iter().map(|peer| (peer.replica.node, peer.clone())).collect()
    }

    fn form(me: &Identity, peers: &[Identity]) -> Option<Founding> {
        me.form(&(1..=3).map(NodeId).collect(), &met(peers), None, || Some(7))
    }

    #[test]
    fn only_the_lowest_node_founds_and_only_having_met_everyone() {
        assert_eq!(form(&empty(1), &[empty(2), empty(3)]), member(1, 7).founding);
        assert_eq!(form(&empty(1), &[empty(2)]), None);
        assert_eq!(form(&empty(2), &[empty(1), empty(3)]), None);
    }

    #[test]
    fn a_cluster_is_founded_at_the_level_of_its_oldest_release() {
        let old = Identity { level: 0, ..empty(3) };
        assert_eq!(form(&empty(1), &[empty(2), old]).unwrap().level, 0);
    }

    #[test]
    fn a_directory_of_a_cluster_founded_by_a_later_release_is_refused() {
        let mut later = member(1, 7);
        let nodes = (1..=3).map(NodeId).collect();
        later.check(NodeId(1), &nodes, false).unwrap();
        later.founding.as_mut().unwrap().level += 1;
        let refusal = later.check(NodeId(1), &nodes, false).unwrap_err();
        assert!(matches!(refusal, IdentityError::NewerLevel(level) if level == LEVEL + 1));
    }

    #[test]
    fn a_node_that_joins_does_not_stand_in_for_a_founder() {
        assert_eq!(form(&empty(1), &[empty(2), empty(4)]), None);
        assert_eq!(form(&empty(4), &[empty(1), empty(2), empty(3)]), None);
    }

    #[test]
    fn an_empty_node_joins_the_cluster_that_exists() {
        assert_eq!(form(&empty(1), &[empty(2), member(3, 9)]), member(1, 9).founding);
        assert_eq!(form(&empty(1), &[member(2, 8), member(3, 9)]), None);
    }

    #[test]
    fn a_caller_s_cluster_is_joined_only_in_place_of_a_new_one() {
        let (nodes, existing) = ((1..=3).map(NodeId).collect(), member(4, 9).founding);
        let form = |peers| empty(1).form(&nodes, &met(peers), existing.clone(), || Some(7));
        let [all, some, other] =
            [[empty(2), empty(3)], [empty(2), empty(5)], [empty(2), member(3, 8)]];
        assert_eq!(form(&all), existing);
        assert_eq!(form(&some), None);
        assert_eq!(form(&other), member(3, 8).founding);
        assert_eq!(empty(1).form(&nodes, &met(&all), None, || None), None, "it is still listening");
    }

    #[test]
    fn a_node_that_lost_its_cluster_prevents_a_new_one() {
        assert_eq!(form(&empty(1), &[empty(2), Identity { veteran: true, ..empty(3) }]), None);
    }

    #[test]
    fn only_the_odd_one_out_is_outvoted() {
        assert_eq!(member(1, 8).outvoted_by(3, &met(&[member(2, 9), member(3, 9)])), Some(9));
        assert_eq!(member(2, 9).outvoted_by(3, &met(&[member(1, 8), member(3, 9)])), None);
    }
}
