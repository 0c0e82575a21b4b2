//! Checking a decision, and taking it to its group's coordinator.

use std::sync::Arc;

use asof_proto::{
    DECISIONS_TOPIC,
    v1::{self, DecideRequest, DecisionKind, Reason, Refusal, Span, decide_response::Outcome},
};
use asof_raft::Bug;
use futures_util::{StreamExt, TryStreamExt, stream};
use prost::Message;

use super::{Asked, CONCURRENT_CHECKS, LEVEL, Said, outputs::Sorter};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, invalid, unexpected, view_failed},
    groups::SHARDS,
    service::route::Target,
    wire::{DecideCall, Filing, TopicRecord},
};

const MAX_READS: usize = 256;
const MAX_REASON_BYTES: usize = 4096;

fn check(request: &DecideRequest, window: &Span) -> Result<(), Refusal> {
    let reason = request.give_up.as_ref().map(|give_up| give_up.reason.len());
    if window.start >= window.end {
        Err(invalid("a decision needs a window of at least one offset"))
    } else if request.reads.len() > MAX_READS {
        Err(invalid(format!("a decision names at most {MAX_READS} other reads")))
    } else if reason.is_some_and(|bytes| !(1..=MAX_REASON_BYTES).contains(&bytes)) {
        Err(invalid(format!("giving up needs a reason, of at most {MAX_REASON_BYTES} bytes")))
    } else {
        Ok(())
    }
}

impl Node {
    /// Moves a group's pointer past a window and fixes its outputs, in one commit or not at all.
    pub async fn decide(
        self: &Arc<Self>,
        caller: &Caller,
        mut request: DecideRequest,
    ) -> Result<v1::DecideResponse, CallError> {
        let (deadline, bytes) = (Deadline::after_ms(request.timeout_ms), request.encoded_len());
        let v1::Window { group, span, lease } = request.window.take().unwrap_or_default();
        self.authorize(caller, Operation::Read, Resource::Group(&group))?;
        let mut window = span.unwrap_or_default();
        check(&request, &window)?;
        self.pace_write(caller, bytes, deadline).await?;
        let _memory = self.memory.try_reserve(bytes)?;
        self.require_level(LEVEL, "a decision", deadline).await?;

        let input = self.check_committed(caller, &mut window, deadline).await?;
        let check_read = |mut read: Span| async move {
            match self.check_committed(caller, &mut read, deadline).await {
                Err(_) if Bug::DecideUncommitted.is_planted(self.host.env()) => Ok(read),
                checked => checked.map(|_| read),
            }
        };
        let reads = stream::iter(request.reads).map(check_read).buffered(CONCURRENT_CHECKS);
        let reads: Vec<Span> = reads.boxed().try_collect().await?;

        // First, so that a topic that takes decisions can count on there being shards to fence.
        let shard = self.shard_for(&group, deadline).await?;
        let mut sorter = Sorter::new(self, caller, window.partition, deadline);
        for output in request.outputs {
            sorter.add(output, false).await?;
        }
        let (kind, v1::GiveUp { reason, dead_letter_topic }) = match request.give_up {
            Some(give_up) => (DecisionKind::GaveUp, give_up),
            None => (DecisionKind::Processed, v1::GiveUp::default()),
        };
        let mut next = window.start;
        while !dead_letter_topic.is_empty() && next < window.end {
            let records;
            (records, next) = self.read_some(caller, &input, next..window.end, deadline).await?;
            for record in records {
                let record = Some(v1::Record { timestamp: None, ..record });
                let topic = dead_letter_topic.clone();
                sorter.add(v1::Output { topic, partition: None, record }, true).await?;
            }
        }
        let admitted = sorter.admit().await?;

        let decision = v1::Decision {
            kind: kind.into(),
            group,
            window: Some(window),
            reads,
            outputs: admitted.outputs,
            reason,
            principal: caller.principal().to_owned(),
            lease,
            ..v1::Decision::default()
        };
        let archive = self.archive_topic(deadline).await?.id;
        let filing = Some(Filing { decision: Some(decision), parcels: admitted.parcels, archive });
        let (revisions, keep_lease) = (admitted.revisions, request.keep_lease);
        let call = Asked::Decide(Box::new(DecideCall { filing, revisions, keep_lease }));
        let outcome = match self.ask_shard(&shard, call, deadline).await {
            Ok(_) if Bug::RefuseDecided.is_planted(self.host.env()) && keep_lease => {
                return Err(Refusal::new(Reason::Busy, "try again").into());
            }
            Ok(Said::Decided(id)) => Outcome::Decided(id),
            Ok(_) => return Err(unexpected()),
            Err(CallError::Refused(why))
                if matches!(why.reason(), Reason::WorkerFenced | Reason::NotAtPointer) =>
            {
                Outcome::Superseded(why)
            }
            Err(error) => return Err(error),
        };
        Ok(v1::DecideResponse { outcome: Some(outcome) })
    }

    /// The topic in which decisions are recorded. The first decision makes it.
    async fn archive_topic(&self, deadline: Deadline) -> Result<TopicRecord, Refusal> {
        match self.catalog.topic(DECISIONS_TOPIC).map_err(view_failed)? {
            Some(topic) => Ok(topic),
            None => Box::pin(self.create_archive(deadline)).await,
        }
    }

    async fn create_archive(&self, deadline: Deadline) -> Result<TopicRecord, Refusal> {
        let topic = TopicRecord {
            name: DECISIONS_TOPIC.to_owned(),
            partitions: SHARDS,
            replicas: self.default_replicas(),
            // On every node, even one that is down just now.
            nodes: self.nodes_for(u32::MAX),
            ..TopicRecord::default()
        };
        self.provide_topic(topic, deadline).await?;
        self.find_topic(DECISIONS_TOPIC, 0, deadline).await
    }

    /// The partition that holds a shard's decisions.
    pub(super) async fn archive_of(
        &self,
        shard: u32,
        topic_id: u64,
        deadline: Deadline,
    ) -> Result<Target, Refusal> {
        Target::new(&self.find_topic(DECISIONS_TOPIC, topic_id, deadline).await?, shard)
    }
}
