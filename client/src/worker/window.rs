//! A window, and the decision that is being made on it.
//!
//! Invariant: a decision is reported as refused or superseded only if every request that carried
//! it was answered.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering},
    },
};

use asof_proto::{DecisionId, Offset, batch::Header, v1, v1::decide_response::Outcome};
use tokio::time::sleep;

use super::{WorkerBuilder, lease::Lease};
use crate::{
    Error, Record, Refusal, Span, StoredRecord,
    call::{backoff, refusal_in},
    connection::Connection,
};

/// What became of a decision. In every case the worker goes on to its next window.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// It is committed, and its outputs will reach their topics.
    Decided(DecisionId),
    /// It had no effect and never will: the lease was void, or the pointer had moved. The records
    /// get their decision from whoever takes them next.
    Superseded(Refusal),
    /// A request went unanswered, and its repeat was superseded. It is committed or never will be:
    /// [`Client::decisions`](crate::Client::decisions) shows which.
    Unsure(String),
}

/// Records that start at a group's pointer, and the right to decide on them. Nothing that is
/// emitted leaves the program before [`Self::decide`]. A window that is dropped is offered again.
#[derive(Debug)]
#[must_use]
pub struct Window {
    lease: Arc<Lease>,
    span: Span,
    records: Arc<[StoredRecord]>,
    reads: Vec<v1::Span>,
    outputs: Vec<v1::Output>,
    /// It was split from the front of a window that still needs the lease.
    is_followed: bool,
}

impl Window {
    pub(super) fn new(
        options: Arc<WorkerBuilder>,
        taken: v1::Window,
        records: Vec<v1::Record>,
    ) -> Self {
        let span = Span::from_wire(taken.span.clone().unwrap_or_default());
        let topic: Arc<str> = span.topic.as_str().into();
        let header = |v1::Header { key, value }| Header { key, value };
        let stored = |record: v1::Record| StoredRecord {
            topic: topic.clone(),
            partition: span.partition,
            offset: Offset(record.offset),
            timestamp: record.timestamp(),
            key: record.key,
            value: record.value,
            headers: record.headers.into_iter().map(header).collect(),
            as_of: span.end,
        };
        let records = records.into_iter().map(stored).collect();
        let lease = Arc::new(Lease::new(options, taken));
        Self { lease, span, records, reads: Vec::new(), outputs: Vec::new(), is_followed: false }
    }

    /// The offsets that it covers. State that a worker keeps for a partition is current only if it
    /// reaches exactly to their start.
    pub fn span(&self) -> &Span {
        &self.span
    }

    /// Its records, in order. There are none if its offsets hold only gaps.
    pub fn records(&self) -> Arc<[StoredRecord]> {
        self.records.clone()
    }

    /// Adds an output. One with neither a partition nor a key goes to the window's partition,
    /// modulo the topic's count.
    pub fn emit(&mut self, topic: impl Into<String>, record: Record) {
        let Record { key, value, headers, timestamp, partition } = record;
        let header = |Header { key, value }| v1::Header { key, value };
        let headers = headers.into_iter().map(header).collect();
        let record = Some(v1::Record { key, value, headers, timestamp, offset: 0 });
        self.outputs.push(v1::Output { topic: topic.into(), partition, record });
    }

    /// Takes back what has been emitted.
    pub fn clear(&mut self) {
        self.outputs.clear();
    }

    /// Records that the decision also rests on these offsets of another partition, as of their end.
    pub fn relied_on(&mut self, topic: impl Into<String>, partition: u32, offsets: Range<Offset>) {
        self.reads.push(Span::new(topic, partition, offsets).into_wire());
    }

    /// Makes the first `count` records a window of their own, which must be decided before this
    /// one. `None` unless that leaves records in both. Outputs and reads so far go with the first.
    pub fn split_first(&mut self, count: usize) -> Option<Self> {
        let (first, rest) = self.records.split_at_checked(count).filter(|_| count > 0)?;
        let end = rest.first()?.offset;
        let front = Self {
            lease: self.lease.clone(),
            span: Span { end, ..self.span.clone() },
            records: first.into(),
            reads: std::mem::take(&mut self.reads),
            outputs: std::mem::take(&mut self.outputs),
            is_followed: true,
        };
        (self.records, self.span.start) = (rest.into(), end);
        Some(front)
    }

    /// Moves the group's pointer past the window and fixes the outputs, in one commit. They reach
    /// their topics a moment later.
    ///
    /// It is safe to repeat. After [`Error::Refused`], as for an output that its topic does not
    /// admit, nothing has happened, and the worker may still [give up](Self::give_up).
    pub async fn decide(&mut self) -> Result<Verdict, Error> {
        self.publish(self.outputs.clone(), None).await
    }

    /// Decides that the window cannot be processed, and why, in at most 4096 bytes. Its records are
    /// copied to `dead_letter_topic`, and what has been emitted is left out.
    pub async fn give_up(
        &mut self,
        reason: impl Into<String>,
        dead_letter_topic: Option<&str>,
    ) -> Result<Verdict, Error> {
        let dead_letter_topic = dead_letter_topic.unwrap_or_default().to_owned();
        self.publish(Vec::new(), Some(v1::GiveUp { reason: reason.into(), dead_letter_topic }))
            .await
    }

    /// Lets another worker have the records at once.
    pub async fn release(self) -> Result<(), Error> {
        self.lease.release().await
    }

    async fn publish(
        &self,
        outputs: Vec<v1::Output>,
        give_up: Option<v1::GiveUp>,
    ) -> Result<Verdict, Error> {
        let Lease { options, taken, .. } = &*self.lease;
        let request = v1::DecideRequest {
            window: Some(v1::Window { span: Some(self.span.clone().into_wire()), ..taken.clone() }),
            reads: self.reads.clone(),
            outputs,
            give_up,
            keep_lease: self.is_followed,
            timeout_ms: 0,
        };
        let unanswered = &AtomicU32::new(0);
        let attempt = |connection: Connection, timeout_ms| {
            let request = v1::DecideRequest { timeout_ms, ..request.clone() };
            async move {
                unanswered.fetch_add(1, Ordering::Relaxed);
                let answer = connection.decisions().decide(request).await;
                let refusal = answer.as_ref().err().and_then(refusal_of_decision);
                if answer.is_ok() || refusal.is_some() {
                    unanswered.fetch_sub(1, Ordering::Relaxed);
                }
                match refusal.filter(|refusal| !refusal.reason.is_passing()) {
                    Some(refusal) => Ok(Err(Error::Refused(refusal))),
                    None => answer.map(|answer| Ok(answer.into_inner().outcome)),
                }
            }
        };
        let mut failures = 0;
        let answer = loop {
            match options.client.change(attempt).await {
                Ok(answer) => break answer,
                Err(error) if options.until_caught_up => break Err(error),
                Err(error) if !error.is_outage() && error.reason().is_some() => break Err(error),
                Err(error) => tracing::debug!(group = options.group, %error, "a decision waits"),
            }
            failures += 1;
            sleep(backoff(failures)).await;
        };
        let is_in_doubt = unanswered.load(Ordering::Relaxed) > 0;
        let verdict = match answer {
            Ok(Some(Outcome::Decided(id))) => Verdict::Decided(id.into()),
            Ok(Some(Outcome::Superseded(why))) if is_in_doubt => Verdict::Unsure(why.message),
            Ok(Some(Outcome::Superseded(why))) => Verdict::Superseded(Refusal::from_wire(why)),
            Ok(None) => return Err(Error::Unknown("the answer could not be understood".into())),
            Err(error @ Error::Unknown(_)) => return Err(error),
            Err(error) if is_in_doubt => return Err(Error::Unknown(error.to_string())),
            Err(error) => return Err(error),
        };
        if matches!(verdict, Verdict::Decided(_)) && !self.is_followed {
            self.lease.end();
        }
        Ok(verdict)
    }
}

/// A node's transport turns away a request that is too large to read, with only a code to say so.
fn refusal_of_decision(status: &tonic::Status) -> Option<Refusal> {
    let message = "the decision's outputs are too large to send; take smaller windows";
    let unread = || Refusal::new(crate::Reason::TooLarge, message);
    refusal_in(status).or_else(|| (status.code() == tonic::Code::OutOfRange).then(unread))
}
