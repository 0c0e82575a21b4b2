//! Consume, process, emit: exactly once.
//!
//! Invariant: a worker keeps nothing that matters. Where the group stands, and who may decide
//! there, is the coordinator's to say, so a worker may stop at any point.

mod lease;
mod window;

use std::{sync::Arc, time::Duration};

use asof_proto::v1;
use tokio::time::sleep;

use crate::{
    Client, Error,
    call::{backoff, timeout_ms},
};
pub use window::{Verdict, Window};

const DEFAULT_LEASE: Duration = Duration::from_secs(10);
/// How long a node holds one request for a window.
const WAIT: Duration = Duration::from_secs(10);

/// Options for a [`Worker`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkerBuilder {
    client: Client,
    group: String,
    topics: Vec<String>,
    name: String,
    max_records: u32,
    lease: Duration,
    until_caught_up: bool,
}

impl Client {
    /// Prepares to decide on the records of `topics`, as one of the workers of `group`.
    pub fn worker(
        &self,
        group: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> WorkerBuilder {
        WorkerBuilder {
            client: self.clone(),
            group: group.into(),
            topics: topics.into_iter().map(Into::into).collect(),
            name: format!("worker-{:012x}", rand::random::<u64>() >> 16),
            max_records: 0,
            lease: DEFAULT_LEASE,
            until_caught_up: false,
        }
    }
}

impl WorkerBuilder {
    /// Names the worker in its decisions. No two that run at once should share a name, since each
    /// would fence the other. One that restarts under its old name need not wait for its old lease
    /// to run out. The default is random.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The most records in a window: 500 by default. A window also stops growing at about 1 MiB,
    /// and never waits to fill.
    pub fn max_records(self, max_records: u32) -> Self {
        Self { max_records, ..self }
    }

    /// How long after this worker falls silent its window goes to another:
    /// from 100 ms to an hour, and 10 seconds by default. A [`Window`] renews its lease in the
    /// background for as long as it is held.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// Ends once the group has decided on everything that is committed, and gives up after the
    /// client's timeout without a quorum. By default a worker never ends, and waits through any
    /// outage.
    pub fn until_caught_up(self) -> Self {
        Self { until_caught_up: true, ..self }
    }

    /// Checks that the topics exist.
    pub async fn open(self) -> Result<Worker, Error> {
        if self.topics.is_empty() {
            return Err(Error::InvalidInput("a worker needs at least one topic".into()));
        }
        for topic in &self.topics {
            self.client.describe(topic, self.client.plan()).await?;
        }
        Ok(Worker { options: Arc::new(self) })
    }
}

/// One of the workers of a group. However many there are, and wherever they stop, each input gets
/// one decision and each output is written once. Effects outside the log may be repeated.
///
/// ```no_run
/// # use asof_client::{Client, Error, Record};
/// # async fn example(client: Client) -> Result<(), Error> {
/// let mut worker = client.worker("shouting", ["words"]).open().await?;
/// while let Some(mut window) = worker.next().await? {
///     for record in window.records().iter() {
///         let word = record.value.as_deref().unwrap_or_default();
///         window.emit("shouts", Record::new(word.to_ascii_uppercase()));
///     }
///     window.decide().await?;
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug)]
pub struct Worker {
    options: Arc<WorkerBuilder>,
}

impl Worker {
    /// Waits for a window in a partition that no other worker has. A window that this worker
    /// still holds is given up, and will be offered again.
    ///
    /// It is cancel-safe. A pointer that has fallen below its log's start is an error, with
    /// [`Reason::OutOfRange`](crate::Reason::OutOfRange), that names the lost offsets.
    pub async fn next(&mut self) -> Result<Option<Window>, Error> {
        let options = &self.options;
        let request = v1::TakeRequest {
            group: options.group.clone(),
            topics: options.topics.clone(),
            worker: options.name.clone(),
            max_records: options.max_records,
            lease_ms: timeout_ms(options.lease),
            wait_ms: timeout_ms(WAIT),
            until_caught_up: options.until_caught_up,
            timeout_ms: 0,
        };
        let mut failures = 0;
        loop {
            let taken = options.client.hold(|connection, timeout_ms| {
                let request = v1::TakeRequest { timeout_ms, ..request.clone() };
                async move { connection.decisions().take(request).await }
            });
            match taken.await.map(tonic::Response::into_inner) {
                Ok(v1::TakeResponse { window: Some(window), records, .. }) => {
                    return Ok(Some(Window::new(options.clone(), window, records)));
                }
                Ok(taken) if taken.caught_up => return Ok(None),
                Ok(_) => failures = 0,
                Err(error) if error.is_outage() && !options.until_caught_up => {
                    tracing::debug!(group = options.group, %error, "the worker waits");
                    failures += 1;
                    sleep(backoff(failures)).await;
                }
                Err(error) => return Err(error),
            }
        }
    }
}
