//! What comes and goes during a soak: connections, producers, topics, groups and scrapes.
//!
//! Invariant: a chore is due at its place in the schedule, however late it begins.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use asof_client::{Client, Event, NewTopic, Outcome, Record, Start};
use futures_util::{StreamExt, TryStreamExt, stream};
use hdrhistogram::Histogram;
use parking_lot::Mutex;
use tokio::{
    task::spawn_blocking,
    time::{Instant, sleep_until, timeout},
};

use crate::{cluster::Addresses, driver::kafka::Kafka, load::PATIENCE};

/// The topic, of one partition, that short-lived producers write to.
pub const GUEST_BOOK: &str = "guest-book";
const AT_ONCE: usize = 16;

#[derive(Clone, Copy)]
pub enum Chore {
    KafkaGuest,
    NativeGuest,
    Topic,
    Scrape,
}

impl Chore {
    /// Does it for ever, and records the microseconds from when each was due until it was done.
    pub async fn repeat(
        self,
        per_s: f64,
        client: &Client,
        addresses: &Addresses,
        timings: &Mutex<Histogram<u64>>,
    ) -> Result<()> {
        let start = Instant::now();
        let once = |number: usize| async move {
            let due = start + Duration::from_secs_f64(number as f64 / per_s);
            sleep_until(due).await;
            let chore = timeout(PATIENCE, self.perform(number, client, addresses));
            chore.await.context("no answer came")??;
            timings.lock().record(due.elapsed().as_micros() as u64)?;
            anyhow::Ok(())
        };
        stream::iter(0..).map(Ok).try_for_each_concurrent(AT_ONCE, once).await
    }

    async fn perform(self, number: usize, client: &Client, addresses: &Addresses) -> Result<()> {
        let in_turn = |all: &[String]| all[number % all.len()].clone();
        match self {
            Self::KafkaGuest => Kafka::new(&addresses.kafka).write_once(GUEST_BOOK).await,
            Self::NativeGuest => native_guest(in_turn(&addresses.native)).await,
            Self::Topic => topic_and_group(client, &format!("brief-{number}")).await,
            Self::Scrape => {
                let address = in_turn(&addresses.http);
                spawn_blocking(move || scrape(&address)).await?
            }
        }
    }
}

/// Writes one record as a new producer, and gives where it starts.
async fn write(client: &Client, topic: &str) -> Result<Start> {
    let producer = client.producer(topic).open().await?;
    match producer.send(Record::new("hello")).await.await {
        Outcome::Committed { offset, .. } => Ok(Start::Offset(offset)),
        outcome => bail!("a write was not committed: {outcome:?}"),
    }
}

/// A new client writes a record and reads it back. It leaves with its read still open.
async fn native_guest(address: String) -> Result<()> {
    let client = Client::builder([address]).timeout(PATIENCE).build()?;
    let start = write(&client, GUEST_BOOK).await?;
    let mut reader = client.reader(GUEST_BOOK, 0).from(start).open().await?;
    let value = reader.try_next().await?.and_then(|record| record.value);
    ensure!(value.as_deref() == Some(b"hello".as_slice()), "a guest read {value:?}");
    Ok(())
}

/// The whole life of a topic, and of a group that reads it.
async fn topic_and_group(client: &Client, name: &str) -> Result<()> {
    client.create_topic(NewTopic::new(name).partitions(3).replicas(3)).await?;
    write(client, name).await?;
    let mut consumer = client.consumer(name, [name]).open().await?;
    while !matches!(consumer.next().await?.context("the topic ended")?, Event::Record(_)) {}
    consumer.commit().await?;
    consumer.close().await?;
    client.delete_group(name).await?;
    Ok(client.delete_topic(name).await?)
}

fn scrape(address: &str) -> Result<()> {
    let request = ureq::get(format!("http://{address}/metrics")).config().proxy(None).build();
    let page = request.call()?.body_mut().read_to_string()?;
    ensure!(page.contains("\nasof_"), "{address} has no metrics");
    Ok(())
}
