//! Questions about many topics and partitions at once, as Kafka's requests ask them.
//!
//! Invariant: "no such topic", "no such partition" and "no such time" are said only after a
//! quorum check, and one check of the metadata serves a whole request.

use std::{collections::BTreeMap, time::Duration};

use asof_proto::{
    Offset, TopicId,
    v1::{Reason, Refusal},
};
use tokio::time::{Instant, timeout_at};

use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{Deadline, busy, misunderstood, view_failed},
    catalog::topic::{check_name, unknown_topic},
    partition::View,
    wire::{self, TopicRecord, reply, request},
};

/// How long a request waits for the latest metadata, before making do with this node's.
pub(super) const FRESHNESS_TIMEOUT_MS: u32 = 400;
/// How long a description waits for elections that have the votes to succeed.
const ELECTION_PATIENCE: Duration = Duration::from_secs(2);
/// How long after a node starts its peers may take to find it, before they count as down.
const MEETING_PATIENCE: Duration = Duration::from_secs(2);

/// The topics that a request names.
pub(crate) struct Topics {
    found: BTreeMap<String, TopicRecord>,
    /// Those that the caller lacks the right for, whether or not they exist.
    denied: BTreeMap<String, Refusal>,
    /// Why whatever is missing may exist all the same.
    doubt: Option<Refusal>,
}

impl Topics {
    pub(crate) fn get(&self, name: &str) -> Result<&TopicRecord, Refusal> {
        check_name(name)?;
        self.denied.get(name).cloned().map_or(Ok(()), Err)?;
        self.found.get(name).ok_or_else(|| self.miss(unknown_topic(name)))
    }

    pub(crate) fn target(&self, name: &str, partition: i32) -> Result<Target, Refusal> {
        check_name(name).map_err(|_| unknown_topic(name))?;
        Target::new(self.get(name)?, partition.cast_unsigned()).map_err(|error| self.miss(error))
    }

    fn miss(&self, refusal: Refusal) -> Refusal {
        self.doubt.clone().unwrap_or(refusal)
    }
}

/// A record's place and time.
#[derive(Clone, Copy)]
pub(crate) struct Dated {
    pub offset: Offset,
    pub timestamp: i64,
}

fn is_public(topic: &TopicRecord) -> bool {
    TopicId(topic.id) >= TopicId::FIRST
}

impl Node {
    /// Looks up topics for a caller that needs `right` on each, and the partition given with it.
    pub(crate) async fn look_up(
        &self,
        caller: &Caller,
        right: Operation,
        wanted: Vec<(&str, i32)>,
        deadline: Deadline,
    ) -> Topics {
        let mut highest = BTreeMap::new();
        for (name, partition) in wanted.into_iter().filter(|(name, _)| check_name(name).is_ok()) {
            let known = highest.entry(name).or_insert(partition);
            *known = partition.max(*known);
        }
        let mut denied = BTreeMap::new();
        highest.retain(|&name, _| {
            let judged = self.authorize(caller, right, Resource::Topic(name));
            judged.map_err(|refusal| denied.insert(name.to_owned(), refusal)).is_ok()
        });
        let read = |doubt| {
            let mut topics = Topics { found: BTreeMap::new(), denied: denied.clone(), doubt };
            for &name in highest.keys() {
                match self.catalog.topic(name) {
                    Ok(topic) => {
                        topics.found.extend(topic.filter(is_public).map(|t| (name.to_owned(), t)));
                    }
                    Err(error) => topics.doubt = Some(view_failed(error)),
                }
            }
            topics
        };
        let topics = read(None);
        let is_there = |(&name, &partition): (&&str, &i32)| {
            topics.found.get(name).is_some_and(|t| i64::from(partition) < t.partitions.into())
        };
        if highest.iter().all(is_there) {
            return topics;
        }
        read(Box::pin(self.sync_metadata(deadline)).await.err())
    }

    /// Brings this node's metadata up to date if there is a quorum to ask. Fails only if the
    /// node has not yet recovered what it knew before it started.
    pub(crate) async fn refresh_metadata(&self, deadline: Deadline) -> Result<(), Refusal> {
        let is_replayed = || self.metadata.get().is_some_and(|metadata| metadata.is_running());
        let deadline = match is_replayed() {
            true => Deadline::after_ms(FRESHNESS_TIMEOUT_MS),
            false => deadline,
        };
        self.sync_metadata(deadline).await.or_else(|why| is_replayed().then_some(()).ok_or(why))
    }

    /// The topics that the caller may describe, as this node knows them.
    pub(crate) fn known_topics(&self, caller: &Caller) -> Result<Vec<TopicRecord>, Refusal> {
        self.check_login(caller)?;
        let mut topics = self.catalog.topics().map_err(view_failed)?;
        topics.retain(|topic| {
            is_public(topic)
                && self.allows(caller, Operation::Describe, Resource::Topic(&topic.name))
        });
        Ok(topics)
    }

    /// Every topic as this node knows it, for a caller that may describe the cluster.
    pub(crate) fn all_topics(&self, caller: &Caller) -> Result<Vec<TopicRecord>, Refusal> {
        self.authorize(caller, Operation::Describe, Resource::Cluster)?;
        self.catalog.topics().map_err(view_failed)
    }

    /// Every topic, as of a quorum check, for a caller with this right to the cluster.
    pub(crate) async fn latest_topics(
        &self,
        caller: &Caller,
        right: Operation,
        deadline: Deadline,
    ) -> Result<Vec<TopicRecord>, Refusal> {
        self.authorize(caller, right, Resource::Cluster)?;
        self.sync_metadata(deadline).await?;
        self.catalog.topics().map_err(view_failed)
    }

    /// The topic called `name`, for a caller that may read it.
    pub(crate) async fn topic_to_read(
        &self,
        caller: &Caller,
        name: &str,
        deadline: Deadline,
    ) -> Result<TopicRecord, Refusal> {
        self.authorize(caller, Operation::Read, Resource::Topic(name))?;
        self.find_topic(name, 0, deadline).await
    }

    /// A topic as this node knows it, for a request that has been judged already.
    pub(crate) fn known_topic(&self, name: &str) -> Option<TopicRecord> {
        self.catalog.topic(name).ok().flatten().filter(is_public)
    }

    /// Each topic's id and name, to translate a request that is then judged by the names.
    pub(crate) fn topic_names(&self) -> Vec<(u64, String)> {
        let topics = self.catalog.topics().unwrap_or_default().into_iter();
        topics.filter(is_public).map(|topic| (topic.id, topic.name)).collect()
    }

    /// Whether enough of a partition's replicas are up to elect a leader.
    pub(super) fn can_elect(&self, target: &Target) -> bool {
        self.holders_up(target).len() * 2 > target.holders.len()
    }

    /// Gives a node that has just started time to learn which of its peers are up.
    pub(crate) async fn wait_to_meet_peers(&self) {
        let until = self.started + MEETING_PATIENCE;
        let mut routes = self.host.watch_routes();
        while Instant::now() < until
            && self.host.peers().iter().any(|peer| peer.live.is_none())
            && let Ok(Ok(())) = timeout_at(until, routes.changed()).await
        {}
    }

    /// Gives short elections among these topics' partitions time to end.
    pub(crate) async fn wait_out_elections(&self, topics: &[&TopicRecord]) {
        let until = Instant::now() + ELECTION_PATIENCE;
        let mut routes = self.host.watch_routes();
        let is_electing = |topic: &&TopicRecord| {
            (0..topic.partitions)
                .filter(|&partition| self.host.leader(topic.group(partition)).is_none())
                .any(|p| Target::new(topic, p).is_ok_and(|target| self.can_elect(&target)))
        };
        while topics.iter().any(is_electing)
            && let Ok(Ok(())) = timeout_at(until, routes.changed()).await
        {}
    }

    /// The first record whose timestamp is at least `timestamp`, by a replica that has reached
    /// `min_end`.
    pub(super) async fn find_time(
        &self,
        target: &Target,
        timestamp: i64,
        min_end: Offset,
        deadline: Deadline,
    ) -> Result<Option<Offset>, Refusal> {
        let question = request::Kind::FindTime(wire::FindTime { timestamp, min_end: min_end.0 });
        match self.ask_holders(target, question, deadline).await? {
            reply::Kind::Found(found) => Ok(found.offset.map(Offset)),
            _ => Err(misunderstood()),
        }
    }

    /// The first record before `end` whose timestamp is at least `timestamp`.
    pub(crate) async fn first_dated(
        &self,
        target: &Target,
        timestamp: i64,
        end: Offset,
        deadline: Deadline,
    ) -> Result<Option<Dated>, Refusal> {
        let found = self.find_time(target, timestamp, end, deadline).await?;
        let Some(offset) = found.filter(|&offset| offset < end) else {
            return Ok(None);
        };
        // Retention may have passed it since it was found.
        let moved = || busy("the log's start moved during the search");
        let page =
            self.view_from_any(target, offset, View::Whole, deadline).await.map_err(|refusal| {
                if refusal.reason() == Reason::OutOfRange { moved() } else { refusal }
            })?;
        let records = page.batches.first().and_then(|batch| batch.records().ok());
        let record = records.into_iter().flatten().flatten().find(|(at, _)| *at == offset);
        Ok(Some(Dated { offset, timestamp: record.ok_or_else(moved)?.1.timestamp }))
    }

    /// The first record before `end` that has the latest timestamp.
    pub(crate) async fn latest_dated(
        &self,
        target: &Target,
        end: Offset,
        deadline: Deadline,
    ) -> Result<Option<Dated>, Refusal> {
        let Some(mut best) = self.first_dated(target, i64::MIN, end, deadline).await? else {
            return Ok(None);
        };
        // No record is later than this. Each search halves the gap, so there are at most 64.
        let mut ceiling = i64::MAX;
        while best.timestamp < ceiling {
            let probe = ceiling - (ceiling.abs_diff(best.timestamp) / 2).cast_signed();
            match self.first_dated(target, probe, end, deadline).await? {
                Some(later) => best = later,
                None => ceiling = probe - 1,
            }
        }
        Ok(Some(best))
    }
}
