//! Getting one answer out of a cluster whose nodes may be dead, paused or frozen.
//!
//! Invariant: a change is reported as refused or unreachable only if every
//! request that carried it was refused. So a change goes only to a node that
//! has just shown itself alive, while a question may go to several at once.

use std::time::Duration;

use asof_proto::v1;
use futures_util::{StreamExt, stream::FuturesUnordered};
use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};
use tonic::Status;

use crate::{
    Client, Error, Reason, Refusal,
    client::Traffic,
    connection::{Connection, Server},
    error::root_cause,
};

/// How long a node has to itself before the next is tried as well.
pub(crate) const HEDGE: Duration = Duration::from_millis(200);
/// How long a node may be quiet before it is asked for a sign of life.
pub(crate) const QUIET: Duration = Duration::from_millis(500);
/// How long a node may give no sign of life before it is taken for paused or cut off.
pub(crate) const SILENCE: Duration = Duration::from_millis(1500);
/// How long after its deadline an answer is still awaited.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
/// Long enough for an election. A partition without a leader for longer is called frozen.
pub(crate) const ELECTION: Duration = Duration::from_secs(2);

/// The pause before the next try, after `failures` in a row: 10 to 200 ms.
pub(crate) fn backoff(failures: u32) -> Duration {
    Duration::from_millis((10 << failures.saturating_sub(1).min(5)).min(200))
}

/// The least time in which an attempt can hope for an answer.
pub(crate) fn shortest_attempt(timeout: Duration) -> Duration {
    (timeout / 4).min(Duration::from_millis(250))
}

/// A request's `timeout_ms`, in which 0 would mean the default.
pub(crate) fn timeout_ms(left: Duration) -> u32 {
    u32::try_from(left.as_millis()).unwrap_or(u32::MAX).max(1)
}

pub(crate) fn refusal_in(status: &Status) -> Option<Refusal> {
    v1::Refusal::from_status(status).map(Refusal::from_wire)
}

/// Whom to ask, and for how long.
pub(crate) struct Plan {
    /// In order of preference.
    pub servers: Vec<Server>,
    pub traffic: Traffic,
    pub timeout: Duration,
    /// How soon to give up once a node has said "frozen".
    pub frozen_timeout: Duration,
}

impl Plan {
    /// Rides out an election, but not a freeze.
    pub fn prompt(self) -> Self {
        Self { frozen_timeout: self.timeout.min(ELECTION), ..self }
    }

    pub fn within(self, timeout: Duration) -> Self {
        Self { timeout, frozen_timeout: timeout, ..self }
    }
}

/// What one server has made of a question so far.
struct Candidate {
    server: Server,
    /// When to ask next. `None` while it is being asked, or if it is no use asking again.
    due: Option<Instant>,
    failures: u32,
    trouble: Option<String>,
}

impl Client {
    pub(crate) fn plan(&self) -> Plan {
        let (servers, timeout) = (self.servers_by_promise(), self.timeout());
        Plan { servers, traffic: Traffic::Calls, timeout, frozen_timeout: timeout }
    }

    /// Makes a request that is harmless to repeat, until a node answers it.
    /// `attempt` is given a connection and the request's `timeout_ms`.
    pub(crate) async fn ask<T, F: Future<Output = Result<T, Status>>>(
        &self,
        plan: Plan,
        attempt: impl Fn(Connection, u32) -> F,
    ) -> Result<(T, Server), Error> {
        let began = Instant::now();
        let candidate = |(server, place)| Candidate {
            server,
            due: Some(began + HEDGE * place),
            failures: 0,
            trouble: None,
        };
        let mut candidates: Vec<_> = plan.servers.into_iter().zip(0..).map(candidate).collect();
        let mut asking = FuturesUnordered::new();
        let mut refused: Option<Refusal> = None;
        loop {
            let frozen = refused.as_ref().is_some_and(|refusal| refusal.reason == Reason::Frozen);
            let deadline = began + if frozen { plan.frozen_timeout } else { plan.timeout };
            let last_start = deadline - shortest_attempt(plan.timeout);
            let next = (candidates.iter().enumerate())
                .filter_map(|(index, candidate)| Some((candidate.due?, index)))
                .filter(|(due, _)| *due <= last_start)
                .min();
            if next.is_none() && asking.is_empty() {
                break;
            }
            let wake = next.map_or(deadline, |(due, _)| due);
            let (index, result) = tokio::select! {
                biased;
                Some(answer) = asking.next() => answer,
                () = reach(wake) => {
                    let Some((_, index)) = next else { break };
                    let candidate = &mut candidates[index];
                    candidate.due = None;
                    let left = deadline.saturating_duration_since(Instant::now());
                    let connection = self.connection(&candidate.server, plan.traffic);
                    let answer = attempt(connection, timeout_ms(left.min(ELECTION)));
                    asking.push(async move { (index, answer.await) });
                    continue;
                }
            };
            let candidate = &mut candidates[index];
            let status = match result {
                Ok(answer) => {
                    self.note_answer(&candidate.server);
                    return Ok((answer, candidate.server.clone()));
                }
                Err(status) => status,
            };
            let now = Instant::now();
            candidate.failures += 1;
            candidate.due = Some(now + backoff(candidate.failures));
            candidate.trouble = Some(root_cause(&status));
            if let Some(refusal) = refusal_in(&status) {
                match refusal.reason {
                    Reason::Damaged => candidate.due = None,
                    reason if reason.is_passing() => {}
                    _ => return Err(refusal.into()),
                }
                refused = refused.into_iter().chain([refusal]).max_by_key(weight);
            }
            let mut untried = candidates.iter_mut().filter(|candidate| candidate.failures == 0);
            if let Some(due) = untried.find_map(|candidate| candidate.due.as_mut()) {
                *due = now;
            }
        }
        for silent in candidates.iter().filter(|candidate| candidate.trouble.is_none()) {
            self.distrust(&silent.server, plan.traffic);
        }
        Err(refused.map_or_else(|| Error::Unreachable(troubles(&candidates)), Error::Refused))
    }

    /// Makes a change that is safe to repeat, through one live node at a time.
    pub(crate) async fn change<T, F: Future<Output = Result<T, Status>>>(
        &self,
        attempt: impl Fn(Connection, u32) -> F,
    ) -> Result<T, Error> {
        let deadline = Instant::now() + self.timeout();
        let left = || deadline.saturating_duration_since(Instant::now());
        let mut servers = self.servers_by_promise();
        let mut doubt = None;
        let mut refused: Option<Refusal> = None;
        let mut failures = 0;
        let error = loop {
            let plan = Plan { servers: servers.clone(), ..self.plan().within(left()) };
            let server = match self.ask(plan, |connection, _| connection.ping()).await {
                Ok(((), server)) => server,
                Err(error) => break refused.map_or(error, Error::Refused),
            };
            let connection = self.connection(&server, Traffic::Calls);
            let answer = attempt(connection.clone(), timeout_ms(left()));
            let status = tokio::select! {
                biased;
                answer = timeout_at(deadline + GRACE, answer) => match answer {
                    Ok(Ok(answer)) => return Ok(answer),
                    Ok(Err(status)) => status,
                    Err(_) => Status::deadline_exceeded("no answer in time"),
                },
                () = falls_silent(connection) => Status::unavailable("it fell silent"),
            };
            match refusal_in(&status) {
                Some(refusal) if !refusal.reason.is_passing() => break refusal.into(),
                Some(refusal) => refused = refused.into_iter().chain([refusal]).max_by_key(weight),
                None => doubt = Some(format!("{server}: {}", root_cause(&status))),
            }
            servers.sort_by_key(|other| *other == server);
            failures += 1;
            if left() < backoff(failures) + shortest_attempt(self.timeout()) {
                break refused.map_or_else(|| Error::Unreachable(server.to_string()), Error::from);
            }
            sleep(backoff(failures)).await;
        };
        Err(doubt.map_or(error, Error::Unknown))
    }

    /// Makes a request that is safe to repeat, and that a live node may hold for as long as it
    /// likes. The timeout runs from the first of a series of failures.
    pub(crate) async fn hold<T, F: Future<Output = Result<T, Status>>>(
        &self,
        attempt: impl Fn(Connection, u32) -> F,
    ) -> Result<T, Error> {
        let mut servers = self.servers_by_promise();
        let (mut failing_since, mut failures) = (None, 0);
        loop {
            let plan = Plan { servers: servers.clone(), ..self.plan() };
            let ((), server) = self.ask(plan, |connection, _| connection.ping()).await?;
            let connection = self.connection(&server, Traffic::Calls);
            let status = tokio::select! {
                biased;
                answer = attempt(connection.clone(), timeout_ms(self.timeout())) => match answer {
                    Ok(answer) => return Ok(answer),
                    Err(status) => status,
                },
                () = falls_silent(connection) => Status::unavailable("it fell silent"),
            };
            let lost = || Error::Unreachable(format!("{server}: {}", root_cause(&status)));
            let error = refusal_in(&status).map_or_else(lost, Error::from);
            let since = *failing_since.get_or_insert_with(Instant::now);
            if !error.is_outage() || since.elapsed() >= self.timeout() {
                return Err(error);
            }
            servers.sort_by_key(|other| *other == server);
            failures += 1;
            sleep(backoff(failures)).await;
        }
    }
}

/// Like `sleep_until`, without the timer's millisecond when the time has come already.
async fn reach(time: Instant) {
    if time > Instant::now() {
        sleep_until(time).await;
    }
}

/// Returns once the node has stopped answering pings.
async fn falls_silent(connection: Connection) {
    loop {
        sleep(QUIET).await;
        if timeout(SILENCE - QUIET, connection.clone().ping()).await.is_err() {
            return;
        }
    }
}

/// Of several nodes' refusals, the heaviest says most.
fn weight(refusal: &Refusal) -> impl Ord + use<> {
    (refusal.reason == Reason::Damaged, refusal.reason == Reason::Frozen, refusal.end)
}

fn troubles(candidates: &[Candidate]) -> String {
    let lines = candidates.iter().map(|Candidate { server, trouble, .. }| {
        format!("{server}: {}", trouble.as_deref().unwrap_or("no answer in time"))
    });
    lines.collect::<Vec<_>>().join("; ")
}
