//! `asof offsets`. Invariant: an end is called live only if a quorum has just confirmed it.

use asof_client::PartitionOffsets;
use serde::Serialize;

use super::Connection;
use crate::{
    failure::Failure,
    output::{count, or_dash, print},
};

#[derive(clap::Args)]
#[command(after_help = "\
A frozen partition has no leader with a quorum. Its end is the last one known to be committed, \
and the exit status is 3.

Example:
  asof offsets events --json")]
pub struct Offsets {
    /// The topic
    topic: String,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Line {
    partition: u32,
    start: u64,
    end: u64,
    leader: Option<u32>,
    state: &'static str,
}

impl Line {
    fn new(offsets: &PartitionOffsets) -> Self {
        Self {
            partition: offsets.partition,
            start: offsets.start.0,
            end: offsets.end.0,
            leader: offsets.leader.map(|leader| leader.0),
            state: if offsets.is_frozen() { "frozen" } else { "live" },
        }
    }

    fn cells(self) -> [String; 5] {
        let (start, end) = (self.start.to_string(), self.end.to_string());
        [self.partition.to_string(), start, end, or_dash(self.leader), self.state.into()]
    }
}

impl Offsets {
    pub async fn run(self) -> Result<(), Failure> {
        let offsets = self.connection.client()?.offsets(&self.topic).await?;
        let mut lines = offsets.iter().map(Line::new);
        print(|output| match self.connection.json {
            true => lines.try_for_each(|line| output.json(&line)),
            false => output
                .table(["PARTITION", "START", "END", "LEADER", "STATE"], lines.map(Line::cells)),
        })?;
        match offsets.iter().filter(|offsets| offsets.is_frozen()).count() {
            0 => Ok(()),
            frozen => Err(Failure::frozen(format!(
                "{} frozen: the end shown is the last one known to be committed",
                count(frozen as u64, "partition")
            ))),
        }
    }
}
