//! Judges the transactions by what readers of committed records were given.
//!
//! Invariant: a transaction counts as committed if its producer was told so, or if any of its
//! records or offsets was seen. Then it must have been allowed to commit, and all of it be there.

mod offsets;
mod order;
mod reads;

use std::collections::BTreeMap;

use super::{Call, Page, Reply, Txn};
use crate::{
    check::Anomaly,
    history::{OpId, Value},
    workloads::{Judge, judge},
};

type Op<'a> = judge::Op<'a, Call>;

/// What the history says of one transaction.
#[derive(Default)]
struct Fate<'a> {
    /// Its commit. A plain write is its own.
    commit: Option<&'a Op<'a>>,
    abort: Option<&'a Op<'a>>,
    /// The first operation that saw any of it.
    seen_by: Option<OpId>,
}

impl Fate<'_> {
    /// Its commit was asked for and not refused, and it was not aborted instead.
    fn may_commit(&self) -> bool {
        self.commit.is_some_and(|op| !op.failed())
            && self.abort.is_none_or(|op| op.answer.is_none())
    }

    fn acknowledgement(&self) -> Option<&Op<'_>> {
        self.commit.filter(|op| op.answer.is_some())
    }

    fn has_committed(&self) -> bool {
        self.acknowledgement().is_some() || (self.may_commit() && self.seen_by.is_some())
    }

    /// Its ends, and these other operations.
    fn proof(&self, others: &[OpId]) -> Vec<OpId> {
        self.commit.iter().chain(&self.abort).map(|op| op.id).chain(others.to_vec()).collect()
    }
}

/// A record that was sent.
struct Sent<'a> {
    txn: Txn,
    partition: u32,
    op: &'a Op<'a>,
    /// As acknowledged.
    offset: Option<u64>,
}

struct Facts<'a> {
    ops: &'a [Op<'a>],
    /// Has every transaction that an operation names.
    fates: BTreeMap<Txn, Fate<'a>>,
    sent: BTreeMap<Value, Sent<'a>>,
    pages: Vec<(&'a Op<'a>, &'a Page)>,
}

pub fn check(judge: &mut Judge<'_>) {
    let ops = judge.own::<Call>();
    let facts = Facts::gather(&ops);
    reads::check(&facts, judge);
    offsets::check(&facts, judge);
    order::check(&facts, judge);
    hanging(&facts, judge);

    let count = |which: fn(&Op<'_>) -> bool| ops.iter().filter(|op| which(op)).count();
    let commits = count(|op| matches!(op.call, Call::Commit(_)) && op.answer.is_some());
    judge.demand("commits", commits);
    let unknown = count(|op| matches!(op.call, Call::Commit(_)) && !op.failed()) - commits;
    judge.count("commits of unknown outcome", unknown);
    judge.count("aborts", count(|op| matches!(op.call, Call::Abort(_)) && op.answer.is_some()));
    judge.count("late EndTxn requests", count(|op| matches!(op.call, Call::LateEnd(..))));
}

impl<'a> Facts<'a> {
    fn gather(ops: &'a [Op<'a>]) -> Self {
        let mut facts = Self { ops, fates: <_>::default(), sent: <_>::default(), pages: vec![] };
        for op in ops {
            match *op.call {
                Call::Send(txn, partition, ref values)
                | Call::Append(txn, partition, ref values) => {
                    let fate = facts.fates.entry(txn).or_default();
                    if matches!(op.call, Call::Append(..)) {
                        fate.commit = Some(op);
                    }
                    for (nth, &value) in (0..).zip(values) {
                        let offset = match op.answer {
                            Some(Reply::Sent(first)) => Some(first.saturating_add(nth)),
                            _ => None,
                        };
                        facts.sent.insert(value, Sent { txn, partition, op, offset });
                    }
                }
                Call::Consume(txn, ..) => _ = facts.fates.entry(txn).or_default(),
                Call::Commit(txn) => facts.fates.entry(txn).or_default().commit = Some(op),
                Call::Abort(txn) => facts.fates.entry(txn).or_default().abort = Some(op),
                _ => {}
            }
        }
        for op in ops {
            let seen: Vec<Txn> = match op.answer {
                Some(Reply::Page(page)) => {
                    facts.pages.push((op, page));
                    let senders = page.records.iter().filter_map(|it| facts.sent.get(&it.value));
                    senders.map(|sent| sent.txn).collect()
                }
                Some(&Reply::Position(_, Some(txn))) => vec![txn],
                _ => continue,
            };
            for txn in seen {
                facts.fates.entry(txn).or_default().seen_by.get_or_insert(op.id);
            }
        }
        facts
    }
}

/// The last word on each partition, after healing, is that nothing is open.
fn hanging(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let (mut latest, mut is_healed) = (BTreeMap::new(), false);
    for op in facts.ops {
        let (question, what) = match (op.call, op.answer) {
            (&Call::Stability(partition), Some(&Reply::Stability(stable, end))) => {
                is_healed = true;
                let what = format!("holds partition {partition} at offset {stable} of {end}");
                ((partition, true), (stable < end).then_some(what))
            }
            (&Call::Position(partition), Some(answer)) if is_healed => {
                let what = format!("keeps the offset in partition {partition} unstable");
                ((partition, false), (*answer == Reply::Unstable).then_some(what))
            }
            _ => continue,
        };
        latest.insert(question, (op.id, what));
    }
    for (op, what) in latest.into_values() {
        if let Some(what) = what {
            judge.flag(Anomaly::HungTransaction, &[op], format!("a transaction {what}"));
        }
    }
    if !is_healed {
        judge.flag(Anomaly::NoProgress, &[], "it was not read after healing".into());
    }
}
