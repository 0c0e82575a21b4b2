//! A group's log as openraft's storage.
//!
//! openraft stops for good at any error, so a read that meets damage does not fail: it
//! waits until the entry has been mended or truncated.

use std::{
    fmt::Debug,
    io,
    ops::{Bound, Range, RangeBounds, RangeInclusive},
    sync::Arc,
};

use asof_log::{Done, Entry, LogIndex};
use futures_util::{Stream, TryStreamExt, stream};
use openraft::{
    EntryPayload, LogState, RaftLogReader,
    storage::{IOFlushed, RaftLogStorage},
};

use crate::{
    env::durably,
    replica::Local,
    types::{self, RaftEntry, RaftLogId, RaftVote, Types},
};

/// How much one read, and so one replication request, gathers.
pub(crate) const READ_BYTES: usize = 2 << 20;

#[derive(Clone)]
pub(crate) struct Storage(pub Arc<Local>);

impl Storage {
    /// The entries of `range` that are held, a bounded number in memory at a time.
    pub(crate) fn stream(
        &self,
        range: Range<LogIndex>,
    ) -> impl Stream<Item = io::Result<RaftEntry>> + Send + use<> {
        let (local, end) = (self.0.clone(), range.end);
        stream::try_unfold((local, range.start), move |(local, start)| async move {
            if start >= end {
                return Ok(None);
            }
            let entries = local.read_patiently(start..end, READ_BYTES).await?;
            let next = entries.last().map(|last| LogIndex(last.id.index.0 + 1));
            let entries = stream::iter(entries.into_iter().map(types::raft_entry));
            io::Result::Ok(next.map(|next| (entries, (local, next))))
        })
        .try_flatten()
    }
}

/// A membership starts a segment: a fold begins with one, and all before it may soon be dropped.
pub(crate) fn append(local: &Local, mut entries: Vec<Entry>, done: Done) {
    if let Some(at) = entries.iter().rposition(types::is_membership) {
        let rest = entries.split_off(at);
        // `done` hears of a failure here, as the store fails everything after one.
        local.append(std::mem::replace(&mut entries, rest), Box::new(drop));
        local.log.roll();
    }
    local.append(entries, done);
}

fn index_range(range: &impl RangeBounds<u64>) -> Range<LogIndex> {
    let start = match range.start_bound() {
        Bound::Included(&index) => index,
        Bound::Excluded(&index) => index.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&index) => index.saturating_add(1),
        Bound::Excluded(&index) => index,
        Bound::Unbounded => u64::MAX,
    };
    LogIndex(start)..LogIndex(end)
}

impl RaftLogReader<Types> for Storage {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<RaftEntry>> {
        self.stream(index_range(&range)).try_collect().await
    }

    async fn entries_stream<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> impl Stream<Item = io::Result<RaftEntry>> + Send {
        self.stream(index_range(&range))
    }

    async fn limited_get_log_entries(
        &mut self,
        start: u64,
        end: u64,
    ) -> io::Result<Vec<RaftEntry>> {
        let range = LogIndex(start)..LogIndex(end);
        let (entries, reservation) = match self.0.log.cached(range.clone(), READ_BYTES) {
            Some(entries) => (entries, None),
            None => self.0.read_for_follower(range).await?,
        };
        if entries.first().is_none_or(|first: &Entry| first.id.index.0 != start) {
            return Ok(Vec::new());
        }
        let reservation = reservation.map(Arc::new);
        let reserve = |mut entry: RaftEntry| {
            if let EntryPayload::Normal(command) = &mut entry.payload {
                command.reservation.clone_from(&reservation);
            }
            entry
        };
        entries.into_iter().map(|entry| types::raft_entry(entry).map(reserve)).collect()
    }

    async fn read_vote(&mut self) -> io::Result<Option<RaftVote>> {
        Ok(self.0.log.vote().map(types::raft_vote))
    }

    async fn get_key_log_ids(
        &mut self,
        range: RangeInclusive<RaftLogId>,
    ) -> io::Result<Vec<RaftLogId>> {
        let (first, last) = range.into_inner();
        let ends = self.0.log.term_ends().into_iter().map(types::raft_id);
        let earlier = ends.filter(|end| *end >= first && end.leader_id < last.leader_id);
        Ok(earlier.chain([last]).collect())
    }
}

impl RaftLogStorage<Types> for Storage {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        Ok(LogState {
            last_purged_log_id: self.0.log.purged().map(types::raft_id),
            last_log_id: self.0.log.last_id().map(types::raft_id),
        })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &RaftVote) -> io::Result<()> {
        durably(|done| self.0.log.save_vote(types::log_vote(vote), done)).await
    }

    async fn save_committed(&mut self, committed: Option<RaftLogId>) -> io::Result<()> {
        if let Some(committed) = committed {
            self.0.log.set_committed(LogIndex(committed.index));
        }
        Ok(())
    }

    async fn read_committed(&mut self) -> io::Result<Option<RaftLogId>> {
        Ok(self.0.log.committed().map(types::raft_id))
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = RaftEntry> + Send,
    {
        let entries = entries.into_iter().map(types::log_entry).collect();
        append(&self.0, entries, Box::new(|result| flushed.io_completed(result)));
        Ok(())
    }

    async fn truncate_after(&mut self, last: Option<RaftLogId>) -> io::Result<()> {
        let from = LogIndex(last.map_or(0, |last| last.index + 1));
        let truncated = durably(|done| self.0.log.truncate_from(from, done));
        // Damage that was cut off needs no mending.
        self.0.wake();
        truncated.await
    }

    async fn purge(&mut self, through: RaftLogId) -> io::Result<()> {
        durably(|done| self.0.log.purge_through(types::log_id(through), done)).await
    }
}
