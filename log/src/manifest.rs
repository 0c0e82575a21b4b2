//! The state of the whole store as of one journal frame, kept in two copies.
//!
//! Invariant: each copy is replaced atomically, and the journal keeps every frame that the older
//! copy needs until both are durable. So either copy alone recovers the store.

use std::collections::BTreeMap;
use std::io;

use asof_proto::GroupId;
use bytes::Bytes;

use crate::codec::{Magic, Wire, disclose, enclose, wire_struct};
use crate::disk::Access;
use crate::error::OpenError;
use crate::files::Files;
use crate::layout::{MANIFESTS, draft};
use crate::record::{Garbage, Record};
use crate::segment::Place;
use crate::state::GroupState;
use crate::types::LogIndex;

/// The format that this build writes, and the latest that it reads. It must rise, on disk, before
/// any structure of a new version is written: an older build would take that one for damage.
const FORMAT: u32 = 1;
/// The same in every format, as are the checksum and format number that follow it.
pub(crate) const MAGIC: Magic = *b"ASOF";

#[derive(Clone, Debug, Default)]
pub(crate) struct Manifest {
    pub format: u32,
    /// Rises with each manifest written.
    pub edition: u64,
    /// Salts every other file's checksums.
    pub secret: u64,
    /// Rises with each start.
    pub run: u64,
    /// The first frame that this state does not include.
    pub next_frame: u64,
    pub journal_bytes: u64,
    /// Whether no frame follows, so that the journal is not needed.
    pub closed: bool,
    pub generation: u64,
    pub node_state: Bytes,
    pub groups: BTreeMap<GroupId, GroupState>,
    /// Entries last known to be damaged, to be checked again at the next start.
    pub suspects: Vec<(GroupId, LogIndex)>,
}
wire_struct!(Manifest {
    format,
    edition,
    secret,
    run,
    next_frame,
    journal_bytes,
    closed,
    generation,
    node_state,
    groups,
    suspects
});

/// What the two files hold.
pub(crate) struct Copies {
    pub newest: Option<Manifest>,
    /// `None` for a copy that is missing or damaged.
    pub editions: [Option<u64>; 2],
    pub bytes: u64,
}

impl Manifest {
    pub fn new(secret: u64) -> Self {
        Self { format: FORMAT, secret, closed: true, ..Self::default() }
    }

    /// Returns the place of an appended entry, and adds what may be deleted to `garbage`.
    pub fn apply(&mut self, record: &Record, garbage: &mut Vec<Garbage>) -> Option<Place> {
        match record {
            Record::NodeState(state) => {
                self.node_state = state.clone();
                None
            }
            Record::Create { group, birth, first } => {
                let state = self.groups.entry(*group).insert_entry(GroupState::new(*birth));
                state.into_mut().append(*group, &first.as_ref()?.0)
            }
            Record::Remove(group) => {
                let state = self.groups.remove(group)?;
                garbage.extend(state.segments.iter().map(|segment| Garbage::Segment(segment.id)));
                garbage.push(Garbage::Directory(*group));
                None
            }
            Record::Change(group, change) => {
                let state = self.groups.get_mut(group)?;
                let place = state.apply(*group, change, garbage);
                state.settle_doubt();
                place
            }
        }
    }

    /// Encodes the next edition.
    pub fn publish(&mut self) -> Vec<u8> {
        self.edition += 1;
        let mut out = Vec::new();
        enclose(&mut out, MAGIC, 0, self, 0);
        out
    }

    /// Durably replaces both copies.
    pub fn write(files: &Files, encoded: &[u8]) -> io::Result<()> {
        for name in MANIFESTS {
            let file = files.open(&draft(name), Access::Create)?;
            file.write_at(encoded, 0)?;
            file.resize(encoded.len() as u64)?;
            files.sync(&*file)?;
        }
        for name in MANIFESTS {
            files.disk.rename(&draft(name), name)?;
        }
        files.sync_dir("")
    }

    pub fn read(files: &Files) -> Result<Copies, OpenError> {
        let mut copies = Copies { newest: None, editions: [None; 2], bytes: 0 };
        let mut claimed = [None; 2];
        let newer = |found| OpenError::NewerFormat { found, supported: FORMAT };
        for (copy, name) in MANIFESTS.iter().enumerate() {
            let Some(bytes) = files.read(name)? else { continue };
            copies.bytes += bytes.len() as u64;
            if let Some(found) = disclose::<u32>(&bytes, MAGIC, 0).filter(|found| *found > FORMAT) {
                return Err(newer(found));
            }
            claimed[copy] =
                bytes.strip_prefix(&MAGIC).and_then(|rest| u32::get(&mut rest.get(4..)?));
            let Some(manifest) = disclose::<Self>(&bytes, MAGIC, 0) else { continue };
            copies.editions[copy] = Some(manifest.edition);
            if copies.newest.as_ref().is_none_or(|newest| newest.edition < manifest.edition) {
                copies.newest = Some(manifest);
            }
        }
        match claimed {
            // Damage is unlikely to write one number twice.
            [Some(a), Some(b)] if a == b && a > FORMAT => Err(newer(a)),
            _ => Ok(copies),
        }
    }
}
