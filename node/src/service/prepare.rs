//! Holding a client's batch to its topic's rules.
//!
//! Invariant: every door's writes, and every decision's outputs, come through here.

use asof_proto::{
    batch::{self, Batch, BatchBuilder, BatchError, Compression, Stamp, Survey},
    v1::{self, Reason, Refusal, append_request::Payload},
};

use crate::{
    Node,
    access::Caller,
    audit::trail_bytes,
    call::{Deadline, invalid},
    partition::Write,
    wire::{Condition, Enlistment, TopicRecord, note},
};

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
    pub condition: Option<Box<Condition>>,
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
    /// Holds a client's batch to its topic's rules.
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

pub(super) fn producer_id(id: i64) -> Result<i64, Refusal> {
    (id >= 0).then_some(id).ok_or_else(|| invalid("a producer's id must not be negative"))
}

pub(super) fn epoch(epoch: i32) -> Result<i16, Refusal> {
    let epoch = i16::try_from(epoch).ok().filter(|&epoch| epoch >= 0);
    epoch.ok_or_else(|| invalid("a producer's epoch must be from 0 to 32767"))
}

pub(super) fn bad_batch(error: BatchError) -> Refusal {
    let is_too_large =
        matches!(error, BatchError::TooLarge { .. } | BatchError::TooManyHeaders { .. });
    let reason = if is_too_large { Reason::TooLarge } else { Reason::CorruptBatch };
    Refusal::new(reason, error.to_string())
}
