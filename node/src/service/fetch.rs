//! Reading many partitions at once, and waiting for records in any of them.
//!
//! Invariant: the end that one reader is told never goes back, and is withheld while this
//! node knows no leader. A quorum checks it when the reader arrives, when it has been away or
//! will not wait, when the leader changes, and before an offset is called out of range. In
//! between it follows the commits, so an idle reader costs no traffic.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use asof_log::Term;
use asof_proto::{
    GroupId, NodeId, Offset,
    batch::Batch,
    v1::{Reason, Refusal},
};
use futures_util::{
    StreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout},
};

use super::{read::page::Page, route::Target};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{Deadline, busy},
    catalog::topic::unknown_topic,
    partition::{Partition, View},
    wire::{self, AbortedTransaction, reply, request},
};

/// A reader that has not asked for this long may have seen more elsewhere.
const AWAY: Duration = Duration::from_millis(500);
const FORGET_AFTER: Duration = Duration::from_secs(30);
const CHECK_TIMEOUT_MS: u32 = 1_500;
/// How long a holder waits for a commit before it says that there was none.
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const WATCH_RETRY_DELAY: Duration = Duration::from_millis(250);
const CONCURRENT_CHECKS: usize = 512;
const CONCURRENT_PAGES: usize = 8;
/// How many of a reader's partitions may keep the rest of a page until its next fetch.
const PAGES_AHEAD: usize = 4;

/// What is wanted of one partition.
pub(crate) struct Want {
    pub target: Target,
    pub offset: Offset,
    pub max_bytes: usize,
}

/// When a fetch is done. Its first batch is returned whole, whatever the limits.
#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub min_bytes: usize,
    pub max_bytes: usize,
    pub max_wait: Duration,
    pub view: View,
}

/// What one partition gave.
pub(crate) struct Fetched {
    /// The first may begin before the offset that was asked for.
    pub batches: Vec<Batch>,
    pub start: Offset,
    /// Absent while the partition is frozen.
    pub end: Option<Offset>,
    pub stable: Offset,
    /// The aborted transactions of the batches, in the order of their first batches here.
    pub aborted: Vec<AbortedTransaction>,
}

/// What one reader has been told, from fetch to fetch.
#[derive(Default)]
pub(crate) struct Fetcher(BTreeMap<GroupId, (Known, Instant)>);

#[derive(Default)]
struct Known {
    /// Up to the high watermark.
    range: Range<Offset>,
    stable: Offset,
    view: View,
    /// The claim that a quorum last confirmed.
    claim: Option<(NodeId, Term)>,
    /// Follows a holder's position, if this node has no replica.
    remote: Option<watch::Receiver<wire::Position>>,
    /// Batches that were read for the last fetch, and did not fit.
    ahead: Page,
}

struct Slot<'a> {
    node: &'a Node,
    /// What is still wanted.
    want: Want,
    known: Known,
    local: Option<Arc<Partition>>,
    batches: Vec<Batch>,
    /// That of each batch which has one.
    aborted: Vec<AbortedTransaction>,
    /// Nothing more is read in this fetch.
    is_closed: bool,
    refusal: Option<Refusal>,
}

/// The size of a response so far.
struct Budget {
    taken_bytes: usize,
    max_bytes: usize,
    is_spent: bool,
}

impl Node {
    /// Committed batches of distinct partitions, in the order of `wants`.
    pub(crate) async fn fetch(
        self: &Arc<Self>,
        caller: &Caller,
        fetcher: &mut Fetcher,
        wants: Vec<Want>,
        limits: Limits,
    ) -> Vec<Result<Fetched, Refusal>> {
        let allowance = self.pace_read(caller).await;
        let until = Instant::now() + limits.max_wait;
        let mut slots = Vec::with_capacity(wants.len());
        for want in wants {
            let group = want.target.group;
            let (mut known, asked_at) =
                fetcher.0.remove(&group).unwrap_or((Known::default(), until));
            if asked_at.elapsed() > AWAY || limits.max_wait.is_zero() {
                known.claim = None;
            }
            if known.view != limits.view {
                (known.view, known.ahead) = (limits.view, Page::default());
            }
            let local = self.readable(group);
            known.remote = match local {
                Some(_) => None,
                None => known.remote.or_else(|| Some(self.follow(want.target.clone()))),
            };
            let (batches, is_closed, refusal) = (Vec::new(), false, None);
            slots.push(Slot {
                node: self,
                want,
                known,
                local,
                batches,
                aborted: Vec::new(),
                is_closed,
                refusal,
            });
        }

        let max_bytes = limits.max_bytes.min(allowance);
        let mut budget = Budget { taken_bytes: 0, max_bytes, is_spent: allowance == 0 };
        let mut routes = self.host.watch_routes();
        loop {
            let stale = slots.iter_mut().filter_map(|slot| slot.update().then(|| slot.check()));
            let checks: Vec<_> = stale.collect();
            stream::iter(checks).buffer_unordered(CONCURRENT_CHECKS).count().await;
            read(&mut slots, &mut budget).await;
            let is_enough = budget.is_spent || budget.taken_bytes >= limits.min_bytes;
            if is_enough || slots.iter().any(|s| s.refusal.is_some()) || Instant::now() >= until {
                break;
            }
            let open = slots.iter_mut().filter(|slot| !slot.is_closed);
            let mut arrivals: FuturesUnordered<_> = open.map(Slot::arrival).collect();
            tokio::select! {
                biased;
                Some(()) = arrivals.next() => {}
                Ok(()) = routes.changed() => {}
                () = sleep_until(until) => {}
            }
        }

        self.charge_read(caller, || budget.taken_bytes);
        let now = Instant::now();
        fetcher.0.retain(|_, (_, asked_at)| now - *asked_at < FORGET_AFTER);
        let earlier = fetcher.0.values_mut().map(|(known, _)| known);
        let all = slots.iter_mut().map(|slot| &mut slot.known).chain(earlier);
        let with_pages = all.filter(|known| !known.ahead.batches.is_empty());
        with_pages.skip(PAGES_AHEAD).for_each(|known| known.ahead = Page::default());
        let finish = |Slot { want, known, batches, mut aborted, refusal, .. }| {
            let mut seen = BTreeSet::new();
            aborted.retain(|it| seen.insert(it.first));
            let end = known.claim.map(|_| known.range.end);
            let fetched =
                Fetched { batches, start: known.range.start, end, stable: known.stable, aborted };
            fetcher.0.insert(want.target.group, (known, now));
            // After the wait, so that no record written since a right was taken away is served.
            self.authorize(caller, Operation::Read, Resource::Topic(&want.target.topic))?;
            refusal.filter(|_| fetched.batches.is_empty()).map_or(Ok(fetched), Err)
        };
        slots.into_iter().map(finish).collect()
    }

    /// Follows a partition that is held elsewhere, until the receiver is dropped.
    fn follow(self: &Arc<Self>, target: Target) -> watch::Receiver<wire::Position> {
        let (sender, receiver) = watch::channel(wire::Position::default());
        let node = self.clone();
        self.host.spawn(async move {
            while !sender.is_closed() {
                let end = sender.borrow().high_watermark();
                // Below level 2 there are no transactions, so the two ends do not differ.
                let question = match node.host.level() < 2 {
                    true => request::Kind::AwaitEnd(end + 1),
                    false => request::Kind::AwaitHighWatermark(end + 1),
                };
                match node.ask_holders(&target, question, Deadline::after_ms(0)).await {
                    Ok(reply::Kind::Position(at)) if at.high_watermark() >= end => {
                        _ = sender.send(at)
                    }
                    _ => sleep(WATCH_RETRY_DELAY).await,
                }
            }
        });
        receiver
    }
}

/// A replica's position, once its end in `view` has reached `end` or a moment has passed.
pub(super) async fn await_end(
    partition: &Partition,
    end: Offset,
    view: View,
) -> Result<reply::Kind, Refusal> {
    let reached = partition.wait_for(|at| view.end_of(at) >= end);
    if let Ok(Err(removed)) = timeout(WATCH_INTERVAL, reached).await {
        return Err(busy(removed.to_string()));
    }
    let at = partition.position();
    let unstable = at.end.0 - at.stable.0;
    let position =
        wire::Position { start: at.start.0, end: at.stable.0, unstable, ..Default::default() };
    Ok(reply::Kind::Position(position))
}

/// Reads up to the ends that are known now, giving earlier slots the budget first.
async fn read(slots: &mut [Slot<'_>], budget: &mut Budget) {
    while !budget.is_spent {
        let behind = slots.iter_mut().filter(|s| !s.is_closed && s.want.offset < s.end());
        let pages: Vec<_> = behind.map(Slot::page).collect();
        if pages.is_empty() {
            return;
        }
        let mut pages = stream::iter(pages).buffered(CONCURRENT_PAGES);
        while !budget.is_spent
            && let Some((slot, page)) = pages.next().await
        {
            match page {
                Ok(page) => slot.take(page, budget),
                Err(refusal) => slot.fail(refusal),
            }
        }
    }
}

impl Slot<'_> {
    /// How far this reader may read.
    fn end(&self) -> Offset {
        self.node.bounding(self.known.view).end(self.known.stable, self.known.range.end)
    }

    fn learn_remote(&mut self, at: wire::Position) {
        self.learn(Offset(at.start), Offset(at.end), Offset(at.high_watermark()));
    }

    fn learn(&mut self, start: Offset, stable: Offset, end: Offset) {
        self.known.stable = self.known.stable.max(stable);
        let range = &mut self.known.range;
        *range = range.start.max(start)..range.end.max(end);
        if self.want.offset < self.known.range.start {
            self.fail(self.out_of_range());
        }
    }

    fn out_of_range(&self) -> Refusal {
        let Range { start, end } = self.known.range;
        self.want.target.out_of_range(self.want.offset, start.0, end.0)
    }

    /// Takes in what has changed, and says whether a quorum check is due.
    fn update(&mut self) -> bool {
        if let Some(at) = self.local.as_ref().map(|partition| partition.position()) {
            self.learn(at.start, at.stable, at.end);
        } else if let Some(at) = self.known.remote.as_ref().map(|remote| *remote.borrow()) {
            self.learn_remote(at);
        }
        let claim = self.node.host.leader_and_term(self.want.target.group);
        if claim != self.known.claim || self.want.offset > self.known.range.end {
            self.known.claim = None;
        }
        claim.is_some() && self.known.claim.is_none() && !self.is_closed
    }

    async fn check(&mut self) {
        let claim = self.node.host.leader_and_term(self.want.target.group);
        let deadline = Deadline::after_ms(CHECK_TIMEOUT_MS);
        if let Ok((_, at)) = self.node.checked_position(&self.want.target, deadline).await {
            self.known.claim = claim;
            self.learn_remote(at);
            if self.want.offset > self.known.range.end {
                self.fail(self.out_of_range());
            }
        }
    }

    async fn page(&mut self) -> (&mut Self, Result<Page, Refusal>) {
        let Want { target, offset, .. } = &self.want;
        let ahead = std::mem::take(&mut self.known.ahead);
        let page = match ahead.batches.first().is_some_and(|next| next.base_offset() == *offset) {
            true => Ok(ahead),
            false => {
                self.node
                    .view_from_any(target, *offset, self.known.view, Deadline::after_ms(0))
                    .await
            }
        };
        (self, page)
    }

    /// Whether `page` must wait for the next response, as compaction came between it and the last.
    /// It may then overlap that, or lack the marker at which a client stops skipping a producer.
    fn is_broken_by(&self, page: &Page) -> bool {
        let overlaps = page.batches.first().is_some_and(|it| it.base_offset() < self.want.offset);
        overlaps && self.batches.iter().any(|batch| batch.count() > 0)
            || page.compacting_to > Offset(0) && !self.aborted.is_empty()
    }

    fn take(&mut self, page: Page, budget: &mut Budget) {
        self.is_closed = true;
        if self.is_broken_by(&page) {
            return;
        }
        let Page { batches, aborts, end, compacting_to } = page;
        let mut batches = batches.into_iter();
        while let Some(batch) = batches.next() {
            // Not every client can pass a batch without records, so one is served only as the last.
            let bytes = if batch.count() == 0 { 0 } else { batch.bytes().len() };
            if budget.taken_bytes > 0 {
                budget.is_spent = budget.taken_bytes + bytes > budget.max_bytes;
                if budget.is_spent || bytes > self.want.max_bytes {
                    self.is_closed = true;
                    let batches = [batch].into_iter().chain(batches).collect();
                    self.known.ahead = Page { batches, aborts, end, compacting_to };
                    return;
                }
            }
            budget.taken_bytes += bytes;
            self.want.max_bytes = self.want.max_bytes.saturating_sub(bytes);
            self.want.offset = batch.end_offset();
            self.known.range.end = self.known.range.end.max(batch.end_offset());
            if self.known.view != View::Whole {
                self.known.stable = self.known.stable.max(batch.end_offset());
            }
            self.aborted.extend(aborts.find(&batch));
            // Another page is worth reading only if a batch like this one would fit.
            self.is_closed = bytes > self.want.max_bytes;
            self.batches.pop_if(|last| last.count() == 0);
            self.batches.push(batch);
        }
    }

    /// Ends this slot's part. What may pass by itself makes it frozen, rather than refused.
    fn fail(&mut self, refusal: Refusal) {
        self.is_closed = true;
        let target = &self.want.target;
        if self.node.catalog.is_deleted(target.group.topic).unwrap_or(false) {
            self.refusal = Some(unknown_topic(&target.topic));
        } else if matches!(refusal.reason(), Reason::Frozen | Reason::Busy) {
            self.known.claim = None;
        } else {
            self.refusal = Some(refusal);
        }
    }

    /// Resolves when there is something to read, or the replica has gone.
    async fn arrival(&mut self) {
        let (offset, view) = (self.want.offset, self.node.bounding(self.known.view));
        let is_there = match (&self.local, &mut self.known.remote) {
            (Some(held), _) => held.wait_for(|at| view.end_of(at) > offset).await.is_ok(),
            (None, Some(remote)) => {
                let end =
                    |at: &wire::Position| view.end(Offset(at.end), Offset(at.high_watermark()));
                remote.wait_for(|at| end(at) > offset).await.is_ok()
            }
            (None, None) => false,
        };
        if !is_there {
            self.fail(busy("the replica has stopped"));
        }
    }
}
