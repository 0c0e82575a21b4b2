//! When a round is worth its cost, which is to read and write all that survives.

use crate::catalog::settings::Compaction;

/// What a round would find.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Backlog {
    /// What earlier rounds kept.
    pub clean_bytes: u64,
    /// What no round has seen.
    pub dirty_bytes: u64,
    /// How long ago the first of that was written.
    pub age_ms: u64,
}

impl Backlog {
    /// As in Kafka, where records wait for their segment to be rolled by size or by age.
    pub(crate) fn is_due(self, rules: &Compaction) -> bool {
        let Self { clean_bytes, dirty_bytes, age_ms } = self;
        let is_ripe = dirty_bytes >= rules.after_bytes || age_ms >= rules.after_ms;
        let is_worth = dirty_bytes as f64 >= rules.dirty_ratio * (clean_bytes + dirty_bytes) as f64;
        dirty_bytes > 0 && (is_ripe && is_worth || age_ms >= rules.max_lag_ms)
    }
}
