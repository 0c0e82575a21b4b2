//! The counts that a node keeps, as metrics.

use prometheus_client::metrics::{counter::Counter, family::Family};

use super::{Metrics, Page};

impl Metrics {
    pub(crate) fn add_process(&self, page: &mut Page) {
        let version = [([env!("CARGO_PKG_VERSION").to_owned()], 1)];
        page.gauges("build_info", "The release that this node runs", ["version"], version);
        page.gauge("start_time_seconds", "When this node started", self.started_ms / 1000);
        let expiries = self.certificates.get().into_iter().flat_map(|it| it.expiries());
        let expiries = expiries.map(|(name, at)| ([name.to_owned()], at));
        let help = "When a certificate in use expires";
        page.gauges("certificate_expiry_time_seconds", help, ["certificate"], expiries);
    }

    pub(crate) fn add_writes(&self, page: &mut Page) {
        let outcomes = Family::<_, Counter>::default();
        for (outcome, count) in
            [("committed", &self.committed), ("refused", &self.refused), ("unknown", &self.unknown)]
        {
            outcomes.get_or_create(&[("outcome", outcome)]).inc_by(count.get());
        }
        page.add("appends", "Batches that clients gave this node", outcomes);
        page.add("refusals", "Those that were refused", self.refusals.clone());
        page.add("committed_records", "Records of those that committed", self.records.clone());
        page.add("committed_bytes", "Bytes of those that committed", self.bytes.clone());
        page.add(
            "commit_duration_seconds",
            "From admission's start to commit",
            self.commits.clone(),
        );
    }

    pub(crate) fn add_disk(&self, page: &mut Page) {
        if let Some(metered) = self.disk.get() {
            page.gauge("disk_size_bytes", "The size of its file system", metered.disk.size_bytes());
            page.add("sync_duration_seconds", "Syncs of the disk", metered.syncs.clone());
        }
    }
}
