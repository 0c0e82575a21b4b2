//! Outcomes, and waiting for them. Invariant: a batch's records share one
//! slot, which is filled once; a record costs no allocation of its own.

use std::{
    pin::Pin,
    sync::{Arc, OnceLock},
    task::{Context, Poll, Waker},
};

use asof_proto::Offset;
use parking_lot::Mutex;

use crate::{Refusal, Token};

/// How a write ended. There will never be a fourth way.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The record is on a majority's disks.
    #[non_exhaustive]
    Committed {
        /// Its partition.
        partition: u32,
        /// Its permanent offset.
        offset: Offset,
    },
    /// The record is not in the log, and never will be.
    Refused(Refusal),
    /// The record was in flight when contact was lost, and may be committed,
    /// now or later. [`Client::settle`](crate::Client::settle) finds out.
    Unknown(Token),
}

impl Outcome {
    /// Given a batch's first outcome, that of the record `place` further on.
    pub(super) fn plus(&self, place: u32) -> Self {
        match self {
            &Self::Committed { partition, offset } => {
                Self::Committed { partition, offset: offset.plus(place) }
            }
            Self::Refused(refusal) => Self::Refused(refusal.clone()),
            Self::Unknown(token) => Self::Unknown(token.plus(place)),
        }
    }
}

/// Where the outcome of a batch's first record goes.
#[derive(Debug, Default)]
pub(super) struct Slot {
    outcome: OnceLock<Outcome>,
    wakers: Mutex<Vec<Waker>>,
}

impl Slot {
    pub fn fill(&self, outcome: Outcome) {
        assert!(self.outcome.set(outcome).is_ok(), "a batch got two outcomes");
        let wakers = std::mem::take(&mut *self.wakers.lock());
        wakers.into_iter().for_each(Waker::wake);
    }
}

/// A future for one record's [`Outcome`]. Dropping it does not stop the write.
#[derive(Debug)]
pub struct Receipt {
    slot: Arc<Slot>,
    place: u32,
    /// Which of the slot's wakers is this receipt's.
    waker: Option<usize>,
}

impl Receipt {
    pub(super) fn new(slot: Arc<Slot>, place: u32) -> Self {
        Self { slot, place, waker: None }
    }

    pub(super) fn refused(refusal: Refusal) -> Self {
        let slot = Slot::default();
        slot.fill(Outcome::Refused(refusal));
        Self::new(Arc::new(slot), 0)
    }

    /// The receipt of the record `places` further on in the same
    /// [`append_at`](crate::Producer::append_at), which must have that many more.
    #[doc(hidden)]
    #[must_use]
    pub fn plus(&self, places: u32) -> Self {
        Self::new(self.slot.clone(), self.place.saturating_add(places))
    }

    /// The outcome, if it is known already.
    pub fn outcome(&self) -> Option<Outcome> {
        self.slot.outcome.get().map(|first| first.plus(self.place))
    }
}

impl Future for Receipt {
    type Output = Outcome;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Outcome> {
        let this = self.get_mut();
        if this.slot.outcome.get().is_none() {
            let mut wakers = this.slot.wakers.lock();
            match this.waker.and_then(|index| wakers.get_mut(index)) {
                Some(waker) => waker.clone_from(cx.waker()),
                None => {
                    this.waker = Some(wakers.len());
                    wakers.push(cx.waker().clone());
                }
            }
        }
        // Looking after the waker is in place leaves no moment for `fill` to go unseen.
        this.outcome().map_or(Poll::Pending, Poll::Ready)
    }
}
