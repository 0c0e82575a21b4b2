//! What a partition does while it has no quorum.
//!
//! Invariant checked: a write that begins and ends within an outage, at a node
//! that runs all the while, is never in the log; and no exact end is reported.
//! A write to a paused node is exempt, as it arrives only when the node wakes,
//! and so is one whose client chooses its own nodes.

use super::{
    Anomaly, Standard, Verdict,
    facts::{Facts, exact_end, only},
};
use crate::history::{Call, Operation};

pub fn check(facts: &Facts<'_>, standard: &Standard, verdict: &mut Verdict) {
    for outage in &facts.operations {
        let (Call::Outage { reachable }, Some(over)) = (outage.call, outage.completion) else {
            continue;
        };
        let within =
            |op: &Operation<'_>| op.id > outage.id && op.completed_at < outage.completed_at;

        for batch in facts.batches.iter().filter(|batch| within(&batch.op)) {
            let op = &batch.op;
            let node = op.actor.node.filter(|node| reachable.contains(node));
            let (Some(node), Some(given_up)) = (node, op.completion) else { continue };
            let answered = op.failed() || op.reply().is_some();
            if !answered && given_up.time_ns.saturating_add(standard.ghost_grace_ns) > over.time_ns
            {
                continue;
            }
            verdict.evidence.given_up_in_outage += 1;
            if let Some(place) = facts.place_of(batch) {
                let message = format!(
                    "value {} is at offset {}, though it went to node {node} and was given up while there was no quorum",
                    place.value.0, place.offset
                );
                let ops = [outage.id, op.id, place.by];
                facts.flag(verdict, Anomaly::Ghost, &ops, &[only(place.offset)], message);
            }
        }

        for op in facts.operations.iter().filter(|op| within(op)) {
            if let Some(end) = exact_end(op) {
                let message = format!("the end {end} was called exact while there was no quorum");
                facts.flag(verdict, Anomaly::NotFrozen, &[outage.id, op.id], &[], message);
            }
        }
    }
}
