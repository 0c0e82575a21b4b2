//! Where retention would put a partition's start, and when the log before it is worth dropping.

use std::time::Duration;

use asof_log::LogIndex;
use asof_proto::Offset;
use asof_raft::Unreadable;
use tokio::time::Instant;

use super::Partition;
use crate::catalog::settings::Retention;

/// A small partition folds once its trimmed records outweigh the rest, and are at least this.
const SMALL_FOLD_BYTES: u64 = 1 << 20;

/// The last fold that this replica led.
#[derive(Clone, Copy)]
pub(super) struct LastFold {
    pub at: Instant,
    pub trimmed_bytes: u64,
}

impl Partition {
    /// The first offset that `retention` keeps. A record goes only with all those before it, and
    /// only once the relay owes nothing for them.
    pub(crate) async fn retained_start(
        &self,
        retention: Retention,
        now_ms: i64,
    ) -> Result<Offset, Unreadable> {
        let position = self.position();
        let mut start = position.start;
        if let Some(bytes) = retention.max_bytes {
            start = start.max(self.ledger.state.lock().start_keeping(bytes).unwrap_or(start));
        }
        if let Some(age_ms) = retention.max_age_ms.filter(|_| start < position.end) {
            self.wait_for_end(position.end).await?;
            let oldest_ms = now_ms.saturating_sub_unsigned(age_ms);
            let kept = self.find_time(oldest_ms).await?;
            start = start.max(kept.map_or(position.end, |kept| kept.min(position.end)));
        }
        Ok(start.min(self.ledger.state.lock().trim_limit()))
    }

    pub(crate) fn is_fold_due(&self, retention: Retention) -> bool {
        let last = *self.ledger.last_fold.lock();
        let state = self.ledger.state.lock();
        let waste = state.freed_bytes().saturating_sub(last.trimmed_bytes);
        let is_overdue = last.at.elapsed() >= Duration::from_millis(retention.reclaim_after_ms);
        let enough =
            state.retained_bytes().max(SMALL_FOLD_BYTES).min(retention.reclaim_after_bytes);
        waste >= enough || (waste > 0 && is_overdue)
    }
}

impl super::gate::Gate {
    /// Drops the front of the log, as far as no reader can be served from it. Whether that was done.
    pub(super) async fn fold(&self, term: asof_log::Term) -> bool {
        // With everything applied, no record can lie beyond what the search sees.
        if self.replica.apply_whole_log().await.is_err() {
            return false;
        }
        let (start, first_stretch, trimmed_bytes) = {
            let state = self.ledger.state.lock();
            (state.original_start(), state.compacted.first_index(), state.freed_bytes())
        };
        let Ok(first_original) = self.replica.find_offset(start).await else { return false };
        let first_kept = first_original.into_iter().chain(first_stretch).min();
        let through = first_kept.map(|kept| LogIndex(kept.0.saturating_sub(1)));
        let is_done = self.replica.fold(term, through).await.is_ok();
        if is_done {
            *self.ledger.last_fold.lock() = LastFold { at: Instant::now(), trimmed_bytes };
        }
        is_done
    }
}
