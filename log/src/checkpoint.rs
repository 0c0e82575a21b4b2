//! Frees the journal, and deletes dropped files, in bounded steps beside the writer.
//!
//! Invariant: a frame's room is reused only once its entries are synced in their segments, its
//! deletions are durable, and both manifests include it.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use asof_proto::GroupId;

use crate::error::duplicate;
use crate::layout::{GROUPS, group_dir};
use crate::ledger::{Dirty, Ledger};
use crate::live::Group;
use crate::manifest::Manifest;
use crate::queue::Queue;
use crate::record::Garbage;
use crate::shared::Shared;
use crate::staging::Staging;

/// A checkpoint under way.
struct Plan {
    manifest: Vec<u8>,
    edition: u64,
    next_frame: u64,
    journal_head: u64,
    garbage: Vec<(Arc<Group>, Garbage)>,
    dirty: Vec<Dirty>,
    /// How many of `dirty` have been written, and synced.
    written: usize,
    synced: usize,
    try_sync_all: bool,
    /// The directories still to sync, and whether any was.
    directories: BTreeSet<GroupId>,
    names_changed: bool,
}

pub(crate) struct Checkpointer {
    shared: Arc<Shared>,
    staging: Staging,
    plan: Option<Plan>,
    /// Directories with deletions that are not yet durable.
    thinned: BTreeSet<GroupId>,
}

impl Checkpointer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self {
            staging: Staging::new(&shared.options),
            shared,
            plan: None,
            thinned: BTreeSet::new(),
        }
    }

    pub fn has_work(&self, queue: &Queue) -> bool {
        queue.failure.is_none()
            && (self.plan.is_some()
                || !queue.garbage.is_empty()
                || queue.checkpoint_wanted
                || queue.journal_lost
                || self.shared.journal_is_filling())
    }

    /// Does one bounded piece of work. False if there is none.
    pub fn step(&mut self) -> bool {
        if !self.has_work(&self.shared.queue.lock()) {
            return false;
        }
        if let Err(error) = self.work() {
            self.shared.fail(&error);
        }
        true
    }

    fn work(&mut self) -> io::Result<()> {
        let shared = self.shared.clone();
        if let Some(mut plan) = self.plan.take() {
            self.plan = self.advance(&mut plan)?.then_some(plan);
            return Ok(());
        }
        let mut queue = shared.queue.lock();
        if std::mem::take(&mut queue.journal_lost) {
            drop(queue);
            // Writers wait, as a frame in a file that has lost its name would not be durable.
            let mut ledger = shared.ledger.lock();
            self.complete(&mut ledger, false)?;
            ledger.journal.replace(&shared.files)
        } else if std::mem::take(&mut queue.checkpoint_wanted) || shared.journal_is_filling() {
            drop(queue);
            self.plan = Some(self.begin(&mut shared.ledger.lock(), false)?);
            Ok(())
        } else if let Some((group, garbage)) = queue.garbage.pop_front() {
            drop(queue);
            self.thinned.insert(group.id);
            self.discard(&group, garbage)
        } else {
            Ok(())
        }
    }

    /// The last checkpoint of a run, after which the journal is not needed.
    pub fn close(&mut self) -> io::Result<()> {
        while self.step() {}
        let shared = self.shared.clone();
        shared.check()?;
        let result = self.complete(&mut shared.ledger.lock(), true);
        result.inspect_err(|error| shared.fail(error))
    }

    fn complete(&mut self, ledger: &mut Ledger, closed: bool) -> io::Result<()> {
        let mut plan = self.begin(ledger, closed)?;
        while self.advance(&mut plan)? {}
        Ok(())
    }

    fn begin(&mut self, ledger: &mut Ledger, closed: bool) -> io::Result<Plan> {
        if let Some(error) = &ledger.poison {
            return Err(duplicate(error));
        }
        let manifest = &mut ledger.manifest;
        manifest.closed = closed;
        manifest.suspects.clear();
        for (id, group) in self.shared.groups.lock().iter() {
            manifest.suspects.extend(group.live.lock().damaged.iter().map(|index| (*id, *index)));
        }
        let garbage: Vec<_> = self.shared.queue.lock().garbage.drain(..).rev().collect();
        let mut directories = std::mem::take(&mut self.thinned);
        directories.extend(garbage.iter().map(|(group, _)| group.id));
        let groups = ledger.dirty.len().max(directories.len());
        Ok(Plan {
            manifest: manifest.publish(),
            edition: manifest.edition,
            next_frame: manifest.next_frame,
            journal_head: ledger.journal.head,
            garbage,
            dirty: std::mem::take(&mut ledger.dirty).into_values().collect(),
            written: 0,
            synced: 0,
            try_sync_all: groups >= self.shared.options.sync_all_from_groups,
            directories,
            names_changed: false,
        })
    }

    /// Does the plan's next piece. False once it is finished.
    fn advance(&mut self, plan: &mut Plan) -> io::Result<bool> {
        let shared = &self.shared;
        if let Some((group, garbage)) = plan.garbage.pop() {
            self.discard(&group, garbage)?;
        } else if let Some(dirty) = plan.dirty.get(plan.written) {
            shared.write_out(&dirty.group, dirty.through, &mut self.staging)?;
            plan.written += 1;
        } else if std::mem::take(&mut plan.try_sync_all) {
            if shared.files.sync_all()? {
                plan.synced = plan.dirty.len();
                plan.directories.clear();
            }
        } else if let Some(dirty) = plan.dirty.get(plan.synced) {
            plan.directories.extend(dirty.sync(&shared.files)?);
            plan.synced += 1;
        } else if let Some(group) = plan.directories.pop_first() {
            shared.files.sync_dir(&group_dir(group))?;
            plan.names_changed = true;
        } else {
            if plan.names_changed {
                shared.files.sync_dir(GROUPS)?;
            }
            plan.dirty.iter().for_each(Dirty::note_named);
            shared.check()?;
            Manifest::write(&shared.files, &plan.manifest)?;
            shared.gauges.edition.store(plan.edition, SeqCst);
            shared.gauges.first_frame.store(plan.next_frame, SeqCst);
            shared.refresh_free_bytes();
            // Under the lock, so that a writer about to wait for room cannot miss it.
            let _queue = shared.queue.lock();
            shared.gauges.journal_tail.store(plan.journal_head, SeqCst);
            shared.writer_wanted.notify_one();
            return Ok(false);
        }
        Ok(true)
    }

    fn discard(&self, group: &Group, garbage: Garbage) -> io::Result<()> {
        match garbage {
            Garbage::Segment(segment) => {
                let _writing = group.writing.lock();
                group.live.lock().forget_unwritten(segment);
            }
            // Waits for a save that began before the removal.
            Garbage::Directory(_) => drop(group.slots.lock()),
        }
        // Nothing writes to these files from here on, so the slow part needs no lock.
        self.shared.files.discard(garbage)?;
        self.shared.refresh_free_bytes();
        Ok(())
    }
}
