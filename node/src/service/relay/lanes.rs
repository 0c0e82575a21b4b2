//! A courier for each partition that a shard owes something.

use std::{collections::BTreeSet, sync::Arc};

use asof_proto::GroupId;
use futures_util::{StreamExt, stream::FuturesUnordered};

use super::courier::pay;
use crate::{Node, groups::Shard};

impl Node {
    /// Has the relay look after a replica that was just opened.
    pub(crate) fn keep_delivering(self: &Arc<Self>, shard: Arc<Shard>) {
        let node = self.clone();
        self.host.spawn(async move {
            tokio::select! {
                biased;
                () = shard.replica.stopped() => {}
                () = node.attend_lanes(&shard) => {}
                () = node.attend_markers(&shard) => {}
            }
        });
    }

    async fn attend_lanes(&self, shard: &Shard) {
        let mut debts = shard.debts();
        let (mut couriers, mut attended) = (FuturesUnordered::new(), BTreeSet::new());
        loop {
            let mut routes = self.host.watch_routes();
            let targets: Vec<GroupId> = debts.borrow_and_update().keys().copied().collect();
            let is_leading = shard.replica.leading().is_some();
            for &target in targets.iter().filter(|&&it| is_leading && attended.insert(it)) {
                let lane = shard.lane(target);
                couriers.push(async move {
                    Box::pin(pay(self, &lane)).await;
                    target
                });
            }
            tokio::select! {
                biased;
                Some(target) = couriers.next() => {
                    attended.remove(&target);
                }
                _ = debts.changed() => {}
                _ = routes.changed(), if !is_leading && !targets.is_empty() => {}
            }
        }
    }
}
