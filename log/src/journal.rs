//! The journal: a ring of block-aligned frames, shared by all groups.
//!
//! A frame is a header, its descriptors, a copy of the previous frame's, and its entries' bodies.
//! A seal is a frame with only the copy.
//!
//! Invariant: nothing is written after a frame until that frame has been synced. So any later
//! header proves that it was whole once.

use std::io;
use std::ops::Range;

use bytes::Bytes;

use crate::codec::{Magic, Wire, disclose, enclose, salt, wire_struct};
use crate::disk::{Access, BLOCK_BYTES, read_around_damage};
use crate::error::if_found;
use crate::files::{Files, Handle};
use crate::layout::{JOURNAL, draft};
use crate::record::Record;

const MAGIC: Magic = *b"\xa5FR\x01";
const HEADER_BYTES: usize = 48;

/// The length and checksum of one copy of a frame's descriptors.
#[derive(Clone, Copy, Debug, Default)]
struct Digest {
    bytes: u32,
    crc: u32,
}
wire_struct!(Digest { bytes, crc });

impl Digest {
    fn of(bytes: &[u8]) -> Self {
        Self { bytes: bytes.len() as u32, crc: crc32c::crc32c(bytes) }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Header {
    secret: u64,
    pub run: u64,
    /// A seal has the number that the next frame will have.
    pub number: u64,
    own: Digest,
    previous: Digest,
}
wire_struct!(Header { secret, run, number, own, previous });

impl Header {
    pub fn is_seal(&self) -> bool {
        self.own.bytes == 0
    }
}

/// What a frame says, apart from its bodies.
pub(crate) struct Descriptors {
    /// Where in the file its bodies start, one after another in the order of their records.
    pub bodies_at: u64,
    pub records: Vec<Record>,
}
wire_struct!(Descriptors { bodies_at, records });

/// The journal's writing end.
pub(crate) struct Journal {
    file: Handle,
    size_bytes: u64,
    secret: u64,
    run: u64,
    /// How many bytes this run has written. The next frame starts here, modulo the size.
    pub head: u64,
    /// The last frame's encoded descriptors.
    previous: Vec<u8>,
    /// Whether a seal has been written since the last sync.
    unsynced: bool,
    buffer: Vec<u8>,
}

impl Journal {
    /// Replaces the file with one whose every block is allocated, so that a sync of a frame
    /// changes no metadata.
    pub fn create(files: &Files, secret: u64, size_bytes: u64) -> io::Result<()> {
        let file = files.open(&draft(JOURNAL), Access::Create)?;
        file.resize(0)?;
        // Small writes keep the page cache's units small, and with them the cost of each sync.
        let zeros = vec![0; 64 << 10];
        for position in (0..size_bytes).step_by(zeros.len()) {
            file.write_at(&zeros[..zeros.len().min((size_bytes - position) as usize)], position)?;
        }
        // A journal always holds two headers, which tells an unused one from an erased one.
        for position in [0, size_bytes - BLOCK_BYTES] {
            let (mut mark, header) = (Vec::new(), Header { secret, ..Header::default() });
            enclose(&mut mark, MAGIC, salt(&[position]), &header, HEADER_BYTES);
            file.write_at(&mark, position)?;
        }
        files.sync(&*file)?;
        files.disk.rename(&draft(JOURNAL), JOURNAL)?;
        files.sync_dir("")
    }

    pub fn open(files: &Files, secret: u64, run: u64, size_bytes: u64) -> io::Result<Self> {
        let file = files.open(JOURNAL, Access::Write)?;
        let (previous, buffer) = Default::default();
        Ok(Self { file, size_bytes, secret, run, head: 0, previous, unsynced: false, buffer })
    }

    /// Moves to a new file. A checkpoint must have covered every frame.
    pub fn replace(&mut self, files: &Files) -> io::Result<()> {
        Self::create(files, self.secret, self.size_bytes)?;
        self.file = files.open(JOURNAL, Access::Write)?;
        Ok(())
    }

    /// The room that a frame of `frame_bytes` and its seal can take, both copies included.
    pub fn room_for(frame_bytes: usize) -> u64 {
        3 * (frame_bytes as u64 + 256) + 2 * BLOCK_BYTES
    }

    /// Writes and syncs a frame.
    pub fn commit(
        &mut self,
        files: &Files,
        number: u64,
        records: Vec<Record>,
        bodies: &[Bytes],
    ) -> io::Result<()> {
        let mut own = Vec::new();
        Descriptors { bodies_at: 0, records }.put(&mut own);
        let bodies_at = self.head + (HEADER_BYTES + own.len() + self.previous.len()) as u64;
        own[..8].copy_from_slice(&(bodies_at % self.size_bytes).to_le_bytes());
        self.write(files, number, &own, bodies)?;
        self.previous = own;
        self.unsynced = false;
        files.sync(&*self.file)
    }

    /// Writes, without a sync, the second copy of the last frame's descriptors.
    pub fn seal(&mut self, files: &Files, next_number: u64) -> io::Result<()> {
        self.unsynced = true;
        self.write(files, next_number, &[], &[])
    }

    pub fn sync_seal(&mut self, files: &Files) -> io::Result<()> {
        if std::mem::take(&mut self.unsynced) { files.sync(&*self.file) } else { Ok(()) }
    }

    fn write(
        &mut self,
        files: &Files,
        number: u64,
        own: &[u8],
        bodies: &[Bytes],
    ) -> io::Result<()> {
        let position = self.head % self.size_bytes;
        let header = Header {
            secret: self.secret,
            run: self.run,
            number,
            own: Digest::of(own),
            previous: Digest::of(&self.previous),
        };
        let out = &mut self.buffer;
        out.clear();
        enclose(out, MAGIC, salt(&[position]), &header, HEADER_BYTES);
        out.extend_from_slice(own);
        out.extend_from_slice(&self.previous);
        bodies.iter().for_each(|body| out.extend_from_slice(body));
        let padding = out.len().next_multiple_of(BLOCK_BYTES as usize) - out.len();
        out.extend_from_slice(&[0; BLOCK_BYTES as usize][..padding]);

        let (first, wrapped) = out.split_at(out.len().min((self.size_bytes - position) as usize));
        self.file.write_at(first, position)?;
        if !wrapped.is_empty() {
            self.file.write_at(wrapped, 0)?;
        }
        self.head += out.len() as u64;
        files.advance();
        Ok(())
    }
}

/// A journal read into memory.
pub(crate) struct Image {
    bytes: Bytes,
    /// The file's length, or `None` if it is missing.
    pub file_bytes: Option<u64>,
}

impl Image {
    /// What the file lacks of `size_bytes` reads as zeros.
    pub fn read(files: &Files, size_bytes: u64) -> io::Result<Self> {
        let (mut bytes, mut file_bytes) = (Vec::new(), None);
        if let Some(file) = if_found(files.open(JOURNAL, Access::Read))? {
            bytes = read_around_damage(&*file, 0, size_bytes as usize)?;
            file_bytes = Some(file.size_bytes()?);
        }
        bytes.resize(size_bytes as usize, 0);
        Ok(Self { bytes: bytes.into(), file_bytes })
    }

    /// Reads from the device only what lies between two values of the head. The rest is zeros.
    pub fn read_part(files: &Files, size_bytes: u64, part: Range<u64>) -> io::Result<Self> {
        let (mut bytes, mut file_bytes) = (vec![0; size_bytes as usize], None);
        if let Some(file) = if_found(files.open(JOURNAL, Access::Read))? {
            let mut head = part.start;
            while head < part.end {
                let position = head % size_bytes;
                let length = (part.end - head).min(size_bytes - position).min(1 << 20);
                file.uncache(position, length);
                let piece = read_around_damage(&*file, position, length as usize)?;
                bytes[position as usize..][..piece.len()].copy_from_slice(&piece);
                head += length;
            }
            file_bytes = Some(file.size_bytes()?);
        }
        Ok(Self { bytes: bytes.into(), file_bytes })
    }

    /// Every intact header of this store, of any run and lap, with its position.
    pub fn headers(&self, secret: u64) -> impl Iterator<Item = (u64, Header)> {
        let blocks = self.bytes.chunks_exact(BLOCK_BYTES as usize).zip(0u64..);
        blocks.filter(|(block, _)| block.starts_with(&MAGIC)).filter_map(move |(block, number)| {
            let position = number * BLOCK_BYTES;
            let header: Header = disclose(&block[..HEADER_BYTES], MAGIC, salt(&[position]))?;
            (header.secret == secret).then_some((position, header))
        })
    }

    /// Bytes of the ring, which may wrap around its end.
    pub fn slice(&self, position: u64, bytes: u32) -> Bytes {
        let size = self.bytes.len();
        let start = position.checked_rem(size as u64).unwrap_or(0) as usize;
        let end = start + size.min(bytes as usize);
        if end <= size {
            self.bytes.slice(start..end)
        } else {
            [&self.bytes[start..], &self.bytes[..end - size]].concat().into()
        }
    }

    fn descriptors(&self, position: u64, digest: Digest) -> Option<Descriptors> {
        let bytes = self.slice(position, digest.bytes);
        (crc32c::crc32c(&bytes) == digest.crc).then(|| Descriptors::get(&mut &bytes[..]))?
    }

    /// The descriptors of the frame at `position`.
    pub fn own(&self, position: u64, header: &Header) -> Option<Descriptors> {
        self.descriptors(position + HEADER_BYTES as u64, header.own)
    }

    /// Its copy of the previous frame's.
    pub fn previous(&self, position: u64, header: &Header) -> Option<Descriptors> {
        let skipped = HEADER_BYTES as u64 + u64::from(header.own.bytes);
        self.descriptors(position + skipped, header.previous)
    }
}
