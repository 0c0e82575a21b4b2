//! What is known of one log without reading its entries. No I/O.
//!
//! Invariant: `segments` are contiguous, each holds an entry above `purged`, and `terms` covers
//! every entry that they hold.

use std::ops::Range;

use asof_proto::GroupId;

use crate::codec::wire_struct;
use crate::record::{Append, Change, Garbage};
use crate::segment::{Bounds, Place, Segment, SegmentId};
use crate::types::{LogId, LogIndex, Vote};

#[derive(Clone, Debug, Default)]
pub(crate) struct GroupState {
    /// A serial that tells this group from earlier ones of its name.
    pub birth: u64,
    pub vote: Option<Vote>,
    pub purged: Option<LogId>,
    pub committed: Option<LogId>,
    pub doubt: Option<LogId>,
    /// The first id of each run of entries with one term.
    terms: Vec<LogId>,
    pub segments: Vec<Segment>,
}
wire_struct!(GroupState { birth, vote, purged, committed, doubt, terms, segments });

impl GroupState {
    pub fn new(birth: u64) -> Self {
        Self { birth, ..Self::default() }
    }

    /// The indexes of the entries held.
    pub fn extent(&self) -> Range<LogIndex> {
        let floor = self.purged.map_or(LogIndex(0), |id| id.index.next());
        match (self.segments.first(), self.segments.last()) {
            (Some(first), Some(last)) => floor.max(first.id.first)..last.tip.index,
            _ => floor..floor,
        }
    }

    pub fn last_id(&self) -> Option<LogId> {
        self.id_at(self.extent().end.previous()?)
    }

    pub fn id_at(&self, index: LogIndex) -> Option<LogId> {
        if !self.extent().contains(&index) {
            return self.purged.filter(|id| id.index == index);
        }
        let run = self.terms.partition_point(|start| start.index <= index).checked_sub(1)?;
        Some(LogId { term: self.terms[run].term, index })
    }

    pub fn term_ends(&self) -> Vec<LogId> {
        let ends = self.terms.iter().skip(1).map(|start| start.index).chain([self.extent().end]);
        let last = |(run, end): (&LogId, LogIndex)| Some(LogId { index: end.previous()?, ..*run });
        self.terms.iter().zip(ends).filter_map(last).collect()
    }

    /// The segment that holds an entry.
    pub fn segment_of(&self, index: LogIndex) -> Option<&Segment> {
        let at = self.segments.partition_point(|segment| segment.tip.index <= index);
        self.segments.get(at).filter(|_| self.extent().contains(&index))
    }

    /// Whether the entry once placed at `index` of `segment` is still part of the log.
    pub fn holds(&self, segment: SegmentId, index: LogIndex) -> bool {
        self.segment_of(index).is_some_and(|found| found.id == segment)
    }

    pub fn has_segment(&self, segment: SegmentId) -> bool {
        let at = self.segments.partition_point(|found| found.id.first < segment.first);
        self.segments.get(at).is_some_and(|found| found.id == segment)
    }

    /// Returns the place of an appended entry, and adds dropped segments to `garbage`.
    pub fn apply(
        &mut self,
        group: GroupId,
        change: &Change,
        garbage: &mut Vec<Garbage>,
    ) -> Option<Place> {
        match *change {
            Change::Append(ref append) => return self.append(group, append),
            Change::Truncate(index) => self.truncate(index, garbage),
            Change::Purge(id) => self.purge(id, garbage),
            Change::Vote(vote) => self.vote = Some(vote),
            Change::Commit(id) => self.committed = Some(id),
            Change::LowerDoubt(to) => self.doubt = self.doubt.min(to),
        }
        None
    }

    /// Forgets a doubt that the log has caught up with. Only for a state that is durable.
    pub fn settle_doubt(&mut self) {
        if self.doubt.is_some() && self.last_id() >= self.doubt {
            self.doubt = None;
        }
    }

    pub fn seal(&mut self) {
        if let Some(last) = self.segments.last_mut() {
            last.sealed = true;
        }
    }

    pub fn append(&mut self, group: GroupId, append: &Append) -> Option<Place> {
        let head = &append.head;
        if let Some(shape) = append.opens {
            self.seal();
            let id = SegmentId { group, first: head.id.index, shape };
            let reach = self.segments.last().map_or(Bounds::EMPTY, |last| last.reach);
            self.segments.push(Segment { id, tip: id.origin(), reach, sealed: false });
        }
        let segment = self.segments.last_mut()?;
        let (shape, before) = (segment.id.shape, segment.tip);
        segment.tip = shape.after(before, shape.start(before, head), head);
        segment.reach = segment.reach.with(head.records);
        if self.terms.last().is_none_or(|run| run.term != head.id.term) {
            self.terms.push(head.id);
        }
        Some(Place { segment: segment.id, before })
    }

    fn truncate(&mut self, from: LogIndex, garbage: &mut Vec<Garbage>) {
        let extent = self.extent();
        if from >= extent.end {
            return;
        }
        let from = if from <= extent.start { LogIndex(0) } else { from };
        let kept = self.segments.partition_point(|segment| segment.id.first < from);
        garbage.extend(self.segments.drain(kept..).map(|segment| Garbage::Segment(segment.id)));
        if let Some(last) = self.segments.last_mut() {
            last.tip.index = from;
        }
        self.seal();
        self.terms.retain(|run| run.index < from);
        if self.committed.is_some_and(|id| id.index >= from) {
            self.committed = self.committed.min(self.last_id());
        }
    }

    fn purge(&mut self, through: LogId, garbage: &mut Vec<Garbage>) {
        if self.purged.is_some_and(|purged| purged.index >= through.index) {
            return;
        }
        self.purged = Some(through);
        let floor = through.index.next();
        let gone = self.segments.partition_point(|segment| segment.tip.index <= floor);
        garbage.extend(self.segments.drain(..gone).map(|segment| Garbage::Segment(segment.id)));
        if self.segments.is_empty() {
            self.terms.clear();
        }
        let begun = self.terms.partition_point(|run| run.index <= floor);
        self.terms.drain(..begun.saturating_sub(1));
    }
}
