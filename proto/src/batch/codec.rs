//! Compression, framed as Kafka frames it.
//!
//! Invariant: inflating never yields more than `MAX_INFLATED_BYTES`, whatever
//! the input claims about itself.

use std::{
    cell::RefCell,
    fmt,
    io::{self, Read, Write},
};

use bytes::Bytes;
use flate2::{Compress, FlushCompress, Status, bufread::GzDecoder};
use lz4_flex::frame::{BlockMode, BlockSize, FrameDecoder, FrameEncoder, FrameInfo};

use super::BatchError;
use crate::limits::MAX_INFLATED_BYTES;

/// The magic of snappy-java's stream format, then its version and oldest compatible version.
const XERIAL_HEADER: &[u8; 16] = b"\x82SNAPPY\0\0\0\0\x01\0\0\0\x01";
const XERIAL_MAGIC_BYTES: usize = 8;
const XERIAL_BLOCK_BYTES: usize = 32 << 10;
/// Snappy's densest element is a copy: 3 bytes that stand for 64.
const SNAPPY_MAX_RATIO: usize = 22;

const GZIP_WINDOW_BITS: u8 = 15;
const GZIP_FIRST_GUESS_BYTES: usize = 4 << 10;

const LZ4_MAGIC: [u8; 4] = [0x04, 0x22, 0x4d, 0x18];
const LZ4_INDEPENDENT_BLOCKS_BIT: u8 = 1 << 5;

/// How a batch's records are compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Compression {
    /// Not at all.
    #[default]
    None = 0,
    /// With gzip.
    Gzip = 1,
    /// With Snappy.
    Snappy = 2,
    /// With LZ4.
    Lz4 = 3,
    /// With Zstandard.
    Zstd = 4,
}

impl Compression {
    /// Every codec.
    #[doc(hidden)]
    pub const ALL: [Self; 5] = [Self::None, Self::Gzip, Self::Snappy, Self::Lz4, Self::Zstd];

    /// The name that Kafka's `compression.type` uses.
    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Gzip => "gzip",
            Self::Snappy => "snappy",
            Self::Lz4 => "lz4",
            Self::Zstd => "zstd",
        }
    }

    pub(super) fn from_bits(bits: u8) -> Result<Self, BatchError> {
        Self::ALL.get(usize::from(bits)).copied().ok_or(BatchError::UnknownCodec(bits))
    }

    /// Compresses all of `buffer` but its first `kept_bytes`. `None` if there is nothing to do.
    pub(super) fn deflate(
        self,
        buffer: &[u8],
        kept_bytes: usize,
    ) -> Result<Option<Vec<u8>>, BatchError> {
        let deflate = match self {
            Self::None => return Ok(None),
            Self::Gzip => deflate_gzip,
            Self::Snappy => deflate_snappy,
            Self::Lz4 => deflate_lz4,
            Self::Zstd => deflate_zstd,
        };
        let (kept, plain) = buffer.split_at(kept_bytes);
        let mut out = kept.to_vec();
        deflate(plain, &mut out).map_err(|error| self.error(error))?;
        Ok(Some(out))
    }

    pub(super) fn inflate(self, data: Bytes) -> Result<Bytes, BatchError> {
        let mut plain = Vec::new();
        let outcome = match self {
            Self::None => return Ok(data),
            Self::Gzip => inflate_gzip(data, &mut plain),
            Self::Snappy => inflate_snappy(&data, &mut plain),
            Self::Lz4 => inflate_lz4(&data, &mut plain),
            Self::Zstd => inflate_zstd(&data, &mut plain),
        };
        outcome.map_err(|error| self.error(error))?;
        Ok(plain.into())
    }

    fn error(self, error: io::Error) -> BatchError {
        match error.kind() {
            io::ErrorKind::FileTooLarge => BatchError::TooLarge { limit_bytes: MAX_INFLATED_BYTES },
            _ => BatchError::Codec { codec: self, message: error.to_string() },
        }
    }
}

impl fmt::Display for Compression {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// Appends all that `decoder` gives, unless that takes `plain` past the limit.
fn read_bounded(decoder: impl Read, plain: &mut Vec<u8>) -> io::Result<()> {
    let room_bytes = MAX_INFLATED_BYTES.saturating_sub(plain.len());
    decoder.take(room_bytes as u64 + 1).read_to_end(plain)?;
    check_size(plain.len())
}

fn check_size(plain_bytes: usize) -> io::Result<()> {
    if plain_bytes > MAX_INFLATED_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
}

thread_local! {
    // Kept, since making either takes longer than its work on a small batch.
    static GZIP_ENCODER: RefCell<Compress> =
        RefCell::new(Compress::new_gzip(flate2::Compression::default(), GZIP_WINDOW_BITS));
    static GZIP_DECODER: RefCell<GzDecoder<io::Cursor<Bytes>>> =
        RefCell::new(GzDecoder::new(io::Cursor::default()));
}

fn deflate_gzip(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    GZIP_ENCODER.with_borrow_mut(|encoder| {
        encoder.reset();
        loop {
            let rest = &plain[encoder.total_in() as usize..];
            out.reserve(rest.len() / 2 + 64);
            if encoder.compress_vec(rest, out, FlushCompress::Finish)? == Status::StreamEnd {
                return Ok(());
            }
        }
    })
}

/// Takes one member or several, as Java does.
fn inflate_gzip(mut data: Bytes, plain: &mut Vec<u8>) -> io::Result<()> {
    plain.reserve(GZIP_FIRST_GUESS_BYTES);
    GZIP_DECODER.with_borrow_mut(|decoder| {
        loop {
            decoder.reset(io::Cursor::new(data));
            let outcome = read_bounded(&mut *decoder, plain);
            let input = std::mem::take(decoder.get_mut());
            outcome?;
            data = input.get_ref().slice(input.position() as usize..);
            if data.is_empty() {
                return Ok(());
            }
        }
    })
}

fn deflate_zstd(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    out.extend_from_slice(&zstd::bulk::compress(plain, zstd::DEFAULT_COMPRESSION_LEVEL)?);
    Ok(())
}

fn inflate_zstd(data: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    read_bounded(zstd::Decoder::with_buffer(data)?, plain)
}

fn deflate_lz4(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let frame = FrameInfo::new().block_mode(BlockMode::Independent).block_size(BlockSize::Max64KB);
    let mut encoder = FrameEncoder::with_frame_info(frame, out);
    encoder.write_all(plain)?;
    encoder.finish()?;
    Ok(())
}

/// Takes only what Kafka's Java client can read: one frame of independent blocks.
fn inflate_lz4(data: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    let Some([flags, ..]) = data.strip_prefix(&LZ4_MAGIC) else {
        return Err(io::Error::other("not an LZ4 frame"));
    };
    if flags & LZ4_INDEPENDENT_BLOCKS_BIT == 0 {
        return Err(io::Error::other("linked blocks are not supported"));
    }
    let mut input = Whole(data);
    read_bounded(FrameDecoder::new(&mut input), plain)?;
    if input.0.is_empty() { Ok(()) } else { Err(io::Error::other("bytes follow the frame")) }
}

/// Input whose end is an error. The LZ4 decoder takes a plain end of input for a frame's end mark.
struct Whole<'a>(&'a [u8]);

impl Read for Whole<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.0.is_empty() {
            return Err(io::Error::other("the frame is cut short"));
        }
        self.0.read(buffer)
    }
}

fn deflate_snappy(plain: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    let mut encoder = snap::raw::Encoder::new();
    let mut block = vec![0; snap::raw::max_compress_len(plain.len().min(XERIAL_BLOCK_BYTES))];
    out.extend_from_slice(XERIAL_HEADER);
    for chunk in plain.chunks(XERIAL_BLOCK_BYTES) {
        let block_bytes = encoder.compress(chunk, &mut block)?;
        out.extend_from_slice(&(block_bytes as u32).to_be_bytes());
        out.extend_from_slice(&block[..block_bytes]);
    }
    Ok(())
}

/// Takes one raw block, as librdkafka writes, or snappy-java's stream of blocks.
fn inflate_snappy(data: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    if !data.starts_with(&XERIAL_HEADER[..XERIAL_MAGIC_BYTES]) {
        return inflate_snappy_block(data, plain);
    }
    let cut_short = || io::Error::other("a block is cut short");
    let mut rest = data.get(XERIAL_HEADER.len()..).ok_or_else(cut_short)?;
    while !rest.is_empty() {
        let (length, after) = rest.split_first_chunk().ok_or_else(cut_short)?;
        rest = after;
        let block = rest.split_off(..u32::from_be_bytes(*length) as usize).ok_or_else(cut_short)?;
        inflate_snappy_block(block, plain)?;
    }
    Ok(())
}

fn inflate_snappy_block(block: &[u8], plain: &mut Vec<u8>) -> io::Result<()> {
    let start = plain.len();
    let claimed_bytes = snap::raw::decompress_len(block)?;
    if claimed_bytes / SNAPPY_MAX_RATIO > block.len() {
        return Err(io::Error::other("a block claims more than it can hold"));
    }
    check_size(start.saturating_add(claimed_bytes))?;
    plain.resize(start + claimed_bytes, 0);
    snap::raw::Decoder::new().decompress(block, &mut plain[start..])?;
    Ok(())
}
