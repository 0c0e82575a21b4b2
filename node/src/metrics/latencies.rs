//! A histogram of durations that can be read back, which the library's own cannot.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder, NoLabelSet},
    metrics::MetricType,
};

/// The first bucket's bound. Each doubles the one before, up to 16 seconds, and the last has none.
const FIRST_BOUND_NS: u64 = 250_000;
const BUCKETS: usize = 18;

#[derive(Debug, Default)]
struct Counts {
    buckets: [AtomicU64; BUCKETS],
    sum_us: AtomicU64,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Latencies(Arc<Counts>);

impl Latencies {
    pub(super) fn observe(&self, took: Duration) {
        let fits = |&bucket: &usize| took <= Duration::from_nanos(FIRST_BOUND_NS << bucket);
        self.0.buckets[(0..BUCKETS).find(fits).unwrap_or(BUCKETS - 1)].fetch_add(1, Relaxed);
        self.0.sum_us.fetch_add(took.as_micros() as u64, Relaxed);
    }

    pub(super) fn counts(&self) -> Vec<u64> {
        self.0.buckets.iter().map(|count| count.load(Relaxed)).collect()
    }
}

impl EncodeMetric for Latencies {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        let bounds = (0..BUCKETS - 1).map(|bucket| (FIRST_BOUND_NS << bucket) as f64 / 1e9);
        let buckets: Vec<_> = bounds.chain([f64::INFINITY]).zip(self.counts()).collect();
        let count = buckets.iter().map(|(_, count)| count).sum();
        let sum = self.0.sum_us.load(Relaxed) as f64 / 1e6;
        encoder.encode_histogram::<NoLabelSet>(sum, count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}

#[cfg(test)]
mod tests {
    use super::{super::page::Page, *};

    #[test]
    fn a_duration_counts_in_every_bucket_that_holds_it() {
        let (latencies, mut page) = (Latencies::default(), Page::new());
        for micros in [250, 251, 60_000_000] {
            latencies.observe(Duration::from_micros(micros));
        }
        page.add("t", "", latencies);
        let text = page.finish();
        for (bound, count) in [("0.00025", 1), ("0.0005", 2), ("16.384", 2), ("+Inf", 3)] {
            assert!(text.contains(&format!("asof_t_bucket{{le=\"{bound}\"}} {count}\n")), "{text}");
        }
        assert!(text.contains("asof_t_sum 60.000501\nasof_t_count 3\n"), "{text}");
    }
}
