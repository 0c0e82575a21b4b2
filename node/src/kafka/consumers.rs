//! ConsumerGroupHeartbeat and ConsumerGroupDescribe: Kafka's consumer protocol (KIP-848).

use std::net::SocketAddr;

use asof_kafka::{ErrorCode, Header, consumer_group_describe, consumer_group_heartbeat};
use asof_proto::{consumer, v1};

use super::{
    Door, distinct, each,
    errors::{Failure, coordinator_lost, objected},
    groups::state_name,
};
use crate::{
    access::{Operation, Resource},
    call::{CallError, Deadline, quoted},
    wire::{Beat, TopicNames, TopicShare, TopicShares},
};

/// From here on a member makes up its own id, so that a lost answer leaves no member behind.
const FIRST_VERSION_WITH_OWN_ID: i16 = 1;
const CLASSIC_MEMBER: i8 = 0;
const CONSUMER_MEMBER: i8 = 1;

fn lost(error: CallError) -> Failure {
    Failure::new(coordinator_lost(error.clone()), error)
}

fn sustain(objection: Option<v1::Objection>) -> Result<(), Failure> {
    objection.map_or(Ok(()), |it| Err(Failure::new(objected(Some(&it)), it.message)))
}

impl Door {
    pub(super) async fn consumer_group_heartbeat(
        &self,
        request: consumer_group_heartbeat::Request,
        header: &Header,
        peer: SocketAddr,
    ) -> consumer_group_heartbeat::Response {
        self.beat(request, header, peer).await.unwrap_or_else(|failure| {
            let Failure { code: error_code, message: error_message } = failure;
            consumer_group_heartbeat::Response { error_code, error_message, ..<_>::default() }
        })
    }

    async fn beat(
        &self,
        request: consumer_group_heartbeat::Request,
        header: &Header,
        peer: SocketAddr,
    ) -> Result<consumer_group_heartbeat::Response, Failure> {
        use consumer_group_heartbeat::{Assignment, Response, TopicPartitions};
        if header.version >= FIRST_VERSION_WITH_OWN_ID && request.member_id.trim().is_empty() {
            return Err(Failure::new(ErrorCode::INVALID_REQUEST, "the member id is missing"));
        }
        let share = |TopicPartitions { topic_id, partitions }| TopicShare {
            topic: Some(topic_id.0 as u64)
                .filter(|&id| self.topic_uuid(id) == topic_id)
                .unwrap_or(0),
            partitions: partitions.into_iter().map(i32::cast_unsigned).collect(),
            since: Vec::new(),
        };
        let shares = |owned: Vec<_>| TopicShares { topics: owned.into_iter().map(share).collect() };
        let beat = Beat {
            group: request.group_id,
            member: Some(v1::Membership {
                member_id: request.member_id,
                instance_id: request.instance_id,
                generation: request.member_epoch,
            }),
            rack_id: request.rack_id,
            rebalance_timeout_ms: request.rebalance_timeout_ms.try_into().ok(),
            topics: request.subscribed_topic_names.map(|names| TopicNames { names }),
            pattern: request.subscribed_topic_regex,
            assignor: request.server_assignor,
            owned: request.topic_partitions.map(shares),
            client_id: header.client_id.clone().unwrap_or_default(),
            client_host: format!("/{}", peer.ip()),
            session_timeout_ms: self.options.session_timeout_ms,
            matches: None,
        };
        let answer = self.node.consumer_heartbeat(&self.caller, beat).await.map_err(lost)?;
        sustain(answer.objection)?;
        let topic = |share: TopicShare| TopicPartitions {
            topic_id: self.topic_uuid(share.topic),
            partitions: share.partitions.into_iter().map(u32::cast_signed).collect(),
        };
        Ok(Response {
            member_id: Some(answer.member_id),
            member_epoch: answer.epoch,
            heartbeat_interval_ms: answer.interval_ms.cast_signed(),
            assignment: answer.assignment.map(|assigned| Assignment {
                topic_partitions: assigned.topics.into_iter().map(topic).collect(),
            }),
            ..Response::default()
        })
    }

    pub(super) async fn consumer_group_describe(
        &self,
        request: consumer_group_describe::Request,
    ) -> consumer_group_describe::Response {
        use consumer_group_describe::{Group, Response};
        let shows_rights = request.include_authorized_operations;
        let groups = distinct(request.group_ids).into_iter().map(|group_id| async move {
            match Box::pin(self.consumer_group(&group_id)).await {
                Ok(group) if shows_rights => Group {
                    authorized_operations: self.authorized_operations(Resource::Group(&group_id)),
                    ..group
                },
                Ok(group) => group,
                Err(Failure { code: error_code, message: error_message }) => {
                    Group { error_code, error_message, group_id, ..Group::default() }
                }
            }
        });
        Response { throttle_time_ms: 0, groups: each(groups.collect()).await }
    }

    async fn consumer_group(&self, name: &str) -> Result<consumer_group_describe::Group, Failure> {
        use consumer_group_describe::{Assignment, Group, Member, TopicPartitions};
        let request = v1::DescribeGroupRequest { group: name.into(), lag: false, timeout_ms: 0 };
        let described = self.node.describe_group(&self.caller, request).await.map_err(lost)?;
        sustain(described.objection)?;
        let Some(summary) = described.summary.filter(|summary| summary.coordinator_assigns) else {
            let message = format!("there is no group {} of the consumer protocol", quoted(name));
            return Err(Failure::new(ErrorCode::GROUP_ID_NOT_FOUND, message));
        };

        let decode = |bytes: &[u8]| consumer::decode_assignment(bytes).unwrap_or_default();
        let unpack = |mut member: v1::GroupMember| {
            let standing = member.standing.take().unwrap_or_default();
            ([decode(&member.assignment), decode(&standing.target)], member, standing)
        };
        let members: Vec<_> = described.members.into_iter().map(unpack).collect();
        let names = members.iter().flat_map(|(shares, ..)| shares).flat_map(|share| share.keys());
        let names: Vec<_> = names.map(|name| (name.as_str(), 0)).collect();
        let may_see =
            |name| self.node.allows(&self.caller, Operation::Describe, Resource::Topic(name));
        if !names.iter().all(|&(name, _)| may_see(name)) {
            let message = "the group reads a topic that this user may not describe";
            return Err(Failure::new(ErrorCode::TOPIC_AUTHORIZATION_FAILED, message));
        }
        let known = self
            .node
            .look_up(&self.caller, Operation::Describe, names, Deadline::after_ms(0))
            .await;

        let assignment = |share: consumer::Assignment| {
            let topics = share.into_iter().filter_map(|(topic_name, partitions)| {
                let topic_id = self.topic_uuid(known.get(&topic_name).ok()?.id);
                let partitions = partitions.into_iter().map(u32::cast_signed).collect();
                Some(TopicPartitions { topic_id, topic_name, partitions })
            });
            Assignment { topic_partitions: topics.collect() }
        };
        let members = members.into_iter().map(|([assigned, target], member, standing)| Member {
            member_id: member.member_id,
            instance_id: member.instance_id,
            rack_id: standing.rack_id,
            member_epoch: standing.epoch,
            client_id: member.client_id,
            client_host: member.client_host,
            subscribed_topic_names: Vec::from_iter(
                consumer::decode_subscription(&member.metadata).unwrap_or_default(),
            ),
            subscribed_topic_regex: Some(standing.pattern),
            assignment: assignment(assigned),
            target_assignment: assignment(target),
            member_type: if standing.is_classic { CLASSIC_MEMBER } else { CONSUMER_MEMBER },
        });
        Ok(Group {
            group_state: state_name(&summary).to_owned(),
            group_id: summary.group,
            group_epoch: described.generation,
            assignment_epoch: described.generation,
            assignor_name: described.protocol_name,
            members: members.collect(),
            ..Group::default()
        })
    }
}
