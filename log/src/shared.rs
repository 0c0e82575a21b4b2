//! What a store's handles and its worker share.
//!
//! Invariant: a change joins the queue under the same lock that made it visible, so the journal
//! has each group's changes in the order in which readers saw them. No callback runs under a lock.
//!
//! Locks are taken in this order: `ledger`, `groups`, `hints`, a group's own, `queue`.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};

use asof_proto::GroupId;
use bytes::Bytes;
use parking_lot::{Condvar, Mutex};

use crate::cache::Evictable;
use crate::error::duplicate;
use crate::files::Files;
use crate::journal::Journal;
use crate::ledger::Ledger;
use crate::live::Group;
use crate::manifest::Manifest;
use crate::options::Options;
use crate::queue::{Item, Queue, Submitted};
use crate::record::Change;
use crate::segment::SERIAL_COUNTER_BITS;

#[derive(Default)]
pub(crate) struct Gauges {
    pub backlog_bytes: AtomicU64,
    /// Items waiting or being written.
    pub pending: AtomicU64,
    /// Whether the writer is syncing with no item to show for it.
    pub settling: AtomicBool,
    pub free_bytes: AtomicU64,
    /// The journal's head, and where it stood at the last finished checkpoint.
    pub journal_head: AtomicU64,
    pub journal_tail: AtomicU64,
    /// The edition and first frame of the manifest on disk.
    pub edition: AtomicU64,
    pub first_frame: AtomicU64,
}

pub(crate) struct Shared {
    pub files: Files,
    pub options: Options,
    pub secret: u64,
    pub generation: u64,
    pub gauges: Gauges,
    pub ledger: Mutex<Ledger>,
    pub groups: Mutex<BTreeMap<GroupId, Arc<Group>>>,
    pub node_state: Mutex<Bytes>,
    /// Groups whose commit hint has moved since it was last queued, by birth.
    pub hints: Mutex<BTreeMap<u64, Arc<Group>>>,
    pub queue: Mutex<Queue>,
    pub writer_wanted: Condvar,
    pub checkpointer_wanted: Condvar,
    pub evictable: Mutex<Evictable>,
    next_serial: AtomicU64,
}

impl Shared {
    pub fn new(files: Files, options: Options, manifest: Manifest, journal: Journal) -> Self {
        let group =
            |(id, state): (&GroupId, _)| (*id, Arc::new(Group::new(*id, Clone::clone(state))));
        Self {
            files,
            options,
            secret: manifest.secret,
            generation: manifest.generation,
            gauges: Gauges {
                edition: manifest.edition.into(),
                first_frame: manifest.next_frame.into(),
                ..Gauges::default()
            },
            groups: Mutex::new(manifest.groups.iter().map(group).collect()),
            node_state: Mutex::new(manifest.node_state.clone()),
            next_serial: AtomicU64::new(manifest.run << SERIAL_COUNTER_BITS),
            ledger: Mutex::new(Ledger { manifest, journal, dirty: BTreeMap::new(), poison: None }),
            hints: Mutex::default(),
            queue: Mutex::default(),
            writer_wanted: Condvar::new(),
            checkpointer_wanted: Condvar::new(),
            evictable: Mutex::default(),
        }
    }

    /// A number that this store has never used.
    pub fn serial(&self) -> u64 {
        self.next_serial.fetch_add(1, Relaxed)
    }

    pub fn submit(&self, items: impl IntoIterator<Item = Item>) -> Submitted {
        let mut queue = self.queue.lock();
        if queue.closed {
            return Submitted::Closed(items.into_iter().collect(), queue.error());
        }
        for item in items {
            self.gauges.backlog_bytes.fetch_add(item.backlog_bytes(), Relaxed);
            self.gauges.pending.fetch_add(1, Relaxed);
            queue.items.push_back(item);
        }
        self.writer_wanted.notify_one();
        Submitted::Queued(queue.waker.clone())
    }

    /// Queues the commit hints that have moved. Each follows the entry that it names, so none is
    /// ever durable before its entry.
    pub fn queue_hints(&self) {
        let mut hints = self.hints.lock();
        for group in std::mem::take(&mut *hints).into_values() {
            let live = group.live.lock();
            if let Some(id) = live.state.committed {
                // No callback waits on a hint, and the caller is, or goes on to wake, the writer.
                drop(self.submit([Item::change(&group, Change::Commit(id))]));
            }
        }
    }

    /// Changes what the checkpointer has to do, and wakes it.
    pub fn ask_checkpointer(&self, ask: impl FnOnce(&mut Queue)) {
        ask(&mut self.queue.lock());
        self.checkpointer_wanted.notify_one();
    }

    pub fn wake_worker(&self) {
        let waker = self.queue.lock().waker.clone();
        Submitted::Queued(waker).finish();
    }

    pub fn journal_used_bytes(&self) -> u64 {
        let tail = self.gauges.journal_tail.load(SeqCst);
        self.gauges.journal_head.load(SeqCst) - tail
    }

    pub fn journal_has_room(&self) -> bool {
        self.journal_used_bytes() + Journal::room_for(self.options.frame_bytes())
            <= self.options.journal_file_bytes
    }

    /// Whether a checkpoint should start, unless one is under way.
    pub fn journal_is_filling(&self) -> bool {
        self.journal_used_bytes() >= self.options.journal_file_bytes / 2 || !self.journal_has_room()
    }

    pub fn refresh_free_bytes(&self) {
        if let Ok(bytes) = self.files.disk.free_bytes() {
            self.gauges.free_bytes.store(bytes, Relaxed);
        }
    }

    /// Fails if the store has.
    pub fn check(&self) -> io::Result<()> {
        self.queue.lock().failure.as_ref().map_or(Ok(()), |error| Err(duplicate(error)))
    }

    /// Stops all writing for good. After a failed sync the kernel may have dropped the dirty
    /// pages, so a later success would prove nothing.
    pub fn fail(&self, error: &io::Error) {
        let mut queue = self.queue.lock();
        if queue.failure.is_some() {
            return;
        }
        queue.failure = Some(duplicate(error));
        let handler = queue.on_failure.take();
        drop(queue);
        tracing::error!(%error, "a write or sync failed; the store takes no more changes");
        self.writer_wanted.notify_one();
        handler.iter().for_each(|handler| handler(error));
        self.wake_worker();
    }
}
