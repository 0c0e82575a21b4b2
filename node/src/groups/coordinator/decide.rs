//! The gate for decisions. No I/O.
//!
//! Invariant: once a decision has moved a pointer, every later move of it is a decision too, and
//! starts where the one before ended. The pointer and the outputs change in one entry.

use std::time::Duration;

use asof_proto::{
    TopicId,
    v1::{self, Decision, DecisionId, DecisionKind, Ground, Objection, Reason, Refusal, Span},
};
use asof_raft::Bug;

use super::{Answer, Change, Coordinator, Moment, ruling};
use crate::{
    call::{invalid, quoted},
    groups::{
        leases::Lease,
        ledger::{self, Key},
        limits::{
            MAX_OWED_BYTES, MAX_OWED_BYTES_PER_TOPIC, MAX_POINTER_BYTES, check_group_id, full,
        },
        shard_of,
    },
    wire::{
        DecideCall, Decided, DecisionAnswer, DocketChange, Filing, Grant, LeaseCall, Leased,
        PointerRecord, PointerRecords, Revision, SeekCall, decision_answer::Kind as Said,
        decision_call::Kind as Asked, docket_change,
    },
};

fn key(span: &Span) -> Key {
    (TopicId(span.topic_id), span.partition)
}

fn refusal(objection: Objection) -> Refusal {
    invalid(objection.message)
}

impl Coordinator {
    pub(super) fn handle_decision(&mut self, moment: Moment, asked: Option<Asked>) -> Answer {
        let said = match asked {
            Some(Asked::Lease(call)) => self.lease(moment, call).map(Said::Leased),
            Some(Asked::Decide(call)) => self.decide(moment, *call).map(Said::Decided),
            Some(Asked::Renew(request)) => Ok(Said::Held(self.renew(moment, request))),
            Some(Asked::Seek(call)) => return ruling(self.seek(moment, call)),
            Some(Asked::Land(landing)) => {
                self.change_docket(docket_change::Kind::Land(landing));
                Ok(Said::Landed(true))
            }
            Some(Asked::Fence(fence)) => {
                if self.ledger.docket.fence(fence.topic) < fence.revision {
                    self.change_docket(docket_change::Kind::Fence(fence));
                }
                Ok(Said::Standing(self.ledger.docket.standing(fence.topic)))
            }
            Some(Asked::Tally(call)) => Ok(Said::Tally(self.ledger.docket.tally(&call.topics))),
            Some(Asked::Recall(number)) => {
                Ok(Said::Recollection(self.ledger.docket.recall(number)))
            }
            None => Err(Refusal::new(Reason::Busy, "the coordinator does not know that request")),
        };
        Answer::Decision(DecisionAnswer { kind: Some(said.unwrap_or_else(Said::Refused)) })
    }

    fn change_docket(&mut self, kind: docket_change::Kind) {
        self.change("", Change::Docket(DocketChange { kind: Some(kind) }));
    }

    /// Of the free partitions with undecided records, leases the one that has waited longest.
    fn lease(&mut self, moment: Moment, call: LeaseCall) -> Result<Leased, Refusal> {
        let LeaseCall { group, worker, lease_ms, starts_afresh, logs } = call;
        self.check_workable(&group)?;
        if starts_afresh && !worker.is_empty() {
            self.leases.void(&group, |lease| lease.worker == worker);
        }
        let pointer = |log: &Span| self.ledger.pointer(&group, key(log));
        let position = |log: &Span| pointer(log).map_or(log.start, |pointer| pointer.offset);
        let is_open = |(_, log): &(u32, &Span)| {
            position(log) < log.end && self.leases.is_free(moment.now, &group, key(log))
        };
        let last_decided = |(_, log): &(u32, &Span)| Some(pointer(log)?.decided.as_ref()?.number);
        let Some((index, log)) = (0..).zip(&logs).filter(is_open).min_by_key(last_decided) else {
            return Ok(Leased { grant: None, positions: logs.iter().map(position).collect() });
        };
        let (start, has_pointer) = (position(log), pointer(log).is_some());
        // Never 0, which stands for no lease.
        let token = (moment.nonce as u64).max(1);
        let duration = Duration::from_millis(lease_ms.into());
        let lease = Lease { token, worker, start, duration, renewed_at: moment.now };
        if !self.leases.grant(&group, key(log), lease) {
            return Err(Refusal::new(Reason::Busy, "the group's coordinator has too many leases"));
        }
        let grant = Grant { log: index, start, lease: token, has_pointer };
        Ok(Leased { grant: Some(grant), positions: Vec::new() })
    }

    fn check_workable(&self, group: &str) -> Result<(), Refusal> {
        self.room_for(group).map_err(refusal)?;
        if self.slots.get(group).is_some_and(|slot| slot.group.has_members()) {
            let message = format!(
                "the group {} has consumers, and cannot have workers as well",
                quoted(group)
            );
            return Err(Refusal::new(Reason::GroupActive, message));
        }
        Ok(())
    }

    fn renew(&mut self, moment: Moment, request: v1::RenewRequest) -> bool {
        let v1::Window { group, span, lease: token } = request.window.unwrap_or_default();
        let key = key(&span.unwrap_or_default());
        let Some(lease) = self.leases.held(&group, key, token) else { return false };
        lease.renewed_at = moment.now;
        if request.release {
            self.leases.void(&group, |lease| lease.token == token);
        }
        !request.release
    }

    fn decide(&mut self, moment: Moment, call: DecideCall) -> Result<DecisionId, Refusal> {
        let DecideCall { filing, revisions, keep_lease } = call;
        let mut filing = filing.unwrap_or_default();
        let decision = filing.decision.get_or_insert_default();
        let (group, token) = (decision.group.clone(), decision.lease);
        let window = decision.window.clone().unwrap_or_default();
        check_group_id(&group).map_err(refusal)?;

        let pointer = self.ledger.pointer(&group, key(&window));
        let last = pointer.filter(|it| it.offset == window.end).and_then(|it| it.decided.as_ref());
        if let Some(last) = last.filter(|it| (it.lease, it.start) == (token, window.start))
            && token != 0
        {
            return Ok(DecisionId { shard: shard_of(&group), number: last.number });
        }
        let token = match self.bug {
            Some(Bug::DecideWhenFenced) => {
                self.leases.latest(&group, key(&window)).unwrap_or(token)
            }
            _ => token,
        };
        let Some(lease) = self.leases.held(&group, key(&window), token) else {
            let message = format!(
                "the lease on {}/{} is void: the partition has been leased again, or the group has \
                 been moved or has a new coordinator",
                window.topic, window.partition
            );
            return Err(Refusal::new(Reason::WorkerFenced, message));
        };
        lease.renewed_at = moment.now;
        decision.worker.clone_from(&lease.worker);
        let position = pointer.map_or(lease.start, |pointer| pointer.offset);
        if window.start != position && self.bug != Some(Bug::DecideAnyWindow) {
            let message = format!(
                "the window starts at offset {}, and the group's pointer in {}/{} is at {position}",
                window.start, window.topic, window.partition
            );
            let refusal = Refusal::new(Reason::NotAtPointer, message);
            return Err(Refusal { start: Some(position), ..refusal });
        }
        self.check_room(&group, &window, &filing, &revisions)?;
        if !keep_lease {
            self.leases.void(&group, |lease| lease.token == token);
        }
        Ok(self.file(moment, filing))
    }

    fn check_room(
        &self,
        group: &str,
        window: &Span,
        filing: &Filing,
        revisions: &[Revision],
    ) -> Result<(), Refusal> {
        let busy = |message: String| Err(Refusal::new(Reason::Busy, message));
        self.check_workable(group)?;
        let is_new = self.ledger.pointer(group, key(window)).is_none_or(|it| it.decided.is_none());
        if is_new && self.ledger.pointer_bytes >= MAX_POINTER_BYTES {
            return Err(refusal(full("pointers")));
        }
        let docket = &self.ledger.docket;
        let outputs = filing.decision.iter().flat_map(|decision| &decision.outputs);
        for &Revision { topic, revision } in revisions {
            let name = outputs.clone().find(|it| it.topic_id == topic).map_or("", |it| &it.topic);
            // Its fence has gone with it, and the node that admitted the outputs may be behind.
            if self
                .catalog
                .as_ref()
                .is_some_and(|it| it.is_deleted(TopicId(topic)).unwrap_or(false))
            {
                let message = format!("the topic {name:?} was deleted");
                return Err(Refusal::new(Reason::UnknownTopic, message));
            } else if revision < docket.fence(topic) {
                return busy(format!("the settings of {name:?} changed meanwhile; try again"));
            } else if docket.bytes_owed_to(topic) >= MAX_OWED_BYTES_PER_TOPIC {
                return busy(format!("too many outputs are waiting to reach {name:?}; try again"));
            }
        }
        self.check_docket().or_else(|objection| busy(objection.message))
    }

    fn check_docket(&self) -> Result<(), Objection> {
        if self.ledger.docket.bytes() < MAX_OWED_BYTES {
            return Ok(());
        }
        let message = "the group's coordinator has too many decisions waiting for delivery; \
                       `asof status` shows which partitions are frozen";
        Err(Objection::new(Ground::Unavailable, message))
    }

    /// Numbers a decision and its outputs, and moves the pointer to its window's end.
    fn file(&mut self, moment: Moment, mut filing: Filing) -> DecisionId {
        let docket = &self.ledger.docket;
        let (number, mut position) =
            (docket.count(), docket.next_position().max(self.first_position));
        for parcel in &mut filing.parcels {
            (parcel.number, parcel.position) = (number, position);
            position = parcel.end_position();
        }
        let decision = filing.decision.get_or_insert_default();
        let (group, window) = (decision.group.clone(), decision.window.clone().unwrap_or_default());
        let id = DecisionId { shard: shard_of(&group), number };
        (decision.id, decision.timestamp) = (Some(id), moment.wall_clock_ms);
        if self.bug == Some(Bug::MisplacedLineage) {
            decision.window =
                Some(Span { start: window.start.saturating_sub(1), ..window.clone() });
        }
        let Span { topic, topic_id, partition, start, end } = window;
        let pointer = PointerRecord {
            topic: topic_id,
            partition,
            offset: end,
            time_ms: moment.wall_clock_ms,
            decided: Some(Box::new(Decided { number, lease: decision.lease, start, topic })),
            ..PointerRecord::default()
        };
        self.change(&group, Change::Set(PointerRecords { pointers: vec![pointer] }));
        self.change_docket(docket_change::Kind::File(Box::new(filing)));
        // A first decision is what makes a group of workers.
        self.with_group(&group, |_| ());
        id
    }

    /// Refuses to move or delete a pointer behind the back of its decisions.
    pub(in crate::groups) fn check_undecided(
        &self,
        group: &str,
        key: Key,
    ) -> Result<(), Objection> {
        if self.ledger.pointer(group, key).is_none_or(|pointer| pointer.decided.is_none()) {
            return Ok(());
        }
        let message = format!(
            "the group {} decides on this partition, so only a decision or `asof group seek` moves \
             its pointer",
            quoted(group)
        );
        Err(Objection::new(Ground::InvalidRequest, message))
    }

    /// The window of an operator's decision about a pointer, if decisions have moved it.
    fn window_at(pointer: &PointerRecord, end: u64) -> Option<Span> {
        let topic = pointer.decided.as_ref()?.topic.clone();
        let (topic_id, partition) = (pointer.topic, pointer.partition);
        Some(Span { topic, topic_id, partition, start: pointer.offset, end })
    }

    fn check_no_workers(&self, moment: Moment, group: &str) -> Result<(), Objection> {
        let Some((_, worker)) = self.leases.workers(moment.now, group).next() else {
            return Ok(());
        };
        let message = format!(
            "the worker {} has a window of the group {}; stop it, or wait for its lease to run out",
            quoted(worker),
            quoted(group)
        );
        Err(Objection::new(Ground::NonEmptyGroup, message))
    }

    fn record(&mut self, moment: Moment, decision: &Decision, windows: Vec<Span>) {
        self.leases.void(&decision.group, |_| true);
        for window in windows {
            let decision = Some(Decision { window: Some(window), ..decision.clone() });
            let archive = self.ledger.docket.archive();
            self.file(moment, Filing { decision, parcels: Vec::new(), archive });
        }
    }

    /// A commit from outside the group that may also move decided pointers, and says that it did.
    fn seek(&mut self, moment: Moment, call: SeekCall) -> Result<Vec<v1::Pointer>, Objection> {
        let mut commit = call.commit.unwrap_or_default();
        let group = commit.group.clone();
        self.check_no_workers(moment, &group)?;
        let mut all = commit.pointers.clone();
        let mut windows = Vec::new();
        commit.pointers.retain(|to| {
            let pointer = self.ledger.pointer(&group, ledger::key(to));
            let window = pointer.and_then(|pointer| Self::window_at(pointer, to.offset()));
            window.map(|window| windows.push(window)).is_none()
        });
        windows.retain(|window| window.start != window.end);
        if !windows.is_empty() {
            self.check_docket()?;
        }
        self.commit(moment, commit)?;
        let (kind, principal) = (DecisionKind::Seek.into(), call.principal);
        self.record(moment, &Decision { kind, group, principal, ..Decision::default() }, windows);
        all.iter_mut().for_each(|pointer| pointer.commit_time = moment.wall_clock_ms);
        Ok(all)
    }

    /// Records the end of a group's decisions, just before it is deleted.
    pub(super) fn close_decisions(&mut self, moment: Moment, group: &str) -> Result<(), Objection> {
        self.check_no_workers(moment, group)?;
        let pointers =
            self.ledger.groups.get(group).into_iter().flat_map(|it| it.pointers.values());
        let windows: Vec<_> = pointers.filter_map(|it| Self::window_at(it, it.offset)).collect();
        if !windows.is_empty() {
            self.check_docket()?;
        }
        let (kind, group) = (DecisionKind::GroupDeleted.into(), group.to_owned());
        self.record(moment, &Decision { kind, group, ..Decision::default() }, windows);
        Ok(())
    }
}
