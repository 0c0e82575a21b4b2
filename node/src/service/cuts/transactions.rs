//! Which of Kafka's transactions a cut holds. No I/O.
//!
//! Transactions overlap, so there may be no set of ends that splits none of them. A cut therefore
//! also lists the ones that it leaves out, as a database's snapshot lists those in progress. It
//! holds a transaction if any of its partitions had the marker when their ends were read.
//!
//! Invariant: a transaction's records in the cut's topics are all in the cut, or none is.

use std::collections::BTreeMap;

use asof_proto::{
    GroupId,
    batch::{Batch, GapKind},
};

use crate::wire::{CutPartitionRecord, LeftOut, TransactionTrace};

/// One partition, while a cut is made.
#[derive(Default)]
pub(super) struct Stretch {
    /// Its end, as it was read.
    pub seen: u64,
    /// The outputs in the cut were made from its records before this offset.
    pub needed: u64,
    /// Its transactions from before the ends were read until after. Any that it does not list, or
    /// lists without their beginning, had ended by `seen`.
    pub traces: Vec<TransactionTrace>,
}

impl Stretch {
    /// Where the cut ends.
    pub(super) fn end(&self) -> u64 {
        self.seen.max(self.needed)
    }
}

/// What each partition leaves out. `None` if the ends must be read again, because a whole
/// transaction, or a decision on one, came between the first of them and the last.
pub(super) fn left_out(
    stretches: &BTreeMap<GroupId, Stretch>,
) -> Option<BTreeMap<GroupId, Vec<LeftOut>>> {
    // A producer's transactions follow one another, so the cut holds all up to some serial.
    let mut held = BTreeMap::<i64, u64>::new();
    for Stretch { seen, traces, .. } in stretches.values() {
        for trace in traces.iter().filter(|it| it.marker.is_some_and(|marker| marker < *seen)) {
            let serial = held.entry(trace.producer).or_default();
            *serial = trace.serial.max(*serial);
        }
    }
    let judge = |stretch @ Stretch { needed, traces, .. }: &Stretch| {
        let (end, mut left) = (stretch.end(), BTreeMap::<i64, u64>::new());
        for trace in traces {
            let Some(first) = trace.first else { continue };
            let is_held = held.get(&trace.producer).is_some_and(|&serial| trace.serial <= serial);
            if is_held && trace.end > end || !is_held && first < *needed {
                return None;
            } else if !is_held && first < end {
                let from = left.entry(trace.producer).or_insert(first);
                *from = first.min(*from);
            }
        }
        Some(left.into_iter().map(|(producer, from)| LeftOut { producer, from }).collect())
    };
    stretches.iter().map(|(group, stretch)| Some((*group, judge(stretch)?))).collect()
}

impl CutPartitionRecord {
    /// `batch`, or a gap in its place if the cut leaves its transaction out.
    pub(crate) fn screen(&self, batch: Batch) -> Batch {
        let producer = batch.stamp().filter(|_| batch.is_transactional()).map(|stamp| stamp.id);
        let covers =
            |it: &LeftOut| Some(it.producer) == producer && it.from <= batch.base_offset().0;
        match self.left_out.iter().any(covers) {
            true => Batch::gap(batch.base_offset(), batch.offset_count(), GapKind::Absent),
            false => batch,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    fn trace(producer: i64, serial: u64, records: Range<u64>, marker: u64) -> TransactionTrace {
        let (first, end, marker) = (Some(records.start), records.end, Some(marker));
        TransactionTrace { producer, serial, first, end, marker }
    }

    fn stretch(seen: u64, traces: &[TransactionTrace]) -> Stretch {
        Stretch { seen, needed: 0, traces: traces.to_vec() }
    }

    /// Each partition's producers that are left out, and from where.
    fn judged<const N: usize>(stretches: [Stretch; N]) -> Option<Vec<Vec<(i64, u64)>>> {
        let groups = (0..).map(|partition| GroupId { partition, ..GroupId::default() });
        let left = left_out(&groups.zip(stretches).collect())?.into_values();
        Some(left.map(|left| left.iter().map(|it| (it.producer, it.from)).collect()).collect())
    }

    #[test]
    fn of_two_that_overlap_the_one_that_had_not_ended_is_left_out() {
        let both =
            stretch(6, &[trace(1, 1, 0..4, 4), trace(2, 1, 1..8, 8), trace(2, 2, 9..10, 10)]);
        assert_eq!(judged([both]), Some(vec![vec![(2, 1)]]));
    }

    #[test]
    fn a_marker_in_one_partition_brings_in_the_records_of_all() {
        let (marked, waiting) = (trace(1, 1, 0..2, 2), trace(1, 1, 0..2, 7));
        assert_eq!(judged([stretch(3, &[marked]), stretch(2, &[waiting])]), Some(vec![vec![]; 2]));
        let neither = judged([stretch(2, &[marked]), stretch(2, &[waiting])]);
        assert_eq!(neither, Some(vec![vec![(1, 0)]; 2]));
    }

    #[test]
    fn ends_that_miss_part_of_a_held_transaction_are_read_again() {
        let (marked, later) = (trace(1, 1, 0..2, 2), trace(1, 1, 4..6, 6));
        assert_eq!(judged([stretch(3, &[marked]), stretch(5, &[later])]), None);
        assert_eq!(judged([stretch(3, &[marked]), stretch(0, &[later])]), None);
    }

    #[test]
    fn an_input_is_never_left_out() {
        let open = || stretch(2, &[trace(1, 1, 1..2, 2)]);
        assert_eq!(judged([Stretch { needed: 1, ..open() }]), Some(vec![vec![(1, 1)]]));
        assert_eq!(judged([Stretch { needed: 2, ..open() }]), None);
    }
}
