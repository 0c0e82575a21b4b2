//! What an operator's tools ask: reassignments, elections, log directories and producers.

use std::collections::{BTreeMap, BTreeSet};

use asof_kafka::{
    ErrorCode, alter_partition_reassignments, describe_log_dirs, describe_producers, elect_leaders,
    list_partition_reassignments,
};
use asof_proto::{
    batch::next_sequence,
    v1::{MovePartitionRequest, Reason, Refusal},
};

use super::{Door, each, errors::Failure, timeout_ms};
use crate::{
    access::Operation,
    call::Deadline,
    partition::Partition,
    service::Target,
    wire::{ProducerRecord, TopicRecord},
};

const PREFERRED_ELECTION: i8 = 0;

/// Each topic's partitions, without repeats.
type Wanted = BTreeMap<String, BTreeSet<i32>>;

fn wanted(topics: impl IntoIterator<Item = (String, Vec<i32>)>) -> Wanted {
    let mut wanted = Wanted::new();
    for (name, partitions) in topics {
        wanted.entry(name).or_default().extend(partitions);
    }
    wanted
}

/// A topic's partitions that are `wanted`, or with nothing named, all of them.
fn chosen<'a>(
    topic: &'a TopicRecord,
    wanted: Option<&'a Wanted>,
) -> impl Iterator<Item = u32> + 'a {
    let named = wanted.map(|wanted| wanted.get(&topic.name));
    let count = if named == Some(None) { 0 } else { topic.partitions };
    (0..count).filter(move |p| named.flatten().is_none_or(|named| named.contains(&p.cast_signed())))
}

fn signed(nodes: impl IntoIterator<Item = u32>) -> Vec<i32> {
    nodes.into_iter().map(u32::cast_signed).collect()
}

fn of_cluster(refusal: Refusal) -> Failure {
    Failure::of_topic(refusal, ErrorCode::INVALID_REQUEST)
}

impl Door {
    async fn topics_for(
        &self,
        right: Operation,
        asked_ms: i32,
    ) -> Result<Vec<TopicRecord>, Refusal> {
        self.node.latest_topics(&self.caller, right, Deadline::after_ms(timeout_ms(asked_ms))).await
    }

    pub(super) async fn alter_reassignments(
        &self,
        request: alter_partition_reassignments::Request,
    ) -> alter_partition_reassignments::Response {
        use alter_partition_reassignments::{PartitionResponse, Response, TopicResponse};
        let topics = match self.topics_for(Operation::Alter, request.timeout_ms).await {
            Ok(topics) => topics,
            Err(refusal) => {
                let Failure { code: error_code, message: error_message } = of_cluster(refusal);
                return Response { error_code, error_message, ..Response::default() };
            }
        };
        let mut responses = Vec::new();
        for topic in request.topics {
            let (name, known) = (&topic.name, topics.iter().find(|it| it.name == topic.name));
            let answers = topic.partitions.into_iter().map(|it| async move {
                let partition = it.partition_index.cast_unsigned();
                let is_still = known.is_some_and(|topic| {
                    partition < topic.partitions && !topic.placement(partition).is_moving()
                });
                let failure = match it.replicas {
                    None if is_still => {
                        Failure::new(ErrorCode::NO_REASSIGNMENT_IN_PROGRESS, "it is not moving")
                    }
                    Some(nodes) if nodes.is_empty() => Failure::new(
                        ErrorCode::INVALID_REPLICA_ASSIGNMENT,
                        "name at least one node",
                    ),
                    nodes => {
                        let request = MovePartitionRequest {
                            topic: name.clone(),
                            partition,
                            nodes: nodes.into_iter().flatten().map(i32::cast_unsigned).collect(),
                            timeout_ms: timeout_ms(request.timeout_ms),
                        };
                        let moved = Box::pin(self.node.move_partition(&self.caller, request)).await;
                        let failed =
                            |error| Failure::of_topic(error, ErrorCode::INVALID_REPLICA_ASSIGNMENT);
                        moved.err().map(failed).unwrap_or_default()
                    }
                };
                let Failure { code: error_code, message: error_message } = failure;
                PartitionResponse { partition_index: it.partition_index, error_code, error_message }
            });
            let partitions = each(answers.collect()).await;
            responses.push(TopicResponse { name: topic.name, partitions });
        }
        Response { responses, ..Response::default() }
    }

    pub(super) async fn list_reassignments(
        &self,
        request: list_partition_reassignments::Request,
    ) -> list_partition_reassignments::Response {
        use list_partition_reassignments::{PartitionResponse, Response, TopicResponse};
        let named = request
            .topics
            .map(|all| wanted(all.into_iter().map(|it| (it.name, it.partition_indexes))));
        let describe = |topic: TopicRecord| {
            let moving = |partition: u32| {
                let placement = Some(topic.placement(partition)).filter(|it| it.is_moving())?;
                Some(PartitionResponse {
                    partition_index: partition.cast_signed(),
                    replicas: signed(placement.holders()),
                    adding_replicas: signed(placement.arriving()),
                    removing_replicas: signed(placement.leaving()),
                })
            };
            let partitions: Vec<_> = chosen(&topic, named.as_ref()).filter_map(moving).collect();
            (!partitions.is_empty()).then_some(TopicResponse { name: topic.name, partitions })
        };
        match self.topics_for(Operation::Describe, request.timeout_ms).await.map_err(of_cluster) {
            Ok(topics) => Response {
                topics: topics.into_iter().filter_map(describe).collect(),
                ..<_>::default()
            },
            Err(Failure { code: error_code, message: error_message }) => {
                Response { error_code, error_message, ..Response::default() }
            }
        }
    }

    pub(super) async fn elect_leaders(
        &self,
        request: elect_leaders::Request,
    ) -> elect_leaders::Response {
        use elect_leaders::{PartitionResponse, Response, TopicResponse};
        let deadline = Deadline::after_ms(timeout_ms(request.timeout_ms));
        let topics =
            self.topics_for(Operation::Alter, request.timeout_ms).await.map_err(of_cluster);
        let is_all = request.topic_partitions.is_none();
        let asked = match request.topic_partitions {
            Some(named) => wanted(named.into_iter().map(|it| (it.topic, it.partitions))),
            None => wanted(
                topics.iter().flatten().map(|it| (it.name.clone(), signed(0..it.partitions))),
            ),
        };
        let mut results = Vec::new();
        for (topic, partitions) in asked {
            let (name, topics) = (&topic, &topics);
            let answers = partitions.into_iter().map(|partition_id| async move {
                let Failure { code: error_code, message: error_message } = match topics {
                    Ok(topics) => {
                        let topic = topics.iter().find(|it| it.name == *name);
                        Box::pin(self.elect(topic, partition_id, request.election_type, deadline))
                            .await
                    }
                    Err(failure) => failure.clone(),
                };
                PartitionResponse { partition_id, error_code, error_message }
            });
            let mut partition_result = each(answers.collect()).await;
            partition_result
                .retain(|it| !is_all || it.error_code != ErrorCode::ELECTION_NOT_NEEDED);
            results.push(TopicResponse { topic, partition_result });
        }
        let error_code = topics.err().unwrap_or_default().code;
        Response { error_code, replica_election_results: results, throttle_time_ms: 0 }
    }

    async fn elect(
        &self,
        topic: Option<&TopicRecord>,
        partition: i32,
        kind: i8,
        deadline: Deadline,
    ) -> Failure {
        let target = topic.and_then(|it| Target::new(it, partition.cast_unsigned()).ok());
        let Some(target) = target else {
            return Failure::new(
                ErrorCode::UNKNOWN_TOPIC_OR_PARTITION,
                "there is no such partition",
            );
        };
        let needless =
            || Failure::new(ErrorCode::ELECTION_NOT_NEEDED, "it has that leader already");
        if kind != PREFERRED_ELECTION {
            let never = "an election never loses records here; see `asof node recover`";
            let refused = || Failure::new(ErrorCode::ELIGIBLE_LEADERS_NOT_AVAILABLE, never);
            return self.node.host.leader(target.group).map_or_else(refused, |_| needless());
        }
        match self.node.elect_preferred(&self.caller, &target, deadline).await {
            Ok(true) => Failure::default(),
            Ok(false) => needless(),
            Err(refusal) if refusal.reason() == Reason::Denied => of_cluster(refusal),
            Err(refusal) => Failure::new(ErrorCode::PREFERRED_LEADER_NOT_AVAILABLE, refusal),
        }
    }

    pub(super) fn describe_log_dirs(
        &self,
        request: describe_log_dirs::Request,
    ) -> describe_log_dirs::Response {
        use describe_log_dirs::{Directory, PartitionResponse, Response, TopicResponse};
        let topics = match self.node.all_topics(&self.caller) {
            Ok(topics) => topics,
            Err(refusal) => {
                return Response { error_code: of_cluster(refusal).code, ..<_>::default() };
            }
        };
        let named =
            request.topics.map(|all| wanted(all.into_iter().map(|it| (it.topic, it.partitions))));
        let describe = |topic: TopicRecord| {
            let held = |partition: u32| {
                let bytes = self.node.partition(topic.group(partition))?.retained_bytes();
                let (partition_index, partition_size) =
                    (partition.cast_signed(), bytes.cast_signed());
                Some(PartitionResponse { partition_index, partition_size, ..<_>::default() })
            };
            let partitions: Vec<_> = chosen(&topic, named.as_ref()).filter_map(held).collect();
            (!partitions.is_empty()).then_some(TopicResponse { name: topic.name, partitions })
        };
        let directory = Directory {
            log_dir: self.options.log_dir.clone(),
            topics: topics.into_iter().filter_map(describe).collect(),
            usable_bytes: self.node.host.store().stats().free_bytes.cast_signed(),
            ..Directory::default()
        };
        Response { results: vec![directory], ..Response::default() }
    }

    pub(super) async fn describe_producers(
        &self,
        request: describe_producers::Request,
    ) -> describe_producers::Response {
        use describe_producers::{PartitionResponse, Producer, Response, TopicResponse};
        let producer = |held: &Partition, known: ProducerRecord| Producer {
            producer_id: known.id,
            producer_epoch: known.epoch,
            last_sequence: (known.recent.last())
                .map_or(-1, |batch| next_sequence(batch.sequence, batch.count.saturating_sub(1))),
            last_timestamp: known.last_time_ms,
            coordinator_epoch: -1,
            current_txn_start_offset: held
                .open_transaction(known.id)
                .map_or(-1, |open| open.first.cast_signed()),
        };
        let mut topics = Vec::new();
        for (name, asked) in
            wanted(request.topics.into_iter().map(|it| (it.name, it.partition_indexes)))
        {
            let found = self.node.topic_to_read(&self.caller, &name, Deadline::after_ms(0)).await;
            let describe = |partition_index: i32| {
                let held = found.clone().and_then(|topic| {
                    let target = Target::new(&topic, partition_index.cast_unsigned())?;
                    let elsewhere = || Refusal::new(Reason::Busy, "this node has no replica of it");
                    self.node.partition(target.group).ok_or_else(elsewhere)
                });
                let (active_producers, Failure { code: error_code, message: error_message }) =
                    match held {
                        Ok(held) => {
                            let known = held.producers().into_iter();
                            (known.map(|it| producer(&held, it)).collect(), Failure::default())
                        }
                        Err(refusal) => (Vec::new(), Failure::of_partition(refusal)),
                    };
                PartitionResponse { partition_index, error_code, error_message, active_producers }
            };
            let partitions = asked.into_iter().map(describe).collect();
            topics.push(TopicResponse { name, partitions });
        }
        Response { topics, throttle_time_ms: 0 }
    }
}
