//! Invariant checked: committed transactions do not read from one another in a circle, a
//! producer's batches land in the order sent, and one that has been fenced commits nothing.

use std::collections::{BTreeMap, BTreeSet};

use super::{Call, Facts, Op, Reply, Txn};
use crate::{
    check::Anomaly,
    history::OpId,
    workloads::{Judge, transactions::Reader},
};

pub fn check(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    cycles(facts, judge);
    sends(facts, judge);
    fencing(facts, judge);
}

fn cycles(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    // For each transaction, those that it read from, and by which read.
    let mut sources: BTreeMap<Txn, BTreeMap<Txn, OpId>> = BTreeMap::new();
    let has_committed = |txn: &Txn| facts.fates.get(txn).is_some_and(|fate| fate.has_committed());
    for &(op, page) in &facts.pages {
        let &Call::Read(Reader::Within(reader)) = op.call else { continue };
        let writers = page.records.iter().filter_map(|seen| facts.sent.get(&seen.value));
        let writers = writers.map(|sent| sent.txn).filter(|&it| it != reader && has_committed(&it));
        if has_committed(&reader) {
            sources.entry(reader).or_default().extend(writers.map(|writer| (writer, op.id)));
        }
    }
    // A search in depth. What it leaves behind leads into no circle that it has not reported.
    let mut left = BTreeSet::new();
    for &root in sources.keys() {
        let mut path = vec![root];
        while let Some(&txn) = path.last() {
            let mut onward = sources.get(&txn).into_iter().flat_map(BTreeMap::keys);
            let Some(&source) = onward.find(|source| !left.contains(*source)) else {
                left.extend(path.pop());
                continue;
            };
            let Some(at) = path.iter().position(|&other| other == source) else {
                path.push(source);
                continue;
            };
            let circle = &path[at..];
            let edges = circle.iter().zip(circle[1..].iter().chain([&source]));
            let reads: Vec<OpId> = edges.map(|(reader, writer)| sources[reader][writer]).collect();
            judge.flag(Anomaly::Cycle, &reads, format!("each of {circle:?} read from the next"));
            left.extend(path.drain(at..));
        }
    }
}

fn sends(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let mut latest = BTreeMap::new();
    for op in facts.ops {
        if let (&Call::Send(_, partition, _), Some(&Reply::Sent(offset))) = (op.call, op.answer)
            && let Some((before, by)) =
                latest.insert((op.actor.process, partition), (offset, op.id))
            && before >= offset
        {
            let message =
                format!("a batch is at offset {offset}, and the one before it at {before}");
            judge.flag(Anomaly::BackwardSend, &[by, op.id], message);
        }
    }
}

fn fencing(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let (mut lives, mut holders): (BTreeMap<u32, _>, BTreeMap<_, Vec<&Op<'_>>>) = <_>::default();
    let mut tried = 0;
    for op in facts.ops {
        match op.call {
            Call::Init(name) if op.answer.is_some() => {
                lives.insert(op.actor.process, (name, op));
                holders.entry(name).or_default().push(op);
            }
            Call::Commit(txn) => {
                let Some(&(name, own)) = lives.get(&op.actor.process) else { continue };
                let fences =
                    |it: &&&Op<'_>| own.completed_at < it.id.0 && it.completed_at < op.id.0;
                let Some(successor) = holders[name].iter().rfind(fences) else { continue };
                tried += 1;
                if op.answer.is_some() || facts.fates[txn].seen_by.is_some() {
                    let message =
                        format!("a producer committed after {name} had been taken from it");
                    judge.flag(Anomaly::Zombie, &[own.id, successor.id, op.id], message);
                }
            }
            _ => {}
        }
    }
    judge.count("commits sent by zombies", tried);
}
