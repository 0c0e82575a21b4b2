//! `asof topic trim`. Invariant: the offsets are fixed before anyone is asked, so records that
//! arrive meanwhile are never removed, and a bad offset for one partition trims none.

use asof_client::{Client, Offset, PartitionOffsets, Start};
use serde_json::json;

use crate::{
    commands::Connection,
    failure::Failure,
    output::{confirm, count, print, say},
    values::parse_start,
};

#[derive(clap::Args)]
#[command(after_help = "\
The remaining records keep their offsets. With a time, each partition is trimmed up to its first \
record from that time or later.

Examples:
  asof topic trim events --before 2026-01-01T00:00:00Z
  asof topic trim events --partition 0 --before 1000 --yes")]
pub struct Trim {
    /// The topic
    name: String,

    /// Trim only this partition [default: all]
    #[arg(long, value_name = "P")]
    partition: Option<u32>,

    /// Remove the records before this: an offset, an RFC 3339 time, or end
    #[arg(long, value_name = "WHERE", value_parser = parse_before)]
    before: Start,

    /// Do not ask first
    #[arg(long, short)]
    yes: bool,

    #[command(flatten)]
    connection: Connection,
}

fn parse_before(text: &str) -> Result<Start, &'static str> {
    match (text, parse_start(text)) {
        ("end", _) => Ok(Start::Latest),
        (_, Ok(start @ (Start::Offset(_) | Start::Time(_)))) => Ok(start),
        _ => Err("give end, an offset, or a time with its zone: 2026-01-31T09:00:00Z"),
    }
}

impl Trim {
    pub async fn run(self) -> Result<(), Failure> {
        let (client, name) = (self.connection.client()?, &self.name);
        let topic = client.describe_topic(name).await?.topic;
        let partitions = match self.partition {
            Some(partition) => vec![client.partition_offsets(name, partition).await?],
            None => client.offsets(name).await?,
        };
        let mut cuts = Vec::new();
        for offsets in partitions {
            cuts.push((offsets, self.cut(&client, offsets).await?));
        }
        if !self.yes {
            let doomed: u64 = cuts.iter().map(|(at, cut)| cut.0.saturating_sub(at.start.0)).sum();
            let question = format!("Remove {} from topic {name}?", count(doomed, "record"));
            confirm(question, "trim the topic")?;
        }
        for (PartitionOffsets { partition, .. }, cut) in cuts {
            let start = client.trim(&topic, partition, cut).await?;
            match self.connection.json {
                true => print(|it| it.json(&json!({"partition": partition, "start": start.0})))?,
                false => say(format_args!("{name}/{partition} starts at offset {start}.")),
            }
        }
        Ok(())
    }

    async fn cut(&self, client: &Client, offsets: PartitionOffsets) -> Result<Offset, Failure> {
        let (name, PartitionOffsets { partition, end, .. }) = (&self.name, offsets);
        match self.before {
            _ if offsets.is_frozen() => {
                Err(Failure::frozen(format!("{name}/{partition} is frozen")))
            }
            Start::Offset(offset) if offset > end => Err(Failure::refused(format!(
                "offset {offset} is out of range: {name}/{partition} ends at {end}"
            ))),
            Start::Offset(offset) => Ok(offset),
            Start::Time(_) => {
                Ok(client.reader(name, partition).from(self.before).open().await?.start())
            }
            _ => Ok(end),
        }
    }
}
