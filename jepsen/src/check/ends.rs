//! End offsets.
//!
//! Invariant checked: an exact end is never below what anyone had been told
//! before it was asked for, and the end moves by whole batches only.

use std::collections::BTreeMap;

use super::{
    Anomaly, Verdict,
    facts::{Facts, exact_end, first_retained, least_end, only, records},
};
use crate::history::{OpId, Reply};

pub fn check(facts: &Facts<'_>, verdict: &mut Verdict) {
    stale_end(facts, verdict);
    whole_batches(facts, verdict);
    final_count(facts, verdict);
}

fn stale_end(facts: &Facts<'_>, verdict: &mut Verdict) {
    let reported = facts.operations.iter().filter_map(|op| Some((*op, least_end(op)?)));
    let acknowledged = facts.batches.iter().filter_map(|batch| {
        let (by, offset) = batch.acknowledged()?;
        Some((by, offset.saturating_add(batch.values.len() as u64)))
    });
    let mut told: Vec<_> = reported.chain(acknowledged).collect();
    told.sort_by_key(|(op, _)| op.completed_at);

    let mut told = told.into_iter().peekable();
    let mut highest: Option<(u64, OpId)> = None;
    for op in &facts.operations {
        while let Some((by, end)) = told.next_if(|(by, _)| by.completed_at < op.id.0) {
            highest = highest.max(Some((end, by.id)));
        }
        let Some(end) = exact_end(op) else { continue };
        verdict.evidence.ends += 1;
        if let Some((known, by)) = highest.filter(|&(known, _)| known > end) {
            let message = format!("the end was given as {end} after it was known to be {known}");
            facts.flag(verdict, Anomaly::StaleEnd, &[by, op.id], &[only(known - 1)], message);
        }
    }
}

/// Each batch takes one offset a record, side by side, and no end falls inside one.
fn whole_batches(facts: &Facts<'_>, verdict: &mut Verdict) {
    let ends: BTreeMap<u64, OpId> =
        facts.operations.iter().filter_map(|op| Some((exact_end(op)?, op.id))).collect();
    for batch in &facts.batches {
        let sent = batch.values.len() as u64;
        if let Some(&Reply::Appended { count, .. }) = batch.op.reply()
            && count != sent
        {
            let message = format!("a batch of {sent} records took {count} offsets");
            facts.flag(verdict, Anomaly::Miscount, &[batch.op.id], &[], message);
        }
        let Some(first) = facts.place_of(batch) else { continue };
        let span = first.offset..=first.offset.saturating_add(sent - 1);
        let in_place =
            |(offset, value)| facts.placed.get(value).is_some_and(|c| c.offset == offset);
        // A reader may stop inside a batch; only a final read must have seen the rest.
        let read_whole = facts.final_reads().any(|(_, end)| end > first.offset);
        if read_whole && !span.clone().zip(batch.values).all(in_place) {
            let message = format!("the batch at offset {} is not in the log whole", first.offset);
            facts.flag(verdict, Anomaly::Miscount, &[batch.op.id, first.by], &[span], message);
        } else if let Some((end, &by)) = ends.range(span).find(|(end, _)| **end > first.offset) {
            let message = format!("the end {end} is inside the batch at offset {}", first.offset);
            let ops = [batch.op.id, first.by, by];
            facts.flag(verdict, Anomaly::Miscount, &ops, &[only(first.offset)], message);
        }
    }
}

/// At the last, the end is the number of records, and nobody was told of more.
fn final_count(facts: &Facts<'_>, verdict: &mut Verdict) {
    for (read, end) in facts.final_reads() {
        let earlier = facts.operations.iter().filter(|op| op.completed_at < read.id.0);
        let highest = earlier.filter_map(|op| Some((least_end(op)?, op.id))).max();
        verdict.evidence.records_final += records(read).len() as u64;
        let count = first_retained(read).saturating_add(records(read).len() as u64);
        if count != end {
            let message = format!("the end is {end}, but the log has {count} records");
            facts.flag(verdict, Anomaly::Miscount, &[read.id], &[], message);
        } else if let Some((told, by)) = highest.filter(|&(told, _)| told > end) {
            let message = format!("an end of {told} was reported, but the log has {count} records");
            facts.flag(verdict, Anomaly::Miscount, &[by, read.id], &[], message);
        }
    }
}
