//! On the metadata group's leader: records new goals, a few at a time, whenever the layout or the
//! nodes that are up have changed. It keeps nothing that the next leader would need.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use asof_proto::{GroupId, NodeId};
use tokio::time::{Instant, sleep, sleep_until};

use super::balance::{Class, Load, Site, plan};
use crate::{
    Node,
    call::Deadline,
    groups,
    wire::{self, ClusterRecord, TopicRecord, membership_command::Kind},
};

/// How long the same nodes must have been up before anything is moved merely for balance.
const CALM: Duration = Duration::from_secs(5);
const ROUND_DELAY: Duration = Duration::from_millis(100);
/// How soon to look again at partitions that must move and could not, such as for want of a leader.
const RETRY_DELAY: Duration = Duration::from_secs(1);

impl Node {
    pub(super) async fn keep_balanced(self: Arc<Self>) {
        let (mut routes, mut layout) =
            (self.host.watch_routes(), self.membership.layout.subscribe());
        let outlook = || (self.metadata.get().and_then(|it| it.leading()), self.live_nodes());
        let (mut known, mut calm_at) = (outlook(), Instant::now() + CALM);
        let mut due = None;
        loop {
            tokio::select! {
                biased;
                _ = layout.changed() => {}
                () = sleep_until(due.unwrap_or(calm_at)), if due.is_some() => {}
                _ = routes.changed() => if outlook() == known {
                    sleep(ROUND_DELAY).await;
                    continue;
                },
            }
            sleep(ROUND_DELAY).await;
            layout.mark_unchanged();
            if outlook() != known {
                (known, calm_at) = (outlook(), Instant::now() + CALM);
            }
            due = None;
            if known.0.is_some() {
                let is_calm = Instant::now() >= calm_at;
                let is_done = self.balance(is_calm).await.unwrap_or(false);
                let again = (!is_done).then(|| Instant::now() + RETRY_DELAY);
                due = again.or((!is_calm).then_some(calm_at));
            }
        }
    }

    /// Every partition, mixed so that no topic is moved before all the others.
    pub(super) fn loads<'a>(
        &self,
        cluster: &ClusterRecord,
        topics: &'a [TopicRecord],
    ) -> (Vec<(&'a TopicRecord, u32)>, Vec<Load>) {
        let mut partitions: Vec<_> = topics
            .iter()
            .flat_map(|topic| (0..topic.partitions).map(move |p| (topic, p)))
            .collect();
        partitions.sort_by_key(|&(_, partition)| partition);
        let load = |&(topic, partition): &(&TopicRecord, u32)| {
            let (group, placement) = (topic.group(partition), topic.placement(partition));
            let class = match group {
                GroupId::METADATA => Class::Metadata,
                _ if group.topic == groups::TOPIC => Class::Coordinator,
                _ => Class::Topic,
            };
            let wanted = cluster.wanted_replicas(topic, &placement);
            Load { class, placement, wanted, is_led: self.host.leader(group).is_some() }
        };
        let loads = partitions.iter().map(load).collect();
        (partitions, loads)
    }

    /// One round. Whether there is nothing to do until something changes.
    async fn balance(&self, is_calm: bool) -> io::Result<bool> {
        let Some(cluster) = self.catalog.cluster()? else { return Ok(true) };
        let topics = self.catalog.everything_placed()?;
        let (partitions, loads) = self.loads(&cluster, &topics);
        let sites: BTreeMap<u32, Site<'_>> = (cluster.active())
            .map(|it| (it.id, Site { rack: &it.rack, is_up: self.host.is_up(NodeId(it.id)) }))
            .collect();
        let place = |(index, goal): (usize, Vec<u32>)| {
            let ((topic, partition), placement) = (partitions[index], &loads[index].placement);
            tracing::info!(group = %topic.group(partition), from = ?placement.goal, to = ?goal, "moving");
            let (partition, pinned) = (Some(topic.name_of(partition)), placement.pinned);
            wire::Place { partition, goal, pinned, after_epoch: Some(placement.epoch) }
        };
        let goals = plan(&sites, &loads, is_calm && !cluster.manual);
        let places: Vec<_> = goals.into_iter().map(place).collect();
        if places.is_empty() {
            return Ok(!loads.iter().any(|load| load.must_move(|node| cluster.is_active(node))));
        }
        let command = Kind::Place(wire::Places { places });
        Ok(self.change_membership(command, Deadline::after_ms(0)).await.is_ok())
    }
}
