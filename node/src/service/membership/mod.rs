//! Which nodes make up the cluster, and which of them hold each partition.
//!
//! The metadata group records a *goal* for each partition, and nothing else drives a move, so a
//! move survives anyone's death:
//!
//! 1. `admin` records what an operator asks for, and `balancer` turns that into goals.
//! 2. `replicas` opens a replica on every node that a goal names.
//! 3. `mover`, on the partition's leader, takes its group there and reports that it has arrived.
//! 4. Only then does `replicas` delete those that are left over.
//!
//! `roster` keeps each node's own record, and the level that all of them understand.

mod admin;
mod balance;
mod balancer;
mod mover;
mod recover;
mod refound;
mod replicas;
mod roster;

use std::{collections::BTreeMap, sync::Arc};

use asof_proto::GroupId;
use asof_raft::Replica;
use tokio::sync::watch;

pub use self::recover::{Recovery, Revived};
use self::roster::metadata_voters;
use crate::{
    Node,
    call::{CallError, Deadline},
    wire::{self, membership_command, metadata_command},
};

/// A node's part in changes of membership.
#[derive(Default)]
pub(crate) struct Membership {
    /// The groups that have a replica here and a goal to reach.
    errands: watch::Sender<BTreeMap<GroupId, mover::Errand>>,
    /// Signals a change to the nodes, the topics or their placements. True once the metadata has
    /// been replayed.
    layout: watch::Sender<bool>,
}

impl Node {
    pub(crate) fn start_membership(self: &Arc<Self>) {
        self.host.spawn(self.clone().keep_replicas());
        self.host.spawn(self.clone().keep_enlisted());
        self.host.spawn(self.clone().keep_moving());
        self.host.spawn(self.clone().keep_balanced());
        self.host.spawn(self.clone().keep_leads_at_home());
    }

    /// This node's replica of any kind of group.
    fn replica_of(&self, group: GroupId) -> Option<Replica> {
        match group {
            GroupId::METADATA => self.metadata.get().cloned(),
            _ => (self.partition(group).map(|held| held.replica.clone()))
                .or_else(|| self.shards.read().get(&group).map(|held| held.replica.clone())),
        }
    }

    pub(crate) async fn change_membership(
        &self,
        kind: membership_command::Kind,
        deadline: Deadline,
    ) -> Result<(), CallError> {
        let command = wire::MembershipCommand { kind: Some(kind) };
        let command = metadata_command::Kind::Membership(command);
        Box::pin(self.change_metadata(command, deadline)).await.map(drop)
    }
}
