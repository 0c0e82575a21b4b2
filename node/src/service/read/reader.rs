//! One read's progress, and its responses.
//!
//! A read is pulled by its reader, so a slow one holds a page and no more.

use std::{collections::VecDeque, ops::Range, sync::Arc};

use asof_log::LogIndex;
use asof_proto::{
    Offset,
    batch::{self, Batch, BatchError, Item, Items},
    v1::{self, ReadResponse, Reason, Refusal},
};
use prost::Message;

use super::page::{IDLE_INTERVAL, Page};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{Deadline, busy},
    service::route::Target,
    wire::{self, reply, request},
};

/// A response stops growing at this size, well below the 4 MiB that gRPC clients accept.
const RESPONSE_BYTES: usize = 1 << 20;

pub(super) struct Reader {
    pub node: Arc<Node>,
    pub caller: Caller,
    pub target: Target,
    pub next: Offset,
    pub until: Option<Offset>,
    pub as_of: Offset,
    pub is_raw: bool,
    /// Whether `until` rises to take in what compaction has kept in place of earlier records.
    pub misses_no_key: bool,
    pub compacting_to: Offset,
    pub cut: Option<wire::CutPartitionRecord>,
    pub cursor: Option<LogIndex>,
    pub batches: VecDeque<Batch>,
    /// The rest of a batch that did not fit the last response.
    pub records: Option<Items>,
}

impl Reader {
    fn is_done(&self) -> bool {
        self.until.is_some_and(|until| self.next >= until)
    }

    pub(super) fn respond(&self, contents: ReadResponse) -> ReadResponse {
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

    pub(super) async fn next_response(&mut self) -> Result<Option<ReadResponse>, Refusal> {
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
            Ok(answer @ reply::Kind::Page(_)) => {
                let page = Page::from_peer(answer)?;
                self.note_compaction(page.compacting_to);
                Ok((page.batches, page.end))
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
