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
    /// A decision is taken whose window does not start at the pointer.
    DecideAnyWindow,
    /// A decision is taken from a worker that has been fenced.
    DecideWhenFenced,
    /// A decision is taken that relies on a read beyond the end.
    DecideUncommitted,
    /// A decision that has committed is answered with a refusal.
    RefuseDecided,
    /// A decision's outputs for one partition change places.
    ReorderOutputs,
    /// A target takes a delivery of outputs that it has had before.
    DeliverTwice,
    /// Outputs whose delivery failed are given up as delivered.
    DeliverOnce,
    /// Lineage gives a decision's window wrongly.
    MisplacedLineage,
    /// A cut does not wait for outputs that are committed and not yet delivered.
    CutBeforeDelivery,
    /// A cut is not raised along lineage.
    CutWithoutInputs,
    /// A cut gives its partitions' ends as they are now.
    CutMoves,
    /// Readers of committed records get those of aborted transactions.
    ServeAborted,
    /// Readers of committed records get those of open transactions.
    ServeUnstable,
    /// An EndTxn from the epoch of an earlier transaction ends the current one.
    LateEndTxn,
    /// A transaction is committed by a producer that has been fenced.
    CommitWhenFenced,
    /// A transaction's marker is not written to one of its partitions.
    SkipMarker,
    /// The offsets of an aborted transaction are committed.
    CommitAbortedOffsets,
    /// A partition takes a transactional batch without asking whether its transaction is open.
    UnverifiedTransaction,
    /// A conditional append commits wherever the partition ends.
    IgnoreExpectedOffset,
    /// A claimed partition takes writes from an earlier claim.
    IgnoreClaim,
    /// Compaction drops the latest record of a key.
    CompactLatest,
    /// Compaction drops a tombstone while an earlier value of its key may remain.
    DropTombstoneEarly,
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
