//! What a coordinator of transactions waits for, during one term. None of it is replicated.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use prost::Message;
use tokio::time::Instant;

use crate::{
    groups::{Caller, limits::ITEM_BYTES},
    wire::{TransactionAnswer, TransactionCall},
};

/// How long a request waits for markers to be written. An election fits in it.
const HOLD: Duration = Duration::from_secs(2);
const MAX_HELD_BYTES: usize = 8 << 20;

/// A request that waits for the markers of its id's last transaction.
pub(super) enum Held {
    /// It has been decided, and only its answer waits.
    Answer(TransactionAnswer),
    Call(TransactionCall),
}

impl Held {
    fn weight(&self) -> usize {
        let bytes = match self {
            Self::Answer(answer) => answer.encoded_len(),
            Self::Call(call) => call.encoded_len(),
        };
        8 * ITEM_BYTES + 4 * bytes
    }
}

/// What an id waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Due {
    /// Its transaction times out.
    Abort(Instant),
    /// Its markers are on their way.
    #[default]
    Markers,
    /// Its markers are written. That is recorded along with its next change, or else by then.
    Complete(Instant),
    Expire(Instant),
}

#[derive(Default)]
struct Slot {
    due: Due,
    /// In order of arrival, each with the time at which it stops waiting.
    held: Vec<(Instant, Caller, Held)>,
}

#[derive(Default)]
pub(in crate::groups) struct Agenda {
    slots: BTreeMap<String, Slot>,
    timers: BTreeSet<(Instant, String)>,
    /// The timers of ids without a transaction.
    idle: BTreeSet<(Instant, String)>,
    held_bytes: usize,
}

impl Agenda {
    pub(in crate::groups) fn wake_at(&self) -> Option<Instant> {
        self.next().map(|(at, _)| *at)
    }

    /// The id whose time comes first.
    pub(super) fn next(&self) -> Option<&(Instant, String)> {
        self.timers.first().into_iter().chain(self.idle.first()).min()
    }

    /// The id but `spared` that has been without a transaction for longest, and when it expires.
    pub(super) fn idlest(&self, spared: &str) -> Option<&(Instant, String)> {
        self.idle.iter().find(|(_, id)| id != spared)
    }

    pub(super) fn due(&self, id: &str) -> Option<Due> {
        self.slots.get(id).map(|slot| slot.due)
    }

    pub(super) fn set_due(&mut self, id: &str, due: Due) {
        self.edit(id, |slot| slot.due = due);
    }

    /// Gives the request back if there is no room to hold it.
    pub(super) fn hold(&mut self, now: Instant, id: &str, to: Caller, held: Held) -> Option<Held> {
        if self.held_bytes + held.weight() > MAX_HELD_BYTES {
            return Some(held);
        }
        self.held_bytes += held.weight();
        self.edit(id, |slot| slot.held.push((now + HOLD, to, held)));
        None
    }

    /// Takes the requests that have waited long enough by `now`, or without it all of them.
    pub(super) fn release(&mut self, id: &str, now: Option<Instant>) -> Vec<(Caller, Held)> {
        let released: Vec<_> = self.edit(id, |slot| {
            let count = slot.held.partition_point(|it| now.is_none_or(|now| it.0 <= now));
            slot.held.drain(..count).map(|(_, caller, held)| (caller, held)).collect()
        });
        self.held_bytes -= released.iter().map(|(_, held)| held.weight()).sum::<usize>();
        released
    }

    /// For an id that holds no request.
    pub(super) fn remove(&mut self, id: &str) {
        self.set_due(id, Due::Markers);
        self.slots.remove(id);
    }

    fn edit<T>(&mut self, id: &str, change: impl FnOnce(&mut Slot) -> T) -> T {
        let mut slot = self.slots.remove(id).unwrap_or_default();
        if let Some((timers, at)) = self.timer_of(&slot) {
            timers.remove(&(at, id.to_owned()));
        }
        let result = change(&mut slot);
        if let Some((timers, at)) = self.timer_of(&slot) {
            timers.insert((at, id.to_owned()));
        }
        self.slots.insert(id.to_owned(), slot);
        result
    }

    fn timer_of(&mut self, slot: &Slot) -> Option<(&mut BTreeSet<(Instant, String)>, Instant)> {
        match slot.due {
            Due::Abort(at) | Due::Complete(at) => Some((&mut self.timers, at)),
            Due::Markers => Some((&mut self.timers, slot.held.first()?.0)),
            Due::Expire(at) => Some((&mut self.idle, at)),
        }
    }
}
