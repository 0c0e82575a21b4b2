//! The body of a partition's log entry: a type byte, the leader's time, then the type's own
//! fields. Numbers are big-endian, as in the batches.

use std::io;

use asof_proto::{Offset, batch::Batch};
use bytes::{Buf, BufMut, Bytes};

const RECORDS: u8 = 1;
const SEAL: u8 = 2;
const TRIM: u8 = 3;
const HEADER_BYTES: usize = 9;

pub(super) enum Action {
    /// Whole batches, each stamped with its offset.
    Records(Vec<Batch>),
    /// Nothing more of this producer's epoch may commit.
    Seal { producer: i64, epoch: i16 },
    /// The log now starts here.
    Trim(Offset),
}

/// The start of a body, with room for `batch_bytes` of stamped batches to follow.
pub(super) fn begin_records(time_ms: i64, batch_bytes: usize) -> Vec<u8> {
    let mut body = Vec::with_capacity(HEADER_BYTES + batch_bytes);
    body.put_u8(RECORDS);
    body.put_i64(time_ms);
    body
}

pub(super) fn seal(time_ms: i64, producer: i64, epoch: i16) -> Vec<u8> {
    let mut body = vec![SEAL];
    body.put_i64(time_ms);
    body.put_i64(producer);
    body.put_i16(epoch);
    body
}

pub(super) fn trim(time_ms: i64, start: Offset) -> Vec<u8> {
    let mut body = vec![TRIM];
    body.put_i64(time_ms);
    body.put_u64(start.0);
    body
}

/// The leader's time, and what the entry does.
pub(super) fn decode(mut body: Bytes) -> io::Result<(i64, Action)> {
    let (kind, time_ms) = (body.try_get_u8()?, body.try_get_i64()?);
    let action = match kind {
        RECORDS => {
            Action::Records(Batch::split(body).collect::<Result<_, _>>().map_err(io::Error::other)?)
        }
        SEAL => Action::Seal { producer: body.try_get_i64()?, epoch: body.try_get_i16()? },
        TRIM => Action::Trim(Offset(body.try_get_u64()?)),
        _ => return Err(io::Error::other(format!("an entry of a newer release, type {kind}"))),
    };
    Ok((time_ms, action))
}
