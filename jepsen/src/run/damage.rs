//! Damage to the files of a stopped node.
//!
//! Invariant: damage changes what one file holds, or is reported as impossible.
//! It falls on bytes that were written, not on the zeros of a preallocated
//! file, and often on the last of them, where it looks most like a torn write.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use anyhow::{Result, bail};
use rand::{
    RngExt, SeedableRng,
    rngs::Xoshiro256PlusPlus as Dice,
    seq::{IndexedRandom, SliceRandom},
};

use crate::schedule::{Damage, FileKind};

const BLOCK_BYTES: usize = 4096;
/// Larger files are left out once a [`Memory`] holds this much.
const MEMORY_BYTES: usize = 256 << 20;

/// What a node's files held at some earlier time.
#[derive(Default)]
pub struct Memory(BTreeMap<PathBuf, Vec<u8>>);

impl Memory {
    /// The node may be running, so files may come and go meanwhile.
    pub fn of(data: &Path) -> Result<Self> {
        let (mut contents, mut room) = (BTreeMap::new(), MEMORY_BYTES);
        for (_, path) in files(data)? {
            if let Some(bytes) = fs::read(&path).ok().filter(|bytes| bytes.len() <= room) {
                room -= bytes.len();
                contents.insert(path, bytes);
            }
        }
        Ok(Self(contents))
    }
}

/// Damages one file, of `kind` if any can take this damage, and says what was done.
pub fn inflict(
    data: &Path,
    damage: Damage,
    kind: FileKind,
    seed: u64,
    earlier: &Memory,
) -> Result<String> {
    let mut dice = Dice::seed_from_u64(seed);
    let mut files = files(data)?;
    files.shuffle(&mut dice);
    files.sort_by_key(|(found, _)| *found != kind);
    for (kind, path) in &files {
        let bytes = fs::read(path)?;
        let done = match damage {
            Damage::Remove => fs::remove_file(path).map(|()| Some("removed".into())),
            Damage::FlipBit => flip_bit(path, &bytes, &mut dice),
            Damage::Truncate => truncate(path, &bytes, &mut dice),
            Damage::OldBlock => old_block(path, &bytes, earlier, &mut dice),
            Damage::MisplacedBlock => misplace_block(path, &bytes, &files, &mut dice),
        };
        if let Some(done) = done? {
            return Ok(format!("{kind:?} {}: {done}", path.display()));
        }
    }
    bail!("no file in {data:?} can take the damage {damage:?}")
}

/// What was done, or `None` if this file cannot take it.
type Done = io::Result<Option<String>>;

fn flip_bit(path: &Path, bytes: &[u8], dice: &mut Dice) -> Done {
    let Some(at) = written_byte(bytes, dice) else { return Ok(None) };
    let bit = dice.random_range(0..8);
    overwrite(path, at, &[bytes[at] ^ 1 << bit])?;
    Ok(Some(format!("flipped bit {bit} of byte {at}")))
}

fn truncate(path: &Path, bytes: &[u8], dice: &mut Dice) -> Done {
    let Some(at) = written_byte(bytes, dice) else { return Ok(None) };
    let file = File::options().write(true).open(path)?;
    file.set_len(at as u64)?;
    file.sync_all()?;
    Ok(Some(format!("cut from {} bytes to {at}", bytes.len())))
}

fn old_block(path: &Path, bytes: &[u8], earlier: &Memory, dice: &mut Dice) -> Done {
    let mut old = earlier.0.get(path).cloned().unwrap_or_default();
    old.resize(bytes.len(), 0);
    let Some(start) = choose_block(bytes, |start, now| block(&old, start) != now, dice) else {
        return Ok(None);
    };
    overwrite(path, start, block(&old, start))?;
    Ok(Some(format!("put back the earlier block at byte {start}")))
}

/// The block comes from this file or another of the same kind, where it was valid.
fn misplace_block(
    path: &Path,
    bytes: &[u8],
    files: &[(FileKind, PathBuf)],
    dice: &mut Dice,
) -> Done {
    let alike: Vec<_> = files.iter().filter(|(kind, _)| Some(*kind) == kind_of(path)).collect();
    let Some((_, source)) = alike.choose(dice) else { return Ok(None) };
    let theirs = fs::read(source)?;
    let Some(from) = choose_block(&theirs, |_, block| is_written(block), dice) else {
        return Ok(None);
    };
    let mut moved = block(&theirs, from).to_vec();
    moved.resize(BLOCK_BYTES, 0);
    let differs = |_, now: &[u8]| is_written(now) && *now != moved[..now.len()];
    let Some(to) = choose_block(bytes, differs, dice) else { return Ok(None) };
    overwrite(path, to, &moved[..block(bytes, to).len()])?;
    Ok(Some(format!(
        "overwrote the block at byte {to} with that at {from} of {}",
        source.display()
    )))
}

fn written_byte(bytes: &[u8], dice: &mut Dice) -> Option<usize> {
    let start = choose_block(bytes, |_, block| is_written(block), dice)?;
    let last = block(bytes, start).iter().rposition(|&byte| byte != 0)?;
    Some(start + dice.random_range(0..=last))
}

/// Where a block that is `fit` starts: one time in three, the last such.
fn choose_block(
    bytes: &[u8],
    fit: impl Fn(usize, &[u8]) -> bool,
    dice: &mut Dice,
) -> Option<usize> {
    let starts = (0..bytes.len()).step_by(BLOCK_BYTES);
    let starts: Vec<_> = starts.filter(|&start| fit(start, block(bytes, start))).collect();
    if dice.random_ratio(1, 3) { starts.last() } else { starts.choose(dice) }.copied()
}

fn block(bytes: &[u8], start: usize) -> &[u8] {
    &bytes[start..bytes.len().min(start + BLOCK_BYTES)]
}

fn is_written(block: &[u8]) -> bool {
    *block != [0; BLOCK_BYTES][..block.len()]
}

fn overwrite(path: &Path, at: usize, bytes: &[u8]) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.write_all_at(bytes, at as u64)?;
    file.sync_all()
}

/// The store's files, in order of path. See `docs/disk-format.md`.
fn files(data: &Path) -> io::Result<Vec<(FileKind, PathBuf)>> {
    let list = |dir: &Path| {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()
    };
    let mut paths = list(data)?;
    for group in list(&data.join("groups"))? {
        paths.extend(list(&group).unwrap_or_default());
    }
    paths.sort();
    Ok(paths.into_iter().filter_map(|path| Some((kind_of(&path)?, path))).collect())
}

fn kind_of(path: &Path) -> Option<FileKind> {
    Some(match path.extension().or(path.file_name())?.to_str()? {
        "seg" => FileKind::Segment,
        "idx" => FileKind::Index,
        "state-a" | "state-b" => FileKind::Checkpoint,
        "journal" => FileKind::Journal,
        "manifest-a" | "manifest-b" => FileKind::Manifest,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const NAMES: [&str; 5] =
        ["groups/1-0/0.seg", "groups/1-0/0.idx", "groups/1-0/state-a", "journal", "manifest-a"];

    /// Each file gets `blocks` distinct blocks, and then preallocated zeros.
    fn write_files(data: &Path, blocks: u8) {
        fs::create_dir_all(data.join("groups/1-0")).unwrap();
        let mut bytes: Vec<u8> = (1..=blocks).flat_map(|n| [n; BLOCK_BYTES]).collect();
        bytes.resize(16 * BLOCK_BYTES, 0);
        NAMES.iter().for_each(|name| fs::write(data.join(name), &bytes).unwrap());
    }

    #[test]
    fn every_damage_changes_the_written_part_of_one_file_of_its_kind() {
        use Damage::*;
        let dir = tempfile::tempdir().unwrap();
        let data = dir.path();
        for (seed, damage) in (0..).zip([FlipBit, Truncate, Remove, OldBlock, MisplacedBlock]) {
            for (kind, name) in FileKind::ALL.into_iter().zip(NAMES) {
                write_files(data, 2);
                let earlier = Memory::of(data).unwrap();
                write_files(data, 3);
                let before = Memory::of(data).unwrap().0;
                inflict(data, damage, kind, seed, &earlier).unwrap();

                let after = Memory::of(data).unwrap().0;
                let written = |bytes: &Vec<u8>| {
                    bytes.iter().take(3 * BLOCK_BYTES).copied().collect::<Vec<_>>()
                };
                let changed = before
                    .iter()
                    .filter(|(path, was)| after.get(*path).map(written) != Some(written(was)));
                assert!(
                    changed.map(|(path, _)| path).eq([&data.join(name)]),
                    "{damage:?} of {kind:?}"
                );
            }
        }
    }

    #[test]
    fn damage_that_would_change_nothing_is_an_error() {
        let dir = tempfile::tempdir().unwrap();
        write_files(dir.path(), 2);
        let same = Memory::of(dir.path()).unwrap();
        assert!(inflict(dir.path(), Damage::OldBlock, FileKind::Journal, 1, &same).is_err());
    }
}
