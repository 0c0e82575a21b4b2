//! Making a topic anew from a backup.
//!
//! Invariant: once a restore has been finished, no fill commits. A fill needs a quorum's word
//! that its topic is still restoring, and finishing fences those that were under way.

use std::{future::ready, sync::Arc};

use asof_proto::{
    Offset,
    batch::{Batch, BatchError, Stamp},
    v1::{self, Reason, Refusal},
};
use asof_raft::blocking;
use bytes::Bytes;

use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy, invalid, unexpected, view_failed},
    partition::{Fill, Write},
    wire::{self, Awaited, FinishRestore, TopicRecord, metadata_command::Kind, reply},
};

const MAX_BACKUP_ID_BYTES: usize = 64;
/// Leaves room to write on, below the greatest offset that Kafka's protocol can carry.
const MAX_OFFSET: u64 = 1 << 62;
/// An old cluster's producer must not be taken for one of this cluster's.
const NO_PRODUCER: Stamp = Stamp { id: -1, epoch: -1, sequence: -1 };

impl Node {
    /// Whoever restores a trail says what is in it, so that takes a right over the cluster.
    fn authorize_restore(
        &self,
        caller: &Caller,
        name: &str,
        is_trail: bool,
    ) -> Result<(), Refusal> {
        self.authorize(caller, Operation::Write, Resource::Topic(name))?;
        self.authorize(caller, Operation::Alter, Resource::Topic(name))?;
        match is_trail {
            true => self.authorize(caller, Operation::Alter, Resource::Cluster),
            false => Ok(()),
        }
    }

    pub(crate) async fn begin_restore(
        &self,
        caller: &Caller,
        request: v1::BeginRestoreRequest,
    ) -> Result<v1::Topic, CallError> {
        let v1::BeginRestoreRequest { topic, backup, trail } = request;
        let request = topic.unwrap_or_default();
        let is_trail = trail || request.name == crate::catalog::settings::DEFAULT_TRAIL;
        self.authorize_restore(caller, &request.name, is_trail)?;
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        if !(1..=MAX_BACKUP_ID_BYTES).contains(&backup.len()) || !backup.bytes().all(is_allowed) {
            return Err(invalid("a backup's id is 1 to 64 ASCII letters, digits and '-'").into());
        }
        let deadline = Deadline::after_ms(request.timeout_ms);
        let is_rehearsal = request.validate_only;
        let mut topic = self.plan_topic(caller, request, deadline).await?;
        self.require_level(1, "a restore", deadline).await?;
        (topic.is_trail, topic.restored_from) = (is_trail, backup);
        // So that settings which cannot be had are refused now, and not after all the records.
        self.catalog.rehearse(Kind::Create(topic.clone())).map_err(view_failed)??;
        let (settings, is_trail) =
            (std::mem::take(&mut topic.settings), std::mem::take(&mut topic.is_trail));
        topic.awaited = Some(Awaited { settings, is_trail });
        self.change_topic(caller, Kind::Create(topic), is_rehearsal, true, deadline).await
    }

    /// The topic, as of a quorum check, if the caller may restore it.
    async fn find_restored(
        &self,
        caller: &Caller,
        name: &str,
        id: u64,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        self.authorize_restore(caller, name, false)?;
        self.sync_metadata(deadline).await?;
        let topic = self.find_topic(name, id, deadline).await?;
        self.authorize_restore(caller, name, topic.clone().finished().is_trail)?;
        Ok(topic)
    }

    pub(crate) async fn fill(
        &self,
        caller: &Caller,
        request: v1::FillRequest,
    ) -> Result<u64, CallError> {
        let v1::FillRequest { topic, topic_id, partition, offset, batches, timeout_ms } = request;
        let deadline = Deadline::after_ms(timeout_ms);
        let topic = self.find_restored(caller, &topic, topic_id, deadline).await?;
        if !topic.is_restoring() {
            return Err(invalid(format!("{:?} is not being restored", topic.name)).into());
        } else if offset > MAX_OFFSET {
            return Err(invalid(format!("an offset must be at most {MAX_OFFSET}")).into());
        }
        let target = Target::new(&topic, partition)?;
        self.pace_write(caller, batches.len(), deadline).await?;
        let memory = self.memory.try_reserve(batches.len())?;
        let room = self.memory.room_to_inflate().await;
        let (batches, max_timestamp) = blocking(self.host.env(), move || {
            let _room = room;
            validate(batches)
        })
        .await
        .map_err(|error| Refusal::new(Reason::CorruptBatch, error.to_string()))?;
        let fill = Fill { at: Offset(offset), batches, max_timestamp, revision: topic.revision };
        match self.write(&target, Write::Fill(fill), deadline, memory, ready(())).await? {
            reply::Kind::Filled(end) => Ok(end),
            _ => Err(unexpected()),
        }
    }

    /// On the leader, for another node.
    pub(super) async fn fill_here(
        &self,
        partition: Arc<crate::partition::Partition>,
        fill: wire::Fill,
        deadline: Deadline,
    ) -> Result<reply::Kind, CallError> {
        let memory = self.memory.try_reserve(fill.batches.iter().map(Bytes::len).sum())?;
        let fill = fill.try_into().map_err(|_| busy("a batch was damaged between nodes"))?;
        partition.write(Write::Fill(fill), deadline, memory).await
    }

    pub(crate) async fn finish_restore(
        &self,
        caller: &Caller,
        request: v1::FinishRestoreRequest,
    ) -> Result<v1::Topic, CallError> {
        let deadline = Deadline::after_ms(request.timeout_ms);
        let topic = self.find_restored(caller, &request.topic, request.topic_id, deadline).await?;
        let finish = Kind::FinishRestore(FinishRestore { name: topic.name, id: topic.id });
        self.change_topic(caller, finish, false, false, deadline).await
    }
}

/// The batches to store, and their latest timestamp.
fn validate(bytes: Bytes) -> Result<(Vec<Batch>, i64), BatchError> {
    let (mut batches, mut max_timestamp) = (Vec::new(), i64::MIN);
    for batch in Batch::split(bytes) {
        let batch = batch?;
        max_timestamp = max_timestamp.max(batch.validate_sparse()?);
        if batch.is_control() {
            return Err(BatchError::Malformed("a transaction's marker is restored as a gap"));
        }
        // A backup holds only those that committed.
        let batch = if batch.is_transactional() { batch.outside_transaction() } else { batch };
        batches.push(if batch.stamp().is_some() { batch.with_stamp(NO_PRODUCER) } else { batch });
    }
    Ok((batches, max_timestamp))
}
