//! `asof consume`. Invariant: each partition's records are printed in order,
//! and memory does not grow with the backlog: only a few partitions catch up at once.

mod member;

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    pin::pin,
    time::Duration,
};

use asof_client::{Client, Error, Gap, Item, Offset, Reader, Reason, Start, Stop, StoredRecord};
use futures_util::{
    StreamExt,
    future::poll_immediate,
    stream::{FuturesUnordered, SelectAll},
};
use indicatif::ProgressBar;
use rustix::event::{PollFd, PollFlags, poll};

use super::{
    Connection,
    record_json::{Printed, PrintedGap},
    schema::{Decoding, Values},
};
use crate::{
    failure::Failure,
    output::{Output, cannot_write, count, progress_bar, say},
    values::{parse_duration, parse_start},
};

/// How many partitions may be opening or working off a backlog.
const CATCHING_UP: usize = 8;
/// How much the nodes may send ahead, over all partitions.
const READ_AHEAD_BYTES: usize = 32 << 20;
const RECORDS_PER_TURN: usize = 512;

#[derive(clap::Args)]
#[command(after_help = "\
Prints one value a line, and follows the log unless told where to stop. Records of one partition \
are in order. --json prints keys, headers, offsets and timestamps too, and tells null from empty.

With --group, the members share the partitions and go on from where the group left off. A record \
is committed once standard output has taken it, so a crash may repeat records but skips none.

Examples:
  asof consume events --to-end
  asof consume events --partition 0 --from 100 --until 200 --json
  asof consume events --from 2026-01-31T09:00:00Z
  asof consume events --as-of month-end
  asof consume balances --to-end --json --gaps
  asof consume events --group billing")]
pub struct Consume {
    /// The topic
    topic: String,

    /// Read only this partition [default: all]
    #[arg(long, value_name = "P")]
    partition: Option<u32>,

    /// Where each partition begins: earliest, latest, an offset or an RFC 3339 time
    #[arg(long, value_name = "WHERE", default_value = "earliest", value_parser = parse_start)]
    from: Start,

    /// Stop at the current end
    #[arg(long, conflicts_with = "until")]
    to_end: bool,

    /// Stop just before this offset of each partition, waiting for it if need be
    #[arg(long, value_name = "OFFSET")]
    until: Option<u64>,

    /// Print what this cut holds, which is the same every time
    #[arg(long, value_name = "CUT", conflicts_with_all = ["to_end", "until", "group"])]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    as_of: Option<String>,

    /// Stop after this many records in all
    #[arg(long, value_name = "N")]
    count: Option<u64>,

    /// Also say which offsets hold no record, and why: as lines of --json, or on standard error
    #[arg(long)]
    gaps: bool,

    /// Read as a member of this group; --from then applies only where it has no pointer
    #[arg(long, value_name = "G", conflicts_with = "partition")]
    group: Option<String>,

    /// How long after this member falls silent its partitions go to others [default: 10s]
    #[arg(long, value_name = "DURATION", requires = "group", value_parser = parse_duration)]
    session_timeout: Option<Duration>,

    /// Be the static member with this id, which keeps its partitions through a restart
    #[arg(long, value_name = "ID", requires = "group")]
    instance: Option<String>,

    #[command(flatten)]
    decoding: Decoding,

    #[command(flatten)]
    connection: Connection,
}

enum Step {
    Opened(u32, Box<Result<Reader, Error>>),
    Read(Vec<Result<Item, Error>>),
    OutputClosed,
    Finished,
}

impl Consume {
    pub async fn run(self) -> Result<(), Failure> {
        if let (Start::Offset(from), Some(until)) = (self.from, self.until)
            && from.0 > until
        {
            return Err(Failure::usage(format!("--from {from} lies beyond --until {until}")));
        }
        if let Some(group) = &self.group {
            return self.run_in_group(group).await;
        }
        let client = self.connection.client()?;
        let topic = client.describe_topic(&self.topic).await?.topic;
        let partitions =
            self.partition.map_or_else(|| (0..topic.partitions).collect(), |it| vec![it]);
        let mut output = Output::new();
        let values = self.decoding.values(&client, &topic, self.connection.json);
        let outcome = self.copy(&client, &partitions, values, &mut output).await;
        let flushed = output.flush().map_err(cannot_write);
        outcome.and(flushed)
    }

    async fn copy(
        &self,
        client: &Client,
        partitions: &[u32],
        mut values: Values,
        output: &mut Output,
    ) -> Result<(), Failure> {
        // A read to the end takes the partitions in turn, so its output is the same each time.
        let (width, open_at_once) =
            if self.stop() == Stop::End { (1, 1) } else { (CATCHING_UP, partitions.len()) };
        let mut unopened = partitions.iter();
        let mut opening = FuturesUnordered::new();
        let mut readers = SelectAll::new();
        let mut backlog_ends = BTreeMap::new();
        let mut output_closed = pin!(output_closed());
        let (mut printed, mut stops) = (0, Vec::new());
        let bar = match self.stop() != Stop::Never && !self.gaps && output.is_file() {
            true => progress_bar(None, "{spinner} {human_pos} records"),
            false => ProgressBar::hidden(),
        };
        while self.count != Some(printed) {
            bar.set_position(printed);
            while opening.len() + backlog_ends.len() < width
                && let Some(&partition) = unopened.next()
            {
                let open = self.open(client, partition, READ_AHEAD_BYTES / open_at_once);
                opening.push(async move { Step::Opened(partition, Box::new(open.await)) });
            }
            let step = {
                let mut step = pin!(async {
                    let is_live = !opening.is_empty() || !readers.is_empty();
                    tokio::select! {
                        biased;
                        Some(opened) = opening.next() => opened,
                        records = readers.next(), if !readers.is_empty() => {
                            Step::Read(records.unwrap_or_default())
                        }
                        () = &mut output_closed, if is_live => Step::OutputClosed,
                        else => Step::Finished,
                    }
                });
                match poll_immediate(&mut step).await {
                    Some(step) => step,
                    None => {
                        output.flush().map_err(cannot_write)?;
                        step.await
                    }
                }
            };
            match step {
                Step::Opened(partition, reader) => {
                    let reader = (*reader)?;
                    let backlog_end = match reader.stop() {
                        Some(stop) if self.stop() == Stop::End => stop,
                        stop => stop.map_or(reader.as_of(), |stop| stop.min(reader.as_of())),
                    };
                    if reader.start() < backlog_end {
                        backlog_ends.insert(partition, backlog_end);
                    }
                    stops.extend(reader.stop());
                    readers.push(reader.with_gaps().ready_chunks(RECORDS_PER_TURN));
                }
                Step::Read(items) => {
                    for item in items {
                        let item = item?;
                        let (partition, reached) = (item.partition(), item.offsets().end);
                        if backlog_ends.get(&partition).is_some_and(|&end| end <= reached) {
                            backlog_ends.remove(&partition);
                        }
                        match item {
                            Item::Gap(gap) => self.print_gap(output, &gap).map_err(cannot_write)?,
                            Item::Record(record) => {
                                let record = values.decode(record).await?;
                                self.print(output, &record).map_err(cannot_write)?;
                                printed += 1;
                            }
                        }
                        if self.count == Some(printed) {
                            break;
                        }
                    }
                }
                Step::OutputClosed => break,
                Step::Finished => {
                    output.flush().map_err(cannot_write)?;
                    bar.finish_and_clear();
                    say_as_of(printed, &stops);
                    break;
                }
            }
        }
        Ok(())
    }

    fn stop(&self) -> Stop {
        match self.until {
            Some(until) => Stop::Offset(Offset(until)),
            None if self.to_end || self.as_of.is_some() => Stop::End,
            None => Stop::Never,
        }
    }

    async fn open(
        &self,
        client: &Client,
        partition: u32,
        ahead_bytes: usize,
    ) -> Result<Reader, Error> {
        let stop = self.stop();
        let reader = client.reader(&self.topic, partition).from(self.from).until(stop);
        let mut reader = reader.read_ahead_bytes(ahead_bytes);
        if let Some(cut) = &self.as_of {
            reader = reader.as_of(cut);
        }
        // A follower waits through an outage, unless it must ask where the present is.
        let waits = stop == Stop::Never && self.from != Start::Latest;
        loop {
            match reader.clone().open().await {
                Err(Error::Unreachable(_)) if waits => {}
                Err(error)
                    if waits && matches!(error.reason(), Some(Reason::Frozen | Reason::Busy)) => {}
                opened => return opened,
            }
        }
    }

    fn print_gap(&self, output: &mut Output, gap: &Gap) -> io::Result<()> {
        if self.gaps && self.connection.json {
            output.json(&PrintedGap::from(gap))?;
        } else if self.gaps {
            output.flush()?;
            let Gap { partition, offsets, kind, .. } = gap;
            let (first, last) = (offsets.start, offsets.end.0 - 1);
            say(format_args!("Partition {partition}, offsets {first} to {last}: {kind}."));
        }
        Ok(())
    }

    fn print(&self, output: &mut Output, record: &StoredRecord) -> io::Result<()> {
        match self.connection.json {
            true => output.json(&Printed(record)),
            false => output.value(record.value.as_deref().unwrap_or_default()),
        }
    }
}

fn say_as_of(printed: u64, stops: &[Offset]) {
    if io::stderr().is_terminal() {
        let records = count(printed, "record");
        match stops {
            [stop] => say(format_args!("{records}, as of offset {stop}.")),
            _ => say(format_args!("{records} from {}.", count(stops.len() as u64, "partition"))),
        }
    }
}

/// Returns if standard output is a pipe that has lost its reader, so that
/// `asof consume | head` ends although the log is idle.
async fn output_closed() {
    let watch = tokio::task::spawn_blocking(|| {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        rustix::io::retry_on_intr(|| poll(&mut watched, None)).is_ok()
            && watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP)
    });
    if !watch.await.unwrap_or(false) {
        std::future::pending().await
    }
}
