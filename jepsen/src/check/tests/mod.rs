//! Small made-up histories that the checkers must pass, or must flag.

mod mirror;
mod positions;

use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};

use super::{Anomaly::*, *};
use crate::history::{Actor, Call, Fate, OpId, Reply, Seen, Step, Value};

const STANDARD: Standard =
    Standard { least_batches: 1, ghost_grace_ns: 0, search_steps: 10_000_000 };

/// The value written after healing.
const LAST: u64 = 1_000_000;

/// One partition on nodes 1 and 2. Every event takes a nanosecond.
struct Story(History);

fn seen(records: &[(u64, u64)]) -> Vec<Seen> {
    records
        .iter()
        .map(|&(offset, value)| Seen { offset, value: Value(value), altered: false })
        .collect()
}

fn appended(offset: u64, count: u64) -> Step {
    Step::Ok(Reply::Appended { offset, count })
}

fn got(records: &[(u64, u64)], end: Option<u64>) -> Step {
    Step::Ok(Reply::Records { records: seen(records), as_of: 0, end })
}

impl Story {
    fn new() -> Self {
        let mut history = History::default();
        history.note(0, Note::Setup { replicas: vec![vec![1, 2]] });
        Self(history)
    }

    fn begin_at(&mut self, process: u32, node: Option<u32>, call: Call) -> OpId {
        let now = self.0.events().len() as u64;
        self.0.invoke(now, Actor { process, node, partition: Some(0) }, call)
    }

    fn begin(&mut self, process: u32, call: Call) -> OpId {
        self.begin_at(process, Some(1), call)
    }

    fn finish(&mut self, op: OpId, step: Step) -> OpId {
        self.0.complete(self.0.events().len() as u64, op, step);
        op
    }

    fn call(&mut self, process: u32, call: Call, step: Step) -> OpId {
        let op = self.begin(process, call);
        self.finish(op, step)
    }

    fn send(&mut self, process: u32, values: &[u64]) -> OpId {
        self.begin(process, Call::Append { values: values.iter().copied().map(Value).collect() })
    }

    fn append(&mut self, values: &[u64], step: Step) -> OpId {
        let op = self.send(1, values);
        self.finish(op, step)
    }

    fn commit(&mut self, values: &[u64], offset: u64) -> OpId {
        self.append(values, appended(offset, values.len() as u64))
    }

    fn end(&mut self, end: u64) -> OpId {
        self.call(2, Call::End, Step::Ok(Reply::End { end }))
    }

    fn poll(&mut self, seek: Option<u64>, records: &[(u64, u64)]) {
        self.call(3, Call::Poll { seek }, got(records, None));
    }

    fn settle(&mut self, append: OpId, offset: Option<u64>) {
        let reply = Reply::Settled { fates: vec![Fate { append, offset }] };
        self.call(1, Call::Settle { appends: vec![append] }, Step::Ok(reply));
    }

    fn final_read(&mut self, node: u32, log: &[u64]) {
        let op = self.begin_at(9, Some(node), Call::FinalRead);
        let records: Vec<_> = (0..).zip(log.iter().copied()).collect();
        self.finish(op, got(&records, Some(log.len() as u64)));
    }

    /// Heals and commits `LAST` after `log`. Returns the log that results.
    fn heal(&mut self, log: &[u64]) -> Vec<u64> {
        self.0.note(self.0.events().len() as u64, Note::Healed);
        let op = self.send(8, &[LAST]);
        self.finish(op, appended(log.len() as u64, 1));
        [log, &[LAST]].concat()
    }

    fn judged_by(mut self, standard: &Standard, log: &[u64]) -> Verdict {
        let log = self.heal(log);
        self.final_read(1, &log);
        self.final_read(2, &log);
        check(&self.0, standard)
    }

    /// The verdict if both replicas hold `log` when the faults end.
    fn judged(self, log: &[u64]) -> Verdict {
        self.judged_by(&STANDARD, log)
    }
}

#[track_caller]
fn finds(verdict: &Verdict, expected: &[Anomaly]) {
    assert_eq!(verdict.counts.keys().copied().collect::<Vec<_>>(), expected, "{verdict}");
}

fn proof(verdict: &Verdict, anomaly: Anomaly) -> Vec<OpId> {
    let finding = verdict.findings.iter().find(|finding| finding.anomaly == anomaly).unwrap();
    let invoked = finding.proof.iter().filter(|event| matches!(event.step, Step::Invoke(_)));
    invoked.map(|event| event.op).collect()
}

#[test]
fn every_honest_outcome_passes() {
    let mut s = Story::new();
    s.commit(&[1, 2], 0);
    s.append(&[3], Step::fail("frozen"));
    let landed = s.append(&[4], Step::info("timed out"));
    let sealed = s.append(&[5], Step::info("timed out"));
    s.settle(landed, Some(2));
    s.settle(sealed, None);
    s.send(4, &[6]);
    s.send(5, &[7]);
    s.end(3);
    s.call(2, Call::End, Step::Fail { error: "frozen".into(), known_end: Some(2) });
    s.poll(Some(0), &[(0, 1)]);
    s.poll(None, &[]);
    s.poll(None, &[(1, 2), (2, 4), (3, 7)]);
    s.poll(Some(1), &[(1, 2)]);
    s.call(2, Call::Read { from: 1, until: Some(3) }, got(&[(1, 2), (2, 4)], None));
    s.call(2, Call::Read { from: 3, until: None }, got(&[(3, 7)], Some(4)));
    let verdict = s.judged(&[1, 2, 4, 7]);
    finds(&verdict, &[]);
    let e = verdict.evidence;
    assert_eq!(
        (e.acknowledged, e.refused, e.unknown, e.settled, e.records_final),
        (2, 1, 4, 2, 10)
    );
}

#[test]
fn replicas_that_differ_have_inconsistent_offsets() {
    let mut s = Story::new();
    s.send(1, &[1]);
    s.send(2, &[2]);
    s.heal(&[1]);
    s.final_read(1, &[1, LAST]);
    s.final_read(2, &[2, LAST]);
    let verdict = check(&s.0, &STANDARD);
    finds(&verdict, &[InconsistentOffsets, NotLinearizable]);
    assert!(!verdict.holds(Invariant::PublishedRecordsAreImmutable));
    assert!(verdict.holds(Invariant::TheLogInformsAndNeverActs));
    let shown = verdict.findings[0].proof.iter().filter_map(|event| match &event.step {
        Step::Ok(Reply::Records { records, .. }) => Some(records.clone()),
        _ => None,
    });
    assert_eq!(shown.collect::<Vec<_>>(), [seen(&[(0, 1)]), seen(&[(0, 2)])]);
}

#[test]
fn a_retry_written_twice_is_a_duplicate() {
    let mut s = Story::new();
    s.commit(&[1], 1);
    finds(&s.judged(&[1, 1]), &[Duplicate, NotLinearizable]);
}

#[test]
fn an_acknowledged_write_that_is_replaced_is_lost() {
    let mut s = Story::new();
    s.commit(&[1], 0);
    finds(&s.judged(&[]), &[InconsistentOffsets, LostWrite, NotLinearizable]);
}

#[test]
fn a_settled_write_counts_as_acknowledged() {
    let mut s = Story::new();
    let append = s.append(&[1], Step::info("timed out"));
    s.settle(append, Some(0));
    assert!(s.judged(&[]).has(LostWrite));
}

#[test]
fn a_short_replica_leaves_a_write_unseen() {
    let mut s = Story::new();
    s.commit(&[1], 0);
    let log = s.heal(&[1]);
    s.final_read(1, &log);
    s.final_read(2, &[1]);
    finds(&check(&s.0, &STANDARD), &[Unseen, StaleEnd, Miscount, NotLinearizable]);
}

#[test]
fn an_unknown_write_may_land_between_two_final_reads() {
    let mut s = Story::new();
    s.send(1, &[1]);
    s.heal(&[]);
    s.final_read(1, &[LAST]);
    s.final_read(2, &[LAST, 1]);
    finds(&check(&s.0, &STANDARD), &[]);
}

#[test]
fn a_refused_or_sealed_write_must_not_be_read() {
    let mut s = Story::new();
    s.append(&[1], Step::fail("frozen"));
    finds(&s.judged(&[1]), &[AbortedRead]);

    let mut s = Story::new();
    let append = s.append(&[1], Step::info("timed out"));
    s.settle(append, None);
    finds(&s.judged(&[1]), &[AbortedRead]);
}

#[test]
fn changed_bytes_and_strangers_are_altered_records() {
    let mut s = Story::new();
    s.commit(&[1], 0);
    let records = vec![Seen { offset: 0, value: Value(1), altered: true }];
    s.call(
        3,
        Call::Poll { seek: Some(0) },
        Step::Ok(Reply::Records { records, as_of: 1, end: None }),
    );
    finds(&s.judged(&[1]), &[AlteredRecord]);

    finds(&Story::new().judged(&[77]), &[AlteredRecord, NotLinearizable]);
}

#[test]
fn readers_neither_skip_nor_go_back() {
    type Reading = fn(&mut Story);
    let cases: [(Reading, Anomaly); 5] = [
        (|s| s.poll(None, &[(2, 3)]), PollSkip),
        (|s| s.poll(Some(0), &[(1, 2)]), PollSkip),
        (|s| s.poll(None, &[(0, 1)]), BackwardPoll),
        (|s| s.poll(None, &[(1, 2), (1, 2)]), BackwardPoll),
        (|s| _ = s.call(2, Call::Read { from: 0, until: Some(2) }, got(&[(0, 1)], None)), PollSkip),
    ];
    for (reading, anomaly) in cases {
        let mut s = Story::new();
        s.commit(&[1, 2, 3], 0);
        s.poll(Some(0), &[(0, 1)]);
        reading(&mut s);
        finds(&s.judged(&[1, 2, 3]), &[anomaly]);
    }
}

#[test]
fn only_one_producers_writes_must_keep_their_order() {
    for (second_process, expected) in [(1, &[BackwardSend][..]), (2, &[])] {
        let mut s = Story::new();
        let (first, second) = (s.send(1, &[1]), s.send(second_process, &[2]));
        s.finish(second, appended(0, 1));
        s.finish(first, appended(1, 1));
        finds(&s.judged(&[2, 1]), expected);
    }
}

#[test]
fn an_end_is_stale_only_if_asked_for_after_the_answer() {
    let mut s = Story::new();
    s.commit(&[1], 0);
    let (append, end) = (s.commit(&[2], 1), s.end(1));
    let verdict = s.judged(&[1, 2]);
    finds(&verdict, &[StaleEnd, NotLinearizable]);
    assert_eq!(proof(&verdict, StaleEnd), [append, end]);
    assert_eq!(proof(&verdict, NotLinearizable), [append, end]);

    let mut s = Story::new();
    let end = s.begin(2, Call::End);
    s.commit(&[1], 0);
    s.finish(end, Step::Ok(Reply::End { end: 0 }));
    finds(&s.judged(&[1]), &[]);
}

#[test]
fn an_end_below_a_record_that_was_read_is_stale() {
    let mut s = Story::new();
    s.send(1, &[1]);
    s.poll(Some(0), &[(0, 1)]);
    s.end(0);
    finds(&s.judged(&[1]), &[StaleEnd, NotLinearizable]);
}

#[test]
fn the_end_moves_by_whole_batches() {
    let mut s = Story::new();
    s.append(&[1, 2], appended(0, 3));
    finds(&s.judged(&[1, 2]), &[Miscount]);

    let mut s = Story::new();
    s.send(1, &[1, 2]);
    finds(&s.judged(&[1]), &[Miscount, NotLinearizable]);

    let mut s = Story::new();
    s.send(1, &[1, 2]);
    s.end(1);
    finds(&s.judged(&[1, 2]), &[Miscount, NotLinearizable]);

    let mut s = Story::new();
    s.end(5);
    finds(&s.judged(&[]), &[StaleEnd, Miscount, NotLinearizable]);
}

#[test]
fn writes_of_different_producers_keep_real_time_order() {
    let mut s = Story::new();
    let first = s.commit(&[1], 1);
    let second = s.send(2, &[2]);
    s.finish(second, appended(0, 1));
    let verdict = s.judged(&[2, 1]);
    finds(&verdict, &[NotLinearizable]);
    assert_eq!(proof(&verdict, NotLinearizable), [first, second]);
}

#[test]
fn a_ghost_begins_and_ends_in_an_outage_at_a_running_node() {
    let story = |node, sent_before: bool, given_up_after: bool| {
        let mut s = Story::new();
        let send = |s: &mut Story| s.begin_at(1, node, Call::Append { values: vec![Value(1)] });
        let early = sent_before.then(|| send(&mut s));
        let outage = s.begin(0, Call::Outage { reachable: vec![1] });
        let append = early.unwrap_or_else(|| send(&mut s));
        let mut endings = [(append, Step::info("timed out")), (outage, Step::Ok(Reply::Over))];
        endings.rotate_left(usize::from(given_up_after));
        for (op, step) in endings {
            s.finish(op, step);
        }
        s
    };
    finds(&story(Some(1), false, false).judged(&[1]), &[Ghost]);

    let absent = story(Some(1), false, false).judged(&[]);
    finds(&absent, &[]);
    assert_eq!(absent.evidence.given_up_in_outage, 1);
    finds(&story(Some(1), true, false).judged(&[1]), &[]);
    finds(&story(Some(1), false, true).judged(&[1]), &[]);
    finds(&story(Some(2), false, false).judged(&[1]), &[]);
    finds(&story(None, false, false).judged(&[1]), &[]);
    let lenient = Standard { ghost_grace_ns: 2, ..STANDARD };
    finds(&story(Some(1), false, false).judged_by(&lenient, &[1]), &[]);
}

#[test]
fn an_exact_end_in_an_outage_is_not_frozen() {
    let mut s = Story::new();
    let outage = s.begin(0, Call::Outage { reachable: vec![1] });
    s.end(0);
    s.finish(outage, Step::Ok(Reply::Over));
    finds(&s.judged(&[]), &[NotFrozen]);
}

#[test]
fn a_run_must_recover_and_be_read_from_every_replica() {
    let mut s = Story::new();
    s.commit(&[1], 0);
    s.0.note(9, Note::Healed);
    s.append(&[2], Step::fail("frozen"));
    s.final_read(1, &[1]);
    s.final_read(2, &[1]);
    finds(&check(&s.0, &STANDARD), &[NoProgress]);

    let mut s = Story::new();
    let log = s.heal(&[]);
    s.final_read(1, &log);
    finds(&check(&s.0, &STANDARD), &[NoProgress]);
}

#[test]
fn too_little_a_crash_and_an_unfinished_search_do_not_pass() {
    finds(&check(&History::default(), &STANDARD), &[TooLittle]);
    finds(&Story::new().judged_by(&Standard { least_batches: 2, ..STANDARD }, &[]), &[TooLittle]);
    finds(&Story::new().judged_by(&Standard { search_steps: 2, ..STANDARD }, &[]), &[Inconclusive]);

    let mut s = Story::new();
    s.0.note(1, Note::Violation { anomaly: Crash, message: "node 2 said \u{1b}[2J".into() });
    let verdict = s.judged(&[]);
    finds(&verdict, &[Crash]);
    assert!(verdict.to_string().contains(r"node 2 said \u{1b}[2J"));
}

/// Eight clients against a correct log, with operations that overlap at random.
fn long_story(operations: u64) -> (Story, Vec<u64>) {
    let mut dice = Xoshiro256PlusPlus::seed_from_u64(7);
    let (mut s, mut log) = (Story::new(), Vec::new());
    let mut open: [Option<(OpId, u64, Option<Step>)>; 8] = Default::default();
    let mut begun = 0;
    while begun < operations || open.iter().any(Option::is_some) {
        let client = dice.random_range(0..8);
        open[client] = match open[client].take() {
            None if begun == operations => None,
            None => {
                begun += 1;
                let process = 10 + client as u32;
                let op = if client < 4 {
                    s.send(process, &[begun])
                } else {
                    s.begin(process, Call::End)
                };
                Some((op, begun, None))
            }
            Some((op, value, None)) if client < 4 => {
                log.push(value);
                let told = appended(log.len() as u64 - 1, 1);
                Some((op, value, Some(if value % 9 == 0 { Step::info("lost") } else { told })))
            }
            Some((op, value, None)) => {
                Some((op, value, Some(Step::Ok(Reply::End { end: log.len() as u64 }))))
            }
            Some((op, _, Some(step))) => {
                s.finish(op, step);
                None
            }
        };
    }
    (s, log)
}

#[test]
fn a_long_concurrent_history_takes_few_steps_an_operation() {
    let (s, log) = long_story(20_000);
    let verdict = s.judged_by(&Standard { search_steps: 100 * 20_000, ..STANDARD }, &log);
    finds(&verdict, &[]);
    assert_eq!(verdict.evidence.linearized, 20_003);
}

#[test]
fn an_order_broken_across_windows_is_found() {
    let (mut s, log) = long_story(3_000);
    let late = s.end(0);
    let verdict = s.judged(&log);
    finds(&verdict, &[StaleEnd, NotLinearizable]);
    assert!(proof(&verdict, NotLinearizable).contains(&late));

    // Nothing within a window is wrong here: only the stand-in can tell.
    let mut s = Story::new();
    let values: Vec<u64> = (1..=600).collect();
    let sent: Vec<_> =
        values[1..].iter().map(|&value| s.send(10 + value as u32, &[value])).collect();
    s.finish(sent[598], appended(599, 1));
    s.send(1, &[1]);
    finds(&s.judged(&values), &[NotLinearizable]);
}
