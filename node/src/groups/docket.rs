//! The decisions that a shard has committed and not yet put away. Replicated state; no I/O.
//!
//! A decision arrives with its outputs, in one parcel for each partition. The relay delivers the
//! parcels, each partition's in order and apart from the others', and their offsets are noted here.
//! Once it and all before it are complete, the decision itself goes to the *archive*, a partition
//! that holds one record for each number, and only then is it dropped.
//!
//! Invariant: whatever is still owed is in this state, so a fold loses nothing.

use std::collections::{BTreeMap, VecDeque};

use asof_proto::{GroupId, TopicId, v1::Decision};
use prost::Message;

use crate::{
    relay::{Debt, Progress},
    wire::{
        Anchor, DocketRecord, Filing, Landing, Parcel, Receipt, Recollection, Revision, Standing,
        Tally, docket_change::Kind,
    },
};

/// What a decision or a parcel is charged besides its encoding.
const ITEM_BYTES: usize = 128;
/// One answer, or one delivery, takes no more decisions or parcels once it is this large.
const PAGE_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
struct Queue {
    /// Never empty, and in order of position.
    parcels: VecDeque<Parcel>,
    bytes: usize,
    records: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Docket {
    /// Its topic is 0 before the first decision.
    archive: GroupId,
    /// How many decisions are in the archive. `pending` are those that follow.
    archived: u64,
    pending: VecDeque<Decision>,
    queues: BTreeMap<GroupId, Queue>,
    next_position: u64,
    /// The earliest revision of each topic under which an output may have been admitted.
    fences: BTreeMap<u64, u64>,
    /// Empty, unless a forced recovery has cost the shard or the archive some of its log.
    anchors: Vec<Anchor>,
    bytes: usize,
}

impl Parcel {
    fn target(&self) -> GroupId {
        GroupId { topic: TopicId(self.topic), partition: self.partition }
    }

    pub(super) fn end_position(&self) -> u64 {
        self.position + u64::from(self.count)
    }

    fn weight(&self) -> usize {
        ITEM_BYTES + self.encoded_len()
    }
}

fn weight(decision: &Decision) -> usize {
    ITEM_BYTES + decision.encoded_len()
}

/// The first items, up to a page of them.
fn page<'a, T: Message + Clone + 'a>(items: impl Iterator<Item = &'a T>) -> Vec<T> {
    let mut bytes = 0;
    let fits = |item: &&T| {
        let before = bytes;
        bytes += item.encoded_len();
        before < PAGE_BYTES
    };
    items.take_while(fits).cloned().collect()
}

impl Docket {
    pub(super) fn apply(&mut self, change: Kind) {
        match change {
            Kind::File(filing) => {
                let Filing { decision, parcels, archive } = *filing;
                let decision = decision.unwrap_or_default();
                let partition = decision.id.unwrap_or_default().shard;
                self.archive = GroupId { topic: TopicId(archive), partition };
                self.add_decision(decision);
                parcels.into_iter().for_each(|parcel| self.add_parcel(parcel));
            }
            Kind::Land(Landing { topic, receipt, .. }) if topic == self.archive() => {
                self.put_away(&receipt.unwrap_or_default());
            }
            Kind::Land(Landing { topic, partition, receipt }) => {
                let target = GroupId { topic: TopicId(topic), partition };
                self.land(target, &receipt.unwrap_or_default());
            }
            Kind::Fence(Revision { topic, revision }) => {
                let fence = self.fences.entry(topic).or_default();
                *fence = revision.max(*fence);
            }
        }
    }

    fn add_decision(&mut self, decision: Decision) {
        self.bytes += weight(&decision);
        self.pending.push_back(decision);
    }

    fn add_parcel(&mut self, parcel: Parcel) {
        self.next_position = self.next_position.max(parcel.end_position());
        self.bytes += parcel.weight();
        let queue = self.queues.entry(parcel.target()).or_default();
        queue.bytes += parcel.weight();
        queue.records += u64::from(parcel.count);
        queue.parcels.push_back(parcel);
    }

    /// Drops the parcels that `receipt` shows to be delivered, and notes where they went.
    fn land(&mut self, target: GroupId, receipt: &Receipt) {
        let Some(queue) = self.queues.get_mut(&target) else { return };
        // Any other receipt is from a history that a forced recovery has lost.
        let is_next = queue.parcels.front().is_some_and(|next| next.position == receipt.first);
        let mut offset = is_next.then_some(receipt.offset);
        while let Some(parcel) = queue.parcels.pop_front_if(|it| it.end_position() <= receipt.end) {
            queue.bytes -= parcel.weight();
            queue.records -= u64::from(parcel.count);
            self.bytes -= parcel.weight();
            let index = parcel.number.checked_sub(self.archived);
            if let Some(decision) = index.and_then(|index| self.pending.get_mut(index as usize)) {
                self.bytes -= weight(decision);
                if let Some(placed) = decision.outputs.get_mut(parcel.place as usize) {
                    placed.offset = offset;
                }
                self.bytes += weight(decision);
            }
            offset = offset.map(|offset| offset + u64::from(parcel.count));
        }
        if queue.parcels.is_empty() {
            self.queues.remove(&target);
        }
    }

    /// Drops the decisions that `receipt` shows to be in the archive.
    fn put_away(&mut self, receipt: &Receipt) {
        if receipt.end <= self.archived {
            return;
        }
        if receipt.offset != self.offset_of(receipt.first) {
            self.anchors.push(Anchor { number: receipt.first, offset: receipt.offset });
        }
        let count = (receipt.end - self.archived).min(self.pending.len() as u64) as usize;
        self.bytes -= self.pending.drain(..count).map(|gone| weight(&gone)).sum::<usize>();
        self.archived = receipt.end;
    }

    fn offset_of(&self, number: u64) -> u64 {
        let anchor = self.anchors.iter().rfind(|anchor| anchor.number <= number);
        anchor.map_or(number, |anchor| anchor.offset + (number - anchor.number))
    }

    /// A topic is deleted only once nothing is owed to it. So there are parcels for it only if a
    /// coordinator that had yet to hear of the deletion took them.
    pub(super) fn forget_topic(&mut self, topic: TopicId) {
        self.fences.remove(&topic.0);
        let gone = self.queues.extract_if(partitions_of(topic.0), |_, _| true);
        self.bytes -= gone.map(|(_, queue)| queue.bytes).sum::<usize>();
    }

    /// The topics that it keeps something for.
    pub(super) fn topics(&self) -> impl Iterator<Item = TopicId> {
        let fenced = self.fences.keys().copied().map(TopicId);
        fenced.chain(self.queues.keys().map(|target| target.topic))
    }

    /// How many decisions there have been, which is the next one's number.
    pub(super) fn count(&self) -> u64 {
        self.archived + self.pending.len() as u64
    }

    pub(super) fn archive(&self) -> u64 {
        self.archive.topic.0
    }

    pub(super) fn next_position(&self) -> u64 {
        self.next_position
    }

    pub(super) fn fence(&self, topic: u64) -> u64 {
        self.fences.get(&topic).copied().unwrap_or(0)
    }

    /// No less than its size when it is saved, fences apart.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn bytes_owed_to(&self, topic: u64) -> usize {
        self.queues_of(topic).map(|queue| queue.bytes).sum()
    }

    fn queues_of(&self, topic: u64) -> impl Iterator<Item = &Queue> {
        self.queues.range(partitions_of(topic)).map(|(_, queue)| queue)
    }

    /// The outputs that are on their way to `topic`, and the audit trails that they will reach.
    pub(super) fn standing(&self, topic: u64) -> Standing {
        let parcels = self.queues_of(topic).flat_map(|queue| &queue.parcels);
        let mut creditors: Vec<_> =
            parcels.filter_map(|it| Some(it.mirror.as_ref()?.topic)).collect();
        creditors.sort_unstable();
        creditors.dedup();
        let awaited = self.queues_of(topic).map(|queue| queue.records).sum();
        Standing { awaited, creditors, ..Standing::default() }
    }

    /// How far the outputs for `topics`, or if there are none for any topic, have been delivered.
    pub(super) fn tally(&self, topics: &[u64]) -> Tally {
        let is_wanted = |to: &GroupId| topics.is_empty() || topics.contains(&to.topic.0);
        let queues = self.queues.iter().filter(|(target, _)| is_wanted(target));
        let oldest = queues.filter_map(|(_, queue)| Some(queue.parcels.front()?.number)).min();
        Tally { count: self.count(), delivered_before: oldest.unwrap_or(self.count()) }
    }

    /// The decisions from `number` on, or where to find them.
    pub(super) fn recall(&self, number: u64) -> Recollection {
        let count = self.count();
        if let Some(index) = number.checked_sub(self.archived) {
            let pending = page(self.pending.iter().skip(index as usize));
            return Recollection { count, pending, ..Recollection::default() };
        }
        let next_anchor = self.anchors.iter().map(|it| it.number).find(|&next| next > number);
        let archived = next_anchor.unwrap_or(self.archived) - number;
        let (archive, offset) = (self.archive(), self.offset_of(number));
        Recollection { count, archive, offset, archived, pending: Vec::new() }
    }

    /// What is owed to each partition, the shard's own in the archive among them.
    pub(super) fn debts(&self) -> BTreeMap<GroupId, Debt> {
        let debt = |first, end, count| Debt {
            from: Progress { position: first, count: 0 },
            to: Progress { position: end, count },
        };
        let owed = |(target, queue): (&GroupId, &Queue)| {
            let (first, last) = queue.parcels.front().zip(queue.parcels.back())?;
            Some((*target, debt(first.position, last.end_position(), queue.records)))
        };
        let mut debts: BTreeMap<_, _> = self.queues.iter().filter_map(owed).collect();
        let complete = self.tally(&[]).delivered_before;
        if complete > self.archived {
            debts.insert(self.archive, debt(self.archived, complete, complete - self.archived));
        }
        debts
    }

    /// The next parcels for `target` that can share a batch.
    pub(super) fn next_parcels(&self, target: GroupId) -> Vec<Parcel> {
        let Some(Queue { parcels, .. }) = self.queues.get(&target) else { return Vec::new() };
        let mirror = parcels.front().map(|first| &first.mirror);
        page(parcels.iter().take_while(|parcel| Some(&parcel.mirror) == mirror))
    }

    /// The next decisions for the archive.
    pub(super) fn next_complete(&self) -> Vec<Decision> {
        let complete = self.tally(&[]).delivered_before.saturating_sub(self.archived);
        page(self.pending.iter().take(complete as usize))
    }

    /// `None` if no decision or fence has ever been here.
    pub(super) fn save(&self) -> Option<DocketRecord> {
        let fence = |(&topic, &revision)| Revision { topic, revision };
        (*self != Self::default()).then(|| DocketRecord {
            archive: self.archive(),
            shard: self.archive.partition,
            archived: self.archived,
            pending: self.pending.iter().cloned().collect(),
            parcels: self.queues.values().flat_map(|queue| &queue.parcels).cloned().collect(),
            next_position: self.next_position,
            fences: self.fences.iter().map(fence).collect(),
            anchors: self.anchors.clone(),
        })
    }

    pub(super) fn restore(saved: DocketRecord) -> Self {
        let archive = GroupId { topic: TopicId(saved.archive), partition: saved.shard };
        let DocketRecord { archived, pending, parcels, next_position, fences, anchors, .. } = saved;
        let fences = fences.into_iter().map(|fence| (fence.topic, fence.revision)).collect();
        let mut docket =
            Self { archive, archived, next_position, fences, anchors, ..Self::default() };
        pending.into_iter().for_each(|decision| docket.add_decision(decision));
        parcels.into_iter().for_each(|parcel| docket.add_parcel(parcel));
        docket
    }
}

fn partitions_of(topic: u64) -> std::ops::RangeInclusive<GroupId> {
    let at = |partition| GroupId { topic: TopicId(topic), partition };
    at(0)..=at(u32::MAX)
}
