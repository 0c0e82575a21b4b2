//! What was written and what was read, with no I/O.
//!
//! Invariant: each partition is read without a gap or a repeat. A batch's latency runs from when
//! it was due until its last record arrives; the two meet by offset, so records carry no clock.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use hdrhistogram::Histogram;

use super::PATIENCE;

/// Enough for minutes at any rate that one machine reaches.
const MAX_TIMINGS: usize = 30_000_000;

/// A committed batch.
#[derive(Clone, Copy, Debug)]
pub struct Ack {
    pub partition: u32,
    /// The offset after its last record.
    pub end: u64,
    pub due: Instant,
    pub at: Instant,
}

#[derive(Clone, Debug, Default)]
struct Lane {
    /// The end, by counting acknowledged records.
    counted: u64,
    /// The end, by the offsets in the acknowledgements.
    stated: u64,
    read: u64,
    /// How far the reader had come, and when.
    arrivals: Vec<(u64, Instant)>,
}

impl Lane {
    /// When the record before `end` was read.
    fn arrival(&self, end: u64) -> Option<Instant> {
        let place = self.arrivals.partition_point(|&(reached, _)| reached < end);
        self.arrivals.get(place).map(|&(_, at)| at)
    }
}

#[derive(Debug, Default)]
pub struct Ledger {
    lanes: Vec<Lane>,
    pub written: u64,
    pub read: u64,
    /// Partitions whose reader is ready.
    pub opened: u32,
    /// Whether `acks` and arrivals are kept.
    is_timed: bool,
    pub acks: Vec<Ack>,
}

impl Ledger {
    /// For a load that begins at these offsets.
    pub fn new(starts: &[u64], is_timed: bool) -> Self {
        let lane = |&at| Lane { counted: at, stated: at, read: at, arrivals: Vec::new() };
        Self { lanes: starts.iter().map(lane).collect(), is_timed, ..Self::default() }
    }

    pub fn acknowledge(&mut self, ack: Ack, records: u32) {
        let lane = &mut self.lanes[ack.partition as usize];
        lane.counted += u64::from(records);
        lane.stated = lane.stated.max(ack.end);
        self.written += u64::from(records);
        if self.is_timed && self.acks.len() < MAX_TIMINGS {
            self.acks.push(ack);
        }
    }

    /// The offset that a partition's reader needs next.
    pub fn position(&self, partition: u32) -> u64 {
        self.lanes[partition as usize].read
    }

    pub fn arrive(&mut self, partition: u32, from: u64, to: u64, at: Instant) -> Result<()> {
        let lane = self.lanes.get_mut(partition as usize).context("no such partition was read")?;
        let wanted = lane.read;
        ensure!(from == wanted, "partition {partition} gave offset {from} in place of {wanted}");
        lane.read = to;
        self.read += to - from;
        if self.is_timed && self.acks.len() < MAX_TIMINGS {
            lane.arrivals.push((to, at));
        }
        Ok(())
    }

    /// Each partition's end, once all writes are answered. Fails if it holds more or fewer records.
    pub fn ends(&self) -> Result<Vec<u64>> {
        let end = |(partition, &Lane { counted, stated, .. })| {
            ensure!(counted == stated, "partition {partition} took {counted} but ends at {stated}");
            Ok(counted)
        };
        self.lanes.iter().enumerate().map(end).collect()
    }

    pub fn has_read(&self, ends: &[u64]) -> bool {
        self.lanes.iter().zip(ends).all(|(lane, &end)| lane.read >= end)
    }

    /// Microseconds until each batch due within `from..to` was acknowledged, and was read.
    pub fn latencies(&self, from: Instant, to: Instant) -> Result<[Histogram<u64>; 2]> {
        ensure!(self.acks.len() < MAX_TIMINGS, "too many batches to time: run for less long");
        let (mut acknowledged, mut read) = (Histogram::new(3)?, Histogram::new(3)?);
        for ack in self.acks.iter().filter(|ack| (from..to).contains(&ack.due)) {
            let arrived = self.lanes[ack.partition as usize].arrival(ack.end);
            let arrived = arrived.context("a batch was written and never read")?;
            acknowledged.record((ack.at - ack.due).as_micros() as u64)?;
            read.record((arrived - ack.due).as_micros() as u64)?;
        }
        ensure!(!read.is_empty(), "no batch was due: raise the rate or the time");
        Ok([acknowledged, read])
    }

    /// Microseconds until each batch was read, for those that have been since the last call.
    /// They are then forgotten, so that a load can last.
    pub fn take_latencies(&mut self, now: Instant) -> Result<Histogram<u64>> {
        let mut read = Histogram::new(3)?;
        for ack in std::mem::take(&mut self.acks) {
            match self.lanes[ack.partition as usize].arrival(ack.end) {
                Some(arrived) => read.record((arrived - ack.due).as_micros() as u64)?,
                None => self.acks.push(ack),
            }
        }
        // A batch may be read before it is acknowledged.
        for lane in &mut self.lanes {
            lane.arrivals.retain(|&(_, at)| now - at < PATIENCE);
        }
        Ok(read)
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn latency_runs_from_the_due_time_to_the_last_record() {
        let zero = Instant::now();
        let us = |us| zero + Duration::from_micros(us);
        let mut ledger = Ledger::new(&[10], true);
        for (end, due, at) in [(12, 0, 50), (14, 100, 400), (16, 200, 450)] {
            ledger.acknowledge(Ack { partition: 0, end, due: us(due), at: us(at) }, 2);
        }
        ledger.arrive(0, 10, 13, us(300)).unwrap();
        assert!(ledger.latencies(us(100), us(999)).is_err());
        ledger.arrive(0, 13, 16, us(900)).unwrap();
        let [acknowledged, read] = ledger.latencies(us(100), us(999)).unwrap();
        assert_eq!((acknowledged.min(), acknowledged.max()), (250, 300));
        assert_eq!((read.len(), read.min(), read.max()), (2, 700, 800));
    }

    #[test]
    fn a_batch_is_timed_once_when_it_is_both_read_and_acknowledged() {
        let zero = Instant::now();
        let us = |us| zero + Duration::from_micros(us);
        let ack = |end| Ack { partition: 0, end, due: zero, at: zero };
        let take = |ledger: &mut Ledger| {
            let taken = ledger.take_latencies(us(999)).unwrap();
            (taken.len(), taken.max())
        };
        let mut ledger = Ledger::new(&[0], true);
        ledger.acknowledge(ack(1), 1);
        assert_eq!(take(&mut ledger), (0, 0));
        ledger.arrive(0, 0, 1, us(300)).unwrap();
        ledger.arrive(0, 1, 2, us(500)).unwrap();
        assert_eq!(take(&mut ledger), (1, 300));
        ledger.acknowledge(ack(2), 1);
        assert_eq!([take(&mut ledger), take(&mut ledger)], [(1, 500), (0, 0)]);
    }

    #[test]
    fn a_gap_a_repeat_or_an_extra_record_is_an_error() {
        let (mut ledger, at) = (Ledger::new(&[0], false), Instant::now());
        ledger.acknowledge(Ack { partition: 0, end: 2, due: at, at }, 2);
        assert_eq!(ledger.ends().unwrap(), [2]);
        assert!(ledger.arrive(0, 1, 2, at).is_err());
        ledger.arrive(0, 0, 1, at).unwrap();
        assert!(ledger.arrive(0, 0, 2, at).is_err() && !ledger.has_read(&[2]));
        ledger.acknowledge(Ack { partition: 0, end: 6, due: at, at }, 2);
        assert!(ledger.ends().is_err());
    }
}
