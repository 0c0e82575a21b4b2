//! The walk back from a record, breadth first, so that a limit costs the farthest ancestors.
//!
//! Invariant: the steps under a decision cover its window and its reads whole. What cannot be
//! shown is a step too, whose cause says why.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::Range,
    sync::Arc,
};

use asof_proto::{
    DecisionId, Offset,
    v1::{
        self, Cause, DecisionKind, Reason, Refusal, Span, Step,
        read_request::{From, Until},
    },
};
use bytes::Bytes;
use futures_util::StreamExt;

use super::sources::{Run, Source};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::Deadline,
    service::route::Target,
    wire::TopicRecord,
};

const DEFAULT_WIDTH: u32 = 20;
const DEFAULT_STEPS: u32 = 500;
const MAX_STEPS: u32 = 5000;
/// How many pages of one window or read are searched. A read may cover a whole partition.
const PAGES_PER_SPAN: usize = 8;
const SAMPLES: u64 = 3;
const SAMPLE_BYTES: usize = 256;

/// Offsets whose causes are still to be found, and their place in the tree.
#[derive(Clone)]
struct Branch {
    span: Span,
    parent: Option<u32>,
    relied_on: bool,
    depth: u32,
}

struct Walk<'a> {
    node: &'a Arc<Node>,
    caller: &'a Caller,
    deadline: Deadline,
    max_depth: u32,
    max_width: usize,
    max_steps: usize,
    steps: Vec<Step>,
    branches: VecDeque<Branch>,
    /// The step that has each decision's inputs.
    shown: BTreeMap<DecisionId, u32>,
}

impl Node {
    /// The tree of decisions and inputs behind a record, as far as the caller may see it.
    pub async fn why(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::WhyRequest,
    ) -> Result<v1::WhyResponse, Refusal> {
        self.authorize(caller, Operation::Read, Resource::Topic(&request.topic))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let topic = self.find_topic(&request.topic, 0, deadline).await?;
        let (target, offset) = (Target::new(&topic, request.partition)?, request.offset);
        if !self.known_range(&target, deadline).await.contains(&Offset(offset)) {
            let (_, at) = self.checked_position(&target, deadline).await?;
            if !(at.start..at.end).contains(&offset) {
                return Err(target.out_of_range(Offset(offset), at.start, at.end));
            }
        }
        let span = Span {
            topic: topic.name,
            topic_id: topic.id,
            partition: request.partition,
            start: offset,
            end: offset + 1,
        };
        let or = |asked: u32, default: u32| if asked == 0 { default } else { asked };
        let walk = Walk {
            node: self,
            caller,
            deadline,
            max_depth: or(request.max_depth, u32::MAX),
            max_width: or(request.max_width, DEFAULT_WIDTH) as usize,
            max_steps: or(request.max_steps, DEFAULT_STEPS).min(MAX_STEPS) as usize,
            steps: Vec::new(),
            branches: [Branch { span, parent: None, relied_on: false, depth: 0 }].into(),
            shown: BTreeMap::new(),
        };
        Ok(v1::WhyResponse { steps: Box::pin(walk.run()).await })
    }
}

impl Branch {
    fn step(&self, offsets: Range<u64>, cause: Cause) -> Step {
        let span = Span { start: offsets.start, end: offsets.end, ..self.span.clone() };
        let (parent, relied_on) = (self.parent, self.relied_on);
        Step { parent, relied_on, span: Some(span), cause: cause.into(), ..Step::default() }
    }

    /// One step for all from `start` on.
    fn rest(&self, start: u64, cause: Cause, detail: &str) -> Step {
        Step { detail: detail.to_owned(), ..self.step(start..self.span.end, cause) }
    }
}

impl Walk<'_> {
    async fn run(mut self) -> Vec<Step> {
        while let Some(branch) = self.branches.pop_front() {
            if let Some(last) = self.explore(&branch).await {
                self.steps.push(last);
            }
        }
        self.steps
    }

    fn may(&self, operation: Operation, resource: Resource<'_>) -> bool {
        self.node.allows(self.caller, operation, resource)
    }

    /// Why no more may be explored, if that is so. Each waiting branch will take a step.
    fn limit(&self, branch: &Branch) -> Option<&'static str> {
        if branch.depth > self.max_depth {
            Some("the limit on depth was reached")
        } else if self.steps.len() + self.branches.len() >= self.max_steps {
            Some("the limit on steps was reached")
        } else if self.deadline.remaining().is_zero() {
            Some("the time was up")
        } else {
            None
        }
    }

    /// Adds a branch's steps, and returns one more for whatever is left of it.
    async fn explore(&mut self, branch: &Branch) -> Option<Step> {
        let Span { topic: name, topic_id, partition, start, end } = &branch.span;
        if !self.may(Operation::Read, Resource::Topic(name)) {
            let mut step = branch.rest(*start, Cause::TopicHidden, "");
            step.span = step.span.filter(|_| self.may(Operation::Describe, Resource::Topic(name)));
            return Some(step);
        } else if start >= end {
            return Some(branch.rest(*start, Cause::Empty, ""));
        } else if let Some(limit) = self.limit(branch) {
            return Some(branch.rest(*start, Cause::Unexplored, limit));
        }
        let failed = |at, why: Refusal| match why.reason() {
            Reason::UnknownTopic | Reason::UnknownPartition => branch.rest(at, Cause::Deleted, ""),
            _ => branch.rest(at, Cause::Unavailable, &why.message),
        };
        let topic = match self.node.find_topic(name, *topic_id, self.deadline).await {
            Ok(topic) => topic,
            Err(why) => return Some(failed(*start, why)),
        };
        let (mut at, first) = (*start, self.steps.len());
        for _ in 0..PAGES_PER_SPAN {
            let page = self.node.sources_of(&topic, *partition, at..*end, self.deadline).await;
            let (runs, next) = match page {
                Ok(page) => page,
                Err(Refusal { start: Some(kept), .. }) if kept > at => {
                    self.steps.push(branch.step(at..kept.min(*end), Cause::Removed));
                    at = kept.min(*end);
                    (Vec::new(), at)
                }
                Err(why) => return Some(failed(at, why)),
            };
            for run in runs {
                if self.extends_last(first, &run) {
                    at = run.offsets.end;
                    continue;
                }
                let is_wide = self.steps.len() - first >= self.max_width;
                let wide = is_wide.then_some("the limit on width was reached");
                if let Some(limit) = wide.or(self.limit(branch)) {
                    return Some(branch.rest(at, Cause::Unexplored, limit));
                } else if at < run.offsets.start {
                    self.steps.push(branch.step(at..run.offsets.start, Cause::Empty));
                }
                at = run.offsets.end;
                self.add(branch, &topic, run).await;
            }
            if at < next {
                self.steps.push(branch.step(at..next, Cause::Empty));
                at = next;
            }
            if at >= *end {
                return None;
            }
        }
        Some(branch.rest(at, Cause::Unexplored, "only the first megabytes are searched"))
    }

    /// Joins a producer's records to those just before them, if those are a step from `first` on.
    fn extends_last(&mut self, first: usize, run: &Run) -> bool {
        let last = self.steps.get_mut(first..).and_then(<[Step]>::last_mut);
        let last =
            last.filter(|it| it.cause() == Cause::Produced && run.source == Source::Producer);
        let span = last.and_then(|it| it.span.as_mut()).filter(|it| it.end == run.offsets.start);
        span.map(|span| span.end = run.offsets.end).is_some()
    }

    async fn add(&mut self, branch: &Branch, topic: &TopicRecord, run: Run) {
        let mut step = branch.step(run.offsets.clone(), Cause::Produced);
        step.samples = self.samples(topic, branch.span.partition, run.offsets.clone()).await;
        let inputs = match run.source {
            Source::Producer => Vec::new(),
            Source::Mirror { topic, partition, offset } => {
                step.set_cause(Cause::Mirrored);
                let end = offset.saturating_add(run.offsets.end - run.offsets.start);
                vec![Span { topic, topic_id: 0, partition, start: offset, end }]
            }
            Source::Decision(id) => self.explain(&mut step, id).await,
        };
        let (parent, depth) = (Some(self.steps.len() as u32), branch.depth + 1);
        let input = |(place, span)| Branch { span, parent, relied_on: place > 0, depth };
        self.branches.extend(inputs.into_iter().enumerate().map(input));
        self.steps.push(step);
    }

    /// Says in the next step who decided, and returns the window and then the reads.
    async fn explain(&mut self, step: &mut Step, id: DecisionId) -> Vec<Span> {
        step.set_cause(Cause::Decided);
        step.decision_id = Some(id.into());
        step.same_as = self.shown.get(&id).copied();
        if step.same_as.is_some() {
            return Vec::new();
        }
        match self.node.decision(id, self.deadline).await {
            Ok(decision) if self.may(Operation::Read, Resource::Group(&decision.group)) => {
                self.shown.insert(id, self.steps.len() as u32);
                let gave_up = decision.kind() == DecisionKind::GaveUp;
                let v1::Decision {
                    group, worker, principal, timestamp, reason, window, reads, ..
                } = decision;
                let gave_up = gave_up.then_some(reason);
                step.decider = Some(v1::Decider { group, worker, principal, timestamp, gave_up });
                return window.into_iter().chain(reads).collect();
            }
            Ok(_) => (step.cause, step.decision_id) = (Cause::GroupHidden.into(), None),
            Err(why) if why.reason() == Reason::OutOfRange => step.set_cause(Cause::Expired),
            Err(why) => {
                (step.cause, step.decision_id) = (Cause::Unavailable.into(), None);
                step.detail = why.message;
            }
        }
        Vec::new()
    }

    /// An ordinary read, so that it is judged and charged as one. It only adorns the tree, which
    /// is whole without it.
    async fn samples(
        &self,
        topic: &TopicRecord,
        partition: u32,
        offsets: Range<u64>,
    ) -> Vec<v1::Sample> {
        let request = v1::ReadRequest {
            topic: topic.name.clone(),
            topic_id: topic.id,
            partition,
            from: Some(From::FromOffset(offsets.start)),
            until: Some(Until::UntilOffset(offsets.end.min(offsets.start + SAMPLES))),
            timeout_ms: self.deadline.remaining_ms(),
            ..v1::ReadRequest::default()
        };
        // The first response only gives the position.
        let read = async { self.node.read(self.caller, request).await.ok()?.skip(1).next().await };
        let response = self.deadline.within(read).await.flatten().and_then(Result::ok);
        let sample = |record: v1::Record| v1::Sample {
            offset: record.offset,
            value_bytes: record.value.as_ref().map_or(0, |value| value.len() as u32),
            // A copy, or it would keep its whole batch in memory.
            value: record.value.map(|it| Bytes::copy_from_slice(&it[..it.len().min(SAMPLE_BYTES)])),
        };
        response.unwrap_or_default().records.into_iter().map(sample).collect()
    }
}
