//! Classic members in a group whose coordinator assigns, so that a group can change protocol one
//! member at a time, either way.
//!
//! Such a member's generation is its epoch. It is never the leader and never waits: a heartbeat
//! tells it to join again, its Join says what it still owns, and its Sync fetches the outcome.

use std::collections::BTreeSet;

use asof_proto::{
    consumer,
    v1::{
        Ground, GroupState, JoinRequest, JoinResponse, Membership, Objection, SyncRequest,
        SyncResponse,
    },
};
use tokio::time::Instant;

use super::{ConsumerGroup, Directory, Setting, member::Member};
use crate::{
    groups::{
        Caller,
        group::{Effect, check_join, rebalancing, refused_join, refused_sync, unknown_member},
    },
    wire::{ConsumerProfile, MemberRecord, Roster},
};

/// The member's profile, and what it says it owns, if it is a consumer.
fn read(record: &MemberRecord, protocol: &str) -> Option<(ConsumerProfile, consumer::Assignment)> {
    let subscription = record.metadata(protocol)?;
    let profile = ConsumerProfile {
        instance_id: record.instance_id.clone(),
        client_id: record.client_id.clone(),
        client_host: record.client_host.clone(),
        session_timeout_ms: record.session_timeout_ms,
        rebalance_timeout_ms: record.rebalance_timeout_ms,
        topics: consumer::decode_subscription(subscription)?.into_iter().collect(),
        classic_protocol: Some(protocol.to_owned()),
        ..ConsumerProfile::default()
    };
    Some((profile, consumer::decode_owned(subscription)?))
}

fn foreign() -> Objection {
    let message = "the group's members use the classic protocol in a way that the consumer \
                   protocol cannot stand in for; stop them first";
    Objection::new(Ground::GroupNotFound, message)
}

fn unsettled() -> Objection {
    Objection::new(Ground::Unavailable, "the group's classic members are rebalancing; try again")
}

impl ConsumerGroup {
    /// Takes over a classic group, with every member keeping what it has.
    pub(in crate::groups) fn adopt(
        now: Instant,
        roster: Roster,
        directory: &dyn Directory,
    ) -> Result<Self, Objection> {
        // As in Kafka, a new group is at epoch 1 before its first member raises it.
        let mut group = Self { epoch: roster.generation.max(1), ..Self::default() };
        if roster.members.is_empty() {
            return Ok(group);
        } else if roster.protocol_type != consumer::PROTOCOL_TYPE {
            return Err(foreign());
        } else if roster.state() != GroupState::Stable {
            return Err(unsettled());
        }
        let mut claims = Vec::new();
        for record in &roster.members {
            let (profile, owned) = read(record, &roster.protocol_name).ok_or_else(foreign)?;
            let given =
                consumer::decode_plain_assignment(&record.assignment).ok_or_else(foreign)?;
            let member = Member { profile, epoch: group.epoch, ..Member::new(now) };
            group.members.insert(record.id.clone(), member);
            claims.push((&record.id, given, owned));
        }
        let names = claims.iter().flat_map(|(_, given, _)| given.keys().map(String::as_str));
        group.layout = group.layout.revised(names.chain(group.names()).collect(), directory);

        let (epoch, mut taken) = (group.epoch, BTreeSet::new());
        for (id, given, _) in &claims {
            let member = group.members.get_mut(*id).ok_or_else(unknown_member)?;
            member.target = group.layout.keys(given);
            // This node has yet to hear of a partition, or the members of a deletion.
            if member.target.len() != given.values().map(BTreeSet::len).sum::<usize>() {
                return Err(unsettled());
            } else if !member.target.iter().all(|&key| taken.insert(key)) {
                return Err(foreign());
            }
            member.assigned = member.target.iter().map(|&key| (key, epoch)).collect();
        }
        // A cooperative member may be reading what the last generation took from it.
        for (id, _, owned) in &claims {
            let member = group.members.get_mut(*id).ok_or_else(unknown_member)?;
            let owed = group.layout.keys(owned).into_iter().filter(|&key| taken.insert(key));
            member.revoking = owed.map(|key| (key, epoch)).collect();
        }
        group.changed = group.members.keys().cloned().collect();
        (group.is_layout_changed, group.weight) = (true, group.weigh());
        Ok(group)
    }

    pub(in crate::groups) fn handle_join(
        &mut self,
        setting: Setting<'_>,
        caller: Caller,
        request: &JoinRequest,
    ) {
        let refused = |objection| refused_join(request.member_id.clone(), objection);
        let response = self.join(setting, request).unwrap_or_else(refused);
        self.effects.push(Effect::Joined(caller, response));
    }

    fn join(
        &mut self,
        setting: Setting<'_>,
        request: &JoinRequest,
    ) -> Result<JoinResponse, Objection> {
        check_join(request)?;
        let record = MemberRecord::requested(String::new(), request);
        let protocol = request.protocols.first().map(|protocol| protocol.name.clone());
        let (profile, owned) = (protocol.as_deref())
            .filter(|_| request.protocol_type == consumer::PROTOCOL_TYPE)
            .and_then(|protocol| read(&record, protocol))
            .ok_or_else(|| {
                let message = "the group's members are consumers, and this one is not";
                Objection::new(Ground::InconsistentProtocol, message)
            })?;

        let instance = request.instance_id.as_deref();
        let mut id = request.member_id.clone();
        if id.is_empty() {
            id = format!("{}-{:032x}", instance.unwrap_or(&request.client_id), setting.nonce);
            if instance.is_none() && request.require_member_id {
                let objection = Objection::new(Ground::MemberIdRequired, "join again with this id");
                return Ok(refused_join(id, objection));
            }
        } else if instance.is_some() {
            self.identify(&id, instance)?;
        }
        let previous = instance.and_then(|it| self.holder_of(it)).unwrap_or(&id).to_owned();
        self.enrol(setting, &id, &previous, profile)?;
        self.follow_topics(setting);
        let owned = self.layout.keys(&owned);
        self.reconcile(setting.now, &id, Some(&owned));
        Ok(JoinResponse {
            generation: self.identify(&id, None)?.epoch,
            protocol_type: Some(request.protocol_type.clone()),
            protocol_name: protocol,
            member_id: id,
            ..JoinResponse::default()
        })
    }

    /// Hears from a classic member at its present generation.
    fn touch(&mut self, now: Instant, who: &Membership) -> Result<(), Objection> {
        let member = self.identify(&who.member_id, who.instance_id.as_deref())?;
        if !member.is_classic() {
            return Err(unknown_member());
        }
        member.check_epoch(who.generation)?;
        self.members.entry(who.member_id.clone()).and_modify(|member| member.heard_at = now);
        Ok(())
    }

    pub(in crate::groups) fn handle_sync(
        &mut self,
        now: Instant,
        caller: Caller,
        request: SyncRequest,
    ) {
        let who = request.member.unwrap_or_default();
        let synced = self.touch(now, &who).and_then(|()| {
            let member = self.identify(&who.member_id, None)?;
            Ok(SyncResponse {
                objection: None,
                protocol_type: Some(consumer::PROTOCOL_TYPE.to_owned()),
                protocol_name: member.profile.classic_protocol.clone(),
                assignment: self.layout.names().encode(member.assigned.keys()),
            })
        });
        self.effects.push(Effect::Synced(caller, synced.unwrap_or_else(refused_sync)));
    }

    pub(in crate::groups) fn handle_heartbeat(
        &mut self,
        setting: Setting<'_>,
        who: &Membership,
    ) -> Result<(), Objection> {
        self.touch(setting.now, who)?;
        self.follow_topics(setting);
        let member = self.identify(&who.member_id, None)?;
        let must_join = member.asked_at.is_some()
            || !member.revoking.is_empty()
            || member.assigned.keys().any(|key| !member.target.contains(key))
            || !self.free_for(member).is_empty();
        if !must_join {
            return Ok(());
        }
        let member = self.members.get_mut(&who.member_id).ok_or_else(unknown_member)?;
        member.asked_at.get_or_insert(setting.now);
        Err(rebalancing())
    }
}
