//! From a topic's name to a leader whose quorum has been checked.

use std::time::Duration;

use asof_log::LogIndex;
use asof_proto::{
    GroupId, NodeId, Offset,
    v1::{Reason, Refusal},
};
use asof_raft::Health;
use tokio::time::{Instant, timeout, timeout_at};

use crate::{
    Node,
    call::{Deadline, busy, view_failed},
    catalog::topic::{check_name, unknown_topic},
    wire::{self, TopicRecord, reply, request},
};

/// How long a request is held for an election that has the votes to succeed.
const ELECTION_PATIENCE: Duration = Duration::from_secs(1);
const RECHECK_DELAY: Duration = Duration::from_millis(25);

/// A group, and what is needed to look for its leader and to speak of it.
#[derive(Clone)]
pub(crate) struct Target {
    pub group: GroupId,
    /// The topic's name. Empty for the metadata group.
    pub topic: String,
    pub holders: Vec<NodeId>,
}

impl Target {
    pub(crate) fn new(topic: &TopicRecord, partition: u32) -> Result<Self, Refusal> {
        if partition >= topic.partitions {
            let (name, last) = (&topic.name, topic.partitions.saturating_sub(1));
            let message = format!("{name:?} has no partition {partition}; its last is {last}");
            return Err(Refusal::new(Reason::UnknownPartition, message));
        }
        let (group, holders) = (topic.group(partition), topic.holders(partition));
        Ok(Self { group, topic: topic.name.clone(), holders })
    }

    pub(crate) fn out_of_range(&self, offset: Offset, start: u64, end: u64) -> Refusal {
        out_of_range(&self.to_string(), offset, start, end)
    }
}

pub(super) fn out_of_range(log: &str, offset: Offset, start: u64, end: u64) -> Refusal {
    let message = match offset.0 < start {
        true => format!("offsets {offset} to {} are gone: {log} now starts at {start}", start - 1),
        false => format!("offset {offset} is out of range: {log} ends at {end}"),
    };
    Refusal { start: Some(start), end: Some(end), ..Refusal::new(Reason::OutOfRange, message) }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.group {
            GroupId::METADATA => f.write_str("the metadata group"),
            group => write!(f, "{}/{}", self.topic, group.partition),
        }
    }
}

impl Node {
    /// The topic called `name`, if `id` is 0 or its id. Only a miss involves the metadata
    /// group: this node may just be behind.
    pub(crate) async fn find_topic(
        &self,
        name: &str,
        id: u64,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        check_name(name)?;
        let lookup = || self.catalog.topic(name).map_err(view_failed);
        if let Some(topic) = lookup()?.filter(|topic| id == 0 || id == topic.id) {
            return Ok(topic);
        }
        Box::pin(self.sync_metadata(deadline)).await?;
        match lookup()? {
            Some(topic) if id == 0 || id == topic.id => Ok(topic),
            None if id == 0 => Err(unknown_topic(name)),
            _ => Err(Refusal::new(Reason::UnknownTopic, format!("the topic {name:?} was deleted"))),
        }
    }

    pub(super) async fn metadata_target(&self, deadline: Deadline) -> Result<Target, Refusal> {
        let founding = deadline.within(self.host.formed()).await.ok_or_else(|| {
            busy("the cluster has not formed yet: every node in --peers must start once")
        })?;
        let holders = self.metadata_holders(&founding);
        Ok(Target { group: GroupId::METADATA, topic: String::new(), holders })
    }

    /// Waits until every change to the metadata made before this call has taken effect here.
    pub(crate) async fn sync_metadata(&self, deadline: Deadline) -> Result<(), Refusal> {
        let target = self.metadata_target(deadline).await?;
        let (_, position) = self.checked_position(&target, deadline).await?;
        self.catch_up(LogIndex(position.index), deadline).await
    }

    pub(super) async fn catch_up(
        &self,
        index: LogIndex,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let caught_up = async {
            self.metadata.get()?.wait_applied(index).await.then_some(())?;
            let version = *self.catalog.version.borrow();
            self.reconciled.subscribe().wait_for(|&done| done >= version).await.ok().map(drop)
        };
        deadline.within(caught_up).await.flatten().ok_or_else(|| busy("this node is catching up"))
    }

    /// The node that claims the group, after waiting out a short election.
    pub(crate) async fn find_leader(
        &self,
        target: &Target,
        deadline: Deadline,
    ) -> Result<NodeId, Refusal> {
        self.leader_by(target, patience(deadline)).await.ok_or_else(|| self.frozen(target))
    }

    async fn leader_by(&self, target: &Target, until: Instant) -> Option<NodeId> {
        if let Some(leader) = self.host.leader(target.group) {
            return Some(leader);
        }
        let mut routes = self.host.watch_routes();
        loop {
            if let Some(leader) = self.host.leader(target.group) {
                return Some(leader);
            }
            if !self.can_elect(target) {
                return None;
            }
            timeout_at(until, routes.changed()).await.ok()?.ok()?;
        }
    }

    /// The group's leader and position, as of a quorum check that began after this call.
    pub(crate) async fn checked_position(
        &self,
        target: &Target,
        deadline: Deadline,
    ) -> Result<(NodeId, wire::Position), Refusal> {
        let until = patience(deadline);
        while let Some(leader) = self.leader_by(target, until).await {
            let mut routes = self.host.watch_routes();
            let barrier = request::Kind::Barrier(wire::Empty {});
            match self.ask(leader, target.group, barrier, deadline).await {
                Ok(reply::Kind::Position(position)) => return Ok((leader, position)),
                _ if Instant::now() >= until && self.host.leader(target.group) == Some(leader) => {
                    break;
                }
                _ if Instant::now() + RECHECK_DELAY >= deadline.refuse_at => break,
                _ => drop(timeout(RECHECK_DELAY, routes.changed()).await),
            }
        }
        Err(self.frozen(target))
    }

    /// A target outlives a move, so the leader counts even if it is not among its holders.
    pub(super) fn holders_up(&self, target: &Target) -> Vec<NodeId> {
        let leader = self.host.leader(target.group).filter(|node| !target.holders.contains(node));
        target.holders.iter().copied().chain(leader).filter(|&node| self.host.is_up(node)).collect()
    }

    pub(super) fn frozen(&self, target: &Target) -> Refusal {
        let (up, all) = (self.holders_up(target).len(), target.holders.len());
        let partition = self.partition(target.group);
        let replica = match target.group {
            GroupId::METADATA => self.metadata.get(),
            _ => partition.as_ref().map(|partition| &partition.replica),
        };
        let health = replica.map(|replica| replica.health());
        let cause = if health == Some(Health::Damaged) {
            "an entry is damaged, and no reachable replica has an intact copy".to_owned()
        } else if health == Some(Health::Rejoining) && all == 1 {
            "its only replica lost its disk or its journal, and there is no copy to mend it from"
                .to_owned()
        } else if self.host.leader(target.group).is_some() {
            "a majority of its replicas did not confirm its leader in time".to_owned()
        } else {
            format!(
                "it has no leader with a quorum (node {} reaches {up} of its {all} replicas)",
                self.id()
            )
        };
        Refusal {
            end: partition.map(|partition| partition.position().stable.0),
            ..Refusal::new(Reason::Frozen, format!("{target} is frozen: {cause}"))
        }
    }
}

fn patience(deadline: Deadline) -> Instant {
    deadline.refuse_at.min(Instant::now() + ELECTION_PATIENCE)
}
