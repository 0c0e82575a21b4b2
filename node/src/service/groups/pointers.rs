//! Committing, reading and moving a group's pointers.
//!
//! Invariant: no pointer is past its partition's end. The node that takes a request turns names
//! into topic ids and checks the ends. An end never goes back, so the check cannot go stale on
//! the way to the coordinator.

use std::collections::{BTreeMap, BTreeSet};

use asof_proto::{
    Offset, consumer,
    v1::{self, Ground, Objection, Pointer, Refusal, seek_request::To},
};
use futures_util::{StreamExt, TryStreamExt, future::try_join_all, stream};

use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, effectless, invalid, quoted, unexpected, view_failed},
    groups::{
        limits::{MAX_METADATA_BYTES, MAX_POINTERS_PER_REQUEST},
        non_empty,
    },
    service::route::Target,
    wire::{
        Ruling, Selection, TopicRecord, group_answer::Kind as Answer, group_call::Kind as Call,
    },
};

const CONCURRENT_CHECKS: usize = 256;

type Topics = BTreeMap<String, TopicRecord>;

fn bare(topic: String, partition: u32) -> Pointer {
    Pointer { topic, partition, ..Pointer::default() }
}

fn named(partitions: Vec<v1::TopicPartition>) -> Vec<Pointer> {
    partitions.into_iter().map(|wanted| bare(wanted.topic, wanted.partition)).collect()
}

/// The topic that `pointer` names, if it has that partition.
fn topic_of<'a>(topics: &'a Topics, pointer: &Pointer) -> Option<&'a TopicRecord> {
    let topic = topics.get(&pointer.topic)?;
    (pointer.partition < topic.partitions && [0, topic.id].contains(&pointer.topic_id))
        .then_some(topic)
}

impl Node {
    /// Moves a group's pointers. Each is judged by itself.
    pub async fn commit_pointers(
        &self,
        caller: &Caller,
        mut request: v1::CommitRequest,
    ) -> Result<v1::CommitResponse, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        let (group, deadline) = (request.group.clone(), Deadline::after_ms(request.timeout_ms));
        let pointers = std::mem::take(&mut request.pointers);
        let mut pointers = self.checked_pointers(caller, pointers, deadline).await?;
        request.pointers.clone_from(&pointers);
        let ruling = self.ruling(&group, Call::Commit(request), deadline).await?;
        let Some(objection) = ruling.objection else {
            return Ok(v1::CommitResponse { pointers: ruling.pointers });
        };
        // A member that has lost its place must hear that first, unless the partition is no more.
        for pointer in pointers.iter_mut().filter(|pointer| pointer.topic_id != 0) {
            pointer.objection = Some(objection.clone());
        }
        Ok(v1::CommitResponse { pointers })
    }

    /// Gives each pointer its topic's id, and an objection unless it may be committed.
    pub(super) async fn checked_pointers(
        &self,
        caller: &Caller,
        mut pointers: Vec<Pointer>,
        deadline: Deadline,
    ) -> Result<Vec<Pointer>, Refusal> {
        let topics = self.resolve(caller, Operation::Read, &mut pointers, deadline).await?;
        let check = |pointer| self.check_pointer(&topics, pointer, deadline);
        Ok(stream::iter(pointers).map(check).buffered(CONCURRENT_CHECKS).boxed().collect().await)
    }

    async fn check_pointer(
        &self,
        topics: &Topics,
        mut pointer: Pointer,
        deadline: Deadline,
    ) -> Pointer {
        if pointer.objection.is_none()
            && let Some(Ok(target)) =
                topic_of(topics, &pointer).map(|topic| Target::new(topic, pointer.partition))
        {
            pointer.objection = self.check_offset(&target, &pointer, deadline).await.err();
        }
        if pointer.objection.is_some() {
            pointer.metadata = String::new();
        }
        pointer
    }

    async fn check_offset(
        &self,
        target: &Target,
        pointer: &Pointer,
        deadline: Deadline,
    ) -> Result<(), Objection> {
        if pointer.metadata.len() > MAX_METADATA_BYTES {
            let message = format!("a pointer's metadata has at most {MAX_METADATA_BYTES} bytes");
            return Err(Objection::new(Ground::MetadataTooLarge, message));
        }
        let missing =
            || Objection::new(Ground::OutOfRange, "a pointer needs an offset of 0 or more");
        let offset = Offset(pointer.offset.ok_or_else(missing)?);
        if offset <= self.known_range(target, deadline).await.end {
            return Ok(());
        }
        let checked = self.checked_position(target, deadline).await;
        let (_, position) =
            checked.map_err(|why| Objection::new(Ground::Unavailable, why.message))?;
        // A Kafka consumer may have read what is not stable yet.
        if offset.0 > position.high_watermark() {
            let message =
                format!("offset {offset} is past the end: {target} ends at {}", position.end);
            return Err(Objection::new(Ground::OutOfRange, message));
        }
        Ok(())
    }

    /// Gives each pointer its topic's id, or else the id 0 and an objection. Only a miss involves
    /// the metadata group: this node may just be behind.
    async fn resolve(
        &self,
        caller: &Caller,
        right: Operation,
        pointers: &mut [Pointer],
        deadline: Deadline,
    ) -> Result<Topics, Refusal> {
        if pointers.len() > MAX_POINTERS_PER_REQUEST {
            return Err(invalid(format!(
                "a request names at most {MAX_POINTERS_PER_REQUEST} partitions"
            )));
        }
        let look_up = |pointers: &[Pointer]| {
            let names: BTreeSet<&str> = pointers.iter().map(|pointer| &*pointer.topic).collect();
            let found = names.into_iter().filter_map(|name| self.catalog.topic(name).transpose());
            let topics = found.map(|topic| topic.map(|topic| (topic.name.clone(), topic)));
            topics.collect::<Result<Topics, _>>().map_err(view_failed)
        };
        let mut topics = look_up(pointers)?;
        let judge =
            |pointer: &Pointer| self.authorize(caller, right, Resource::Topic(&pointer.topic));
        if pointers.iter().any(|it| topic_of(&topics, it).is_none() && judge(it).is_ok()) {
            self.sync_metadata(deadline).await?;
            topics = look_up(pointers)?;
        }
        for pointer in pointers {
            if let Err(refusal) = judge(pointer) {
                let objection = Objection::new(Ground::TopicDenied, refusal.message);
                (pointer.topic_id, pointer.objection) = (0, Some(objection));
                continue;
            }
            let topic = topic_of(&topics, pointer);
            pointer.topic_id = topic.map_or(0, |topic| topic.id);
            pointer.objection = topic.is_none().then(|| {
                let (topic, partition) = (quoted(&pointer.topic), pointer.partition);
                let message = format!("{topic} has no partition {partition}, or was deleted");
                Objection::new(Ground::UnknownTopicOrPartition, message)
            });
        }
        Ok(topics)
    }

    /// A group's pointers, as of a quorum check.
    pub async fn fetch_pointers(
        &self,
        caller: &Caller,
        request: v1::FetchPointersRequest,
    ) -> Result<v1::FetchPointersResponse, CallError> {
        self.authorize(caller, Operation::Describe, Resource::Group(&request.group))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let Ruling { objection, pointers } = if request.all {
            self.all_pointers(caller, &request.group, deadline).await?
        } else {
            let mut pointers = named(request.partitions);
            self.resolve(caller, Operation::Describe, &mut pointers, deadline).await?;
            for pointer in &mut pointers {
                pointer.objection.take_if(|objection| objection.ground() != Ground::TopicDenied);
            }
            let selection = Selection { group: request.group.clone(), pointers, all: false };
            self.ruling(&request.group, Call::Fetch(selection), deadline).await?
        };
        Ok(v1::FetchPointersResponse { objection, pointers })
    }

    async fn all_pointers(
        &self,
        caller: &Caller,
        group: &str,
        deadline: Deadline,
    ) -> Result<Ruling, CallError> {
        let selection = Selection { group: group.to_owned(), pointers: Vec::new(), all: true };
        let mut ruling = self.ruling(group, Call::Fetch(selection), deadline).await?;
        let look_up = || -> Result<BTreeMap<u64, String>, Refusal> {
            let topics = self.catalog.topics().map_err(view_failed)?;
            Ok(topics.into_iter().map(|topic| (topic.id, topic.name)).collect())
        };
        let mut names = look_up()?;
        if ruling.pointers.iter().any(|pointer| !names.contains_key(&pointer.topic_id)) {
            self.sync_metadata(deadline).await?;
            names = look_up()?;
        }
        ruling.pointers.retain_mut(|pointer| {
            names.get(&pointer.topic_id).map(|name| pointer.topic.clone_from(name)).is_some()
        });
        ruling
            .pointers
            .retain(|it| self.allows(caller, Operation::Describe, Resource::Topic(&it.topic)));
        ruling.pointers.sort_by(|a, b| (&a.topic, a.partition).cmp(&(&b.topic, b.partition)));
        Ok(ruling)
    }

    /// Deletes a group's pointers into topics that none of its members subscribes to.
    pub async fn delete_pointers(
        &self,
        caller: &Caller,
        request: v1::DeletePointersRequest,
    ) -> Result<v1::DeletePointersResponse, CallError> {
        self.authorize(caller, Operation::Delete, Resource::Group(&request.group))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        let mut pointers = named(request.partitions);
        self.resolve(caller, Operation::Read, &mut pointers, deadline).await?;
        let selection = Selection { group: request.group.clone(), pointers, all: false };
        let Ruling { objection, pointers } =
            self.ruling(&request.group, Call::Unset(selection), deadline).await?;
        Ok(v1::DeletePointersResponse { objection, pointers })
    }

    /// Moves the pointers of a group that has no members, either way: all of them or none.
    pub async fn seek_group(
        &self,
        caller: &Caller,
        request: v1::SeekRequest,
    ) -> Result<v1::SeekResponse, CallError> {
        self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
        self.authorize(caller, Operation::Read, Resource::Topic(&request.topic))?;
        let v1::SeekRequest { group, topic, mut partitions, to, timeout_ms } = request;
        let deadline = Deadline::after_ms(timeout_ms);
        let to = to.filter(|to| !matches!(to, To::Earliest(false) | To::Latest(false)));
        let to = to.ok_or_else(|| invalid("a seek must say where to"))?;
        let topic = self.find_topic(&topic, 0, deadline).await?;
        partitions.sort_unstable();
        partitions.dedup();
        if partitions.is_empty() {
            partitions.extend(0..topic.partitions);
        }
        let locate = |partition| self.locate(&topic, partition, to, deadline);
        let located = stream::iter(partitions).map(locate).buffered(CONCURRENT_CHECKS);
        let pointers: Vec<Pointer> = located.boxed().try_collect().await?;
        if let Some(objection) = pointers.iter().find_map(|pointer| pointer.objection.clone()) {
            return Ok(v1::SeekResponse { objection: Some(objection), pointers: Vec::new() });
        }
        let commit =
            v1::CommitRequest { group: group.clone(), pointers, rewind: true, ..<_>::default() };
        let call = self.seek_call(caller, commit);
        let Ruling { objection, pointers } = self.ruling(&group, call, deadline).await?;
        let explain = |objection: Objection| match objection.ground() {
            Ground::UnknownMember => non_empty(&group),
            _ => objection,
        };
        Ok(v1::SeekResponse { objection: objection.map(explain), pointers })
    }

    /// The offset that a seek `to` one end of a partition would set.
    pub(crate) async fn resolve_end(
        &self,
        caller: &Caller,
        topic: &str,
        partition: u32,
        to: To,
    ) -> Result<Option<u64>, Refusal> {
        self.authorize(caller, Operation::Read, Resource::Topic(topic))?;
        let deadline = Deadline::after_ms(0);
        let topic = self.find_topic(topic, 0, deadline).await?;
        Ok(self.locate(&topic, partition, to, deadline).await?.offset)
    }

    async fn locate(
        &self,
        topic: &TopicRecord,
        partition: u32,
        to: To,
        deadline: Deadline,
    ) -> Result<Pointer, Refusal> {
        let target = Target::new(topic, partition)?;
        let (_, position) = self.checked_position(&target, deadline).await?;
        let (start, end) = (position.start, position.end);
        let offset = match to {
            To::Earliest(_) => start,
            To::Latest(_) => end,
            To::Offset(offset) => offset,
            To::Timestamp(timestamp) => {
                let found = self.find_time(&target, timestamp, Offset(end), deadline).await?;
                found.map_or(end, |offset| offset.0).max(start).min(end)
            }
        };
        let objection = (!(start..=end).contains(&offset)).then(|| {
            let message =
                format!("offset {offset} is out of range: {target} runs from {start} to {end}");
            Objection::new(Ground::OutOfRange, message)
        });
        Ok(Pointer {
            offset: Some(offset),
            topic_id: topic.id,
            objection,
            ..bare(topic.name.clone(), partition)
        })
    }

    /// Each partition of the topics that the group has a pointer into or an assignment for.
    pub(super) async fn progress(
        &self,
        caller: &Caller,
        group: &str,
        described: &v1::DescribeGroupResponse,
        deadline: Deadline,
    ) -> Result<Vec<v1::Progress>, CallError> {
        let mut topics = BTreeMap::<String, BTreeMap<u32, v1::Progress>>::new();
        for pointer in self.all_pointers(caller, group, deadline).await?.pointers {
            let row = topics
                .entry(pointer.topic.clone())
                .or_default()
                .entry(pointer.partition)
                .or_default();
            row.pointer = Some(pointer);
        }
        let is_readable = (described.summary.as_ref())
            .is_some_and(|summary| summary.protocol_type == consumer::PROTOCOL_TYPE);
        for member in described.members.iter().filter(|_| is_readable) {
            for (name, partitions) in
                consumer::decode_assignment(&member.assignment).unwrap_or_default()
            {
                // An assignment is a member's own text, and may name anything.
                let Some(topic) = self.catalog.topic(&name).map_err(view_failed)? else { continue };
                for &partition in partitions.range(..topic.partitions) {
                    let row = topics.entry(name.clone()).or_default().entry(partition).or_default();
                    row.pointer.get_or_insert_with(|| bare(name.clone(), partition));
                    row.member_id = Some(member.member_id.clone());
                }
            }
        }
        topics.retain(|topic, _| self.allows(caller, Operation::Describe, Resource::Topic(topic)));
        for (name, rows) in topics.iter_mut().filter(|_| !described.progress.is_empty()) {
            let Some(topic) = self.catalog.topic(name).map_err(view_failed)? else { continue };
            for leased in &described.progress {
                if let Some(at) = leased.pointer.as_ref().filter(|at| at.topic_id == topic.id) {
                    rows.entry(at.partition).or_default().worker.clone_from(&leased.worker);
                }
            }
        }
        let measure = |(topic, mut rows): (String, BTreeMap<u32, v1::Progress>)| async move {
            let timeout_ms = deadline.remaining_ms();
            let request =
                v1::OffsetsRequest { topic: topic.clone(), partitions: Vec::new(), timeout_ms };
            for bounds in self.offsets(caller, request).await?.partitions {
                let row = rows.entry(bounds.partition).or_default();
                (row.start, row.end, row.frozen) =
                    (bounds.start, bounds.end, bounds.leader.is_none());
                let pointer =
                    row.pointer.get_or_insert_with(|| bare(topic.clone(), bounds.partition));
                row.lag = Some(bounds.end.saturating_sub(pointer.offset.unwrap_or(bounds.start)));
            }
            Ok::<_, Refusal>(rows.into_values())
        };
        Ok(try_join_all(topics.into_iter().map(measure)).await?.into_iter().flatten().collect())
    }

    /// How far every group that reads `topic` has come in each partition; empty if none reads it.
    /// A group that has no pointer for a partition has yet to read all of it. Fails if any shard
    /// is frozen, since that one might hold a lower.
    pub(crate) async fn lowest_pointers(
        &self,
        topic: &TopicRecord,
        deadline: Deadline,
    ) -> Result<BTreeMap<u32, Offset>, Refusal> {
        let ask = |shard: Target| async move {
            match self.call_shard(&shard, Call::Lowest(topic.id), deadline).await? {
                Answer::Ruling(ruling) => Ok(ruling.pointers),
                _ => Err(unexpected()),
            }
        };
        let answers = try_join_all(self.all_shards(deadline).await?.into_iter().map(ask)).await;
        let by_partition = |pointers: Vec<Pointer>| -> BTreeMap<u32, Offset> {
            pointers.iter().map(|pointer| (pointer.partition, Offset(pointer.offset()))).collect()
        };
        let mut shards: Vec<_> =
            answers.map_err(effectless)?.into_iter().map(by_partition).collect();
        shards.retain(|shard| !shard.is_empty());
        let lowest = |partition| {
            let offsets =
                shards.iter().map(|shard| shard.get(&partition).copied().unwrap_or_default());
            Some((partition, offsets.min()?))
        };
        Ok((0..topic.partitions).filter_map(lowest).collect())
    }
}
