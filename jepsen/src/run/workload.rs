//! The clients that run throughout: pinned ones at every node, ones that follow
//! leaders for every partition, Kafka's, a group's members, one that trims,
//! one that changes audit trails, and those of [`crate::workloads`].
//!
//! Invariant: they live on a runtime of their own, so dropping a [`Workload`]
//! ends them as a kill would: at once, with every connection closed and
//! nothing flushed. Each waits for its outcome before it goes on, so a slow
//! machine gets less load, not a backlog.

use std::{
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures_util::future::join_all;
use rand::{Rng, RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::{runtime::Runtime, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    TOPIC, auditor, following, kafka, members,
    pinned::{Patience, Pinned},
    recorder::{Feat, Recorder},
    venue::Processes,
};
use crate::{
    history::{Reply, Step},
    workloads::Company,
};

/// Short enough that requests begin and are given up within one outage.
const PINNED_WAIT_MS: std::ops::Range<u64> = 80..350;
const MOST_SETBACKS: u32 = 7;
const GROUP_MEMBERS: usize = 2;
const PACES_A_TRIM: usize = 8;
const TRIMMER_WAIT: Duration = Duration::from_secs(1);

/// What every client is given.
#[derive(Clone)]
pub struct Load {
    pub recorder: Recorder,
    /// The nodes' addresses for clients, in order of id.
    pub addresses: Vec<String>,
    pub kafka_addresses: Vec<String>,
    /// Of the topic that keeps everything.
    pub partitions: u32,
    /// The mean time between one client's requests.
    pub pace: Duration,
    /// Both topics are mirrored, rather than the trimmed one alone.
    pub mirrors_all: bool,
    pub company: Company,
}

impl Load {
    /// In the history, the trimmed topic's one partition comes after the others.
    pub fn trimmed(&self) -> u32 {
        self.partitions
    }

    /// Every partition of the history.
    pub fn all(&self) -> RangeInclusive<u32> {
        0..=self.trimmed()
    }
}

/// One client's random choices.
pub struct Habits {
    pub dice: Xoshiro256PlusPlus,
    pace: Duration,
    setbacks: u32,
}

impl Habits {
    pub async fn rest(&mut self) {
        let most = 2.0 * f64::from(1 + self.setbacks);
        sleep(self.pace.mul_f64(self.dice.random_range(0.0..most))).await;
    }

    /// Rests longer after each slow request, and as usual after any other.
    async fn attempt(&mut self, wait: Duration, request: impl Future) {
        let began = Instant::now();
        request.await;
        let was_slow = began.elapsed() > wait / 2;
        self.setbacks = if was_slow { MOST_SETBACKS.min(self.setbacks + 1) } else { 0 };
    }

    /// How many records the next batch has, and whether one is large.
    pub fn batch(&mut self) -> (usize, bool) {
        (self.dice.random_range(1..=4), self.dice.random_ratio(1, 50))
    }

    pub fn node(&mut self, load: &Load) -> u32 {
        self.dice.random_range(1..=load.addresses.len() as u32)
    }

    pub fn wait(&mut self) -> Duration {
        Duration::from_millis(self.dice.random_range(PINNED_WAIT_MS))
    }

    fn patience(&mut self) -> Patience {
        let kind = if self.dice.random_bool(0.5) { Patience::Stated } else { Patience::Unstated };
        kind(self.wait())
    }
}

pub struct Workload {
    pinned: Vec<Pinned>,
    habits: Habits,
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
            setbacks: 0,
        };
        let entered = runtime.enter();
        let mut pinned = Vec::new();
        for node in 1..=load.addresses.len() as u32 {
            let client = Pinned::new(node, load)?;
            tokio::spawn(write_to(client.clone(), load.clone(), habits()));
            tokio::spawn(read_from(client.clone(), load.clone(), habits()));
            pinned.push(client);
        }
        for partition in 0..load.partitions {
            tokio::spawn(following::produce(load.clone(), partition, habits()));
            tokio::spawn(following::consume(load.clone(), partition, habits()));
        }
        tokio::spawn(kafka::produce(load.clone(), habits()));
        tokio::spawn(kafka::consume(load.clone(), habits()));
        for _ in 0..GROUP_MEMBERS {
            tokio::spawn(members::come_and_go(load.clone(), habits()));
        }
        tokio::spawn(trim(pinned.clone(), load.clone(), habits()));
        tokio::spawn(auditor::change_trails(pinned.clone(), load.clone(), habits()));
        load.company.start(Processes::reach(load)?, seed, CancellationToken::new());
        drop(entered);
        Ok(Self { pinned, habits: habits(), runtime })
    }

    /// Sends a write and a question about the end to each of these nodes, now.
    /// A leader is likeliest to err just after it has lost its quorum.
    pub fn tempt(&mut self, nodes: &[u32], partition: u32) {
        for client in self.pinned.iter().filter(|client| nodes.contains(&client.node)) {
            let (client, patience, wait) =
                (client.clone(), self.habits.patience(), self.habits.wait());
            self.runtime.spawn(async move {
                tokio::join!(
                    client.append(partition, 1, false, patience),
                    client.end(partition, wait)
                )
            });
        }
    }

    /// Asks this node for the end of every partition, and waits long for the answers.
    /// Asked of a paused node, they are the first thing that it hears on waking.
    pub fn question(&self, node: u32, partitions: u32) {
        for client in self.pinned.iter().filter(|client| client.node == node) {
            for partition in 0..partitions {
                let client = client.clone();
                self.runtime
                    .spawn(async move { client.end(partition, Duration::from_secs(2)).await });
            }
        }
    }

    /// Makes a round trip on the pinned clients' connection to each of these
    /// nodes. A node that answers has heard of every request given up before.
    pub fn catch_up(&self, nodes: &[u32]) {
        let clients = self.pinned.iter().filter(|client| nodes.contains(&client.node));
        self.runtime.block_on(join_all(
            clients.map(|client| client.describe(TOPIC, Duration::from_secs(5))),
        ));
    }
}

async fn write_to(client: Pinned, load: Load, mut habits: Habits) {
    loop {
        habits.rest().await;
        let (count, large) = habits.batch();
        let partition = habits.dice.random_range(load.all());
        let patience @ (Patience::Stated(wait) | Patience::Unstated(wait)) = habits.patience();
        habits.attempt(wait, client.append(partition, count, large, patience)).await;
    }
}

async fn read_from(client: Pinned, load: Load, mut habits: Habits) {
    loop {
        habits.rest().await;
        let (wait, dice) = (habits.wait(), &mut habits.dice);
        let partition = dice.random_range(load.all());
        let end = load.recorder.acknowledged_end(partition);
        let recent = end.saturating_sub(dice.random_range(0..12));
        let any = dice.random_range(0..=end);
        let question = dice.random_range(0..6);
        let asking = async {
            match question {
                0 => client.read(partition, recent, None, wait).await,
                1 => client.read(partition, recent, Some(end), wait).await,
                2 => client.read(partition, any, Some(end.min(any + 8)), wait).await,
                3 if partition == load.trimmed() => client.start(partition, wait).await,
                3 => client.pointer(partition, wait).await,
                _ => client.end(partition, wait).await,
            }
        };
        habits.attempt(wait, asking).await;
    }
}

/// Reads the trimmed partition from its start, and then trims some of what it read.
async fn trim(nodes: Vec<Pinned>, load: Load, mut habits: Habits) {
    let partition = load.trimmed();
    loop {
        for _ in 0..PACES_A_TRIM {
            habits.rest().await;
        }
        let client = &nodes[habits.node(&load) as usize - 1];
        let Step::Ok(Reply::Start { start }) = client.start(partition, TRIMMER_WAIT).await else {
            continue;
        };
        let end = load.recorder.acknowledged_end(partition);
        if end <= start {
            continue;
        }
        let before = habits.dice.random_range(start + 1..=end);
        if let Step::Ok(Reply::Records { .. }) =
            client.read(partition, start, Some(before), TRIMMER_WAIT).await
            && let Step::Ok(_) = client.trim(partition, before, TRIMMER_WAIT).await
        {
            load.recorder.achieve(Feat::Trim);
        }
    }
}
