//! All the groups of one shard, for one term of its leader. No I/O, and time is an argument.
//!
//! Invariant: `ledger` is the committed state plus the changes that have been handed out. If
//! those cannot be committed, the coordinator must be dropped with its answers.

mod decide;
mod pointers;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use asof_proto::{
    TopicId,
    v1::{self, Ground, GroupState, Objection, Pointer},
};
use prost::Message;
use tokio::time::Instant;

use super::{
    Caller,
    consumers::{Setting, check_beat},
    group::{Effect, refused_join, refused_sync},
    leases::Leases,
    ledger::Ledger,
    limits::{ITEM_BYTES, MAX_GROUPS, MAX_MEMBERS, MAX_ROSTER_BYTES, check_group_id, full},
    protocol::AnyGroup as Group,
    transactions::{Agenda, MarkerOrder},
};
use crate::{
    call::quoted,
    catalog::Catalog,
    wire::{
        Beat, BeatAnswer, GroupChange, Ruling, group_answer::Kind as Answer,
        group_call::Kind as Call, group_change::Kind as Change,
    },
};

/// What the world supplies to one request.
#[derive(Clone, Copy)]
pub(super) struct Moment {
    pub now: Instant,
    pub wall_clock_ms: i64,
    pub nonce: u128,
}

/// Changes to commit, and answers to send once they are.
#[derive(Default)]
pub(super) struct Work {
    pub changes: Vec<GroupChange>,
    pub change_bytes: usize,
    pub answers: Vec<(Caller, Answer)>,
    pub markers: Vec<MarkerOrder>,
}

#[derive(Default)]
struct Slot {
    group: Group,
    /// Its part of `roster_bytes`.
    charge: usize,
    /// The size of its roster in the ledger, which may be more than the group weighs now.
    recorded_bytes: usize,
    wake_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct Coordinator {
    pub ledger: Ledger,
    slots: BTreeMap<String, Slot>,
    timers: BTreeSet<(Instant, String)>,
    roster_bytes: usize,
    leases: Leases,
    /// The lowest position that this term may give an output.
    pub first_position: u64,
    /// Tells which topics there are to assign.
    pub catalog: Option<Arc<Catalog>>,
    /// The bug that the gate for decisions is to have.
    pub bug: Option<asof_raft::Bug>,
    pub agenda: Agenda,
    pub work: Work,
}

fn ruling(result: Result<Vec<Pointer>, Objection>) -> Answer {
    Answer::Ruling(match result {
        Ok(pointers) => Ruling { objection: None, pointers },
        Err(objection) => Ruling { objection: Some(objection), pointers: Vec::new() },
    })
}

impl Coordinator {
    pub(super) fn new(now: Instant, ledger: Ledger) -> Self {
        let mut coordinator = Self::default();
        let groups = ledger.groups.iter();
        let rosters: Vec<_> = groups.map(|(name, g)| (name.clone(), g.roster.clone())).collect();
        coordinator.ledger = ledger;
        for (name, roster) in rosters {
            let recorded_bytes = roster.encoded_len();
            let group = Group::restore(now, roster);
            coordinator.put_back(&name, Slot { group, recorded_bytes, ..Slot::default() });
        }
        coordinator
    }

    /// The size of the decisions that are not delivered and archived yet.
    pub(super) fn owed_bytes(&self) -> usize {
        self.ledger.docket.bytes()
    }

    /// No less than the size of the rest of the shard's state when it is saved.
    pub(super) fn state_bytes(&self) -> usize {
        self.roster_bytes + self.ledger.pointer_bytes + self.ledger.transactions.weight()
    }

    /// When [`Self::handle_timeout`] is next due. Without members, never.
    pub(super) fn wake_at(&self) -> Option<Instant> {
        self.timers.first().map(|(at, _)| *at)
    }

    /// Serves the group whose time came first, if any has come.
    pub(super) fn handle_timeout(&mut self, now: Instant) -> bool {
        let due = self.timers.first().filter(|(at, _)| *at <= now).cloned();
        due.map(|(_, name)| self.with_group(&name, |group| group.handle_timeout(now))).is_some()
    }

    /// The topics that pointers point into.
    pub(super) fn topics(&self) -> BTreeSet<TopicId> {
        self.ledger.topics()
    }

    pub(super) fn handle_topic_deleted(&mut self, topic: TopicId) {
        self.change("", Change::ForgetTopic(topic.0));
    }

    pub(super) fn handle(&mut self, moment: Moment, caller: Caller, call: Call) {
        let now = moment.now;
        let answer = match call {
            Call::Join(request) => match self.room_for(&request.group) {
                Ok(room) => {
                    return self.with_setting(&request.group, moment, room, |group, setting| {
                        group.handle_join(setting, caller, &request);
                    });
                }
                Err(objection) => Answer::Joined(refused_join(request.member_id, objection)),
            },
            Call::Sync(request) => match self.room_for(&request.group) {
                Ok(room) => {
                    let name = request.group.clone();
                    return self.with_group(&name, |g| g.handle_sync(now, caller, request, room));
                }
                Err(objection) => Answer::Synced(refused_sync(objection)),
            },
            Call::Heartbeat(request) => ruling(check_group_id(&request.group).and_then(|()| {
                let who = request.member.unwrap_or_default();
                let room = self.room_for(&request.group).unwrap_or(0);
                self.with_setting(&request.group, moment, room, |group, setting| {
                    group.handle_heartbeat(setting, &who).map(|()| Vec::new())
                })
            })),
            Call::Beat(beat) => Answer::Beat(self.beat(moment, &beat).unwrap_or_else(|why| {
                BeatAnswer { objection: Some(why), ..BeatAnswer::default() }
            })),
            Call::CheckEpoch(check) => {
                let (slot, who) = (self.slots.get(&check.group), check.member.unwrap_or_default());
                ruling(slot.map_or(Ok(()), |it| it.group.check_epoch(&who)).map(|()| Vec::new()))
            }
            Call::Leave(request) => Answer::Left(match self.leave(now, request) {
                Ok(members) => v1::LeaveResponse { objection: None, members },
                Err(why) => v1::LeaveResponse { objection: Some(why), members: Vec::new() },
            }),
            Call::Commit(request) => ruling(self.commit(moment, request)),
            Call::Decision(call) => self.handle_decision(moment, call.kind),
            Call::Fetch(selection) => {
                let group = selection.group.clone();
                ruling(self.fetch(selection).map(|pointers| self.flag_pending(&group, pointers)))
            }
            Call::Transaction(call) => return self.handle_transaction(moment, caller, call),
            Call::Unset(selection) => ruling(self.unset(selection)),
            Call::Delete(name) => ruling(self.delete(moment, &name).map(|()| Vec::new())),
            Call::Describe(name) => Answer::Described(self.describe(now, name)),
            Call::List(_) => Answer::Listed(v1::ListGroupsResponse {
                groups: self.slots.iter().map(|(name, slot)| slot.group.summary(name)).collect(),
            }),
            Call::Lowest(topic) => ruling(Ok(self.lowest(TopicId(topic)))),
        };
        self.work.answers.push((caller, answer));
    }

    /// How many bytes the group may grow by, having been made if it is new.
    pub(super) fn room_for(&self, name: &str) -> Result<usize, Objection> {
        check_group_id(name)?;
        let room = MAX_ROSTER_BYTES.saturating_sub(self.roster_bytes);
        if self.slots.contains_key(name) {
            return Ok(room);
        }
        let room = room.checked_sub(ITEM_BYTES + name.len());
        room.filter(|_| self.slots.len() < MAX_GROUPS).ok_or_else(|| full("groups"))
    }

    /// Lets `step` act on a group, an empty one if there is none, and carries out its effects.
    pub(super) fn with_group<T>(&mut self, name: &str, step: impl FnOnce(&mut Group) -> T) -> T {
        let mut slot = self.take(name);
        let result = step(&mut slot.group);
        for effect in slot.group.take_effects() {
            match effect {
                Effect::Joined(to, answer) => self.work.answers.push((to, Answer::Joined(answer))),
                Effect::Synced(to, answer) => self.work.answers.push((to, Answer::Synced(answer))),
                Effect::RecordDeparture(member) => self.change(name, Change::Departed(member)),
                Effect::RecordConsumers(change) => {
                    slot.recorded_bytes = 0;
                    self.change(name, Change::Consumers(change));
                }
                Effect::Record(roster) => {
                    slot.recorded_bytes = roster.encoded_len();
                    self.change(name, Change::Roster(roster));
                }
            }
        }
        self.put_back(name, slot);
        result
    }

    fn with_setting<T>(
        &mut self,
        name: &str,
        Moment { now, nonce, .. }: Moment,
        room_bytes: usize,
        step: impl FnOnce(&mut Group, Setting<'_>) -> T,
    ) -> T {
        let directory = &self.catalog.clone();
        self.with_group(name, |group| step(group, Setting { now, nonce, room_bytes, directory }))
    }

    fn beat(&mut self, moment: Moment, beat: &Beat) -> Result<BeatAnswer, Objection> {
        check_beat(beat)?;
        if !beat.is_joining() {
            self.existing(&beat.group)?;
        }
        let room = self.room_for(&beat.group)?;
        self.with_setting(&beat.group, moment, room, |group, setting| {
            group.handle_beat(setting, beat)
        })
    }

    fn take(&mut self, name: &str) -> Slot {
        let slot = self.slots.remove(name).unwrap_or_default();
        self.roster_bytes -= slot.charge;
        slot.wake_at.map(|at| self.timers.remove(&(at, name.to_owned())));
        slot
    }

    /// Keeps a group, unless nothing is stored for it and it waits for nothing.
    fn put_back(&mut self, name: &str, mut slot: Slot) {
        slot.wake_at = slot.group.wake_at();
        if slot.wake_at.is_none() && !self.ledger.groups.contains_key(name) {
            return;
        }
        slot.charge = ITEM_BYTES + name.len() + slot.group.weight().max(slot.recorded_bytes);
        self.roster_bytes += slot.charge;
        self.timers.extend(slot.wake_at.map(|at| (at, name.to_owned())));
        self.slots.insert(name.to_owned(), slot);
    }

    pub(super) fn change(&mut self, group: &str, change: Change) {
        self.ledger.apply(group, change.clone());
        let change = GroupChange { group: group.to_owned(), kind: Some(change) };
        self.work.change_bytes += change.encoded_len();
        self.work.changes.push(change);
    }

    fn existing(&self, name: &str) -> Result<&Group, Objection> {
        check_group_id(name)?;
        let missing =
            || Objection::new(Ground::GroupNotFound, format!("there is no group {}", quoted(name)));
        self.slots.get(name).map(|slot| &slot.group).ok_or_else(missing)
    }

    fn leave(
        &mut self,
        now: Instant,
        mut request: v1::LeaveRequest,
    ) -> Result<Vec<v1::Leaver>, Objection> {
        check_group_id(&request.group)?;
        if request.members.len() > MAX_MEMBERS {
            let message = format!("at most {MAX_MEMBERS} members can leave at once");
            return Err(Objection::new(Ground::InvalidRequest, message));
        }
        self.with_group(&request.group, |group| group.handle_leave(now, &mut request.members));
        Ok(request.members)
    }

    fn delete(&mut self, moment: Moment, name: &str) -> Result<(), Objection> {
        if self.existing(name)?.has_members() {
            return Err(non_empty(name));
        }
        self.close_decisions(moment, name)?;
        self.take(name);
        self.change(name, Change::Delete(true));
        Ok(())
    }

    /// Its `progress` has only the leased partitions, by their topics' ids.
    fn describe(&self, now: Instant, name: String) -> v1::DescribeGroupResponse {
        if let Some(slot) = self.slots.get(&name) {
            let leased = self.leases.workers(now, &name).map(|((topic, partition), worker)| {
                let pointer = Some(Pointer { topic_id: topic.0, partition, ..<_>::default() });
                v1::Progress { pointer, worker: Some(worker.to_owned()), ..<_>::default() }
            });
            let progress = leased.collect();
            return v1::DescribeGroupResponse { progress, ..slot.group.describe(&name) };
        }
        let objection = check_group_id(&name).err();
        let summary =
            v1::GroupSummary { group: name, state: GroupState::Dead.into(), ..<_>::default() };
        v1::DescribeGroupResponse { objection, summary: Some(summary), ..<_>::default() }
    }
}

pub(crate) fn non_empty(group: &str) -> Objection {
    let message = format!(
        "the group {} has members; stop them, or wait for their sessions to end",
        quoted(group)
    );
    Objection::new(Ground::NonEmptyGroup, message)
}
