//! A page of a partition's log, as each kind of reader may see it.
//!
//! Invariant: every read that is not a Kafka client's passes through [`View::Committed`], which
//! stops at the last stable offset and has gaps in place of markers and aborted records.

use std::time::Duration;

use asof_log::LogIndex;
use asof_proto::{
    Offset,
    batch::{Batch, GapKind},
    v1::{Reason, Refusal},
};
use asof_raft::Bug;
use tokio::time::timeout;

use crate::{
    Node,
    call::{Deadline, busy, misunderstood},
    partition::{Aborts, Partition, View, intact, unreadable},
    service::route::{Target, out_of_range},
    wire::{self, reply, request},
};

/// How long a reader with nothing to read goes without a response.
pub(in crate::service) const IDLE_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(in crate::service) struct Page {
    pub batches: Vec<Batch>,
    /// In [`View::Stable`], the aborted transactions among the batches.
    pub aborts: Aborts,
    /// Where the log is known to end, in this view.
    pub end: Offset,
    /// See [`Partition::compacting_to`].
    pub compacting_to: Offset,
}

impl Page {
    pub(super) fn from_peer(answer: reply::Kind) -> Result<Self, Refusal> {
        let reply::Kind::Page(page) = answer else {
            return Err(misunderstood());
        };

        let batches: Result<_, _> = page.batches.into_iter().map(intact).collect();
        let batches = batches.map_err(|error| busy(error.to_string()))?;
        Ok(Self {
            batches,
            aborts: page.aborted.into(),
            end: Offset(page.end),
            compacting_to: Offset(page.compacting_to),
        })
    }
}

impl wire::Position {
    /// The offset after the last record, whether or not its transaction has ended.
    pub(crate) fn high_watermark(&self) -> u64 {
        self.end + self.unstable
    }
}

fn committed(batch: Batch, aborts: &Aborts) -> Batch {
    let kind = match batch.is_control() {
        true => GapKind::Marker,
        false if aborts.contains(&batch) => GapKind::Aborted,
        false => return batch,
    };
    Batch::gap(batch.base_offset(), batch.offset_count(), kind)
}

impl Node {
    /// The view whose end bounds a reader of `view`.
    pub(in crate::service) fn bounding(&self, view: View) -> View {
        if Bug::ServeUnstable.is_planted(self.host.env()) { View::Whole } else { view }
    }

    /// Committed batches from `offset` on, waiting a moment for some, and the committed end.
    pub(in crate::service) async fn local_page(
        &self,
        partition: &Partition,
        offset: Offset,
        cursor: &mut Option<LogIndex>,
    ) -> Result<(Vec<Batch>, Offset), Refusal> {
        let page = self.page_here(partition, offset, cursor, View::Committed).await?;
        Ok((page.batches, page.end))
    }

    /// Batches from `offset` on, waiting a moment for some. The highest offset asks for the end
    /// alone.
    async fn page_here(
        &self,
        partition: &Partition,
        offset: Offset,
        cursor: &mut Option<LogIndex>,
        view: View,
    ) -> Result<Page, Refusal> {
        loop {
            let point = partition.position().compacted;
            let page = self.try_page_here(partition, offset, cursor, view).await;
            // A round that overtakes a read takes the list of its aborts away.
            if page.is_ok() || !(point..partition.position().compacted).contains(&offset) {
                return page;
            }
        }
    }

    async fn try_page_here(
        &self,
        partition: &Partition,
        offset: Offset,
        cursor: &mut Option<LogIndex>,
        view: View,
    ) -> Result<Page, Refusal> {
        let (refusal, bound) = (|error| unreadable(&error, Some(offset)), self.bounding(view));
        let mut batches = Vec::new();
        let is_committed = offset < bound.end_of(&partition.position());
        if offset.0 < u64::MAX {
            let arrival = partition.wait_for(|position| bound.end_of(position) > offset);
            let arrived = timeout(IDLE_INTERVAL, arrival).await;
            if arrived.is_ok() || is_committed || Bug::ServeUncommitted.is_planted(self.host.env())
            {
                arrived.unwrap_or(Ok(())).map_err(refusal)?;
                if !self.is_replaying_compaction(partition) {
                    batches = partition.page(offset, cursor).await.map_err(refusal)?;
                }
            }
        }
        // Before the aborts are looked up, so that every transaction before the end has its fate.
        let position = partition.position();
        let end = bound.end_of(&position);
        if end < position.end && batches.last().is_some_and(|last| last.end_offset() > end) {
            batches.retain(|batch| batch.end_offset() <= end);
            *cursor = None;
        }
        if offset < position.start {
            return Err(out_of_range("the partition", offset, position.start.0, end.0));
        }
        if batches.is_empty() && offset.0 < u64::MAX && partition.is_stuck() {
            let cause = "an entry is damaged, and no reachable replica has an intact copy";
            return Err(Refusal::new(
                Reason::Damaged,
                format!("cannot read at offset {offset}: {cause}"),
            ));
        }
        // The log has skipped ahead, and the entry that moves the start is still to come.
        if batches.first().map_or(is_committed, |first| first.base_offset() > offset) {
            return Err(busy("this replica is catching up"));
        }
        let mut aborts = Aborts::default();
        if view != View::Whole && !Bug::ServeAborted.is_planted(self.host.env()) {
            aborts = partition.aborts_among(&batches, offset).await.map_err(refusal)?;
        }
        if view == View::Committed {
            let aborts = std::mem::take(&mut aborts);
            batches = batches.into_iter().map(|batch| committed(batch, &aborts)).collect();
        }
        Ok(Page { batches, aborts, end, compacting_to: partition.compacting_to(offset) })
    }

    /// The same, for another node.
    pub(in crate::service) async fn page_for_peer(
        &self,
        partition: &Partition,
        offset: u64,
        view: View,
    ) -> Result<reply::Kind, Refusal> {
        let page = self.page_here(partition, Offset(offset), &mut None, view).await?;
        Ok(reply::Kind::Page(wire::Page {
            batches: page.batches.into_iter().map(Batch::into_bytes).collect(),
            end: page.end.0,
            start: partition.position().start.0,
            aborted: page.aborts.into(),
            compacting_to: page.compacting_to.0,
        }))
    }

    /// Committed batches from `offset` on: from this node's replica if it has them, or else
    /// from the leader or any other holder.
    pub(in crate::service) async fn page_from_any(
        &self,
        target: &Target,
        offset: Offset,
        deadline: Deadline,
    ) -> Result<Vec<Batch>, Refusal> {
        Ok(self.view_from_any(target, offset, View::Committed, deadline).await?.batches)
    }

    /// The same, in any view.
    pub(in crate::service) async fn view_from_any(
        &self,
        target: &Target,
        offset: Offset,
        view: View,
        deadline: Deadline,
    ) -> Result<Page, Refusal> {
        let mut page = Err(self.frozen(target));
        let held = self.partition(target.group);
        if let Some(held) = held.filter(|it| offset < self.bounding(view).end_of(&it.position())) {
            page = self.page_here(&held, offset, &mut None, view).await;
        }
        let leader = self.host.leader(target.group);
        let mut others = self.holders_up(target);
        others.retain(|&node| node != self.id());
        others.sort_by_key(|&node| Some(node) != leader);
        for node in others {
            match &page {
                Ok(page) if !page.batches.is_empty() => break,
                Err(refusal) if refusal.reason() == Reason::OutOfRange => break,
                _ => {}
            }
            // Below level 2 there are no transactions, so the views do not differ.
            let question = if view == View::Committed || self.host.level() < 2 {
                request::Kind::Page(offset.0)
            } else {
                let is_stable = view == View::Stable;
                request::Kind::StoredPage(wire::StoredPage { offset: offset.0, is_stable })
            };
            page = self.ask(node, target.group, question, deadline).await.and_then(Page::from_peer);
        }
        page
    }
}
