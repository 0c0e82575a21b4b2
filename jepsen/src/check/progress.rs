//! Whether the run did enough for a pass to mean something.
//!
//! Invariant checked: the partition committed a stated number of batches, took
//! a write after healing, and was then read whole from every replica.

use super::{Anomaly, Standard, Verdict, facts::Facts};
use crate::history::{Call, Operation};

pub fn check(
    facts: &Facts<'_>,
    replicas: &[u32],
    healed_at: Option<usize>,
    standard: &Standard,
    verdict: &mut Verdict,
) {
    let count = |which: fn(&Operation<'_>) -> bool| {
        facts.batches.iter().filter(|batch| which(&batch.op)).count() as u64
    };
    let (acknowledged, refused) = (count(|op| op.reply().is_some()), count(|op| op.failed()));
    let evidence = &mut verdict.evidence;
    evidence.acknowledged += acknowledged;
    evidence.refused += refused;
    evidence.unknown += facts.batches.len() as u64 - acknowledged - refused;
    evidence.settled += facts.batches.iter().filter(|b| b.settled.is_some()).count() as u64;
    if acknowledged < standard.least_batches {
        let least = standard.least_batches;
        let message =
            format!("{acknowledged} batches were acknowledged, of at least {least} needed");
        facts.flag(verdict, Anomaly::TooLittle, &[], &[], message);
    }

    let healed = |op: &&Operation<'_>| healed_at.is_some_and(|at| op.id.0 > at);
    let appends: Vec<_> = facts.batches.iter().map(|batch| &batch.op).filter(healed).collect();
    if !appends.iter().any(|op| op.reply().is_some()) {
        let last: Vec<_> = appends.last().map(|op| op.id).into_iter().collect();
        let message = "no write was acknowledged after healing".into();
        facts.flag(verdict, Anomaly::NoProgress, &last, &[], message);
    }

    for &node in replicas {
        if !facts.final_reads().any(|(op, _)| op.actor.node == Some(node)) {
            let tried =
                |op: &&Operation<'_>| *op.call == Call::FinalRead && op.actor.node == Some(node);
            let last: Vec<_> =
                facts.operations.iter().rfind(tried).map(|op| op.id).into_iter().collect();
            let message = format!("the replica on node {node} could not be read after healing");
            facts.flag(verdict, Anomaly::NoProgress, &last, &[], message);
        }
    }
}
