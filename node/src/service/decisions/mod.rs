//! Workers and their decisions.
//!
//! The node that takes a request does what needs topics: it reads windows, checks that inputs are
//! committed, and has outputs admitted. The group's coordinator does what needs the group: leases,
//! the pointer, and the one commit. From there on the outputs are the relay's.

mod decide;
mod lineage;
mod outputs;
mod take;

use std::{ops::Range, sync::Arc};

use asof_proto::v1::{
    self, Refusal, Span,
    read_request::{From, Until},
};
use futures_util::{TryStreamExt, future::try_join_all};
use tokio::time::Instant;

use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, busy, effectless, invalid, unexpected},
    wire::{
        DecisionAnswer, DecisionCall, SeekCall, Standing, TopicRecord,
        decision_answer::Kind as Said, decision_call::Kind as Asked, group_answer::Kind as Answer,
        group_call::Kind as Call,
    },
};

/// The level that decisions need of every node.
const LEVEL: u32 = 2;
const CONCURRENT_CHECKS: usize = 64;

impl Node {
    async fn ask_shard(
        &self,
        shard: &Target,
        asked: Asked,
        deadline: Deadline,
    ) -> Result<Said, CallError> {
        let call = Call::Decision(DecisionCall { kind: Some(asked) });
        match self.call_shard(shard, call, deadline).await? {
            Answer::Decision(DecisionAnswer { kind: Some(Said::Refused(why)) }) => Err(why.into()),
            Answer::Decision(DecisionAnswer { kind: Some(said) }) => Ok(said),
            _ => Err(unexpected()),
        }
    }

    async fn ask_coordinator(
        &self,
        group: &str,
        asked: Asked,
        deadline: Deadline,
    ) -> Result<Said, CallError> {
        self.require_level(LEVEL, "a worker", deadline).await?;
        self.ask_shard(&self.shard_for(group, deadline).await?, asked, deadline).await
    }

    /// A seek that is recorded if it moves a decided pointer, unless there can be none yet.
    pub(super) fn seek_call(&self, caller: &Caller, commit: v1::CommitRequest) -> Call {
        if self.host.level() < LEVEL {
            return Call::Commit(commit);
        }
        let seek = SeekCall { commit: Some(commit), principal: caller.principal().to_owned() };
        Call::Decision(DecisionCall { kind: Some(Asked::Seek(seek)) })
    }

    /// Has every shard refuse the outputs that `topic` admitted before its revision, and says
    /// what each still has for it.
    pub(super) async fn fence_shards(
        &self,
        topic: &TopicRecord,
        deadline: Deadline,
    ) -> Result<Vec<Standing>, Refusal> {
        if !topic.takes_decisions {
            return Ok(Vec::new());
        }
        let fence = |shard: Target| async move {
            match self.ask_shard(&shard, Asked::Fence(topic.at_revision()), deadline).await? {
                Said::Standing(standing) => Ok(standing),
                _ => Err(unexpected()),
            }
        };
        let shards = self.all_shards(deadline).await?;
        try_join_all(shards.into_iter().map(fence)).await.map_err(effectless)
    }

    /// Checks that the caller may read `span` and that it is committed, and fills in its topic's
    /// id. An end never goes back, so the check cannot go stale.
    async fn check_committed(
        &self,
        caller: &Caller,
        span: &mut Span,
        deadline: Deadline,
    ) -> Result<Target, Refusal> {
        self.authorize(caller, Operation::Read, Resource::Topic(&span.topic))?;
        let topic = self.find_topic(&span.topic, span.topic_id, deadline).await?;
        let target = Target::new(&topic, span.partition)?;
        span.topic_id = topic.id;
        if span.start > span.end {
            let Span { start, end, .. } = span;
            return Err(invalid(format!("offsets {start} to {end} of {target} run backwards")));
        }
        if span.end > self.known_range(&target, deadline).await.end.0 {
            let (_, position) = self.checked_position(&target, deadline).await?;
            if span.end > position.end {
                let message = format!(
                    "offset {} is not committed: {target} ends at {}",
                    span.end - 1,
                    position.end
                );
                let refusal = Refusal::new(v1::Reason::OutOfRange, message);
                return Err(Refusal { end: Some(position.end), ..refusal });
            }
        }
        Ok(target)
    }

    /// The first records of some committed offsets, as a reader is given them, and the offset
    /// that they reach.
    async fn read_some(
        self: &Arc<Self>,
        caller: &Caller,
        target: &Target,
        offsets: Range<u64>,
        deadline: Deadline,
    ) -> Result<(Vec<v1::Record>, u64), Refusal> {
        let request = v1::ReadRequest {
            topic: target.topic.clone(),
            topic_id: target.group.topic.0,
            partition: target.group.partition,
            from: Some(From::FromOffset(offsets.start)),
            until: Some(Until::UntilOffset(offsets.end)),
            timeout_ms: deadline.remaining_ms(),
            ..v1::ReadRequest::default()
        };
        let mut responses = self.read(caller, request).await?;
        while let Some(response) = responses.try_next().await? {
            if response.next_offset > offsets.start {
                return Ok((response.records, response.next_offset.min(offsets.end)));
            } else if Instant::now() >= deadline.refuse_at {
                break;
            }
        }
        Err(busy(format!("offset {} of {target} could not be read in time", offsets.start)))
    }
}
