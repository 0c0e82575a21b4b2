//! Invariant checked: a group's offset moves with the transaction that sent it, or not at all, and
//! so no record is consumed by two transactions that commit.

use std::collections::BTreeMap;

use super::{Call, Facts, Op, Reply, Txn};
use crate::{check::Anomaly, workloads::Judge};

/// What a transaction consumed.
#[derive(Clone, Copy)]
struct Consumed<'a> {
    txn: Txn,
    partition: u32,
    from: u64,
    until: u64,
    op: &'a Op<'a>,
}

pub fn check(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let consumed = facts.ops.iter().filter_map(|op| {
        let &Call::Consume(txn, partition, from, until) = op.call else { return None };
        Some((txn, Consumed { txn, partition, from, until, op }))
    });
    let consumed: BTreeMap<Txn, Consumed<'_>> = consumed.collect();
    let mut committed: Vec<_> =
        consumed.values().filter(|it| facts.fates[&it.txn].has_committed()).copied().collect();
    committed.sort_by_key(|it| (it.partition, it.from));
    for pair in committed.windows(2) {
        let [first, second] = [pair[0], pair[1]];
        if first.partition == second.partition && second.from < first.until {
            let Consumed { partition, from, .. } = second;
            let message =
                format!("two transactions consumed offset {from} of partition {partition}");
            judge.flag(Anomaly::DecidedTwice, &[first.op.id, second.op.id], message);
        }
    }

    for op in facts.ops {
        let (&Call::Position(partition), Some(&Reply::Position(offset, by))) = (op.call, op.answer)
        else {
            continue;
        };
        let position = format!("the offset in partition {partition} is {offset}");
        let sender = by.and_then(|txn| consumed.get(&txn));
        let sender = sender.filter(|it| (it.partition, it.until) == (partition, offset));
        let is_due = |it: &Consumed<'_>| {
            let fate = &facts.fates[&it.txn];
            fate.may_commit() && fate.commit.is_some_and(|commit| commit.id.0 < op.completed_at)
        };
        if (offset > 0 || by.is_some()) && !sender.is_some_and(is_due) {
            let proof = sender.map(|it| facts.fates[&it.txn].proof(&[it.op.id, op.id]));
            let message = format!("{position}, which no transaction had committed");
            judge.flag(Anomaly::StrayOffset, &proof.unwrap_or(vec![op.id]), message);
        }
        let ahead = committed.iter().filter(|it| it.partition == partition && it.until > offset);
        let mut known = ahead.filter_map(|it| Some((it, known_since(facts, it.txn, op)?)));
        if let Some((behind, by)) = known.next() {
            let message = format!("{position}, after a transaction had committed {}", behind.until);
            judge.flag(Anomaly::TornTransaction, &[behind.op.id, by.id, op.id], message);
        }
    }
    judge.demand("offsets committed", committed.len());
}

/// An operation that showed the transaction to be committed before `question` began.
fn known_since<'a>(facts: &'a Facts<'_>, txn: Txn, question: &Op<'_>) -> Option<&'a Op<'a>> {
    let fate = &facts.fates[&txn];
    let sighting = fate.seen_by.and_then(|id| facts.ops.binary_search_by_key(&id, |op| op.id).ok());
    let mut witnesses = fate.acknowledgement().into_iter().chain(sighting.map(|at| &facts.ops[at]));
    witnesses.find(|op| op.completed_at < question.id.0)
}
