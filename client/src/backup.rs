//! What a backup needs beyond the rest of the API: batches as they are stored, a group's
//! pointers with their notes, and a topic that takes records at their old offsets.
//!
//! Invariant: every change here is safe to repeat, and none touches a topic that has been live.

use asof_proto::{Offset, TopicId, v1};
use bytes::Bytes;

use crate::{Client, Error, NewTopic, Topic, client::Connection, group::sustain};

/// Well below what one request may hold, with the longest notes.
const POINTERS_PER_REQUEST: usize = 100;

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Pointer {
    /// The topic's name.
    pub topic: String,
    /// The topic's id.
    pub topic_id: TopicId,
    /// The partition.
    pub partition: u32,
    /// The next record to read.
    pub offset: Offset,
    /// The committer's own note.
    pub metadata: String,
}

impl Client {
    /// Every pointer of a group. A group that does not exist has none.
    pub async fn group_pointers(&self, group: &str) -> Result<Vec<Pointer>, Error> {
        let fetched = self.ask(self.plan(), |connection, timeout_ms| {
            let (group, partitions) = (group.into(), Vec::new());
            let request = v1::FetchPointersRequest { group, partitions, all: true, timeout_ms };
            async move { connection.groups().fetch(request).await }
        });
        let response = fetched.await?.0.into_inner();
        sustain(response.objection)?;
        let pointer = |pointer: v1::Pointer| {
            let v1::Pointer { topic, topic_id, partition, offset, metadata, .. } = pointer;
            let (topic_id, offset) = (TopicId(topic_id), Offset(offset?));
            Some(Pointer { topic, topic_id, partition, offset, metadata })
        };
        Ok(response.pointers.into_iter().filter_map(pointer).collect())
    }

    /// Moves the pointers of a group that has no members forward to these, and never back.
    /// After an error, some may have moved.
    pub async fn advance_group(&self, group: &str, pointers: &[Pointer]) -> Result<(), Error> {
        let to_wire = |pointer: &Pointer| v1::Pointer {
            topic: pointer.topic.clone(),
            topic_id: pointer.topic_id.0,
            partition: pointer.partition,
            offset: Some(pointer.offset.0),
            metadata: pointer.metadata.clone(),
            ..v1::Pointer::default()
        };
        for some in pointers.chunks(POINTERS_PER_REQUEST) {
            let attempt = |connection: Connection, timeout_ms| {
                let (group, pointers) = (group.into(), some.iter().map(to_wire).collect());
                let request = v1::CommitRequest { group, pointers, timeout_ms, ..<_>::default() };
                async move { connection.groups().commit(request).await }
            };
            let objection_in = |response: &v1::CommitResponse| {
                response.pointers.iter().find_map(|pointer| pointer.objection.clone())
            };
            self.change_group(attempt, objection_in).await?;
        }
        Ok(())
    }

    /// Creates a topic that takes [`Self::fill`] and no other write. Its settings, and whether
    /// it is an audit `trail`, take effect at [`Self::finish_restore`].
    ///
    /// If it exists and came from the same `backup`, returns it as it is.
    pub async fn begin_restore(
        &self,
        topic: NewTopic,
        backup: &str,
        trail: bool,
    ) -> Result<Topic, Error> {
        let NewTopic { name, partitions, replicas, settings } = topic;
        let topic =
            v1::CreateTopicRequest { name, partitions, replicas, settings, ..<_>::default() };
        let begun = self.change(|connection, timeout_ms| {
            let topic = Some(v1::CreateTopicRequest { timeout_ms, ..topic.clone() });
            let request = v1::BeginRestoreRequest { topic, backup: backup.into(), trail };
            async move { connection.restore().begin(request).await }
        });
        Ok(Topic::from_wire(begun.await?.into_inner()))
    }

    /// Adds `batches`, which lie end to end, if the partition ends at `offset`. With none, has a
    /// partition that is still new start at `offset`. Either way, returns where it now ends.
    pub async fn fill(
        &self,
        topic: &Topic,
        partition: u32,
        offset: Offset,
        batches: Bytes,
    ) -> Result<Offset, Error> {
        let filled = self.change(|connection, timeout_ms| {
            let request = v1::FillRequest {
                topic: topic.name.clone(),
                topic_id: topic.id.0,
                partition,
                offset: offset.0,
                batches: batches.clone(),
                timeout_ms,
            };
            async move { connection.restore().fill(request).await }
        });
        Ok(Offset(filled.await?.into_inner().end))
    }

    /// Ends a topic's restore, for good.
    pub async fn finish_restore(&self, topic: &Topic) -> Result<Topic, Error> {
        let finished = self.change(|connection, timeout_ms| {
            let (topic, topic_id) = (topic.name.clone(), topic.id.0);
            let request = v1::FinishRestoreRequest { topic, topic_id, timeout_ms };
            async move { connection.restore().finish(request).await }
        });
        Ok(Topic::from_wire(finished.await?.into_inner()))
    }
}
