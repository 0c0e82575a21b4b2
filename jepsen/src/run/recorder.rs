//! The history of a live run, shared by all its clients.
//!
//! Invariant: the time is read under the history's lock, so order and time
//! agree; and every invocation is completed, as unknown if its client is dropped.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::Mutex;

use crate::{
    history::{Actor, Call, History, Note, OpId, Reply, Step, Value},
    payload::Values,
};

/// What each workload must manage, both before the faults and after them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feat {
    KafkaProduce,
    KafkaFetch,
    GroupCommit,
    Trim,
    AuditChange,
}

#[derive(Clone)]
pub struct Recorder {
    began: Instant,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    history: History,
    values: Values,
    processes: u32,
    awaited: Vec<Feat>,
    acknowledged: BTreeMap<u32, u64>,
    acknowledged_ends: BTreeMap<u32, u64>,
    polled_ends: BTreeMap<u32, u64>,
}

impl Recorder {
    pub fn new() -> Self {
        Self { began: Instant::now(), state: Arc::default() }
    }

    /// A process that has not acted before.
    pub fn actor(&self, node: Option<u32>, partition: u32) -> Actor {
        let mut state = self.state.lock();
        state.processes += 1;
        Actor { process: state.processes, node, partition: Some(partition) }
    }

    /// The values of a new batch, whose first record may be large.
    pub fn values(&self, count: usize, large: bool) -> Vec<Value> {
        let mut state = self.state.lock();
        (0..count).map(|nth| state.values.fresh(large && nth == 0)).collect()
    }

    /// Where the last acknowledged batch ends.
    pub fn acknowledged_end(&self, partition: u32) -> u64 {
        self.state.lock().acknowledged_ends.get(&partition).copied().unwrap_or(0)
    }

    /// The fewest batches that any of these partitions has acknowledged.
    pub fn fewest_acknowledged(&self, partitions: impl Iterator<Item = u32>) -> u64 {
        let state = self.state.lock();
        let count = |partition| state.acknowledged.get(&partition).copied().unwrap_or(0);
        partitions.map(count).min().unwrap_or(0)
    }

    /// How far the tailing consumers have come.
    pub fn polled_end(&self, partition: u32) -> u64 {
        self.state.lock().polled_ends.get(&partition).copied().unwrap_or(0)
    }

    pub fn invoke(&self, actor: Actor, call: Call) -> Pending {
        let is_poll = matches!(call, Call::Poll { .. });
        let id = self.state.lock().history.invoke(self.now_ns(), actor, call);
        Pending { id, partition: actor.partition, is_poll, recorder: self.clone(), outcome: None }
    }

    /// Forgets what the workloads have managed so far.
    pub fn await_feats(&self) {
        self.state.lock().awaited = vec![
            Feat::KafkaProduce,
            Feat::KafkaFetch,
            Feat::GroupCommit,
            Feat::Trim,
            Feat::AuditChange,
        ];
    }

    pub fn achieve(&self, feat: Feat) {
        self.state.lock().awaited.retain(|&awaited| awaited != feat);
    }

    pub fn awaited_feats(&self) -> Vec<Feat> {
        self.state.lock().awaited.clone()
    }

    pub fn note(&self, note: Note) {
        self.state.lock().history.note(self.now_ns(), note);
    }

    pub fn take(&self) -> History {
        std::mem::take(&mut self.state.lock().history)
    }

    fn now_ns(&self) -> u64 {
        self.began.elapsed().as_nanos() as u64
    }
}

/// An operation that has been invoked.
pub struct Pending {
    pub id: OpId,
    partition: Option<u32>,
    is_poll: bool,
    recorder: Recorder,
    outcome: Option<Step>,
}

impl Pending {
    /// Records the outcome, and says whether it is a success.
    pub fn complete(mut self, outcome: Step) -> bool {
        matches!(self.outcome.insert(outcome), Step::Ok(_))
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        let outcome = self.outcome.take().unwrap_or_else(|| Step::info("the client left"));
        let mut state = self.recorder.state.lock();
        if let (Step::Ok(Reply::Appended { .. }), Some(partition)) = (&outcome, self.partition) {
            *state.acknowledged.entry(partition).or_default() += 1;
        }
        let reached = match &outcome {
            Step::Ok(Reply::Appended { offset, count }) => {
                Some((&mut state.acknowledged_ends, offset.saturating_add(*count)))
            }
            Step::Ok(Reply::Records { records, .. }) if self.is_poll => {
                records.last().map(|last| (&mut state.polled_ends, last.offset.saturating_add(1)))
            }
            _ => None,
        };
        if let (Some((ends, reached)), Some(partition)) = (reached, self.partition) {
            let end = ends.entry(partition).or_default();
            *end = reached.max(*end);
        }
        state.history.complete(self.recorder.now_ns(), self.id, outcome);
    }
}
