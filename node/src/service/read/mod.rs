//! Reading records and offsets.
//!
//! Committed records cannot change, so any replica serves them, frozen or not. Only a
//! question about the present (where is the end? is this offset beyond it?) needs a quorum.

pub(super) mod page;
mod reader;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use asof_proto::{
    NodeId, Offset,
    v1::{
        OffsetsRequest, OffsetsResponse, PartitionOffsets, ReadRequest, ReadResponse, Refusal,
        read_request::{From, Until},
    },
};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};

use self::reader::Reader;
use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::Deadline,
    wire::{self, reply, request},
};

const CONCURRENT_CHECKS: usize = 1024;

impl Node {
    /// Where each partition starts and ends.
    pub async fn offsets(
        &self,
        caller: &Caller,
        request: OffsetsRequest,
    ) -> Result<OffsetsResponse, Refusal> {
        self.authorize(caller, Operation::Describe, Resource::Topic(&request.topic))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let topic = self.find_topic(&request.topic, 0, deadline).await?;
        let mut wanted = request.partitions;
        wanted.sort_unstable();
        wanted.dedup();
        if wanted.is_empty() {
            wanted.extend(0..topic.partitions);
        }
        let targets: Result<Vec<_>, _> =
            wanted.into_iter().map(|p| Target::new(&topic, p)).collect();
        let check = |target: Target| async move {
            let checked = self.checked_position(&target, deadline).await;
            let compacted_before = checked.as_ref().ok().map(|(_, at)| at.compacted);
            let claim = checked.as_ref().ok().and_then(|(_, at)| at.claim);
            let (leader, start, end, audit) = match checked {
                Ok((leader, at)) => (Some(leader.0), at.start, at.end, Some((at.owed, at.settled))),
                Err(_) => {
                    let known = self.known_range(&target, deadline).await;
                    (None, known.start.0, known.end.0, None)
                }
            };
            let (partition, (audit_lag, audited_before)) = (target.group.partition, audit.unzip());
            PartitionOffsets {
                partition,
                start,
                end,
                leader,
                audit_lag,
                audited_before,
                compacted_before,
                claim,
            }
        };
        let partitions = stream::iter(targets?).map(check).buffered(CONCURRENT_CHECKS);
        Ok(OffsetsResponse { partitions: partitions.collect().await })
    }

    /// Streams a partition's committed records.
    pub async fn read(
        self: &Arc<Self>,
        caller: &Caller,
        request: ReadRequest,
    ) -> Result<BoxStream<'static, Result<ReadResponse, Refusal>>, Refusal> {
        self.authorize(caller, Operation::Read, Resource::Topic(&request.topic))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let topic = self.find_topic(&request.topic, request.topic_id, deadline).await?;
        let target = Target::new(&topic, request.partition)?;
        let cut = match request.cut.as_str() {
            "" => None,
            name => Some(Box::pin(self.held_range(name, &topic, &target, deadline)).await?),
        };
        let held = cut.as_ref().map(|it| wire::Position {
            start: it.start,
            end: it.end,
            ..<_>::default()
        });
        let known = match held {
            Some(held) => Offset(held.start)..Offset(held.end),
            None => self.known_range(&target, deadline).await,
        };
        let mut ends = Ends { node: self, target: &target, deadline, checked: held };
        let next = match request.from {
            None | Some(From::FromLatest(false)) => ends.start(known.start).await,
            Some(From::FromOffset(offset)) if (known.start.0..=known.end.0).contains(&offset) => {
                Offset(offset)
            }
            Some(From::FromOffset(offset)) => {
                ends.within_log(Offset(offset), known.clone()).await?
            }
            Some(From::FromLatest(true)) => ends.checked().await?,
            Some(From::FromTimestamp(timestamp)) => ends.first_at(timestamp).await?,
        };
        let until = match request.until {
            None | Some(Until::UntilEnd(false)) => None,
            Some(Until::UntilOffset(offset)) => Some(Offset(offset)),
            Some(Until::UntilEnd(true)) => Some(ends.checked().await?),
        };
        let until = until.into_iter().chain(held.map(|held| Offset(held.end))).min();
        let reader = Reader {
            node: self.clone(),
            caller: caller.clone(),
            as_of: ends.checked.map_or(known.end, |checked| known.end.max(Offset(checked.end))),
            target,
            next,
            until,
            is_raw: request.raw,
            misses_no_key: request.until == Some(Until::UntilEnd(true)),
            compacting_to: Offset(0),
            cut,
            cursor: None,
            batches: VecDeque::new(),
            records: None,
        };
        let first = reader.respond(ReadResponse::default());
        let rest = stream::try_unfold(reader, |mut reader| async {
            Ok(reader.next_response().await?.map(|response| (response, reader)))
        });
        Ok(stream::iter([Ok(first)]).chain(rest).boxed())
    }

    /// The offsets known to be stable and retained, here or else on a node that holds them.
    pub(crate) async fn known_range(&self, target: &Target, deadline: Deadline) -> Range<Offset> {
        if let Some(position) = self.readable(target.group).map(|held| held.position()) {
            return position.start..position.stable;
        }
        match self.ask_holders(target, request::Kind::Page(u64::MAX), deadline).await {
            Ok(reply::Kind::Page(page)) => Offset(page.start)..Offset(page.end),
            _ => Offset(0)..Offset(0),
        }
    }

    /// Asks this node's replica, or without one the leader, or else any node that has one.
    pub(super) async fn ask_holders(
        &self,
        target: &Target,
        kind: request::Kind,
        deadline: Deadline,
    ) -> Result<reply::Kind, Refusal> {
        let mut holders: Vec<NodeId> = self.holders_up(target);
        let leader = self.host.leader(target.group);
        let here = self.readable(target.group).map(|_| self.id());
        holders.sort_by_key(|&node| (Some(node) != here, Some(node) != leader, node == self.id()));
        let mut answer = Err(self.frozen(target));
        for node in holders {
            answer = self.ask(node, target.group, kind.clone(), deadline).await;
            if answer.is_ok() {
                break;
            }
        }
        answer
    }
}

/// Resolves a read's bounds with at most one quorum check.
struct Ends<'a> {
    node: &'a Node,
    target: &'a Target,
    deadline: Deadline,
    /// For a read as of a cut, the cut stands in for the check.
    checked: Option<wire::Position>,
}

impl Ends<'_> {
    async fn position(&mut self) -> Result<wire::Position, Refusal> {
        if let Some(position) = self.checked {
            return Ok(position);
        }
        let (_, position) = self.node.checked_position(self.target, self.deadline).await?;
        Ok(*self.checked.insert(position))
    }

    async fn checked(&mut self) -> Result<Offset, Refusal> {
        Ok(Offset(self.position().await?.end))
    }

    /// The log's start: the current one if there is a leader to ask, or else the `known` one.
    async fn start(&mut self, known: Offset) -> Offset {
        if self.node.host.leader(self.target.group).is_none() {
            return known;
        }
        self.position().await.map_or(known, |position| Offset(position.start))
    }

    async fn within_log(
        &mut self,
        offset: Offset,
        known: Range<Offset>,
    ) -> Result<Offset, Refusal> {
        // A start never moves back, so what is gone here is gone.
        if offset < known.start {
            return Err(self.target.out_of_range(offset, known.start.0, known.end.0));
        }
        let position @ wire::Position { start, end, .. } = self.position().await?;
        match (start..=position.high_watermark()).contains(&offset.0) {
            true => Ok(offset),
            false => Err(self.target.out_of_range(offset, start, end)),
        }
    }

    async fn first_at(&mut self, timestamp: i64) -> Result<Offset, Refusal> {
        let Self { node, target, deadline, .. } = *self;
        if let Some(offset) = node.find_time(target, timestamp, Offset(0), deadline).await? {
            return Ok(offset);
        }
        let end = self.checked().await?;
        let found = node.find_time(target, timestamp, end, deadline).await?;
        Ok(found.map_or(end, |offset| offset.min(end)))
    }
}
