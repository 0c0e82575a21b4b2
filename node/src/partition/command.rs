//! The body of a partition's log entry: a type byte, the leader's time, then the type's own
//! fields. Numbers are big-endian, as in the batches. Where any batch has a note, the batches are
//! followed by the notes and then their length.

use std::io;

use asof_proto::{Offset, batch::Batch};
use bytes::{Buf, BufMut, Bytes};
use prost::Message;

use super::Step;
use crate::{
    compaction::Kept,
    relay::Progress,
    wire::{Claim, Note, Notes},
};

const RECORDS: u8 = 1;
const SEAL: u8 = 2;
const TRIM: u8 = 3;
const NOTED_RECORDS: u8 = 4;
const DELIVERED: u8 = 5;
const FENCE: u8 = 6;
const BEGIN_AT: u8 = 7;
const CLAIM: u8 = 8;
const UNOPENED: u8 = 14;
const KEEP: u8 = 18;
const HORIZON: u8 = 19;
const HEADER_BYTES: usize = 9;

pub(super) enum Action {
    /// Whole batches, each stamped with its offset.
    Records { batches: Vec<Batch>, notes: Vec<Note> },
    /// Nothing more of this producer's epoch may commit.
    Seal { producer: i64, epoch: i16 },
    /// The log now starts here.
    Trim(Offset),
    /// The relay has got this far.
    Delivered(Progress),
    /// Nothing decided under an earlier revision of the topic may commit.
    Fence(u64),
    /// The log starts and ends here, if it ends at 0.
    BeginAt(Offset),
    /// A step of compaction.
    Compact(Step),
    /// This transaction has ended without being open here.
    Unopened { producer: i64, serial: u64 },
    /// This is now the latest claim.
    Claim(Claim),
}

/// The start of a body, with room for `batch_bytes` of stamped batches to follow.
pub(super) fn begin_records(time_ms: i64, batch_bytes: usize) -> Vec<u8> {
    let mut body = Vec::with_capacity(HEADER_BYTES + batch_bytes);
    body.put_u8(RECORDS);
    body.put_i64(time_ms);
    body
}

/// Ends a body of records.
pub(super) fn end_records(body: &mut Vec<u8>, notes: Vec<Note>) {
    if notes.is_empty() {
        return;
    }
    let notes = Notes { notes }.encode_to_vec();
    body[0] = NOTED_RECORDS;
    body.reserve_exact(notes.len() + size_of::<u32>());
    body.put_slice(&notes);
    body.put_u32(notes.len() as u32);
}

fn take_notes(body: &mut Bytes) -> io::Result<Vec<Note>> {
    let mut take_last = |bytes: usize| match body.len().checked_sub(bytes) {
        Some(at) => Ok(body.split_off(at)),
        None => Err(io::Error::other("an entry's notes are cut short")),
    };
    let length = take_last(size_of::<u32>())?.get_u32();
    Ok(Notes::decode(take_last(length as usize)?)?.notes)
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

pub(super) fn delivered(time_ms: i64, to: Progress) -> Vec<u8> {
    let mut body = vec![DELIVERED];
    body.put_i64(time_ms);
    body.put_u64(to.position);
    body.put_u64(to.count);
    body
}

pub(super) fn fence(time_ms: i64, revision: u64) -> Vec<u8> {
    let mut body = vec![FENCE];
    body.put_i64(time_ms);
    body.put_u64(revision);
    body
}

pub(super) fn begin_at(time_ms: i64, at: Offset) -> Vec<u8> {
    let mut body = vec![BEGIN_AT];
    body.put_i64(time_ms);
    body.put_u64(at.0);
    body
}

pub(super) fn claim(time_ms: i64, claim: Claim) -> Vec<u8> {
    let mut body = vec![CLAIM];
    body.put_i64(time_ms);
    body.put_slice(&claim.encode_to_vec());
    body
}

pub(super) fn unopened(time_ms: i64, producer: i64, serial: u64) -> Vec<u8> {
    let mut body = vec![UNOPENED];
    body.put_i64(time_ms);
    body.put_i64(producer);
    body.put_u64(serial);
    body
}

pub(super) fn compact(time_ms: i64, step: &Step) -> Vec<u8> {
    let mut body = vec![if matches!(step, Step::Keep(_)) { KEEP } else { HORIZON }];
    body.put_i64(time_ms);
    match step {
        Step::Horizon(offset) => body.put_u64(offset.0),
        Step::Keep(kept) => {
            body.put_u64(kept.reach.0);
            body.put_i64(kept.max_timestamp);
            body.put_u64(kept.tombstones.start.0);
            body.put_u64(kept.tombstones.end.0);
            body.reserve_exact(kept.bytes());
            kept.batches.iter().for_each(|batch| body.put_slice(batch.bytes()));
        }
    }
    body
}

/// The leader's time, and what the entry does.
pub(super) fn decode(mut body: Bytes) -> io::Result<(i64, Action)> {
    let (kind, time_ms) = (body.try_get_u8()?, body.try_get_i64()?);
    let action = match kind {
        RECORDS | NOTED_RECORDS => {
            let notes = if kind == RECORDS { Vec::new() } else { take_notes(&mut body)? };
            let batches = Batch::split(body).collect::<Result<_, _>>().map_err(io::Error::other)?;
            Action::Records { batches, notes }
        }
        DELIVERED => Action::Delivered(Progress {
            position: body.try_get_u64()?,
            count: body.try_get_u64()?,
        }),
        KEEP => Action::Compact(Step::Keep(Kept {
            reach: Offset(body.try_get_u64()?),
            max_timestamp: body.try_get_i64()?,
            tombstones: Offset(body.try_get_u64()?)..Offset(body.try_get_u64()?),
            batches: Batch::split(body).collect::<Result<_, _>>().map_err(io::Error::other)?,
        })),
        HORIZON => Action::Compact(Step::Horizon(Offset(body.try_get_u64()?))),
        FENCE => Action::Fence(body.try_get_u64()?),
        BEGIN_AT => Action::BeginAt(Offset(body.try_get_u64()?)),
        CLAIM => Action::Claim(Claim::decode(body)?),
        UNOPENED => Action::Unopened { producer: body.try_get_i64()?, serial: body.try_get_u64()? },
        SEAL => Action::Seal { producer: body.try_get_i64()?, epoch: body.try_get_i16()? },
        TRIM => Action::Trim(Offset(body.try_get_u64()?)),
        _ => return Err(io::Error::other(format!("an entry of a newer release, type {kind}"))),
    };
    Ok((time_ms, action))
}
