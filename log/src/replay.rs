//! Works out a store's state from a manifest and the journal. Writes nothing.
//!
//! Invariant: damage is never taken for a torn write. [`judge`] holds the whole decision.

use std::collections::BTreeMap;
use std::io;

use asof_proto::GroupId;

use crate::files::{Files, Part};
use crate::journal::{Descriptors, Header, Image};
use crate::manifest::Manifest;
use crate::record::{Change, Garbage, Record};
use crate::segment::{Head, Place};
use crate::types::{Body, LogIndex};
use crate::walker::read_placed;

/// What the journal shows of one frame.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Evidence {
    /// Its descriptors are readable, in itself or in the frame or seal after it.
    pub described: bool,
    /// Every body that they name matches its checksum.
    pub bodies_intact: bool,
    /// A later header exists, so the frame was synced.
    pub followed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Apply it.
    Whole,
    /// Apply it. Its bad entries keep their ids and places, and await repair.
    Damaged,
    /// Torn, or acknowledged and then rotted. Apply it, cut each log before its first bad entry,
    /// and record a doubt.
    Ambiguous,
    /// Torn or never written: the journal ends before it.
    End,
    /// Synced and gone. Keep what came before, and raise the generation.
    Lost,
}

pub(crate) fn judge(evidence: Evidence) -> Verdict {
    match (evidence.described, evidence.bodies_intact, evidence.followed) {
        (true, true, _) => Verdict::Whole,
        (true, false, true) => Verdict::Damaged,
        (true, false, false) => Verdict::Ambiguous,
        (false, _, false) => Verdict::End,
        (false, _, true) => Verdict::Lost,
    }
}

/// One frame, as found.
pub(crate) struct Frame {
    pub number: u64,
    pub verdict: Verdict,
    /// Where it or, failing that, its second copy lies.
    pub position: u64,
    /// Whether one copy of its descriptors had to stand in for the other.
    pub degraded: bool,
    /// Each record, with its entry's body if the frame holds that intact.
    records: Vec<(Record, Option<Body>)>,
}

/// The headers of one run, by frame number.
pub(crate) struct Frames<'a> {
    image: &'a Image,
    headers: BTreeMap<u64, Vec<(u64, Header)>>,
    /// The latest run that has left a header, if any has.
    pub latest_run: Option<u64>,
}

impl<'a> Frames<'a> {
    pub fn new(image: &'a Image, secret: u64, run: u64) -> Self {
        let mut frames = Self { image, headers: BTreeMap::new(), latest_run: None };
        for (position, header) in image.headers(secret) {
            frames.latest_run = frames.latest_run.max(Some(header.run));
            if header.run == run {
                frames.headers.entry(header.number).or_default().push((position, header));
            }
        }
        frames
    }

    pub fn get(&self, number: u64) -> Frame {
        let headers = |number| self.headers.get(&number).into_iter().flatten();
        let first = headers(number).find(|(_, header)| !header.is_seal());
        let own = first.and_then(|(at, header)| self.image.own(*at, header));
        let copy = headers(number + 1).find_map(|(at, header)| self.image.previous(*at, header));
        let followed = self.headers.range(number + 1..).next().is_some();
        let degraded = followed && (own.is_none() || copy.is_none());
        let position = first.or(headers(number + 1).next()).map_or(0, |(at, _)| *at);

        let descriptors = own.or(copy);
        let described = descriptors.is_some();
        let records = descriptors.map_or(Vec::new(), |found| self.with_bodies(found));
        let bodies_intact = records.iter().all(|(record, body)| {
            body.is_some() || record.append().is_none_or(|append| append.direct)
        });
        let verdict = judge(Evidence { described, bodies_intact, followed });
        Frame { number, verdict, position, degraded, records }
    }

    fn with_bodies(&self, descriptors: Descriptors) -> Vec<(Record, Option<Body>)> {
        let mut position = descriptors.bodies_at;
        let with_body = |record: Record| {
            let body = match &record {
                Record::Create { first: Some((append, bytes)), .. } => {
                    Body::checked(bytes.clone(), append.head.body_crc)
                }
                Record::Change(_, Change::Append(append)) if !append.direct => {
                    let bytes = self.image.slice(position, append.head.body_bytes);
                    position += u64::from(append.head.body_bytes);
                    Body::checked(bytes, append.head.body_crc)
                }
                _ => None,
            };
            (record, body)
        };
        descriptors.records.into_iter().map(with_body).collect()
    }
}

/// An entry that the journal carried, and that its segment may lack.
pub(crate) struct Carried {
    pub place: Place,
    pub head: Head,
    /// `None` if neither the journal nor the segment has it intact.
    pub body: Option<Body>,
}

#[derive(Default)]
pub(crate) struct Replay {
    /// Only those whose segments survive.
    pub carried: Vec<Carried>,
    pub garbage: Vec<Garbage>,
    /// Why synced changes may be missing.
    pub amnesia: Option<&'static str>,
    /// The frames that were not perfect.
    pub flawed: Vec<Frame>,
    /// Whether the journal's file can be used again.
    pub journal_usable: bool,
    pub latest_run: u64,
}

/// Brings `manifest` up to date with the journal.
pub(crate) fn replay(files: &Files, manifest: &mut Manifest) -> io::Result<Replay> {
    let image = Image::read(files, manifest.journal_bytes)?;
    let frames = Frames::new(&image, manifest.secret, manifest.run);
    let mut replay = Replay {
        journal_usable: image.file_bytes >= Some(manifest.journal_bytes)
            && frames.latest_run.is_some(),
        latest_run: frames.latest_run.unwrap_or(0).max(manifest.run),
        ..Replay::default()
    };
    if replay.latest_run > manifest.run {
        replay.amnesia = Some("the manifest is older than the journal");
    } else if !replay.journal_usable && !manifest.closed {
        replay.amnesia = Some("the journal is missing, short or erased");
    }

    loop {
        let mut frame = frames.get(manifest.next_frame);
        match frame.verdict {
            Verdict::End => break,
            Verdict::Lost => {
                replay.amnesia = Some("a synced frame has lost both copies of its descriptors");
                break;
            }
            Verdict::Whole | Verdict::Damaged | Verdict::Ambiguous => {}
        }
        let earlier = replay.carried.len();
        for (record, mut body) in std::mem::take(&mut frame.records) {
            let place = manifest.apply(&record, &mut replay.garbage);
            let Some((place, append)) = place.zip(record.append()) else { continue };
            if !append.direct {
                if body.is_none() {
                    let file = files.existing(place.segment, Part::Entries)?;
                    body = read_placed(file, manifest.secret, place, &append.head)?;
                }
                replay.carried.push(Carried { place, head: append.head, body });
            }
        }
        if frame.verdict == Verdict::Ambiguous {
            cut_and_doubt(manifest, &replay.carried[earlier..], &mut replay.garbage);
        }
        manifest.next_frame += 1;
        if frame.degraded || frame.verdict != Verdict::Whole {
            replay.flawed.push(frame);
        }
    }
    replay.carried.retain(|Carried { place, .. }| {
        let state = manifest.groups.get(&place.segment.group);
        state.is_some_and(|state| state.has_segment(place.segment))
    });
    Ok(replay)
}

fn cut_and_doubt(manifest: &mut Manifest, last_frame: &[Carried], garbage: &mut Vec<Garbage>) {
    for Carried { place, head, .. } in last_frame.iter().filter(|entry| entry.body.is_none()) {
        let (group, index): (GroupId, LogIndex) = (place.segment.group, head.id.index);
        let Some(state) = manifest.groups.get_mut(&group) else { continue };
        if state.holds(place.segment, index) {
            state.doubt = state.doubt.max(state.last_id());
            state.apply(group, &Change::Truncate(index), garbage);
        }
    }
}
