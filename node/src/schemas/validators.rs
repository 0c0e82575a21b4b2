//! Turns at checking payloads. Invariant: no topic has them all, however slow its records are.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Batches whose payloads may be checked at once. Each may have been inflated.
const TURNS: usize = 4;
const TURNS_PER_TOPIC: usize = 2;

pub(crate) struct Validators {
    all: Arc<Semaphore>,
    /// By topic id. A share lasts while a batch has or awaits a turn.
    shares: Mutex<BTreeMap<u64, Weak<Semaphore>>>,
}

impl Default for Validators {
    fn default() -> Self {
        Self { all: Arc::new(Semaphore::new(TURNS)), shares: Mutex::default() }
    }
}

impl Validators {
    /// Waits for a turn, which lasts until the permits are dropped.
    pub(crate) async fn turn(&self, topic: u64) -> Option<[OwnedSemaphorePermit; 2]> {
        let own = self.share(topic).acquire_owned().await.ok()?;
        Some([own, self.all.clone().acquire_owned().await.ok()?])
    }

    fn share(&self, topic: u64) -> Arc<Semaphore> {
        let mut shares = self.shares.lock();
        if let Some(share) = shares.get(&topic).and_then(Weak::upgrade) {
            return share;
        }
        shares.retain(|_, share| share.strong_count() > 0);
        let share = Arc::new(Semaphore::new(TURNS_PER_TOPIC));
        shares.insert(topic, Arc::downgrade(&share));
        share
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn a_busy_topic_leaves_turns_for_others() {
        let validators = Validators::default();
        let take = |topic| validators.turn(topic).now_or_never().flatten();
        let turns = [1, 1, 1, 2, 3, 4].map(take);
        assert_eq!(turns.each_ref().map(Option::is_some), [true, true, false, true, true, false]);
        drop(turns);
        assert!(take(5).is_some());
        assert_eq!(validators.shares.lock().len(), 1);
    }
}
