//! Appends for senders that cannot be trusted to retry well, as Kafka's clients cannot: one
//! that is refused for want of a leader is tried again here, while an election can succeed.
//!
//! Invariant: of one sender's batches for one partition, none is written after a later one.
//! They go to the leader in order without waiting for outcomes. One that comes back refused
//! stops those behind it, and is tried again only if none of them got in meanwhile.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use asof_proto::{
    GroupId,
    batch::{Batch, Stamp},
    v1::{Committed, Reason, append_request::Payload},
};
use bytes::Bytes;
use parking_lot::Mutex;
use tokio::{
    sync::{Notify, OwnedSemaphorePermit},
    time::{Instant, timeout},
};

use super::{memory::overloaded, route::Target};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, unexpected},
    partition::NOTHING_MISSING,
    wire::{TopicRecord, reply},
};

/// No attempt begins later than this after the first.
const HOLD_LIMIT: Duration = Duration::from_secs(10);
const RETRY_DELAY: Duration = Duration::from_millis(25);
/// Lanes that have emptied are swept away after this many batches.
const SWEEP_EVERY: u64 = 4096;

/// One sender's unfinished batches for one partition, by number.
#[derive(Default)]
struct Lane {
    /// Not on their way to the leader yet. Only the first may go.
    waiting: BTreeMap<u64, Arc<Notify>>,
    in_flight: BTreeSet<u64>,
    /// The latest that is, or may be, in the log.
    written: u64,
    /// The earliest of the producer's batches that did not commit.
    failed: Option<Stamp>,
}

impl Lane {
    fn has_failed_before(&self, stamp: Stamp) -> bool {
        let is_same = |failed: &Stamp| (failed.id, failed.epoch) == (stamp.id, stamp.epoch);
        self.failed.filter(is_same).is_some_and(|failed| failed.sequence < stamp.sequence)
    }
}

/// The order of one sender's batches.
#[derive(Default)]
pub(crate) struct Lanes {
    lanes: BTreeMap<GroupId, Arc<Mutex<Lane>>>,
    count: u64,
}

impl Lanes {
    fn join(&mut self, group: GroupId) -> Place {
        self.count += 1;
        if self.count.is_multiple_of(SWEEP_EVERY) {
            self.lanes
                .retain(|_, lane| Arc::strong_count(lane) > 1 || lane.lock().failed.is_some());
        }
        let lane = self.lanes.entry(group).or_default().clone();
        let place = Place { lane, number: self.count, wake: Arc::default() };
        place.step_back();
        place
    }
}

/// A batch's place in its lane, which it leaves when this is dropped.
struct Place {
    lane: Arc<Mutex<Lane>>,
    number: u64,
    wake: Arc<Notify>,
}

/// Dropped once a batch is queued for the leader, to let the next one go.
struct Turn<'a>(&'a Place);

impl Place {
    fn change(&self, change: impl FnOnce(&mut Lane)) {
        let mut lane = self.lane.lock();
        change(&mut lane);
        if let Some((_, first)) = lane.waiting.first_key_value() {
            first.notify_one();
        }
    }

    /// Waits to be first, and for `step` to give something.
    async fn when_first<T>(&self, step: impl Fn(&mut Lane) -> Option<T>) -> T {
        loop {
            {
                let mut lane = self.lane.lock();
                if lane.waiting.keys().next() == Some(&self.number)
                    && let Some(value) = step(&mut lane)
                {
                    return value;
                }
            }
            self.wake.notified().await;
        }
    }

    async fn turn(&self) -> Turn<'_> {
        self.when_first(|lane| Some(lane.in_flight.insert(self.number))).await;
        Turn(self)
    }

    /// Waits for every other attempt to end, and says whether this batch is still in order.
    async fn may_retry(&self) -> bool {
        self.when_first(|lane| lane.in_flight.is_empty().then_some(lane.written < self.number))
            .await
    }

    fn step_back(&self) {
        self.change(|lane| {
            lane.in_flight.remove(&self.number);
            lane.waiting.insert(self.number, self.wake.clone());
        });
    }

    fn has_predecessor(&self) -> bool {
        let lane = self.lane.lock();
        lane.waiting.keys().take(1).chain(lane.in_flight.first()).any(|&n| n < self.number)
    }

    fn follows_failure(&self, stamp: Stamp) -> bool {
        self.lane.lock().has_failed_before(stamp)
    }

    fn mark_failed(&self, stamp: Stamp) {
        let mut lane = self.lane.lock();
        if !lane.has_failed_before(stamp) {
            lane.failed = Some(stamp);
        }
    }

    fn mark_written(&self) {
        self.change(|lane| lane.written = lane.written.max(self.number));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.change(|lane| drop(lane.waiting.remove(&self.0.number)));
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.change(|lane| {
            lane.waiting.remove(&self.number);
            lane.in_flight.remove(&self.number);
        });
    }
}

/// One batch, as its sender gave it.
pub(crate) struct Append {
    pub topic: Arc<TopicRecord>,
    pub target: Target,
    pub batch: Bytes,
    pub deadline: Deadline,
    /// Whether its sender waits for the outcome. If not, it gets one attempt.
    pub is_awaited: bool,
    /// For a transactional batch: its transactional id, and whether it speaks transactions v2.
    pub transaction: Option<(Arc<str>, bool)>,
}

impl Node {
    /// Waits for room, gives the batch its place, and returns the work of appending it.
    /// Dropping that withdraws a batch that is not admitted yet.
    pub(crate) async fn append_in_order(
        self: &Arc<Self>,
        caller: &Caller,
        lanes: &mut Lanes,
        append: Append,
    ) -> impl Future<Output = Result<Committed, CallError>> + use<> {
        let memory = self.room_for(caller, append.batch.len(), append.deadline).await;
        let (node, caller, place) = (self.clone(), caller.clone(), lanes.join(append.target.group));
        async move {
            let timed = node.metrics.append(append.batch.len());
            let stamp = Batch::parse(append.batch.clone()).ok().and_then(|batch| batch.stamp());
            let outcome = match memory {
                Ok(memory) => node.persist(&caller, append, memory, &place).await,
                Err(refusal) => Err(refusal.into()),
            };
            timed.ended(&outcome);
            if let (Err(_), Some(stamp)) = (&outcome, stamp) {
                place.mark_failed(stamp);
            }
            if !matches!(outcome, Err(CallError::Refused(_))) {
                place.mark_written();
            }
            outcome
        }
    }

    async fn persist(
        &self,
        caller: &Caller,
        Append { topic, target, batch, deadline, is_awaited, transaction }: Append,
        mut memory: OwnedSemaphorePermit,
        place: &Place,
    ) -> Result<Committed, CallError> {
        self.authorize(caller, Operation::Write, Resource::Topic(&topic.name))?;
        if let Some((id, _)) = &transaction {
            self.authorize_transactor(caller, id)?;
        }
        let prepare = async |topic: &TopicRecord| {
            let payload = Some(Payload::Batch(batch.clone()));
            let partition = target.group.partition;
            match &transaction {
                Some(_) => {
                    self.prepare_any(caller, topic, partition, payload, false, deadline).await
                }
                None => self.prepare(caller, topic, partition, payload, false, deadline).await,
            }
        };
        let mut batch = prepare(&topic).await?;
        let hold_until = deadline.refuse_at.min(Instant::now() + HOLD_LIMIT);
        let mut routes = self.host.watch_routes();
        let (mut doubt, mut mark, mut asked) = (None, 0, None);
        loop {
            // An attempt takes the batch's memory with it. Waiting for more could mean waiting
            // for those behind it, so later attempts are bounded by the sender's window alone.
            let share = memory.split(memory.num_permits()).ok_or_else(overloaded)?;
            let (mut attempt, append_time) = (batch.clone(), batch.append_time);
            let written = async {
                if let Some(((id, is_v2), stamp)) = transaction.as_ref().zip(attempt.stamp()) {
                    let word = self.enlist_batch((id, *is_v2), stamp, &target, asked, deadline);
                    attempt.enlistment = Box::pin(word).await?;
                }
                self.write(&target, attempt.into_write(mark), deadline, share, place.turn()).await
            };
            let error = match written.await {
                Ok(reply::Kind::Committed(at)) => return Ok(Committed { append_time, ..at }),
                Ok(_) => return Err(unexpected()),
                Err(error) => error,
            };
            let mut delay = RETRY_DELAY;
            let may_pass = match &error {
                CallError::Refused(refusal) => match refusal.reason() {
                    Reason::Frozen | Reason::Busy | Reason::TransactionEnding => true,
                    Reason::TransactionUnchecked => {
                        if asked.replace(refusal.mark()).is_none() {
                            delay = Duration::ZERO;
                        }
                        true
                    }
                    // The missing batch may be about to be tried again.
                    Reason::OutOfSequence if place.has_predecessor() => true,
                    // Or there is none, and the partition has never seen the producer.
                    Reason::OutOfSequence if mark != NOTHING_MISSING => {
                        mark = NOTHING_MISSING;
                        batch.stamp().is_some_and(|stamp| !place.follows_failure(stamp))
                    }
                    _ => false,
                },
                // A stamp makes a repeat harmless, and a repeat learns what happened.
                CallError::Unknown(_) => batch.stamp().is_some(),
            };
            // A refused retry says nothing about an earlier attempt.
            let error = doubt.take().unwrap_or(error);
            if !(is_awaited && may_pass && self.can_elect(&target)) {
                return Err(error);
            }
            place.step_back();
            drop(timeout(delay, routes.changed()).await);
            let is_in_order = deadline.within(place.may_retry()).await == Some(true);
            let is_deleted = self.catalog.is_deleted(target.group.topic).unwrap_or(false);
            if !is_in_order || is_deleted || Instant::now() > hold_until {
                return Err(error);
            }
            let current = self.catalog.topic(&topic.name).ok().flatten();
            if let Some(newer) = current.filter(|t| t.id == topic.id && t.revision > batch.revision)
            {
                match Box::pin(prepare(&newer)).await {
                    Ok(prepared) => batch = prepared,
                    Err(_) => return Err(error),
                }
            }
            doubt = Some(error).filter(|error| matches!(error, CallError::Unknown(_)));
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn places<const N: usize>() -> [Place; N] {
        let mut lanes = Lanes::default();
        std::array::from_fn(|_| lanes.join(GroupId::default()))
    }

    fn sends(place: &Place) -> bool {
        place.turn().now_or_never().is_some()
    }

    #[test]
    fn batches_leave_in_order_without_waiting_for_outcomes() {
        let [a, b, c] = places();
        assert!(!sends(&b));
        assert!(sends(&a));
        assert!(!sends(&c));
        drop(b);
        assert!(sends(&c));
    }

    #[test]
    fn refused_batches_are_retried_in_order_and_hold_back_the_rest() {
        let [a, b, c] = places();
        assert!(sends(&a) && sends(&b));
        a.step_back();
        assert!(!sends(&c));
        assert_eq!(a.may_retry().now_or_never(), None, "b may still get in");
        assert!(b.has_predecessor() && !a.has_predecessor());
        b.step_back();
        assert_eq!(a.may_retry().now_or_never(), Some(true));
        assert!(sends(&a));
        assert_eq!(b.may_retry().now_or_never(), None, "a may still come back");
        a.mark_written();
        drop(a);
        assert_eq!(b.may_retry().now_or_never(), Some(true));
    }

    #[test]
    fn a_batch_that_was_overtaken_is_not_retried() {
        let [a, b] = places();
        assert!(sends(&a) && sends(&b));
        b.mark_written();
        drop(b);
        a.step_back();
        assert_eq!(a.may_retry().now_or_never(), Some(false));
    }
}
