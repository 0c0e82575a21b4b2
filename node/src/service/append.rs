//! Appending and settling: the way to the leader's gate, here or on another node.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use asof_proto::v1::{
    self, AppendRequest, AppendResponse, Reason, Refusal, SettleRequest, SettleResponse,
    append_request::Payload, append_response::Outcome,
};
use futures_util::{Stream, StreamExt, stream::FuturesUnordered};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::{
    memory::overloaded,
    prepare::{epoch, producer_id},
    route::Target,
};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, unexpected},
    partition::Write,
    wire::{Condition, reply},
};

/// Appends of one stream that may be unanswered, or answered and not yet read.
const STREAM_WINDOW: usize = 4096;

/// Keeps one stream's appends to one partition in order, though each is checked at its own
/// pace: an append is queued only after the one before it was queued or refused.
#[derive(Default)]
struct Turn {
    previous: Option<oneshot::Receiver<()>>,
    /// Dropped to let the next one go.
    _next: Option<oneshot::Sender<()>>,
}

impl Turn {
    async fn wait(&mut self) {
        if let Some(previous) = &mut self.previous {
            drop(previous.await);
            self.previous = None;
        }
    }

    /// Resolves to a guard that lets the next one go.
    async fn take(&mut self) -> Self {
        self.wait().await;
        std::mem::take(self)
    }
}

#[derive(Default)]
struct Turns(BTreeMap<(String, u32), oneshot::Receiver<()>>);

impl Turns {
    fn next(&mut self, request: &AppendRequest) -> Turn {
        if self.0.len() > 2 * STREAM_WINDOW {
            self.0.retain(|_, last| last.try_recv() == Err(oneshot::error::TryRecvError::Empty));
        }
        // No valid name is this long, and the rest need not be kept.
        let topic = request.topic.chars().take(256).collect();
        let (next, last) = oneshot::channel();
        Turn { previous: self.0.insert((topic, request.partition), last), _next: Some(next) }
    }
}

impl Node {
    /// Appends one batch. Dropping the future withdraws a batch that is not admitted yet.
    pub async fn append(&self, caller: &Caller, request: AppendRequest) -> AppendResponse {
        let deadline = Deadline::after_ms(request.timeout_ms);
        let bytes = request.encoded_len();
        let paced = self.pace_write(caller, bytes, deadline).await;
        let memory = paced.and_then(|()| self.memory.try_reserve(bytes));
        self.append_in_turn(caller, request, deadline, memory, Turn::default()).await
    }

    /// Appends a stream of batches, reading it only as fast as there is room for them.
    /// An `Err` in the stream, or dropping the responses, means that the sender has left.
    pub fn append_stream<E: Send>(
        self: &Arc<Self>,
        caller: &Caller,
        requests: impl Stream<Item = Result<AppendRequest, E>> + Send + 'static,
    ) -> ReceiverStream<AppendResponse> {
        let (responses, stream) = mpsc::channel(STREAM_WINDOW);
        let (node, caller) = (self.clone(), caller.clone());
        self.host.spawn(async move {
            tokio::select! {
                biased;
                () = responses.closed() => {}
                () = node.serve_appends(&caller, requests, &responses) => {}
            }
        });
        ReceiverStream::new(stream)
    }

    async fn serve_appends<E>(
        &self,
        caller: &Caller,
        requests: impl Stream<Item = Result<AppendRequest, E>>,
        responses: &mpsc::Sender<AppendResponse>,
    ) {
        let reserved = requests.then(|request| async {
            let request = request.ok()?;
            let deadline = Deadline::after_ms(request.timeout_ms);
            let slot = responses.reserve().await.ok()?;
            let memory = self.room_for(caller, request.encoded_len(), deadline).await;
            Some((request, deadline, memory, slot))
        });
        let mut reserved = pin!(reserved.fuse());
        let mut turns = Turns::default();
        let mut appends = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some(()) = appends.next() => {}
                Some(next) = reserved.next() => {
                    let Some((request, deadline, memory, slot)) = next else { return };
                    let turn = turns.next(&request);
                    appends.push(async move {
                        let append = self.append_in_turn(caller, request, deadline, memory, turn);
                        slot.send(append.await);
                    });
                }
                else => return,
            }
        }
    }

    /// Waits for the caller's quota, and then for memory to hold a write of this size.
    pub(super) async fn room_for(
        &self,
        caller: &Caller,
        bytes: usize,
        deadline: Deadline,
    ) -> Result<OwnedSemaphorePermit, Refusal> {
        self.pace_write(caller, bytes, deadline).await?;
        deadline.within(self.memory.reserve(bytes)).await.unwrap_or_else(|| Err(overloaded()))
    }

    async fn append_in_turn(
        &self,
        caller: &Caller,
        request: AppendRequest,
        deadline: Deadline,
        memory: Result<OwnedSemaphorePermit, Refusal>,
        mut turn: Turn,
    ) -> AppendResponse {
        let timed = self.metrics.append(request.payload.as_ref().map_or(0, Payload::encoded_len));
        let (offset, claim) = (request.expected_offset, request.claim);
        let AppendRequest { topic, partition, payload, id, topic_id, mark, audit, .. } = request;
        let (mut group, mut append_time) = (None, None);
        let written = async {
            self.authorize(caller, Operation::Write, Resource::Topic(&topic))?;
            let topic = self.find_topic(&topic, topic_id, deadline).await?;
            let target = Target::new(&topic, partition)?;
            group = Some(target.group);
            let memory = memory?;
            let mut prepared =
                self.prepare(caller, &topic, partition, payload, audit, deadline).await?;
            if offset.or(claim).is_some() {
                let stated = Condition { offset, claim, ..Condition::default() };
                Box::pin(self.impose(&mut prepared.condition, stated, deadline)).await?;
            }
            append_time = prepared.append_time;
            self.write(&target, prepared.into_write(mark), deadline, memory, turn.take()).await
        };
        let outcome = match written.await {
            Ok(reply::Kind::Committed(at)) => Ok(v1::Committed { append_time, ..at }),
            Ok(_) => Err(unexpected()),
            Err(error) => Err(error),
        };
        timed.ended(&outcome);
        let outcome = match outcome {
            Ok(committed) => Outcome::Committed(committed),
            Err(CallError::Refused(refusal)) => Outcome::Refused(refusal),
            Err(CallError::Unknown(message)) => Outcome::Unknown(v1::Unknown { message }),
        };

        // An append that was refused early must not let the next overtake the one before.
        turn.wait().await;
        let leader = group.and_then(|group| self.host.leader(group)).map_or(0, |node| node.0);
        AppendResponse { id, outcome: Some(outcome), leader }
    }

    /// Seals a producer, and reports what it committed.
    pub async fn settle(
        &self,
        caller: &Caller,
        request: SettleRequest,
    ) -> Result<SettleResponse, CallError> {
        self.authorize(caller, Operation::Write, Resource::Topic(&request.topic))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let topic = self.find_topic(&request.topic, request.topic_id, deadline).await?;
        let target = Target::new(&topic, request.partition)?;
        let (producer, epoch) = (producer_id(request.producer_id)?, epoch(request.producer_epoch)?);
        let write = Write::Seal { producer, epoch, mark: request.mark };
        let memory = self.memory.try_reserve(0)?;
        match self.write(&target, write, deadline, memory, std::future::ready(())).await? {
            reply::Kind::Settled(settled) => Ok(settled),
            _ => Err(unexpected()),
        }
    }

    /// Queues a write for the leader once `turn` resolves, and then drops what it gave.
    pub(super) async fn write<T>(
        &self,
        target: &Target,
        write: Write,
        deadline: Deadline,
        memory: OwnedSemaphorePermit,
        turn: impl Future<Output = T>,
    ) -> Result<reply::Kind, CallError> {
        let leader = self.find_leader(target, deadline).await?;
        let outcome = match self.partition(target.group).filter(|_| leader == self.id()) {
            Some(partition) => {
                let turn = deadline.within(turn).await.ok_or_else(|| self.frozen(target))?;
                let outcome = partition.write(write, deadline, memory);
                drop(turn);
                outcome.await
            }
            None => Box::pin(self.forward(target, write.into(), deadline, turn)).await,
        };
        outcome.map_err(|error| match error {
            CallError::Refused(refusal) if refusal.reason() == Reason::Frozen => {
                self.frozen(target).into()
            }
            other => other,
        })
    }
}
