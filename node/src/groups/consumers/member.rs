//! One member: what it has asked for, what it holds, and its way to its target.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use asof_proto::{
    TopicId,
    v1::{Ground, Objection},
};
use prost::Message;
use tokio::time::Instant;

use crate::{
    groups::{ledger::Key, limits::ITEM_BYTES},
    wire::{ConsumerProfile, ConsumerRecord, TopicShare},
};

/// The epoch of a static member that has stopped, and whose place is kept for its session.
pub(super) const AWAY: i32 = -2;

/// Partitions, each with the epoch at which the member was given it.
pub(super) type Holding = BTreeMap<Key, i32>;

pub(super) struct Member {
    pub profile: ConsumerProfile,
    pub epoch: i32,
    /// What the member still states if it missed the answer that raised its epoch.
    pub previous_epoch: i32,
    pub assigned: Holding,
    /// What it has been told to give up, and may still be reading.
    pub revoking: Holding,
    pub target: BTreeSet<Key>,
    /// The version of the directory at which its pattern was last matched.
    pub matched_version: Option<u64>,
    pub heard_at: Instant,
    /// Since when it has owed the group partitions, or if it is classic, a join.
    pub asked_at: Option<Instant>,
}

/// What came of [`Member::advance`].
#[derive(Default)]
pub(super) struct Step {
    pub is_changed: bool,
    pub is_reassigned: bool,
}

/// `partitions`, which are in order, by topic.
pub(super) fn shares(partitions: impl Iterator<Item = (Key, Option<i32>)>) -> Vec<TopicShare> {
    let mut shares = Vec::<TopicShare>::new();
    for ((TopicId(topic), partition), since) in partitions {
        if shares.last().is_none_or(|share| share.topic != topic) {
            shares.push(TopicShare { topic, ..TopicShare::default() });
        }
        if let Some(share) = shares.last_mut() {
            share.partitions.push(partition);
            share.since.extend(since);
        }
    }
    shares
}

pub(super) fn keys(shares: &[TopicShare]) -> impl Iterator<Item = Key> {
    shares.iter().flat_map(|share| share.partitions.iter().map(|&it| (TopicId(share.topic), it)))
}

impl ConsumerProfile {
    /// The topics that it subscribes to, perhaps with repeats.
    pub(super) fn names(&self) -> impl Iterator<Item = &str> {
        self.topics.iter().chain(&self.matches).map(String::as_str)
    }

    /// Whether an assignment that suits one suits the other.
    pub(super) fn asks_the_same(&self, other: &Self) -> bool {
        self.names().eq(other.names()) && self.assignor == other.assignor
    }

    pub(super) fn weight(&self, id: &str) -> usize {
        ITEM_BYTES + id.len() + self.encoded_len()
    }
}

impl Member {
    pub(super) fn new(now: Instant) -> Self {
        Self::restore(now, ConsumerRecord::default())
    }

    pub(super) fn restore(now: Instant, record: ConsumerRecord) -> Self {
        let holding = |shares: &[TopicShare]| {
            keys(shares).zip(shares.iter().flat_map(|share| share.since.iter().copied())).collect()
        };
        Self {
            profile: record.profile.unwrap_or_default(),
            epoch: record.epoch,
            previous_epoch: record.previous_epoch,
            assigned: holding(&record.assigned),
            revoking: holding(&record.revoking),
            target: keys(&record.target).collect(),
            matched_version: None,
            heard_at: now,
            asked_at: (!record.revoking.is_empty()).then_some(now),
        }
    }

    pub(super) fn record(&self) -> ConsumerRecord {
        let holding = |held: &Holding| shares(held.iter().map(|(&key, &since)| (key, Some(since))));
        ConsumerRecord {
            profile: Some(self.profile.clone()),
            epoch: self.epoch,
            previous_epoch: self.previous_epoch,
            assigned: holding(&self.assigned),
            revoking: holding(&self.revoking),
            target: shares(self.target.iter().map(|&key| (key, None))),
        }
    }

    pub(super) fn is_classic(&self) -> bool {
        self.profile.classic_protocol.is_some()
    }

    pub(super) fn expires_at(&self) -> Instant {
        let after = |at: Instant, ms: u32| at + Duration::from_millis(ms.into());
        let session = after(self.heard_at, self.profile.session_timeout_ms);
        let rebalance = self.asked_at.map(|at| after(at, self.profile.rebalance_timeout_ms));
        rebalance.map_or(session, |rebalance| rebalance.min(session))
    }

    pub(super) fn held(&self) -> impl Iterator<Item = &Key> {
        self.assigned.keys().chain(self.revoking.keys())
    }

    pub(super) fn held_since(&self, key: &Key) -> Option<i32> {
        self.assigned.get(key).or(self.revoking.get(key)).copied()
    }

    /// A classic member is not made to join again for the epoch alone.
    pub(super) fn is_settled(&self, group_epoch: i32) -> bool {
        (self.epoch == group_epoch || self.is_classic())
            && self.revoking.is_empty()
            && self.assigned.keys().eq(&self.target)
    }

    pub(super) fn check_epoch(&self, stated: i32) -> Result<(), Objection> {
        if stated == self.epoch && stated != AWAY {
            return Ok(());
        }
        let ground = match self.is_classic() {
            true => Ground::IllegalGeneration,
            false => Ground::StaleMemberEpoch,
        };
        Err(Objection::new(ground, format!("the member is at epoch {}, not {stated}", self.epoch)))
    }

    pub(super) fn aim_at(&mut self, target: BTreeSet<Key>) {
        self.target = target;
        // It reads nothing, so others need not wait for it.
        if self.epoch == AWAY {
            self.assigned.retain(|key, _| self.target.contains(key));
        }
    }

    pub(super) fn go_away(&mut self, now: Instant) {
        (self.epoch, self.heard_at, self.asked_at) = (AWAY, now, None);
        self.revoking.clear();
        self.assigned.retain(|key, _| self.target.contains(key));
    }

    /// `owned` is absent if the member has not said. `free` is what it may gain.
    pub(super) fn advance(
        &mut self,
        now: Instant,
        group_epoch: i32,
        owned: Option<&BTreeSet<Key>>,
        free: Vec<Key>,
    ) -> Step {
        let may_own = |held: &Holding| held.keys().any(|key| owned.is_none_or(|o| o.contains(key)));
        self.heard_at = now;
        if may_own(&self.revoking) {
            return Step::default();
        }
        let has_revoked = !self.revoking.is_empty();
        self.revoking = self.assigned.extract_if(.., |key, _| !self.target.contains(key)).collect();
        let is_reduced = !self.revoking.is_empty();
        self.asked_at = may_own(&self.revoking).then_some(now);
        if self.asked_at.is_some() {
            self.previous_epoch = self.epoch;
            return Step { is_changed: true, is_reassigned: true };
        }
        self.revoking.clear();
        let (is_raised, is_reassigned) =
            (self.epoch != group_epoch, is_reduced || !free.is_empty());
        if is_raised {
            (self.previous_epoch, self.epoch) = (self.epoch, group_epoch);
        }
        self.assigned.extend(free.into_iter().map(|key| (key, group_epoch)));
        Step { is_changed: has_revoked || is_raised || is_reassigned, is_reassigned }
    }
}
