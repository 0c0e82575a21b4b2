//! A topic that takes records at their old offsets, for `asof restore` and `asof import`. These
//! calls speak of stored batches, and are not part of the public API.
//!
//! Invariant: every change here is safe to repeat, and none touches a topic that has been live.

use asof_proto::{Offset, v1};
use bytes::Bytes;

use crate::{Client, Error, NewTopic, Topic};

impl Client {
    /// Creates a topic that takes [`Self::fill`] and no other write. Its settings, and whether
    /// it is an audit `trail`, take effect at [`Self::finish_restore`].
    ///
    /// If it exists and came from the same `backup`, returns it as it is.
    #[doc(hidden)]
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
            async move { connection.restore().begin_restore(request).await }
        });
        Ok(Topic::from_wire(begun.await?.into_inner()))
    }

    /// Adds `batches`, which lie end to end, if the partition ends at `offset`. With none, has a
    /// partition that is still new start at `offset`. Either way, returns where it now ends.
    #[doc(hidden)]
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
    #[doc(hidden)]
    pub async fn finish_restore(&self, topic: &Topic) -> Result<Topic, Error> {
        let finished = self.change(|connection, timeout_ms| {
            let (topic, topic_id) = (topic.name.clone(), topic.id.0);
            let request = v1::FinishRestoreRequest { topic, topic_id, timeout_ms };
            async move { connection.restore().finish_restore(request).await }
        });
        Ok(Topic::from_wire(finished.await?.into_inner()))
    }
}
