//! Invariant checked: whoever reads a range, and by whichever API, is given the records of
//! committed transactions there, all of them, and only after their commit was asked for.

use std::collections::{BTreeMap, BTreeSet};

use super::{Call, Facts, Op, Page, Reply, Sent};
use crate::{
    check::Anomaly,
    history::{OpId, Seen, Value},
    workloads::Judge,
};

/// What is known to be at each offset of each partition, and who said so first.
type Log = BTreeMap<(u32, u64), (Value, OpId)>;

pub fn check(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let mut log = placements(facts, judge);
    facts.pages.iter().for_each(|&(op, page)| given(facts, op, page, judge));

    log.retain(|_, (value, _)| {
        facts.sent.get(value).is_some_and(|sent| facts.fates[&sent.txn].has_committed())
    });
    withheld(facts, &log, judge);
    judge.demand("records read", facts.pages.iter().map(|(_, page)| page.records.len()).sum());
}

/// One offset has one value, and one value one offset.
fn placements(facts: &Facts<'_>, judge: &mut Judge<'_>) -> Log {
    let acknowledged = (facts.sent.iter())
        .filter_map(|(&value, sent)| Some((sent.partition, sent.offset?, value, sent.op.id)));
    let read = facts.pages.iter().flat_map(|(op, page)| {
        page.records.iter().map(|seen| (page.partition, seen.offset, seen.value, op.id))
    });
    let (mut log, mut places) = (Log::new(), BTreeMap::new());
    for (partition, offset, value, by) in acknowledged.chain(read) {
        let &mut (other, first) = log.entry((partition, offset)).or_insert((value, by));
        if other != value {
            let (value, other) = (value.0, other.0);
            let message = format!("partition {partition} has {other} and {value} at {offset}");
            judge.flag(Anomaly::InconsistentOffsets, &[first, by], message);
        }
        let &mut (other, first) = places.entry(value).or_insert((offset, by));
        if other != offset {
            let message = format!("value {} is at offsets {other} and {offset}", value.0);
            judge.flag(Anomaly::Duplicate, &[first, by], message);
        }
    }
    log
}

/// Nothing is in a page that should not be.
fn given(facts: &Facts<'_>, read: &Op<'_>, page: &Page, judge: &mut Judge<'_>) {
    let mut next = page.from;
    for &Seen { offset, value, altered } in &page.records {
        let record =
            || format!("value {} at offset {offset} of partition {}", value.0, page.partition);
        let sent = facts.sent.get(&value).filter(|it| it.partition == page.partition && !altered);
        let Some(&Sent { txn, op: send, .. }) = sent else {
            judge.flag(Anomaly::AlteredRecord, &[read.id], format!("nobody sent {}", record()));
            continue;
        };
        let fate = &facts.fates[&txn];
        let first_end = fate.commit.or(fate.abort);
        let (anomaly, what) = if !(next..page.next).contains(&offset) {
            (Anomaly::BackwardPoll, "is out of order")
        } else if first_end.is_some_and(|end| read.completed_at < end.id.0) {
            (Anomaly::PrecommittedRead, "was read while its transaction was open")
        } else if !fate.may_commit() || send.failed() {
            (Anomaly::AbortedRead, "was read, though it was refused or aborted")
        } else {
            next = offset + 1;
            continue;
        };
        judge.flag(anomaly, &fate.proof(&[send.id, read.id]), format!("{} {what}", record()));
    }
}

/// No page passes over a committed record, and the log reaches all of them in the end.
fn withheld(facts: &Facts<'_>, committed: &Log, judge: &mut Judge<'_>) {
    let read = facts.pages.iter().flat_map(|(_, page)| &page.records);
    let read: BTreeSet<Value> = read.map(|seen| seen.value).collect();
    let mut flagged = BTreeSet::new();
    let mut missing = |value: Value, by: OpId, if_never_seen| {
        let Sent { txn, op: send, .. } = facts.sent[&value];
        let fate = &facts.fates[&txn];
        let (anomaly, what) = match fate.seen_by {
            _ if read.contains(&value) => (Anomaly::PollSkip, "though other readers got it"),
            Some(_) => (Anomaly::TornTransaction, "though more of its transaction was seen"),
            None => (if_never_seen, "though its commit was acknowledged"),
        };
        if flagged.insert(value) {
            let proof = fate.proof(&[send.id, by, fate.seen_by.unwrap_or(by)]);
            judge.flag(anomaly, &proof, format!("value {} is missing, {what}", value.0));
        }
    };
    for &(op, &Page { partition, from, next, ref records }) in &facts.pages {
        let got: BTreeSet<Value> = records.iter().map(|seen| seen.value).collect();
        let due = committed.range((partition, from)..(partition, next.max(from)));
        for (_, &(value, _)) in due.filter(|(_, (value, _))| !got.contains(value)) {
            missing(value, op.id, Anomaly::LostWrite);
        }
    }
    for op in facts.ops {
        if let (&Call::Stability(partition), Some(&Reply::Stability(_, end))) = (op.call, op.answer)
        {
            let beyond = committed.range((partition, end)..=(partition, u64::MAX));
            // A plain write whose sender has left may commit later still.
            for (_, &(value, _)) in beyond.filter(|(_, (_, said))| *said < op.id) {
                missing(value, op.id, Anomaly::Unseen);
            }
        }
    }
}
