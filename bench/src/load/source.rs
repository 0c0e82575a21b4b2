//! What one producer is to send, and when. Every driver takes its work from here.
//!
//! Invariant: at a fixed rate a batch is due at its place in the schedule, however late it is
//! taken, so a stall cannot hide the batches that it held up.

use std::{
    future::pending,
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};
use tokio::sync::mpsc::{self, error::TryRecvError};

use super::{Ack, Pace, Payload, Shape, Shared, payload::Variant};

/// Keeps a high rate from costing a wake-up for each batch.
const SHORTEST_NAP: Duration = Duration::from_micros(250);
const MAX_OVERDUE: usize = 1 << 16;

/// A batch of records for one partition.
#[derive(Clone, Copy, Debug)]
pub struct Burst {
    pub partition: u32,
    variant: usize,
    due: Instant,
}

impl Burst {
    pub fn content<'a>(&self, payload: &'a Payload) -> &'a Variant {
        &payload.variants[self.variant]
    }
}

pub struct Source {
    pub shape: Shape,
    shared: Arc<Shared>,
    schedule: Option<mpsc::Receiver<Instant>>,
    /// Taken from the schedule, and not handed out yet.
    held: Option<Instant>,
    left: u64,
    unanswered: u32,
    /// Never more than the shape's, which a driver may lower.
    window: u32,
    max_delay: Option<Duration>,
    turn: u32,
    dice: SmallRng,
}

impl Source {
    /// One for each of the shape's producers.
    pub(super) fn all(shape: &Shape, pace: Pace, shared: &Arc<Shared>) -> Vec<Self> {
        let max_delay = shape.max_delay.filter(|_| matches!(pace, Pace::Peak));
        let source = |number: u32| Self {
            shape: shape.clone(),
            shared: shared.clone(),
            schedule: None,
            held: None,
            left: if let Pace::Batches(each) = pace { each } else { u64::MAX },
            unanswered: 0,
            window: max_delay.map_or(shape.window, |_| 1),
            max_delay,
            turn: number,
            dice: SmallRng::seed_from_u64(number.into()),
        };
        let mut sources: Vec<_> = (0..shape.producers).map(source).collect();
        if let Pace::Rate(records_per_s) = pace {
            let mut senders = Vec::new();
            for source in &mut sources {
                let (sender, schedule) = mpsc::channel(MAX_OVERDUE);
                senders.push(sender);
                source.schedule = Some(schedule);
            }
            let gap_s = f64::from(shape.payload.batch_records) / records_per_s;
            let shared = shared.clone();
            // Tokio's timer would add up to a millisecond to every latency.
            thread::spawn(move || keep_time(&senders, gap_s, &shared));
        }
        sources
    }

    /// The next batch, if one is due and the window has room for it.
    pub fn take(&mut self) -> Option<Burst> {
        if self.schedule.is_none() && self.shared.is_stopped.load(Ordering::Relaxed) {
            self.left = 0;
        }
        if !self.has_room() {
            return None;
        }
        let due = match &mut self.schedule {
            None => Instant::now(),
            Some(schedule) => match self.held.take().map_or_else(|| schedule.try_recv(), Ok) {
                Ok(due) => due,
                Err(TryRecvError::Empty) => return None,
                Err(TryRecvError::Disconnected) => {
                    self.left = 0;
                    return None;
                }
            },
        };
        self.left -= 1;
        self.unanswered += 1;
        self.turn = match self.shape.is_keyed {
            true => self.dice.random_range(0..self.shape.partitions),
            false => (self.turn + 1) % self.shape.partitions,
        };
        let variant = self.dice.random_range(0..self.shape.payload.variants.len());
        Some(Burst { partition: self.turn, variant, due })
    }

    /// After `take` has given nothing: returns when the schedule has news. Safe to cancel.
    pub async fn ready(&mut self) {
        let has_room = self.has_room();
        match &mut self.schedule {
            Some(schedule) if has_room => self.held = schedule.recv().await,
            _ => pending().await,
        }
    }

    /// The batch is committed, and `end` is the offset after it.
    pub fn done(&mut self, Burst { partition, due, .. }: Burst, end: u64) {
        self.unanswered -= 1;
        let ack = Ack { partition, end, due, at: Instant::now() };
        self.window = match self.max_delay {
            Some(max) if ack.at - due > max => (self.window - 1).max(1),
            _ => (self.window + 1).min(self.shape.window),
        };
        self.shared.ledger.lock().acknowledge(ack, self.shape.payload.batch_records);
    }

    pub fn is_finished(&self) -> bool {
        self.left == 0 && self.unanswered == 0
    }

    fn has_room(&self) -> bool {
        self.left > 0 && self.unanswered < self.window.min(self.shape.window)
    }
}

fn keep_time(senders: &[mpsc::Sender<Instant>], gap_s: f64, shared: &Shared) {
    let start = Instant::now();
    for (number, sender) in senders.iter().cycle().enumerate() {
        let due = start + Duration::from_secs_f64(number as f64 * gap_s);
        if let Some(early) = due.checked_duration_since(Instant::now()) {
            if shared.is_stopped.load(Ordering::Relaxed) {
                return;
            }
            thread::sleep(early.max(SHORTEST_NAP));
        }
        if sender.blocking_send(due).is_err() {
            return;
        }
    }
}
