//! Confluent's framing of a record, and the integers that Avro and Protobuf share.
//!
//! Invariant: a declared length is checked against the bytes at hand, and never allocated.

use crate::PayloadError;

const MAGIC: u8 = 0;

/// Splits a record into its schema's id and the body that [`crate::Schema::validate`] takes.
pub fn unframe(record: &[u8]) -> Result<(u32, &[u8]), PayloadError> {
    match *record {
        [MAGIC, a, b, c, d, ref body @ ..] => Ok((u32::from_be_bytes([a, b, c, d]), body)),
        [first, ..] if first != MAGIC => Err(PayloadError::new(format_args!(
            "no schema id: the first byte is {first:#04x}, not the magic byte 0; write the record \
             with a schema registry serializer"
        ))),
        _ => Err(PayloadError::new(format_args!(
            "no schema id: the magic byte and the id take 5 bytes, and there are {}",
            record.len()
        ))),
    }
}

/// The start of a record written with schema `id`.
pub(crate) fn header(id: u32) -> Vec<u8> {
    let mut record = vec![MAGIC];
    record.extend(id.to_be_bytes());
    record
}

pub(crate) fn put_zigzag(value: i64, out: &mut Vec<u8>) {
    prost::encoding::encode_varint(((value << 1) ^ (value >> 63)).cast_unsigned(), out);
}

/// The bytes not yet read.
pub(crate) struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    #[inline]
    pub fn varint(&mut self) -> Result<u64, PayloadError> {
        let mut value = 0;
        for (index, &byte) in self.0.iter().enumerate() {
            if index == 9 && byte > 1 {
                return Err(PayloadError::new("an integer is longer than 64 bits"));
            }
            value |= u64::from(byte & 0x7f) << (7 * index);
            if byte < 0x80 {
                self.0 = &self.0[index + 1..];
                return Ok(value);
            }
        }
        Err(PayloadError::new("the record ends early"))
    }

    #[inline]
    pub fn zigzag(&mut self) -> Result<i64, PayloadError> {
        self.varint().map(|raw| (raw >> 1).cast_signed() ^ -(raw & 1).cast_signed())
    }

    #[inline]
    pub fn take(&mut self, count: u64) -> Result<&'a [u8], PayloadError> {
        let split = usize::try_from(count).ok().and_then(|count| self.0.split_at_checked(count));
        let Some((taken, rest)) = split else {
            return Err(PayloadError::new(format_args!(
                "the record ends early: {count} bytes are due and {} are left",
                self.0.len()
            )));
        };
        self.0 = rest;
        Ok(taken)
    }

    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], PayloadError> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N as u64)?);
        Ok(bytes)
    }
}

#[inline]
pub(crate) fn utf8(bytes: &[u8]) -> Result<&str, PayloadError> {
    str::from_utf8(bytes).map_err(|_| PayloadError::new("a string is not UTF-8"))
}
