//! A replica's log and progress, shared by the replica and by openraft's adapters.
//!
//! Invariant: a read returns intact entries or an error. It never skips one.

use std::{
    io,
    ops::Range,
    sync::{Arc, atomic::AtomicBool, atomic::Ordering},
    time::Duration,
};

use asof_log::{Done, Entry, GroupLog, LogId, LogIndex, ReadError};
use tokio::sync::{Mutex, OwnedSemaphorePermit, watch};
use tokio_util::sync::CancellationToken;

use crate::{Bug, adapter::storage::READ_BYTES, host::Shared, types::lost_entry};

/// How long to wait before trying an unreadable entry again.
pub(super) const RETRY_DELAY: Duration = Duration::from_millis(500);

/// Why entries could not be read.
#[derive(Debug, thiserror::Error)]
pub enum Unreadable {
    /// The entry is damaged here, and no peer that is up has an intact copy.
    #[error("entry {0} is damaged, and no reachable replica has an intact copy")]
    Damaged(LogId),
    /// The group has been removed from this node.
    #[error("the replica has been removed")]
    Removed,
    /// Something that may pass, such as a lack of file descriptors.
    #[error(transparent)]
    Io(io::Error),
}

pub(crate) struct Local {
    pub shared: Arc<Shared>,
    pub log: GroupLog,
    pub applied: watch::Sender<Option<LogId>>,
    pub stopped: CancellationToken,
    /// Signals that streams to peers that are down must let go of the log.
    pub purge_due: watch::Sender<()>,
    pub(super) woken: watch::Sender<()>,
    /// Held while damage is being mended.
    pub(super) mender: Mutex<()>,
    /// The last attempt to mend damage found no copy.
    pub(super) unmended: AtomicBool,
    /// How far a peer that was asked for a copy has dropped its log.
    pub(super) obsolete: parking_lot::Mutex<Option<LogIndex>>,
    pub(super) pursuit: parking_lot::Mutex<Option<Box<super::moves::Pursuit>>>,
    /// The lead is being handed over, and nothing more may be proposed.
    pub(super) is_yielding: AtomicBool,
}

impl Local {
    pub(crate) fn new(shared: Arc<Shared>, log: GroupLog) -> Self {
        Self {
            stopped: shared.stopped.child_token(),
            shared,
            log,
            applied: watch::Sender::default(),
            purge_due: watch::Sender::default(),
            woken: watch::Sender::default(),
            mender: Mutex::default(),
            unmended: AtomicBool::new(false),
            obsolete: <_>::default(),
            pursuit: <_>::default(),
            is_yielding: AtomicBool::new(false),
        }
    }

    pub(crate) fn wake(&self) {
        self.woken.send_replace(());
    }

    pub(crate) fn append(&self, entries: Vec<Entry>, done: Done) {
        if Bug::AckBeforeSync.is_planted(&*self.shared.env) {
            self.log.append(entries, Box::new(drop));
            return done(Ok(()));
        }
        self.log.append(entries, done);
    }

    /// Whether there is damage that no peer could mend.
    pub(crate) fn is_broken(&self) -> bool {
        self.unmended.load(Ordering::Relaxed) && self.log.damaged().is_some()
    }

    /// Runs a blocking read. If it meets damage, mends that and runs it again.
    pub(crate) async fn mending<T: Send + 'static>(
        &self,
        read: impl Fn(&GroupLog) -> Result<T, ReadError> + Clone + Send + 'static,
    ) -> Result<T, Unreadable> {
        let mut mended = None;
        loop {
            let (log, read) = (self.log.clone(), read.clone());
            match self.shared.read_watched(move || read(&log)).await {
                Ok(value) => {
                    // A read that stops short of damage succeeds, and may be the last.
                    if self.log.damaged().is_some() {
                        self.wake();
                    }
                    return Ok(value);
                }
                // The same entry twice: the disk does not keep what is written there.
                Err(ReadError::Damaged(id)) if mended == Some(id) => {
                    return Err(Unreadable::Damaged(id));
                }
                Err(ReadError::Damaged(id)) => {
                    self.mend().await.map_err(Unreadable::Damaged)?;
                    mended = Some(id);
                }
                Err(ReadError::Removed) => return Err(Unreadable::Removed),
                Err(error) => return Err(Unreadable::Io(io::Error::other(error))),
            }
        }
    }

    pub(crate) async fn read(
        &self,
        range: Range<LogIndex>,
        max_bytes: usize,
    ) -> Result<Vec<Entry>, Unreadable> {
        match self.log.cached(range.clone(), max_bytes) {
            Some(entries) => Ok(entries),
            None => self.mending(move |log| log.read(range.clone(), max_bytes)).await,
        }
    }

    /// Reads entries to apply, waiting for as long as it takes. A damaged one that the peers
    /// have folded away is given as lost. Fails only once the replica has stopped.
    pub(crate) async fn read_patiently(
        &self,
        range: Range<LogIndex>,
        max_bytes: usize,
    ) -> io::Result<Vec<Entry>> {
        let attempt = || async {
            let read = self.read(range.clone(), max_bytes).await;
            let is_obsolete = Some(range.start) <= *self.obsolete.lock();
            match (read, self.log.id_at(range.start)) {
                (Err(Unreadable::Damaged(_)), Some(id)) if is_obsolete => Ok(vec![lost_entry(id)]),
                (read, _) => read,
            }
        };
        self.patiently(attempt).await
    }

    /// Reads from disk for a follower that is catching up, within the node's bound on such
    /// reads. The bound is not held while waiting for a repair.
    pub(crate) async fn read_for_follower(
        &self,
        range: Range<LogIndex>,
    ) -> io::Result<(Vec<Entry>, Option<OwnedSemaphorePermit>)> {
        self.patiently(|| async {
            let reservation = self.shared.catch_up_reads.clone().acquire_owned().await.ok();
            Ok((self.read(range.clone(), READ_BYTES).await?, reservation))
        })
        .await
    }

    async fn patiently<T, F>(&self, attempt: impl Fn() -> F) -> io::Result<T>
    where
        F: Future<Output = Result<T, Unreadable>>,
    {
        let retry = async {
            loop {
                match attempt().await {
                    Ok(value) => return Ok(value),
                    Err(Unreadable::Removed) => return Err(io::Error::other(Unreadable::Removed)),
                    Err(Unreadable::Damaged(_)) => {}
                    Err(Unreadable::Io(error)) => {
                        tracing::warn!(group = %self.log.id(), "cannot read the log: {error}");
                    }
                }
                tokio::time::sleep(RETRY_DELAY).await;
            }
        };
        tokio::select! {
            biased;
            result = retry => result,
            () = self.stopped.cancelled() => Err(io::Error::other("the replica has stopped")),
        }
    }
}
