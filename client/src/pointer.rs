//! Reading and moving a group's pointers from outside it.
//!
//! Invariant: only a seek moves a pointer back.

use asof_proto::{
    Offset, TopicId,
    v1::{self, seek_request::To},
};

use crate::{Client, Error, Start, Topic, connection::Connection, objection::sustain};

/// Well below what one request may hold, with the longest notes.
const POINTERS_PER_REQUEST: usize = 100;

/// A group's position in one partition.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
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

impl Pointer {
    /// A position in this topic, and never in a later one of the same name.
    pub fn new(topic: &Topic, partition: u32, offset: Offset) -> Self {
        let (topic, topic_id) = (topic.name.clone(), topic.id);
        Self { topic, topic_id, partition, offset, metadata: String::new() }
    }

    /// Sets the note, of at most 4096 bytes.
    #[must_use]
    pub fn metadata(self, metadata: impl Into<String>) -> Self {
        Self { metadata: metadata.into(), ..self }
    }
}

impl Client {
    /// Every pointer of a group. A group that does not exist has none.
    pub async fn group_pointers(&self, group: &str) -> Result<Vec<Pointer>, Error> {
        let fetched = self.ask(self.plan(), |connection, timeout_ms| {
            let (group, partitions) = (group.into(), Vec::new());
            let request = v1::FetchPointersRequest { group, partitions, all: true, timeout_ms };
            async move { connection.groups().fetch_pointers(request).await }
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

    /// Moves a group's pointers in the given partitions of `topic`, or in all if none is given,
    /// and returns each partition with its new pointer. Either all move or none does.
    ///
    /// This is the only way to move a pointer back. The group must have no members, and is
    /// created if it does not exist. An offset outside a partition's log is refused.
    pub async fn seek_group(
        &self,
        group: &str,
        topic: &str,
        partitions: &[u32],
        to: Start,
    ) -> Result<Vec<(u32, Offset)>, Error> {
        let to = Some(match to {
            Start::Earliest => To::Earliest(true),
            Start::Latest => To::Latest(true),
            Start::Offset(offset) => To::Offset(offset.0),
            Start::Time(timestamp_ms) => To::Timestamp(timestamp_ms),
        });
        let attempt = |connection: Connection, timeout_ms| {
            let (group, topic, partitions) = (group.into(), topic.into(), partitions.to_vec());
            let request = v1::SeekRequest { group, topic, partitions, to, timeout_ms };
            async move { connection.groups().seek(request).await }
        };
        let moved = self.change_group(attempt, |response| response.objection.clone()).await?;
        Ok(moved.pointers.iter().map(|it| (it.partition, Offset(it.offset()))).collect())
    }
}
