//! A node's storage as a whole: its groups, its identity and its health.
//!
//! Invariant: once a write or sync has failed, no change is ever reported durable again.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use asof_proto::GroupId;
use bytes::Bytes;

use crate::disk::{Access, Disk};
use crate::error::{OpenError, ReadError};
use crate::files::Files;
use crate::group::GroupLog;
use crate::live::Group;
use crate::options::Options;
use crate::queue::Item;
use crate::record::Record;
use crate::recovery::{Recovered, recover};
use crate::shared::Shared;
use crate::state::GroupState;
use crate::types::{Done, Entry};
use crate::worker::Worker;

/// A reading of the store's gauges.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Every sync of a file or directory since the store was opened.
    pub syncs: u64,
    /// Submitted and not yet durable. The store refuses nothing for its backlog: the caller
    /// bounds it, by watching this or by waiting for its changes.
    pub backlog_bytes: u64,
    /// Whether the writer has work waiting or under way.
    pub busy: bool,
    /// Rises with each finished write, sync or round. Busy without progress is a hung disk.
    pub progress: u64,
    /// Space left on the disk, as of the last write, deletion or second.
    pub free_bytes: u64,
    /// How much of the journal awaits a checkpoint. At 0, no checkpoint's syncs are to come.
    pub journal_bytes: u64,
}

/// All the logs in one data directory. Clones share it.
#[derive(Clone)]
pub struct Store {
    pub(crate) shared: Arc<Shared>,
}

impl Store {
    /// Recovers the store on `disk`, or starts one if the directory is unused. All that it finds
    /// is durable on return. Nothing more is written until the [`Worker`] is driven.
    pub fn open(disk: Arc<dyn Disk>, options: Options) -> Result<(Self, Worker), OpenError> {
        let options = options.clamped();
        let files = Files::new(disk, Access::Write, options.max_open_files);
        let Recovered { manifest, journal, short } = recover(&files, &options)?;
        let suspects = manifest.suspects.clone();
        let store = Self { shared: Arc::new(Shared::new(files, options, manifest, journal)) };
        let single = suspects.into_iter().map(|suspect| (suspect, 0));
        for ((group, from), max_bytes) in single.chain(short.into_iter().map(|s| (s, usize::MAX))) {
            if let Some(Err(ReadError::Io(error))) =
                store.group(group).map(|log| log.verify(from, max_bytes))
            {
                return Err(error.into());
            }
        }
        store.shared.refresh_free_bytes();
        let worker = Worker::new(store.shared.clone());
        Ok((store, worker))
    }

    /// After [`OpenError::ManifestLost`], moves the store's files into a new `set-aside-N`
    /// directory and returns its name, so that the next open starts empty. Deletes nothing. If it
    /// is interrupted, the next open asks for it again.
    pub fn set_aside(disk: &dyn Disk) -> io::Result<String> {
        crate::layout::set_aside(disk)
    }

    /// The node's opaque identity; empty at first.
    pub fn node_state(&self) -> Bytes {
        self.shared.node_state.lock().clone()
    }

    /// Replaces the node's identity, of at most 64 KiB. It is stored as votes are.
    pub fn set_node_state(&self, state: Bytes, done: Done) {
        if let Some(reason) = self.too_long("the node's state", state.len()) {
            let item = Item::refused(io::ErrorKind::InvalidInput, reason, done);
            return self.shared.submit([item]).finish();
        }
        let mut current = self.shared.node_state.lock();
        *current = state.clone();
        let record = Some(Record::NodeState(state));
        let submitted = self.shared.submit([Item { record, ..Item::barrier(done) }]);
        drop(current);
        submitted.finish();
    }

    fn too_long(&self, what: &str, bytes: usize) -> Option<String> {
        let limit = self.shared.options.inline_bytes();
        (bytes > limit).then(|| format!("{what} has {bytes} bytes, and may have {limit}"))
    }

    /// Starts at 0, and rises whenever recovery may have lost durable changes that it cannot
    /// name. Any group may then have forgotten votes and entries.
    pub fn generation(&self) -> u64 {
        self.shared.generation
    }

    /// The groups that exist, in order.
    pub fn groups(&self) -> Vec<GroupId> {
        self.shared.groups.lock().keys().copied().collect()
    }

    /// A group's log, if it exists.
    pub fn group(&self, id: GroupId) -> Option<GroupLog> {
        let group = self.shared.groups.lock().get(&id)?.clone();
        Some(GroupLog { shared: self.shared.clone(), group })
    }

    /// Creates a group, atomically with its first entry. An existing group is returned as it is.
    /// If the entry's body exceeds 64 KiB, `done` fails and the handle is a removed group's.
    pub fn create(&self, id: GroupId, first: Option<Entry>, done: Done) -> GroupLog {
        let shared = &self.shared;
        let mut groups = shared.groups.lock();
        let existing = groups.get(&id).cloned();
        let is_new = existing.is_none();
        let group =
            existing.unwrap_or_else(|| Arc::new(Group::new(id, GroupState::new(shared.serial()))));
        let log = GroupLog { shared: shared.clone(), group: group.clone() };
        let first_bytes = first.as_ref().map_or(0, |entry| entry.body.bytes().len());
        let item = if !is_new {
            Item::barrier(done)
        } else if let Some(reason) = self.too_long("a group's first entry", first_bytes) {
            group.live.lock().remove();
            Item::refused(io::ErrorKind::InvalidInput, reason, done)
        } else {
            let mut item = Item { group: Some(group.clone()), ..Item::barrier(done) };
            let first = first.map(|mut entry| {
                entry.body = entry.body.detached();
                let bytes = entry.body.bytes().clone();
                let (mut append, ticket) = log.place(&mut group.live.lock(), entry);
                append.direct = false;
                item.ticket = ticket;
                (append, bytes)
            });
            item.record = Some(Record::Create { group: id, birth: group.birth, first });
            groups.insert(id, group);
            item
        };
        let submitted = shared.submit([item]);
        drop(groups);
        submitted.finish();
        log
    }

    /// Removes a group, if it exists. Its files are deleted once that is durable. Later changes
    /// through its old handles fail, and do not reach a new group of the same name.
    pub fn remove(&self, id: GroupId, done: Done) {
        let mut groups = self.shared.groups.lock();
        let group = groups.remove(&id).inspect(|group| group.live.lock().remove());
        let record = group.is_some().then_some(Record::Remove(id));
        let submitted = self.shared.submit([Item { record, group, ..Item::barrier(done) }]);
        drop(groups);
        submitted.finish();
    }

    /// Calls `done` once everything submitted before, commit hints included, is durable.
    pub fn flush(&self, done: Done) {
        self.shared.queue_hints();
        self.shared.submit([Item::barrier(done)]).finish();
    }

    /// Reads the gauges. Takes no lock.
    pub fn stats(&self) -> Stats {
        let Shared { gauges, files, .. } = &*self.shared;
        Stats {
            syncs: files.syncs.load(Relaxed),
            backlog_bytes: gauges.backlog_bytes.load(Relaxed),
            busy: gauges.pending.load(Relaxed) > 0 || gauges.settling.load(Relaxed),
            progress: files.progress.load(Relaxed),
            free_bytes: gauges.free_bytes.load(Relaxed),
            journal_bytes: self.shared.journal_used_bytes(),
        }
    }

    /// Sets what to call, once, when a write or sync fails; at once if one already has. The
    /// failure is never retried, and every pending and later change fails.
    pub fn on_failure(&self, handler: Box<dyn Fn(&io::Error) + Send + Sync>) {
        let mut queue = self.shared.queue.lock();
        if queue.failure.is_none() {
            queue.on_failure = Some(handler);
        } else {
            let error = queue.error();
            drop(queue);
            handler(&error);
        }
    }
}
