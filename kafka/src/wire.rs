//! The primitive types, in their classic and compact ("flexible") encodings.
//!
//! Invariant: a length or count is compared with the bytes left, and a count with the
//! message's allowance of elements, before anything is allocated for it.

use bytes::{Buf, BufMut, Bytes, BytesMut, TryGetError};

/// Kafka's limit, in both encodings.
const MAX_STRING_BYTES: usize = i16::MAX as usize;
/// One byte on the wire can stand for a large element, so an array grows as it is decoded.
const MAX_RESERVED_ELEMENTS: usize = 64;
/// After a string this long, which no topic has for a name, elements count more than once.
const NAME_BYTES: usize = 256;
/// A byte string of this size joins a frame without being copied.
const SHARED_BYTES: usize = 16 << 10;

/// Why bytes are not a message.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DecodeError {
    /// The frame's size is negative, too small for a header, or above the limit.
    #[error("a frame of {0} bytes is outside the limits")]
    FrameSize(i32),
    /// The request, or this version of it, is not served.
    #[error("version {version} of request {key} is not supported")]
    Unsupported {
        /// The request's key.
        key: i16,
        /// The version that was sent.
        version: i16,
        /// What an answer must carry.
        correlation_id: i32,
    },
    /// A field, length or count reaches past the end of the frame.
    #[error("the message is cut short")]
    Truncated,
    /// The arrays have more elements in all than a request may.
    #[error("the message has too many elements")]
    TooManyElements,
    /// A field that breaks the format.
    #[error("the message is malformed: {0}")]
    Malformed(&'static str),
}

impl From<TryGetError> for DecodeError {
    fn from(_: TryGetError) -> Self {
        Self::Truncated
    }
}

/// A topic's id. Zero means none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Uuid(pub u128);

/// How wide a length is in the classic encoding.
#[derive(Clone, Copy)]
pub enum Width {
    Short,
    Long,
}

pub struct Reader {
    pub(crate) rest: Bytes,
    pub(crate) version: i16,
    pub(crate) is_flexible: bool,
    elements_left: usize,
    last_string_bytes: usize,
}

impl Reader {
    /// Starts a frame, in the classic encoding.
    pub(crate) fn new(rest: Bytes, max_elements: usize) -> Self {
        Self {
            rest,
            version: 0,
            is_flexible: false,
            elements_left: max_elements,
            last_string_bytes: 0,
        }
    }

    fn varint(&mut self) -> Result<usize, DecodeError> {
        let mut value = 0_u64;
        for shift in (0..35).step_by(7) {
            let byte = self.rest.try_get_u8()?;
            value |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 && value <= u32::MAX.into() {
                return Ok(value as usize);
            }
        }
        Err(DecodeError::Malformed("a varint is too long"))
    }

    /// A length or count that the bytes left can hold. `None` is null.
    fn length(&mut self, width: Width) -> Result<Option<usize>, DecodeError> {
        let length = match width {
            _ if self.is_flexible => self.varint()?.checked_sub(1),
            Width::Short => usize::try_from(self.rest.try_get_i16()?).ok(),
            Width::Long => usize::try_from(self.rest.try_get_i32()?).ok(),
        };
        match length {
            Some(length) if length > self.rest.len() => Err(DecodeError::Truncated),
            length => Ok(length),
        }
    }

    fn spend(&mut self, elements: usize) -> Result<(), DecodeError> {
        let left = self.elements_left.checked_sub(elements);
        self.elements_left = left.ok_or(DecodeError::TooManyElements)?;
        Ok(())
    }

    /// Skips the tagged fields that end a structure.
    pub(crate) fn end_struct(&mut self) -> Result<(), DecodeError> {
        self.end_struct_with(|_, _| Ok(()))
    }

    /// Shows `read` each tagged field that ends a structure, and skips what it leaves.
    pub(crate) fn end_struct_with(
        &mut self,
        mut read: impl FnMut(usize, &mut Self) -> Result<(), DecodeError>,
    ) -> Result<(), DecodeError> {
        let count = if self.is_flexible { self.varint()? } else { 0 };
        self.spend(count)?;
        for _ in 0..count {
            let (tag, length) = (self.varint()?, self.varint()?);
            if length > self.rest.len() {
                return Err(DecodeError::Truncated);
            }
            let after = self.rest.split_off(length);
            read(tag, self)?;
            self.rest = after;
        }
        Ok(())
    }
}

/// An encoded message with its size in front, in pieces that share large payloads.
#[derive(Clone, Debug)]
pub struct Frame(Vec<Bytes>);

impl Frame {
    /// The pieces, to be sent in order.
    pub fn chunks(&self) -> &[Bytes] {
        &self.0
    }

    /// The frame in one piece.
    pub fn into_bytes(self) -> Bytes {
        self.0.concat().into()
    }
}

pub struct Writer {
    /// What came before `tail`: our own bytes, each followed by a shared payload.
    parts: Vec<(BytesMut, Bytes)>,
    tail: BytesMut,
    pub(crate) version: i16,
    pub(crate) is_flexible: bool,
}

impl Writer {
    /// Starts a frame, in the classic encoding.
    pub(crate) fn new(version: i16) -> Self {
        let mut tail = BytesMut::with_capacity(256);
        tail.put_i32(0);
        Self { parts: Vec::new(), tail, version, is_flexible: false }
    }

    pub(crate) fn finish(mut self) -> Frame {
        self.parts.push((self.tail, Bytes::new()));
        let total: usize = self.parts.iter().map(|(own, shared)| own.len() + shared.len()).sum();
        let size = i32::try_from(total - 4).unwrap_or(i32::MAX);
        self.parts[0].0[..4].copy_from_slice(&size.to_be_bytes());
        let chunks = self.parts.into_iter().flat_map(|(own, shared)| [own.freeze(), shared]);
        Frame(chunks.filter(|chunk| !chunk.is_empty()).collect())
    }

    fn varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.tail.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.tail.put_u8(value as u8);
    }

    fn length(&mut self, width: Width, length: Option<usize>) {
        match width {
            _ if self.is_flexible => self.varint(length.map_or(0, |length| length + 1)),
            Width::Short => self.tail.put_i16(length.map_or(-1, |length| length as i16)),
            Width::Long => self.tail.put_i32(length.map_or(-1, |length| length as i32)),
        }
    }

    /// Ends a structure, with no tagged fields.
    pub(crate) fn end_struct(&mut self) {
        self.end_struct_with(Vec::new());
    }

    /// Ends a structure with these tags and values, if the encoding has tagged fields.
    pub(crate) fn end_struct_with(&mut self, tagged: Vec<(usize, Bytes)>) {
        if self.is_flexible {
            self.varint(tagged.len());
            for (tag, value) in tagged {
                self.varint(tag);
                self.varint(value.len());
                self.tail.put_slice(&value);
            }
        }
    }

    /// `value`, encoded as it would be here.
    pub(crate) fn apart(&self, value: &impl Wire) -> Bytes {
        let mut writer = Self { is_flexible: self.is_flexible, ..Self::new(self.version) };
        value.encode(&mut writer);
        writer.finish().into_bytes().slice(size_of::<i32>()..)
    }
}

/// A value with an encoding.
pub trait Wire: Sized {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError>;
    fn encode(&self, writer: &mut Writer);
}

macro_rules! integers {
    ($($int:ty: $get:ident $put:ident),*) => {$(
        impl Wire for $int {
            fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
                Ok(reader.rest.$get()?)
            }

            fn encode(&self, writer: &mut Writer) {
                writer.tail.$put(*self);
            }
        }
    )*};
}
integers!(
    i8: try_get_i8 put_i8,
    i16: try_get_i16 put_i16,
    i32: try_get_i32 put_i32,
    i64: try_get_i64 put_i64
);

impl Wire for bool {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        Ok(i8::decode(reader)? != 0)
    }

    fn encode(&self, writer: &mut Writer) {
        i8::from(*self).encode(writer);
    }
}

impl Wire for Uuid {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        Ok(Self(reader.rest.try_get_u128()?))
    }

    fn encode(&self, writer: &mut Writer) {
        writer.tail.put_u128(self.0);
    }
}

/// A value that begins with its length, and so has a null.
pub trait Prefixed: Sized {
    const WIDTH: Width;
    /// `length` is no more than the bytes left.
    fn decode_body(reader: &mut Reader, length: usize) -> Result<Self, DecodeError>;
    fn encode_prefixed(&self, writer: &mut Writer);
}

impl<T: Prefixed> Wire for T {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        Option::decode(reader)?.ok_or(DecodeError::Malformed("a required field is null"))
    }

    fn encode(&self, writer: &mut Writer) {
        self.encode_prefixed(writer);
    }
}

impl<T: Prefixed> Wire for Option<T> {
    fn decode(reader: &mut Reader) -> Result<Self, DecodeError> {
        reader.length(T::WIDTH)?.map(|length| T::decode_body(reader, length)).transpose()
    }

    fn encode(&self, writer: &mut Writer) {
        match self {
            Some(value) => value.encode_prefixed(writer),
            None => writer.length(T::WIDTH, None),
        }
    }
}

impl Prefixed for String {
    const WIDTH: Width = Width::Short;

    fn decode_body(reader: &mut Reader, length: usize) -> Result<Self, DecodeError> {
        if length > MAX_STRING_BYTES {
            return Err(DecodeError::Malformed("a string is too long"));
        }
        let text = str::from_utf8(&reader.rest[..length]).map(str::to_owned);
        reader.rest.advance(length);
        reader.last_string_bytes = length;
        text.map_err(|_| DecodeError::Malformed("a string is not UTF-8"))
    }

    /// A string that the format cannot hold is cut short.
    fn encode_prefixed(&self, writer: &mut Writer) {
        let length = self.floor_char_boundary(MAX_STRING_BYTES);
        writer.length(Self::WIDTH, Some(length));
        writer.tail.put_slice(&self.as_bytes()[..length]);
    }
}

impl Prefixed for Bytes {
    const WIDTH: Width = Width::Long;

    fn decode_body(reader: &mut Reader, length: usize) -> Result<Self, DecodeError> {
        Ok(reader.rest.split_to(length))
    }

    fn encode_prefixed(&self, writer: &mut Writer) {
        writer.length(Self::WIDTH, Some(self.len()));
        match self.len() < SHARED_BYTES {
            true => writer.tail.put_slice(self),
            false => writer.parts.push((writer.tail.split(), self.clone())),
        }
    }
}

impl<T: Wire> Prefixed for Vec<T> {
    const WIDTH: Width = Width::Long;

    fn decode_body(reader: &mut Reader, count: usize) -> Result<Self, DecodeError> {
        // A server repeats a topic's name for each of its partitions.
        reader.spend(count.saturating_mul(1 + reader.last_string_bytes / NAME_BYTES))?;
        let mut elements = Self::with_capacity(count.min(MAX_RESERVED_ELEMENTS));
        for _ in 0..count {
            elements.push(T::decode(reader)?);
        }
        Ok(elements)
    }

    fn encode_prefixed(&self, writer: &mut Writer) {
        writer.length(Self::WIDTH, Some(self.len()));
        self.iter().for_each(|element| element.encode(writer));
    }
}
