//! A reader's place in the log, with no I/O.
//!
//! Invariant: the cursor moves only over intact batches that continue where it
//! stands, whatever a node says about positions.

use asof_proto::{
    Offset,
    batch::{Batch, Item, Items},
    v1,
};

use crate::{Reason, Refusal};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cursor {
    pub next: Offset,
    pub until: Option<Offset>,
    /// Whether `until` rises to take in the records that compaction has kept in place of others.
    pub misses_no_key: bool,
    /// The furthest that any node has said the log is committed.
    pub as_of: Offset,
}

impl Cursor {
    pub fn is_done(&self) -> bool {
        self.until.is_some_and(|until| self.next >= until)
    }

    /// Moves past a response, and returns its new records if it has any.
    /// After an error the cursor has not moved.
    pub fn advance(&mut self, response: v1::ReadResponse) -> Result<Option<Chunk>, Refusal> {
        let mut batches = Vec::with_capacity(response.batches.len());
        let mut end = self.next;
        for batch in response.batches.into_iter().flat_map(Batch::split) {
            let batch = batch.map_err(|error| damaged(end, error))?;
            batch.verify_checksum().map_err(|error| damaged(end, error))?;
            let (base, next) = (batch.base_offset(), batch.end_offset());
            let continues = if batches.is_empty() { base <= end } else { base == end };
            if !continues || next <= end {
                return Err(damaged(end, format!("the node sent offsets {base} to {next}")));
            }
            end = next;
            batches.push(batch);
        }
        self.as_of = self.as_of.max(Offset(response.as_of)).max(end);
        if self.misses_no_key {
            self.until = self.until.map(|until| until.max(Offset(response.compacting_to)));
        }
        let end = self.until.map_or(end, |until| until.min(end));
        if end <= self.next {
            return Ok(None);
        }
        let next = std::mem::replace(&mut self.next, end);
        let Self { as_of, until, .. } = *self;
        Ok(Some(Chunk { as_of, until, next, end, batches: batches.into_iter(), open: None }))
    }
}

/// The records and gaps from `next` to `end`. Batches are decompressed one at a time, when reached.
#[derive(Debug)]
pub struct Chunk {
    pub as_of: Offset,
    pub until: Option<Offset>,
    next: Offset,
    end: Offset,
    pub(super) batches: std::vec::IntoIter<Batch>,
    open: Option<Items>,
}

impl Chunk {
    fn read(&mut self) -> Result<Item, Refusal> {
        let (next, end) = (self.next, self.end);
        loop {
            if let Some(item) = self.open.as_mut().and_then(Iterator::next) {
                return item.map_err(|error| damaged(next, error));
            }
            let batch = self.batches.next().ok_or_else(|| damaged(next, "no batch holds it"))?;
            self.open = Some(batch.items(next..end).map_err(|error| damaged(next, error))?);
        }
    }
}

impl Iterator for Chunk {
    type Item = Result<Item, Refusal>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = (self.next < self.end).then(|| self.read())?;
        self.next = item.as_ref().map_or(self.end, Item::end);
        Some(item)
    }
}

fn damaged(offset: Offset, why: impl std::fmt::Display) -> Refusal {
    Refusal::new(Reason::Damaged, format!("the record at offset {offset} cannot be read: {why}"))
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use asof_proto::batch::{BatchBuilder, Compression, GapKind, Record};

    use super::*;

    fn batch(offsets: Range<u64>) -> Vec<u8> {
        let mut builder = BatchBuilder::new();
        offsets.clone().for_each(|_| builder.push(&Record::default()));
        let mut bytes = Vec::new();
        let batch = builder.finish(Compression::Lz4, None).unwrap();
        batch.write_stamped(&mut bytes, Offset(offsets.start), 0);
        bytes
    }

    fn cursor(until: Option<u64>) -> Cursor {
        Cursor { next: Offset(5), until: until.map(Offset), misses_no_key: false, as_of: Offset(0) }
    }

    fn response(batches: Vec<Vec<u8>>) -> v1::ReadResponse {
        let batches = batches.into_iter().map(Into::into).collect();
        v1::ReadResponse { batches, ..Default::default() }
    }

    #[test]
    fn batches_are_trimmed_to_the_range_asked_for() {
        let mut cursor = cursor(Some(12));
        let chunk = cursor.advance(response(vec![batch(0..10), batch(10..20)])).unwrap().unwrap();
        let offsets: Vec<_> = chunk.map(|item| item.unwrap().end().0 - 1).collect();
        assert_eq!(offsets, [5, 6, 7, 8, 9, 10, 11]);
        assert!(cursor.is_done());
    }

    #[test]
    fn a_declared_gap_is_passed_on_and_a_read_to_the_end_takes_in_what_replaced_it() {
        let gap = Batch::gap(Offset(3), 6, GapKind::Compacted).into_bytes().to_vec();
        for (misses_no_key, last) in [(false, 10), (true, 12)] {
            let mut cursor = Cursor { misses_no_key, ..cursor(Some(10)) };
            let batches = response(vec![gap.clone(), batch(9..20)]);
            let chunk = cursor.advance(v1::ReadResponse { compacting_to: 12, ..batches });
            let items: Vec<_> = chunk.unwrap().unwrap().map(Result::unwrap).collect();
            assert_eq!(items[0], Item::Gap(Offset(5)..Offset(9), GapKind::Compacted));
            assert_eq!(items.last().map(Item::end), Some(Offset(last)));
            assert!(cursor.is_done());
        }
    }

    #[test]
    fn an_undeclared_gap_a_repeat_or_a_flipped_bit_leaves_the_cursor_in_place() {
        let mut flipped = batch(5..7);
        *flipped.last_mut().unwrap() ^= 1;
        for batches in [
            vec![batch(6..8)],
            vec![batch(0..5)],
            vec![batch(5..7), batch(8..9)],
            vec![batch(5..7), batch(6..9)],
            vec![flipped],
        ] {
            let mut cursor = cursor(None);
            assert_eq!(cursor.advance(response(batches)).unwrap_err().reason, Reason::Damaged);
            assert_eq!(cursor.next, Offset(5));
        }
    }
}
