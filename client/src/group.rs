//! Looking at consumer groups, moving their pointers and deleting them.

use asof_proto::{
    NodeId, Offset,
    v1::{self, Ground, Objection, seek_request::To},
};
use parking_lot::Mutex;
use tonic::{Response, Status};

use crate::{Client, Error, Reason, Refusal, Start, client::Connection};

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
            connection.groups().list(v1::ListGroupsRequest { timeout_ms, local: false }).await
        });
        Ok(listed.await?.0.into_inner().groups.into_iter().map(Group::from_wire).collect())
    }

    /// A group's members, and how far behind it is in each partition.
    pub async fn describe_group(&self, group: &str) -> Result<GroupDescription, Error> {
        let described = self.ask(self.plan(), |connection, timeout_ms| {
            let request = v1::DescribeGroupRequest { group: group.into(), lag: true, timeout_ms };
            async move { connection.groups().describe(request).await }
        });
        let mut response = described.await?.0.into_inner();
        sustain(response.objection.take())?;
        if response.summary.as_ref().is_none_or(|it| it.state() == v1::GroupState::Dead) {
            let message = format!("there is no group {group:?}");
            return Err(Refusal::new(Reason::UnknownGroup, message).into());
        }
        Ok(GroupDescription::from_wire(response))
    }

    /// Moves a group's pointers in the given partitions of `topic`, or in all if none is given,
    /// and returns each partition with its new pointer. Either all move or none does.
    ///
    /// This is the only way to move a pointer back. The group must have no members, and is
    /// created if it does not exist. An offset outside a partition's log is refused.
    pub async fn seek_group(
        &self,
        group: &str,
        topic: &str,
        partitions: &[u32],
        to: Start,
    ) -> Result<Vec<(u32, Offset)>, Error> {
        let to = Some(match to {
            Start::Earliest => To::Earliest(true),
            Start::Latest => To::Latest(true),
            Start::Offset(offset) => To::Offset(offset.0),
            Start::Time(timestamp_ms) => To::Timestamp(timestamp_ms),
        });
        let attempt = |connection: Connection, timeout_ms| {
            let (group, topic, partitions) = (group.into(), topic.into(), partitions.to_vec());
            let request = v1::SeekRequest { group, topic, partitions, to, timeout_ms };
            async move { connection.groups().seek(request).await }
        };
        let moved = self.change_group(attempt, |response| response.objection.clone()).await?;
        Ok(moved.pointers.iter().map(|it| (it.partition, Offset(it.offset()))).collect())
    }

    /// Deletes a group that has no members, and its pointers.
    pub async fn delete_group(&self, group: &str) -> Result<(), Error> {
        let attempt = |connection: Connection, timeout_ms| {
            let request = v1::DeleteGroupRequest { group: group.into(), timeout_ms };
            async move { connection.groups().delete(request).await }
        };
        self.change_group(attempt, |response| response.objection.clone()).await.map(drop)
    }

    /// Like [`Self::change`], where an objection counts as a refusal. So one that follows an
    /// attempt in doubt leaves the outcome unknown.
    pub(crate) async fn change_group<T, F: Future<Output = Result<Response<T>, Status>>>(
        &self,
        attempt: impl Fn(Connection, u32) -> F,
        objection_in: fn(&T) -> Option<Objection>,
    ) -> Result<T, Error> {
        let last_word = Mutex::new(None);
        let outcome = self.change(|connection, timeout_ms| {
            let (answer, last_word) = (attempt(connection, timeout_ms), &last_word);
            async move {
                let response = answer.await?.into_inner();
                let Some(objection) = objection_in(&response) else { return Ok(response) };
                if objection.ground() == Ground::Unavailable {
                    return Err(v1::Refusal::new(v1::Reason::Frozen, objection.message).into());
                }
                *last_word.lock() = Some(objection);
                Err(v1::Refusal::new(v1::Reason::Invalid, "").into())
            }
        });
        let outcome = outcome.await;
        if matches!(outcome, Err(Error::Refused(_))) {
            sustain(last_word.into_inner())?;
        }
        outcome
    }
}

/// Fails with the objection, if there is one.
pub(crate) fn sustain(objection: Option<Objection>) -> Result<(), Error> {
    let Some(objection) = objection else { return Ok(()) };
    let reason = match objection.ground() {
        Ground::OutOfRange => Reason::OutOfRange,
        Ground::UnknownTopicOrPartition => Reason::UnknownTopic,
        Ground::Unavailable => Reason::Frozen,
        Ground::IllegalGeneration | Ground::UnknownMember | Ground::RebalanceInProgress => {
            Reason::Rebalanced
        }
        Ground::TopicDenied => Reason::Denied,
        Ground::FencedInstance => Reason::Fenced,
        Ground::NonEmptyGroup | Ground::SubscribedToTopic => Reason::GroupActive,
        Ground::GroupNotFound => Reason::UnknownGroup,
        Ground::MetadataTooLarge
        | Ground::InconsistentProtocol
        | Ground::InvalidGroupId
        | Ground::InvalidSessionTimeout
        | Ground::InvalidRequest => Reason::Invalid,
        Ground::CoordinatorFull
        | Ground::GroupFull
        | Ground::MemberIdRequired
        | Ground::FencedMemberEpoch
        | Ground::UnreleasedInstance
        | Ground::UnsupportedAssignor
        | Ground::StaleMemberEpoch
        | Ground::InvalidPattern
        | Ground::Unspecified => Reason::Other,
    };
    Err(Refusal::new(reason, objection.message).into())
}
