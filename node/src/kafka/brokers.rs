//! The cluster as Kafka's clients are shown it: ApiVersions, DescribeCluster and
//! FindCoordinator, and the names that Metadata uses.
//!
//! Invariant: a node that it has met is left out of the brokers only by one that reaches a majority.
//! Clients forget a broker that is not listed, and would be left with the node that is cut off.
//!
//! In single-address mode each node presents itself as the only broker, and all use the same
//! id. A client that loses its node and comes back through another finds one broker that has
//! moved. So KafkaJS never splits a `sendBatch`, even if the metadata changes in the middle of
//! one, and each attempt carries every record.

use asof_kafka::{ApiKey, ErrorCode, Uuid, api_versions, describe_cluster, find_coordinator};
use asof_proto::{GroupId, NodeId, v1::Reason};

use super::{Door, each, errors::Failure};
use crate::call::{CallError, Deadline};

/// No node has this id.
pub(super) const SINGLE_BROKER: i32 = 0;
/// Kafka's names for what is served, each with its level. Clients choose protocols by them.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("transaction.version", 2)];
const GROUP_KEY: i8 = 0;
const TRANSACTION_KEY: i8 = 1;
const BROKER_ENDPOINTS: i8 = 1;
const CONTROLLER_ENDPOINTS: i8 = 2;
/// How long a node that is starting keeps a client waiting, before sending it elsewhere.
const START_TIMEOUT_MS: u32 = 3_000;

#[derive(Default)]
pub(super) struct Broker {
    pub id: i32,
    pub host: String,
    pub port: i32,
    pub rack: Option<String>,
    pub is_up: bool,
}

impl Broker {
    fn new(id: i32, address: &str, rack: Option<String>, is_up: bool) -> Option<Self> {
        let (host, port) = address.rsplit_once(':')?;
        Some(Self {
            id,
            host: host.trim_matches(['[', ']']).to_owned(),
            port: port.parse().ok()?,
            rack,
            is_up,
        })
    }
}

pub(super) fn versions(error_code: ErrorCode) -> api_versions::Response {
    let api = |&key: &ApiKey| {
        let (min_version, max_version) = key.advertised().into_inner();
        api_versions::Api { api_key: key as i16, min_version, max_version }
    };
    let api_keys = ApiKey::ALL.iter().map(api).collect();
    let supported = |&(name, level): &(&str, i16)| api_versions::SupportedFeature {
        name: name.to_owned(),
        min_version: level,
        max_version: level,
    };
    let finalized = |&(name, level): &(&str, i16)| api_versions::FinalizedFeature {
        name: name.to_owned(),
        min_version_level: level,
        max_version_level: level,
    };
    api_versions::Response {
        error_code,
        api_keys,
        throttle_time_ms: 0,
        supported_features: FEATURES.iter().map(supported).collect(),
        finalized_features_epoch: 0,
        finalized_features: FEATURES.iter().map(finalized).collect(),
    }
}

impl Door {
    pub(super) fn broker_id(&self, node: NodeId) -> i32 {
        if self.options.is_single_address { SINGLE_BROKER } else { node.0.cast_signed() }
    }

    /// The nodes that are up, in order of id. A minority cannot tell which are, and lists all.
    pub(super) fn brokers(&self) -> Vec<Broker> {
        let host = &self.node.host;
        let peers = if self.options.is_single_address { Vec::new() } else { host.peers() };
        let others = peers.iter().map(|it| (it.node, it.kafka_address.as_str(), it.live.is_some()));
        let all = others.chain([(self.node.id(), host.kafka_address(), true)]);
        let has_majority = all.clone().filter(|&(.., is_up)| is_up).count() * 2 > peers.len() + 1;
        let cluster = self.node.catalog.cluster().ok().flatten().unwrap_or_default();
        let rack =
            |node: NodeId| Some(cluster.node(node.0)?.rack.clone()).filter(|rack| !rack.is_empty());
        let mut brokers: Vec<_> = all
            .filter(|&(.., is_up)| is_up || !has_majority)
            .filter_map(|(node, address, is_up)| {
                Broker::new(self.broker_id(node), address, rack(node), is_up)
            })
            .collect();
        brokers.sort_by_key(|broker| broker.id);
        brokers
    }

    /// The broker with this id, if it is up.
    pub(super) fn broker(&self, id: i32) -> Option<Broker> {
        self.brokers().into_iter().find(|broker| broker.id == id && broker.is_up)
    }

    /// A partition's leader and its epoch. The single broker always leads, and has no epoch.
    pub(super) fn leader(&self, group: GroupId) -> Option<(i32, i32)> {
        if self.options.is_single_address {
            return Some((SINGLE_BROKER, -1));
        }
        let (node, term) = self.node.host.leader_and_term(group)?;
        Some((self.broker_id(node), i32::try_from(term.0).unwrap_or(i32::MAX)))
    }

    fn cluster(&self) -> u64 {
        self.node.host.founding().map_or(0, |founding| founding.cluster)
    }

    pub(super) fn cluster_id(&self) -> String {
        format!("{:016x}", self.cluster())
    }

    pub(super) fn topic_uuid(&self, topic_id: u64) -> Uuid {
        Uuid(u128::from(self.cluster()) << 64 | u128::from(topic_id))
    }

    /// An error closes the connection: these responses have no way to say "ask another node".
    pub(super) async fn refresh(&self) -> Result<(), String> {
        let refreshed = self.node.refresh_metadata(Deadline::after_ms(START_TIMEOUT_MS)).await;
        refreshed.map_err(|refusal| refusal.message)?;
        if !self.options.is_single_address {
            self.node.wait_to_meet_peers().await;
        }
        Ok(())
    }

    pub(super) async fn describe_cluster(
        &self,
        request: describe_cluster::Request,
    ) -> Result<describe_cluster::Response, String> {
        use describe_cluster::Response;
        if request.endpoint_type != BROKER_ENDPOINTS {
            return Ok(Response {
                error_code: match request.endpoint_type {
                    CONTROLLER_ENDPOINTS => ErrorCode::MISMATCHED_ENDPOINT_TYPE,
                    _ => ErrorCode::UNSUPPORTED_ENDPOINT_TYPE,
                },
                error_message: Some("there are no controllers apart from the brokers".to_owned()),
                ..Response::default()
            });
        }
        self.refresh().await?;
        let broker = |Broker { id, host, port, rack, .. }| describe_cluster::Broker {
            broker_id: id,
            host,
            port,
            rack,
        };
        Ok(Response {
            cluster_id: self.cluster_id(),
            controller_id: self.broker_id(self.node.id()),
            brokers: self.brokers().into_iter().map(broker).collect(),
            cluster_authorized_operations: self
                .cluster_operations(request.include_cluster_authorized_operations),
            ..Response::default()
        })
    }

    pub(super) async fn find_coordinator(
        &self,
        request: find_coordinator::Request,
        version: i16,
    ) -> find_coordinator::Response {
        use find_coordinator::{Coordinator, Request, Response};
        let Request { key, key_type, coordinator_keys } = request;
        let find = |key: String| async move {
            let (Broker { id: node_id, host, port, .. }, failure) =
                match self.coordinator(&key, key_type).await {
                    Ok(broker) => (broker, Failure::default()),
                    Err(failure) => (Broker { id: -1, port: -1, ..Broker::default() }, failure),
                };
            let Failure { code: error_code, message: error_message } = failure;
            Coordinator { key, node_id, host, port, error_code, error_message }
        };
        if version >= 4 {
            let coordinators = each(coordinator_keys.into_iter().map(find).collect()).await;
            return Response { coordinators, ..Response::default() };
        }
        let Coordinator { node_id, host, port, error_code, error_message, .. } = find(key).await;
        Response { node_id, host, port, error_code, error_message, ..Response::default() }
    }

    async fn coordinator(&self, key: &str, key_type: i8) -> Result<Broker, Failure> {
        let unavailable = |why: String| Failure::new(ErrorCode::COORDINATOR_NOT_AVAILABLE, why);
        let node = match key_type {
            GROUP_KEY => Box::pin(self.node.group_coordinator(&self.caller, key, 0)).await,
            TRANSACTION_KEY => Box::pin(self.node.transaction_coordinator(&self.caller, key)).await,
            _ => {
                let message = "only groups and transactions have coordinators";
                return Err(Failure::new(ErrorCode::INVALID_REQUEST, message));
            }
        };
        let id = self.broker_id(node.map_err(|error| match error {
            CallError::Refused(refusal) if refusal.reason() == Reason::Denied => {
                Failure::of_group(refusal.into())
            }
            error => unavailable(error.to_string()),
        })?);
        self.broker(id).ok_or_else(|| unavailable(format!("node {id} is down")))
    }
}
