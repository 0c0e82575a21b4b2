//! Metadata, which also creates the topics that it is asked about, if the node allows it.
//!
//! Invariant: every leader that is named is in the list of brokers.

use asof_kafka::{
    ErrorCode, Uuid,
    metadata::{self, PartitionResponse, Request, Response, Topic, TopicResponse},
};
use asof_proto::v1::{CreateTopicRequest, Reason, Refusal};

use super::{
    Door,
    brokers::{Broker, SINGLE_BROKER},
    distinct, each,
};
use crate::{
    access::{Operation, Resource},
    call::Deadline,
    wire::TopicRecord,
};

/// How many topics one request creates. A client that wants more asks again.
const MAX_CREATIONS: usize = 64;
const CREATION_TIMEOUT_MS: u32 = 10_000;

/// A topic, or the response that says why not.
type Found = Result<TopicRecord, TopicResponse>;

impl Door {
    pub(super) async fn metadata(
        &self,
        request: Request,
        version: i16,
    ) -> Result<Response, String> {
        self.refresh().await?;
        let found = match request.topics.filter(|topics| version > 0 || !topics.is_empty()) {
            Some(topics) => self.find(distinct(topics), request.allow_auto_topic_creation).await,
            None => self
                .node
                .known_topics(&self.caller)
                .map_err(|e| e.message)?
                .into_iter()
                .map(Ok)
                .collect(),
        };
        if !self.options.is_single_address {
            let topics: Vec<_> = found.iter().flatten().collect();
            self.node.wait_out_elections(&topics).await;
        }
        let brokers = self.brokers();
        let describe =
            |found: Found| found.map_or_else(|miss| miss, |t| self.describe(t, &brokers));
        let mut topics: Vec<_> = found.into_iter().map(describe).collect();
        for topic in topics.iter_mut().filter(|_| request.include_topic_authorized_operations) {
            if let (Some(name), ErrorCode::NONE) = (&topic.name, topic.error_code) {
                topic.topic_authorized_operations =
                    self.authorized_operations(Resource::Topic(name));
            }
        }
        let broker = |Broker { id, host, port, rack, .. }| metadata::Broker {
            node_id: id,
            host,
            port,
            rack,
        };
        Ok(Response {
            brokers: brokers.into_iter().map(broker).collect(),
            cluster_id: Some(self.cluster_id()),
            // Any node takes any request.
            controller_id: self.broker_id(self.node.id()),
            topics,
            cluster_authorized_operations: self
                .cluster_operations(request.include_cluster_authorized_operations),
            throttle_time_ms: 0,
        })
    }

    async fn find(&self, asked: Vec<Topic>, may_create: bool) -> Vec<Found> {
        let (by_name, by_id): (Vec<_>, Vec<_>) =
            asked.into_iter().partition(|topic| topic.topic_id == Uuid::default());
        let names = distinct(by_name.into_iter().map(|t| t.name.unwrap_or_default()).collect());
        let wanted: Vec<_> = names.iter().map(|name| (name.as_str(), 0)).collect();
        let mut known = self
            .node
            .look_up(&self.caller, Operation::Describe, wanted.clone(), Deadline::after_ms(0))
            .await;

        let creates = may_create && self.options.auto_create_topics;
        let is_unknown = |refusal: &Refusal| refusal.reason() == Reason::UnknownTopic;
        let missing = names.iter().filter(|name| known.get(name).is_err_and(|e| is_unknown(&e)));
        let is_allowed = |name: &str| self.node.authorize_creation(&self.caller, name).is_ok();
        let missing = missing.filter(|name| is_allowed(name));
        let creations = missing.take(if creates { MAX_CREATIONS } else { 0 }).map(|name| {
            self.node.create_topic(
                &self.caller,
                CreateTopicRequest {
                    name: name.clone(),
                    partitions: Some(self.options.default_partitions),
                    timeout_ms: CREATION_TIMEOUT_MS,
                    ..CreateTopicRequest::default()
                },
            )
        });
        // Whatever became of them, what counts is which topics exist now.
        if !each(creations.collect()).await.is_empty() {
            known = self
                .node
                .look_up(&self.caller, Operation::Describe, wanted, Deadline::after_ms(0))
                .await;
        }

        let by_name = names.iter().map(|name| {
            known.get(name).cloned().map_err(|refusal| TopicResponse {
                name: Some(name.clone()),
                error_code: match refusal.reason() {
                    Reason::Invalid => ErrorCode::INVALID_TOPIC_EXCEPTION,
                    Reason::Denied => ErrorCode::TOPIC_AUTHORIZATION_FAILED,
                    Reason::UnknownTopic if !(creates && is_allowed(name)) => {
                        ErrorCode::UNKNOWN_TOPIC_OR_PARTITION
                    }
                    _ => ErrorCode::LEADER_NOT_AVAILABLE,
                },
                ..TopicResponse::default()
            })
        });
        let mut found: Vec<_> = by_name.collect();
        let ids = distinct(by_id.into_iter().map(|topic| topic.topic_id).collect());
        let topics = self.find_by_id(&ids).await;
        found.extend(ids.into_iter().zip(topics).map(|(topic_id, topic)| {
            let error_code = match topic {
                Ok(Some(topic)) => return Ok(topic),
                Ok(None) => ErrorCode::UNKNOWN_TOPIC_ID,
                Err(_) => ErrorCode::LEADER_NOT_AVAILABLE,
            };
            Err(TopicResponse { topic_id, error_code, ..TopicResponse::default() })
        }));
        found
    }

    /// Each id's topic. One that is missing is known to be only after a quorum check.
    pub(super) async fn find_by_id(
        &self,
        ids: &[Uuid],
    ) -> Vec<Result<Option<TopicRecord>, Refusal>> {
        if ids.is_empty() {
            return Vec::new();
        }
        let synced = self.node.sync_metadata(Deadline::after_ms(0)).await;
        let topics = self.node.known_topics(&self.caller).map(|topics| {
            let by_id = topics.into_iter().map(|topic| (self.topic_uuid(topic.id), topic));
            by_id.collect::<std::collections::BTreeMap<_, _>>()
        });
        let find = |id| match topics.as_ref().map_err(Refusal::clone)?.get(id) {
            Some(topic) => Ok(Some(topic.clone())),
            None => synced.clone().map(|()| None),
        };
        ids.iter().map(find).collect()
    }

    fn describe(&self, topic: TopicRecord, brokers: &[Broker]) -> TopicResponse {
        let is_up = |id: &i32| brokers.iter().any(|broker| broker.id == *id && broker.is_up);
        let partition = |partition: u32| {
            let replica_nodes: Vec<_> = match self.options.is_single_address {
                true => vec![SINGLE_BROKER],
                false => topic.holders(partition).iter().map(|&n| self.broker_id(n)).collect(),
            };
            let (isr_nodes, offline_replicas) = replica_nodes.iter().partition(|id| is_up(id));
            let leader = self.leader(topic.group(partition)).filter(|(id, _)| is_up(id));
            let (leader_id, leader_epoch) = leader.unwrap_or((-1, -1));
            PartitionResponse {
                error_code: leader.map_or(ErrorCode::LEADER_NOT_AVAILABLE, |_| ErrorCode::NONE),
                partition_index: partition.cast_signed(),
                leader_id,
                leader_epoch,
                replica_nodes,
                isr_nodes,
                offline_replicas,
            }
        };
        TopicResponse {
            partitions: (0..topic.partitions).map(partition).collect(),
            topic_id: self.topic_uuid(topic.id),
            name: Some(topic.name),
            ..TopicResponse::default()
        }
    }
}
