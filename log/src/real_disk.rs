//! A data directory on the operating system's file system.
//!
//! Invariant: the directory is locked against other processes while its [`RealDisk`] lives.

use std::fs::{self, File, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crate::disk::{Access, DirEntry, Disk, DiskFile};
use crate::error::{OpenError, if_found};

/// A real data directory.
#[derive(Debug)]
pub struct RealDisk {
    root: PathBuf,
    /// The directory itself, which carries the lock.
    handle: File,
    timer: SyncTimer,
    size_bytes: AtomicU64,
}

/// Whoever is told how long each sync took.
#[derive(Clone)]
struct SyncTimer(Arc<dyn Fn(Duration) + Send + Sync>);

impl SyncTimer {
    fn time<T>(&self, sync: impl FnOnce() -> T) -> T {
        let began = Instant::now();
        let result = sync();
        self.0(began.elapsed());
        result
    }
}

impl std::fmt::Debug for SyncTimer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("SyncTimer")
    }
}

impl RealDisk {
    /// Creates the directory if need be, and locks it.
    pub fn open(path: &Path) -> Result<Self, OpenError> {
        create_durably(&std::path::absolute(path)?)?;
        Self::existing(path)
    }

    /// Calls `observe` with the time that each sync took, on the thread that made it.
    #[must_use]
    pub fn on_sync(mut self, observe: impl Fn(Duration) + Send + Sync + 'static) -> Self {
        self.timer = SyncTimer(Arc::new(observe));
        self
    }

    /// The file system's size, as of the last look at its free space.
    pub fn size_bytes(&self) -> u64 {
        self.size_bytes.load(Relaxed)
    }

    pub(crate) fn existing(path: &Path) -> Result<Self, OpenError> {
        let root = std::path::absolute(path)?;
        let handle = File::open(&root)?;
        if !handle.metadata()?.is_dir() {
            let reason = "it is a file; name a directory".to_owned();
            return Err(OpenError::NotADataDirectory { reason });
        }
        match handle.try_lock() {
            Ok(()) => {
                Ok(Self { root, handle, timer: SyncTimer(Arc::new(drop)), size_bytes: 0.into() })
            }
            Err(TryLockError::WouldBlock) => Err(OpenError::Locked),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }
}

impl Drop for RealDisk {
    /// Closing is not enough: a child that another thread is starting shares the handle, and with it
    /// the lock, until it has loaded its program.
    fn drop(&mut self) {
        drop(self.handle.unlock());
    }
}

/// Makes each missing directory of an absolute path, and syncs its name.
fn create_durably(path: &Path) -> io::Result<()> {
    let Some(parent) = path.parent().filter(|_| !path.exists()) else { return Ok(()) };
    create_durably(parent)?;
    create_dir(path)?;
    File::open(parent)?.sync_all()
}

fn create_dir(path: &Path) -> io::Result<()> {
    match fs::create_dir(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        other => other,
    }
}

impl Disk for RealDisk {
    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn DiskFile>> {
        let path = self.root.join(path);
        let file = OpenOptions::new()
            .read(true)
            .write(access != Access::Read)
            .create(access == Access::Create)
            .truncate(false)
            .open(&path)?;
        Ok(Arc::new(RealFile { file, path, direct: OnceLock::new(), timer: self.timer.clone() }))
    }

    fn list(&self, path: &str) -> io::Result<Vec<DirEntry>> {
        let mut entries = Vec::new();
        for entry in fs::read_dir(self.root.join(path))? {
            let entry = entry?;
            if let Some(metadata) = if_found(entry.metadata())? {
                let name = entry.file_name().to_string_lossy().into_owned();
                entries.push(DirEntry { name, bytes: metadata.len() });
            }
        }
        entries.sort();
        Ok(entries)
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        create_dir(&self.root.join(path))
    }

    fn remove_file(&self, path: &str) -> io::Result<()> {
        fs::remove_file(self.root.join(path))
    }

    fn remove_dir(&self, path: &str) -> io::Result<()> {
        fs::remove_dir(self.root.join(path))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        fs::rename(self.root.join(from), self.root.join(to))
    }

    fn sync_dir(&self, path: &str) -> io::Result<()> {
        self.timer.time(|| File::open(self.root.join(path))?.sync_all())
    }

    #[cfg(target_os = "linux")]
    fn sync_all(&self) -> io::Result<bool> {
        const EXT4: u64 = 0xef53;
        const XFS: u64 = 0x5846_5342;
        // Earlier kernels hide a failure, and other file systems may do nothing at all.
        let release = fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        let mut version = release.split(['.', '-']).map(|part| part.parse::<u32>().unwrap_or(0));
        let trusted = (version.next(), version.next()) >= (Some(5), Some(8))
            && [EXT4, XFS].contains(&(rustix::fs::fstatfs(&self.handle)?.f_type as u64));
        if trusted {
            self.timer.time(|| rustix::fs::syncfs(&self.handle))?;
        }
        Ok(trusted)
    }

    fn free_bytes(&self) -> io::Result<u64> {
        let stats = rustix::fs::fstatvfs(&self.handle)?;
        self.size_bytes.store(stats.f_blocks.saturating_mul(stats.f_frsize), Relaxed);
        Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
    }
}

struct RealFile {
    file: File,
    path: PathBuf,
    /// A second descriptor with `O_DIRECT`, opened on first use. `None` where that is refused.
    direct: OnceLock<Option<File>>,
    timer: SyncTimer,
}

#[cfg(target_os = "linux")]
fn open_direct(path: &Path) -> Option<File> {
    use rustix::fs::{Mode, OFlags};
    let flags = OFlags::WRONLY | OFlags::DIRECT | OFlags::CLOEXEC;
    rustix::fs::open(path, flags, Mode::empty()).ok().map(File::from)
}

#[cfg(not(target_os = "linux"))]
fn open_direct(_: &Path) -> Option<File> {
    None
}

impl DiskFile for RealFile {
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize> {
        let mut filled = 0;
        while filled < buffer.len() {
            match self.file.read_at(&mut buffer[filled..], position + filled as u64) {
                Ok(0) => break,
                Ok(bytes) => filled += bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(filled)
    }

    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.file.write_all_at(bytes, position)
    }

    fn write_direct(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        if let Some(direct) = self.direct.get_or_init(|| open_direct(&self.path)) {
            match direct.write_all_at(bytes, position) {
                // Some file systems accept the flag and then want a coarser alignment.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                other => return other,
            }
        }
        self.write_at(bytes, position)
    }

    fn sync(&self) -> io::Result<()> {
        self.timer.time(|| self.file.sync_data())
    }

    fn size_bytes(&self) -> io::Result<u64> {
        Ok(self.file.metadata()?.len())
    }

    fn resize(&self, bytes: u64) -> io::Result<()> {
        self.file.set_len(bytes)
    }

    #[cfg(target_os = "linux")]
    fn prefetch(&self, position: u64, bytes: u64) {
        use rustix::fs::{Advice, fadvise};
        // The kernel reads no more at a time than its own read-ahead allows.
        const STEP_BYTES: usize = 512 << 10;
        let step = std::num::NonZeroU64::new(STEP_BYTES as u64);
        for at in (position..position + bytes).step_by(STEP_BYTES) {
            let _ = fadvise(&self.file, at, step, Advice::WillNeed);
        }
    }

    #[cfg(target_os = "linux")]
    fn uncache(&self, position: u64, bytes: u64) {
        use rustix::fs::{Advice, fadvise};
        if let Some(bytes) = std::num::NonZeroU64::new(bytes) {
            // Only advice: without it a scrub checks the page cache's copy.
            let _ = fadvise(&self.file, position, Some(bytes), Advice::DontNeed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_ends_with_the_disk_although_a_copy_of_its_handle_lives_on() {
        let dir = tempfile::tempdir().unwrap();
        let disk = RealDisk::open(dir.path()).unwrap();
        let _inherited = disk.handle.try_clone().unwrap();
        assert!(matches!(RealDisk::open(dir.path()), Err(OpenError::Locked)));
        drop(disk);
        RealDisk::open(dir.path()).unwrap();
    }
}
