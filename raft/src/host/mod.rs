//! A node's Raft groups, and what they share: the store, the sessions and the identity.

mod disk;
mod formation;
mod moves;
mod refound;
mod roster;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use asof_log::{LogId, LogIndex, Store, Term};
use asof_proto::{GroupId, NodeId};
use bytes::Bytes;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::{Mutex, RwLock};
use tokio::{
    sync::{Semaphore, watch},
    time::timeout,
};
use tokio_util::sync::CancellationToken;

pub(crate) use self::{
    disk::{ADMISSION_FLOOR_BYTES, REPLICATION_FLOOR_BYTES},
    formation::Dismissal,
};
use crate::{
    Contact, Env, IdentityError, Lane, LinkDown, Machine, Members, Pipe, Replica, ReplicaId,
    Roster,
    env::durably,
    identity::{Founding, Identity},
    peer::{Peers, inbound},
    replica::Outboxes,
    roster::Directory,
    types,
    wire::Body,
};

/// Reads from disk for lagging followers that may be in memory at once.
const CATCH_UP_READS: usize = 16;
/// Elections that a node calls at once. With more, none would finish in the time that it gets.
const ELECTIONS: usize = 48;
/// Groups that may be about to ask how another node's election is going.
const INQUIRIES: usize = 32;
/// How long a node that is stopping waits for others to take over.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(3);

/// How a node was started.
#[derive(Clone, Debug)]
pub struct HostConfig {
    /// This node.
    pub node: NodeId,
    /// The nodes that found the cluster. A node that is not among them joins it.
    pub nodes: BTreeSet<NodeId>,
    /// Where clients reach this node.
    pub client_address: String,
    /// Where Kafka's clients reach this node.
    pub kafka_address: String,
    /// The store is empty because its files were set aside. Such a node joins the cluster
    /// that its peers know, and never lets a new one form.
    pub lost_its_files: bool,
    /// How to find its peers.
    pub contact: Contact,
}

/// Why a node must stop.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Fault {
    /// A write or a sync failed.
    #[error("the disk failed, and what it reports as written can no longer be trusted: {0}")]
    Disk(String),
    /// A replica cannot go on.
    #[error("group {group} cannot go on: {cause}")]
    Replica {
        /// The replica's group.
        group: GroupId,
        /// What happened.
        cause: String,
    },
    /// Most nodes belong to a different cluster from this node's data.
    #[error(
        "the data directory belongs to another cluster ({own:016x}) than the nodes in --peers \
         ({theirs:016x}); use this cluster's directory, or an empty one"
    )]
    OtherCluster {
        /// The directory's cluster.
        own: u64,
        /// The peers' cluster.
        theirs: u64,
    },
    /// The cluster has removed this node.
    #[error(
        "this node has been removed from its cluster; to add it again as a new node, \
         start it with --rejoin or with an empty data directory"
    )]
    Removed,
}

/// The layer above, as peers reach it through [`Host::send`].
pub trait Application: Send + Sync + 'static {
    /// Answers a request. The futures of one link are first polled in the order of arrival.
    fn answer(self: Arc<Self>, request: Bytes) -> BoxFuture<'static, Bytes>;
}

/// What replicas need of their node.
pub(crate) struct Shared {
    pub me: ReplicaId,
    pub env: Arc<dyn Env>,
    pub store: Store,
    pub peers: Peers,
    pub catch_up_reads: Arc<Semaphore>,
    pub elections: Semaphore,
    pub inquiries: Semaphore,
    pub outboxes: Outboxes,
    /// Of the groups that have moved. See `replica::moves`.
    pub floors: RwLock<BTreeMap<GroupId, LogId>>,
    pub throttle: moves::Throttle,
    pub repaired: AtomicU64,
    /// Reads from disk that have begun, and that have ended.
    pub reads_begun: AtomicU64,
    pub reads_ended: AtomicU64,
    /// The disk has hung.
    pub stalled: watch::Sender<bool>,
    /// The node is about to stop, and leads nothing any more.
    pub retiring: watch::Sender<bool>,
    pub stopped: CancellationToken,
    fault: watch::Sender<Option<Fault>>,
}

impl Shared {
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(task));
    }

    pub(crate) fn fail(&self, fault: Fault) {
        record_first(&self.fault, fault);
    }
}

fn record_first(slot: &watch::Sender<Option<Fault>>, fault: Fault) {
    slot.send_modify(|slot| _ = slot.get_or_insert(fault));
}

struct State {
    config: HostConfig,
    identity: watch::Sender<Identity>,
    /// What each peer said of itself when it was last dialled.
    met: watch::Sender<BTreeMap<NodeId, Identity>>,
    /// The cluster of the last node that called before this one belonged to any.
    called_by: Mutex<Option<Founding>>,
    directory: watch::Sender<Directory>,
    dismissal: watch::Sender<Option<Dismissal>>,
    replicas: RwLock<BTreeMap<GroupId, Replica>>,
    /// The newest link from each peer on each lane.
    inbound: Mutex<BTreeMap<(NodeId, Lane), CancellationToken>>,
    links_accepted: AtomicU64,
}

/// A handle to a node's Raft groups.
#[derive(Clone)]
pub struct Host {
    pub(crate) shared: Arc<Shared>,
    state: Arc<State>,
}

impl Host {
    /// Takes or checks the node's identity, and starts looking for its peers.
    pub async fn start(
        config: HostConfig,
        store: Store,
        env: Arc<dyn Env>,
    ) -> Result<Self, IdentityError> {
        let fault = watch::Sender::default();
        let on_failure = fault.clone();
        store.on_failure(Box::new(move |e| record_first(&on_failure, Fault::Disk(e.to_string()))));
        let identity = formation::establish(&config, &store, &*env).await?;
        let shared = Shared {
            me: identity.replica,
            env,
            store,
            peers: Peers::new(config.node),
            catch_up_reads: Arc::new(Semaphore::new(CATCH_UP_READS)),
            elections: Semaphore::new(ELECTIONS),
            inquiries: Semaphore::new(INQUIRIES),
            outboxes: Outboxes::default(),
            floors: RwLock::default(),
            throttle: <_>::default(),
            repaired: AtomicU64::new(0),
            reads_begun: AtomicU64::new(0),
            reads_ended: AtomicU64::new(0),
            stalled: watch::Sender::default(),
            retiring: watch::Sender::default(),
            stopped: CancellationToken::new(),
            fault,
        };
        let roster = Roster {
            nodes: config.nodes.iter().map(|&node| (node, <_>::default())).collect(),
            fenced: identity.given_up.clone(),
            level: 0,
        };
        let state = State {
            directory: watch::Sender::new(Directory::new(config.contact.peers.clone(), roster)),
            dismissal: watch::Sender::new(identity.removed.then_some(Dismissal::AtStart)),
            config,
            identity: watch::Sender::new(identity),
            met: watch::Sender::default(),
            called_by: Mutex::default(),
            replicas: RwLock::default(),
            inbound: Mutex::default(),
            links_accepted: AtomicU64::new(0),
        };
        let host = Self { shared: Arc::new(shared), state: Arc::new(state) };
        host.state.config.nodes.iter().for_each(|&node| host.keep_session(node));
        for seed in &host.contact().seeds {
            host.spawn(host.clone().keep_asking(seed.clone()));
        }
        host.spawn(host.clone().keep_formed());
        host.spawn(host.clone().scrub_for_ever());
        host.spawn(host.shared.clone().watch_disk());
        Ok(host)
    }

    /// Runs `task` until it ends or the host stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.shared.spawn(task);
    }

    /// Serves a connection that a peer dialled.
    pub fn accept(&self, pipe: Pipe, application: Arc<dyn Application>) {
        self.spawn(inbound::serve(self.clone(), pipe, application));
    }

    /// Numbers a new link, and closes the one it replaces.
    pub(crate) fn register_inbound(&self, from: NodeId, lane: Lane) -> (u64, CancellationToken) {
        let replaced = CancellationToken::new();
        let mut inbound = self.state.inbound.lock();
        inbound.insert((from, lane), replaced.clone()).inspect(CancellationToken::cancel);
        (self.state.links_accepted.fetch_add(1, Ordering::Relaxed) + 1, replaced)
    }

    /// This node's incarnation.
    pub fn me(&self) -> ReplicaId {
        self.shared.me
    }

    /// Where clients reach this node.
    pub fn client_address(&self) -> &str {
        &self.state.config.client_address
    }

    /// Where Kafka's clients reach this node.
    pub fn kafka_address(&self) -> &str {
        &self.state.config.kafka_address
    }

    /// The world, as this node was given it.
    pub fn env(&self) -> &dyn Env {
        &*self.shared.env
    }

    /// The node's store.
    pub fn store(&self) -> &Store {
        &self.shared.store
    }

    /// How many entries have been mended from peers since the node started.
    pub fn repaired(&self) -> u64 {
        self.shared.repaired.load(Ordering::Relaxed)
    }

    /// Whether `node` is this one, or a peer that is up.
    pub fn is_up(&self, node: NodeId) -> bool {
        node == self.me().node || self.shared.peers.live(node).is_some()
    }

    /// The node that claims to lead `group`. It may be mistaken.
    pub fn leader(&self, group: GroupId) -> Option<NodeId> {
        self.shared.peers.best_claim(group).map(|claim| claim.node)
    }

    /// The same, with the term of its claim.
    pub fn leader_and_term(&self, group: GroupId) -> Option<(NodeId, Term)> {
        self.shared.peers.best_claim(group).map(|claim| (claim.node, claim.term))
    }

    /// Signals whenever [`Self::leader`] or [`Self::peers`] may have changed.
    pub fn watch_routes(&self) -> watch::Receiver<()> {
        self.shared.peers.routes.subscribe()
    }

    /// Queues a request for another node's [`Application`], and returns its answer to come.
    /// If queueing fails, nothing was sent; if the answer fails, it may have been.
    pub async fn send(
        &self,
        node: NodeId,
        lane: Lane,
        request: Bytes,
    ) -> Result<impl Future<Output = Result<Bytes, LinkDown>> + use<>, LinkDown> {
        let session = self.shared.peers.live(node).ok_or(LinkDown)?;
        let link = if lane == Lane::Bulk { &session.bulk } else { &session.control };
        let answer = link.send(None, Body::Application(request)).await?;
        Ok(async {
            match answer.await? {
                Body::Application(answer) => Ok(answer),
                _ => Err(LinkDown),
            }
        })
    }

    /// Starts this node's replica of `group`, creating it if the store has none.
    ///
    /// Only an incarnation named in `founders` starts as a member. Any other starts empty,
    /// and waits for the leader to add it. `preference` orders equally good candidates.
    pub fn open(
        &self,
        group: GroupId,
        founders: &Members,
        preference: Vec<NodeId>,
        machine: Arc<dyn Machine>,
    ) -> Replica {
        // Every founder writes the same first entry, so no leader is needed to agree on it.
        let first_id = LogId { term: Term(0), index: LogIndex(0) };
        let is_founder = founders.all().contains(&self.me());
        let first = is_founder.then(|| types::membership_entry(first_id, founders));
        // Nothing need wait: whatever the replica promises later is synced after this.
        let log = self.shared.store.create(group, first, Box::new(drop));
        let start = || Replica::start(self.shared.clone(), log, preference, machine);
        self.state.replicas.write().entry(group).or_insert_with(start).clone()
    }

    /// Stops this node's replicas of `groups` and deletes their files.
    pub async fn remove(&self, groups: &[GroupId]) {
        if groups.is_empty() {
            return;
        }
        // The decision to remove them must outlive them, or a restart would make them anew.
        drop(durably(|done| self.shared.store.flush(done)).await);
        join_all(groups.iter().map(|&group| async move {
            let replica = self.state.replicas.write().remove(&group);
            if let Some(replica) = replica {
                replica.stop().await;
            }
            // A failure here stops the node by way of the store.
            drop(durably(|done| self.shared.store.remove(group, done)).await);
        }))
        .await;
    }

    pub(crate) fn replica(&self, group: GroupId) -> Option<Replica> {
        self.state.replicas.read().get(&group).cloned()
    }

    pub(crate) fn replicas(&self) -> Vec<Replica> {
        self.state.replicas.read().values().cloned().collect()
    }

    /// Resolves if the node must stop.
    pub async fn fault(&self) -> Fault {
        let mut fault = self.shared.fault.subscribe();
        loop {
            if let Some(fault) = fault.borrow_and_update().clone() {
                return fault;
            }
            drop(fault.changed().await);
        }
    }

    /// Stops the node, as a fault in the layer above requires.
    pub fn fail(&self, fault: Fault) {
        self.shared.fail(fault);
    }

    /// Gives up every lead, and waits for others to take those that can go on without this
    /// node. It keeps voting and replicating meanwhile.
    pub async fn hand_over(&self) {
        let peers = &self.shared.peers;
        let mut led: Vec<Replica> = self.replicas();
        led.retain(|replica| replica.leading().is_some());
        self.shared.retiring.send_replace(true);
        self.replicas().iter().for_each(Replica::wake);
        let is_pending = |replica: &Replica| {
            self.leader(replica.group()).is_none_or(|leader| leader == self.me().node)
                && replica.members().is_quorum(|voter| peers.member(voter).is_some())
        };
        let mut routes = self.watch_routes();
        let taken_over =
            async { while led.iter().any(is_pending) && routes.changed().await.is_ok() {} };
        drop(timeout(HAND_OVER_TIMEOUT, taken_over).await);
    }

    /// Closes the links, stops every replica and saves its state.
    pub async fn stop(&self) {
        self.shared.stopped.cancel();
        let replicas = std::mem::take(&mut *self.state.replicas.write());
        join_all(replicas.values().map(Replica::stop)).await;
        for replica in replicas.values() {
            replica.save_checkpoint().await;
        }
    }
}
