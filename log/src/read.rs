//! Reading and searching one group's log.
//!
//! Invariant: the disk is read with no lock held, and what was read counts only if the log still
//! holds it afterwards. So a race with a truncation, purge or removal is never taken for damage.

use std::ops::Range;

use asof_proto::Offset;
use parking_lot::MutexGuard;

use crate::error::ReadError;
use crate::group::GroupLog;
use crate::index;
use crate::live::{Budget, Goal, Live};
use crate::segment::{Cursor, Segment, SegmentId};
use crate::types::{Entry, LogIndex};
use crate::walker::Walker;

impl GroupLog {
    pub(crate) fn present(&self) -> Result<MutexGuard<'_, Live>, ReadError> {
        Some(self.group.live.lock()).filter(|live| !live.removed).ok_or(ReadError::Removed)
    }

    /// Releases `live`, and starts a walk of `segment`.
    pub(crate) fn walk(
        &self,
        live: MutexGuard<'_, Live>,
        segment: Segment,
        is_early: impl Fn(&Cursor) -> bool,
    ) -> std::io::Result<Walker> {
        let floor = live.state.extent().start;
        drop(live);
        Walker::seek(&self.shared.files, self.shared.secret, segment, floor, is_early)
    }

    /// Writes the index points that a walk passed and the index lacks.
    pub(crate) fn mend_index(&self, walker: Walker) {
        let (files, secret, segment) = (&self.shared.files, self.shared.secret, walker.segment.id);
        let result = index::lacking(files, secret, segment, walker.noted).and_then(|points| {
            if points.is_empty() {
                return Ok(());
            }
            let _writing = self.group.writing.lock();
            let exists = self.group.live.lock().state.has_segment(segment);
            if exists { index::write(files, secret, segment, &points) } else { Ok(()) }
        });
        if let Err(error) = result {
            tracing::debug!(%error, group = %segment.group, "cannot mend a segment's index");
        }
    }

    /// Fails with the damage, unless the entry has left the log since it was read.
    pub(crate) fn report(&self, segment: SegmentId, index: LogIndex) -> Result<(), ReadError> {
        let damaged = self.present()?.mark_damaged(segment, index);
        damaged.map_or(Ok(()), |id| Err(ReadError::Damaged(id)))
    }

    /// What [`read`](Self::read) would return, if memory can tell.
    pub fn cached(&self, range: Range<LogIndex>, max_bytes: usize) -> Option<Vec<Entry>> {
        let live = self.present().ok()?;
        let range = live.clamp(&range);
        let mut entries = Vec::new();
        if !range.is_empty() {
            if range.start < live.tail_start() {
                return None;
            }
            live.copy_tail(range, &mut Budget::new(max_bytes), &mut entries);
        }
        Some(entries)
    }

    /// The held entries of `range`, as many as have `max_bytes` of bodies, but at least one.
    /// Stops short before a damaged entry, and fails if the first is. Blocks.
    pub fn read(&self, range: Range<LogIndex>, max_bytes: usize) -> Result<Vec<Entry>, ReadError> {
        let mut entries: Vec<Entry> = Vec::new();
        let mut budget = Budget::new(max_bytes);
        let mut truncations = None;
        loop {
            let live = self.present()?;
            let mut wanted = live.clamp(&range);
            let truncated = truncations.replace(live.truncations) != Some(live.truncations);
            match entries.last().map(|last| last.id.index.next()) {
                Some(next) if !truncated && next >= wanted.start => wanted.start = next,
                // What has been read so far may not join up with the log as it is now.
                _ => (entries, budget) = (Vec::new(), Budget::new(max_bytes)),
            }
            let segment = live.state.segment_of(wanted.start).copied();
            let Some(segment) = segment.filter(|_| !wanted.is_empty() && !budget.spent) else {
                return Ok(entries);
            };
            if wanted.start >= live.tail_start() {
                live.copy_tail(wanted, &mut budget, &mut entries);
                return Ok(entries);
            }
            let end = wanted.end.min(segment.tip.index).min(live.tail_start());
            let mut walker = self.walk(live, segment, |at| at.index <= wanted.start)?;
            let earlier = entries.len();
            let mut bad = read_run(&mut walker, wanted.start..end, &mut budget, &mut entries)?;
            // A reader that got all it had room for will be back for more.
            if budget.spent {
                walker.prefetch();
            }
            self.mend_index(walker);

            let live = self.present()?;
            if Some(live.truncations) != truncations {
                continue;
            }
            let misnamed = |entry: &Entry| {
                live.state.holds(segment.id, entry.id.index)
                    && live.state.id_at(entry.id.index) != Some(entry.id)
            };
            if let Some(at) = entries[earlier..].iter().position(misnamed) {
                bad = Some(entries[earlier + at].id.index);
                entries.truncate(earlier + at);
            }
            drop(live);
            match bad.map(|index| self.report(segment.id, index)) {
                Some(Err(ReadError::Damaged(_))) if !entries.is_empty() => return Ok(entries),
                Some(Err(error)) => return Err(error),
                Some(Ok(())) | None => {}
            }
        }
    }

    /// The first entry whose records end after `offset`. Blocks.
    pub fn find_offset(&self, offset: Offset) -> Result<Option<LogIndex>, ReadError> {
        self.cached_offset(offset)
            .map_or_else(|| self.find(Goal::Offset(offset)), |at| Ok(Some(at)))
    }

    /// What [`find_offset`](Self::find_offset) would find, if memory can tell.
    pub fn cached_offset(&self, offset: Offset) -> Option<LogIndex> {
        let (index, certain) = self.group.live.lock().search_tail(Goal::Offset(offset))?;
        certain.then_some(index)
    }

    /// The first entry that has a record at or after `timestamp`. Blocks.
    pub fn find_time(&self, timestamp: i64) -> Result<Option<LogIndex>, ReadError> {
        self.find(Goal::Time(timestamp))
    }

    fn find(&self, goal: Goal) -> Result<Option<LogIndex>, ReadError> {
        // No entry before `from` meets the goal.
        let (mut from, mut truncations) = (LogIndex(0), None);
        loop {
            let live = self.present()?;
            if truncations.replace(live.truncations) != Some(live.truncations) {
                from = LogIndex(0);
            }
            from = from.max(live.state.extent().start);
            let (segments, tail_start) = (&live.state.segments, live.tail_start());
            let skip = segments.partition_point(|s| s.tip.index <= from || !goal.within(s.reach));
            let candidate = segments[skip..].iter().find(|segment| goal.within(segment.tip.bounds));
            let Some(&segment) = candidate.filter(|s| from.max(s.id.first) < tail_start) else {
                return Ok(live.search_tail(goal).map(|(index, _)| index));
            };
            let end = segment.tip.index.min(tail_start);
            let is_early =
                |at: &Cursor| at.index <= from || at.index <= end && !goal.within(at.bounds);
            let mut walker = self.walk(live, segment, is_early)?;
            let mut index = from.max(walker.cursor.index);
            let mut outcome = None;
            while index < end {
                match walker.take(index)? {
                    Some(found) if !goal.met_by(found.head.records) => index = index.next(),
                    other => {
                        outcome = Some(other);
                        break;
                    }
                }
            }
            self.mend_index(walker);
            match outcome {
                Some(Some(_)) if self.present()?.state.holds(segment.id, index) => {
                    return Ok(Some(index));
                }
                Some(None) => self.report(segment.id, index)?,
                _ => from = index,
            }
        }
    }
}

/// Adds entries of `range` to `out` while they fit. Returns the first bad one.
fn read_run(
    walker: &mut Walker,
    range: Range<LogIndex>,
    budget: &mut Budget,
    out: &mut Vec<Entry>,
) -> std::io::Result<Option<LogIndex>> {
    for index in (range.start.0..range.end.0).map(LogIndex) {
        let Some(found) = walker.take(index)? else { return Ok(Some(index)) };
        if !budget.admit(found.head.body_bytes as usize) {
            break;
        }
        let Some(body) = walker.body(&found)? else { return Ok(Some(index)) };
        out.push(found.head.with(body));
    }
    Ok(None)
}
