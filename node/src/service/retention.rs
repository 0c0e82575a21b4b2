//! Moving a partition's start: when its owner asks, and by its topic's retention.
//!
//! Invariant: the start moves only by an entry in the partition's log, so it is the same on
//! every replica, and only under settings that a quorum check has just shown to be current.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use asof_proto::{
    Offset,
    v1::{Reason, Refusal, TrimRequest, TrimResponse},
};
use futures_util::{StreamExt, stream};
use tokio::time::{Instant, sleep};

use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, unexpected, view_failed},
    catalog::settings::Retention,
    partition::{Partition, Write},
    wire::{self, TopicRecord, reply, request},
};

/// A topic is checked a hundred times in its `retention.ms`, within these bounds.
const CHECK_INTERVAL_MIN: Duration = Duration::from_secs(1);
const CHECK_INTERVAL_MAX: Duration = Duration::from_secs(60);
const CONCURRENT_TRIMS: usize = 64;
/// How long a trim waits for the relay to deliver the records that it would remove.
const RELAY_PATIENCE: Duration = Duration::from_secs(2);

impl Node {
    /// Removes the records before an offset, and gives their space back.
    pub async fn trim(
        &self,
        caller: &Caller,
        request: TrimRequest,
    ) -> Result<TrimResponse, CallError> {
        self.authorize(caller, Operation::Delete, Resource::Topic(&request.topic))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        self.sync_metadata(deadline).await?;
        let topic = self.find_topic(&request.topic, request.topic_id, deadline).await?;
        let target = Target::new(&topic, request.partition)?;
        if topic.is_immutable() {
            let message = format!("the topic {:?} is immutable, and cannot be trimmed", topic.name);
            return Err(Refusal::new(Reason::Immutable, message).into());
        }
        topic.check_not_cut()?;
        if !topic.deletes() {
            let message = format!("{:?} has no delete in its cleanup.policy", topic.name);
            return Err(Refusal::new(Reason::Immutable, message).into());
        }
        let (_, position) = self.checked_position(&target, deadline).await?;
        let before = request.before.unwrap_or(position.end);
        if before > position.high_watermark() {
            return Err(target.out_of_range(Offset(before), position.start, position.end).into());
        }
        let trim = request::Kind::Trim(wire::Trim { before, revision: topic.revision });
        match self.forward(&target, trim, deadline, std::future::ready(())).await? {
            reply::Kind::Trimmed(start) => Ok(TrimResponse { start }),
            _ => Err(unexpected()),
        }
    }

    /// On the leader: trims, then folds the log.
    pub(super) async fn trim_here(
        &self,
        partition: Arc<Partition>,
        wire::Trim { before, revision }: wire::Trim,
        deadline: Deadline,
    ) -> Result<reply::Kind, CallError> {
        let before = Offset(before);
        partition.wait_for_relay(before, RELAY_PATIENCE.min(deadline.remaining() / 2)).await;
        let trimmed = self.order(&partition, Write::Trim { before, revision }, deadline).await?;
        // If this fails the records are gone all the same, and a later fold frees their space.
        drop(self.order(&partition, Write::Fold, deadline).await);
        Ok(trimmed)
    }

    /// On the leader: passes a command of the node's own through the gate.
    pub(super) async fn order(
        &self,
        partition: &Arc<Partition>,
        write: Write,
        deadline: Deadline,
    ) -> Result<reply::Kind, CallError> {
        let memory = self.memory.reserve(0).await?;
        partition.clone().write(write, deadline, memory).await
    }

    /// Applies retention to the partitions that this node leads.
    pub(crate) async fn keep_retention(self: Arc<Self>) {
        let mut version = self.catalog.version.subscribe();
        let mut due = BTreeMap::<u64, Instant>::new();
        loop {
            version.mark_unchanged();
            let mut topics = self.catalog.topics().unwrap_or_default();
            topics.retain(|topic| topic.retention().is_on() && !topic.is_cut());
            for topic in &topics {
                if due.get(&topic.id).is_none_or(|&at| at <= Instant::now()) {
                    due.insert(topic.id, Instant::now() + check_interval(topic.retention()));
                    if let Err(refusal) = self.retain(topic).await {
                        tracing::debug!(topic = topic.name, "retention must wait: {refusal}");
                    }
                }
            }
            tokio::select! {
                biased;
                _ = version.changed() => due.clear(),
                () = sleep(CHECK_INTERVAL_MIN), if !topics.is_empty() => {}
            }
        }
    }

    async fn retain(&self, topic: &TopicRecord) -> Result<(), Refusal> {
        let (retention, now_ms) = (topic.retention(), self.host.env().wall_clock_ms());
        let mut work = Vec::new();
        for number in 0..topic.partitions {
            let led = self.partition(topic.group(number)).filter(|p| p.replica.leading().is_some());
            let Some(partition) = led else { continue };
            // What cannot be read is kept.
            let Ok(start) = partition.retained_start(retention, now_ms).await else { continue };
            if start > partition.position().start || partition.is_fold_due(retention) {
                work.push((number, partition, start));
            }
        }
        if work.is_empty() {
            return Ok(());
        }
        let deadline = Deadline::after_ms(0);
        let pointers = match retention.waits_for_groups {
            true => self.lowest_pointers(topic, deadline).await?,
            false => BTreeMap::new(),
        };
        self.sync_metadata(deadline).await?;
        if self.catalog.topic(&topic.name).map_err(view_failed)?.as_ref() != Some(topic) {
            return Ok(());
        }
        // What fails is tried again at the next check, here or by the next leader.
        let trim = |(number, partition, start): (u32, Arc<Partition>, Offset)| {
            let before = pointers.get(&number).map_or(start, |&pointer| pointer.min(start));
            async move {
                if before > partition.position().start {
                    let trim = Write::Trim { before, revision: topic.revision };
                    drop(self.order(&partition, trim, deadline).await);
                }
                if partition.is_fold_due(retention) {
                    drop(self.order(&partition, Write::Fold, deadline).await);
                }
            }
        };
        stream::iter(work).for_each_concurrent(CONCURRENT_TRIMS, trim).await;
        Ok(())
    }
}

fn check_interval(retention: Retention) -> Duration {
    match (retention.max_age_ms, retention.max_bytes) {
        (Some(age_ms), None) => {
            Duration::from_millis(age_ms / 100).clamp(CHECK_INTERVAL_MIN, CHECK_INTERVAL_MAX)
        }
        _ => CHECK_INTERVAL_MIN,
    }
}
