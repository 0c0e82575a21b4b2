//! `asof settle`. Invariant: a record is called "sealed" only once it can never commit.

use asof_client::{Settlement, TokenRun};
use futures_util::future::join_all;
use serde::Serialize;

use super::Connection;
use crate::{
    failure::Failure,
    output::{count, print},
};

#[derive(clap::Args)]
#[command(after_help = "\
Prints a line for each of the token's records, in the order they were sent. A record that has \
not committed is sealed, so that it never will. It is safe to repeat.

Exit status: 0 if all are committed, 3 if some are sealed, 4 if some are still unknown.

Example, with the token that `asof produce` printed:
  asof settle v1:events:16:0:5312461218331790101:7:120:2:92df06d5")]
pub struct Settle {
    /// Tokens from `asof produce`
    #[arg(required = true, value_name = "TOKEN")]
    tokens: Vec<TokenRun>,

    #[command(flatten)]
    connection: Connection,
}

#[derive(Serialize)]
struct Line {
    partition: u32,
    offset: Option<u64>,
    outcome: &'static str,
}

impl Settle {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.connection.client()?;
        let answers = join_all(self.tokens.iter().map(|run| client.settle_run(run))).await;
        let answers: Vec<_> = answers
            .into_iter()
            .collect::<Result<_, _>>()
            .map_err(|error| Failure::unknown(format!("the outcome is still unknown: {error}")))?;
        let (mut sealed, mut too_late) = (0u64, 0u64);
        let mut lines = self.tokens.iter().zip(answers).flat_map(|(run, settlements)| {
            settlements.map(|settlement| (run.first().partition(), settlement))
        });
        let mut next_line = || {
            let (partition, settlement) = lines.next()?;
            let (offset, outcome) = match settlement {
                Settlement::Committed(offset) => (Some(offset.0), "committed"),
                Settlement::Sealed => (None, "sealed"),
                Settlement::TooLate => (None, "too_late"),
            };
            sealed += u64::from(settlement == Settlement::Sealed);
            too_late += u64::from(settlement == Settlement::TooLate);
            Some(Line { partition, offset, outcome })
        };
        print(|output| {
            std::iter::from_fn(&mut next_line).try_for_each(|line| match line.offset {
                _ if self.connection.json => output.json(&line),
                Some(offset) => output
                    .line(format_args!("committed: partition {}, offset {offset}", line.partition)),
                None => output.line(line.outcome.replace('_', " ")),
            })
        })?;
        // The exit status covers the lines that a closed pipe left unprinted.
        while next_line().is_some() {}
        if too_late > 0 {
            return Err(Failure::unknown(format!(
                "it is too late to tell for {}: nothing more can commit, \
                 but only reading the topic shows what did",
                count(too_late, "record")
            )));
        }
        if sealed > 0 {
            let sealed = count(sealed, "record");
            return Err(Failure::refused(format!("{sealed} not written, and never will be")));
        }
        Ok(())
    }
}
