//! Keeping a partition for as long as a window of it is held. Only progress depends on this: the
//! coordinator refuses a decision whose lease is void.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use asof_proto::v1;
use tokio::{runtime::Handle, task::JoinHandle, time::sleep};

use super::WorkerBuilder;
use crate::Error;

/// A lease outlasts this many renewals less one that fail.
const RENEWALS_PER_LEASE: u32 = 3;

#[derive(Debug)]
pub struct Lease {
    pub options: Arc<WorkerBuilder>,
    pub taken: v1::Window,
    renewer: JoinHandle<()>,
    is_over: AtomicBool,
}

impl Lease {
    pub fn new(options: Arc<WorkerBuilder>, taken: v1::Window) -> Self {
        let renewer = tokio::spawn(keep(options.clone(), taken.clone()));
        Self { options, taken, renewer, is_over: AtomicBool::new(false) }
    }

    /// Notes that the coordinator no longer has it.
    pub fn end(&self) {
        self.is_over.store(true, Ordering::Relaxed);
        self.renewer.abort();
    }

    pub async fn release(&self) -> Result<(), Error> {
        self.end();
        renew(&self.options, &self.taken, true).await.map(drop)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.renewer.abort();
        if let (false, Ok(runtime)) = (*self.is_over.get_mut(), Handle::try_current()) {
            let (options, taken) = (self.options.clone(), std::mem::take(&mut self.taken));
            runtime.spawn(async move { renew(&options, &taken, true).await });
        }
    }
}

async fn keep(options: Arc<WorkerBuilder>, taken: v1::Window) {
    loop {
        sleep(options.lease / RENEWALS_PER_LEASE).await;
        if renew(&options, &taken, false).await == Ok(false) {
            return;
        }
    }
}

/// Whether the lease is still held.
async fn renew(options: &WorkerBuilder, taken: &v1::Window, release: bool) -> Result<bool, Error> {
    let renewed = options.client.ask(options.client.plan(), |connection, timeout_ms| {
        let request = v1::RenewRequest { window: Some(taken.clone()), release, timeout_ms };
        async move { connection.decisions().renew(request).await }
    });
    Ok(renewed.await?.0.into_inner().held)
}
