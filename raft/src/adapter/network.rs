//! openraft's requests, sent over the sessions that all groups share.

use std::{iter, sync::Arc, time::Duration};

use asof_log::LogIndex;
use futures_util::{
    FutureExt, Stream, StreamExt, TryFutureExt, TryStreamExt,
    future::BoxFuture,
    stream::{self, BoxStream},
};
use openraft::{
    EntryPayload, RaftNetworkFactory,
    errors::{RPCError, ReplicationClosed, StreamingError, Unreachable},
    network::{
        Backoff, NetBackoff, NetSnapshot, NetStreamAppend, NetTransferLeader, NetVote, RPCOption,
    },
    raft::{
        AppendEntriesRequest, SnapshotResponse, StreamAppendError, StreamAppendResult,
        TransferLeaderRequest, TransferLeaderResponse, VoteRequest, VoteResponse,
    },
    type_config::alias::SnapshotOf,
};
use tokio::time::timeout;

use crate::{
    LinkDown, ReplicaId, guards,
    peer::Session,
    replica::Local,
    types::{self, RaftEntry, RaftVote, Types},
    wire::{self, Body},
};

/// Requests that one group may have on their way to one follower.
pub(crate) const PIPELINE_REQUESTS: usize = 16;
const BACKOFF_MIN: Duration = Duration::from_millis(5);
const BACKOFF_MAX: Duration = Duration::from_secs(1);
/// How long a request that waits for a change of members may keep its entries in memory.
const EXCLUSION_PATIENCE: Duration = Duration::from_secs(1);

type Rpc<T> = Result<T, RPCError<Types>>;

#[derive(Clone)]
pub(crate) struct Network(pub Arc<Local>);

pub(crate) struct Follower {
    network: Network,
    target: ReplicaId,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Follower;

    async fn new_client(&mut self, target: ReplicaId, _: &()) -> Follower {
        Follower { network: self.clone(), target }
    }
}

fn unreachable(why: impl ToString) -> RPCError<Types> {
    Unreachable::from_string(why).into()
}

impl Follower {
    /// The requests, with a pause after each that carries history for a move. The pause comes
    /// before the next is read, so it holds nothing that other followers need. A newcomer's stream
    /// also begins with one, or each retry and each short log would be sent at once.
    fn paced<S>(&self, requests: S) -> impl Stream<Item = S::Item> + Send + use<S>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin,
    {
        let (local, target) = (self.network.0.clone(), self.target);
        let owed = local.is_newcomer(target).then_some(0);
        stream::unfold((requests, local, owed), move |(mut requests, local, owed)| async move {
            if let Some(bytes) = owed {
                Box::pin(local.pause_for(target, bytes)).await;
            }
            let request = requests.next().await?;
            let size = |entry: &RaftEntry| match &entry.payload {
                EntryPayload::Normal(command) => command.body().len(),
                _ => 0,
            };
            let owed = (request.entries.first())
                .filter(|first| local.is_throttled(target, LogIndex(first.log_id.index)))
                .map(|_| request.entries.iter().map(size).sum());
            Some((request, (requests, local, owed)))
        })
    }

    fn session(&self) -> Result<Arc<Session>, LinkDown> {
        self.network.0.shared.peers.member(self.target).ok_or(LinkDown)
    }

    /// Waits until any change of members that gives the target no vote has committed. Were it to
    /// reach only the outgoing voters, they could not stand, and their longer logs would keep them
    /// from voting for the others. A change from an earlier term is on this leader's disk already.
    async fn await_exclusion(&self, request: &AppendEntriesRequest<Types>) -> Rpc<()> {
        let excludes = |entry: &&RaftEntry| {
            entry.log_id.leader_id.term == request.vote.leader_id.term
                && matches!(&entry.payload, EntryPayload::Membership(members)
                    if members.voter_ids().all(|voter| voter != self.target))
        };
        let Some(change) = request.entries.iter().rfind(excludes) else { return Ok(()) };
        let (change, mut applied) =
            (Some(types::log_id(change.log_id)), self.network.0.applied.subscribe());
        let committed = applied.wait_for(|&applied| applied >= change).map_ok(drop);
        match Box::pin(timeout(EXCLUSION_PATIENCE, committed)).await {
            Ok(Ok(())) => Ok(()),
            _ => Err(unreachable("the change of members has not committed")),
        }
    }

    async fn send(
        &self,
        request: AppendEntriesRequest<Types>,
    ) -> Rpc<impl Future<Output = Rpc<StreamAppendResult<Types>>> + use<>> {
        self.await_exclusion(&request).await?;
        let session = self.session().map_err(unreachable)?;
        // The request keeps its entries, and their reservation, until there is room.
        let entries = request.entries.iter().cloned();
        let append = wire::Append {
            vote: Some(request.vote.into()),
            previous: request.prev_log_id.map(Into::into),
            committed: guards::commit_within_term(&request.vote, request.leader_commit)
                .map(Into::into),
            entries: entries.map(|entry| types::log_entry(entry).into()).collect(),
        };
        let sent = session.send_append(self.network.0.log.id(), append).await;
        let reply = sent.map_err(unreachable)?;
        Ok(async move {
            let Body::Appended(appended) = reply.await.map_err(unreachable)? else {
                return Err(unreachable("the replica is not taking entries"));
            };
            Ok(match appended {
                wire::Appended { higher_vote: Some(vote), .. } => {
                    Err(StreamAppendError::HigherVote(vote.into()))
                }
                wire::Appended { conflict: Some(id), .. } => {
                    Err(StreamAppendError::Conflict(id.into()))
                }
                wire::Appended { matching, .. } => Ok(matching.map(Into::into)),
            })
        })
    }
}

impl NetStreamAppend<Types> for Follower {
    fn stream_append<'s, S>(
        &'s mut self,
        requests: S,
        _: RPCOption,
    ) -> BoxFuture<'s, Rpc<BoxStream<'s, Rpc<StreamAppendResult<Types>>>>>
    where
        S: Stream<Item = AppendEntriesRequest<Types>> + Send + Unpin + 'static,
    {
        let this = &*self;
        // The wait is part of the stream, where openraft can cancel it. It holds a purge back,
        // so it ends when one is due.
        let replies = async move {
            let local = &this.network.0;
            let mut purge_due = local.purge_due.subscribe();
            tokio::select! {
                biased;
                () = local.shared.peers.wait_for(this.target) => {}
                _ = purge_due.changed() => return Err(unreachable(LinkDown)),
            }
            Ok(this
                .paced(requests)
                .then(move |request| this.send(request))
                .try_buffered(PIPELINE_REQUESTS))
        };
        std::future::ready(Ok(replies.try_flatten_stream().boxed())).boxed()
    }
}

impl NetVote<Types> for Follower {
    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Rpc<VoteResponse<Types>> {
        let ballot = wire::Ballot {
            vote: Some(request.vote.into()),
            last: request.last_log_id.map(Into::into),
        };
        let session = self.session().map_err(unreachable)?;
        match session.control.call(Some(self.network.0.log.id()), Body::Ballot(ballot)).await {
            Ok(Body::Voted(wire::Voted { vote: Some(vote), last, granted })) => {
                Ok(VoteResponse::new(RaftVote::from(vote), last.map(Into::into), granted))
            }
            _ => Err(unreachable("the replica did not vote")),
        }
    }
}

impl NetBackoff<Types> for Follower {
    fn backoff(&self) -> Option<Backoff> {
        let delays = iter::successors(Some(BACKOFF_MIN), |&last| Some(BACKOFF_MAX.min(last * 2)));
        Some(Backoff::new(delays))
    }
}

impl NetSnapshot<Types> for Follower {
    type SnapshotData = ();

    async fn full_snapshot(
        &mut self,
        vote: RaftVote,
        snapshot: SnapshotOf<Types, ()>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let local = &self.network.0;
        let through = snapshot.meta.last_log_id.map(Into::into);
        let skip = Body::Skip(wire::Skip { vote: Some(vote.into()), through });
        let answer = async {
            local.shared.peers.wait_for(self.target).await;
            self.session()?.bulk.call(Some(local.log.id()), skip).await
        };
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            answer = answer => match answer {
                Ok(Body::Voted(wire::Voted { vote: Some(vote), .. })) => {
                    Ok(SnapshotResponse::new(vote.into()))
                }
                _ => Err(Unreachable::from_string("the replica did not skip ahead").into()),
            },
        }
    }
}

impl NetTransferLeader<Types> for Follower {
    async fn transfer_leader(
        &mut self,
        _: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Rpc<TransferLeaderResponse<Types>> {
        Err(unreachable("leadership moves by election"))
    }
}
