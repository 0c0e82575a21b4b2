//! The rules for the topic in which decisions are recorded. No I/O.
//!
//! Invariant: only the relay writes to it, one partition for each shard, and it is never deleted
//! or compacted. So a decision's number says where its record is.

use asof_proto::{DECISIONS_TOPIC, v1::Refusal};

use crate::{call::invalid, wire::metadata_command::Kind};

/// The settings that its owner may change.
const OPEN_SETTINGS: [&str; 4] = ["retention.ms", "retention.bytes", "segment.ms", "segment.bytes"];

/// Refuses to let a client make or write the topic called `name`, if it is the archive.
pub(crate) fn check_not_archive(name: &str) -> Result<(), Refusal> {
    match name == DECISIONS_TOPIC {
        true => Err(invalid(format!("only the cluster makes {name:?} and writes to it"))),
        false => Ok(()),
    }
}

pub(super) fn check(command: &Kind) -> Result<(), Refusal> {
    let is_allowed = match command {
        Kind::Delete(target) => target.name != DECISIONS_TOPIC,
        Kind::Alter(change) if change.name == DECISIONS_TOPIC => {
            let mut names = change.settings.keys().chain(&change.reset);
            change.partitions.is_none() && names.all(|name| OPEN_SETTINGS.contains(&name.as_str()))
        }
        _ => true,
    };
    is_allowed.then_some(()).ok_or_else(|| {
        invalid(format!(
            "{DECISIONS_TOPIC:?} is the cluster's record of decisions: it can only be trimmed, or \
             given {}",
            OPEN_SETTINGS.join(", ")
        ))
    })
}
