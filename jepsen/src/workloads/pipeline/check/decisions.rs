//! Invariant checked: every input has exactly one decision, by a worker that had not been fenced,
//! and that decision's outputs are in their topics, together and in order.

use std::collections::BTreeMap;

use super::{Call, Decided, Facts, Lane, Op, Reply, Span};
use crate::{check::Anomaly, workloads::Judge};

pub fn check(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    for &(lane, pointer) in &facts.survey.pointers {
        tiling(facts, lane, pointer, judge);
    }
    facts.decided.iter().for_each(|decision| admission(facts, decision, judge));
    outputs(facts, judge);
    fencing(facts, judge);

    let proposals = || facts.ops.iter().filter(|op| matches!(op.call, Call::Decide(_)));
    judge.demand("decisions", facts.decided.len());
    judge.count("decisions refused", proposals().filter(|op| op.failed()).count());
    let unknown = proposals().filter(|op| op.answer.is_none() && !op.failed());
    judge.count("decisions of unknown outcome", unknown.count());
    judge.demand("outputs", facts.writers.len());
}

/// The windows follow one another from the start to the pointer.
fn tiling(facts: &Facts<'_>, lane: Lane, pointer: u64, judge: &mut Judge<'_>) {
    let (mut reached, mut before) = (0, None);
    for decision in facts.decided.iter().filter(|it| it.proposal.window.lane == lane) {
        let Span { start, end, .. } = decision.proposal.window;
        let proof: Vec<_> = before.into_iter().chain([decision.op.id]).collect();
        if start < reached {
            let both = Span { lane, start, end: end.min(reached) };
            judge.flag(Anomaly::DecidedTwice, &proof, format!("{both} has two decisions"));
        } else if start > reached {
            let gap = Span { lane, start: reached, end: start };
            judge.flag(Anomaly::Undecided, &proof, format!("{gap} was passed without a decision"));
        }
        if end > reached {
            (reached, before) = (end, Some(decision.op.id));
        }
    }
    if pointer != reached {
        let anomaly = if pointer > reached { Anomaly::Undecided } else { Anomaly::PointerWentBack };
        let message =
            format!("the pointer in {lane} is at {pointer}, and decisions end at {reached}");
        judge.flag(anomaly, before.as_slice(), message);
    }
}

fn admission(facts: &Facts<'_>, decision: &Decided<'_>, judge: &mut Judge<'_>) {
    let Decided { op, proposal, .. } = decision;
    if op.failed() {
        let message = format!("the decision on {} was refused, and took effect", proposal.window);
        judge.flag(Anomaly::AbortedRead, &[op.id], message);
    }
    let mut inputs = proposal.reads.iter().chain([&proposal.window]);
    if let Some(span) = inputs.find(|&&span| facts.within(span).is_none()) {
        let message = format!("a decision relies on {span}, which goes beyond the end");
        judge.flag(Anomaly::UncommittedInput, &[op.id], message);
    }
}

fn outputs(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    // For each pair of lanes, where the outputs of the one's windows so far end in the other.
    let mut reached = BTreeMap::new();
    for &Decided { op, proposal, .. } in &facts.decided {
        let window = proposal.window;
        if let Some((lane, value)) =
            proposal.outputs.iter().find(|it| !facts.places.contains_key(it))
        {
            let message = format!("value {} of the decision on {window} is not in {lane}", value.0);
            judge.flag(Anomaly::LostOutput, &[op.id], message);
            continue;
        }
        for span in facts.outputs(proposal) {
            let sent = proposal.outputs.iter().filter(|it| it.0 == span.lane).map(|it| it.1);
            let found = facts.within(span).unwrap_or_default().iter().map(|it| it.value);
            let before = reached.insert((window.lane, span.lane), (span.end, op.id));
            if !found.eq(sent) {
                let message = format!("the outputs at {span} are not together and in order");
                judge.flag(Anomaly::BackwardSend, &[op.id], message);
            } else if let Some((_, earlier)) = before.filter(|&(end, _)| end > span.start) {
                let message = format!("the outputs at {span} precede those of an earlier window");
                judge.flag(Anomaly::BackwardSend, &[earlier, op.id], message);
            }
        }
    }
}

/// No decision commits that was sent after its partition had been leased again.
fn fencing(facts: &Facts<'_>, judge: &mut Judge<'_>) {
    let (mut takes, mut grants): (BTreeMap<Lane, Vec<&Op<'_>>>, BTreeMap<_, _>) = <_>::default();
    for op in facts.ops {
        if let Some(&Reply::Window(span, lease, _)) = op.answer {
            takes.entry(span.lane).or_default().push(op);
            grants.insert((span.lane, lease), op);
        }
    }
    let mut tried = 0;
    for op in facts.ops {
        let Call::Decide(proposal) = op.call else { continue };
        let lane = proposal.window.lane;
        let Some(own) = grants.get(&(lane, proposal.lease)) else { continue };
        let later = &takes[&lane][takes[&lane].partition_point(|it| it.id.0 < own.completed_at)..];
        let mut between = later.iter().take_while(|take| take.id < op.id);
        let Some(successor) = between.find(|take| take.completed_at < op.id.0) else { continue };
        tried += 1;
        if facts.decided.iter().any(|decision| decision.op.id == op.id) {
            let message = format!("{} was decided under a lease that was void", proposal.window);
            judge.flag(Anomaly::Zombie, &[own.id, successor.id, op.id], message);
        }
    }
    judge.count("decisions sent by zombies", tried);
}
