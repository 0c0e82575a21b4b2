//! What one node holds at one moment.
//!
//! Invariant: every byte in its data directory is counted, as bounded or as kept.

use std::{
    fs,
    os::unix::{ffi::OsStrExt, fs::MetadataExt},
    path::{Path, PathBuf},
};

use anyhow::Result;
use asof_proto::{GroupId, TopicId};

use crate::{
    cluster::usage::{open_files, resident_mib, threads},
    results::{Values, values},
};

/// Those that must stay flat.
pub const BOUNDED: [&str; 5] = ["resident_mib", "open_files", "threads", "disk_files", "disk_mb"];
/// The logs that are kept for ever, and so grow by design.
pub const KEPT: [&str; 3] = ["audit_trail_mb", "decision_archive_mb", "metadata_log_mb"];
/// A group's directory can hold only these two, but takes longer than a soak to get them.
const CHECKPOINT_SLOTS: [&str; 2] = ["state-a", "state-b"];

#[derive(Clone, Copy)]
pub struct KeptTopics {
    pub trail: TopicId,
    pub archive: TopicId,
}

pub fn read(pid: u32, data: &Path, kept: KeptTopics) -> Result<Values> {
    let mut gauges = disk(data, kept);
    gauges.extend(values([
        ("resident_mib", resident_mib(&[pid])?),
        ("open_files", open_files(&[pid])?),
        ("threads", threads(pid)?),
    ]));
    Ok(gauges)
}

fn disk(data: &Path, kept: KeptTopics) -> Values {
    let prefixes = [kept.trail, kept.archive, GroupId::METADATA.topic]
        .map(|topic| data.join(format!("groups/{topic}-")));
    let (mut gauges, mut dirs) = (Values::new(), vec![data.to_owned()]);
    let mut add = |name: &str, amount: f64| *gauges.entry(name.into()).or_default() += amount;
    while let Some(dir) = dirs.pop() {
        // A node may delete a file at any moment.
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            let (path, megabytes) = (entry.path(), metadata.blocks() as f64 * 512e-6);
            let is_under = |prefix: &PathBuf| {
                path.as_os_str().as_bytes().starts_with(prefix.as_os_str().as_bytes())
            };
            match prefixes.iter().position(is_under) {
                Some(log) => add(KEPT[log], megabytes),
                None => {
                    let is_slot = CHECKPOINT_SLOTS.iter().any(|slot| entry.file_name() == *slot);
                    add("disk_files", if is_slot { 0.0 } else { 1.0 });
                    add("disk_mb", megabytes);
                }
            }
            dirs.extend(metadata.is_dir().then_some(path));
        }
    }
    gauges
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_kept_logs_are_set_apart() {
        let data = tempfile::tempdir().unwrap();
        for (group, megabytes) in [("0-0", 1), ("20-0", 2), ("21-5", 3), ("200-0", 4)] {
            let dir = data.path().join("groups").join(group);
            fs::create_dir_all(&dir).unwrap();
            let mut bytes = vec![0; megabytes * 1_000_000];
            rand::Rng::fill_bytes(&mut rand::rng(), &mut bytes);
            fs::write(dir.join("0.seg"), bytes).unwrap();
            fs::write(dir.join("state-a"), []).unwrap();
        }
        let gauges = disk(data.path(), KeptTopics { trail: TopicId(20), archive: TopicId(21) });
        assert_eq!(KEPT.map(|name| gauges[name].round()), [2.0, 3.0, 1.0]);
        assert_eq!((gauges["disk_files"], gauges["disk_mb"].round()), (3.0, 4.0));
    }
}
