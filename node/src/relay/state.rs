//! The relay's share of a group's replicated state, as a source and as a target. No I/O.

use std::{collections::BTreeMap, ops::Range};

use asof_proto::{GroupId, TopicId};

use super::{Debt, Progress};
use crate::wire::{Destination, Intent, Outbox, Receipt, note};

impl Outbox {
    pub(crate) fn owed(&self) -> u64 {
        self.count - self.settled_count
    }

    pub(crate) fn debt(&self) -> Debt {
        let end = self.destinations.iter().map(|destination| destination.end).max();
        Debt {
            from: Progress { position: self.settled_position, count: self.settled_count },
            to: Progress { position: end.unwrap_or(0), count: self.count },
        }
    }

    /// The position from which the source must keep everything, if there is one.
    pub(crate) fn held_from(&self) -> Option<u64> {
        (self.owed() > 0).then_some(self.settled_position)
    }

    /// The topics that may still lack some output.
    pub(crate) fn creditors(&self) -> impl Iterator<Item = u64> {
        let is_owed = |to: &&Destination| self.held_from().is_some_and(|from| to.end > from);
        self.destinations.iter().filter(is_owed).map(|destination| destination.topic)
    }

    /// The partition of `topic` that the latest outputs for it went to.
    pub(crate) fn partition_in(&self, topic: u64) -> Option<u32> {
        self.destinations.iter().find(|to| to.topic == topic).map(|to| to.partition)
    }

    /// Takes on one output at each of `positions`.
    pub(crate) fn add(&mut self, topic: u64, partition: u32, positions: Range<u64>) {
        if self.owed() == 0 {
            self.settled_position = positions.start;
        }
        self.count += positions.end - positions.start;
        self.destinations.retain(|destination| destination.topic != topic);
        self.destinations.push(Destination { topic, partition, end: positions.end });
    }

    /// It never moves back, so a late word from an earlier courier changes nothing.
    pub(crate) fn settle(&mut self, to: Progress) {
        self.settled_position = self.settled_position.max(to.position);
        self.settled_count = self.settled_count.max(to.count.min(self.count));
    }
}

/// The last piece that each source has delivered. A source is never forgotten: a piece may be on
/// its way for any length of time.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Inbox(BTreeMap<GroupId, Receipt>);

fn source_of(receipt: &Receipt) -> GroupId {
    GroupId { topic: TopicId(receipt.topic), partition: receipt.partition }
}

impl Inbox {
    /// The last piece from the source of `receipt`, or an empty one.
    pub(crate) fn reached(&self, receipt: &Receipt) -> Receipt {
        self.0.get(&source_of(receipt)).cloned().unwrap_or_default()
    }

    pub(crate) fn accepts(&self, receipt: &Receipt) -> bool {
        self.reached(receipt).end <= receipt.first
    }

    pub(crate) fn add(&mut self, receipt: &Receipt, offset: u64) {
        self.0.insert(source_of(receipt), Receipt { offset, onward: None, ..*receipt });
    }

    pub(crate) fn save(&self) -> Vec<Receipt> {
        self.0.values().cloned().collect()
    }

    pub(crate) fn restore(saved: &[Receipt]) -> Self {
        Self(saved.iter().map(|receipt| (source_of(receipt), receipt.clone())).collect())
    }
}

impl note::Kind {
    /// Where the batch's records are owed, if anywhere.
    pub(crate) fn intent(&self) -> Option<&Intent> {
        match self {
            Self::Intent(intent) => Some(intent),
            Self::Receipt(receipt) => receipt.onward.as_ref(),
            Self::Met(_) | Self::Began(_) | Self::Ended(_) => None,
        }
    }

    pub(crate) fn intent_mut(&mut self) -> Option<&mut Intent> {
        match self {
            Self::Intent(intent) => Some(intent),
            Self::Receipt(receipt) => receipt.onward.as_mut(),
            Self::Met(_) | Self::Began(_) | Self::Ended(_) => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_debt_starts_at_its_first_output_and_ends_when_the_last_is_settled() {
        let mut outbox = Outbox::default();
        assert_eq!(outbox.held_from(), None);
        outbox.add(20, 0, 100..103);
        outbox.add(21, 4, 200..202);
        assert_eq!((outbox.held_from(), outbox.debt().outputs()), (Some(100), 5));
        assert_eq!(outbox.creditors().collect::<Vec<_>>(), [20, 21]);
        outbox.settle(Progress { position: 150, count: 3 });
        assert_eq!(outbox.creditors().collect::<Vec<_>>(), [21]);
        outbox.settle(Progress { position: 202, count: 5 });
        assert_eq!((outbox.held_from(), outbox.creditors().count()), (None, 0));

        outbox.add(20, 0, 900..901);
        outbox.settle(Progress { position: 150, count: 3 });
        assert_eq!((outbox.held_from(), outbox.owed()), (Some(900), 1));
        assert_eq!((outbox.partition_in(21), outbox.partition_in(22)), (Some(4), None));
    }

    #[test]
    fn a_target_takes_no_piece_that_overlaps_what_it_has() {
        let piece =
            |partition, first, end| Receipt { topic: 20, partition, first, end, ..<_>::default() };
        let mut inbox = Inbox::default();
        inbox.add(&piece(0, 5, 10), 3);
        assert_eq!(inbox.reached(&piece(0, 0, 1)), Receipt { offset: 3, ..piece(0, 5, 10) });
        assert!(!inbox.accepts(&piece(0, 5, 10)) && !inbox.accepts(&piece(0, 9, 20)));
        assert!(inbox.accepts(&piece(0, 10, 11)) && inbox.accepts(&piece(0, 70, 71)));
        assert!(inbox.accepts(&piece(1, 0, 1)), "another source");
        assert_eq!(Inbox::restore(&inbox.save()), inbox);
    }
}
