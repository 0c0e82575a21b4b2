//! ListOffsets, OffsetForLeaderEpoch and DeleteRecords: a partition's bounds.
//!
//! Invariant: every answer follows a quorum check. The client's idea of the leader's epoch
//! is never a reason to refuse, since any node can answer.

use asof_kafka::{ErrorCode, delete_records, list_offsets, offset_for_leader_epoch};
use asof_proto::{
    Offset,
    v1::{Refusal, TrimRequest},
};

use super::{Door, each, errors::Failure, fetch::READ_COMMITTED, repeated, timeout_ms};
use crate::{
    access::Operation,
    call::Deadline,
    service::{Dated, Topics},
};

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const FIRST_VERSION_WITH_MAX_TIMESTAMP: i16 = 7;
const TIMEOUT_MS: u32 = 10_000;

fn code(refusal: Refusal) -> ErrorCode {
    Failure::of_partition(refusal).code
}

impl Door {
    pub(super) async fn list_offsets(
        &self,
        request: list_offsets::Request,
        version: i16,
    ) -> list_offsets::Response {
        use list_offsets::{Partition, PartitionResponse, Response, TopicResponse};
        let deadline = Deadline::after_ms(TIMEOUT_MS);
        let asked: Vec<(&str, &Partition)> = (request.topics.iter())
            .flat_map(|topic| topic.partitions.iter().map(|p| (topic.name.as_str(), p)))
            .collect();
        let keys: Vec<_> = asked.iter().map(|&(name, p)| (name, p.partition_index)).collect();
        let twice = &repeated(keys.iter().copied());
        let known = &self.node.look_up(&self.caller, Operation::Describe, keys, deadline).await;
        let is_stable = request.isolation_level == READ_COMMITTED;
        let lowest =
            if version < FIRST_VERSION_WITH_MAX_TIMESTAMP { EARLIEST } else { MAX_TIMESTAMP };
        let answers = asked.into_iter().map(|(name, asked)| async move {
            let Partition { partition_index, timestamp, .. } = *asked;
            let found = if twice.contains(&(name, partition_index)) {
                Err(ErrorCode::INVALID_REQUEST)
            } else if timestamp < lowest {
                Err(ErrorCode::UNSUPPORTED_VERSION)
            } else {
                self.find_offset(known, name, asked, is_stable, deadline).await.map_err(code)
            };
            let none = PartitionResponse { partition_index, ..PartitionResponse::default() };
            match found {
                Ok(Some((Dated { offset, timestamp }, leader_epoch))) => {
                    let offset = offset.0.cast_signed();
                    PartitionResponse { offset, timestamp, leader_epoch, ..none }
                }
                Ok(None) => none,
                Err(error_code) => PartitionResponse { error_code, ..none },
            }
        });
        let mut answers = each(answers.collect()).await.into_iter();
        let topics = request.topics.iter().map(|topic| TopicResponse {
            name: topic.name.clone(),
            partitions: answers.by_ref().take(topic.partitions.len()).collect(),
        });
        Response { throttle_time_ms: 0, topics: topics.collect() }
    }

    async fn find_offset(
        &self,
        known: &Topics,
        name: &str,
        asked: &list_offsets::Partition,
        is_stable: bool,
        deadline: Deadline,
    ) -> Result<Option<(Dated, i32)>, Refusal> {
        let target = known.target(name, asked.partition_index)?;
        let (_, position) = self.node.checked_position(&target, deadline).await?;
        let end = Offset(if is_stable { position.end } else { position.high_watermark() });
        let found = match asked.timestamp {
            LATEST => Some(Dated { offset: end, timestamp: -1 }),
            EARLIEST => Some(Dated { offset: Offset(position.start), timestamp: -1 }),
            MAX_TIMESTAMP => Box::pin(self.node.latest_dated(&target, end, deadline)).await?,
            time => Box::pin(self.node.first_dated(&target, time, end, deadline)).await?,
        };
        Ok(found.map(|found| (found, self.leader(target.group).map_or(-1, |(_, epoch)| epoch))))
    }

    /// Readers see committed records only, so no epoch's records were ever truncated: every
    /// epoch is good up to the end.
    pub(super) async fn offset_for_leader_epoch(
        &self,
        request: offset_for_leader_epoch::Request,
    ) -> offset_for_leader_epoch::Response {
        use offset_for_leader_epoch::{Partition, PartitionResponse, Response, TopicResponse};
        let deadline = Deadline::after_ms(TIMEOUT_MS);
        let asked: Vec<(&str, &Partition)> = (request.topics.iter())
            .flat_map(|topic| topic.partitions.iter().map(|p| (topic.topic.as_str(), p)))
            .collect();
        let keys = asked.iter().map(|&(name, p)| (name, p.partition)).collect();
        let known = &self.node.look_up(&self.caller, Operation::Describe, keys, deadline).await;
        let answers = asked.into_iter().map(|(name, asked)| async move {
            let Partition { partition, leader_epoch, .. } = *asked;
            let checked = async {
                self.node.checked_position(&known.target(name, partition)?, deadline).await
            };
            let none = PartitionResponse { partition, ..PartitionResponse::default() };
            match checked.await {
                Ok(_) if leader_epoch < 0 => none,
                Ok((_, at)) => PartitionResponse {
                    leader_epoch,
                    end_offset: at.high_watermark().cast_signed(),
                    ..none
                },
                Err(refusal) => PartitionResponse { error_code: code(refusal), ..none },
            }
        });
        let mut answers = each(answers.collect()).await.into_iter();
        let topics = request.topics.iter().map(|topic| TopicResponse {
            topic: topic.topic.clone(),
            partitions: answers.by_ref().take(topic.partitions.len()).collect(),
        });
        Response { throttle_time_ms: 0, topics: topics.collect() }
    }

    pub(super) async fn delete_records(
        &self,
        request: delete_records::Request,
    ) -> delete_records::Response {
        use delete_records::{Partition, PartitionResponse, Response, TopicResponse};
        let timeout_ms = timeout_ms(request.timeout_ms);
        let asked: Vec<(&str, &Partition)> = (request.topics.iter())
            .flat_map(|topic| topic.partitions.iter().map(|p| (topic.name.as_str(), p)))
            .collect();
        let keys = asked.iter().map(|&(name, p)| (name, p.partition_index)).collect();
        let known = &self
            .node
            .look_up(&self.caller, Operation::Delete, keys, Deadline::after_ms(timeout_ms))
            .await;
        let answers = asked.into_iter().map(|(name, asked)| async move {
            let Partition { partition_index, offset } = *asked;
            let trimmed = async {
                let group = known.target(name, partition_index)?.group;
                let trim = TrimRequest {
                    topic: name.to_owned(),
                    topic_id: group.topic.0,
                    partition: group.partition,
                    // Any other negative offset is beyond the end.
                    before: (offset != LATEST).then_some(offset.cast_unsigned()),
                    timeout_ms,
                };
                Box::pin(self.node.trim(&self.caller, trim)).await
            };
            let (low_watermark, error_code) = match trimmed.await {
                Ok(trimmed) => (trimmed.start.cast_signed(), ErrorCode::NONE),
                Err(error) => (-1, Failure::of_partition(error).code),
            };
            PartitionResponse { partition_index, low_watermark, error_code }
        });
        let mut answers = each(answers.collect()).await.into_iter();
        let topics = request.topics.iter().map(|topic| TopicResponse {
            name: topic.name.clone(),
            partitions: answers.by_ref().take(topic.partitions.len()).collect(),
        });
        Response { throttle_time_ms: 0, topics: topics.collect() }
    }
}
