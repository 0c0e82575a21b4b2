//! Checks a stopped node's data directory.
//!
//! Invariant: nothing is written, and the logs are shown as the next start would recover them.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;
use std::sync::Arc;

use asof_proto::{GroupId, Offset};
use bytes::Bytes;

use crate::disk::{Access, Disk};
use crate::error::OpenError;
use crate::files::{Files, Part};
use crate::index;
use crate::layout::{GROUPS, JOURNAL, MANIFESTS, check_unused, slot_paths};
use crate::manifest::Manifest;
use crate::real_disk::RealDisk;
use crate::replay::{Replay, Verdict, replay};
use crate::segment::{Head, Segment};
use crate::slots;
use crate::state::GroupState;
use crate::types::{LogId, LogIndex, Vote};
use crate::walker::Walker;

/// What a data directory holds, and what is wrong with it.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Inspection {
    /// The format's version.
    pub format: u32,
    /// Whether the node stopped in an orderly way.
    pub clean_shutdown: bool,
    /// See [`Store::generation`](crate::Store::generation).
    pub generation: u64,
    /// See [`Store::node_state`](crate::Store::node_state).
    pub node_state: Bytes,
    /// Each group, in order.
    pub groups: Vec<GroupInspection>,
    /// Empty if every checksum holds.
    pub problems: Vec<Problem>,
}

/// One group's log.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GroupInspection {
    /// The group.
    pub id: GroupId,
    /// Its vote.
    pub vote: Option<Vote>,
    /// The last id purged.
    pub purged: Option<LogId>,
    /// The last entry held, or else the last purged.
    pub last_id: Option<LogId>,
    /// The commit hint.
    pub committed: Option<LogId>,
    /// See [`GroupLog::doubt`](crate::GroupLog::doubt).
    pub doubt: Option<LogId>,
    /// The first damaged entry.
    pub damaged: Option<LogId>,
    /// The first offset in an intact entry.
    pub first_offset: Option<Offset>,
    /// The offset after the last in an intact entry.
    pub end_offset: Option<Offset>,
    /// How many entries are intact.
    pub entries: u64,
    /// How many offsets they span, committed or not.
    pub records: u64,
    /// The size of their bodies.
    pub bytes: u64,
    /// How many segments the log has.
    pub segments: u64,
}

/// How much a problem matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Severity {
    /// Nothing is lost: the node has another copy, or can work it out again.
    Harmless,
    /// The node needs its peers to get this back.
    Loss,
}

/// Something that is not as it was written.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Problem {
    /// How much it matters.
    pub severity: Severity,
    /// The file, relative to the data directory.
    pub file: String,
    /// The byte at which it starts, as near as is known.
    pub position: u64,
    /// The group affected, if it is one.
    pub group: Option<GroupId>,
    /// What is wrong.
    pub description: String,
}

/// Checks every checksum in the data directory of a stopped node. Fails if a node has it open.
pub fn inspect(dir: &Path) -> Result<Inspection, OpenError> {
    inspect_disk(Arc::new(RealDisk::existing(dir)?))
}

/// The manifest that was found, or why there is none.
pub(crate) fn stored_manifest(
    files: &Files,
    newest: Option<Manifest>,
) -> Result<Manifest, OpenError> {
    if let Some(manifest) = newest {
        return Ok(manifest);
    }
    check_unused(&files.disk.list("")?)?;
    let reason = "no node has stored anything in it; check the path".to_owned();
    Err(OpenError::NotADataDirectory { reason })
}

pub(crate) fn inspect_disk(disk: Arc<dyn Disk>) -> Result<Inspection, OpenError> {
    let files = Files::new(disk, Access::Read, 2);
    let copies = Manifest::read(&files)?;
    let mut manifest = stored_manifest(&files, copies.newest)?;
    let replay = replay(&files, &mut manifest)?;
    let carried = replay.carried.iter().map(|entry| {
        let key = (entry.place.segment.shape.serial, entry.head.id.index);
        (key, entry.body.as_ref().map(|_| entry.head))
    });
    let mut inspector = Inspector {
        files: &files,
        secret: manifest.secret,
        carried: carried.collect(),
        problems: Vec::new(),
    };
    for (name, edition) in MANIFESTS.iter().zip(copies.editions) {
        if edition != Some(manifest.edition) {
            let what = if edition.is_some() { "out of date" } else { "damaged or missing" };
            inspector.note(Severity::Harmless, name, 0, None, format!("this copy is {what}"));
        }
    }
    inspector.journal(&replay);
    let groups = manifest.groups.iter().map(|(id, state)| inspector.group(*id, state));
    let groups = groups.collect::<io::Result<Vec<_>>>()?;
    let mut unknown: BTreeSet<_> = files.list(GROUPS)?.into_iter().map(|e| e.name).collect();
    for group in manifest.groups.keys().copied().chain(replay.garbage.iter().map(|g| g.group())) {
        unknown.remove(&group.to_string());
    }
    for name in unknown {
        let file = format!("{GROUPS}/{}", name.escape_debug());
        let what = "no group owns this; it is left alone".to_owned();
        inspector.note(Severity::Harmless, &file, 0, None, what);
    }
    Ok(Inspection {
        format: manifest.format,
        clean_shutdown: manifest.closed,
        generation: manifest.generation,
        node_state: manifest.node_state.clone(),
        groups,
        problems: inspector.problems,
    })
}

struct Inspector<'a> {
    files: &'a Files,
    secret: u64,
    /// Entries that the journal carries, by segment serial and index; `None` for a bad one.
    carried: BTreeMap<(u64, LogIndex), Option<Head>>,
    problems: Vec<Problem>,
}

impl Inspector<'_> {
    fn note(
        &mut self,
        severity: Severity,
        file: &str,
        position: u64,
        group: Option<GroupId>,
        description: String,
    ) {
        self.problems.push(Problem {
            severity,
            file: file.to_owned(),
            position,
            group,
            description,
        });
    }

    fn journal(&mut self, replay: &Replay) {
        if let Some(reason) = replay.amnesia {
            let what = format!("{reason}, so synced changes may be lost");
            self.note(Severity::Loss, JOURNAL, 0, None, what);
        } else if !replay.journal_usable {
            let what = "it is missing, short or erased, but held nothing".to_owned();
            self.note(Severity::Harmless, JOURNAL, 0, None, what);
        }
        for frame in &replay.flawed {
            // An entry that is lost for it is reported with its group.
            let what = match frame.verdict {
                Verdict::Ambiguous => "is the last, and is torn or damaged",
                Verdict::Damaged => "holds a damaged entry",
                _ => "has only one good copy of its descriptors",
            };
            let what = format!("frame {} {what}", frame.number);
            self.note(Severity::Harmless, JOURNAL, frame.position, None, what);
        }
    }

    fn group(&mut self, id: GroupId, state: &GroupState) -> io::Result<GroupInspection> {
        let mut group = GroupInspection {
            id,
            vote: state.vote,
            purged: state.purged,
            last_id: state.last_id(),
            committed: state.committed,
            doubt: state.doubt,
            segments: state.segments.len() as u64,
            ..GroupInspection::default()
        };
        if let Some(doubt) = state.doubt {
            let what = format!("entries through {doubt} were torn, or were synced and are lost");
            self.note(Severity::Loss, JOURNAL, 0, Some(id), what);
        }
        for segment in &state.segments {
            self.segment(state, *segment, &mut group)?;
        }
        for path in slot_paths(id) {
            let bytes = self.files.read(&path)?;
            if bytes
                .is_some_and(|bytes| slots::decode(&bytes, self.secret, id, state.birth).is_none())
            {
                let what = "this cached state is damaged".to_owned();
                self.note(Severity::Harmless, &path, 0, Some(id), what);
            }
        }
        Ok(group)
    }

    fn segment(
        &mut self,
        state: &GroupState,
        segment: Segment,
        group: &mut GroupInspection,
    ) -> io::Result<()> {
        let floor = state.extent().start;
        let mut walker = Walker::seek(self.files, self.secret, segment, floor, |_| false)?;
        walker.note_from = Some(1);
        let first = floor.max(segment.id.first);
        let mut ahead = walker.skip_to(first)?;
        // Runs of damaged entries: the first index, the last, and the position.
        let mut runs: Vec<(LogIndex, LogIndex, u64)> = Vec::new();
        for index in (first.0..segment.tip.index.0).map(LogIndex) {
            let mut head = self.carried.get(&(segment.id.shape.serial, index)).copied().flatten();
            let mut position = walker.cursor.position;
            if let Some(found) = ahead.filter(|found| found.head.id.index == index) {
                position = found.start;
                head = head.or(walker.body(&found)?.map(|_| found.head));
                walker.pass(&found);
                ahead = walker.peek()?;
            }
            match (head.filter(|head| state.id_at(index) == Some(head.id)), runs.last_mut()) {
                (Some(head), _) => group.count(&head),
                (None, Some((_, last, _))) if last.next() == index => *last = index,
                (None, _) => runs.push((index, index, position)),
            }
        }
        for (first, last, position) in runs {
            group.damaged = group.damaged.or(state.id_at(first));
            let what = if first == last {
                format!("entry {first} is damaged or missing")
            } else {
                format!("entries {first} to {last} are damaged or missing")
            };
            self.note(
                Severity::Loss,
                &segment.id.path(Part::Entries),
                position,
                Some(group.id),
                what,
            );
        }
        let lacking = index::lacking(self.files, self.secret, segment.id, walker.noted)?;
        if let Some((point, _)) = lacking.first() {
            let what = format!("index points damaged or missing: {}", lacking.len());
            let path = segment.id.path(Part::Index);
            self.note(Severity::Harmless, &path, index::position(*point), Some(group.id), what);
        }
        Ok(())
    }
}

impl GroupInspection {
    fn count(&mut self, head: &Head) {
        self.entries += 1;
        self.bytes += u64::from(head.body_bytes);
        if let Some(span) = head.records {
            self.first_offset.get_or_insert(span.first);
            self.end_offset = Some(span.end);
            self.records = self.records.saturating_add(span.end.0.saturating_sub(span.first.0));
        }
    }
}
