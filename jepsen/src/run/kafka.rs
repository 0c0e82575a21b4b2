//! Clients that speak Kafka's protocol, to the same partitions and the same history.
//!
//! Invariant: a batch is recorded as refused only if every attempt got an error
//! code that a Kafka client takes as definite. A retry repeats its sequence.

use std::{collections::VecDeque, time::Duration};

use anyhow::{Context, Result, ensure};
use asof_kafka::{
    ErrorCode, Request, decode_response, encode_request, fetch, init_producer_id, list_offsets,
    produce,
};
use asof_proto::{
    batch::{Batch, Compression, Stamp, next_sequence},
    limits::MAX_MESSAGE_BYTES,
};
use bytes::Bytes;
use rand::{RngExt, seq::IndexedRandom};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{
    TOPIC,
    recorder::{Feat, Pending},
    workload::{Habits, Load},
};
use crate::{
    check::Anomaly,
    history::{Call, Note, Reply, Seen, Step},
    payload,
};

const ROUNDS_A_SESSION: usize = 20;
const ANSWER: Duration = Duration::from_secs(1);
const LATEST: i64 = -1;

pub struct Connection(TcpStream);

impl Connection {
    pub async fn open(load: &Load, node: u32) -> Result<Self> {
        let address = &load.kafka_addresses[node as usize - 1];
        let socket = timeout(ANSWER, TcpStream::connect(address)).await??;
        socket.set_nodelay(true)?;
        Ok(Self(socket))
    }

    async fn send<R: Request>(&mut self, request: &R, id: i32) -> Result<()> {
        let frame = encode_request(request, R::KEY.newest_by_name(), id, "asof-jepsen");
        Ok(self.0.write_all(&frame.into_bytes()).await?)
    }

    /// Sends a request that has its size, and returns the response without its own.
    pub async fn exchange(&mut self, frame: &[u8]) -> Result<Bytes> {
        self.0.write_all(frame).await?;
        self.next_frame().await
    }

    async fn next_frame(&mut self) -> Result<Bytes> {
        let size = self.0.read_u32().await? as usize;
        ensure!(size <= MAX_MESSAGE_BYTES, "a response of {size} bytes");
        let mut frame = vec![0; size];
        self.0.read_exact(&mut frame).await?;
        Ok(frame.into())
    }

    async fn receive<R: Request>(&mut self, id: i32) -> Result<R::Response> {
        let frame = self.next_frame().await?;
        let (answered, response) = decode_response::<R>(frame, R::KEY.newest_by_name())?;
        ensure!(answered == id, "the response to request {answered} came in place of {id}");
        Ok(response)
    }

    /// After an error the connection is of no more use.
    async fn call<R: Request>(&mut self, request: R) -> Result<R::Response> {
        let exchange = async {
            self.send(&request, 0).await?;
            self.receive::<R>(0).await
        };
        timeout(ANSWER, exchange).await.context("timed out")?
    }
}

/// A batch that has not been acknowledged.
struct Flight {
    pending: Pending,
    bytes: Bytes,
    count: u64,
    /// Attempts that were sent and have not been refused.
    doubts: u32,
    last_error: String,
}

/// An idempotent producer. Half its sessions retry on any node; the rest keep
/// to one node and try once, so that their writes could be ghosts.
pub async fn produce(load: Load, mut habits: Habits) {
    loop {
        habits.rest().await;
        // A session ends at its first trouble, which the history already holds.
        drop(producer_session(&load, &mut habits).await);
    }
}

async fn producer_session(load: &Load, habits: &mut Habits) -> Result<()> {
    let (node, partition) = (habits.node(load), habits.dice.random_range(0..load.partitions));
    let retries = if habits.dice.random_bool(0.5) { 0 } else { 5 };
    let actor = load.recorder.actor((retries == 0).then_some(node), partition);
    let mut connection = Connection::open(load, node).await?;
    let given = connection.call(init_producer_id::Request::default()).await?;
    ensure!(given.error_code == ErrorCode::NONE, "{}", given.error_code);
    let mut stamp = Stamp { id: given.producer_id, epoch: given.producer_epoch, sequence: 0 };
    let codec = *Compression::ALL.choose(&mut habits.dice).unwrap_or(&Compression::None);

    let mut connection = Some(connection);
    for _ in 0..ROUNDS_A_SESSION {
        let mut flights = VecDeque::new();
        for _ in 0..habits.dice.random_range(1..=3) {
            let (count, large) = habits.batch();
            let values = load.recorder.values(count, large);
            let codec = if large { Compression::None } else { codec };
            let bytes = payload::batch(&values, codec, stamp)?.into_bytes();
            stamp.sequence = next_sequence(stamp.sequence, count as u32);
            let pending = load.recorder.invoke(actor, Call::Append { values });
            let last_error = "no answer".into();
            flights.push_back(Flight {
                pending,
                bytes,
                count: count as u64,
                doubts: 0,
                last_error,
            });
        }
        for attempt in 0..=retries {
            if attempt > 0 {
                habits.rest().await;
                connection = Connection::open(load, habits.node(load)).await.ok();
            }
            let Some(mut open) = connection.take() else { continue };
            let wait = habits.wait() * (1 + attempt);
            drop(
                timeout(wait * 5 / 4, pipeline(load, &mut open, partition, &mut flights, wait))
                    .await,
            );
            if flights.is_empty() {
                connection = Some(open);
                break;
            }
        }
        for Flight { pending, doubts, last_error, .. } in flights {
            pending.complete(if doubts == 0 {
                Step::fail(last_error)
            } else {
                Step::info(last_error)
            });
        }
        ensure!(connection.is_some(), "a batch was given up");
        habits.rest().await;
        habits.rest().await;
    }
    Ok(())
}

/// Sends every flight before reading any answer, and takes out those that are acknowledged.
async fn pipeline(
    load: &Load,
    connection: &mut Connection,
    partition: u32,
    flights: &mut VecDeque<Flight>,
    wait: Duration,
) -> Result<()> {
    flights.make_contiguous().sort_by_key(|flight| flight.pending.id);
    for (id, flight) in (0..).zip(flights.iter_mut()) {
        let records = Some(flight.bytes.clone());
        let partition_data = vec![produce::Partition { index: partition as i32, records }];
        let topic_data = vec![produce::Topic { name: TOPIC.into(), partition_data }];
        let timeout_ms = wait.as_millis() as i32;
        flight.doubts += 1;
        let request = produce::Request { transactional_id: None, acks: -1, timeout_ms, topic_data };
        connection.send(&request, id).await?;
    }
    for id in 0..flights.len() as i32 {
        let response = connection.receive::<produce::Request>(id).await?;
        let answer =
            response.responses.into_iter().flat_map(|topic| topic.partition_responses).next();
        let (answer, mut flight) = answer.zip(flights.pop_front()).context("an empty response")?;
        if answer.error_code == ErrorCode::NONE {
            let offset = answer.base_offset.cast_unsigned();
            flight.pending.complete(Step::Ok(Reply::Appended { offset, count: flight.count }));
            load.recorder.achieve(Feat::KafkaProduce);
        } else {
            flight.doubts -= u32::from(answer.error_code != ErrorCode::REQUEST_TIMED_OUT);
            flight.last_error = answer.error_code.to_string();
            flights.push_back(flight);
        }
    }
    Ok(())
}

/// Follows one partition at one node for a while, asking for its end now and then.
pub async fn consume(load: Load, mut habits: Habits) {
    loop {
        habits.rest().await;
        drop(consumer_session(&load, &mut habits).await);
    }
}

async fn consumer_session(load: &Load, habits: &mut Habits) -> Result<()> {
    let (node, partition) = (habits.node(load), habits.dice.random_range(0..load.partitions));
    let actor = load.recorder.actor(Some(node), partition);
    let mut connection = Connection::open(load, node).await?;
    let mut from =
        load.recorder.acknowledged_end(partition).saturating_sub(habits.dice.random_range(0..20));
    for _ in 0..ROUNDS_A_SESSION {
        let asks_end = habits.dice.random_ratio(1, 3);
        let pending =
            load.recorder.invoke(actor, if asks_end { Call::End } else { Call::Fetch { from } });
        let answer = match asks_end {
            true => end(&mut connection, partition).await,
            false => records(load, &mut connection, partition, from).await,
        };
        let step = answer.unwrap_or_else(|error| Step::info(format!("{error:#}")));
        if let Step::Ok(Reply::Records { records, .. }) = &step
            && let Some(last) = records.last()
        {
            from = last.offset.saturating_add(1);
            load.recorder.achieve(Feat::KafkaFetch);
        }
        ensure!(pending.complete(step), "the node did not serve it");
        habits.rest().await;
        habits.rest().await;
    }
    Ok(())
}

async fn end(connection: &mut Connection, partition: u32) -> Result<Step> {
    let asked = list_offsets::Partition {
        partition_index: partition as i32,
        timestamp: LATEST,
        ..Default::default()
    };
    let topics = vec![list_offsets::Topic { name: TOPIC.into(), partitions: vec![asked] }];
    let response = connection.call(list_offsets::Request { topics, ..Default::default() }).await?;
    let answer = response
        .topics
        .into_iter()
        .flat_map(|topic| topic.partitions)
        .next()
        .context("an empty response")?;
    Ok(match answer.error_code {
        ErrorCode::NONE => Step::Ok(Reply::End { end: answer.offset.cast_unsigned() }),
        code => Step::fail(code),
    })
}

async fn records(
    load: &Load,
    connection: &mut Connection,
    partition: u32,
    from: u64,
) -> Result<Step> {
    let asked = fetch::Partition {
        partition: partition as i32,
        fetch_offset: from.cast_signed(),
        partition_max_bytes: 256 << 10,
        ..Default::default()
    };
    let topics =
        vec![fetch::Topic { topic: TOPIC.into(), partitions: vec![asked], ..Default::default() }];
    let response = connection
        .call(fetch::Request { max_wait_ms: 300, min_bytes: 1, topics, ..Default::default() })
        .await?;
    let answer = response
        .responses
        .into_iter()
        .flat_map(|topic| topic.partitions)
        .next()
        .context("an empty response")?;
    let violation = |anomaly, what: &str| {
        let message = format!("a fetch of partition {partition} at offset {from} {what}");
        load.recorder.note(Note::Violation { anomaly, message });
    };
    match answer.error_code {
        ErrorCode::NONE => {}
        // Either would make a Kafka consumer give up its position.
        code @ (ErrorCode::OFFSET_OUT_OF_RANGE | ErrorCode::UNKNOWN_TOPIC_OR_PARTITION) => {
            violation(Anomaly::StaleEnd, &format!("got {code}, though the log had reached it"));
            return Ok(Step::fail(code));
        }
        code => return Ok(Step::fail(code)),
    }
    let decoded = decode(answer.records.unwrap_or_default());
    let mut records = decoded
        .inspect_err(|error| violation(Anomaly::AlteredRecord, &format!("is damaged: {error}")))?;
    // The first batch may begin before the offset asked for.
    records.drain(..records.iter().take_while(|seen| seen.offset < from).count());
    Ok(Step::Ok(Reply::Records {
        records,
        as_of: answer.high_watermark.max(0).cast_unsigned(),
        end: None,
    }))
}

fn decode(bytes: Bytes) -> Result<Vec<Seen>> {
    let mut seen = Vec::new();
    for batch in Batch::split(bytes) {
        seen.extend(payload::identify_batch(&batch?)?);
    }
    Ok(seen)
}
