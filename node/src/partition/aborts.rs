//! Which of a partition's batches were aborted, for a log of any length, in bounded memory.
//!
//! The latest aborted transactions are in the partition's state. When there are enough of them
//! they become an *archive*, which is stored in the log with the last one's marker, and so is
//! replicated, repaired and dropped with the records that it speaks of. The state keeps
//! *shelves*: where each run of archives is, and which offsets it may concern.

use std::{io, ops::Range};

use asof_proto::{Offset, batch::Batch};
use asof_raft::Unreadable;

use super::{
    Partition,
    command::{self, Action},
};
use crate::wire::{AbortArchive, AbortIndex, AbortShelf, AbortedTransaction, note};

const ARCHIVE_TRANSACTIONS: usize = 128;
const MAX_SHELVES: usize = 512;

/// Aborted transactions, in order of producer and offset.
#[derive(Clone, Debug, Default)]
pub(crate) struct Aborts(Vec<AbortedTransaction>);

impl Aborts {
    /// The aborted transaction that `batch` is part of, or is the marker of.
    pub(crate) fn find(&self, batch: &Batch) -> Option<AbortedTransaction> {
        let producer = batch.stamp().filter(|_| batch.is_transactional())?.id;
        let offset = batch.base_offset().0;
        let at = self.0.partition_point(|it| (it.producer, it.last) < (producer, offset));
        self.0.get(at).copied().filter(|it| it.producer == producer && it.first <= offset)
    }

    pub(crate) fn contains(&self, batch: &Batch) -> bool {
        self.find(batch).is_some()
    }
}

impl From<Vec<AbortedTransaction>> for Aborts {
    fn from(mut aborted: Vec<AbortedTransaction>) -> Self {
        aborted.sort_unstable_by_key(|it| (it.producer, it.last));
        Self(aborted)
    }
}

impl From<Aborts> for Vec<AbortedTransaction> {
    fn from(aborts: Aborts) -> Self {
        aborts.0
    }
}

impl AbortIndex {
    /// What the marker of `next` must carry.
    pub(super) fn archive_with(&self, next: AbortedTransaction) -> Option<AbortArchive> {
        (self.recent.len() + 1 >= ARCHIVE_TRANSACTIONS).then(|| AbortArchive {
            aborted: self.recent.iter().copied().chain([next]).collect(),
            previous: self.shelves.last().map(|shelf| shelf.newest),
        })
    }

    pub(super) fn add(&mut self, aborted: AbortedTransaction, archive: Option<&AbortArchive>) {
        let Some(archive) = archive else { return self.recent.push(aborted) };
        self.recent.clear();
        let first = archive.aborted.iter().map(|it| it.first).fold(aborted.first, u64::min);
        let (oldest, newest) = (aborted.last, aborted.last);
        self.shelves.push(AbortShelf { oldest, newest, count: 1, first });
        let joined_count = |at: &usize| self.shelves[at - 1].count + self.shelves[*at].count;
        if self.shelves.len() > MAX_SHELVES
            && let Some(at) = (1..self.shelves.len()).min_by_key(joined_count)
        {
            let (later, kept) = (self.shelves.remove(at), &mut self.shelves[at - 1]);
            (kept.newest, kept.first) = (later.newest, kept.first.min(later.first));
            kept.count += later.count;
        }
    }

    /// Forgets the transactions that ended before `offset`, whose batches are gone.
    pub(super) fn forget_before(&mut self, offset: Offset) {
        self.floor = self.floor.max(offset.0);
        self.recent.retain(|it| it.last >= offset.0);
        self.shelves.retain(|shelf| shelf.newest >= offset.0);
    }

    fn search(&self, offsets: Range<u64>) -> Option<Search> {
        let may_concern = |it: &&AbortShelf| it.newest >= offsets.start && it.first < offsets.end;
        let shelves = self.shelves.iter().filter(may_concern).copied().collect();
        let mut search = Search { offsets, shelves, found: Vec::new() };
        search.keep(&self.recent);
        (search.offsets.start >= self.floor).then_some(search)
    }
}

/// A look-up that may need archives read for it.
struct Search {
    offsets: Range<u64>,
    /// What is left to read.
    shelves: Vec<AbortShelf>,
    found: Vec<AbortedTransaction>,
}

impl Search {
    fn keep(&mut self, aborted: &[AbortedTransaction]) {
        let Range { start, end } = self.offsets;
        self.found.extend(aborted.iter().filter(|it| it.last >= start && it.first < end));
    }

    fn wanted(&self) -> Option<Offset> {
        self.shelves.last().map(|shelf| Offset(shelf.newest))
    }

    fn supply(&mut self, archive: &AbortArchive) {
        self.keep(&archive.aborted);
        let Some(shelf) = self.shelves.pop() else { return };
        let rest = shelf.oldest.max(self.offsets.start)..shelf.newest;
        let previous = archive.previous.filter(|previous| rest.contains(previous));
        self.shelves.extend(previous.map(|newest| AbortShelf { newest, ..shelf }));
    }
}

impl Partition {
    /// The aborted transactions that overlap `offsets`, which must be stable. Fails if some of
    /// those offsets have been trimmed or compacted meanwhile.
    pub(crate) async fn aborted(&self, offsets: Range<Offset>) -> Result<Aborts, Unreadable> {
        let search =
            self.ledger.state.lock().transactions.aborts.search(offsets.start.0..offsets.end.0);
        let mut search = search.ok_or_else(|| gone(offsets.start))?;
        while let Some(offset) = search.wanted() {
            search.supply(&self.archive_at(offset).await?);
        }
        Ok(search.found.into())
    }

    /// The aborted transactions of these stable batches, which are in order and wanted `from` on.
    pub(crate) async fn aborts_among(
        &self,
        batches: &[Batch],
        from: Offset,
    ) -> Result<Aborts, Unreadable> {
        let first = batches.iter().find(|batch| batch.is_transactional());
        let Some((first, last)) = first.zip(batches.last()) else { return Ok(Aborts::default()) };
        Box::pin(self.aborted(first.base_offset().max(from)..last.end_offset())).await
    }

    async fn archive_at(&self, offset: Offset) -> Result<AbortArchive, Unreadable> {
        self.wait_for_end(offset.plus(1)).await?;
        let index = self.replica.find_offset(offset).await?.ok_or_else(|| gone(offset))?;
        let entries = self.replica.read(index, 1).await?;
        let entry = entries.first().filter(|it| it.records.is_some_and(|it| it.first == offset));
        let body = entry.ok_or_else(|| gone(offset))?.body.bytes().clone();
        let (_, Action::Records { notes, .. }) = command::decode(body).map_err(Unreadable::Io)?
        else {
            return Err(gone(offset));
        };
        let archive = notes.into_iter().find_map(|note| match note.kind? {
            note::Kind::Ended(ended) => ended.archive,
            _ => None,
        });
        archive.ok_or_else(|| gone(offset))
    }
}

fn gone(offset: Offset) -> Unreadable {
    Unreadable::Io(io::Error::other(format!("the transactions at offset {offset} have just gone")))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    #[test]
    fn every_abort_is_found_though_memory_is_bounded() {
        let (mut index, mut log, mut all) = (AbortIndex::default(), BTreeMap::new(), Vec::new());
        for n in 0..(3 * MAX_SHELVES * ARCHIVE_TRANSACTIONS + 5) as u64 {
            let (last, span) = (50_000 + 3 * n, if n % 1009 == 0 { 40_000 } else { 1 + n % 7 });
            let aborted = AbortedTransaction { producer: n as i64, first: last - span, last };
            let archive = index.archive_with(aborted);
            index.add(aborted, archive.as_ref());
            log.extend(archive.map(|archive| (last, archive)));
            all.push(aborted);
        }
        assert_eq!((index.recent.len(), index.shelves.len()), (5, MAX_SHELVES));
        assert!(index.shelves.iter().all(|shelf| shelf.count <= 6));

        index.forget_before(Offset(100_000));
        log.retain(|&offset, _| offset >= 100_000);
        assert!(index.search(99_999..100_001).is_none());
        for start in (100_000..650_000).step_by(9_973) {
            let mut search = index.search(start..start + 500).unwrap();
            while let Some(offset) = search.wanted() {
                search.supply(&log[&offset.0]);
            }
            let expected = all.iter().filter(|it| it.last >= start && it.first < start + 500);
            assert_eq!(Aborts::from(search.found).0, expected.copied().collect::<Vec<_>>());
        }
    }
}
