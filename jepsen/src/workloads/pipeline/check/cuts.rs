//! Invariant checked: a cut holds everything that was committed before it was asked for, never an
//! output without its inputs from the cut's topics, and the same records whenever it is read.

use std::collections::{BTreeMap, BTreeSet};

use super::{Call, Decided, Facts, Lane, Op, Reply, Span};
use crate::{check::Anomaly, history::OpId, workloads::Judge};

/// A cut, as it was first told.
struct Cut<'a> {
    name: &'a str,
    asked: OpId,
    told: OpId,
    spans: &'a [Span],
}

impl Cut<'_> {
    /// Absent if the lane's topic is not in the cut.
    fn end(&self, lane: Lane) -> Option<u64> {
        self.spans.iter().find(|span| span.lane == lane).map(|span| span.end)
    }

    fn lacks(&self, span: Span) -> bool {
        self.end(span.lane).is_some_and(|end| end < span.end)
    }
}

pub fn check(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let (mut asked, mut cuts) = (BTreeMap::new(), BTreeMap::<&str, Cut<'_>>::new());
    let mut readings = 0;
    for op in facts.ops {
        if let Call::Cut(name) = op.call {
            asked.insert(name, op.id);
        }
        match (op.call, op.answer) {
            (Call::Cut(name) | Call::DescribeCut(name), Some(Reply::Cut(spans))) => {
                let asked = asked.get(name).copied().unwrap_or(op.id);
                let cut = cuts.entry(name).or_insert(Cut { name, asked, told: op.id, spans });
                if cut.spans != spans {
                    let message = format!("{name} has been described in two ways");
                    judge.flag(Anomaly::UnstableCut, &[cut.told, op.id], message);
                }
            }
            (&Call::ReadCut(ref name, lane, start), Some(Reply::Records(records))) => {
                let Some(cut) = cuts.get(name.as_str()) else { continue };
                let span = Span { lane, start, end: cut.end(lane).unwrap_or(0) };
                if facts.within(span) != Some(records) {
                    let message = format!("{name} holds {span}, and a read gave other records");
                    judge.flag(Anomaly::UnstableCut, &[cut.told, op.id], message);
                }
                readings += 1;
            }
            _ => {}
        }
    }
    let known = known(facts);
    for cut in cuts.values() {
        freshness(facts, cut, &known, judge);
        closure(facts, cut, judge);
    }
    judge.demand("cuts", cuts.len());
    judge.demand("reads of cuts", readings);
}

/// What each operation showed to be committed, by the time that it completed.
fn known<'a>(facts: &Facts<'a>) -> Vec<(&'a Op<'a>, Span)> {
    let mut known = Vec::new();
    for op in facts.ops {
        let spans = match (op.call, op.answer) {
            (&Call::Feed(lane, ref values), Some(&Reply::Fed(start))) => {
                vec![Span { lane, start, end: start.saturating_add(values.len() as u64) }]
            }
            (Call::Decide(proposal), Some(_)) => facts.outputs(proposal),
            (_, Some(&Reply::Window(span, ..))) => vec![span],
            (_, Some(Reply::Cut(spans))) => spans.clone(),
            _ => continue,
        };
        known.extend(spans.into_iter().map(|span| (op, span)));
    }
    known
}

fn freshness(facts: &Facts<'_>, cut: &Cut<'_>, known: &[(&Op<'_>, Span)], judge: &mut Judge<'_>) {
    let mut before = known.iter().filter(|(op, _)| op.completed_at < cut.asked.0);
    if let Some((op, span)) = before.find(|&&(_, span)| cut.lacks(span)) {
        let message = format!("{} lacks {span}, which was committed before it", cut.name);
        judge.flag(Anomaly::StaleCut, &[op.id, cut.asked, cut.told], message);
    }
    let is_whole = |span: &&Span| span.start == 0 && facts.within(**span).is_some();
    if let Some(span) = cut.spans.iter().find(|span| !is_whole(span)) {
        let message = format!("{} holds {span}, which is not how that log begins", cut.name);
        judge.flag(Anomaly::UnstableCut, &[cut.told], message);
    }
}

/// Follows the lineage of all that the cut holds, through other topics too.
fn closure(facts: &Facts<'_>, cut: &Cut<'_>, judge: &mut Judge<'_>) {
    let (mut spans, mut visited) = (cut.spans.to_vec(), BTreeSet::new());
    while let Some(span) = spans.pop() {
        let offsets = (span.lane, span.start)..(span.lane, span.end.max(span.start));
        for (_, &nth) in facts.writers.range(offsets).filter(|&(_, &nth)| visited.insert(nth)) {
            let Decided { op, proposal, .. } = &facts.decided[nth];
            for &input in proposal.reads.iter().chain([&proposal.window]) {
                if cut.lacks(input) {
                    let message = format!("{} lacks {input}, and holds what came of it", cut.name);
                    return judge.flag(Anomaly::TornCut, &[op.id, cut.told], message);
                } else if cut.end(input.lane).is_none() {
                    spans.push(input);
                }
            }
        }
    }
}
