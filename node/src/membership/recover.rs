//! Recovering a stopped node's directory from a majority that is lost for good.
//!
//! Invariant: until [`Recovery::carry_out`], nothing changes but what any start would mend.

use std::{collections::BTreeSet, io, path::Path, sync::Arc};

use asof_log::{Options, RealDisk, Store, WorkerThreads};
use asof_proto::{GroupId, NodeId};

use crate::{View, catalog::Catalog};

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
    plan: asof_raft::Recovery,
    threads: WorkerThreads,
}

impl Recovery {
    /// Reads the directory `data`, and works out how its node can go on without the nodes `lost`.
    pub fn plan(data: &Path, lost: &BTreeSet<NodeId>) -> io::Result<Self> {
        if !data.join("journal").exists() {
            return Err(io::Error::other("it is not a node's data directory"));
        }
        let disk = Arc::new(RealDisk::open(data).map_err(io::Error::other)?);
        let (store, worker) = Store::open(disk, Options::default()).map_err(io::Error::other)?;
        let threads = worker.spawn()?;
        let plan = asof_raft::Recovery::plan(store.clone(), lost)?;
        let catalog = Catalog::new(View::in_memory());
        store
            .group(GroupId::METADATA)
            .map(|log| asof_raft::replay(&log, Some(&catalog)))
            .transpose()?;
        let topics = catalog.everything_placed()?;
        let name = |revival: &asof_raft::Revival| {
            let topic = topics.iter().find(|topic| topic.id == revival.group.topic.0);
            Revived {
                topic: topic.map(|topic| topic.name.clone()).unwrap_or_default(),
                partition: revival.group.partition,
                survivors: revival.survivors.iter().copied().collect(),
            }
        };
        let revived = plan.revivals().iter().map(name).collect();
        let gone = (topics.iter().filter(|topic| topic.group(0) != GroupId::METADATA))
            .flat_map(|topic| (0..topic.partitions).map(move |partition| (topic, partition)))
            .filter(|(topic, partition)| {
                topic.holders(*partition).iter().all(|it| lost.contains(it))
            })
            .map(|(topic, partition)| (topic.name.clone(), partition))
            .collect();
        Ok(Self { node: plan.node(), revived, gone, plan, threads })
    }

    /// Fences the lost nodes, and makes the survivors the voters of every revived group.
    pub async fn carry_out(self) -> io::Result<()> {
        self.plan.carry_out().await?;
        self.threads.stop()
    }
}
