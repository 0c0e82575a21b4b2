//! Outputs into batches of bounded size, one for each target. No I/O.

use std::{collections::BTreeMap, io, iter::Peekable, ops::Range};

use asof_proto::{
    GroupId,
    batch::{Batch, BatchBuilder, Compression},
};

use super::Outputs;

/// A round of pieces holds no more than this, unless one output alone is larger.
const ROUND_BYTES: usize = 4 << 20;

/// How far each target is known to have this source's outputs.
pub(crate) type Reached = BTreeMap<GroupId, u64>;

/// All of a source's outputs for one target, within some positions.
pub(crate) struct Piece {
    pub target: GroupId,
    pub positions: Range<u64>,
    pub batch: Batch,
}

pub(crate) struct Packer {
    outputs: Peekable<Outputs>,
    /// How many outputs have been packed or passed over.
    pub count: u64,
    pub is_done: bool,
    round_bytes: usize,
}

impl Packer {
    pub(crate) fn new(outputs: Outputs) -> Self {
        Self { outputs: outputs.peekable(), count: 0, is_done: false, round_bytes: ROUND_BYTES }
    }

    /// Packs all the outputs in one round.
    pub(crate) fn all_at_once(outputs: Outputs) -> Self {
        Self { round_bytes: usize::MAX, ..Self::new(outputs) }
    }

    /// The next pieces, without what their targets already have.
    pub(crate) fn next_round(&mut self, reached: &Reached) -> io::Result<Vec<Piece>> {
        let mut open = BTreeMap::<GroupId, (Range<u64>, BatchBuilder)>::new();
        let mut bytes = 0;
        while let Some(output) = self.outputs.next_if(|next| {
            let size = next.as_ref().map_or(0, |next| BatchBuilder::len_bytes_alone(&next.record));
            bytes == 0 || bytes + size <= self.round_bytes
        }) {
            let output = output?;
            self.count += 1;
            if reached.get(&output.target).is_some_and(|&end| output.position < end) {
                continue;
            }
            let fresh = || (output.position..output.position, BatchBuilder::new());
            let (positions, builder) = open.entry(output.target).or_insert_with(fresh);
            let before = builder.len_bytes();
            builder.push(&output.record);
            bytes += builder.len_bytes() - before;
            positions.end = output.position + 1;
        }
        self.is_done = self.outputs.peek().is_none();
        let finish = |(target, (positions, builder)): (GroupId, (Range<u64>, BatchBuilder))| {
            let batch = builder.finish(Compression::None, None).map_err(io::Error::other)?;
            Ok(Piece { target, positions, batch })
        };
        open.into_iter().map(finish).collect()
    }
}

#[cfg(test)]
mod tests {
    use asof_proto::batch::Record;

    use super::{super::Output, *};

    fn target(partition: u32) -> GroupId {
        GroupId { partition, ..GroupId::default() }
    }

    /// From each output's position, target and size.
    fn packer(outputs: Vec<(u64, u32, usize)>) -> Packer {
        Packer::new(Box::new(outputs.into_iter().map(|(position, partition, bytes)| {
            let record = Record { value: Some(vec![0; bytes].into()), ..Record::default() };
            Ok(Output { position, target: target(partition), record })
        })))
    }

    fn round(packer: &mut Packer, reached: &Reached) -> Vec<(u32, Range<u64>, u32)> {
        let pieces = packer.next_round(reached).unwrap().into_iter();
        pieces.map(|piece| (piece.target.partition, piece.positions, piece.batch.count())).collect()
    }

    #[test]
    fn each_target_gets_one_piece_without_what_it_has() {
        let mut packer = packer(vec![(1, 0, 1), (4, 1, 1), (5, 0, 1), (9, 1, 1), (12, 0, 1)]);
        let reached = Reached::from([(target(0), 2)]);
        assert_eq!(round(&mut packer, &reached), [(0, 5..13, 2), (1, 4..10, 2)]);
        assert_eq!((packer.count, packer.is_done), (5, true));
    }

    #[test]
    fn a_large_output_goes_alone() {
        let mut packer = packer(vec![(0, 0, 1), (1, 0, 2 * ROUND_BYTES), (2, 0, 1)]);
        for position in 0..3 {
            assert!(!packer.is_done);
            assert_eq!(round(&mut packer, &Reached::new()), [(0, position..position + 1, 1)]);
        }
        assert!(packer.is_done);
    }
}
