//! The history of a simulated run, shared by all its clients.
//!
//! Invariant: every invocation is completed, as unknown if its client is dropped.

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use super::{trace::Trace, trimmer::Trims};
use crate::{
    history::{Actor, Call, History, Note, OpId, Reply, Step, Value},
    payload::Values,
};

#[derive(Clone)]
pub struct Recorder {
    pub trace: Trace,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    history: History,
    values: Values,
    processes: u32,
    progress: BTreeMap<u32, Progress>,
    trims: BTreeMap<u32, Trims>,
}

/// What a partition has acknowledged.
#[derive(Clone, Copy, Default)]
pub struct Progress {
    pub batches: u64,
    pub end: u64,
}

impl Recorder {
    pub fn new(trace: Trace) -> Self {
        Self { trace, state: Arc::default() }
    }

    /// A process that has not acted before.
    pub fn actor(&self, node: Option<u32>, partition: u32) -> Actor {
        let mut state = self.state.lock();
        state.processes += 1;
        Actor { process: state.processes, node, partition: Some(partition) }
    }

    pub fn value(&self, is_large: bool) -> Value {
        self.state.lock().values.fresh(is_large)
    }

    pub fn progress(&self, partition: u32) -> Progress {
        self.state.lock().progress.get(&partition).copied().unwrap_or_default()
    }

    pub fn trims<T>(&self, partition: u32, with: impl FnOnce(&mut Trims) -> T) -> T {
        with(self.state.lock().trims.entry(partition).or_default())
    }

    pub fn invoke(&self, actor: Actor, call: Call) -> Pending {
        let id = self.state.lock().history.invoke(self.now_ns(), actor, call);
        Pending { id, partition: actor.partition, recorder: self.clone(), outcome: None }
    }

    pub fn note(&self, note: Note) {
        tracing::info!(at_ms = self.trace.now_ms(), "{note:?}");
        self.state.lock().history.note(self.now_ns(), note);
    }

    pub fn history(&self) -> History {
        self.state.lock().history.clone()
    }

    fn now_ns(&self) -> u64 {
        self.trace.now_ms() * 1_000_000
    }
}

/// An operation that has been invoked.
pub struct Pending {
    pub id: OpId,
    partition: Option<u32>,
    recorder: Recorder,
    outcome: Option<Step>,
}

impl Pending {
    pub fn complete(mut self, outcome: Step) {
        self.outcome = Some(outcome);
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let outcome = self.outcome.take().unwrap_or_else(|| Step::info("the client left"));
        let mut state = self.recorder.state.lock();
        if let (&Step::Ok(Reply::Appended { offset, count }), Some(partition)) =
            (&outcome, self.partition)
        {
            let progress = state.progress.entry(partition).or_default();
            *progress =
                Progress { batches: progress.batches + 1, end: progress.end.max(offset + count) };
        }
        state.history.complete(self.recorder.now_ns(), self.id, outcome);
    }
}
