//! The transactions in a stretch of a partition's log, for a cut that must not split one.

use std::{collections::BTreeMap, io, ops::Range};

use asof_log::LogIndex;
use asof_proto::Offset;
use asof_raft::Unreadable;

use super::{
    Partition,
    command::{self, Action},
};
use crate::wire::{TransactionTrace, note};

const SEARCH_BYTES: usize = 2 << 20;
const MAX_TRACES: usize = 100_000;

impl Partition {
    /// The transactions that began or ended at `offsets`, which start and end with an entry.
    pub(crate) async fn transactions_in(
        &self,
        offsets: Range<Offset>,
    ) -> Result<Vec<TransactionTrace>, Unreadable> {
        let failed = |why: &str| Unreadable::Io(io::Error::other(why.to_owned()));
        self.wait_for_end(offsets.end).await?;
        if offsets.is_empty() || self.ledger.state.lock().transactions.is_unused() {
            return Ok(Vec::new());
        }
        let found = self.replica.find_offset(offsets.start).await?;
        let mut index = found.ok_or_else(|| failed("the log has no such offset"))?;
        let (mut open, mut traces) = (BTreeMap::<i64, TransactionTrace>::new(), Vec::new());
        let mut reached = offsets.start;
        while reached < offsets.end {
            if traces.len() > MAX_TRACES {
                return Err(failed("too many transactions ended while a cut was made"));
            }
            let entries = self.replica.read(index, SEARCH_BYTES).await?;
            let last = entries.last().ok_or_else(|| failed("the log ends too soon"))?;
            index = LogIndex(last.id.index.0 + 1);
            for entry in entries {
                let Some(span) = entry.records.filter(|it| it.first < offsets.end) else {
                    continue;
                };
                reached = span.end;
                let body = entry.body.bytes().clone();
                let (_, Action::Records { batches, notes }) =
                    command::decode(body).map_err(Unreadable::Io)?
                else {
                    continue;
                };
                // A batch may have notes of other kinds too.
                let mut notes: BTreeMap<_, _> = (notes.into_iter())
                    .filter_map(|note| Some((note.batch, note.kind?)))
                    .filter(|(_, kind)| matches!(kind, note::Kind::Began(_) | note::Kind::Ended(_)))
                    .collect();
                for (batch, place) in
                    batches.iter().zip(0..).filter(|(it, _)| it.is_transactional())
                {
                    let Some(producer) = batch.stamp().map(|stamp| stamp.id) else { continue };
                    let (offset, end) = (Some(batch.base_offset().0), batch.end_offset().0);
                    match notes.remove(&place) {
                        Some(note::Kind::Ended(ended)) => {
                            let serial = ended.marker.unwrap_or_default().serial;
                            let earlier = TransactionTrace { producer, serial, ..<_>::default() };
                            let trace = open.remove(&producer).unwrap_or(earlier);
                            traces.push(TransactionTrace { marker: offset, ..trace });
                        }
                        Some(note::Kind::Began(began)) => {
                            let (serial, first, marker) = (began.serial, offset, None);
                            open.insert(
                                producer,
                                TransactionTrace { producer, serial, first, end, marker },
                            );
                        }
                        _ => _ = open.entry(producer).and_modify(|trace| trace.end = end),
                    }
                }
            }
        }
        traces.extend(open.into_values());
        Ok(traces)
    }
}
