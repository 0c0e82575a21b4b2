//! Conditional appends and claims, on their way to the gate. `partition::condition` has the rules.

mod headers;

use std::future::ready;

use asof_proto::v1::{ClaimRequest, ClaimResponse, Reason, Refusal, ReleaseRequest};

pub(super) use self::headers::Headers;
use super::route::Target;
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, invalid, unexpected},
    partition::Write,
    wire::{ClaimChange, Condition, TopicRecord, audit_change, reply},
};

/// Whoever picks a number must leave room for the claims after it.
const MAX_CHOSEN_CLAIM: u64 = 1 << 62;

fn check_claim(number: u64) -> Result<(), Refusal> {
    match (1..=MAX_CHOSEN_CLAIM).contains(&number) {
        true => Ok(()),
        false => Err(invalid(format!("a claim's number must be from 1 to {MAX_CHOSEN_CLAIM}"))),
    }
}

impl Node {
    /// Claims a partition, and so fences every other writer.
    pub async fn claim(
        &self,
        caller: &Caller,
        request: ClaimRequest,
    ) -> Result<ClaimResponse, CallError> {
        let ClaimRequest { topic, partition, topic_id, number, request_id, timeout_ms } = request;
        number.map_or(Ok(()), check_claim)?;
        let change = ClaimChange { number, request_id, release: false };
        self.change_claim(caller, (&topic, topic_id, partition), change, timeout_ms).await
    }

    /// Gives up a claim, and so opens its partition to writers that have none.
    pub async fn release_claim(
        &self,
        caller: &Caller,
        request: ReleaseRequest,
    ) -> Result<ClaimResponse, CallError> {
        let ReleaseRequest { topic, partition, topic_id, claim, timeout_ms } = request;
        let change = ClaimChange { number: Some(claim), request_id: 0, release: true };
        self.change_claim(caller, (&topic, topic_id, partition), change, timeout_ms).await
    }

    async fn change_claim(
        &self,
        caller: &Caller,
        (name, topic_id, partition): (&str, u64, u32),
        change: ClaimChange,
        timeout_ms: u32,
    ) -> Result<ClaimResponse, CallError> {
        self.authorize(caller, Operation::Write, Resource::Topic(name))?;
        let deadline = Deadline::after_ms(timeout_ms);
        let topic = self.find_topic(name, topic_id, deadline).await?;
        let target = Target::new(&topic, partition)?;
        super::audit::is_ready(&topic, false)?;
        self.require_level(2, "a claim", deadline).await?;
        if !change.release {
            Box::pin(self.announce_claims(&topic, deadline)).await?;
        }
        let memory = self.memory.try_reserve(0)?;
        match self.write(&target, Write::Claim(change), deadline, memory, ready(())).await? {
            reply::Kind::Claimed(claimed) => Ok(claimed),
            _ => Err(unexpected()),
        }
    }

    /// Has every decision with outputs for `topic` look for claims from now on. Looking takes a
    /// quorum check of each partition, which topics that are never claimed are spared.
    pub(super) async fn announce_claims(
        &self,
        topic: &TopicRecord,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        if topic.takes_claims {
            // Whoever marked it may not have got as far as this.
            return self.fence_shards(topic, deadline).await.map(drop);
        }
        let marked =
            self.change_audit(topic, audit_change::Kind::AllowClaims(true), deadline).await?;
        self.fence_shards(&marked, deadline).await.map(drop)
    }

    pub(super) async fn check_unclaimed(
        &self,
        target: &Target,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        let (_, position) = self.checked_position(target, deadline).await?;
        position.claim.map_or(Ok(()), |claim| {
            let message =
                format!("the partition is claimed, and only claim {claim} may write to it");
            Err(Refusal { claim, ..Refusal::new(Reason::WriterFenced, message) })
        })
    }

    /// Gives a batch its one condition.
    pub(super) async fn impose(
        &self,
        slot: &mut Option<Box<Condition>>,
        condition: Condition,
        deadline: Deadline,
    ) -> Result<(), Refusal> {
        if slot.replace(Box::new(condition)).is_some() {
            return Err(invalid("a condition goes in the request or in headers, not in both"));
        }
        self.require_level(2, "a conditional append", deadline).await
    }
}
