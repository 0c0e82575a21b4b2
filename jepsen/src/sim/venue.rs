//! The simulated cluster, as the clients of [`crate::workloads`] reach it.

use std::sync::Arc;

use asof_node::{Caller, Node};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use rand::Rng;

use super::{
    Simulation, Violation,
    client::{Client, Lost},
    expect::{ANSWER_MS, PATIENCE_MS},
    net::{CLIENTS, Net},
    recorder::Recorder,
};
use crate::{
    check::Anomaly,
    history::{Actor, Call, Note, Value},
    workloads::{Answer, Errand, Miss, Pending, Venue},
};

/// A Kafka frame begins with its size.
const SIZE_BYTES: usize = 4;

struct Simulated {
    net: Net,
    recorder: Recorder,
}

impl Simulated {
    fn client(&self, node: u32) -> Client {
        Client { node, net: self.net.clone(), recorder: self.recorder.clone() }
    }
}

impl From<Lost> for Miss {
    fn from(lost: Lost) -> Self {
        match lost {
            Lost::NeverSent => Self::NeverSent,
            Lost::Disconnected => Self::Unknown("the connection closed".into()),
            Lost::TimedOut => Self::Unknown("timed out".into()),
        }
    }
}

impl Venue for Simulated {
    fn sleep(&self, ms: u64) -> BoxFuture<'_, ()> {
        self.net.sleep(CLIENTS, ms).boxed()
    }

    fn process(&self) -> u32 {
        self.recorder.actor(None, 0).process
    }

    fn value(&self) -> Value {
        self.recorder.value(false)
    }

    fn invoke(&self, actor: Actor, call: Call) -> Pending {
        let pending = self.recorder.invoke(actor, call);
        Pending { completion: Box::new(|step| pending.complete(step)) }
    }

    fn note(&self, note: Note) {
        self.recorder.note(note);
    }

    fn call(&self, node: u32, wait_ms: u32, errand: Errand) -> BoxFuture<'_, Result<Answer, Miss>> {
        let method = errand.in_node;
        async move { Ok(self.client(node).call(wait_ms, method).await??) }.boxed()
    }

    fn kafka(&self, node: u32, wait_ms: u32, frame: Bytes) -> BoxFuture<'_, Result<Bytes, Miss>> {
        let ask = move |node: Arc<Node>| node.answer_kafka(frame.slice(SIZE_BYTES..));
        async move {
            let response = self.client(node).call(wait_ms, ask).await?.map_err(Miss::Unknown)?;
            Ok(response.slice(SIZE_BYTES..))
        }
        .boxed()
    }
}

impl Simulation {
    /// Demands that the clients of every workload succeed once more.
    pub fn expect_feats(&mut self) -> Result<(), Violation> {
        let company = &self.company;
        company.await_feats();
        if company.is_empty()
            || self.cluster.run_until(PATIENCE_MS, |_| company.awaited_feats().is_empty())?
        {
            return Ok(());
        }
        let message = format!("a workload achieved nothing: {:?}", company.awaited_feats());
        Err(Violation(Anomaly::NoProgress, message))
    }

    pub(super) fn set_up_workloads(&mut self) -> Result<(), Violation> {
        for request in self.company.topics(ANSWER_MS) {
            self.until(Anomaly::NoProgress, "a workload's topic was not created", |sim| {
                let request = request.clone();
                sim.ask(1, |node| async move {
                    let created = node.create_topic(&Caller::ANONYMOUS, request).await;
                    created.map(drop).map_err(|error| error.to_string())
                })
            })?;
        }
        self.company.notes().for_each(|note| self.recorder.note(note));
        Ok(())
    }

    pub(super) fn start_workloads(&mut self) {
        if !self.company.is_empty() {
            let (company, venue) = (self.company.clone(), self.venue());
            let (seed, killed) = (self.cluster.dice.next_u64(), self.clients.clone());
            self.cluster.clients.spawn(async move { company.start(venue, seed, killed) });
        }
    }

    pub(super) fn finish_workloads(&mut self) -> Result<(), Violation> {
        self.until(Anomaly::NoProgress, "a workload could not finish", |sim| {
            let seed = sim.cluster.dice.next_u64();
            sim.wait(sim.company.clone().finish(sim.venue(), seed))
        })
    }

    fn venue(&self) -> Arc<dyn Venue> {
        Arc::new(Simulated { net: self.cluster.net.clone(), recorder: self.recorder.clone() })
    }
}
