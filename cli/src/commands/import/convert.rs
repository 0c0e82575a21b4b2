//! A page of a Kafka log, as the batches that Asof stores. No I/O.
//!
//! Invariant: the result covers consecutive offsets from the one asked for. It holds the records
//! that a read-committed consumer gets, and declares every other offset as a gap.

use std::{cmp::Reverse, collections::BTreeSet, ops::Range};

use asof_kafka::fetch;
use asof_proto::{
    Offset,
    batch::{Batch, BatchError, GapKind},
};

/// No source has a hole of more batches than this, which is 2^47 offsets.
const MAX_GAP_BATCHES: u64 = 1 << 16;

pub fn absent(
    Range { start, end }: Range<Offset>,
) -> Result<impl Iterator<Item = Batch>, BatchError> {
    let most = u64::from(Batch::MAX_OFFSETS);
    if end.0.saturating_sub(start.0) / most > MAX_GAP_BATCHES {
        return Err(BatchError::Malformed("its offset is impossibly far ahead"));
    }
    let gap =
        move |first| Batch::gap(Offset(first), (end.0 - first).min(most) as u32, GapKind::Absent);
    Ok((start.0..end.0).step_by(most as usize).map(gap))
}

pub fn convert(mut next: Offset, page: fetch::PartitionResponse) -> Result<Vec<Batch>, BatchError> {
    let mut to_abort = page.aborted_transactions.unwrap_or_default();
    to_abort.sort_unstable_by_key(|it| Reverse(it.first_offset));
    let (mut aborting, mut batches) = (BTreeSet::new(), Vec::new());
    for batch in Batch::split(page.records.unwrap_or_default()) {
        let batch = match batch {
            // A broker cuts a page off at its limit.
            Err(BatchError::Truncated { .. }) if !batches.is_empty() => break,
            batch => batch?,
        };
        batch.verify_checksum()?;
        let (base, end) = (batch.base_offset(), batch.end_offset());
        while let Some(begun) = to_abort.pop_if(|it| it.first_offset < end.0.cast_signed()) {
            aborting.insert(begun.producer_id);
        }
        let producer = batch.stamp().filter(|_| batch.is_transactional()).map(|stamp| stamp.id);
        let gap = if batch.is_control() {
            if let Some(marker) = batch.marker().filter(|marker| !marker.is_commit) {
                aborting.remove(&marker.producer);
            }
            Some(GapKind::Marker)
        } else if producer.is_some_and(|producer| aborting.contains(&producer)) {
            Some(GapKind::Aborted)
        } else {
            (batch.count() == 0).then_some(GapKind::Absent)
        };
        if end <= next {
            continue;
        }
        batches.extend(absent(next..base)?);
        let first = base.max(next);
        batches.push(match gap {
            Some(kind) => Batch::gap(first, (end.0 - first.0) as u32, kind),
            None => as_stored(batch).within(first..end)?,
        });
        next = end;
    }
    Ok(batches)
}

fn as_stored(mut batch: Batch) -> Batch {
    if batch.count() < batch.offset_count() {
        batch = batch.with_gap_kind(GapKind::Absent);
    }
    if batch.is_transactional() { batch.outside_transaction() } else { batch }
}

#[cfg(test)]
mod tests {
    use asof_proto::batch::{BatchBuilder, Compression, Item, Marker, Record, Stamp};

    use super::*;

    /// A record for each `x`, and a hole for each `.`.
    fn batch(shape: &str, producer: Option<i64>) -> Batch {
        let mut builder = BatchBuilder::new();
        for place in shape.chars() {
            if place == 'x' { builder.push(&Record::default()) } else { builder.skip(1) }
        }
        let stamp = producer.map(|id| Stamp { id, epoch: 0, sequence: 0 });
        let batch = builder.finish(Compression::Gzip, stamp).unwrap();
        if stamp.is_some() { batch.in_transaction() } else { batch }
    }

    fn marker(producer: i64, is_commit: bool) -> Batch {
        Marker { producer, epoch: 0, is_commit }.into_batch(0).unwrap()
    }

    fn page(batches: &[(u64, Batch)], aborted: &[(i64, i64)]) -> fetch::PartitionResponse {
        let mut bytes = Vec::new();
        batches.iter().for_each(|(base, batch)| batch.write_stamped(&mut bytes, Offset(*base), 0));
        let aborted = aborted.iter().map(|&(producer_id, first_offset)| {
            fetch::AbortedTransaction { producer_id, first_offset }
        });
        let (records, aborted_transactions) = (Some(bytes.into()), Some(aborted.collect()));
        fetch::PartitionResponse { records, aborted_transactions, ..<_>::default() }
    }

    /// A letter for each offset: a record, or a gap that is a marker, aborted or absent.
    fn shape(from: u64, page: fetch::PartitionResponse) -> String {
        let mut shape = String::new();
        for batch in convert(Offset(from), page).unwrap() {
            assert_eq!(batch.base_offset().0, from + shape.len() as u64);
            assert!(batch.validate_sparse().is_ok() && !batch.is_transactional());
            for item in batch.items(Offset(0)..Offset(u64::MAX)).unwrap().map(Result::unwrap) {
                let letter = match item {
                    Item::Record(..) => "x",
                    Item::Gap(_, GapKind::Marker) => "m",
                    Item::Gap(_, GapKind::Aborted) => "a",
                    Item::Gap(_, GapKind::Absent) => ".",
                    Item::Gap(..) => "?",
                };
                shape += &letter.repeat((item.end().0 - from) as usize - shape.len());
            }
        }
        shape
    }

    #[test]
    fn holes_are_declared_and_a_page_may_begin_anywhere() {
        let log = [(2, batch("x.x.", None)), (6, batch("..", None)), (9, batch("xx", None))];
        let whole = "..x.x....xx";
        for from in 0..whole.len() {
            assert_eq!(shape(from as u64, page(&log, &[])), whole[from..]);
        }
    }

    #[test]
    fn only_committed_transactions_are_kept() {
        let log = [
            (0, batch("xx", Some(1))),
            (2, batch("x", Some(2))),
            (3, batch("x", None)),
            (4, marker(1, false)),
            (5, batch("x", Some(1))),
            (6, marker(2, true)),
            (7, marker(1, true)),
            (8, batch("x", Some(2))),
            (9, marker(2, false)),
        ];
        assert_eq!(shape(0, page(&log, &[(2, 8), (1, 0)])), "aaxxmxmmam");
        assert_eq!(shape(1, page(&log, &[(2, 8), (1, 0)])), "axxmxmmam");
    }

    #[test]
    fn a_cut_batch_waits_for_the_next_page_and_a_damaged_one_is_an_error() {
        let whole = page(&[(0, batch("x", None)), (1, batch("xx", None))], &[]);
        let bytes = whole.records.clone().unwrap();
        let with = |bytes: Vec<u8>| fetch::PartitionResponse {
            records: Some(bytes.into()),
            ..whole.clone()
        };
        assert_eq!(shape(0, with(bytes[..bytes.len() - 1].into())), "x");
        assert!(convert(Offset(0), with(bytes[..30].into())).is_err());
        let mut damaged = bytes.to_vec();
        *damaged.last_mut().unwrap() ^= 1;
        assert!(matches!(convert(Offset(0), with(damaged)), Err(BatchError::Checksum { .. })));
        assert!(convert(Offset(0), page(&[(1 << 60, batch("x", None))], &[])).is_err());
    }

    #[test]
    fn a_long_hole_takes_several_batches() {
        let ends: Vec<_> =
            absent(Offset(1)..Offset(1 << 32)).unwrap().map(|it| it.end_offset().0).collect();
        assert_eq!(ends, [1 << 31, (1 << 32) - 1, 1 << 32]);
    }
}
