//! The encoding of every stored structure: little-endian fields in declaration order.
//!
//! Invariant: decoding never panics, and allocates no more than its input justifies.

use std::collections::BTreeMap;

use asof_proto::{GroupId, NodeId, Offset, TopicId};
use bytes::Bytes;

use crate::types::{LogId, LogIndex, RecordSpan, Term, Vote};

pub(crate) trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn get(input: &mut &[u8]) -> Option<Self>;
}

/// Implements [`Wire`] for a struct from the list of its fields.
macro_rules! wire_struct {
    ($name:ident { $($field:tt),* }) => {
        impl $crate::codec::Wire for $name {
            fn put(&self, out: &mut Vec<u8>) {
                $($crate::codec::Wire::put(&self.$field, out);)*
            }
            fn get(input: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: $crate::codec::Wire::get(input)?),* })
            }
        }
    };
}
pub(crate) use wire_struct;

macro_rules! wire_number {
    ($($number:ty),*) => {$(
        impl Wire for $number {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(&self.to_le_bytes());
            }
            fn get(input: &mut &[u8]) -> Option<Self> {
                let (bytes, rest) = input.split_first_chunk()?;
                *input = rest;
                Some(Self::from_le_bytes(*bytes))
            }
        }
    )*};
}
wire_number!(u8, u32, u64, i64);

wire_struct!(Term { 0 });
wire_struct!(LogIndex { 0 });
wire_struct!(Offset { 0 });
wire_struct!(NodeId { 0 });
wire_struct!(TopicId { 0 });
wire_struct!(GroupId { topic, partition });
wire_struct!(LogId { term, index });
wire_struct!(Vote { term, node, incarnation, committed });
wire_struct!(RecordSpan { first, end, max_timestamp });

impl Wire for bool {
    fn put(&self, out: &mut Vec<u8>) {
        out.push(u8::from(*self));
    }
    fn get(input: &mut &[u8]) -> Option<Self> {
        u8::get(input).filter(|byte| *byte <= 1).map(|byte| byte == 1)
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        if let Some(value) = self {
            value.put(out);
        }
    }
    fn get(input: &mut &[u8]) -> Option<Self> {
        Some(if bool::get(input)? { Some(T::get(input)?) } else { None })
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }
    fn get(input: &mut &[u8]) -> Option<Self> {
        Some((A::get(input)?, B::get(input)?))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        self.iter().for_each(|item| item.put(out));
    }
    fn get(input: &mut &[u8]) -> Option<Self> {
        (0..u32::get(input)?).map(|_| T::get(input)).collect()
    }
}

impl<K: Wire + Ord, V: Wire> Wire for BTreeMap<K, V> {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u32).put(out);
        for (key, value) in self {
            key.put(out);
            value.put(out);
        }
    }
    fn get(input: &mut &[u8]) -> Option<Self> {
        (0..u32::get(input)?).map(|_| Wire::get(input)).collect()
    }
}

impl Wire for Bytes {
    fn put(&self, out: &mut Vec<u8>) {
        (self.len() as u64).put(out);
        out.extend_from_slice(self);
    }
    fn get(input: &mut &[u8]) -> Option<Self> {
        let length = usize::try_from(u64::get(input)?).ok()?;
        input.split_off(..length).map(Self::copy_from_slice)
    }
}

/// Four bytes that open a structure. The last is its own version, which stays when another
/// structure changes.
pub(crate) type Magic = [u8; 4];

/// Folds where a structure belongs into the start value of its checksum, so that it fails
/// anywhere else.
pub(crate) fn salt(parts: &[u64]) -> u32 {
    parts.iter().fold(0, |crc, part| crc32c::crc32c_append(crc, &part.to_le_bytes()))
}

/// Appends `magic`, a salted crc32c, and `value` padded with zeros to `min_bytes` in all.
pub(crate) fn enclose(
    out: &mut Vec<u8>,
    magic: Magic,
    salt: u32,
    value: &impl Wire,
    min_bytes: usize,
) {
    let start = out.len();
    out.extend_from_slice(&magic);
    0u32.put(out);
    value.put(out);
    out.resize(out.len().max(start + min_bytes), 0);
    let crc = crc32c::crc32c_append(salt, &out[start + 8..]);
    out[start + 4..start + 8].copy_from_slice(&crc.to_le_bytes());
}

/// The reverse of [`enclose`], given exactly the bytes that it wrote.
pub(crate) fn disclose<T: Wire>(bytes: &[u8], magic: Magic, salt: u32) -> Option<T> {
    let mut rest = bytes.strip_prefix(&magic)?;
    let crc = u32::get(&mut rest)?;
    (crc == crc32c::crc32c_append(salt, rest)).then(|| T::get(&mut rest))?
}
