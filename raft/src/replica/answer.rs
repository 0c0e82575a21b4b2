//! A replica's answers to its peers.

use std::{pin::pin, sync::atomic::Ordering, time::Duration};

use asof_log::Term;
use futures_util::future::poll_immediate;
use openraft::raft::{AppendEntriesRequest, AppendEntriesResponse};
use tokio::{task::unconstrained, time::Instant};

use super::{Replica, Role, election::Standing, engine::Writer, steady::Offer};
use crate::{
    guards,
    host::{ADMISSION_FLOOR_BYTES, REPLICATION_FLOOR_BYTES},
    peer::Claim,
    types::{self, RaftVote},
    wire::{self, Body},
};

/// How long a voter leaves the candidate it voted for to announce itself.
const VOTER_PATIENCE: Duration = Duration::from_millis(300);

impl Replica {
    /// `None` if the replica is not running, or the request is malformed.
    pub(crate) async fn answer(&self, request: Body) -> Option<Body> {
        (self.is_running() && !self.0.local.is_outdated(&request)).then_some(())?;
        match request {
            Body::Append(append) => self.answer_append(append).await,
            Body::Ballot(ballot) => Box::pin(self.answer_ballot(ballot)).await,
            // A task of its own, so that openraft is never stopped halfway through one.
            Body::Skip(skip) => tokio::spawn(self.clone().answer_skip(skip)).await.ok()?,
            Body::Confirm(confirm) => Some(self.answer_confirm(confirm)),
            Body::Canvass(_) => {
                let standing = self.standing();
                if standing.leading {
                    // The asker then either follows, or tells of a later term.
                    Box::pin(self.probe()).await?;
                }
                Some(Body::Standing(standing.into()))
            }
            Body::Succeed(it) => Box::pin(self.answer_succeed(Term(it.term))).await,
            Body::Present(_) => Box::pin(self.probe()).await.map(|()| wire::YES),
            _ => None,
        }
    }

    /// On the leader, has every follower brought up to date.
    async fn probe(&self) -> Option<()> {
        while self.steadily(|steady| steady.probe(self)).is_none() {
            if let Writer::Openraft(raft) = self.writer().await? {
                raft.trigger().reset_backoff([]).await.ok()?;
                return raft.trigger().heartbeat().await.ok();
            }
        }
        Some(())
    }

    async fn answer_append(&self, append: wire::Append) -> Option<Body> {
        let has_records = append.entries.iter().any(|entry| entry.records.is_some());
        if has_records && self.0.local.shared.free_bytes() < REPLICATION_FLOOR_BYTES {
            return Some(wire::DISK_FULL);
        }
        let offer = checked(append)?;
        let last = offer.entries.last().map(|entry| entry.id).or(offer.previous);
        let matches = wire::Appended { matching: last.map(Into::into), ..<_>::default() };
        let turn = unconstrained(self.0.arriving.lock()).await;
        let raft = loop {
            if let Some(synced) = self.steadily(|steady| steady.accept(self, &offer)) {
                drop(turn);
                return synced.await.ok()?.ok().map(|()| Body::Appended(matches));
            }
            if let Writer::Openraft(raft) = Box::pin(self.writer()).await? {
                break raft;
            }
        };

        let Offer { vote, previous, committed, entries } = offer;
        let entries = entries.into_iter().map(types::raft_entry);
        let request = AppendEntriesRequest::<types::Types> {
            vote: types::raft_vote(vote),
            prev_log_id: previous.map(types::raft_id),
            leader_commit: committed.map(types::raft_id),
            entries: entries.collect::<Result<_, _>>().ok()?,
        };
        let response = Box::pin(async move {
            let _appending = self.0.appending.read().await;
            let mut response = pin!(raft.append_entries(request));
            // The first poll puts the request in openraft's queue.
            let early = unconstrained(poll_immediate(&mut response)).await;
            drop(turn);
            match early {
                Some(response) => response,
                None => response.await,
            }
        });
        let mut appended = wire::Appended::default();
        match response.await.ok()? {
            AppendEntriesResponse::Success => appended = matches,
            AppendEntriesResponse::PartialSuccess(id) => appended.matching = id.map(Into::into),
            AppendEntriesResponse::Conflict => appended.conflict = Some(previous?.into()),
            AppendEntriesResponse::HigherVote(vote) => appended.higher_vote = Some(vote.into()),
        }
        Some(Body::Appended(appended))
    }

    async fn answer_ballot(&self, ballot: wire::Ballot) -> Option<Body> {
        let raft = self.awake().await?;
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

    pub(super) fn standing(&self) -> Standing {
        let local = &self.0.local;
        let is_electing = self.0.is_standing.load(Ordering::Relaxed);
        let doubt = local.log.doubt();
        Standing {
            last: local.log.last_id(),
            doubt,
            following: self.followed().is_some(),
            leading: is_electing || (matches!(self.role(), Role::Leader(_)) && self.may_lead()),
            eligible: doubt.is_none()
                && local.log.damaged().is_none()
                && self.membership().is_voter(local.shared.me)
                && self.may_lead(),
        }
    }

    /// Whether the replica is fit to lead, and a quorum is up.
    pub(super) fn may_lead(&self) -> bool {
        let (local, shared) = (&self.0.local, &self.0.local.shared);
        let is_up = |voter| voter == shared.me || shared.peers.member(voter).is_some();
        !*shared.retiring.borrow()
            && !local.is_broken()
            && !local.is_below_floor()
            && self.membership().is_quorum(is_up)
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

/// A leader's request, unless it breaks a rule that openraft asserts or the store relies on.
fn checked(append: wire::Append) -> Option<Offer> {
    let entries = append.entries.into_iter().map(wire::Entry::checked);
    let offer = Offer {
        vote: types::log_vote(&RaftVote::from(append.vote?)),
        previous: append.previous.map(Into::into),
        committed: append.committed.map(Into::into),
        entries: entries.collect::<Option<_>>()?,
    };
    let mut last = offer.previous;
    for entry in &offer.entries {
        let follows = entry.id.index.0 == last.map_or(0, |id| id.index.next().0);
        let is_valid = follows && Some(entry.id) > last && types::is_known(entry);
        last = is_valid.then_some(Some(entry.id))?;
    }
    offer.vote.committed.then_some(offer)
}
