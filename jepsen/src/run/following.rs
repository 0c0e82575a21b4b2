//! Clients built on `asof-client`, which follow leaders and retry by themselves.
//!
//! Invariant: a process number covers exactly the writes whose order the library
//! promises. The library chooses the batches, so each record is one append.

use std::time::Duration;

use asof_client::{
    Client, Compression, Error, Header, Offset, Outcome, Producer, Record, Settlement, Start,
    StoredRecord, Token,
};
use asof_proto::v1;
use futures_util::StreamExt;
use rand::{
    RngExt,
    seq::{IndexedRandom, SliceRandom},
};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    TOPIC,
    workload::{Habits, Load},
};
use crate::{
    check::Anomaly,
    history::{Actor, Call, Fate, Note, OpId, Reply, Seen, Step, Value},
    payload,
};

/// Some outlast an outage by retrying, and some give up within it.
const TIMEOUTS_MS: [u64; 3] = [300, 800, 4000];
/// The small size makes a burst of records into several batches in flight.
const BATCH_BYTES: [usize; 2] = [400, 1 << 20];
const BURSTS_A_PRODUCER: usize = 50;
const RECORDS_A_POLL: usize = 256;

pub async fn produce(load: Load, partition: u32, mut habits: Habits) -> Result<(), Error> {
    loop {
        habits.rest().await;
        let client = connect(&load, &mut habits)?;
        let compression =
            if habits.dice.random_bool(0.3) { Compression::Lz4 } else { Compression::None };
        let batch_bytes = *BATCH_BYTES.choose(&mut habits.dice).unwrap_or(&1);
        let opening =
            client.producer(TOPIC).compression(compression).batch_bytes(batch_bytes).open();
        let Ok(producer) = opening.await else { continue };

        let mut actor = load.recorder.actor(None, partition);
        for _ in 0..BURSTS_A_PRODUCER {
            let unknown = burst(&load, &producer, actor, &mut habits).await;
            if unknown.is_empty() {
                habits.rest().await;
            } else if habits.dice.random_ratio(1, 4) {
                // Left unsettled, they may yet land behind what comes next.
                actor = load.recorder.actor(None, partition);
            } else {
                while !settle(&load, &client, actor, &unknown).await {
                    habits.rest().await;
                }
            }
        }
    }
}

/// Sends a few records without waiting between them. Returns those left unknown.
async fn burst(
    load: &Load,
    producer: &Producer,
    actor: Actor,
    habits: &mut Habits,
) -> Vec<(OpId, Token)> {
    let (count, large) = habits.batch();
    let mut sent = Vec::new();
    for value in load.recorder.values(count + 1, large) {
        let pending = load.recorder.invoke(actor, Call::Append { values: vec![value] });
        sent.push((pending, producer.send(outgoing(value, actor)).await));
        if habits.dice.random_bool(0.5) {
            sleep(Duration::from_millis(1)).await;
        }
        // After a failure the library starts afresh, and promises no order with what went before.
        if sent.iter().any(|(_, receipt)| matches!(receipt.outcome(), Some(Outcome::Unknown(_)))) {
            break;
        }
    }
    let mut unknown = Vec::new();
    for (pending, receipt) in sent {
        let step = match receipt.await {
            Outcome::Committed { offset, .. } => {
                Step::Ok(Reply::Appended { offset: offset.0, count: 1 })
            }
            Outcome::Refused(refusal) => Step::fail(format!("{:?}: {refusal}", refusal.reason)),
            Outcome::Unknown(token) => {
                unknown.push((pending.id, token));
                Step::info("unknown")
            }
        };
        pending.complete(step);
    }
    unknown
}

async fn settle(load: &Load, client: &Client, actor: Actor, unknown: &[(OpId, Token)]) -> bool {
    let appends = unknown.iter().map(|(append, _)| *append).collect();
    let pending = load.recorder.invoke(actor, Call::Settle { appends });
    let mut fates = Vec::new();
    for &(append, ref token) in unknown {
        match client.settle(token).await {
            Ok(Settlement::Committed(offset)) => {
                fates.push(Fate { append, offset: Some(offset.0) })
            }
            Ok(Settlement::Sealed) => fates.push(Fate { append, offset: None }),
            Ok(Settlement::TooLate) => {}
            Err(error) => return pending.complete(Step::info(error)),
        }
    }
    pending.complete(Step::Ok(Reply::Settled { fates }))
}

/// Follows the log, and now and then starts again from a little way back, on another node.
pub async fn consume(load: Load, partition: u32, mut habits: Habits) -> Result<(), Error> {
    let actor = load.recorder.actor(None, partition);
    loop {
        habits.rest().await;
        let from =
            load.recorder.polled_end(partition).saturating_sub(habits.dice.random_range(0..20));
        let opening =
            connect(&load, &mut habits)?.reader(TOPIC, partition).from(Start::Offset(Offset(from)));
        let Ok(mut reader) = opening.open().await else { continue };

        let mut seek = Some(from);
        while !habits.dice.random_ratio(1, 50) {
            let pending = load.recorder.invoke(actor, Call::Poll { seek: seek.take() });
            // A poll takes all that arrives for a while. Resting instead would leave it
            // one response a poll, and ever further behind.
            let (due, mut items) = (Instant::now() + load.pace, Vec::new());
            while items.len() < RECORDS_A_POLL
                && let Ok(item) = timeout_at(due, reader.next()).await
            {
                items.push(item);
            }
            let seen = items.into_iter().map(|item| match item {
                Some(Ok(record)) => Ok(incoming(record)),
                Some(Err(error)) => Err(error.to_string()),
                None => Err("its stream ended".into()),
            });
            match seen.collect() {
                Ok(records) => {
                    pending.complete(Step::Ok(Reply::Records {
                        records,
                        as_of: reader.as_of().0,
                        end: None,
                    }));
                }
                Err(error) => {
                    let message =
                        format!("a consumer of partition {partition} did not carry on: {error}");
                    pending.complete(Step::fail(error));
                    load.recorder.note(Note::Violation { anomaly: Anomaly::NoProgress, message });
                    break;
                }
            }
        }
    }
}

pub fn connect(load: &Load, habits: &mut Habits) -> Result<Client, Error> {
    let mut servers = load.addresses.clone();
    servers.shuffle(&mut habits.dice);
    let timeout_ms = *TIMEOUTS_MS.choose(&mut habits.dice).unwrap_or(&1);
    Client::builder(servers).timeout(Duration::from_millis(timeout_ms)).build()
}

fn outgoing(value: Value, actor: Actor) -> Record {
    let v1::Record { key, value, headers, .. } = payload::record(value);
    let mut record = Record::default();
    (record.key, record.value, record.partition) = (key, value, actor.partition);
    record.headers =
        headers.into_iter().map(|v1::Header { key, value }| Header { key, value }).collect();
    record
}

pub fn incoming(StoredRecord { offset, key, value, headers, .. }: StoredRecord) -> Seen {
    let headers =
        headers.into_iter().map(|Header { key, value }| v1::Header { key, value }).collect();
    payload::identify(&v1::Record { key, value, headers, timestamp: None, offset: offset.0 })
}
