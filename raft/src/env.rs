//! The seam between a node and the world: network, threads, wall clock and randomness.
//! The disk has its own seam in `asof-log`, and monotonic time is tokio's.

use std::io;

use asof_log::Done;
use asof_proto::NodeId;
use futures_util::{future::BoxFuture, stream::BoxStream};
use tokio::sync::{mpsc, oneshot};

use crate::Frame;

/// One end of an ordered, two-way connection. Dropping it closes the connection.
pub struct Pipe {
    /// Frames to the other end.
    pub tx: mpsc::Sender<Frame>,
    /// Frames from the other end, until the connection closes.
    pub rx: BoxStream<'static, Frame>,
}

/// What a simulator replaces.
pub trait Env: Send + Sync + 'static {
    /// Connects to another node, which must pass its end to [`crate::Host::accept`].
    /// Its id is unknown if its address was given to join through.
    fn dial(&self, node: Option<NodeId>, address: &str) -> BoxFuture<'static, io::Result<Pipe>>;

    /// Runs disk I/O where it cannot hold up other tasks.
    fn spawn_blocking(&self, work: Box<dyn FnOnce() + Send>);

    /// Milliseconds since the Unix epoch. May jump either way.
    fn wall_clock_ms(&self) -> i64;

    /// A random number.
    fn random(&self) -> u64;

    /// The bug that this node is to have.
    #[cfg(feature = "planted-bugs")]
    fn planted_bug(&self) -> Option<Bug> {
        None
    }
}

/// Bugs that the history checkers must catch. Only a build with the `planted-bugs`
/// feature can have one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// Entries are reported durable before they are synced.
    AckBeforeSync,
    /// Readers get entries that are not committed.
    ServeUncommitted,
    /// A leader reports its end without a quorum check.
    StaleEnd,
    /// A repeated batch is written again.
    NoDeduplication,
    /// A leader admits writes without a quorum check.
    NoAdmissionCheck,
    /// A wiped node takes its old place as a voter.
    VoteAfterWipe,
}

impl Bug {
    /// Whether this bug is switched on.
    #[cfg(feature = "planted-bugs")]
    pub fn is_planted(self, env: &dyn Env) -> bool {
        env.planted_bug() == Some(self)
    }

    /// Whether this bug is switched on: in this build, never.
    #[cfg(not(feature = "planted-bugs"))]
    pub fn is_planted(self, _env: &dyn Env) -> bool {
        false
    }
}

/// Runs `work` through [`Env::spawn_blocking`] and waits for its result.
pub async fn blocking<T: Send + 'static>(
    env: &dyn Env,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    let (tx, rx) = oneshot::channel();
    env.spawn_blocking(Box::new(move || drop(tx.send(work()))));
    match rx.await {
        Ok(result) => result,
        // Work is dropped unrun only by a runtime that is shutting down, this task included.
        Err(_) => std::future::pending().await,
    }
}

/// Submits a change to the store at once, and resolves when it is durable.
pub(crate) fn durably<S: FnOnce(Done)>(submit: S) -> impl Future<Output = io::Result<()>> + use<S> {
    let (tx, rx) = oneshot::channel();
    submit(Box::new(move |result| drop(tx.send(result))));
    async { rx.await.unwrap_or_else(|_| Err(io::Error::other("the store has closed"))) }
}
