//! The seam between the store and a file system.
//!
//! Invariant: the store assumes nothing durable but what a sync has covered, and that a rename is
//! atomic.

use std::io;
use std::sync::Arc;

use rustix::io::Errno;

/// The unit of alignment, and of damage that the store survives.
pub(crate) const BLOCK_BYTES: u64 = 4096;

/// How to open a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// An existing file, for reading.
    Read,
    /// An existing file, for reading and writing.
    Write,
    /// As `Write`, but a missing file is created. An existing one keeps its bytes.
    Create,
}

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DirEntry {
    /// The name, without its directory.
    pub name: String,
    /// The length, if it is a file.
    pub bytes: u64,
}

/// A data directory. Paths are relative to it and separated by `/`; the empty path is the
/// directory itself. Every call may block.
pub trait Disk: Send + Sync + 'static {
    /// Opens a file.
    fn open(&self, path: &str, access: Access) -> io::Result<Arc<dyn DiskFile>>;
    /// A directory's entries, sorted by name.
    fn list(&self, path: &str) -> io::Result<Vec<DirEntry>>;
    /// Makes a directory inside an existing one, unless it is there already.
    fn create_dir(&self, path: &str) -> io::Result<()>;
    /// Deletes a file.
    fn remove_file(&self, path: &str) -> io::Result<()>;
    /// Deletes an empty directory.
    fn remove_dir(&self, path: &str) -> io::Result<()>;
    /// Moves a file or directory atomically, replacing any file at `to`.
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Makes a directory's entries durable.
    fn sync_dir(&self, path: &str) -> io::Result<()>;
    /// Makes every file and name durable at once. Returns false, having done nothing, if the file
    /// system cannot do that and report a failure.
    fn sync_all(&self) -> io::Result<bool> {
        Ok(false)
    }
    /// The space left for this process.
    fn free_bytes(&self) -> io::Result<u64>;
}

/// An open file.
pub trait DiskFile: Send + Sync {
    /// Fills `buffer`, stopping short only at the end of the file.
    fn read_at(&self, buffer: &mut [u8], position: u64) -> io::Result<usize>;
    /// Writes all of `bytes`. A gap before them reads as zeros.
    fn write_at(&self, bytes: &[u8], position: u64) -> io::Result<()>;
    /// As `write_at`, bypassing the page cache if it can. The bytes' address, length and
    /// position are multiples of 4 KiB. They still need a sync.
    fn write_direct(&self, bytes: &[u8], position: u64) -> io::Result<()> {
        self.write_at(bytes, position)
    }
    /// Makes the file's bytes and length durable, but not its name.
    fn sync(&self) -> io::Result<()>;
    /// The file's length.
    fn size_bytes(&self) -> io::Result<u64>;
    /// Cuts or extends the file.
    fn resize(&self, bytes: u64) -> io::Result<()>;
    /// Asks that the next read of this range come from the device.
    fn uncache(&self, _position: u64, _bytes: u64) {}
    /// Asks that this range be read from the device now, without waiting for it.
    fn prefetch(&self, _position: u64, _bytes: u64) {}
}

/// Whether the device or file system says that the stored bytes are bad.
fn is_media_error(error: &io::Error) -> bool {
    match Errno::from_io_error(error) {
        Some(Errno::IO | Errno::BADMSG) => true,
        #[cfg(target_os = "linux")]
        Some(Errno::UCLEAN) => true,
        _ => false,
    }
}

/// Reads up to `bytes`. An unreadable block comes back as zeros and is left to the checksums, so
/// that it takes none of its neighbours with it.
pub(crate) fn read_around_damage(
    file: &dyn DiskFile,
    position: u64,
    bytes: usize,
) -> io::Result<Vec<u8>> {
    let mut buffer = vec![0; bytes];
    match file.read_at(&mut buffer, position) {
        Ok(filled) => buffer.truncate(filled),
        Err(error) if is_media_error(&error) => {
            buffer.truncate(file.size_bytes()?.saturating_sub(position).min(bytes as u64) as usize);
            let mut done = 0;
            while done < buffer.len() {
                let at = position + done as u64;
                let end = buffer.len().min(done + (BLOCK_BYTES - at % BLOCK_BYTES) as usize);
                match file.read_at(&mut buffer[done..end], at) {
                    Ok(_) => {}
                    Err(error) if is_media_error(&error) => buffer[done..end].fill(0),
                    Err(error) => return Err(error),
                }
                done = end;
            }
        }
        Err(error) => return Err(error),
    }
    Ok(buffer)
}

/// Writes `bytes`, with zeros to the edge of a block that cannot be read. The kernel fails a write
/// to part of such a block, and a write to all of it lets the device replace it.
pub(crate) fn write_over_damage(
    file: &dyn DiskFile,
    bytes: &[u8],
    position: u64,
) -> io::Result<()> {
    let unreadable = |at: u64| {
        let probe = || file.read_at(&mut [0], at - at % BLOCK_BYTES);
        !at.is_multiple_of(BLOCK_BYTES) && probe().is_err_and(|error| is_media_error(&error))
    };
    let end = position + bytes.len() as u64;
    let before = if unreadable(position) { position % BLOCK_BYTES } else { 0 };
    let after = if unreadable(end) { BLOCK_BYTES - end % BLOCK_BYTES } else { 0 };
    if before + after == 0 {
        return file.write_at(bytes, position);
    }
    let zeros = |count: u64| vec![0; count as usize];
    file.write_at(&[&zeros(before), bytes, &zeros(after)].concat(), position - before)
}
