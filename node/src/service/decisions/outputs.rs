//! Sorting a decision's outputs by partition, and having their topics admit them.
//!
//! Invariant: outputs meet the rules that a producer's batch does, under a revision of their topic
//! that the coordinator can be told to refuse. Nothing is checked again on delivery.

use std::collections::BTreeMap;

use asof_proto::{
    DECISION_HEADER, GroupId,
    batch::partition_for_key,
    v1::{self, Placed, Reason, Refusal, append_request::Payload},
};
use asof_raft::Bug;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;

use super::CONCURRENT_CHECKS;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{Deadline, invalid, misunderstood},
    groups::limits::MAX_OUTPUT_BYTES,
    partition::Write,
    service::route::Target,
    wire::{Parcel, Revision, TopicRecord, audit_change, note},
};

const MAX_PARTITIONS: usize = 1024;
/// What an output is charged for the header that names its decision, and for its framing.
const RECORD_BYTES: usize = 64;

/// The outputs for one partition.
struct Pile {
    target: Target,
    is_dead_letter: bool,
    records: Vec<v1::Record>,
}

pub(super) struct Sorter<'a> {
    node: &'a Node,
    caller: &'a Caller,
    deadline: Deadline,
    input_partition: u32,
    topics: BTreeMap<String, TopicRecord>,
    /// In the order in which they were first named.
    piles: Vec<Pile>,
    places: BTreeMap<(GroupId, bool), usize>,
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Admitted {
    pub outputs: Vec<Placed>,
    pub parcels: Vec<Parcel>,
    /// For each topic, the earliest that admitted any.
    pub revisions: Vec<Revision>,
}

impl<'a> Sorter<'a> {
    pub(super) fn new(
        node: &'a Node,
        caller: &'a Caller,
        input_partition: u32,
        deadline: Deadline,
    ) -> Self {
        let (topics, piles, places) = <_>::default();
        Self { node, caller, deadline, input_partition, topics, piles, places, bytes: 0 }
    }

    pub(super) async fn add(
        &mut self,
        output: v1::Output,
        is_dead_letter: bool,
    ) -> Result<(), Refusal> {
        let mut record = output.record.ok_or_else(|| invalid("an output has no record"))?;
        record.headers.retain(|header| header.key != DECISION_HEADER);
        self.bytes += RECORD_BYTES + record.encoded_len();
        if self.bytes > MAX_OUTPUT_BYTES {
            let message = format!(
                "a decision's outputs have at most {} MiB, counting {RECORD_BYTES} bytes more for \
                 each; take smaller windows",
                MAX_OUTPUT_BYTES >> 20
            );
            return Err(Refusal::new(Reason::TooLarge, message));
        }
        if !self.topics.contains_key(&output.topic) {
            let topic =
                Box::pin(self.node.enlist_target(self.caller, &output.topic, self.deadline));
            self.topics.insert(output.topic.clone(), topic.await?);
        }
        let topic = &self.topics[&output.topic];
        let partition = output.partition.unwrap_or_else(|| match &record.key {
            Some(key) => partition_for_key(key, topic.partitions),
            None => self.input_partition % topic.partitions.max(1),
        });
        let next = self.piles.len();
        let place = *self.places.entry((topic.group(partition), is_dead_letter)).or_insert(next);
        if place == MAX_PARTITIONS {
            let message = format!("a decision has outputs for at most {MAX_PARTITIONS} partitions");
            return Err(Refusal::new(Reason::TooLarge, message));
        } else if place == next {
            let target = Target::new(topic, partition)?;
            self.piles.push(Pile { target, is_dead_letter, records: Vec::new() });
        }
        self.piles[place].records.push(record);
        if Bug::ReorderOutputs.is_planted(self.node.host.env()) {
            self.piles[place].records.reverse();
        }
        Ok(())
    }

    pub(super) async fn admit(self) -> Result<Admitted, Refusal> {
        let Self { node, caller, deadline, topics, piles, .. } = self;
        let topics = &topics;
        let admit = |pile: Pile| async move {
            let name = pile.target.to_string();
            let admitted = node.admit_pile(caller, &topics[&pile.target.topic], pile, deadline);
            admitted.await.map_err(|why| Refusal {
                message: format!("the outputs for {name}: {}", why.message),
                ..why
            })
        };
        let piles = stream::iter(piles).map(admit).buffered(CONCURRENT_CHECKS);
        let piles: Vec<_> = piles.boxed().try_collect().await?;

        let (mut admitted, mut earliest) = (Admitted::default(), BTreeMap::new());
        for (place, (placed, parcel, revision)) in (0..).zip(piles) {
            let known = earliest.entry(placed.topic_id).or_insert(revision);
            *known = revision.min(*known);
            admitted.outputs.push(placed);
            admitted.parcels.push(Parcel { place, ..parcel });
        }
        let revision = |(topic, revision)| Revision { topic, revision };
        admitted.revisions = earliest.into_iter().map(revision).collect();
        Ok(admitted)
    }
}

impl Node {
    /// The topic called `name`, marked so that deleting it or changing its rules involves the
    /// coordinators.
    async fn enlist_target(
        &self,
        caller: &Caller,
        name: &str,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        self.authorize(caller, Operation::Write, Resource::Topic(name))?;
        let topic = self.find_topic(name, 0, deadline).await?;
        let topic = self.ready_for(&topic, false, deadline).await?.unwrap_or(topic);
        if topic.takes_decisions {
            return Ok(topic);
        }
        // Of the decisions that arrive together, one does the work.
        let _turn = deadline.within(self.binding.lock()).await;
        let topic = self.find_topic(name, topic.id, deadline).await?;
        match topic.takes_decisions {
            true => Ok(topic),
            false => self.change_audit(&topic, audit_change::Kind::Enlist(true), deadline).await,
        }
    }

    async fn admit_pile(
        &self,
        caller: &Caller,
        topic: &TopicRecord,
        Pile { target, is_dead_letter, records }: Pile,
        deadline: Deadline,
    ) -> Result<(Placed, Parcel, u64), Refusal> {
        let partition = target.group.partition;
        let payload = Some(Payload::Records(v1::Records { records, producer: None }));
        let prepared = self.prepare(caller, topic, partition, payload, false, deadline).await?;
        let Write::Batch { batch, revision, note, condition, .. } = prepared.into_write(0) else {
            return Err(misunderstood());
        };
        if condition.is_some() {
            return Err(invalid("a decision's output cannot have a condition in its headers"));
        } else if topic.takes_claims || revision > topic.revision {
            Box::pin(self.check_unclaimed(&target, deadline)).await?;
        }
        let mirror = match note.map(|note| *note) {
            Some(note::Kind::Intent(intent)) => Some(intent),
            _ => None,
        };
        let count = batch.count();
        let placed = Placed {
            topic: target.topic,
            topic_id: topic.id,
            partition,
            count,
            offset: None,
            dead_letter: is_dead_letter,
        };
        let batch = batch.into_bytes();
        let parcel = Parcel { topic: topic.id, partition, batch, count, mirror, ..<_>::default() };
        Ok((placed, parcel, revision))
    }
}
