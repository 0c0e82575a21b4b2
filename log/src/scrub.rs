//! Looks for damage in a running store.
//!
//! Invariant: what is checked is read from the device, not from a cache.

use std::io;
use std::sync::atomic::Ordering::SeqCst;

use crate::error::{OpenError, ReadError};
use crate::group::GroupLog;
use crate::journal::Image;
use crate::manifest::Manifest;
use crate::replay::{Frames, Verdict};
use crate::segment::HEADER_BYTES;
use crate::store::Store;
use crate::types::LogIndex;

/// How far a scrub got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Scrubbed {
    /// Where to go on, or `None` at the end of what is on disk.
    pub next: Option<LogIndex>,
    /// How much was checked.
    pub bytes: u64,
}

impl GroupLog {
    /// Checks about `max_bytes` of entries on disk, from `from` on and within one segment, and
    /// fails at the first damaged one. Entries that only the journal has are skipped. Rebuilds
    /// bad index points on the way, and drops bad checkpoint slots at the end. Blocks.
    pub fn scrub(&self, from: LogIndex, max_bytes: usize) -> Result<Scrubbed, ReadError> {
        let mut scrubbed = self.verify(from, max_bytes)?;
        if scrubbed.next.is_none() {
            scrubbed.bytes += self.scrub_slots()?;
        }
        Ok(scrubbed)
    }

    /// Checks at least one entry on disk, if there is one from `from` on.
    pub(crate) fn verify(&self, from: LogIndex, max_bytes: usize) -> Result<Scrubbed, ReadError> {
        let live = self.present()?;
        let (from, written_end) = (from.max(live.state.extent().start), live.written_end());
        let Some(&segment) = live.state.segment_of(from).filter(|_| from < written_end) else {
            return Ok(Scrubbed { next: None, bytes: 0 });
        };
        drop(live);
        // An open file would hide that its name has been deleted or replaced.
        self.shared.files.close(segment.id);
        let mut walker = self.walk(self.present()?, segment, |at| at.index <= from)?;
        walker.note_from = Some(1);
        walker.uncache(max_bytes as u64);
        let (mut index, mut bytes, mut intact) = (from, 0, true);
        while intact && index < written_end.min(segment.tip.index) && bytes <= max_bytes as u64 {
            match walker.take(index)? {
                Some(found) if walker.body(&found)?.is_some() => {
                    bytes += HEADER_BYTES as u64 + u64::from(found.head.body_bytes);
                    index = index.next();
                }
                _ => intact = false,
            }
        }
        self.mend_index(walker);
        if !intact {
            self.report(segment.id, index)?;
        }
        Ok(Scrubbed { next: (index < written_end).then_some(index), bytes })
    }
}

impl Store {
    /// Checks both manifests and the journal's live frames on disk, and asks for a checkpoint,
    /// which replaces them from memory, if any is damaged. Returns the bytes checked. Blocks.
    pub fn scrub_shared(&self) -> io::Result<u64> {
        let shared = &self.shared;
        let edition = shared.gauges.edition.load(SeqCst);
        let (mut damaged, manifest_bytes) = match Manifest::read(&shared.files) {
            Ok(copies) => {
                (copies.editions.iter().any(|found| *found < Some(edition)), copies.bytes)
            }
            Err(OpenError::Io(error)) => return Err(error),
            Err(_) => (true, 0),
        };

        let ledger = shared.ledger.lock();
        let (run, next_frame) = (ledger.manifest.run, ledger.manifest.next_frame);
        let used = shared.gauges.journal_tail.load(SeqCst)..ledger.journal.head;
        drop(ledger);
        let size_bytes = shared.options.journal_file_bytes;
        let image = Image::read_part(&shared.files, size_bytes, used.clone())?;
        let frames = Frames::new(&image, shared.secret, run);
        // Read after the image, as frames before this one may have been overwritten in it.
        let first_frame = shared.gauges.first_frame.load(SeqCst);
        let mut live = (first_frame..next_frame).map(|number| frames.get(number));
        damaged |= live.any(|frame| frame.verdict != Verdict::Whole || frame.degraded);
        let erased = first_frame < next_frame && frames.latest_run.is_none();
        let journal_lost = erased || image.file_bytes < Some(size_bytes);

        if damaged || journal_lost {
            tracing::warn!("the manifest or the journal is damaged; rewriting it from memory");
            shared.ask_checkpointer(|queue| {
                queue.checkpoint_wanted = true;
                queue.journal_lost |= journal_lost;
            });
            shared.wake_worker();
        }
        Ok(manifest_bytes + (used.end - used.start))
    }
}
