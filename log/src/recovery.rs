//! Opening a store: replays the journal into the segments, and starts a new run.
//!
//! Invariant: all that recovery found is durable before the manifest moves past it, and the
//! journal is untouched until then. So a crash during recovery leads to the same recovery.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use asof_proto::GroupId;

use crate::disk::Access;
use crate::error::{OpenError, if_found};
use crate::files::{Files, Part};
use crate::index;
use crate::journal::Journal;
use crate::layout::{GROUPS, JOURNAL, check_unused, group_dir};
use crate::manifest::Manifest;
use crate::options::Options;
use crate::replay::{Carried, Replay, replay};
use crate::segment::{SERIAL_COUNTER_BITS, SegmentId};
use crate::staging::Staging;
use crate::state::GroupState;
use crate::types::LogIndex;

pub(crate) struct Recovered {
    pub manifest: Manifest,
    pub journal: Journal,
    /// Segments whose files look too short, each from the first entry that may be missing.
    pub short: Vec<(GroupId, LogIndex)>,
}

pub(crate) fn recover(files: &Files, options: &Options) -> Result<Recovered, OpenError> {
    let copies = Manifest::read(files)?;
    let mut manifest = match copies.newest {
        Some(manifest) => manifest,
        None => {
            check_unused(&files.disk.list("")?)?;
            Manifest::new(options.seed)
        }
    };
    if manifest.edition > 0 && copies.editions.contains(&None) {
        tracing::warn!("a copy of the manifest is damaged or missing; rewriting it");
    }
    if !manifest.closed {
        // A killed process leaves changes that are visible and not yet durable.
        files.sync_dir("")?;
        if let Some(journal) = if_found(files.open(JOURNAL, Access::Write))? {
            files.sync(&*journal)?;
        }
    }

    let replay = replay(files, &mut manifest)?;
    for frame in &replay.flawed {
        tracing::warn!(frame = frame.number, verdict = ?frame.verdict, "imperfect journal frame");
    }
    if let Some(reason) = replay.amnesia {
        tracing::error!("synced changes may have been lost: {reason}");
        manifest.generation += 1;
    }
    let mut changed = restore(files, options, &mut manifest, &replay)?;
    // After amnesia a file that nothing names may hold acknowledged entries, so it stays.
    let crashed_run = (!manifest.closed && replay.amnesia.is_none()).then_some(manifest.run);
    let mut short = Vec::new();
    for (group, state) in manifest.groups.iter().filter(|_| manifest.edition > 0) {
        if survey(files, manifest.secret, *group, state, crashed_run, &mut short)? {
            changed.insert(*group);
        }
    }
    files.sync_names(&changed)?;

    if !manifest.closed || replay.amnesia.is_some() {
        // Bytes beyond a segment's recorded end may belong to entries that never became durable.
        manifest.groups.values_mut().for_each(GroupState::seal);
    }
    manifest.run = replay.latest_run + 1;
    if !replay.journal_usable || manifest.journal_bytes != options.journal_file_bytes {
        manifest.closed = true;
        Manifest::write(files, &manifest.publish())?;
        manifest.journal_bytes = options.journal_file_bytes;
        Journal::create(files, manifest.secret, manifest.journal_bytes)?;
    }
    files.disk.create_dir(GROUPS)?;
    manifest.closed = false;
    Manifest::write(files, &manifest.publish())?;
    let journal = Journal::open(files, manifest.secret, manifest.run, manifest.journal_bytes)?;
    Ok(Recovered { manifest, journal, short })
}

/// Deletes what the journal dropped, and writes and syncs what it carried. Returns the groups
/// whose directories still need a sync.
fn restore(
    files: &Files,
    options: &Options,
    manifest: &mut Manifest,
    replay: &Replay,
) -> io::Result<BTreeSet<GroupId>> {
    let mut changed = BTreeSet::new();
    for garbage in &replay.garbage {
        files.discard(*garbage)?;
        changed.insert(garbage.group());
    }
    let mut segments: BTreeMap<SegmentId, Vec<_>> = BTreeMap::new();
    for Carried { place, head, body } in &replay.carried {
        let entries = segments.entry(place.segment).or_default();
        match body {
            Some(body) => entries.push((*place, head.with(body.clone()))),
            None => manifest.suspects.push((place.segment.group, head.id.index)),
        }
    }
    let mut staging = Staging::new(options);
    staging.over_damage = true;
    for entries in segments.values() {
        staging.write(files, manifest.secret, entries)?;
    }
    changed.extend(segments.keys().map(|segment| segment.group));
    if changed.len() >= options.sync_all_from_groups && files.sync_all()? {
        return Ok(BTreeSet::new());
    }
    segments.keys().try_for_each(|segment| files.sync_segment(*segment))?;
    Ok(changed)
}

/// Compares a group's directory with its state. Notes short segments, and deletes those that
/// `crashed_run` started and never recorded. Returns whether it deleted any.
fn survey(
    files: &Files,
    secret: u64,
    group: GroupId,
    state: &GroupState,
    crashed_run: Option<u64>,
    short: &mut Vec<(GroupId, LogIndex)>,
) -> io::Result<bool> {
    let dir = group_dir(group);
    let listed = files.list(&dir)?;
    let mut found: BTreeMap<_, _> =
        listed.into_iter().map(|file| (file.name, file.bytes)).collect();
    for segment in &state.segments {
        found.remove(&segment.id.name(Part::Index));
        let bytes = found.remove(&segment.id.name(Part::Entries)).unwrap_or(0);
        if bytes < segment.tip.position {
            let cursor = index::seek(files, secret, segment, |at| at.position <= bytes)?.cursor;
            if cursor.index < segment.tip.index {
                short.push((group, cursor.index));
            }
        }
    }
    let mut deleted = false;
    for name in found.keys() {
        let run = SegmentId::serial_in(name).map(|serial| serial >> SERIAL_COUNTER_BITS);
        if run.is_some() && run == crashed_run {
            files.remove(&format!("{dir}/{name}"))?;
            deleted = true;
        }
    }
    Ok(deleted)
}
