//! Records a node's identity and its cluster's founding, and checks those of its peers.
//!
//! Invariant: nothing is told to a peer before it is durable.

use std::{collections::BTreeSet, io, time::Duration};

use asof_log::Store;
use asof_proto::{GroupId, NodeId};
use prost::Message;
use tokio::time::{Instant, timeout_at};

use super::{Fault, Host, HostConfig};
use crate::{
    Bug, Env, Founding, IdentityError, LEVEL, Lane, ReplicaId,
    env::durably,
    identity::{Identity, list},
    wire,
};

/// Nodes speak only to nodes with the same number.
const PROTOCOL: u32 = 1;
/// How long an empty node listens before it founds a cluster. If it has belonged to one, nodes that
/// are not among the founders call it at least twice in this time.
const LISTENING_TIME: Duration = Duration::from_millis(600);

/// When a node learned that the cluster has removed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Dismissal {
    /// It stays up, so that whatever restarts it does not bring it back as a new node.
    WhileRunning,
    AtStart,
}

/// The identity to run under: the stored one, unless the store has forgotten anything.
pub(super) async fn establish(
    config: &HostConfig,
    store: &Store,
    env: &dyn Env,
) -> Result<Identity, IdentityError> {
    let incarnation = if Bug::VoteAfterWipe.is_planted(env) { 0 } else { env.random() };
    let replica = ReplicaId { node: config.node, incarnation };
    let generation = store.generation();
    let identity = match Identity::decode(&store.node_state())? {
        Some(stored) => {
            stored.check(config.node, &config.nodes, !config.nodes.contains(&config.node))?;
            let stored = Identity { level: LEVEL, ..stored };
            if stored.generation == generation {
                return Ok(stored);
            }
            tracing::error!(
                "part of the journal is lost, so this node may have forgotten votes or entries; \
                 it keeps its records, and rejoins as a new incarnation"
            );
            Identity { replica, generation, ..stored }
        }
        None => {
            let veteran = config.lost_its_files || generation > 0;
            Identity { veteran, ..Identity::new(replica, generation) }
        }
    };
    save(store, &identity).await?;
    Ok(identity)
}

async fn save(store: &Store, identity: &Identity) -> io::Result<()> {
    let state = wire::Identity::from(identity).encode_to_vec();
    durably(|done| store.set_node_state(state.into(), done)).await
}

impl Host {
    /// The cluster's founding, if this node knows it yet.
    pub fn founding(&self) -> Option<Founding> {
        self.state.identity.borrow().founding.clone()
    }

    /// Waits until this node belongs to a cluster.
    pub async fn formed(&self) -> Founding {
        let mut identity = self.state.identity.subscribe();
        loop {
            if let Some(founding) = self.founding() {
                return founding;
            }
            drop(identity.changed().await);
        }
    }

    pub(super) async fn keep_formed(self) {
        let nodes = &self.state.config.nodes;
        let mut changes = self.state.met.subscribe();
        let can_be_called = nodes.len() > 1 || !self.contact().own.text.is_empty();
        let found_at = Instant::now() + if can_be_called { LISTENING_TIME } else { Duration::ZERO };
        loop {
            let may_found = Instant::now() >= found_at;
            let called_by = self.state.called_by.lock().clone();
            let new_cluster = || may_found.then(|| self.env().random());
            let met = changes.borrow_and_update().clone();
            let identity = self.state.identity.borrow().clone();
            let dismissal = *self.state.dismissal.borrow();
            if let Some(dismissal) = dismissal {
                if !identity.removed {
                    tracing::warn!(
                        "this node has been removed from its cluster, and can be stopped"
                    );
                    let identity = Identity { removed: true, ..identity };
                    if save(self.store(), &identity).await.is_err() {
                        return;
                    }
                    self.state.identity.send_replace(identity);
                }
                if dismissal == Dismissal::AtStart {
                    return self.fail(Fault::Removed);
                }
            } else if identity.founding.is_some() && self.level() > identity.cluster_level() {
                let identity = Identity { raised_level: self.level(), ..identity };
                if save(self.store(), &identity).await.is_err() {
                    return;
                }
                if let Err(error) = identity.check_level() {
                    let cause = error.to_string();
                    return self.fail(Fault::Replica { group: GroupId::METADATA, cause });
                }
                self.state.identity.send_replace(identity);
                continue;
            } else if let Some(own) = identity.cluster() {
                if let Some(theirs) = identity.outvoted_by(self.peers().len() + 1, &met) {
                    return self.fail(Fault::OtherCluster { own, theirs });
                }
            } else if let Some(founding) = identity.form(nodes, &met, called_by, new_cluster) {
                let cluster = format!("{:016x}", founding.cluster);
                if founding.founders.contains(&identity.replica) {
                    tracing::info!(%cluster, "the cluster has formed");
                } else if !founding.nodes().contains(&identity.replica.node) {
                    tracing::info!(%cluster, "joining the cluster");
                } else {
                    tracing::warn!(
                        %cluster,
                        "this node's data directory is empty, but its id has belonged to the \
                         cluster; it cannot take its old place, and rejoins as a new incarnation \
                         that votes only once it has the whole history"
                    );
                }
                let identity = Identity { founding: Some(founding), ..identity };
                if save(self.store(), &identity).await.is_err() {
                    return;
                }
                self.state.identity.send_replace(identity);
            }
            match may_found {
                true => drop(changes.changed().await),
                false => drop(timeout_at(found_at, changes.changed()).await),
            }
        }
    }

    /// Notes that a node of some cluster takes this one, which has none yet, for its peer.
    pub(crate) fn called_by(&self, peer: &Identity) {
        let is_empty = self.state.identity.borrow().founding.is_none();
        let Some(founding) = peer.founding.as_ref().filter(|_| is_empty && !peer.removed) else {
            return;
        };
        if self.state.called_by.lock().replace(founding.clone()).is_none() {
            let (node, cluster) = (peer.replica.node, format!("{:016x}", founding.cluster));
            // A founder may hear of its own cluster this way.
            if !founding.founders.contains(&self.me()) {
                tracing::info!(%node, %cluster, "called by an existing cluster, so none will be founded");
            }
            self.state.met.send_modify(|_| {});
        }
    }

    pub(crate) fn hello(&self, lane: Lane) -> wire::Hello {
        wire::Hello {
            protocol: PROTOCOL,
            identity: Some((&*self.state.identity.borrow()).into()),
            nodes: self.state.config.nodes.iter().map(|node| node.0).collect(),
            client_address: self.client_address().to_owned(),
            kafka_address: self.kafka_address().to_owned(),
            bulk: lane == Lane::Bulk,
            peer_address: self.contact().own.text.clone(),
            overrides: self.contact().own.overrides,
            ..wire::Hello::default()
        }
    }

    /// The sender's identity, if it was set up to be this node's peer.
    pub(crate) fn check_hello(&self, hello: &wire::Hello) -> Result<Identity, String> {
        if hello.protocol != PROTOCOL {
            return Err(format!("it speaks protocol {}, and this node {PROTOCOL}", hello.protocol));
        }
        let peer = Identity::from(hello.identity.clone().unwrap_or_default());
        let node = peer.replica.node;
        if node == self.me().node || node == NodeId(0) {
            return Err(format!("it says it is node {node}"));
        }
        // An empty node that is ready to found a cluster joins only the one that it describes.
        let own = self.state.identity.borrow().clone();
        let theirs: BTreeSet<NodeId> = hello.nodes.iter().copied().map(NodeId).collect();
        let founders = |identity: &Identity, listed: &BTreeSet<NodeId>| match &identity.founding {
            Some(founding) => (founding.nodes(), false),
            None => (listed.clone(), listed.contains(&identity.replica.node)),
        };
        let ((ours, we_found), (theirs, they_found)) =
            (founders(&own, &self.state.config.nodes), founders(&peer, &theirs));
        if (we_found || they_found) && !ours.is_empty() && !theirs.is_empty() && ours != theirs {
            return Err(format!("its --peers names nodes {}, not {}", list(&theirs), list(&ours)));
        }
        Ok(peer)
    }

    /// Whether a link with `peer` may carry anything.
    pub(crate) fn admit(&self, peer: &Identity) -> Result<(), String> {
        let (replica, node) = (peer.replica, peer.replica.node);
        match (self.state.identity.borrow().cluster(), peer.cluster()) {
            (Some(ours), Some(theirs)) if ours == theirs => {}
            (Some(ours), Some(theirs)) => {
                return Err(format!(
                    "node {node} belongs to another cluster, {theirs:016x}, than node {}, \
                     {ours:016x}",
                    self.me().node
                ));
            }
            _ => return Err("one of the two has not joined the cluster yet".to_owned()),
        }
        if self.has_removed(peer) || peer.removed {
            Err(format!("node {node} has been removed from the cluster"))
        } else if peer.level < self.level() {
            Err(format!(
                "node {node} runs a release of level {}, and the cluster needs level {}",
                peer.level,
                self.level()
            ))
        } else if self.shared.peers.live(node).is_some_and(|session| session.replica != replica) {
            Err(format!("another node with the id {node} is running"))
        } else {
            Ok(())
        }
    }

    pub(crate) fn has_removed(&self, peer: &Identity) -> bool {
        self.state.identity.borrow().cluster() == peer.cluster() && self.is_fenced(peer.replica)
    }

    pub(crate) fn dismiss(&self, dismissal: Dismissal) {
        if self.state.dismissal.send_if_modified(|known| {
            let is_news = *known < Some(dismissal);
            *known = Some(dismissal).max(*known);
            is_news
        }) {
            self.state.met.send_modify(|_| {});
        }
    }

    pub(crate) fn meet(&self, peer: Identity) {
        self.state.met.send_if_modified(|met| {
            met.insert(peer.replica.node, peer.clone()).as_ref() != Some(&peer)
        });
    }
}
