//! A shard's replicated state: each group's latest roster, and its pointers.
//!
//! Invariant: applying a change decides nothing and cannot fail. The leader has checked it.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
};

use asof_log::LogIndex;
use asof_proto::{
    TopicId,
    v1::{GroupState, Pointer},
};
use asof_raft::{Command, Machine};
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;

use super::{docket::Docket, limits::ITEM_BYTES, outputs::Debts, transactions::Transactions};
use crate::wire::{
    GroupChange, GroupRecord, PointerRecord, Roster, ShardCheckpoint, ShardCommand,
    group_change::Kind,
};

/// What an entry weighs in the log besides its body.
const ENTRY_BYTES: u64 = 128;
/// Decisions count for this much less towards a fold, or every large one would cause one.
pub(super) const DECISION_DISCOUNT: usize = 32;

/// A topic and a partition. A topic made again under an old name has a new id, and no pointers.
pub(super) type Key = (TopicId, u32);

pub(super) fn key(pointer: &Pointer) -> Key {
    (TopicId(pointer.topic_id), pointer.partition)
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Stored {
    pub roster: Roster,
    pub pointers: BTreeMap<Key, PointerRecord>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Ledger {
    pub groups: BTreeMap<String, Stored>,
    pub pointer_bytes: usize,
    pub transactions: Transactions,
    pub docket: Docket,
}

impl PointerRecord {
    pub(super) fn key(&self) -> Key {
        (TopicId(self.topic), self.partition)
    }

    pub(super) fn weight(&self) -> usize {
        let decided = self.decided.as_ref().map_or(0, |decided| ITEM_BYTES + decided.topic.len());
        ITEM_BYTES + self.metadata.len() + decided
    }
}

impl Ledger {
    pub(super) fn apply(&mut self, group: &str, change: Kind) {
        match change {
            Kind::Roster(roster) => {
                self.groups.entry(group.to_owned()).or_default().roster = roster
            }
            Kind::Consumers(change) => {
                self.groups.entry(group.to_owned()).or_default().roster.merge(change);
            }
            Kind::Departed(member) => {
                if let Some(Stored { roster, .. }) = self.groups.get_mut(group) {
                    roster.members.retain(|record| record.id != member);
                    roster.set_state(GroupState::PreparingRebalance);
                }
            }
            Kind::Set(records) => {
                self.transactions.overrule(group, &records.pointers);
                self.set(group, records.pointers);
            }
            Kind::Transaction(change) => {
                let moves = change.kind.map(|change| self.transactions.apply(change));
                moves.into_iter().flatten().for_each(|(group, records)| self.set(&group, records));
            }
            Kind::Unset(records) => {
                self.transactions.overrule(group, &records.pointers);
                let Some(stored) = self.groups.get_mut(group) else { return };
                for record in records.pointers {
                    let old = stored.pointers.remove(&record.key());
                    self.pointer_bytes -= old.map_or(0, |old| old.weight());
                }
            }
            Kind::Delete(_) => {
                self.transactions.forget_group(group);
                let gone = self.groups.remove(group).unwrap_or_default().pointers;
                self.pointer_bytes -= gone.values().map(PointerRecord::weight).sum::<usize>();
            }
            Kind::Docket(change) => change.kind.into_iter().for_each(|it| self.docket.apply(it)),
            Kind::ForgetTopic(topic) => {
                self.docket.forget_topic(TopicId(topic));
                for stored in self.groups.values_mut() {
                    let gone =
                        stored.pointers.extract_if(partitions_of(TopicId(topic)), |_, _| true);
                    self.pointer_bytes -= gone.map(|(_, old)| old.weight()).sum::<usize>();
                }
            }
        }
    }

    fn set(&mut self, group: &str, records: Vec<PointerRecord>) {
        let stored = self.groups.entry(group.to_owned()).or_default();
        for record in records {
            self.pointer_bytes += record.weight();
            let old = stored.pointers.insert(record.key(), record);
            self.pointer_bytes -= old.map_or(0, |old| old.weight());
        }
    }

    pub(super) fn pointer(&self, group: &str, key: Key) -> Option<&PointerRecord> {
        self.groups.get(group)?.pointers.get(&key)
    }

    /// Every group's pointers into `topic`.
    pub(super) fn pointers_into(&self, topic: TopicId) -> impl Iterator<Item = &PointerRecord> {
        let groups = self.groups.values();
        groups.flat_map(move |stored| stored.pointers.range(partitions_of(topic))).map(|(_, p)| p)
    }

    /// How many groups have a pointer into `topic`.
    pub(super) fn readers_of(&self, topic: TopicId) -> usize {
        let reads =
            |pointers: &BTreeMap<Key, _>| pointers.range(partitions_of(topic)).next().is_some();
        self.groups.values().filter(|stored| reads(&stored.pointers)).count()
    }

    pub(super) fn topics(&self) -> BTreeSet<TopicId> {
        self.groups
            .values()
            .flat_map(|stored| stored.pointers.keys())
            .map(|key| key.0)
            .chain(self.docket.topics())
            .collect()
    }
}

/// A kind that is not known decodes as none, at any depth.
fn is_known(change: &Kind) -> bool {
    match change {
        Kind::Docket(change) => change.kind.is_some(),
        Kind::Transaction(change) => change.kind.is_some(),
        _ => true,
    }
}

fn partitions_of(topic: TopicId) -> std::ops::RangeInclusive<Key> {
    (topic, 0)..=(topic, u32::MAX)
}

/// The ledger as of the last applied entry.
#[derive(Default)]
pub(super) struct Committed {
    pub ledger: Ledger,
    /// The weight of the log since its last fold. It is replicated, so that a shard whose
    /// leaders come and go is still folded.
    pub unfolded_bytes: u64,
}

#[derive(Default)]
pub(super) struct ShardMachine(pub Mutex<Committed>, pub watch::Sender<Debts>);

impl ShardMachine {
    fn publish_debts(&self, state: &Committed) {
        let debts = state.ledger.docket.debts();
        self.1.send_if_modified(|known| std::mem::replace(known, debts) != *known);
    }
}

impl Machine for ShardMachine {
    fn apply(&self, _: LogIndex, command: &Command) -> io::Result<Bytes> {
        // From a slice, so that what is kept is a copy, and does not pin the whole entry.
        let ShardCommand { changes, folding } = ShardCommand::decode(&command.body()[..])?;
        let mut state = self.0.lock();
        let mut bytes = command.body().len();
        for GroupChange { group, kind } in changes {
            let kind = kind
                .filter(is_known)
                .ok_or_else(|| io::Error::other("a group change of a newer release"))?;
            if let Kind::Docket(change) = &kind {
                let size = change.encoded_len();
                bytes = bytes.saturating_sub(size - size / DECISION_DISCOUNT);
            }
            state.ledger.apply(&group, kind);
        }
        self.publish_debts(&state);
        let weight = ENTRY_BYTES + bytes as u64;
        state.unfolded_bytes = if folding { 0 } else { state.unfolded_bytes + weight };
        Ok(Bytes::new())
    }

    fn save(&self) -> io::Result<Bytes> {
        let state = self.0.lock();
        let record = |(name, stored): (&String, &Stored)| GroupRecord {
            name: name.clone(),
            roster: Some(stored.roster.clone()),
            pointers: stored.pointers.values().cloned().collect(),
        };
        let groups = state.ledger.groups.iter().map(record).collect();
        let docket = state.ledger.docket.save();
        let transactions = Some(state.ledger.transactions.save());
        Ok(ShardCheckpoint { groups, transactions, docket, unfolded_bytes: state.unfolded_bytes }
            .encode_to_vec()
            .into())
    }

    fn restore(&self, saved: Bytes) -> io::Result<()> {
        let ShardCheckpoint { groups, transactions, docket, unfolded_bytes } =
            ShardCheckpoint::decode(&saved[..])?;
        let mut ledger =
            Ledger { docket: Docket::restore(docket.unwrap_or_default()), ..Ledger::default() };
        for GroupRecord { name, roster, pointers } in groups {
            ledger.apply(&name, Kind::Roster(roster.unwrap_or_default()));
            ledger.apply(&name, Kind::Set(crate::wire::PointerRecords { pointers }));
        }
        ledger.transactions = Transactions::restore(transactions.unwrap_or_default());
        let mut state = self.0.lock();
        *state = Committed { ledger, unfolded_bytes };
        self.publish_debts(&state);
        Ok(())
    }
}
