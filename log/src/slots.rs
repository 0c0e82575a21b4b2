//! The state machine's checkpoint: a cache in two alternating files, never synced.
//!
//! Invariant: a checkpoint is returned only if it is intact and the log has reached its id. One
//! that is ahead of the log would make its reader skip entries.

use std::io;

use asof_proto::GroupId;
use bytes::Bytes;

use crate::codec::{Magic, disclose, enclose, salt};
use crate::group::GroupLog;
use crate::layout::slot_paths;
use crate::state::GroupState;
use crate::types::LogId;

const MAGIC: Magic = *b"\xa5ST\x01";

fn slot_salt(secret: u64, group: GroupId, birth: u64) -> u32 {
    salt(&[secret, group.topic.0, group.partition.into(), birth])
}

pub(crate) fn decode(
    bytes: &[u8],
    secret: u64,
    group: GroupId,
    birth: u64,
) -> Option<(LogId, Bytes)> {
    disclose(bytes, MAGIC, slot_salt(secret, group, birth))
}

fn has_reached(state: &GroupState, id: LogId) -> bool {
    state.id_at(id.index) == Some(id) || state.purged.is_some_and(|purged| id.index < purged.index)
}

impl GroupLog {
    fn decode_slot(&self, bytes: &[u8]) -> Option<(LogId, Bytes)> {
        decode(bytes, self.shared.secret, self.group.id, self.group.birth)
    }

    /// The newest usable slot's number and content.
    fn newest_slot(&self) -> Option<(usize, (LogId, Bytes))> {
        let usable = |(slot, path): (usize, &String)| {
            let content = self.decode_slot(&self.shared.files.read(path).ok()??)?;
            has_reached(&self.group.live.lock().state, content.0).then_some((slot, content))
        };
        let paths = slot_paths(self.group.id);
        paths.iter().enumerate().filter_map(usable).max_by_key(|(_, (id, _))| id.index)
    }

    /// Saves the state machine's state as of `at`. Returns false, and does nothing, unless that
    /// entry is durable here. A crash may lose it. Blocks.
    pub fn save_checkpoint(&self, at: LogId, state: Bytes) -> io::Result<bool> {
        let mut next_slot = self.group.slots.lock();
        let live = self.group.live.lock();
        if live.durable < Some(at.index) || !has_reached(&live.state, at) {
            return Ok(false);
        }
        drop(live);
        let slot = next_slot.unwrap_or_else(|| self.newest_slot().map_or(0, |(slot, _)| 1 - slot));
        let mut bytes = Vec::new();
        let salt = slot_salt(self.shared.secret, self.group.id, self.group.birth);
        enclose(&mut bytes, MAGIC, salt, &(at, state), 0);
        let file = self.shared.files.create_in(self.group.id, &slot_paths(self.group.id)[slot])?;
        file.write_at(&bytes, 0)?;
        file.resize(bytes.len() as u64)?;
        *next_slot = Some(1 - slot);
        Ok(true)
    }

    /// The newest intact checkpoint whose id the log holds or has purged. Blocks.
    pub fn load_checkpoint(&self) -> Option<(LogId, Bytes)> {
        let _slots = self.group.slots.lock();
        self.newest_slot().map(|(_, content)| content)
    }

    /// Deletes slots that fail their checksum. Returns the bytes checked.
    pub(crate) fn scrub_slots(&self) -> io::Result<u64> {
        let mut next_slot = self.group.slots.lock();
        let mut checked = 0;
        for (slot, path) in slot_paths(self.group.id).iter().enumerate() {
            let Some(bytes) = self.shared.files.read(path)? else { continue };
            checked += bytes.len() as u64;
            if self.decode_slot(&bytes).is_none() && !self.group.live.lock().removed {
                self.shared.files.remove(path)?;
                *next_slot = Some(slot);
            }
        }
        Ok(checked)
    }
}
