//! What a workload's checker is given: its own operations, and a place for what it finds.

use std::ops::Deref;

use super::Workload;
use crate::{
    check::{Anomaly, Finding, Verdict},
    history::{History, OpId, Operation, Step},
};

/// A proof shows an answer only if its line is this short, so that a whole log is never one.
const PROOF_BYTES: usize = 1_000;

/// A workload's own kind of call.
pub trait Own: Sized {
    type Reply;

    fn of<'a>(op: &Operation<'a>) -> Option<(&'a Self, Option<&'a Self::Reply>)>;
}

/// One of a workload's operations.
pub struct Op<'a, C: Own> {
    pub call: &'a C,
    /// The answer, if it succeeded.
    pub answer: Option<&'a C::Reply>,
    operation: Operation<'a>,
}

impl<'a, C: Own> Deref for Op<'a, C> {
    type Target = Operation<'a>;

    fn deref(&self) -> &Operation<'a> {
        &self.operation
    }
}

pub struct Judge<'a> {
    pub workload: Workload,
    pub history: &'a History,
    pub operations: &'a [Operation<'a>],
    pub verdict: &'a mut Verdict,
}

impl<'a> Judge<'a> {
    /// The workload's operations, in the order invoked.
    pub fn own<C: Own>(&self) -> Vec<Op<'a, C>> {
        let own = |&operation: &Operation<'a>| {
            C::of(&operation).map(|(call, answer)| Op { call, answer, operation })
        };
        self.operations.iter().filter_map(own).collect()
    }

    /// Reports an anomaly that `ops` prove.
    pub fn flag(&mut self, anomaly: Anomaly, ops: &[OpId], message: String) {
        let (events, name) = (self.history.events(), self.workload.name());
        self.verdict.add(anomaly, || {
            let proof = events.iter().filter(|event| ops.contains(&event.op)).filter(|event| {
                !matches!(event.step, Step::Ok(_)) || event.to_json().len() <= PROOF_BYTES
            });
            let message = format!("{name}: {message}");
            Finding { anomaly, partition: None, message, proof: proof.cloned().collect() }
        });
    }

    /// Counts what was examined, for the verdict and a campaign's table.
    pub fn count(&mut self, what: &str, times: usize) {
        let what = format!("{}: {what}", self.workload.name());
        *self.verdict.evidence.workloads.entry(what).or_default() += times as u64;
    }

    /// Counts something that a run must have had for its pass to mean anything.
    pub fn demand(&mut self, what: &str, times: usize) {
        self.count(what, times);
        if times == 0 {
            self.flag(Anomaly::TooLittle, &[], format!("there were no {what}"));
        }
    }
}
