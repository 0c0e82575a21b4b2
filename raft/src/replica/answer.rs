//! A replica's answers to its peers.

use std::time::Duration;

use asof_log::Term;
use openraft::{
    ServerState,
    async_runtime::WatchReceiver,
    raft::{AppendEntriesRequest, AppendEntriesResponse},
};
use tokio::time::Instant;

use super::{Replica, election::Standing};
use crate::{
    guards,
    host::{ADMISSION_FLOOR_BYTES, REPLICATION_FLOOR_BYTES},
    peer::Claim,
    types::{self, Raft, RaftEntry, RaftLogId, RaftVote},
    wire::{self, Body},
};

/// How long a voter leaves the candidate it voted for to announce itself.
const VOTER_PATIENCE: Duration = Duration::from_millis(300);

impl Replica {
    /// `None` if the replica is not running, or the request is malformed.
    pub(crate) async fn answer(&self, request: Body) -> Option<Body> {
        let raft = self.raft()?;
        match request {
            Body::Append(append) => self.answer_append(raft, append).await,
            Body::Ballot(ballot) => self.answer_ballot(raft, ballot).await,
            Body::Skip(skip) => Box::pin(self.answer_skip(raft, skip)).await,
            Body::Confirm(confirm) => Some(self.answer_confirm(confirm)),
            Body::Canvass(_) => {
                let standing = self.standing(raft);
                if standing.leading {
                    // The asker then either follows, or tells of a later term.
                    raft.trigger().heartbeat().await.ok()?;
                }
                Some(Body::Standing(standing.into()))
            }
            Body::Present(_) => {
                raft.trigger().reset_backoff([]).await.ok()?;
                raft.trigger().heartbeat().await.ok().map(|()| wire::YES)
            }
            _ => None,
        }
    }

    async fn answer_append(&self, raft: &Raft, append: wire::Append) -> Option<Body> {
        let has_records = append.entries.iter().any(|entry| entry.records.is_some());
        if has_records && self.0.local.shared.free_bytes() < REPLICATION_FLOOR_BYTES {
            return Some(wire::DISK_FULL);
        }
        let entries = append.entries.into_iter();
        let request = AppendEntriesRequest::<types::Types> {
            vote: RaftVote::from(append.vote?),
            prev_log_id: append.previous.map(RaftLogId::from),
            leader_commit: append.committed.map(Into::into),
            entries: entries
                .map(|entry| types::raft_entry(entry.checked()?).ok())
                .collect::<Option<Vec<RaftEntry>>>()?,
        };
        // openraft asserts these, and a peer must not be able to trip an assertion.
        let mut last = request.prev_log_id;
        for entry in &request.entries {
            let follows = entry.log_id.index == last.map_or(0, |id| id.index.saturating_add(1));
            last = (follows && Some(entry.log_id) > last).then_some(Some(entry.log_id))?;
        }
        request.vote.committed.then_some(())?;

        let _appending = self.0.appending.read().await;
        let mut appended = wire::Appended::default();
        match raft.append_entries(request).await.ok()? {
            AppendEntriesResponse::Success => appended.matching = last.map(Into::into),
            AppendEntriesResponse::PartialSuccess(id) => appended.matching = id.map(Into::into),
            AppendEntriesResponse::Conflict => appended.conflict = Some(append.previous?),
            AppendEntriesResponse::HigherVote(vote) => appended.higher_vote = Some(vote.into()),
        }
        Some(Body::Appended(appended))
    }

    async fn answer_ballot(&self, raft: &Raft, ballot: wire::Ballot) -> Option<Body> {
        // Votes as if it still held a tail that it may have acknowledged.
        if ballot.last.map(Into::into) < self.0.local.log.doubt() {
            return None;
        }
        let request = guards::ballot(ballot.vote?.into(), ballot.last.map(Into::into));
        let response = raft.vote(request).await.ok()?;
        if response.vote_granted {
            *self.0.election_until.lock() = Some(Instant::now() + VOTER_PATIENCE);
        }
        Some(Body::Voted(wire::Voted {
            vote: Some(response.vote.into()),
            last: response.last_log_id.map(Into::into),
            granted: response.vote_granted,
        }))
    }

    /// The store shows a vote before it is durable, and so before any candidate can count it.
    pub(super) fn answer_confirm(&self, confirm: wire::Confirm) -> Body {
        if self.term() > Term(confirm.term) {
            wire::NO
        } else if confirm.writing && self.0.local.shared.free_bytes() < ADMISSION_FLOOR_BYTES {
            wire::DISK_FULL
        } else {
            wire::YES
        }
    }

    pub(super) fn standing(&self, raft: &Raft) -> Standing {
        let local = &self.0.local;
        let (state, _) = role(raft);
        let is_electing = state == ServerState::Candidate && self.election_under_way().is_some();
        let doubt = local.log.doubt();
        Standing {
            last: local.log.last_id(),
            doubt,
            following: self.followed().is_some(),
            leading: is_electing || (state == ServerState::Leader && self.may_lead()),
            eligible: doubt.is_none()
                && local.log.damaged().is_none()
                && self.members().is_voter(local.shared.me)
                && self.may_lead(),
        }
    }

    /// Whether the replica is fit to lead, and a quorum is up.
    pub(super) fn may_lead(&self) -> bool {
        let (local, shared) = (&self.0.local, &self.0.local.shared);
        let is_up = |voter| voter == shared.me || shared.peers.member(voter).is_some();
        !*shared.retiring.borrow() && !local.is_broken() && self.members().is_quorum(is_up)
    }

    /// The claim of another node that this replica honours.
    pub(super) fn followed(&self) -> Option<Claim> {
        let shared = &self.0.local.shared;
        let claim = shared.peers.best_claim(self.group())?;
        (claim.node != shared.me.node && claim.term >= self.term()).then_some(claim)
    }

    /// When the election that this replica takes part in may be given up, if that is ahead.
    pub(super) fn election_under_way(&self) -> Option<Instant> {
        self.0.election_until.lock().filter(|&until| Instant::now() < until)
    }

    fn term(&self) -> Term {
        self.0.local.log.vote().map_or(Term(0), |vote| vote.term)
    }
}

/// What openraft takes the replica for, and under which durable vote.
pub(super) fn role(raft: &Raft) -> (ServerState, RaftVote) {
    let metrics = raft.server_metrics();
    let metrics = metrics.borrow_watched();
    (metrics.state, metrics.vote)
}
