//! Between the history's terms and the API's.

use asof_proto::v1;

use super::{Id, Lane, Recorded, Span, TOPICS};
use crate::{history::Seen, payload};

/// Names the decision that wrote a record.
pub const HEADER: &[u8] = b"asof.decision";

pub fn group(stage: usize) -> String {
    format!("stage-{stage}")
}

/// A topic that is not the pipeline's gets a number past the last.
pub fn lane(topic: &str, partition: u32) -> Lane {
    Lane(TOPICS.iter().take_while(|(name, _)| *name != topic).count(), partition)
}

/// Identifies records by all but the headers that the cluster adds.
pub fn seen(records: impl IntoIterator<Item = v1::Record>) -> Vec<Seen> {
    let identify = |mut record: v1::Record| {
        record.headers.retain(|header| !header.key.starts_with(b"asof."));
        payload::identify(&record)
    };
    records.into_iter().map(identify).collect()
}

pub fn held_by(cut: &v1::Cut) -> Vec<Span> {
    let mut spans = Vec::new();
    for topic in &cut.topics {
        for (partition, &v1::CutRange { start, end }) in (0..).zip(&topic.partitions) {
            spans.push(Span { lane: lane(&topic.name, partition), start, end });
        }
    }
    spans
}

impl From<Span> for v1::Span {
    fn from(Span { lane, start, end }: Span) -> Self {
        Self { topic: lane.topic().into(), topic_id: 0, partition: lane.1, start, end }
    }
}

impl From<v1::Span> for Span {
    fn from(span: v1::Span) -> Self {
        Self { lane: lane(&span.topic, span.partition), start: span.start, end: span.end }
    }
}

impl From<v1::DecisionId> for Id {
    fn from(id: v1::DecisionId) -> Self {
        Self(id.shard, id.number)
    }
}

impl From<v1::Decision> for Recorded {
    fn from(decision: v1::Decision) -> Self {
        let delivered = |placed: &v1::Placed| {
            let (lane, start) = (lane(&placed.topic, placed.partition), placed.offset?);
            Some(Span { lane, start, end: start.saturating_add(placed.count.into()) })
        };
        let mut outputs: Vec<_> = decision.outputs.iter().filter_map(delivered).collect();
        outputs.sort();
        Self {
            gave_up: decision.kind() == v1::DecisionKind::GaveUp,
            id: decision.id.unwrap_or_default().into(),
            window: decision.window.unwrap_or_default().into(),
            lease: decision.lease,
            reads: decision.reads.into_iter().map(Span::from).collect(),
            outputs,
        }
    }
}
