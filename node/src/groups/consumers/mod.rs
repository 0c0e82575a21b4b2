//! One group's membership by Kafka's consumer protocol (KIP-848), in which the coordinator
//! assigns. No I/O, and time is an argument.
//!
//! Any change of members, subscriptions or topics raises the group's epoch and gives each member
//! a *target*. There is no barrier: at its own heartbeats, each member first gives up what is not
//! in its target, then takes the epoch, and then gains partitions as their holders give them up.
//!
//! Invariant: no two members hold one partition, counting those that they have yet to give up.
//! Whatever a member is told has been recorded, so a coordinator that takes over carries on.

mod assign;
mod classic;
mod heartbeat;
mod layout;
mod member;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::{
    consumer,
    v1::{self, Ground, GroupState, Membership, Objection},
};
use tokio::time::Instant;

use self::{
    assign::{Assignor, Seat},
    member::Member,
};
pub(super) use self::{heartbeat::check_beat, layout::Directory};
use super::{
    group::{Effect, fenced, unknown_member},
    ledger::Key,
    limits::{ITEM_BYTES, MAX_MEMBERS, check_growth, too_many_members},
};
use crate::wire::{ConsumerChange, ConsumerProfile, ConsumerRoster, Layout, Roster};

/// What the world supplies to a request that may make a group grow.
#[derive(Clone, Copy)]
pub(super) struct Setting<'a> {
    pub now: Instant,
    /// Makes a new member's id unique.
    pub nonce: u128,
    /// How much the shard lets the group grow.
    pub room_bytes: usize,
    pub directory: &'a dyn Directory,
}

#[derive(Default)]
pub(super) struct ConsumerGroup {
    epoch: i32,
    assignor: Assignor,
    layout: Layout,
    members: BTreeMap<String, Member>,
    /// The version of the directory that the layout was last compared with.
    seen_version: Option<u64>,
    /// The members, present or gone, whose changes are still to be recorded.
    changed: BTreeSet<String>,
    is_layout_changed: bool,
    /// As of the last record.
    weight: usize,
    effects: Vec<Effect>,
}

impl Roster {
    pub(super) fn merge(&mut self, change: ConsumerChange) {
        let mut roster = self.consumers.take().unwrap_or_default();
        let changed = change.changed.unwrap_or_default();
        roster.assignor = changed.assignor;
        roster.layout = changed.layout.or(roster.layout);
        roster.members.extend(changed.members);
        change.departed.iter().for_each(|id| drop(roster.members.remove(id)));
        *self = Self { generation: change.epoch, consumers: Some(roster), ..Self::default() };
    }
}

impl ConsumerGroup {
    /// The group as a new coordinator finds it. Every member gets a whole session to turn up.
    pub(super) fn restore(now: Instant, epoch: i32, roster: ConsumerRoster) -> Self {
        let member = |(id, record)| (id, Member::restore(now, record));
        let mut group = Self {
            epoch,
            assignor: Assignor::named(&roster.assignor).unwrap_or_default(),
            layout: roster.layout.unwrap_or_default(),
            members: roster.members.into_iter().map(member).collect(),
            ..Self::default()
        };
        group.weight = group.weigh();
        group
    }

    pub(super) fn take_effects(&mut self) -> Vec<Effect> {
        if self.is_layout_changed || !self.changed.is_empty() {
            let layout = std::mem::take(&mut self.is_layout_changed).then(|| self.layout.clone());
            let (mut members, mut departed) = (BTreeMap::new(), Vec::new());
            for id in std::mem::take(&mut self.changed) {
                match self.members.get(&id) {
                    Some(member) => drop(members.insert(id, member.record())),
                    None => departed.push(id),
                }
            }
            let assignor = self.assignor.name().to_owned();
            let changed = Some(ConsumerRoster { assignor, layout, members });
            let change = ConsumerChange { epoch: self.epoch, changed, departed };
            self.effects.push(Effect::RecordConsumers(change));
            self.weight = self.weigh();
        }
        std::mem::take(&mut self.effects)
    }

    /// When [`Self::handle_timeout`] is next due.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.members.values().map(Member::expires_at).min()
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        let expired = self.members.iter().filter(|(_, member)| member.expires_at() <= now);
        self.remove(expired.map(|(id, _)| id.clone()).collect());
    }

    /// Fills in the objection of each member that cannot leave.
    pub(super) fn handle_leave(&mut self, leavers: &mut [v1::Leaver]) {
        let mut gone = BTreeSet::new();
        for leaver in leavers {
            let instance = leaver.instance_id.as_deref();
            let id = match instance.and_then(|instance| self.holder_of(instance)) {
                Some(holder) if leaver.member_id.is_empty() => holder,
                _ => &leaver.member_id,
            };
            let found = self.identify(id, instance).map(|_| id.to_owned());
            leaver.objection = found.map(|id| gone.insert(id)).err();
        }
        self.remove(gone);
    }

    /// Whether `who` may move these pointers. A member's commit may cross the answer that raises
    /// its epoch, so an earlier epoch will do for partitions that it has held ever since.
    pub(super) fn check_commit(&self, who: &Membership, keys: &[Key]) -> Result<(), Objection> {
        if who.generation < 0 && self.members.is_empty() {
            return Ok(());
        }
        let member = self.identify(&who.member_id, who.instance_id.as_deref())?;
        let has_held = |key| member.held_since(key).is_some_and(|since| since <= who.generation);
        match who.generation < member.epoch && keys.iter().all(has_held) {
            true => Ok(()),
            false => member.check_epoch(who.generation),
        }
    }

    pub(super) fn check_epoch(&self, who: &Membership) -> Result<(), Objection> {
        self.identify(&who.member_id, who.instance_id.as_deref())?.check_epoch(who.generation)
    }

    fn holder_of(&self, instance: &str) -> Option<&str> {
        let holds = |member: &Member| member.profile.instance_id.as_deref() == Some(instance);
        self.members.iter().find(|(_, member)| holds(member)).map(|(id, _)| id.as_str())
    }

    fn identify(&self, id: &str, instance: Option<&str>) -> Result<&Member, Objection> {
        if let Some(instance) = instance
            && self.holder_of(instance).ok_or_else(unknown_member)? != id
        {
            return Err(fenced());
        }
        self.members.get(id).ok_or_else(unknown_member)
    }

    /// Gives the member `id` this profile, and the place of `previous`, which may be its own or
    /// nobody's. A refusal leaves everything as it was.
    fn enrol(
        &mut self,
        setting: Setting<'_>,
        id: &str,
        previous: &str,
        profile: ConsumerProfile,
    ) -> Result<(), Objection> {
        let old = self.members.get(previous);
        if id == previous && old.is_some_and(|old| old.profile == profile) {
            return Ok(());
        } else if id != previous && self.members.contains_key(id) {
            return Err(fenced());
        } else if old.is_none() && self.members.len() >= MAX_MEMBERS {
            return Err(too_many_members());
        }
        let is_resubscribed = !old.is_some_and(|old| old.profile.asks_the_same(&profile));
        let layout = is_resubscribed.then(|| {
            let others = self.members.iter().filter(|(other, _)| *other != previous);
            let names = others.flat_map(|(_, other)| other.profile.names()).chain(profile.names());
            self.layout.revised(names.collect(), setting.directory)
        });
        let added = profile.weight(id) + layout.as_ref().map_or(0, |it| self.layout.growth_to(it));
        let freed = old.map_or(0, |old| old.profile.weight(previous));
        check_growth(self.weigh(), added.saturating_sub(freed), setting.room_bytes)?;

        let mut member = self.members.remove(previous).unwrap_or_else(|| Member::new(setting.now));
        member.profile = profile;
        self.members.insert(id.to_owned(), member);
        self.changed.extend([id, previous].map(str::to_owned));
        if let Some(layout) = layout {
            self.retarget(layout);
        }
        Ok(())
    }

    fn remove(&mut self, ids: BTreeSet<String>) {
        if ids.is_empty() {
            return;
        }
        self.members.retain(|id, _| !ids.contains(id));
        self.changed.extend(ids);
        let (mut layout, names) = (self.layout.clone(), self.names());
        layout.topics.retain(|name, _| names.contains(name.as_str()));
        self.retarget(layout);
    }

    /// Takes in topics that were created, grown or deleted, once there is room for them.
    fn follow_topics(&mut self, setting: Setting<'_>) {
        let version = Some(setting.directory.version());
        if self.seen_version == version {
            return;
        }
        let layout = self.layout.revised(self.names(), setting.directory);
        if layout != self.layout {
            let weight = self.weigh();
            let room_bytes = setting.room_bytes.saturating_sub(weight.saturating_sub(self.weight));
            if check_growth(weight, self.layout.growth_to(&layout), room_bytes).is_err() {
                return;
            }
            self.retarget(layout);
        }
        self.seen_version = version;
    }

    /// Starts an epoch.
    fn retarget(&mut self, layout: Layout) {
        self.epoch = self.epoch.checked_add(1).unwrap_or(1);
        self.is_layout_changed |= layout != self.layout;
        self.layout = layout;
        let votes = self.members.values().filter_map(|member| member.profile.assignor.as_deref());
        self.assignor = Assignor::elect(votes);
        let seats = self.members.iter().map(|(id, member)| Seat {
            name: member.profile.instance_id.as_deref().unwrap_or(id),
            topics: self.layout.sizes(member.profile.names()),
            previous: &member.target,
        });
        let targets = self.assignor.assign(&seats.collect::<Vec<_>>());
        for ((id, member), target) in self.members.iter_mut().zip(targets) {
            if member.target != target {
                member.aim_at(target);
                self.changed.insert(id.clone());
            }
        }
    }

    /// The part of a member's target that nobody holds.
    fn free_for(&self, member: &Member) -> Vec<Key> {
        let wanted = member.target.iter().filter(|key| !member.assigned.contains_key(key));
        let mut free: BTreeSet<_> = wanted.copied().collect();
        if !free.is_empty() {
            for key in self.members.values().flat_map(Member::held) {
                free.remove(key);
            }
        }
        free.into_iter().collect()
    }

    /// Moves a member that was just heard from as far towards its target as is safe, given what
    /// it says it owns. Returns whether its assignment changed.
    fn reconcile(&mut self, now: Instant, id: &str, owned: Option<&BTreeSet<Key>>) -> bool {
        let Some(member) = self.members.get(id) else { return false };
        let free = self.free_for(member);
        let Some(member) = self.members.get_mut(id) else { return false };
        let step = member.advance(now, self.epoch, owned, free);
        if step.is_changed {
            self.changed.insert(id.to_owned());
        }
        step.is_reassigned
    }

    fn names(&self) -> BTreeSet<&str> {
        self.members.values().flat_map(|member| member.profile.names()).collect()
    }

    /// A partition is charged once, which covers its place in one target and one assignment.
    fn weigh(&self) -> usize {
        let ids: BTreeSet<_> = self.layout.topics.values().map(|shape| shape.id).collect();
        let member = |(id, member): (&String, &Member)| {
            let strays = member.held().filter(|(topic, _)| !ids.contains(&topic.0));
            member.profile.weight(id) + ITEM_BYTES * strays.count()
        };
        ITEM_BYTES + self.layout.weight() + self.members.iter().map(member).sum::<usize>()
    }

    /// At least what the group takes when it is recorded.
    pub(super) fn weight(&self) -> usize {
        self.weight
    }

    pub(super) fn epoch(&self) -> i32 {
        self.epoch
    }

    pub(super) fn has_members(&self) -> bool {
        !self.members.is_empty()
    }

    pub(super) fn subscriptions(&self) -> BTreeSet<String> {
        self.names().into_iter().map(str::to_owned).collect()
    }

    pub(super) fn summary(&self, name: &str) -> v1::GroupSummary {
        let state = match self.members.values().all(|member| member.is_settled(self.epoch)) {
            true if self.members.is_empty() => GroupState::Empty,
            true => GroupState::Stable,
            false => GroupState::CompletingRebalance,
        };
        v1::GroupSummary {
            group: name.to_owned(),
            state: state.into(),
            protocol_type: consumer::PROTOCOL_TYPE.to_owned(),
            members: self.members.len() as u32,
            coordinator: 0,
            coordinator_assigns: true,
        }
    }

    pub(super) fn describe(&self, name: &str) -> v1::DescribeGroupResponse {
        let names = self.layout.names();
        let member = |(id, member): (&String, &Member)| {
            let profile = member.profile.clone();
            v1::GroupMember {
                member_id: id.clone(),
                instance_id: profile.instance_id,
                client_id: profile.client_id,
                client_host: profile.client_host,
                metadata: consumer::encode_subscription(&profile.topics.into_iter().collect()),
                assignment: names.encode(member.held()),
                standing: Some(v1::MemberStanding {
                    epoch: member.epoch,
                    target: names.encode(member.target.iter()),
                    pattern: profile.pattern,
                    rack_id: profile.rack_id,
                    is_classic: profile.classic_protocol.is_some(),
                }),
            }
        };
        v1::DescribeGroupResponse {
            summary: Some(self.summary(name)),
            generation: self.epoch,
            protocol_name: self.assignor.name().to_owned(),
            members: self.members.iter().map(member).collect(),
            ..v1::DescribeGroupResponse::default()
        }
    }
}

fn invalid(message: impl Into<String>) -> Objection {
    Objection::new(Ground::InvalidRequest, message)
}
