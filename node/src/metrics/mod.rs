//! What a node tells Prometheus.
//!
//! Invariant: a write costs a few counters and one histogram, whatever its topic. All else is
//! worked out when it is asked for, from one report of each peer, in a bounded number of series.

mod latencies;
mod page;
mod report;

use std::sync::{Arc, OnceLock};

use asof_log::RealDisk;
use asof_proto::v1::{Activity, Committed, Refusal};
use prometheus_client::metrics::{counter::Counter, family::Family};
use tokio::{sync::Mutex, time::Instant};

use self::latencies::Latencies;
pub(crate) use self::page::Page;
use crate::{access::Certificates, call::CallError};

/// The counts that are kept as things happen.
#[derive(Default)]
pub(crate) struct Metrics {
    started_ms: i64,
    committed: Counter,
    refused: Counter,
    pub compactions: Counter,
    pub compaction_bytes: Counter,
    unknown: Counter,
    refusals: Family<[(&'static str, &'static str); 1], Counter>,
    records: Counter,
    bytes: Counter,
    commits: Latencies,
    disk: OnceLock<MeteredDisk>,
    certificates: OnceLock<Arc<Certificates>>,
    /// Held during a scrape, so that many at once cannot multiply its cost.
    pub scraping: Mutex<()>,
}

impl Metrics {
    pub(crate) fn new(started_ms: i64) -> Self {
        Self { started_ms, ..Self::default() }
    }

    pub(crate) fn activity(&self) -> Activity {
        Activity {
            records: self.records.get(),
            bytes: self.bytes.get(),
            failed_batches: self.refused.get() + self.unknown.get(),
            commits: self.commits.counts(),
        }
    }

    pub(crate) fn watch(&self, disk: MeteredDisk, certificates: Arc<Certificates>) {
        self.certificates.get_or_init(|| certificates);
        self.disk.get_or_init(|| disk);
    }

    /// Begins to time a client's batch of this size.
    pub(crate) fn append(&self, bytes: usize) -> TimedAppend<'_> {
        TimedAppend { metrics: self, bytes, began: Instant::now() }
    }
}

/// A client's batch that has no outcome yet.
pub(crate) struct TimedAppend<'a> {
    metrics: &'a Metrics,
    bytes: usize,
    began: Instant,
}

impl TimedAppend<'_> {
    pub(crate) fn ended(self, outcome: &Result<Committed, CallError>) {
        match outcome {
            Ok(committed) => self.committed(committed),
            Err(CallError::Refused(refusal)) => self.refused(refusal),
            Err(CallError::Unknown(_)) => _ = self.metrics.unknown.inc(),
        }
    }

    fn committed(self, committed: &Committed) {
        self.metrics.committed.inc();
        self.metrics.records.inc_by(committed.count.into());
        self.metrics.bytes.inc_by(self.bytes as u64);
        self.metrics.commits.observe(self.began.elapsed());
    }

    fn refused(self, refusal: &Refusal) {
        let reason = refusal.reason().as_str_name().trim_start_matches("REASON_");
        self.metrics.refused.inc();
        self.metrics.refusals.get_or_create(&[("reason", reason)]).inc();
    }
}

/// A real disk, and how long its syncs take.
pub(crate) struct MeteredDisk {
    pub disk: Arc<RealDisk>,
    syncs: Latencies,
}

impl MeteredDisk {
    pub(crate) fn new(disk: RealDisk) -> Self {
        let syncs = Latencies::default();
        let observed = syncs.clone();
        Self { disk: Arc::new(disk.on_sync(move |took| observed.observe(took))), syncs }
    }
}
