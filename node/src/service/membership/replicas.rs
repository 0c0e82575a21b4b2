//! Keeps this node's replicas in step with the metadata, at a cost in proportion to what changed.
//!
//! Invariant: a replica is deleted only for a tombstone, or once a leader has reported a committed
//! membership without it.

use std::{collections::BTreeMap, io, sync::Arc};

use asof_log::LogId;
use asof_proto::{GroupId, NodeId, TopicId};
use asof_raft::{Fault, Goal, Members};
use futures_util::future::join_all;

use super::{metadata_voters, mover::Errand};
use crate::{
    Node,
    groups::{self, Shard},
    partition::Partition,
    wire::{Placement, TopicRecord},
};

/// Each topic as it was last acted on.
type Seen = BTreeMap<TopicId, TopicRecord>;

impl Node {
    pub(super) async fn keep_replicas(self: Arc<Self>) {
        let founding = self.host.formed().await;
        self.list_founders(&founding);
        let voters = metadata_voters(&founding);
        let (voting, learning): (Vec<_>, Vec<_>) =
            founding.founders.iter().partition(|founder| voters.contains(&founder.node));
        let members = Members::new(voting, learning);
        let open = || self.host.open(GroupId::METADATA, &members, voters, self.catalog.clone());
        let metadata = self.metadata.get_or_init(open);

        let mut version = self.catalog.version.subscribe();
        let (mut seen, mut was_replayed) = (Seen::new(), false);
        loop {
            let is_replayed = metadata.is_running();
            let current = *version.borrow_and_update();
            let is_fresh = is_replayed && !std::mem::replace(&mut was_replayed, true);
            if let Err(error) = self.reconcile(&mut seen, is_replayed, is_fresh).await {
                let cause = format!("its replicas cannot be brought into line with it: {error}");
                return self.host.fail(Fault::Replica { group: GroupId::METADATA, cause });
            }
            if is_replayed {
                self.reconciled.send_replace(current);
            }
            tokio::select! {
                biased;
                _ = version.changed() => {}
                () = metadata.running(), if !is_replayed => {}
            }
        }
    }

    /// Until the metadata `is_replayed`, no replica is created: its topic may have been deleted
    /// since. So everything is looked at again when that `is_fresh`.
    async fn reconcile(
        self: &Arc<Self>,
        seen: &mut Seen,
        is_replayed: bool,
        is_fresh: bool,
    ) -> io::Result<()> {
        let mut news = self.catalog.take_news()?;
        if is_fresh {
            seen.clear();
            news.topics = self.catalog.everything_placed()?;
        }
        let is_news = news.cluster.is_some() || !news.topics.is_empty() || !news.deleted.is_empty();
        if let Some(cluster) = &news.cluster {
            self.adopt_roster(cluster);
        }
        if news.cluster.is_some()
            || news.topics.iter().any(|topic| topic.group(0) == GroupId::METADATA)
        {
            self.aim_metadata()?;
        }
        let mut left = Vec::new();
        for topic in news.topics.into_iter().filter(|topic| topic.group(0) != GroupId::METADATA) {
            let before = seen.get(&TopicId(topic.id));
            let is_same = |&p: &u32| {
                before.is_some_and(|it| {
                    p < it.partitions && it.placed_bytes(p) == topic.placed_bytes(p)
                })
            };
            for partition in (0..topic.partitions).filter(|p| !is_same(p)) {
                if is_replayed {
                    self.refound_here(&topic, partition).await?;
                }
                left.extend(self.place_replica(&topic, partition, is_replayed));
                tokio::task::consume_budget().await;
            }
            seen.insert(TopicId(topic.id), topic);
        }
        join_all(left.into_iter().map(|(group, floor)| self.host.retire(group, floor))).await;

        if !news.deleted.is_empty() {
            news.deleted.iter().for_each(|topic| drop(seen.remove(topic)));
            let mut deleted = self.host.store().groups();
            deleted.retain(|group| news.deleted.binary_search(&group.topic).is_ok());
            deleted.iter().for_each(|&group| self.let_go(group));
            self.host.remove(&deleted).await;
        }
        if is_news || is_fresh {
            self.membership.layout.send_replace(is_replayed);
        }
        Ok(())
    }

    /// Opens a replica that belongs here. Returns one that is here and no longer does.
    fn place_replica(
        self: &Arc<Self>,
        topic: &TopicRecord,
        partition: u32,
        is_replayed: bool,
    ) -> Option<(GroupId, LogId)> {
        let (group, placement) = (topic.group(partition), topic.placement(partition));
        let floor = placement.floor.map(LogId::from);
        let is_stored = self.host.store().group(group).is_some();
        if !placement.holders().contains(&self.id().0) {
            let floor = floor.filter(|_| is_stored && is_replayed)?;
            self.let_go(group);
            return Some((group, floor));
        }
        floor.inspect(|&floor| self.host.set_floor(group, floor));
        if (is_replayed || is_stored) && self.replica_of(group).is_none() {
            let founders = topic.founders(partition);
            if group.topic == groups::TOPIC {
                let shard = Shard::open(&self.host, self.catalog.clone(), group, &founders);
                let shard = Arc::new(shard);
                self.shards.write().insert(group, shard.clone());
                self.keep_delivering(shard);
            } else {
                let opened = Arc::new(Partition::open(&self.host, group, &founders));
                self.partitions.write().insert(group, opened.clone());
                self.keep_mirrored(&topic.name, opened);
            }
        }
        self.set_errand(group, placement.is_moving().then(|| errand(topic, partition, &placement)));
        None
    }

    pub(super) fn let_go(&self, group: GroupId) {
        self.partitions.write().remove(&group);
        self.shards.write().remove(&group);
        self.set_errand(group, None);
    }

    /// The metadata group always has a goal, since every node that does not vote in it learns.
    fn aim_metadata(&self) -> io::Result<()> {
        if let (Some(cluster), Some(voters)) = (self.catalog.cluster()?, self.catalog.voters()?) {
            let mut errand = errand(&voters, 0, &voters.placement(0));
            let nodes = cluster.nodes.iter().map(|node| NodeId(node.id));
            errand.goal.learners = nodes.filter(|it| !errand.goal.voters.contains(it)).collect();
            self.set_errand(GroupId::METADATA, Some(errand));
        }
        Ok(())
    }

    fn set_errand(&self, group: GroupId, errand: Option<Errand>) {
        self.membership.errands.send_if_modified(|errands| match errand {
            Some(errand) => errands.insert(group, errand.clone()) != Some(errand),
            None => errands.remove(&group).is_some(),
        });
    }
}

fn errand(topic: &TopicRecord, partition: u32, placement: &Placement) -> Errand {
    let voters = placement.goal.iter().copied().map(NodeId).collect();
    Errand {
        partition: topic.name_of(partition),
        epoch: placement.is_moving().then_some(placement.epoch),
        goal: Goal { voters, learners: Vec::new() },
    }
}
