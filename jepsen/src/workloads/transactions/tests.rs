//! One small run that is right, and each way for it to be wrong.

use super::*;
use crate::{
    check::Anomaly::{self, *},
    history::Step,
    workloads::{Tale, Workload},
};

const A: Txn = Txn(101);
const B: Txn = Txn(102);
const C: Txn = Txn(103);

/// A process, what it asked, and what came of it.
type Steps = Vec<(u32, Call, Step)>;

fn send(process: u32, txn: Txn, partition: u32, value: u64, offset: u64) -> (u32, Call, Step) {
    (process, Call::Send(txn, partition, vec![Value(value)]), Reply::Sent(offset).into())
}

fn done(process: u32, call: Call) -> (u32, Call, Step) {
    (process, call, Reply::Done.into())
}

/// A read from the start up to `next`, which gives these offsets and values.
fn read(reader: Reader, partition: u32, next: u64, got: &[(u64, u64)]) -> (u32, Call, Step) {
    let seen = |&(offset, value)| Seen { offset, value: Value(value), altered: false };
    let page = Page { partition, from: 0, next, records: got.iter().map(seen).collect() };
    (9, Call::Read(reader), Reply::Page(page).into())
}

fn position(offset: u64, by: Option<Txn>) -> (u32, Call, Step) {
    (9, Call::Position(0), Reply::Position(offset, by).into())
}

/// Places in [`run`].
const COMMIT_A: usize = 3;
const ABORT_B: usize = 6;
const READ_C: usize = 9;
const COMMIT_C: usize = 11;
const STABILITY: usize = 12;
const POSITION: usize = 13;
const READ_0: usize = 14;
const READ_1: usize = 15;

/// A writes 1 and 2, and commits. B writes 3, consumes, and aborts. C, in the producer's next
/// life, writes 4 and consumes, and commits without being told. Markers take the other offsets.
fn run() -> Steps {
    vec![
        (1, Call::Init("x".into()), Reply::Producer(7, 0).into()),
        send(1, A, 0, 1, 0),
        send(1, A, 1, 2, 0),
        done(1, Call::Commit(A)),
        send(1, B, 0, 3, 2),
        done(1, Call::Consume(B, 0, 0, 2)),
        done(1, Call::Abort(B)),
        (2, Call::Init("x".into()), Reply::Producer(7, 3).into()),
        send(2, C, 1, 4, 2),
        read(Reader::Within(C), 0, 4, &[(0, 1)]),
        done(2, Call::Consume(C, 0, 0, 4)),
        (2, Call::Commit(C), Step::info("timed out")),
        (9, Call::Stability(0), Reply::Stability(4, 4).into()),
        position(4, Some(C)),
        read(Reader::Native, 0, 4, &[(0, 1)]),
        read(Reader::Kafka, 1, 4, &[(0, 2), (2, 4)]),
    ]
}

fn anomalies(change: impl FnOnce(&mut Steps)) -> Vec<Anomaly> {
    let (mut steps, mut tale) = (run(), Tale::default());
    change(&mut steps);
    steps.into_iter().for_each(|(process, call, end)| tale.call(process, call, end));
    tale.anomalies(Workload::Transactions)
}

#[track_caller]
fn finds(expected: &[Anomaly], change: impl FnOnce(&mut Steps)) {
    assert_eq!(anomalies(change), expected);
}

#[test]
fn a_run_that_is_right_passes_and_an_empty_one_does_not() {
    finds(&[], |_| {});
    finds(&[NoProgress, TooLittle], Vec::clear);
}

#[test]
fn no_reader_may_be_given_an_aborted_record() {
    for reader in [Reader::Kafka, Reader::Native, Reader::Worker] {
        finds(&[AbortedRead], |run| run[READ_0] = read(reader, 0, 4, &[(0, 1), (2, 3)]));
    }
    finds(&[AbortedRead], |run| {
        run[READ_0] = read(Reader::Kafka, 0, 4, &[(0, 1), (2, 3)]);
        run.remove(ABORT_B);
    });
    let refused = anomalies(|run| run[COMMIT_C].2 = Step::fail("PRODUCER_FENCED"));
    let aborted = anomalies(|run| run.insert(COMMIT_C + 1, done(2, Call::Abort(C))));
    assert!(refused.contains(&AbortedRead) && refused == aborted, "{refused:?}, {aborted:?}");
}

#[test]
fn no_reader_may_be_given_a_record_before_its_commit() {
    finds(&[PrecommittedRead], |run| {
        run[READ_C] = read(Reader::Within(C), 1, 3, &[(0, 2), (2, 4)])
    });
}

#[test]
fn transactions_that_read_from_each_other_are_a_cycle() {
    finds(&[PrecommittedRead, Cycle], |run| {
        run.insert(COMMIT_A, read(Reader::Within(A), 1, 3, &[(0, 2), (2, 4)]));
    });
}

#[test]
fn what_is_missing_of_a_committed_transaction_is_found() {
    finds(&[TornTransaction], |run| run[READ_1] = read(Reader::Kafka, 1, 4, &[(2, 4)]));
    // Only its offset shows that C has committed.
    finds(&[TornTransaction], |run| run[READ_1] = read(Reader::Kafka, 1, 4, &[(0, 2)]));
    finds(&[PollSkip], |run| run[READ_0] = read(Reader::Native, 0, 4, &[]));
    finds(&[LostWrite], |run| {
        run[READ_C] = read(Reader::Within(C), 0, 4, &[]);
        run[READ_0] = read(Reader::Native, 0, 4, &[]);
        run[READ_1] = read(Reader::Kafka, 1, 4, &[(2, 4)]);
    });
    finds(&[Unseen], |run| {
        run.insert(0, (5, Call::Append(Txn(5), 0, vec![Value(5)]), Reply::Sent(4).into()));
    });
}

#[test]
fn a_record_has_one_place_and_its_own_bytes() {
    finds(&[Duplicate], |run| run[READ_1] = read(Reader::Kafka, 1, 4, &[(0, 2), (1, 2), (2, 4)]));
    finds(&[AlteredRecord], |run| run[READ_0] = read(Reader::Kafka, 0, 4, &[(0, 1), (1, 77)]));
    finds(&[BackwardPoll], |run| run[READ_1] = read(Reader::Kafka, 1, 4, &[(2, 4), (0, 2)]));
    finds(&[InconsistentOffsets], |run| run.insert(ABORT_B, send(3, B, 0, 6, 2)));
    finds(&[BackwardSend], |run| run.insert(ABORT_B, send(1, B, 0, 6, 1)));
}

#[test]
fn offsets_move_with_their_transaction_or_not_at_all() {
    finds(&[StrayOffset], |run| run.insert(ABORT_B + 1, position(2, Some(B))));
    finds(&[StrayOffset], |run| run.insert(COMMIT_C, position(4, Some(C))));
    finds(&[StrayOffset], |run| run[POSITION] = position(5, Some(C)));
    finds(&[TornTransaction], |run| run.push(position(0, None)));
    finds(&[DecidedTwice], |run| run.insert(COMMIT_A, done(1, Call::Consume(A, 0, 0, 1))));
}

#[test]
fn a_fenced_producer_may_not_commit() {
    finds(&[], |run| run[ABORT_B..].swap(0, 1));
    let found = anomalies(|run| {
        run[ABORT_B] = done(1, Call::Commit(B));
        run[ABORT_B..].swap(0, 1);
    });
    assert!(found.contains(&Zombie), "{found:?}");
}

#[test]
fn a_transaction_that_stays_open_after_healing_hangs() {
    let open = || (9, Call::Stability(0), Reply::Stability(2, 4).into());
    finds(&[], |run| run.insert(STABILITY, open()));
    finds(&[HungTransaction], |run| run[STABILITY] = open());
    finds(&[HungTransaction], |run| run[POSITION].2 = Reply::Unstable.into());
}
