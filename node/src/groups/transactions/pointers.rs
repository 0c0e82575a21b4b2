//! A shard as a participant: its groups' pointers, moved in transactions.
//!
//! Invariant: a pointer is pending only while its transaction's marker is still to come.

use asof_proto::v1::{Ground, Membership, Objection, Pointer, Refusal};

use super::ledger::pending_weight;
use crate::{
    groups::{
        coordinator::{Coordinator, Moment},
        ledger::key,
        limits::{ITEM_BYTES, MAX_PENDING_BYTES, MAX_POINTER_BYTES, full},
    },
    wire::{
        PendingPointers, TransactionMarker, TransactionalCommit, transaction_change::Kind as Change,
    },
};

impl Coordinator {
    /// Has the pointers without an objection wait for their transaction's outcome. The refusal
    /// is the transaction's, and the objection the group's.
    pub(super) fn commit_pending(
        &mut self,
        moment: Moment,
        producer: i64,
        request: &TransactionalCommit,
    ) -> Result<Result<(), Objection>, Refusal> {
        let serial = self.ledger.transactions.endings.judge(producer, request.enlistment)?;
        let commit = request.commit.clone().unwrap_or_default();
        let mut pointers = commit.pointers;
        pointers.retain(|pointer| pointer.objection.is_none());
        for pointer in &mut pointers {
            (pointer.topic, pointer.commit_time) = (String::new(), moment.wall_clock_ms);
        }
        let pending = PendingPointers { group: commit.group, producer, serial, pointers };
        let checked = self.check_pending(moment, &pending, commit.member.as_ref());
        if checked.is_ok() && !pending.pointers.is_empty() {
            self.change_transactions(Change::Pending(pending));
        }
        Ok(checked)
    }

    fn check_pending(
        &mut self,
        moment: Moment,
        PendingPointers { group, pointers, .. }: &PendingPointers,
        member: Option<&Membership>,
    ) -> Result<(), Objection> {
        self.room_for(group)?;
        // Older producers do not say for which member they speak. Their epoch alone fences them.
        let is_named = |who: &&Membership| {
            who.generation >= 0 || !who.member_id.is_empty() || who.instance_id.is_some()
        };
        if let Some(who) = member.filter(is_named) {
            let checked = self.check_committer(moment.now, group, who, pointers);
            // Whoever gets the partition next waits for this transaction's outcome.
            checked.or_else(|why| match why.ground() {
                Ground::RebalanceInProgress => Ok(()),
                _ => Err(why),
            })?;
        }
        pointers.iter().try_for_each(|pointer| self.check_undecided(group, key(pointer)))?;
        let growth = |pointer: &Pointer| {
            let standing = self.ledger.pointer(group, key(pointer)).map_or(0, |it| it.weight());
            (ITEM_BYTES + pointer.metadata.len()).saturating_sub(standing)
        };
        let growth: usize = pointers.iter().map(growth).sum();
        let added: usize = pointers.iter().map(|pointer| pending_weight(group, pointer)).sum();
        let pending = self.ledger.transactions.pending_bytes;
        if growth > 0 && self.ledger.pointer_bytes + pending + growth > MAX_POINTER_BYTES {
            Err(full("pointers"))
        } else if pending + added > MAX_PENDING_BYTES {
            Err(full("pointers in open transactions"))
        } else {
            Ok(())
        }
    }

    pub(super) fn end_pending(&mut self, marker: TransactionMarker) {
        let groups = self.ledger.transactions.groups_of(marker.producer);
        self.change_transactions(Change::Marker(marker));
        // A first commit is what makes a group that has never had a member.
        groups.iter().for_each(|group| self.with_group(group, |_| ()));
    }

    /// Says of each pointer whether an open transaction may yet move it.
    pub(in crate::groups) fn flag_pending(
        &self,
        group: &str,
        mut pointers: Vec<Pointer>,
    ) -> Vec<Pointer> {
        let pending = self.ledger.transactions.pending_keys(group);
        pointers.iter_mut().for_each(|pointer| pointer.pending = pending.contains(&key(pointer)));
        pointers
    }
}
