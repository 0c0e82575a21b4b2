//! Making, describing, reading and deleting cuts. `catalog::cuts` has the rules for their hold,
//! and `positions` finds where they lie.
//!
//! Invariant: a caller learns of a cut only if it may describe all of the cut's topics, or names
//! the cut to read a topic that it may read.

mod positions;
mod transactions;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use asof_log::LogIndex;
use asof_proto::{
    GroupId,
    v1::{self, Reason, Refusal},
};
use asof_raft::Bug;
use tokio::time::{Instant, sleep_until};

use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy, effectless, invalid, quoted, view_failed},
    catalog::cuts::{check_cut_name, unknown_cut},
    wire::{
        CutChange, CutPartitionRecord, CutRecord, CutTopicRecord, TopicRecord,
        cut_change::Kind as Change, metadata_command::Kind, reply, request,
    },
};

const MAX_TOPICS: usize = 1000;
const MAX_PARTITIONS: u64 = 20_000;
/// The longest that one attempt to make a cut may take, whatever its caller's timeout.
const ATTEMPT_MS: u32 = 60_000;
/// How long a reader waits for one replica to catch up with a cut, before it asks the next.
const LAG_MS: u32 = 1_000;
/// How long a draft is left alone after its maker must have given up.
const DRAFT_GRACE_MS: u64 = 2_000;

fn check_partitions(count: u64) -> Result<(), Refusal> {
    if count > MAX_PARTITIONS {
        return Err(invalid(format!("a cut has at most {MAX_PARTITIONS} partitions, not {count}")));
    }
    Ok(())
}

impl Node {
    /// Fixes a named position across topics.
    pub async fn create_cut(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::CreateCutRequest,
    ) -> Result<v1::Cut, CallError> {
        self.check_login(caller)?;
        let v1::CreateCutRequest { name, topics, request_id, timeout_ms } = request;
        let names = BTreeSet::from_iter(topics);
        if !(1..=MAX_TOPICS).contains(&names.len()) {
            return Err(invalid(format!("a cut names from 1 to {MAX_TOPICS} topics")).into());
        }
        names.iter().try_for_each(|topic| self.authorize_hold(caller, topic))?;
        check_cut_name(&name)?;
        let deadline = Deadline::after_ms(timeout_ms.min(ATTEMPT_MS));
        self.require_level(2, "a cut", deadline).await?;
        self.sync_metadata(deadline).await?;
        if let Some(existing) = self.catalog.cut(&name).map_err(view_failed)? {
            existing.check_made_by(request_id)?;
            return Ok(self.visible_cut(caller, &name)?.describe());
        }

        let (id, patience_ms) = (self.host.env().random().max(1), deadline.remaining_ms());
        let mut draft = CutRecord { id, name, request_id, patience_ms, ..CutRecord::default() };
        let mut partitions = 0;
        for name in names {
            let topic = self.find_topic(&name, 0, deadline).await?;
            partitions += u64::from(topic.partitions);
            draft.topics.push(CutTopicRecord { name, id: topic.id, partitions: Vec::new() });
        }
        check_partitions(partitions)?;
        let name = draft.name.clone();
        if let Err(error) = Box::pin(self.make_cut(draft, deadline)).await {
            // If there is no time left for this, the draft is abandoned a little later.
            let abandon = self.change_cut(Change::Abandon(id), Deadline::after_ms(0));
            drop(deadline.within(abandon).await);
            return Err(error);
        }
        let made = async {
            self.sync_metadata(deadline).await?;
            self.visible_cut(caller, &name)
        };
        let unsure = |why| CallError::Unknown(format!("the cut was made, but then: {why}"));
        Ok(made.await.map_err(unsure)?.describe())
    }

    async fn make_cut(
        self: &Arc<Self>,
        mut cut: CutRecord,
        deadline: Deadline,
    ) -> Result<(), CallError> {
        self.change_cut(Change::Begin(cut.clone()), deadline).await.map_err(effectless)?;
        self.sync_metadata(deadline).await?;
        let mut topics = Vec::new();
        for held in &cut.topics {
            topics.push(self.find_topic(&held.name, held.id, deadline).await?);
        }
        let positions = self.cut_positions(&topics, deadline).await?;
        for (held, partitions) in cut.topics.iter_mut().zip(positions) {
            held.partitions = partitions;
        }
        (cut.time_ms, cut.patience_ms) = (self.host.env().wall_clock_ms(), 0);
        self.change_cut(Change::Finish(cut), deadline).await
    }

    /// The cuts that the caller may know of, as of a quorum check.
    pub async fn list_cuts(
        &self,
        caller: &Caller,
        request: v1::ListCutsRequest,
    ) -> Result<v1::ListCutsResponse, Refusal> {
        self.check_login(caller)?;
        self.sync_metadata(Deadline::after_ms(request.timeout_ms)).await?;
        let mut cuts = self.catalog.cuts().map_err(view_failed)?;
        cuts.retain(|cut| self.may_know(caller, cut));
        Ok(v1::ListCutsResponse { cuts: cuts.iter().map(CutRecord::describe).collect() })
    }

    /// One cut. If this node knows it, no quorum is needed.
    pub async fn describe_cut(
        &self,
        caller: &Caller,
        request: v1::DescribeCutRequest,
    ) -> Result<v1::Cut, Refusal> {
        self.check_login(caller)?;
        let cut = self.find_cut(&request.name, Deadline::after_ms(request.timeout_ms)).await?;
        let cut = cut.filter(|cut| self.may_know(caller, cut));
        let mut cut = cut.ok_or_else(|| unknown_cut(&request.name))?;
        if Bug::CutMoves.is_planted(self.host.env()) {
            for held in &mut cut.topics {
                let Ok(Some(topic)) = self.catalog.topic(&held.name) else { continue };
                for (range, partition) in held.partitions.iter_mut().zip(0..) {
                    let here = self.partition(topic.group(partition));
                    range.end = here.map_or(range.end, |here| here.position().end.0);
                }
            }
        }
        Ok(cut.describe())
    }

    /// Deletes a cut, which ends its hold.
    pub async fn delete_cut(
        &self,
        caller: &Caller,
        request: v1::DeleteCutRequest,
    ) -> Result<v1::DeleteCutResponse, CallError> {
        self.check_login(caller)?;
        check_cut_name(&request.name)?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        self.sync_metadata(deadline).await?;
        let existing = self.catalog.cut(&request.name).map_err(view_failed)?;
        if request.id != 0 && existing.is_none_or(|cut| cut.id != request.id) {
            return Ok(v1::DeleteCutResponse {});
        }
        let CutRecord { id, name, topics, .. } = self.visible_cut(caller, &request.name)?;
        topics.iter().try_for_each(|topic| self.authorize_hold(caller, &topic.name))?;
        let id = if request.id == 0 { id } else { request.id };
        self.change_cut(Change::Delete(CutRecord { id, name, ..<_>::default() }), deadline).await?;
        Ok(v1::DeleteCutResponse {})
    }

    /// What the cut called `name` holds of `target`, for a caller that may read it.
    pub(super) async fn held_range(
        &self,
        name: &str,
        topic: &TopicRecord,
        target: &Target,
        deadline: Deadline,
    ) -> Result<CutPartitionRecord, Refusal> {
        let cut = self.find_cut(name, deadline).await?.unwrap_or_default();
        let held = cut.topics.iter().find(|held| held.id == topic.id).ok_or_else(|| {
            let (name, topic) = (quoted(name), &topic.name);
            let message =
                format!("there is no cut {name} of {topic:?}; `asof cut list` shows them");
            Refusal::new(Reason::UnknownCut, message)
        })?;
        let Some(held) = held.partitions.get(target.group.partition as usize) else {
            return Ok(CutPartitionRecord::default());
        };
        let mut held = held.clone();
        if let Some(here) = self.readable(target.group) {
            // A replica that lags could still show what was removed before the cut was made.
            let applied = deadline.within(here.replica.wait_applied(LogIndex(held.index))).await;
            if applied != Some(true) {
                return Err(busy(format!("this node's replica of {target} is behind")));
            }
            if Bug::CutMoves.is_planted(self.host.env()) {
                held.end = here.position().stable.0;
            }
        }
        Ok(held)
    }

    /// Asks the leader, or else any other replica that has applied its log as far as a cut's `index`.
    pub(super) async fn ask_as_of(
        &self,
        target: &Target,
        index: u64,
        question: request::Kind,
    ) -> Result<reply::Kind, Refusal> {
        let (leader, mut holders) = (self.host.leader(target.group), self.holders_up(target));
        holders.sort_by_key(|&node| Some(node) != leader);
        let mut answer = Err(self.frozen(target));
        for node in holders {
            let (wait, patience) = (request::Kind::AwaitApplied(index), Deadline::after_ms(LAG_MS));
            if self.ask(node, target.group, wait, patience).await.is_ok() {
                answer =
                    self.ask(node, target.group, question.clone(), Deadline::after_ms(0)).await;
                if answer.is_ok() {
                    break;
                }
            }
        }
        answer
    }

    /// The latest cut of this name if there is a quorum to ask, or else the one that this node knows.
    async fn find_cut(&self, name: &str, deadline: Deadline) -> Result<Option<CutRecord>, Refusal> {
        check_cut_name(name)?;
        let lookup = || self.catalog.cut(name).map_err(view_failed);
        match lookup()? {
            None => self.sync_metadata(deadline).await?,
            Some(known) if self.host.leader(GroupId::METADATA).is_none() => return Ok(Some(known)),
            Some(_) => self.refresh_metadata(deadline).await?,
        }
        lookup()
    }

    fn visible_cut(&self, caller: &Caller, name: &str) -> Result<CutRecord, Refusal> {
        let cut = self.catalog.cut(name).map_err(view_failed)?;
        cut.filter(|cut| self.may_know(caller, cut)).ok_or_else(|| unknown_cut(name))
    }

    fn may_know(&self, caller: &Caller, cut: &CutRecord) -> bool {
        let may_describe = |name| self.allows(caller, Operation::Describe, Resource::Topic(name));
        cut.topics.iter().all(|topic| may_describe(&topic.name))
    }

    /// A cut overrides a topic's retention, and shows its offsets.
    fn authorize_hold(&self, caller: &Caller, topic: &str) -> Result<(), Refusal> {
        self.authorize(caller, Operation::AlterConfigs, Resource::Topic(topic))?;
        self.authorize(caller, Operation::Describe, Resource::Topic(topic))
    }

    async fn change_cut(&self, change: Change, deadline: Deadline) -> Result<(), CallError> {
        let change = Kind::Cut(CutChange { kind: Some(change) });
        Box::pin(self.change_metadata(change, deadline)).await.map(drop)
    }

    /// Abandons the drafts whose makers have died or run out of time. Each node counts from when it
    /// first saw one, so no clocks are compared; and abandoning one early would only cost a retry.
    pub(crate) async fn keep_drafts_brief(self: Arc<Self>) {
        let mut version = self.catalog.version.subscribe();
        let mut due = Vec::<(Instant, u64)>::new();
        let grace = Duration::from_millis(DRAFT_GRACE_MS);
        loop {
            version.mark_unchanged();
            let until = |draft: &CutRecord| {
                let fresh =
                    Instant::now() + Duration::from_millis(draft.patience_ms.into()) + grace;
                let known = due.iter().copied().find(|&(_, id)| id == draft.id);
                known.unwrap_or((fresh, draft.id))
            };
            due = self.catalog.drafts().unwrap_or_default().iter().map(until).collect();
            let Some((at, id)) = due.iter_mut().min() else {
                drop(version.changed().await);
                continue;
            };
            tokio::select! {
                biased;
                _ = version.changed() => {}
                () = sleep_until(*at) => {
                    drop(self.change_cut(Change::Abandon(*id), Deadline::after_ms(0)).await);
                    *at = Instant::now() + grace;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_stop_at_the_documented_limit() {
        let most = crate::documented("Partitions in a cut") as u64;
        assert_eq!([most, most + 1].map(|count| check_partitions(count).is_ok()), [true, false]);
    }
}
