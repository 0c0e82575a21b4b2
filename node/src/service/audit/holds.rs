//! Fences and holds: making a change of rules bind every node, and getting from a topic's
//! partitions the proof that deleting it, or making it a trail, needs.
//!
//! Invariant: no clock takes part in a proof. A hold's time only says when writers may end one
//! that its maker has left behind.

use std::{future::ready, sync::Arc, time::Duration};

use asof_proto::v1::{Reason, Refusal};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use super::not_a_trail;
use crate::{
    Node,
    call::{CallError, Deadline, busy, effectless, misunderstood, unexpected, view_failed},
    partition::{Partition, Write},
    service::route::Target,
    wire::{
        DeleteTopic, Standing, TopicRecord, audit_change::Kind as Change, metadata_command::Kind,
        reply, request,
    },
};

const CONCURRENT_FENCES: usize = 64;
/// The longest that a hold keeps writers out.
const HOLD_MS: i64 = 30_000;
/// How long a deletion waits for the relay.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);
const RECHECK_DELAY: Duration = Duration::from_millis(100);

impl Node {
    /// Has every partition, and every coordinator that may have outputs for one, refuse whatever
    /// was decided before the topic's revision.
    pub(in crate::service) async fn fence(
        &self,
        topic: &TopicRecord,
        deadline: Deadline,
    ) -> Result<Vec<Standing>, Refusal> {
        let fence = |partition| async move {
            let (target, fence) =
                (Target::new(topic, partition)?, request::Kind::Fence(topic.revision));
            match self.forward(&target, fence, deadline, ready(())).await.map_err(effectless)? {
                reply::Kind::Standing(standing) => Ok(standing),
                _ => Err(misunderstood()),
            }
        };
        let fences = stream::iter(0..topic.partitions).map(fence);
        // The coordinators first: what leaves them meanwhile is then found in the partitions.
        let mut standings = Box::pin(self.fence_shards(topic, deadline)).await?;
        let fences = fences.buffer_unordered(CONCURRENT_FENCES).boxed();
        standings.extend(fences.try_collect::<Vec<_>>().await?);
        Ok(standings)
    }

    /// On a partition's leader.
    pub(in crate::service) async fn fence_here(
        &self,
        partition: Arc<Partition>,
        revision: u64,
        deadline: Deadline,
    ) -> Result<reply::Kind, CallError> {
        if partition.standing(revision).is_none() {
            self.order(&partition, Write::Fence { revision }, deadline).await?;
        }
        partition.standing(revision).map(reply::Kind::Standing).ok_or_else(unexpected)
    }

    /// Makes an existing topic a trail, if it has never held a record.
    pub(super) async fn adopt(
        &self,
        topic: &TopicRecord,
        is_rehearsal: bool,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let check_empty = async |topic: &TopicRecord| {
            let is_empty =
                self.fence(topic, deadline).await?.iter().all(|at| at.end + at.awaited == 0);
            is_empty.then_some(()).ok_or_else(|| not_a_trail(topic))
        };
        topic.check_adoptable()?;
        // Before the hold too, so that a mistyped name does not pause a topic that is in use.
        check_empty(topic).await?;
        if is_rehearsal {
            return Ok(());
        }
        let held = self.hold(topic, deadline).await?;
        let adopted = match check_empty(&held).await {
            Ok(()) => self.change_audit(&held, Change::Adopt(held.revision), deadline).await,
            Err(refusal) => Err(refusal),
        };
        if adopted.is_err() {
            self.release(&held).await;
        }
        adopted.map(drop)
    }

    /// Deletes a topic that has been mirrored or has taken decisions, or a trail, once nothing is owed.
    pub(in crate::service) async fn delete_when_clear(
        &self,
        mut delete: DeleteTopic,
        deadline: Deadline,
    ) -> Result<(), CallError> {
        self.sync_metadata(deadline).await?;
        let topic = self.find_topic(&delete.name, delete.id, deadline).await?;
        delete.id = topic.id;
        if topic.is_trail {
            for debtor in self.catalog.debtors_of(&topic).map_err(view_failed)? {
                self.drain(&debtor, Some(&topic), deadline).await?;
                delete.cleared.push(debtor.at_revision());
            }
            return self.change_metadata(Kind::Delete(delete), deadline).await.map(drop);
        }
        let held = self.hold(&topic, deadline).await?;
        delete.cleared.push(held.at_revision());
        let deleted = match self.drain(&held, None, deadline).await {
            Ok(()) => self.change_metadata(Kind::Delete(delete), deadline).await.map(drop),
            Err(refusal) => Err(refusal.into()),
        };
        if deleted.is_err() {
            self.release(&held).await;
        }
        deleted
    }

    /// Fences `debtor`, and waits a moment for it to owe nothing, to `trail` or to any.
    async fn drain(
        &self,
        debtor: &TopicRecord,
        trail: Option<&TopicRecord>,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let until = Instant::now() + DRAIN_PATIENCE.min(deadline.remaining() / 2);
        let counts = |at: &&Standing| trail.is_none_or(|trail| at.creditors.contains(&trail.id));
        loop {
            let standings = self.fence(debtor, deadline).await?;
            let owed: u64 = standings.iter().filter(counts).map(|at| at.owed).sum();
            let awaited: u64 = standings.iter().filter(counts).map(|at| at.awaited).sum();
            if owed + awaited == 0 {
                return Ok(());
            } else if Instant::now() >= until && awaited > 0 {
                let name = &debtor.name;
                let message = format!("{awaited} outputs have not reached {name:?} yet; try again");
                return Err(Refusal::new(Reason::Undelivered, message));
            } else if Instant::now() >= until {
                let message = format!(
                    "{owed} records of {:?} have not reached their audit trail yet; try again \
                     when `asof topic describe` shows no audit lag",
                    debtor.name
                );
                return Err(Refusal::new(Reason::Undelivered, message));
            }
            sleep(RECHECK_DELAY).await;
        }
    }

    async fn hold(&self, topic: &TopicRecord, deadline: Deadline) -> Result<TopicRecord, Refusal> {
        let hold_ms = HOLD_MS.min(deadline.remaining_ms().into());
        let until_ms = self.host.env().wall_clock_ms().saturating_add(hold_ms);
        self.change_audit(topic, Change::HoldUntilMs(until_ms), deadline).await
    }

    /// If this fails, the first writer to find that the hold has run out does it.
    async fn release(&self, held: &TopicRecord) {
        drop(self.change_audit(held, Change::Release(held.revision), Deadline::after_ms(0)).await);
    }

    /// For a writer: ends a hold that has run out, or refuses for now.
    pub(super) async fn outlast_hold(
        &self,
        held: &TopicRecord,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        let now_ms = self.host.env().wall_clock_ms();
        // More than a whole hold ahead means that one of the clocks is wrong.
        let left_ms = held.held_until_ms.map_or(0, |until_ms| until_ms.saturating_sub(now_ms));
        if (1..=2 * HOLD_MS).contains(&left_ms) {
            let name = &held.name;
            return Err(busy(format!("{name:?} is being deleted or made an audit trail")));
        }
        self.change_audit(held, Change::Release(held.revision), deadline).await
    }
}
