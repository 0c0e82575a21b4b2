//! The names in a data directory.
//!
//! Invariant: a directory that holds somebody else's files is never written to, and nothing here
//! deletes anything.

use std::io;

use asof_proto::GroupId;

use crate::disk::{DirEntry, Disk};
use crate::error::OpenError;

pub(crate) const MANIFESTS: [&str; 2] = ["manifest-a", "manifest-b"];
pub(crate) const JOURNAL: &str = "journal";
pub(crate) const GROUPS: &str = "groups";
const OURS: [&str; 4] = [MANIFESTS[0], MANIFESTS[1], JOURNAL, GROUPS];
const SET_ASIDE: &str = "set-aside-";

pub(crate) fn group_dir(group: GroupId) -> String {
    format!("{GROUPS}/{group}")
}

pub(crate) fn slot_paths(group: GroupId) -> [String; 2] {
    ["a", "b"].map(|slot| format!("{GROUPS}/{group}/state-{slot}"))
}

/// Where a file is written before it replaces `path`.
pub(crate) fn draft(path: &str) -> String {
    format!("{path}.new")
}

fn is_tolerated(name: &str) -> bool {
    ["lost+found", "view"].contains(&name)
        || name.starts_with(SET_ASIDE)
        || [".log", ".pid", ".toml"].iter().any(|suffix| name.ends_with(suffix))
        || OURS.contains(&name.strip_suffix(".new").unwrap_or(name))
}

/// Succeeds if a directory with no readable manifest may become a new store.
pub(crate) fn check_unused(entries: &[DirEntry]) -> Result<(), OpenError> {
    let holds = |names: &[&str]| entries.iter().any(|entry| names.contains(&entry.name.as_str()));
    match entries.iter().find(|entry| !is_tolerated(&entry.name)) {
        Some(foreign) if !holds(&MANIFESTS) => Err(OpenError::NotADataDirectory {
            reason: format!("it holds {:?}; choose an empty or new directory", foreign.name),
        }),
        _ if holds(&OURS) => Err(OpenError::ManifestLost),
        _ => Ok(()),
    }
}

/// Moves the store into a new directory and returns its name. The manifests go first, so that an
/// interrupted move is never taken for a store that has lost its data.
pub(crate) fn set_aside(disk: &dyn Disk) -> io::Result<String> {
    let entries = disk.list("")?;
    let taken = |entry: &DirEntry| entry.name.strip_prefix(SET_ASIDE)?.parse::<u32>().ok();
    let number = u64::from(entries.iter().filter_map(taken).max().unwrap_or(0)) + 1;
    let target = format!("{SET_ASIDE}{number}");
    disk.create_dir(&target)?;
    disk.sync_dir("")?;
    for name in OURS.iter().filter(|name| entries.iter().any(|entry| entry.name == **name)) {
        disk.rename(name, &format!("{target}/{name}"))?;
        disk.sync_dir(&target)?;
        disk.sync_dir("")?;
    }
    Ok(target)
}
