//! Dropping the front of a log.
//!
//! The leader commits a *fold*: an entry that carries the machine's whole state, and says how
//! much of the log before it may go. Just before it, the leader commits the membership again.
//! So what remains of any log always rebuilds the group, and that state has the checksums,
//! copies and repair of every other entry. openraft's snapshot is left as a bare log id.
//!
//! A replica that starts after a dropped prefix, with no checkpoint, is *blind*: it passes over
//! commands until it reaches a fold. It lacks a committed entry until then, so it cannot lead.

use std::time::Duration;

use asof_log::{LogId, LogIndex, Term};
use openraft::{ChangeMembers, Snapshot, async_runtime::WatchReceiver};
use tokio::time::sleep;

use super::{NoQuorum, Replica};
use crate::{
    adapter::machine::snapshot_at,
    env::durably,
    types::RaftVote,
    wire::{self, Body},
};

const PURGE_POLL: Duration = Duration::from_millis(10);
const PURGE_POLL_MAX: Duration = Duration::from_secs(1);

impl Replica {
    /// Commits the machine's state, after which every replica drops its log through `through`,
    /// or with `None` all of it before the fold. Only the group's one proposer may call this,
    /// between proposals, and it must not abandon the call.
    pub async fn fold(&self, term: Term, through: Option<LogIndex>) -> Result<(), NoQuorum> {
        let log = &self.0.local.log;
        if through.is_some() && through <= log.purged().map(|purged| purged.index) {
            return Ok(());
        }
        let membership = self.roll(term).await?;
        let latest = LogIndex(membership.0.saturating_sub(1));
        let through = log.id_at(through.map_or(latest, |through| through.min(latest)));
        let fold = self.0.applier.fold_command(through.ok_or(NoQuorum::Unconfirmed)?);
        let fold = fold.map_err(|error| {
            tracing::error!(group = %self.group(), "cannot fold the log: {error}");
            NoQuorum::Unconfirmed
        })?;
        self.propose(term, fold).await?.committed().await.map(drop).ok_or(NoQuorum::Unconfirmed)
    }

    /// Has every replica start a segment, so that dropping the log before it frees all of its
    /// space. Gives the segment's first index, once the whole log is applied. It may be called
    /// only as [`Self::fold`] may.
    pub async fn roll(&self, term: Term) -> Result<LogIndex, NoQuorum> {
        let membership = tokio::select! {
            biased;
            index = self.restate(term) => index.ok_or(NoQuorum::Unconfirmed)?,
            () = self.not_leading() => return Err(NoQuorum::Unconfirmed),
        };
        self.apply_whole_log().await.map(|()| membership)
    }

    /// Commits the membership again, and gives its index.
    async fn restate(&self, term: Term) -> Option<LogIndex> {
        if let Some(applied) = self.steadily(|steady| steady.restate(self, term)) {
            return Some(applied?.await.ok()?.0);
        }
        let raft = self.awake().await?;
        self.change_members(&raft, term, ChangeMembers::AddNodes([].into())).await
    }

    /// Drops what an applied fold allows.
    pub(super) async fn purge(&self, through: LogId) {
        let local = &self.0.local;
        // The fold, and the fact that it is committed, must outlive what it replaces.
        if durably(|done| local.shared.store.flush(done)).await.is_err() {
            return;
        }
        let purged = self.steadily(|_| {
            self.0.applier.set_snapshot(through);
            Some(durably(|done| local.log.purge_through(through, done)))
        });
        if let Some(purged) = purged {
            // A failure here stops the node by way of the store.
            return drop(purged.await);
        }
        let Some(raft) = self.awake().await else { return };
        self.0.applier.offer_snapshot(through);
        let mut delay = PURGE_POLL;
        while local.log.purged() < Some(through) {
            let snapshot = raft.data_metrics().borrow_watched().snapshot;
            if snapshot.is_none_or(|snapshot| snapshot.index < through.index.0) {
                drop(raft.trigger().snapshot().await);
            } else {
                drop(raft.trigger().purge_log(through.index.0).await);
                local.purge_due.send_replace(());
            }
            sleep(delay).await;
            delay = (delay * 2).min(PURGE_POLL_MAX);
        }
    }

    /// Lets the log start again after `through`, as the leader no longer has what is missing.
    pub(super) async fn answer_skip(self, skip: wire::Skip) -> Option<Body> {
        let (vote, through) = (RaftVote::from(skip.vote?), LogId::from(skip.through?));
        let local = &self.0.local;
        // openraft asserts these.
        (vote.committed && through.term.0 <= vote.leader_id.term).then_some(())?;
        let raft = self.awake().await?;
        // Appends and applies that were under way finish first, and later ones wait.
        let _alone = self.0.appending.write().await;
        let state =
            raft.with_raft_state(|state| (*state.vote_ref(), state.local_committed().copied()));
        let (mut own_vote, committed) = state.await.ok()?;
        let is_held = local.log.id_at(through.index) == Some(through)
            || committed.is_some_and(|committed| committed.index >= through.index.0);
        if !is_held {
            if let Some(committed) = committed {
                self.wait_applied(LogIndex(committed.index)).await.then_some(())?;
            }
            let snapshot = Snapshot { meta: snapshot_at(through), snapshot: () };
            own_vote = raft.install_full_snapshot(vote, snapshot).await.ok()?.vote;
            if own_vote == vote {
                let is_purged =
                    |m: &openraft::RaftMetrics<_>| m.purged >= Some(crate::types::raft_id(through));
                raft.wait(None).metrics(is_purged, "the purge").await.ok()?;
            }
        }
        durably(|done| local.shared.store.flush(done)).await.ok()?;
        Some(Body::Voted(wire::Voted { vote: Some(own_vote.into()), last: None, granted: false }))
    }
}
