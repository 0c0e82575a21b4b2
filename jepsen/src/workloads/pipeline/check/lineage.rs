//! Invariant checked: the lineage lists each decision that committed, once, as its worker sent it
//! and with its outputs where they are, and names it as the origin of those and of nothing else.

use std::collections::BTreeMap;

use super::{Call, Decided, Facts, Recorded, Reply};
use crate::{check::Anomaly, workloads::Judge};

pub fn check(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let mut listed = BTreeMap::new();
    for recorded in &facts.survey.decisions {
        if listed.insert(recorded.id, recorded).is_some() {
            judge.flag(Anomaly::FalseLineage, &[], format!("{:?} is listed twice", recorded.id));
        }
    }
    for decision in &facts.decided {
        let found = decision.id.and_then(|id| listed.remove(&id));
        let truth = truth(facts, decision);
        if found.is_none() || found != truth.as_ref() {
            let message = format!("a decision is listed as {found:?}, and was {truth:?}");
            judge.flag(Anomaly::FalseLineage, &[decision.op.id], message);
        }
    }
    for recorded in listed.values() {
        judge.flag(Anomaly::FalseLineage, &[], format!("no worker proposed {recorded:?}"));
    }
    origins(facts, judge);
    answers(facts, judge);
}

/// What the lineage should say of a decision.
fn truth(facts: &Facts<'_>, &Decided { proposal, id, .. }: &Decided<'_>) -> Option<Recorded> {
    Some(Recorded {
        id: id?,
        window: proposal.window,
        lease: proposal.lease,
        reads: proposal.reads.clone(),
        outputs: facts.outputs(proposal),
        gave_up: proposal.gave_up,
    })
}

fn origins(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let mut told = BTreeMap::new();
    for &(span, id) in &facts.survey.origins {
        let end = span.end.min(facts.log(span.lane).len() as u64);
        told.extend((span.start..end).map(|offset| ((span.lane, offset), id)));
    }
    for &(lane, ref log) in &facts.survey.logs {
        for offset in log.iter().map(|seen| seen.offset) {
            let (writer, told) = (facts.writer(lane, offset), told.get(&(lane, offset)));
            let due = writer.and_then(|writer| writer.id);
            if told != Some(&due) {
                let message = format!("the origin of {lane}@{offset} is {due:?}, not {told:?}");
                judge.flag(Anomaly::FalseLineage, writer.map(|it| it.op.id).as_slice(), message);
            }
        }
    }
    judge.demand("origins of records", told.len());
}

/// The same holds of what was answered during the run, when other outputs may still be on their way.
fn answers(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let mut answered = 0;
    for op in facts.ops {
        let (&Call::Why(lane, offset), Some(Reply::Because(told))) = (op.call, op.answer) else {
            continue;
        };
        let writer = facts.writer(lane, offset);
        let mut due = writer.and_then(|writer| truth(facts, writer));
        if let (Some(due), Some(told)) = (&mut due, told) {
            due.outputs.retain(|span| span.lane == lane || told.outputs.contains(span));
        }
        if due != *told {
            let proof: Vec<_> = writer.map(|it| it.op.id).into_iter().chain([op.id]).collect();
            judge.flag(Anomaly::FalseLineage, &proof, format!("{lane}@{offset} is from {due:?}"));
        }
        answered += 1;
    }
    judge.count("questions why", answered);
}
