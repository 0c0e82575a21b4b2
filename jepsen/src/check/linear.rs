//! Linearizability of append, read and end offset, by Porcupine's search.
//!
//! The model's state is the end offset alone: which record an offset holds is
//! checked in `records`. An unknown append that is in the log takes effect at
//! its place there, at any time after its invocation; one that is not is left out.
//!
//! Invariant: splitting changes no verdict. The search needs memory quadratic
//! in its input, so it runs on windows of the log. Offsets force the order
//! between windows, and each begins with one stand-in for all before it, which
//! cannot take effect until the last of those was invoked.

use std::sync::{
    Arc,
    atomic::{AtomicI64, Ordering::Relaxed},
};

use porcupine_rs::{Model, Operation, check_operations};

use super::{
    Anomaly, Standard, Verdict,
    facts::{Facts, exact_end, least_end},
};
use crate::history::OpId;

const WINDOW_OPERATIONS: usize = 512;

#[derive(Clone, Copy, Debug)]
enum Effect {
    /// Stands for all earlier windows.
    Begin {
        end: u64,
    },
    Append {
        offset: u64,
        count: u64,
    },
    End {
        end: u64,
    },
    AtLeast {
        end: u64,
    },
}

impl Effect {
    /// An effect of lower rank must come first, unless it is `AtLeast`.
    fn rank(self) -> (u64, bool) {
        match self {
            Self::Append { offset, .. } => (offset, true),
            Self::Begin { end } | Self::End { end } | Self::AtLeast { end } => (end, false),
        }
    }
}

/// An effect, and the positions in the history between which it happened.
#[derive(Clone, Copy, Debug)]
struct Entry {
    effect: Effect,
    from: usize,
    to: usize,
    /// The operations that show it.
    ops: [OpId; 2],
}

#[derive(Clone)]
struct EndOffset;

impl Model for EndOffset {
    type State = Option<u64>;
    /// With the steps that are left, since a timeout would make verdicts depend on the machine.
    type Op = (Effect, Arc<AtomicI64>);
    type Metadata = ();

    fn init() -> Self::State {
        None
    }

    fn step(&state: &Self::State, (effect, steps_left): &Self::Op) -> (bool, Self::State) {
        if steps_left.fetch_sub(1, Relaxed) <= 0 {
            return (false, state);
        }
        match (*effect, state) {
            (Effect::Begin { end }, _) => (state.is_none(), Some(end)),
            (_, None) => (false, state),
            (Effect::Append { offset, count }, Some(now)) => {
                (offset == now, now.checked_add(count))
            }
            (Effect::End { end }, Some(now)) => (end == now, state),
            (Effect::AtLeast { end }, Some(now)) => (end <= now, state),
        }
    }
}

pub fn check(facts: &Facts<'_>, standard: &Standard, verdict: &mut Verdict) {
    let mut entries = entries(facts);
    entries.sort_by_key(|entry| entry.effect.rank());
    let steps_left = Arc::new(AtomicI64::new(standard.search_steps.try_into().unwrap_or(i64::MAX)));

    let (mut start, mut end_offset, mut last_invoked) = (0, 0, 0);
    while start < entries.len() {
        let is_append = |&at: &usize| matches!(entries[at].effect, Effect::Append { .. });
        let stop =
            (start + WINDOW_OPERATIONS..entries.len()).find(is_append).unwrap_or(entries.len());
        let window = &entries[start..stop];

        let operation = |effect, from: usize, to: usize| Operation::<EndOffset> {
            client_id: None,
            call_time: from as i64 * 2,
            return_time: to as i64 * 2 + 1,
            op: (effect, steps_left.clone()),
            metadata: None,
        };
        let mut input =
            vec![operation(Effect::Begin { end: end_offset }, last_invoked, last_invoked)];
        input.extend(window.iter().map(|entry| operation(entry.effect, entry.from, entry.to)));
        if !check_operations(&input) {
            let (anomaly, (ops, message)) = match steps_left.load(Relaxed) {
                0.. => (Anomaly::NotLinearizable, explain(&entries[..stop])),
                _ => (Anomaly::Inconclusive, (Vec::new(), "the search ran out of steps".into())),
            };
            return facts.flag(verdict, anomaly, &ops, &[], message);
        }

        for entry in window {
            match entry.effect {
                Effect::AtLeast { .. } => continue,
                Effect::Append { count, .. } => end_offset = end_offset.saturating_add(count),
                _ => {}
            }
            last_invoked = last_invoked.max(entry.from);
        }
        verdict.evidence.linearized += window.len() as u64;
        start = stop;
    }
}

fn entries(facts: &Facts<'_>) -> Vec<Entry> {
    let never = facts.operations.iter().map(|op| op.completed_at).max().unwrap_or(0);
    let mut entries = Vec::new();
    for batch in &facts.batches {
        let Some(place) = facts.place_of(batch) else { continue };
        entries.push(Entry {
            effect: Effect::Append { offset: place.offset, count: batch.values.len() as u64 },
            from: batch.op.id.0,
            to: batch.acknowledged().map_or(never, |(by, _)| by.completed_at),
            ops: [batch.op.id, place.by],
        });
    }
    for op in &facts.operations {
        let (to, ops, exact) = (op.completed_at, [op.id; 2], exact_end(op));
        if let Some(end) = exact {
            entries.push(Entry { effect: Effect::End { end }, from: op.id.0, to, ops });
        }
        // The end only rises, so a lower bound holds at its answer if it held
        // before. Pinning it there spares the search every other choice.
        if let Some(end) = least_end(op).filter(|&end| end > exact.unwrap_or(0)) {
            entries.push(Entry { effect: Effect::AtLeast { end }, from: to, to, ops });
        }
    }
    entries
}

/// Finds two operations that cannot both be right, among entries that have no order.
fn explain(ranked: &[Entry]) -> (Vec<OpId>, String) {
    let mut end_offset = 0u64;
    let (mut last_append, mut last_invoked): (Option<&Entry>, Option<&Entry>) = (None, None);
    for peers in ranked.chunk_by(|a, b| a.effect.rank() == b.effect.rank()) {
        for entry in peers {
            let with = |other: Option<&Entry>| {
                other.into_iter().chain([entry]).flat_map(|e| e.ops).collect()
            };
            let at = entry.effect.rank().0;
            let lower_bound = matches!(entry.effect, Effect::AtLeast { .. });
            if at > end_offset || (at < end_offset && !lower_bound) {
                let message = format!(
                    "an answer needs the end at {at}, where the appends put it at {end_offset}"
                );
                return (with(last_append), message);
            }
            if let Some(earlier) = last_invoked.filter(|earlier| entry.to < earlier.from) {
                let message = format!(
                    "an answer showed the end at {at} before an operation began that found it at {}",
                    earlier.effect.rank().0
                );
                return (with(Some(earlier)), message);
            }
            if let Effect::Append { count, .. } = entry.effect {
                (end_offset, last_append) = (end_offset.saturating_add(count), Some(entry));
            }
        }
        let ordered = peers.iter().filter(|entry| !matches!(entry.effect, Effect::AtLeast { .. }));
        last_invoked = ordered.chain(last_invoked).max_by_key(|entry| entry.from);
    }
    (Vec::new(), "no order of the operations fits their answers".into())
}
