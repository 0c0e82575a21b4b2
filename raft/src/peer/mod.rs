//! Which nodes are up, and which groups each claims to lead.
//!
//! A peer is up while this node's links to it answer and its pings to this node arrive, so
//! a link that works one way only is down for both. A node claims a group while it leads it
//! and a quorum of the group is up. Claims route requests and decide when to hold an
//! election; they are never taken as proof of leadership.

pub mod grpc;
pub(crate) mod inbound;
mod link;
pub(crate) mod session;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_log::Term;
use asof_proto::{GroupId, NodeId};
use parking_lot::RwLock;
use tokio::sync::{Semaphore, watch};

use self::link::Link;
pub use self::link::LinkDown;
use crate::{ReplicaId, wire};

pub(crate) const PING_INTERVAL: Duration = Duration::from_millis(100);
/// A peer that is silent for this long is down. A closed connection counts at once.
pub(crate) const SILENCE: Duration = Duration::from_secs(1);

/// Resolves after `limit`, counted in steps, so that time in which this process could not run
/// is not held against a peer.
async fn patience(limit: Duration) {
    for _ in 0..limit.as_millis() / PING_INTERVAL.as_millis() {
        tokio::time::sleep(PING_INTERVAL).await;
    }
}

/// Which of the two links to a peer a request takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Lane {
    /// Small messages, which bulk data must not delay.
    Control,
    /// Records.
    Bulk,
}

/// Both links to one incarnation of a peer. They open and close together.
pub(crate) struct Session {
    pub replica: ReplicaId,
    /// What its release understands.
    pub level: u32,
    pub control: Link,
    pub bulk: Link,
    /// Bytes of entries that may be sent before the peer has synced earlier ones.
    pub window: Arc<Semaphore>,
}

/// A peer, as this node sees it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PeerInfo {
    /// Its id.
    pub node: NodeId,
    /// Where it serves clients. Empty until it has been met.
    pub address: String,
    /// Where it serves Kafka's clients. Empty until it has been met.
    pub kafka_address: String,
    /// Its incarnation, if it is up.
    pub live: Option<ReplicaId>,
    /// What its release understands, if it is up. See [`crate::LEVEL`].
    pub level: Option<u32>,
}

/// The best claim to a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub node: NodeId,
    pub term: Term,
    /// Differs whenever the claimant has connected anew.
    pub link: u64,
}

#[derive(Default)]
struct Peer {
    address: String,
    kafka_address: String,
    session: Option<Arc<Session>>,
    /// The link that its pings arrive on.
    inbound: Option<u64>,
    claims: BTreeMap<GroupId, Term>,
}

impl Peer {
    fn live(&self) -> Option<&Arc<Session>> {
        self.inbound.and(self.session.as_ref())
    }
}

pub(crate) struct Peers {
    me: NodeId,
    peers: RwLock<BTreeMap<NodeId, Peer>>,
    /// What this node claims.
    pub own_claims: watch::Sender<BTreeMap<GroupId, Term>>,
    /// Signals a peer's session or pings starting or ending.
    pub liveness: watch::Sender<()>,
    /// Signals any change to who leads what.
    pub routes: watch::Sender<()>,
}

impl Peers {
    pub(crate) fn new(me: NodeId) -> Self {
        Self {
            me,
            peers: RwLock::default(),
            own_claims: watch::Sender::default(),
            liveness: watch::Sender::default(),
            routes: watch::Sender::default(),
        }
    }

    /// Whether `node` is another node, and new here.
    pub(crate) fn add(&self, node: NodeId) -> bool {
        let mut peers = self.peers.write();
        let is_new = node != self.me && !peers.contains_key(&node);
        if is_new {
            peers.insert(node, Peer::default());
        }
        is_new
    }

    /// Whether `node` sends no pings and `is_unwanted`, in which case it is removed.
    pub(crate) fn remove_silent(&self, node: NodeId, is_unwanted: impl FnOnce() -> bool) -> bool {
        let mut peers = self.peers.write();
        let is_silent = peers.get(&node).is_some_and(|peer| peer.inbound.is_none());
        is_silent && is_unwanted() && peers.remove(&node).is_some()
    }

    pub(crate) fn list(&self) -> Vec<PeerInfo> {
        let info = |(&node, peer): (&NodeId, &Peer)| PeerInfo {
            node,
            address: peer.address.clone(),
            kafka_address: peer.kafka_address.clone(),
            live: peer.live().map(|session| session.replica),
            level: peer.live().map(|session| session.level),
        };
        self.peers.read().iter().map(info).collect()
    }

    /// The session with `node`, if it is up.
    pub(crate) fn live(&self, node: NodeId) -> Option<Arc<Session>> {
        self.peers.read().get(&node)?.live().cloned()
    }

    pub(crate) fn all_live(&self) -> Vec<Arc<Session>> {
        self.peers.read().values().filter_map(Peer::live).cloned().collect()
    }

    /// The session with exactly this incarnation, if it is up. Requests for a group's member
    /// go through here, so its successor never answers in its name.
    pub(crate) fn member(&self, replica: ReplicaId) -> Option<Arc<Session>> {
        self.live(replica.node).filter(|session| session.replica == replica)
    }

    pub(crate) async fn wait_for(&self, replica: ReplicaId) {
        let mut liveness = self.liveness.subscribe();
        while self.member(replica).is_none() && liveness.changed().await.is_ok() {}
    }

    /// The claim with the highest term, among this node and those that are up.
    pub(crate) fn best_claim(&self, group: GroupId) -> Option<Claim> {
        let own = self.own_claim(group).map(|term| Claim { node: self.me, term, link: 0 });
        let peers = self.peers.read();
        let theirs = peers.iter().filter_map(|(&node, peer)| {
            peer.session.as_ref()?;
            Some(Claim { node, term: *peer.claims.get(&group)?, link: peer.inbound? })
        });
        theirs.chain(own).max_by_key(|claim| claim.term)
    }

    pub(crate) fn own_claim(&self, group: GroupId) -> Option<Term> {
        self.own_claims.borrow().get(&group).copied()
    }

    pub(crate) fn set_own_claim(&self, group: GroupId, term: Option<Term>) {
        let changed = self.own_claims.send_if_modified(|claims| match term {
            Some(term) => claims.insert(group, term) != Some(term),
            None => claims.remove(&group).is_some(),
        });
        if changed {
            self.routes.send_replace(());
        }
    }

    fn set_addresses(&self, node: NodeId, address: String, kafka_address: String) {
        if let Some(peer) = self.peers.write().get_mut(&node) {
            (peer.address, peer.kafka_address) = (address, kafka_address);
        }
    }

    fn set_session(&self, node: NodeId, session: Option<Arc<Session>>) {
        self.update(node, |peer| peer.session = session);
    }

    /// Applies a ping. The first on a link replaces whatever earlier links claimed; links
    /// are numbered in the order they were accepted.
    fn handle_ping(&self, node: NodeId, link: u64, ping: &wire::Ping) {
        self.update(node, |peer| {
            if peer.inbound < Some(link) {
                peer.inbound = Some(link);
                peer.claims.clear();
            }
            if peer.inbound == Some(link) {
                for &group in &ping.dropped {
                    peer.claims.remove(&group.into());
                }
                let claimed = |claim: &wire::Claim| Some((claim.group?.into(), Term(claim.term)));
                peer.claims.extend(ping.claimed.iter().filter_map(claimed));
            }
        });
        if !ping.claimed.is_empty() || !ping.dropped.is_empty() {
            self.routes.send_replace(());
        }
    }

    fn handle_pings_ended(&self, node: NodeId, link: u64) {
        self.update(node, |peer| {
            if peer.inbound == Some(link) {
                peer.inbound = None;
                peer.claims.clear();
            }
        });
    }

    fn update(&self, node: NodeId, change: impl FnOnce(&mut Peer)) {
        let contact = |peer: &Peer| peer.live().and(peer.inbound);
        let (before, after) = {
            let mut peers = self.peers.write();
            let Some(peer) = peers.get_mut(&node) else { return };
            let before = contact(peer);
            change(peer);
            (before, contact(peer))
        };
        if before != after {
            match after {
                Some(_) => tracing::info!(%node, "peer is up"),
                None => tracing::warn!(%node, "peer is down"),
            }
            self.liveness.send_replace(());
            self.routes.send_replace(());
        }
    }
}
