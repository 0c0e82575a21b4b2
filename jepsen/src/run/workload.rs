//! The clients that run throughout: pinned ones at every node, and ones that
//! follow leaders for every partition.
//!
//! Invariant: they live on a runtime of their own, so dropping a [`Workload`]
//! ends them as a kill would: at once, with every connection closed and
//! nothing flushed.

use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use rand::{Rng, RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::{runtime::Runtime, time::sleep};

use super::{
    following,
    pinned::{Patience, Pinned},
    recorder::Recorder,
};

/// Short enough that requests begin and are given up within one outage.
const PINNED_WAIT_MS: std::ops::Range<u64> = 80..350;

/// What every client is given.
#[derive(Clone)]
pub struct Load {
    pub recorder: Recorder,
    /// The nodes' addresses for clients, in order of id.
    pub addresses: Vec<String>,
    pub partitions: u32,
    /// The mean time between one client's requests.
    pub pace: Duration,
}

/// One client's random choices.
pub struct Habits {
    pub dice: Xoshiro256PlusPlus,
    pace: Duration,
}

impl Habits {
    pub async fn rest(&mut self) {
        sleep(self.pace.mul_f64(self.dice.random_range(0.0..2.0))).await;
    }

    /// How many records the next batch has, and whether one is large.
    pub fn batch(&mut self) -> (usize, bool) {
        (self.dice.random_range(1..=4), self.dice.random_ratio(1, 50))
    }
}

pub struct Workload {
    pinned: Vec<Pinned>,
    runtime: Runtime,
}

impl Workload {
    pub fn start(load: &Load, seed: u64) -> Result<Self> {
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
        let mut seeds = Xoshiro256PlusPlus::seed_from_u64(seed);
        let mut habits = || Habits {
            dice: Xoshiro256PlusPlus::seed_from_u64(seeds.next_u64()),
            pace: load.pace,
        };
        let entered = runtime.enter();
        let mut pinned = Vec::new();
        for (node, address) in (1..).zip(&load.addresses) {
            let client = Pinned::new(node, address, &load.recorder)?;
            tokio::spawn(ask_one_node(client.clone(), load.clone(), habits()));
            pinned.push(client);
        }
        for partition in 0..load.partitions {
            tokio::spawn(following::produce(load.clone(), partition, habits()));
            tokio::spawn(following::consume(load.clone(), partition, habits()));
        }
        drop(entered);
        Ok(Self { pinned, runtime })
    }

    /// Makes a round trip on the pinned clients' connection to each of these
    /// nodes. A node that answers has heard of every request given up before.
    pub fn catch_up(&self, nodes: &[u32]) {
        let clients = self.pinned.iter().filter(|client| nodes.contains(&client.node));
        self.runtime
            .block_on(join_all(clients.map(|client| client.describe(Duration::from_secs(5)))));
    }
}

/// Sends requests without waiting for earlier ones, so that a stuck node is
/// still asked. Their short waits bound how many are open.
async fn ask_one_node(client: Pinned, load: Load, mut habits: Habits) {
    loop {
        habits.rest().await;
        let (count, large) = habits.batch();
        let dice = &mut habits.dice;
        let wait = Duration::from_millis(dice.random_range(PINNED_WAIT_MS));
        let patience =
            if dice.random_bool(0.5) { Patience::Stated(wait) } else { Patience::Unstated(wait) };
        let (writer, partition) = (client.clone(), dice.random_range(0..load.partitions));
        tokio::spawn(async move { writer.append(partition, count, large, patience).await });

        let (reader, partition) = (client.clone(), dice.random_range(0..load.partitions));
        let end = load.recorder.acknowledged_end(partition);
        let (recent, any) =
            (end.saturating_sub(dice.random_range(0..12)), dice.random_range(0..=end));
        let question = dice.random_range(0..5);
        tokio::spawn(async move {
            match question {
                0 => reader.read(partition, recent, None, wait).await,
                1 => reader.read(partition, recent, Some(end), wait).await,
                2 => reader.read(partition, any, Some(end.min(any + 8)), wait).await,
                _ => reader.end(partition, wait).await,
            }
        });
    }
}
