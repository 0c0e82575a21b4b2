//! The node-wide bound on writes that have arrived and not yet committed.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use asof_proto::v1::Refusal;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::call::busy;

const BUDGET_BYTES: u32 = 40 << 20;
/// What a write costs besides its payload.
const OVERHEAD_BYTES: u32 = 2 << 10;
/// A small batch may inflate to a large one, so only this many do at once.
const INFLATIONS: usize = 4;

pub(crate) struct Memory {
    budget: Arc<Semaphore>,
    inflations: Arc<Semaphore>,
    is_draining: AtomicBool,
}

impl Default for Memory {
    fn default() -> Self {
        let budget = Arc::new(Semaphore::new(BUDGET_BYTES as usize));
        let inflations = Arc::new(Semaphore::new(INFLATIONS));
        Self { budget, inflations, is_draining: AtomicBool::new(false) }
    }
}

fn cost(payload_bytes: usize) -> u32 {
    let payload = u32::try_from(payload_bytes).unwrap_or(u32::MAX);
    payload.saturating_add(OVERHEAD_BYTES).min(BUDGET_BYTES)
}

impl Memory {
    /// Waits for room. For a stream, which is not read meanwhile.
    pub(super) async fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        self.check_open()?;
        self.budget.clone().acquire_many_owned(cost(bytes)).await.map_err(|_| overloaded())
    }

    /// For a lone request, whose payload would stay in memory while it waited.
    pub(super) fn try_reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, Refusal> {
        self.check_open()?;
        self.budget.clone().try_acquire_many_owned(cost(bytes)).map_err(|_| overloaded())
    }

    pub(super) async fn room_to_inflate(&self) -> Option<OwnedSemaphorePermit> {
        self.inflations.clone().acquire_owned().await.ok()
    }

    /// Refuses new writes, and waits for those under way.
    pub(crate) async fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
        drop(self.budget.acquire_many(BUDGET_BYTES).await);
    }

    fn check_open(&self) -> Result<(), Refusal> {
        match self.is_draining.load(Ordering::Relaxed) {
            true => Err(busy("this node is stopping; use another")),
            false => Ok(()),
        }
    }
}

pub(super) fn overloaded() -> Refusal {
    busy("this node has too many writes under way; try again")
}
