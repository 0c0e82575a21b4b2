//! `asof audit`: tamper evidence for immutable topics.
//!
//! Invariant: every digest is computed here, from the records. No node's word for one is taken.

mod checkpoint;
mod digest;
mod fates;
mod verify;

use asof_client::{Client, Offset, PartitionOffsets, Reason, Start, Stop};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use serde_json::json;

use self::{
    checkpoint::{Checkpoint, Span},
    digest::Digest,
};
use super::Connection;
use crate::{
    failure::Failure,
    output::{count, counting_bar, print, say},
};

const DEFAULT_TRAIL: &str = "asof.audit";
const CONCURRENT_READS: usize = 8;

pub const EXAMPLES: &str = "\
Examples:
  asof audit checkpoint > friday.txt    # keep this where the cluster's operators cannot write
  asof audit verify friday.txt
  asof audit verify friday.txt --data /var/lib/asof";

#[derive(clap::Subcommand)]
pub enum Audit {
    /// Print a digest of an immutable topic's history, to keep elsewhere
    #[command(after_help = "Example:\n  asof audit checkpoint ledger > friday.txt")]
    Checkpoint {
        /// The topic
        #[arg(default_value = DEFAULT_TRAIL)]
        topic: String,

        #[command(flatten)]
        connection: Connection,
    },
    /// Check that a topic's history still extends a checkpoint
    Verify(verify::Verify),
}

impl Audit {
    pub async fn run(self) -> Result<(), Failure> {
        let (topic, connection) = match self {
            Self::Checkpoint { topic, connection } => (topic, connection),
            Self::Verify(verify) => return verify.run().await,
        };
        let checkpoint = take_checkpoint(&connection.client()?, topic).await?;
        let (topic, word) = (&checkpoint.topic, checkpoint.to_string());
        let records: u64 = checkpoint.spans.iter().map(Span::records).sum();
        if connection.json {
            let line = json!({"topic": topic, "records": records, "checkpoint": word});
            return print(|output| output.json(&line));
        }
        print(|output| output.line(word))?;
        say(format_args!("This covers {} of {topic}.", count(records, "record")));
        Ok(())
    }
}

async fn take_checkpoint(client: &Client, topic: String) -> Result<Checkpoint, Failure> {
    let described = match client.describe_topic(&topic).await {
        Err(error) if error.reason() == Some(Reason::UnknownTopic) && topic == DEFAULT_TRAIL => {
            return Err(Failure::refused(format!("there is no audit trail {topic:?} yet")).note(
                "`asof topic alter NAME --set audit.required=true` mirrors a topic's records to it.",
            ));
        }
        described => described?.topic,
    };
    if described.settings.get("immutable").is_none_or(|value| value != "true") {
        return Err(Failure::refused(format!(
            "{topic:?} is not immutable, so its records may rightly go; `asof topic alter \
             {topic} --set immutable=true` makes it so, for good"
        )));
    }
    let offsets = client.offsets(&topic).await?;
    if let Some(frozen) = offsets.iter().find(|offsets| offsets.is_frozen()) {
        let partition = frozen.partition;
        return Err(Failure::frozen(format!("{topic}/{partition} is frozen: its end is unknown")));
    }
    let name = &topic;
    let records = offsets.iter().map(|at| at.end.0.saturating_sub(at.start.0)).sum();
    let bar = &counting_bar("Reading", records, "records");
    let span = |PartitionOffsets { partition, start, end, .. }| async move {
        let sha256 = digest_online(client, name, partition, start, end, bar).await?;
        Ok::<_, Failure>(Span { start, end, sha256 })
    };
    let spans = stream::iter(offsets).map(span).buffered(CONCURRENT_READS).try_collect().await?;
    Ok(Checkpoint { topic, topic_id: described.id, spans })
}

async fn digest_online(
    client: &Client,
    topic: &str,
    partition: u32,
    start: Offset,
    end: Offset,
    bar: &ProgressBar,
) -> Result<String, asof_client::Error> {
    let mut digest = Digest::new(topic, partition);
    if start < end {
        let reader = client.reader(topic, partition).from(Start::Offset(start));
        let mut reader = reader.until(Stop::Offset(end)).open().await?;
        while let Some(record) = reader.try_next().await? {
            let fields = [record.key.as_deref(), record.value.as_deref()];
            digest.add(record.offset, record.timestamp, fields, &record.headers);
            bar.inc(1);
        }
    }
    Ok(digest.finish())
}
