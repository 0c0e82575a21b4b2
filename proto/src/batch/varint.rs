//! Zigzag varints. Invariant: `len(n)` is the number of bytes that `put` writes for `n`.

use super::BatchError;

fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

pub fn len(number: i64) -> usize {
    (zigzag(number) | 1).ilog2() as usize / 7 + 1
}

pub fn put(out: &mut Vec<u8>, number: i64) {
    let mut rest = zigzag(number);
    while rest >= 0x80 {
        out.push(rest as u8 | 0x80);
        rest >>= 7;
    }
    out.push(rest as u8);
}

/// Takes a number of 64 bits from the front of `bytes`.
pub fn take_long(bytes: &mut &[u8]) -> Result<i64, BatchError> {
    take(bytes, 64)
}

/// Takes a number of 32 bits from the front of `bytes`.
pub fn take_int(bytes: &mut &[u8]) -> Result<i32, BatchError> {
    take(bytes, 32).map(|number| number as i32)
}

#[inline]
fn take(bytes: &mut &[u8], bits: u32) -> Result<i64, BatchError> {
    let mut raw = 0u64;
    let mut shift = 0;
    while let Some((&byte, rest)) = bytes.split_first() {
        *bytes = rest;
        if bits - shift < 7 && byte >> (bits - shift) != 0 {
            return Err(BatchError::Malformed("a varint is too long"));
        }
        raw |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok((raw >> 1) as i64 ^ -((raw & 1) as i64));
        }
        shift += 7;
    }
    Err(BatchError::Malformed("a record is cut short"))
}
