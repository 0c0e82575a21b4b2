//! Moving, reading and deleting the pointers of a shard's groups.
//!
//! Invariant: a pointer moves back only if its commit asks for that.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::{
    TopicId,
    v1::{self, Ground, Membership, Objection, Pointer},
};
use tokio::time::Instant;

use super::{Coordinator, Moment, non_empty};
use crate::{
    call::quoted,
    groups::{
        ledger::{Key, key},
        limits::{MAX_POINTER_BYTES, check_group_id, full},
    },
    wire::{PointerRecord, PointerRecords, Selection, group_change::Kind as Change},
};

/// `record` as the API shows it, under the name `topic`.
fn shown(topic: String, record: &PointerRecord) -> Pointer {
    Pointer {
        topic,
        partition: record.partition,
        offset: Some(record.offset),
        leader_epoch: record.leader_epoch,
        metadata: record.metadata.clone(),
        topic_id: record.topic,
        commit_time: record.time_ms,
        pending: false,
        objection: None,
    }
}

impl Coordinator {
    /// Whether `who` may move those of the pointers that have no objection.
    pub(in crate::groups) fn check_committer(
        &mut self,
        now: Instant,
        name: &str,
        who: &Membership,
        pointers: &[Pointer],
    ) -> Result<(), Objection> {
        if who.generation >= 0 && !self.slots.contains_key(name) {
            let message = format!("there is no group {}, at any generation", quoted(name));
            return Err(Objection::new(Ground::IllegalGeneration, message));
        }
        let keys: Vec<_> = pointers.iter().filter(|it| it.objection.is_none()).map(key).collect();
        self.with_group(name, |group| group.handle_commit(now, who, &keys))
    }

    /// Moves all the pointers that have no objection, or none.
    pub(super) fn commit(
        &mut self,
        moment: Moment,
        request: v1::CommitRequest,
    ) -> Result<Vec<Pointer>, Objection> {
        let v1::CommitRequest { group: name, member, mut pointers, rewind, .. } = request;
        let who = member.unwrap_or(Membership { generation: -1, ..Membership::default() });
        self.room_for(&name)?;
        self.check_committer(moment.now, &name, &who, &pointers)?;

        let mut moved = BTreeMap::<Key, PointerRecord>::new();
        for pointer in pointers.iter_mut().filter(|pointer| pointer.objection.is_none()) {
            let Some(offset) = pointer.offset else { continue };
            if let Err(objection) = self.check_undecided(&name, key(pointer)) {
                pointer.objection = Some(objection);
                continue;
            }
            let standing = moved.get(&key(pointer)).or(self.ledger.pointer(&name, key(pointer)));
            if let Some(standing) = standing.filter(|it| it.offset > offset && !rewind) {
                pointer.offset = Some(standing.offset);
                continue;
            }
            pointer.commit_time = moment.wall_clock_ms;
            let record = PointerRecord {
                topic: pointer.topic_id,
                partition: pointer.partition,
                offset,
                leader_epoch: pointer.leader_epoch,
                metadata: pointer.metadata.clone(),
                time_ms: moment.wall_clock_ms,
                decided: None,
            };
            moved.insert(record.key(), record);
        }
        let replaced = moved.keys().filter_map(|&key| self.ledger.pointer(&name, key));
        let freed: usize = replaced.map(PointerRecord::weight).sum();
        let added: usize = moved.values().map(PointerRecord::weight).sum();
        if self.ledger.pointer_bytes - freed + added > MAX_POINTER_BYTES {
            return Err(full("pointers"));
        }
        if !moved.is_empty() {
            let pointers = moved.into_values().collect();
            self.change(&name, Change::Set(PointerRecords { pointers }));
            // A first commit is what makes a group that has never had a member.
            self.with_group(&name, |_| ());
        }
        Ok(pointers)
    }

    pub(super) fn fetch(&self, selection: Selection) -> Result<Vec<Pointer>, Objection> {
        let Selection { group, mut pointers, all } = selection;
        check_group_id(&group)?;
        if all {
            let records =
                self.ledger.groups.get(&group).into_iter().flat_map(|g| g.pointers.values());
            return Ok(records.map(|record| shown(String::new(), record)).collect());
        }
        let mut bytes = 0;
        for pointer in &mut pointers {
            let Some(record) = self.ledger.pointer(&group, key(pointer)) else { continue };
            bytes += record.weight();
            if bytes > MAX_POINTER_BYTES {
                let message = "the request names the same partitions too many times";
                return Err(Objection::new(Ground::InvalidRequest, message));
            }
            *pointer = shown(std::mem::take(&mut pointer.topic), record);
        }
        Ok(pointers)
    }

    pub(super) fn unset(&mut self, selection: Selection) -> Result<Vec<Pointer>, Objection> {
        let Selection { group, mut pointers, .. } = selection;
        let subscribed = self.existing(&group)?.subscriptions().ok_or_else(|| non_empty(&group))?;
        let mut gone = BTreeSet::new();
        for pointer in pointers.iter_mut().filter(|pointer| pointer.objection.is_none()) {
            if subscribed.contains(&pointer.topic) {
                let message = format!("a member subscribes to {}", quoted(&pointer.topic));
                pointer.objection = Some(Objection::new(Ground::SubscribedToTopic, message));
            } else if let Err(objection) = self.check_undecided(&group, key(pointer)) {
                pointer.objection = Some(objection);
            } else if self.ledger.pointer(&group, key(pointer)).is_some() {
                gone.insert(key(pointer));
            }
        }
        if !gone.is_empty() {
            let record = |(topic, partition): Key| PointerRecord {
                topic: topic.0,
                partition,
                ..<_>::default()
            };
            let pointers = gone.into_iter().map(record).collect();
            self.change(&group, Change::Unset(PointerRecords { pointers }));
        }
        Ok(pointers)
    }

    pub(super) fn lowest(&self, topic: TopicId) -> Vec<Pointer> {
        let groups = self.ledger.readers_of(topic);
        let mut lowest = BTreeMap::<u32, (u64, usize)>::new();
        for record in self.ledger.pointers_into(topic) {
            let (offset, count) = lowest.entry(record.partition).or_insert((record.offset, 0));
            (*offset, *count) = (record.offset.min(*offset), *count + 1);
        }
        // A group with no pointer for a partition has read none of it.
        let pointer = |(partition, (offset, count))| {
            let offset = Some(if count == groups { offset } else { 0 });
            Pointer { partition, offset, ..<_>::default() }
        };
        lowest.into_iter().map(pointer).collect()
    }
}
