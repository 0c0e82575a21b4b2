//! A partition's records, for tools that read its log without a node.

use std::io;

use asof_log::Entry;
use asof_proto::batch::Batch;

use super::command::{self, Action};

/// The batches in an entry of a partition's log, each stamped with its offset.
pub fn stored_batches(entry: &Entry) -> io::Result<Vec<Batch>> {
    if entry.records.is_none() {
        return Ok(Vec::new());
    }
    Ok(match command::decode(entry.body.bytes().clone())? {
        (_, Action::Records { batches, .. }) => batches,
        _ => Vec::new(),
    })
}
