//! One answer to a scrape, in the OpenMetrics text format. No I/O.
//!
//! Invariant: no metric has more than [`MAX_SERIES`] series, and what is left out is counted.

use std::cmp::Reverse;

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        family::Family,
        gauge::{ConstGauge, Gauge},
    },
    registry::{Metric, Registry},
};

const MAX_SERIES: usize = 1_000;

pub(crate) struct Page {
    registry: Registry,
    omitted: Vec<([String; 1], u64)>,
}

fn signed(value: impl TryInto<i64>) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}

impl Page {
    pub(crate) fn new() -> Self {
        Self { registry: Registry::with_prefix("asof"), omitted: Vec::new() }
    }

    pub(crate) fn add(&mut self, name: &str, help: &str, metric: impl Metric) {
        self.registry.register(name, help, metric);
    }

    pub(crate) fn gauge(&mut self, name: &str, help: &str, value: impl TryInto<i64>) {
        self.add(name, help, ConstGauge::new(signed(value)));
    }

    /// A gauge with labels. Of too many series, the greatest are kept.
    pub(crate) fn gauges<const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        labels: [&'static str; N],
        series: impl IntoIterator<Item = ([String; N], u64)>,
    ) {
        let mut series: Vec<_> = series.into_iter().collect();
        if let Some(extra @ 1..) = series.len().checked_sub(MAX_SERIES) {
            self.omitted.push(([format!("asof_{name}")], extra as u64));
            series.sort_by_key(|&(_, value)| Reverse(value));
            series.truncate(MAX_SERIES);
        }
        let family = Family::<Vec<(&'static str, String)>, Gauge>::default();
        for (values, value) in series {
            family.get_or_create(&labels.into_iter().zip(values).collect()).set(signed(value));
        }
        self.add(name, help, family);
    }

    pub(crate) fn finish(mut self) -> String {
        let omitted = std::mem::take(&mut self.omitted);
        self.gauges("omitted_series", "Series left out of this page", ["metric"], omitted);
        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode(&mut text, &self.registry);
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_too_many_series_the_greatest_are_kept_and_the_rest_counted() {
        let mut page = Page::new();
        let count = MAX_SERIES as u64 + 7;
        page.gauges("lag", "", ["group"], (0..count).map(|n| ([n.to_string()], n)));
        let text = page.finish();
        assert_eq!(text.lines().filter(|line| line.starts_with("asof_lag{")).count(), MAX_SERIES);
        assert!(text.contains("asof_lag{group=\"7\"} 7\n") && !text.contains("{group=\"6\"}"));
        assert!(text.contains("asof_omitted_series{metric=\"asof_lag\"} 7\n"), "{text}");
    }
}
