//! A disk in memory that loses power, fails and rots on request.
//!
//! Invariant: the same seed and the same calls give the same disk.

mod tree;

use std::io;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use rustix::io::Errno;

use self::tree::{File, Inode, Tree};
use crate::disk::{Access, BLOCK_BYTES, DirEntry, Disk, DiskFile};

/// What [`SimDisk::fail_next`] can make fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// A read of a file. The error is transient, and says nothing about the data.
    Read,
    /// A write to a file.
    Write,
    /// A sync of a file or directory.
    Sync,
}

struct Machine {
    tree: Tree,
    random: Xoshiro256PlusPlus,
    /// Rises when the process dies.
    life: u64,
    mutations: u64,
    /// The first mutation that fails.
    crash_at: Option<u64>,
    failing: Vec<Operation>,
    capacity_bytes: u64,
    sync_lies: bool,
    /// The disk as it was before each mutation, while that is being recorded.
    #[cfg(test)]
    history: Option<Vec<Tree>>,
}

impl Machine {
    fn attempt(&mut self, operation: Operation) -> io::Result<()> {
        let Some(at) = self.failing.iter().position(|failing| *failing == operation) else {
            return Ok(());
        };
        self.failing.remove(at);
        Err(if operation == Operation::Read { Errno::NOMEM } else { Errno::IO }.into())
    }

    fn mutate(&mut self) -> io::Result<()> {
        if self.crash_at.is_some_and(|at| self.mutations >= at) {
            return Err(io::Error::other("the simulated machine has crashed"));
        }
        self.mutations += 1;
        #[cfg(test)]
        if let Some(history) = &mut self.history {
            history.push(self.tree.clone());
        }
        Ok(())
    }

    fn reserve(&mut self, inode: Inode, end: u64) -> io::Result<()> {
        let growth = end.saturating_sub(self.tree.file(inode)?.bytes.len() as u64);
        if growth > 0 && self.tree.used_bytes() + growth > self.capacity_bytes {
            return Err(Errno::NOSPC.into());
        }
        Ok(())
    }

    fn kill(&mut self) {
        self.life += 1;
        self.crash_at = None;
        self.tree.files.values_mut().for_each(|file| file.handles = 0);
    }
}

/// A simulated data directory. Clones share it.
#[derive(Clone)]
pub struct SimDisk {
    machine: Arc<Mutex<Machine>>,
    /// The only life in which this handle works, if it is bound to one.
    life: Option<u64>,
}

impl SimDisk {
    /// An empty disk of 1 TiB.
    pub fn new(seed: u64) -> Self {
        let machine = Machine {
            tree: Tree::default(),
            random: Xoshiro256PlusPlus::seed_from_u64(seed),
            life: 0,
            mutations: 0,
            crash_at: None,
            failing: Vec::new(),
            capacity_bytes: 1 << 40,
            sync_lies: false,
            #[cfg(test)]
            history: None,
        };
        Self { machine: Arc::new(Mutex::new(machine)), life: None }
    }

    /// An independent disk with the same content, synced and unsynced, and no faults armed.
    pub fn fork(&self, seed: u64) -> Self {
        Self::holding(self.machine.lock().tree.clone(), seed)
    }

    fn holding(tree: Tree, seed: u64) -> Self {
        let disk = Self::new(seed);
        disk.machine.lock().tree = tree;
        disk.kill();
        disk
    }

    /// Runs `action`, and returns the disk as a kill before each of its mutations would leave it.
    #[cfg(test)]
    pub(crate) fn crash_points(&self, action: impl FnOnce()) -> Vec<Self> {
        self.machine.lock().history = Some(Vec::new());
        action();
        let machine = &mut *self.machine.lock();
        let history = machine.history.take().unwrap_or_default();
        history.into_iter().map(|tree| Self::holding(tree, machine.random.random())).collect()
    }

    /// The disk as one process sees it: every call fails after the next kill or power cut. Give
    /// this to a store, so that a dead one cannot open new files.
    pub fn mount(&self) -> Arc<dyn Disk> {
        Arc::new(Self { machine: self.machine.clone(), life: Some(self.machine.lock().life) })
    }

    /// Ends the process: its mounts and open files fail, and unsynced changes stay unsynced.
    pub fn kill(&self) {
        self.machine.lock().kill();
    }

    /// Ends the process, and keeps a random share of the unsynced sectors and names.
    pub fn power_cut(&self) {
        let share = [0.0, 0.5, 0.5, 0.9, 0.9, 1.0][self.machine.lock().random.random_range(0..6)];
        self.power_cut_keeping(share);
    }

    /// As [`power_cut`](Self::power_cut), keeping each with a probability from 0 to 1.
    pub fn power_cut_keeping(&self, probability: f64) {
        let machine = &mut *self.machine.lock();
        machine.kill();
        machine.tree.cut(|| machine.random.random_bool(probability.clamp(0.0, 1.0)));
    }

    /// Ends the process and empties the disk.
    pub fn wipe(&self) {
        let mut machine = self.machine.lock();
        machine.kill();
        machine.tree = Tree::default();
    }

    /// How many writes, syncs and changes of names have been made.
    pub fn mutations(&self) -> u64 {
        self.machine.lock().mutations
    }

    /// Lets `count` more mutations through, and fails the rest until a kill or power cut.
    pub fn crash_after(&self, count: u64) {
        let mut machine = self.machine.lock();
        machine.crash_at = Some(machine.mutations + count);
    }

    /// Fails the next such operation, once.
    pub fn fail_next(&self, operation: Operation) {
        self.machine.lock().failing.push(operation);
    }

    /// Writes that would take the files beyond this size fail.
    pub fn set_capacity(&self, bytes: u64) {
        self.machine.lock().capacity_bytes = bytes;
    }

    /// While set, syncs succeed and do nothing.
    pub fn set_sync_lies(&self, lies: bool) {
        self.machine.lock().sync_lies = lies;
    }

    /// Every file's path and length.
    pub fn files(&self) -> Vec<(String, u64)> {
        let mut files = Vec::new();
        self.machine.lock().tree.walk(0, "", &mut files);
        files
    }

    fn with_file<T>(&self, path: &str, action: impl FnOnce(&mut File) -> T) -> io::Result<T> {
        let tree = &mut self.machine.lock().tree;
        tree.file(tree.find(path)?).map(action)
    }

    /// A file's bytes.
    pub fn contents(&self, path: &str) -> io::Result<Vec<u8>> {
        self.with_file(path, |file| file.bytes.clone())
    }

    /// Inverts one bit, counted from the start of the file.
    pub fn flip_bit(&self, path: &str, bit: u64) -> io::Result<()> {
        let flip = |file: &mut File| {
            file.bytes.get_mut((bit / 8) as usize).map(|byte| *byte ^= 1 << (bit % 8))
        };
        self.with_file(path, flip)?.ok_or(io::ErrorKind::UnexpectedEof.into())
    }

    /// Replaces bytes, as far as the file reaches.
    pub fn overwrite(&self, path: &str, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.with_file(path, |file| {
            let target = file.bytes.get_mut(position as usize..).unwrap_or_default();
            let length = target.len().min(bytes.len());
            target[..length].copy_from_slice(&bytes[..length]);
        })
    }

    /// Copies one 4 KiB block over another. Each is a path and a block number.
    pub fn misplace_block(&self, from: (&str, u64), to: (&str, u64)) -> io::Result<()> {
        let block = self.with_file(from.0, |file| {
            file.bytes.chunks(BLOCK_BYTES as usize).nth(from.1 as usize).map(<[u8]>::to_vec)
        })?;
        self.overwrite(to.0, to.1 * BLOCK_BYTES, &block.ok_or(io::ErrorKind::UnexpectedEof)?)
    }

    /// Makes the 4 KiB block around this byte fail reads and partial writes with `EIO`, until it is
    /// written whole.
    pub fn make_unreadable(&self, path: &str, position: u64) -> io::Result<()> {
        self.with_file(path, |file| file.unreadable.insert(position / BLOCK_BYTES)).map(drop)
    }

    /// Cuts a file short, durably.
    pub fn truncate_file(&self, path: &str, bytes: u64) -> io::Result<()> {
        self.with_file(path, |file| {
            file.bytes.truncate(bytes as usize);
            file.sync();
        })
    }

    /// Deletes a file or a whole directory, durably.
    pub fn delete_file(&self, path: &str) -> io::Result<()> {
        self.machine.lock().tree.erase(path)
    }

    fn alive(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let machine = self.machine.lock();
        if self.life.is_some_and(|life| life != machine.life) {
            return Err(io::Error::other("the simulated process has died"));
        }
        Ok(machine)
    }

    fn mutating(&self) -> io::Result<MutexGuard<'_, Machine>> {
        let mut machine = self.alive()?;
        machine.mutate()?;
        Ok(machine)
    }
}

impl Disk for SimDisk {
    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let mut machine = self.alive()?;
        let inode = match machine.tree.find(path) {
            Err(_) if access == Access::Create => {
                machine.mutate()?;
                machine.tree.create(path, true)?
            }
            found => found?,
        };
        machine.tree.file(inode)?.handles += 1;
        let disk = Self { machine: self.machine.clone(), life: Some(machine.life) };
        Ok(Arc::new(SimFile { disk, inode }))
    }

    fn list(&self, path: &str) -> io::Result<Vec<DirEntry>> {
        let tree = &self.alive()?.tree;
        let entry = |(name, inode): (&str, Inode)| DirEntry {
            name: name.to_owned(),
            bytes: tree.files.get(&inode).map_or(0, |file| file.bytes.len() as u64),
        };
        Ok(tree.children(tree.find(path)?).map(entry).collect())
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        let tree = &mut self.mutating()?.tree;
        tree.find(path).or_else(|_| tree.create(path, false)).map(drop)
    }

    fn remove_file(&self, path: &str) -> io::Result<()> {
        self.mutating()?.tree.remove(path)
    }

    fn remove_dir(&self, path: &str) -> io::Result<()> {
        self.mutating()?.tree.remove(path)
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.mutating()?.tree.rename(from, to)
    }

    fn sync_dir(&self, path: &str) -> io::Result<()> {
        let mut machine = self.mutating()?;
        let dir = machine.tree.find(path)?;
        machine.attempt(Operation::Sync)?;
        if !machine.sync_lies {
            machine.tree.sync_dir(dir);
        }
        Ok(())
    }

    fn sync_all(&self) -> io::Result<bool> {
        let mut machine = self.mutating()?;
        // Not every real disk can, so both ways are exercised.
        if machine.random.random_bool(0.5) {
            return Ok(false);
        }
        machine.attempt(Operation::Sync)?;
        if !machine.sync_lies {
            machine.tree.cut(|| true);
        }
        Ok(true)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let machine = self.alive()?;
        Ok(machine.capacity_bytes.saturating_sub(machine.tree.used_bytes()))
    }
}

struct SimFile {
    disk: SimDisk,
    inode: Inode,
}

impl Drop for SimFile {
    fn drop(&mut self) {
        if let Ok(mut machine) = self.disk.alive()
            && let Ok(file) = machine.tree.file(self.inode)
        {
            file.handles -= 1;
        }
    }
}

impl DiskFile for SimFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut machine = self.disk.alive()?;
        machine.attempt(Operation::Read)?;
        let file = machine.tree.file(self.inode)?;
        let start = file.bytes.len().min(position as usize);
        let end = file.bytes.len().min(start + buffer.len());
        let blocks = start as u64 / BLOCK_BYTES..(end as u64).div_ceil(BLOCK_BYTES);
        if start < end && file.unreadable.range(blocks).next().is_some() {
            return Err(Errno::IO.into());
        }
        buffer[..end - start].copy_from_slice(&file.bytes[start..end]);
        Ok(end - start)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let mut machine = self.disk.mutating()?;
        machine.attempt(Operation::Write)?;
        let end = position + bytes.len() as u64;
        machine.reserve(self.inode, end)?;
        let file = machine.tree.file(self.inode)?;
        let whole = position.div_ceil(BLOCK_BYTES)..end / BLOCK_BYTES;
        let mut touched = file.unreadable.range(position / BLOCK_BYTES..end.div_ceil(BLOCK_BYTES));
        if touched.any(|block| !whole.contains(block)) {
            return Err(Errno::IO.into());
        }
        file.unreadable.retain(|block| !whole.contains(block));
        file.write(position as usize, bytes);
        Ok(())
    }

    fn write_direct(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        let bits = bytes.as_ptr().addr() as u64 | bytes.len() as u64 | position;
        if !bits.is_multiple_of(BLOCK_BYTES) {
            return Err(Errno::INVAL.into());
        }
        self.write_at(bytes, position)
    }

    fn sync(&self) -> io::Result<()> {
        let mut machine = self.disk.mutating()?;
        machine.attempt(Operation::Sync)?;
        if !machine.sync_lies {
            machine.tree.file(self.inode)?.sync();
        }
        Ok(())
    }

    fn size_bytes(&self) -> io::Result<u64> {
        Ok(self.disk.alive()?.tree.file(self.inode)?.bytes.len() as u64)
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        let mut machine = self.disk.mutating()?;
        machine.reserve(self.inode, bytes)?;
        machine.tree.file(self.inode)?.resize(bytes as usize);
        Ok(())
    }
}
