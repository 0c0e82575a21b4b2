//! One group's membership, by Kafka's classic protocol. No I/O, and time is an argument.
//!
//! ```text
//! Empty -> Preparing -> Completing -> Stable
//!            ^  all have   |  the leader  |
//!            |  joined     |  has synced  |
//!            +-------------+--------------+  a member comes, goes or changes
//! ```
//!
//! Invariant: a generation, an assignment or a static member's new id is recorded before it is
//! told to anyone. A coordinator that takes over therefore knows all that members know, and
//! never gives out a generation again.

mod join;
mod member;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use asof_proto::{
    consumer,
    v1::{self, Ground, GroupState, Membership, Objection, SyncRequest, SyncResponse},
};
use bytes::Bytes;
use tokio::time::Instant;

use self::member::Member;
pub(super) use self::member::check as check_join;
use super::{
    Caller,
    limits::{ITEM_BYTES, check_growth},
};
use crate::wire::{ConsumerChange, MemberRecord, Roster};

/// What the caller must do. It sends no answer until every record so far is committed.
#[derive(Debug, PartialEq)]
pub(super) enum Effect {
    Joined(Caller, v1::JoinResponse),
    Synced(Caller, SyncResponse),
    Record(Roster),
    RecordDeparture(String),
    RecordConsumers(ConsumerChange),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Phase {
    #[default]
    Empty,
    /// Members must join by `deadline`. A group's first members wait for more until `gather_until`.
    Preparing {
        deadline: Instant,
        gather_until: Option<Instant>,
    },
    Completing,
    Stable,
}

#[derive(Default)]
pub(super) struct Group {
    phase: Phase,
    generation: i32,
    protocol_type: String,
    protocol_name: String,
    leader: String,
    members: BTreeMap<String, Member>,
    /// Ids that were given out and have not joined yet, and when each lapses.
    pending: BTreeMap<String, Instant>,
    /// Members that have not sent Sync by then are dropped.
    sync_by: Option<Instant>,
    effects: Vec<Effect>,
}

pub(super) fn rebalancing() -> Objection {
    Objection::new(Ground::RebalanceInProgress, "the group is rebalancing; join it again")
}

pub(super) fn unknown_member() -> Objection {
    Objection::new(Ground::UnknownMember, "the group has no such member; it may have timed out")
}

pub(super) fn fenced() -> Objection {
    Objection::new(Ground::FencedInstance, "another member has taken this instance id")
}

pub(super) fn refused_sync(objection: Objection) -> SyncResponse {
    SyncResponse { objection: Some(objection), ..SyncResponse::default() }
}

pub(super) fn refused_join(member_id: String, objection: Objection) -> v1::JoinResponse {
    v1::JoinResponse { objection: Some(objection), generation: -1, member_id, ..<_>::default() }
}

impl Group {
    /// The group as a new coordinator finds it. Every member gets a whole session to turn up.
    pub(super) fn restore(now: Instant, roster: Roster) -> Self {
        let state = roster.state();
        let member = |record: MemberRecord| (record.id.clone(), Member::new(now, record));
        let mut group = Self {
            generation: roster.generation,
            protocol_type: roster.protocol_type,
            protocol_name: roster.protocol_name,
            leader: roster.leader,
            members: roster.members.into_iter().map(member).collect(),
            ..Self::default()
        };
        let deadline = now + group.rebalance_timeout();
        group.phase = match state {
            GroupState::PreparingRebalance => Phase::Preparing { deadline, gather_until: None },
            GroupState::CompletingRebalance => Phase::Completing,
            GroupState::Stable => Phase::Stable,
            _ => Phase::Empty,
        };
        group.sync_by = (group.phase == Phase::Completing).then_some(deadline);
        group
    }

    pub(super) fn take_effects(&mut self) -> Vec<Effect> {
        std::mem::take(&mut self.effects)
    }

    /// When [`Self::handle_timeout`] is next due.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        let join_by = match self.phase {
            Phase::Preparing { deadline, gather_until } => Some(gather_until.unwrap_or(deadline)),
            _ => None,
        };
        let sessions = self.members.values().filter_map(Member::expires_at);
        sessions.chain(self.pending.values().copied()).chain(join_by).chain(self.sync_by).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        self.pending.retain(|_, lapses_at| *lapses_at > now);
        let is_sync_over = self.sync_by.take_if(|by| *by <= now).is_some();
        self.remove_all(now, |member| {
            member.expires_at().is_some_and(|at| at <= now) || (is_sync_over && !member.has_synced)
        });
        self.try_complete_join(now);
    }

    /// `room_bytes` is how much the shard lets the group grow.
    pub(super) fn handle_sync(
        &mut self,
        now: Instant,
        caller: Caller,
        request: SyncRequest,
        room_bytes: usize,
    ) {
        if let Err(objection) = self.sync(now, caller, request, room_bytes) {
            self.effects.push(Effect::Synced(caller, refused_sync(objection)));
        }
    }

    fn sync(
        &mut self,
        now: Instant,
        caller: Caller,
        request: SyncRequest,
        room_bytes: usize,
    ) -> Result<(), Objection> {
        let who = request.member.unwrap_or_default();
        self.current(&who)?.touch(now);
        if request.protocol_type.is_some_and(|stated| stated != self.protocol_type)
            || request.protocol_name.is_some_and(|stated| stated != self.protocol_name)
        {
            let message = "the protocol is not the one that the group chose";
            return Err(Objection::new(Ground::InconsistentProtocol, message));
        }
        match self.phase {
            Phase::Empty | Phase::Preparing { .. } => return Err(rebalancing()),
            Phase::Completing if who.member_id == self.leader => {
                self.assign(request.assignments, room_bytes)?;
            }
            Phase::Completing | Phase::Stable => {}
        }
        let member = self.current(&who)?;
        member.has_synced = true;
        if let Some(earlier) = member.syncing.replace(caller) {
            self.effects.push(Effect::Synced(earlier, refused_sync(rebalancing())));
        }
        if self.phase == Phase::Stable {
            self.release_syncs(now, None);
        }
        Ok(())
    }

    fn assign(&mut self, given: Vec<v1::Assignment>, room_bytes: usize) -> Result<(), Objection> {
        let mut given: BTreeMap<_, _> =
            given.into_iter().map(|one| (one.member_id, one.assignment)).collect();
        given.retain(|id, _| self.members.contains_key(id));
        let old: usize = self.records().map(|record| record.assignment.len()).sum();
        let new: usize = given.values().map(Bytes::len).sum();
        check_growth(self.weight(), new.saturating_sub(old), room_bytes)?;
        for (id, member) in &mut self.members {
            member.record.assignment =
                Bytes::copy_from_slice(&given.remove(id).unwrap_or_default());
        }
        self.phase = Phase::Stable;
        self.record();
        Ok(())
    }

    /// Answers every Sync that waits: with the member's assignment, or else with `objection`.
    fn release_syncs(&mut self, now: Instant, objection: Option<Objection>) {
        for member in self.members.values_mut() {
            let Some(caller) = member.syncing.take() else { continue };
            member.touch(now);
            let assigned = || SyncResponse {
                objection: None,
                protocol_type: Some(self.protocol_type.clone()),
                protocol_name: Some(self.protocol_name.clone()),
                assignment: member.record.assignment.clone(),
            };
            let response = objection.clone().map_or_else(assigned, refused_sync);
            self.effects.push(Effect::Synced(caller, response));
        }
    }

    pub(super) fn handle_heartbeat(
        &mut self,
        now: Instant,
        who: &Membership,
    ) -> Result<(), Objection> {
        self.current(who)?.touch(now);
        match self.phase {
            Phase::Preparing { .. } => Err(rebalancing()),
            _ => Ok(()),
        }
    }

    /// Whether `who` may move pointers. A member still may while a rebalance is being prepared,
    /// since nobody else has its partitions yet.
    pub(super) fn handle_commit(
        &mut self,
        now: Instant,
        who: &Membership,
    ) -> Result<(), Objection> {
        if who.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        self.current(who)?.touch(now);
        match self.phase {
            Phase::Completing => Err(rebalancing()),
            _ => Ok(()),
        }
    }

    /// Fills in the objection of each member that cannot leave.
    pub(super) fn handle_leave(&mut self, now: Instant, leavers: &mut [v1::Leaver]) {
        for leaver in leavers {
            let instance = leaver.instance_id.as_deref();
            let id = match instance.and_then(|instance| self.holder_of(instance)) {
                Some(holder) if leaver.member_id.is_empty() => holder.to_owned(),
                _ => leaver.member_id.clone(),
            };
            leaver.objection = None;
            if self.pending.remove(&id).is_none() {
                leaver.objection = self.identify(&id, instance).err();
                if leaver.objection.is_none() {
                    self.remove(now, &id);
                }
            }
        }
        self.try_complete_join(now);
    }

    fn holder_of(&self, instance: &str) -> Option<&str> {
        let mut records = self.records();
        records.find(|record| record.instance_id.as_deref() == Some(instance)).map(|r| &*r.id)
    }

    fn identify(&mut self, id: &str, instance: Option<&str>) -> Result<&mut Member, Objection> {
        if let Some(instance) = instance
            && self.holder_of(instance).ok_or_else(unknown_member)? != id
        {
            return Err(fenced());
        }
        self.members.get_mut(id).ok_or_else(unknown_member)
    }

    /// The member, if it speaks for the current generation.
    fn current(&mut self, who: &Membership) -> Result<&mut Member, Objection> {
        let generation = self.generation;
        let member = self.identify(&who.member_id, who.instance_id.as_deref())?;
        if who.generation != generation {
            let message =
                format!("the group is at generation {generation}, not {}", who.generation);
            return Err(Objection::new(Ground::IllegalGeneration, message));
        }
        Ok(member)
    }

    fn remove_all(&mut self, now: Instant, is_gone: impl Fn(&Member) -> bool) {
        let gone = self.members.iter().filter(|(_, member)| is_gone(member));
        for id in gone.map(|(id, _)| id.clone()).collect::<Vec<_>>() {
            self.remove(now, &id);
        }
    }

    fn remove(&mut self, now: Instant, id: &str) {
        self.dismiss(id, &unknown_member());
        self.effects.push(Effect::RecordDeparture(id.to_owned()));
        self.prepare_rebalance(now);
    }

    /// Takes a member out, and answers what it was waiting for with `objection`.
    fn dismiss(&mut self, id: &str, objection: &Objection) -> Option<Member> {
        let member = self.members.remove(id)?;
        if let Some(caller) = member.joining {
            self.effects.push(Effect::Joined(caller, refused_join(id.into(), objection.clone())));
        }
        if let Some(caller) = member.syncing {
            self.effects.push(Effect::Synced(caller, refused_sync(objection.clone())));
        }
        Some(member)
    }

    fn record(&mut self) {
        self.effects.push(Effect::Record(self.roster()));
    }

    pub(super) fn roster(&self) -> Roster {
        Roster {
            generation: self.generation,
            state: self.state().into(),
            protocol_type: self.protocol_type.clone(),
            protocol_name: self.protocol_name.clone(),
            leader: self.leader.clone(),
            members: self.records().cloned().collect(),
            consumers: None,
        }
    }

    fn records(&self) -> impl Iterator<Item = &MemberRecord> {
        self.members.values().map(|member| &member.record)
    }

    fn rebalance_timeout(&self) -> Duration {
        let longest = self.records().map(|record| record.rebalance_timeout_ms).max();
        Duration::from_millis(longest.unwrap_or(0).into())
    }

    /// At least what the group takes when it is recorded.
    pub(super) fn weight(&self) -> usize {
        let pending: usize = self.pending.keys().map(|id| ITEM_BYTES + id.len()).sum();
        self.protocol_type.len() + pending + self.records().map(MemberRecord::weight).sum::<usize>()
    }

    pub(super) fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    /// The topics that members subscribe to, or `None` if they cannot be told.
    pub(super) fn subscriptions(&self) -> Option<BTreeSet<String>> {
        let is_readable = self.protocol_type == consumer::PROTOCOL_TYPE;
        let each = self.records().map(|record| record.topics().filter(|_| is_readable));
        Some(each.collect::<Option<Vec<_>>>()?.into_iter().flatten().collect())
    }

    fn state(&self) -> GroupState {
        match self.phase {
            Phase::Empty => GroupState::Empty,
            Phase::Preparing { .. } => GroupState::PreparingRebalance,
            Phase::Completing => GroupState::CompletingRebalance,
            Phase::Stable => GroupState::Stable,
        }
    }

    pub(super) fn summary(&self, name: &str) -> v1::GroupSummary {
        v1::GroupSummary {
            group: name.to_owned(),
            state: self.state().into(),
            protocol_type: self.protocol_type.clone(),
            members: self.members.len() as u32,
            coordinator: 0,
            coordinator_assigns: false,
        }
    }

    pub(super) fn describe(&self, name: &str) -> v1::DescribeGroupResponse {
        let protocol = (self.phase == Phase::Stable).then_some(&self.protocol_name);
        let member = |record: &MemberRecord| v1::GroupMember {
            member_id: record.id.clone(),
            instance_id: record.instance_id.clone(),
            client_id: record.client_id.clone(),
            client_host: record.client_host.clone(),
            metadata: protocol.and_then(|name| record.metadata(name)).cloned().unwrap_or_default(),
            assignment: protocol.map(|_| record.assignment.clone()).unwrap_or_default(),
            standing: None,
        };
        v1::DescribeGroupResponse {
            summary: Some(self.summary(name)),
            generation: self.generation,
            protocol_name: protocol.cloned().unwrap_or_default(),
            members: self.records().map(member).collect(),
            ..v1::DescribeGroupResponse::default()
        }
    }
}
