//! `asof cut`.

use std::io;

use serde_json::{Value, json};

use super::Connection;
use crate::{
    failure::Failure,
    output::{Output, confirm, count, print, say, time},
};

pub const EXAMPLES: &str = "\
A cut holds everything committed before it was asked for, and never an output without its inputs \
from the same topics. Until it is deleted, its topics lose no record: retention and compaction \
wait, and trims and deletion are refused.

Examples:
  asof cut create month-end orders invoices
  asof consume invoices --as-of month-end
  asof cut delete month-end";

#[derive(clap::Subcommand)]
pub enum Cut {
    /// Fix a position across topics
    #[command(after_help = "Example:\n  asof cut create month-end orders invoices")]
    Create {
        /// What to call it
        name: String,
        /// The topics
        #[arg(required = true, value_name = "TOPIC")]
        topics: Vec<String>,
        #[command(flatten)]
        connection: Connection,
    },
    /// List the cuts
    #[command(after_help = "Example:\n  asof cut list --json")]
    List {
        #[command(flatten)]
        connection: Connection,
    },
    /// Show the offsets that a cut holds
    #[command(after_help = "Example:\n  asof cut describe month-end")]
    Describe {
        /// The cut
        name: String,
        #[command(flatten)]
        connection: Connection,
    },
    /// Delete a cut, so that its topics can lose records again
    #[command(after_help = "Example:\n  asof cut delete month-end --yes")]
    Delete {
        /// The cut
        name: String,
        /// Do not ask first
        #[arg(long, short)]
        yes: bool,
        #[command(flatten)]
        connection: Connection,
    },
}

impl Cut {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Create { name, topics, connection } => {
                let cut = connection.client()?.create_cut(&name, topics).await?;
                print(|output| describe(output, &cut, connection.json))
            }
            Self::List { connection } => {
                let cuts = connection.client()?.list_cuts().await?;
                print(|output| list(output, &cuts, connection.json))
            }
            Self::Describe { name, connection } => {
                let cut = connection.client()?.describe_cut(&name).await?;
                print(|output| describe(output, &cut, connection.json))
            }
            Self::Delete { name, yes, connection } => {
                let client = connection.client()?;
                if !yes {
                    let topics =
                        count(client.describe_cut(&name).await?.topics.len() as u64, "topic");
                    let question =
                        format!("Delete cut {name}, and let retention resume in {topics}?");
                    confirm(question, "delete the cut")?;
                }
                client.delete_cut(&name).await?;
                if connection.json {
                    return print(|output| output.json(&json!({"name": name})));
                }
                say(format_args!("Deleted cut {name}."));
                Ok(())
            }
        }
    }
}

/// Each partition's topic, number, start and end.
fn ranges(cut: &asof_client::Cut) -> impl Iterator<Item = (&str, usize, u64, u64)> {
    cut.topics.iter().flat_map(|(topic, partitions)| {
        partitions.iter().enumerate().map(|(p, held)| (topic.as_str(), p, held.start.0, held.end.0))
    })
}

fn as_json(cut: &asof_client::Cut) -> Value {
    let partitions = ranges(cut).map(|(topic, partition, start, end)| {
        json!({"topic": topic, "partition": partition, "start": start, "end": end})
    });
    json!({"name": cut.name, "timestamp": cut.timestamp, "partitions": Value::from_iter(partitions)})
}

fn describe(output: &mut Output, cut: &asof_client::Cut, json: bool) -> io::Result<()> {
    if json {
        return output.json(&as_json(cut));
    }
    output.line(format_args!("Cut {}, made {}", cut.name, time(cut.timestamp)))?;
    let rows = ranges(cut).map(|(topic, partition, start, end)| {
        [topic.into(), partition.to_string(), start.to_string(), end.to_string()]
    });
    output.table(["TOPIC", "PARTITION", "START", "END"], rows)
}

fn list(output: &mut Output, cuts: &[asof_client::Cut], json: bool) -> io::Result<()> {
    if json {
        return cuts.iter().try_for_each(|cut| output.json(&as_json(cut)));
    }
    if cuts.is_empty() {
        say("There are no cuts. `asof cut create NAME TOPIC...` makes one.");
        return Ok(());
    }
    let rows = cuts.iter().map(|cut| {
        let topics: Vec<_> = cut.topics.keys().map(String::as_str).collect();
        [cut.name.clone(), time(cut.timestamp), topics.join(",")]
    });
    output.table(["NAME", "MADE", "TOPICS"], rows)
}
