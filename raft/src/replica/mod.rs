//! This node's replica of one group: what the layer above may ask of it.

mod answer;
mod election;
mod engine;
mod fold;
mod local;
mod mend;
mod moves;
mod outbox;
mod proposal;
mod recover;
mod steady;
mod supervisor;

use std::{
    ops::Range,
    sync::{Arc, atomic::AtomicBool},
};

use asof_log::{Entry, GroupLog, LogIndex, Term};
use asof_proto::{GroupId, NodeId, Offset};
use futures_util::{StreamExt, stream::FuturesUnordered};
use parking_lot::Mutex;
use tokio::{sync::watch, task::JoinHandle, time::Instant};

pub(crate) use self::{engine::Role, local::Local, mend::copies, outbox::Outboxes};
use self::{
    engine::{Engine, Writer},
    steady::Steady,
};
pub use self::{local::Unreadable, proposal::Proposal};
use crate::{
    Bug, Machine, Members,
    adapter::machine::Applier,
    host::Shared,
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
    engine: Mutex<Engine>,
    /// Present while openraft is stopped, and not wanted.
    steady: Mutex<Option<Steady>>,
    /// The term in which this replica claims to lead.
    claim: watch::Sender<Option<Term>>,
    /// An election that this replica called or voted in is given until then to finish.
    election_until: Mutex<Option<Instant>>,
    /// It has decided to call an election, which has not ended.
    is_standing: AtomicBool,
    /// Keeps the leader's appends in order while openraft starts.
    arriving: tokio::sync::Mutex<()>,
    /// Shared by appends from the leader, and held alone while the log skips ahead.
    appending: tokio::sync::RwLock<()>,
    supervisor: Mutex<Option<JoinHandle<()>>>,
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
            engine: Mutex::default(),
            steady: Mutex::default(),
            is_standing: AtomicBool::new(false),
            arriving: <_>::default(),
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
        Members::clone(&self.membership())
    }

    /// How fit the replica is.
    pub fn health(&self) -> Health {
        let local = &self.0.local;
        if local.is_broken() {
            Health::Damaged
        } else if local.log.damaged().is_some() || local.log.doubt().is_some() {
            Health::Repairing
        } else if !self.is_running() {
            Health::Starting
        } else if self.membership().is_rejoining(local.shared.me) {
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
        let members = self.membership();
        let voters = members.configs.iter().flatten();
        let sessions = voters.filter_map(|&voter| shared.peers.member(voter));
        let mut answers: FuturesUnordered<_> = sessions
            .map(|session| async move {
                let answer = session.control.call(Some(self.group()), Body::Confirm(question));
                (session.replica, answer.await)
            })
            .collect();
        let mut agreed = vec![shared.me];
        let mut refusal = NoQuorum::Unconfirmed;
        while !members.is_quorum(|voter| agreed.contains(&voter)) {
            match answers.next().await.ok_or(refusal)? {
                (voter, Ok(Body::Yes(_))) => agreed.push(voter),
                (_, Ok(Body::DiskFull(_))) => refusal = NoQuorum::DiskFull,
                _ => {}
            }
        }
        Ok(())
    }

    /// On the leader, waits until the machine reflects everything that was committed before
    /// this call began, and returns how far that is.
    pub async fn barrier(&self) -> Result<LogIndex, NoQuorum> {
        let term = self.leading().ok_or(NoQuorum::Unconfirmed)?;
        // The commit index, not the applied one: a follower may have shown readers more than
        // this machine has applied.
        let committed = async {
            match self.writer().await? {
                Writer::Steady => self.0.local.log.committed().map(|id| id.index),
                Writer::Openraft(raft) => {
                    let id = raft.with_raft_state(|state| state.local_committed().copied());
                    id.await.ok()?.map(|id| LogIndex(id.index))
                }
            }
        };
        let (committed, confirmed) = tokio::join!(biased; committed, self.confirm(term, false));
        confirmed?;
        match committed {
            Some(index) if self.wait_applied(index).await => Ok(index),
            _ => Err(NoQuorum::Unconfirmed),
        }
    }

    /// On the leader, waits until every entry in its log is applied.
    pub async fn apply_whole_log(&self) -> Result<(), NoQuorum> {
        let last = match self.writer().await.ok_or(NoQuorum::Unconfirmed)? {
            Writer::Steady => self.0.local.log.last_id().map(|id| id.index),
            Writer::Openraft(raft) => {
                let last = raft.with_raft_state(|state| state.log_ids.last().copied()).await;
                last.ok().flatten().map(|id| LogIndex(id.index))
            }
        };
        let last = last.ok_or(NoQuorum::Unconfirmed)?;
        tokio::select! {
            biased;
            true = self.wait_applied(last) => Ok(()),
            () = self.not_leading() => Err(NoQuorum::Unconfirmed),
        }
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
