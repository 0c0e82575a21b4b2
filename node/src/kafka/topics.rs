//! CreateTopics, CreatePartitions and DeleteTopics.

use asof_kafka::{ErrorCode, Uuid, create_partitions, create_topics, delete_topics};
use asof_proto::v1::{self, AlterTopicRequest, CreateTopicRequest, DeleteTopicRequest};

use super::{
    Door,
    configs::{settings, source},
    distinct, each,
    errors::Failure,
    repeated, timeout_ms,
};
use crate::{
    access::Operation,
    call::Deadline,
    catalog::topic::{check_name, check_size, unknown_topic},
    wire::TopicRecord,
};

/// In place of a count: let the node choose.
const DEFAULT: i32 = -1;

fn no_assignments() -> Failure {
    let message = "replicas are placed by the cluster; give counts, not assignments";
    Failure::new(ErrorCode::INVALID_REPLICA_ASSIGNMENT, message)
}

impl Door {
    pub(super) async fn create_topics(
        &self,
        request: create_topics::Request,
    ) -> create_topics::Response {
        use create_topics::{ConfigResponse, Request, Response, TopicResponse};
        let Request { mut topics, timeout_ms: asked_ms, validate_only } = request;
        let twice = &repeated(topics.iter().map(|topic| topic.name.clone()));
        let mut seen = std::collections::BTreeSet::new();
        topics.retain(|topic| seen.insert(topic.name.clone()));
        let answers = topics.into_iter().map(|topic| async move {
            let none = TopicResponse { name: topic.name.clone(), ..TopicResponse::default() };
            let created = match twice.contains(&topic.name) {
                true => Err(Failure::named_twice()),
                false => Box::pin(self.create(topic, timeout_ms(asked_ms), validate_only)).await,
            };
            let topic = match created {
                Ok(topic) => topic,
                Err(Failure { code: error_code, message: error_message }) => {
                    let configs = Some(Vec::new());
                    return TopicResponse { error_code, error_message, configs, ..none };
                }
            };
            let configs = topic.settings.iter().map(|(name, value)| ConfigResponse {
                name: name.clone(),
                value: Some(value.clone()),
                config_source: source(&topic, name),
                ..ConfigResponse::default()
            });
            TopicResponse {
                topic_id: if validate_only { Uuid::default() } else { self.topic_uuid(topic.id) },
                num_partitions: topic.partitions.cast_signed(),
                replication_factor: topic.replicas as i16,
                configs: Some(configs.collect()),
                ..none
            }
        });
        Response { throttle_time_ms: 0, topics: each(answers.collect()).await }
    }

    /// The service layer has one refusal for every bad value, so each is put to it by itself.
    async fn create(
        &self,
        topic: create_topics::Topic,
        timeout_ms: u32,
        validate_only: bool,
    ) -> Result<v1::Topic, Failure> {
        let blame = |code| move |refusal| Failure::new(code, refusal);
        check_name(&topic.name).map_err(blame(ErrorCode::INVALID_TOPIC_EXCEPTION))?;
        if !topic.assignments.is_empty() {
            return Err(no_assignments());
        }
        let count = |asked: i32| (asked != DEFAULT).then(|| u32::try_from(asked).unwrap_or(0));
        let partitions = count(topic.num_partitions).unwrap_or(self.options.default_partitions);
        let replicas = count(topic.replication_factor.into());
        check_size(1, replicas.unwrap_or(1), self.node.active_count())
            .map_err(blame(ErrorCode::INVALID_REPLICATION_FACTOR))?;
        let request = CreateTopicRequest {
            name: topic.name,
            partitions: Some(partitions),
            replicas,
            settings: settings(topic.configs.into_iter().map(|c| (c.name, c.value)))?,
            timeout_ms,
            validate_only,
            ..CreateTopicRequest::default()
        };
        let mut failure = match self.node.create_topic(&self.caller, request.clone()).await {
            Ok(topic) => return Ok(topic),
            Err(error) => Failure::of_topic(error, ErrorCode::INVALID_CONFIG),
        };
        let smallest = CreateTopicRequest { partitions: Some(1), validate_only: true, ..request };
        if failure.code == ErrorCode::INVALID_CONFIG
            && self.node.create_topic(&self.caller, smallest).await.is_ok()
        {
            failure.code = ErrorCode::INVALID_PARTITIONS;
        }
        Err(failure)
    }

    pub(super) async fn create_partitions(
        &self,
        request: create_partitions::Request,
    ) -> create_partitions::Response {
        use create_partitions::{Request, Response, TopicResponse};
        let Request { mut topics, timeout_ms: asked_ms, validate_only } = request;
        let twice = &repeated(topics.iter().map(|topic| topic.name.clone()));
        let mut seen = std::collections::BTreeSet::new();
        topics.retain(|topic| seen.insert(topic.name.clone()));
        let answers = topics.into_iter().map(|topic| async move {
            let grown = match twice.contains(&topic.name) {
                true => Err(Failure::named_twice()),
                false => Box::pin(self.grow(&topic, timeout_ms(asked_ms), validate_only)).await,
            };
            let Failure { code, message } = grown.err().unwrap_or_default();
            TopicResponse { name: topic.name, error_code: code, error_message: message }
        });
        Response { throttle_time_ms: 0, results: each(answers.collect()).await }
    }

    async fn grow(
        &self,
        asked: &create_partitions::Topic,
        timeout_ms: u32,
        validate_only: bool,
    ) -> Result<(), Failure> {
        let topic = self.existing(&asked.name, Operation::Alter).await?;
        let partitions = u32::try_from(asked.count).unwrap_or(0);
        if partitions <= topic.partitions {
            let message = format!("{:?} already has {} partitions", topic.name, topic.partitions);
            return Err(Failure::new(ErrorCode::INVALID_PARTITIONS, message));
        }
        // KafkaJS sends an empty list for none.
        if asked.assignments.as_ref().is_some_and(|assignments| !assignments.is_empty()) {
            return Err(no_assignments());
        }
        let grown = self.node.alter_topic(
            &self.caller,
            AlterTopicRequest {
                name: topic.name,
                partitions: Some(partitions),
                timeout_ms,
                validate_only,
                ..AlterTopicRequest::default()
            },
        );
        grown.await.map(drop).map_err(|e| Failure::of_topic(e, ErrorCode::INVALID_PARTITIONS))
    }

    /// The topic that a change is meant for, if the caller has the right that it needs.
    pub(super) async fn existing(
        &self,
        name: &str,
        right: Operation,
    ) -> Result<TopicRecord, Failure> {
        let known =
            self.node.look_up(&self.caller, right, vec![(name, 0)], Deadline::after_ms(0)).await;
        let found = check_name(name).map_err(|_| unknown_topic(name)).and(known.get(name).cloned());
        found.map_err(|refusal| Failure::of_topic(refusal, ErrorCode::INVALID_REQUEST))
    }

    pub(super) async fn delete_topics(
        &self,
        request: delete_topics::Request,
    ) -> delete_topics::Response {
        use delete_topics::{Request, Response, Topic, TopicResponse};
        let Request { mut topics, topic_names, timeout_ms: asked_ms } = request;
        let named = |name| Topic { name: Some(name), topic_id: Uuid::default() };
        topics.extend(topic_names.into_iter().map(named));
        let twice = &repeated(topics.iter().cloned());
        let topics = distinct(topics);
        let ids: Vec<_> = topics.iter().map(|topic| topic.topic_id).collect();
        let by_id = self.find_by_id(&ids).await;
        let answers = topics.into_iter().zip(by_id).map(|(asked, by_id)| async move {
            let found = match (&asked.name, asked.topic_id) {
                _ if twice.contains(&asked) => Err(Failure::named_twice()),
                (Some(name), Uuid(0)) => self.existing(name, Operation::Delete).await,
                (None, Uuid(1..)) => match by_id {
                    Ok(Some(topic)) => Ok(topic),
                    Ok(None) => Err(Failure::new(ErrorCode::UNKNOWN_TOPIC_ID, "no such topic")),
                    Err(refusal) => Err(Failure::of_topic(refusal, ErrorCode::INVALID_REQUEST)),
                },
                _ => Err(Failure::new(ErrorCode::INVALID_REQUEST, "give either a name or an id")),
            };
            let (Topic { name, topic_id }, failure) = match found {
                Err(failure) => (asked, failure),
                Ok(TopicRecord { name, id, .. }) => {
                    let topic = Topic { name: Some(name.clone()), topic_id: self.topic_uuid(id) };
                    let timeout_ms = timeout_ms(asked_ms);
                    let request = DeleteTopicRequest { name, topic_id: id, timeout_ms };
                    let error = Box::pin(self.node.delete_topic(&self.caller, request)).await.err();
                    let failure = error.map(|e| Failure::of_topic(e, ErrorCode::INVALID_REQUEST));
                    (topic, failure.unwrap_or_default())
                }
            };
            TopicResponse {
                name,
                topic_id,
                error_code: failure.code,
                error_message: failure.message,
            }
        });
        Response { throttle_time_ms: 0, responses: each(answers.collect()).await }
    }
}
