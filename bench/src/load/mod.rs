//! Producers and consumers at work on one topic.
//!
//! Invariant: any wait fails as soon as a producer or consumer does, or when nothing has
//! moved for a minute. A load that is dropped stops.

mod ledger;
mod payload;
mod source;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use parking_lot::{Mutex, MutexGuard};
use tokio::{task::JoinSet, time::sleep};

pub use ledger::{Ack, Ledger};
pub use payload::{Payload, Schema};
pub use source::{Burst, Source};

use crate::driver::Driver;

/// How long anything may go without progress.
pub const PATIENCE: Duration = Duration::from_secs(60);
const POLL: Duration = Duration::from_millis(5);

/// The same for every system.
#[derive(Clone)]
pub struct Shape {
    pub payload: Arc<Payload>,
    pub partitions: u32,
    pub producers: u32,
    pub consumers: u32,
    /// How many batches a producer may have unacknowledged.
    pub window: u32,
    /// At a peak, the window shrinks while acknowledgements take longer than this. Otherwise a
    /// slow system's records would be past their retention before they could be read.
    pub max_delay: Option<Duration>,
    /// Batches go to partitions at random, as keys would send them, and not in turn.
    pub is_keyed: bool,
    /// Clients expect a node to fail, and keep looking for a new leader.
    pub is_vigilant: bool,
}

#[derive(Clone, Copy, Debug)]
pub enum Pace {
    /// As fast as the window allows.
    Peak,
    /// Likewise, but only this many from each producer.
    Batches(u64),
    /// Records a second, from all producers together.
    Rate(f64),
}

pub struct Topic {
    pub name: String,
    pub shape: Shape,
    /// Each partition's end, after the loads that have finished.
    pub ends: Vec<u64>,
    /// For how long those wrote to it.
    pub loaded: Duration,
}

pub struct Shared {
    pub ledger: Mutex<Ledger>,
    is_stopped: AtomicBool,
}

pub struct Load {
    shared: Arc<Shared>,
    producers: JoinSet<Result<()>>,
    consumers: JoinSet<Result<()>>,
    began: Instant,
}

impl Load {
    pub fn new(starts: &[u64], is_timed: bool) -> Self {
        let ledger = Mutex::new(Ledger::new(starts, is_timed));
        let shared = Arc::new(Shared { ledger, is_stopped: AtomicBool::new(false) });
        Self { shared, producers: JoinSet::new(), consumers: JoinSet::new(), began: Instant::now() }
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        self.shared.ledger.lock()
    }

    /// For a reader other than the load's own consumers.
    pub fn shared(&self) -> Arc<Shared> {
        self.shared.clone()
    }

    /// Starts the consumers, and waits until they are ready.
    pub async fn consume(&mut self, driver: &Driver, topic: &Topic) -> Result<()> {
        let Shape { partitions, consumers, .. } = topic.shape;
        for number in 0..consumers {
            let share = number * partitions / consumers..(number + 1) * partitions / consumers;
            let (driver, name, shared) = (driver.clone(), topic.name.clone(), self.shared.clone());
            self.consumers.spawn(async move { driver.consume(&name, share, &shared).await });
        }
        self.until(|load| load.ledger().opened == partitions).await.context("opening consumers")
    }

    pub fn produce(&mut self, driver: &Driver, topic: &Topic, pace: Pace) {
        self.began = Instant::now();
        for (number, source) in
            Source::all(&topic.shape, pace, &self.shared).into_iter().enumerate()
        {
            let (driver, name) = (driver.clone(), topic.name.clone());
            self.producers.spawn(async move { driver.produce(&name, number, source).await });
        }
    }

    /// Fails if a producer or a consumer has.
    pub fn check(&mut self) -> Result<()> {
        while let Some(outcome) = self.producers.try_join_next() {
            outcome?.context("a producer failed")?;
        }
        while let Some(outcome) = self.consumers.try_join_next() {
            outcome?.context("a consumer failed")?;
        }
        Ok(())
    }

    pub async fn until(&mut self, mut is_done: impl FnMut(&Self) -> bool) -> Result<()> {
        let (mut progress, mut moved) = (0, Instant::now());
        loop {
            self.check()?;
            if is_done(self) {
                return Ok(());
            }
            let Ledger { written, read, opened, .. } = *self.ledger();
            if progress != written + read + u64::from(opened) {
                (progress, moved) = (written + read + u64::from(opened), Instant::now());
            }
            ensure!(moved.elapsed() < PATIENCE, "stuck at {written} records written, {read} read");
            sleep(POLL).await;
        }
    }

    pub async fn run_for(&mut self, duration: Duration) -> Result<()> {
        let start = Instant::now();
        self.until(|_| start.elapsed() >= duration).await
    }

    /// Since the producers began.
    pub fn age(&self) -> Duration {
        self.began.elapsed()
    }

    pub fn has_producers(&self) -> bool {
        !self.producers.is_empty()
    }

    /// Stops writing, and waits for every answer and for the consumers to have every record.
    pub async fn finish(&mut self, topic: &mut Topic) -> Result<()> {
        self.shared.is_stopped.store(true, Ordering::Relaxed);
        self.until(|load| !load.has_producers()).await?;
        topic.ends = self.ledger().ends()?;
        topic.loaded += self.age();
        if self.consumers.is_empty() {
            return Ok(());
        }
        self.until(|load| load.ledger().has_read(&topic.ends)).await?;
        let Ledger { written, read, .. } = *self.ledger();
        ensure!(written == read, "{written} records were written, and {read} read");
        self.consumers.shutdown().await;
        Ok(())
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.shared.is_stopped.store(true, Ordering::Relaxed);
    }
}

impl Topic {
    /// One that is empty.
    pub fn new(name: String, shape: Shape) -> Self {
        Self { name, ends: vec![0; shape.partitions as usize], shape, loaded: Duration::ZERO }
    }

    /// Writes this many batches from each producer.
    pub async fn fill(&mut self, driver: &Driver, batches: u64) -> Result<()> {
        let mut load = Load::new(&self.ends, false);
        load.produce(driver, self, Pace::Batches(batches));
        load.until(|load| !load.has_producers()).await?;
        load.finish(self).await
    }

    /// Reads from the start until it has all that finished loads wrote, and returns the count.
    pub async fn read(&self, driver: &Driver) -> Result<u64> {
        let mut load = Load::new(&vec![0; self.ends.len()], false);
        load.consume(driver, self).await?;
        load.until(|load| load.ledger().has_read(&self.ends)).await.context("reading back")?;
        Ok(load.ledger().read)
    }

    /// Fails unless the topic holds exactly as many records as were written.
    pub async fn verify(&self, driver: &Driver) -> Result<()> {
        let (written, read) = (self.ends.iter().sum::<u64>(), self.read(driver).await?);
        ensure!(written == read, "{written} records were written, and {read} read back");
        Ok(())
    }
}
