//! Linearizability of conditional appends, claims and their refusals, by Porcupine's search.
//!
//! The model is the end and the latest claim. An unknown append takes effect where the final log
//! has it, or not at all. An unknown claim takes effect if anything else names its number. Otherwise
//! no answer depends on it, since every answer under a claim names that claim.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicI64, Ordering::Relaxed},
    },
};

use porcupine_rs::{Model, Operation, check_operations};

use super::{Call, Reply, Terms};
use crate::{
    check::Anomaly,
    history::{OpId, Value},
    workloads::Judge,
};

/// A bound on the search, since a timeout would make verdicts depend on the machine.
const SEARCH_STEPS: i64 = 20_000_000;
const PROOF_OPERATIONS: usize = 6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Partition {
    end: u64,
    latest: u64,
    held: bool,
}

impl Partition {
    fn current(self) -> Option<u64> {
        self.held.then_some(self.latest)
    }

    /// What a correct partition answers, and what it becomes.
    fn perform(self, call: Call) -> (Reply, Self) {
        let (done, fenced) = (Reply::Done(self.end), (Reply::Fenced(self.end, self.latest), self));
        match call {
            Call::Append(_, Terms { claim, takes: true, .. }) if claim <= Some(self.latest) => {
                fenced
            }
            Call::Append(_, Terms { claim, takes: false, .. }) if claim != self.current() => fenced,
            Call::Append(_, Terms { expected: Some(expected), .. }) if expected != self.end => {
                (Reply::WrongEnd(Some(self.end)), self)
            }
            Call::Append(_, Terms { claim, .. }) => {
                let latest = claim.unwrap_or(self.latest);
                (done, Self { end: self.end + 1, latest, held: claim.is_some() })
            }
            Call::Claim(latest) if latest > self.latest => {
                (done, Self { latest, held: true, ..self })
            }
            Call::Release(number) if number == self.latest => (done, Self { held: false, ..self }),
            Call::Claim(_) | Call::Release(_) => fenced,
            Call::Look | Call::Read => (Reply::Seen(self.end, self.current()), self),
        }
    }
}

/// An operation, and the positions in the history between which it happened.
#[derive(Clone, Debug)]
struct Entry {
    call: Call,
    /// Absent: any will do.
    reply: Option<Reply>,
    id: OpId,
    to: usize,
}

impl Entry {
    /// The claim that this shows to have been made.
    fn witnessed(&self) -> Option<u64> {
        match (self.call, self.reply.as_ref()?) {
            (_, &Reply::Fenced(_, latest)) => Some(latest),
            (_, &Reply::Seen(_, claim)) => claim,
            (Call::Append(_, Terms { takes: true, .. }), Reply::WrongEnd(_)) => None,
            (Call::Append(_, terms), _) => terms.claim,
            (Call::Claim(number) | Call::Release(number), _) => Some(number),
            _ => None,
        }
    }
}

#[derive(Clone)]
struct Spec;

impl Model for Spec {
    type State = Partition;
    type Op = (Entry, Arc<AtomicI64>);
    type Metadata = ();

    fn init() -> Partition {
        Partition::default()
    }

    fn step(state: &Partition, (entry, steps_left): &Self::Op) -> (bool, Partition) {
        let (due, next) = state.perform(entry.call);
        let fits = match &entry.reply {
            None => true,
            Some(Reply::WrongEnd(None)) => matches!(due, Reply::WrongEnd(_)),
            Some(reply) => *reply == due,
        };
        (steps_left.fetch_sub(1, Relaxed) > 0 && fits, next)
    }
}

/// Whether the entries have an order, if that could be told.
fn search(entries: &[Entry]) -> Option<bool> {
    let steps_left = Arc::new(AtomicI64::new(SEARCH_STEPS));
    let operation = |entry: &Entry| Operation::<Spec> {
        client_id: None,
        call_time: entry.id.0 as i64 * 2,
        return_time: entry.to as i64 * 2 + 1,
        op: (entry.clone(), steps_left.clone()),
        metadata: None,
    };
    let has_order = check_operations(&entries.iter().map(operation).collect::<Vec<_>>());
    (has_order || steps_left.load(Relaxed) >= 0).then_some(has_order)
}

/// The operations up to the first answer that nothing explains. Those that were under way then
/// may have had any outcome.
fn proof(entries: &[Entry]) -> Vec<OpId> {
    let until = |position: usize| {
        let begun = entries.iter().filter(|entry| entry.id.0 <= position).cloned();
        let open =
            |entry: Entry| Entry { reply: entry.reply.filter(|_| entry.to <= position), ..entry };
        begun.map(open).collect::<Vec<_>>()
    };
    let mut by_answer: Vec<_> = entries.iter().map(|entry| (entry.to, entry.id)).collect();
    by_answer.sort_unstable_by_key(|&(to, _)| to);
    let first_bad = by_answer.partition_point(|&(to, _)| search(&until(to)) == Some(true));
    by_answer.iter().take(first_bad + 1).rev().take(PROOF_OPERATIONS).map(|&(_, id)| id).collect()
}

/// Each value's offset in the final log.
fn places(judge: &mut Judge<'_>) -> Option<BTreeMap<Value, u64>> {
    let ops = judge.own::<Call>();
    let (read, log) = ops.iter().rev().find_map(|op| match op.answer? {
        Reply::Log(log) => Some((op.id, log)),
        _ => None,
    })?;
    let is_sent: BTreeSet<_> = (ops.iter())
        .filter_map(|op| if let Call::Append(value, _) = op.call { Some(value) } else { None })
        .collect();
    let mut places = BTreeMap::new();
    for (offset, &value) in (0..).zip(log) {
        if !is_sent.contains(&value) {
            judge.flag(Anomaly::AlteredRecord, &[read], format!("nobody sent offset {offset}"));
        } else if let Some(first) = places.insert(value, offset) {
            let message = format!("value {} is at offsets {first} and {offset}", value.0);
            judge.flag(Anomaly::Duplicate, &[read], message);
        }
    }
    Some(places)
}

pub(in crate::workloads) fn check(judge: &mut Judge<'_>) {
    let Some(places) = places(judge) else { return judge.demand("final reads", 0) };
    let (mut entries, mut doubtful) = (Vec::<Entry>::new(), Vec::<Entry>::new());
    let never = judge.history.events().len();
    for op in judge.own::<Call>() {
        let mut entry =
            Entry { call: *op.call, reply: op.answer.cloned(), id: op.id, to: op.completed_at };
        let is_unknown = op.answer.is_none() && !op.failed();
        match entry.call {
            Call::Append(value, _) => match (places.get(&value), op.answer) {
                (Some(&offset), _) if is_unknown => {
                    (entry.reply, entry.to) = (Some(Reply::Done(offset)), never);
                }
                (place, Some(Reply::Done(offset))) if place != Some(offset) => {
                    let message = format!("value {} is not at offset {offset}", value.0);
                    judge.flag(Anomaly::LostWrite, &[op.id], message);
                }
                (None, _) | (_, Some(Reply::Done(_))) => {}
                (Some(offset), _) => {
                    let message =
                        format!("value {} was refused, yet is at offset {offset}", value.0);
                    judge.flag(Anomaly::AbortedRead, &[op.id], message);
                }
            },
            Call::Claim(_) | Call::Release(_) if is_unknown => doubtful.push(entry.clone()),
            Call::Read => continue,
            _ => {}
        }
        entries.extend(entry.reply.is_some().then_some(entry));
    }

    let tally = |is: fn(&Reply) -> bool| {
        entries.iter().filter_map(|it| it.reply.as_ref()).filter(|it| is(it)).count()
    };
    judge.demand("changes", tally(|reply| matches!(reply, Reply::Done(_))));
    judge.count("wrong ends", tally(|reply| matches!(reply, Reply::WrongEnd(_))));
    judge.count("fenced writers", tally(|reply| matches!(reply, Reply::Fenced(..))));

    // Once a later claim has been seen, these can change nothing. Ending them there spares the
    // search from trying each at every later point.
    let witnessed: Vec<_> =
        entries.iter().filter_map(|it| Some((it.witnessed()?, it.to))).collect();
    for entry in doubtful {
        let (Call::Claim(number) | Call::Release(number)) = entry.call else { continue };
        if witnessed.iter().any(|&(seen, _)| seen == number) {
            let later = witnessed.iter().filter(|&&(seen, _)| seen > number).map(|&(_, to)| to);
            entries.push(Entry { to: later.min().unwrap_or(never).max(entry.to), ..entry });
        }
    }
    match search(&entries) {
        Some(true) => judge.count("operations linearized", entries.len()),
        Some(false) => {
            let message = "no order of the operations fits their answers".into();
            judge.flag(Anomaly::NotLinearizable, &proof(&entries), message);
        }
        None => judge.flag(Anomaly::Inconclusive, &[], "the search ran out of steps".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn append(expected: Option<u64>, claim: Option<u64>) -> Call {
        Call::Append(Value(2), Terms { expected, claim, takes: false })
    }

    /// Each operation is invoked at the first position, and answered at the second.
    fn story(ops: &[(usize, usize, Call, Reply)]) -> Vec<Entry> {
        let entry =
            |(from, to, call, reply)| Entry { call, reply: Some(reply), id: OpId(from), to };
        ops.iter().cloned().map(entry).collect()
    }

    #[test]
    fn a_refusal_must_name_an_end_that_the_partition_had_meanwhile() {
        let won = (2, 5, append(Some(0), None), Reply::Done(0));
        let lost = |from, to| (from, to, append(Some(0), None), Reply::WrongEnd(Some(1)));
        assert_eq!(search(&story(&[won.clone(), lost(3, 4)])), Some(true));
        assert_eq!(search(&story(&[lost(0, 1), won.clone()])), Some(false), "from the future");
        assert_eq!(search(&story(&[lost(0, 1)])), Some(false), "from an entry that was lost");
        let stale = (6, 7, append(Some(1), None), Reply::WrongEnd(Some(0)));
        assert_eq!(search(&story(&[won, stale])), Some(false));
    }

    #[test]
    fn a_zombie_is_caught_and_named() {
        let claims =
            [(0, 1, Call::Claim(4), Reply::Done(0)), (2, 3, Call::Claim(6), Reply::Done(0))];
        let then = |reply| {
            let look = (6, 7, Call::Look, Reply::Seen(0, Some(6)));
            story(&[&claims[..], &[(4, 5, append(None, Some(4)), reply), look]].concat())
        };
        assert_eq!(search(&then(Reply::Fenced(0, 6))), Some(true));
        assert_eq!(search(&then(Reply::Done(0))), Some(false));
        assert_eq!(proof(&then(Reply::Done(0)))[0], OpId(4));
    }
}
