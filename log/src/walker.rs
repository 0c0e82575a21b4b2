//! Reads a segment from header to header.
//!
//! Invariant: only what passes its checksum is returned. Past a bad header the walk searches for
//! the next good one, so damage hides no entry but those that it touches.

use std::io;

use bytes::Bytes;

use crate::disk::{BLOCK_BYTES, read_around_damage};
use crate::files::{Files, Handle, Part};
use crate::index::{self, Point};
use crate::segment::{Cursor, ENTRY_MAGIC, HEADER_BYTES, Head, Place, Segment};
use crate::types::{Body, LogIndex};

const WINDOW_BYTES: usize = 64 << 10;
const PREFETCH_BYTES: u64 = 4 << 20;

/// An intact header.
#[derive(Clone, Copy)]
pub(crate) struct Found {
    pub head: Head,
    pub start: u64,
}

pub(crate) struct Walker {
    file: Option<Handle>,
    secret: u64,
    pub segment: Segment,
    /// The log's first index. Entries below it are not missed.
    floor: LogIndex,
    pub cursor: Cursor,
    window: Bytes,
    window_at: u64,
    /// Index points from this one on are noted as they are passed.
    pub note_from: Option<u64>,
    pub noted: Vec<Point>,
}

impl Walker {
    /// Starts at the last indexed cursor that `is_early` accepts.
    pub fn seek(
        files: &Files,
        secret: u64,
        segment: Segment,
        floor: LogIndex,
        is_early: impl Fn(&Cursor) -> bool,
    ) -> io::Result<Self> {
        let sought = index::seek(files, secret, &segment, is_early)?;
        Ok(Self {
            file: files.existing(segment.id, Part::Entries)?,
            secret,
            segment,
            floor,
            cursor: sought.cursor,
            window: Bytes::new(),
            window_at: 0,
            note_from: sought.bad_point,
            noted: Vec::new(),
        })
    }

    /// Makes the next `bytes` come from the device.
    pub fn uncache(&self, bytes: u64) {
        if let Some(file) = &self.file {
            file.uncache(self.cursor.position, bytes.min(self.segment.tip.position));
        }
    }

    /// Has the device start on what follows the cursor.
    pub fn prefetch(&self) {
        let left = self.segment.tip.position.saturating_sub(self.cursor.position);
        if let Some(file) = &self.file {
            file.prefetch(self.cursor.position, left.min(PREFETCH_BYTES));
        }
    }

    /// The bytes from `position` on: at least `min_bytes`, unless the segment or file ends.
    fn bytes_at(&mut self, position: u64, min_bytes: usize) -> io::Result<Bytes> {
        let skip = position.checked_sub(self.window_at).map(|skip| skip as usize);
        if let Some(skip) = skip.filter(|skip| skip + min_bytes <= self.window.len()) {
            return Ok(self.window.slice(skip..));
        }
        let Some(file) = &self.file else { return Ok(Bytes::new()) };
        let left = self.segment.tip.position.saturating_sub(position);
        let wanted = (min_bytes + BLOCK_BYTES as usize + HEADER_BYTES).max(WINDOW_BYTES);
        self.window =
            read_around_damage(&**file, position, left.min(wanted as u64) as usize)?.into();
        self.window_at = position;
        Ok(self.window.clone())
    }

    /// The next intact header, which is a later entry's if the cursor's own is bad.
    pub fn peek(&mut self) -> io::Result<Option<Found>> {
        let (id, secret, wanted) = (self.segment.id, self.secret, self.cursor.index);
        let check = |bytes: &[u8], start| {
            let head = id.get_header(bytes, secret, start)?;
            (head.id.index >= wanted).then_some(Found { head, start })
        };
        let mut position = self.cursor.position;
        if let Some(found) = check(&self.bytes_at(position, HEADER_BYTES)?, position) {
            return Ok(Some(found));
        }
        let aligned = position.next_multiple_of(BLOCK_BYTES);
        let large = check(&self.bytes_at(aligned, HEADER_BYTES)?, aligned);
        if let Some(found) = large.filter(|found| found.head.id.index == wanted) {
            return Ok(Some(found));
        }
        loop {
            let bytes = self.bytes_at(position, HEADER_BYTES)?;
            let Some(last) = bytes.len().checked_sub(HEADER_BYTES) else { return Ok(None) };
            let bytes = &bytes[..];
            let mut candidates = (0..=last).filter(|at| bytes[*at] == ENTRY_MAGIC[0]);
            if let Some(found) = candidates.find_map(|at| check(&bytes[at..], position + at as u64))
            {
                return Ok(Some(found));
            }
            position += last as u64 + 1;
        }
    }

    /// Moves the cursor past an entry.
    pub fn pass(&mut self, found: &Found) {
        let index = found.head.id.index;
        if index > self.cursor.index.max(self.floor) {
            // The skipped entries' offsets and times are missing from the cursor's bounds.
            self.note_from = None;
        }
        let after = self.segment.id.shape.after(self.cursor, found.start, &found.head);
        if let Some(from) = self.note_from {
            let points = index::crossed(self.segment.id, self.cursor, after);
            self.noted.extend(points.filter(|point| *point >= from).map(|point| (point, after)));
        }
        self.cursor = after;
    }

    /// Passes everything before `index`, and returns the first intact header from there on.
    pub fn skip_to(&mut self, index: LogIndex) -> io::Result<Option<Found>> {
        loop {
            match self.peek()? {
                Some(found) if found.head.id.index < index => self.pass(&found),
                other => return Ok(other),
            }
        }
    }

    /// Passes the entry at `index`, and returns its header if that is intact.
    pub fn take(&mut self, index: LogIndex) -> io::Result<Option<Found>> {
        let found = self.skip_to(index)?.filter(|found| found.head.id.index == index);
        Ok(found.inspect(|found| self.pass(found)))
    }

    pub fn body(&mut self, found: &Found) -> io::Result<Option<Body>> {
        let length = found.head.body_bytes as usize;
        let bytes = self.bytes_at(found.start + HEADER_BYTES as u64, length)?;
        if bytes.len() < length {
            return Ok(None);
        }
        Ok(Body::checked(bytes.slice(..length), found.head.body_crc))
    }
}

/// The body of an entry whose place is known, if it is intact there.
pub(crate) fn read_placed(
    file: Option<Handle>,
    secret: u64,
    place: Place,
    head: &Head,
) -> io::Result<Option<Body>> {
    let Some(file) = file else { return Ok(None) };
    let start = place.segment.shape.start(place.before, head);
    let bytes = read_around_damage(&*file, start, HEADER_BYTES + head.body_bytes as usize)?;
    if place.segment.get_header(&bytes, secret, start) != Some(*head) {
        return Ok(None);
    }
    Ok(Body::checked(Bytes::from(bytes).slice(HEADER_BYTES..), head.body_crc))
}
