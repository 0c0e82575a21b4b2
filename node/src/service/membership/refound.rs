//! Beginning partitions again, empty, when no copy of them is left.
//!
//! Invariant: nothing that might still be read is given up. Each holder must have said that it
//! is blank, or have been given up for lost, and the founder looks at its own disk once more.

use std::{collections::BTreeSet, io};

use asof_proto::{
    GroupId, NodeId,
    v1::{self, Reason, Refusal},
};
use asof_raft::Members;

use super::roster::incarnation;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, view_failed},
    catalog::topic::unknown_topic,
    service::{Target, status::group_of},
    wire::{self, ClusterRecord, Incarnation, TopicRecord, membership_command::Kind},
};

/// What is known of the nodes at one moment.
struct Evidence {
    cluster: ClusterRecord,
    live: Vec<Incarnation>,
    /// The replicas that their nodes found blank.
    blank: BTreeSet<(u32, GroupId)>,
}

impl Evidence {
    /// The command that refounds a partition without a leader, or why there may be a copy of it.
    fn judge(&self, topic: &TopicRecord, partition: u32) -> Result<wire::Refound, String> {
        let (group, placement) = (topic.group(partition), topic.placement(partition));
        let is_fenced = |it: &Incarnation| self.cluster.is_fenced(it.node, it.incarnation);
        let holders: Vec<_> =
            placement.holders().into_iter().filter_map(|it| self.cluster.incarnation(it)).collect();
        for holder in holders.iter().filter(|it| !is_fenced(it)) {
            let node = holder.node;
            if !self.live.contains(holder) {
                return Err(format!(
                    "node {node} is down, and may hold a copy; start it, with an empty data \
                     directory if its disk is gone"
                ));
            } else if placement.founder == Some(*holder) {
                return Err(format!("node {node} is already refounding it"));
            } else if !self.blank.contains(&(node, group)) {
                return Err(format!(
                    "node {node} holds some of it; see `asof node recover --help`"
                ));
            }
        }
        let is_fit = |it: &&Incarnation| {
            self.live.contains(it) && self.cluster.incarnation(it.node) == Some(**it)
        };
        let founder = holders.iter().chain(&self.live).find(is_fit).copied();
        let partition = Some(topic.name_of(partition));
        Ok(wire::Refound { partition, epoch: placement.epoch, founder, holders })
    }
}

impl Node {
    /// Begins again those of a topic's partitions that have no copy left.
    pub async fn refound(
        &self,
        caller: &Caller,
        request: v1::RefoundRequest,
    ) -> Result<v1::RefoundResponse, CallError> {
        self.authorize(caller, Operation::Alter, Resource::Cluster)?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        self.require_level(2, "refounding a partition", deadline).await?;
        self.sync_metadata(deadline).await?;
        let mut topics = self.catalog.everything_placed().map_err(view_failed)?;
        topics.retain(|it| it.name == request.topic && it.group(0) != GroupId::METADATA);
        let topic = topics.pop().ok_or_else(|| unknown_topic(&request.topic))?;
        let mut wanted = BTreeSet::from_iter(request.partitions);
        wanted.iter().try_for_each(|&partition| Target::new(&topic, partition).map(drop))?;
        if wanted.is_empty() {
            wanted.extend(0..topic.partitions);
        }
        let evidence = self.gather_evidence().await?;
        let mut response = v1::RefoundResponse::default();
        for partition in wanted {
            if self.host.leader(topic.group(partition)).is_some() {
                continue;
            }
            match evidence.judge(&topic, partition) {
                Err(why) => drop(response.kept.insert(partition, why)),
                Ok(command) => {
                    if !request.validate_only {
                        self.change_membership(Kind::Refound(command), deadline).await?;
                    }
                    response.refounded.push(partition);
                }
            }
        }
        Ok(response)
    }

    async fn gather_evidence(&self) -> Result<Evidence, Refusal> {
        let live = self.live_nodes();
        let mut blank = BTreeSet::new();
        for (NodeId(node), report) in self.gather_reports().await {
            let replicas = report.replicas.iter().filter(|it| it.blank);
            blank.extend(replicas.map(|it| (node, group_of(it))));
        }
        // Otherwise a report might be of another disk than the one that is named.
        if self.live_nodes() != live {
            return Err(Refusal::new(Reason::Busy, "the nodes have just changed; try again"));
        }
        let cluster = self.catalog.cluster().map_err(view_failed)?.unwrap_or_default();
        Ok(Evidence { cluster, live: live.iter().map(incarnation).collect(), blank })
    }

    /// Writes the new log of a partition that this node has been named to refound, once.
    pub(super) async fn refound_here(&self, topic: &TopicRecord, partition: u32) -> io::Result<()> {
        let (group, placement) = (topic.group(partition), topic.placement(partition));
        let is_mine = placement.founder == Some(incarnation(&self.host.me()));
        let Some(floor) = placement.floor.filter(|_| is_mine && self.host.is_blank(group)) else {
            return Ok(());
        };
        tracing::warn!(%group, "no copy is left, so it begins again empty, as an operator asked");
        self.let_go(group);
        self.host.refound(group, &Members::new(topic.founders(partition), []), floor.into()).await
    }
}
