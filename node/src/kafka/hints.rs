//! Leader hints (KIP-951): a response that sends a client elsewhere also says where, which saves
//! it a Metadata request and its backoff.
//!
//! Invariant: a hint names another node, one that is up, and comes with its address.

use std::collections::BTreeMap;

use asof_kafka::{ErrorCode, fetch, produce};
use asof_proto::GroupId;

use super::{Door, brokers::Broker};

/// The hints of one response.
pub(super) struct Hints<'a> {
    door: &'a Door,
    named: BTreeMap<i32, Broker>,
}

impl<'a> Hints<'a> {
    pub(super) fn new(door: &'a Door) -> Self {
        Self { door, named: BTreeMap::new() }
    }

    /// The partition's leader and its epoch, if that is later than `known_epoch`.
    fn leader(&mut self, group: GroupId, known_epoch: i32) -> Option<(i32, i32)> {
        let me = self.door.broker_id(self.door.node.id());
        let (id, epoch) = self.door.leader(group)?;
        if id == me || epoch <= known_epoch {
            return None;
        }
        if !self.named.contains_key(&id) {
            self.named.insert(id, self.door.broker(id)?);
        }
        Some((id, epoch))
    }

    /// Besides one that is refused, a reader is sent on if it has missed a change of leader, and
    /// this node would have to get every record from another.
    pub(super) fn direct_reader(
        &mut self,
        group: GroupId,
        known_epoch: i32,
        response: &mut fetch::PartitionResponse,
    ) {
        let known_epoch = match response.error_code {
            ErrorCode::NOT_LEADER_OR_FOLLOWER => -1,
            ErrorCode::NONE if known_epoch >= 0 && self.door.node.partition(group).is_none() => {
                known_epoch
            }
            _ => return,
        };
        if let Some((leader_id, leader_epoch)) = self.leader(group, known_epoch) {
            *response = fetch::PartitionResponse {
                partition_index: response.partition_index,
                current_leader: fetch::Leader { leader_id, leader_epoch },
                ..super::fetch::refused(ErrorCode::NOT_LEADER_OR_FOLLOWER)
            };
        }
    }

    pub(super) fn endpoints(self) -> Vec<fetch::Endpoint> {
        let endpoint =
            |Broker { id, host, port, rack, .. }| fetch::Endpoint { node_id: id, host, port, rack };
        self.named.into_values().map(endpoint).collect()
    }
}

impl Door {
    pub(super) fn direct_writer(&self, mut response: produce::Response) -> produce::Response {
        let mut hints = Hints::new(self);
        for topic in &mut response.responses {
            let partitions = topic.partition_responses.iter_mut();
            for refused in
                partitions.filter(|it| it.error_code == ErrorCode::NOT_LEADER_OR_FOLLOWER)
            {
                if let Some(record) = self.node.known_topic(&topic.name)
                    && let Some((leader_id, leader_epoch)) =
                        hints.leader(record.group(refused.index.cast_unsigned()), -1)
                {
                    refused.current_leader = fetch::Leader { leader_id, leader_epoch };
                }
            }
        }
        response.node_endpoints = hints.endpoints();
        response
    }
}
