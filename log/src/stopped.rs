//! Reads the logs of a stopped node.
//!
//! Invariant: nothing is written, and the logs are read as the next start would recover them.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use asof_proto::GroupId;

use crate::disk::Access;
use crate::error::OpenError;
use crate::files::Files;
use crate::inspect::stored_manifest;
use crate::manifest::Manifest;
use crate::real_disk::RealDisk;
use crate::replay::{Carried, replay};
use crate::segment::{Head, Segment};
use crate::types::{Body, Entry, LogIndex};
use crate::walker::Walker;

/// A data directory, open for reading. No node can start on it meanwhile.
pub struct Stopped {
    files: Files,
    manifest: Manifest,
    /// Entries that the journal holds intact, by segment serial and index.
    carried: BTreeMap<(u64, LogIndex), (Head, Body)>,
}

impl Stopped {
    /// Fails if a node has the directory open.
    pub fn open(dir: &Path) -> Result<Self, OpenError> {
        let files = Files::new(Arc::new(RealDisk::existing(dir)?), Access::Read, 2);
        let mut manifest = stored_manifest(&files, Manifest::read(&files)?.newest)?;
        let intact = |Carried { place, head, body }| {
            Some(((place.segment.shape.serial, head.id.index), (head, body?)))
        };
        let carried = replay(&files, &mut manifest)?.carried.into_iter().filter_map(intact);
        Ok(Self { carried: carried.collect(), files, manifest })
    }

    /// Whether it has a log for `group`.
    pub fn holds(&self, group: GroupId) -> bool {
        self.manifest.groups.contains_key(&group)
    }

    /// The last entry that the node knew to be committed. Later ones may be, too.
    pub fn committed(&self, group: GroupId) -> Option<LogIndex> {
        Some(self.manifest.groups.get(&group)?.committed?.index)
    }

    /// A group's entries in order, committed or not. A damaged one is an error.
    pub fn entries(&self, group: GroupId) -> impl Iterator<Item = io::Result<Entry>> {
        self.manifest.groups.get(&group).into_iter().flat_map(move |state| {
            let floor = state.extent().start;
            state.segments.iter().flat_map(move |&segment| {
                let mut walker = None;
                let indexes = floor.max(segment.id.first).0..segment.tip.index.0;
                indexes.map(LogIndex).map(move |index| {
                    let found = self.read(&mut walker, segment, index)?;
                    let found = found.filter(|(head, _)| state.id_at(index) == Some(head.id));
                    let damaged = || io::Error::other(format!("entry {index} is damaged"));
                    let (Head { id, kind, records, .. }, body) = found.ok_or_else(damaged)?;
                    Ok(Entry { id, kind, records, body })
                })
            })
        })
    }

    fn read(
        &self,
        walker: &mut Option<Walker>,
        segment: Segment,
        index: LogIndex,
    ) -> io::Result<Option<(Head, Body)>> {
        if let Some(carried) = self.carried.get(&(segment.id.shape.serial, index)) {
            return Ok(Some(carried.clone()));
        }
        let walker = match walker {
            Some(walker) => walker,
            None => {
                let secret = self.manifest.secret;
                walker.insert(Walker::seek(&self.files, secret, segment, index, |_| false)?)
            }
        };
        let Some(found) = walker.take(index)? else { return Ok(None) };
        Ok(walker.body(&found)?.map(|body| (found.head, body)))
    }
}
