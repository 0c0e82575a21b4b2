//! Stories of a transactional id, with every change passed through the replicated machine.

use std::collections::BTreeMap;

use asof_log::LogIndex;
use asof_proto::{
    TopicId,
    v1::{CommitRequest, Ground, Membership, Pointer},
};
use asof_raft::{Command, Machine};
use prost::Message;
use tokio::time::Instant;

use super::*;
use crate::{
    groups::ledger::ShardMachine,
    wire::{Enlistment, Participants, ShardCommand, TransactionalCommit, group_call},
};

const TIMEOUT_MS: u32 = 60_000;
const PARTITION: GroupId = GroupId { topic: TopicId(20), partition: 3 };

type Outcome = Result<TransactionAnswer, Reason>;

struct Story {
    coordinator: Coordinator,
    machine: ShardMachine,
    moment: Moment,
    callers: u64,
    answers: BTreeMap<Caller, TransactionAnswer>,
    orders: Vec<MarkerOrder>,
}

impl Story {
    fn new() -> Self {
        Self {
            coordinator: Coordinator::default(),
            machine: ShardMachine::default(),
            moment: Moment { now: Instant::now(), wall_clock_ms: 1_000, nonce: 0 },
            callers: 0,
            answers: BTreeMap::new(),
            orders: Vec::new(),
        }
    }

    fn flush(&mut self) {
        let work = std::mem::take(&mut self.coordinator.work);
        let body = ShardCommand { changes: work.changes, ..<_>::default() }.encode_to_vec();
        self.machine.apply(LogIndex(1), &Command::new(body.into(), None)).unwrap();
        self.orders.extend(work.markers);
        for (caller, answer) in work.answers {
            if let group_answer::Kind::Transaction(answer) = answer {
                assert!(self.answers.insert(caller, answer).is_none());
            }
        }
        self.moment.nonce += 4;
    }

    fn send_as(&mut self, id: &str, producer: Option<ProducerEpoch>, kind: Call) -> Caller {
        self.callers += 1;
        let call = TransactionCall { id: id.into(), producer, kind: Some(kind) };
        self.coordinator.handle(
            self.moment,
            Caller(self.callers),
            group_call::Kind::Transaction(call),
        );
        self.flush();
        Caller(self.callers)
    }

    fn answer(&mut self, caller: Caller) -> Option<Outcome> {
        let answer = self.answers.remove(&caller)?;
        Some(answer.refusal.as_ref().map(Refusal::reason).map_or(Ok(answer), Err))
    }

    /// The answer, once any markers have been written.
    fn call(&mut self, producer: Option<ProducerEpoch>, kind: Call) -> Outcome {
        let caller = self.send_as("x", producer, kind);
        self.write_markers();
        self.answer(caller).unwrap()
    }

    fn write_markers(&mut self) {
        while let Some(MarkerOrder { id, marker, .. }) = self.orders.pop() {
            self.send_as(&id, None, Call::Marked(marker));
        }
    }

    fn init(&mut self, had: Option<ProducerEpoch>) -> Result<ProducerEpoch, Reason> {
        self.call(had, Call::Init(TIMEOUT_MS)).map(|answer| answer.producer.unwrap())
    }

    fn add(&mut self, producer: ProducerEpoch) -> Result<u64, Reason> {
        self.call(Some(producer), adding()).map(|answer| answer.serial)
    }

    fn end(&mut self, producer: ProducerEpoch, call: Call) -> Result<ProducerEpoch, Reason> {
        self.call(Some(producer), call).map(|answer| answer.producer.unwrap())
    }

    fn state(&mut self) -> Option<State> {
        let caller = self.send_as("x", None, Call::Describe(true));
        self.answer(caller).unwrap().unwrap().records.first().map(TransactionRecord::state)
    }

    fn wait(&mut self, time: Duration) {
        self.moment.now += time;
        self.moment.wall_clock_ms += time.as_millis() as i64;
        while self.coordinator.agenda.wake_at().is_some_and(|at| at <= self.moment.now) {
            self.coordinator.handle_transaction_timeout(self.moment);
            self.flush();
        }
    }

    /// Another replica takes over, from a fold.
    fn fail_over(&mut self) {
        let other = ShardMachine::default();
        other.restore(self.machine.save().unwrap()).unwrap();
        assert_eq!(other.0.lock().ledger, self.coordinator.ledger);
        self.coordinator = Coordinator::new(self.moment.now, other.0.lock().ledger.clone());
        self.coordinator.resume_transactions(self.moment);
        (self.machine, self.orders) = (other, Vec::new());
        self.flush();
    }

    /// The group's objection, if any, to a producer's first transaction moving its pointer.
    fn commit(
        &mut self,
        id: i64,
        offset: u64,
        member: Option<Membership>,
    ) -> Result<Option<Ground>, Reason> {
        let pointers = vec![Pointer { topic_id: 20, offset: Some(offset), ..<_>::default() }];
        let commit = Some(CommitRequest { group: "g".into(), pointers, member, ..<_>::default() });
        let enlistment = Some(Enlistment { serial: 1, mark: 0 });
        let producer = Some(ProducerEpoch { id, epoch: 0 });
        let answer = self.call(producer, Call::Commit(TransactionalCommit { commit, enlistment }));
        answer.map(|answer| answer.objection.map(|it| it.ground()))
    }

    /// The group's pointer after a producer's first marker, and whether it may yet move.
    fn mark(&mut self, producer: i64, is_commit: bool) -> (Option<u64>, bool) {
        let marker = TransactionMarker { producer, epoch: 0, serial: 1, is_commit };
        self.call(None, Call::Marker(marker)).unwrap();
        let ledger = &self.coordinator.ledger;
        let offset = ledger.pointer("g", (TopicId(20), 0)).map(|it| it.offset);
        (offset, !ledger.transactions.pending_keys("g").is_empty())
    }
}

fn adding() -> Call {
    Call::Add(Participants { participants: vec![PARTITION.into()] })
}

fn v1(is_commit: bool) -> Call {
    Call::End(EndTransaction { is_commit, is_last_of_epoch: false })
}

fn v2(is_commit: bool) -> Call {
    Call::End(EndTransaction { is_commit, is_last_of_epoch: true })
}

fn next(producer: ProducerEpoch) -> ProducerEpoch {
    ProducerEpoch { epoch: producer.epoch + 1, ..producer }
}

#[test]
fn an_outcome_outlives_its_coordinator_and_holds_back_the_next_transaction() {
    let mut story = Story::new();
    let producer = story.init(None).unwrap();
    assert_eq!(story.add(producer), Ok(1));
    let end = story.send_as("x", Some(producer), v1(true));
    assert_eq!(story.answer(end), None);
    story.fail_over();
    let marker = TransactionMarker { producer: producer.id, epoch: 0, serial: 1, is_commit: true };
    assert_eq!(
        story.orders,
        [MarkerOrder { id: "x".into(), marker, participants: vec![PARTITION] }]
    );

    let [again, other, add] =
        [v1(true), v1(false), adding()].map(|it| story.send_as("x", Some(producer), it));
    assert_eq!(story.answer(other), Some(Err(Reason::TransactionState)));
    story.wait(Duration::from_secs(3));
    assert!(story.answer(again).unwrap().is_ok());
    assert_eq!(story.answer(add), Some(Err(Reason::TransactionEnding)));
    assert_eq!(story.add(producer), Ok(2));
    story.send_as("x", None, Call::Marked(marker));
    assert_eq!(story.state(), Some(State::Ongoing));
}

#[test]
fn with_an_epoch_each_a_late_end_is_a_repeat_or_is_fenced() {
    let mut story = Story::new();
    let first = story.init(None).unwrap();
    story.add(first).unwrap();
    assert_eq!(story.end(first, v2(true)), Ok(next(first)));
    assert_eq!(story.end(first, v2(true)), Ok(next(first)));
    assert_eq!(story.end(first, v2(false)), Err(Reason::TransactionState));
    assert_eq!(story.end(next(first), v2(true)), Err(Reason::TransactionState));
    assert_eq!(story.add(first), Err(Reason::ProducerSealed));
    story.add(next(first)).unwrap();
    assert_eq!(story.end(first, v2(true)), Err(Reason::ProducerSealed));
    assert_eq!(story.state(), Some(State::Ongoing));
    let third = story.end(next(first), v2(false)).unwrap();
    assert_eq!(story.end(third, v2(false)), Ok(next(third)), "with nothing open");
}

#[test]
fn a_producer_that_runs_out_of_epochs_gets_a_new_id() {
    let mut story = Story::new();
    let last = ProducerEpoch { epoch: LAST_EPOCH, ..story.init(None).unwrap() };
    let record = story.coordinator.transaction("x").unwrap().record.clone();
    story.coordinator.advance(story.moment, TransactionRecord { producer: Some(last), ..record });
    story.add(last).unwrap();
    story.send_as("x", Some(last), v2(true));
    let TransactionMarker { producer, epoch, .. } = story.orders[0].marker;
    assert_eq!((producer, epoch), (last.id, i16::MAX.into()));
    let fresh = story.end(last, v2(true)).unwrap();
    assert!(fresh.id != last.id && fresh.epoch == 0);
    assert_eq!(story.add(last), Err(Reason::ProducerSealed));
    assert_eq!(story.add(fresh), Ok(2));
}

#[test]
fn a_new_producer_fences_the_old_one_for_good() {
    let mut story = Story::new();
    let old = story.init(None).unwrap();
    story.add(old).unwrap();
    let init = story.send_as("x", None, Call::Init(TIMEOUT_MS));
    assert!(story.answer(init).is_none() && !story.orders[0].marker.is_commit);
    assert_eq!(story.end(old, v2(false)), Err(Reason::ProducerSealed));
    let new = story.answer(init).unwrap().unwrap().producer.unwrap();
    story.add(new).unwrap();
    assert_eq!(story.init(Some(old)), Err(Reason::ProducerSealed));
    assert_eq!(story.end(old, v1(true)), Err(Reason::ProducerSealed));
    assert_eq!(story.state(), Some(State::Ongoing));

    assert_eq!(story.init(Some(new)), Ok(next(new)), "it recovers");
    assert_eq!(story.init(Some(new)), Ok(next(new)), "and repeats that");
}

#[test]
fn a_transaction_times_out_under_any_coordinator_and_an_idle_id_expires() {
    let mut story = Story::new();
    let producer = story.init(None).unwrap();
    story.add(producer).unwrap();
    story.wait(Duration::from_secs(59));
    story.fail_over();
    story.wait(Duration::from_millis(999));
    assert_eq!(story.state(), Some(State::Ongoing));
    story.wait(Duration::from_millis(1));
    assert_eq!(story.state(), Some(State::PrepareAbort));
    assert_eq!(story.end(producer, v1(true)), Err(Reason::ProducerSealed));
    assert_eq!(story.end(producer, v2(true)), Err(Reason::ProducerSealed));
    assert_eq!(story.init(Some(producer)), Ok(next(producer)));

    story.wait(EXPIRY - Duration::from_secs(1));
    story.fail_over();
    assert_eq!(story.state(), Some(State::Empty));
    story.wait(Duration::from_secs(1));
    assert_eq!((story.state(), story.coordinator.agenda.wake_at()), (None, None));
    assert_eq!(story.add(next(producer)), Err(Reason::UnknownTransactionalId));
}

#[test]
fn a_full_shard_drops_only_ids_that_have_long_been_idle() {
    let mut story = Story::new();
    let producer = story.call(None, Call::Init(MAX_TIMEOUT_MS)).unwrap().producer.unwrap();
    story.add(producer).unwrap();
    let init = |story: &mut Story, n: usize| {
        let caller = story.send_as(&format!("{n:01000}"), None, Call::Init(1));
        story.answer(caller).unwrap().err()
    };
    assert_eq!((0..10_000).find_map(|n| init(&mut story, n)), Some(Reason::TooManyTransactions));
    assert!(story.machine.save().unwrap().len() <= MAX_ID_BYTES);
    let most = crate::documented("A shard's transactional ids");
    assert!((most - 1160..=most).contains(&story.coordinator.ledger.transactions.id_bytes));
    story.wait(EARLY_EXPIRY);
    assert_eq!((10_000..10_100).find_map(|n| init(&mut story, n)), None);
    assert_eq!(story.state(), Some(State::Ongoing));
}

#[test]
fn the_idlest_id_of_a_full_shard_is_given_room_too() {
    let mut story = Story::new();
    let producer = story.init(None).unwrap();
    story.wait(Duration::from_secs(1));
    let refusal = (0..10_000).find_map(|n| {
        let caller = story.send_as(&format!("{n:01000}"), None, Call::Init(1));
        story.answer(caller).unwrap().err()
    });
    assert_eq!(refusal, Some(Reason::TooManyTransactions));
    story.wait(EARLY_EXPIRY);
    let participants = (0..100).map(|partition| Participant { topic: 20, partition }).collect();
    story.call(Some(producer), Call::Add(Participants { participants })).unwrap();
}

#[test]
fn pointers_move_with_a_commit_in_the_order_they_were_sent() {
    let mut story = Story::new();
    for producer in 1..=4 {
        assert_eq!(story.commit(producer, producer as u64 * 10, None), Ok(None));
    }
    story.fail_over();
    assert_eq!(story.mark(4, false), (None, true));
    assert_eq!(story.mark(2, true), (Some(20), true));
    assert_eq!(story.mark(1, true), (Some(20), true));
    assert_eq!(story.mark(3, true), (Some(30), false));
    assert_eq!(story.commit(3, 99, None), Err(Reason::TransactionState), "after its marker");
    assert_eq!(story.mark(3, true), (Some(30), false));

    let stranger = Membership { member_id: "m".into(), instance_id: None, generation: 1 };
    assert_eq!(story.commit(5, 50, Some(stranger)), Ok(Some(Ground::UnknownMember)));
    assert_eq!(story.commit(5, 50, None), Ok(None));
    let pointers = vec![Pointer { topic_id: 20, offset: Some(60), ..<_>::default() }];
    let plain = CommitRequest { group: "g".into(), pointers, ..<_>::default() };
    story.coordinator.handle(story.moment, Caller(0), group_call::Kind::Commit(plain));
    assert_eq!(story.mark(5, true), (Some(60), false));
    assert_eq!(story.coordinator.ledger.transactions.pending_bytes, 0);
}
