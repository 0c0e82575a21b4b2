//! A node on a real disk and real sockets.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::Arc,
    time::{Duration, SystemTime},
};

use asof_log::{OpenError, Options, RealDisk, Store, Worker, WorkerThreads};
use asof_proto::NodeId;
use asof_raft::{Contact, Env, Fault, HostConfig, IdentityError, PeerAddress, Pipe};
use futures_util::{
    FutureExt,
    future::{BoxFuture, join3},
};
use tokio::{
    net::{TcpListener, lookup_host},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{
    Node,
    access::{Certificates, Listener, Port, Security},
    catalog::View,
    grpc, http, kafka,
    metrics::MeteredDisk,
};

/// How long clients get to read their last responses.
const CLOSE_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a node waits for its own name to resolve, which at first boot it may not.
const NAME_TIMEOUT: Duration = Duration::from_secs(60);

/// How to run a node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// This node's id.
    pub id: NodeId,
    /// Its data directory, which is created if need be.
    pub data: PathBuf,
    /// HOST:PORT of each founder's peer listener. A node that is not among them joins them.
    /// Empty, as is `join`: a cluster of one.
    pub peers: BTreeMap<NodeId, String>,
    /// HOST:PORT of the peer listeners of any nodes whose cluster this one is to join.
    pub join: Vec<String>,
    /// HOST:PORT that peers are told to use, if not this node's entry in `peers`.
    pub peer_advertise: Option<String>,
    /// If the cluster has removed this node, set its files aside and join as a new one.
    pub rejoin: bool,
    /// A partition's replicas are put in different racks, as far as there are any.
    pub rack: Option<String>,
    /// HOST:PORT to serve clients on.
    pub listen: String,
    /// HOST:PORT to serve peers on, if not the address that they use.
    pub peer_listen: Option<String>,
    /// The host that clients are told to reach this node at, if not that of `listen`.
    pub advertise_host: Option<String>,
    /// HOST:PORT to serve Kafka's clients on.
    pub kafka_listen: String,
    /// HOST:PORT that Kafka's clients are told to use, such as a load balancer's.
    pub kafka_advertise: Option<String>,
    /// HOST:PORT to serve HTTP on.
    pub http_listen: String,
    /// Show Kafka's clients one broker, this node, which leads everything and forwards.
    pub kafka_single_address: bool,
    /// How long a member of Kafka's consumer protocol (KIP-848) may be silent, within
    /// [`SESSION_TIMEOUT_MS`](crate::SESSION_TIMEOUT_MS).
    pub kafka_session_timeout_ms: u32,
    /// Create a topic when a Kafka client asks for it and allows that.
    pub auto_create_topics: bool,
    /// The partitions of a topic that a Kafka client creates without saying how many.
    pub default_partitions: u32,
    /// The size at which a segment takes no more entries, if not the default.
    pub segment_bytes: Option<u64>,
    /// The journal's size, if not the default.
    pub journal_bytes: Option<u64>,
    /// TLS, authentication and limits on connections.
    pub security: Security,
}

impl Config {
    /// A cluster of one, on the default addresses.
    pub fn new(id: NodeId, data: impl Into<PathBuf>) -> Self {
        Self {
            id,
            data: data.into(),
            peers: BTreeMap::new(),
            join: Vec::new(),
            peer_advertise: None,
            rejoin: false,
            rack: None,
            listen: "127.0.0.1:7400".to_owned(),
            peer_listen: None,
            advertise_host: None,
            kafka_listen: "127.0.0.1:9092".to_owned(),
            kafka_advertise: None,
            http_listen: "127.0.0.1:8081".to_owned(),
            kafka_single_address: false,
            kafka_session_timeout_ms: crate::kafka::DEFAULT_SESSION_TIMEOUT_MS,
            auto_create_topics: false,
            default_partitions: 1,
            segment_bytes: None,
            journal_bytes: None,
            security: Security::default(),
        }
    }

    fn store_options(&self) -> Options {
        let mut options = Options::default();
        options.segment_bytes = self.segment_bytes.unwrap_or(options.segment_bytes);
        options.journal_file_bytes = self.journal_bytes.unwrap_or(options.journal_file_bytes);
        options
    }

    /// Where peers reach this node, if it is to have any.
    fn peer_address(&self) -> Option<&String> {
        self.peer_advertise.as_ref().or(self.peers.get(&self.id))
    }

    fn has_peers(&self) -> bool {
        !self.join.is_empty() || self.peers.keys().any(|&node| node != self.id)
    }

    fn founders(&self) -> BTreeSet<NodeId> {
        let mut founders: BTreeSet<NodeId> = self.peers.keys().copied().collect();
        if !self.join.is_empty() {
            founders.remove(&self.id);
        } else if founders.is_empty() {
            founders.insert(self.id);
        }
        founders
    }

    fn contact(&self) -> Contact {
        let text = self.peer_address().cloned().unwrap_or_default();
        Contact {
            own: PeerAddress { text, overrides: self.peer_advertise.is_some() },
            peers: self.peers.clone(),
            seeds: self.join.clone(),
            rack: self.rack.clone().unwrap_or_default(),
        }
    }

    /// What clients are told of a listener that was asked for `listen` and got `bound`.
    fn advertised(&self, listen: &str, bound: SocketAddr) -> String {
        let host_of = |address: &str| Some(address.rsplit_once(':')?.0.to_owned());
        let host = self.advertise_host.clone().or_else(|| match bound.ip().is_unspecified() {
            true => host_of(self.peer_address()?),
            false => host_of(listen),
        });
        match host.as_deref().unwrap_or("localhost") {
            ipv6 if ipv6.contains(':') && !ipv6.starts_with('[') => {
                format!("[{ipv6}]:{}", bound.port())
            }
            host => format!("{host}:{}", bound.port()),
        }
    }
}

/// Why a node did not start.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StartError {
    /// It has peers, and no address to give them.
    #[error("--peers does not name this node, {0}, so it needs --peer-advertise")]
    NotAPeer(NodeId),
    /// A listener could not be opened.
    #[error("cannot listen on {address:?} ({flag}): {cause}")]
    Listen {
        /// The flag that sets the address.
        flag: &'static str,
        /// The address.
        address: String,
        /// What the system said.
        cause: io::Error,
    },
    /// A listener would take anyone from beyond this machine.
    #[error(
        "anyone who can reach {address:?} ({flag}) could read, change and delete everything: \
         add {remedy}, or --allow-unauthenticated on a network that you trust"
    )]
    Exposed {
        /// The flag that sets the address.
        flag: &'static str,
        /// The address.
        address: String,
        /// The flag that would protect it.
        remedy: &'static str,
    },
    /// The settings for security do not fit together, or a certificate cannot be used.
    #[error("{0}")]
    Security(String),
    /// The data directory cannot be used.
    #[error("cannot use the data directory {path:?}: {cause}")]
    Data {
        /// The directory.
        path: PathBuf,
        /// What is wrong with it.
        cause: Box<dyn std::error::Error + Send + Sync>,
    },
}

/// Why a node stopped by itself, or did not stop cleanly.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// It could not go on.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// A listener failed.
    #[error("a listener failed: {0}")]
    Listener(String),
    /// The store could not be closed.
    #[error("cannot close the data directory: {0}")]
    Close(io::Error),
}

/// A node that has its directory and its ports.
pub struct Server {
    node: Arc<Node>,
    threads: WorkerThreads,
    address: SocketAddr,
    clients: Listener,
    kafka_address: SocketAddr,
    kafka: (Listener, kafka::Options),
    http: (Listener, SocketAddr),
    peers: Option<Listener>,
    certificates: Arc<Certificates>,
}

impl Server {
    /// Opens the directory and the listeners. The cluster forms once the node runs.
    pub async fn start(config: Config) -> Result<Self, StartError> {
        let own_entry = config.peer_address();
        if own_entry.is_none() && config.has_peers() {
            return Err(StartError::NotAPeer(config.id));
        }
        let security = &config.security;
        security.check(own_entry.is_some()).map_err(StartError::Security)?;
        let certificates = Certificates::load(security).map_err(StartError::Security)?;
        let listen = |port, flag, address| listen(port, flag, address, security, &certificates);
        let bad_data = |cause| StartError::Data { path: config.data.clone(), cause };
        let metered =
            MeteredDisk::new(RealDisk::open(&config.data).map_err(|e| bad_data(e.into()))?);
        let disk = metered.disk.clone();
        let (clients, address) = listen(Port::Grpc, "--listen", &config.listen).await?;
        let (kafka, kafka_address) =
            listen(Port::Kafka, "--kafka-listen", &config.kafka_listen).await?;
        let options = kafka::Options {
            auto_create_topics: config.auto_create_topics,
            default_partitions: config.default_partitions,
            is_single_address: config.kafka_single_address,
            session_timeout_ms: config.kafka_session_timeout_ms,
            idle_timeout: security.idle_timeout,
            log_dir: config.data.display().to_string(),
        };
        let kafka = (kafka, options);
        let http = listen(Port::Http, "--http-listen", &config.http_listen).await?;
        let peers = match (&config.peer_listen, own_entry) {
            (Some(address), Some(_)) => Some(listen(Port::Peer, "--peer-listen", address).await?.0),
            (None, Some(address)) => {
                wait_for_name(address).await;
                let flag =
                    if config.peer_advertise.is_some() { "--peer-advertise" } else { "--peers" };
                Some(listen(Port::Peer, flag, address).await?.0)
            }
            (_, None) => None,
        };

        let (store, worker, lost_its_files) =
            open_store(disk, &config).map_err(|e| bad_data(e.into()))?;
        let threads = worker.spawn().map_err(|e| bad_data(e.into()))?;
        let view = View::on_disk(&config.data.join("view")).unwrap_or_else(|error| {
            tracing::warn!(
                "keeping the metadata's view in memory, as the disk refused it: {error}"
            );
            View::in_memory()
        });
        let host = HostConfig {
            node: config.id,
            nodes: config.founders(),
            client_address: config.advertised(&config.listen, address),
            kafka_address: (config.kafka_advertise.clone())
                .unwrap_or_else(|| config.advertised(&config.kafka_listen, kafka_address)),
            lost_its_files,
            contact: config.contact(),
        };
        let system = System(certificates.clone());
        match Node::start(host, store, view, Arc::new(system)).await {
            Ok(node) => {
                node.metrics.watch(metered, certificates.clone());
                if let Some(admin) = &security.admin {
                    node.require_credentials(admin, security.max_connections_per_user);
                }
                Ok(Self {
                    node,
                    threads,
                    address,
                    clients,
                    kafka_address,
                    kafka,
                    http,
                    peers,
                    certificates,
                })
            }
            Err(error) => {
                drop(threads.stop());
                Err(bad_data(Box::<IdentityError>::new(error)))
            }
        }
    }

    /// Where clients are served.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Where Kafka's clients are served.
    pub fn kafka_address(&self) -> SocketAddr {
        self.kafka_address
    }

    /// Where HTTP is served.
    pub fn http_address(&self) -> SocketAddr {
        self.http.1
    }

    /// Serves until `stop` resolves, then hands leadership over and closes cleanly. On an
    /// error the process should exit at once: nothing more is written or acknowledged.
    pub async fn run_until(self, stop: impl Future<Output = ()>) -> Result<(), RunError> {
        let Self {
            node, threads, clients, kafka: (kafka, options), http, peers, certificates, ..
        } = self;
        let closing = CancellationToken::new();
        let mut clients =
            tokio::spawn(grpc::serve(node.clone(), clients, closing.clone().cancelled_owned()));
        let mut kafka = tokio::spawn(kafka::serve(node.clone(), options, kafka, closing.clone()));
        let mut http = tokio::spawn(http::serve(node.clone(), http.0, closing.clone()));
        let acceptor = node.clone();
        let peers = async {
            match peers {
                Some(listener) => {
                    asof_raft::grpc::serve(listener.into_stream(), move |pipe| {
                        acceptor.accept(pipe)
                    })
                    .await
                }
                None => std::future::pending().await,
            }
        };
        tokio::select! {
            biased;
            fault = node.fault() => return Err(fault.into()),
            ended = &mut clients => return Err(RunError::Listener(format!("{ended:?}"))),
            ended = &mut kafka => return Err(RunError::Listener(format!("{ended:?}"))),
            ended = &mut http => return Err(RunError::Listener(format!("{ended:?}"))),
            ended = peers => return Err(RunError::Listener(format!("{ended:?}"))),
            () = certificates.keep_fresh() => {}
            () = stop.then(|()| node.stop()) => {}
        }
        closing.cancel();
        drop(timeout(CLOSE_TIMEOUT, join3(clients, kafka, http)).await);
        let closed = tokio::task::spawn_blocking(|| threads.stop()).await;
        closed.map_err(io::Error::other).flatten().map_err(RunError::Close)
    }
}

async fn listen(
    port: Port,
    flag: &'static str,
    address: &str,
    security: &Security,
    certificates: &Arc<Certificates>,
) -> Result<(Listener, SocketAddr), StartError> {
    let failed = |cause| StartError::Listen { flag, address: address.to_owned(), cause };
    let resolved: Vec<_> = lookup_host(address).await.map_err(failed)?.collect();
    let (is_guarded, remedy) = match port {
        Port::Peer => (security.peer_tls.is_some(), "--peer-tls-ca"),
        _ => (security.admin.is_some(), "--auth"),
    };
    let is_local = resolved.iter().all(|at| at.ip().to_canonical().is_loopback());
    if !(is_local || is_guarded || security.allow_unauthenticated) {
        return Err(StartError::Exposed { flag, address: address.to_owned(), remedy });
    }
    let tcp = TcpListener::bind(&resolved[..]).await.map_err(failed)?;
    let bound = tcp.local_addr().map_err(failed)?;
    Ok((Listener::new(port, tcp, security, certificates), bound))
}

async fn wait_for_name(address: &str) {
    if let Err(error) = lookup_host(address).await {
        tracing::warn!("waiting for this node's own name, {address}, to resolve: {error}");
        let resolved = async {
            while lookup_host(address).await.is_err() {
                sleep(Duration::from_millis(250)).await;
            }
        };
        drop(timeout(NAME_TIMEOUT, resolved).await);
    }
}

/// Also says whether the node's files had to be set aside, which is worth doing only if
/// there are peers to learn everything from again.
fn open_store(disk: Arc<RealDisk>, config: &Config) -> Result<(Store, Worker, bool), OpenError> {
    let open = || Store::open(disk.clone(), config.store_options());
    let cause = match open() {
        Err(OpenError::ManifestLost) if config.has_peers() => {
            "both copies of the manifest are lost"
        }
        Ok((store, worker)) if config.rejoin && asof_raft::is_removed(&store.node_state()) => {
            worker.close()?;
            "this node was removed from its cluster, and joins it as a new one"
        }
        opened => return opened.map(|(store, worker)| (store, worker, false)),
    };
    let aside = Store::set_aside(&*disk)?;
    tracing::error!("{cause}; its files are now in {aside}");
    open().map(|(store, worker)| (store, worker, true))
}

/// The real world, with what to show a peer.
struct System(Arc<Certificates>);

impl Env for System {
    fn dial(&self, _: Option<NodeId>, address: &str) -> BoxFuture<'static, io::Result<Pipe>> {
        if address.is_empty() {
            return std::future::ready(Err(io::Error::other("its address is not known yet")))
                .boxed();
        }
        asof_raft::grpc::dial(address.to_owned(), self.0.dialler()).boxed()
    }

    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>) {
        tokio::task::spawn_blocking(work);
    }

    fn wall_clock_ms(&self) -> i64 {
        let elapsed = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        i64::try_from(elapsed.as_millis()).unwrap_or(i64::MAX)
    }

    fn random(&self) -> u64 {
        rand::random()
    }
}
