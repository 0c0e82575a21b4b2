//! `asof why`. Invariant: every branch of the tree ends in a line that says why it ends.

use asof_client::{Cause, Decider, Offset, Sample, Span, Step, WhyLimits};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::Connection;
use crate::{
    failure::Failure,
    output::{print, say, time},
};

/// How much of a value the tree shows.
const SHOWN_CHARS: usize = 60;

#[derive(clap::Args)]
#[command(after_help = "\
Shows the decision that wrote a record, the inputs and other reads of that decision, the decisions \
that wrote those, and so on back to the producers. Where a part is gone or is not yours to see, it \
says so.

Examples:
  asof why invoices/0@42
  asof why invoices/0@42 --depth 1 --json")]
pub struct Why {
    /// The record
    #[arg(value_name = "TOPIC/PARTITION@OFFSET", value_parser = parse_place)]
    record: (String, u32, u64),

    /// Go back only this many stages [default: all]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,

    /// Split a window or a read into at most this many parts [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    width: Option<u32>,

    /// Stop exploring once the tree has this many parts [default: 500]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=5000))]
    steps: Option<u32>,

    #[command(flatten)]
    connection: Connection,
}

fn parse_place(text: &str) -> Result<(String, u32, u64), &'static str> {
    let parse = || {
        let (topic, rest) = text.split_once('/')?;
        let (partition, offset) = rest.split_once('@')?;
        Some((topic.to_owned(), partition.parse().ok()?, offset.parse().ok()?))
    };
    parse().ok_or("name a record as TOPIC/PARTITION@OFFSET, such as invoices/0@42")
}

impl Why {
    pub async fn run(self) -> Result<(), Failure> {
        let (topic, partition, offset) = self.record;
        let mut limits = WhyLimits::default();
        [limits.depth, limits.width, limits.steps] =
            [self.depth, self.width, self.steps].map(Option::unwrap_or_default);
        let steps =
            self.connection.client()?.why(&topic, partition, Offset(offset), limits).await?;
        print(|output| match self.connection.json {
            true => steps.iter().enumerate().try_for_each(|(n, it)| output.json(&as_json(n, it))),
            false => tree(&steps).iter().try_for_each(|line| output.line(line)),
        })?;
        if steps.iter().any(|step| matches!(step.cause, Cause::Unexplored(_))) {
            say("To see more, raise a limit, or ask about a record that was not explored.");
        }
        match steps.iter().any(|step| matches!(step.cause, Cause::Unavailable(_))) {
            true => Err(Failure::refused("a part of the tree could not be read; try again")),
            false => Ok(()),
        }
    }
}

/// The lines of the tree. They hold users' text as it is.
pub fn tree(steps: &[Step]) -> Vec<String> {
    let mut inputs = vec![Vec::new(); steps.len()];
    for (index, step) in steps.iter().enumerate() {
        if let Some(parent) = step.parent.filter(|&parent| parent < index) {
            inputs[parent].push(index);
        }
    }
    // A stack, since a tree may be thousands of stages deep.
    let mut unprinted = Vec::from_iter(steps.first().map(|_| (0, String::new(), "", "")));
    let mut lines = Vec::new();
    while let Some((index, margin, branch, below)) = unprinted.pop() {
        let step = &steps[index];
        let role = if step.relied_on { "relied on " } else { "" };
        lines.push(format!("{margin}{branch}{role}{}{}", place(step.span.as_ref()), values(step)));
        let margin = margin + below;
        lines.push(format!("{margin}{}", explanation(&step.cause, steps)));
        for (from_last, &input) in inputs[index].iter().rev().enumerate() {
            let (branch, below) =
                if from_last == 0 { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            unprinted.push((input, margin.clone(), branch, below));
        }
    }
    lines
}

fn place(span: Option<&Span>) -> String {
    span.map_or("another topic".into(), Span::to_string)
}

fn values(step: &Step) -> String {
    let mut shown: Vec<_> = step.samples.iter().map(value).collect();
    let reached = step.samples.last().map(|last| last.offset.plus(1));
    if reached.zip(step.span.as_ref()).is_some_and(|(reached, span)| reached < span.end) {
        shown.push("...".into());
    }
    if shown.is_empty() { String::new() } else { format!(" = {}", shown.join(" | ")) }
}

fn value(sample: &Sample) -> String {
    let Some(bytes) = &sample.value else { return "(null)".into() };
    let text = String::from_utf8_lossy(bytes);
    let shown: String = text.chars().take(SHOWN_CHARS).collect();
    match (shown.len() < text.len() || bytes.len() < sample.value_bytes, shown.is_empty()) {
        (true, _) => format!("{shown}... ({} bytes)", sample.value_bytes),
        (false, true) => "(empty)".into(),
        (false, false) => shown,
    }
}

fn explanation(cause: &Cause, steps: &[Step]) -> String {
    match cause {
        Cause::Produced => "written by a producer".into(),
        Cause::Decided(id, Decider { group, worker, principal, timestamp, gave_up, .. }) => {
            let worker = if worker.is_empty() { String::new() } else { format!("{worker:?} in ") };
            let deed = gave_up.as_ref().map_or(String::new(), |why| format!(", gave up: {why:?}"));
            let time = time(*timestamp);
            format!("decision {id} by {worker}group {group:?}, as {principal}, at {time}{deed}")
        }
        Cause::SameAs(id, index) => {
            let span = steps.get(*index).and_then(|step| step.span.as_ref());
            format!("decision {id}, whose inputs are shown under {}", place(span))
        }
        Cause::Mirrored => "mirrored to this audit trail".into(),
        Cause::Empty => "no record is there: compacted away, or never given to readers".into(),
        Cause::Removed => "removed by retention or a trim".into(),
        Cause::Deleted => "the topic has been deleted".into(),
        Cause::Expired(id) => format!("said to be from decision {id}, which retention has removed"),
        Cause::TopicHidden => "not shown: this user may not read the topic".into(),
        Cause::GroupHidden => "not shown: decided by a group that this user may not read".into(),
        Cause::Unavailable(why) => format!("not available: {why}"),
        Cause::Unexplored(why) => format!("not explored: {why}"),
        _ => "of a kind that this program does not know".into(),
    }
}

fn as_json(index: usize, step: &Step) -> Value {
    let (cause, details) = match &step.cause {
        Cause::Produced => ("produced", json!({})),
        Cause::Decided(id, by) => {
            let details = json!({
                "decision": id.to_string(),
                "group": by.group,
                "worker": by.worker,
                "principal": by.principal,
                "timestamp": by.timestamp,
                "gave_up": by.gave_up,
            });
            ("decided", details)
        }
        Cause::SameAs(id, at) => ("decided", json!({"decision": id.to_string(), "same_as": at})),
        Cause::Mirrored => ("mirrored", json!({})),
        Cause::Empty => ("empty", json!({})),
        Cause::Removed => ("removed", json!({})),
        Cause::Deleted => ("deleted", json!({})),
        Cause::Expired(id) => ("expired", json!({"decision": id.to_string()})),
        Cause::TopicHidden => ("topic_hidden", json!({})),
        Cause::GroupHidden => ("group_hidden", json!({})),
        Cause::Unavailable(why) => ("unavailable", json!({"detail": why})),
        Cause::Unexplored(why) => ("unexplored", json!({"detail": why})),
        _ => ("unknown", json!({})),
    };
    let span = step.span.as_ref();
    let mut object = json!({
        "step": index,
        "parent": step.parent,
        "relied_on": step.relied_on,
        "topic": span.map(|it| &it.topic),
        "partition": span.map(|it| it.partition),
        "start": span.map(|it| it.start.0),
        "end": span.map(|it| it.end.0),
        "cause": cause,
        "samples": Value::from_iter(step.samples.iter().map(sample_json)),
    });
    if let (Value::Object(object), Value::Object(details)) = (&mut object, details) {
        object.extend(details);
    }
    object
}

fn sample_json(sample: &Sample) -> Value {
    let mut object = json!({"offset": sample.offset.0, "value_bytes": sample.value_bytes});
    match sample.value.as_deref().map(|it| str::from_utf8(it).map_err(|_| it)).transpose() {
        Ok(text) => object["value"] = text.into(),
        Err(bytes) => object["value_base64"] = BASE64_STANDARD.encode(bytes).into(),
    }
    object
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_is_named_by_all_three_parts() {
        assert_eq!(parse_place("a.b-c/2@30"), Ok(("a.b-c".into(), 2, 30)));
        for bad in ["orders", "orders/0", "orders@3", "orders/0@", "orders/-1@0", "t/0@1-2"] {
            assert!(parse_place(bad).is_err(), "{bad}");
        }
    }
}
