//! `asof claim`.

use asof_client::Topic;
use serde::Serialize;

use super::Connection;
use crate::{
    failure::Failure,
    output::{count, print, say},
    values::parse_claim,
};

pub const EXAMPLES: &str = "\
A claimed partition takes records only from writers that name the claim. A claim lasts until it is \
released, or a later one replaces it.

Examples:
  claim=$(asof claim take ledger)
  echo opened | asof produce ledger --claim \"$claim\"
  asof claim list ledger
  asof claim release ledger \"$claim\"";

#[derive(clap::Subcommand)]
pub enum Claim {
    /// Claim a partition, which fences every other writer, and print the claim's number
    #[command(after_help = "Example:\n  asof claim take ledger --partition 0")]
    Take(Place),
    /// Give up the current claim, so that writers need none
    #[command(after_help = "Example:\n  asof claim release ledger 7")]
    Release {
        #[command(flatten)]
        place: Place,

        /// The claim's number
        #[arg(value_parser = parse_claim)]
        claim: u64,
    },
    /// Show a topic's claimed partitions
    #[command(after_help = "Example:\n  asof claim list ledger")]
    List {
        /// The topic
        topic: String,

        #[command(flatten)]
        connection: Connection,
    },
}

#[derive(clap::Args)]
pub struct Place {
    /// The topic
    topic: String,

    /// The partition, if the topic has more than one
    #[arg(long, value_name = "P")]
    partition: Option<u32>,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Line {
    partition: u32,
    claim: u64,
    end: u64,
}

/// The partition that was named, or else the topic's only one.
pub(super) fn one_partition(topic: &Topic, named: Option<u32>) -> Result<u32, Failure> {
    let Topic { name, partitions, .. } = topic;
    named.or((*partitions == 1).then_some(0)).ok_or_else(|| {
        Failure::usage(format!(
            "topic {name:?} has {partitions} partitions: name one with --partition"
        ))
    })
}

impl Place {
    async fn find(&self) -> Result<(asof_client::Client, u32), Failure> {
        let client = self.connection.client()?;
        let topic = client.describe_topic(&self.topic).await?.topic;
        Ok((client, one_partition(&topic, self.partition)?))
    }
}

impl Claim {
    pub async fn run(self) -> Result<(), Failure> {
        match self {
            Self::Take(place) => {
                let (client, partition) = place.find().await?;
                let made = client.claim(&place.topic, partition).await?;
                let line = Line { partition, claim: made.number, end: made.end.0 };
                say(format_args!(
                    "Claimed partition {partition}, which ends at offset {}.",
                    line.end
                ));
                print(|output| match place.connection.json {
                    true => output.json(&line),
                    false => output.line(line.claim),
                })
            }
            Self::Release { place, claim } => {
                let (client, partition) = place.find().await?;
                client.release(&place.topic, partition, claim).await?;
                say(format_args!("Released claim {claim} on partition {partition}."));
                Ok(())
            }
            Self::List { topic, connection } => list(&topic, &connection).await,
        }
    }
}

async fn list(topic: &str, connection: &Connection) -> Result<(), Failure> {
    let offsets = connection.client()?.offsets(topic).await?;
    let mut lines = (offsets.iter())
        .filter_map(|at| Some(Line { partition: at.partition, claim: at.claim?, end: at.end.0 }));
    let cells = |line: Line| [line.partition.into(), line.claim, line.end].map(|n| n.to_string());
    print(|output| match connection.json {
        true => lines.try_for_each(|line| output.json(&line)),
        false => output.table(["PARTITION", "CLAIM", "END"], lines.map(cells)),
    })?;
    match offsets.iter().filter(|at| at.is_frozen()).count() {
        0 => Ok(()),
        frozen => Err(Failure::frozen(format!(
            "{} frozen, and not shown",
            count(frozen as u64, "partition")
        ))),
    }
}
