//! One log as its readers see it: every submitted change, durable or not. No I/O.
//!
//! Invariant: `tail` ends at the log's last entry, and holds every entry that is not yet in its
//! segment. So each entry can be read from one or the other.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;

use asof_proto::{GroupId, Offset};
use parking_lot::Mutex;

use crate::record::Change;
use crate::segment::{Bounds, Place, SegmentId};
use crate::state::GroupState;
use crate::types::{Entry, LogId, LogIndex, RecordSpan};

/// Later damage is found again once these are mended.
const MAX_KNOWN_DAMAGE: usize = 1024;

/// Counts a group's appended entries. Unlike an index, it never goes back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// Locks are taken in the order of the fields.
pub(crate) struct Group {
    pub id: GroupId,
    pub birth: u64,
    /// Held while the checkpoint slots are used. Holds the one to write next, if known.
    pub slots: Mutex<Option<usize>>,
    /// Held while segments are written or deleted, so that nothing brings a deleted one back.
    pub writing: Mutex<()>,
    /// Held while segments are synced. Of two syncs of one file at once, the kernel may tell only
    /// one of a failure.
    pub syncing: Mutex<()>,
    /// Never held across I/O.
    pub live: Mutex<Live>,
}

impl Group {
    pub fn new(id: GroupId, state: GroupState) -> Self {
        let (birth, durable) = (state.birth, state.last_id().map(|id| id.index));
        let live = Mutex::new(Live { state, durable, ..Live::default() });
        let (slots, writing, syncing) = Default::default();
        Self { id, birth, slots, writing, syncing, live }
    }
}

struct Held {
    entry: Entry,
    ticket: Ticket,
    /// Covers this entry and those before it in the tail.
    reach: Bounds,
}

/// What a search looks for: the first entry whose records reach this far.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    Offset(Offset),
    Time(i64),
}

impl Goal {
    pub fn within(self, bounds: Bounds) -> bool {
        match self {
            Self::Offset(offset) => bounds.end_offset > offset.0,
            Self::Time(timestamp) => bounds.max_timestamp >= timestamp,
        }
    }

    pub fn met_by(self, records: Option<RecordSpan>) -> bool {
        records.is_some() && self.within(Bounds::EMPTY.with(records))
    }
}

/// How many more bytes of bodies a read may return. The first entry always fits.
pub(crate) struct Budget {
    max_bytes: usize,
    used_bytes: usize,
    started: bool,
    pub spent: bool,
}

impl Budget {
    pub fn new(max_bytes: usize) -> Self {
        Self { max_bytes, used_bytes: 0, started: false, spent: false }
    }

    pub fn admit(&mut self, bytes: usize) -> bool {
        self.used_bytes += bytes;
        self.spent |= self.started && self.used_bytes > self.max_bytes;
        self.started = true;
        !self.spent
    }
}

#[derive(Default)]
pub(crate) struct Live {
    pub state: GroupState,
    pub removed: bool,
    pub durable: Option<LogIndex>,
    /// Rises with each truncation, so that a long read can tell that it spans one.
    pub truncations: u64,
    pub damaged: BTreeSet<LogIndex>,
    /// The newest segment whose name is known to be durable.
    pub named: Option<SegmentId>,
    tail: VecDeque<Held>,
    /// Entries on their way to a segment. A truncated one stays, as the truncation may not be
    /// durable when a checkpoint comes to rely on the segment.
    unwritten: VecDeque<(Ticket, Place, Entry)>,
    issued: Ticket,
    /// Everything through this is in its segment.
    pub written: Ticket,
}

impl Live {
    pub fn hold(&mut self, place: Place, entry: Entry) -> Ticket {
        self.issued.0 += 1;
        let reach = self.tail.back().map_or(Bounds::EMPTY, |held| held.reach).with(entry.records);
        self.tail.push_back(Held { entry: entry.clone(), ticket: self.issued, reach });
        self.unwritten.push_back((self.issued, place, entry));
        self.issued
    }

    /// Applies anything but an append.
    pub fn apply(&mut self, group: GroupId, change: &Change) {
        // Files are deleted when the journal's state drops them, not this one.
        self.state.apply(group, change, &mut Vec::new());
        if let Change::Truncate(from) = *change {
            self.truncations += 1;
            let last = self.state.last_id().map(|id| id.index);
            self.durable = self.durable.min(last);
            self.tail.truncate(self.tail.partition_point(|held| held.entry.id.index < from));
        }
        if let Change::Truncate(_) | Change::Purge(_) = change {
            let extent = self.state.extent();
            self.drop_front(self.tail.partition_point(|held| held.entry.id.index < extent.start));
            self.damaged.retain(|index| extent.contains(index));
        }
    }

    pub fn remove(&mut self) {
        self.removed = true;
        self.state = GroupState::default();
        self.durable = None;
        self.damaged.clear();
        self.tail = VecDeque::new();
    }

    fn drop_front(&mut self, count: usize) {
        self.tail.drain(..count);
        if self.tail.capacity() > 4 * self.tail.len() {
            self.tail.shrink_to(2 * self.tail.len());
        }
    }

    /// Whether any entry in memory, as far as `through`, is not known to be committed.
    pub fn awaits_commit(&self, through: Ticket) -> bool {
        let last = self.tail.partition_point(|held| held.ticket <= through).checked_sub(1);
        last.map(|last| self.tail[last].entry.id) > self.state.committed
    }

    pub fn evict(&mut self, through: Ticket) {
        self.drop_front(self.tail.partition_point(|held| held.ticket <= through));
    }

    pub fn take_unwritten(&mut self, through: Ticket) -> Vec<(Place, Entry)> {
        let count = self.unwritten.partition_point(|(ticket, ..)| *ticket <= through);
        let taken = self.unwritten.drain(..count).map(|(_, place, entry)| (place, entry)).collect();
        self.unwritten.shrink_to(2 * self.unwritten.len());
        taken
    }

    pub fn forget_unwritten(&mut self, segment: SegmentId) {
        self.unwritten.retain(|(_, place, _)| place.segment != segment);
    }

    fn index_in_tail(&self, at: usize) -> LogIndex {
        self.tail.get(at).map_or(self.state.extent().end, |held| held.entry.id.index)
    }

    /// Entries from here on are in memory.
    pub fn tail_start(&self) -> LogIndex {
        self.index_in_tail(0)
    }

    /// Entries before here are in their segments.
    pub fn written_end(&self) -> LogIndex {
        self.index_in_tail(self.tail.partition_point(|held| held.ticket <= self.written))
    }

    pub fn clamp(&self, range: &Range<LogIndex>) -> Range<LogIndex> {
        let extent = self.state.extent();
        range.start.max(extent.start)..range.end.min(extent.end)
    }

    /// Adds entries of `range`, which must start in the tail, to `out`.
    pub fn copy_tail(&self, range: Range<LogIndex>, budget: &mut Budget, out: &mut Vec<Entry>) {
        let skip = range.start.0.saturating_sub(self.tail_start().0) as usize;
        let fits =
            |entry: &&Entry| entry.id.index < range.end && budget.admit(entry.body.bytes().len());
        out.extend(self.tail.iter().skip(skip).map(|held| &held.entry).take_while(fits).cloned());
    }

    /// The first entry of the tail that meets `goal`, and whether no earlier one can.
    pub fn search_tail(&self, goal: Goal) -> Option<(LogIndex, bool)> {
        let skip = self.tail.partition_point(|held| !goal.within(held.reach));
        let entry = &self.tail.range(skip..).find(|held| goal.met_by(held.entry.records))?.entry;
        let certain = self.tail_start() == self.state.extent().start
            || matches!(goal, Goal::Offset(offset)
                if entry.records.is_some_and(|span| span.first <= offset)
                    || skip > 0 && self.tail[skip - 1].reach.end_offset > 0);
        Some((entry.id.index, certain))
    }

    /// Records that an entry read from `segment` was bad, unless it has left the log meanwhile.
    pub fn mark_damaged(&mut self, segment: SegmentId, index: LogIndex) -> Option<LogId> {
        let id = self.state.id_at(index).filter(|_| self.state.holds(segment, index))?;
        if self.damaged.insert(index) && self.damaged.len() > MAX_KNOWN_DAMAGE {
            self.damaged.pop_last();
        }
        Some(id)
    }
}
