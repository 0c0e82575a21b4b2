//! Taking a decided transaction's marker to its participants.
//!
//! Invariant: the coordinator hears that the markers are written only once each participant has
//! committed its own, or has been deleted. A marker is safe to repeat, however late it arrives.

use std::{sync::Arc, time::Duration};

use asof_proto::GroupId;
use asof_raft::Bug;
use futures_util::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{Call, call, outcome};
use crate::{
    Node,
    call::Deadline,
    groups::{self, MarkerOrder, Shard},
    wire::{GroupAnswer, GroupCall, TransactionMarker, reply, request},
};

const CONCURRENT_MARKERS: usize = 64;
const ATTEMPT_TIMEOUT_MS: u32 = 2_000;
const RETRY_DELAY_MIN: Duration = Duration::from_millis(10);
const RETRY_DELAY_MAX: Duration = Duration::from_secs(1);

impl Node {
    /// Carries out a shard's orders, each until it is done or passes to another coordinator.
    pub(crate) async fn attend_markers(self: &Arc<Self>, shard: &Shard) {
        while let Some((order, over)) = shard.next_order().await {
            let work = self.clone().write_markers(shard.replica.group(), order);
            self.host.spawn(async move { over.run_until_cancelled(work).await.unwrap_or(()) });
        }
    }

    async fn write_markers(self: Arc<Self>, shard: GroupId, order: MarkerOrder) {
        let MarkerOrder { id, marker, participants: mut left } = order;
        if Bug::SkipMarker.is_planted(self.host.env()) && marker.serial % 4 == 0 {
            left.pop();
        }
        let mut delay = RETRY_DELAY_MIN;
        loop {
            let mut routes = self.host.watch_routes();
            let attempts: Vec<_> = left.iter().map(|&to| self.try_marker(to, marker)).collect();
            let missed = stream::iter(attempts).buffer_unordered(CONCURRENT_MARKERS);
            left = missed.collect::<Vec<_>>().await.into_iter().flatten().collect();
            if left.is_empty() {
                break;
            }
            drop(timeout(delay, routes.changed()).await);
            delay = (delay * 2).min(RETRY_DELAY_MAX);
        }
        while let Some(held) = self.shard(shard) {
            let marked = call(&id, None, Call::Marked(marker));
            if held.call(marked, Deadline::after_ms(0)).await.is_ok() {
                return;
            }
            sleep(delay).await;
            delay = (delay * 2).min(RETRY_DELAY_MAX);
        }
    }

    /// Gives the participant back if it may still lack the marker.
    async fn try_marker(&self, to: GroupId, mut marker: TransactionMarker) -> Option<GroupId> {
        let request = if to.topic == groups::TOPIC {
            marker.is_commit |= Bug::CommitAbortedOffsets.is_planted(self.host.env());
            request::Kind::Group(GroupCall { kind: Some(call("", None, Call::Marker(marker))) })
        } else {
            request::Kind::Marker(marker)
        };
        let deadline = Deadline::after_ms(ATTEMPT_TIMEOUT_MS);
        let answer = match self.host.leader(to) {
            Some(leader) => self.ask(leader, to, request, deadline).await.ok(),
            None => None,
        };
        let is_done = match answer {
            Some(reply::Kind::Done(_)) => true,
            Some(reply::Kind::Group(GroupAnswer { kind: Some(answer) })) => outcome(answer).is_ok(),
            _ => self.catalog.is_deleted(to.topic).unwrap_or(false),
        };
        (!is_done).then_some(to)
    }
}
