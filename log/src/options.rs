//! Sizes and bounds.
//!
//! Invariant: after [`Options::clamped`], any one change fits in a frame, and a frame with its
//! seal fits in an empty journal.

use crate::disk::BLOCK_BYTES;

/// How a [`Store`](crate::Store) lays out and caches its data. Any value may change between runs;
/// one that is out of range is moved to the nearest that works.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// A segment takes no more entries once it is this long.
    pub segment_bytes: u64,
    /// The journal's size. A checkpoint starts when half is used, and writes wait when all is.
    pub journal_file_bytes: u64,
    /// Bodies this long or longer bypass the journal and are written once, to their segment.
    pub direct_threshold_bytes: usize,
    /// Memory for recent entries that are also in their segments, over all groups. Beyond a
    /// quarter of it, only what waits to be committed is kept. Entries that are only in the journal
    /// stay in memory besides.
    pub cache_bytes: usize,
    /// How many segment and index files stay open, over all groups.
    pub max_open_files: usize,
    /// How many bytes of a segment lie between two points of its index.
    pub index_stride_bytes: u32,
    /// A checkpoint or recovery with this many groups to sync syncs the whole file system instead,
    /// where that is safe. It then also waits for other programs' unsynced data.
    pub sync_all_from_groups: usize,
    /// Salts a new data directory's checksums, so that no user can forge a header. It must be
    /// unpredictable in production.
    pub seed: u64,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            segment_bytes: 128 << 20,
            journal_file_bytes: 48 << 20,
            direct_threshold_bytes: 128 << 10,
            cache_bytes: 64 << 20,
            max_open_files: 192,
            index_stride_bytes: 32 << 10,
            sync_all_from_groups: 512,
            seed: rand::random(),
        }
    }
}

impl Options {
    /// Sizes that a short test outgrows, and a fixed seed.
    pub fn tiny() -> Self {
        Self {
            segment_bytes: 32 << 10,
            journal_file_bytes: 512 << 10,
            direct_threshold_bytes: 4 << 10,
            cache_bytes: 16 << 10,
            max_open_files: 8,
            index_stride_bytes: 1 << 10,
            sync_all_from_groups: 3,
            seed: 0x5eed,
        }
    }

    pub(crate) fn clamped(mut self) -> Self {
        self.journal_file_bytes =
            self.journal_file_bytes.clamp(64 << 10, 1 << 30).next_multiple_of(BLOCK_BYTES);
        self.direct_threshold_bytes = self.direct_threshold_bytes.clamp(1, self.frame_bytes());
        self.max_open_files = self.max_open_files.max(1);
        self.index_stride_bytes = self.index_stride_bytes.max(256);
        self
    }

    /// How many bytes of descriptors and bodies one frame takes.
    pub(crate) fn frame_bytes(&self) -> usize {
        (self.journal_file_bytes / 8).min(2 << 20) as usize
    }

    /// The longest node state or first entry. Both travel inside descriptors.
    pub(crate) fn inline_bytes(&self) -> usize {
        self.frame_bytes().min(64 << 10)
    }
}
