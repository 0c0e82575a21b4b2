//! Running the [relay](crate::relay): a `courier` for each source that this node leads, whether a
//! `mirror` of a partition or one of a shard's `lanes`, and the way by which they `deliver`.

mod courier;
mod deliver;
mod lanes;
mod mirror;

use tokio::sync::Semaphore;

/// Sources that a node reads and delivers for at once.
const SLOTS: usize = 16;
/// How many of those may be at work on a [heavy](crate::relay::Stretch::is_heavy) stretch.
const HEAVY_SLOTS: usize = 2;

/// The node-wide bounds on the relay's memory.
pub(crate) struct Slots {
    any: Semaphore,
    heavy: Semaphore,
}

impl Default for Slots {
    fn default() -> Self {
        Self { any: Semaphore::new(SLOTS), heavy: Semaphore::new(HEAVY_SLOTS) }
    }
}
