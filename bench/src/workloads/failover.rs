//! How soon writes resume when a partition loses its leader.
//!
//! Invariant: the clock starts before the fault, and stops at the acknowledgement of a record
//! that was first sent after it.

use std::time::{Duration, Instant};

use anyhow::Result;
use rustix::process::Signal;

use super::Session;
use crate::{
    load::{Load, Pace, Shape},
    results::{Values, values},
};

/// Steady writing before each fault. Up to as much again is added, to miss any timer's beat.
const STEADY: Duration = Duration::from_millis(400);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// SIGSTOP: the node says nothing more, and none of its connections closes.
    Cut,
    Kill,
}

impl Session<'_> {
    /// Repeats the fault until the time is up. The last node to be killed stays down.
    pub(super) async fn failover(&mut self, fault: Fault) -> Result<Vec<Values>> {
        let mut topic =
            self.create(Shape { is_vigilant: true, ..Shape::trickle(1)? }, None).await?;
        let (start, mut trials) = (Instant::now(), Vec::new());
        while trials.is_empty() || start.elapsed().as_secs_f64() < self.settings.seconds {
            self.cluster.start()?;
            self.driver.settled_leader(&topic.name).await?;
            let mut load = Load::new(&topic.ends, true);
            load.produce(&self.driver, &topic, Pace::Peak);
            load.until(|load| load.ledger().written > 0).await?;
            load.run_for(STEADY.mul_f64(1.0 + rand::random::<f64>())).await?;
            let leader = self.driver.settled_leader(&topic.name).await?;

            let before = Instant::now();
            let signal = if fault == Fault::Cut { Signal::STOP } else { Signal::KILL };
            self.cluster.signal(leader, signal)?;
            // A signal takes a moment to reach every thread.
            let after = Instant::now() + Duration::from_millis(10);
            load.until(|load| load.ledger().acks.last().is_some_and(|ack| ack.due > after)).await?;
            let first = load.ledger().acks.iter().find(|ack| ack.due > after).map(|ack| ack.at);
            trials.extend(first.map(|at| values([("resume_s", (at - before).as_secs_f64())])));

            load.finish(&mut topic).await?;
            match fault {
                Fault::Cut => self.cluster.signal(leader, Signal::CONT)?,
                Fault::Kill => self.cluster.kill(leader),
            }
        }
        topic.verify(&self.driver).await?;
        Ok(trials)
    }
}
