//! Mends damaged entries with a peer's copies.
//!
//! Invariant: a repair writes only between intact entries, and only an entry whose id the log
//! has at that index. Damage is forgotten only once the mended bytes are synced.

use std::collections::BTreeSet;
use std::io;

use crate::disk::write_over_damage;
use crate::error::ReadError;
use crate::files::Part;
use crate::group::GroupLog;
use crate::segment::{HEADER_BYTES, Head, SegmentId};
use crate::types::{Entry, LogIndex};
use crate::walker::{Found, Walker};

/// What became of the copies offered for one segment.
#[derive(Default)]
struct Mending {
    /// How many of them are now right on disk, and how many of those had to be written.
    sound: usize,
    written: usize,
}

impl GroupLog {
    /// Takes consecutive copies from a peer, starting at [`damaged`](Self::damaged). Each one that
    /// the log holds in a bad state is rewritten in place and synced; the first whose id the log
    /// does not hold ends the repair. Afterwards `damaged` names the next entry if the damage runs
    /// on. Returns how many were rewritten. Blocks.
    ///
    /// Fails with `InvalidData` if a copy differs from the stored header or, where that is lost,
    /// does not fit its place. A failed write or sync fails the whole store.
    pub fn repair(&self, entries: &[Entry]) -> io::Result<usize> {
        self.shared.check()?;
        let floor = self.group.live.lock().state.extent().start;
        let mut rest =
            &entries[entries.iter().take_while(|entry| entry.id.index < floor).count()..];
        let mut written = 0;
        while !rest.is_empty() {
            let mending = self.repair_segment(rest)?;
            if mending.sound == 0 {
                break;
            }
            written += mending.written;
            rest = &rest[mending.sound..];
        }
        Ok(written)
    }

    fn repair_segment(&self, entries: &[Entry]) -> io::Result<Mending> {
        let first = entries[0].id.index;
        let live = self.group.live.lock();
        let Some(&segment) = live.state.segment_of(first) else { return Ok(Mending::default()) };
        let (floor, end) = (live.state.extent().start, live.written_end().min(segment.tip.index));
        let ours = |(entry, index): &(&Entry, u64)| {
            *index < end.0 && live.state.id_at(LogIndex(*index)) == Some(entry.id)
        };
        let entries = &entries[..entries.iter().zip(first.0..).take_while(ours).count()];
        drop(live);
        if entries.is_empty() {
            return Ok(Mending::default());
        }

        self.shared.files.close(segment.id);
        let mut walker = self.walk(self.group.live.lock(), segment, |at| at.index <= first)?;
        walker.note_from = Some(1);
        let mending = self.mend(&mut walker, floor, entries)?;
        if mending.sound == 0 {
            return Ok(mending);
        }
        // Even if nothing was written: an interrupted repair may have left good bytes unsynced.
        let files = &self.shared.files;
        let syncing = self.group.syncing.lock();
        let synced = files.sync_segment(segment.id);
        drop(syncing);
        let synced = synced.and_then(|()| files.sync_names(&BTreeSet::from([self.group.id])));
        synced.inspect_err(|error| self.shared.fail(error))?;
        self.mend_index(walker);

        // The next entry is checked first, so that the log never looks whole while it is not.
        let next = LogIndex(first.0 + mending.sound as u64);
        if let Err(ReadError::Io(error)) = self.verify(next, 0) {
            return Err(error);
        }
        let live = &mut *self.group.live.lock();
        live.damaged
            .retain(|at| !((first..next).contains(at) && live.state.holds(segment.id, *at)));
        Ok(mending)
    }

    fn mend(&self, walker: &mut Walker, floor: LogIndex, entries: &[Entry]) -> io::Result<Mending> {
        let segment = walker.segment;
        let mut mending = Mending::default();
        let mut ahead = walker.skip_to(entries[0].id.index)?;
        for entry in entries {
            let (head, index, cursor) = (Head::of(entry), entry.id.index, walker.cursor);
            let mismatch = || {
                let reason = format!("the copy of entry {} is not what was stored", entry.id);
                Err(io::Error::new(io::ErrorKind::InvalidData, reason))
            };
            let stored = ahead.filter(|found| found.head.id.index == index);
            let (found, intact) = match stored {
                Some(found) if found.head != head => return mismatch(),
                Some(found) => (found, walker.body(&found)?.is_some()),
                None if cursor.index.max(floor) < index => {
                    // Its place follows from an earlier entry, which must be mended first.
                    self.group.live.lock().mark_damaged(segment.id, cursor.index.max(floor));
                    break;
                }
                None => {
                    let start = segment.id.shape.start(cursor, &head);
                    let limit = ahead.map_or(segment.tip.position, |next| next.start);
                    if segment.id.shape.after(cursor, start, &head).position > limit {
                        return mismatch();
                    }
                    (Found { head, start }, false)
                }
            };
            if !intact {
                // If purged entries before it are lost too, it moves up into their room.
                let moved = stored.is_none() && cursor.index < index;
                let written = self.rewrite(segment.id, &found, entry, moved);
                if !written.inspect_err(|error| self.shared.fail(error))? {
                    break;
                }
                mending.written += 1;
            }
            mending.sound += 1;
            walker.pass(&found);
            if stored.is_some() && mending.sound < entries.len() {
                ahead = walker.peek()?;
            }
        }
        Ok(mending)
    }

    /// False if the entry has left the log.
    fn rewrite(
        &self,
        segment: SegmentId,
        at: &Found,
        entry: &Entry,
        moved: bool,
    ) -> io::Result<bool> {
        let files = &self.shared.files;
        let _writing = self.group.writing.lock();
        if !self.group.live.lock().state.holds(segment, entry.id.index) {
            return Ok(false);
        }
        if moved && let Some(index) = files.existing(segment, Part::Index)? {
            // Its points would lead past the entries that move.
            index.resize(0)?;
            files.sync(&*index)?;
        }
        let mut bytes = Vec::with_capacity(HEADER_BYTES + entry.body.bytes().len());
        segment.put_header(&mut bytes, self.shared.secret, at.start, &at.head);
        bytes.extend_from_slice(entry.body.bytes());
        let end = segment.shape.after(segment.origin(), at.start, &at.head).position;
        bytes.resize((end - at.start) as usize, 0);
        write_over_damage(&*files.created(segment, Part::Entries)?, &bytes, at.start)?;
        Ok(true)
    }
}
