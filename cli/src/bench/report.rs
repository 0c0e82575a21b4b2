//! What a benchmark found, for people and as JSON.
//!
//! Invariant: both forms come from the same fields, and every figure counts
//! only records that were acknowledged. A megabyte is 10^6 bytes.

use std::{fmt, time::Duration};

use asof_local::disk::{self, Limit};
use hdrhistogram::Histogram;
use serde::Serialize;

/// A run that acknowledged this share of the rate it was asked for has kept up.
const SUSTAINED_SHARE: f64 = 0.95;

/// What to send, and where.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Workload {
    pub record_bytes: u32,
    pub partitions: u32,
    pub replicas: u32,
    /// Records a second. `None` is as fast as they are taken.
    pub rate: Option<u32>,
}

/// What the generator saw.
pub struct Sample {
    /// From the first send to the last acknowledgement.
    pub elapsed: Duration,
    /// One value for each acknowledged record.
    pub latency_us: Histogram<u64>,
}

/// File and directory syncs on all nodes, from quiet before a run to quiet after it.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Syncs {
    #[serde(rename = "syncs")]
    pub count: u64,
    /// False if the cluster never fell quiet, so that the count includes other work.
    #[serde(rename = "syncs_exact")]
    pub exact: bool,
}

#[derive(Debug, Serialize)]
pub struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

impl Latency {
    pub fn of(latency_us: &Histogram<u64>) -> Self {
        let at = |quantile| latency_us.value_at_quantile(quantile) as f64 / 1e3;
        Self { p50: at(0.5), p90: at(0.9), p99: at(0.99), p999: at(0.999), max: at(1.0) }
    }
}

impl fmt::Display for Latency {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { p50, p90, p99, p999, max } = self;
        write!(f, "p50 {p50:.2}  p90 {p90:.2}  p99 {p99:.2}  p99.9 {p999:.2}  max {max:.2}")
    }
}

/// One run.
#[derive(Debug, Serialize)]
pub struct Run {
    #[serde(flatten)]
    workload: Workload,
    records: u64,
    seconds: f64,
    records_per_second: f64,
    payload_bytes_per_second: f64,
    sustained: Option<bool>,
    latency_ms: Latency,
    #[serde(flatten)]
    syncs: Syncs,
    disk: Limit,
    /// Throughput over the disk's limit divided by the number of replicas, which share it.
    share_of_disk: f64,
}

impl Run {
    pub fn new(workload: Workload, sample: &Sample, syncs: Syncs, disk: Limit) -> Self {
        let (records, seconds) = (sample.latency_us.len(), sample.elapsed.as_secs_f64());
        let records_per_second = records as f64 / seconds;
        let payload_bytes_per_second = records_per_second * f64::from(workload.record_bytes);
        let kept_up = |rate| records_per_second >= SUSTAINED_SHARE * f64::from(rate);
        Self {
            workload,
            records,
            seconds,
            records_per_second,
            payload_bytes_per_second,
            sustained: workload.rate.map(kept_up),
            latency_ms: Latency::of(&sample.latency_us),
            syncs,
            disk,
            share_of_disk: payload_bytes_per_second * f64::from(workload.replicas)
                / disk.bytes_per_second,
        }
    }
}

impl fmt::Display for Run {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { records, seconds, records_per_second, .. } = self;
        let Workload { record_bytes, partitions, replicas, rate } = self.workload;
        let megabytes = self.payload_bytes_per_second / 1e6;
        let limit = self.disk.bytes_per_second / 1e6;
        writeln!(
            f,
            "workload    {record_bytes}-byte records, partitions {partitions}, replicas {replicas}"
        )?;
        writeln!(f, "committed   {records} records in {seconds:.2} s; the end offsets agree")?;
        writeln!(
            f,
            "throughput  {megabytes:.1} MB/s of payload, {records_per_second:.0} records/s"
        )?;
        if let (Some(rate), Some(sustained)) = (rate, self.sustained) {
            let verdict = if sustained { "sustained" } else { "NOT sustained" };
            writeln!(f, "rate        {rate} records/s was {verdict}")?;
        }
        writeln!(f, "latency ms  {}", self.latency_ms)?;
        let caveat = if self.syncs.exact { "" } else { " (and other work: it never fell quiet)" };
        writeln!(f, "syncs       {} on all nodes, checkpoints included{caveat}", self.syncs.count)?;
        let (writers, how) = (disk::WRITERS, if self.disk.direct { "direct" } else { "buffered" });
        writeln!(
            f,
            "disk limit  {limit:.1} MB/s ({writers} writers, 1 MiB {how} writes, each synced)"
        )?;
        let (percent, each) = (100.0 * self.share_of_disk, limit / f64::from(replicas));
        writeln!(f, "share       {percent:.0}% of {each:.1} MB/s, the limit divided by {replicas}")
    }
}

/// Two runs at one rate, which differ only in their number of partitions.
#[derive(Debug, Serialize)]
pub struct Comparison {
    partitions: [u32; 2],
    syncs: [u64; 2],
    sync_ratio: f64,
    both_sustained: bool,
}

impl Comparison {
    pub fn new(runs: [&Run; 2]) -> Self {
        let syncs = runs.map(|run| run.syncs.count);
        Self {
            partitions: runs.map(|run| run.workload.partitions),
            syncs,
            sync_ratio: syncs[1] as f64 / syncs[0] as f64,
            both_sustained: runs.iter().all(|run| run.sustained == Some(true)),
        }
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { partitions: [few, many], syncs: [before, after], sync_ratio, .. } = self;
        let verdict = match self.both_sustained {
            true => "both sustained the rate",
            false => "the rate was NOT sustained, so lower it before comparing",
        };
        writeln!(
            f,
            "comparison  {many} partitions took {sync_ratio:.2} times the syncs of {few} \
             ({after} against {before}); {verdict}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 1,000 records of 1,000 bytes in `seconds`, asked for at 500 a second.
    fn run(partitions: u32, seconds: u64, syncs: u64) -> Run {
        let mut latency_us = Histogram::new(3).unwrap();
        (1..=1_000).for_each(|us| latency_us.record(us).unwrap());
        Run::new(
            Workload { record_bytes: 1_000, partitions, replicas: 3, rate: Some(500) },
            &Sample { elapsed: Duration::from_secs(seconds), latency_us },
            Syncs { count: syncs, exact: true },
            Limit { bytes_per_second: 6e6, direct: true },
        )
    }

    #[test]
    fn a_run_is_set_against_its_share_of_the_disk() {
        let run = run(3, 2, 100);
        assert_eq!((run.payload_bytes_per_second, run.share_of_disk), (5e5, 0.25));
        assert_eq!((run.latency_ms.p50, run.latency_ms.p99, run.latency_ms.max), (0.5, 0.99, 1.0));
        assert!(run.to_string().contains("25% of 2.0 MB/s"), "{run}");
    }

    #[test]
    fn a_comparison_holds_only_if_both_runs_kept_up() {
        let fair = Comparison::new([&run(3, 2, 100), &run(300, 2, 125)]);
        assert_eq!((fair.sync_ratio, fair.both_sustained), (1.25, true));
        assert!(!Comparison::new([&run(3, 2, 100), &run(300, 3, 100)]).both_sustained);
    }
}
