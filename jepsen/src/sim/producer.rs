//! An idempotent producer: it pipelines batches, retries them on any node, and settles those
//! that it gives up on.
//!
//! Invariant: a batch is recorded as refused only if every attempt at it was.

use std::{convert::Infallible, sync::Arc, time::Duration};

use asof_node::{Caller, Node};
use asof_proto::v1;
use futures_util::{FutureExt, StreamExt, stream};
use rand::RngExt;
use tokio::time::sleep;

use super::{
    TOPIC,
    client::{append_outcome, append_request},
    recorder::Pending,
    workload::Habits,
};
use crate::history::{Actor, Call, Fate, OpId, Reply, Step, Value};

const SETTLE_WAIT_MS: u32 = 500;

struct Batch {
    pending: Pending,
    values: Vec<Value>,
    sequence: i32,
    is_in_doubt: bool,
}

struct Producer {
    actor: Actor,
    partition: u32,
    sequence: i32,
    /// Oldest first.
    unanswered: Vec<Batch>,
}

pub async fn produce(mut habits: Habits, partition: u32) {
    loop {
        let actor = habits.recorder.actor(None, partition);
        let mut producer = Producer { actor, partition, sequence: 0, unanswered: Vec::new() };
        while producer.unanswered.is_empty() {
            habits.rest().await;
            producer.send_some(&mut habits).await;
        }
        producer.give_up(&mut habits).await;
    }
}

impl Producer {
    fn id(&self) -> i64 {
        1 << 62 | i64::from(self.actor.process)
    }

    async fn send_some(&mut self, habits: &mut Habits) {
        for _ in 0..habits.dice.random_range(1..=3) {
            let values = habits.batch();
            let pending =
                habits.recorder.invoke(self.actor, Call::Append { values: values.clone() });
            let sequence = self.sequence;
            self.sequence += values.len() as i32;
            self.unanswered.push(Batch { pending, values, sequence, is_in_doubt: false });
        }
        for _ in 0..habits.dice.random_range(1..=8) {
            self.attempt(habits).await;
            if self.unanswered.is_empty() {
                return;
            }
            habits.rest().await;
        }
    }

    /// Sends every unanswered batch down one stream.
    async fn attempt(&mut self, habits: &mut Habits) {
        let wait_ms = habits.dice.random_range(100..800);
        let request = |batch: &Batch| {
            let producer = v1::Producer { id: self.id(), epoch: 0, sequence: batch.sequence };
            let request = append_request(self.partition, &batch.values, Some(producer), wait_ms);
            let gap = Duration::from_millis(habits.dice.random_range(0..3));
            (gap, v1::AppendRequest { id: batch.sequence as u64, ..request })
        };
        let requests: Vec<_> = self.unanswered.iter().map(request).collect();
        let mut open: Vec<u64> = requests.iter().map(|(_, request)| request.id).collect();
        let requests = stream::iter(requests)
            .then(|(gap, request)| sleep(gap).map(|()| Ok::<_, Infallible>(request)));
        let stream =
            habits.any_node().stream(move |node| node.append_stream(&Caller::ANONYMOUS, requests));
        let Ok(mut answers) = stream else { return };

        // Now and then the answers are lost, though nothing else is wrong.
        let is_deaf = habits.dice.random_ratio(1, 12);
        while !open.is_empty()
            && let Ok(response) = answers.next(wait_ms).await
            && !is_deaf
        {
            let id = response.id;
            let at = self.unanswered.iter().position(|batch| batch.sequence as u64 == id);
            let at = at.expect("a request is answered once");
            open.retain(|&other| other != id);
            match append_outcome(response) {
                outcome @ Step::Ok(_) => self.unanswered.remove(at).pending.complete(outcome),
                Step::Fail { .. } => {}
                _ => self.unanswered[at].is_in_doubt = true,
            }
        }
        for batch in &mut self.unanswered {
            batch.is_in_doubt |= open.contains(&(batch.sequence as u64));
        }
    }

    async fn give_up(mut self, habits: &mut Habits) {
        let mut doubts: Vec<(OpId, i32)> = Vec::new();
        for Batch { pending, sequence, is_in_doubt, .. } in self.unanswered.drain(..) {
            if is_in_doubt {
                doubts.push((pending.id, sequence));
                pending.complete(Step::info("no attempt was acknowledged"));
            } else {
                pending.complete(Step::fail("every attempt was refused"));
            }
        }
        while !doubts.is_empty() {
            let appends = doubts.iter().map(|&(append, _)| append).collect();
            let pending = habits.recorder.invoke(self.actor, Call::Settle { appends });
            let request = v1::SettleRequest {
                topic: TOPIC.into(),
                partition: self.partition,
                producer_id: self.id(),
                timeout_ms: SETTLE_WAIT_MS,
                ..Default::default()
            };
            let settle =
                |node: Arc<Node>| async move { node.settle(&Caller::ANONYMOUS, request).await };
            match habits.any_node().call(SETTLE_WAIT_MS, settle).await {
                Ok(Ok(settled)) => {
                    let fate = |(append, sequence)| {
                        let found =
                            settled.committed.iter().find(|batch| batch.sequence == sequence);
                        Fate { append, offset: found.map(|batch| batch.offset) }
                    };
                    let fates = doubts.drain(..).filter(|_| !settled.too_late).map(fate).collect();
                    pending.complete(Step::Ok(Reply::Settled { fates }));
                }
                Ok(Err(error)) => pending.complete(Step::info(error)),
                Err(lost) => pending.complete(lost.into()),
            }
            habits.rest().await;
        }
    }
}
