//! Judges the pipeline, against the survey that ends its run.
//!
//! Invariant: a decision counts as committed if its worker was told so, if one of its outputs is
//! in a topic, or if the lineage lists it. Then all three must agree.

mod cuts;
mod decisions;
mod lineage;

use std::collections::BTreeMap;

use super::{Call, Id, Lane, Proposal, Recorded, Reply, Span, Survey};
use crate::{
    check::Anomaly,
    history::{OpId, Seen, Value},
    workloads::{Judge, judge},
};

type Op<'a> = judge::Op<'a, Call>;

/// A decision that committed.
struct Decided<'a> {
    op: &'a Op<'a>,
    proposal: &'a Proposal,
    /// As its worker was told, or else as the lineage has it.
    id: Option<Id>,
}

struct Facts<'a> {
    ops: &'a [Op<'a>],
    survey: &'a Survey,
    /// Where each value is in each lane.
    places: BTreeMap<(Lane, Value), Vec<u64>>,
    /// In order of window.
    decided: Vec<Decided<'a>>,
    /// Which of those wrote each record.
    writers: BTreeMap<(Lane, u64), usize>,
}

pub fn check(judge: &mut Judge<'_>) {
    let ops = judge.own::<Call>();
    let last_survey = ops.iter().rev().find_map(|op| match op.answer? {
        Reply::Survey(survey) => Some(survey),
        _ => None,
    });
    let Some(survey) = last_survey else {
        return judge.flag(Anomaly::NoProgress, &[], "it was never read whole".into());
    };
    let facts = Facts::gather(&ops, survey);
    records(&facts, judge);
    decisions::check(&facts, judge);
    lineage::check(&facts, judge);
    cuts::check(&facts, judge);
}

impl<'a> Facts<'a> {
    fn gather(ops: &'a [Op<'a>], survey: &'a Survey) -> Self {
        let mut places: BTreeMap<_, Vec<u64>> = BTreeMap::new();
        for (lane, log) in &survey.logs {
            log.iter().for_each(|it| places.entry((*lane, it.value)).or_default().push(it.offset));
        }
        let name = |it: &Recorded| ((it.lease, it.window), it.id);
        let listed: BTreeMap<_, _> = survey.decisions.iter().map(name).collect();

        let mut decided = Vec::new();
        for op in ops {
            let Call::Decide(proposal) = op.call else { continue };
            let id = match op.answer {
                Some(&Reply::Decided(id)) => Some(id),
                _ => listed.get(&(proposal.lease, proposal.window)).copied(),
            };
            // Two workers may give up on one record, so a dead letter does not tell which did.
            let shows =
                !proposal.gave_up && proposal.outputs.iter().any(|it| places.contains_key(it));
            if id.is_some() || shows {
                decided.push(Decided { op, proposal, id });
            }
        }
        decided.sort_by_key(|it| it.proposal.window);

        let mut writers = BTreeMap::new();
        for (nth, decision) in decided.iter().enumerate() {
            for output in &decision.proposal.outputs {
                let offsets = places.get(output).into_iter().flatten();
                writers.extend(offsets.map(|&offset| ((output.0, offset), nth)));
            }
        }
        Self { ops, survey, places, decided, writers }
    }

    fn log(&self, lane: Lane) -> &'a [Seen] {
        let found = self.survey.logs.iter().find(|(other, _)| *other == lane);
        found.map_or(&[], |(_, log)| log)
    }

    /// The records of a span, if the log holds all of it.
    fn within(&self, span: Span) -> Option<&'a [Seen]> {
        self.log(span.lane).get(span.start as usize..span.end as usize)
    }

    fn writer(&self, lane: Lane, offset: u64) -> Option<&Decided<'a>> {
        self.writers.get(&(lane, offset)).map(|&nth| &self.decided[nth])
    }

    /// Where a decision's outputs are, in order of lane: from the first in each to the last.
    fn outputs(&self, proposal: &Proposal) -> Vec<Span> {
        let mut spans: BTreeMap<Lane, Span> = BTreeMap::new();
        for output @ &(lane, _) in &proposal.outputs {
            if let Some(&at) = self.places.get(output).and_then(|offsets| offsets.first()) {
                let span = spans.entry(lane).or_insert(Span { lane, start: at, end: at });
                (span.start, span.end) = (span.start.min(at), span.end.max(at + 1));
            }
        }
        spans.into_values().collect()
    }

    /// The operations that sent this value there.
    fn senders(&self, lane: Lane, value: Value) -> Vec<OpId> {
        let sends = |op: &&Op<'_>| match op.call {
            Call::Feed(to, values) => *to == lane && values.contains(&value),
            Call::Decide(proposal) => proposal.outputs.contains(&(lane, value)),
            _ => false,
        };
        self.ops.iter().filter(sends).map(|op| op.id).collect()
    }
}

/// The topics hold what was fed and decided and nothing else, and workers were given just that.
fn records(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let mut fed = BTreeMap::new();
    for op in facts.ops {
        match (op.call, op.answer) {
            (&Call::Feed(lane, ref values), answer) => {
                fed.extend(values.iter().filter(|_| !op.failed()).map(|&it| ((lane, it), op.id)));
                let Some(&Reply::Fed(start)) = answer else { continue };
                let span = Span { lane, start, end: start.saturating_add(values.len() as u64) };
                let found = facts.within(span).unwrap_or_default();
                if !found.iter().map(|it| &it.value).eq(values) {
                    let message = format!("a batch was acknowledged at {span}, and is not there");
                    judge.flag(Anomaly::LostWrite, &[op.id], message);
                }
            }
            (&Call::Take(stage), Some(&Reply::Window(span, _, ref records)))
                if span.lane.0 != stage || facts.within(span) != Some(records) =>
            {
                let message = format!("the window {span} came with other records than it holds");
                judge.flag(Anomaly::InconsistentOffsets, &[op.id], message);
            }
            _ => {}
        }
    }
    for &(lane, ref log) in &facts.survey.logs {
        for (nth, &Seen { offset, value, altered }) in (0..).zip(log) {
            let is_due = fed.contains_key(&(lane, value)) || facts.writer(lane, offset).is_some();
            let is_repeat = facts.places[&(lane, value)][0] != offset;
            let (anomaly, what) = if altered {
                (Anomaly::AlteredRecord, "has other bytes than were sent")
            } else if offset != nth {
                (Anomaly::PollSkip, "does not follow the record before it")
            } else if !is_due {
                (Anomaly::AbortedRead, "is of no write and no decision that committed")
            } else if is_repeat && lane.0 == 0 {
                (Anomaly::Duplicate, "is there twice")
            } else if is_repeat {
                (Anomaly::DuplicateOutput, "is there twice")
            } else {
                continue;
            };
            let message = format!("value {} at {lane}@{offset} {what}", value.0);
            judge.flag(anomaly, &facts.senders(lane, value), message);
        }
    }
}
