//! `asof audit verify`. Invariant: the exit status is 0 only if every record that was asked
//! about has been read, and is as the checkpoint says.

use std::{
    io,
    path::{Path, PathBuf},
};

use asof_client::{Client, Offset, PartitionOffsets, TopicId};
use asof_log::Stopped;
use asof_proto::GroupId;
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::{
    CONCURRENT_READS,
    checkpoint::{Checkpoint, PREFIX, Span},
    digest::Digest,
    digest_online,
    fates::Fates,
};
use crate::{
    commands::Connection,
    failure::Failure,
    output::{count, counting_bar, print, say, spinner},
    small_file,
};

/// Several times the checkpoint of the largest topic.
const MAX_FILE_BYTES: usize = 64 << 20;

#[derive(clap::Args)]
#[command(after_help = "\
Exit status: 0 if history extends the checkpoint; 1 if a record was changed or removed, or on \
another error; 3 if nothing was found wrong but some records could not be checked.

Examples:
  asof audit verify friday.txt
  asof audit verify friday.txt --data /var/lib/asof")]
pub struct Verify {
    /// What `asof audit checkpoint` printed, or a file that holds it, or - for standard input
    checkpoint: PathBuf,

    /// Read this stopped node's data directory, and no cluster
    #[arg(long, value_name = "DIR")]
    data: Option<PathBuf>,

    /// With --data: the topic's id there, if it was restored into another cluster
    #[arg(long, value_name = "ID", requires = "data")]
    topic_id: Option<u64>,

    /// Check only these partitions, as for a node that does not hold them all
    #[arg(long, value_name = "P,...", value_delimiter = ',')]
    partition: Vec<u32>,

    #[command(flatten)]
    connection: Connection,
}

enum Finding {
    Intact,
    Altered,
    Missing(String),
    Unchecked(String),
}

impl Finding {
    fn compare(span: &Span, sha256: &str) -> Self {
        if span.sha256 == sha256 { Self::Intact } else { Self::Altered }
    }

    /// A word, and what lies behind it.
    fn explain(&self) -> (&'static str, &str) {
        match self {
            Self::Intact => ("intact", ""),
            Self::Altered => ("altered", "the records are not those that were checkpointed"),
            Self::Missing(why) => ("missing", why),
            Self::Unchecked(why) => ("unchecked", why),
        }
    }
}

impl Verify {
    pub async fn run(self) -> Result<(), Failure> {
        let Checkpoint { topic, topic_id, spans } = load(&self.checkpoint)?;
        if let Some(partition) = self.partition.iter().find(|&&p| p as usize >= spans.len()) {
            return Err(Failure::usage(format!("the checkpoint has no partition {partition}")));
        }
        let is_wanted =
            |partition| self.partition.is_empty() || self.partition.contains(&partition);
        let spans: Vec<(u32, Span)> = (0..).zip(spans).filter(|(p, _)| is_wanted(*p)).collect();
        let findings = match &self.data {
            Some(dir) => {
                let stopped = Stopped::open(dir)
                    .map_err(|error| Failure::other(format!("cannot read {dir:?}: {error}")))?;
                let _waiting = spinner("reading the node's files");
                let id = self.topic_id.map_or(topic_id, TopicId);
                let check = |(partition, span): &(u32, Span)| {
                    let group = GroupId { topic: id, partition: *partition };
                    check_stored(&stopped, &topic, group, span)
                        .unwrap_or_else(|error| Finding::Unchecked(error.to_string()))
                };
                spans.iter().map(check).collect()
            }
            None => check_online(&self.connection.client()?, &topic, &spans).await?,
        };
        self.report(&topic, &spans, &findings)
    }

    fn report(
        &self,
        topic: &str,
        spans: &[(u32, Span)],
        findings: &[Finding],
    ) -> Result<(), Failure> {
        let mut rows = spans.iter().zip(findings.iter().map(Finding::explain));
        print(|output| {
            match self.connection.json {
            true => rows.try_for_each(|((partition, span), (state, why))| {
                let (start, end) = (span.start.0, span.end.0);
                let detail = Some(why).filter(|why| !why.is_empty());
                output.json(&json!({
                    "partition": partition, "start": start, "end": end, "state": state, "detail": detail,
                }))
            }),
            false => output.table(
                ["PARTITION", "OFFSETS", "STATE", ""],
                rows.map(|((partition, Span { start, end, .. }), (state, why))| {
                    [partition.to_string(), format!("{start}..{end}"), state.into(), why.into()]
                }),
            ),
        }
        })?;
        if findings.iter().any(|it| matches!(it, Finding::Altered | Finding::Missing(_))) {
            return Err(Failure::other(format!("{topic} does not extend the checkpoint")));
        } else if findings.iter().any(|it| matches!(it, Finding::Unchecked(_))) {
            return Err(Failure::refused(format!("some of {topic} could not be checked")));
        }
        let records = count(spans.iter().map(|(_, span)| span.records()).sum::<u64>(), "record");
        say(format_args!("{topic} extends the checkpoint: {records} checked."));
        Ok(())
    }
}

fn load(given: &Path) -> Result<Checkpoint, Failure> {
    let literal = given.to_str().filter(|text| text.starts_with(PREFIX) && text.contains(':'));
    if let Some(text) = literal {
        return text.parse().map_err(Failure::usage);
    }
    let bytes = small_file::read(given, MAX_FILE_BYTES).map_err(Failure::usage)?;
    let mut bytes =
        bytes.ok_or_else(|| Failure::usage(format!("{given:?} is too large for a checkpoint")))?;
    // A checkpoint is ASCII, so this is enough to read the UTF-16 that PowerShell writes.
    bytes.retain(|&byte| byte != 0);
    let parsed = String::from_utf8_lossy(&bytes).parse();
    parsed.map_err(|why| Failure::usage(format!("cannot use {given:?}: {why}")))
}

async fn check_online(
    client: &Client,
    topic: &str,
    spans: &[(u32, Span)],
) -> Result<Vec<Finding>, Failure> {
    let offsets = &match client.offsets(topic).await {
        Err(error) if error.reason() == Some(asof_client::Reason::UnknownTopic) => Vec::new(),
        offsets => offsets?,
    };
    let records = spans.iter().map(|(_, span)| span.records()).sum();
    let bar = &counting_bar("Verifying", records, "records");
    let check = async |&(partition, ref span): &(u32, Span)| {
        let Some(now) = offsets.get(partition as usize) else {
            return Finding::Missing("the partition does not exist".into());
        };
        let &PartitionOffsets { start, end, .. } = now;
        if start > span.start {
            return Finding::Missing(format!("it now starts at {start}"));
        } else if end < span.end && now.is_frozen() {
            return Finding::Unchecked(format!("it is frozen, and known only up to {end}"));
        } else if end < span.end {
            return Finding::Missing(format!("it now ends at {end}"));
        }
        match digest_online(client, topic, partition, span.start, span.end, bar).await {
            Ok(sha256) => Finding::compare(span, &sha256),
            Err(error) => Finding::Unchecked(error.to_string()),
        }
    };
    Ok(stream::iter(spans).map(check).buffered(CONCURRENT_READS).collect().await)
}

fn check_stored(
    stopped: &Stopped,
    topic: &str,
    group: GroupId,
    span: &Span,
) -> io::Result<Finding> {
    if !stopped.holds(group) {
        return Ok(Finding::Unchecked("this node has no replica of it".into()));
    }
    let (mut digest, mut next) = (Digest::new(topic, group.partition), span.start);
    let (mut entries, mut last_read, mut fates) = (stopped.entries(group), None, None::<Fates>);
    while next < span.end {
        let Some(entry) = entries.next().transpose()? else {
            let why = format!("this replica ends at {next}: it is behind, or was cut short");
            return Ok(Finding::Unchecked(why));
        };
        last_read = Some(entry.id.index);
        for batch in asof_node::stored_batches(&entry)? {
            let wanted = next..span.end.min(batch.end_offset());
            if wanted.is_empty() {
                continue;
            } else if batch.base_offset() > next {
                return Ok(Finding::Missing(format!("offset {next} is gone")));
            }
            next = wanted.end;
            if batch.is_control() {
                continue;
            } else if batch.is_transactional() {
                let fates = match &mut fates {
                    Some(fates) => fates,
                    none => none.insert(Fates::read(stopped, group, span.end)?),
                };
                match fates.is_committed(&batch) {
                    Some(true) => {}
                    Some(false) => continue,
                    None => {
                        let why = "this replica lacks the end of a transaction: it is behind";
                        return Ok(Finding::Unchecked(why.into()));
                    }
                }
            }
            for record in batch.records().map_err(io::Error::other)? {
                let (offset, record): (Offset, _) = record.map_err(io::Error::other)?;
                if wanted.contains(&offset) {
                    let fields = [record.key.as_deref(), record.value.as_deref()];
                    digest.add(offset, record.timestamp, fields, &record.headers);
                }
            }
        }
    }
    Ok(match Finding::compare(span, &digest.finish()) {
        Finding::Altered if last_read > stopped.committed(group) => Finding::Unchecked(
            "its records differ, but it stopped before it knew them all to be committed".into(),
        ),
        finding => finding,
    })
}
