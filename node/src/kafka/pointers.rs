//! OffsetCommit, OffsetFetch and OffsetDelete: a group's committed offsets.

use asof_kafka::{ErrorCode, offset_commit, offset_delete, offset_fetch};
use asof_proto::v1::{self, Reason, seek_request::To};

use super::{
    Door, distinct, each,
    errors::{Failure, coordinator_lost, objected},
};

fn partition(topic: &str, index: i32) -> v1::TopicPartition {
    v1::TopicPartition { topic: topic.to_owned(), partition: index.cast_unsigned() }
}

/// Each pointer's code, and after the last, `rest` for ever.
fn codes(pointers: Vec<v1::Pointer>, rest: ErrorCode) -> impl Iterator<Item = ErrorCode> {
    pointers.into_iter().map(|p| objected(p.objection.as_ref())).chain(std::iter::repeat(rest))
}

fn commit_response(
    topics: Vec<offset_commit::Topic>,
    mut codes: impl Iterator<Item = ErrorCode>,
) -> offset_commit::Response {
    use offset_commit::{PartitionResponse, Response, TopicResponse};
    let topics = topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().zip(&mut codes).map(|(asked, error_code)| {
            PartitionResponse { partition_index: asked.partition_index, error_code }
        });
        TopicResponse { partitions: partitions.collect(), name: topic.name }
    });
    Response { throttle_time_ms: 0, topics: topics.collect() }
}

impl Door {
    pub(super) async fn offset_commit(
        &self,
        request: offset_commit::Request,
    ) -> offset_commit::Response {
        let pointers = request.topics.iter().flat_map(|topic| {
            topic.partitions.iter().map(|asked| v1::Pointer {
                topic: topic.name.clone(),
                partition: asked.partition_index.cast_unsigned(),
                offset: asked.committed_offset.try_into().ok(),
                leader_epoch: Some(asked.committed_leader_epoch).filter(|&epoch| epoch >= 0),
                metadata: asked.committed_metadata.clone().unwrap_or_default(),
                ..v1::Pointer::default()
            })
        });
        let mut pointers: Vec<_> = pointers.collect();
        let asked = request.topics.iter().flat_map(|topic| &topic.partitions);
        for (pointer, asked) in pointers.iter_mut().zip(asked) {
            // KafkaJS resets a group by committing ListOffsets' names for the two ends.
            let to = match asked.committed_offset {
                -2 => To::Earliest(true),
                -1 => To::Latest(true),
                _ => continue,
            };
            match self.node.resolve_end(&self.caller, &pointer.topic, pointer.partition, to).await {
                Ok(offset) => pointer.offset = offset,
                Err(refusal) if matches!(refusal.reason(), Reason::Frozen | Reason::Busy) => {
                    return commit_response(
                        request.topics,
                        codes(Vec::new(), Failure::of_group(refusal.into()).code),
                    );
                }
                // The commit names what is wrong with the topic or partition.
                Err(_) => {}
            }
        }
        let commit = v1::CommitRequest {
            group: request.group_id,
            member: Some(v1::Membership {
                member_id: request.member_id,
                instance_id: request.group_instance_id,
                generation: request.generation_id_or_member_epoch,
            }),
            pointers,
            // A commit is the only seek that Kafka has.
            rewind: true,
            timeout_ms: 0,
        };
        let codes = match self.node.commit_pointers(&self.caller, commit).await {
            Ok(committed) => codes(committed.pointers, ErrorCode::REQUEST_TIMED_OUT),
            Err(error) => codes(Vec::new(), Failure::of_group(error).code),
        };
        commit_response(request.topics, codes)
    }

    pub(super) async fn offset_fetch(
        &self,
        request: offset_fetch::Request,
        version: i16,
    ) -> offset_fetch::Response {
        use offset_fetch::{Group, GroupResponse, Request, Response};
        let Request { group_id, topics, mut groups, require_stable } = request;
        if version >= 8 {
            let mut seen = std::collections::BTreeSet::new();
            groups.retain(|group| seen.insert(group.group_id.clone()));
            let fetches = groups
                .into_iter()
                .map(|group| Box::pin(self.pointers(group, version, require_stable)));
            return Response { groups: each(fetches.collect()).await, ..Response::default() };
        }
        let GroupResponse { topics, error_code, .. } = self
            .pointers(Group { group_id, topics, ..Group::default() }, version, require_stable)
            .await;
        Response { topics, error_code, ..Response::default() }
    }

    async fn pointers(
        &self,
        group: offset_fetch::Group,
        version: i16,
        require_stable: bool,
    ) -> offset_fetch::GroupResponse {
        use offset_fetch::{GroupResponse, PartitionResponse, TopicResponse};
        if group.member_id.is_some() || group.member_epoch >= 0 {
            let member_id = group.member_id.unwrap_or_default();
            let who =
                v1::Membership { member_id, instance_id: None, generation: group.member_epoch };
            let checked = self.node.check_member_epoch(&self.caller, &group.group_id, who).await;
            let error_code = checked.map_or_else(coordinator_lost, |it| objected(it.as_ref()));
            if error_code != ErrorCode::NONE {
                return GroupResponse { group_id: group.group_id, topics: Vec::new(), error_code };
            }
        }
        let asked = (group.topics.iter().flatten())
            .flat_map(|t| t.partition_indexes.iter().map(|&index| (t.name.as_str(), index)));
        let asked = distinct(asked.collect());
        let request = v1::FetchPointersRequest {
            group: group.group_id.clone(),
            partitions: asked.iter().map(|&(topic, index)| partition(topic, index)).collect(),
            all: group.topics.is_none(),
            timeout_ms: 0,
        };
        let (error_code, mut pointers) = match self.node.fetch_pointers(&self.caller, request).await
        {
            Ok(fetched) => (objected(fetched.objection.as_ref()), fetched.pointers),
            Err(error) => (coordinator_lost(error), Vec::new()),
        };
        // Version 1 has no code for the whole, so each partition must carry it.
        if error_code != ErrorCode::NONE && version < 2 {
            let blank = |&(topic, index): &(&str, i32)| v1::Pointer {
                topic: topic.to_owned(),
                partition: index.cast_unsigned(),
                ..v1::Pointer::default()
            };
            pointers = asked.iter().map(blank).collect();
        }
        let topics = pointers.chunk_by(|a, b| a.topic == b.topic).map(|pointers| {
            let partitions =
                pointers.iter().map(|pointer| match pointer.pending && require_stable {
                    true => PartitionResponse {
                        partition_index: pointer.partition.cast_signed(),
                        committed_offset: -1,
                        metadata: Some(String::new()),
                        error_code: ErrorCode::UNSTABLE_OFFSET_COMMIT,
                        ..PartitionResponse::default()
                    },
                    false => PartitionResponse {
                        partition_index: pointer.partition.cast_signed(),
                        committed_offset: pointer.offset.map_or(-1, u64::cast_signed),
                        committed_leader_epoch: pointer.leader_epoch.unwrap_or(-1),
                        metadata: Some(pointer.metadata.clone()),
                        error_code: pointer
                            .objection
                            .as_ref()
                            .map_or(error_code, |o| objected(Some(o))),
                    },
                });
            TopicResponse { name: pointers[0].topic.clone(), partitions: partitions.collect() }
        });
        GroupResponse { topics: topics.collect(), group_id: group.group_id, error_code }
    }

    pub(super) async fn offset_delete(
        &self,
        request: offset_delete::Request,
    ) -> offset_delete::Response {
        use offset_delete::{PartitionResponse, Response, TopicResponse};
        let partitions = (request.topics.iter())
            .flat_map(|t| t.partitions.iter().map(|p| partition(&t.name, p.partition_index)));
        let partitions = partitions.collect();
        let deletion =
            v1::DeletePointersRequest { group: request.group_id, partitions, timeout_ms: 0 };
        let (error_code, pointers) = match self.node.delete_pointers(&self.caller, deletion).await {
            Ok(deleted) => (objected(deleted.objection.as_ref()), deleted.pointers),
            Err(error) => (Failure::of_group(error).code, Vec::new()),
        };
        if error_code != ErrorCode::NONE {
            return Response { error_code, ..Response::default() };
        }
        let mut codes = codes(pointers, ErrorCode::REQUEST_TIMED_OUT);
        let topics = request.topics.into_iter().map(|topic| {
            let partitions = topic.partitions.iter().zip(&mut codes).map(|(asked, error_code)| {
                PartitionResponse { partition_index: asked.partition_index, error_code }
            });
            TopicResponse { partitions: partitions.collect(), name: topic.name }
        });
        Response { topics: topics.collect(), ..Response::default() }
    }
}
