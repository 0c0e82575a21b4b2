//! What the moves of a node's groups share: their floors, and a limit on their rate.

use std::time::Duration;

use asof_log::LogId;
use asof_proto::GroupId;
use tokio::{
    sync::watch,
    time::{Instant, timeout_at},
};

use super::Host;
use crate::{Replica, env::durably};

/// Spaces out the history that this node sends to replicas that are moving in elsewhere.
#[derive(Default)]
pub(crate) struct Throttle {
    /// 0: no limit.
    bytes_per_second: watch::Sender<u64>,
    /// When all that has been sent is paid for.
    free_at: parking_lot::Mutex<Option<Instant>>,
}

impl Throttle {
    /// Waits until `bytes` that have been sent are paid for, or the rate changes.
    pub(crate) async fn pay(&self, bytes: usize) {
        let mut rate = self.bytes_per_second.subscribe();
        let Some(micros) = (bytes as u64 * 1_000_000).checked_div(*rate.borrow_and_update()) else {
            return;
        };
        let until = {
            let (mut free_at, now) = (self.free_at.lock(), Instant::now());
            let from = free_at.map_or(now, |at| at.max(now));
            *free_at.insert(from + Duration::from_micros(micros))
        };
        drop(timeout_at(until, rate.changed()).await);
    }
}

impl Host {
    /// Limits how fast this node sends history to replicas that are moving in. 0: no limit.
    pub fn set_move_rate(&self, bytes_per_second: u64) {
        let throttle = &self.shared.throttle;
        if *throttle.bytes_per_second.borrow() != bytes_per_second {
            *throttle.free_at.lock() = None;
            throttle.bytes_per_second.send_replace(bytes_per_second);
        }
    }

    /// Notes what [`Replica::reach`] last returned for `group`, on whichever node. This must come
    /// before the group is opened.
    pub fn set_floor(&self, group: GroupId, floor: LogId) {
        let mut floors = self.shared.floors.write();
        let known = floors.entry(group).or_insert(floor);
        *known = floor.max(*known);
    }

    /// Stops this node's replica of a group that no longer had it as a member at `floor`, and
    /// deletes its files. If its log goes further, it has been taken back since, and they stay.
    pub async fn retire(&self, group: GroupId, floor: LogId) {
        // The decision must outlive the replica, or a restart would make it anew.
        drop(durably(|done| self.shared.store.flush(done)).await);
        let replica: Option<Replica> = self.state.replicas.write().remove(&group);
        if let Some(replica) = replica {
            replica.stop().await;
        }
        if self
            .store()
            .group(group)
            .is_some_and(|log| log.last_id().max(log.doubt()) <= Some(floor))
        {
            tracing::info!(%group, "deleting a replica that has moved away");
            // A failure here stops the node by way of the store.
            drop(durably(|done| self.shared.store.remove(group, done)).await);
        }
    }
}
