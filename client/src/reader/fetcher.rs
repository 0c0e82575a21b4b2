//! The task behind a reader, which moves from node to node.
//!
//! Invariant: every request after the first names the cursor's offsets and the
//! topic's id, so no failover can change what is being read.

use std::time::Duration;

use asof_proto::{Offset, v1};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, timeout},
};
use tonic::{Status, Streaming};
use v1::read_request::{From, Until};

use super::cursor::{Chunk, Cursor};
use crate::{
    Client, Error, Reason, Refusal,
    call::{Plan, SILENCE, backoff, refusal_in},
    client::Traffic,
    connection::Server,
    error::root_cause,
};

pub struct Fetcher {
    client: Client,
    request: v1::ReadRequest,
    window_bytes: u32,
    cursor: Cursor,
    server: Server,
    stream: Streaming<v1::ReadResponse>,
    /// The stream has carried a response larger than its window.
    is_swollen: bool,
}

/// What has gone wrong since the last progress.
struct Stall {
    since: Instant,
    failures: u32,
    /// Doubles each time it runs out, in case a large batch is crossing a slow link.
    silence: Duration,
    frozen: bool,
    damaged: Vec<Server>,
    damage: Option<Refusal>,
}

impl Stall {
    fn new() -> Self {
        let since = Instant::now();
        Self { since, failures: 0, silence: SILENCE, frozen: false, damaged: vec![], damage: None }
    }
}

impl Fetcher {
    pub async fn open(
        client: Client,
        mut request: v1::ReadRequest,
        window_bytes: u32,
        misses_no_key: bool,
    ) -> Result<Self, Error> {
        let traffic = Traffic::Reads { window_bytes };
        let plan = Plan { servers: client.servers(), traffic, ..client.plan() };
        let ((first, stream), server) = connect(&client, &request, plan).await?;
        request.topic_id = first.topic_id;
        let until = first.until.map(Offset);
        let (next, as_of) = (Offset(first.next_offset), Offset(first.as_of));
        let cursor = Cursor { next, until, misses_no_key, as_of };
        Ok(Self { client, request, window_bytes, cursor, server, stream, is_swollen: false })
    }

    pub fn cursor(&self) -> Cursor {
        self.cursor
    }

    pub async fn run(mut self, chunks: mpsc::Sender<Result<Chunk, Error>>) {
        while !self.cursor.is_done() {
            let Ok(room) = chunks.reserve().await else { return };
            match self.fetch().await {
                Ok(chunk) => room.send(Ok(chunk)),
                Err(error) => return room.send(Err(error)),
            }
        }
    }

    async fn fetch(&mut self) -> Result<Chunk, Error> {
        if self.is_swollen && self.cursor.next >= self.cursor.as_of {
            // A stream's buffer never shrinks, which adds up over hundreds of idle
            // followers. If a fresh stream cannot be had, the old one still serves.
            self.reconnect(vec![self.server.clone()], SILENCE).await.ok();
            self.is_swollen = false;
        }
        let mut stall = Stall::new();
        loop {
            let trouble = match timeout(stall.silence, self.stream.message()).await {
                Ok(Ok(Some(response))) => {
                    let (frozen, throttled) = (response.frozen, response.throttled);
                    let size_bytes: usize = response.batches.iter().map(|batch| batch.len()).sum();
                    self.is_swollen |= size_bytes > self.window_bytes as usize;
                    match self.cursor.advance(response) {
                        Ok(Some(chunk)) => return Ok(chunk),
                        Ok(None) if frozen => self.frozen().into(),
                        Ok(None) if !throttled && self.cursor.next < self.cursor.as_of => {
                            self.unreachable("it lags behind the log")
                        }
                        Ok(None) => {
                            stall = Stall::new();
                            continue;
                        }
                        Err(damage) => damage.into(),
                    }
                }
                Ok(Ok(None)) => self.unreachable("it ended the stream"),
                Ok(Err(status)) => refusal_in(&status)
                    .map_or_else(|| self.unreachable(&root_cause(&status)), Error::from),
                Err(_) => {
                    stall.silence = (stall.silence * 2).min(self.client.timeout().max(SILENCE));
                    self.client.distrust(&self.server, self.traffic());
                    self.unreachable("it fell silent")
                }
            };
            self.move_on(&mut stall, trouble).await?;
        }
    }

    /// Carries on from the next node that answers, unless the read must end.
    async fn move_on(&mut self, stall: &mut Stall, mut trouble: Error) -> Result<(), Error> {
        loop {
            tracing::debug!(server = %self.server, %trouble, "the reader moves on");
            match &trouble {
                Error::Refused(refusal) if refusal.reason == Reason::Damaged => {
                    stall.damaged.push(self.server.clone());
                    stall.damage = Some(refusal.clone());
                }
                Error::Refused(refusal) if !refusal.reason.is_passing() => return Err(trouble),
                _ => stall.frozen |= trouble.reason() == Some(Reason::Frozen),
            }
            let mut servers = self.client.servers();
            let current = servers.iter().position(|server| *server == self.server);
            servers.rotate_left(current.map_or(0, |index| index + 1));
            servers.retain(|server| !stall.damaged.contains(server));

            let left = self.client.timeout().saturating_sub(stall.since.elapsed());
            let out_of_time = left.is_zero() && stall.failures > 0;
            if let Some(damage) = stall.damage.take_if(|_| out_of_time || servers.is_empty()) {
                return Err(damage.into());
            }
            if out_of_time && self.cursor.until.is_some() {
                return Err(if stall.frozen { self.frozen().into() } else { trouble });
            }
            if stall.failures > 0 {
                sleep(backoff(stall.failures)).await;
            }
            stall.failures = stall.failures.saturating_add(1);
            match self.reconnect(servers, left.max(SILENCE)).await {
                Ok(()) => return Ok(()),
                Err(error) if error.reason() == Some(Reason::Damaged) => return Err(error),
                Err(error) => trouble = error,
            }
        }
    }

    async fn reconnect(&mut self, servers: Vec<Server>, timeout: Duration) -> Result<(), Error> {
        self.request.from = Some(From::FromOffset(self.cursor.next.0));
        self.request.until = self.cursor.until.map(|until| Until::UntilOffset(until.0));
        let plan = Plan { servers, traffic: self.traffic(), ..self.client.plan().within(timeout) };
        ((_, self.stream), self.server) = connect(&self.client, &self.request, plan).await?;
        Ok(())
    }

    fn traffic(&self) -> Traffic {
        Traffic::Reads { window_bytes: self.window_bytes }
    }

    fn frozen(&self) -> Refusal {
        let (v1::ReadRequest { topic, partition, .. }, end) = (&self.request, self.cursor.as_of);
        let message = format!(
            "partition {partition} of topic {topic:?} is frozen; \
             the last end known to be committed is {end}"
        );
        Refusal { end: Some(end), ..Refusal::new(Reason::Frozen, message) }
    }

    fn unreachable(&self, why: &str) -> Error {
        Error::Unreachable(format!("{}: {why}", self.server))
    }
}

/// Starts a read, and takes its first response, which has no records.
async fn connect(
    client: &Client,
    request: &v1::ReadRequest,
    plan: Plan,
) -> Result<((v1::ReadResponse, Streaming<v1::ReadResponse>), Server), Error> {
    let started = client.ask(plan, |connection, timeout_ms| {
        let request = v1::ReadRequest { timeout_ms, ..request.clone() };
        async move {
            let mut stream = connection.log().read(request).await?.into_inner();
            let first = stream.message().await?;
            Ok((first.ok_or_else(|| Status::unavailable("it ended the stream"))?, stream))
        }
    });
    started.await
}
