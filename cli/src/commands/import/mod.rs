//! `asof import kafka`.
//!
//! `source` reads a Kafka cluster, `convert` turns its pages into batches and gaps, `partition`
//! puts those at the same offsets here, as a restore does, and `transfer` takes all partitions
//! through each step. This file decides when to cut over.

mod convert;
mod partition;
mod settings;
mod source;
mod transfer;

use std::time::Duration;

use asof_client::NewTopic;
use serde_json::json;
use tokio::time::{Instant, sleep};

use self::{
    source::{Source, SourceGroup, SourceOptions},
    transfer::Transfer,
};
use super::Connection;
use crate::{
    failure::Failure,
    output::{count, print, say},
    signals::Stop,
    values::{parse_duration, parse_setting},
};

/// How often a source that has nothing new is asked again.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const REPORT_INTERVAL: Duration = Duration::from_secs(10);
/// Without --follow, a source that is still written to after this many rounds is given up on.
const ROUNDS: u32 = 3;

pub const EXAMPLES: &str = "\
Records keep their offsets, timestamps, keys and headers, and groups their positions. The copies can \
be read at once, but take no other writes until the cut-over, which cannot be undone. If an import \
is interrupted, run it again.

Examples:
  asof import kafka --source kafka-1:9092              # stop Kafka's clients first
  asof import kafka --source kafka-1:9092 --follow     # until Ctrl-C, while they run
  asof import kafka --source kafka-1:9092 --follow --until-idle 30s --topic orders
  asof import kafka --source kafka-1:9093 --source-tls --source-user mover \\
      --source-password-file mover.txt --source-mechanism SCRAM-SHA-256";

#[derive(clap::Subcommand)]
pub enum Import {
    /// Copy topics and their groups' positions from a running Kafka cluster
    #[command(after_help = EXAMPLES)]
    Kafka(Box<FromKafka>),
}

#[derive(clap::Args)]
pub struct FromKafka {
    /// Only this topic. May be repeated [default: all but Kafka's own]
    #[arg(long = "topic", value_name = "NAME")]
    topics: Vec<String>,

    /// Only this group. May be repeated [default: all that have positions in the topics]
    #[arg(long = "group", value_name = "NAME")]
    groups: Vec<String>,

    /// Leave the groups out
    #[arg(long, conflicts_with = "groups")]
    no_groups: bool,

    /// Keep copying until interrupted, and do not cut over
    #[arg(long)]
    follow: bool,

    /// With --follow, cut over once no record has come for this long and the groups have no members
    #[arg(long, value_name = "DURATION", requires = "follow", value_parser = parse_duration)]
    until_idle: Option<Duration>,

    /// Cut over although Kafka's clients still run. What they do later is not copied
    #[arg(long, conflicts_with = "follow")]
    force: bool,

    /// Do not read both sides again to compare them
    #[arg(long)]
    no_verify: bool,

    /// Give every topic this many replicas [default: as for a new topic]
    #[arg(long, value_name = "N")]
    replicas: Option<u32>,

    /// Give every topic this setting, whatever Kafka's has. May be repeated
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = parse_setting)]
    settings: Vec<(String, String)>,

    #[command(flatten)]
    source: SourceOptions,

    #[command(flatten)]
    connection: Connection,
}

impl Import {
    pub async fn run(self) -> Result<(), Failure> {
        let Self::Kafka(import) = self;
        let mut stop = Stop::listen()?;
        let unfinished = "The import is unfinished. The same command carries on from here.";
        tokio::select! {
            outcome = import.run(unfinished) => outcome,
            () = stop.requested() => match import.follow && import.until_idle.is_none() {
                true => {
                    say("Stopped. To cut over, stop Kafka's clients and run this without --follow.");
                    Ok(())
                }
                false => Err(Failure::other("interrupted").note(unfinished)),
            },
        }
    }
}

impl FromKafka {
    async fn run(&self, unfinished: &str) -> Result<(), Failure> {
        let client = self.connection.client()?;
        let (source, found) = Source::open(&self.source, &self.topics).await?;
        if found.is_empty() {
            return Err(Failure::other("Kafka has no topics that this user may see"));
        } else if !self.groups.is_empty() {
            // So that a mistyped name is found before the copying.
            source.groups(&self.groups).await?;
        }
        let mut transfer =
            Transfer::begin((source, found), client, |plan| self.adjust(plan)).await?;
        if transfer.topics.is_empty() {
            return Ok(());
        }
        let steps = async {
            let groups = self.copy_until_cut_over(&mut transfer).await?;
            self.cut_over(&transfer, groups).await
        };
        steps.await.map_err(|failure| failure.note(unfinished))
    }

    fn adjust(&self, plan: NewTopic) -> NewTopic {
        let plan = self.replicas.into_iter().fold(plan, NewTopic::replicas);
        self.settings.iter().fold(plan, |plan, (key, value)| plan.set(key, value))
    }

    /// Returns the groups, as they were when the copies were last known to be complete.
    async fn copy_until_cut_over(
        &self,
        transfer: &mut Transfer,
    ) -> Result<Vec<SourceGroup>, Failure> {
        let (mut rounds, mut last_record, mut last_report) =
            (0_u32, Instant::now(), None::<Instant>);
        loop {
            let moved = transfer.copy().await?;
            if !self.no_verify {
                transfer.verify().await?;
            }
            let all = rounds == 0;
            self.show(transfer, |index| all || moved.binary_search(&index).is_ok())?;
            rounds = rounds.saturating_add(1);
            if !moved.is_empty() {
                last_record = Instant::now();
            }
            let mut obstacle = None;
            if !self.follow || self.until_idle.is_some_and(|idle| last_record.elapsed() >= idle) {
                let groups =
                    if self.no_groups { Vec::new() } else { transfer.groups(&self.groups).await? };
                obstacle = self::obstacle(transfer, &groups).await?;
                match &obstacle {
                    None => return Ok(groups),
                    Some(why) if self.force => {
                        say(format_args!("warning: cutting over although {why}"));
                        return Ok(groups);
                    }
                    Some(why) if !self.follow && rounds >= ROUNDS => {
                        return Err(Failure::refused(format!("cannot cut over, as {why}"))
                            .note("Stop Kafka's clients first, or pass --follow or --force."));
                    }
                    Some(_) => {}
                }
            }
            if self.follow && last_report.is_none_or(|at| at.elapsed() >= REPORT_INTERVAL) {
                last_report = Some(Instant::now());
                let waiting =
                    obstacle.map(|why| format!("; waiting, as {why}")).unwrap_or_default();
                say(format_args!("Caught up, with {} copied{waiting}.", copied(transfer)));
            }
            if moved.is_empty() {
                sleep(POLL_INTERVAL).await;
            }
        }
    }

    async fn cut_over(&self, transfer: &Transfer, groups: Vec<SourceGroup>) -> Result<(), Failure> {
        let group_count = count(groups.len() as u64, "group");
        // Before retention begins, which may wait for groups.
        for group in groups {
            let name = group.name.clone();
            let pointers = transfer.move_group(group).await?;
            self.print_json(pointers.iter().map(|at| {
                json!({"group": name, "topic": at.topic, "partition": at.partition, "offset": at.offset.0})
            }))?;
        }
        transfer.open().await?;
        say(format_args!(
            "Imported {} and {group_count}; this run copied {}. {}The topics now take writes.",
            count(transfer.topics.len() as u64, "topic"),
            copied(transfer),
            if self.no_verify { "" } else { "The copy is verified. " },
        ));
        Ok(())
    }

    fn show(&self, transfer: &Transfer, is_shown: impl Fn(usize) -> bool) -> Result<(), Failure> {
        let shown = transfer.partitions.iter().enumerate().filter(|&(index, _)| is_shown(index));
        self.print_json(shown.map(|(_, it)| {
            json!({"topic": it.topic.name, "partition": it.number, "end": it.end.0, "copied": it.copied})
        }))
    }

    fn print_json(
        &self,
        mut lines: impl Iterator<Item = serde_json::Value>,
    ) -> Result<(), Failure> {
        match self.connection.json {
            true => print(|output| lines.try_for_each(|line| output.json(&line))),
            false => Ok(()),
        }
    }
}

/// What a cut-over would leave behind now, if anything.
async fn obstacle(transfer: &Transfer, groups: &[SourceGroup]) -> Result<Option<String>, Failure> {
    if let Some(partition) = transfer.lagging().await? {
        return Ok(Some(format!("{partition} is being written to, or has an open transaction")));
    }
    let active = groups.iter().find(|group| group.has_members);
    Ok(active.map(|group| format!("the group {:?} has members", group.name)))
}

fn copied(transfer: &Transfer) -> String {
    count(transfer.partitions.iter().map(|partition| partition.copied).sum::<u64>(), "record")
}
