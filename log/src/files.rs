//! The store's way to its disk: counted syncs, and a bounded set of open files.
//!
//! Invariant: every sync passes through here, no file is synced after one has failed, and no lock is held across I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use asof_proto::GroupId;
use parking_lot::Mutex;
use rustix::io::Errno;

use crate::disk::{Access, DirEntry, Disk, DiskFile, read_around_damage};
use crate::error::if_found;
use crate::layout::{GROUPS, group_dir};
use crate::record::Garbage;
use crate::segment::SegmentId;

pub(crate) type Handle = Arc<dyn DiskFile>;

/// One of a segment's two files.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Part {
    Entries,
    Index,
}

#[derive(Default)]
struct OpenFiles {
    /// By segment serial, each with the tick of its last use.
    handles: BTreeMap<(u64, Part), (Handle, u64)>,
    tick: u64,
    /// Rises when a file is closed on purpose, so that a racing open does not keep it alive.
    closings: u64,
}

pub(crate) struct Files {
    pub disk: Arc<dyn Disk>,
    pub syncs: AtomicU64,
    /// Rises with each finished write or sync.
    pub progress: AtomicU64,
    sync_failed: AtomicBool,
    /// How segments are opened when they are not to be created.
    access: Access,
    max_open: usize,
    open: Mutex<OpenFiles>,
}

impl Files {
    pub fn new(disk: Arc<dyn Disk>, access: Access, max_open: usize) -> Self {
        let (syncs, progress, sync_failed, open) = Default::default();
        Self { disk, syncs, progress, sync_failed, access, max_open, open }
    }

    /// Runs something that needs a descriptor, giving ours up if the process has none left.
    fn with_descriptor<T>(&self, action: impl Fn() -> io::Result<T>) -> io::Result<T> {
        let exhausted = |error| matches!(error, Some(Errno::MFILE | Errno::NFILE));
        match action() {
            Err(error) if exhausted(Errno::from_io_error(&error)) => {
                let handles = std::mem::take(&mut self.open.lock().handles);
                drop(handles);
                action()
            }
            other => other,
        }
    }

    pub fn open(&self, path: &str, access: Access) -> io::Result<Handle> {
        self.with_descriptor(|| self.disk.open(path, access))
    }

    /// Opens or creates a file in a group's directory, which is made on demand.
    pub fn create_in(&self, group: GroupId, path: &str) -> io::Result<Handle> {
        // Twice, as the removal of an earlier group of this name may take the directory once.
        for _ in 0..2 {
            if let Some(file) = if_found(self.open(path, Access::Create))? {
                return Ok(file);
            }
            self.disk.create_dir(GROUPS)?;
            self.disk.create_dir(&group_dir(group))?;
        }
        self.open(path, Access::Create)
    }

    /// A whole file, or `None` if it is missing.
    pub fn read(&self, path: &str) -> io::Result<Option<Vec<u8>>> {
        let Some(file) = if_found(self.open(path, Access::Read))? else { return Ok(None) };
        let bytes = file.size_bytes()?;
        file.uncache(0, bytes);
        read_around_damage(&*file, 0, bytes as usize).map(Some)
    }

    /// A directory's entries; none if it is missing.
    pub fn list(&self, path: &str) -> io::Result<Vec<DirEntry>> {
        Ok(if_found(self.disk.list(path))?.unwrap_or_default())
    }

    fn cached(
        &self,
        key: (u64, Part),
        open: impl FnOnce() -> io::Result<Handle>,
    ) -> io::Result<Handle> {
        let closings = {
            let files = &mut *self.open.lock();
            files.tick += 1;
            if let Some((handle, used)) = files.handles.get_mut(&key) {
                *used = files.tick;
                return Ok(handle.clone());
            }
            files.closings
        };
        let handle = open()?;
        let mut files = self.open.lock();
        let mut evicted = None;
        if files.closings == closings {
            let tick = files.tick;
            files.handles.entry(key).or_insert((handle.clone(), tick));
            if files.handles.len() > self.max_open {
                let oldest = files.handles.iter().min_by_key(|(_, (_, used))| *used);
                evicted = oldest.map(|(key, _)| *key).and_then(|key| files.handles.remove(&key));
            }
        }
        drop(files);
        drop(evicted);
        Ok(handle)
    }

    pub fn existing(&self, segment: SegmentId, part: Part) -> io::Result<Option<Handle>> {
        let open = || self.open(&segment.path(part), self.access);
        if_found(self.cached((segment.shape.serial, part), open))
    }

    pub fn created(&self, segment: SegmentId, part: Part) -> io::Result<Handle> {
        let open = || self.create_in(segment.group, &segment.path(part));
        self.cached((segment.shape.serial, part), open)
    }

    /// Makes the next use of a segment look its files up by name again.
    pub fn close(&self, segment: SegmentId) {
        let mut files = self.open.lock();
        files.closings += 1;
        let closed = [Part::Entries, Part::Index]
            .map(|part| files.handles.remove(&(segment.shape.serial, part)));
        drop(files);
        drop(closed);
    }

    pub fn advance(&self) {
        self.progress.fetch_add(1, Relaxed);
    }

    pub fn sync(&self, file: &dyn DiskFile) -> io::Result<()> {
        if self.sync_failed.load(Relaxed) {
            return Err(io::Error::other("an earlier sync failed"));
        }
        self.syncs.fetch_add(1, Relaxed);
        file.sync().inspect_err(|_| self.sync_failed.store(true, Relaxed))?;
        self.advance();
        Ok(())
    }

    /// A segment that is gone has either been dropped, or will be reported by its next read.
    pub fn sync_segment(&self, segment: SegmentId) -> io::Result<()> {
        self.existing(segment, Part::Entries)?.map_or(Ok(()), |file| self.sync(&*file))
    }

    pub fn sync_dir(&self, path: &str) -> io::Result<()> {
        if if_found(self.with_descriptor(|| self.disk.sync_dir(path)))?.is_some() {
            self.syncs.fetch_add(1, Relaxed);
            self.advance();
        }
        Ok(())
    }

    /// Syncs everything at once, if the disk can.
    pub fn sync_all(&self) -> io::Result<bool> {
        let synced = self.disk.sync_all()?;
        self.syncs.fetch_add(synced.into(), Relaxed);
        self.advance();
        Ok(synced)
    }

    /// Makes the names of these groups' files and directories durable.
    pub fn sync_names(&self, groups: &BTreeSet<GroupId>) -> io::Result<()> {
        for group in groups {
            self.sync_dir(&group_dir(*group))?;
        }
        if groups.is_empty() { Ok(()) } else { self.sync_dir(GROUPS) }
    }

    pub fn remove(&self, path: &str) -> io::Result<()> {
        if_found(self.disk.remove_file(path)).map(drop)
    }

    pub fn discard(&self, garbage: Garbage) -> io::Result<()> {
        match garbage {
            Garbage::Segment(segment) => {
                self.remove(&segment.path(Part::Index))?;
                self.remove(&segment.path(Part::Entries))?;
                self.close(segment);
            }
            Garbage::Directory(group) => {
                for slot in crate::layout::slot_paths(group) {
                    self.remove(&slot)?;
                }
                match if_found(self.disk.remove_dir(&group_dir(group))) {
                    // A later group of this name has moved in, or the files are not ours.
                    Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
                    other => drop(other?),
                }
            }
        }
        Ok(())
    }
}
