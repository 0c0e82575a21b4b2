//! `asof backup` and `asof restore`.
//!
//! A backup is a directory. `manifest` says what is in it, `files` reads and writes it, `save`
//! fills it from a cluster, and `restore` fills a cluster from it.

mod files;
mod manifest;
mod restore;
mod save;
mod schemas;

use serde_json::json;

use self::manifest::Manifest;
pub use self::{restore::Restore, save::Backup};
use crate::{
    failure::Failure,
    output::{count, print, say},
};

/// How many partitions are copied at once.
const CONCURRENT_PARTITIONS: usize = 8;

/// Says what was `done` with what the manifest lists.
fn report(done: &str, manifest: &Manifest, as_json: bool) -> Result<(), Failure> {
    report_records(done, manifest, manifest.records(), as_json)
}

/// The same, where it was done with only this many of the `records`.
fn report_records(
    done: &str,
    manifest: &Manifest,
    records: u64,
    as_json: bool,
) -> Result<(), Failure> {
    let Manifest { id, topics, groups, schemas, .. } = manifest;
    let (topics, groups) = (topics.len() as u64, groups.len() as u64);
    if as_json {
        let summary = json!({
            "backup": id, "topics": topics, "records": records, "groups": groups, "schemas": schemas,
        });
        return print(|output| output.json(&summary));
    }
    say(format_args!(
        "{done} {} in {}, {} and {} (backup {id}).",
        count(records, "record"),
        count(topics, "topic"),
        count(groups, "group"),
        count(*schemas, "schema"),
    ));
    Ok(())
}
