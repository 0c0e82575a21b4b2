//! Looking decisions up: by number, by group, and from the records that they wrote.
//!
//! Invariant: a record is attributed to a decision only if that decision lists its offset. Its
//! header merely says which decision to look at.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use asof_proto::{
    DECISION_HEADER, DecisionId, Offset,
    v1::{self, Decision, Origin, Reason, Refusal},
};
use futures_util::future::try_join_all;
use prost::Message;
use tokio::time::{Instant, sleep};

use super::{Asked, LEVEL, Said};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy, effectless, misunderstood, unexpected},
    groups::shard_of,
    service::route::Target,
    wire::{Recollection, TallyCall},
};

const RECHECK_DELAY_MIN: Duration = Duration::from_millis(2);
const RECHECK_DELAY_MAX: Duration = Duration::from_millis(100);
/// One answer about origins looks up no more pages of decisions than this.
const MAX_LOOKUPS: usize = 32;

/// Consecutive decisions of one shard.
#[derive(Default)]
pub(crate) struct Recalled {
    pub decisions: Vec<Decision>,
    /// If not 0, those from the one that was asked for up to this number are gone.
    pub removed_before: u64,
    /// How many decisions the shard has made.
    pub end: u64,
    /// They are from the archive, so they will not change.
    is_final: bool,
}

fn number(decision: &Decision) -> u64 {
    decision.id.unwrap_or_default().number
}

/// The decision that a record's header names.
fn claim(record: &v1::Record) -> Option<DecisionId> {
    let header = record.headers.iter().rfind(|header| header.key == DECISION_HEADER)?;
    std::str::from_utf8(header.value.as_ref()?).ok()?.parse().ok()
}

/// Pauses for longer each time, or fails if the deadline would pass.
async fn pause(delay: &mut Duration, deadline: Deadline) -> Result<(), Refusal> {
    if Instant::now() + *delay >= deadline.refuse_at {
        return Err(busy(
            "the outputs of some decisions are still on their way; `asof status` shows which \
             partitions are frozen",
        ));
    }
    sleep(*delay).await;
    *delay = RECHECK_DELAY_MAX.min(*delay * 2);
    Ok(())
}

impl Node {
    /// One decision.
    pub async fn get_decision(
        &self,
        caller: &Caller,
        request: v1::GetDecisionRequest,
    ) -> Result<Decision, CallError> {
        self.check_login(caller)?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let id = DecisionId::from(request.id.unwrap_or_default());
        let decision = self.decision(id, deadline).await?;
        let group = Resource::Group(&decision.group);
        // The usual message would give the group's name away.
        self.authorize(caller, Operation::Read, group).map_err(|why| {
            let message =
                format!("{:?} may not read the group of decision {id}", caller.principal());
            Refusal { message, ..why }
        })?;
        Ok(decision)
    }

    /// A page of one group's decisions, oldest first.
    pub async fn list_decisions(
        &self,
        caller: &Caller,
        request: v1::ListDecisionsRequest,
    ) -> Result<v1::ListDecisionsResponse, CallError> {
        let v1::ListDecisionsRequest { group, start, timeout_ms } = request;
        self.authorize(caller, Operation::Read, Resource::Group(&group))?;
        let Recalled { mut decisions, removed_before, end, .. } =
            self.recall(shard_of(&group), start, Deadline::after_ms(timeout_ms)).await?;
        let next = decisions.last().map_or(start.max(removed_before), |last| number(last) + 1);
        decisions.retain(|decision| decision.group == group);
        Ok(v1::ListDecisionsResponse { decisions, next, end, removed_before })
    }

    /// Which decisions wrote some records.
    pub async fn origins(
        self: &Arc<Self>,
        caller: &Caller,
        request: v1::OriginsRequest,
    ) -> Result<v1::OriginsResponse, CallError> {
        let (mut span, deadline) =
            (request.span.unwrap_or_default(), Deadline::after_ms(request.timeout_ms));
        let target = self.check_committed(caller, &mut span, deadline).await?;
        Ok(self.origins_of(&target, span.start..span.end, deadline).await?)
    }

    /// Waits until the outputs of every decision committed before the call are in their topics.
    pub async fn await_delivery(
        &self,
        caller: &Caller,
        request: v1::AwaitDeliveryRequest,
    ) -> Result<v1::AwaitDeliveryResponse, CallError> {
        self.check_login(caller)?;
        let (deadline, mut ids) = (Deadline::after_ms(request.timeout_ms), Vec::new());
        for name in request.topics.iter().collect::<BTreeSet<_>>() {
            self.authorize(caller, Operation::Describe, Resource::Topic(name))?;
            ids.push(self.find_topic(name, 0, deadline).await?.id);
        }
        self.delivered(Some(&ids[..]).filter(|ids| !ids.is_empty()), deadline).await?;
        Ok(v1::AwaitDeliveryResponse {})
    }

    /// The shards, or none if there cannot have been a decision.
    async fn deciding_shards(&self, deadline: Deadline) -> Result<Vec<Target>, Refusal> {
        match self.require_level(LEVEL, "a decision", deadline).await {
            Ok(()) => self.all_shards(deadline).await,
            Err(refusal) if refusal.reason() == Reason::Invalid => Ok(Vec::new()),
            Err(refusal) => Err(refusal),
        }
    }

    /// Waits until the decisions committed before the call have delivered what they owe to
    /// `topics`, or to any, and have the offsets. Gives each shard's count of those decisions.
    pub(crate) async fn delivered(
        &self,
        topics: Option<&[u64]>,
        deadline: Deadline,
    ) -> Result<Vec<u64>, Refusal> {
        let wait = |shard: Target| async move {
            let (mut wanted, mut delay) = (None, RECHECK_DELAY_MIN);
            loop {
                let call = Asked::Tally(TallyCall { topics: topics.unwrap_or_default().to_vec() });
                let Said::Tally(tally) = self.ask_shard(&shard, call, deadline).await? else {
                    return Err(unexpected());
                };
                let count = *wanted.get_or_insert(tally.count);
                if tally.delivered_before >= count {
                    return Ok(count);
                }
                pause(&mut delay, deadline).await?;
            }
        };
        let shards = self.deciding_shards(deadline).await?;
        try_join_all(shards.into_iter().map(wait)).await.map_err(effectless)
    }

    /// A page of a shard's decisions from the number `start` on, delivered or not.
    pub(crate) async fn recall(
        &self,
        shard: u32,
        start: u64,
        deadline: Deadline,
    ) -> Result<Recalled, Refusal> {
        let shards = self.deciding_shards(deadline).await?;
        let Some(target) = shards.get(shard as usize) else { return Ok(Recalled::default()) };
        let said = self.ask_shard(target, Asked::Recall(start), deadline).await;
        let Said::Recollection(Recollection { count: end, archive, offset, archived, pending }) =
            said.map_err(effectless)?
        else {
            return Err(misunderstood());
        };
        if archived == 0 {
            return Ok(Recalled { decisions: pending, removed_before: 0, end, is_final: false });
        }
        let archive = self.archive_of(shard, archive, deadline).await?;
        let removed = |count: u64| {
            let removed_before = start + count.min(archived);
            Ok(Recalled { decisions: Vec::new(), removed_before, end, is_final: true })
        };
        let batches = match self.page_from_any(&archive, Offset(offset), deadline).await {
            Err(Refusal { start: Some(kept), .. }) if kept > offset => {
                return removed(kept - offset);
            }
            page => page?,
        };
        let damaged = |error: &dyn std::fmt::Display| {
            Refusal::new(Reason::Damaged, format!("{archive} cannot be read: {error}"))
        };
        let mut decisions = Vec::new();
        for batch in batches {
            for record in batch.records().map_err(|error| damaged(&error))? {
                let (at, record) = record.map_err(|error| damaged(&error))?;
                if (offset..offset + archived).contains(&at.0) {
                    let value = record.value.unwrap_or_default();
                    decisions.push(Decision::decode(value).map_err(|error| damaged(&error))?);
                }
            }
        }
        // Later ones have the offsets of those that a forced recovery lost.
        let intact = decisions.iter().zip(start..).take_while(|(it, n)| number(it) == *n).count();
        match (intact, decisions.len()) {
            (_, 0) => Err(busy(format!("no replica of {archive} is up to date"))),
            (0, _) => removed(archived),
            _ => {
                decisions.truncate(intact);
                Ok(Recalled { decisions, removed_before: 0, end, is_final: true })
            }
        }
    }

    /// One decision. If it has been removed, the refusal has a `start`.
    pub(crate) async fn decision(
        &self,
        id: DecisionId,
        deadline: Deadline,
    ) -> Result<Decision, Refusal> {
        let Recalled { decisions, removed_before, .. } =
            self.recall(id.shard, id.number, deadline).await?;
        decisions.into_iter().next().ok_or_else(|| match removed_before {
            0 => Refusal::new(Reason::OutOfRange, format!("there is no decision {id}")),
            kept => {
                let message = format!("the record of decision {id} has been removed");
                Refusal { start: Some(kept), ..Refusal::new(Reason::OutOfRange, message) }
            }
        })
    }

    /// The origins of the first records at some committed offsets.
    pub(crate) async fn origins_of(
        self: &Arc<Self>,
        target: &Target,
        offsets: Range<u64>,
        deadline: Deadline,
    ) -> Result<v1::OriginsResponse, Refusal> {
        if offsets.is_empty() {
            return Ok(v1::OriginsResponse { origins: Vec::new(), next: offsets.end });
        }
        let (records, mut next) = self.read_some(&Caller::NODE, target, offsets, deadline).await?;
        let mut judge = Judge { node: self, target, deadline, pages: BTreeMap::new(), lookups: 0 };
        let mut origins = Vec::<Origin>::new();
        for record in records {
            if judge.lookups >= MAX_LOOKUPS {
                next = record.offset;
                break;
            }
            let origin = judge.origin(claim(&record), record.offset).await?;
            let continues = |last: &&mut Origin| {
                (last.end, last.decision, last.unverified)
                    == (origin.start, origin.decision, origin.unverified)
            };
            match origins.last_mut().filter(continues) {
                Some(last) => last.end = origin.end,
                None => origins.push(origin),
            }
        }
        Ok(v1::OriginsResponse { origins, next })
    }
}

/// Holds one partition's headers against the decisions that they name.
struct Judge<'a> {
    node: &'a Node,
    target: &'a Target,
    deadline: Deadline,
    /// For each shard, the last page that was looked up, and the number that it starts at.
    pages: BTreeMap<u32, (u64, Recalled)>,
    lookups: usize,
}

impl Judge<'_> {
    async fn origin(&mut self, claim: Option<DecisionId>, offset: u64) -> Result<Origin, Refusal> {
        let produced = Origin { start: offset, end: offset + 1, decision: None, unverified: false };
        let Some(id) = claim else { return Ok(produced) };
        let decided = Origin { decision: Some(id.into()), ..produced };
        let (group, mut delay) = (self.target.group, RECHECK_DELAY_MIN);
        loop {
            let is_known = |(start, page): &(u64, Recalled)| {
                let end = page.removed_before.max(start + page.decisions.len() as u64);
                (*start..end).contains(&id.number) || id.number >= page.end
            };
            if !self.pages.get(&id.shard).is_some_and(is_known) {
                self.lookups += 1;
                let page = self.node.recall(id.shard, id.number, self.deadline).await?;
                self.pages.insert(id.shard, (id.number, page));
            }
            let (start, page) = &self.pages[&id.shard];
            if id.number < page.removed_before {
                return Ok(Origin { unverified: true, ..decided });
            }
            let decision =
                id.number.checked_sub(*start).and_then(|at| page.decisions.get(at as usize));
            let outputs = decision.into_iter().flat_map(|decision| &decision.outputs);
            let mut here = outputs
                .filter(|it| (it.topic_id, it.partition) == (group.topic.0, group.partition));
            let holds = |it: &v1::Placed| {
                it.offset
                    .is_some_and(|first| (first..first + u64::from(it.count)).contains(&offset))
            };
            if here.clone().any(holds) {
                return Ok(decided);
            } else if here.all(|placed| placed.offset.is_some()) {
                return Ok(produced);
            } else if page.is_final {
                // A forced recovery has lost the offset.
                return Ok(Origin { unverified: true, ..decided });
            }
            // The record can be read a moment before its offset is noted.
            self.pages.remove(&id.shard);
            pause(&mut delay, self.deadline).await?;
        }
    }
}
