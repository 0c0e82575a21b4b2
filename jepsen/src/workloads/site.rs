//! All that a workload's client can do: ask a node, wait, choose at random, and record.
//!
//! Invariant: a call is one request to one node, never retried and never sent elsewhere.

use std::sync::Arc;

use asof_kafka::{Request, decode_response, encode_request};
use asof_proto::v1;
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio_util::sync::CancellationToken;

use super::{Answer, Errand, Miss, rpc::Rpc};
use crate::{
    check::Anomaly,
    history::{Actor, Call, Note, Step, Value},
};

/// What differs between real processes and the simulator.
pub trait Venue: Send + Sync {
    fn sleep(&self, ms: u64) -> BoxFuture<'_, ()>;

    /// A process that has not acted before.
    fn process(&self) -> u32;

    /// A value that no record has had.
    fn value(&self) -> Value;

    fn invoke(&self, actor: Actor, call: Call) -> Pending;

    fn note(&self, note: Note);

    /// Waits a little longer than `wait_ms`, so that a node that was told as much can refuse.
    fn call(&self, node: u32, wait_ms: u32, errand: Errand) -> BoxFuture<'_, Result<Answer, Miss>>;

    /// The same for a Kafka request, with its size. The response is without its own.
    fn kafka(&self, node: u32, wait_ms: u32, frame: Bytes) -> BoxFuture<'_, Result<Bytes, Miss>>;
}

/// An operation that has been invoked. Dropped, it completes as unknown.
pub struct Pending {
    pub completion: Box<dyn FnOnce(Step) + Send + Sync>,
}

impl Pending {
    /// Takes a workload's reply, a [`Miss`] or a step.
    pub fn complete(self, outcome: impl Into<Step>) {
        (self.completion)(outcome.into());
    }

    /// Completes it with a call's outcome, and hands that back.
    pub fn record<T, R: Into<Step>, E: Into<Step> + Clone>(
        self,
        outcome: Result<T, E>,
        reply: impl FnOnce(&T) -> R,
    ) -> Result<T, E> {
        match &outcome {
            Ok(response) => self.complete(reply(response)),
            Err(miss) => self.complete(miss.clone()),
        }
        outcome
    }
}

/// One client's way to the cluster and the history.
pub struct Site {
    pub dice: Xoshiro256PlusPlus,
    /// They are numbered from 1.
    pub nodes: u32,
    /// The mean time between one client's requests.
    pub pace_ms: u64,
    pub(super) process: u32,
    pub(super) venue: Arc<dyn Venue>,
    pub(super) awaited: Arc<Mutex<Vec<&'static str>>>,
    pub(super) killed: CancellationToken,
}

impl Site {
    /// The site of a new process, with dice of its own.
    pub fn another(&mut self) -> Self {
        Self {
            dice: Xoshiro256PlusPlus::from_rng(&mut self.dice),
            nodes: self.nodes,
            pace_ms: self.pace_ms,
            process: self.venue.process(),
            venue: self.venue.clone(),
            awaited: self.awaited.clone(),
            killed: self.killed.clone(),
        }
    }

    /// Runs a new process, until it ends or the clients are killed.
    pub fn spawn<F: Future + Send + 'static>(&mut self, client: impl FnOnce(Self) -> F) {
        let client = client(self.another()).map(drop);
        tokio::spawn(self.killed.clone().run_until_cancelled_owned(client));
    }

    pub async fn sleep(&self, ms: u64) {
        self.venue.sleep(ms).await;
    }

    /// Sleeps for `paces` times the pace, on average.
    pub async fn rest(&mut self, paces: u64) {
        let ms = self.dice.random_range(1..=2 * paces * self.pace_ms);
        self.sleep(ms).await;
    }

    pub fn any_node(&mut self) -> u32 {
        self.dice.random_range(1..=self.nodes)
    }

    /// A value that no record has had. [`crate::payload`] makes its record.
    pub fn value(&self) -> Value {
        self.venue.value()
    }

    /// Records that an operation begins. Call it before the request leaves.
    pub fn invoke(&self, call: impl Into<Call>) -> Pending {
        self.venue.invoke(Actor { process: self.process, ..Actor::HARNESS }, call.into())
    }

    /// Fails the run, for something that needs no history to be seen as wrong.
    pub fn violation(&self, anomaly: Anomaly, message: String) {
        self.venue.note(Note::Violation { anomaly, message });
    }

    /// Says that one of the script's feats has been managed.
    pub fn achieve(&self, feat: &str) {
        self.awaited.lock().retain(|&awaited| awaited != feat);
    }

    /// Makes a native call. The request's own timeout should be `wait_ms`.
    pub async fn call<R: Rpc>(
        &self,
        node: u32,
        wait_ms: u32,
        request: R,
    ) -> Result<R::Response, Miss> {
        let answer = self.venue.call(node, wait_ms, Errand::new(request)).await?;
        Ok(*answer.downcast().expect("an errand is answered with its request's response"))
    }

    /// Reads from `from` up to `until`, or to the exact end, which the first response gives.
    pub async fn read(
        &self,
        node: u32,
        wait_ms: u32,
        (topic, partition): (&str, u32),
        from: u64,
        until: Option<u64>,
    ) -> Result<Vec<v1::ReadResponse>, Miss> {
        use v1::read_request::{From, Until};
        let request = v1::ReadRequest {
            topic: topic.into(),
            partition,
            from: Some(From::FromOffset(from)),
            until: Some(until.map_or(Until::UntilEnd(true), Until::UntilOffset)),
            timeout_ms: wait_ms,
            ..Default::default()
        };
        self.call(node, wait_ms, request).await
    }

    /// Sends a Kafka request. What the node refuses is in the response.
    pub async fn kafka<R: Request>(
        &self,
        node: u32,
        wait_ms: u32,
        version: i16,
        request: R,
    ) -> Result<R::Response, Miss> {
        let frame = encode_request(&request, version, 0, "asof-jepsen").into_bytes();
        let response = self.venue.kafka(node, wait_ms, frame).await?;
        decode_response::<R>(response, version).map(|(_, response)| response).map_err(|error| {
            let message = format!("node {node} answered {:?} with this: {error}", R::KEY);
            self.violation(Anomaly::AlteredRecord, message.clone());
            Miss::Unknown(message)
        })
    }
}
