//! Made-up histories of trimming, groups and Kafka's fetches.

use super::*;

fn start(start: u64) -> Step {
    Step::Ok(Reply::Start { start })
}

fn pointer(offset: u64) -> Step {
    Step::Ok(Reply::Pointer { offset })
}

/// Values 1 to 3 are committed and have been read.
fn written() -> Story {
    let mut s = Story::new();
    s.commit(&[1, 2, 3], 0);
    s.poll(Some(0), &[(0, 1), (1, 2), (2, 3)]);
    s
}

fn below(s: &mut Story, node: u32, answer: Step) {
    let op = s.begin_at(9, Some(node), Call::Read { from: 0, until: Some(1) });
    s.finish(op, answer);
}

/// Heals, and has each replica answer a final read from offset 2 on.
fn retained(mut s: Story, on_second: &[(u64, u64)], second_below: Step) -> Verdict {
    s.heal(&[1, 2, 3]);
    for (node, records) in [(1, &[(2, 3), (3, LAST)][..]), (2, on_second)] {
        let op = s.begin_at(9, Some(node), Call::FinalRead);
        s.finish(op, Step::Ok(Reply::Retained { start: 2, records: seen(records), end: 4 }));
    }
    below(&mut s, 1, Step::Ok(Reply::Gone { start: 2 }));
    below(&mut s, 2, second_below);
    check(&s.0, &STANDARD)
}

fn trimmed(then: fn(&mut Story)) -> Story {
    let mut s = written();
    s.call(4, Call::Trim { before: 2 }, start(2));
    then(&mut s);
    s
}

const REST: &[(u64, u64)] = &[(2, 3), (3, LAST)];
const GONE: Step = Step::Ok(Reply::Gone { start: 2 });

#[test]
fn a_trimmed_log_passes_though_a_lagging_replica_served_old_records() {
    let story = trimmed(|s| {
        s.call(4, Call::Start, start(2));
        below(s, 2, got(&[(0, 1)], None));
        below(s, 2, Step::Ok(Reply::Gone { start: 1 }));
    });
    let verdict = retained(story, REST, GONE);
    finds(&verdict, &[]);
    assert_eq!(verdict.evidence.trims, 1);
}

#[test]
fn a_start_moves_only_forward_and_only_when_trimmed() {
    let back = trimmed(|s| _ = s.call(4, Call::Start, start(1)));
    finds(&retained(back, REST, GONE), &[StartWentBack]);
    let short = trimmed(|s| _ = s.call(4, Call::Trim { before: 3 }, start(2)));
    finds(&retained(short, REST, GONE), &[StartWentBack]);
    finds(&retained(written(), REST, GONE), &[OverTrimmed]);

    for (outcome, expected) in
        [(Step::fail("frozen"), &[OverTrimmed][..]), (Step::info("lost"), &[])]
    {
        let mut s = written();
        s.call(4, Call::Trim { before: 2 }, outcome);
        finds(&retained(s, REST, GONE), expected);
    }
}

#[test]
fn every_replica_has_the_same_start_and_all_that_follows_it() {
    let story = || trimmed(|_| {});
    finds(&retained(story(), REST, Step::Ok(Reply::Gone { start: 1 })), &[UnevenStart]);
    finds(&retained(story(), REST, got(&[(0, 1)], None)), &[UnevenStart]);
    finds(&retained(story(), &[(3, LAST)], GONE), &[PollSkip, Miscount]);
}

#[test]
fn a_read_below_the_start_must_not_jump_to_it() {
    let story = trimmed(|s| {
        s.call(2, Call::Read { from: 0, until: Some(3) }, got(&[(2, 3)], None));
    });
    finds(&retained(story, REST, GONE), &[PollSkip]);
}

#[test]
fn a_pointer_is_somewhere_between_the_acknowledged_and_the_unknown_commits() {
    let cases: [(Step, u64, &[Anomaly]); 6] = [
        (Step::info("lost"), 1, &[]),
        (Step::info("lost"), 2, &[]),
        (Step::info("lost"), 0, &[PointerWentBack]),
        (Step::Ok(Reply::Over), 1, &[PointerWentBack]),
        (Step::info("lost"), 3, &[PointerAhead]),
        (Step::fail("rebalanced"), 2, &[PointerAhead]),
    ];
    for (second_commit, found, expected) in cases {
        let mut s = written();
        s.call(5, Call::Commit { offset: 1 }, Step::Ok(Reply::Over));
        s.call(5, Call::Commit { offset: 2 }, second_commit);
        s.call(6, Call::Pointer, pointer(found));
        finds(&s.judged(&[1, 2, 3]), expected);
    }
}

#[test]
fn a_pointer_neither_returns_from_where_it_was_seen_nor_passes_the_end() {
    let mut s = written();
    s.call(5, Call::Commit { offset: 2 }, Step::info("lost"));
    s.call(6, Call::Pointer, pointer(2));
    s.call(6, Call::Pointer, pointer(0));
    finds(&s.judged(&[1, 2, 3]), &[PointerWentBack]);

    let mut s = written();
    s.call(5, Call::Commit { offset: 9 }, Step::Ok(Reply::Over));
    finds(&s.judged(&[1, 2, 3]), &[PointerAhead]);
}

#[test]
fn a_member_repeats_records_only_in_a_new_assignment() {
    for (process, offset, expected) in
        [(6, 0, &[][..]), (5, 0, &[BackwardPoll]), (5, 2, &[PollSkip])]
    {
        let mut s = written();
        s.call(5, Call::Consume, got(&[(0, 1)], None));
        s.call(process, Call::Consume, got(&[(offset, offset + 1)], None));
        finds(&s.judged(&[1, 2, 3]), expected);
    }
}

#[test]
fn a_fetch_begins_where_it_was_asked_to() {
    for (from, expected) in [(1, &[][..]), (0, &[PollSkip])] {
        let mut s = written();
        s.call(5, Call::Fetch { from }, got(&[(1, 2)], None));
        finds(&s.judged(&[1, 2, 3]), expected);
    }
}
