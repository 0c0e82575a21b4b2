//! A shard's replicated share of transactions: the transactional ids that it coordinates, and
//! the pointers of its groups that open transactions would move.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::{GroupId, TopicId, v1::Pointer};

use crate::{
    groups::{
        ledger::{Key, key},
        limits::ITEM_BYTES,
    },
    partition::Endings,
    wire::{
        Participant, PendingPointers, PointerRecord, ShardTransactions, TransactionMarker,
        TransactionRecord, TransactionState, transaction_change::Kind,
    },
};

/// What an id is charged besides its text, and what a participant is. More than they take stored.
pub(super) const RECORD_BYTES: usize = 160;
pub(super) const PARTICIPANT_BYTES: usize = 20;

impl From<GroupId> for Participant {
    fn from(GroupId { topic, partition }: GroupId) -> Self {
        Self { topic: topic.0, partition }
    }
}

impl From<Participant> for GroupId {
    fn from(Participant { topic, partition }: Participant) -> Self {
        Self { topic: TopicId(topic), partition }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Entry {
    /// Without its participants.
    pub record: TransactionRecord,
    pub participants: BTreeSet<GroupId>,
}

impl Entry {
    pub(super) fn whole(&self) -> TransactionRecord {
        let participants = self.participants.iter().map(|&group| group.into()).collect();
        TransactionRecord { participants, ..self.record.clone() }
    }

    fn weight(&self) -> usize {
        RECORD_BYTES + self.record.id.len() + PARTICIPANT_BYTES * self.participants.len()
    }
}

/// Some of one transaction's pointers.
#[derive(Clone, Debug, PartialEq)]
struct Pending {
    producer: i64,
    serial: u64,
    pointers: BTreeMap<Key, Pointer>,
}

pub(super) fn pending_weight(group: &str, pointer: &Pointer) -> usize {
    2 * ITEM_BYTES + group.len() + pointer.metadata.len()
}

fn stored(pointer: Pointer) -> PointerRecord {
    PointerRecord {
        topic: pointer.topic_id,
        partition: pointer.partition,
        offset: pointer.offset(),
        leader_epoch: pointer.leader_epoch,
        time_ms: pointer.commit_time,
        metadata: pointer.metadata,
        decided: None,
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::groups) struct Transactions {
    pub(super) ids: BTreeMap<String, Entry>,
    pub(super) id_bytes: usize,
    /// Each group's, in the order they were sent. As in Kafka, of two commits of one pointer the
    /// one that was sent later stands, whichever transaction ends first.
    pending: BTreeMap<String, Vec<Pending>>,
    pub(super) pending_bytes: usize,
    pub endings: Endings,
}

impl Transactions {
    /// Gives the pointers that now move, by group.
    pub(in crate::groups) fn apply(&mut self, change: Kind) -> Vec<(String, Vec<PointerRecord>)> {
        match change {
            Kind::Put(record) => self.put(record),
            Kind::Forget(id) => self.id_bytes -= self.ids.remove(&id).map_or(0, |it| it.weight()),
            Kind::Pending(pending) => self.hold(pending),
            Kind::Marker(marker) => return self.end(marker),
        }
        Vec::new()
    }

    fn put(&mut self, mut record: TransactionRecord) {
        let old = self.ids.remove(&record.id);
        self.id_bytes -= old.as_ref().map_or(0, Entry::weight);
        let is_open = record.state() == TransactionState::Ongoing || record.marker.is_some();
        let mut participants = old.filter(|_| is_open).unwrap_or_default().participants;
        participants
            .extend(std::mem::take(&mut record.participants).into_iter().map(GroupId::from));
        let entry = Entry { record, participants };
        self.id_bytes += entry.weight();
        self.ids.insert(entry.record.id.clone(), entry);
    }

    fn hold(&mut self, PendingPointers { group, producer, serial, pointers }: PendingPointers) {
        let pointers: BTreeMap<_, _> = pointers.into_iter().map(|it| (key(&it), it)).collect();
        self.drop_pending(&group, |it, key| it.producer == producer && pointers.contains_key(key));
        self.pending_bytes += pointers.values().map(|it| pending_weight(&group, it)).sum::<usize>();
        self.pending.entry(group).or_default().push(Pending { producer, serial, pointers });
    }

    /// The groups in which a producer has pointers pending.
    pub(super) fn groups_of(&self, producer: i64) -> Vec<String> {
        let has_some = |all: &[Pending]| all.iter().any(|it| it.producer == producer);
        self.pending.iter().filter(|(_, all)| has_some(all)).map(|(name, _)| name.clone()).collect()
    }

    fn end(&mut self, marker: TransactionMarker) -> Vec<(String, Vec<PointerRecord>)> {
        let TransactionMarker { producer, serial, is_commit, .. } = marker;
        self.endings.add(producer, serial);
        let mut moves = Vec::new();
        for group in self.groups_of(producer) {
            let (mut moved, mut kept) = (BTreeMap::new(), Vec::new());
            // Newest first, so that what moves is known by the time an older one is met.
            for mut pending in self.pending.remove(&group).into_iter().flatten().rev() {
                let is_ended = pending.producer == producer && pending.serial <= serial;
                let is_gone = |key: &Key, _: &mut Pointer| is_ended || moved.contains_key(key);
                let gone: Vec<_> = pending.pointers.extract_if(.., is_gone).collect();
                self.pending_bytes -=
                    gone.iter().map(|(_, it)| pending_weight(&group, it)).sum::<usize>();
                if is_ended && is_commit && pending.serial == serial {
                    moved.extend(gone);
                }
                kept.extend(Some(pending).filter(|it| !it.pointers.is_empty()));
            }
            if !kept.is_empty() {
                self.pending.insert(group.clone(), kept.into_iter().rev().collect());
            }
            if !moved.is_empty() {
                moves.push((group, moved.into_values().map(stored).collect()));
            }
        }
        moves
    }

    /// Drops what is pending for pointers that have just been set or deleted outright.
    pub(in crate::groups) fn overrule(&mut self, group: &str, records: &[PointerRecord]) {
        if self.pending.contains_key(group) {
            let keys: BTreeSet<_> = records.iter().map(PointerRecord::key).collect();
            self.drop_pending(group, |_, key| keys.contains(key));
        }
    }

    pub(in crate::groups) fn forget_group(&mut self, group: &str) {
        self.drop_pending(group, |_, _| true);
    }

    fn drop_pending(&mut self, group: &str, is_dropped: impl Fn(&Pending, &Key) -> bool) {
        let Some(all) = self.pending.get_mut(group) else { return };
        for pending in all.iter_mut() {
            let keys = pending.pointers.keys().filter(|key| is_dropped(pending, key));
            for key in keys.copied().collect::<Vec<_>>() {
                let gone = pending.pointers.remove(&key);
                self.pending_bytes -= gone.map_or(0, |it| pending_weight(group, &it));
            }
        }
        all.retain(|pending| !pending.pointers.is_empty());
        if all.is_empty() {
            self.pending.remove(group);
        }
    }

    /// The group's pointers that an open transaction would move.
    pub(super) fn pending_keys(&self, group: &str) -> BTreeSet<Key> {
        let all = self.pending.get(group).into_iter().flatten();
        all.flat_map(|pending| pending.pointers.keys().copied()).collect()
    }

    /// No less than its size when it is saved, but for the endings, which are few.
    pub(in crate::groups) fn weight(&self) -> usize {
        self.id_bytes + self.pending_bytes
    }

    pub(in crate::groups) fn save(&self) -> ShardTransactions {
        let pending = self.pending.iter().flat_map(|(group, all)| {
            all.iter().map(|Pending { producer, serial, pointers }| PendingPointers {
                group: group.clone(),
                producer: *producer,
                serial: *serial,
                pointers: pointers.values().cloned().collect(),
            })
        });
        ShardTransactions {
            records: self.ids.values().map(Entry::whole).collect(),
            pending: pending.collect(),
            endings: Some(self.endings.save()),
        }
    }

    pub(in crate::groups) fn restore(saved: ShardTransactions) -> Self {
        let endings = Endings::restore(saved.endings.unwrap_or_default());
        let mut transactions = Self { endings, ..Self::default() };
        saved.records.into_iter().for_each(|record| transactions.put(record));
        saved.pending.into_iter().for_each(|pending| transactions.hold(pending));
        transactions
    }
}
