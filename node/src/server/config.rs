//! How to run a node, and what follows from it.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::SocketAddr,
    path::PathBuf,
};

use asof_log::Options;
use asof_proto::NodeId;
use asof_raft::{Contact, PeerAddress};

use crate::access::Security;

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

    pub(super) fn store_options(&self) -> Options {
        let mut options = Options::default();
        options.segment_bytes = self.segment_bytes.unwrap_or(options.segment_bytes);
        options.journal_file_bytes = self.journal_bytes.unwrap_or(options.journal_file_bytes);
        options
    }

    /// Where peers reach this node, if it is to have any.
    pub(super) fn peer_address(&self) -> Option<&String> {
        self.peer_advertise.as_ref().or(self.peers.get(&self.id))
    }

    pub(super) fn has_peers(&self) -> bool {
        !self.join.is_empty() || self.peers.keys().any(|&node| node != self.id)
    }

    pub(super) fn founders(&self) -> BTreeSet<NodeId> {
        let mut founders: BTreeSet<NodeId> = self.peers.keys().copied().collect();
        if !self.join.is_empty() {
            founders.remove(&self.id);
        } else if founders.is_empty() {
            founders.insert(self.id);
        }
        founders
    }

    pub(super) fn contact(&self) -> Contact {
        let text = self.peer_address().cloned().unwrap_or_default();
        Contact {
            own: PeerAddress { text, overrides: self.peer_advertise.is_some() },
            peers: self.peers.clone(),
            seeds: self.join.clone(),
            rack: self.rack.clone().unwrap_or_default(),
        }
    }

    /// What clients are told of a listener that was asked for `listen` and got `bound`.
    pub(super) fn advertised(&self, listen: &str, bound: SocketAddr) -> String {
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
