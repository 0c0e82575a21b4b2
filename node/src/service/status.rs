//! The cluster as this node sees it, put together from every node's report on its replicas.

use std::{collections::BTreeMap, time::Duration};

use asof_proto::{
    GroupId, NodeId, TopicId,
    v1::{self, Refusal, ReplicaState},
};
use asof_raft::{Health, Replica};
use futures_util::future::join_all;

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{Deadline, view_failed},
    wire::{self, ReplicaReport, TopicRecord, reply, request},
};

const REPORT_TIMEOUT_MS: u32 = 2_000;
/// Under writes, followers always trail a little. One is current if, this much later, it has
/// applied what any replica had.
const CATCH_UP_ALLOWANCE: Duration = Duration::from_millis(50);

type Reports = BTreeMap<NodeId, wire::Report>;

pub(crate) fn group_of(report: &ReplicaReport) -> GroupId {
    GroupId { topic: TopicId(report.topic), partition: report.partition }
}

impl Node {
    /// The nodes, and the partitions that need attention. Needs no quorum.
    pub async fn status(
        &self,
        caller: &Caller,
        request: v1::StatusRequest,
    ) -> Result<v1::StatusResponse, Refusal> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let mut reports = self.gather_reports().await;
        let mut furthest = BTreeMap::<GroupId, u64>::new();
        for replica in reports.values().flat_map(|report| &report.replicas) {
            let applied = furthest.entry(group_of(replica)).or_default();
            *applied = replica.applied.max(*applied);
        }
        let is_behind = |replica: &ReplicaReport| {
            furthest.get(&group_of(replica)).is_some_and(|&applied| replica.applied < applied)
        };
        if reports.values().flat_map(|report| &report.replicas).any(is_behind) {
            tokio::time::sleep(CATCH_UP_ALLOWANCE).await;
            reports = self.gather_reports().await;
        }
        let replicas: BTreeMap<(GroupId, NodeId), &ReplicaReport> = (reports.iter())
            .flat_map(|(&node, report)| {
                report.replicas.iter().map(move |r| ((group_of(r), node), r))
            })
            .collect();

        let replica_status = |group, node: NodeId| {
            let (state, end) = match replicas.get(&(group, node)) {
                Some(r) if r.state() == ReplicaState::Current && is_behind(r) => {
                    (ReplicaState::Behind, r.end)
                }
                Some(r) => (r.state(), r.end),
                None if reports.contains_key(&node) => (ReplicaState::Behind, 0),
                None => (ReplicaState::Down, 0),
            };
            v1::ReplicaStatus { node: node.0, state: state.into(), end }
        };
        let status = |topic: &str, group: GroupId, mut holders: Vec<NodeId>| {
            holders.sort_unstable();
            v1::PartitionStatus {
                topic: topic.to_owned(),
                partition: group.partition,
                leader: self.host.leader(group).map(|node| node.0),
                replicas: holders.into_iter().map(|node| replica_status(group, node)).collect(),
            }
        };
        let topics = self.catalog.topics().map_err(view_failed)?;
        let shards = self.catalog.groups_topic().map_err(view_failed)?;
        let mut partitions: Vec<_> = (topics.iter().chain(&shards))
            .flat_map(|t| (0..t.partitions).map(|p| status(&t.name, t.group(p), t.holders(p))))
            .collect();
        let metadata = status("", GroupId::METADATA, self.node_ids());

        let node_status = |node: v1::Node| {
            let report = reports.get(&NodeId(node.id));
            let held = partitions.iter().filter(|p| p.replicas.iter().any(|r| r.node == node.id));
            v1::NodeStatus {
                replicas: held.count() as u32,
                leads: partitions.iter().filter(|p| p.leader == Some(node.id)).count() as u32,
                syncs: report.map_or(0, |report| report.syncs),
                repaired: report.map_or(0, |report| report.repaired),
                journal_bytes: report.map_or(0, |report| report.journal_bytes),
                activity: report.and_then(|report| report.activity.clone()),
                node: Some(v1::Node { up: report.is_some(), ..node }),
            }
        };
        let nodes = self.nodes().into_iter().map(node_status).collect();
        let partition_count = topics.iter().map(|topic| topic.partitions).sum();
        let healthy = is_healthy(&metadata) && partitions.iter().all(is_healthy);
        partitions.retain(|partition| request.all || !is_healthy(partition));
        Ok(v1::StatusResponse {
            cluster: self
                .host
                .founding()
                .map(|f| format!("{:016x}", f.cluster))
                .unwrap_or_default(),
            node: self.id().0,
            nodes,
            metadata: Some(metadata),
            partitions,
            topic_count: topics.len() as u32,
            partition_count,
            healthy,
            audit_lags: audit_lags(&topics, &reports),
        })
    }

    pub(crate) async fn gather_reports(&self) -> Reports {
        let deadline = Deadline::after_ms(REPORT_TIMEOUT_MS);
        let gather = |node| async move {
            let question = request::Kind::Report(wire::Empty {});
            match self.ask(node, GroupId::METADATA, question, deadline).await {
                Ok(reply::Kind::Report(report)) => Some((node, report)),
                _ => None,
            }
        };
        join_all(self.node_ids().into_iter().map(gather)).await.into_iter().flatten().collect()
    }

    pub(super) fn report(&self) -> wire::Report {
        let partitions: Vec<_> = self.partitions.read().values().cloned().collect();
        let data = partitions.iter().map(|held| {
            let at = held.position();
            ReplicaReport { owed: at.owed, ..report_on(&held.replica, at.end.0) }
        });
        let metadata = self.metadata.get().map(|replica| report_on(replica, 0));
        let shards: Vec<_> = self.shards.read().values().cloned().collect();
        let shards = shards.iter().map(|shard| report_on(&shard.replica, 0));
        let stats = self.host.store().stats();
        let with_blank = |it: ReplicaReport| ReplicaReport {
            blank: it.applied == 0 && self.host.is_blank(group_of(&it)),
            ..it
        };
        wire::Report {
            replicas: data.chain(shards).chain(metadata).map(with_blank).collect(),
            syncs: stats.syncs,
            journal_bytes: stats.journal_bytes,
            repaired: self.host.repaired(),
            activity: Some(self.metrics.activity()),
        }
    }
}

fn report_on(replica: &Replica, end: u64) -> ReplicaReport {
    let state = match replica.health() {
        Health::Sound if replica.group() != GroupId::METADATA && replica.is_outside() => {
            ReplicaState::Rejoining
        }
        Health::Sound => ReplicaState::Current,
        Health::Starting => ReplicaState::Behind,
        Health::Rejoining => ReplicaState::Rejoining,
        Health::Repairing => ReplicaState::Repairing,
        Health::Damaged => ReplicaState::Damaged,
    };
    ReplicaReport {
        topic: replica.group().topic.0,
        partition: replica.group().partition,
        state: state.into(),
        applied: replica.applied().map_or(0, |index| index.0),
        end,
        ..ReplicaReport::default()
    }
}

/// As each partition's most advanced replica has it.
fn audit_lags(topics: &[TopicRecord], reports: &Reports) -> Vec<v1::AuditLag> {
    let mut latest = BTreeMap::<GroupId, (u64, u64)>::new();
    for replica in reports.values().flat_map(|report| &report.replicas) {
        let known = latest.entry(group_of(replica)).or_default();
        *known = (replica.applied, replica.owed).max(*known);
    }
    let lag = |(group, (_, records)): (GroupId, (u64, u64))| {
        let topic = topics.iter().find(|topic| topic.id == group.topic.0)?.name.clone();
        Some(v1::AuditLag { topic, partition: group.partition, records })
    };
    latest.into_iter().filter(|&(_, (_, owed))| owed > 0).filter_map(lag).collect()
}

fn is_healthy(partition: &v1::PartitionStatus) -> bool {
    partition.leader.is_some()
        && partition.replicas.iter().all(|replica| replica.state() == ReplicaState::Current)
}
