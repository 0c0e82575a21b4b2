//! How many bytes lie after an offset, to within about a hundredth of what is retained, in
//! bounded space. No I/O.

use asof_proto::Offset;

use crate::wire::{Milestone, Sizes};

/// Milestones are this fraction of the retained bytes apart, or one batch if that is more.
const STEPS: u64 = 128;

impl Sizes {
    /// The bytes from the log's start on. Never an underestimate.
    pub(super) fn retained(&self) -> u64 {
        self.written - self.trimmed
    }

    pub(super) fn add(&mut self, offset: Offset, bytes: usize) {
        let step = self.retained() / STEPS;
        if self.milestones.last().is_none_or(|last| self.written - last.written_before >= step) {
            self.milestones.push(Milestone { offset: offset.0, written_before: self.written });
        }
        if self.milestones.len() as u64 > 2 * STEPS {
            self.milestones
                .dedup_by(|later, kept| later.written_before - kept.written_before < step);
        }
        self.written += bytes as u64;
    }

    pub(super) fn trim(&mut self, start: Offset, end: Offset) {
        let passed = self.milestones.partition_point(|milestone| milestone.offset <= start.0);
        let last_passed = self.milestones.drain(..passed).next_back();
        self.trimmed = match last_passed {
            _ if start >= end => self.written,
            Some(milestone) => milestone.written_before,
            None => self.trimmed,
        };
    }

    /// About how many of the retained bytes lie before `offset`.
    pub(super) fn retained_before(&self, offset: Offset, end: Offset) -> u64 {
        let passed = self.milestones.iter().take_while(|it| it.offset <= offset.0).last();
        match passed {
            _ if offset >= end => self.retained(),
            passed => passed.map_or(0, |it| it.written_before.saturating_sub(self.trimmed)),
        }
    }

    /// The latest start known to keep at least `bytes`.
    pub(super) fn start_keeping(&self, bytes: u64) -> Option<Offset> {
        let keeps_enough = |m: &&Milestone| self.written - m.written_before >= bytes;
        self.milestones.iter().take_while(keeps_enough).last().map(|m| Offset(m.offset))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_start_keeps_what_was_asked_and_little_more() {
        let mut sizes = Sizes::default();
        (0..100_000).for_each(|offset| sizes.add(Offset(offset), 100));
        assert!(sizes.milestones.len() <= 257);
        let start = sizes.start_keeping(5_000_000).unwrap();
        assert!((48_000..=50_000).contains(&start.0), "{start}");
        assert_eq!(sizes.start_keeping(10_000_001), None);
        sizes.trim(start, Offset(100_000));
        assert_eq!(sizes.retained(), (100_000 - start.0) * 100);
        sizes.trim(Offset(100_000), Offset(100_000));
        assert_eq!(sizes.retained(), 0);
    }
}
