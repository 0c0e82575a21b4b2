//! Reading records and offsets.
//!
//! Committed records cannot change, so any replica serves them, frozen or not. Only a
//! question about the present (where is the end? is this offset beyond it?) needs a quorum.
//! A read is pulled by its reader, so a slow one holds a page and no more.

pub(super) mod page;

use std::{collections::VecDeque, ops::Range, sync::Arc};

use asof_log::LogIndex;
use asof_proto::{
    NodeId, Offset,
    batch::{self, Batch, BatchError, Item, Items},
    v1::{
        self, OffsetsRequest, OffsetsResponse, PartitionOffsets, ReadRequest, ReadResponse, Reason,
        Refusal,
        read_request::{From, Until},
    },
};
use futures_util::{
    StreamExt,
    stream::{self, BoxStream},
};
use prost::Message;

use self::page::IDLE_INTERVAL;
use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{Deadline, busy, misunderstood},
    wire::{self, reply, request},
};

/// A response stops growing at this size, well below the 4 MiB that gRPC clients accept.
const RESPONSE_BYTES: usize = 1 << 20;
const CONCURRENT_CHECKS: usize = 1024;

struct Reader {
    node: Arc<Node>,
    caller: Caller,
    target: Target,
    next: Offset,
    until: Option<Offset>,
    as_of: Offset,
    is_raw: bool,
    /// Whether `until` rises to take in what compaction has kept in place of earlier records.
    misses_no_key: bool,
    compacting_to: Offset,
    cut: Option<wire::CutPartitionRecord>,
    cursor: Option<LogIndex>,
    batches: VecDeque<Batch>,
    /// The rest of a batch that did not fit the last response.
    records: Option<Items>,
}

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
        if let Some(offset) = self.find_time(timestamp, Offset(0)).await? {
            return Ok(offset);
        }
        let end = self.checked().await?;
        Ok(self.find_time(timestamp, end).await?.map_or(end, |offset| offset.min(end)))
    }

    async fn find_time(&self, timestamp: i64, min_end: Offset) -> Result<Option<Offset>, Refusal> {
        let question = request::Kind::FindTime(wire::FindTime { timestamp, min_end: min_end.0 });
        match self.node.ask_holders(self.target, question, self.deadline).await? {
            reply::Kind::Found(found) => Ok(found.offset.map(Offset)),
            _ => Err(misunderstood()),
        }
    }
}

impl Reader {
    fn is_done(&self) -> bool {
        self.until.is_some_and(|until| self.next >= until)
    }

    fn respond(&self, contents: ReadResponse) -> ReadResponse {
        ReadResponse {
            next_offset: self.next.0,
            as_of: self.as_of.0,
            compacting_to: self.compacting_to.0,
            until: self.until.map(|until| until.0),
            frozen: self.node.host.leader(self.target.group).is_none(),
            topic_id: self.target.group.topic.0,
            ..contents
        }
    }

    async fn next_response(&mut self) -> Result<Option<ReadResponse>, Refusal> {
        if self.is_done() {
            return Ok(None);
        }
        let limit = self.node.pace_read(&self.caller).await.min(RESPONSE_BYTES);
        if limit > 0 && self.batches.is_empty() && self.records.is_none() {
            self.fetch().await.map_err(|refusal| self.explain(refusal))?;
        }
        // After the wait, so that no record written since a right was taken away is served.
        self.node.authorize(&self.caller, Operation::Read, Resource::Topic(&self.target.topic))?;
        let mut contents = ReadResponse { throttled: limit == 0, ..ReadResponse::default() };
        match self.is_raw {
            true => contents.batches = self.take_batches(limit),
            false => self.take_records(limit, &mut contents)?,
        }
        self.node.charge_read(&self.caller, || contents.encoded_len());
        Ok(Some(self.respond(contents)))
    }

    async fn fetch(&mut self) -> Result<(), Refusal> {
        let (node, group) = (self.node.clone(), self.target.group);
        let local = match node.readable(group) {
            Some(partition) => {
                let page = node.local_page(&partition, self.next, &mut self.cursor).await;
                self.note_compaction(partition.compacting_to(self.next));
                Some(page)
            }
            None => None,
        };
        // A replica that has moved away meanwhile is no reason to fail.
        let (batches, end) = match local.filter(|it| it.is_ok() || node.partition(group).is_some())
        {
            Some(page) => page?,
            None => {
                self.cursor = None;
                self.remote_page().await?
            }
        };
        let batches: Vec<_> = match &self.cut {
            Some(cut) => batches.into_iter().map(|batch| cut.screen(batch)).collect(),
            None => batches,
        };
        (self.batches, self.as_of) = (batches.into(), self.as_of.max(end));
        Ok(())
    }

    fn note_compaction(&mut self, to: Offset) {
        self.compacting_to = self.compacting_to.max(to);
        if self.misses_no_key {
            self.until = self.until.max(Some(to));
        }
    }

    async fn remote_page(&mut self) -> Result<(Vec<Batch>, Offset), Refusal> {
        if self.node.catalog.is_deleted(self.target.group.topic).unwrap_or(false) {
            return Err(busy("the replica has been removed"));
        }
        let question = request::Kind::Page(self.next.0);
        let answer = match self.cut.as_ref().map(|cut| cut.index) {
            Some(index) => self.node.ask_as_of(&self.target, index, question).await,
            None => self.node.ask_holders(&self.target, question, Deadline::after_ms(0)).await,
        };
        match answer {
            Ok(reply::Kind::Page(page)) => {
                self.note_compaction(Offset(page.compacting_to));
                let intact = |bytes| {
                    Batch::parse(bytes).and_then(|batch| batch.verify_checksum().map(|()| batch))
                };
                let batches: Result<_, _> = page.batches.into_iter().map(intact).collect();
                Ok((batches.map_err(|error| busy(error.to_string()))?, Offset(page.end)))
            }
            Err(refusal) if refusal.reason() != Reason::Frozen => Err(refusal),
            // No node that holds the partition is up, and a reader waits for one.
            _ => {
                tokio::time::sleep(IDLE_INTERVAL).await;
                Ok((Vec::new(), self.as_of))
            }
        }
    }

    fn explain(&self, refusal: Refusal) -> Refusal {
        let target = &self.target;
        if self.node.catalog.is_deleted(target.group.topic).unwrap_or(false) {
            let message = format!("the topic {:?} was deleted", target.topic);
            return Refusal::new(Reason::UnknownTopic, message);
        }
        Refusal { message: format!("{target}: {}", refusal.message), ..refusal }
    }

    fn take_batches(&mut self, limit: usize) -> Vec<bytes::Bytes> {
        let (mut taken, mut bytes) = (Vec::new(), 0);
        while !self.is_done()
            && bytes < limit
            && let Some(batch) = self.batches.pop_front()
        {
            self.next =
                self.until.map_or(batch.end_offset(), |until| until.min(batch.end_offset()));
            bytes += batch.bytes().len();
            taken.push(batch.into_bytes());
        }
        taken
    }

    fn take_records(&mut self, limit: usize, out: &mut ReadResponse) -> Result<(), Refusal> {
        let corrupt = |error: BatchError| Refusal::new(Reason::Damaged, error.to_string());
        let mut bytes = 0;
        while !self.is_done() && bytes < limit {
            let Some(item) = self.records.as_mut().and_then(Iterator::next) else {
                self.records = None;
                let Some(batch) = self.batches.pop_front() else { break };
                let wanted = self.next..self.until.unwrap_or(batch.end_offset());
                self.records = Some(batch.items(wanted).map_err(corrupt)?);
                continue;
            };
            let item = item.map_err(corrupt)?;
            self.next = item.end();
            match item {
                Item::Record(offset, record) => {
                    let record = plain(offset, record);
                    bytes += record.encoded_len();
                    out.records.push(record);
                }
                Item::Gap(Range { start, end }, kind) => {
                    let kind = v1::GapKind::from(kind).into();
                    let gap = v1::Gap { offset: start.0, end: end.0, kind };
                    bytes += gap.encoded_len();
                    out.gaps.push(gap);
                }
            }
        }
        Ok(())
    }
}

fn plain(offset: Offset, record: batch::Record) -> v1::Record {
    let header = |batch::Header { key, value }| v1::Header { key, value };
    v1::Record {
        key: record.key,
        value: record.value,
        headers: record.headers.into_iter().map(header).collect(),
        timestamp: Some(record.timestamp),
        offset: offset.0,
    }
}
