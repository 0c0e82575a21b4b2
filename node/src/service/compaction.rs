//! Running [compaction](crate::compaction) on the partitions that this node leads, one at a time.
//!
//! Invariant: a round's entries carry the term and the topic's revision that it began under, after
//! a quorum check of the settings, and the gate refuses them once either has moved on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_log::{LogIndex, Term};
use asof_proto::{
    GroupId, Offset,
    batch::{Batch, BatchError},
    v1::{Reason, Refusal},
};
use asof_raft::{Bug, blocking};
use futures_util::{StreamExt, future::join_all, stream};
use tokio::{
    sync::oneshot,
    time::{Instant, sleep_until},
};

use crate::{
    Node,
    call::{CallError, Deadline, busy, unexpected, view_failed},
    catalog::settings::{Compaction, Retention},
    compaction::{Latest, Sieve},
    partition::{Compact, Partition, Step, Write, unreadable},
    wire::{self, TopicRecord, reply, request},
};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The longest wait before a partition whose records were too young is looked at again.
const LAG_RECHECK_MAX: Duration = Duration::from_secs(60);
/// A round that failed, or that only tombstones call for, waits this many times as long as the last
/// one took.
const REST_FACTOR: u32 = 10;
const CONCURRENT_HORIZONS: usize = 64;
const POLL_TIMEOUT_MS: u32 = 1_000;
/// What a round leaves free, which is more than a node needs to go on taking writes.
const SPARE_DISK_BYTES: u64 = 256 << 20;

/// A partition that this node leads.
struct Led<'a> {
    topic: &'a TopicRecord,
    rules: Compaction,
    retention: Retention,
    partition: Arc<Partition>,
    term: Term,
}

/// What spares an idle partition any reading.
#[derive(Default)]
struct Memo {
    /// The first dirty offset, and when it was admitted.
    oldest: Option<(Offset, i64)>,
    not_before: Option<Instant>,
    rested_at: Option<Instant>,
}

fn is_past(at: Option<Instant>) -> bool {
    at.is_none_or(|at| at <= Instant::now())
}

impl Node {
    pub(crate) async fn keep_compacted(self: Arc<Self>) {
        let mut version = self.catalog.version.subscribe();
        let (mut topics, mut memos) = (Vec::new(), BTreeMap::new());
        let mut check_at = Instant::now();
        version.mark_changed();
        loop {
            tokio::select! {
                biased;
                () = sleep_until(check_at), if !topics.is_empty() => {
                    self.compact_all(&topics, &mut memos).await;
                    check_at = Instant::now() + CHECK_INTERVAL;
                }
                _ = version.changed() => {
                    topics = self.catalog.topics().unwrap_or_default();
                    topics.retain(|topic| topic.is_compacted() && !topic.is_cut());
                    memos.clear();
                }
            }
        }
    }

    async fn compact_all(&self, topics: &[TopicRecord], memos: &mut BTreeMap<GroupId, Memo>) {
        if self.host.level() < 2 {
            return;
        }
        let mut all = Vec::new();
        for topic in topics {
            let Some(rules) = topic.compaction() else { continue };
            let retention = topic.retention();
            all.extend((0..topic.partitions).filter_map(|number| {
                let partition = self.partition(topic.group(number))?;
                Some(Led { topic, rules, retention, term: partition.replica.leading()?, partition })
            }));
        }
        let waiting = all.iter().filter(|led| led.partition.compacted(|it| it.needs_horizon()));
        let polls: Vec<_> = waiting.map(|led| self.raise_horizon(led)).collect();
        stream::iter(polls).buffer_unordered(CONCURRENT_HORIZONS).count().await;

        for led in &all {
            let group = led.partition.replica.group();
            let memo = memos.entry(group).or_default();
            if !is_past(memo.not_before) {
                continue;
            }
            let began = Instant::now();
            match self.compact_if_due(led, memo).await {
                Ok(false) => {}
                Ok(true) => {
                    // A follower that is behind must copy a round's entries before the next drops them.
                    let took = began.elapsed();
                    memo.not_before = memo.not_before.max(Some(began + took * 2));
                    memo.rested_at = Some(began + took * REST_FACTOR);
                }
                Err(error) => {
                    memo.not_before = Some(began + began.elapsed() * REST_FACTOR);
                    let is_lasting = matches!(&error, CallError::Refused(refusal)
                        if !matches!(refusal.reason(), Reason::Frozen | Reason::Busy));
                    if is_lasting {
                        memo.not_before = memo.not_before.max(Some(began + LAG_RECHECK_MAX));
                        tracing::warn!(topic = led.topic.name, %group, "cannot compact: {error}");
                    }
                }
            }
        }
    }

    /// Whether it ran a round.
    async fn compact_if_due(&self, led: &Led<'_>, memo: &mut Memo) -> Result<bool, CallError> {
        let Led { rules, partition, .. } = led;
        let (dirty, now_ms) = (partition.dirty(), self.host.env().wall_clock_ms());
        if !dirty.is_empty() && memo.oldest.is_none_or(|(offset, _)| offset != dirty.start) {
            let admitted = partition.admitted_at(dirty.start).await;
            let admitted = admitted.map_err(|error| unreadable(&error, Some(dirty.start)))?;
            memo.oldest = admitted.map(|time_ms| (dirty.start, time_ms));
        }
        let age_ms = memo.oldest.map_or(0, |(_, time_ms)| now_ms.saturating_sub(time_ms).max(0));
        let is_due_by = |limit| partition.backlog(limit, age_ms.unsigned_abs()).is_due(rules);
        let mut is_due = is_due_by(dirty.end);
        if is_due && rules.min_lag_ms > 0 {
            is_due = is_due_by(self.limit(led, dirty.end).await?);
            let wait = Duration::from_millis(rules.min_lag_ms / 100).min(LAG_RECHECK_MAX);
            memo.not_before = Some(Instant::now() + wait);
        }
        is_due |= is_past(memo.rested_at)
            && partition.compacted(|it| it.expired_before(now_ms, rules.tombstone_ms)).is_some();
        // A move is throttled, and would have to begin again after every round.
        is_due = is_due && !led.topic.placement(partition.replica.group().partition).is_moving();
        if is_due {
            Box::pin(self.round(led)).await?;
        }
        // The second case is a round whose leader did not last until its fold.
        if is_due || partition.is_fold_due(led.retention) {
            self.order(partition, Write::Fold, Deadline::after_ms(0)).await?;
        }
        Ok(is_due)
    }

    /// Where a round must end, at `end` or before.
    async fn limit(&self, led: &Led<'_>, end: Offset) -> Result<Offset, Refusal> {
        let dirty = led.partition.dirty();
        let mut limit = end.min(dirty.end);
        if led.rules.min_lag_ms > 0 {
            let youngest = self.host.env().wall_clock_ms();
            let young = youngest.saturating_sub_unsigned(led.rules.min_lag_ms).saturating_add(1);
            let found = led.partition.find_time_from(dirty.start, young).await;
            limit = limit.min(found.map_err(|error| unreadable(&error, None))?.unwrap_or(limit));
        }
        Ok(limit.max(dirty.start))
    }

    async fn round(&self, led: &Led<'_>) -> Result<(), CallError> {
        let (Led { rules, partition, .. }, env) = (led, self.host.env());
        self.sync_metadata(Deadline::after_ms(0)).await?;
        self.check_unchanged(led.topic)?;
        let reply::Kind::Compacted(end) =
            self.order(partition, Write::Roll, Deadline::after_ms(0)).await?
        else {
            return Err(unexpected());
        };
        let limit = self.limit(led, Offset(end)).await?;

        let (mut latest, mut cursor) = (Latest::new(partition.dirty().start), None);
        let mut has_room = true;
        while has_room && latest.reach < limit {
            let page = self.round_page(partition, &mut latest.reach, &mut cursor).await?;
            let add = move |latest: &mut Latest| {
                page.iter().try_fold(true, |has_room, it| Ok(has_room && latest.add(it, limit)?))
            };
            (latest, has_room) = self.inflating(latest, add).await?;
        }
        let backlog = partition.backlog(latest.reach, 0);
        self.check_room(backlog.clean_bytes + latest.surviving(backlog.dirty_bytes))?;

        let now_ms = env.wall_clock_ms();
        let expired = partition.compacted(|it| it.expired_before(now_ms, rules.tombstone_ms));
        let mut sieve = Sieve::new(latest, partition.position().start, expired.unwrap_or_default());
        sieve.drops_latest = Bug::CompactLatest.is_planted(env);
        if Bug::DropTombstoneEarly.is_planted(env) {
            sieve.expired_before = sieve.reach();
        }
        cursor = None;
        while sieve.next < sieve.reach() {
            let page = self.round_page(partition, &mut sieve.next, &mut cursor).await?;
            let add = move |sieve: &mut Sieve| {
                page.iter().try_for_each(|batch| sieve.add(batch))?;
                sieve.take()
            };
            let finished;
            (sieve, finished) = self.inflating(sieve, add).await?;
            for kept in finished {
                self.check_unchanged(led.topic)?;
                let bytes = kept.bytes();
                self.step(led, Step::Keep(kept), bytes).await?;
                self.metrics.compaction_bytes.inc_by(bytes as u64);
            }
        }
        self.metrics.compactions.inc();
        Ok(())
    }

    /// The committed records from `next` on. If retention has passed it, moves it and gives none.
    async fn round_page(
        &self,
        partition: &Partition,
        next: &mut Offset,
        cursor: &mut Option<LogIndex>,
    ) -> Result<Vec<Batch>, Refusal> {
        let page = self.local_page(partition, *next, cursor).await;
        let start = partition.position().start;
        if *next < start {
            (*next, *cursor) = (start, None);
            return Ok(Vec::new());
        }
        let (batches, _) = page?;
        if batches.is_empty() { Err(busy("this replica no longer leads")) } else { Ok(batches) }
    }

    /// Works on `subject` away from the request threads.
    async fn inflating<S: Send + 'static, T: Send + 'static>(
        &self,
        mut subject: S,
        work: impl FnOnce(&mut S) -> Result<T, BatchError> + Send + 'static,
    ) -> Result<(S, T), Refusal> {
        let room = self.memory.room_to_inflate().await;
        let done = blocking(self.host.env(), move || {
            let _room = room;
            work(&mut subject).map(|result| (subject, result))
        });
        done.await.map_err(super::prepare::bad_batch)
    }

    fn check_unchanged(&self, topic: &TopicRecord) -> Result<(), Refusal> {
        let now = self.catalog.topic(&topic.name).map_err(view_failed)?;
        let is_same = |now: TopicRecord| {
            (now.id, now.revision, &now.settings) == (topic.id, topic.revision, &topic.settings)
        };
        now.is_some_and(is_same).then_some(()).ok_or_else(|| busy("the topic has changed"))
    }

    /// A round that ran out of room would leave the disk fuller than it found it.
    fn check_room(&self, bytes: u64) -> Result<(), Refusal> {
        let (needed, free) = (bytes + SPARE_DISK_BYTES, self.host.store().stats().free_bytes);
        let message = || format!("it takes {needed} bytes of free disk, and there are {free}");
        (needed <= free).then_some(()).ok_or_else(|| Refusal::new(Reason::DiskFull, message()))
    }

    async fn step(&self, led: &Led<'_>, step: Step, bytes: usize) -> Result<(), CallError> {
        let write = Write::Compact(Compact { step, term: led.term, revision: led.topic.revision });
        let memory = self.memory.reserve(bytes).await?;
        led.partition.clone().write(write, Deadline::after_ms(0), memory).await.map(drop)
    }

    /// Starts the time of the tombstones below the point, if no replica lags behind that.
    async fn raise_horizon(&self, led: &Led<'_>) {
        let (replica, point) = (&led.partition.replica, led.partition.position().compacted);
        let members = replica.members().all();
        if !members.iter().all(|it| it.node == self.id() || self.host.is_up(it.node)) {
            return;
        }
        let (question, deadline) =
            (request::Kind::Compacted(wire::Empty {}), Deadline::after_ms(POLL_TIMEOUT_MS));
        let asked =
            members.iter().map(|it| self.ask(it.node, replica.group(), question.clone(), deadline));
        let has_reached = |it: &_| matches!(it, Ok(reply::Kind::Compacted(at)) if *at >= point.0);
        if join_all(asked).await.iter().all(has_reached) {
            drop(self.step(led, Step::Horizon(point), 0).await);
        }
    }

    /// A replica's point, once no restart can take it back.
    pub(super) async fn durable_point(&self, partition: &Partition) -> Result<Offset, Refusal> {
        let (point, (done, flushed)) = (partition.position().compacted, oneshot::channel());
        self.host.store().flush(Box::new(move |result| drop(done.send(result))));
        let is_durable = flushed.await.is_ok_and(|result| result.is_ok());
        is_durable.then_some(point).ok_or_else(|| busy("this node is stopping"))
    }

    /// Whether a replica that is replaying its log could show a value that it has since dropped.
    pub(super) fn is_replaying_compaction(&self, partition: &Partition) -> bool {
        let is_its = |topic: &TopicRecord| topic.id == partition.replica.group().topic.0;
        !partition.replica.is_running()
            && self
                .catalog
                .topics()
                .is_ok_and(|all| all.iter().any(|t| is_its(t) && t.is_compacted()))
    }
}
