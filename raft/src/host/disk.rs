//! Notices a disk that is filling up, falling behind or hanging.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use tokio::time::sleep;

use super::{Host, Shared};
use crate::env::{blocking, durably};

/// With less free space than this, a node admits no records and confirms none.
pub(crate) const ADMISSION_FLOOR_BYTES: u64 = 192 << 20;
/// With less than this, it takes none from a leader either. What is left keeps votes,
/// reads and deletions working.
pub(crate) const REPLICATION_FLOOR_BYTES: u64 = 64 << 20;
/// Unsynced bytes past which a leader waits for its own disk.
const MAX_BACKLOG_BYTES: u64 = 64 << 20;

const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// Counted in checks rather than time, so that a paused process does not blame its disk.
const CHECKS_UNTIL_STALLED: u32 = 12;

impl Shared {
    pub(crate) fn free_bytes(&self) -> u64 {
        let stats = self.store.stats();
        stats.free_bytes.saturating_sub(stats.backlog_bytes)
    }

    /// Reads from disk under watch. A leader that waits on a read writes nothing, so its
    /// writes alone would not show that its disk hangs.
    pub(crate) async fn read_watched<T: Send + 'static>(
        self: &Arc<Self>,
        read: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let shared = self.clone();
        self.reads_begun.fetch_add(1, Relaxed);
        let counted = move || {
            let result = read();
            shared.reads_ended.fetch_add(1, Relaxed);
            result
        };
        blocking(&*self.env, counted).await
    }

    pub(super) async fn watch_disk(self: Arc<Self>) {
        let (mut last, mut checks) = ((0, 0), 0u32);
        loop {
            sleep(CHECK_INTERVAL).await;
            let stats = self.store.stats();
            let reads_ended = self.reads_ended.load(Relaxed);
            // Reads from the page cache go on while a disk hangs, so they excuse no write.
            let is_reading = self.reads_begun.load(Relaxed) > reads_ended;
            let is_stuck =
                stats.progress == last.0 && (stats.busy || is_reading && reads_ended == last.1);
            checks = if is_stuck { checks.saturating_add(1) } else { 0 };
            last = (stats.progress, reads_ended);
            let is_stalled = checks >= CHECKS_UNTIL_STALLED;
            if *self.stalled.borrow() != is_stalled {
                match is_stalled {
                    true => tracing::error!("the disk hangs; leaving the cluster until it answers"),
                    false => tracing::warn!("the disk answers again"),
                }
                self.stalled.send_replace(is_stalled);
            }
        }
    }
}

impl Host {
    /// Waits while the disk is far behind. Two followers can commit without their leader,
    /// so nothing else would bound what the leader has yet to write.
    pub async fn wait_for_disk(&self) {
        if self.shared.store.stats().backlog_bytes > MAX_BACKLOG_BYTES {
            drop(durably(|done| self.shared.store.flush(done)).await);
        }
    }
}
