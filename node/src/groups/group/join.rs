//! Joining: how members come in, and how a generation is formed from them.

use std::time::Duration;

use asof_proto::{
    consumer,
    v1::{Ground, JoinRequest, JoinResponse, JoinedMember, Objection},
};
use tokio::time::Instant;

use super::{
    Effect, Group, Phase, fenced,
    member::{self, Member, select_protocol},
    rebalancing, refused_join,
};
use crate::{
    groups::{
        Caller,
        limits::{MAX_MEMBERS, check_growth, too_many_members},
    },
    wire::MemberRecord,
};

/// How long an empty group waits after each newcomer, so that workers that are started
/// together share one rebalance.
pub(super) const GATHER_DELAY: Duration = Duration::from_millis(300);

impl Group {
    /// `nonce` makes a new member's id unique. `room_bytes` is how much the shard lets the
    /// group grow.
    pub(in crate::groups) fn handle_join(
        &mut self,
        now: Instant,
        caller: Caller,
        request: &JoinRequest,
        nonce: u128,
        room_bytes: usize,
    ) {
        match self.join(now, caller, request, nonce, room_bytes) {
            Ok(()) => self.try_complete_join(now),
            Err(objection) => {
                let response = refused_join(request.member_id.clone(), objection);
                self.effects.push(Effect::Joined(caller, response));
            }
        }
    }

    fn join(
        &mut self,
        now: Instant,
        caller: Caller,
        request: &JoinRequest,
        nonce: u128,
        room_bytes: usize,
    ) -> Result<(), Objection> {
        member::check(request)?;
        self.check_protocols(request)?;
        let instance = request.instance_id.as_deref();
        let is_new = request.member_id.is_empty();
        let (id, previous) = if is_new {
            let id = format!("{}-{nonce:032x}", instance.unwrap_or(&request.client_id));
            (id, instance.and_then(|instance| self.holder_of(instance)).map(str::to_owned))
        } else if instance.is_none() && self.pending.contains_key(&request.member_id) {
            (request.member_id.clone(), None)
        } else {
            self.identify(&request.member_id, instance)?;
            (request.member_id.clone(), Some(request.member_id.clone()))
        };

        let mut record = MemberRecord::requested(id, request);
        let old = previous.as_ref().and_then(|id| self.members.get(id)).map(|old| &old.record);
        if let Some(old) = old {
            // Until the leader replaces it, the old assignment keeps the room for the next.
            record.assignment = old.assignment.clone();
            record.instance_id.clone_from(&old.instance_id);
        } else if is_new && self.members.len() + self.pending.len() >= MAX_MEMBERS {
            return Err(too_many_members());
        }
        let growth = record.weight().saturating_sub(old.map_or(0, MemberRecord::weight));
        check_growth(self.weight(), growth, room_bytes)?;

        match previous {
            Some(previous) if is_new => self.replace(now, caller, &previous, record, request),
            Some(_) => self.rejoin(now, caller, record),
            None if is_new && instance.is_none() && request.require_member_id => {
                let session = Duration::from_millis(request.session_timeout_ms.into());
                self.pending.insert(record.id.clone(), now + session);
                let objection = Objection::new(Ground::MemberIdRequired, "join again with this id");
                self.effects.push(Effect::Joined(caller, refused_join(record.id, objection)));
            }
            None => self.admit(now, caller, record, &request.protocol_type),
        }
        Ok(())
    }

    fn check_protocols(&self, request: &JoinRequest) -> Result<(), Objection> {
        let is_shared = |name| self.records().all(|record| record.metadata(name).is_some());
        if self.members.is_empty()
            || (request.protocol_type == self.protocol_type
                && request.protocols.iter().any(|protocol| is_shared(&protocol.name)))
        {
            return Ok(());
        }
        let message = format!(
            "the member shares no protocol with the group, whose type is {:?} and which last \
             chose {:?}",
            self.protocol_type, self.protocol_name
        );
        Err(Objection::new(Ground::InconsistentProtocol, message))
    }

    fn admit(&mut self, now: Instant, caller: Caller, record: MemberRecord, protocol_type: &str) {
        self.pending.remove(&record.id);
        if self.members.is_empty() {
            self.protocol_type = protocol_type.to_owned();
            self.leader.clone_from(&record.id);
        }
        let id = record.id.clone();
        self.members.insert(id.clone(), Member::new(now, record));
        self.wait_for_generation(now, caller, &id);
        if let Phase::Preparing { deadline, gather_until: Some(until) } = &mut self.phase {
            *until = (now + GATHER_DELAY).min(*deadline);
        }
    }

    fn rejoin(&mut self, now: Instant, caller: Caller, record: MemberRecord) {
        let id = record.id.clone();
        let Some(member) = self.members.get_mut(&id) else { return };
        member.touch(now);
        let is_unchanged = member.record.protocols == record.protocols;
        // A leader joins a stable group again when it sees a reason to, such as new partitions.
        // Anyone else who brings nothing new has only lost an answer.
        let is_repeat = match self.phase {
            Phase::Completing => is_unchanged,
            Phase::Stable => is_unchanged && id != self.leader,
            Phase::Empty | Phase::Preparing { .. } => false,
        };
        if is_repeat {
            self.effects.push(Effect::Joined(caller, self.welcome(&id)));
        } else {
            member.record = record;
            self.wait_for_generation(now, caller, &id);
        }
    }

    /// A static member has restarted. It takes its old place under a new id, which fences the old.
    fn replace(
        &mut self,
        now: Instant,
        caller: Caller,
        previous: &str,
        record: MemberRecord,
        request: &JoinRequest,
    ) {
        let Some(old) = self.dismiss(previous, &fenced()) else { return };
        let id = record.id.clone();
        let has_new_topics =
            self.protocol_type == consumer::PROTOCOL_TYPE && old.record.topics() != record.topics();
        self.members.insert(id.clone(), Member::new(now, record));
        let leads = self.leader == previous;
        if leads {
            self.leader.clone_from(&id);
        }
        if self.phase != Phase::Stable || has_new_topics || self.selection() != self.protocol_name {
            return self.wait_for_generation(now, caller, &id);
        }
        self.members.entry(id.clone()).and_modify(|member| member.has_synced = old.has_synced);
        self.record();
        let mut response = self.welcome(&id);
        if leads && request.can_skip_assignment {
            response.skip_assignment = true;
        } else if leads {
            // Told that it leads, it would make assignments that nobody would receive.
            (response.leader, response.members) = (previous.to_owned(), Vec::new());
        }
        self.effects.push(Effect::Joined(caller, response));
    }

    fn wait_for_generation(&mut self, now: Instant, caller: Caller, id: &str) {
        self.prepare_rebalance(now);
        if let Some(earlier) = self.members.get_mut(id).and_then(|m| m.joining.replace(caller)) {
            self.effects.push(Effect::Joined(earlier, refused_join(id.into(), rebalancing())));
        }
    }

    pub(super) fn prepare_rebalance(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Preparing { .. }) {
            return;
        }
        let gather_until = (self.phase == Phase::Empty).then_some(now);
        self.phase = Phase::Preparing { deadline: now + self.rebalance_timeout(), gather_until };
        self.sync_by = None;
        self.release_syncs(now, Some(rebalancing()));
    }

    pub(super) fn try_complete_join(&mut self, now: Instant) {
        let Phase::Preparing { deadline, gather_until } = &mut self.phase else { return };
        gather_until.take_if(|until| *until <= now);
        let has_joined = |member: &Member| member.joining.is_some();
        let is_everyone_in = self.pending.is_empty() && self.members.values().all(has_joined);
        if now < *deadline && (gather_until.is_some() || !is_everyone_in) {
            return;
        }
        // A static member keeps its place until its session ends.
        self.remove_all(now, |member| !has_joined(member) && member.record.instance_id.is_none());
        if !self.members.get(&self.leader).is_some_and(has_joined) {
            match self.members.iter().find(|(_, member)| has_joined(member)) {
                Some((id, _)) => self.leader.clone_from(id),
                None if self.members.is_empty() => self.leader.clear(),
                None => {
                    let deadline = now + self.rebalance_timeout();
                    self.phase = Phase::Preparing { deadline, gather_until: None };
                    return;
                }
            }
        }
        self.form_generation(now);
    }

    fn form_generation(&mut self, now: Instant) {
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol_name = self.selection();
        self.phase = if self.members.is_empty() { Phase::Empty } else { Phase::Completing };
        self.sync_by = self.has_members().then(|| now + self.rebalance_timeout());
        self.record();
        let mut joined = Vec::new();
        for (id, member) in &mut self.members {
            member.has_synced = false;
            if let Some(caller) = member.joining.take() {
                member.touch(now);
                joined.push((caller, id.clone()));
            }
        }
        for (caller, id) in joined {
            self.effects.push(Effect::Joined(caller, self.welcome(&id)));
        }
    }

    fn selection(&self) -> String {
        select_protocol(&self.records().collect::<Vec<_>>()).unwrap_or_default().to_owned()
    }

    /// The current generation, as it is told to the member `id`.
    fn welcome(&self, id: &str) -> JoinResponse {
        let introduce = |record: &MemberRecord| JoinedMember {
            member_id: record.id.clone(),
            instance_id: record.instance_id.clone(),
            metadata: record.metadata(&self.protocol_name).cloned().unwrap_or_default(),
        };
        JoinResponse {
            objection: None,
            generation: self.generation,
            protocol_type: Some(self.protocol_type.clone()),
            protocol_name: Some(self.protocol_name.clone()),
            leader: self.leader.clone(),
            member_id: id.to_owned(),
            members: match id == self.leader {
                true => self.records().map(introduce).collect(),
                false => Vec::new(),
            },
            skip_assignment: false,
        }
    }
}
