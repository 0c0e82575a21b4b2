//! What is durable, and which of it only the journal holds.
//!
//! Invariant: an entry that is not yet synced in its segment is covered by a [`Dirty`], here or in
//! the checkpoint under way.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use asof_proto::GroupId;

use crate::files::Files;
use crate::journal::Journal;
use crate::live::{Group, Ticket};
use crate::manifest::Manifest;
use crate::segment::SegmentId;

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
