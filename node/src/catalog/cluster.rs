//! The metadata group's rules for nodes and for moving replicas.
//!
//! Invariant: a node leaves the record only when it holds nothing, and is drained only if enough
//! others remain for every replica.

use std::{collections::BTreeMap, io};

use asof_proto::{
    GroupId, TopicId,
    v1::{Reason, Refusal},
};
use bytes::Bytes;
use prost::Message;

use super::{
    COUNTERS, Catalog, Decision, GROUPS_TOPIC, GROUPS_TOPIC_ID, TOMBSTONES, TOPICS, count_replicas,
    put, replica_count,
    topic::{check_size, unknown_topic},
    topic_key,
    view::Change,
};
use crate::{
    call::invalid,
    wire::{
        self, ClusterRecord, Counters, Incarnation, NodeRecord, PartitionName, Placement,
        TopicRecord, membership_command::Kind, metadata_command,
    },
};

const CLUSTER: Bytes = Bytes::from_static(b"cluster");
/// The metadata group's own placement, as a topic of one partition.
const VOTERS: Bytes = Bytes::from_static(b"voters");
const MAX_NODES: usize = 256;
const MAX_FORMER_INCARNATIONS: usize = 16;
const MAX_FENCED: usize = 4096;

/// Why a command changes nothing: it is refused, or the view has failed.
enum Stop {
    Refused(Refusal),
    Failed(io::Error),
}

impl From<Refusal> for Stop {
    fn from(refusal: Refusal) -> Self {
        Self::Refused(refusal)
    }
}

impl From<io::Error> for Stop {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

type Changes = Result<Vec<Change>, Stop>;

/// The rows that bear on which replicas a node keeps, and have changed.
#[derive(Default)]
pub(crate) struct News {
    pub topics: Vec<TopicRecord>,
    pub deleted: Vec<TopicId>,
    pub cluster: Option<ClusterRecord>,
}

fn key_of(name: &str, id: u64) -> Bytes {
    match TopicId(id) {
        GROUPS_TOPIC_ID => GROUPS_TOPIC,
        id if id == GroupId::METADATA.topic => VOTERS,
        _ => topic_key(name),
    }
}

pub(super) fn is_news(key: &Bytes) -> bool {
    [CLUSTER, VOTERS, GROUPS_TOPIC].contains(key)
        || key.starts_with(TOPICS)
        || key.starts_with(TOMBSTONES)
}

fn unknown_node(id: u32) -> Refusal {
    invalid(format!("there is no node {id}; `asof node list` shows the nodes"))
}

impl ClusterRecord {
    pub(crate) fn node(&self, id: u32) -> Option<&NodeRecord> {
        self.nodes.iter().find(|node| node.id == id)
    }

    pub(crate) fn is_active(&self, id: u32) -> bool {
        self.node(id).is_some_and(|node| !node.draining)
    }

    pub(crate) fn active(&self) -> impl Iterator<Item = &NodeRecord> {
        self.nodes.iter().filter(|node| !node.draining)
    }

    pub(crate) fn is_fenced(&self, node: u32, incarnation: u64) -> bool {
        self.fenced.contains(&Incarnation { node, incarnation })
    }

    pub(super) fn fence(&mut self, incarnation: Incarnation) {
        if !self.fenced.contains(&incarnation) {
            self.fenced.push(incarnation);
        }
        self.fenced.drain(..self.fenced.len().saturating_sub(MAX_FENCED));
    }

    /// The replicas that a partition should have.
    pub(crate) fn wanted_replicas(&self, topic: &TopicRecord, placement: &Placement) -> usize {
        match (TopicId(topic.id), self.active().count()) {
            (id, _) if id >= TopicId::FIRST && !placement.pinned => topic.replicas as usize,
            (id, active) if id >= TopicId::FIRST || active < 3 => placement.goal.len(),
            (id, 5..) if id == GroupId::METADATA.topic => 5,
            _ => 3,
        }
    }

    fn enlist(&mut self, node: NodeRecord) -> Result<(), Refusal> {
        if self.is_fenced(node.id, node.incarnation) {
            return Err(invalid(format!("node {} has been removed from the cluster", node.id)));
        }
        match self.nodes.binary_search_by_key(&node.id, |known| known.id) {
            Ok(index) => {
                let NodeRecord { incarnation, draining, mut former, .. } =
                    self.nodes[index].clone();
                if incarnation != node.incarnation {
                    former.insert(0, incarnation);
                    former.truncate(MAX_FORMER_INCARNATIONS);
                }
                self.nodes[index] = NodeRecord { draining, former, ..node };
            }
            Err(_) if self.nodes.len() == MAX_NODES => {
                return Err(invalid(format!("a cluster has at most {MAX_NODES} nodes")));
            }
            Err(index) => self.nodes.insert(index, node),
        }
        Ok(())
    }
}

impl Catalog {
    /// Nothing until every node has run a release that keeps it.
    pub(crate) fn cluster(&self) -> io::Result<Option<ClusterRecord>> {
        Ok(self.view.get(&CLUSTER)?.map(ClusterRecord::decode).transpose()?)
    }

    pub(crate) fn voters(&self) -> io::Result<Option<TopicRecord>> {
        self.row(&VOTERS)
    }

    /// All that has a placement: the metadata group, the groups' coordinator and every topic.
    pub(crate) fn everything_placed(&self) -> io::Result<Vec<TopicRecord>> {
        Ok(self.voters()?.into_iter().chain(self.groups_topic()?).chain(self.topics()?).collect())
    }

    /// What has changed since the last call.
    pub(crate) fn take_news(&self) -> io::Result<News> {
        let mut news = News::default();
        let keys = std::mem::take(&mut *self.news.lock());
        for key in keys {
            if key == CLUSTER {
                news.cluster = self.cluster()?;
            } else if let Some(id) = key.strip_prefix(TOMBSTONES).and_then(<[u8]>::first_chunk) {
                let id = TopicId(u64::from_be_bytes(*id));
                news.deleted.extend(self.is_deleted(id)?.then_some(id));
            } else {
                news.topics.extend(self.row(&key)?);
            }
        }
        Ok(news)
    }

    fn row(&self, key: &[u8]) -> io::Result<Option<TopicRecord>> {
        Ok(self.view.get(key)?.map(TopicRecord::decode).transpose()?)
    }

    /// Refuses to deal partitions to too few nodes, or to one that has just been removed.
    pub(super) fn check_deal(
        &self,
        command: &metadata_command::Kind,
    ) -> io::Result<Result<(), Refusal>> {
        use metadata_command::Kind::{Alter, Create, CreateShards};
        let (nodes, replicas) = match command {
            Create(topic) | CreateShards(topic) => (&topic.nodes, topic.replicas),
            Alter(change) if change.partitions.is_some() => {
                (&change.nodes, self.topic(&change.name)?.map_or(1, |topic| topic.replicas))
            }
            _ => return Ok(Ok(())),
        };
        let Some(cluster) = self.cluster()? else { return Ok(Ok(())) };
        let is_gone = |it: &wire::Member| cluster.is_fenced(it.node, it.incarnation);
        Ok(match nodes.iter().any(is_gone) {
            true => Err(Refusal::new(Reason::Busy, "the nodes have just changed; try again")),
            false => check_size(1, replicas, nodes.len()),
        })
    }

    pub(super) fn decide_membership(
        &self,
        command: wire::MembershipCommand,
    ) -> io::Result<Decision> {
        let kind = command.kind.ok_or_else(|| io::Error::other("a command of a newer release"))?;
        let changes = match (kind, self.cluster()?) {
            (Kind::Raise(raise), None) => Ok(begin(raise)),
            (_, None) => Err(Refusal::new(Reason::Busy, "the cluster is still forming").into()),
            (kind, Some(cluster)) => self.change_membership(kind, cluster),
        };
        match changes {
            Ok(changes) => Ok(Ok((None, changes))),
            Err(Stop::Refused(refusal)) => Ok(Err(refusal)),
            Err(Stop::Failed(error)) => Err(error),
        }
    }

    fn change_membership(&self, kind: Kind, mut cluster: ClusterRecord) -> Changes {
        let mut changes = Vec::new();
        match kind {
            Kind::Place(places) => return self.place(&cluster, places.places),
            Kind::Arrive(arrive) => return self.arrive(arrive),
            Kind::Resize(resize) => return self.resize(&cluster, &resize),
            Kind::Raise(raise) => cluster.level = cluster.level.max(raise.level),
            Kind::Enlist(node) => cluster.enlist(node)?,
            Kind::Drain(drain) => self.drain(&mut cluster, &drain)?,
            Kind::Remove(remove) => self.remove(&mut cluster, &remove.nodes)?,
            Kind::GiveUp(give_up) => changes = self.give_up(&mut cluster, give_up.lost)?,
            Kind::Refound(refound) => {
                let name = refound.partition.clone().unwrap_or_default();
                let mut topic = self.find(&name)?.ok_or_else(|| unknown_topic(&name.topic))?;
                cluster.refound(&mut topic, name.partition, &refound)?;
                changes.push(put(key_of(&topic.name, topic.id), &topic));
            }
            Kind::Tune(tune) => {
                cluster.move_rate = tune.move_rate.or(cluster.move_rate);
                cluster.manual = tune.manual.unwrap_or(cluster.manual);
            }
        }
        changes.push(put(CLUSTER, &cluster));
        Ok(changes)
    }

    fn drain(&self, cluster: &mut ClusterRecord, drain: &wire::Drain) -> Result<(), Stop> {
        for &id in &drain.nodes {
            let node = cluster.nodes.iter_mut().find(|node| node.id == id);
            node.ok_or_else(|| unknown_node(id))?.draining = !drain.undo;
        }
        let left = cluster.active().count();
        for topic in self.everything_placed()?.iter().rev().filter(|_| !drain.undo) {
            let wanted = |partition| cluster.wanted_replicas(topic, &topic.placement(partition));
            let needed = (0..topic.partitions).map(wanted).max().unwrap_or(0);
            let (what, needed) = match TopicId(topic.id) {
                id if id >= TopicId::FIRST => (format!("the topic {:?}", topic.name), needed),
                _ => ("the cluster's own state".to_owned(), needed.min(3)),
            };
            if needed > left {
                return Err(invalid(format!(
                    "{what} has {needed} replicas, and that would leave {left} nodes for them; \
                     add a node first"
                ))
                .into());
            }
        }
        Ok(())
    }

    fn remove(&self, cluster: &mut ClusterRecord, nodes: &[u32]) -> Result<(), Stop> {
        let topics = self.everything_placed()?;
        for &id in nodes {
            let Some(node) = cluster.node(id).cloned() else {
                let was_removed = cluster.fenced.iter().any(|fenced| fenced.node == id);
                was_removed.then_some(()).ok_or_else(|| unknown_node(id))?;
                continue;
            };
            let held_of = |topic: &TopicRecord| {
                (0..topic.partitions)
                    .filter(|&p| topic.placement(p).holders().contains(&id))
                    .count()
            };
            if !node.draining || topics.iter().map(held_of).sum::<usize>() > 0 {
                return Err(invalid(format!(
                    "node {id} is not drained, and removing it could cost a quorum; \
                     run `asof node drain {id} --wait` first"
                ))
                .into());
            }
            cluster.nodes.retain(|node| node.id != id);
            for incarnation in node.former.into_iter().chain([node.incarnation]) {
                cluster.fence(Incarnation { node: id, incarnation });
            }
        }
        Ok(())
    }

    /// A recovery has shrunk groups behind the record's back, so each has to reach its goal anew.
    fn give_up(&self, cluster: &mut ClusterRecord, mut lost: Vec<Incarnation>) -> Changes {
        lost.retain(|it| !cluster.fenced.contains(it));
        lost.iter().for_each(|&incarnation| cluster.fence(incarnation));
        let mut changes = Vec::new();
        for mut topic in self.everything_placed()? {
            let mut placements: BTreeMap<_, _> =
                (0..topic.partitions).map(|p| (p, topic.placement(p))).collect();
            placements.retain(|_, it| lost.iter().any(|lost| it.holders().contains(&lost.node)));
            placements.values_mut().for_each(|it| it.aim(it.goal.clone()));
            topic.set_placements(&placements);
            changes.push(put(key_of(&topic.name, topic.id), &topic));
        }
        Ok(changes)
    }

    fn find(&self, name: &PartitionName) -> io::Result<Option<TopicRecord>> {
        let topic = self.row(&key_of(&name.topic, name.topic_id))?;
        Ok(topic.filter(|topic| topic.id == name.topic_id && name.partition < topic.partitions))
    }

    /// An operator's goal that cannot be taken refuses the command. The balancer's is passed over.
    fn place(&self, cluster: &ClusterRecord, places: Vec<wire::Place>) -> Changes {
        let mut topics = BTreeMap::new();
        for wire::Place { partition: name, goal, pinned, after_epoch } in places {
            let name = name.unwrap_or_default();
            let Some(topic) = self.find(&name)? else {
                after_epoch.ok_or_else(|| unknown_topic(&name.topic))?;
                continue;
            };
            let mut placement = topic.placement(name.partition);
            match (check_goal(cluster, &placement, &goal), after_epoch) {
                (Err(refusal), None) => return Err(refusal.into()),
                (Ok(()), None) => {}
                (Ok(()), Some(epoch)) if epoch == placement.epoch => {}
                _ => continue,
            }
            if goal != placement.goal {
                placement.aim(goal);
            }
            placement.pinned = pinned;
            let (_, changed) = topics.entry(topic.id).or_insert((topic, BTreeMap::new()));
            changed.insert(name.partition, placement);
        }
        let row = |(mut topic, changed): (TopicRecord, _)| {
            topic.set_placements(&changed);
            put(key_of(&topic.name, topic.id), &topic)
        };
        Ok(topics.into_values().map(row).collect())
    }

    fn arrive(&self, arrive: wire::Arrive) -> Changes {
        let name = arrive.partition.unwrap_or_default();
        let (Some(mut topic), Some(floor)) = (self.find(&name)?, arrive.floor) else {
            return Ok(Vec::new());
        };
        let mut placement = topic.placement(name.partition);
        if !placement.is_moving() || placement.epoch != arrive.epoch {
            return Ok(Vec::new());
        }
        placement.arrive(floor);
        topic.set_placements(&[(name.partition, placement)].into());
        Ok(vec![put(key_of(&topic.name, topic.id), &topic)])
    }

    fn resize(&self, cluster: &ClusterRecord, resize: &wire::Resize) -> Changes {
        let mut topic = self.topic(&resize.topic)?.ok_or_else(|| unknown_topic(&resize.topic))?;
        let nodes = cluster.active().count();
        check_size(topic.partitions, resize.replicas, nodes)?;
        let counters = self.view.get(&COUNTERS)?.unwrap_or_default();
        let mut counters = Counters::decode(counters).map_err(io::Error::from)?;
        counters.replicas = counters.replicas.saturating_sub(replica_count(&topic));
        if topic.dealt_replicas == 0 {
            topic.dealt_replicas = topic.replicas;
        }
        topic.replicas = resize.replicas;
        topic.check_combination()?;
        count_replicas(&mut counters, replica_count(&topic), nodes)?;
        let unpin = |partition| {
            let placement = topic.placement(partition);
            (placement.pinned && placement.goal.len() != resize.replicas as usize)
                .then_some((partition, Placement { pinned: false, ..placement }))
        };
        let unpinned = (0..topic.partitions).filter_map(unpin).collect();
        topic.set_placements(&unpinned);
        Ok(vec![put(topic_key(&topic.name), &topic), put(COUNTERS, &counters)])
    }
}

fn begin(raise: wire::Raise) -> Vec<Change> {
    let record = |founder: &Incarnation| NodeRecord {
        id: founder.node,
        incarnation: founder.incarnation,
        ..NodeRecord::default()
    };
    let nodes = raise.founders.iter().map(record).collect();
    let mut voters = TopicRecord { partitions: 1, ..TopicRecord::default() };
    voters.set_placements(&[(0, Placement { goal: raise.voters, ..Placement::default() })].into());
    let cluster = ClusterRecord { level: raise.level, nodes, ..ClusterRecord::default() };
    vec![put(CLUSTER, &cluster), put(VOTERS, &voters)]
}

fn check_goal(cluster: &ClusterRecord, now: &Placement, goal: &[u32]) -> Result<(), Refusal> {
    if goal.len() != now.goal.len() && ![1, 3, 5].contains(&goal.len()) {
        return Err(invalid(format!("a partition has 1, 3 or 5 replicas, not {}", goal.len())));
    }
    for (index, &id) in goal.iter().enumerate() {
        let node = cluster.node(id).ok_or_else(|| unknown_node(id))?;
        if goal[..index].contains(&id) {
            return Err(invalid(format!("node {id} is named twice")));
        } else if node.draining && !now.holders().contains(&id) {
            return Err(invalid(format!("node {id} is being drained")));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_stop_at_the_documented_limit() {
        let mut cluster = ClusterRecord::default();
        let node = |id| NodeRecord { id, ..NodeRecord::default() };
        let enlisted = (1..1_000).take_while(|&id| cluster.enlist(node(id)).is_ok());
        assert_eq!(enlisted.count(), crate::documented("Nodes"));
        assert_eq!(cluster.enlist(node(1)), Ok(()));
    }
}
