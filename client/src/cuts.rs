//! Cuts: named positions across topics. Invariant: every request here is safe to send twice.

use std::{collections::BTreeMap, ops::Range};

use asof_proto::v1;

use crate::{Client, Error, Offset};

/// A position across topics, which [`ReaderBuilder::as_of`](crate::ReaderBuilder::as_of) reads.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Cut {
    /// Its name.
    pub name: String,
    /// When it was made, in milliseconds since the Unix epoch.
    pub timestamp: i64,
    /// For each topic, the offsets that it holds of partition 0, 1 and so on.
    pub topics: BTreeMap<String, Vec<Range<Offset>>>,
}

impl Cut {
    fn from_wire(cut: v1::Cut) -> Self {
        let range = |held: &v1::CutRange| Offset(held.start)..Offset(held.end);
        let topic = |it: v1::CutTopic| (it.name, it.partitions.iter().map(range).collect());
        let topics = cut.topics.into_iter().map(topic).collect();
        Self { name: cut.name, timestamp: cut.timestamp, topics }
    }
}

impl Client {
    /// Fixes a position in every partition of `topics`. It holds everything committed before this
    /// call, and never an output without its inputs from those topics. Until it is deleted, they
    /// lose no record to retention, trims, compaction or deletion.
    pub async fn create_cut(
        &self,
        name: &str,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Cut, Error> {
        let request = v1::CreateCutRequest {
            name: name.into(),
            topics: topics.into_iter().map(Into::into).collect(),
            request_id: rand::random_range(1..=u64::MAX),
            timeout_ms: 0,
        };
        let created = self.change(|connection, timeout_ms| {
            let request = v1::CreateCutRequest { timeout_ms, ..request.clone() };
            async move { connection.cuts().create_cut(request).await }
        });
        Ok(Cut::from_wire(created.await?.into_inner()))
    }

    /// The cuts all of whose topics the user may describe, in order of name.
    pub async fn list_cuts(&self) -> Result<Vec<Cut>, Error> {
        let listed = self.ask(self.plan().prompt(), |connection, timeout_ms| async move {
            connection.cuts().list_cuts(v1::ListCutsRequest { timeout_ms }).await
        });
        Ok(listed.await?.0.into_inner().cuts.into_iter().map(Cut::from_wire).collect())
    }

    /// One cut. Works without a quorum.
    pub async fn describe_cut(&self, name: &str) -> Result<Cut, Error> {
        self.wire_cut(name).await.map(Cut::from_wire)
    }

    /// Deletes a cut, which frees its topics. A retry never deletes a newer cut of the same name.
    pub async fn delete_cut(&self, name: &str) -> Result<(), Error> {
        let id = self.wire_cut(name).await?.id;
        let deleted = self.change(|connection, timeout_ms| {
            let request = v1::DeleteCutRequest { name: name.into(), id, timeout_ms };
            async move { connection.cuts().delete_cut(request).await }
        });
        deleted.await.map(drop)
    }

    async fn wire_cut(&self, name: &str) -> Result<v1::Cut, Error> {
        let described = self.ask(self.plan().prompt(), |connection, timeout_ms| {
            let request = v1::DescribeCutRequest { name: name.into(), timeout_ms };
            async move { connection.cuts().describe_cut(request).await }
        });
        Ok(described.await?.0.into_inner())
    }
}
