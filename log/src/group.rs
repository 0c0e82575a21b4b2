//! Changing one group's log, and asking what memory knows of it.
//!
//! Invariant: nothing here waits for the disk. A change is visible when its call returns, and
//! durable when its [`Done`] is called.

use std::io::ErrorKind;
use std::sync::Arc;

use asof_proto::GroupId;

use crate::live::{Group, Live, Ticket};
use crate::queue::Item;
use crate::record::{Append, Change};
use crate::segment::{Head, Shape};
use crate::shared::Shared;
use crate::types::{Body, Done, Entry, LogId, LogIndex, Vote};

/// One group's entries, vote and hints. Clones share them. Only methods that say so block.
#[derive(Clone)]
pub struct GroupLog {
    pub(crate) shared: Arc<Shared>,
    pub(crate) group: Arc<Group>,
}

/// Why `entries` cannot follow `last`.
fn check_append(last: Option<LogId>, entries: &[Entry]) -> Result<(), String> {
    let mut expected = last.map(|id| id.index.next());
    for Entry { id, body, .. } in entries {
        if let Some(expected) = expected.filter(|expected| *expected != id.index) {
            return Err(format!("entry {id} does not continue the log at index {expected}"));
        }
        if id.index.0 == u64::MAX {
            return Err(format!("entry {id} leaves no index for a successor"));
        }
        if body.bytes().len() > Body::MAX_BYTES {
            return Err(format!("entry {id} has more than {} bytes", Body::MAX_BYTES));
        }
        expected = Some(id.index.next());
    }
    Ok(())
}

impl GroupLog {
    /// Whose log this is.
    pub fn id(&self) -> GroupId {
        self.group.id
    }

    /// Makes a change visible and queues it, under one lock.
    fn submit(&self, done: Done, change: impl FnOnce(&mut Live) -> Result<Vec<Item>, String>) {
        let mut live = self.group.live.lock();
        let items = if live.removed {
            let reason = format!("the log of {} has been removed", self.group.id);
            vec![Item::refused(ErrorKind::NotFound, reason, done)]
        } else {
            match change(&mut live) {
                Ok(mut items) => {
                    match items.last_mut() {
                        Some(last) => last.done = Some(done),
                        None => items.push(Item::barrier(done)),
                    }
                    items
                }
                Err(reason) => vec![Item::refused(ErrorKind::InvalidInput, reason, done)],
            }
        };
        let submitted = self.shared.submit(items);
        drop(live);
        submitted.finish();
    }

    fn change(&self, change: Change, done: Done) {
        self.submit(done, |live| {
            live.apply(self.group.id, &change);
            Ok(vec![Item::change(&self.group, change)])
        });
    }

    /// Gives an entry its place at the end of the log.
    pub(crate) fn place(&self, live: &mut Live, entry: Entry) -> (Append, Ticket) {
        let options = &self.shared.options;
        let large_bytes = options.direct_threshold_bytes as u32;
        let has_room = live.state.segments.last().is_some_and(|last| {
            !last.sealed
                && last.tip.position < options.segment_bytes
                && last.id.shape.large_bytes == large_bytes
        });
        let opens = (!has_room).then(|| Shape {
            serial: self.shared.serial(),
            large_bytes,
            stride_bytes: options.index_stride_bytes,
        });
        let head = Head::of(&entry);
        let append = Append { head, opens, direct: head.body_bytes >= large_bytes };
        let place = live.state.append(self.group.id, &append).expect("a segment is open");
        (append, live.hold(place, entry))
    }

    /// Adds entries, which must follow [`last_id`](Self::last_id) without a gap; a log that has
    /// none may start anywhere. Otherwise nothing is added, and `done` gets `InvalidInput`.
    /// A crash before `done` may keep any prefix of them.
    pub fn append(&self, mut entries: Vec<Entry>, done: Done) {
        for entry in &mut entries {
            if entry.body.bytes().len() < self.shared.options.direct_threshold_bytes {
                entry.body = entry.body.detached();
            }
        }
        self.submit(done, |live| {
            check_append(live.state.last_id(), &entries)?;
            let item = |entry: Entry| {
                let bytes = entry.body.bytes().clone();
                let (append, ticket) = self.place(live, entry);
                let body = (!append.direct).then_some(bytes);
                Item { ticket, body, ..Item::change(&self.group, Change::Append(append)) }
            };
            Ok(entries.into_iter().map(item).collect())
        });
    }

    /// Has the next entry start a new segment, so that a purge up to here frees all the space.
    pub fn roll(&self) {
        self.group.live.lock().state.seal();
    }

    /// Drops the entry at `index` and all after it.
    pub fn truncate_from(&self, index: LogIndex, done: Done) {
        self.change(Change::Truncate(index), done);
    }

    /// Drops the entry `id` and all before it. It may lie beyond the last entry; the log then
    /// continues after it. Segments wholly below it are deleted once this is durable.
    pub fn purge_through(&self, id: LogId, done: Done) {
        self.change(Change::Purge(id), done);
    }

    /// Replaces the vote.
    pub fn save_vote(&self, vote: Vote, done: Done) {
        self.change(Change::Vote(vote), done);
    }

    /// The last vote saved.
    pub fn vote(&self) -> Option<Vote> {
        self.group.live.lock().state.vote
    }

    /// Notes that the log is committed through `index`, or through its last entry if that is
    /// lower. The hint only rises. It rides on the next frame, or is synced after 100 ms of
    /// quiet, and is never durable before the entry that it names.
    pub fn set_committed(&self, index: LogIndex) {
        let mut live = self.group.live.lock();
        let state = &mut live.state;
        let id = state.last_id().and_then(|last| state.id_at(index.min(last.index)));
        if id.map(|id| id.index) <= state.committed.map(|id| id.index) {
            return;
        }
        state.committed = id;
        drop(live);
        if self.shared.hints.lock().insert(self.group.birth, self.group.clone()).is_none() {
            self.shared.wake_worker();
        }
    }

    /// The commit hint. After a restart it may be behind.
    pub fn committed(&self) -> Option<LogId> {
        self.group.live.lock().state.committed
    }

    /// The last entry's id, or the purged id if no entry is held.
    pub fn last_id(&self) -> Option<LogId> {
        self.group.live.lock().state.last_id()
    }

    /// The first entry's index, if any is held.
    pub fn first_index(&self) -> Option<LogIndex> {
        let extent = self.group.live.lock().state.extent();
        (!extent.is_empty()).then_some(extent.start)
    }

    /// The last id purged.
    pub fn purged(&self) -> Option<LogId> {
        self.group.live.lock().state.purged
    }

    /// The log as it now reads is durable through here.
    pub fn durable(&self) -> Option<LogIndex> {
        self.group.live.lock().durable
    }

    /// The id of a held entry, damaged or not, or of the last one purged.
    pub fn id_at(&self, index: LogIndex) -> Option<LogId> {
        self.group.live.lock().state.id_at(index)
    }

    /// The last id of each term among the entries held.
    pub fn term_ends(&self) -> Vec<LogId> {
        self.group.live.lock().state.term_ends()
    }

    /// The lowest entry known to be damaged, until it is repaired, truncated or purged.
    pub fn damaged(&self) -> Option<LogId> {
        let live = self.group.live.lock();
        live.state.id_at(*live.damaged.first()?)
    }

    /// An id through which this log may once have been durable, although it now ends earlier:
    /// recovery could not tell whether its last write was torn or has rotted. Gone for good once
    /// the log is durable through an id at least as high.
    pub fn doubt(&self) -> Option<LogId> {
        self.group.live.lock().state.doubt
    }

    /// Lowers or clears the doubt. Never raises it.
    pub fn lower_doubt(&self, to: Option<LogId>, done: Done) {
        self.change(Change::LowerDoubt(to), done);
    }
}
