//! Recovering a stopped node's directory from a majority that is lost for good.
//!
//! Invariant: until [`Recovery::carry_out`], nothing changes but what any start would mend.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
    sync::Arc,
};

use asof_log::{LogId, Options, RealDisk, Store, WorkerThreads};
use asof_proto::{GroupId, NodeId};
use asof_raft::Placed;

use crate::{
    catalog::{Catalog, View},
    wire::Placement,
};

/// A group that has no majority left, and will go on with the replicas that survive.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Revived {
    /// The topic's name. Empty for the metadata group.
    pub topic: String,
    /// The partition.
    pub partition: u32,
    /// The nodes that still hold it.
    pub survivors: Vec<NodeId>,
}

/// What a recovery would do to one data directory, which is locked meanwhile.
#[non_exhaustive]
pub struct Recovery {
    /// The node that the directory belongs to.
    pub node: NodeId,
    /// The groups here that may lose their latest writes.
    pub revived: Vec<Revived>,
    /// The partitions, by topic and number, that only the lost nodes held.
    pub gone: Vec<(String, u32)>,
    /// The partitions whose copies here are left alone, since they may have moved on.
    pub passed_over: Vec<(String, u32)>,
    /// The partitions that were moving from lost nodes alone, and that are not revived here.
    pub stranded: Vec<(String, u32)>,
    plan: asof_raft::Recovery,
    threads: WorkerThreads,
}

/// A copy that has reached the floor knew the nodes that a move began with. If it lacks one of
/// those, it is ahead of the record and not behind it.
fn placed(placement: &Placement, lost: &BTreeSet<NodeId>) -> Placed {
    let holders = placement.holders().into_iter().filter(|node| !placement.from.contains(node));
    Placed {
        floor: placement.floor.map(LogId::from),
        holders: holders.map(NodeId).filter(|node| !lost.contains(node)).collect(),
    }
}

/// Whether it was moving, and every node that is known to have had all of it is lost.
fn is_stranded(placement: &Placement, lost: &BTreeSet<NodeId>) -> bool {
    placement.is_moving() && placement.from.iter().all(|&node| lost.contains(&NodeId(node)))
}

impl Recovery {
    /// Reads the directory `data`, and works out how its node can go on without the nodes `lost`.
    /// The copies of the partitions in `trusted`, each as `TOPIC/PARTITION`, are not passed over.
    pub fn plan(data: &Path, lost: &BTreeSet<NodeId>, trusted: &[String]) -> io::Result<Self> {
        if !data.join("journal").exists() {
            return Err(io::Error::other("it is not a node's data directory"));
        }
        let disk = Arc::new(RealDisk::open(data).map_err(io::Error::other)?);
        let (store, worker) = Store::open(disk, Options::default()).map_err(io::Error::other)?;
        let threads = worker.spawn()?;
        let catalog = Catalog::new(View::in_memory());
        store
            .group(GroupId::METADATA)
            .map(|log| asof_raft::replay(&log, Some(&catalog)))
            .transpose()?;
        let topics = catalog.everything_placed()?;
        // The record comes from the metadata group's own log, so it cannot show that to be behind.
        let partitions = || {
            (topics.iter().filter(|topic| topic.group(0) != GroupId::METADATA))
                .flat_map(|topic| (0..topic.partitions).map(move |partition| (topic, partition)))
        };
        let mut unknown: BTreeSet<String> = trusted.iter().cloned().collect();
        let mut record = BTreeMap::new();
        for (topic, partition) in partitions() {
            if !unknown.remove(&format!("{}/{partition}", topic.name)) {
                record.insert(topic.group(partition), placed(&topic.placement(partition), lost));
            }
        }
        if let Some(name) = unknown.first() {
            return Err(io::Error::other(format!("it knows of no partition {name:?}")));
        }
        let plan = asof_raft::Recovery::plan(store.clone(), lost, &record)?;
        let name = |revival: &asof_raft::Revival| {
            let topic = topics.iter().find(|topic| topic.id == revival.group.topic.0);
            Revived {
                topic: topic.map(|topic| topic.name.clone()).unwrap_or_default(),
                partition: revival.group.partition,
                survivors: revival.survivors.iter().copied().collect(),
            }
        };
        let revived = plan.revivals().iter().map(name).collect();
        let (mut gone, mut passed_over, mut stranded) = (Vec::new(), Vec::new(), Vec::new());
        for (topic, partition) in partitions() {
            let (group, placement) = (topic.group(partition), topic.placement(partition));
            if placement.holders().iter().all(|&it| lost.contains(&NodeId(it))) {
                gone.push((topic.name.clone(), partition));
            } else if plan.passed_over().contains(&group) {
                passed_over.push((topic.name.clone(), partition));
            } else if is_stranded(&placement, lost)
                && !plan.revivals().iter().any(|it| it.group == group)
            {
                stranded.push((topic.name.clone(), partition));
            }
        }
        Ok(Self { node: plan.node(), revived, gone, passed_over, stranded, plan, threads })
    }

    /// Fences the lost nodes, and makes the survivors the voters of every revived group.
    pub async fn carry_out(self) -> io::Result<()> {
        self.plan.carry_out().await?;
        self.threads.stop()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Floor;

    #[test]
    fn a_move_is_stranded_once_all_that_it_began_with_are_lost() {
        let lost = BTreeSet::from([2, 3].map(NodeId));
        let moving = |from: Vec<u32>| Placement { goal: vec![1], from, ..Placement::default() };
        assert!(is_stranded(&moving(vec![2]), &lost));
        assert!(!is_stranded(&moving(vec![2, 3, 4]), &lost));
        assert!(!is_stranded(&moving(Vec::new()), &lost), "it is not moving");
    }

    #[test]
    fn a_copy_must_have_reached_the_floor_and_know_the_surviving_newcomers() {
        let floor = Floor { term: 2, index: 50 };
        let mut placement = Placement { goal: vec![3, 4, 5], ..Placement::default() };
        placement.arrive(floor);
        placement.aim(vec![1, 2, 4]);
        let record = placed(&placement, &[2, 3].map(NodeId).into());
        assert_eq!(record.floor, Some(LogId::from(floor)));
        assert_eq!(record.holders, BTreeSet::from([NodeId(1)]));
    }
}
