//! What `serve` was told, and whether it adds up to a node.
//!
//! Invariant: defaults are filled in last, so that they never hide the file's values.

use std::path::PathBuf;

use asof_node::Config;
use asof_proto::NodeId;
use clap::{Args, builder::BoolishValueParser};

use super::security::SecuritySettings;
use crate::values::{
    Address, DEFAULT_HTTP_LISTEN, DEFAULT_KAFKA_LISTEN, DEFAULT_LISTEN, Peers, Seeds,
    parse_file_bytes, parse_host, parse_id, parse_partitions, parse_rack, parse_reachable,
    parse_session_ms,
};

#[derive(Args, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// This node's number, which no other node has [default in a cluster of one: 1]
    #[arg(long, env = "ASOF_ID", value_parser = parse_id)]
    pub id: Option<NodeId>,

    /// The directory that holds this node's data, created if it is missing [required]
    #[arg(long, env = "ASOF_DATA", value_name = "DIR")]
    pub data: Option<PathBuf>,

    /// Each founder's address for Raft traffic; any other node joins them [default: a cluster of one]
    #[arg(long, env = "ASOF_PEERS", value_name = "ID=HOST:PORT,...")]
    pub peers: Option<Peers>,

    /// Join the cluster of the nodes that take Raft traffic here; any one that is up is enough
    #[arg(long, env = "ASOF_JOIN", value_name = "HOST:PORT,...")]
    pub join: Option<Seeds>,

    /// Where other nodes reach this one [default: this node's entry in --peers]
    #[arg(long, env = "ASOF_PEER_ADVERTISE", value_name = "HOST:PORT", value_parser = parse_reachable)]
    pub peer_advertise: Option<Address>,

    /// If this node has been removed from its cluster, set its files aside and join as a new one
    #[arg(long, env = "ASOF_REJOIN", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub rejoin: Option<bool>,

    /// This node's rack or zone; a partition's replicas are spread over as many as there are
    #[arg(long, env = "ASOF_RACK", value_name = "NAME", value_parser = parse_rack)]
    pub rack: Option<String>,

    /// Where to take gRPC clients [default: 127.0.0.1:7400]
    #[arg(long, env = "ASOF_LISTEN", value_name = "HOST:PORT")]
    pub listen: Option<Address>,

    /// Where to take Raft traffic [default: where other nodes reach this one]
    #[arg(long, env = "ASOF_PEER_LISTEN", value_name = "HOST:PORT")]
    pub peer_listen: Option<Address>,

    /// The host that clients are told to use for this node, if not the one in --listen
    #[arg(long, env = "ASOF_ADVERTISE_HOST", value_name = "NAME", value_parser = parse_host)]
    pub advertise_host: Option<String>,

    /// Where to take Kafka clients [default: 127.0.0.1:9092]
    #[arg(long, env = "ASOF_KAFKA_LISTEN", value_name = "HOST:PORT")]
    pub kafka_listen: Option<Address>,

    /// The address that Kafka clients are told to use, such as a load balancer's or a NAT's
    #[arg(long, env = "ASOF_KAFKA_ADVERTISE", value_name = "HOST:PORT", value_parser = parse_reachable)]
    pub kafka_advertise: Option<Address>,

    /// Show Kafka clients one broker that leads everything. Set it on every node or on none
    #[arg(long, env = "ASOF_KAFKA_SINGLE_ADDRESS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub kafka_single_address: Option<bool>,

    /// Drop a member of Kafka's consumer protocol (KIP-848) that is silent for this long [default: 45s]
    #[arg(long, env = "ASOF_KAFKA_SESSION_TIMEOUT", value_name = "DURATION", value_parser = parse_session_ms)]
    pub kafka_session_timeout: Option<u32>,

    /// Create a topic when a Kafka client asks for one that does not exist
    #[arg(long, env = "ASOF_AUTO_CREATE_TOPICS", value_name = "BOOL", value_parser = BoolishValueParser::new())]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    pub auto_create_topics: Option<bool>,

    /// Partitions of a topic that a Kafka client creates without saying how many [default: 1]
    #[arg(long, env = "ASOF_DEFAULT_PARTITIONS", value_name = "N", value_parser = parse_partitions)]
    pub default_partitions: Option<u32>,

    /// Where to serve HTTP: probes, metrics and the schema registry [default: 127.0.0.1:8081]
    #[arg(long, env = "ASOF_HTTP_LISTEN", value_name = "HOST:PORT")]
    pub http_listen: Option<Address>,

    /// A segment file takes no more entries once it is this long [default: 128 MiB]
    #[arg(long, env = "ASOF_SEGMENT_BYTES", value_name = "N", value_parser = parse_file_bytes)]
    pub segment_bytes: Option<u64>,

    /// The size of the journal that all partitions share [default: 48 MiB]
    #[arg(long, env = "ASOF_JOURNAL_BYTES", value_name = "N", value_parser = parse_file_bytes)]
    pub journal_bytes: Option<u64>,

    /// How to write the log [default: text]
    #[arg(long, env = "ASOF_LOG_FORMAT", value_name = "FORMAT")]
    pub log_format: Option<crate::logging::Format>,

    #[command(flatten)]
    pub security: SecuritySettings,
}

impl Settings {
    /// Takes from `fallback` whatever is not set here.
    pub fn or(self, fallback: Self) -> Self {
        Self {
            id: self.id.or(fallback.id),
            data: self.data.or(fallback.data),
            peers: self.peers.or(fallback.peers),
            join: self.join.or(fallback.join),
            peer_advertise: self.peer_advertise.or(fallback.peer_advertise),
            rejoin: self.rejoin.or(fallback.rejoin),
            rack: self.rack.or(fallback.rack),
            listen: self.listen.or(fallback.listen),
            peer_listen: self.peer_listen.or(fallback.peer_listen),
            advertise_host: self.advertise_host.or(fallback.advertise_host),
            kafka_listen: self.kafka_listen.or(fallback.kafka_listen),
            kafka_advertise: self.kafka_advertise.or(fallback.kafka_advertise),
            kafka_single_address: self.kafka_single_address.or(fallback.kafka_single_address),
            kafka_session_timeout: self.kafka_session_timeout.or(fallback.kafka_session_timeout),
            auto_create_topics: self.auto_create_topics.or(fallback.auto_create_topics),
            default_partitions: self.default_partitions.or(fallback.default_partitions),
            http_listen: self.http_listen.or(fallback.http_listen),
            segment_bytes: self.segment_bytes.or(fallback.segment_bytes),
            journal_bytes: self.journal_bytes.or(fallback.journal_bytes),
            log_format: self.log_format.or(fallback.log_format),
            security: self.security.or(fallback.security),
        }
    }

    /// The node's configuration, or what is wrong.
    pub fn into_config(self) -> Result<Config, String> {
        let data = self.data.ok_or("--data is required: the directory for this node's data")?;
        let peers = self.peers.map(|peers| peers.0).unwrap_or_default();
        let listed = || peers.keys().map(NodeId::to_string).collect::<Vec<_>>().join(", ");
        let id = match self.id {
            None if self.join.is_some() => {
                return Err("--join needs --id: a number that no other node has".to_owned());
            }
            None if peers.is_empty() => NodeId(1),
            None => return Err(format!("--id is required: which of {} is this node?", listed())),
            Some(id) if peers.contains_key(&id) || self.peer_advertise.is_some() => id,
            Some(_) if self.join.is_some() => {
                return Err(
                    "--join needs --peer-advertise: where other nodes reach this one".into()
                );
            }
            Some(id) if peers.is_empty() => id,
            Some(id) => {
                return Err(format!(
                    "--id {id} is not in --peers, which lists {}; to join them, add --peer-advertise",
                    listed()
                ));
            }
        };
        let peer_listen =
            self.peer_listen.as_ref().or(self.peer_advertise.as_ref()).or(peers.get(&id));
        let listen = self.listen.map_or_else(|| DEFAULT_LISTEN.parse(), Ok)?;
        if !listen.has_any_port() && peer_listen == Some(&listen) {
            return Err(format!(
                "clients and peers cannot share {listen}: --listen and this node's address \
                 for peers need different ports"
            ));
        }
        let kafka_listen = self.kafka_listen.map_or_else(|| DEFAULT_KAFKA_LISTEN.parse(), Ok)?;
        let others = [Some(&listen), peer_listen];
        if !kafka_listen.has_any_port() && others.contains(&Some(&kafka_listen)) {
            return Err(format!(
                "--kafka-listen cannot share {kafka_listen} with another listener"
            ));
        }
        let http_listen = self.http_listen.map_or_else(|| DEFAULT_HTTP_LISTEN.parse(), Ok)?;
        let is_taken = others.contains(&Some(&http_listen)) || http_listen == kafka_listen;
        if !http_listen.has_any_port() && is_taken {
            return Err(format!("--http-listen cannot share {http_listen} with another listener"));
        }
        let mut config = Config::new(id, data);
        config.http_listen = http_listen.to_string();
        config.peers = peers.iter().map(|(id, address)| (*id, address.to_string())).collect();
        config.join = self.join.iter().flat_map(|seeds| &seeds.0).map(Address::to_string).collect();
        config.peer_advertise = self.peer_advertise.as_ref().map(Address::to_string);
        config.rejoin = self.rejoin.unwrap_or(false);
        config.rack = self.rack;
        config.listen = listen.to_string();
        config.peer_listen = self.peer_listen.as_ref().map(Address::to_string);
        config.advertise_host = self.advertise_host;
        config.kafka_listen = kafka_listen.to_string();
        config.kafka_advertise = self.kafka_advertise.as_ref().map(Address::to_string);
        config.kafka_single_address = self.kafka_single_address.unwrap_or(false);
        config.kafka_session_timeout_ms =
            self.kafka_session_timeout.unwrap_or(config.kafka_session_timeout_ms);
        config.auto_create_topics = self.auto_create_topics.unwrap_or(false);
        config.default_partitions = self.default_partitions.unwrap_or(config.default_partitions);
        config.segment_bytes = self.segment_bytes;
        config.journal_bytes = self.journal_bytes;
        config.security = self.security.into_security()?;
        Ok(config)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(id: Option<u32>, peers: Option<&str>) -> Settings {
        let peers = peers.map(|peers| peers.parse().unwrap());
        Settings { id: id.map(NodeId), data: Some("d".into()), peers, ..Settings::default() }
    }

    #[test]
    fn a_directory_alone_makes_a_cluster_of_one() {
        let config = settings(None, None).into_config().unwrap();
        assert_eq!((config.id, config.peers.len()), (NodeId(1), 0));
        assert_eq!(config.listen, "127.0.0.1:7400");
    }

    #[test]
    fn settings_that_do_not_add_up_say_why() {
        for (settings, complaint) in [
            (Settings::default(), "--data is required"),
            (settings(None, Some("1=a:1,2=b:1")), "--id is required: which of 1, 2"),
            (Settings { join: "a:1".parse().ok(), ..settings(None, None) }, "needs --id"),
            (Settings { join: "a:1".parse().ok(), ..settings(Some(4), None) }, "--peer-advertise"),
            (settings(Some(3), Some("1=a:1,2=b:1")), "--id 3 is not in --peers"),
            (settings(Some(1), Some("1=127.0.0.1:7400")), "cannot share 127.0.0.1:7400"),
            (settings(Some(1), Some("1=127.0.0.1:9092")), "cannot share 127.0.0.1:9092"),
            (settings(Some(1), Some("1=127.0.0.1:8081")), "cannot share 127.0.0.1:8081"),
        ] {
            let error = settings.into_config().err().unwrap();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
