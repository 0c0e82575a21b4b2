//! The protocol's one request, by which a member joins, stays, hands over and leaves.

use std::collections::BTreeSet;

use asof_proto::v1::{Ground, Membership, Objection};

use super::{
    ConsumerGroup, Setting,
    assign::Assignor,
    invalid,
    member::{AWAY, Member, keys, shares},
};
use crate::{
    call::quoted,
    groups::{
        group::unknown_member,
        ledger::Key,
        limits::{MAX_NAME_BYTES, MAX_PATTERN_BYTES},
    },
    wire::{Beat, BeatAnswer, ConsumerProfile, PatternMatches, TopicShares},
};

const JOINING: i32 = 0;
const LEAVING: i32 = -1;
/// A member hears that it must give up a partition only by asking.
const SETTLED_INTERVAL_MS: u32 = 2_000;
/// For one that waits for a partition, or has one to give up.
const UNSETTLED_INTERVAL_MS: u32 = 200;

impl Beat {
    pub(in crate::groups) fn is_joining(&self) -> bool {
        self.member.as_ref().is_none_or(|who| who.generation == JOINING)
    }

    fn is_leaving(&self) -> bool {
        self.member.as_ref().is_some_and(|who| who.generation < JOINING)
    }

    /// A member says everything again after an error, which may have hidden an assignment.
    fn is_full(&self) -> bool {
        self.rebalance_timeout_ms.is_some() && self.is_subscribing() && self.owned.is_some()
    }

    fn is_subscribing(&self) -> bool {
        self.topics.is_some() || self.pattern.is_some()
    }
}

/// What can be said against a heartbeat without looking at its group.
pub(in crate::groups) fn check_beat(beat: &Beat) -> Result<(), Objection> {
    let who = beat.member.clone().unwrap_or_default();
    let ids = || [&beat.group].into_iter().chain(&who.instance_id).chain(&beat.rack_id);
    let mut names = ids().chain([&who.member_id, &beat.client_id]);
    if ids().any(|id| id.trim().is_empty()) {
        return Err(invalid("a group, instance or rack id cannot be empty"));
    } else if names.any(|name| name.len() > MAX_NAME_BYTES) {
        return Err(invalid(format!("ids have at most {MAX_NAME_BYTES} bytes")));
    } else if beat.pattern.as_ref().is_some_and(|pattern| pattern.len() > MAX_PATTERN_BYTES) {
        return Err(invalid(format!("a pattern has at most {MAX_PATTERN_BYTES} bytes")));
    }
    let owns_nothing = beat.owned.as_ref().is_some_and(|owned| owned.topics.is_empty());
    match who.generation {
        JOINING if beat.is_full() && owns_nothing => {}
        JOINING => {
            return Err(invalid(
                "a member joins with a rebalance timeout, topics or a pattern, and an empty list \
                 of partitions",
            ));
        }
        ..AWAY => return Err(invalid(format!("{} is not a member epoch", who.generation))),
        AWAY if who.instance_id.is_none() => {
            return Err(invalid("only a member with an instance id can leave for a while"));
        }
        _ if who.member_id.is_empty() => return Err(invalid("the member id is missing")),
        _ => {}
    }
    match beat.assignor.as_deref().filter(|name| Assignor::named(name).is_none()) {
        Some(name) => {
            let known = Assignor::ALL.map(Assignor::name).join(" and ");
            let message = format!("there is no assignor {}, only {known}", quoted(name));
            Err(Objection::new(Ground::UnsupportedAssignor, message))
        }
        None => Ok(()),
    }
}

fn sorted(mut names: Vec<String>) -> Vec<String> {
    names.sort_unstable();
    names.dedup();
    names
}

impl ConsumerProfile {
    /// Takes in what `beat` says. Returns whether it says what the pattern matches.
    fn update(&mut self, beat: &Beat) -> bool {
        self.rack_id = beat.rack_id.clone().or(self.rack_id.take());
        self.assignor = beat.assignor.clone().or(self.assignor.take());
        self.client_id.clone_from(&beat.client_id);
        self.client_host.clone_from(&beat.client_host);
        self.session_timeout_ms = beat.session_timeout_ms;
        self.rebalance_timeout_ms = beat.rebalance_timeout_ms.unwrap_or(self.rebalance_timeout_ms);
        if let Some(topics) = &beat.topics {
            self.topics = sorted(topics.names.clone());
        }
        if let Some(pattern) = beat.pattern.as_ref().filter(|&pattern| *pattern != self.pattern) {
            (self.pattern, self.matches) = (pattern.clone(), Vec::new());
        }
        let matches = beat.matches.as_ref().filter(|matches| matches.pattern == self.pattern);
        let Some(matches) = matches else { return false };
        if matches.version.is_some() {
            self.matches.clear();
        }
        self.matches = sorted([&self.matches[..], &matches.topics[..]].concat());
        true
    }
}

/// Whether a heartbeat can be from the member as the coordinator knows it.
fn check_stated_epoch(
    member: &Member,
    stated: i32,
    owned: Option<&BTreeSet<Key>>,
) -> Result<(), Objection> {
    let has_missed_an_answer = stated < member.epoch
        && stated == member.previous_epoch
        && owned.is_some_and(|owned| owned.iter().all(|key| member.assigned.contains_key(key)));
    if !member.is_classic() && (stated == member.epoch || has_missed_an_answer) {
        return Ok(());
    }
    let message = format!(
        "the member is at epoch {}, not {stated}; it must give up its partitions and join again",
        member.epoch
    );
    Err(Objection::new(Ground::FencedMemberEpoch, message))
}

impl ConsumerGroup {
    /// `beat` has passed [`check_beat`].
    pub(in crate::groups) fn handle_beat(
        &mut self,
        setting: Setting<'_>,
        beat: &Beat,
    ) -> Result<BeatAnswer, Objection> {
        let mut who = beat.member.clone().unwrap_or_default();
        if beat.is_leaving() {
            return self.depart(setting, who);
        } else if who.member_id.is_empty() {
            who.member_id = format!("{:032x}", setting.nonce);
        }
        let owned = beat.owned.as_ref().map(|owned| keys(&owned.topics).collect());
        let previous = self.place_of(&who, owned.as_ref())?;

        // A member that joins states everything, so nothing of an earlier profile remains.
        let old = self.members.get(&previous).filter(|_| !beat.is_joining());
        let mut profile = match old {
            Some(old) => old.profile.clone(),
            None => ConsumerProfile { instance_id: who.instance_id, ..ConsumerProfile::default() },
        };
        let (is_matched, version) = (profile.update(beat), Some(setting.directory.version()));
        let is_known =
            |old: &Member| old.profile.pattern == profile.pattern && old.matched_version == version;
        if !(is_matched || profile.pattern.is_empty() || old.is_some_and(is_known)) {
            let unmatched = PatternMatches { pattern: profile.pattern, version, topics: vec![] };
            return Ok(BeatAnswer { unmatched: Some(unmatched), ..BeatAnswer::default() });
        }

        let id = who.member_id;
        self.enrol(setting, &id, &previous, profile)?;
        self.follow_topics(setting);
        let is_reassigned = self.reconcile(setting.now, &id, owned.as_ref());
        let member = self.members.get_mut(&id).ok_or_else(unknown_member)?;
        if is_matched {
            member.matched_version = beat.matches.as_ref().and_then(|matches| matches.version);
        }
        let interval_ms = match member.is_settled(self.epoch) {
            true => SETTLED_INTERVAL_MS.min(beat.session_timeout_ms / 3),
            false => UNSETTLED_INTERVAL_MS,
        };
        let assigned = member.assigned.keys().map(|&key| (key, None));
        let is_due = is_reassigned || beat.is_full();
        let assignment = is_due.then(|| TopicShares { topics: shares(assigned) });
        Ok(BeatAnswer {
            member_id: id,
            epoch: member.epoch,
            interval_ms,
            assignment,
            ..<_>::default()
        })
    }

    /// The id under which `who`'s place is kept, if it has one.
    fn place_of(
        &self,
        who: &Membership,
        owned: Option<&BTreeSet<Key>>,
    ) -> Result<String, Objection> {
        let (id, instance) = (&who.member_id, who.instance_id.as_deref());
        if who.generation != JOINING {
            check_stated_epoch(self.identify(id, instance)?, who.generation, owned)?;
            return Ok(id.clone());
        }
        let Some(holder) = instance.and_then(|instance| self.holder_of(instance)) else {
            return Ok(id.clone());
        };
        // A classic static member stops without a word.
        let is_gone = |member: &Member| member.epoch == AWAY || member.is_classic();
        if holder == id || self.members.get(holder).is_some_and(is_gone) {
            return Ok(holder.to_owned());
        }
        let message = "a member with this instance id has not left, and its session has not ended";
        Err(Objection::new(Ground::UnreleasedInstance, message))
    }

    fn depart(&mut self, setting: Setting<'_>, who: Membership) -> Result<BeatAnswer, Objection> {
        let Membership { member_id, instance_id, generation: epoch } = who;
        self.identify(&member_id, instance_id.as_deref())?;
        if epoch == LEAVING {
            self.remove([member_id.clone()].into());
        } else if let Some(member) = self.members.get_mut(&member_id) {
            member.go_away(setting.now);
            self.changed.insert(member_id.clone());
        }
        Ok(BeatAnswer { member_id, epoch, ..BeatAnswer::default() })
    }
}
