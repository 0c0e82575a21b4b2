//! Listing, describing and deleting consumer groups.

use asof_proto::{NodeId, Offset, v1};

use crate::{Client, Error, Reason, Refusal, connection::Connection, objection::sustain};

/// What a group is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupState {
    /// It has no members.
    Empty,
    /// It waits for its members to join the next generation.
    Preparing,
    /// It waits for its leader to assign the partitions, or for members to hand them over.
    Completing,
    /// Every member has its assignment.
    Stable,
}

/// A consumer group.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Group {
    /// Its name.
    pub name: String,
    /// What it is doing.
    pub state: GroupState,
    /// How many members it has.
    pub members: u32,
    /// The node that coordinates it.
    pub coordinator: NodeId,
    /// Whether it is under Kafka's consumer protocol (KIP-848), and not the classic one.
    pub coordinator_assigns: bool,
}

/// A group with its members and its progress.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupDescription {
    /// The group.
    pub group: Group,
    /// Rises with every rebalance.
    pub generation: i32,
    /// The assignor that the members agreed on. `None` while a classic group is not stable.
    pub assignor: Option<String>,
    /// Its members, in order of id.
    pub members: Vec<GroupMember>,
    /// Every partition that has a pointer or is assigned, by topic and partition.
    pub partitions: Vec<GroupProgress>,
}

/// A member of a group, native or Kafka.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupMember {
    /// The id that the coordinator gave it.
    pub id: String,
    /// Set if it is a static member.
    pub instance_id: Option<String>,
    /// What it calls itself.
    pub client_id: String,
    /// Where it connected from.
    pub host: String,
    /// If the coordinator assigns, the latest of the group's generations that it has reached.
    /// `None` otherwise, and for a static member that has stopped.
    pub epoch: Option<u32>,
}

/// How far a group has read one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupProgress {
    /// The topic's name.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// The next record to read. `None` if the group has committed nothing here.
    pub pointer: Option<Offset>,
    /// Where the partition starts. A pointer before it has missed records.
    pub start: Offset,
    /// Where the partition ends, or if it is frozen, the last end known.
    pub end: Offset,
    /// Whether the partition has no leader with a quorum.
    pub is_frozen: bool,
    /// The records from the pointer to the end, or without a pointer, all that are retained.
    pub lag: Option<u64>,
    /// The id of the member that reads it.
    pub member: Option<String>,
    /// The name of the worker that has a window of it in hand.
    pub worker: Option<String>,
}

impl Group {
    fn from_wire(summary: v1::GroupSummary) -> Self {
        let state = match summary.state() {
            v1::GroupState::PreparingRebalance => GroupState::Preparing,
            v1::GroupState::CompletingRebalance => GroupState::Completing,
            v1::GroupState::Stable => GroupState::Stable,
            _ => GroupState::Empty,
        };
        let coordinator = NodeId(summary.coordinator);
        let v1::GroupSummary { group: name, members, coordinator_assigns, .. } = summary;
        Self { name, state, members, coordinator, coordinator_assigns }
    }
}

impl GroupDescription {
    fn from_wire(response: v1::DescribeGroupResponse) -> Self {
        let member = |member: v1::GroupMember| GroupMember {
            id: member.member_id,
            instance_id: member.instance_id,
            client_id: member.client_id,
            host: member.client_host.trim_start_matches('/').to_owned(),
            epoch: member.standing.and_then(|standing| standing.epoch.try_into().ok()),
        };
        let progress = |progress: v1::Progress| {
            let pointer = progress.pointer.unwrap_or_default();
            GroupProgress {
                topic: pointer.topic,
                partition: pointer.partition,
                pointer: pointer.offset.map(Offset),
                start: Offset(progress.start),
                end: Offset(progress.end),
                is_frozen: progress.frozen,
                lag: progress.lag,
                member: progress.member_id,
                worker: progress.worker,
            }
        };
        Self {
            group: Group::from_wire(response.summary.unwrap_or_default()),
            generation: response.generation,
            assignor: Some(response.protocol_name).filter(|name| !name.is_empty()),
            members: response.members.into_iter().map(member).collect(),
            partitions: response.progress.into_iter().map(progress).collect(),
        }
    }
}

impl Client {
    /// Every consumer group, in order of name. Fails if any coordinator is frozen.
    pub async fn list_groups(&self) -> Result<Vec<Group>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection
                .groups()
                .list_groups(v1::ListGroupsRequest { timeout_ms, local: false })
                .await
        });
        Ok(listed.await?.0.into_inner().groups.into_iter().map(Group::from_wire).collect())
    }

    /// A group's members, and how far behind it is in each partition.
    pub async fn describe_group(&self, group: &str) -> Result<GroupDescription, Error> {
        let described = self.ask(self.plan(), |connection, timeout_ms| {
            let request = v1::DescribeGroupRequest { group: group.into(), lag: true, timeout_ms };
            async move { connection.groups().describe_group(request).await }
        });
        let mut response = described.await?.0.into_inner();
        sustain(response.objection.take())?;
        if response.summary.as_ref().is_none_or(|it| it.state() == v1::GroupState::Dead) {
            let message = format!("there is no group {group:?}");
            return Err(Refusal::new(Reason::UnknownGroup, message).into());
        }
        Ok(GroupDescription::from_wire(response))
    }

    /// Deletes a group that has no members, and its pointers.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let attempt = |connection: Connection, timeout_ms| {
            let request = v1::DeleteGroupRequest { group: group.into(), timeout_ms };
            async move { connection.groups().delete_group(request).await }
        };
        self.change_group(attempt, |response| response.objection.clone()).await.map(drop)
    }
}
