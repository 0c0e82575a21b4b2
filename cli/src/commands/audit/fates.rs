//! How the Kafka transactions in a stopped node's log ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use asof_log::Stopped;
use asof_proto::{GroupId, Offset, batch::Batch};

/// Whether each marker is a commit, by its producer and offset.
pub struct Fates(BTreeMap<(i64, Offset), bool>);

impl Fates {
    /// Reads a replica's markers, as far as those of the transactions that began before `end`.
    pub fn read(stopped: &Stopped, group: GroupId, end: Offset) -> io::Result<Self> {
        let (mut fates, mut open) = (BTreeMap::new(), BTreeSet::new());
        for entry in stopped.entries(group) {
            for batch in asof_node::stored_batches(&entry?)? {
                let offset = batch.base_offset();
                if offset >= end && open.is_empty() {
                    return Ok(Self(fates));
                } else if let Some(marker) = batch.marker() {
                    open.remove(&marker.producer);
                    fates.insert((marker.producer, offset), marker.is_commit);
                } else if offset < end && batch.is_transactional() {
                    open.extend(batch.stamp().map(|stamp| stamp.id));
                }
            }
        }
        Ok(Self(fates))
    }

    /// Whether a transactional batch committed, if the replica has its marker.
    pub fn is_committed(&self, batch: &Batch) -> Option<bool> {
        let producer = batch.stamp()?.id;
        let mut later =
            self.0.range((producer, batch.base_offset())..=(producer, Offset(u64::MAX)));
        later.next().map(|(_, &is_commit)| is_commit)
    }
}
