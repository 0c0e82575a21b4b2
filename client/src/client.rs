//! The handle, and the nodes that it knows.
//!
//! Invariant: a stalled stream never holds up other traffic. Calls and reads
//! have separate connections.

use std::{
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
    time::Duration,
};

use asof_proto::{NodeId, limits::HTTP2_STREAM_WINDOW_BYTES, v1};
use parking_lot::Mutex;

use crate::{
    Error,
    connection::{Connection, Server},
    login::{Authorization, Login, Tls},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_TIMEOUT: Duration = Duration::from_secs(30 * 24 * 60 * 60);

/// A handle to a cluster. Clones share their connections.
#[derive(Clone)]
pub struct Client(Arc<Inner>);

struct Inner {
    listed: Vec<Server>,
    timeout: Duration,
    only_listed: bool,
    tls: Tls,
    authorization: Authorization,
    known: Mutex<Known>,
}

#[derive(Default)]
struct Known {
    advertised: BTreeMap<NodeId, Server>,
    last_to_answer: Option<Server>,
    connections: HashMap<(Server, Traffic), Connection>,
}

/// What a shared connection carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Traffic {
    Calls,
    Reads { window_bytes: u32 },
}

/// Options for a [`Client`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ClientBuilder {
    servers: Vec<String>,
    timeout: Duration,
    only_listed: bool,
    login: Login,
}

impl ClientBuilder {
    /// How long a call, a write or a bounded read may go without progress
    /// before it fails. 5 seconds by default.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Talks to the listed servers and no others, leaving them to forward to
    /// leaders. By default the client learns the cluster's other nodes and uses them too.
    pub fn only_listed_servers(self, only_listed: bool) -> Self {
        Self { only_listed, ..self }
    }

    /// Connects over TLS, to nodes whose certificates these authorities have signed.
    pub fn tls(mut self, ca_pem: impl Into<Vec<u8>>) -> Self {
        self.login.ca_pem = Some(ca_pem.into());
        self
    }

    /// Expects this name in every node's certificate, in place of the host in its address.
    pub fn tls_name(mut self, name: impl Into<String>) -> Self {
        self.login.server_name = Some(name.into());
        self
    }

    /// Logs in as a user. Needs [`Self::tls`].
    pub fn credentials(mut self, user: impl Into<String>, password: impl Into<String>) -> Self {
        self.login.credentials = Some((user.into(), password.into()));
        self
    }

    /// Checks the options. Connects to nothing yet.
    pub fn build(self) -> Result<Client, Error> {
        let (tls, authorization) = self.login.check()?;
        let mut listed = Vec::new();
        for address in &self.servers {
            let server = Server::parse(address.trim())?;
            tls.endpoint(server.uri())?;
            if !listed.contains(&server) {
                listed.push(server);
            }
        }
        if listed.is_empty() {
            return Err(Error::InvalidInput("no server was given".into()));
        }
        if self.timeout.is_zero() {
            return Err(Error::InvalidInput("the timeout must be more than zero".into()));
        }
        let timeout = self.timeout.min(MAX_TIMEOUT);
        let known = Mutex::default();
        Ok(Client(Arc::new(Inner {
            listed,
            timeout,
            only_listed: self.only_listed,
            tls,
            authorization,
            known,
        })))
    }
}

impl Client {
    /// A client with default options. Each server is `HOST:PORT`, and any one
    /// that is live is enough. Connections are made when first needed.
    pub fn new(servers: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, Error> {
        Self::builder(servers).build()
    }

    /// Like [`Self::new`], with options.
    pub fn builder(servers: impl IntoIterator<Item = impl AsRef<str>>) -> ClientBuilder {
        let servers = servers.into_iter().map(|server| server.as_ref().to_owned()).collect();
        ClientBuilder {
            servers,
            timeout: DEFAULT_TIMEOUT,
            only_listed: false,
            login: Login::default(),
        }
    }

    /// How long the client goes without progress before it gives up.
    pub fn timeout(&self) -> Duration {
        self.0.timeout
    }

    pub(crate) fn only_listed(&self) -> bool {
        self.0.only_listed
    }

    /// Whether there may be nodes to use that the client has not been told of.
    pub(crate) fn has_nodes_to_learn(&self) -> bool {
        !self.0.only_listed && self.0.known.lock().advertised.is_empty()
    }

    /// The listed servers in their order, then the learned ones.
    pub(crate) fn servers(&self) -> Vec<Server> {
        let known = self.0.known.lock();
        let learned = known.advertised.values().filter(|server| !self.0.listed.contains(server));
        self.0.listed.iter().chain(learned).cloned().collect()
    }

    /// [`Self::servers`], beginning with the last one that answered.
    pub(crate) fn servers_by_promise(&self) -> Vec<Server> {
        let mut servers = self.servers();
        let last = self.0.known.lock().last_to_answer.clone();
        servers.sort_by_key(|server| Some(server) != last.as_ref());
        servers
    }

    pub(crate) fn note_answer(&self, server: &Server) {
        self.0.known.lock().last_to_answer = Some(server.clone());
    }

    pub(crate) fn learn<'a>(&self, nodes: impl IntoIterator<Item = &'a v1::Node>) {
        if self.0.only_listed {
            return;
        }
        let mut known = self.0.known.lock();
        for node in nodes {
            let Ok(server) = Server::parse(&node.address) else { continue };
            // A name that no certificate can have is of no use.
            if known.advertised.get(&NodeId(node.id)) != Some(&server)
                && self.0.tls.endpoint(server.uri()).is_err()
            {
                continue;
            }
            let old = known.advertised.insert(NodeId(node.id), server.clone());
            if let Some(old) = old.filter(|old| *old != server) {
                known.connections.retain(|(to, _), _| *to != old);
            }
        }
    }

    pub(crate) fn connection(&self, server: &Server, traffic: Traffic) -> Connection {
        let window_bytes = match traffic {
            Traffic::Calls => HTTP2_STREAM_WINDOW_BYTES,
            Traffic::Reads { window_bytes } => window_bytes,
        };
        let mut known = self.0.known.lock();
        let shared = known.connections.entry((server.clone(), traffic));
        shared.or_insert_with(|| self.connect(server, window_bytes)).clone()
    }

    /// A new connection, made on first use.
    pub(crate) fn connect(&self, server: &Server, stream_window_bytes: u32) -> Connection {
        let endpoint = self.0.tls.endpoint(server.uri());
        let endpoint = endpoint.expect("a server is checked when it is listed or learned");
        Connection::new(endpoint, stream_window_bytes, self.0.authorization.clone())
    }

    /// Makes the next use connect afresh. Streams that are open carry on.
    pub(crate) fn distrust(&self, server: &Server, traffic: Traffic) {
        self.0.known.lock().connections.remove(&(server.clone(), traffic));
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("servers", &self.0.listed)
            .field("timeout", &self.0.timeout)
            .finish_non_exhaustive()
    }
}
