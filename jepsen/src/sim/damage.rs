//! Damage to the files on a simulated disk.
//!
//! Invariant: it is aimed at bytes that are not zero, since most of a journal is.

use asof_log::sim::SimDisk;
use rand::{RngExt, SeedableRng, seq::IndexedRandom};

use super::Dice;
use crate::{
    history::Value,
    payload,
    schedule::{Damage, FileKind},
};

const BLOCK_BYTES: usize = 4096;

fn kind_of(path: &str) -> Option<FileKind> {
    Some(match path.rsplit('/').next()? {
        "journal" => FileKind::Journal,
        "manifest-a" | "manifest-b" => FileKind::Manifest,
        "state-a" | "state-b" => FileKind::Checkpoint,
        name if name.ends_with(".seg") => FileKind::Segment,
        name if name.ends_with(".idx") => FileKind::Index,
        _ => return None,
    })
}

/// Damages one file, of the `preferred` kind if there is one, and says which kind and how.
/// `None` if there is nothing to damage.
pub fn inflict(
    disk: &SimDisk,
    earlier: Option<&SimDisk>,
    damage: Damage,
    preferred: FileKind,
    seed: u64,
) -> Option<(FileKind, String)> {
    let mut dice = Dice::seed_from_u64(seed);
    let mut files: Vec<_> = (disk.files().into_iter())
        .filter(|(path, bytes)| *bytes > 0 && !path.starts_with("set-aside"))
        .filter_map(|(path, _)| Some((kind_of(&path)?, path)))
        .collect();
    let (_, other) = files.choose(&mut dice)?.clone();
    if files.iter().any(|&(kind, _)| kind == preferred) {
        files.retain(|&(kind, _)| kind == preferred);
    }
    let (kind, path) = files.choose(&mut dice)?;
    let bytes = disk.contents(path).ok()?;
    let mut old = earlier.and_then(|disk| disk.contents(path).ok()).unwrap_or_default();
    old.resize(bytes.len(), 0);
    let is_target = |&at: &usize| bytes[at] != if damage == Damage::OldBlock { old[at] } else { 0 };
    let at = *(0..bytes.len()).filter(is_target).collect::<Vec<_>>().choose(&mut dice)?;
    let block = at / BLOCK_BYTES * BLOCK_BYTES;

    let (done, what) = match damage {
        Damage::FlipBit if dice.random_ratio(1, 4) => {
            (disk.make_unreadable(path, at as u64), "made the sector unreadable")
        }
        Damage::FlipBit => {
            (disk.flip_bit(path, at as u64 * 8 + dice.random_range(0..8)), "flipped a bit")
        }
        Damage::Truncate => (disk.truncate_file(path, at as u64), "truncated"),
        Damage::Remove => (disk.delete_file(path), "removed the file"),
        Damage::OldBlock => {
            let old = old[block..].chunks(BLOCK_BYTES).next()?;
            (disk.overwrite(path, block as u64, old), "put an old block back")
        }
        Damage::MisplacedBlock => {
            let source = disk.contents(if dice.random_bool(0.5) { path } else { &other }).ok()?;
            let blocks: Vec<_> = source.chunks(BLOCK_BYTES).collect();
            (disk.overwrite(path, block as u64, blocks.choose(&mut dice)?), "misplaced a block")
        }
    };
    done.ok().map(|()| (*kind, format!("{what} at byte {at} of {path}")))
}

/// Flips a bit in every stored copy of a record, and says whether there is any.
pub fn rot(disk: &SimDisk, value: Value) -> bool {
    // A record's first header names it. Between key and value lies the value's zigzag length.
    let mut record = payload::record(value);
    let header = record.headers.swap_remove(0);
    let name = header.value.unwrap_or_default();
    let needle = [&header.key[..], &[name.len() as u8 * 2], &name[..]].concat();
    // An audit entry has the same headers, after another value. It is spared, since one log entry
    // of a trail may mirror the records that different nodes are to lose.
    let value_end = match record.value.as_deref() {
        None => &[1][..],
        Some([]) => &[0][..],
        Some(value) => &value[value.len().saturating_sub(4)..],
    };
    let mut found = false;
    for (path, _) in disk.files() {
        let bytes = disk.contents(&path).unwrap_or_default();
        for (at, _) in
            (0_u64..).zip(bytes.windows(needle.len())).filter(|(_, window)| *window == needle)
        {
            // The number of headers and the length of the key come between.
            if bytes[..(at as usize).saturating_sub(2)].ends_with(value_end) {
                found |= disk.flip_bit(&path, at * 8).is_ok();
            }
        }
    }
    found
}
