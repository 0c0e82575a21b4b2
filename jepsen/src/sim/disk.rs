//! A node's drive: a [`SimDisk`] that is traced, and that can hang or fail at a chosen operation.
//!
//! Invariant: every operation of the store passes through [`Drive::attempt`].

use std::{hash::Hash, io, sync::Arc};

use asof_log::{Access, DirEntry, Disk, DiskFile, sim::SimDisk};
use parking_lot::Mutex;
use rustix::io::Errno;
use tokio::sync::watch;

use super::trace::Trace;

/// A failure that waits for its operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Trap {
    /// The process dies once it has made this many more writes, syncs and changes of names.
    Kill(u32),
    /// The power goes once it has made this many more.
    CutPower(u32),
    /// The next write fails.
    FailWrite,
    /// The next sync fails.
    FailSync,
    /// This many reads fail, for a reason that says nothing about the data.
    FailReads(u32),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Operation {
    Look,
    Read,
    Write,
    Sync,
    Name,
}

#[derive(Default)]
struct Traps {
    armed: Option<Trap>,
    sprung: Option<Trap>,
    /// A write has covered part of an unreadable block, and so failed.
    has_hit_bad_block: bool,
}

impl Traps {
    /// Whether the operation fails.
    fn catch(&mut self, operation: Operation) -> bool {
        use Operation::*;
        if matches!(self.sprung, Some(Trap::Kill(_) | Trap::CutPower(_))) {
            return true;
        }
        match (&mut self.armed, operation) {
            (Some(Trap::Kill(left @ 1..) | Trap::CutPower(left @ 1..)), Write | Sync | Name) => {
                *left -= 1;
                return false;
            }
            (Some(Trap::FailReads(left @ 2..)), Read) => {
                *left -= 1;
                self.sprung = self.armed;
            }
            (Some(Trap::Kill(_) | Trap::CutPower(_)), Write | Sync | Name)
            | (Some(Trap::FailWrite), Write)
            | (Some(Trap::FailSync), Sync)
            | (Some(Trap::FailReads(_)), Read) => self.sprung = self.armed.take(),
            _ => return false,
        }
        true
    }
}

#[derive(Clone)]
pub struct Drive {
    pub platter: SimDisk,
    node: u32,
    trace: Trace,
    traps: Arc<Mutex<Traps>>,
    is_hung: watch::Sender<bool>,
}

impl Drive {
    pub fn new(node: u32, seed: u64, trace: Trace) -> Self {
        let (traps, is_hung) = Default::default();
        Self { platter: SimDisk::new(seed), node, trace, traps, is_hung }
    }

    /// The drive as one process sees it.
    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Traced { drive: self.clone(), inner: self.platter.mount() })
    }

    pub fn set_trap(&self, trap: Option<Trap>) {
        *self.traps.lock() = Traps { armed: trap, ..Traps::default() };
    }

    pub fn sprung(&self) -> Option<Trap> {
        self.traps.lock().sprung
    }

    pub fn has_hit_bad_block(&self) -> bool {
        self.traps.lock().has_hit_bad_block
    }

    pub fn set_hung(&self, is_hung: bool) {
        self.is_hung.send_replace(is_hung);
    }

    /// Resolves unless the drive hangs.
    pub async fn answering(&self) {
        drop(self.is_hung.subscribe().wait_for(|&is_hung| !is_hung).await);
    }

    fn attempt(&self, operation: Operation, details: impl Hash) -> io::Result<()> {
        self.trace.record((self.node, operation, details));
        match self.traps.lock().catch(operation) {
            true => Err(io::Error::other("a simulated failure")),
            false => Ok(()),
        }
    }
}

struct Traced<T> {
    drive: Drive,
    inner: T,
}

impl Disk for Traced<Arc<dyn Disk>> {
    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let operation = if access == Access::Create { Operation::Name } else { Operation::Look };
        self.drive.attempt(operation, path)?;
        let inner = (self.inner.open(path, access)?, crc32c::crc32c(path.as_bytes()));
        Ok(Arc::new(Traced { drive: self.drive.clone(), inner }))
    }

    fn list(&self, path: &str) -> io::Result<Vec<DirEntry>> {
        self.drive.attempt(Operation::Look, path)?;
        self.inner.list(path)
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        self.drive.attempt(Operation::Name, path)?;
        self.inner.create_dir(path)
    }

    fn remove_file(&self, path: &str) -> io::Result<()> {
        self.drive.attempt(Operation::Name, path)?;
        self.inner.remove_file(path)
    }

    fn remove_dir(&self, path: &str) -> io::Result<()> {
        self.drive.attempt(Operation::Name, path)?;
        self.inner.remove_dir(path)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.drive.attempt(Operation::Name, (from, to))?;
        self.inner.rename(from, to)
    }

    fn sync_dir(&self, path: &str) -> io::Result<()> {
        self.drive.attempt(Operation::Sync, path)?;
        self.inner.sync_dir(path)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        self.drive.attempt(Operation::Look, ())?;
        self.inner.free_bytes()
    }
}

/// A file, with a checksum of its path to name it in the trace.
impl DiskFile for Traced<(Arc<dyn DiskFile>, u32)> {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let (file, name) = &self.inner;
        self.drive.attempt(Operation::Read, (name, position, buffer.len()))?;
        file.read_at(buffer, position)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let (file, name) = &self.inner;
        self.drive.attempt(Operation::Write, (name, position, crc32c::crc32c(bytes)))?;
        file.write_at(bytes, position).inspect_err(|error| {
            self.drive.traps.lock().has_hit_bad_block |=
                Errno::from_io_error(error) == Some(Errno::IO);
        })
    }

    fn write_direct(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let (file, name) = &self.inner;
        self.drive.attempt(Operation::Write, (name, position, crc32c::crc32c(bytes)))?;
        file.write_direct(bytes, position)
    }

    fn sync(&self) -> io::Result<()> {
        let (file, name) = &self.inner;
        self.drive.attempt(Operation::Sync, name)?;
        file.sync()
    }

    fn size_bytes(&self) -> io::Result<u64> {
        let (file, name) = &self.inner;
        self.drive.attempt(Operation::Look, name)?;
        file.size_bytes()
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        let (file, name) = &self.inner;
        self.drive.attempt(Operation::Write, (name, bytes))?;
        file.resize(bytes)
    }
}
