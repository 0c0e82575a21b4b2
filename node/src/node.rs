//! A node's life: forming, keeping its replicas in step with the metadata, and stopping.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, OnceLock},
    time::Duration,
};

use asof_log::Store;
use asof_proto::{GroupId, NodeId};
use asof_raft::{Env, Fault, Founding, Host, HostConfig, IdentityError, Members, Pipe, Replica};
use parking_lot::RwLock;
use tokio::{sync::watch, time::timeout};

use crate::{
    access::Guard,
    catalog::{Catalog, View},
    groups::Shard,
    metrics::Metrics,
    partition::Partition,
    relay::Slots,
    service::{Memory, Readiness, Scrubs},
};

/// How long a node that is stopping waits for the writes it has admitted.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

/// A running node, without listeners. Its methods are the service layer.
pub struct Node {
    pub(crate) host: Host,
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
    pub(crate) memory: Memory,
    pub(crate) scrubs: Scrubs,
    pub(crate) relay: Slots,
    /// Held while a write has its topic tied to an audit trail.
    pub(crate) binding: tokio::sync::Mutex<()>,
    pub(crate) readiness: Readiness,
    pub(crate) metrics: Metrics,
}

/// The metadata group votes on up to five nodes. The rest only learn.
pub(crate) fn metadata_voters(founding: &Founding) -> Vec<NodeId> {
    let count = if founding.founders.len() == 4 { 3 } else { 5 };
    founding.founders.iter().take(count).map(|founder| founder.node).collect()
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
            catalog: Arc::new(Catalog::new(view)),
            metadata: OnceLock::new(),
            partitions: RwLock::default(),
            shards: RwLock::default(),
            reconciled: watch::Sender::default(),
            guard: OnceLock::new(),
            memory: Memory::default(),
            scrubs: Scrubs::default(),
            relay: Slots::default(),
            binding: <_>::default(),
            readiness: Readiness::default(),
            metrics,
        });
        node.host.spawn(node.clone().run());
        node.host.spawn(node.clone().keep_retention());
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

    async fn run(self: Arc<Self>) {
        let founding = self.host.formed().await;
        let voters = metadata_voters(&founding);
        let (voting, learning): (Vec<_>, Vec<_>) =
            founding.founders.iter().partition(|founder| voters.contains(&founder.node));
        let members = Members::new(voting, learning);
        let open = || self.host.open(GroupId::METADATA, &members, voters, self.catalog.clone());
        let metadata = self.metadata.get_or_init(open);

        let mut version = self.catalog.version.subscribe();
        loop {
            let is_replayed = metadata.is_running();
            let seen = *version.borrow_and_update();
            if let Err(error) = self.reconcile(is_replayed).await {
                let cause = format!("its view cannot be read: {error}");
                return self.host.fail(Fault::Replica { group: GroupId::METADATA, cause });
            }
            if is_replayed {
                self.reconciled.send_replace(seen);
            }
            tokio::select! {
                biased;
                _ = version.changed() => {}
                () = metadata.running(), if !is_replayed => {}
            }
        }
    }

    /// Opens the replicas that belong here, and removes those of deleted topics. Until the
    /// metadata `is_replayed`, none is created: its topic may have been deleted since.
    async fn reconcile(self: &Arc<Self>, is_replayed: bool) -> io::Result<()> {
        let stored: BTreeSet<GroupId> = self.host.store().groups().into_iter().collect();
        for topic in self.catalog.topics()? {
            for partition in 0..topic.partitions {
                let (group, founders) = (topic.group(partition), topic.founders(partition));
                if founders.iter().any(|founder| founder.node == self.id())
                    && (is_replayed || stored.contains(&group))
                    && self.partition(group).is_none()
                {
                    let opened = Arc::new(Partition::open(&self.host, group, &founders));
                    self.partitions.write().insert(group, opened.clone());
                    self.keep_mirrored(&topic.name, opened);
                    tokio::task::consume_budget().await;
                }
            }
        }
        self.open_shards()?;
        let mut deleted = Vec::new();
        for group in stored {
            if self.catalog.is_deleted(group.topic)? {
                self.partitions.write().remove(&group);
                deleted.push(group);
            }
        }
        self.host.remove(&deleted).await;
        Ok(())
    }
}
