//! `asof inspect`: what a stopped node's files hold, and what is wrong with them.
//!
//! Invariant: nothing is written, and the exit status is 0 only if every check passed.

use std::{
    io::{self, BufWriter, Write},
    path::PathBuf,
};

use anyhow::{Context, anyhow};
use asof_log::{GroupInspection, Inspection, OpenError, Problem, Severity};
use asof_proto::GroupId;
use clap::Args;
use serde_json::{Value, json};

use crate::commands::{Failure, plain};

#[derive(Args)]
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
        let found = asof_log::inspect(&dir).map_err(|error| match error {
            OpenError::NotADataDirectory { .. } => anyhow!(
                "{dir:?} is not an Asof data directory; name the --data of one `asof serve`, \
                 or a node-N inside that of `asof dev`"
            ),
            error => anyhow!("cannot inspect {dir:?}: {error}"),
        })?;
        let mut out = BufWriter::new(io::stdout().lock());
        let written =
            if json { writeln!(out, "{}", as_json(&found)) } else { write_text(&mut out, &found) };
        match written.and_then(|()| out.flush()) {
            // The verdict stands even if nobody read to the end.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.context("cannot write the report")?,
        }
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

fn write_text(out: &mut impl Write, found: &Inspection) -> io::Result<()> {
    let identity = asof_node::describe_identity(&found.node_state);
    let stop = if found.clean_shutdown { "stopped cleanly" } else { "did not stop cleanly" };
    writeln!(
        out,
        "{}; format {}; {stop}",
        identity.as_deref().unwrap_or("no identity"),
        found.format
    )?;
    let mut row = |[group, entries, offsets, bytes, last]: [&str; 5]| {
        writeln!(out, "{group:<10} {entries:>10} {offsets:>20} {bytes:>14}  {last}")
    };
    row(["GROUP", "ENTRIES", "OFFSETS", "BYTES", "LAST ENTRY"])?;
    for group in &found.groups {
        let offsets = group.first_offset.zip(group.end_offset);
        row([
            &name(group.id),
            &group.entries.to_string(),
            &offsets.map_or("-".into(), |(first, end)| format!("{first}..{end}")),
            &group.bytes.to_string(),
            &group.last_id.map_or("-".into(), |id| id.to_string()),
        ])?;
    }
    for Problem { severity, file, position, description, .. } in &found.problems {
        writeln!(
            out,
            "{}: {} at byte {position}: {}",
            label(*severity),
            plain(file),
            plain(description)
        )?;
    }
    if found.problems.is_empty() {
        writeln!(out, "Every checksum holds.")?;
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
            "first_offset": group.first_offset.map(|offset| offset.0),
            "end_offset": group.end_offset.map(|offset| offset.0),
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
