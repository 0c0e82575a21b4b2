//! Where partitions start and end. Invariant: an end is called exact only after a quorum check.

use std::collections::BTreeMap;

use asof_proto::{NodeId, Offset, v1};
use parking_lot::Mutex;
use tonic::Status;

use crate::{Client, Error, Reason};

/// Where a partition starts and ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PartitionOffsets {
    /// The partition.
    pub partition: u32,
    /// The first record's offset.
    pub start: Offset,
    /// The offset that the next record gets. Exact, unless the partition is
    /// frozen: then it is the last end known to be committed.
    pub end: Offset,
    /// The leader, confirmed by a quorum. `None` if the partition is frozen.
    pub leader: Option<NodeId>,
    /// How many committed records are not yet known to be in their audit trail. `None` if the
    /// partition is frozen.
    pub audit_lag: Option<u64>,
    /// None of those is before this offset. `None` if the partition is frozen.
    pub audited_before: Option<Offset>,
    /// The current [claim](crate::Client::claim). `None` if there is none, or the partition is frozen.
    pub claim: Option<u64>,
}

impl PartitionOffsets {
    /// Whether no node that answered has a leader with a quorum.
    pub fn is_frozen(&self) -> bool {
        self.leader.is_none()
    }

    fn from_wire(offsets: v1::PartitionOffsets) -> Self {
        Self {
            partition: offsets.partition,
            start: Offset(offsets.start),
            end: Offset(offsets.end),
            leader: offsets.leader.map(NodeId),
            audit_lag: offsets.audit_lag,
            audited_before: offsets.audited_before.map(Offset),
            claim: offsets.claim,
        }
    }
}

impl Client {
    /// Where each partition starts and ends, in order, after a quorum check.
    ///
    /// A partition that one node calls frozen is asked of the others. It is
    /// reported as frozen if none has found a leader within two seconds.
    pub async fn offsets(&self, topic: &str) -> Result<Vec<PartitionOffsets>, Error> {
        self.offsets_of(topic, &[]).await
    }

    /// Like [`Self::offsets`], for one partition.
    pub async fn partition_offsets(
        &self,
        topic: &str,
        partition: u32,
    ) -> Result<PartitionOffsets, Error> {
        let offsets = self.offsets_of(topic, &[partition]).await?.pop();
        offsets.ok_or_else(|| Error::Unreachable("the answer left the partition out".into()))
    }

    async fn offsets_of(&self, topic: &str, of: &[u32]) -> Result<Vec<PartitionOffsets>, Error> {
        if self.has_nodes_to_learn() {
            self.describe_topic(topic).await?;
        }
        let best = Mutex::new(BTreeMap::<u32, PartitionOffsets>::new());
        let still_frozen = || -> Vec<u32> {
            best.lock().values().filter(|it| it.is_frozen()).map(|it| it.partition).collect()
        };
        let asked = self.ask(self.plan().prompt(), |connection, timeout_ms| {
            let partitions = Some(still_frozen()).filter(|frozen| !frozen.is_empty());
            let partitions = partitions.unwrap_or_else(|| of.to_vec());
            let request = v1::OffsetsRequest { topic: topic.into(), partitions, timeout_ms };
            let (best, still_frozen) = (&best, &still_frozen);
            async move {
                let answer = connection.log().offsets(request).await?.into_inner();
                for new in answer.partitions.into_iter().map(PartitionOffsets::from_wire) {
                    let mut best = best.lock();
                    let old = best.entry(new.partition).or_insert(new);
                    if (!new.is_frozen(), new.end) > (!old.is_frozen(), old.end) {
                        *old = new;
                    }
                }
                if still_frozen().is_empty() {
                    return Ok(());
                }
                Err(Status::from(v1::Refusal::new(v1::Reason::Frozen, "a partition is frozen")))
            }
        });
        match asked.await {
            Err(error) if error.reason() != Some(Reason::Frozen) || best.lock().is_empty() => {
                Err(error)
            }
            _ => Ok(best.into_inner().into_values().collect()),
        }
    }
}
