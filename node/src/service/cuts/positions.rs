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

use super::transactions::{Stretch, left_out};
use crate::{
    Node,
    call::{Deadline, busy, misunderstood, view_failed},
    service::{lineage::Source, route::Target},
    wire::{
        CutPartitionRecord, Position, TopicRecord, TraceTransactions, TransactionTrace, reply,
        request,
    },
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
    /// How far the inputs that have been found reach.
    needed: BTreeMap<GroupId, u64>,
}

impl Frontier {
    /// Raises what is needed to include `input`. False if its partition has no floor.
    fn include(&mut self, input: &Input) -> bool {
        let topic = self.topics.get(&input.topic);
        let topic = topic.filter(|topic| [0, topic.id].contains(&input.topic_id));
        let Some(group) = topic.map(|topic| topic.group(input.partition)) else { return false };
        let Some(range) = self.untraced.get_mut(&group) else { return false };
        let needed = self.needed.entry(group).or_default();
        (range.end, *needed) = (input.end.max(range.end), input.end.max(*needed));
        true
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
        while !deadline.remaining().is_zero() {
            if let Some(mut held) = self.try_positions(topics, &mut passed, deadline).await? {
                let mut partitions = |topic: &TopicRecord| {
                    (0..topic.partitions).map_while(|p| held.remove(&topic.group(p))).collect()
                };
                return Ok(topics.iter().map(&mut partitions).collect());
            }
            passed.retain(|name| topics.iter().all(|topic| topic.name != *name));
        }
        Err(busy("the inputs of the latest records could not be traced in time"))
    }

    /// `None` if the ends must be read again.
    async fn try_positions(
        self: &Arc<Self>,
        topics: &[TopicRecord],
        passed: &mut BTreeSet<String>,
        deadline: Deadline,
    ) -> Result<Option<BTreeMap<GroupId, CutPartitionRecord>>, Refusal> {
        // A transaction with a marker before `early` has all its records before the next reading.
        // So once those have ended too, no marker is missing that the search would not come upon.
        let early = self.positions(topics, deadline).await?;
        let floors =
            self.outlast(topics, self.positions(topics, deadline).await?, deadline).await?;
        let mut frontier = self.frontier_outside(passed, deadline).await?;
        let mut seen = self.positions(topics, deadline).await?;
        if Bug::CutWithoutInputs.is_planted(self.host.env()) {
            // The moment between reading one end and another, drawn out until it matters.
            sleep(Duration::from_millis(200)).await;
            seen.extend(self.positions(topics.get(..1).unwrap_or_default(), deadline).await?);
        }
        let late = self.positions(topics, deadline).await?;
        let late = self.outlast(topics, late, deadline).await?;

        frontier.topics.extend(topics.iter().map(|it| (it.name.clone(), it.clone())));
        for ((group, floor), seen) in floors.iter().zip(seen.values()) {
            frontier.untraced.insert(*group, floor.high_watermark()..seen.high_watermark());
        }
        if !Bug::CutWithoutInputs.is_planted(self.host.env())
            && !self.raise(&mut frontier, passed, deadline).await?
        {
            return Ok(None);
        }

        let stretch = |target: Target| {
            let group = target.group;
            let [start, seen, end] = [&early, &seen, &late].map(|at| at[&group].high_watermark());
            let needed = frontier.needed.get(&group).copied().unwrap_or(0);
            async move {
                let traces = self.transactions_of(&target, start..end, deadline).await?;
                Ok::<_, Refusal>((group, Stretch { seen, needed, traces }))
            }
        };
        let stretches = Vec::from_iter(targets(topics).into_iter().map(stretch));
        let stretches = stream::iter(stretches).buffer_unordered(CONCURRENT_TRACES).boxed();
        let stretches: BTreeMap<_, _> = stretches.try_collect().await?;
        let held = |(group, left_out)| {
            let (Position { start, index, .. }, stretch) = (late[&group], &stretches[&group]);
            (group, CutPartitionRecord { start, end: stretch.end(), index, left_out })
        };
        Ok(left_out(&stretches).map(|left| left.into_iter().map(held).collect()))
    }

    /// Waits for the transactions that were open at `then` to end, and gives the positions by then.
    async fn outlast(
        &self,
        topics: &[TopicRecord],
        then: Positions,
        deadline: Deadline,
    ) -> Result<Positions, Refusal> {
        let mut now = then.clone();
        while let Some((group, _)) = now.iter().find(|(it, at)| at.end < then[it].high_watermark())
        {
            if Instant::now() + 2 * RECHECK_DELAY >= deadline.refuse_at {
                let topic = topics.iter().find(|topic| topic.id == group.topic.0);
                let name = topic.map_or("", |topic| &topic.name);
                return Err(busy(format!(
                    "a transaction is open in {name}/{}, and a cut waits for it to end",
                    group.partition
                )));
            }
            sleep(RECHECK_DELAY).await;
            now = self.positions(topics, deadline).await?;
        }
        Ok(now)
    }

    async fn transactions_of(
        &self,
        target: &Target,
        Range { start, end }: Range<u64>,
        deadline: Deadline,
    ) -> Result<Vec<TransactionTrace>, Refusal> {
        if start >= end {
            return Ok(Vec::new());
        }
        let question = request::Kind::TraceTransactions(TraceTransactions { start, end });
        match self.ask_holders(target, question, deadline).await? {
            reply::Kind::Traces(answer) => Ok(answer.traces),
            _ => Err(misunderstood()),
        }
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
        while latest
            .iter()
            .any(|(group, at)| at.owed > 0 && at.settled < committed[group].high_watermark())
        {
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
        Ok(Frontier { topics, untraced, needed: BTreeMap::new() })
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
