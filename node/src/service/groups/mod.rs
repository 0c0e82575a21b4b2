//! Consumer groups: finding a group's coordinator, and the requests about membership.

mod consumers;
mod pointers;
mod transactions;

use std::{future::ready, sync::Arc, time::Duration};

use asof_proto::{
    GroupId, NodeId,
    v1::{self, Reason, Refusal},
};
use futures_util::future::{join_all, try_join_all};

use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy, effectless, unexpected, view_failed},
    groups::{self, SHARDS, Shard, limits::MAX_REQUEST_BYTES, shard_of},
    wire::{
        GroupAnswer, GroupCall, Ruling, TopicRecord, group_answer::Kind as Answer,
        group_call::Kind as Call, metadata_command, reply, request,
    },
};

/// The longest rebalance timeout that a member can state.
const LONGEST_HOLD: Duration = Duration::from_millis(u32::MAX as u64);

impl Node {
    /// The node that coordinates `group`. Asking it saves a hop, but any node will do.
    pub async fn group_coordinator(
        &self,
        caller: &Caller,
        group: &str,
        timeout_ms: u32,
    ) -> Result<NodeId, CallError> {
        self.authorize(caller, Operation::Describe, Resource::Group(group))?;
        let deadline = Deadline::after_ms(timeout_ms);
        Ok(self.find_leader(&self.shard_for(group, deadline).await?, deadline).await?)
    }

    /// Joins a group, and waits until its next generation is formed.
    pub async fn join_group(
        &self,
        caller: &Caller,
        request: v1::JoinRequest,
    ) -> Result<v1::JoinResponse, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let (group, deadline) = (request.group.clone(), Deadline::after_ms(request.timeout_ms));
        match self.coordinate(&group, Call::Join(request), deadline).await? {
            Answer::Joined(response) => Ok(response),
            _ => Err(unexpected()),
        }
    }

    /// A member's assignment, once the group's leader has sent it.
    pub async fn sync_group(
        &self,
        caller: &Caller,
        request: v1::SyncRequest,
    ) -> Result<v1::SyncResponse, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let (group, deadline) = (request.group.clone(), Deadline::after_ms(request.timeout_ms));
        match self.coordinate(&group, Call::Sync(request), deadline).await? {
            Answer::Synced(response) => Ok(response),
            _ => Err(unexpected()),
        }
    }

    /// Keeps a member's session alive, and tells it of a rebalance.
    pub async fn group_heartbeat(
        &self,
        caller: &Caller,
        request: v1::HeartbeatRequest,
    ) -> Result<v1::HeartbeatResponse, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let (group, deadline) = (request.group.clone(), Deadline::after_ms(request.timeout_ms));
        let ruling = self.ruling(&group, Call::Heartbeat(request), deadline).await?;
        Ok(v1::HeartbeatResponse { objection: ruling.objection })
    }

    /// Takes members out of a group.
    pub async fn leave_group(
        &self,
        caller: &Caller,
        request: v1::LeaveRequest,
    ) -> Result<v1::LeaveResponse, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let (group, deadline) = (request.group.clone(), Deadline::after_ms(request.timeout_ms));
        match self.coordinate(&group, Call::Leave(request), deadline).await? {
            Answer::Left(response) => Ok(response),
            _ => Err(unexpected()),
        }
    }

    /// Deletes a group that has no members, and its pointers.
    pub async fn delete_group(
        &self,
        caller: &Caller,
        request: v1::DeleteGroupRequest,
    ) -> Result<v1::DeleteGroupResponse, CallError> {
        self.authorize(caller, Operation::Delete, Resource::Group(&request.group))?;
        let (call, deadline) =
            (Call::Delete(request.group.clone()), Deadline::after_ms(request.timeout_ms));
        let ruling = self.ruling(&request.group, call, deadline).await?;
        Ok(v1::DeleteGroupResponse { objection: ruling.objection })
    }

    /// The groups that the caller may describe: all, or those that this node coordinates.
    pub async fn list_groups(
        &self,
        caller: &Caller,
        request: v1::ListGroupsRequest,
    ) -> Result<v1::ListGroupsResponse, CallError> {
        self.check_login(caller)?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let list = |shard: Target| async move {
            // Even for a local list: a shard without a leader would be in nobody's.
            let coordinator = self.find_leader(&shard, deadline).await?;
            if request.local && coordinator != self.id() {
                return Ok(Vec::new());
            }
            let Answer::Listed(mut listed) =
                self.call_shard(&shard, Call::List(true), deadline).await?
            else {
                return Err(unexpected());
            };
            listed.groups.iter_mut().for_each(|summary| summary.coordinator = coordinator.0);
            Ok(listed.groups)
        };
        let lists = try_join_all(self.all_shards(deadline).await?.into_iter().map(list)).await?;
        let mut groups: Vec<_> = lists.into_iter().flatten().collect();
        if !self.allows(caller, Operation::Describe, Resource::Cluster) {
            groups
                .retain(|it| self.allows(caller, Operation::Describe, Resource::Group(&it.group)));
        }
        groups.sort_by(|a, b| a.group.cmp(&b.group));
        Ok(v1::ListGroupsResponse { groups })
    }

    /// A group's state and members, and if asked, how far behind it is.
    pub async fn describe_group(
        &self,
        caller: &Caller,
        request: v1::DescribeGroupRequest,
    ) -> Result<v1::DescribeGroupResponse, CallError> {
        self.authorize(caller, Operation::Describe, Resource::Group(&request.group))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let shard = self.shard_for(&request.group, deadline).await?;
        let coordinator = self.find_leader(&shard, deadline).await?;
        let call = Call::Describe(request.group.clone());
        let Answer::Described(mut response) = self.call_shard(&shard, call, deadline).await? else {
            return Err(unexpected());
        };
        response.summary.get_or_insert_default().coordinator = coordinator.0;
        response.progress = match request.lag && response.objection.is_none() {
            true => self.progress(caller, &request.group, &response, deadline).await?,
            false => Vec::new(),
        };
        Ok(response)
    }

    async fn ruling(
        &self,
        group: &str,
        call: Call,
        deadline: Deadline,
    ) -> Result<Ruling, CallError> {
        match self.coordinate(group, call, deadline).await? {
            Answer::Ruling(ruling) => Ok(ruling),
            _ => Err(unexpected()),
        }
    }

    async fn coordinate(
        &self,
        group: &str,
        call: Call,
        deadline: Deadline,
    ) -> Result<Answer, CallError> {
        self.call_shard(&self.shard_for(group, deadline).await?, call, deadline).await
    }

    pub(super) async fn call_shard(
        &self,
        shard: &Target,
        call: Call,
        mut deadline: Deadline,
    ) -> Result<Answer, CallError> {
        if call.encoded_len() > MAX_REQUEST_BYTES {
            let message = format!("a group request has at most {} MiB", MAX_REQUEST_BYTES >> 20);
            return Err(Refusal::new(Reason::TooLarge, message).into());
        }
        if self.find_leader(shard, deadline).await? == self.id() {
            return self.held_shard(shard.group)?.call(call, deadline).await;
        }
        if call.is_held() {
            deadline = deadline.prolonged(LONGEST_HOLD);
        }
        let call = request::Kind::Group(GroupCall { kind: Some(call) });
        match Box::pin(self.forward(shard, call, deadline, ready(()))).await? {
            reply::Kind::Group(GroupAnswer { kind: Some(answer) }) => Ok(answer),
            _ => Err(unexpected()),
        }
    }

    /// Answers a call that another node forwarded.
    pub(super) async fn perform_group_call(
        &self,
        shard: GroupId,
        call: GroupCall,
        deadline: Deadline,
    ) -> Result<reply::Kind, CallError> {
        let call = call.kind.ok_or_else(|| busy("this node does not know that group request"))?;
        let answer = self.held_shard(shard)?.call(call, deadline).await?;
        Ok(reply::Kind::Group(GroupAnswer { kind: Some(answer) }))
    }

    pub(super) fn shard(&self, id: GroupId) -> Option<Arc<Shard>> {
        self.shards.read().get(&id).cloned()
    }

    fn held_shard(&self, id: GroupId) -> Result<Arc<Shard>, Refusal> {
        self.shard(id).ok_or_else(|| busy(format!("node {} has no such replica", self.id())))
    }

    /// None of them if no group has ever been used.
    pub(super) async fn all_shards(&self, deadline: Deadline) -> Result<Vec<Target>, Refusal> {
        if self.catalog.groups_topic().map_err(view_failed)?.is_none() {
            self.sync_metadata(deadline).await?;
        }
        let Some(topic) = self.catalog.groups_topic().map_err(view_failed)? else {
            return Ok(Vec::new());
        };
        (0..topic.partitions).map(|shard| Target::new(&topic, shard)).collect()
    }

    pub(super) async fn shard_for(
        &self,
        group: &str,
        deadline: Deadline,
    ) -> Result<Target, Refusal> {
        let topic = match self.catalog.groups_topic().map_err(view_failed)? {
            Some(topic) => topic,
            None => Box::pin(self.create_shards(deadline)).await.map_err(effectless)?,
        };
        Target::new(&topic, shard_of(group))
    }

    async fn create_shards(&self, deadline: Deadline) -> Result<TopicRecord, CallError> {
        self.sync_metadata(deadline).await?;
        // On every node, even one that is down just now.
        let nodes = self.nodes_for(u32::MAX);
        let topic = TopicRecord {
            name: groups::TOPIC_NAME.to_owned(),
            id: groups::TOPIC.0,
            partitions: SHARDS,
            replicas: if nodes.len() < 3 { 1 } else { 3 },
            nodes,
            ..TopicRecord::default()
        };
        let created = self.change_metadata(metadata_command::Kind::CreateShards(topic), deadline);
        let topic = created.await?.ok_or_else(unexpected)?;
        let shards = (0..topic.partitions).filter_map(|shard| Target::new(&topic, shard).ok());
        join_all(shards.map(|shard| self.wait_until_led(shard, deadline))).await;
        Ok(topic)
    }
}
