//! A node's parts, and its life from start to stop.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use asof_log::Store;
use asof_proto::{GroupId, NodeId};
use asof_raft::{Env, Fault, Host, HostConfig, IdentityError, Pipe, Replica};
use parking_lot::RwLock;
use tokio::{
    sync::watch,
    time::{Instant, timeout},
};

use crate::{
    access::Guard,
    catalog::{Catalog, View},
    groups::Shard,
    metrics::Metrics,
    partition::Partition,
    service::{Membership, Memory, Readiness, Scrubs, Slots},
};

/// How long a node that is stopping waits for the writes it has admitted.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A running node, without listeners. Its methods are the service layer.
pub struct Node {
    pub(crate) host: Host,
    /// When it began to look for its peers.
    pub(crate) started: Instant,
    pub(crate) catalog: Arc<Catalog>,
    /// Set once the cluster has formed.
    pub(crate) metadata: OnceLock<Replica>,
    pub(crate) partitions: RwLock<BTreeMap<GroupId, Arc<Partition>>>,
    /// The shards of the group coordinator that have a replica here.
    pub(crate) shards: RwLock<BTreeMap<GroupId, Arc<Shard>>>,
    /// The version of the catalog that `partitions` reflects.
    pub(crate) reconciled: watch::Sender<u64>,
    /// Set if the node requires credentials.
    pub(crate) guard: OnceLock<Guard>,
    pub(crate) membership: Membership,
    pub(crate) memory: Memory,
    pub(crate) scrubs: Scrubs,
    pub(crate) relay: Slots,
    /// Held while a write has its topic tied to an audit trail.
    pub(crate) binding: tokio::sync::Mutex<()>,
    pub(crate) readiness: Readiness,
    pub(crate) metrics: Metrics,
}

impl Node {
    /// Starts a node on an open store. It returns before the cluster has formed.
    pub async fn start(
        config: HostConfig,
        store: Store,
        view: View,
        env: Arc<dyn Env>,
    ) -> Result<Arc<Self>, IdentityError> {
        let metrics = Metrics::new(env.wall_clock_ms());
        let node = Arc::new(Self {
            host: Host::start(config, store, env).await?,
            started: Instant::now(),
            catalog: Arc::new(Catalog::new(view)),
            metadata: OnceLock::new(),
            partitions: RwLock::default(),
            shards: RwLock::default(),
            reconciled: watch::Sender::default(),
            guard: OnceLock::new(),
            membership: Membership::default(),
            memory: Memory::default(),
            scrubs: Scrubs::default(),
            relay: Slots::default(),
            binding: <_>::default(),
            readiness: Readiness::default(),
            metrics,
        });
        node.start_membership();
        node.host.spawn(node.clone().keep_retention());
        node.host.spawn(node.clone().keep_compacted());
        node.host.spawn(node.clone().keep_ending_orphans());
        node.host.spawn(node.clone().keep_drafts_brief());
        Ok(node)
    }

    /// Serves a connection that a peer dialled.
    pub fn accept(self: &Arc<Self>, pipe: Pipe) {
        self.host.accept(pipe, self.clone());
    }

    /// Resolves if the node must stop at once.
    pub async fn fault(&self) -> Fault {
        self.host.fault().await
    }

    /// Finishes the writes under way, hands leadership over, and stops.
    pub async fn stop(&self) {
        drop(timeout(DRAIN_TIMEOUT, self.memory.drain()).await);
        self.host.hand_over().await;
        self.host.stop().await;
    }

    pub(crate) fn id(&self) -> NodeId {
        self.host.me().node
    }

    pub(crate) fn partition(&self, group: GroupId) -> Option<Arc<Partition>> {
        self.partitions.read().get(&group).cloned()
    }

    /// The same, unless the replica is on its way in or out, and reads are better served elsewhere.
    pub(crate) fn readable(&self, group: GroupId) -> Option<Arc<Partition>> {
        self.partition(group).filter(|held| !held.replica.is_outside())
    }
}
