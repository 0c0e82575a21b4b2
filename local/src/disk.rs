//! How fast this disk takes synced writes, with nothing of Asof in the way.
//!
//! Invariant: only bytes whose sync has returned are counted, and the files have
//! no name, so nothing is left behind however the process ends.

use std::{
    fs::File,
    io,
    os::unix::fs::FileExt,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::{Duration, Instant},
};

use rand::Rng;
use serde::Serialize;

/// One for each replica of a local cluster.
pub const WRITERS: u32 = 3;
const WRITE_BYTES: usize = 1 << 20;
const BLOCK_BYTES: usize = 4 << 10;
const MAX_FILE_BYTES: u64 = 1 << 30;

/// The disk's synced-write limit.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Limit {
    /// All writers together.
    pub bytes_per_second: f64,
    /// False where the file system offers no direct I/O, and the page cache was used.
    pub direct: bool,
}

/// Bytes that an unprivileged user can still write under `dir`.
pub fn free_bytes(dir: &Path) -> io::Result<u64> {
    let stats = rustix::fs::statvfs(dir)?;
    Ok(stats.f_bavail.saturating_mul(stats.f_frsize))
}

/// Whether `dir` is in memory, where a sync costs nothing.
pub fn is_in_memory(dir: &Path) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    cfg!(target_os = "linux")
        && rustix::fs::statfs(dir).is_ok_and(|stats| matches!(stats.f_type as u32, TMPFS | RAMFS))
}

/// Writes 1 MiB at a time to three preallocated files, with a sync after each write,
/// until `duration` has passed or a file is full.
pub fn measure(dir: &Path, duration: Duration) -> io::Result<Limit> {
    let file_bytes = (free_bytes(dir)? / 4 / u64::from(WRITERS)).min(MAX_FILE_BYTES);
    let file_bytes = file_bytes.max(WRITE_BYTES as u64);
    let (mut files, mut direct) = (Vec::new(), true);
    for _ in 0..WRITERS {
        let file = tempfile::tempfile_in(dir)?;
        preallocate(&file, file_bytes)?;
        file.sync_all()?;
        direct &= bypass_cache(&file);
        files.push(file);
    }

    let (start, done) = (Instant::now(), AtomicBool::new(false));
    let written: io::Result<u64> = thread::scope(|scope| {
        let write = |file| {
            let go_on = || !done.load(Ordering::Relaxed) && start.elapsed() < duration;
            let written = write_synced(file, file_bytes, go_on);
            done.store(true, Ordering::Relaxed);
            written
        };
        let writers: Vec<_> = files.iter().map(|file| scope.spawn(move || write(file))).collect();
        let panicked = |_| Err(io::Error::other("a writer panicked"));
        writers.into_iter().map(|writer| writer.join().unwrap_or_else(panicked)).sum()
    });
    Ok(Limit { bytes_per_second: written? as f64 / start.elapsed().as_secs_f64(), direct })
}

/// Writes at least once, and returns the bytes synced.
fn write_synced(file: &File, file_bytes: u64, go_on: impl Fn() -> bool) -> io::Result<u64> {
    let mut memory = vec![0; WRITE_BYTES + BLOCK_BYTES];
    let aligned = memory.as_ptr().align_offset(BLOCK_BYTES);
    let buffer = &mut memory[aligned..][..WRITE_BYTES];
    rand::rng().fill_bytes(buffer);
    let mut position = 0u64;
    loop {
        // No two blocks are alike, so that storage which deduplicates gains nothing.
        for block in buffer.chunks_exact_mut(BLOCK_BYTES) {
            block[..8].copy_from_slice(&position.to_le_bytes());
        }
        file.write_all_at(buffer, position)?;
        file.sync_data()?;
        position += WRITE_BYTES as u64;
        if position + WRITE_BYTES as u64 > file_bytes || !go_on() {
            return Ok(position);
        }
    }
}

fn preallocate(file: &File, bytes: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, rustix::fs::FallocateFlags::empty(), 0, bytes) {
        Err(rustix::io::Errno::NOTSUP | rustix::io::Errno::INVAL) => file.set_len(bytes),
        outcome => Ok(outcome?),
    }
}

#[cfg(target_os = "linux")]
fn bypass_cache(file: &File) -> bool {
    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn bypass_cache(_: &File) -> bool {
    false
}
