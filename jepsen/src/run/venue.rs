//! Real processes, as the clients of [`crate::workloads`] reach them.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use asof_proto::v1::Refusal;
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use parking_lot::Mutex;
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Endpoint};

use super::{
    kafka::Connection,
    pinned::{SLACK, never_sent},
    workload::Load,
};
use crate::{
    history::{Actor, Call, Note, Value},
    workloads::{Answer, Errand, Miss, Pending, Venue},
};

pub struct Processes {
    load: Load,
    channels: Vec<Channel>,
    /// For each node, the Kafka connections that no request is using.
    idle: Vec<Mutex<Vec<Connection>>>,
}

impl Processes {
    /// Its connections are made when first used, and belong to the current runtime.
    pub fn reach(load: &Load) -> Result<Arc<dyn Venue>> {
        let channel = |to| Ok(Endpoint::from_shared(format!("http://{to}"))?.connect_lazy());
        let channels: Vec<_> = load.addresses.iter().map(channel).collect::<Result<_>>()?;
        let idle = channels.iter().map(|_| Mutex::default()).collect();
        Ok(Arc::new(Self { load: load.clone(), channels, idle }))
    }

    async fn exchange(&self, node: u32, frame: Bytes) -> Result<Bytes, Miss> {
        let idle = &self.idle[node as usize - 1];
        let kept = idle.lock().pop();
        let mut connection = match kept {
            Some(connection) => connection,
            None => Connection::open(&self.load, node).await.map_err(|_| Miss::NeverSent)?,
        };
        let response = connection.exchange(&frame).await;
        let mut idle = idle.lock();
        if response.is_ok() {
            idle.push(connection);
        } else {
            // The node has probably been restarted, and the others are closed as well.
            idle.clear();
        }
        response.map_err(|error| Miss::Unknown(error.to_string()))
    }
}

impl Venue for Processes {
    fn sleep(&self, ms: u64) -> BoxFuture<'_, ()> {
        sleep(Duration::from_millis(ms)).boxed()
    }

    fn process(&self) -> u32 {
        self.load.recorder.actor(None, 0).process
    }

    fn value(&self) -> Value {
        self.load.recorder.values(1, false)[0]
    }

    fn invoke(&self, actor: Actor, call: Call) -> Pending {
        let pending = self.load.recorder.invoke(actor, call);
        Pending { completion: Box::new(|step| _ = pending.complete(step)) }
    }

    fn note(&self, note: Note) {
        self.load.recorder.note(note);
    }

    fn call(&self, node: u32, wait_ms: u32, errand: Errand) -> BoxFuture<'_, Result<Answer, Miss>> {
        let call = (errand.over_grpc)(self.channels[node as usize - 1].clone());
        let explained = call.map(|answer| {
            answer.map_err(|status| match Refusal::from_status(&status) {
                Some(refusal) => Miss::Refused(refusal.into()),
                None if never_sent(&status) => Miss::NeverSent,
                None => Miss::Unknown(status.message().into()),
            })
        });
        within(wait_ms, explained).boxed()
    }

    fn kafka(&self, node: u32, wait_ms: u32, frame: Bytes) -> BoxFuture<'_, Result<Bytes, Miss>> {
        within(wait_ms, self.exchange(node, frame)).boxed()
    }
}

async fn within<T>(wait_ms: u32, call: impl Future<Output = Result<T, Miss>>) -> Result<T, Miss> {
    let wait = Duration::from_millis(wait_ms.into()) + SLACK;
    timeout(wait, call).await.unwrap_or_else(|_| Err(Miss::Unknown("timed out".into())))
}
