//! Keeping Kafka warm. Three JVMs on a few cores take minutes to compile their code, so one
//! cluster is warmed once and serves every repeat, with syncing and without.
//!
//! Invariant: while another system is measured, that cluster is stopped and holds no load's data.

use std::{
    mem::replace,
    time::{Duration, Instant},
};

use anyhow::Result;
use rustix::process::{Pid, Signal, getpriority_process, setpriority_process};
use tokio::time::sleep;

use super::{Session, flush_every_message};
use crate::{
    cluster::{
        NODES,
        usage::{Snapshot, compilers},
    },
    load::{Pace, Shape},
};

/// Each kind of load runs for this long in a round.
const TURN: Duration = Duration::from_secs(3);
/// The JVMs are warm once their compilers take less than this share of their time in a round.
pub(super) const WARM_SHARE: f64 = 0.05;
/// How much less nice the compilers are while warming. Otherwise they get a third of the cores.
const HEAD_START: i32 = 7;
/// Longer than a broker's heartbeat, and than the delay before it deletes files.
const CATCH_UP: Duration = Duration::from_millis(2500);

impl Session<'_> {
    /// Few producers leave the compilers room, and small batches give them the most calls.
    pub async fn warm_up(&mut self) -> Result<()> {
        let light = |shape| Shape { partitions: 12, producers: 3, window: 4, ..shape };
        let (bus, bulk) = (light(Shape::bus(self.settings)?), light(Shape::bulk(8)?));
        let retention = self.settings.retention();
        let mut topics = [
            self.create_with(bus.clone(), retention, &[]).await?,
            self.create_with(bulk, None, &[]).await?,
            self.create_with(bus, retention, &flush_every_message()).await?,
        ];
        let (start, pids) = (Instant::now(), self.cluster.pids());
        let (mut share, niceness) = (1.0, getpriority_process(None)?);
        renice_compilers(&pids, niceness - HEAD_START)?;
        while share >= WARM_SHARE && start.elapsed().as_secs_f64() < self.settings.jvm_warmup {
            let before = Snapshot::take(&pids)?;
            for topic in &mut topics {
                let mut load = self.begin(topic, Pace::Peak, true).await?;
                load.run_for(TURN).await?;
                load.finish(topic).await?;
            }
            let after = Snapshot::take(&pids)?;
            share = after.compiler_cores_since(&before) / after.cores_since(&before).sum::<f64>();
            let seconds = start.elapsed().as_secs();
            eprintln!("After {seconds} s, compiling takes {:.0}% of Kafka's time", share * 100.0);
        }
        renice_compilers(&pids, niceness)?;
        if share >= WARM_SHARE {
            eprintln!("Kafka is not warm, so its figures will be too low: raise --jvm-warmup");
        }
        for topic in topics {
            self.delete(topic).await?;
        }
        Ok(())
    }

    pub async fn park(&mut self) -> Result<()> {
        if replace(&mut self.is_parked, true) {
            return Ok(());
        }
        sleep(CATCH_UP).await;
        self.settle().await?;
        (0..NODES).try_for_each(|node| self.cluster.signal(node, Signal::STOP))
    }

    /// Returns once the brokers, which take each other for dead at first, are together again.
    pub async fn wake(&mut self) -> Result<()> {
        if !replace(&mut self.is_parked, false) {
            return Ok(());
        }
        (0..NODES).try_for_each(|node| self.cluster.signal(node, Signal::CONT))?;
        sleep(CATCH_UP).await;
        self.driver.settled_leader(&self.first_topic).await.map(drop)
    }
}

fn renice_compilers(pids: &[u32], niceness: i32) -> Result<()> {
    for &pid in pids {
        for thread in compilers(pid)?.into_iter().filter_map(|(id, _)| Pid::from_raw(id)) {
            // Only root may raise a priority. Anyone else waits longer.
            setpriority_process(Some(thread), niceness).ok();
        }
    }
    Ok(())
}
