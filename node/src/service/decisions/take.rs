//! Finding a worker its next window.
//!
//! Invariant: a window starts where the coordinator says, and ends within what is committed. All
//! else here is about not waiting longer than need be.

use std::{collections::BTreeSet, ops::RangeInclusive, sync::Arc, time::Duration};

use asof_proto::v1::{self, Reason, Refusal, Span, TakeRequest, TakeResponse};
use futures_util::{
    StreamExt, TryStreamExt,
    stream::{self, FuturesUnordered},
};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::{Asked, CONCURRENT_CHECKS, Said};
use crate::{
    Node,
    access::{Caller, Operation, Resource},
    call::{CallError, Deadline, effectless, invalid, quoted, unexpected},
    groups::limits::MAX_POINTERS_PER_REQUEST,
    service::route::Target,
    wire::{Grant, LeaseCall, Leased, reply, request},
};

const MAX_WORKER_NAME_BYTES: usize = 255;
const DEFAULT_MAX_RECORDS: u32 = 500;
const DEFAULT_LEASE_MS: u32 = 30_000;
const LEASE_MS: RangeInclusive<u32> = 100..=3_600_000;
const DEFAULT_WAIT_MS: u32 = 5_000;
const MAX_WAIT_MS: u32 = 60_000;
/// How often a waiting worker asks again: while others have partitions that they may let go of,
/// and while there is nothing to do unless the group is moved or a topic grows.
const CONTENDED_INTERVAL: Duration = Duration::from_millis(200);
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// The pause of a worker that was woken by records, and did not get them.
const LOSER_PAUSE: Duration = Duration::from_millis(20);

/// A partition, and the offsets that it is known to hold.
struct Log {
    target: Target,
    span: Span,
}

fn or(value: u32, default: u32) -> u32 {
    if value == 0 { default } else { value }
}

fn check(request: &TakeRequest) -> Result<(), Refusal> {
    if request.topics.is_empty() {
        Err(invalid("a worker needs at least one topic"))
    } else if request.worker.len() > MAX_WORKER_NAME_BYTES {
        Err(invalid(format!("a worker's name has at most {MAX_WORKER_NAME_BYTES} bytes")))
    } else if !LEASE_MS.contains(&or(request.lease_ms, DEFAULT_LEASE_MS)) {
        Err(invalid(format!("a lease lasts from 100 ms to an hour, not {} ms", request.lease_ms)))
    } else {
        Ok(())
    }
}

fn check_partitions(count: usize) -> Result<(), Refusal> {
    if count > MAX_POINTERS_PER_REQUEST {
        let limit = MAX_POINTERS_PER_REQUEST;
        return Err(invalid(format!("a worker's topics have at most {limit} partitions")));
    }
    Ok(())
}

impl Node {
    /// Leases a partition that has undecided records, and gives the first of them.
    pub async fn take(
        self: &Arc<Self>,
        caller: &Caller,
        request: TakeRequest,
    ) -> Result<TakeResponse, CallError> {
        let wait_ms = or(request.wait_ms, DEFAULT_WAIT_MS).min(MAX_WAIT_MS);
        let until = Instant::now() + Duration::from_millis(wait_ms.into());
        let (mut starts_afresh, mut was_woken) = (true, false);
        loop {
            self.authorize(caller, Operation::Read, Resource::Group(&request.group))?;
            check(&request)?;
            let deadline = Deadline::after_ms(request.timeout_ms);
            let logs = self.logs_of(caller, &request.topics, deadline).await?;
            let call = Asked::Lease(LeaseCall {
                group: request.group.clone(),
                worker: request.worker.clone(),
                lease_ms: or(request.lease_ms, DEFAULT_LEASE_MS),
                starts_afresh: std::mem::take(&mut starts_afresh),
                logs: logs.iter().map(|log| log.span.clone()).collect(),
            });
            let answer = self.ask_coordinator(&request.group, call, deadline).await;
            let Said::Leased(Leased { grant, positions }) = answer.map_err(effectless)? else {
                return Err(unexpected());
            };
            if let Some(grant) = grant {
                let log = logs.get(grant.log as usize).ok_or_else(unexpected)?;
                return Ok(self.fill_window(caller, &request, log, grant, deadline).await?);
            }

            let done = logs.iter().zip(positions).filter(|(log, at)| *at >= log.span.end);
            let done: Vec<(&Target, u64)> = done.map(|(log, at)| (&log.target, at)).collect();
            let is_idle = done.len() == logs.len();
            if is_idle && request.until_caught_up && self.is_at_ends(&done, deadline).await? {
                return Ok(TakeResponse { caught_up: true, ..TakeResponse::default() });
            }
            let (now, interval) =
                (Instant::now(), if is_idle { IDLE_INTERVAL } else { CONTENDED_INTERVAL });
            if now >= until {
                return Ok(TakeResponse::default());
            } else if was_woken {
                sleep_until(now + LOSER_PAUSE).await;
            }
            was_woken = timeout_at(until.min(now + interval), self.arrival(&done)).await.is_ok();
        }
    }

    async fn logs_of(
        &self,
        caller: &Caller,
        topics: &[String],
        deadline: Deadline,
    ) -> Result<Vec<Log>, Refusal> {
        let mut targets = Vec::new();
        for name in topics.iter().collect::<BTreeSet<_>>() {
            self.authorize(caller, Operation::Read, Resource::Topic(name))?;
            let topic = self.find_topic(name, 0, deadline).await?;
            check_partitions(targets.len() + topic.partitions as usize)?;
            targets.extend((0..topic.partitions).filter_map(|at| Target::new(&topic, at).ok()));
        }
        let measure = |target: Target| async move {
            let known = self.known_range(&target, deadline).await;
            let (topic_id, partition) = (target.group.topic.0, target.group.partition);
            let (start, end) = (known.start.0, known.end.0);
            Log { target, span: Span { topic: String::new(), topic_id, partition, start, end } }
        };
        Ok(stream::iter(targets).map(measure).buffered(CONCURRENT_CHECKS).boxed().collect().await)
    }

    /// Whether each partition ends at its position, by a quorum check.
    async fn is_at_ends(
        &self,
        done: &[(&Target, u64)],
        deadline: Deadline,
    ) -> Result<bool, Refusal> {
        let check = |index: usize| async move {
            let (target, position) = done[index];
            self.checked_position(target, deadline).await.map(|(_, at)| at.end <= position)
        };
        let checks = stream::iter(0..done.len()).map(check).buffer_unordered(CONCURRENT_CHECKS);
        checks.boxed().try_all(std::future::ready).await
    }

    /// Resolves when any partition has records past its position.
    async fn arrival(&self, done: &[(&Target, u64)]) {
        let watch = |index: usize| async move {
            let (target, position) = done[index];
            let question = request::Kind::AwaitEnd(position + 1);
            let answer = self.ask_holders(target, question, Deadline::after_ms(0)).await;
            matches!(answer, Ok(reply::Kind::Position(at)) if at.end > position)
        };
        let mut watches: FuturesUnordered<_> = (0..done.len()).map(watch).collect();
        while let Some(has_arrived) = watches.next().await {
            if has_arrived {
                return;
            }
        }
        std::future::pending().await
    }

    /// Reads the records of a lease that was just granted, or else releases it.
    async fn fill_window(
        self: &Arc<Self>,
        caller: &Caller,
        request: &TakeRequest,
        log: &Log,
        grant: Grant,
        deadline: Deadline,
    ) -> Result<TakeResponse, Refusal> {
        let (Log { target, span }, start) = (log, grant.start);
        let window = |end| v1::Window {
            group: request.group.clone(),
            span: Some(Span { topic: target.topic.clone(), start, end, ..span.clone() }),
            lease: grant.lease,
        };
        let count = or(request.max_records, DEFAULT_MAX_RECORDS);
        let near = span.end.min(start + u64::from(count));
        let mut read = self.read_some(caller, target, start..near, deadline).await;
        // A gap may be far longer than a window.
        if read.as_ref().is_ok_and(|(records, _)| records.is_empty()) {
            read = self.read_some(caller, target, start..span.end, deadline).await;
        }
        let refusal = match read {
            Ok((mut records, end)) => {
                let end = records.get(count as usize).map_or(end, |next| next.offset);
                records.truncate(count as usize);
                return Ok(TakeResponse { window: Some(window(end)), records, caught_up: false });
            }
            Err(refusal) => refusal,
        };
        let release =
            v1::RenewRequest { window: Some(window(start)), release: true, timeout_ms: 0 };
        drop(self.ask_coordinator(&request.group, Asked::Renew(release), deadline).await);
        match refusal.start.filter(|&kept| refusal.reason() == Reason::OutOfRange && kept > start) {
            Some(kept) if grant.has_pointer => {
                let message = format!(
                    "offsets {start} to {} of {target} were removed before the group {} decided on \
                     them; seek the group to go on without them",
                    kept - 1,
                    quoted(&request.group)
                );
                Err(Refusal { message, ..refusal })
            }
            // The start has just moved, and a new group begins wherever that is.
            Some(_) => Ok(TakeResponse::default()),
            None => Err(refusal),
        }
    }

    /// Extends a lease, or ends it without a decision.
    pub async fn renew(
        &self,
        caller: &Caller,
        request: v1::RenewRequest,
    ) -> Result<v1::RenewResponse, CallError> {
        let group = request.window.as_ref().map(|it| it.group.clone()).unwrap_or_default();
        self.authorize(caller, Operation::Read, Resource::Group(&group))?;
        let deadline = Deadline::after_ms(request.timeout_ms);
        match self.ask_coordinator(&group, Asked::Renew(request), deadline).await? {
            Said::Held(held) => Ok(v1::RenewResponse { held }),
            _ => Err(unexpected()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_stop_at_the_documented_limit() {
        let most = crate::documented("Partitions in a worker's topics");
        assert_eq!([most, most + 1].map(|count| check_partitions(count).is_ok()), [true, false]);
    }
}
