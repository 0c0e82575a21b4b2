//! The task that does a producer's I/O. It decides nothing.
//!
//! Invariant: its channels need no bound of their own. They carry one request
//! or answer for each attempt, and the lanes' windows bound those.

use std::{collections::BTreeMap, pin::pin, sync::Arc};

use asof_proto::{limits::HTTP2_STREAM_WINDOW_BYTES, v1};
use tokio::{
    sync::mpsc::{self, UnboundedReceiver, UnboundedSender},
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until, timeout},
};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Status;

use super::{
    Outcome, Shared,
    buffer::Ticket,
    links::LinkId,
    machine::{Effect, Event, Machine},
};
use crate::{
    Client, Refusal,
    call::{SILENCE, refusal_in},
    client::Traffic,
    connection::Server,
    error::root_cause,
};

/// After encoding this much, the driver lets the streams run.
const YIELD_BYTES: usize = 256 << 10;

pub struct Driver {
    client: Client,
    shared: Arc<Shared>,
    machine: Machine,
    streams: BTreeMap<LinkId, (UnboundedSender<v1::AppendRequest>, AbortHandle)>,
    /// Dropped with the driver, which ends them.
    tasks: JoinSet<()>,
    events: UnboundedReceiver<Event>,
    event_sender: UnboundedSender<Event>,
    /// Partitions whose drafts may be ready to move into the machine.
    to_refill: Vec<u32>,
    /// Refusals of buffered drafts, held until the batches before them are reported.
    refused: Vec<(Ticket, Refusal)>,
}

impl Driver {
    pub fn new(client: Client, shared: Arc<Shared>, machine: Machine) -> Self {
        let (event_sender, events) = mpsc::unbounded_channel();
        let (streams, tasks) = (BTreeMap::new(), JoinSet::new());
        let (to_refill, refused) = (Vec::new(), Vec::new());
        Self { client, shared, machine, streams, tasks, events, event_sender, to_refill, refused }
    }

    pub async fn run(mut self) {
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            while let Ok(event) = self.events.try_recv() {
                self.machine.handle(now(), event);
            }
            self.machine.handle_timeout(now());
            self.perform_effects().await;
            let abandoned = self.refill();
            self.perform_effects().await;
            if !self.to_refill.is_empty() {
                continue;
            }
            if abandoned && self.machine.is_done() {
                return;
            }
            // Waking early is harmless, and cheaper than moving the timer for every batch.
            let wake_at = self.machine.wake_at().map(Instant::from_std);
            if let Some(wake_at) = wake_at.filter(|at| timer.is_elapsed() || *at < timer.deadline())
            {
                timer.as_mut().reset(wake_at);
            }
            tokio::select! {
                biased;
                Some(event) = self.events.recv() => self.machine.handle(now(), event),
                () = self.shared.work.notified() => {}
                () = &mut timer, if wake_at.is_some() => {}
            }
        }
    }

    /// Moves drafts into the machine. Returns whether the last `Producer` has gone.
    fn refill(&mut self) -> bool {
        let now = now();
        let mut buffer = self.shared.buffer.lock();
        self.to_refill.append(&mut buffer.begun);
        for partition in self.to_refill.drain(..) {
            while let Some(draft) = buffer.take(partition, self.machine.is_idle(partition)) {
                self.machine.handle_draft(now, partition, draft);
            }
        }
        buffer.abandoned
    }

    async fn perform_effects(&mut self) {
        let mut sent_bytes = 0;
        while let Some(effect) = self.machine.poll_effect(now()) {
            if let Effect::Send { request, .. } = &effect
                && let Some(v1::append_request::Payload::Batch(batch)) = &request.payload
            {
                sent_bytes += batch.len();
            }
            self.perform(effect);
            if sent_bytes >= YIELD_BYTES {
                sent_bytes = 0;
                tokio::task::yield_now().await;
            }
        }
        for (ticket, refusal) in std::mem::take(&mut self.refused) {
            self.report(ticket, Outcome::Refused(refusal));
        }
    }

    fn perform(&mut self, effect: Effect) {
        match effect {
            Effect::Send { link, request } => {
                // If the stream has just broken, its `Closed` event is on the way.
                if let Some((requests, _)) = self.streams.get(&link) {
                    requests.send(request).ok();
                }
            }
            Effect::Report { partition, ticket, outcome } => {
                self.report(ticket, outcome);
                self.to_refill.push(partition);
            }
            Effect::Fail { partition, cause } => self.refuse_buffered(partition, &cause),
            Effect::Open { link, server } => {
                let (sender, requests) = mpsc::unbounded_channel();
                let (client, events) = (self.client.clone(), self.event_sender.clone());
                let task = self.spawn(async move {
                    let status = stream(&client, link, &server, requests, &events).await.err();
                    let why = status.as_ref().map_or("it ended the stream".into(), root_cause);
                    tracing::debug!(%server, why, "an append stream closed");
                    Some(Event::Closed { link, why })
                });
                self.streams.insert(link, (sender, task));
            }
            Effect::Close { link } => {
                if let Some((_, task)) = self.streams.remove(&link) {
                    task.abort();
                }
            }
            Effect::Probe { link, server } => {
                let client = self.client.clone();
                self.spawn(async move {
                    let ping = client.connection(&server, Traffic::Calls).ping();
                    let answer = timeout(client.timeout().max(SILENCE), ping).await;
                    if answer.is_err() {
                        client.distrust(&server, Traffic::Calls);
                    }
                    match answer.ok()? {
                        Err(status) if refusal_in(&status).is_none() => None,
                        _ => Some(Event::Probed { link }),
                    }
                });
            }
            Effect::Describe => {
                let (client, topic) = (self.client.clone(), self.shared.topic.name.clone());
                self.spawn(async move {
                    let plan = client.plan().within(SILENCE);
                    let (description, server) = client.describe(&topic, plan).await.ok()?;
                    Some(Event::Described { server, description })
                });
            }
            Effect::Seal { token, timeout } => {
                let client = self.client.clone();
                self.spawn(async move {
                    let sealed = client.seal(&token, client.plan().within(timeout)).await;
                    let result = sealed.map(|response| response.mark);
                    Some(Event::Sealed { partition: token.partition, result })
                });
            }
        }
    }

    fn refuse_buffered(&mut self, failed: u32, cause: &Refusal) {
        let mut buffer = self.shared.buffer.lock();
        if self.shared.fail_stop {
            // Other partitions' drafts still pass through their lanes, which refuse them in order.
            buffer.stop(cause);
        }
        while let Some(draft) = buffer.take(failed, true) {
            self.refused.push((draft.ticket, cause.clone()));
        }
    }

    fn report(&self, ticket: Ticket, outcome: Outcome) {
        ticket.slot.fill(outcome);
        self.shared.room.add_permits(ticket.charged_bytes);
    }

    fn spawn(&mut self, task: impl Future<Output = Option<Event>> + Send + 'static) -> AbortHandle {
        while self.tasks.try_join_next().is_some() {}
        let events = self.event_sender.clone();
        self.tasks.spawn(async move {
            if let Some(event) = task.await {
                events.send(event).ok();
            }
        })
    }
}

fn now() -> std::time::Instant {
    Instant::now().into_std()
}

/// Runs one append stream, on a connection of its own.
async fn stream(
    client: &Client,
    link: LinkId,
    server: &Server,
    requests: UnboundedReceiver<v1::AppendRequest>,
    events: &UnboundedSender<Event>,
) -> Result<(), Status> {
    let mut log = client.connect(server, HTTP2_STREAM_WINDOW_BYTES).log();
    let mut answers = log.append_stream(UnboundedReceiverStream::new(requests)).await?.into_inner();
    events.send(Event::Opened { link }).ok();
    while let Some(response) = answers.message().await? {
        events.send(Event::Answered { link, response }).ok();
    }
    Ok(())
}
