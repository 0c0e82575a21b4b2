//! One small run that is right, and each way for it to be wrong.

use super::*;
use crate::{
    check::Anomaly::{self, *},
    history::{Actor, Note, Step},
    workloads::{Tale, Workload},
};

const OLD: Write = Write { id: 1, key: 0, deletes: false };
const NEW: Write = Write { id: 2, key: 0, deletes: false };
const DOOMED: Write = Write { id: 3, key: 1, deletes: false };
const TOMBSTONE: Write = Write { id: 4, key: 1, deletes: true };
const LATE_MS: u64 = TOMBSTONE_MS + 1;

fn written() -> Tale {
    let mut tale = Tale::default();
    tale.call(1, Call::Put(0, vec![OLD, NEW, DOOMED, TOMBSTONE]), Reply::Put(0));
    tale.call(2, Call::FinalScan(0, 1), Reply::Scanned(4, vec![(1, NEW), (3, TOMBSTONE)]));
    tale
}

/// What is found once a scan that lasts from one time to another has given these records.
fn after_scan(mut tale: Tale, ms: [u64; 2], end: u64, records: &[(u64, Write)]) -> Vec<Anomaly> {
    let op = tale.0.invoke(ms[0] * 1_000_000, Actor::default(), Call::Scan(0).into());
    tale.0.complete(ms[1] * 1_000_000, op, Reply::Scanned(end, records.into()).into());
    tale.anomalies(Workload::Compaction)
}

#[test]
fn a_scan_must_end_each_key_as_its_latest_write_did() {
    let judged = |ms, records: &[_]| after_scan(written(), ms, 4, records);
    assert_eq!(judged([0, 1], &[(0, OLD), (1, NEW), (2, DOOMED), (3, TOMBSTONE)]), []);
    assert_eq!(judged([LATE_MS; 2], &[(1, NEW)]), []);
    assert_eq!(judged([0, LATE_MS], &[(1, NEW), (2, DOOMED)]), [], "the reader was too slow");
    assert_eq!(judged([LATE_MS; 2], &[(1, NEW), (2, DOOMED)]), [Resurrected]);
    assert_eq!(judged([0, 1], &[(1, NEW)]), [EarlyExpiry]);
    assert_eq!(judged([LATE_MS; 2], &[]), [LostWrite]);
    assert_eq!(judged([0, LATE_MS], &[(0, OLD)]), [LostWrite]);
    assert_eq!(judged([LATE_MS; 2], &[(0, NEW), (1, NEW)]), [InconsistentOffsets]);
    assert_eq!(after_scan(written(), [0, 1], 2, &[(1, NEW)]), [StaleEnd]);
}

#[test]
fn only_a_tombstone_that_may_have_committed_excuses_a_missing_key() {
    let judged = |outcome, end| {
        let mut tale = written();
        tale.call(1, Call::Put(0, vec![Write { id: 5, key: 0, deletes: true }]), outcome);
        after_scan(tale, [LATE_MS; 2], end, &[])
    };
    assert_eq!(judged(Step::info("lost"), 5), []);
    assert_eq!(judged(Step::info("lost"), 4), [LostWrite]);
    assert_eq!(judged(Step::fail("refused"), 5), [LostWrite]);
}

#[test]
fn a_clock_that_was_set_excuses_an_early_expiry_and_no_loss() {
    for (records, expected) in [(vec![(1, NEW)], vec![]), (vec![], vec![LostWrite])] {
        let mut tale = written();
        let what = format!("{:?}", crate::schedule::Action::SetClock(1, 60));
        tale.0.note(0, Note::Action { what });
        assert_eq!(after_scan(tale, [0, 1], 4, &records), expected);
    }
}
