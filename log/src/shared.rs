//! What a store's handles and its worker share.
//!
//! Invariant: a change joins the queue under the same lock that made it visible, so the journal
//! has each group's changes in the order in which readers saw them. No callback runs under a lock.
//!
//! Locks are taken in this order: `ledger`, `groups`, `hints`, a group's own, `queue`.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Weak};

use asof_proto::GroupId;
use bytes::Bytes;
use parking_lot::{Condvar, Mutex};

use crate::error::duplicate;
use crate::files::Files;
use crate::journal::Journal;
use crate::live::{Group, Ticket};
use crate::manifest::Manifest;
use crate::options::Options;
use crate::record::{Change, Garbage, Record};
use crate::segment::{SERIAL_COUNTER_BITS, SegmentId};
use crate::staging::Staging;
use crate::types::{Done, Entry};

/// What a cached entry costs beyond its body.
const ENTRY_OVERHEAD_BYTES: usize = 256;

pub(crate) type FailureHandler = Box<dyn Fn(&io::Error) + Send + Sync>;

/// One step of the writer's work.
#[derive(Default)]
pub(crate) struct Item {
    pub record: Option<Record>,
    pub group: Option<Arc<Group>>,
    /// For an appended entry.
    pub ticket: Ticket,
    /// A body that is to follow the frame's descriptors.
    pub body: Option<Bytes>,
    pub done: Option<Done>,
    /// Why `done` is to be told that nothing was changed.
    pub refusal: Option<io::Error>,
}

impl Item {
    pub fn change(group: &Arc<Group>, change: Change) -> Self {
        let record = Some(Record::Change(group.id, change));
        Self { record, group: Some(group.clone()), ..Self::default() }
    }

    /// Changes nothing, and is done when everything before it is.
    pub fn barrier(done: Done) -> Self {
        Self { done: Some(done), ..Self::default() }
    }

    pub fn refused(kind: io::ErrorKind, reason: String, done: Done) -> Self {
        Self { refusal: Some(io::Error::new(kind, reason)), ..Self::barrier(done) }
    }

    pub fn backlog_bytes(&self) -> u64 {
        self.record.as_ref().map_or(0, |record| record.frame_bytes() + record.direct_bytes()) as u64
    }
}

#[derive(Default)]
pub(crate) struct Queue {
    pub items: VecDeque<Item>,
    /// Files that durable records have dropped.
    pub garbage: VecDeque<(Arc<Group>, Garbage)>,
    pub checkpoint_wanted: bool,
    pub journal_lost: bool,
    /// Whether the threads have been asked to end.
    pub stopping: bool,
    /// Whether nobody will take another item.
    pub closed: bool,
    pub failure: Option<io::Error>,
    pub on_failure: Option<FailureHandler>,
    pub waker: Option<Arc<dyn Fn() + Send + Sync>>,
}

impl Queue {
    /// What to tell a change that will never be written.
    pub fn error(&self) -> io::Error {
        let closed = || io::Error::new(io::ErrorKind::BrokenPipe, "the store is closed");
        self.failure.as_ref().map_or_else(closed, duplicate)
    }
}

/// A group's entries that are to be written to their segments and synced there.
pub(crate) struct Dirty {
    pub group: Arc<Group>,
    pub through: Ticket,
    pub segments: BTreeSet<SegmentId>,
}

impl Dirty {
    /// Syncs the segments. Returns the group if their names still need a sync.
    pub fn sync(&self, files: &Files) -> io::Result<Option<GroupId>> {
        let _syncing = self.group.syncing.lock();
        self.segments.iter().try_for_each(|segment| files.sync_segment(*segment))?;
        let named = self.group.live.lock().named;
        Ok(self.segments.iter().any(|segment| named != Some(*segment)).then_some(self.group.id))
    }

    /// Call once the names have been synced.
    pub fn note_named(&self) {
        let newest = self.segments.iter().max_by_key(|segment| segment.shape.serial);
        self.group.live.lock().named = newest.copied();
    }
}

/// The journal and the state that it leads to. Held for a whole group commit, so whoever else
/// takes it sees only what is durable.
pub(crate) struct Ledger {
    pub manifest: Manifest,
    pub journal: Journal,
    /// By birth.
    pub dirty: BTreeMap<u64, Dirty>,
    /// Why a group commit was left half done.
    pub poison: Option<io::Error>,
}

/// Cached entries that are also in their segments, oldest first.
#[derive(Default)]
struct Evictable {
    runs: VecDeque<(Weak<Group>, Ticket, usize)>,
    bytes: usize,
}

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
    next_serial: AtomicU64,
    evictable: Mutex<Evictable>,
}

/// The part of a submission that must wait until the caller has released its locks.
#[must_use]
pub(crate) enum Submitted {
    Queued(Option<Arc<dyn Fn() + Send + Sync>>),
    Closed(Vec<Item>, io::Error),
}

impl Submitted {
    pub fn finish(self) {
        match self {
            Self::Queued(waker) => waker.iter().for_each(|wake| wake()),
            Self::Closed(items, error) => {
                let waiting = items.into_iter().filter_map(|item| item.done);
                waiting.for_each(|done| done(Err(duplicate(&error))));
            }
        }
    }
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
