//! The relay: "commit here, then appear there, exactly once".
//!
//! A *source* is a Raft group whose committed entries imply *outputs*: records for other
//! partitions, each at a position that rises but need not be dense. The source's leader delivers
//! them in order, in large pieces. A target remembers, in its replicated state, the position that
//! each source has reached, and takes a piece only if it begins at or after that.
//!
//! Invariant: every output is in its target exactly once. A courier moves past an output only on
//! a target's committed word that it has it, so none is missed; a piece that overlaps what the
//! target has is turned away with the position to go on from, so none is repeated. It therefore
//! does no harm for a deposed leader to go on delivering.
//!
//! Now and then the source commits how far it has got. What lies beyond is its *debt*, which it
//! must keep. A source without debt costs nothing.
//!
//! A source may also want the offsets that its outputs were given. It then commits each piece's
//! before the next is sent, so the one piece that a target remembers is the only one in doubt.
//!
//! This module has the state and the rules. The couriers are in `service::relay`.

mod pack;
mod state;

use std::{io, time::Duration};

use asof_log::Term;
use asof_proto::{GroupId, batch::Record};
use asof_raft::Replica;
use tokio::sync::watch;

pub(crate) use self::{
    pack::{Packer, Piece, Reached},
    state::Inbox,
};
use crate::{
    call::CallError,
    wire::{Intent, Receipt},
};

/// The position that targets know an output by, from its `place` in its source and the term of the
/// entry that committed it. A recovery reuses places, and its outputs must not pass for repeats.
pub(crate) fn position(term: Term, place: u64) -> u64 {
    place.saturating_add(asof_raft::era(term) << 48)
}

/// A point in a source, and how many outputs lie before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Progress {
    pub position: u64,
    pub count: u64,
}

/// The outputs that a source has not recorded as delivered.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Debt {
    pub from: Progress,
    pub to: Progress,
}

impl Debt {
    pub(crate) fn outputs(self) -> u64 {
        self.to.count.saturating_sub(self.from.count)
    }
}

/// One record for one partition. It must fit a batch by itself.
pub(crate) struct Output {
    /// See [`position`].
    pub position: u64,
    pub target: GroupId,
    pub record: Record,
}

/// Outputs in order of position. They are drawn away from the request threads, a piece at a time.
pub(crate) type Outputs = Box<dyn Iterator<Item = io::Result<Output>> + Send>;

/// All the outputs from some position up to `end`.
pub(crate) struct Stretch {
    pub outputs: Outputs,
    pub end: u64,
    /// How many more there are in the debt that are never to be delivered.
    pub withdrawn: u64,
    /// Drawing them takes much more memory than a piece does.
    pub is_heavy: bool,
    /// Those for one target must reach it in one batch, so that nothing comes between them.
    pub is_indivisible: bool,
    /// Where their target will owe them in turn.
    pub onward: Option<Intent>,
    /// If their topic gives records the log's time: when the last of them was admitted.
    pub append_time: Option<i64>,
}

impl Stretch {
    pub(crate) fn new(outputs: Outputs, end: u64) -> Self {
        Self {
            outputs,
            end,
            withdrawn: 0,
            is_heavy: false,
            is_indivisible: false,
            onward: None,
            append_time: None,
        }
    }
}

/// A group with outputs. They must be a function of its committed entries alone.
pub(crate) trait Source: Send + Sync {
    /// What its debt is read from.
    type Books: Send + Sync;

    fn replica(&self) -> &Replica;

    /// As far as this replica has applied its log.
    fn books(&self) -> watch::Receiver<Self::Books>;

    fn debt(&self, books: &Self::Books) -> Debt;

    /// How long a courier that has caught up waits, so that the next piece is worth its commit.
    fn linger(&self) -> Duration {
        Duration::from_millis(20)
    }

    /// Is told of the last piece that a target has. No other is sent there until this succeeds.
    fn landed(&self, _: GroupId, _: Receipt) -> impl Future<Output = Result<(), CallError>> + Send {
        std::future::ready(Ok(()))
    }

    /// A few megabytes' worth of outputs, from the debt's start or an earlier stretch's end.
    fn read(&self, from: u64) -> impl Future<Output = io::Result<Stretch>> + Send;

    /// Commits that everything before `to` has been delivered.
    fn settle(&self, to: Progress) -> impl Future<Output = Result<(), CallError>> + Send;
}
