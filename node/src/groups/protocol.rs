//! A group under either protocol, and how it passes from one to the other.
//!
//! The first member of the consumer protocol brings its group over, classic members included.
//! The group goes back when a classic member joins it while it is empty. Epochs and generations
//! are one count, so no number is used twice.

use std::collections::BTreeSet;

use asof_proto::v1::{self, JoinRequest, Membership, Objection, SyncRequest};
use tokio::time::Instant;

use super::{
    Caller,
    consumers::{ConsumerGroup, Setting},
    group::{Effect, Group, check_join, unknown_member},
    ledger::Key,
};
use crate::wire::{Beat, BeatAnswer, Roster};

pub(super) enum AnyGroup {
    Classic(Group),
    Consumer(ConsumerGroup),
}

impl Default for AnyGroup {
    fn default() -> Self {
        Self::Classic(Group::default())
    }
}

/// The same expression, whichever kind of group it is.
macro_rules! either {
    ($any:expr, $group:ident => $then:expr) => {
        match $any {
            AnyGroup::Classic($group) => $then,
            AnyGroup::Consumer($group) => $then,
        }
    };
}

impl AnyGroup {
    pub(super) fn restore(now: Instant, mut roster: Roster) -> Self {
        match roster.consumers.take() {
            Some(it) => Self::Consumer(ConsumerGroup::restore(now, roster.generation, it)),
            None => Self::Classic(Group::restore(now, roster)),
        }
    }

    pub(super) fn handle_beat(
        &mut self,
        mut setting: Setting<'_>,
        beat: &Beat,
    ) -> Result<BeatAnswer, Objection> {
        let classic = match self {
            Self::Consumer(group) => return group.handle_beat(setting, beat),
            Self::Classic(_) if !beat.is_joining() => return Err(unknown_member()),
            Self::Classic(group) => group,
        };
        let mut group = ConsumerGroup::adopt(setting.now, classic.roster(), setting.directory)?;
        setting.room_bytes = setting.room_bytes.saturating_sub(group.weight());
        let answer = group.handle_beat(setting, beat)?;
        if answer.unmatched.is_none() {
            *self = Self::Consumer(group);
        }
        Ok(answer)
    }

    pub(super) fn handle_join(&mut self, setting: Setting<'_>, caller: Caller, join: &JoinRequest) {
        let Setting { now, nonce, room_bytes, .. } = setting;
        match self {
            Self::Classic(group) => group.handle_join(now, caller, join, nonce, room_bytes),
            Self::Consumer(group) if group.has_members() || check_join(join).is_err() => {
                group.handle_join(setting, caller, join);
            }
            Self::Consumer(group) => {
                let roster = Roster { generation: group.epoch(), ..Roster::default() };
                *self = Self::Classic(Group::restore(now, roster));
                self.handle_join(setting, caller, join);
            }
        }
    }

    pub(super) fn handle_sync(
        &mut self,
        now: Instant,
        caller: Caller,
        request: SyncRequest,
        room_bytes: usize,
    ) {
        match self {
            Self::Classic(group) => group.handle_sync(now, caller, request, room_bytes),
            Self::Consumer(group) => group.handle_sync(now, caller, request),
        }
    }

    pub(super) fn handle_heartbeat(
        &mut self,
        setting: Setting<'_>,
        who: &Membership,
    ) -> Result<(), Objection> {
        match self {
            Self::Classic(group) => group.handle_heartbeat(setting.now, who),
            Self::Consumer(group) => group.handle_heartbeat(setting, who),
        }
    }

    pub(super) fn handle_leave(&mut self, now: Instant, leavers: &mut [v1::Leaver]) {
        match self {
            Self::Classic(group) => group.handle_leave(now, leavers),
            Self::Consumer(group) => group.handle_leave(leavers),
        }
    }

    /// Whether `who` may move the pointers of these partitions.
    pub(super) fn handle_commit(
        &mut self,
        now: Instant,
        who: &Membership,
        keys: &[Key],
    ) -> Result<(), Objection> {
        match self {
            Self::Classic(group) => group.handle_commit(now, who),
            Self::Consumer(group) => group.check_commit(who, keys),
        }
    }

    /// Only the consumer protocol asks a member that reads pointers for its epoch.
    pub(super) fn check_epoch(&self, who: &Membership) -> Result<(), Objection> {
        match self {
            Self::Classic(_) => Ok(()),
            Self::Consumer(group) => group.check_epoch(who),
        }
    }

    /// The topics that members subscribe to, or `None` if they cannot be told.
    pub(super) fn subscriptions(&self) -> Option<BTreeSet<String>> {
        match self {
            Self::Classic(group) => group.subscriptions(),
            Self::Consumer(group) => Some(group.subscriptions()),
        }
    }

    pub(super) fn handle_timeout(&mut self, now: Instant) {
        either!(self, group => group.handle_timeout(now));
    }

    pub(super) fn take_effects(&mut self) -> Vec<Effect> {
        either!(self, group => group.take_effects())
    }

    pub(super) fn wake_at(&self) -> Option<Instant> {
        either!(self, group => group.wake_at())
    }

    pub(super) fn weight(&self) -> usize {
        either!(self, group => group.weight())
    }

    pub(super) fn has_members(&self) -> bool {
        either!(self, group => group.has_members())
    }

    pub(super) fn summary(&self, name: &str) -> v1::GroupSummary {
        either!(self, group => group.summary(name))
    }

    pub(super) fn describe(&self, name: &str) -> v1::DescribeGroupResponse {
        either!(self, group => group.describe(name))
    }
}
