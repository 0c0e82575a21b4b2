//! Putting records back at their old offsets. No I/O.
//!
//! Invariant: batches are added only at the end, and only a partition that ends at 0 can start
//! elsewhere. Anything else still makes an entry, so that the end which its sender is told is a
//! committed one.

use std::io;

use asof_log::{RecordSpan, Term};
use asof_proto::{Offset, batch::Batch};
use asof_raft::Command;

use super::{command, intact, state::State};
use crate::wire;

/// Validated batches without producers, and the offset of the first.
pub(crate) struct Fill {
    pub at: Offset,
    pub batches: Vec<Batch>,
    pub max_timestamp: i64,
    /// The revision of the topic at which it was restoring.
    pub revision: u64,
}

impl Fill {
    /// The entry, with `tip` advanced past it.
    pub(super) fn draft(self, tip: &mut State, term: Term, time_ms: i64) -> Command {
        let Self { at, batches, max_timestamp, .. } = self;
        let command = if batches.is_empty() || at != tip.end {
            let at = if batches.is_empty() { at } else { Offset(0) };
            tip.begin_at(at);
            Command::new(command::begin_at(time_ms, at).into(), None)
        } else {
            let bytes = batches.iter().map(|batch| batch.bytes().len()).sum();
            let mut body = command::begin_records(time_ms, bytes);
            for batch in batches {
                let offset = tip.add(None, batch.offset_count(), batch.bytes().len(), time_ms);
                batch.write_stamped(&mut body, offset, i32::try_from(term.0).unwrap_or(i32::MAX));
            }
            Command::new(body.into(), Some(RecordSpan { first: at, end: tip.end, max_timestamp }))
        };
        tip.finish(time_ms);
        command
    }
}

impl State {
    pub(super) fn begin_at(&mut self, at: Offset) {
        if self.end == Offset(0) {
            (self.start, self.end) = (at, at);
        }
    }
}

impl From<Fill> for wire::Fill {
    fn from(Fill { at, batches, max_timestamp, revision }: Fill) -> Self {
        let batches = batches.into_iter().map(Batch::into_bytes).collect();
        Self { at: at.0, batches, max_timestamp, revision }
    }
}

impl TryFrom<wire::Fill> for Fill {
    type Error = io::Error;

    fn try_from(
        wire::Fill { at, batches, max_timestamp, revision }: wire::Fill,
    ) -> io::Result<Self> {
        let batches = batches.into_iter().map(intact).collect::<Result<_, _>>();
        Ok(Self {
            at: Offset(at),
            batches: batches.map_err(io::Error::other)?,
            max_timestamp,
            revision,
        })
    }
}

#[cfg(test)]
mod tests {
    use asof_proto::batch::{BatchBuilder, Compression, Record};

    use super::*;

    #[test]
    fn only_the_end_takes_batches_and_only_a_new_partition_moves_its_start() {
        let mut builder = BatchBuilder::new();
        builder.push(&Record::default());
        let (batch, mut tip) = (builder.finish(Compression::None, None).unwrap(), State::default());
        for (at, count, expected) in [
            (5, 1, (0, 0)),
            (7, 0, (7, 7)),
            (9, 0, (7, 7)),
            (7, 2, (7, 9)),
            (7, 2, (7, 9)),
            (10, 1, (7, 9)),
        ] {
            let batches = vec![batch.clone(); count];
            Fill { at: Offset(at), batches, max_timestamp: 0, revision: 0 }.draft(
                &mut tip,
                Term(1),
                0,
            );
            assert_eq!((tip.start.0, tip.end.0), expected, "{count} at {at}");
        }
    }
}
