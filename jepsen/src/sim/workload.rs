//! The clients that run throughout.
//!
//! Invariant: they all end when their token is cancelled, as a kill would end them: at once,
//! with their requests in flight.

use std::sync::Arc;

use asof_node::{Caller, Node};
use asof_proto::v1;
use futures_util::{FutureExt, TryFutureExt};
use rand::{RngExt, SeedableRng};
use tokio_util::sync::CancellationToken;

use super::{
    Dice, Setup,
    auditor::change_trails,
    client::{Client, read_refused, read_request},
    net::{CLIENTS, Net},
    producer::produce,
    recorder::Recorder,
    trimmer::trim_for_ever,
};
use crate::{
    history::{Call, Reply, Step, Value},
    payload,
};

/// Short enough that requests begin and are given up within one outage.
const PINNED_WAIT_MS: std::ops::Range<u32> = 60..350;
/// What a writer that will leave without warning tells the node.
const UNSTATED_MS: u32 = 30_000;
/// Longer than a node leaves an idle reader without a response.
const POLL_WAIT_MS: u32 = 700;
const SIDE_TOPIC: &str = "side";

/// What one client is given, and its random choices.
pub struct Habits {
    pub setup: Setup,
    pub net: Net,
    pub recorder: Recorder,
    pub dice: Dice,
    pub killed: CancellationToken,
}

impl Habits {
    pub async fn rest(&mut self) {
        self.net.sleep(CLIENTS, self.dice.random_range(1..2 * self.setup.pace_ms)).await;
    }

    pub fn batch(&mut self) -> Vec<Value> {
        let count = self.dice.random_range(1..=4);
        (0..count).map(|_| self.recorder.value(self.dice.random_ratio(1, 2000))).collect()
    }

    pub fn any_node(&mut self) -> Client {
        let node = self.dice.random_range(1..=self.setup.nodes);
        Client { node, net: self.net.clone(), recorder: self.recorder.clone() }
    }

    fn another(&mut self) -> Self {
        Self {
            setup: self.setup.clone(),
            net: self.net.clone(),
            recorder: self.recorder.clone(),
            dice: Dice::from_rng(&mut self.dice),
            killed: self.killed.clone(),
        }
    }

    fn spawn(&self, client: impl Future + Send + 'static) {
        tokio::spawn(self.killed.clone().run_until_cancelled_owned(client.map(drop)));
    }
}

pub async fn start(mut habits: Habits) {
    for partition in 0..habits.setup.partitions {
        let [first, second, third] = [(); 3].map(|()| habits.another());
        habits.spawn(produce(first, partition));
        habits.spawn(consume(second, partition));
        habits.spawn(ask_single_nodes(third, partition));
    }
    if habits.setup.trims {
        let own = habits.another();
        habits.spawn(trim_for_ever(own, 0));
    }
    if habits.setup.mirrors {
        let own = habits.another();
        habits.spawn(change_trails(own));
    }
    if habits.setup.churns_topics {
        let own = habits.another();
        habits.spawn(churn_topics(own));
    }
}

/// Sends one-shot writes and questions without waiting for earlier ones, so that a stuck node
/// is still asked. Their short waits bound how many are open.
async fn ask_single_nodes(mut habits: Habits, partition: u32) {
    loop {
        habits.rest().await;
        let (writer, reader, values) = (habits.any_node(), habits.any_node(), habits.batch());
        let (dice, end) = (&mut habits.dice, habits.recorder.progress(partition).end);
        let wait_ms = dice.random_range(PINNED_WAIT_MS);
        let told_ms = if dice.random_bool(0.5) { wait_ms } else { UNSTATED_MS };
        let (recent, any) =
            (end.saturating_sub(dice.random_range(0..8)), dice.random_range(0..=end));
        let question = dice.random_range(0..5);
        habits.spawn(async move { writer.append(partition, values, told_ms, wait_ms).await });
        habits.spawn(async move {
            match question {
                0 => reader.read(partition, recent, None, wait_ms).await,
                1 => reader.read(partition, recent, Some(end), wait_ms).await,
                2 => reader.read(partition, any, Some(end.min(any + 8)), wait_ms).await,
                _ => reader.end(partition, wait_ms).await,
            }
        });
    }
}

/// Follows the log, on one node after another.
async fn consume(mut habits: Habits, partition: u32) {
    let (recorder, actor) = (habits.recorder.clone(), habits.recorder.actor(None, partition));
    let mut next = recorder.progress(partition).end / 2;
    let mut pending = recorder.invoke(actor, Call::Poll { seek: Some(next) });
    loop {
        let request = read_request(partition, next, POLL_WAIT_MS);
        let read = |node: Arc<Node>| {
            async move { node.read(&Caller::ANONYMOUS, request).await }.try_flatten_stream()
        };
        let mut responses = habits.any_node().stream(read);
        for _ in 0..habits.dice.random_range(5..60) {
            let Ok(responses) = &mut responses else { break };
            let mut seek = None;
            let outcome = match responses.next(POLL_WAIT_MS).await {
                Ok(Ok(response)) => {
                    next = response.next_offset;
                    let records = response.records.iter().map(payload::identify).collect();
                    Step::Ok(Reply::Records { records, as_of: response.as_of, end: None })
                }
                Ok(Err(refusal)) => {
                    // Told that it has fallen below the start, it chooses to go on from there.
                    seek = refusal.start.filter(|&start| next < start);
                    read_refused(&recorder, partition, next, refusal)
                }
                Err(lost) => lost.into(),
            };
            let goes_on = matches!(outcome, Step::Ok(Reply::Records { .. }));
            pending.complete(outcome);
            next = seek.unwrap_or(next);
            pending = recorder.invoke(actor, Call::Poll { seek });
            if !goes_on {
                break;
            }
        }
        habits.rest().await;
    }
}

/// Creates and deletes a second topic, so that groups come and go during faults. Whatever
/// comes of each request, the cluster must return to health.
async fn churn_topics(mut habits: Habits) {
    const WAIT_MS: u32 = 500;
    loop {
        habits.net.sleep(CLIENTS, habits.dice.random_range(200..1500)).await;
        let (name, timeout_ms) = (SIDE_TOPIC.to_owned(), WAIT_MS);
        let creates = habits.dice.random_bool(0.5);
        let change = move |node: Arc<Node>| async move {
            if creates {
                let request = v1::CreateTopicRequest { name, timeout_ms, ..Default::default() };
                node.create_topic(&Caller::ANONYMOUS, request).await.map(drop)
            } else {
                node.delete_topic(
                    &Caller::ANONYMOUS,
                    v1::DeleteTopicRequest { name, timeout_ms, topic_id: 0 },
                )
                .await
            }
        };
        drop(habits.any_node().call(WAIT_MS, change).await);
    }
}
