//! Stories of a shard's decisions, for the turns that a cluster cannot be made to take at will.

use asof_proto::{
    GroupId, TopicId,
    v1::{Decision, Placed, Reason, Span},
};

use super::Story;
use crate::groups::shard_of;
use crate::wire::{
    DecideCall, DecisionCall, Filing, Landing, LeaseCall, Parcel, Receipt, Revision,
    decision_answer::Kind as Said, decision_call::Kind as Asked, group_answer::Kind as Answer,
    group_call::Kind as Call,
};

const ARCHIVE: u64 = 16;
const INPUT: u64 = 17;
const OUT: u64 = 18;

fn target(topic: u64) -> GroupId {
    GroupId { topic: TopicId(topic), partition: if topic == ARCHIVE { shard_of("g") } else { 0 } }
}

impl Story {
    fn ask(&mut self, asked: Asked) -> Result<Said, Reason> {
        let answer = self.call(Call::Decision(DecisionCall { kind: Some(asked) }));
        let Some(Answer::Decision(answer)) = answer else { panic!("no answer") };
        match answer.kind.unwrap() {
            Said::Refused(refusal) => Err(refusal.reason()),
            said => Ok(said),
        }
    }

    /// Takes one input, and prepares a decision with `count` outputs of `bytes` in all for `topic`.
    fn prepare(&mut self, topic: u64, count: u32, bytes: usize) -> Asked {
        let log = Span { topic_id: INPUT, end: u64::MAX, ..Span::default() };
        let (group, worker, logs) = ("g".to_owned(), "w".to_owned(), vec![log.clone()]);
        let call =
            LeaseCall { group: group.clone(), worker, lease_ms: 0, starts_afresh: true, logs };
        let Ok(Said::Leased(leased)) = self.ask(Asked::Lease(call)) else { panic!("no lease") };
        let grant = leased.grant.unwrap();
        let decision = Decision {
            group,
            window: Some(Span { start: grant.start, end: grant.start + 1, ..log }),
            outputs: vec![Placed { topic_id: topic, count, ..Placed::default() }],
            lease: grant.lease,
            ..Decision::default()
        };
        let parcels = vec![Parcel { topic, count, batch: vec![0; bytes].into(), ..<_>::default() }];
        let filing = Some(Filing { decision: Some(decision), parcels, archive: ARCHIVE });
        let revisions = vec![Revision { topic, revision: 1 }];
        Asked::Decide(Box::new(DecideCall { filing, revisions, keep_lease: false }))
    }

    fn decide(&mut self, topic: u64, count: u32, bytes: usize) -> Result<Said, Reason> {
        let call = self.prepare(topic, count, bytes);
        self.ask(call)
    }

    fn land(&mut self, topic: u64, first: u64, end: u64, offset: u64) {
        let receipt = Some(Receipt { first, end, offset, ..Receipt::default() });
        let partition = target(topic).partition;
        self.ask(Asked::Land(Landing { topic, partition, receipt })).unwrap();
    }

    fn recall(&mut self, number: u64) -> crate::wire::Recollection {
        let Ok(Said::Recollection(found)) = self.ask(Asked::Recall(number)) else { panic!() };
        found
    }

    fn owed(&self, topic: u64) -> Option<std::ops::Range<u64>> {
        let debt = self.machine.1.borrow().get(&target(topic)).copied();
        debt.map(|debt| debt.from.position..debt.to.position)
    }
}

#[test]
fn a_new_coordinator_fences_every_worker_and_still_knows_a_repeat() {
    let mut story = Story::default();
    let first = story.prepare(OUT, 1, 1);
    let decided = story.ask(first.clone());
    let second = story.prepare(OUT, 1, 1);
    story.fail_over();
    assert!(matches!(decided, Ok(Said::Decided(_))));
    assert_eq!(story.ask(first), decided);
    assert_eq!(story.ask(second), Err(Reason::WorkerFenced));
    assert_eq!(story.owed(OUT), Some(0..1));
}

#[test]
fn a_new_coordinator_learns_the_offsets_of_the_piece_in_doubt() {
    let mut story = Story::default();
    for (topic, count) in [(OUT, 2), (OUT + 1, 5), (OUT, 3), (OUT, 1)] {
        story.decide(topic, count, 1).unwrap();
    }
    story.fail_over();
    assert_eq!((story.owed(OUT), story.owed(ARCHIVE)), (Some(0..11), None));
    for _repeat in 0..2 {
        story.land(OUT, 0, 10, 100);
    }
    let pending = story.recall(0).pending;
    let offsets: Vec<_> = pending.iter().map(|decision| decision.outputs[0].offset).collect();
    assert_eq!(offsets, [Some(100), None, Some(102), None]);
    assert_eq!((story.owed(OUT), story.owed(ARCHIVE)), (Some(10..11), Some(0..1)));

    story.land(OUT + 1, 2, 7, 0);
    story.land(OUT, 10, 11, 200);
    story.land(ARCHIVE, 0, 4, 0);
    story.fail_over();
    assert_eq!((story.coordinator.owed_bytes(), story.machine.1.borrow().len()), (0, 0));
    assert_eq!((story.recall(1).offset, story.recall(1).archived), (1, 3));
}

#[test]
fn outputs_that_were_admitted_before_a_fence_are_refused_after_it() {
    let mut story = Story::default();
    story.decide(OUT, 3, 1).unwrap();
    let standing = story.ask(Asked::Fence(Revision { topic: OUT, revision: 2 }));
    assert!(matches!(standing, Ok(Said::Standing(it)) if it.awaited == 3));
    story.fail_over();
    assert_eq!(story.decide(OUT, 1, 1), Err(Reason::Busy));
    story.decide(OUT + 1, 1, 1).unwrap();
}

#[test]
fn a_shard_takes_only_so_much_that_it_cannot_deliver() {
    let mut story = Story::default();
    let taken = (OUT..OUT + 99).take_while(|&topic| story.decide(topic, 1, 1 << 20).is_ok());
    assert_eq!(taken.count(), crate::documented("A shard's undelivered decisions") >> 20);
    story.land(OUT, 0, 1, 0);
    story.decide(OUT, 1, 1).unwrap();
}

#[test]
fn decisions_are_still_found_after_the_archive_has_lost_its_tail() {
    let mut story = Story::default();
    (0..5).for_each(|_| _ = story.decide(OUT, 1, 1).unwrap());
    story.land(OUT, 0, 5, 0);
    story.land(ARCHIVE, 0, 3, 0);
    story.land(ARCHIVE, 3, 5, 1);
    story.fail_over();
    let places = [0, 3, 4].map(|number| story.recall(number)).map(|it| (it.offset, it.archived));
    assert_eq!(places, [(0, 3), (1, 2), (2, 1)]);
}

#[test]
fn a_frozen_topic_leaves_room_for_the_outputs_of_others() {
    let mut story = Story::default();
    let taken = (0..99).take_while(|_| story.decide(OUT, 1, 1 << 20).is_ok()).count();
    assert_eq!(taken, crate::documented("A shard's undelivered outputs for one topic") >> 20);
    assert_eq!(story.decide(OUT, 1, 1), Err(Reason::Busy));
    story.decide(OUT + 1, 1, 1).unwrap();
}
