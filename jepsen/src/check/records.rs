//! Which record is where.
//!
//! Invariant checked: offsets and values pair off one to one; every record in
//! the log was sent, in its producer's order, and was not refused; and every
//! record that anyone was told of is on every replica at the end.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    Anomaly, Verdict,
    facts::{Claim, Facts, first_retained, only, records},
};
use crate::history::OpId;

pub fn check(facts: &Facts<'_>, verdict: &mut Verdict) {
    inconsistent_offsets(facts, verdict);
    duplicate(facts, verdict);
    lost_write(facts, verdict);
    unseen(facts, verdict);
    aborted_read(facts, verdict);
    altered_record(facts, verdict);
    backward_send(facts, verdict);
}

fn inconsistent_offsets(facts: &Facts<'_>, verdict: &mut Verdict) {
    let (mut first_at, mut flagged) = (BTreeMap::new(), BTreeSet::new());
    for claim in &facts.claims {
        let first: &Claim = first_at.entry(claim.offset).or_insert(claim);
        if first.value != claim.value && flagged.insert(claim.offset) {
            let (offset, a, b) = (claim.offset, first.value.0, claim.value.0);
            let message = format!("offset {offset} holds both value {a} and value {b}");
            let ops = [first.by, claim.by];
            facts.flag(verdict, Anomaly::InconsistentOffsets, &ops, &[only(offset)], message);
        }
    }
}

fn duplicate(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut flagged = BTreeSet::new();
    for claim in &facts.claims {
        let first = facts.placed[&claim.value];
        if first.offset != claim.offset && flagged.insert(claim.value) {
            let (value, a, b) = (claim.value.0, first.offset, claim.offset);
            let message = format!("value {value} is at both offset {a} and offset {b}");
            let ops = [first.by, claim.by];
            facts.flag(verdict, Anomaly::Duplicate, &ops, &[only(a), only(b)], message);
        }
    }
}

fn lost_write(facts: &Facts<'_>, verdict: &mut Verdict) {
    let readings: BTreeMap<u64, &Claim> =
        facts.claims.iter().filter(|claim| claim.read).map(|claim| (claim.offset, claim)).collect();
    for batch in &facts.batches {
        let Some((by, first)) = batch.acknowledged() else { continue };
        let unread = (0..).zip(batch.values).find(|(_, value)| !facts.read.contains_key(value));
        let Some((nth, value)) = unread else { continue };
        let offset = first.saturating_add(nth);
        if let Some((&later, reading)) = readings.range(offset..).next() {
            let message = format!(
                "value {} was acknowledged at offset {offset} and never read, though offset {later} was",
                value.0
            );
            let ops = [batch.op.id, by.id, reading.by];
            facts.flag(verdict, Anomaly::LostWrite, &ops, &[only(later)], message);
        }
    }
}

fn unseen(facts: &Facts<'_>, verdict: &mut Verdict) {
    for (read, _) in facts.final_reads() {
        let reached =
            records(read).last().map_or(first_retained(read), |seen| seen.offset.saturating_add(1));
        let beyond = facts.claims.iter().filter(|claim| claim.offset >= reached);
        let beyond = beyond.filter(|claim| facts.precedes(claim.by, read.id));
        if let Some(claim) = beyond.min_by_key(|claim| claim.offset) {
            let message = format!(
                "value {} was at offset {}, but the final read of node {} stops at {reached}",
                claim.value.0,
                claim.offset,
                read.actor.node.unwrap_or(0)
            );
            let shown = [only(reached.saturating_sub(1)), only(claim.offset)];
            facts.flag(verdict, Anomaly::Unseen, &[claim.by, read.id], &shown, message);
        }
    }
}

fn aborted_read(facts: &Facts<'_>, verdict: &mut Verdict) {
    for batch in &facts.batches {
        let (how, by) = match batch.settled {
            _ if batch.op.failed() => ("refused", batch.op.id),
            Some((settle, None)) => ("sealed", settle.id),
            _ => continue,
        };
        if let Some(reading) = batch.values.iter().find_map(|value| facts.read.get(value)) {
            let (value, offset) = (reading.value.0, reading.offset);
            let message = format!("value {value} was {how}, and yet read at offset {offset}");
            let ops = [batch.op.id, by, reading.by];
            facts.flag(verdict, Anomaly::AbortedRead, &ops, &[only(offset)], message);
        }
    }
}

fn altered_record(facts: &Facts<'_>, verdict: &mut Verdict) {
    let sent: BTreeSet<_> = facts.batches.iter().flat_map(|batch| batch.values).collect();
    for op in &facts.operations {
        verdict.evidence.records_read += records(op).len() as u64;
        if let Some(seen) = records(op).iter().find(|s| s.altered || !sent.contains(&s.value)) {
            let what = match seen.altered {
                true => "other bytes than were sent",
                false => "a record that was never sent to this partition",
            };
            let message = format!("offset {} holds {what}", seen.offset);
            facts.flag(verdict, Anomaly::AlteredRecord, &[op.id], &[only(seen.offset)], message);
        }
    }
}

fn backward_send(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut latest: BTreeMap<u32, (OpId, Claim)> = BTreeMap::new();
    for batch in &facts.batches {
        let Some(place) = facts.place_of(batch) else { continue };
        let process = batch.op.actor.process;
        if let Some((earlier, before)) = latest.insert(process, (batch.op.id, place))
            && place.offset < before.offset
        {
            let message = format!(
                "process {process} sent value {} before value {}, but they are at offsets {} and {}",
                before.value.0, place.value.0, before.offset, place.offset
            );
            let ops = [earlier, before.by, batch.op.id, place.by];
            let shown = [only(before.offset), only(place.offset)];
            facts.flag(verdict, Anomaly::BackwardSend, &ops, &shown, message);
        }
    }
}
