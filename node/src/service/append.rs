//! Appending and settling: validation, then the leader's gate, here or on another node.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use asof_proto::{
    batch::{self, Batch, BatchBuilder, BatchError, Compression, Stamp, Survey},
    v1::{
        self, AppendRequest, AppendResponse, Reason, Refusal, SettleRequest, SettleResponse,
        append_request::Payload, append_response::Outcome,
    },
};
use futures_util::{Stream, StreamExt, stream::FuturesUnordered};
use prost::Message;
use tokio::sync::{OwnedSemaphorePermit, mpsc, oneshot};
use tokio_stream::wrappers::ReceiverStream;

use super::{memory::overloaded, route::Target};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    audit::trail_bytes,
    call::{CallError, Deadline, invalid, unexpected},
    partition::Write,
    wire::{self, Condition, Enlistment, TopicRecord, note, reply, request},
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

/// A client's batch, ready for the gate.
#[derive(Clone)]
pub(super) struct Prepared {
    batch: Batch,
    max_timestamp: i64,
    /// The records' timestamp, if this node's clock gave it.
    pub append_time: Option<i64>,
    /// The revision of the topic whose rules it has met.
    pub revision: u64,
    note: Option<Box<note::Kind>>,
    pub enlistment: Option<Enlistment>,
    condition: Option<Box<Condition>>,
}

impl Prepared {
    pub(super) fn stamp(&self) -> Option<Stamp> {
        self.batch.stamp()
    }

    pub(super) fn is_transactional(&self) -> bool {
        self.batch.is_transactional()
    }

    pub(super) fn into_write(self, mark: u64) -> Write {
        let Self { batch, max_timestamp, revision, enlistment, note, condition, .. } = self;
        Write::Batch { batch, max_timestamp, mark, enlistment, revision, note, condition }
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
            Ok(reply::Kind::Committed(committed)) => {
                Outcome::Committed(v1::Committed { append_time, ..committed })
            }
            Ok(_) => Outcome::Unknown(v1::Unknown { message: unexpected().to_string() }),
            Err(CallError::Refused(refusal)) => Outcome::Refused(refusal),
            Err(CallError::Unknown(message)) => Outcome::Unknown(v1::Unknown { message }),
        };
        timed.answered(&outcome);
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

    /// Holds a client's batch to its topic's rules. Every door's writes come through here.
    pub(super) async fn prepare(
        &self,
        caller: &Caller,
        topic: &TopicRecord,
        partition: u32,
        payload: Option<Payload>,
        asks_for_audit: bool,
        deadline: Deadline,
    ) -> Result<Prepared, Refusal> {
        let prepared =
            self.prepare_any(caller, topic, partition, payload, asks_for_audit, deadline).await?;
        match prepared.is_transactional() {
            true => Err(invalid("only a Kafka producer can write in a transaction")),
            false => Ok(prepared),
        }
    }

    /// The same, for a batch that may be part of a transaction.
    pub(super) async fn prepare_any(
        &self,
        caller: &Caller,
        topic: &TopicRecord,
        partition: u32,
        payload: Option<Payload>,
        asks_for_audit: bool,
        deadline: Deadline,
    ) -> Result<Prepared, Refusal> {
        let newer = self.ready_for(topic, asks_for_audit, deadline).await?;
        let topic = newer.as_ref().unwrap_or(topic);
        let (batch, survey, stated) = self.validate(topic, payload, deadline).await?;
        let mut condition = None;
        if let Some(stated) = stated {
            Box::pin(self.impose(&mut condition, stated, deadline)).await?;
            if stated.takes {
                Box::pin(self.announce_claims(topic, deadline)).await?;
            }
        }
        let note = self.mirror_note(caller, topic, partition, asks_for_audit, survey)?;
        if note.is_some() {
            let (principal, count) = (caller.principal(), batch.count());
            let bytes = trail_bytes(&topic.name, principal, count, survey.plain_bytes);
            self.pace_mirroring(caller, bytes, deadline).await?;
        }
        let now_ms = self.host.env().wall_clock_ms();
        let (batch, append_time) = if topic.uses_append_time() {
            (batch.with_append_time(now_ms), Some(now_ms))
        } else {
            check_timestamp(topic, survey.max_timestamp, now_ms)?;
            (batch, None)
        };
        let max_timestamp = append_time.unwrap_or(survey.max_timestamp);
        Ok(Prepared {
            batch,
            max_timestamp,
            append_time,
            revision: topic.revision,
            enlistment: None,
            note,
            condition,
        })
    }

    /// The sender's batch, what is in it, and the condition in its headers.
    async fn validate(
        &self,
        topic: &TopicRecord,
        payload: Option<Payload>,
        deadline: Deadline,
    ) -> Result<(Batch, Survey, Option<Condition>), Refusal> {
        let batch = match payload {
            Some(Payload::Batch(bytes)) => Batch::parse(bytes).map_err(bad_batch)?,
            Some(Payload::Records(records)) if !records.records.is_empty() => {
                build(records, self.host.env().wall_clock_ms())?
            }
            _ => return Err(invalid("the request has no records")),
        };
        let (bytes, limit) = (batch.bytes().len(), topic.max_batch_bytes());
        if bytes > limit {
            let message = format!(
                "the batch is {bytes} bytes, and the limit of {:?} is {limit} (max.message.bytes)",
                topic.name
            );
            return Err(Refusal::new(Reason::TooLarge, message));
        }
        let (survey, condition) = self.check_records(topic, &batch, deadline).await?;
        if batch.is_control() {
            return Err(invalid("only the cluster writes control batches"));
        } else if batch.is_transactional() && batch.stamp().is_none() {
            return Err(invalid("a transactional batch must name its producer"));
        }
        if let Some(index) = survey.first_null_key.filter(|_| topic.is_compacted()) {
            let message = format!("{:?} is compacted, so a record needs a key", topic.name);
            let faults = vec![v1::RecordFault { index, message: message.clone() }];
            return Err(Refusal { faults, ..invalid(message) });
        }
        if batch.stamp().is_some_and(|stamp| stamp.epoch < 0 || stamp.sequence < 0) {
            return Err(invalid("a producer's epoch and sequence must not be negative"));
        }
        Ok((batch, survey, condition))
    }
}

impl From<Write> for request::Kind {
    fn from(write: Write) -> Self {
        match write {
            Write::Batch { batch, max_timestamp, mark, enlistment, revision, note, condition } => {
                let (bytes, condition) = (batch.into_bytes(), condition.map(|it| *it));
                let intent = match note.map(|note| *note) {
                    // Only the gate makes notes of conditions and transactions.
                    None
                    | Some(note::Kind::Met(_) | note::Kind::Began(_) | note::Kind::Ended(_)) => {
                        None
                    }
                    Some(note::Kind::Intent(intent)) => Some(intent),
                    Some(note::Kind::Receipt(receipt)) => {
                        return Self::Deliver(wire::Delivery {
                            receipt: Some(receipt),
                            batch: bytes,
                        });
                    }
                };
                Self::Batch(wire::Batch {
                    bytes,
                    max_timestamp,
                    mark,
                    enlistment,
                    revision,
                    intent,
                    condition,
                })
            }
            Write::Claim(change) => Self::Claim(change),
            Write::Seal { producer, epoch, mark } => {
                Self::Seal(wire::Seal { producer, epoch: epoch.into(), mark })
            }
            Write::Trim { before, revision } => {
                Self::Trim(wire::Trim { before: before.0, revision })
            }
            Write::Marker(marker) => Self::Marker(marker),
            Write::Fence { revision } => Self::Fence(revision),
            Write::Fill(fill) => Self::Fill(fill.into()),
            // Only a leader orders these, of its own gate.
            Write::Fold | Write::Roll | Write::Compact(_) | Write::Delivered(_) => {
                Self::Trim(wire::Trim::default())
            }
        }
    }
}

fn build(records: v1::Records, now_ms: i64) -> Result<Batch, Refusal> {
    let stamp = match records.producer {
        Some(v1::Producer { id, epoch: e, sequence }) => {
            Some(Stamp { id: producer_id(id)?, epoch: epoch(e)?, sequence })
        }
        None => None,
    };
    let mut builder = BatchBuilder::new();
    for record in records.records {
        let header = |v1::Header { key, value }| batch::Header { key, value };
        builder.push(&batch::Record {
            timestamp: record.timestamp.unwrap_or(now_ms),
            key: record.key,
            value: record.value,
            headers: record.headers.into_iter().map(header).collect(),
        });
    }
    builder.finish(Compression::None, stamp).map_err(bad_batch)
}

fn check_timestamp(topic: &TopicRecord, timestamp: i64, now_ms: i64) -> Result<(), Refusal> {
    if timestamp < 0 && topic.retention().max_age_ms.is_some() {
        let message = format!("{:?} has retention.ms, so its records need timestamps", topic.name);
        return Err(Refusal::new(Reason::InvalidTimestamp, message));
    }
    let ahead_ms = timestamp.saturating_sub(now_ms);
    match topic.max_timestamp_ahead_ms().filter(|&limit| ahead_ms > limit) {
        None => Ok(()),
        Some(limit) => Err(Refusal::new(
            Reason::InvalidTimestamp,
            format!(
                "a record's timestamp is {ahead_ms} ms ahead of the node's clock, and the limit of \
                 {:?} is {limit} (message.timestamp.after.max.ms)",
                topic.name
            ),
        )),
    }
}

fn producer_id(id: i64) -> Result<i64, Refusal> {
    (id >= 0).then_some(id).ok_or_else(|| invalid("a producer's id must not be negative"))
}

pub(super) fn epoch(epoch: i32) -> Result<i16, Refusal> {
    let epoch = i16::try_from(epoch).ok().filter(|&epoch| epoch >= 0);
    epoch.ok_or_else(|| invalid("a producer's epoch must be from 0 to 32767"))
}

pub(super) fn bad_batch(error: BatchError) -> Refusal {
    let is_too_large = matches!(error, BatchError::TooLarge { .. });
    let reason = if is_too_large { Reason::TooLarge } else { Reason::CorruptBatch };
    Refusal::new(reason, error.to_string())
}
