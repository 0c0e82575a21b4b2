//! Writes entries to their segments through one reused, aligned buffer.
//!
//! Invariant: large entries own whole blocks, so a direct write never shares one with the page
//! cache. Nothing is synced here.

use std::io;

use crate::disk::{BLOCK_BYTES, write_over_damage};
use crate::files::{Files, Handle, Part};
use crate::index;
use crate::options::Options;
use crate::segment::{HEADER_BYTES, Head, Place};
use crate::types::Entry;

const BLOCK: usize = BLOCK_BYTES as usize;

pub(crate) struct Staging {
    memory: Vec<u8>,
    /// Whether to give up the rest of an unreadable block, rather than fail.
    pub over_damage: bool,
}

/// Adjacent bytes on their way to one file.
struct Run<'a> {
    files: &'a Files,
    file: Handle,
    direct: bool,
    over_damage: bool,
    position: u64,
    buffer: &'a mut [u8],
    filled: usize,
}

impl Run<'_> {
    fn push(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let (now, later) = bytes.split_at(bytes.len().min(self.buffer.len() - self.filled));
            self.buffer[self.filled..][..now.len()].copy_from_slice(now);
            self.filled += now.len();
            bytes = later;
            if self.filled == self.buffer.len() {
                self.flush()?;
            }
        }
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        match &self.buffer[..self.filled] {
            [] => return Ok(()),
            bytes if self.direct => self.file.write_direct(bytes, self.position)?,
            bytes if self.over_damage => write_over_damage(&*self.file, bytes, self.position)?,
            bytes => self.file.write_at(bytes, self.position)?,
        }
        self.position += std::mem::take(&mut self.filled) as u64;
        self.files.advance();
        Ok(())
    }
}

impl Staging {
    pub fn new(options: &Options) -> Self {
        Self {
            memory: vec![0; (2 * options.frame_bytes()).next_multiple_of(BLOCK) + BLOCK],
            over_damage: false,
        }
    }

    /// Writes entries and their index points, neighbours together.
    pub fn write(
        &mut self,
        files: &Files,
        secret: u64,
        entries: &[(Place, Entry)],
    ) -> io::Result<()> {
        let is_large =
            |(place, entry): &(Place, Entry)| place.segment.shape.is_large(&Head::of(entry));
        let adjacent = |a: &(Place, Entry), b: &(Place, Entry)| {
            a.0.segment == b.0.segment
                && a.1.id.index.next() == b.1.id.index
                && is_large(a) == is_large(b)
        };
        let address = self.memory.as_ptr().addr();
        let (skip, bytes) = (address.next_multiple_of(BLOCK) - address, self.memory.len() - BLOCK);
        let mut header = Vec::with_capacity(HEADER_BYTES);
        for neighbours in entries.chunk_by(adjacent) {
            let (Place { segment, before }, first) = &neighbours[0];
            let mut run = Run {
                files,
                file: files.created(*segment, Part::Entries)?,
                direct: is_large(&neighbours[0]),
                over_damage: self.over_damage,
                position: segment.shape.start(*before, &Head::of(first)),
                buffer: &mut self.memory[skip..skip + bytes],
                filled: 0,
            };
            let mut points = Vec::new();
            for (Place { before, .. }, entry) in neighbours {
                let head = Head::of(entry);
                let start = segment.shape.start(*before, &head);
                let after = segment.shape.after(*before, start, &head);
                header.clear();
                segment.put_header(&mut header, secret, start, &head);
                run.push(&header)?;
                run.push(entry.body.bytes())?;
                let padding = after.position - (run.position + run.filled as u64);
                run.push(&[0; BLOCK][..padding as usize])?;
                points.extend(index::crossed(*segment, *before, after).map(|point| (point, after)));
            }
            run.flush()?;
            index::write(files, secret, *segment, &points)?;
        }
        Ok(())
    }
}
