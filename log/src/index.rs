//! A segment's sparse index: point `n` is the first cursor at or beyond `n` strides.
//!
//! Invariant: the index is only a cache. Each point has its own checksum, a bad one merely makes a
//! search start earlier, and whoever walks past it writes it again. It is never synced, and is
//! searched in its file, so it takes no memory of ours.

use std::io;
use std::ops::RangeInclusive;

use crate::codec::{Magic, disclose, enclose};
use crate::disk::{read_around_damage, write_over_damage};
use crate::files::{Files, Handle, Part};
use crate::segment::{Cursor, Segment, SegmentId};

const MAGIC: Magic = *b"\xa5IX\x01";
const POINT_BYTES: usize = 40;

/// A point's number, from 1, and its value.
pub(crate) type Point = (u64, Cursor);

/// The points whose value is `after`, the cursor that follows `before`.
pub(crate) fn crossed(segment: SegmentId, before: Cursor, after: Cursor) -> RangeInclusive<u64> {
    let stride = u64::from(segment.shape.stride_bytes.max(1));
    before.position / stride + 1..=after.position / stride
}

pub(crate) fn position(number: u64) -> u64 {
    (number - 1) * POINT_BYTES as u64
}

fn read(file: &Handle, secret: u64, segment: SegmentId, number: u64) -> io::Result<Option<Cursor>> {
    let bytes = read_around_damage(&**file, position(number), POINT_BYTES)?;
    Ok(disclose(&bytes, MAGIC, segment.salt(secret, number)))
}

pub(crate) struct Sought {
    pub cursor: Cursor,
    /// The first point beyond it that was found bad.
    pub bad_point: Option<u64>,
}

/// The last known cursor that `is_early` accepts. It must accept a prefix of the segment.
pub(crate) fn seek(
    files: &Files,
    secret: u64,
    segment: &Segment,
    is_early: impl Fn(&Cursor) -> bool,
) -> io::Result<Sought> {
    let mut sought = Sought { cursor: segment.id.origin(), bad_point: None };
    let (mut low, mut high) = crossed(segment.id, sought.cursor, segment.tip).into_inner();
    if low > high {
        return Ok(sought);
    }
    let Some(file) = files.existing(segment.id, Part::Index)? else {
        return Ok(Sought { bad_point: Some(1), ..sought });
    };
    while low <= high {
        let middle = low.midpoint(high);
        match read(&file, secret, segment.id, middle)? {
            Some(cursor) if is_early(&cursor) => (sought.cursor, low) = (cursor, middle + 1),
            Some(_) => high = middle - 1,
            None => (sought.bad_point, high) = (Some(middle), middle - 1),
        }
    }
    Ok(sought)
}

/// Those of `points` that the file lacks.
pub(crate) fn lacking(
    files: &Files,
    secret: u64,
    segment: SegmentId,
    points: Vec<Point>,
) -> io::Result<Vec<Point>> {
    if points.is_empty() {
        return Ok(points);
    }
    let Some(file) = files.existing(segment, Part::Index)? else { return Ok(points) };
    let mut lacking = Vec::new();
    for point in points {
        if read(&file, secret, segment, point.0)?.is_none() {
            lacking.push(point);
        }
    }
    Ok(lacking)
}

pub(crate) fn write(
    files: &Files,
    secret: u64,
    segment: SegmentId,
    points: &[Point],
) -> io::Result<()> {
    for run in points.chunk_by(|a, b| a.0 + 1 == b.0) {
        let mut out = Vec::with_capacity(run.len() * POINT_BYTES);
        for (number, cursor) in run {
            enclose(&mut out, MAGIC, segment.salt(secret, *number), cursor, POINT_BYTES);
        }
        write_over_damage(&*files.created(segment, Part::Index)?, &out, position(run[0].0))?;
    }
    Ok(())
}
