//! `asof inspect`: what a stopped node's files hold, and what is wrong with them.
//!
//! Invariant: nothing is written, and the exit status is 0 only if every check passed.

use std::{io, path::PathBuf};

use anyhow::anyhow;
use asof_log::{GroupInspection, Inspection, OpenError, Problem, Severity};
use asof_proto::GroupId;
use clap::Args;
use serde_json::{Value, json};

use crate::{
    failure::Failure,
    output::{Output, or_dash, print, spinner},
};

#[derive(Args)]
#[command(after_help = "\
Nothing is written. The exit status is 0 only if every check passes.

Example:
  asof inspect /var/lib/asof")]
pub struct Inspect {
    /// The node's data directory
    dir: PathBuf,

    /// Print one JSON object, with every group and problem
    #[arg(long)]
    json: bool,
}

impl Inspect {
    pub fn run(self) -> Result<(), Failure> {
        let Self { dir, json } = self;
        let waiting = spinner("checking every file");
        let found = asof_log::inspect(&dir).map_err(|error| match error {
            OpenError::NotADataDirectory { .. } => anyhow!(
                "{dir:?} is not an Asof data directory; name the --data of one `asof serve`, \
                 or a node-N inside that of `asof dev`"
            ),
            OpenError::Locked => {
                anyhow!("another process is using {dir:?}; stop it, or run `asof status --verify`")
            }
            OpenError::Io(_) if matches!(dir.try_exists(), Ok(false)) => {
                anyhow!("{dir:?} does not exist")
            }
            error => anyhow!("cannot inspect {dir:?}: {error}"),
        })?;
        drop(waiting);
        print(|output| if json { output.json(&as_json(&found)) } else { show(output, &found) })?;
        let advice = match found.problems.iter().map(|problem| problem.severity).max() {
            None => return Ok(()),
            Some(Severity::Harmless) => "nothing is lost",
            Some(Severity::Loss) => "the node needs its peers to get some of it back",
        };
        Err(anyhow!(
            "{dir:?} is damaged, and {advice}; start the node and run `asof status --verify`"
        )
        .into())
    }
}

fn show(output: &mut Output, found: &Inspection) -> io::Result<()> {
    let identity = asof_node::describe_identity(&found.node_state);
    let identity = identity.as_deref().unwrap_or("no identity");
    let stop = if found.clean_shutdown { "stopped cleanly" } else { "did not stop cleanly" };
    output.line(format_args!("{identity}; format {}; {stop}", found.format))?;
    let rows = found.groups.iter().map(|group| {
        let offsets = group.first_offset.zip(group.end_offset);
        [
            name(group.id),
            group.entries.to_string(),
            or_dash(offsets.map(|(first, end)| format!("{first}..{end}"))),
            group.bytes.to_string(),
            or_dash(group.last_id),
        ]
    });
    output.table(["GROUP", "ENTRIES", "OFFSETS", "BYTES", "LAST ENTRY"], rows)?;
    for Problem { severity, file, position, description, .. } in &found.problems {
        let severity = label(*severity);
        output.line(format_args!("{severity}: {file} at byte {position}: {description}"))?;
    }
    if found.problems.is_empty() {
        output.line("Every checksum holds.")?;
    }
    Ok(())
}

fn as_json(found: &Inspection) -> Value {
    let group = |group: &GroupInspection| {
        json!({
            "group": name(group.id),
            "entries": group.entries,
            "records": group.records,
            "bytes": group.bytes,
            "segments": group.segments,
            "start": group.first_offset.map(|offset| offset.0),
            "end": group.end_offset.map(|offset| offset.0),
            "last_index": group.last_id.map(|id| id.index.0),
            "committed_index": group.committed.map(|id| id.index.0),
            "damaged_index": group.damaged.map(|id| id.index.0),
            "term": group.vote.map(|vote| vote.term.0),
        })
    };
    let problem = |problem: &Problem| {
        json!({
            "severity": label(problem.severity),
            "file": problem.file,
            "position": problem.position,
            "group": problem.group.map(name),
            "description": problem.description,
        })
    };
    json!({
        "intact": found.problems.is_empty(),
        "identity": asof_node::describe_identity(&found.node_state),
        "format": found.format,
        "clean_shutdown": found.clean_shutdown,
        "groups": Vec::from_iter(found.groups.iter().map(group)),
        "problems": Vec::from_iter(found.problems.iter().map(problem)),
    })
}

/// `TOPIC_ID-PARTITION`. Topics' names are known only to a running node.
fn name(group: GroupId) -> String {
    if group == GroupId::METADATA { "metadata".into() } else { group.to_string() }
}

fn label(severity: Severity) -> &'static str {
    match severity {
        Severity::Harmless => "harmless",
        Severity::Loss => "loss",
    }
}
