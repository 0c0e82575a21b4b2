//! Keeps a session with every node of the roster, and with any *guest*: a node of this cluster
//! that has called and is not on it. A guest is either joining, or joined after the roster that
//! this node knows was made.

use std::time::Duration;

use asof_proto::NodeId;
use tokio::time::sleep;

use super::Host;
use crate::{Contact, PeerAddress, PeerInfo, ReplicaId, Roster, peer::session};

const SEED_DELAY: Duration = Duration::from_millis(250);
const MAX_GUESTS: usize = 256;

impl Host {
    /// How this node was told to find its peers.
    pub fn contact(&self) -> &Contact {
        &self.state.config.contact
    }

    /// The other nodes of the roster.
    pub fn peers(&self) -> Vec<PeerInfo> {
        let mut peers = self.peers_and_guests();
        peers.retain(|peer| self.is_listed(peer.node));
        peers
    }

    /// The same, and the nodes that have called without being on it.
    pub fn peers_and_guests(&self) -> Vec<PeerInfo> {
        self.shared.peers.list()
    }

    /// Replaces the roster, which at first is `--peers`.
    pub fn set_roster(&self, roster: Roster) {
        let nodes: Vec<NodeId> = roster.nodes.keys().copied().collect();
        if self.state.directory.send_if_modified(|directory| directory.set_roster(roster)) {
            nodes.into_iter().for_each(|node| self.keep_session(node));
            self.shared.peers.routes.send_replace(());
            let stored = self.state.identity.borrow().cluster_level();
            if self.level() > stored {
                // Wakes the task that records it.
                self.state.met.send_modify(|_| {});
            }
        }
    }

    /// What every node of the cluster is known to understand. See [`crate::LEVEL`].
    pub fn level(&self) -> u32 {
        let stored = self.state.identity.borrow().cluster_level();
        stored.max(self.state.directory.borrow().roster.level)
    }

    /// Whether the cluster has removed this incarnation.
    pub fn is_removed(&self) -> bool {
        self.state.dismissal.borrow().is_some()
    }

    /// The incarnations that a recovery of this node's directory gave up for lost.
    pub fn given_up(&self) -> Vec<ReplicaId> {
        self.state.identity.borrow().given_up.iter().copied().collect()
    }

    pub(super) fn keep_session(&self, node: NodeId) {
        if self.shared.peers.add(node) {
            self.spawn(session::keep(self.clone(), node));
        }
    }

    /// Notes where a node says it is, and calls it back.
    pub(crate) fn welcome(&self, node: NodeId, address: PeerAddress) {
        let guests = self.peers_and_guests().len().saturating_sub(self.peers().len());
        if self.is_listed(node) || guests < MAX_GUESTS {
            self.state.directory.send_modify(|directory| directory.learn(node, address));
            self.keep_session(node);
        }
    }

    /// Whether `node` was a guest that no longer calls, and is now forgotten.
    pub(crate) fn forget_guest(&self, node: NodeId) -> bool {
        let is_forgotten = self.shared.peers.remove_silent(node, || !self.is_listed(node));
        if is_forgotten {
            self.state.met.send_modify(|met| drop(met.remove(&node)));
            self.state.directory.send_modify(|directory| directory.forget(node));
        }
        is_forgotten
    }

    pub(crate) fn is_listed(&self, node: NodeId) -> bool {
        self.state.directory.borrow().is_listed(node)
    }

    pub(crate) fn address_of(&self, node: NodeId) -> String {
        self.state.directory.borrow().address(node).to_owned()
    }

    pub(super) fn is_fenced(&self, replica: ReplicaId) -> bool {
        self.state.directory.borrow().roster.fenced.contains(&replica)
    }

    /// Resolves if `replica` is removed from the cluster.
    pub(crate) async fn fenced(&self, replica: ReplicaId) {
        let mut directory = self.state.directory.subscribe();
        drop(directory.wait_for(|directory| directory.roster.fenced.contains(&replica)).await);
    }

    /// Asks a seed who it is, for as long as no peer is up.
    pub(super) async fn keep_asking(self, seed: String) {
        let mut liveness = self.shared.peers.liveness.subscribe();
        let mut last_problem = None;
        loop {
            if !self.shared.peers.all_live().is_empty() {
                drop(liveness.changed().await);
                continue;
            }
            let problem = session::introduce(&self, &seed).await.err();
            if let Some(problem) = problem.as_ref().filter(|_| problem != last_problem) {
                tracing::info!(%seed, "cannot join yet, and will keep trying: {problem}");
            }
            last_problem = problem;
            sleep(SEED_DELAY).await;
        }
    }
}
