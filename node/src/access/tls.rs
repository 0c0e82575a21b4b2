//! A node's certificates, and keeping them in step with their files.
//!
//! Invariant: certificates are put to use only if they pass every check that can be made here,
//! so a bad or half-written file leaves the old ones in place, for clients and peers alike. The
//! other end is a node only if its certificate comes from the peers' authority *and* has the
//! peers' name.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
    time::Duration,
};

use parking_lot::{Mutex, RwLock};
use rustls::{
    RootCertStore, ServerConfig,
    client::{WebPkiServerVerifier, danger::ServerCertVerifier, verify_server_name},
    crypto::CryptoProvider,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tonic::transport::{self, ClientTlsConfig};

use super::{Identity, PeerTls, Security, expiry::first_expiry};

const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FILE_BYTES: u64 = 1 << 20;
const H2: &[u8] = b"h2";

/// Which listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Port {
    Grpc,
    Kafka,
    Http,
    Peer,
}

/// The server's end of TLS on one listener.
#[derive(Clone)]
pub(super) struct Acceptor {
    config: Arc<ServerConfig>,
    /// What the client's certificate must be valid for.
    name: Option<ServerName<'static>>,
}

impl Acceptor {
    pub(super) async fn accept<T: AsyncRead + AsyncWrite + Unpin>(
        self,
        io: T,
    ) -> io::Result<TlsStream<T>> {
        let stream = TlsAcceptor::from(self.config).accept(io).await?;
        if let Some(name) = &self.name {
            let leaf = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
            (leaf.ok_or(rustls::Error::NoCertificatesPresented))
                .and_then(|leaf| verify_server_name(&ParsedCertificate::try_from(leaf)?, name))
                .map_err(|_| io::Error::other("its certificate lacks --peer-tls-name"))?;
        }
        Ok(stream)
    }
}

struct ForClients {
    grpc: Acceptor,
    /// Without ALPN, which Kafka's clients do not use and HTTP/1.1 does not need.
    others: Acceptor,
}

struct ForPeers {
    acceptor: Acceptor,
    dialler: ClientTlsConfig,
}

type Contents = Result<Vec<Vec<u8>>, String>;

/// Where the certificates come from.
struct Sources {
    clients: Option<Identity>,
    peers: Option<PeerTls>,
}

/// What was made of them.
struct Current {
    clients: Option<ForClients>,
    peers: Option<ForPeers>,
    expiries: Vec<(&'static str, u64)>,
}

impl Sources {
    fn read(&self) -> Contents {
        let clients = self.clients.iter().flat_map(Identity::paths);
        let paths: Vec<_> = clients.chain(self.peers.iter().flat_map(PeerTls::paths)).collect();
        read_all(&paths)
    }

    fn build(&self, files: &[Vec<u8>]) -> Result<Current, String> {
        let (first, rest) = files.split_at(self.clients.as_ref().map_or(0, |it| it.paths().len()));
        let files =
            [("clients", first.first()), ("peers", rest.first()), ("authority", rest.get(2))];
        let expiry = |(name, pem): (_, Option<&Vec<u8>>)| Some((name, first_expiry(pem?)?));
        Ok(Current {
            expiries: files.into_iter().filter_map(expiry).collect(),
            clients: self.clients.as_ref().map(|it| it.build(first)).transpose()?,
            peers: self.peers.as_ref().map(|it| it.build(rest)).transpose()?,
        })
    }
}

fn read_all(paths: &[&Path]) -> Contents {
    let read = |path: &&Path| {
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes))
            .map_err(|error| format!("cannot read {path:?}: {error}"))?;
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(format!("{path:?} is too large for a certificate or a key"));
        }
        Ok(bytes.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&bytes).to_vec())
    };
    paths.iter().map(read).collect()
}

#[allow(deprecated, reason = "it lacks post-quantum key exchange, which docs/security.md says")]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The parser's own errors are left out, since they may quote the file.
fn certificates(path: &Path, pem: &[u8]) -> Result<Vec<CertificateDer<'static>>, String> {
    let all: Option<Vec<_>> = CertificateDer::pem_slice_iter(pem).map(Result::ok).collect();
    all.filter(|all| !all.is_empty()).ok_or_else(|| format!("{path:?} is not a PEM certificate"))
}

fn server_config(
    Identity { cert, key }: &Identity,
    files: &[Vec<u8>],
    verifier: Arc<dyn ClientCertVerifier>,
) -> Result<ServerConfig, String> {
    let chain = certificates(cert, &files[0])?;
    let secret = PrivateKeyDer::from_pem_slice(&files[1])
        .map_err(|_| format!("{key:?} is not a PEM private key, or is encrypted"))?;
    (ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions())
        .and_then(|it| it.with_client_cert_verifier(verifier).with_single_cert(chain, secret))
        .map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => format!("{key:?} is not the key of {cert:?}"),
            error => format!("cannot use {cert:?} with {key:?}: {error}"),
        })
}

fn for_grpc(mut config: ServerConfig) -> Arc<ServerConfig> {
    config.alpn_protocols = vec![H2.to_vec()];
    Arc::new(config)
}

impl Identity {
    fn paths(&self) -> Vec<&Path> {
        vec![&self.cert, &self.key]
    }

    fn build(&self, files: &[Vec<u8>]) -> Result<ForClients, String> {
        let config = server_config(self, files, WebPkiClientVerifier::no_client_auth())?;
        Ok(ForClients {
            grpc: Acceptor { config: for_grpc(config.clone()), name: None },
            others: Acceptor { config: Arc::new(config), name: None },
        })
    }
}

impl PeerTls {
    fn paths(&self) -> Vec<&Path> {
        vec![&self.identity.cert, &self.identity.key, &self.ca]
    }

    fn build(&self, files: &[Vec<u8>]) -> Result<ForPeers, String> {
        let Self { identity: Identity { cert, .. }, ca, name } = self;
        let peer = ServerName::try_from(name.clone())
            .map_err(|_| format!("--peer-tls-name {name:?} is not a DNS name"))?;
        let bad_ca = |error: &dyn std::error::Error| format!("cannot trust {ca:?}: {error}");
        let mut roots = RootCertStore::empty();
        for root in certificates(ca, &files[2])? {
            roots.add(root).map_err(|error| bad_ca(&error))?;
        }
        let roots = Arc::new(roots);
        let of_clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
        let of_clients = of_clients.build().map_err(|error| bad_ca(&error))?;
        let of_servers = WebPkiServerVerifier::builder_with_provider(roots, provider());
        let of_servers = of_servers.build().map_err(|error| bad_ca(&error))?;

        let (chain, now) = (certificates(cert, &files[0])?, UnixTime::now());
        (of_servers.verify_server_cert(&chain[0], &chain[1..], &peer, &[], now).map(drop))
            .and_then(|()| of_clients.verify_client_cert(&chain[0], &chain[1..], now).map(drop))
            .map_err(|error| {
                format!(
                    "other nodes would refuse {cert:?}: it must be signed by {ca:?}, have the DNS \
                     name {name:?}, and allow both serverAuth and clientAuth ({error})"
                )
            })?;
        let config = for_grpc(server_config(&self.identity, files, of_clients)?);
        let dialler = (ClientTlsConfig::new().domain_name(name))
            .ca_certificate(transport::Certificate::from_pem(&files[2]))
            .identity(transport::Identity::from_pem(&files[0], &files[1]));
        Ok(ForPeers { acceptor: Acceptor { config, name: Some(peer) }, dialler })
    }
}

/// Whichever certificates the node has.
pub(crate) struct Certificates {
    sources: Sources,
    /// What the files held when last looked at, good or bad.
    seen: Mutex<Contents>,
    current: RwLock<Current>,
}

impl Certificates {
    pub(crate) fn load(security: &Security) -> Result<Arc<Self>, String> {
        let sources = Sources { clients: security.tls.clone(), peers: security.peer_tls.clone() };
        let files = sources.read()?;
        let current = RwLock::new(sources.build(&files)?);
        Ok(Arc::new(Self { sources, seen: Mutex::new(Ok(files)), current }))
    }

    fn reload(&self) {
        let (files, mut seen) = (self.sources.read(), self.seen.lock());
        if files == *seen {
            return;
        }
        match files.as_ref().map_err(String::clone).and_then(|files| self.sources.build(files)) {
            Ok(new) => {
                *self.current.write() = new;
                tracing::info!("reloaded the certificates");
            }
            Err(why) => tracing::error!("keeping the old certificates: {why}"),
        }
        *seen = files;
    }

    /// Never returns. Connections that are open keep the certificates they began with.
    pub(crate) async fn keep_fresh(self: Arc<Self>) {
        while self.sources.clients.is_some() || self.sources.peers.is_some() {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            let this = self.clone();
            drop(tokio::task::spawn_blocking(move || this.reload()).await);
        }
        std::future::pending().await
    }

    pub(super) fn acceptor(&self, port: Port) -> Option<Acceptor> {
        let current = self.current.read();
        Some(match port {
            Port::Grpc => current.clients.as_ref()?.grpc.clone(),
            Port::Kafka | Port::Http => current.clients.as_ref()?.others.clone(),
            Port::Peer => current.peers.as_ref()?.acceptor.clone(),
        })
    }

    /// What each file in use is for, and when the first certificate in it expires.
    pub(crate) fn expiries(&self) -> Vec<(&'static str, u64)> {
        self.current.read().expiries.clone()
    }

    /// The client's end of TLS, for dialling another node.
    pub(crate) fn dialler(&self) -> Option<ClientTlsConfig> {
        self.current.read().peers.as_ref().map(|peers| peers.dialler.clone())
    }
}
