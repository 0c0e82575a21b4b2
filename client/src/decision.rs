//! What workers have decided, and which records came of it.

use std::{fmt, ops::Range};

use asof_proto::{DecisionId, Offset, TopicId, v1};

use crate::{Client, Error};

/// Consecutive offsets of one partition. Some may hold no record.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub struct Span {
    /// The topic's name.
    pub topic: String,
    /// Tells the topic from a later one of the same name. 0 stands for whichever has it now.
    pub topic_id: TopicId,
    /// The partition.
    pub partition: u32,
    /// The first offset.
    pub start: Offset,
    /// The offset after the last.
    pub end: Offset,
}

impl Span {
    /// Offsets in the topic that has this name now.
    pub fn new(topic: impl Into<String>, partition: u32, offsets: Range<Offset>) -> Self {
        let Range { start, end } = offsets;
        Self { topic: topic.into(), topic_id: TopicId(0), partition, start, end }
    }

    pub(crate) fn from_wire(span: v1::Span) -> Self {
        let offsets = Offset(span.start)..Offset(span.end);
        Self { topic_id: TopicId(span.topic_id), ..Self::new(span.topic, span.partition, offsets) }
    }

    pub(crate) fn into_wire(self) -> v1::Span {
        let Self { topic, topic_id, partition, start, end } = self;
        v1::Span { topic, topic_id: topic_id.0, partition, start: start.0, end: end.0 }
    }
}

/// `TOPIC/PARTITION@OFFSET`, or `TOPIC/PARTITION@START..END` unless it is exactly one offset.
impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}@{}", self.topic, self.partition, self.start)?;
        if self.end == self.start.plus(1) { Ok(()) } else { write!(f, "..{}", self.end) }
    }
}

/// What moved a pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DecisionKind {
    /// A worker processed the window.
    Processed,
    /// A worker gave up on the window.
    GaveUp,
    /// A seek moved the pointer from the window's start to its end, which may be lower.
    Seek,
    /// The group was deleted, with its pointer at the window's start.
    GroupDeleted,
    /// Something that this client does not know.
    Other,
}

/// A decision's outputs for one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placed {
    /// The topic's name.
    pub topic: String,
    /// Tells the topic from a later one of the same name.
    pub topic_id: TopicId,
    /// The partition.
    pub partition: u32,
    /// How many there are.
    pub count: u32,
    /// Of the first; the others follow it without a gap. `None` until they are delivered.
    pub offset: Option<Offset>,
    /// They are copies of the window's records.
    pub dead_letter: bool,
}

/// A committed decision.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Decision {
    /// What its outputs name in their `asof.decision` header.
    pub id: DecisionId,
    /// What was decided.
    pub kind: DecisionKind,
    /// The group whose pointer it moved.
    pub group: String,
    /// Its inputs.
    pub window: Span,
    /// The other reads that the worker relied on, each as of its end.
    pub reads: Vec<Span>,
    /// Its outputs, in the order in which it first named each partition.
    pub outputs: Vec<Placed>,
    /// Why the worker gave up, or else empty.
    pub reason: String,
    /// The worker's own name for itself.
    pub worker: String,
    /// The user that the worker had logged in as.
    pub principal: String,
    /// By the coordinator's clock, in milliseconds since the Unix epoch.
    pub timestamp: i64,
}

impl Decision {
    pub(crate) fn from_wire(decision: v1::Decision) -> Self {
        let placed = |placed: v1::Placed| Placed {
            topic: placed.topic,
            topic_id: TopicId(placed.topic_id),
            partition: placed.partition,
            count: placed.count,
            offset: placed.offset.map(Offset),
            dead_letter: placed.dead_letter,
        };
        Self {
            id: decision.id.unwrap_or_default().into(),
            kind: match decision.kind() {
                v1::DecisionKind::Processed => DecisionKind::Processed,
                v1::DecisionKind::GaveUp => DecisionKind::GaveUp,
                v1::DecisionKind::Seek => DecisionKind::Seek,
                v1::DecisionKind::GroupDeleted => DecisionKind::GroupDeleted,
                v1::DecisionKind::Unspecified => DecisionKind::Other,
            },
            group: decision.group,
            window: Span::from_wire(decision.window.unwrap_or_default()),
            reads: decision.reads.into_iter().map(Span::from_wire).collect(),
            outputs: decision.outputs.into_iter().map(placed).collect(),
            reason: decision.reason,
            worker: decision.worker,
            principal: decision.principal,
            timestamp: decision.timestamp,
        }
    }
}

/// Some of a group's decisions.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DecisionPage {
    /// Oldest first. There may be none though more follow.
    pub decisions: Vec<Decision>,
    /// Where the next page starts.
    pub next: u64,
    /// The list is complete, as of this call, when `next` has reached this.
    pub end: u64,
    /// Retention has removed the decisions from the page's start up to this number.
    pub removed_before: Option<u64>,
}

/// Consecutive records with one origin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// The first offset.
    pub start: Offset,
    /// The offset after the last.
    pub end: Offset,
    /// The decision that lists them as its outputs. `None` if a producer wrote them, whatever
    /// their headers say.
    pub decision: Option<DecisionId>,
    /// Retention has removed the decision, so this is only what their headers say.
    pub unverified: bool,
}

impl Client {
    /// One decision. It is refused as [`OutOfRange`](crate::Reason::OutOfRange) if there is none
    /// yet, or if retention has removed it, in which case the refusal has a `start`.
    pub async fn decision(&self, id: DecisionId) -> Result<Decision, Error> {
        let found = self.ask(self.plan(), |connection, timeout_ms| async move {
            let request = v1::GetDecisionRequest { id: Some(id.into()), timeout_ms };
            connection.decisions().get_decision(request).await
        });
        Ok(Decision::from_wire(found.await?.0.into_inner()))
    }

    /// A page of a group's decisions, in commit order. `start` is 0, or the last page's `next`.
    pub async fn decisions(&self, group: &str, start: u64) -> Result<DecisionPage, Error> {
        let listed = self.ask(self.plan(), |connection, timeout_ms| {
            let request = v1::ListDecisionsRequest { group: group.into(), start, timeout_ms };
            async move { connection.decisions().list_decisions(request).await }
        });
        let page = listed.await?.0.into_inner();
        Ok(DecisionPage {
            decisions: page.decisions.into_iter().map(Decision::from_wire).collect(),
            next: page.next,
            end: page.end,
            removed_before: Some(page.removed_before).filter(|&number| number > 0),
        })
    }

    /// Where the records of a committed span came from, in order.
    pub async fn origins(&self, span: &Span) -> Result<Vec<Origin>, Error> {
        let (mut rest, mut origins) = (span.clone(), Vec::<Origin>::new());
        while rest.start < rest.end {
            let asked = self.ask(self.plan(), |connection, timeout_ms| {
                let span = Some(rest.clone().into_wire());
                async move {
                    connection.decisions().origins(v1::OriginsRequest { span, timeout_ms }).await
                }
            });
            let page = asked.await?.0.into_inner();
            for v1::Origin { start, end, decision, unverified } in page.origins {
                let (start, end, decision) = (Offset(start), Offset(end), decision.map(Into::into));
                let continues = |last: &&mut Origin| {
                    (last.end, last.decision, last.unverified) == (start, decision, unverified)
                };
                match origins.last_mut().filter(continues) {
                    Some(last) => last.end = end,
                    None => origins.push(Origin { start, end, decision, unverified }),
                }
            }
            rest.start = Offset(page.next).max(rest.start.plus(1));
        }
        Ok(origins)
    }

    /// Waits until the outputs of every decision committed before this call are in their topics.
    pub async fn await_delivery(&self) -> Result<(), Error> {
        self.await_delivery_to(Vec::<String>::new()).await
    }

    /// The same, but only for their outputs to `topics`, unless there are none.
    pub async fn await_delivery_to(
        &self,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<(), Error> {
        let topics: Vec<String> = topics.into_iter().map(Into::into).collect();
        let delivered = self.hold(|connection, timeout_ms| {
            let request = v1::AwaitDeliveryRequest { topics: topics.clone(), timeout_ms };
            async move { connection.decisions().await_delivery(request).await }
        });
        delivered.await.map(drop)
    }
}
