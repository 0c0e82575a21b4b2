//! One small run that is right, and each way for it to be wrong.

use super::*;
use crate::{
    check::Anomaly::{self, *},
    history::Step,
    workloads::{Tale, Workload},
};

const RAW: Lane = Lane(0, 0);
const PARSED: Lane = Lane(1, 0);
const PRICED: Lane = Lane(2, 0);

fn span(lane: Lane, start: u64, end: u64) -> Span {
    Span { lane, start, end }
}

fn seen(from: u64, values: &[u64]) -> Vec<Seen> {
    let seen = |(offset, &value)| Seen { offset, value: Value(value), altered: false };
    (from..).zip(values).map(seen).collect()
}

fn proposal(window: Span, lease: u64, outputs: &[u64]) -> Proposal {
    let lane = Lane(window.lane.0 + 1, 0);
    let outputs = outputs.iter().map(|&value| (lane, Value(value))).collect();
    Proposal { window, lease, reads: Vec::new(), outputs, gave_up: false }
}

fn recorded(number: u64, window: Span, lease: u64, outputs: Span) -> Recorded {
    let (id, reads, outputs) = (Id(0, number), Vec::new(), vec![outputs]);
    Recorded { id, window, lease, reads, outputs, gave_up: false }
}

/// Inputs 1 and 2 become 11 and 12 in two decisions, of which the second's answer is lost.
/// A zombie's 19 is refused. 11 then becomes 21.
struct Run {
    steps: Vec<(Call, Step)>,
    survey: Survey,
}

/// Places in [`Run::steps`].
const TAKE: usize = 2;
const ZOMBIE: usize = 3;
const FIRST: usize = 4;
const SECOND: usize = 5;
const WHY: usize = 7;
const CUT: usize = 8;
const READ_CUT: usize = 9;

fn run() -> Run {
    let (first, second, next) = (span(RAW, 0, 1), span(RAW, 1, 2), span(PARSED, 0, 1));
    let decisions = vec![
        recorded(0, first, 8, span(PARSED, 0, 1)),
        recorded(1, second, 8, span(PARSED, 1, 2)),
        recorded(2, next, 9, span(PRICED, 0, 1)),
    ];
    let cut = vec![span(RAW, 0, 2), span(PARSED, 0, 1), span(PRICED, 0, 1)];
    let window = |lease| Reply::Window(span(RAW, 0, 2), lease, seen(0, &[1, 2])).into();
    let steps = vec![
        (Call::Feed(RAW, vec![Value(1), Value(2)]), Reply::Fed(0).into()),
        (Call::Take(0), window(7)),
        (Call::Take(0), window(8)),
        (Call::Decide(proposal(first, 7, &[19])), Step::fail("fenced")),
        (Call::Decide(proposal(first, 8, &[11])), Reply::Decided(Id(0, 0)).into()),
        (Call::Decide(proposal(second, 8, &[12])), Step::info("timed out")),
        (Call::Decide(proposal(next, 9, &[21])), Reply::Decided(Id(0, 2)).into()),
        (Call::Why(PRICED, 0), Reply::Because(Some(decisions[2].clone())).into()),
        (Call::Cut("c".into()), Reply::Cut(cut).into()),
        (Call::ReadCut("c".into(), PARSED, 0), Reply::Records(seen(0, &[11])).into()),
    ];
    let written = decisions.iter().map(|it| (it.outputs[0], Some(it.id)));
    let survey = Survey {
        logs: vec![(RAW, seen(0, &[1, 2])), (PARSED, seen(0, &[11, 12])), (PRICED, seen(0, &[21]))],
        pointers: vec![(RAW, 2), (PARSED, 1)],
        origins: [(span(RAW, 0, 2), None)].into_iter().chain(written).collect(),
        decisions,
    };
    Run { steps, survey }
}

impl Run {
    fn proposal(&mut self, at: usize) -> &mut Proposal {
        let Call::Decide(proposal) = &mut self.steps[at].0 else { panic!("not a decision") };
        proposal
    }

    fn cut(&mut self, spans: &[Span]) {
        self.steps[CUT].1 = Reply::Cut(spans.into()).into();
        self.steps[READ_CUT] =
            (Call::ReadCut("c".into(), RAW, spans[0].end), Reply::Records(Vec::new()).into());
    }
}

#[track_caller]
fn finds(expected: &[Anomaly], change: impl FnOnce(&mut Run)) {
    let (mut run, mut tale) = (run(), Tale::default());
    change(&mut run);
    run.steps.into_iter().for_each(|(call, end)| tale.call(1, call, end));
    tale.call(1, Call::Survey, Reply::Survey(run.survey));
    assert_eq!(tale.anomalies(Workload::Pipeline), expected);
}

#[test]
fn a_run_that_is_right_passes_and_one_that_was_never_surveyed_does_not() {
    finds(&[], |_| {});
    assert_eq!(Tale::default().anomalies(Workload::Pipeline), [NoProgress]);
}

#[test]
fn every_input_needs_exactly_one_decision() {
    finds(&[DecidedTwice], |run| {
        run.proposal(SECOND).window.start = 0;
        run.survey.decisions[1].window.start = 0;
    });
    finds(&[Undecided], |run| run.survey.pointers[1].1 = 2);
    finds(&[Undecided], |run| {
        run.steps[FIRST].1 = Step::fail("frozen");
        run.steps.remove(FIRST + 2);
        run.steps.truncate(FIRST + 2);
        run.survey.logs.truncate(2);
        run.survey.logs[1].1 = seen(0, &[12]);
        run.survey.pointers.pop();
        run.survey.decisions = vec![recorded(1, span(RAW, 1, 2), 8, span(PARSED, 0, 1))];
        run.survey.origins[1].1 = Some(Id(0, 1));
        run.steps.push((Call::Cut("c".into()), Reply::Cut(vec![span(RAW, 0, 2)]).into()));
        run.steps.push((Call::ReadCut("c".into(), RAW, 2), Reply::Records(vec![]).into()));
    });
    finds(&[PointerWentBack], |run| run.survey.pointers[0].1 = 1);
}

#[test]
fn a_decision_that_the_gate_should_refuse_is_found() {
    finds(&[AbortedRead], |run| run.steps[SECOND].1 = Step::fail("frozen"));
    finds(&[Zombie], |run| {
        run.steps.remove(ZOMBIE);
        run.proposal(FIRST - 1).lease = 7;
        run.survey.decisions[0].lease = 7;
    });
    finds(&[UncommittedInput], |run| {
        run.proposal(SECOND).reads.push(span(RAW, 0, 3));
        run.survey.decisions[1].reads.push(span(RAW, 0, 3));
    });
}

#[test]
fn every_output_must_appear_once_and_in_order() {
    finds(&[LostOutput], |run| run.proposal(SECOND).outputs.push((PARSED, Value(13))));
    finds(&[DuplicateOutput], |run| {
        run.survey.logs[1].1 = seen(0, &[11, 12, 12]);
        run.survey.origins[2].0.end = 3;
    });
    finds(&[BackwardSend], |run| {
        run.proposal(SECOND).outputs.insert(0, (PARSED, Value(13)));
        run.survey.logs[1].1 = seen(0, &[11, 12, 13]);
        (run.survey.origins[2].0.end, run.survey.decisions[1].outputs[0].end) = (3, 3);
    });
    finds(&[AbortedRead, FalseLineage], |run| run.survey.logs[2].1 = seen(0, &[21, 99]));
    finds(&[AlteredRecord], |run| run.survey.logs[1].1[1].altered = true);
}

#[test]
fn inputs_must_be_kept_and_given_to_workers_as_they_are() {
    finds(&[LostWrite], |run| {
        run.steps.push((Call::Feed(RAW, vec![Value(3)]), Reply::Fed(2).into()))
    });
    finds(&[InconsistentOffsets], |run| {
        run.steps[TAKE].1 = Reply::Window(span(RAW, 0, 2), 8, seen(1, &[2])).into();
    });
}

#[test]
fn the_lineage_must_be_what_happened() {
    let changes: [fn(&mut Run); 7] = [
        |run| run.survey.decisions[0].window.end = 2,
        |run| run.survey.decisions[1].outputs[0].start = 0,
        |run| _ = run.survey.decisions.remove(0),
        |run| run.survey.decisions.push(recorded(3, span(RAW, 2, 3), 5, span(PARSED, 2, 3))),
        |run| run.survey.origins[0].1 = Some(Id(0, 0)),
        |run| run.survey.origins[2].1 = Some(Id(0, 0)),
        |run| run.steps[WHY].1 = Reply::Because(None).into(),
    ];
    changes.into_iter().for_each(|change| finds(&[FalseLineage], change));
}

#[test]
fn a_cut_must_hold_what_was_committed_before_it() {
    finds(&[StaleCut], |run| run.cut(&[span(RAW, 0, 1)]));
    finds(&[StaleCut], |run| run.cut(&[span(RAW, 0, 2), span(PRICED, 0, 0)]));
}

#[test]
fn a_cut_must_hold_the_inputs_of_its_outputs_even_through_other_topics() {
    for last in [span(PARSED, 0, 1), span(PRICED, 0, 1)] {
        finds(&[TornCut], |run| {
            run.cut(&[span(RAW, 0, 0), last]);
            run.steps.rotate_left(CUT);
        });
    }
}

#[test]
fn a_cut_must_read_the_same_every_time() {
    finds(&[UnstableCut], |run| run.steps[READ_CUT].1 = Reply::Records(seen(0, &[11, 12])).into());
    finds(&[UnstableCut], |run| {
        run.steps.push((Call::DescribeCut("c".into()), Reply::Cut(vec![span(RAW, 0, 2)]).into()));
    });
}
