//! This node's replica of a partition: its committed state, its gate and its reads.
//!
//! Invariant: readers see applied entries only, and each of those starts at the offset where
//! the one before it ended.

mod aborts;
mod command;
mod condition;
mod dated;
mod draft;
mod endings;
mod fill;
mod gate;
mod history;
mod kept;
mod notes;
mod sizes;
mod state;
mod stored;
mod transactions;
mod trim;
mod write;

use std::{io, sync::Arc};

use asof_log::LogIndex;
use asof_proto::{
    GroupId, Offset,
    batch::Batch,
    v1::{Reason, Refusal},
};
use asof_raft::{Command, Host, Machine, Members, Replica, ReplicaId, Unreadable};
use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use tokio::{
    sync::{OwnedSemaphorePermit, mpsc, watch},
    time::Instant,
};

pub use self::stored::stored_batches;
pub(crate) use self::{
    aborts::Aborts,
    endings::{Endings, not_open},
    fill::Fill,
    kept::{Compact, Step},
    notes::Intended,
    state::NOTHING_MISSING,
    transactions::View,
    write::{Write, intact},
};
use self::{
    command::Action,
    condition::Attempt,
    gate::{Answer, Gate, Sender, Waiting},
    state::State,
    trim::LastFold,
};
use crate::{
    call::{
        CallError, Deadline,
        ticket::{self, Patience},
    },
    relay::Debt,
    wire::{PartitionCheckpoint, reply},
};

/// How much of the log one read gathers.
const PAGE_BYTES: usize = 1 << 20;

/// How far a partition is known to be committed.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Position {
    pub start: Offset,
    pub end: Offset,
    /// The last stable offset: where the earliest open transaction began, or else the end.
    pub stable: Offset,
    pub mark: u64,
    /// How many records the relay is not yet known to have delivered.
    pub owed: u64,
    /// None of them is before this offset.
    pub settled: u64,
    pub claim: Option<u64>,
    /// Compaction has passed over the offsets before this.
    pub compacted: Offset,
    /// The entry that brought it here.
    index: u64,
}

/// The partition's state machine.
struct Ledger {
    last_fold: Mutex<LastFold>,
    state: Mutex<State>,
    position: watch::Sender<Position>,
    /// Apart from the position, so that only mirrored batches wake the relay.
    debt: watch::Sender<Debt>,
}

impl Ledger {
    fn publish(&self, state: &State, index: u64) {
        let State { start, end, mark, .. } = *state;
        let owed = state.outbox.owed();
        let stable = state.last_stable();
        let settled = state.outbox.held_from().unwrap_or(end.0).min(stable.0);
        let claim = state.claim.current();
        self.position.send_replace(Position {
            start,
            end,
            stable,
            mark,
            owed,
            settled,
            claim,
            compacted: Offset(state.compacted.point),
            index,
        });
    }

    fn publish_debt(&self, state: &State) {
        let debt = state.stable_debt();
        self.debt.send_if_modified(|known| std::mem::replace(known, debt) != debt);
    }
}

impl Machine for Ledger {
    fn apply(&self, index: LogIndex, command: &Command) -> io::Result<Bytes> {
        let (time_ms, action) = command::decode(command.body().clone())?;
        let mut state = self.state.lock();
        match action {
            Action::Records { batches, notes } => {
                for batch in &batches {
                    let (stamped, end) = (batch.base_offset(), state.end);
                    if stamped != end {
                        let message =
                            format!("entry {index} starts at offset {stamped}, not {end}");
                        return Err(io::Error::other(message));
                    }
                    state.add(batch.stamp(), batch.offset_count(), batch.bytes().len(), time_ms);
                }
                for note in &notes {
                    let noted = note.kind.as_ref().zip(batches.get(note.batch as usize));
                    let (kind, batch) =
                        noted.ok_or_else(|| io::Error::other("a note of a newer release"))?;
                    state.note(kind, batch.base_offset()..batch.end_offset());
                }
                if !notes.is_empty() {
                    self.publish_debt(&state);
                }
            }
            Action::Delivered(to) => {
                state.outbox.settle(to);
                self.publish_debt(&state);
            }
            Action::Fence(revision) => state.revision = state.revision.max(revision),
            Action::Claim(claim) => state.claim = claim,
            Action::Unopened { producer, serial } => {
                state.transactions.endings.add(producer, serial)
            }
            Action::Compact(step) => state.compact(&step, index, time_ms),
            Action::BeginAt(at) => state.begin_at(at),
            Action::Trim(before) => _ = state.trim(before),
            Action::Seal { producer, epoch } => drop(state.seal(producer, epoch, 0, time_ms)),
        }
        state.finish(time_ms);
        self.publish(&state, index.0);
        Ok(Bytes::new())
    }

    fn save(&self) -> io::Result<Bytes> {
        Ok(PartitionCheckpoint::from(&*self.state.lock()).encode_to_vec().into())
    }

    fn restore(&self, saved: Bytes) -> io::Result<()> {
        let mut state = self.state.lock();
        *state = PartitionCheckpoint::decode(saved)?.into();
        self.publish(&state, 0);
        self.publish_debt(&state);
        Ok(())
    }
}

pub(crate) struct Partition {
    pub replica: Replica,
    ledger: Arc<Ledger>,
    gate: mpsc::UnboundedSender<Waiting>,
}

impl Partition {
    pub(crate) fn open(host: &Host, group: GroupId, founders: &[ReplicaId]) -> Self {
        let ledger = Arc::new(Ledger {
            last_fold: Mutex::new(LastFold { at: Instant::now(), trimmed_bytes: 0 }),
            state: Mutex::default(),
            position: watch::Sender::default(),
            debt: watch::Sender::default(),
        });
        let members = Members::new(founders.iter().copied(), []);
        let preference = founders.iter().map(|founder| founder.node).collect();
        let replica = host.open(group, &members, preference, ledger.clone());
        let (gate, queue) = mpsc::unbounded_channel();
        let task = Gate {
            host: host.clone(),
            replica: replica.clone(),
            ledger: ledger.clone(),
            tip: None,
        };
        host.spawn(task.run(queue));
        Self { replica, ledger, gate }
    }

    pub(crate) fn position(&self) -> Position {
        *self.ledger.position.borrow()
    }

    /// The bytes of batches from the log's start on.
    pub(crate) fn retained_bytes(&self) -> u64 {
        self.ledger.state.lock().retained_bytes()
    }

    pub(crate) fn producers(&self) -> Vec<crate::wire::ProducerRecord> {
        self.ledger.state.lock().producers()
    }

    /// Whether damage that no peer can mend has stopped the replay of its log.
    pub(crate) fn is_stuck(&self) -> bool {
        self.replica.health() == asof_raft::Health::Damaged && !self.replica.is_running()
    }

    /// Waits until the partition is known to be committed as far as `end`.
    pub(crate) async fn wait_for_end(&self, end: Offset) -> Result<(), Unreadable> {
        self.wait_for(|at| at.end >= end).await
    }

    /// Waits until the partition is known to have a position that `is_far_enough`.
    pub(crate) async fn wait_for(
        &self,
        is_far_enough: impl FnMut(&Position) -> bool,
    ) -> Result<(), Unreadable> {
        let mut position = self.ledger.position.subscribe();
        let reached = async { position.wait_for(is_far_enough).await.map(|at| at.index) };
        let is_applied = tokio::select! {
            biased;
            Ok(index) = reached => self.replica.wait_applied(LogIndex(index)).await,
            () = self.replica.stopped() => false,
        };
        is_applied.then_some(()).ok_or(Unreadable::Removed)
    }

    /// Queues a write at the gate at once, and returns its outcome to come.
    pub(crate) fn write(
        self: Arc<Self>,
        write: Write,
        deadline: Deadline,
        memory: OwnedSemaphorePermit,
    ) -> impl Future<Output = Result<reply::Kind, CallError>> {
        let attempt = match &write {
            Write::Batch { batch, condition, .. } => Attempt {
                stamp: batch.stamp(),
                count: batch.count(),
                condition: condition.as_deref().copied().unwrap_or_default(),
            },
            _ => Attempt::default(),
        };
        let (ticket, stub) = ticket::issue(deadline);
        drop(self.gate.send(Waiting { write, sender: Sender { ticket, _memory: memory } }));
        async move {
            let answer =
                stub.wait(Patience::UntilDeadline).await?.ok_or_else(CallError::lost_quorum)?;
            match answer {
                Answer::Final(outcome) => outcome,
                Answer::Repeat => deadline.or_unknown(self.first_attempt(attempt)).await?,
                Answer::Unmet(mark) => {
                    Box::pin(self.explain_unmet(attempt, mark, deadline.refuse_at)).await
                }
            }
        }
    }

    /// Waits for the earlier attempt at a repeated batch to commit.
    async fn first_attempt(&self, attempt: Attempt) -> Result<reply::Kind, CallError> {
        let mut position = self.ledger.position.subscribe();
        loop {
            if let Some(committed) = self.ledger.state.lock().repeated(attempt) {
                return Ok(committed);
            }
            tokio::select! {
                biased;
                _ = position.changed() => {}
                () = self.replica.not_leading() => return Err(CallError::lost_quorum()),
            }
        }
    }

    /// Committed batches, starting with the one that holds `offset`; none if there are none
    /// yet. `cursor` spares a reader that goes on from here the search for its next entry.
    pub(crate) async fn page(
        &self,
        offset: Offset,
        cursor: &mut Option<LogIndex>,
    ) -> Result<Vec<Batch>, Unreadable> {
        if offset >= self.position().compacted {
            let batches = self.original_page(offset, cursor).await?;
            // Or else their entries may have been dropped during the read.
            if offset >= self.position().compacted {
                return Ok(batches);
            }
        }
        *cursor = None;
        Box::pin(self.kept_page(offset)).await
    }

    async fn original_page(
        &self,
        offset: Offset,
        cursor: &mut Option<LogIndex>,
    ) -> Result<Vec<Batch>, Unreadable> {
        let mut batches = Vec::new();
        while batches.is_empty() {
            if cursor.is_none() {
                *cursor = self.replica.find_offset(offset).await?;
            }
            let Some(from) = *cursor else { break };
            let entries = self.replica.read(from, PAGE_BYTES).await?;
            let Some(last) = entries.last() else { break };
            *cursor = Some(LogIndex(last.id.index.0 + 1));
            for entry in &entries {
                let all = stored_batches(entry).map_err(Unreadable::Io)?;
                batches.extend(all.into_iter().filter(|batch| batch.end_offset() > offset));
            }
            // What compaction has appended may go on for long, so search rather than read on.
            cursor.take_if(|_| entries.iter().all(|entry| entry.records.is_none()));
        }
        Ok(batches)
    }
}

pub(crate) fn unreadable(error: &Unreadable, offset: Option<Offset>) -> Refusal {
    let place = offset.map_or_else(String::new, |offset| format!(" at offset {offset}"));
    let reason = match error {
        Unreadable::Damaged(_) => Reason::Damaged,
        Unreadable::Removed | Unreadable::Io(_) => Reason::Busy,
    };
    Refusal::new(reason, format!("cannot read{place}: {error}"))
}
