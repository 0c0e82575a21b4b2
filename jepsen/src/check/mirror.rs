//! The audit trails, against the partitions that they mirror.
//!
//! Invariant checked: every record that was sent after `audit.required` took hold, and is in the
//! log, has exactly one entry; entries keep their partition's order; and none stands for a
//! record that is not there.

use std::collections::BTreeMap;

use super::{
    Anomaly, Finding, Verdict,
    facts::{Facts, only},
};
use crate::history::{History, Mirrored, Note, OpId, Seen, Value};

/// Each trail's partitions, as they were read: the trail's name, the partition and its entries.
fn trails(history: &History) -> impl Iterator<Item = (&str, u32, &[Mirrored])> {
    history.notes().filter_map(|(_, note)| match note {
        Note::Trail { name, lane, entries } => Some((name.as_str(), *lane, &entries[..])),
        _ => None,
    })
}

/// Every entry names one of the history's partitions.
pub fn check_origins(history: &History, partitions: usize, verdict: &mut Verdict) {
    for (name, lane, entries) in trails(history) {
        verdict.evidence.audit_entries += entries.len() as u64;
        if let Some(at) = entries.iter().position(|it| it.partition as usize >= partitions) {
            let message = format!("entry {at} of {name}/{lane} is of no partition of this run");
            let anomaly = Anomaly::FalseAuditEntry;
            verdict.add(anomaly, || Finding { anomaly, partition: None, message, proof: vec![] });
        }
    }
}

pub fn check(history: &History, facts: &Facts<'_>, partition: u32, verdict: &mut Verdict) {
    let sent: BTreeMap<Value, _> =
        facts.batches.iter().flat_map(|it| it.values.iter().map(move |&v| (v, it))).collect();
    let holds: BTreeMap<u64, Value> = facts.claims.iter().map(|it| (it.offset, it.value)).collect();
    let mut flag = |anomaly, Seen { offset, value, .. }, what: &str| {
        let claim = facts.placed.get(&value).map(|claim| claim.by);
        let ops: Vec<OpId> = sent.get(&value).map(|it| it.op.id).into_iter().chain(claim).collect();
        let message = format!("value {} at offset {offset} {what}", value.0);
        facts.flag(verdict, anomaly, &ops, &[only(offset)], message);
    };

    let (mut mirrored, mut latest) = (BTreeMap::new(), BTreeMap::new());
    for (name, lane, entries) in trails(history) {
        for &Mirrored { seen, .. } in entries.iter().filter(|it| it.partition == partition) {
            let may_exist = (sent.get(&seen.value)).is_some_and(|batch| {
                !batch.op.failed() && !matches!(batch.settled, Some((_, None)))
            });
            let is_in_place = holds.get(&seen.offset).is_none_or(|&value| value == seen.value)
                && facts.placed.get(&seen.value).is_none_or(|claim| claim.offset == seen.offset);
            let before = latest.insert(name, (lane, seen.offset));
            if seen.altered || !may_exist || !is_in_place {
                let what = format!("is in {name}/{lane}, and no such record was committed");
                flag(Anomaly::FalseAuditEntry, seen, &what);
            } else if let Some(first) = mirrored.insert(seen.value, name) {
                flag(Anomaly::AuditedTwice, seen, &format!("is in {first}, and again in {name}"));
            } else if let Some((old, offset)) =
                before.filter(|&(l, o)| l != lane || o > seen.offset)
            {
                let what = format!("is in {name}/{lane}, after offset {offset} in {name}/{old}");
                flag(Anomaly::AuditOutOfOrder, seen, &what);
            }
        }
    }

    let is_required = |note: &Note| *note == Note::AuditRequired { partition };
    let Some((since, _)) = history.notes().find(|(_, note)| is_required(note)) else { return };
    for (&value, _) in sent.iter().filter(|(_, batch)| batch.op.id.0 > since) {
        if let Some(claim) = facts.placed.get(&value).filter(|_| !mirrored.contains_key(&value)) {
            let seen = Seen { offset: claim.offset, value, altered: false };
            flag(Anomaly::Unaudited, seen, "was sent under audit.required, and is in no trail");
        }
    }
}
