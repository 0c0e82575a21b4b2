//! An idempotent producer with `acks=all`: the I/O around its `lanes`.
//!
//! Invariant: every batch is tried until it is committed. When a partition's leader changes,
//! requests to the old one are given up at once, and not after a timeout.

use std::{collections::VecDeque, future::pending};

use anyhow::{Context, Result, ensure};
use asof_kafka::{ErrorCode, Frame, init_producer_id, produce};
use tokio::{
    sync::mpsc,
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until},
};

use super::{
    Connection, Kafka, Router, TIMEOUT_MS, check,
    connection::frame,
    is_passing,
    lanes::{Lanes, Parcel},
    routes::Leaders,
};
use crate::{
    cluster::NODES,
    driver::{BACKOFF, now_ms, persist},
    load::{Burst, Source},
};

const MAX_IN_FLIGHT: usize = 5;

/// An answer on the link of this node and serial, or `None` if it broke.
type Event = (usize, u64, Option<produce::Response>);

struct Link {
    serial: u64,
    frames: mpsc::Sender<Frame>,
    requests: VecDeque<Vec<Parcel<Burst>>>,
    task: AbortHandle,
}

struct Producer<'a> {
    kafka: &'a Kafka,
    topic: &'a str,
    source: Source,
    lanes: Lanes<Burst>,
    leaders: Leaders,
    links: [Option<Link>; NODES],
    serial: u64,
    tasks: JoinSet<()>,
    events: mpsc::Sender<Event>,
}

pub async fn run(kafka: &Kafka, topic: &str, source: Source) -> Result<()> {
    let mut router = Router::new(kafka, topic, source.shape.is_vigilant);
    let identify = || async {
        let answer = kafka.ask(&init_producer_id::Request::default()).await?;
        check(answer.error_code).map(|()| (answer.producer_id, answer.producer_epoch))
    };
    let lanes = Lanes::new(source.shape.partitions, persist(identify).await?);
    let (events, mut inbox) = mpsc::channel(NODES * MAX_IN_FLIGHT);
    let (leaders, links, tasks) = (Leaders::new(), Default::default(), JoinSet::new());
    let mut it = Producer { kafka, topic, source, lanes, leaders, links, serial: 0, tasks, events };
    let mut wake_at = None;
    loop {
        let now_ms = now_ms();
        while let Some(burst) = it.source.take() {
            let batch = &burst.content(&it.source.shape.payload).batch;
            it.lanes.push(burst.partition, batch, now_ms, burst);
        }
        if it.source.is_finished() {
            return Ok(());
        }
        (0..NODES).for_each(|node| it.send(node));
        if wake_at.is_none() && it.lanes.is_troubled(&it.leaders) {
            router.refresh();
            wake_at = Some(Instant::now() + BACKOFF);
        }
        let rest = async move {
            match wake_at {
                Some(at) => sleep_until(at).await,
                None => pending().await,
            }
        };
        tokio::select! {
            Some(event) = inbox.recv() => {
                it.handle(event)?;
                while let Ok(event) = inbox.try_recv() {
                    it.handle(event)?;
                }
            }
            Ok(()) = router.leaders.changed() => {
                it.reroute(router.leaders.borrow_and_update().clone());
            }
            () = rest => {
                wake_at = None;
                it.lanes.wake();
            }
            () = it.source.ready() => {}
        }
    }
}

impl Producer<'_> {
    fn send(&mut self, node: usize) {
        while self.links[node].as_ref().is_none_or(|link| link.requests.len() < MAX_IN_FLIGHT) {
            let parcels = self.lanes.take(node, &self.leaders);
            if parcels.is_empty() {
                return;
            }
            let partition = |it: &Parcel<Burst>| produce::Partition {
                index: it.partition as i32,
                records: Some(it.bytes.clone()),
            };
            let partition_data = parcels.iter().map(partition).collect();
            let request = produce::Request {
                transactional_id: None,
                acks: -1,
                timeout_ms: TIMEOUT_MS,
                topic_data: vec![produce::Topic { name: self.topic.into(), partition_data }],
            };
            let mut link = self.links[node].take().unwrap_or_else(|| self.open(node));
            // If the link has just broken, word of it is on the way.
            link.frames.try_send(frame(&request)).ok();
            link.requests.push_back(parcels);
            self.links[node] = Some(link);
        }
    }

    fn open(&mut self, node: usize) -> Link {
        while self.tasks.try_join_next().is_some() {}
        self.serial += 1;
        let (serial, events) = (self.serial, self.events.clone());
        let (frames, mut outbox) = mpsc::channel(MAX_IN_FLIGHT);
        let address = self.kafka.addresses[node].clone();
        let task = self.tasks.spawn(async move {
            if let Ok(Connection { mut sender, mut receiver }) = Connection::open(&address).await {
                let send = async {
                    let mut frames = Vec::new();
                    while outbox.recv_many(&mut frames, MAX_IN_FLIGHT).await > 0
                        && sender.send(&frames).await.is_ok()
                    {
                        frames.clear();
                    }
                };
                let receive = async {
                    while let Ok(response) = receiver.receive::<produce::Request>().await {
                        events.send((node, serial, Some(response))).await.ok();
                    }
                };
                tokio::select! { () = send => {}, () = receive => {} }
            }
            events.send((node, serial, None)).await.ok();
        });
        Link { serial, frames, requests: VecDeque::new(), task }
    }

    fn close(&mut self, node: usize) {
        if let Some(link) = self.links[node].take() {
            link.task.abort();
            link.requests.into_iter().flatten().for_each(|parcel| self.lanes.failed(parcel));
        }
    }

    fn handle(&mut self, (node, serial, response): Event) -> Result<()> {
        let Some(link) = self.links[node].as_mut().filter(|link| link.serial == serial) else {
            return Ok(());
        };
        let Some(mut response) = response else {
            self.close(node);
            return Ok(());
        };
        let parcels = link.requests.pop_front().context("an answer to no request")?;
        let mut answers = response.responses.pop().unwrap_or_default().partition_responses;
        answers.sort_unstable_by_key(|answer| answer.index);
        let asked = parcels.iter().map(|parcel| parcel.partition as i32);
        ensure!(asked.eq(answers.iter().map(|it| it.index)), "an answer for other partitions");
        for (parcel, answer) in parcels.into_iter().zip(answers) {
            if answer.error_code == ErrorCode::NONE {
                self.lanes.committed(&parcel);
                let records = u64::from(self.source.shape.payload.batch_records);
                self.source.done(parcel.tag, u64::try_from(answer.base_offset)? + records);
            } else {
                let (code, why) = (answer.error_code, answer.error_message.unwrap_or_default());
                ensure!(is_passing(code), "partition {} said {code}: {why}", parcel.partition);
                self.lanes.failed(parcel);
            }
        }
        Ok(())
    }

    fn reroute(&mut self, leaders: Leaders) {
        for node in 0..NODES {
            let has_moved = |parcel: &Parcel<Burst>| matches!(leaders.get(parcel.partition as usize), Some(&Some(to)) if to != node);
            let link = self.links[node].as_ref();
            if link.is_some_and(|link| link.requests.iter().flatten().any(has_moved)) {
                self.close(node);
            }
        }
        self.leaders = leaders;
    }
}
