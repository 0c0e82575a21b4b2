//! A partition as a source of the relay: the batches that committed with an intent, and what it
//! still owes for them. A position is an offset, and each record has one output.

use std::{io, time::Duration};

use asof_proto::{Offset, batch::Batch};
use asof_raft::Unreadable;
use tokio::{sync::watch, time::timeout};

use super::{
    Partition,
    command::{self, Action},
};
use crate::{
    relay::Debt,
    wire::{Intent, Standing, note},
};

/// How much of the log one search for intents covers.
const SEARCH_BYTES: usize = 2 << 20;

/// A batch whose records are owed to another partition.
pub(crate) struct Intended {
    pub batch: Batch,
    pub intent: Intent,
    /// The leader's time when it was admitted.
    pub time_ms: i64,
    /// Its transaction was aborted, so its outputs are passed over.
    pub is_aborted: bool,
    pub term: asof_log::Term,
}

impl Partition {
    pub(crate) fn debt(&self) -> watch::Receiver<Debt> {
        self.ledger.debt.subscribe()
    }

    /// Gives the relay a moment to settle whatever is owed before `offset`.
    pub(crate) async fn wait_for_relay(&self, offset: Offset, patience: Duration) {
        let is_settled = |debt: &Debt| debt.outputs() == 0 || debt.from.position >= offset.0;
        drop(timeout(patience, self.debt().wait_for(is_settled)).await);
    }

    /// The committed state, if it refuses what was decided before `revision`.
    pub(crate) fn standing(&self, revision: u64) -> Option<Standing> {
        let state = self.ledger.state.lock();
        (state.revision >= revision).then(|| Standing {
            end: state.end.0,
            owed: state.outbox.owed(),
            creditors: state.outbox.creditors().collect(),
            awaited: 0,
        })
    }

    /// The intents of some stable batches from the one that starts at `from`, and where those end.
    pub(crate) async fn intents(
        &self,
        from: Offset,
    ) -> Result<(Vec<Intended>, Offset), Unreadable> {
        self.wait_for(|at| at.stable > from).await?;
        let stable = self.position().stable;
        let missing = || Unreadable::Io(io::Error::other(format!("offset {from} is not here")));
        let first = self.replica.find_offset(from).await?.ok_or_else(missing)?;
        let (mut found, mut end) = (Vec::new(), from);
        for entry in self.replica.read(first, SEARCH_BYTES).await? {
            let Some(span) = entry.records else { continue };
            if end == stable {
                break;
            } else if span.first > end {
                return Err(missing());
            }
            end = span.end.min(stable);
            let (time_ms, action) =
                command::decode(entry.body.bytes().clone()).map_err(Unreadable::Io)?;
            let Action::Records { batches, notes } = action else { continue };
            for note in notes {
                if let Some(intent) = note.kind.as_ref().and_then(note::Kind::intent).cloned()
                    && let Some(batch) = batches.get(note.batch as usize)
                    && (from..stable).contains(&batch.base_offset())
                {
                    found.push(Intended {
                        batch: batch.clone(),
                        intent,
                        time_ms,
                        term: entry.id.term,
                        is_aborted: false,
                    });
                }
            }
        }
        let batches: Vec<_> = found.iter().map(|it| it.batch.clone()).collect();
        let aborts = self.aborts_among(&batches, from).await?;
        found.iter_mut().for_each(|it| it.is_aborted = aborts.contains(&it.batch));
        if end > from { Ok((found, end)) } else { Err(missing()) }
    }
}
