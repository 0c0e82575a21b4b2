//! A run's time, its fingerprint, and the count of what it exercised.
//!
//! Invariant: the fingerprint covers everything recorded, in order and with its time.

use std::{
    collections::BTreeMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use parking_lot::Mutex;

/// How often each kind of fault and each notable state occurred.
pub type Tally = BTreeMap<String, u64>;

#[derive(Clone, Default)]
pub struct Trace(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    now_ms: u64,
    hasher: DefaultHasher,
    tally: Tally,
}

impl Trace {
    pub fn now_ms(&self) -> u64 {
        self.0.lock().now_ms
    }

    pub fn advance_to(&self, now_ms: u64) {
        self.0.lock().now_ms = now_ms;
    }

    pub fn record(&self, event: impl Hash) {
        let state = &mut *self.0.lock();
        (state.now_ms, event).hash(&mut state.hasher);
    }

    pub fn count(&self, what: &str, times: u64) {
        if times > 0 {
            *self.0.lock().tally.entry(what.to_owned()).or_default() += times;
        }
    }

    pub fn fingerprint(&self) -> u64 {
        self.0.lock().hasher.finish()
    }

    pub fn tally(&self) -> Tally {
        self.0.lock().tally.clone()
    }
}
