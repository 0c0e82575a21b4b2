//! The order in which readers get records.
//!
//! Invariant checked: a read returns exactly the offsets of its range, and a
//! consumer's polls continue one another, rising by one each record.

use std::{cmp::Ordering, collections::BTreeMap};

use super::{
    Anomaly, Verdict,
    facts::{Facts, exact_end, first_retained, only, records},
};
use crate::history::{Call, OpId, Operation, Reply};

/// Where a reader must go on, and the operation that left it there.
#[derive(Clone, Copy)]
struct Position {
    next: u64,
    by: OpId,
}

pub fn check(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut consumers: BTreeMap<u32, Position> = BTreeMap::new();
    for op in &facts.operations {
        match *op.call {
            Call::Poll { seek } => {
                if let Some(next) = seek {
                    consumers.insert(op.actor.process, Position { next, by: op.id });
                }
                verdict.evidence.records_polled += records(op).len() as u64;
                carry_on(facts, op, &mut consumers, verdict);
            }
            Call::Consume => {
                verdict.evidence.records_consumed += records(op).len() as u64;
                carry_on(facts, op, &mut consumers, verdict);
            }
            Call::Fetch { from } => {
                verdict.evidence.records_fetched += records(op).len() as u64;
                follow(facts, op, &mut Position { next: from, by: op.id }, verdict);
            }
            Call::Read { from, until } => range(facts, op, from, until, verdict),
            Call::FinalRead => range(facts, op, first_retained(op), None, verdict),
            _ => {}
        }
    }
}

fn carry_on(
    facts: &Facts<'_>,
    op: &Operation<'_>,
    consumers: &mut BTreeMap<u32, Position>,
    verdict: &mut Verdict,
) {
    let Some(first) = records(op).first() else { return };
    let start = Position { next: first.offset, by: op.id };
    follow(facts, op, consumers.entry(op.actor.process).or_insert(start), verdict);
}

fn range(
    facts: &Facts<'_>,
    op: &Operation<'_>,
    from: u64,
    until: Option<u64>,
    verdict: &mut Verdict,
) {
    let served = op.reply().filter(|reply| !matches!(reply, Reply::Gone { .. }));
    let Some(until) = served.and(until.or(exact_end(op))) else { return };
    let mut position = Position { next: from, by: op.id };
    follow(facts, op, &mut position, verdict);
    let anomaly = match position.next.cmp(&until.max(from)) {
        Ordering::Equal => return,
        Ordering::Less => Anomaly::PollSkip,
        Ordering::Greater => Anomaly::Miscount,
    };
    let message = format!("a read of {from}..{until} finished at offset {}", position.next);
    facts.flag(verdict, anomaly, &[op.id], &[only(position.next.saturating_sub(1))], message);
}

fn follow(facts: &Facts<'_>, op: &Operation<'_>, position: &mut Position, verdict: &mut Verdict) {
    for seen in records(op) {
        let (expected, got) = (position.next, seen.offset);
        if got != expected {
            let anomaly = if got > expected { Anomaly::PollSkip } else { Anomaly::BackwardPoll };
            let process = op.actor.process;
            let message = format!("process {process} was due offset {expected} and got {got}");
            let shown = [only(expected.saturating_sub(1)), only(got)];
            facts.flag(verdict, anomaly, &[position.by, op.id], &shown, message);
        }
        *position = Position { next: got.saturating_add(1), by: op.id };
    }
}
