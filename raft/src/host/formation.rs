//! Records a node's identity and its cluster's founding, and checks those of its peers.
//!
//! Invariant: nothing is told to a peer before it is durable.

use std::{collections::BTreeSet, io};

use asof_log::Store;
use asof_proto::NodeId;
use prost::Message;

use super::{Fault, Host, HostConfig};
use crate::{
    Bug, Env, Founding, IdentityError, Lane, ReplicaId,
    env::durably,
    identity::{Identity, list},
    wire,
};

/// Nodes speak only to nodes with the same number.
const PROTOCOL: u32 = 1;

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
            stored.check(config.node, &config.nodes)?;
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
            Identity { replica, generation, founding: None, veteran }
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
        loop {
            let met = changes.borrow_and_update().clone();
            let identity = self.state.identity.borrow().clone();
            if let Some(own) = identity.cluster() {
                if let Some(theirs) = identity.outvoted_by(nodes.len(), &met) {
                    return self.fail(Fault::OtherCluster { own, theirs });
                }
            } else if let Some(founding) = identity.form(nodes, &met, || self.env().random()) {
                let cluster = format!("{:016x}", founding.cluster);
                if founding.founders.contains(&identity.replica) {
                    tracing::info!(%cluster, "the cluster has formed");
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
            drop(changes.changed().await);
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
        }
    }

    /// The sender's identity, if it was set up to be this node's peer.
    pub(crate) fn check_hello(&self, hello: &wire::Hello) -> Result<Identity, String> {
        if hello.protocol != PROTOCOL {
            return Err(format!("it speaks protocol {}, and this node {PROTOCOL}", hello.protocol));
        }
        let (ours, theirs): (_, BTreeSet<NodeId>) =
            (&self.state.config.nodes, hello.nodes.iter().copied().map(NodeId).collect());
        if theirs != *ours {
            return Err(format!("its --peers names nodes {}, not {}", list(&theirs), list(ours)));
        }
        let identity = Identity::from(hello.identity.clone().unwrap_or_default());
        let node = identity.replica.node;
        if node == self.me().node || !ours.contains(&node) {
            return Err(format!("it says it is node {node}"));
        }
        Ok(identity)
    }

    pub(crate) fn shares_cluster(&self, peer: &Identity) -> Result<(), String> {
        match (self.state.identity.borrow().cluster(), peer.cluster()) {
            (Some(ours), Some(theirs)) if ours == theirs => Ok(()),
            (Some(_), Some(theirs)) => Err(format!("it belongs to another cluster, {theirs:016x}")),
            _ => Err("one of the two has not joined the cluster yet".to_owned()),
        }
    }

    pub(crate) fn meet(&self, peer: Identity) {
        self.state.met.send_if_modified(|met| {
            met.insert(peer.replica.node, peer.clone()).as_ref() != Some(&peer)
        });
    }
}
