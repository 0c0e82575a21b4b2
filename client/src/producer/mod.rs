//! Writing. Invariant: every record gets exactly one outcome, and it is true.
//!
//! `send` copies a record into its partition's open batch in the `buffer`. One
//! task, the `driver`, moves batches from there into the `machine`, and does
//! the I/O that the machine asks for. The machine has a `lane` for each
//! partition, which decides on retries and outcomes, and `links`, which decide
//! what node to use. Only the driver touches a clock or a socket.

mod buffer;
mod conditional;
mod driver;
mod lane;
mod links;
mod machine;
mod receipt;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use asof_proto::{
    batch::{self, BatchBuilder, Compression},
    limits::{DEFAULT_BATCH_BYTES, MAX_BATCH_BYTES},
};
use parking_lot::Mutex;
use tokio::sync::{Notify, Semaphore};

use crate::{Client, Error, Reason, Record, Refusal, Topic};
use buffer::Buffer;
use driver::Driver;
use lane::Rules;
use machine::Machine;
pub use receipt::{Outcome, Receipt};

/// Options for a [`Producer`].
#[derive(Clone, Debug)]
#[must_use]
pub struct ProducerBuilder {
    client: Client,
    topic: String,
    compression: Compression,
    batch_bytes: usize,
    buffer_bytes: usize,
    fail_stop: bool,
    audit: bool,
    claims: BTreeMap<u32, u64>,
}

impl Client {
    /// Prepares to write to a topic.
    pub fn producer(&self, topic: impl Into<String>) -> ProducerBuilder {
        ProducerBuilder {
            client: self.clone(),
            topic: topic.into(),
            compression: Compression::None,
            batch_bytes: 1 << 20,
            buffer_bytes: 32 << 20,
            fail_stop: false,
            audit: false,
            claims: BTreeMap::new(),
        }
    }
}

impl ProducerBuilder {
    /// How batches are compressed, in transit and on disk. Not at all by default.
    pub fn compression(self, compression: Compression) -> Self {
        Self { compression, ..self }
    }

    /// The size at which a batch is full, before compression: 1 MiB by default.
    /// A larger record travels alone.
    pub fn batch_bytes(self, batch_bytes: usize) -> Self {
        Self { batch_bytes, ..self }
    }

    /// How much may await its outcome before [`Producer::send`] waits: 32 MiB by default.
    pub fn buffer_bytes(self, buffer_bytes: usize) -> Self {
        Self { buffer_bytes: buffer_bytes.clamp(1, 1 << 28), ..self }
    }

    /// Sends nothing more, to any partition, once a record has been refused or
    /// left unknown. Each partition then holds a prefix of what was sent to it.
    ///
    /// If `send` itself refuses a record, as too large for instance, those before it still go.
    pub fn fail_stop(self, fail_stop: bool) -> Self {
        Self { fail_stop, ..self }
    }

    /// Has the cluster mirror every committed record to the topic's audit trail, exactly once.
    /// Off by default. A topic with `audit.required=true` is mirrored either way.
    pub fn audit(self, audit: bool) -> Self {
        Self { audit, ..self }
    }

    /// Writes to `partition` under the [claim](Client::claim) with this number. Once that is no
    /// longer current, records are refused as [`Reason::WriterFenced`].
    pub fn claim(mut self, partition: u32, number: u64) -> Self {
        self.claims.insert(partition, number);
        self
    }

    /// Looks the topic up. The producer keeps the settings it finds, and never
    /// writes to a later topic of the same name. It does not use partitions that are added later.
    pub async fn open(self) -> Result<Producer, Error> {
        let Self { client, compression, fail_stop, buffer_bytes, audit, claims, .. } = self;
        let (description, server) = client.describe(&self.topic, client.plan()).await?;
        let topic = Topic::from_wire(description.topic.clone().unwrap_or_default());
        if topic.partitions == 0 || topic.partitions as usize != description.routes.len() {
            return Err(Error::Unreachable(format!("{server}: its description is incomplete")));
        }
        let setting = topic.settings.get("max.message.bytes").and_then(|it| it.parse().ok());
        let max_batch_bytes = setting.unwrap_or(DEFAULT_BATCH_BYTES).min(MAX_BATCH_BYTES);
        let rules = Rules {
            topic: topic.name.as_str().into(),
            topic_id: topic.id,
            timeout: client.timeout(),
            compression,
            max_batch_bytes,
            fail_stop,
            audit,
            claims,
            only_listed: client.only_listed(),
        };
        let machine = Machine::new(rules, client.servers(), &server, &description, rand::random());
        let batch_bytes = self.batch_bytes.min(max_batch_bytes);
        let first_sticky = rand::random_range(0..topic.partitions);
        let shared = Arc::new(Shared {
            buffer: Mutex::new(Buffer::new(topic.partitions, batch_bytes, first_sticky)),
            room: Semaphore::new(buffer_bytes),
            work: Notify::new(),
            topic,
            buffer_bytes,
            max_batch_bytes,
            fail_stop,
        });
        tokio::spawn(Driver::new(client, shared.clone(), machine).run());
        Ok(Producer(Arc::new(Handle(shared))))
    }
}

/// Writes records to one topic, in batches. Clones share one buffer and one order.
///
/// A batch leaves at once if its partition has nothing in flight, and otherwise
/// when it is full or the way is clear. It is tried again, on any node, until
/// its partition has made no progress for the client's timeout. Retries never
/// duplicate or reorder. When a batch fails, so does all that waits behind it
/// in its partition; records sent after that get a fresh start.
///
/// Records that were sent are still delivered after the producer is dropped,
/// for as long as the runtime lives.
#[derive(Clone, Debug)]
pub struct Producer(Arc<Handle>);

/// Tells the driver when the last clone has gone.
#[derive(Debug)]
struct Handle(Arc<Shared>);

impl Drop for Handle {
    fn drop(&mut self) {
        self.0.buffer.lock().abandoned = true;
        self.0.work.notify_one();
    }
}

#[derive(Debug)]
struct Shared {
    buffer: Mutex<Buffer>,
    /// One permit for each free byte.
    room: Semaphore,
    /// Wakes the driver.
    work: Notify,
    topic: Topic,
    buffer_bytes: usize,
    max_batch_bytes: usize,
    fail_stop: bool,
}

impl Producer {
    /// Queues a record, waiting while the buffer is full. Await the [`Receipt`]
    /// for the outcome; for throughput, send more before you do.
    ///
    /// The record goes to its `partition`, or else to the one that its key
    /// chooses. Records with neither fill one partition's batch, then the next's.
    ///
    /// Inside a span that OpenTelemetry traces, the record gains a `traceparent` header.
    ///
    /// If this future is dropped before it completes, the record is not sent.
    pub async fn send(&self, record: Record) -> Receipt {
        let (shared, partition) = (&*self.0.0, record.partition);
        let record = stored_form(record);
        let by_key = |key: &[u8]| batch::partition_for_key(key, shared.topic.partitions);
        let partition = partition.or_else(|| record.key.as_deref().map(by_key));
        let push =
            |buffer: &mut Buffer, charge_bytes| buffer.push(partition, &record, charge_bytes);
        shared.queue(partition, BatchBuilder::len_bytes_alone(&record), push).await
    }

    /// Waits until every record sent so far has its outcome, whatever that is.
    pub async fn flush(&self) {
        let last = self.0.0.buffer.lock().last_receipts();
        for receipt in last {
            receipt.await;
        }
    }

    /// The topic, as it was when the producer opened.
    pub fn topic(&self) -> &Topic {
        &self.0.0.topic
    }

    /// The topic's `max.message.bytes`. A record must fit in it, uncompressed,
    /// together with some 70 bytes of framing.
    pub fn max_message_bytes(&self) -> usize {
        self.0.0.max_batch_bytes
    }
}

impl Shared {
    /// Waits for room, and has `push` put this much in the buffer.
    async fn queue(
        &self,
        partition: Option<u32>,
        size_bytes: usize,
        push: impl FnOnce(&mut Buffer, usize) -> Result<(Receipt, bool), Refusal>,
    ) -> Receipt {
        if let Err(refusal) = self.admit(partition, size_bytes) {
            if self.fail_stop {
                self.buffer.lock().stop(&refusal);
            }
            return Receipt::refused(refusal);
        }
        let charge_bytes = size_bytes.min(self.buffer_bytes);
        let room = match self.room.try_acquire_many(charge_bytes as u32) {
            Ok(room) => room,
            Err(_) => (self.room.acquire_many(charge_bytes as u32).await)
                .expect("the semaphore is never closed"),
        };
        let pushed = push(&mut self.buffer.lock(), charge_bytes);
        match pushed {
            Ok((receipt, began_batch)) => {
                room.forget();
                if began_batch {
                    self.work.notify_one();
                }
                receipt
            }
            Err(refusal) => Receipt::refused(refusal),
        }
    }

    fn admit(&self, partition: Option<u32>, size_bytes: usize) -> Result<(), Refusal> {
        let Topic { name, partitions, .. } = &self.topic;
        if let Some(partition) = partition.filter(|partition| partition >= partitions) {
            let message =
                format!("topic {name:?} has no partition {partition}: it has {partitions}");
            return Err(Refusal::new(Reason::UnknownPartition, message));
        }
        if size_bytes > self.max_batch_bytes {
            let message = format!(
                "the record is too large: it takes {size_bytes} bytes with its framing, \
                 and max.message.bytes of topic {name:?} is {}",
                self.max_batch_bytes
            );
            return Err(Refusal::new(Reason::TooLarge, message));
        }
        Ok(())
    }
}

fn stored_form(Record { key, value, headers, timestamp, .. }: Record) -> batch::Record {
    #[cfg(feature = "trace-context")]
    let headers = crate::trace::with_context(headers);
    batch::Record { timestamp: timestamp.unwrap_or_else(now_ms), key, value, headers }
}

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64)
}
