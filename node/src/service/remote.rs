//! Work that one node does for another, so that any node can take any request.

use std::sync::Arc;

use asof_log::LogIndex;
use asof_proto::{
    GroupId, NodeId, Offset, TopicId,
    v1::{Reason, Refusal},
};
use asof_raft::{Application, Command, Lane, NoQuorum};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use prost::Message;

use super::{fetch::await_end, route::Target};
use crate::{
    Node,
    call::{CallError, Deadline, busy, invalid, no_quorum, unexpected},
    partition::{Partition, View, Write, intact, unreadable},
    wire::{self, note, reply, request::Kind},
};

/// A larger one, such as a long schema, must not delay the messages that keep links alive.
const SMALL_COMMAND_BYTES: usize = 16 << 10;

type Outcome = Result<reply::Kind, CallError>;

impl Application for Node {
    fn answer(self: Arc<Self>, request: Bytes) -> BoxFuture<'static, Bytes> {
        async move {
            let outcome = match wire::Request::decode(request) {
                Ok(wire::Request { topic, partition, timeout_ms, kind: Some(kind) }) => {
                    let group = GroupId { topic: TopicId(topic), partition };
                    self.perform(group, kind, Deadline::after_ms(timeout_ms)).await
                }
                _ => Err(invalid("a node sent a request that this one does not know").into()),
            };
            let kind = outcome.unwrap_or_else(|error| match error {
                CallError::Refused(refusal) => reply::Kind::Refused(refusal),
                CallError::Unknown(message) => reply::Kind::Unknown(message),
            });
            wire::Reply { kind: Some(kind) }.encode_to_vec().into()
        }
        .boxed()
    }
}

fn decode_reply(reply: Bytes) -> Outcome {
    match wire::Reply::decode(reply).ok().and_then(|reply| reply.kind) {
        Some(reply::Kind::Refused(refusal)) => Err(refusal.into()),
        Some(reply::Kind::Unknown(message)) => Err(CallError::Unknown(message)),
        Some(kind) => Ok(kind),
        None => Err(unexpected()),
    }
}

impl Node {
    /// Queues a request for another node, and returns its outcome to come.
    async fn send(
        &self,
        node: NodeId,
        group: GroupId,
        kind: Kind,
        deadline: Deadline,
    ) -> Result<impl Future<Output = Outcome> + use<>, Refusal> {
        let is_small = match &kind {
            Kind::Metadata(command) => command.encoded_len() <= SMALL_COMMAND_BYTES,
            kind => matches!(
                kind,
                Kind::Barrier(_) | Kind::CatchUp(_) | Kind::Enlist(_) | Kind::HandLead(_)
            ),
        };
        let lane = if is_small { Lane::Control } else { Lane::Bulk };
        let request = wire::Request {
            topic: group.topic.0,
            partition: group.partition,
            timeout_ms: deadline.remaining_ms(),
            kind: Some(kind),
        };
        let sent =
            deadline.within(self.host.send(node, lane, request.encode_to_vec().into())).await;
        let reply = sent.and_then(Result::ok).ok_or_else(|| unreached(node))?;
        Ok(async move {
            let lost = |_| CallError::Unknown(format!("contact with node {node} was lost"));
            decode_reply(deadline.or_unknown(reply).await?.map_err(lost)?)
        })
    }

    /// Asks any node, this one included, something that changes nothing, or is safe to repeat
    /// at any later time.
    pub(crate) async fn ask(
        &self,
        node: NodeId,
        group: GroupId,
        kind: Kind,
        deadline: Deadline,
    ) -> Result<reply::Kind, Refusal> {
        let answer = async {
            match node == self.id() {
                true => Box::pin(self.perform(group, kind, deadline)).await,
                false => self.send(node, group, kind, deadline).await?.await,
            }
        };
        match deadline.within(answer).await {
            Some(Ok(answer)) => Ok(answer),
            Some(Err(CallError::Refused(refusal))) => Err(refusal),
            Some(Err(CallError::Unknown(_))) | None => Err(unreached(node)),
        }
    }

    /// Passes a write to the leader on another node, once `turn` resolves.
    ///
    /// The leader's own check is not enough here. Were it paused, the write would wait in its
    /// socket, and pass that check long after the sender had gone. So a quorum is checked
    /// before the write leaves this node.
    pub(super) async fn forward<T>(
        &self,
        target: &Target,
        kind: Kind,
        deadline: Deadline,
        turn: impl Future<Output = T>,
    ) -> Outcome {
        if let Kind::Metadata(command) = &kind {
            Box::pin(self.require_level_of(command, deadline)).await?;
        }
        let (leader, _) = self.checked_position(target, deadline).await?;
        let turn = deadline.within(turn).await.ok_or_else(|| self.frozen(target))?;
        if leader == self.id() {
            // Leadership has come here meanwhile. The first poll queues the write.
            let mut outcome = Box::pin(self.perform(target.group, kind, deadline));
            let early = futures_util::future::poll_immediate(&mut outcome).await;
            drop(turn);
            return match early {
                Some(outcome) => outcome,
                None => outcome.await,
            };
        }
        let outcome = self.send(leader, target.group, kind, deadline).await?;
        drop(turn);
        outcome.await
    }

    async fn perform(&self, group: GroupId, kind: Kind, deadline: Deadline) -> Outcome {
        match kind {
            Kind::Barrier(_) => Ok(reply::Kind::Position(self.barrier(group, deadline).await?)),
            Kind::Batch(wire::Batch {
                bytes,
                max_timestamp,
                mark,
                revision,
                intent,
                enlistment,
                condition,
            }) => {
                let memory = self.memory.try_reserve(bytes.len())?;
                let batch =
                    intact(bytes).map_err(|_| busy("the batch was damaged between nodes"))?;
                let note = intent.map(|intent| Box::new(note::Kind::Intent(intent)));
                let condition = condition.map(Box::new);
                let write = Write::Batch {
                    batch,
                    max_timestamp,
                    mark,
                    revision,
                    enlistment,
                    note,
                    condition,
                };
                self.held(group)?.write(write, deadline, memory).await
            }
            Kind::Seal(wire::Seal { producer, epoch, mark }) => {
                let write = Write::Seal { producer, epoch: super::prepare::epoch(epoch)?, mark };
                self.held(group)?.write(write, deadline, self.memory.try_reserve(0)?).await
            }
            Kind::Claim(change) => {
                let memory = self.memory.try_reserve(0)?;
                self.held(group)?.write(Write::Claim(change), deadline, memory).await
            }
            Kind::Trim(trim) => self.trim_here(self.held(group)?, trim, deadline).await,
            Kind::Deliver(delivery) => self.receive(self.held(group)?, delivery, deadline).await,
            Kind::Fence(revision) => self.fence_here(self.held(group)?, revision, deadline).await,
            Kind::Fill(fill) => self.fill_here(self.held(group)?, fill, deadline).await,
            Kind::Group(call) => self.perform_group_call(group, call, deadline).await,
            Kind::Metadata(command) => self.propose_metadata(&command, deadline).await,
            Kind::Enlist(record) => {
                self.enlist(record, deadline).await.map(|()| reply::Kind::Done(wire::Empty {}))
            }
            Kind::HandLead(node) => {
                Box::pin(self.hand_lead(group, NodeId(node))).await;
                Ok(reply::Kind::Done(wire::Empty {}))
            }
            Kind::CatchUp(index) => {
                self.catch_up(LogIndex(index), deadline).await?;
                Ok(reply::Kind::Done(wire::Empty {}))
            }
            Kind::Page(offset) => {
                Ok(self.page_for_peer(&*self.held(group)?, offset, View::Committed).await?)
            }
            Kind::StoredPage(wire::StoredPage { offset, is_stable }) => {
                let view = if is_stable { View::Stable } else { View::Whole };
                Ok(self.page_for_peer(&*self.held(group)?, offset, view).await?)
            }
            Kind::Marker(marker) => {
                self.order(&self.held(group)?, Write::Marker(marker), deadline).await
            }
            Kind::FindTime(wire::FindTime { timestamp, min_end }) => {
                let partition = self.held(group)?;
                let found = async {
                    partition.wait_for_end(Offset(min_end)).await?;
                    partition.find_time(timestamp).await
                };
                let found =
                    deadline.within(found).await.ok_or_else(|| busy("the replica is behind"))?;
                let offset =
                    found.map_err(|error| unreadable(&error, None))?.map(|offset| offset.0);
                Ok(reply::Kind::Found(wire::Found { offset }))
            }
            Kind::AwaitEnd(end) => {
                Ok(await_end(&*self.held(group)?, Offset(end), View::Committed).await?)
            }
            Kind::AwaitHighWatermark(end) => {
                Ok(await_end(&*self.held(group)?, Offset(end), View::Whole).await?)
            }
            Kind::AwaitApplied(index) => {
                let partition = self.held(group)?;
                let applied =
                    deadline.within(partition.replica.wait_applied(LogIndex(index))).await;
                match applied {
                    Some(true) => Ok(reply::Kind::Done(wire::Empty {})),
                    _ => Err(busy("the replica is behind").into()),
                }
            }
            Kind::TraceTransactions(wire::TraceTransactions { start, end }) => {
                let partition = self.held(group)?;
                let traced = deadline.within(partition.transactions_in(Offset(start)..Offset(end)));
                let traced = traced.await.ok_or_else(|| busy("the replica is behind"))?;
                let traces = traced.map_err(|error| unreadable(&error, None))?;
                Ok(reply::Kind::Traces(wire::TransactionTraces { traces }))
            }
            Kind::Compacted(_) => {
                Ok(reply::Kind::Compacted(self.durable_point(&*self.held(group)?).await?.0))
            }
            Kind::Report(_) => Ok(reply::Kind::Report(self.report())),
            Kind::Verify(id) => Ok(reply::Kind::Verification(self.verification(id).await)),
        }
    }

    fn held(&self, group: GroupId) -> Result<Arc<Partition>, Refusal> {
        self.partition(group).ok_or_else(|| busy(format!("node {} has no such replica", self.id())))
    }

    async fn barrier(&self, group: GroupId, deadline: Deadline) -> Result<wire::Position, Refusal> {
        let partition = self.partition(group);
        let shard = self.shard(group);
        let replica = match group {
            GroupId::METADATA => self.metadata.get(),
            _ if shard.is_some() => shard.as_ref().map(|shard| &shard.replica),
            _ => partition.as_ref().map(|partition| &partition.replica),
        };
        let checked = async { deadline.within(replica?.barrier()).await?.ok() };
        let index = checked.await.ok_or_else(|| no_quorum(NoQuorum::Unconfirmed))?;
        let position = partition.map(|partition| partition.position()).unwrap_or_default();
        let (start, end, owed) = (position.start.0, position.stable.0, position.owed);
        let unstable = position.end.0 - end;
        Ok(wire::Position {
            index: index.0,
            compacted: position.compacted.0,
            unstable,
            start,
            end,
            owed,
            claim: position.claim,
            settled: position.settled,
        })
    }

    async fn propose_metadata(
        &self,
        command: &wire::MetadataCommand,
        deadline: Deadline,
    ) -> Outcome {
        let confirmed = async {
            let replica = self.metadata.get()?;
            let term = replica.leading()?;
            deadline.within(replica.confirm(term, false)).await?.ok()?;
            (tokio::time::Instant::now() < deadline.refuse_at).then_some((replica, term))
        };
        let (replica, term) = confirmed.await.ok_or_else(|| no_quorum(NoQuorum::Unconfirmed))?;
        let command = Command::new(command.encode_to_vec().into(), None);
        let proposal =
            deadline.or_unknown(replica.propose(term, command)).await?.map_err(no_quorum)?;
        let committed = deadline.or_unknown(proposal.committed()).await?;
        decode_reply(committed.ok_or_else(CallError::lost_quorum)?.1)
    }
}

fn unreached(node: NodeId) -> Refusal {
    Refusal::new(Reason::Frozen, format!("node {node} did not answer"))
}
