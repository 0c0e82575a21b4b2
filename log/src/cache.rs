//! Moves entries from memory to their segments, and bounds how many stay in memory too.
//!
//! Invariant: an entry leaves memory only once its segment has it.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Weak};

use crate::live::{Group, Ticket};
use crate::shared::Shared;
use crate::staging::Staging;
use crate::types::Entry;

/// What a cached entry costs beyond its body.
const ENTRY_OVERHEAD_BYTES: usize = 256;

/// Cached entries that are also in their segments, oldest first.
#[derive(Default)]
pub(crate) struct Evictable {
    runs: VecDeque<(Weak<Group>, Ticket, usize)>,
    bytes: usize,
}

impl Shared {
    /// Writes a group's entries through `ticket` to their segments, unsynced, after which the
    /// cache may drop them.
    pub fn write_out(
        &self,
        group: &Arc<Group>,
        through: Ticket,
        staging: &mut Staging,
    ) -> io::Result<()> {
        let writing = group.writing.lock();
        let entries = group.live.lock().take_unwritten(through);
        if entries.is_empty() {
            return Ok(());
        }
        staging.write(&self.files, self.secret, &entries)?;
        group.live.lock().written = through;
        drop(writing);

        let cost = |(_, entry): &(_, Entry)| entry.body.bytes().len() + ENTRY_OVERHEAD_BYTES;
        let bytes = entries.iter().map(cost).sum();
        let mut evictable = self.evictable.lock();
        evictable.runs.push_back((Arc::downgrade(group), through, bytes));
        evictable.bytes += bytes;
        while evictable.bytes > self.options.cache_bytes / 4
            && let Some((group, ticket, bytes)) = evictable.runs.front().cloned()
        {
            if let Some(group) = group.upgrade() {
                let mut live = group.live.lock();
                // It is about to be read again, to be applied.
                if evictable.bytes <= self.options.cache_bytes && live.awaits_commit(ticket) {
                    break;
                }
                live.evict(ticket);
            }
            evictable.runs.pop_front();
            evictable.bytes -= bytes;
        }
        Ok(())
    }
}
