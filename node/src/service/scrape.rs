//! A scrape: the counts that `metrics` keeps, and all that is worked out on request.
//! docs/operations.md lists every metric.

use std::collections::BTreeMap;

use asof_proto::{
    GroupId, Offset,
    v1::{self, PartitionStatus, Refusal, ReplicaState},
};
use prometheus_client::metrics::counter::ConstCounter;

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::view_failed,
    metrics::{Metrics, Page},
    wire::TopicRecord,
};

const REPLICA_STATES: [ReplicaState; 5] = [
    ReplicaState::Current,
    ReplicaState::Behind,
    ReplicaState::Rejoining,
    ReplicaState::Repairing,
    ReplicaState::Damaged,
];

impl Node {
    /// This node's metrics, and the cluster as it sees it. Needs no quorum.
    pub(crate) async fn scrape(&self, caller: &Caller) -> Result<String, Refusal> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        let _alone = self.metrics.scraping.lock().await;
        let status = self.status(caller, v1::StatusRequest { all: true }).await?;
        let topics = self.catalog.topics().map_err(view_failed)?;
        let mut page = Page::new();
        self.metrics.add_process(&mut page);
        self.metrics.add_writes(&mut page);
        self.add_disk(&mut page);
        add_cluster(&mut page, &status);
        self.add_group_lag(&mut page, &topics, &status);
        self.add_relay_lag(&mut page, &topics);
        self.add_decisions(&mut page);
        Ok(page.finish())
    }

    fn add_disk(&self, page: &mut Page) {
        let stats = self.host.store().stats();
        page.gauge("disk_free_bytes", "Space left for the data directory", stats.free_bytes);
        page.gauge("disk_backlog_bytes", "Written and not yet synced", stats.backlog_bytes);
        self.metrics.add_disk(page);
        let repaired = ConstCounter::new(self.host.repaired());
        page.add("repaired_entries", "Damaged entries mended from peers", repaired);
        let Metrics { compactions, compaction_bytes, .. } = &self.metrics;
        page.add("compactions", "Rounds of compaction that this node led", compactions.clone());
        page.add("compaction_bytes", "What those rounds wrote", compaction_bytes.clone());
    }

    /// Only a group's coordinator reports it, so that a sum over the nodes counts it once.
    fn add_group_lag(&self, page: &mut Page, topics: &[TopicRecord], status: &v1::StatusResponse) {
        let by_name: BTreeMap<&str, _> = topics.iter().map(|t| (t.name.as_str(), t)).collect();
        let end_of = |partition: &PartitionStatus| {
            let topic = by_name.get(partition.topic.as_str())?;
            let end = partition.replicas.iter().map(|replica| replica.end).max()?;
            Some((topic.group(partition.partition), (topic.name.as_str(), Offset(end))))
        };
        let ends: BTreeMap<GroupId, _> = status.partitions.iter().filter_map(end_of).collect();
        let mut series = Vec::new();
        let shards: Vec<_> = self.shards.read().values().cloned().collect();
        for shard in shards.iter().filter(|shard| shard.replica.leading().is_some()) {
            shard.for_each_group(|group, pointers| {
                let mut lags = BTreeMap::<&str, u64>::new();
                for (partition, pointer) in pointers {
                    if let Some((topic, end)) = ends.get(&partition) {
                        let lag = lags.entry(topic).or_default();
                        *lag = lag.saturating_add(end.0.saturating_sub(pointer.0));
                    }
                }
                series.extend(lags.into_iter().map(|(t, lag)| ([group.into(), t.into()], lag)));
            });
        }
        let help = "Records between a group's pointers and their partitions' ends";
        page.gauges("group_lag_records", help, ["group", "topic"], series);
    }

    /// Only a shard's leader reports it, and only once it has had a decision.
    fn add_decisions(&self, page: &mut Page) {
        let shards: Vec<_> = self.shards.read().values().cloned().collect();
        let led = shards.iter().filter(|shard| shard.replica.leading().is_some());
        let loads = led.map(|it| ([it.replica.group().partition.to_string()], it.decision_load()));
        let loads: Vec<_> = loads.filter(|(_, (count, _))| *count > 0).collect();
        let counts = loads.iter().map(|(shard, (count, _))| (shard.clone(), *count));
        page.gauges("decisions", "Decisions that a shard has ever committed", ["shard"], counts);
        let held = loads.iter().map(|(shard, (_, bytes))| (shard.clone(), *bytes as u64));
        let help = "Decisions that are not yet delivered and archived";
        page.gauges("decision_backlog_bytes", help, ["shard"], held);
    }

    /// Only a partition's leader counts it, as that node does the delivering.
    fn add_relay_lag(&self, page: &mut Page, topics: &[TopicRecord]) {
        let owed_by = |topic: &TopicRecord| {
            let held = (0..topic.partitions).filter_map(|p| self.partition(topic.group(p)));
            let led = held.filter(|partition| partition.replica.leading().is_some());
            let owed: u64 = led.map(|partition| partition.position().owed).sum();
            (owed > 0 || topic.trail != 0).then(|| ([topic.name.clone()], owed))
        };
        let help = "Committed records that have yet to reach their audit trail";
        page.gauges("relay_lag_records", help, ["topic"], topics.iter().filter_map(owed_by));
    }
}

fn add_cluster(page: &mut Page, status: &v1::StatusResponse) {
    let all = || status.partitions.iter().chain(&status.metadata);
    let is_short = |partition: &&PartitionStatus| {
        partition.replicas.iter().any(|replica| replica.state() != ReplicaState::Current)
    };
    let frozen = status.partitions.iter().filter(|partition| partition.leader.is_none()).count();
    let is_metadata_frozen = status.metadata.as_ref().is_none_or(|it| it.leader.is_none());
    page.gauge("topics", "Topics in the cluster", status.topic_count);
    page.gauge("partitions", "Partitions of those topics", status.partition_count);
    page.gauge("frozen_partitions", "Partitions in which this node knows no leader", frozen);
    page.gauge("metadata_frozen", "1 if it knows none of the metadata", is_metadata_frozen);
    let help = "Partitions with a replica that is not current";
    page.gauge("under_replicated_partitions", help, all().filter(is_short).count());

    let peers = status.nodes.iter().filter_map(|node| node.node.as_ref());
    let peers = peers.filter(|peer| peer.id != status.node);
    let peers = peers.map(|peer| ([peer.id.to_string()], u64::from(!peer.up)));
    page.gauges("peer_down", "1 for each peer that this node does not reach", ["peer"], peers);

    let led = status.partitions.iter().filter(|it| it.leader == Some(status.node)).count();
    page.gauge("leaders", "Partitions that this node leads", led);
    let own = || all().flat_map(|it| &it.replicas).filter(|replica| replica.node == status.node);
    let by_state = REPLICA_STATES.map(|state| {
        let name = state.as_str_name().trim_start_matches("REPLICA_STATE_").to_lowercase();
        ([name], own().filter(|replica| replica.state() == state).count() as u64)
    });
    page.gauges("replicas", "This node's replicas", ["state"], by_state);
}
