//! Positions that only move forward, and only when asked: a log's start, and a group's pointer.
//!
//! Invariant checked: an exact answer is never below one that was acknowledged
//! or given before the question began, and no answer is beyond every move that
//! had been asked for and was not refused.

use super::{
    Anomaly, Verdict,
    facts::{Facts, first_retained, records},
};
use crate::history::{Call, OpId, Operation, Reply};

/// What one operation says about a position.
struct Touch<'a> {
    op: &'a Operation<'a>,
    /// Where it asked the position to go.
    asked: Option<u64>,
    /// Where it was told that the position is, or is at least.
    told: Option<u64>,
    exact: bool,
}

pub fn check(facts: &Facts<'_>, verdict: &mut Verdict) {
    start(facts, verdict);
    even_start(facts, verdict);
    pointer(facts, verdict);
}

fn start(facts: &Facts<'_>, verdict: &mut Verdict) {
    let mut touches = Vec::new();
    for op in &facts.operations {
        let asked = if let Call::Trim { before } = *op.call { Some(before) } else { None };
        let (told, exact) = match op.reply() {
            Some(&Reply::Start { start }) => (Some(start), true),
            Some(&(Reply::Gone { start } | Reply::Retained { start, .. })) => (Some(start), false),
            _ => (None, false),
        };
        verdict.evidence.trims += u64::from(asked.is_some() && told.is_some());
        touches.push(Touch { op, asked, told, exact });
    }
    ratchet(facts, &touches, "start", [Anomaly::StartWentBack, Anomaly::OverTrimmed], verdict);
}

fn pointer(facts: &Facts<'_>, verdict: &mut Verdict) {
    let end = facts.final_reads().map(|(read, end)| (end, read.id)).max();
    let mut touches = Vec::new();
    for op in &facts.operations {
        let asked = if let Call::Commit { offset } = *op.call { Some(offset) } else { None };
        let (told, exact) = match op.reply() {
            Some(&Reply::Pointer { offset }) => (Some(offset), true),
            Some(_) => (asked, false),
            None => (None, false),
        };
        verdict.evidence.commits += u64::from(asked.is_some() && told.is_some());
        if let (Some(told), Some((end, read))) = (told, end)
            && told > end
        {
            let message = format!("the pointer is at {told}, past the end at {end}");
            facts.flag(verdict, Anomaly::PointerAhead, &[op.id, read], &[], message);
        }
        touches.push(Touch { op, asked, told, exact });
    }
    ratchet(facts, &touches, "pointer", [Anomaly::PointerWentBack, Anomaly::PointerAhead], verdict);
}

/// `touches` are in the order invoked.
fn ratchet(
    facts: &Facts<'_>,
    touches: &[Touch<'_>],
    name: &str,
    [back, ahead]: [Anomaly; 2],
    verdict: &mut Verdict,
) {
    let mut answers: Vec<_> = touches.iter().filter_map(|t| Some((t.op, t.told?))).collect();
    answers.sort_by_key(|(op, _)| op.completed_at);

    let mut earlier = answers.iter().peekable();
    let mut known: Option<(u64, OpId)> = None;
    for touch in touches {
        while let Some((by, told)) = earlier.next_if(|(by, _)| by.completed_at < touch.op.id.0) {
            known = known.max(Some((*told, by.id)));
        }
        let least = known.max(touch.asked.map(|asked| (asked, touch.op.id)));
        if let (true, Some(told), Some((least, by))) = (touch.exact, touch.told, least)
            && told < least
        {
            let message = format!("the {name} was given as {told} after it had reached {least}");
            facts.flag(verdict, back, &[by, touch.op.id], &[], message);
        }
    }

    let moves = touches.iter().filter(|touch| !touch.op.failed());
    let mut moves = moves.filter_map(|touch| Some((touch.asked?, touch.op.id))).peekable();
    let mut furthest: Option<(u64, OpId)> = None;
    for &(op, told) in &answers {
        while let Some(asked) = moves.next_if(|(_, by)| by.0 < op.completed_at) {
            furthest = furthest.max(Some(asked));
        }
        let (most, by) = furthest.unwrap_or((0, op.id));
        if told > most {
            let message =
                format!("the {name} is at {told}, though it was moved no further than {most}");
            facts.flag(verdict, ahead, &[by, op.id], &[], message);
        }
    }
}

/// After its final read, a replica is asked for what lies below the start. Its
/// refusal names its own start, which must be the one that all the others have.
fn even_start(facts: &Facts<'_>, verdict: &mut Verdict) {
    let Some((first, _)) = facts.final_reads().next() else { return };
    let start = first_retained(first);
    for op in facts.operations.iter().filter(|op| op.id > first.id) {
        let own = match op.reply() {
            Some(&Reply::Gone { start }) => start,
            Some(_) if *op.call == Call::FinalRead => first_retained(op),
            _ => records(op).first().map_or(start, |seen| seen.offset.min(start)),
        };
        if own != start {
            let node = op.actor.node.unwrap_or(0);
            let message = format!("the log starts at {start}, but at {own} on node {node}");
            facts.flag(verdict, Anomaly::UnevenStart, &[first.id, op.id], &[own..=own], message);
        }
    }
}
