//! What a record was made from.

use std::sync::Arc;

use asof_proto::v1;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Answer, records::plain};
use crate::{Node, access::Caller};

/// As much as can be taken in at a glance. Any step leads to a graph of its own.
const MAX_WIDTH: u32 = 8;
const MAX_STEPS: u32 = 100;
const SAMPLE_BYTES: usize = 120;

#[derive(Deserialize)]
pub(super) struct Wanted {
    topic: String,
    #[serde(default)]
    partition: u32,
    offset: u64,
}

pub(super) async fn show(node: Arc<Node>, caller: Caller, wanted: Wanted) -> Answer {
    let Wanted { topic, partition, offset } = wanted;
    let (max_width, max_steps) = (MAX_WIDTH, MAX_STEPS);
    let request =
        v1::WhyRequest { topic, partition, offset, max_width, max_steps, ..<_>::default() };
    Ok(node.why(&caller, request).await?.steps.iter().map(step).collect())
}

fn step(step: &v1::Step) -> Value {
    let span = |it: &v1::Span| json!({ "topic": it.topic, "partition": it.partition, "start": it.start, "end": it.end });
    let decider = |it: &v1::Decider| json!({ "group": it.group, "worker": it.worker, "time": it.timestamp, "gaveUp": it.gave_up });
    let sample = step.samples.first().and_then(|it| it.value.as_ref());
    json!({
        "parent": step.parent,
        "reliedOn": step.relied_on,
        "span": step.span.as_ref().map(span),
        "cause": step.cause().as_str_name().trim_start_matches("CAUSE_").to_lowercase(),
        "decider": step.decider.as_ref().map(decider),
        "sameAs": step.same_as,
        "sample": sample.map(|value| plain(value, SAMPLE_BYTES)),
        "detail": step.detail,
    })
}
