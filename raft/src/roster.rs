//! Which nodes this one talks to, and where it finds them. No I/O.
//!
//! Invariant: an incarnation that has been fenced stays fenced, and the level never falls, so
//! a roster that is out of date refuses nobody whom the current one would accept.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::NodeId;

use crate::ReplicaId;

/// What this release understands. A release that adds a kind of entry, or a request that an
/// older node must not be sent, raises it.
pub const LEVEL: u32 = 2;

/// Where a node says that it takes its peers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PeerAddress {
    /// HOST:PORT, or nothing if it has no peer listener.
    pub text: String,
    /// It was given as the address for all to use, and so comes before a node's own `--peers`.
    pub overrides: bool,
}

/// How a node and its peers find each other before any roster is known.
#[derive(Clone, Debug, Default)]
pub struct Contact {
    /// This node's address.
    pub own: PeerAddress,
    /// The addresses in `--peers`.
    pub peers: BTreeMap<NodeId, String>,
    /// The addresses of nodes whose cluster this one is to join, whatever their ids.
    pub seeds: Vec<String>,
    /// The rack or zone that this node is in, if it was told.
    pub rack: String,
}

/// The cluster's nodes, as the layer above has them on record.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Roster {
    /// Every node.
    pub nodes: BTreeMap<NodeId, PeerAddress>,
    /// Incarnations that have been removed, and may never connect again.
    pub fenced: BTreeSet<ReplicaId>,
    /// What every node must understand.
    pub level: u32,
}

pub(crate) struct Directory {
    configured: BTreeMap<NodeId, String>,
    /// The latest word on each node, whether its own or the roster's.
    learned: BTreeMap<NodeId, PeerAddress>,
    pub roster: Roster,
}

impl Directory {
    pub(crate) fn new(configured: BTreeMap<NodeId, String>, roster: Roster) -> Self {
        Self { configured, learned: BTreeMap::new(), roster }
    }

    pub(crate) fn is_listed(&self, node: NodeId) -> bool {
        self.roster.nodes.contains_key(&node)
    }

    pub(crate) fn address(&self, node: NodeId) -> &str {
        match (self.learned.get(&node), self.configured.get(&node)) {
            (Some(learned), configured) if learned.overrides || configured.is_none() => {
                &learned.text
            }
            (_, configured) => configured.map_or("", String::as_str),
        }
    }

    pub(crate) fn learn(&mut self, node: NodeId, address: PeerAddress) {
        if !address.text.is_empty() {
            self.learned.insert(node, address);
        }
    }

    pub(crate) fn forget(&mut self, node: NodeId) {
        self.learned.remove(&node);
    }

    /// Whether anything has changed.
    pub(crate) fn set_roster(&mut self, mut roster: Roster) -> bool {
        for (&node, address) in &roster.nodes {
            if self.roster.nodes.get(&node) != Some(address) {
                self.learn(node, address.clone());
            }
        }
        roster.fenced.extend(&self.roster.fenced);
        roster.level = roster.level.max(self.roster.level);
        std::mem::replace(&mut self.roster, roster) != self.roster
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn address(text: &str, overrides: bool) -> PeerAddress {
        PeerAddress { text: text.to_owned(), overrides }
    }

    #[test]
    fn only_an_advertised_address_comes_before_the_configured_one() {
        let mut directory = Directory::new([(NodeId(1), "proxy:1".into())].into(), <_>::default());
        directory.learn(NodeId(1), address("own:1", false));
        directory.learn(NodeId(4), address("own:4", false));
        assert_eq!([1, 4, 5].map(|id| directory.address(NodeId(id))), ["proxy:1", "own:4", ""]);
        directory.learn(NodeId(1), address("moved:1", true));
        assert_eq!(directory.address(NodeId(1)), "moved:1");
    }

    #[test]
    fn an_old_roster_undoes_no_fence_and_no_newer_address() {
        let gone = ReplicaId { node: NodeId(2), incarnation: 7 };
        let old = Roster { nodes: [(NodeId(4), address("a:4", true))].into(), ..<_>::default() };
        let mut directory = Directory::new(BTreeMap::new(), Roster::default());
        assert!(directory.set_roster(Roster { fenced: [gone].into(), level: 1, ..old.clone() }));
        directory.learn(NodeId(4), address("b:4", true));
        assert!(!directory.set_roster(old));
        assert_eq!(directory.address(NodeId(4)), "b:4");
    }
}
