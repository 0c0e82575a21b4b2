//! What may be asked of a partition's gate, and its form between nodes.

use asof_proto::{
    Offset,
    batch::{Batch, BatchError},
};
use bytes::Bytes;

use super::{Compact, Fill};
use crate::{
    relay::Progress,
    wire::{self, ClaimChange, Condition, Enlistment, TransactionMarker, note, request},
};

pub(crate) enum Write {
    /// A validated batch.
    Batch {
        batch: Batch,
        max_timestamp: i64,
        mark: u64,
        /// The revision of the topic under which it was validated.
        revision: u64,
        note: Option<Box<note::Kind>>,
        /// For a batch that may open its transaction here.
        enlistment: Option<Enlistment>,
        condition: Option<Box<Condition>>,
    },
    Claim(ClaimChange),
    Seal {
        producer: i64,
        epoch: i16,
        mark: u64,
    },
    Trim {
        before: Offset,
        revision: u64,
    },
    /// The relay has got this far.
    Delivered(Progress),
    /// Refuse, from now on, what was decided under an earlier revision of the topic.
    Fence {
        revision: u64,
    },
    /// Put records back at their old offsets.
    Fill(Fill),
    /// End a transaction.
    Marker(TransactionMarker),
    /// Drop the log before the start.
    Fold,
    /// Start a segment on every replica, and say where the partition then ends.
    Roll,
    Compact(Compact),
}

impl From<Write> for request::Kind {
    fn from(write: Write) -> Self {
        match write {
            Write::Batch { batch, max_timestamp, mark, enlistment, revision, note, condition } => {
                let (bytes, condition) = (batch.into_bytes(), condition.map(|it| *it));
                let intent = match note.map(|note| *note) {
                    // Only the gate makes notes of conditions and transactions.
                    None
                    | Some(note::Kind::Met(_) | note::Kind::Began(_) | note::Kind::Ended(_)) => {
                        None
                    }
                    Some(note::Kind::Intent(intent)) => Some(intent),
                    Some(note::Kind::Receipt(receipt)) => {
                        return Self::Deliver(wire::Delivery {
                            receipt: Some(receipt),
                            batch: bytes,
                        });
                    }
                };
                Self::Batch(wire::Batch {
                    bytes,
                    max_timestamp,
                    mark,
                    enlistment,
                    revision,
                    intent,
                    condition,
                })
            }
            Write::Claim(change) => Self::Claim(change),
            Write::Seal { producer, epoch, mark } => {
                Self::Seal(wire::Seal { producer, epoch: epoch.into(), mark })
            }
            Write::Trim { before, revision } => {
                Self::Trim(wire::Trim { before: before.0, revision })
            }
            Write::Marker(marker) => Self::Marker(marker),
            Write::Fence { revision } => Self::Fence(revision),
            Write::Fill(fill) => Self::Fill(fill.into()),
            // Only a leader orders these, of its own gate.
            Write::Fold | Write::Roll | Write::Compact(_) | Write::Delivered(_) => {
                Self::Trim(wire::Trim::default())
            }
        }
    }
}

/// A batch that another node has validated, unless it was damaged on the way.
pub(crate) fn intact(bytes: Bytes) -> Result<Batch, BatchError> {
    Batch::parse(bytes).and_then(|batch| batch.verify_checksum().map(|()| batch))
}
