//! `asof produce`. Invariant: however it ends, it waits for every record that
//! it has sent, and then says exactly which lines are committed.

mod account;
mod conditional;
mod input;
mod lines;

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::PathBuf,
    pin::pin,
};

use asof_client::{Client, Compression, Offset, Outcome, Producer, Receipt, TokenRun};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use futures_util::future::join_all;
use indicatif::ProgressBar;
use serde::Serialize;
use tokio::sync::{Notify, mpsc};

use super::{Connection, claim::one_partition, record_json::Format, schema::Encoding};
use crate::{
    failure::Failure,
    output::{Output, cannot_write, count, progress_bar, say},
    values::parse_claim,
};
use account::{Account, Fate, runs_in};
use conditional::Gathered;
use input::{Chunk, Parser};

/// How many chunks of input may await their outcomes.
const CHUNKS_IN_FLIGHT: usize = 256;
const INTERRUPTED_STATUS: i32 = 130;

#[derive(clap::Args)]
#[command(after_help = "\
A byte-order mark and line endings are not part of a value, and empty lines are skipped. At the \
first line that is bad or refused it stops, and says which lines are committed.

With --format records, timestamps and headers are kept. A key chooses its partition; a keyless \
record goes to the partition it came from, modulo this topic's count.

With --expect-offset, input that fits the topic's max.message.bytes is sent when it ends, and \
commits whole or not at all. Longer input goes in batches, each of which must directly follow the \
one before.

Exit status: 3 if what was not reported as committed is not written and never will be; 4 if the \
outcome of some lines is unknown, with the command that settles them.

Examples:
  asof produce events events.jsonl --key-field user --compression zstd
  echo hello | asof produce events --json
  echo 'withdrew 30' | asof produce account --expect-offset 12
  asof consume events --to-end --json | asof produce copy --format records")]
pub struct Produce {
    /// The topic
    topic: String,

    /// The input [default: standard input]
    file: Option<PathBuf>,

    /// Write everything to this partition [default: by key, or else to each in turn]
    #[arg(long, value_name = "P")]
    partition: Option<u32>,

    /// Take each record's key from this top-level field of its line, a JSON object
    #[arg(long, value_name = "NAME")]
    key_field: Option<String>,

    /// What a line is
    #[arg(long, value_enum, default_value = "lines")]
    format: Format,

    /// How to compress batches, in transit and on disk
    #[arg(long, value_name = "CODEC", default_value = "none", value_parser = codecs())]
    compression: Compression,

    /// Have the cluster mirror each committed record to the topic's audit trail
    #[arg(long)]
    audit: bool,

    /// Write only if the partition ends at this offset
    #[arg(long, value_name = "N")]
    expect_offset: Option<u64>,

    /// Write under this claim, from `asof claim take`
    #[arg(long, value_name = "NUMBER", value_parser = parse_claim)]
    claim: Option<u64>,

    #[command(flatten)]
    encoding: Encoding,

    #[command(flatten)]
    connection: Connection,
}

fn codecs() -> impl TypedValueParser<Value = Compression> {
    PossibleValuesParser::new(Compression::ALL.map(Compression::name)).try_map(|name| {
        Compression::ALL.into_iter().find(|codec| codec.name() == name).ok_or("no such codec")
    })
}

/// A chunk of input that has been sent.
struct Sent {
    receipts: Vec<(u64, Receipt)>,
    position_bytes: u64,
}

impl Produce {
    pub async fn run(self) -> Result<(), Failure> {
        if self.key_field.is_some() && self.format == Format::Records {
            return Err(Failure::usage("--key-field does not go with --format records"));
        }
        let client = self.connection.client()?;
        let (input, size_bytes) = self.open_input()?;
        let mut producer =
            client.producer(&self.topic).compression(self.compression).fail_stop(true);
        if let Some(claim) = self.claim {
            producer = producer.claim(self.partition.unwrap_or(0), claim);
        }
        let producer = producer.audit(self.audit).open().await?;
        let mut gathered = None;
        if self.expect_offset.or(self.claim).is_some() {
            let partition = one_partition(producer.topic(), self.partition)?;
            gathered = self.expect_offset.map(|offset| Gathered::new(partition, Offset(offset)));
        }
        let partitions = producer.topic().partitions;
        if let Some(partition) = self.partition.filter(|&partition| partition >= partitions) {
            let (topic, last) = (&self.topic, partitions - 1);
            let message =
                format!("topic {topic:?} has no partition {partition}: its last is {last}");
            return Err(Failure::refused(message));
        }
        let takes_records = self.format == Format::Records;
        let parser = Parser {
            encoder: self.encoding.encoder(&client, producer.topic(), takes_records).await?,
            format: self.format,
            key_field: self.key_field.clone(),
            partition: self.partition,
            partitions,
            max_message_bytes: producer.max_message_bytes(),
        };
        let (chunk_sender, chunks) = mpsc::channel(2);
        std::thread::spawn(move || parser.run(input, &chunk_sender));

        let output = self.connection.json.then(Output::new);
        let is_typing = self.reads_stdin() && io::stdin().is_terminal();
        let bar = match size_bytes {
            _ if is_typing || output.as_ref().is_some_and(Output::is_terminal) => {
                ProgressBar::hidden()
            }
            Some(_) => {
                progress_bar(size_bytes, "{wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}")
            }
            None => progress_bar(None, "{spinner} {bytes}, {bytes_per_sec}"),
        };
        let mut report = Report { account: Account::default(), output, output_error: None };
        let (sent_sender, sent) = mpsc::channel(CHUNKS_IN_FLIGHT);
        let halt = Notify::new();
        let mut blank_lines = 0;
        let (stopped, troubled) = tokio::join!(
            send(&producer, gathered, chunks, sent_sender, &halt, &mut blank_lines),
            report.follow(sent, &halt, &bar),
        );
        bar.finish_and_clear();
        let runs = report.settle(&client, troubled).await;

        let committed = count(report.account.committed(), "record");
        let output_error = match report.output_error {
            Some(error) if error.kind() != io::ErrorKind::BrokenPipe => Some(cannot_write(error)),
            Some(_) if stopped.is_err() => {
                Some(Failure::other("standard output was closed before the input ended"))
            }
            _ => None,
        };
        let was_empty = report.account.committed() == 0;
        report.account.conclude(output_error.or(stopped.err()), &runs)?;
        if was_empty && self.expect_offset.or(self.claim).is_some() {
            let partition = one_partition(producer.topic(), self.partition)?;
            let now = client.partition_offsets(&self.topic, partition).await?;
            conditional::check_alone(&now, self.expect_offset.map(Offset), self.claim)?;
        }
        match blank_lines {
            0 => say(format_args!("Committed {committed}.")),
            _ => say(format_args!(
                "Committed {committed}; skipped {}.",
                count(blank_lines, "blank line")
            )),
        }
        Ok(())
    }

    fn reads_stdin(&self) -> bool {
        self.file.as_ref().is_none_or(|path| path.as_os_str() == "-")
    }

    /// The input, and its size if that is known.
    fn open_input(&self) -> Result<(Box<dyn Read + Send>, Option<u64>), Failure> {
        let Some(path) = self.file.as_ref().filter(|_| !self.reads_stdin()) else {
            return Ok((Box::new(io::stdin()), None));
        };
        let cannot = |error| Failure::other(format!("cannot read {}: {error}", path.display()));
        let file = File::open(path).map_err(cannot)?;
        let metadata = file.metadata().map_err(cannot)?;
        if metadata.is_dir() {
            return Err(cannot(io::ErrorKind::IsADirectory.into()));
        }
        Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
    }
}

/// Sends the input. An error says why it stopped short of the end.
async fn send(
    producer: &Producer,
    mut gathered: Option<Gathered>,
    mut chunks: mpsc::Receiver<Result<Chunk, Failure>>,
    sent: mpsc::Sender<Sent>,
    halt: &Notify,
    blank_lines: &mut u64,
) -> Result<(), Failure> {
    let halted = || Failure::refused("contact was lost before the end of the input");
    let mut interrupt = pin!(tokio::signal::ctrl_c());
    let mut position_bytes = 0;
    loop {
        let chunk = tokio::select! {
            biased;
            () = halt.notified() => return Err(halted()),
            Ok(()) = &mut interrupt => {
                say("Waiting for what has been sent. Ctrl-C again leaves its outcome unknown.");
                tokio::spawn(async {
                    tokio::signal::ctrl_c().await.map(|()| std::process::exit(INTERRUPTED_STATUS))
                });
                return Err(Failure::other("interrupted"));
            }
            chunk = chunks.recv() => match chunk {
                Some(chunk) => chunk?,
                None => break,
            },
        };
        *blank_lines += chunk.blank_lines;
        position_bytes = chunk.position_bytes;
        let mut receipts = Vec::with_capacity(chunk.records.len());
        let mut is_refused = false;
        for (line, record) in chunk.records {
            match &mut gathered {
                Some(gathered) => receipts.extend(gathered.add(producer, line, record).await),
                None => receipts.push((line, producer.send(record).await)),
            }
            let last = receipts.last().and_then(|(_, receipt)| receipt.outcome());
            is_refused = matches!(last, Some(Outcome::Refused(_)));
            if is_refused {
                break;
            }
        }
        if sent.send(Sent { receipts, position_bytes }).await.is_err() || is_refused {
            return Err(halted());
        }
    }
    let Some(mut gathered) = gathered else { return Ok(()) };
    let receipts = gathered.send(producer).await;
    sent.send(Sent { receipts, position_bytes }).await.map_err(|_| halted())
}

#[derive(Serialize)]
struct Acknowledgement {
    partition: u32,
    offset: u64,
}

struct Report {
    account: Account,
    /// Where acknowledgements go, if they are wanted.
    output: Option<Output>,
    output_error: Option<io::Error>,
}

impl Report {
    /// Reports commits up to the first record that has another outcome.
    /// Returns the outcomes from there on, which must be settled before they can be reported.
    async fn follow(
        &mut self,
        mut sent: mpsc::Receiver<Sent>,
        halt: &Notify,
        bar: &ProgressBar,
    ) -> Vec<(u64, Outcome)> {
        let mut troubled = Vec::new();
        while let Some(Sent { receipts, position_bytes }) = sent.recv().await {
            for (line, receipt) in receipts {
                let outcome = match receipt.outcome() {
                    Some(outcome) => outcome,
                    None => {
                        self.write(Output::flush);
                        receipt.await
                    }
                };
                match outcome {
                    Outcome::Committed { partition, offset, .. } if troubled.is_empty() => {
                        self.add(line, Fate::Committed { partition, offset });
                    }
                    outcome => troubled.push((line, outcome)),
                }
            }
            self.write(Output::flush);
            bar.set_position(position_bytes);
            if !troubled.is_empty() || self.output_error.is_some() {
                halt.notify_one();
            }
        }
        troubled
    }

    /// Tries to settle what is unknown, and reports the rest. Returns the tokens that it tried.
    async fn settle(&mut self, client: &Client, troubled: Vec<(u64, Outcome)>) -> Vec<TokenRun> {
        let (runs, run_of_each) = runs_in(&troubled);
        let mut answers = join_all(runs.iter().map(|run| client.settle_run(run))).await;
        let mut run_of_each = run_of_each.into_iter();
        for (line, outcome) in troubled {
            let fate = match outcome {
                Outcome::Committed { partition, offset, .. } => {
                    Fate::Committed { partition, offset }
                }
                Outcome::Refused(refusal) => Fate::Refused(refusal),
                Outcome::Unknown(token) => {
                    let run = run_of_each.next().expect("every token is in a run");
                    let settlement = answers[run].as_mut().ok().and_then(Iterator::next);
                    settlement.map_or(Fate::Unknown(run), |it| Fate::settled(token.partition(), it))
                }
            };
            self.add(line, fate);
        }
        self.write(Output::flush);
        runs
    }

    fn add(&mut self, line: u64, fate: Fate) {
        if let Fate::Committed { partition, offset } = fate {
            self.write(|output| output.json(&Acknowledgement { partition, offset: offset.0 }));
        }
        self.account.add(line, fate);
    }

    fn write(&mut self, write: impl FnOnce(&mut Output) -> io::Result<()>) {
        if let Some(Err(error)) = self.output.as_mut().map(write) {
            (self.output, self.output_error) = (None, Some(error));
        }
    }
}
