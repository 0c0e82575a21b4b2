//! This node's replica of one group: what the layer above may ask of it.

mod answer;
mod election;
mod fold;
mod local;
mod mend;
mod recover;
mod supervisor;

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, OnceLock},
};

use asof_log::{Entry, GroupLog, LogIndex, Term};
use asof_proto::{GroupId, NodeId, Offset};
use bytes::Bytes;
use futures_util::{StreamExt, stream::FuturesUnordered};
use openraft::{
    async_runtime::WatchReceiver, errors::ClientWriteError, impls::ProgressResponder,
    raft::ClientWriteResult,
};
use parking_lot::Mutex;
use tokio::{
    sync::{
        oneshot::{self, error::TryRecvError},
        watch,
    },
    task::JoinHandle,
    time::Instant,
};

pub use self::local::Unreadable;
pub(crate) use self::{local::Local, mend::copies};
use crate::{
    Bug, Command, Machine, Members,
    adapter::machine::Applier,
    host::Shared,
    types::{Raft, Types},
    wire::{self, Body},
};

/// Why this node cannot act for a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NoQuorum {
    /// It does not lead, or a majority did not confirm that it does.
    Unconfirmed,
    /// It leads, but it or a majority has no room for more records.
    DiskFull,
}

/// How fit a replica is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// Replaying its log.
    Starting,
    /// A full member.
    Sound,
    /// A new incarnation that has not taken its predecessor's place yet.
    Rejoining,
    /// Fetching damaged or doubtful entries.
    Repairing,
    /// Damaged, and no peer that is up has an intact copy.
    Damaged,
}

/// A handle to a replica.
#[derive(Clone)]
pub struct Replica(Arc<Inner>);

struct Inner {
    local: Arc<Local>,
    applier: Applier,
    /// Among equally good candidates, the earliest of these leads.
    preference: Vec<NodeId>,
    /// Set once the log has been replayed.
    raft: OnceLock<Raft>,
    /// The term in which this replica claims to lead.
    claim: watch::Sender<Option<Term>>,
    /// An election that this replica called or voted in is given until then to finish.
    election_until: Mutex<Option<Instant>>,
    /// Shared by appends from the leader, and held alone while the log skips ahead.
    appending: tokio::sync::RwLock<()>,
    supervisor: Mutex<Option<JoinHandle<()>>>,
}

/// An entry that is in the leader's log.
pub struct Proposal {
    /// What `result` has already yielded, after which it must not be polled.
    early: Result<ClientWriteResult<Types>, TryRecvError>,
    result: oneshot::Receiver<ClientWriteResult<Types>>,
    claim: watch::Receiver<Option<Term>>,
    term: Term,
}

impl Proposal {
    /// For a write that openraft has dealt with. An error means that it was not appended.
    fn new(
        mut result: oneshot::Receiver<ClientWriteResult<Types>>,
        claim: watch::Receiver<Option<Term>>,
        term: Term,
    ) -> Result<Self, NoQuorum> {
        match result.try_recv() {
            Ok(Err(ClientWriteError::ForwardToLeader(_))) => Err(NoQuorum::Unconfirmed),
            early => Ok(Self { early, result, claim, term }),
        }
    }

    /// The entry's index and the machine's answer. `None` as soon as this node can no longer
    /// expect to learn the outcome: the entry may still commit, now or later.
    pub async fn committed(mut self) -> Option<(LogIndex, Bytes)> {
        let result = match self.early {
            Ok(result) => result,
            Err(TryRecvError::Closed) => return None,
            Err(TryRecvError::Empty) => tokio::select! {
                biased;
                result = self.result => result.ok()?,
                _ = self.claim.wait_for(|&claim| claim != Some(self.term)) => return None,
            },
        };
        result.ok().map(|written| (LogIndex(written.log_id.index), written.data))
    }
}

impl Replica {
    pub(crate) fn start(
        shared: Arc<Shared>,
        log: GroupLog,
        preference: Vec<NodeId>,
        machine: Arc<dyn Machine>,
    ) -> Self {
        let local = Arc::new(Local::new(shared, log));
        let replica = Self(Arc::new(Inner {
            applier: Applier::new(local.clone(), machine),
            local,
            preference,
            raft: OnceLock::new(),
            claim: watch::Sender::default(),
            election_until: Mutex::default(),
            appending: <_>::default(),
            supervisor: Mutex::default(),
        }));
        *replica.0.supervisor.lock() = Some(tokio::spawn(replica.clone().supervise()));
        replica
    }

    /// The group.
    pub fn group(&self) -> GroupId {
        self.0.local.log.id()
    }

    /// The last entry that the machine reflects.
    pub fn applied(&self) -> Option<LogIndex> {
        self.0.local.applied.borrow().map(|id| id.index)
    }

    /// Waits until the machine reflects the entry at `index`. False if the replica stopped.
    pub async fn wait_applied(&self, index: LogIndex) -> bool {
        let mut applied = self.0.local.applied.subscribe();
        let reached = applied.wait_for(|applied| applied.is_some_and(|id| id.index >= index));
        self.0.local.stopped.run_until_cancelled(reached).await.is_some()
    }

    /// Resolves when the replica is stopped or removed.
    pub async fn stopped(&self) {
        self.0.local.stopped.cancelled().await;
    }

    /// Whether the log has been replayed, as far as it is known to be committed.
    pub fn is_running(&self) -> bool {
        self.raft().is_some()
    }

    /// Resolves once [`Self::is_running`].
    pub async fn running(&self) {
        let mut woken = self.0.local.woken.subscribe();
        while !self.is_running() && woken.changed().await.is_ok() {}
    }

    /// Resolves once [`Self::leading`] gives nothing.
    pub async fn not_leading(&self) {
        drop(self.0.claim.subscribe().wait_for(Option::is_none).await);
    }

    /// The membership, which is empty while the replica is starting.
    pub fn members(&self) -> Members {
        self.raft().map_or_else(Members::default, |raft| {
            raft.server_metrics().borrow_watched().membership_config.membership().into()
        })
    }

    /// How fit the replica is.
    pub fn health(&self) -> Health {
        let local = &self.0.local;
        if local.is_broken() {
            Health::Damaged
        } else if local.log.damaged().is_some() || local.log.doubt().is_some() {
            Health::Repairing
        } else if self.raft().is_none() {
            Health::Starting
        } else if self.members().is_rejoining(local.shared.me) {
            Health::Rejoining
        } else {
            Health::Sound
        }
    }

    /// The term in which this replica believes it leads, having applied every earlier term.
    /// Only [`Self::confirm`] can tell whether it still does.
    pub fn leading(&self) -> Option<Term> {
        *self.0.claim.borrow()
    }

    /// The quorum check: succeeds if a majority answers a question sent after this call
    /// began, and none of them has seen a later term. No disk or clock takes part.
    pub async fn confirm(&self, term: Term, writing: bool) -> Result<(), NoQuorum> {
        let shared = &self.0.local.shared;
        let skipped = if writing { Bug::NoAdmissionCheck } else { Bug::StaleEnd };
        if skipped.is_planted(&*shared.env) {
            return Ok(());
        }
        let question = wire::Confirm { term: term.0, writing };
        match self.answer_confirm(question) {
            Body::Yes(_) => {}
            Body::DiskFull(_) => return Err(NoQuorum::DiskFull),
            _ => return Err(NoQuorum::Unconfirmed),
        }
        let members = self.members();
        let sessions = members.voters().into_iter().filter_map(|voter| shared.peers.member(voter));
        let mut answers: FuturesUnordered<_> = sessions
            .map(|session| async move {
                let answer = session.control.call(Some(self.group()), Body::Confirm(question));
                (session.replica, answer.await)
            })
            .collect();
        let mut agreed = BTreeSet::from([shared.me]);
        let mut refusal = NoQuorum::Unconfirmed;
        while !members.is_quorum(|voter| agreed.contains(&voter)) {
            match answers.next().await.ok_or(refusal)? {
                (voter, Ok(Body::Yes(_))) => drop(agreed.insert(voter)),
                (_, Ok(Body::DiskFull(_))) => refusal = NoQuorum::DiskFull,
                _ => {}
            }
        }
        Ok(())
    }

    /// On the leader, waits until the machine reflects everything that was committed before
    /// this call began, and returns how far that is.
    pub async fn barrier(&self) -> Result<LogIndex, NoQuorum> {
        let (raft, term) = self.raft().zip(self.leading()).ok_or(NoQuorum::Unconfirmed)?;
        // The commit index, not the applied one: a follower may have shown readers more than
        // this machine has applied.
        let committed = raft.with_raft_state(|state| state.local_committed().map(|id| id.index));
        let (committed, confirmed) = tokio::join!(biased; committed, self.confirm(term, false));
        confirmed?;
        match committed {
            Ok(Some(index)) if self.wait_applied(LogIndex(index)).await => Ok(LogIndex(index)),
            _ => Err(NoQuorum::Unconfirmed),
        }
    }

    /// On the leader, waits until every entry in its log is applied.
    pub async fn apply_whole_log(&self) -> Result<(), NoQuorum> {
        let raft = self.raft().ok_or(NoQuorum::Unconfirmed)?;
        let last = raft.with_raft_state(|state| state.log_ids.last().map(|id| id.index)).await;
        let last = LogIndex(last.ok().flatten().ok_or(NoQuorum::Unconfirmed)?);
        tokio::select! {
            biased;
            true = self.wait_applied(last) => Ok(()),
            () = self.not_leading() => Err(NoQuorum::Unconfirmed),
        }
    }

    /// Appends `command` if this replica still leads in `term`. An error means that it is not
    /// in the log. Because this waits to learn which, commands proposed one after another
    /// never leave a hole between them. Call [`Self::confirm`] first.
    pub async fn propose(&self, term: Term, command: Command) -> Result<Proposal, NoQuorum> {
        let raft = self.raft().ok_or(NoQuorum::Unconfirmed)?;
        let (responder, result) = ProgressResponder::complete_only();
        let write = raft.write(command).responder(responder).with_leader(term.0);
        write.await.map_err(|_| NoQuorum::Unconfirmed)?;
        // openraft takes requests in order, so it has dealt with the write once it runs this.
        drop(raft.with_raft_state(|_| ()).await);
        Proposal::new(result, self.0.claim.subscribe(), term)
    }

    /// Applied entries from `from` on, about `max_bytes` of them. Damage is mended first.
    pub async fn read(&self, from: LogIndex, max_bytes: usize) -> Result<Vec<Entry>, Unreadable> {
        let readable = self.readable();
        if from >= readable.end {
            return Ok(Vec::new());
        }
        self.0.local.read(from..readable.end, max_bytes).await
    }

    /// The applied entry that holds `offset`, or the first one with records after it.
    pub async fn find_offset(&self, offset: Offset) -> Result<Option<LogIndex>, Unreadable> {
        // Taken first: what was applied before the search cannot be truncated during it.
        let readable = self.readable();
        let found = match self.0.local.log.cached_offset(offset) {
            Some(index) => Some(index),
            None => self.0.local.mending(move |log| log.find_offset(offset)).await?,
        };
        Ok(found.filter(|index| readable.contains(index)))
    }

    /// The first applied entry with a record whose timestamp is at least `timestamp_ms`.
    pub async fn find_time(&self, timestamp_ms: i64) -> Result<Option<LogIndex>, Unreadable> {
        let readable = self.readable();
        let found = self.0.local.mending(move |log| log.find_time(timestamp_ms)).await?;
        Ok(found.filter(|index| readable.contains(index)))
    }

    fn readable(&self) -> Range<LogIndex> {
        let local = &self.0.local;
        let last = if Bug::ServeUncommitted.is_planted(&*local.shared.env) {
            local.log.last_id().map(|id| id.index)
        } else {
            self.applied()
        };
        LogIndex(0)..LogIndex(last.map_or(0, |last| last.0 + 1))
    }

    pub(crate) fn raft(&self) -> Option<&Raft> {
        self.0.raft.get()
    }

    pub(crate) fn local(&self) -> &Arc<Local> {
        &self.0.local
    }

    /// Has the supervisor look again at what it should be doing.
    pub(crate) fn wake(&self) {
        self.0.local.wake();
    }

    /// Returns once the replica has stopped writing to its log.
    pub(crate) async fn stop(&self) {
        self.0.local.stopped.cancel();
        let supervisor = self.0.supervisor.lock().take();
        if let Some(supervisor) = supervisor {
            drop(supervisor.await);
        }
    }

    pub(crate) async fn save_checkpoint(&self) {
        self.0.applier.save_checkpoint().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_write_that_openraft_dropped_as_it_stopped_has_an_unknown_outcome() {
        let ((responder, result), claim) = (oneshot::channel(), watch::Sender::new(Some(Term(1))));
        drop(responder);
        let proposal = Proposal::new(result, claim.subscribe(), Term(1)).unwrap();
        assert_eq!(proposal.committed().await, None);
    }
}
