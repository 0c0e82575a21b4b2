//! A node on a real disk and real sockets.

mod config;
mod error;
mod system;

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use asof_log::{OpenError, RealDisk, Store, Worker, WorkerThreads};
use asof_raft::{HostConfig, IdentityError};
use futures_util::{FutureExt, future::join3};
use tokio::{
    net::{TcpListener, lookup_host},
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::system::System;
pub use self::{
    config::Config,
    error::{RunError, StartError},
};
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
