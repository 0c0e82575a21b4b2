//! Calls to one node's service methods, over a simulated connection.
//!
//! Invariant: each operation is one request, never retried and never sent elsewhere. A caller
//! that gives up closes its connection, and the node then drops the call, as gRPC would.

use std::{marker::PhantomData, pin::pin, sync::Arc, time::Duration};

use asof_node::{Caller, Node};
use asof_proto::v1::{
    self, Reason, Refusal, append_request::Payload, append_response::Outcome, read_request,
};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt};
use tokio::time::timeout;

use super::{
    TOPIC,
    net::{CLIENTS, Net, Socket},
    recorder::Recorder,
};
use crate::{
    history::{Call, Reply, Seen, Step, Value},
    payload,
};

/// How much longer than it told the node a client waits for the node's refusal.
const SLACK_MS: u32 = 30;

/// Why a call has no answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lost {
    NeverSent,
    Disconnected,
    TimedOut,
}

impl From<Lost> for Step {
    fn from(lost: Lost) -> Self {
        match lost {
            Lost::NeverSent => Self::fail("connection refused"),
            Lost::Disconnected => Self::info("the connection closed"),
            Lost::TimedOut => Self::info("timed out"),
        }
    }
}

/// A stream of answers from a node.
pub struct Answers<T>(Socket, PhantomData<fn() -> T>);

impl<T: 'static> Answers<T> {
    pub async fn next(&mut self, wait_ms: u32) -> Result<T, Lost> {
        let answer = timeout(Duration::from_millis((wait_ms + SLACK_MS).into()), self.0.receive());
        answer.await.map_err(|_| Lost::TimedOut)?.ok_or(Lost::Disconnected)
    }
}

#[derive(Clone)]
pub struct Client {
    pub node: u32,
    pub net: Net,
    pub recorder: Recorder,
}

impl Client {
    /// Runs `method` in the node.
    pub fn stream<S>(
        &self,
        method: impl FnOnce(Arc<Node>) -> S + Send + 'static,
    ) -> Result<Answers<S::Item>, Lost>
    where
        S: Stream<Item: Send> + Send + 'static,
    {
        let serve = |node, mut socket: Socket| {
            tokio::spawn(async move {
                let mut answers = pin!(method(node));
                loop {
                    tokio::select! {
                        biased;
                        answer = answers.next() => match answer {
                            // Answers reach the trace by way of the history.
                            Some(answer) => socket.send(answer, 0),
                            None => return,
                        },
                        _ = socket.receive::<()>() => return,
                    }
                }
            });
        };
        let socket = self.net.connect(CLIENTS, self.node, Box::new(serve));
        socket.map(|socket| Answers(socket, PhantomData)).ok_or(Lost::NeverSent)
    }

    pub async fn call<F>(
        &self,
        wait_ms: u32,
        method: impl FnOnce(Arc<Node>) -> F + Send + 'static,
    ) -> Result<F::Output, Lost>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.stream(|node| method(node).into_stream())?.next(wait_ms).await
    }

    /// Appends a batch. The node is told `told_ms`, and the client leaves after `wait_ms`.
    pub async fn append(
        &self,
        partition: u32,
        values: Vec<Value>,
        told_ms: u32,
        wait_ms: u32,
    ) -> Step {
        let request = append_request(partition, &values, None, told_ms);
        let append = |node: Arc<Node>| async move {
            append_outcome(node.append(&Caller::ANONYMOUS, request).await)
        };
        self.operation(partition, Call::Append { values }, wait_ms, append).await
    }

    pub async fn end(&self, partition: u32, wait_ms: u32) -> Step {
        let request = v1::OffsetsRequest {
            topic: TOPIC.into(),
            partitions: vec![partition],
            timeout_ms: wait_ms,
        };
        let recorder = self.recorder.clone();
        let floor = recorder.trims(partition, |trims| trims.reported);
        let ask = move |node: Arc<Node>| async move {
            match node.offsets(&Caller::ANONYMOUS, request).await.map(|answer| answer.partitions[0])
            {
                Ok(v1::PartitionOffsets { start, end, leader: Some(_), .. }) => {
                    recorder.judge_start(partition, start, floor);
                    Step::Ok(Reply::End { end })
                }
                Ok(frozen) => Step::Fail { error: "frozen".into(), known_end: Some(frozen.end) },
                Err(refusal) => refused(refusal),
            }
        };
        self.operation(partition, Call::End, wait_ms, ask).await
    }

    /// Reads a range, or to the end if `until` is absent.
    pub async fn read(&self, partition: u32, from: u64, until: Option<u64>, wait_ms: u32) -> Step {
        let (recorder, request) = (self.recorder.clone(), read_request(partition, from, wait_ms));
        let read = move |node| async move {
            match records(node, request, until).await {
                Ok(read) => Step::Ok(read.into_reply(Vec::new())),
                Err(refusal) => read_refused(&recorder, partition, from, refusal),
            }
        };
        self.operation(partition, Call::Read { from, until }, wait_ms, read).await
    }

    /// Reads all that is retained, and puts what was archived before it.
    pub async fn final_read(&self, partition: u32, wait_ms: u32) -> Step {
        let recorder = self.recorder.clone();
        let floor = recorder.trims(partition, |trims| trims.reported);
        let request = v1::ReadRequest { from: None, ..read_request(partition, 0, wait_ms) };
        let read = move |node| async move {
            records(node, request, None).await.map_or_else(refused, |read| {
                recorder.judge_start(partition, read.from, floor);
                let archived = recorder.trims(partition, |trims| {
                    trims.archive.iter().take(read.from as usize).copied().collect()
                });
                Step::Ok(read.into_reply(archived))
            })
        };
        self.operation(partition, Call::FinalRead, wait_ms, read).await
    }

    /// Records one request as a process of its own.
    async fn operation<F: Future<Output = Step> + Send + 'static>(
        &self,
        partition: u32,
        call: Call,
        wait_ms: u32,
        method: impl FnOnce(Arc<Node>) -> F + Send + 'static,
    ) -> Step {
        let pending = self.recorder.invoke(self.recorder.actor(Some(self.node), partition), call);
        let outcome = self.call(wait_ms, method).await.unwrap_or_else(Step::from);
        pending.complete(outcome.clone());
        outcome
    }
}

pub fn append_request(
    partition: u32,
    values: &[Value],
    producer: Option<v1::Producer>,
    timeout_ms: u32,
) -> v1::AppendRequest {
    let records = values.iter().copied().map(payload::record).collect();
    let payload = Some(Payload::Records(v1::Records { records, producer }));
    v1::AppendRequest { topic: TOPIC.into(), partition, payload, timeout_ms, ..Default::default() }
}

pub fn append_outcome(response: v1::AppendResponse) -> Step {
    match response.outcome {
        Some(Outcome::Committed(at)) => {
            Step::Ok(Reply::Appended { offset: at.offset, count: at.count.into() })
        }
        Some(Outcome::Refused(refusal)) => refused(refusal),
        Some(Outcome::Unknown(unknown)) => Step::info(unknown.message),
        None => Step::info("an answer without an outcome"),
    }
}

/// A request that follows the log from `from` for ever.
pub fn read_request(partition: u32, from: u64, timeout_ms: u32) -> v1::ReadRequest {
    let from = Some(read_request::From::FromOffset(from));
    v1::ReadRequest { topic: TOPIC.into(), partition, from, timeout_ms, ..Default::default() }
}

fn refused(refusal: Refusal) -> Step {
    Step::Fail { error: format!("{:?}: {refusal}", refusal.reason()), known_end: refusal.end }
}

/// The outcome of a read that was refused at the offset `from` or later.
pub fn read_refused(recorder: &Recorder, partition: u32, from: u64, refusal: Refusal) -> Step {
    let start = refusal.start.unwrap_or(0);
    recorder.judge_start(partition, start, 0);
    match (refusal.reason(), refusal.end) {
        (Reason::OutOfRange, _) if from < start => {
            recorder.trace.count("trims: reads refused below the start", 1);
            refused(refusal)
        }
        // "Beyond the end" states the end as exact, and is held to that.
        (Reason::OutOfRange, Some(end)) => Step::Ok(Reply::End { end }),
        _ => refused(refusal),
    }
}

/// A read that has come to its end.
struct Read {
    from: u64,
    records: Vec<Seen>,
    as_of: u64,
    end: Option<u64>,
}

impl Read {
    fn into_reply(self, mut records: Vec<Seen>) -> Reply {
        records.extend(self.records);
        Reply::Records { records, as_of: self.as_of, end: self.end }
    }
}

async fn records(
    node: Arc<Node>,
    request: v1::ReadRequest,
    until: Option<u64>,
) -> Result<Read, Refusal> {
    let bound = until.map_or(read_request::Until::UntilEnd(true), read_request::Until::UntilOffset);
    let mut responses =
        node.read(&Caller::ANONYMOUS, v1::ReadRequest { until: Some(bound), ..request }).await?;
    let first = responses.try_next().await?.expect("a read begins with its position");
    let end = first.until.filter(|_| until.is_none());
    let mut read = Read { from: first.next_offset, records: Vec::new(), as_of: first.as_of, end };
    while let Some(response) = responses.try_next().await? {
        read.records.extend(response.records.iter().map(payload::identify));
        read.as_of = read.as_of.max(response.as_of);
    }
    Ok(read)
}
