//! Finding a record by its timestamp.

use std::{io, ops::Range};

use asof_log::LogIndex;
use asof_proto::Offset;
use asof_raft::Unreadable;

use super::Partition;

fn catching_up() -> Unreadable {
    Unreadable::Io(io::Error::other("this replica is catching up"))
}

impl Partition {
    /// The first retained record whose timestamp is at least `timestamp`.
    pub(crate) async fn find_time(&self, timestamp: i64) -> Result<Option<Offset>, Unreadable> {
        self.find_time_from(Offset(0), timestamp).await
    }

    /// The same, among the records from an offset on.
    pub(crate) async fn find_time_from(
        &self,
        mut from: Offset,
        timestamp: i64,
    ) -> Result<Option<Offset>, Unreadable> {
        loop {
            let (stretch, original) = {
                let state = self.ledger.state.lock();
                from = from.max(state.start);
                (state.compacted.reaching(from, timestamp), state.original_start())
            };
            if let Some(stretch) = stretch {
                from = stretch.end;
                match self.scan(stretch, None, timestamp).await? {
                    None => continue,
                    found => return Ok(found),
                }
            }
            from = from.max(original);
            let found = self.find_original(from, timestamp).await?;
            let is_whole = found.is_none() || self.holds_original(from).await?;
            // Or else the entries may have been dropped during the search.
            if self.ledger.state.lock().original_start() <= from {
                return is_whole.then_some(found).ok_or_else(catching_up);
            }
        }
    }

    /// False if the log has skipped ahead, and the entries that say why are still to come.
    async fn holds_original(&self, offset: Offset) -> Result<bool, Unreadable> {
        let Some(index) = self.replica.find_offset(offset).await? else { return Ok(false) };
        let entry = self.replica.read(index, 0).await?.pop();
        Ok(entry.and_then(|entry| entry.records).is_some_and(|span| span.first <= offset))
    }

    async fn find_original(
        &self,
        from: Offset,
        timestamp: i64,
    ) -> Result<Option<Offset>, Unreadable> {
        let Some(first_match) = self.replica.find_time(timestamp).await? else { return Ok(None) };
        let Some(first_kept) = self.replica.find_offset(from).await? else { return Ok(None) };
        // The match may have been trimmed, and the index knows only of the first.
        self.scan(from..Offset(u64::MAX), Some(first_match.max(first_kept)), timestamp).await
    }

    async fn scan(
        &self,
        mut range: Range<Offset>,
        mut cursor: Option<LogIndex>,
        timestamp: i64,
    ) -> Result<Option<Offset>, Unreadable> {
        let unreadable = |error| Unreadable::Io(io::Error::other(error));
        while !range.is_empty() {
            let batches = self.page(range.start, &mut cursor).await?;
            let Some(end) = batches.last().map(|last| last.end_offset()) else {
                let at = self.position();
                if range.start < at.start {
                    range.start = at.start;
                    continue;
                } else if range.start < at.compacted {
                    return Err(catching_up());
                }
                break;
            };
            for batch in batches {
                for record in batch.records().map_err(unreadable)? {
                    let (offset, record) = record.map_err(unreadable)?;
                    if offset >= range.start && record.timestamp >= timestamp {
                        return Ok(Some(offset));
                    }
                }
            }
            range.start = end;
            tokio::task::consume_budget().await;
        }
        Ok(None)
    }
}
