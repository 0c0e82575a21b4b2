//! Where a cut lies in each partition.
//!
//! An input is committed before its output, so the ends at any one instant would do. But ends are
//! read one by one, and an output may get in whose input came after its own partition was read.
//! So they are read twice. What lay before the first reading, the *floors*, has all its ancestors
//! before the second. Only the few records in between are traced, and the ends are raised to their
//! inputs, which are traced in turn.
//!
//! Invariant: every position is raised only to an ancestor of what the second reading saw, so
//! raising ends, however fast the topics grow.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::Arc,
    time::Duration,
};

use asof_proto::{
    GroupId,
    v1::{Decision, Reason, Refusal},
};
use asof_raft::Bug;
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::time::{Instant, sleep};

use crate::{
    Node,
    service::{Deadline, busy, lineage::Source, route::Target, view_failed},
    wire::{CutPartitionRecord, Position, TopicRecord},
};

const CONCURRENT_CHECKS: usize = 256;
/// Each holds a page of records.
const CONCURRENT_TRACES: usize = 8;
const RECHECK_DELAY: Duration = Duration::from_millis(25);

type Positions = BTreeMap<GroupId, Position>;

/// Records that some other was made from: those of a partition before `end`.
struct Input {
    topic: String,
    /// 0 if only the name is known.
    topic_id: u64,
    partition: u32,
    end: u64,
}

/// The offsets of each partition that the cut needs and that are still to be traced.
struct Frontier {
    topics: BTreeMap<String, TopicRecord>,
    untraced: BTreeMap<GroupId, Range<u64>>,
}

impl Frontier {
    /// Raises what is needed to include `input`. False if its partition has no floor.
    fn include(&mut self, input: &Input) -> bool {
        let topic = self.topics.get(&input.topic);
        let topic = topic.filter(|topic| [0, topic.id].contains(&input.topic_id));
        let range = topic.and_then(|topic| self.untraced.get_mut(&topic.group(input.partition)));
        range.map(|range| range.end = range.end.max(input.end)).is_some()
    }

    fn work(&self) -> Vec<(TopicRecord, u32, Range<u64>)> {
        let untraced = |topic: &TopicRecord, partition| {
            let range = self.untraced.get(&topic.group(partition)).filter(|it| !it.is_empty())?;
            Some((topic.clone(), partition, range.clone()))
        };
        (self.topics.values())
            .flat_map(|topic| (0..topic.partitions).filter_map(move |p| untraced(topic, p)))
            .collect()
    }
}

impl Node {
    /// For each of `topics`, which a draft holds, what a cut made now holds of its partitions.
    pub(super) async fn cut_positions(
        self: &Arc<Self>,
        topics: &[TopicRecord],
        deadline: Deadline,
    ) -> Result<Vec<Vec<CutPartitionRecord>>, Refusal> {
        for topic in topics {
            self.fence(topic, deadline).await?;
        }
        if !Bug::CutBeforeDelivery.is_planted(self.host.env()) {
            self.await_relays(topics, deadline).await?;
        }
        // The topics outside the cut through which lineage has been found to pass.
        let mut passed = BTreeSet::new();
        let (seen, frontier) = loop {
            let mut frontier = self.frontier_outside(&passed, deadline).await?;
            let floors = self.positions(topics, deadline).await?;
            let seen = self.positions(topics, deadline).await?;
            for (group, at) in &seen {
                let floor = floors.get(group).map_or(at.start, |floor| floor.end);
                frontier.untraced.insert(*group, floor..at.end);
            }
            frontier.topics.extend(topics.iter().map(|it| (it.name.clone(), it.clone())));
            if Bug::CutWithoutInputs.is_planted(self.host.env())
                || self.raise(&mut frontier, &mut passed, deadline).await?
            {
                break (seen, frontier);
            } else if deadline.remaining().is_zero() {
                return Err(busy("the inputs of the latest records could not be traced in time"));
            }
            passed.retain(|name| topics.iter().all(|topic| topic.name != *name));
        };
        let held = |group: GroupId| {
            let (at, needed) = (seen.get(&group)?, frontier.untraced.get(&group)?);
            Some(CutPartitionRecord { start: at.start, end: needed.end, index: at.index })
        };
        let partitions = |topic: &TopicRecord| {
            (0..topic.partitions).map_while(|p| held(topic.group(p))).collect()
        };
        Ok(topics.iter().map(partitions).collect())
    }

    /// Waits until `topics` have all that was committed for them elsewhere before this call.
    async fn await_relays(
        &self,
        topics: &[TopicRecord],
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let mut mirrored = BTreeMap::new();
        for trail in topics.iter().filter(|topic| topic.is_trail) {
            let debtors = self.catalog.debtors_of(trail).map_err(view_failed)?;
            mirrored.extend(debtors.into_iter().map(|debtor| (debtor.id, debtor)));
        }
        let mirrored = Vec::from_iter(mirrored.into_values());
        // First, since a decision's outputs may be mirrored in turn.
        let ids = Vec::from_iter(topics.iter().chain(&mirrored).map(|topic| topic.id));
        self.delivered(Some(&ids), deadline).await?;
        // Their names are not the caller's to know.
        let unnamed = |refusal: Refusal| Refusal {
            end: None,
            message: "a topic that is mirrored to one of these audit trails is frozen".into(),
            ..refusal
        };
        let committed = self.positions(&mirrored, deadline).await.map_err(unnamed)?;
        let mut latest = committed.clone();
        while latest.iter().any(|(group, at)| at.owed > 0 && at.settled < committed[group].end) {
            if Instant::now() + 2 * RECHECK_DELAY >= deadline.refuse_at {
                return Err(busy(
                    "an audit trail still lacks entries; `asof status` shows its lag",
                ));
            }
            sleep(RECHECK_DELAY).await;
            latest = self.positions(&mirrored, deadline).await.map_err(unnamed)?;
        }
        Ok(())
    }

    /// Every partition's position, as of a quorum check.
    async fn positions(
        &self,
        topics: &[TopicRecord],
        deadline: Deadline,
    ) -> Result<Positions, Refusal> {
        let check = |target: Target| async move {
            Ok((target.group, self.checked_position(&target, deadline).await?.1))
        };
        let checks = stream::iter(targets(topics)).map(check);
        checks.buffer_unordered(CONCURRENT_CHECKS).boxed().try_collect().await
    }

    /// Floors for the topics called `names`, with nothing needed of them yet. Any committed offset
    /// will do, so one that is frozen is no obstacle.
    async fn frontier_outside(
        &self,
        names: &BTreeSet<String>,
        deadline: Deadline,
    ) -> Result<Frontier, Refusal> {
        let mut topics = Vec::new();
        for name in names {
            topics.extend(self.catalog.topic(name).map_err(view_failed)?);
        }
        let floor = |target: Target| async move {
            let floor = match self.checked_position(&target, deadline).await {
                Ok((_, at)) => at.end,
                Err(_) => self.known_range(&target, deadline).await.end.0,
            };
            (target.group, floor..floor)
        };
        let floors = stream::iter(targets(&topics)).map(floor);
        let untraced = floors.buffer_unordered(CONCURRENT_CHECKS).boxed().collect().await;
        let topics = topics.into_iter().map(|topic| (topic.name.clone(), topic)).collect();
        Ok(Frontier { topics, untraced })
    }

    /// Traces the frontier until nothing is left. False if the ends must be read again, because
    /// lineage led into a topic without floors, which is added to `passed`, or into what is gone.
    async fn raise(
        self: &Arc<Self>,
        frontier: &mut Frontier,
        passed: &mut BTreeSet<String>,
        deadline: Deadline,
    ) -> Result<bool, Refusal> {
        loop {
            let work = frontier.work();
            if work.is_empty() {
                return Ok(true);
            }
            let trace = |(topic, partition, range): (TopicRecord, u32, Range<u64>)| async move {
                (topic.group(partition), self.inputs_of(&topic, partition, range, deadline).await)
            };
            let mut traces = stream::iter(work).map(trace).buffered(CONCURRENT_TRACES).boxed();
            let mut is_whole = true;
            while let Some((group, traced)) = traces.next().await {
                let (inputs, next) = match traced {
                    Ok(traced) => traced,
                    Err(why)
                        if matches!(why.reason(), Reason::OutOfRange | Reason::UnknownTopic) =>
                    {
                        return Ok(false);
                    }
                    Err(why) => {
                        // It may be of a topic outside the cut, whose name the caller may not know.
                        tracing::debug!(%group, "a cut cannot be traced: {why}");
                        let message = "the inputs of the latest records cannot be traced just now";
                        return Err(Refusal::new(why.reason(), message));
                    }
                };
                frontier.untraced.entry(group).and_modify(|range| range.start = next);
                for input in inputs {
                    if !frontier.include(&input) {
                        is_whole = false;
                        passed.insert(input.topic);
                    }
                }
            }
            if !is_whole {
                return Ok(false);
            }
        }
    }

    /// What the first records of `range` were made from, and where those records end.
    async fn inputs_of(
        self: &Arc<Self>,
        topic: &TopicRecord,
        partition: u32,
        range: Range<u64>,
        deadline: Deadline,
    ) -> Result<(Vec<Input>, u64), Refusal> {
        let (runs, next) = self.sources_of(topic, partition, range, deadline).await?;
        let mut inputs = Vec::new();
        for run in runs {
            match run.source {
                Source::Producer => {}
                Source::Mirror { topic, partition, offset } => {
                    let end = offset.saturating_add(run.offsets.end - run.offsets.start);
                    inputs.push(Input { topic, topic_id: 0, partition, end });
                }
                Source::Decision(id) => {
                    let Decision { window, reads, .. } = self.decision(id, deadline).await?;
                    inputs.extend(window.into_iter().chain(reads).map(|span| Input {
                        topic: span.topic,
                        topic_id: span.topic_id,
                        partition: span.partition,
                        end: span.end,
                    }));
                }
            }
        }
        Ok((inputs, next))
    }
}

fn targets(topics: &[TopicRecord]) -> Vec<Target> {
    let all = topics.iter().flat_map(|it| (0..it.partitions).map(move |p| Target::new(it, p)));
    all.flatten().collect()
}
