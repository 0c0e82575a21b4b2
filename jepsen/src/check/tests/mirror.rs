//! Audit trails that are right, and each way for one to be wrong.

use super::*;
use crate::history::Mirrored;

/// A trail's name and partition, and the offset and value of each entry.
type Lane<'a> = (&'a str, u32, &'a [(u64, u64)]);

/// Value 1 is from before `audit.required`. 2, 3 and 6 commit, though nobody is told of 6.
/// 4 is refused, 5 is sealed, and 7 is of unknown outcome and not in the log.
fn story() -> Story {
    let mut s = Story::new();
    s.commit(&[1], 0);
    s.0.note(0, Note::AuditRequired { partition: 0 });
    s.commit(&[2, 3], 1);
    s.append(&[4], Step::fail("frozen"));
    let sealed = s.append(&[5], Step::info("timed out"));
    s.settle(sealed, None);
    s.append(&[6], Step::info("timed out"));
    s.append(&[7], Step::info("timed out"));
    s
}

fn judged_with(lanes: &[Lane<'_>], tamper: fn(&mut Mirrored)) -> Verdict {
    let mut s = story();
    for &(name, lane, entries) in lanes {
        let mirrored = |seen| Mirrored { partition: 0, seen };
        let mut entries: Vec<_> = seen(entries).into_iter().map(mirrored).collect();
        tamper(&mut entries[0]);
        s.0.note(0, Note::Trail { name: name.into(), lane, entries });
    }
    s.judged(&[1, 2, 3, 6])
}

fn judged(lanes: &[Lane<'_>]) -> Verdict {
    judged_with(lanes, |_| {})
}

const ALL: [(u64, u64); 4] = [(1, 2), (2, 3), (3, 6), (4, LAST)];

#[test]
fn one_entry_for_each_record_passes_in_one_trail_or_several() {
    let verdict = judged(&[("a", 0, &ALL)]);
    finds(&verdict, &[]);
    assert_eq!(verdict.evidence.audit_entries, 4);
    finds(&judged(&[("a", 1, &[(0, 1), ALL[0], ALL[3]]), ("b", 0, &ALL[1..3])]), &[]);
}

#[test]
fn a_committed_record_without_an_entry_is_found_even_if_it_was_never_acknowledged() {
    for missing in 0..ALL.len() {
        let mut entries = ALL.to_vec();
        entries.remove(missing);
        finds(&judged(&[("a", 0, &entries)]), &[Unaudited]);
    }
    finds(&judged(&[]), &[Unaudited]);
}

#[test]
fn a_second_entry_is_found_in_any_trail() {
    finds(&judged(&[("a", 0, &[&ALL[..2], &ALL[1..]].concat())]), &[AuditedTwice]);
    finds(&judged(&[("a", 0, &ALL), ("b", 0, &ALL[..1])]), &[AuditedTwice]);
}

#[test]
fn entries_that_are_swapped_or_split_over_a_trails_partitions_are_out_of_order() {
    finds(&judged(&[("a", 0, &[ALL[1], ALL[0], ALL[2], ALL[3]])]), &[AuditOutOfOrder]);
    finds(&judged(&[("a", 0, &ALL[..2]), ("a", 1, &ALL[2..])]), &[AuditOutOfOrder]);
}

#[test]
fn an_entry_for_what_was_not_committed_there_is_false() {
    let [refused, sealed, never_sent, overwritten, moved] =
        [(5, 4), (5, 5), (5, 9), (3, 7), (5, 1)];
    for entry in [refused, sealed, never_sent, overwritten, moved] {
        finds(&judged(&[("a", 0, &ALL), ("b", 0, &[entry])]), &[FalseAuditEntry]);
    }
    let changes: [fn(&mut Mirrored); 2] = [|it| it.seen.altered = true, |it| it.partition = 1];
    for change in changes {
        finds(&judged_with(&[("a", 0, &ALL)], change), &[Unaudited, FalseAuditEntry]);
    }
}
