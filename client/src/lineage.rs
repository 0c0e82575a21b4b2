//! What a record was made from.

use asof_proto::v1;
use bytes::Bytes;

use crate::{Client, DecisionId, Error, Offset, Span};

/// How much of a tree [`Client::why`] explores. 0 leaves a limit at the cluster's default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WhyLimits {
    /// How many stages to go back. By default, all.
    pub depth: u32,
    /// How many steps one window or read is split into. By default, 20.
    pub width: u32,
    /// Nothing more is explored once there are this many steps: by default 500, and at most 5000.
    pub steps: u32,
}

/// Consecutive offsets with one cause, in the tree behind a record.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Step {
    /// The index of the earlier step that was made from this one. `None` for the first.
    pub parent: Option<usize>,
    /// They are among the other reads that the parent's decision relied on, not in its window.
    pub relied_on: bool,
    /// `None` if the user may not describe the topic.
    pub span: Option<Span>,
    /// Where they came from, or why that is not shown.
    pub cause: Cause,
    /// The values of up to three of the first records.
    pub samples: Vec<Sample>,
}

/// Where a [`Step`]'s records came from, or why the tree stops there.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// A producer wrote them.
    Produced,
    /// They are outputs of this decision.
    Decided(DecisionId, Decider),
    /// They are outputs of this decision, whose inputs are under the earlier step with this index.
    SameAs(DecisionId, usize),
    /// They are the audit entries of their inputs.
    Mirrored,
    /// No reader is given a record at these offsets, as after compaction.
    Empty,
    /// Retention or a trim has removed the records.
    Removed,
    /// Their topic has been deleted.
    Deleted,
    /// Their headers name this decision. Retention has removed it, so that cannot be checked.
    Expired(DecisionId),
    /// The user may not read their topic.
    TopicHidden,
    /// They are outputs of a group that the user may not read.
    GroupHidden,
    /// They, or their decision, could not be read just now, for this reason.
    Unavailable(String),
    /// This limit was reached. Ask about one of these records to go on.
    Unexplored(String),
}

/// Who made a decision, and when.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decider {
    /// The worker's group.
    pub group: String,
    /// The worker's name. Empty if it gave none.
    pub worker: String,
    /// The user that it had logged in as.
    pub principal: String,
    /// Milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// If it gave up on its window, the reason.
    pub gave_up: Option<String>,
}

/// The beginning of a record's value.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sample {
    /// The record's offset.
    pub offset: Offset,
    /// At most 256 bytes. `None` is null.
    pub value: Option<Bytes>,
    /// The length of the whole value.
    pub value_bytes: usize,
}

impl Step {
    fn from_wire(step: v1::Step) -> Self {
        let cause = step.cause();
        let v1::Step { parent, relied_on, span, decision_id, decider, same_as, detail, .. } = step;
        let cause = match (cause, decision_id.map(DecisionId::from), decider, same_as) {
            (v1::Cause::Produced, ..) => Cause::Produced,
            (v1::Cause::Decided, Some(id), _, Some(index)) => Cause::SameAs(id, index as usize),
            (v1::Cause::Decided, Some(id), Some(decider), _) => {
                let v1::Decider { group, worker, principal, timestamp, gave_up } = decider;
                Cause::Decided(id, Decider { group, worker, principal, timestamp, gave_up })
            }
            (v1::Cause::Mirrored, ..) => Cause::Mirrored,
            (v1::Cause::Empty, ..) => Cause::Empty,
            (v1::Cause::Removed, ..) => Cause::Removed,
            (v1::Cause::Deleted, ..) => Cause::Deleted,
            (v1::Cause::Expired, Some(id), ..) => Cause::Expired(id),
            (v1::Cause::TopicHidden, ..) => Cause::TopicHidden,
            (v1::Cause::GroupHidden, ..) => Cause::GroupHidden,
            (v1::Cause::Unavailable, ..) => Cause::Unavailable(detail),
            (v1::Cause::Unexplored, ..) => Cause::Unexplored(detail),
            _ => Cause::Unavailable("this client does not understand the answer".into()),
        };
        let sample = |it: v1::Sample| Sample {
            offset: Offset(it.offset),
            value: it.value,
            value_bytes: it.value_bytes as usize,
        };
        Self {
            parent: parent.map(|index| index as usize),
            relied_on,
            span: span.map(Span::from_wire),
            cause,
            samples: step.samples.into_iter().map(sample).collect(),
        }
    }
}

impl Client {
    /// The tree of decisions and inputs behind a record: the record itself, then its inputs, then
    /// theirs. Wherever it stops short of a producer, the last step's [`Cause`] says why.
    pub async fn why(
        &self,
        topic: &str,
        partition: u32,
        offset: Offset,
        limits: WhyLimits,
    ) -> Result<Vec<Step>, Error> {
        let answered = self.hold(|connection, timeout_ms| {
            let request = v1::WhyRequest {
                topic: topic.into(),
                partition,
                offset: offset.0,
                max_depth: limits.depth,
                max_width: limits.width,
                max_steps: limits.steps,
                timeout_ms,
            };
            async move { connection.lineage().why(request).await }
        });
        Ok(answered.await?.into_inner().steps.into_iter().map(Step::from_wire).collect())
    }
}
