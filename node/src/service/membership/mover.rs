//! On a group's leader: takes it to its recorded goal, and gives its lead to the preferred node.
//!
//! Invariant: a goal is pursued only if the metadata still held it after the lead was won, so a
//! leader that is behind on the metadata cannot undo a move.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use asof_log::Term;
use asof_proto::{GroupId, NodeId, TopicId};
use asof_raft::{Goal, Replica};
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::sleep;

use crate::{
    Node,
    call::Deadline,
    wire::{self, PartitionName, membership_command::Kind},
};

const RETRY_DELAY: Duration = Duration::from_millis(200);
/// How long a node must have been up, at least, before it is given back its leads.
const HOMECOMING_DELAY: Duration = Duration::from_secs(15);
const HAND_OVERS_AT_ONCE: usize = 4;

/// Where a group has to go.
#[derive(Clone, PartialEq)]
pub(super) struct Errand {
    pub partition: PartitionName,
    /// Of the move to report on, if any.
    pub epoch: Option<u64>,
    pub goal: Goal,
}

impl Node {
    pub(super) async fn keep_moving(self: Arc<Self>) {
        let mut errands = self.membership.errands.subscribe();
        let mut routes = self.host.watch_routes();
        let (mut running, mut driven) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            for (&group, errand) in errands.borrow_and_update().iter() {
                if !driven.contains(&group)
                    && let Some(replica) = self.replica_of(group)
                    && let Some(term) = replica.leading()
                {
                    driven.insert(group);
                    running.push(self.drive(replica, term, errand.clone()));
                }
            }
            tokio::select! {
                biased;
                Some(group) = running.next() => drop(driven.remove(&group)),
                _ = errands.changed() => {}
                _ = routes.changed() => {}
            }
        }
    }

    /// Returns when the errand is done or replaced, or the lead is lost.
    async fn drive(&self, replica: Replica, term: Term, errand: Errand) -> GroupId {
        let (group, mut errands) = (replica.group(), self.membership.errands.subscribe());
        let is_replaced = async {
            errands
                .wait_for(|all| all.get(&group) != Some(&errand))
                .await
                .is_ok_and(|all| all.contains_key(&group))
        };
        let is_done = tokio::select! {
            biased;
            is_replaced = is_replaced => !is_replaced,
            () = replica.not_leading() => false,
            () = self.run_errand(&replica, term, &errand) => false,
        };
        let preferred = errand.goal.voters.first().filter(|&&node| node != self.id());
        if let (Some(&node), true) = (preferred, is_done && group.topic >= TopicId::FIRST) {
            replica.hand_lead(node).await;
        }
        group
    }

    /// Returns only if it has to begin again.
    async fn run_errand(&self, replica: &Replica, term: Term, errand: &Errand) {
        let is_current = || self.membership.errands.borrow().get(&replica.group()) == Some(errand);
        if Box::pin(self.sync_metadata(Deadline::after_ms(0))).await.is_ok()
            && is_current()
            && let Some(floor) = replica.reach(term, errand.goal.clone()).await
        {
            let Some(epoch) = errand.epoch else {
                let mut routes = self.host.watch_routes();
                while replica.leading() == Some(term) && routes.changed().await.is_ok() {}
                return;
            };
            let partition = Some(errand.partition.clone());
            let arrive = Kind::Arrive(wire::Arrive { partition, epoch, floor: Some(floor.into()) });
            drop(self.change_membership(arrive, Deadline::after_ms(0)).await);
        }
        sleep(RETRY_DELAY).await;
    }

    /// Gives leads back to the nodes that should have them, a while after any have changed hands.
    pub(super) async fn keep_leads_at_home(self: Arc<Self>) {
        let (mut routes, mut layout) =
            (self.host.watch_routes(), self.membership.layout.subscribe());
        loop {
            routes.mark_unchanged();
            layout.mark_unchanged();
            let before = self.live_nodes();
            sleep(HOMECOMING_DELAY).await;
            let steady: Vec<NodeId> =
                self.live_nodes().intersection(&before).map(|it| it.node).collect();
            let strays = self.strayed_leads(&steady).unwrap_or_default();
            let is_done = strays.is_empty();
            let hand_over = |(replica, node): (Replica, NodeId)| async move {
                replica.hand_lead(node).await;
            };
            futures_util::stream::iter(strays)
                .for_each_concurrent(HAND_OVERS_AT_ONCE, hand_over)
                .await;
            if is_done {
                tokio::select! {
                    biased;
                    _ = routes.changed() => {}
                    _ = layout.changed() => {}
                }
            }
        }
    }

    /// The partitions that are led here, and should be by one of `nodes`.
    fn strayed_leads(&self, nodes: &[NodeId]) -> Option<Vec<(Replica, NodeId)>> {
        self.catalog.cluster().ok()?.filter(|cluster| !cluster.manual)?;
        let mut strays = Vec::new();
        for topic in self.catalog.topics().ok()? {
            for partition in 0..topic.partitions {
                let held = self.partition(topic.group(partition));
                let Some(held) = held.filter(|held| held.replica.leading().is_some()) else {
                    continue;
                };
                let placement = topic.placement(partition);
                let home = placement.goal.first().copied().map(NodeId);
                let home = home
                    .filter(|it| *it != self.id() && nodes.contains(it) && !placement.is_moving());
                strays.extend(home.map(|home| (held.replica.clone(), home)));
            }
        }
        Some(strays)
    }

    /// On a group's leader, has `node` take the lead. Whether this node has lost it.
    pub(crate) async fn hand_lead(&self, group: GroupId, node: NodeId) -> bool {
        match self.replica_of(group) {
            Some(replica) => replica.hand_lead(node).await,
            None => false,
        }
    }
}
