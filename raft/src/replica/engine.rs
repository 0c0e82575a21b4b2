//! Starts and stops a replica's openraft, which runs only while there is something to settle:
//! an election, logs that differ, a change of members.
//!
//! Invariant: at any moment the log is written by openraft, or by [`Steady`], or by neither.
//! To openraft a stop is a crash that loses nothing, which is why a leader may keep its term
//! across one. The log is flushed before each start, since openraft takes it for durable.

use std::{convert::Infallible, io, sync::Arc, time::Duration};

use asof_log::{LogIndex, Term};
use openraft::{RaftMetrics, ServerState, async_runtime::WatchReceiver};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep, timeout},
};

use super::{Replica, steady::Steady};
use crate::{
    Members, ReplicaId,
    adapter::{network::Network, storage::Storage},
    env::durably,
    guards,
    peer::SILENCE,
    types::{Raft, Types},
};

/// How long openraft runs before it may stop. This doubles while it is needed again and again.
const STAY_MIN: Duration = Duration::from_millis(50);
const STAY_MAX: Duration = Duration::from_secs(2);

/// What a replica takes itself for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Role {
    #[default]
    Follower,
    Candidate,
    Leader(Term),
}

#[derive(Default)]
pub(super) struct Engine {
    /// Whoever holds a clone keeps it running.
    raft: Option<Arc<Raft>>,
    /// As they were when openraft stopped. No members: the log has not been replayed yet.
    role: Role,
    members: Option<Arc<Members>>,
}

/// Who writes the log.
pub(super) enum Writer {
    Openraft(Arc<Raft>),
    Steady,
}

fn role_of(raft: &Raft) -> Role {
    let metrics = raft.server_metrics();
    let metrics = metrics.borrow_watched();
    match metrics.state {
        ServerState::Leader => Role::Leader(Term(metrics.vote.leader_id.term)),
        ServerState::Candidate => Role::Candidate,
        _ => Role::Follower,
    }
}

fn members_of(raft: &Raft) -> Arc<Members> {
    Arc::new(raft.server_metrics().borrow_watched().membership_config.membership().into())
}

fn matched_by(raft: &Raft, follower: ReplicaId) -> Option<LogIndex> {
    let metrics = raft.data_metrics();
    let matched = (*metrics.borrow_watched().replication.as_ref()?.get(&follower)?)?;
    Some(LogIndex(matched.index))
}

/// A leader that has just been started refuses writes until a quorum has answered it.
async fn until_leased(raft: &Raft) {
    let is_done = |metrics: &RaftMetrics<Types>| {
        metrics.state != ServerState::Leader
            || metrics.last_quorum_acked.is_some()
            || metrics.membership_config.voter_ids().count() == 1
    };
    drop(raft.trigger().heartbeat().await);
    drop(raft.wait(None).metrics(is_done, "a lease").await);
}

impl Engine {
    /// Takes openraft out of everyone's reach, noting what it knew.
    fn withdraw(&mut self) -> Option<Arc<Raft>> {
        let raft = self.raft.take()?;
        self.note(&raft);
        Some(raft)
    }

    fn note(&mut self, raft: &Raft) {
        // An election does not outlast the engine that called it.
        self.role = Some(role_of(raft)).filter(|&role| role != Role::Candidate).unwrap_or_default();
        self.members = Some(members_of(raft));
    }
}

impl Replica {
    /// Whether the log has been replayed, as far as it is known to be committed.
    pub fn is_running(&self) -> bool {
        self.0.engine.lock().members.is_some()
    }

    pub(crate) fn role(&self) -> Role {
        let engine = self.0.engine.lock();
        engine.raft.as_deref().map_or(engine.role, role_of)
    }

    pub(crate) fn membership(&self) -> Arc<Members> {
        let engine = self.0.engine.lock();
        engine
            .raft
            .as_deref()
            .map(members_of)
            .or_else(|| engine.members.clone())
            .unwrap_or_default()
    }

    /// How far the leader knows `follower` to hold its log.
    pub(crate) fn matched(&self, follower: ReplicaId) -> Option<LogIndex> {
        match self.raft() {
            Some(raft) => matched_by(&raft, follower),
            None => self.0.steady.lock().as_ref()?.matched(follower),
        }
    }

    /// openraft, if it is running.
    pub(crate) fn raft(&self) -> Option<Arc<Raft>> {
        self.0.engine.lock().raft.clone()
    }

    /// openraft, started if need be. `None` if the replica is not running.
    pub(crate) async fn awake(&self) -> Option<Arc<Raft>> {
        loop {
            match self.writer().await? {
                Writer::Openraft(raft) => return Some(raft),
                Writer::Steady => drop(self.steadily(|_| None::<()>)),
            }
        }
    }

    /// Waits out a change of hands. `None` if the replica is not running.
    pub(super) async fn writer(&self) -> Option<Writer> {
        let current = || match self.raft() {
            Some(raft) => Some(Writer::Openraft(raft)),
            None => self.0.steady.lock().is_some().then_some(Writer::Steady),
        };
        if let Some(writer) = current() {
            return Some(writer);
        }
        let local = &self.0.local;
        let mut woken = local.woken.subscribe();
        while self.is_running() {
            if let Some(writer) = current() {
                return Some(writer);
            }
            local.stopped.run_until_cancelled(woken.changed()).await?.ok()?;
        }
        None
    }

    /// Takes a step while openraft is stopped. A step that gives `None` has met something that
    /// is not the normal case, and openraft takes over.
    pub(super) fn steadily<T>(&self, step: impl FnOnce(&mut Steady) -> Option<T>) -> Option<T> {
        let mut steady = self.0.steady.lock();
        let outcome = step(steady.as_mut()?);
        if outcome.is_none() {
            *steady = None;
            self.wake();
        }
        outcome
    }

    /// Begins as a follower in a group of these members.
    pub(super) fn begin(&self, members: Members) {
        *self.0.steady.lock() = Some(Steady::follower());
        self.0.engine.lock().members = Some(Arc::new(members));
        self.wake();
    }

    /// Runs openraft whenever the steady state gives way. Ends only if openraft fails.
    pub(super) async fn keep_engine(&self) -> io::Result<Infallible> {
        let mut woken = self.0.local.woken.subscribe();
        let mut stay = STAY_MIN;
        let mut stopped_at = None;
        loop {
            while self.0.steady.lock().is_some() {
                drop(woken.changed().await);
            }
            let is_soon = stopped_at.is_some_and(|at: Instant| at.elapsed() < stay);
            stay = if is_soon { STAY_MAX.min(stay * 2) } else { STAY_MIN };
            Box::pin(self.run_engine(stay)).await?;
            stopped_at = Some(Instant::now());
        }
    }

    async fn run_engine(&self, mut stay: Duration) -> io::Result<()> {
        let local = &self.0.local;
        if local.log.durable() < local.log.last_id().map(|id| id.index) {
            durably(|done| local.shared.store.flush(done)).await?;
        }
        // openraft reads what is not applied as it starts, and could not get past damage there.
        let last = local.log.last_id();
        self.replay().await?;
        let keeps_lead = matches!(self.role(), Role::Leader(_)) && local.log.last_id() == last;
        let (applier, applier_dropped) = self.0.applier.watched();
        let config = guards::config(keeps_lead);
        let (network, storage) = (Network(local.clone()), Storage(local.clone()));
        let raft = Raft::new(local.shared.me, config, network, storage, applier).await;
        let raft = Arc::new(raft.map_err(io::Error::other)?);
        // Its metrics mean nothing until it has answered once.
        raft.with_raft_state(|_| ()).await.map_err(io::Error::other)?;
        if self.leading().is_some() {
            drop(timeout(SILENCE, until_leased(&raft)).await);
        }
        let mut metrics = raft.server_metrics();
        {
            let mut engine = self.0.engine.lock();
            engine.note(&raft);
            engine.raft = Some(raft);
        }
        self.wake();

        let is_unneeded = async {
            loop {
                sleep(stay).await;
                if !self.is_settled() {
                    stay = STAY_MAX.min(stay * 2);
                } else if let Some(raft) = self.withdraw_if_unused() {
                    return raft;
                } else {
                    stay = STAY_MIN;
                }
            }
        };
        let has_failed = async {
            while metrics.changed().await.is_ok() {
                self.wake();
            }
        };
        tokio::select! {
            biased;
            () = has_failed => Err(self.failure().await),
            raft = is_unneeded => self.rest(&raft, applier_dropped).await,
        }
    }

    fn is_settled(&self) -> bool {
        self.election_under_way().is_none()
            && self.raft().is_some_and(|raft| self.steady_after(&raft).is_some())
    }

    fn withdraw_if_unused(&self) -> Option<Arc<Raft>> {
        let mut engine = self.0.engine.lock();
        let is_unused = engine.raft.as_ref().is_some_and(|raft| Arc::strong_count(raft) == 1);
        is_unused.then(|| engine.withdraw())?
    }

    /// The steady state that can carry on from where `raft` stands.
    fn steady_after(&self, raft: &Raft) -> Option<Steady> {
        let (log, applied) = (&self.0.local.log, *self.0.local.applied.borrow());
        let last = raft.data_metrics().borrow_watched().last_log.map(crate::types::log_id);
        (last == log.last_id() && applied <= last).then_some(())?;
        match role_of(raft) {
            Role::Leader(term) => {
                Steady::leader(self, term, members_of(raft), |member| matched_by(raft, member))
            }
            _ => (applied >= log.committed()).then(Steady::follower),
        }
    }

    /// Stops openraft. If it has moved on since it was withdrawn, it is started again.
    async fn rest(&self, raft: &Raft, applier_dropped: oneshot::Receiver<()>) -> io::Result<()> {
        raft.shutdown().await.map_err(io::Error::other)?;
        drop(applier_dropped.await);
        self.0.engine.lock().note(raft);
        // Followers may have been told of a commit that the leader had yet to note.
        let committed = raft.data_metrics().borrow_watched().cluster_committed;
        if let (Role::Leader(_), Some(committed)) = (self.role(), committed) {
            self.0.local.log.set_committed(LogIndex(committed.index));
        }
        let steady = self.steady_after(raft);
        *self.0.steady.lock() = steady;
        self.steadily(|steady| steady.resume(self));
        self.wake();
        Ok(())
    }

    async fn failure(&self) -> io::Error {
        let state = match self.raft() {
            Some(raft) => raft.with_raft_state(|_| ()).await,
            None => Ok(()),
        };
        state.map_or_else(io::Error::other, |()| io::Error::other("openraft stopped"))
    }

    /// Returns once nothing writes to the log any more.
    pub(super) async fn halt(&self) {
        *self.0.steady.lock() = None;
        let raft = self.0.engine.lock().withdraw();
        if let Some(raft) = raft {
            drop(raft.shutdown().await);
        }
    }
}
