//! `asof pipe --check`: a group's recorded windows, through another program.
//!
//! Invariant: it only reads. A window counts as unchanged only if all of its inputs and recorded
//! outputs could still be read.

use std::{collections::BTreeMap, io, ops::Range};

use asof_client::{
    Bytes, Client, Decision, DecisionKind, Error, GapKind, Item, Offset, Reason, Record, Start,
    Stop, StoredRecord, Topic,
};
use asof_proto::DECISION_HEADER;
use futures_util::TryStreamExt;
use indicatif::ProgressBar;
use serde::Serialize;

use super::{Pipe, REFUSED, program::Trouble};
use crate::{
    commands::record_json::Contents,
    failure::Failure,
    output::{Output, abridged, count, say, spinner, unless_closed},
};

/// How much of a record the report shows. `--json` has all of it.
const SHOWN_CHARS: usize = 500;

/// What the new program makes of a window, next to what was decided.
#[derive(Debug, PartialEq)]
enum Finding {
    Same,
    /// With neither, the outputs of some key would come in another order.
    Differs {
        removed: Vec<Record>,
        added: Vec<Record>,
    },
    Fails(String),
    /// It was given up on, and would now have these outputs.
    Succeeds(Vec<Record>),
    Unchecked(String),
}

#[derive(Default)]
struct Tally {
    same: u64,
    changed: u64,
    unchecked: u64,
}

struct Check<'a> {
    pipe: &'a Pipe,
    client: &'a Client,
    input: Topic,
    output: Topic,
    bar: ProgressBar,
}

impl Pipe {
    pub(super) async fn check(&self, client: &Client) -> Result<(), Failure> {
        let input = client.describe_topic(&self.input).await?.topic;
        let output = client.describe_topic(&self.output).await?.topic;
        let check = Check { pipe: self, client, input, output, bar: spinner("checking") };
        // Decisions made from now on are left alone, and the earlier ones' outputs can be found.
        let end = client.decisions(&self.group, u64::MAX).await?.end;
        client.await_delivery_to([&self.output]).await?;

        let (mut next, mut tally, mut stdout) = (0, Tally::default(), Output::new());
        let bar = &check.bar;
        while next < end {
            let page = client.decisions(&self.group, next).await?;
            if next == 0 && page.removed_before.is_some() {
                let note = "Retention has removed the oldest decisions, so those are not checked.";
                bar.suspend(|| say(note));
            }
            for decision in page.decisions.iter().filter(|it| it.id.number < end) {
                let Some(finding) = check.replay(decision).await? else { continue };
                match finding {
                    Finding::Same => tally.same += 1,
                    Finding::Unchecked(_) => tally.unchecked += 1,
                    _ => tally.changed += 1,
                }
                bar.set_message(format!("{} as before", count(tally.same, "window")));
                if finding == Finding::Same {
                    continue;
                }
                let json = self.connection.json;
                unless_closed(bar.suspend(|| report(&mut stdout, decision, &finding, json)))?;
            }
            next = page.next.max(next + 1);
        }
        bar.finish_and_clear();
        tally.conclude(self)
    }
}

impl Tally {
    fn conclude(self, Pipe { group, input, .. }: &Pipe) -> Result<(), Failure> {
        if self.unchecked > 0 {
            say(format_args!("{} could not be checked.", count(self.unchecked, "window")));
        }
        let checked = count(self.same + self.changed, "window");
        match (self.same, self.changed) {
            (0, 0) => Err(Failure::other(format_args!(
                "there is no decision of group {group:?} on {input:?} to check"
            ))),
            (_, 0) => {
                say(format_args!("Checked {checked}: no output would change."));
                Ok(())
            }
            (_, changed) => {
                Err(Failure::other(format_args!("{changed} of {checked} would change")))
            }
        }
    }
}

impl Check<'_> {
    /// `None` for a decision that is not this pipe's to check.
    async fn replay(&self, decision: &Decision) -> Result<Option<Finding>, Failure> {
        let Decision { kind, window, timestamp, .. } = decision;
        if !matches!(kind, DecisionKind::Processed | DecisionKind::GaveUp)
            || window.topic_id != self.input.id
            || self.pipe.since.is_some_and(|since| *timestamp < since.as_millisecond())
        {
            return Ok(None);
        }
        let unchecked =
            |what| Ok(Some(Finding::Unchecked(format!("its {what} have been removed"))));
        let inputs = self.read(&self.input, window.partition, window.start..window.end).await?;
        let Some(inputs) = inputs else { return unchecked("inputs") };
        let mut recorded = Vec::new();
        let outputs = decision.outputs.iter().filter(|it| it.topic == self.output.name);
        for placed in outputs.filter(|it| !it.dead_letter) {
            let Some(first) = placed.offset.filter(|_| placed.topic_id == self.output.id) else {
                return unchecked("outputs");
            };
            let read = self.read(&self.output, placed.partition, first..first.plus(placed.count));
            let Some(records) = read.await? else { return unchecked("outputs") };
            recorded.extend(records.into_iter().map(|stored| {
                let mut record = Record::default();
                (record.key, record.value, record.headers) =
                    (stored.key, stored.value, stored.headers);
                record
            }));
        }
        Ok(Some(
            match (self.pipe.program.run(&inputs, &self.bar).await, *kind == DecisionKind::GaveUp) {
                (Err(Trouble::CannotRun(why)), _) => return Err(Failure::other(why)),
                (Err(_), true) => Finding::Same,
                (Err(trouble), false) => Finding::Fails(trouble.to_string()),
                (Ok(_), true) if decision.reason.starts_with(REFUSED) => Finding::Unchecked(
                    "its outputs were refused, and only a write can show whether these would be"
                        .into(),
                ),
                (Ok(outputs), true) => Finding::Succeeds(comparable(outputs)),
                (Ok(outputs), false) => compare(recorded, outputs),
            },
        ))
    }

    /// `None` unless they are all still there.
    async fn read(
        &self,
        topic: &Topic,
        partition: u32,
        offsets: Range<Offset>,
    ) -> Result<Option<Vec<StoredRecord>>, Error> {
        let reader = self.client.reader(&topic.name, partition);
        let reader = reader.from(Start::Offset(offsets.start)).until(Stop::Offset(offsets.end));
        let read = async { reader.open().await?.with_gaps().try_collect::<Vec<_>>().await };
        let items = match read.await {
            Err(error) if error.reason() == Some(Reason::OutOfRange) => return Ok(None),
            items => items?,
        };
        let mut records = Vec::new();
        for item in items {
            match item {
                Item::Record(record) => records.push(record),
                Item::Gap(gap) if gap.kind == GapKind::Compacted => return Ok(None),
                Item::Gap(_) => {}
            }
        }
        Ok(Some(records))
    }
}

/// Without what the cluster adds, and in order of key: only the order within a key is recorded.
fn comparable(mut records: Vec<Record>) -> Vec<Record> {
    for record in &mut records {
        record.timestamp = None;
        record.headers.retain(|header| header.key != DECISION_HEADER);
    }
    records.sort_by(|a, b| a.key.cmp(&b.key));
    records
}

fn compare(recorded: Vec<Record>, new: Vec<Record>) -> Finding {
    let (recorded, new) = (comparable(recorded), comparable(new));
    if recorded == new {
        return Finding::Same;
    }
    Finding::Differs { removed: surplus(&recorded, &new), added: surplus(&new, &recorded) }
}

/// Those of `these` that are left when each of `others` has taken one like itself.
fn surplus(these: &[Record], others: &[Record]) -> Vec<Record> {
    let identity = |record: &Record| {
        let headers = record.headers.iter().map(|it| (it.key.clone(), it.value.clone()));
        (record.key.clone(), record.value.clone(), Vec::from_iter(headers))
    };
    let mut unmatched = BTreeMap::<_, usize>::new();
    others.iter().for_each(|other| *unmatched.entry(identity(other)).or_default() += 1);
    let is_surplus = |record: &&Record| {
        let left = unmatched.get_mut(&identity(record)).filter(|left| **left > 0);
        left.map(|left| *left -= 1).is_none()
    };
    these.iter().filter(is_surplus).cloned().collect()
}

/// A `--json` line.
#[derive(Serialize)]
struct Line<'a> {
    decision: String,
    partition: u32,
    start: u64,
    end: u64,
    change: &'a str,
    removed: Vec<Contents<'a>>,
    added: Vec<Contents<'a>>,
    reason: Option<&'a str>,
}

fn report(out: &mut Output, decision: &Decision, finding: &Finding, json: bool) -> io::Result<()> {
    let none = &Vec::new();
    let (change, words, removed, added, reason) = match finding {
        Finding::Same => return Ok(()),
        Finding::Differs { removed, added } if removed.is_empty() && added.is_empty() => {
            ("order", "its outputs would come in another order", none, none, None)
        }
        Finding::Differs { removed, added } => {
            ("outputs", "its outputs would change", removed, added, None)
        }
        Finding::Fails(why) => ("fails", "would fail", none, none, Some(why.as_str())),
        Finding::Succeeds(added) => ("succeeds", "would not be given up on", none, added, None),
        Finding::Unchecked(why) => ("unchecked", "not checked", none, none, Some(why.as_str())),
    };
    let Decision { id, window, .. } = decision;
    if json {
        out.json(&Line {
            decision: id.to_string(),
            partition: window.partition,
            start: window.start.0,
            end: window.end.0,
            change,
            removed: removed.iter().map(Contents).collect(),
            added: added.iter().map(Contents).collect(),
            reason,
        })?;
        return out.flush();
    }
    let reason = reason.map_or(String::new(), |why| format!(": {why}"));
    out.line(format_args!("{window}, decision {id}: {words}{reason}"))?;
    for (sign, records) in [('-', removed), ('+', added)] {
        for record in records {
            let is_text = |value: &&Bytes| record.key.is_none() && str::from_utf8(value).is_ok();
            let plain = record.value.as_ref().filter(is_text).filter(|_| record.headers.is_empty());
            let text = match plain {
                Some(value) => String::from_utf8_lossy(value).into_owned(),
                None => serde_json::to_string(&Contents(record))?,
            };
            out.line(format_args!("{sign} {}", abridged(&text, SHOWN_CHARS)))?;
        }
    }
    out.flush()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn records(words: &'static str) -> Vec<Record> {
        let record = |word: &'static str| match word.split_once('=') {
            Some((key, value)) => Record::new(value).key(key),
            None => Record::new(word),
        };
        words.split_whitespace().map(record).collect()
    }

    fn differs(removed: &'static str, added: &'static str) -> Finding {
        Finding::Differs { removed: records(removed), added: records(added) }
    }

    #[test]
    fn repeats_count_and_order_counts_only_within_a_key() {
        assert_eq!(compare(records("a a b"), records("a b c")), differs("a", "c"));
        assert_eq!(compare(records("k=1 k=2 j=3"), records("k=1 j=3 k=2")), Finding::Same);
        assert_eq!(compare(records("k=1 k=2"), records("k=2 k=1")), differs("", ""));
        assert_eq!(compare(records("k=1"), records("j=1")), differs("k=1", "j=1"));
    }

    #[test]
    fn only_what_the_cluster_adds_is_ignored() {
        let recorded = || vec![Record::new("a").header(DECISION_HEADER, "1.2").timestamp(5)];
        assert_eq!(compare(recorded(), records("a")), Finding::Same);
        assert_ne!(compare(recorded(), vec![Record::new("a").header("h", "")]), Finding::Same);
    }
}
