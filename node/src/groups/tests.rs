//! Stories of a shard's pointers, with every change passed through the replicated machine.

mod decisions;

use asof_log::LogIndex;
use asof_proto::{
    consumer,
    v1::{CommitRequest, Ground, JoinRequest, Pointer, Protocol},
};
use asof_raft::{Command, Machine};
use bytes::Bytes;
use prost::Message;
use tokio::time::Instant;

use super::{
    coordinator::{Coordinator, Moment},
    ledger::ShardMachine,
    limits::{MAX_METADATA_BYTES, MAX_POINTER_BYTES},
    *,
};
use crate::wire::{
    Selection, ShardCommand, group_answer::Kind as Answer, group_call::Kind as Call,
};

#[derive(Default)]
struct Story {
    coordinator: Coordinator,
    machine: ShardMachine,
}

fn at(topic_id: u64, partition: u32, offset: u64) -> Pointer {
    let topic = format!("t{topic_id}");
    Pointer { topic, topic_id, partition, offset: Some(offset), ..Pointer::default() }
}

fn commit(group: &str, rewind: bool, pointers: Vec<Pointer>) -> Call {
    Call::Commit(CommitRequest { group: group.into(), pointers, rewind, ..<_>::default() })
}

fn all(group: &str) -> Call {
    Call::Fetch(Selection { group: group.into(), pointers: Vec::new(), all: true })
}

impl Story {
    fn call(&mut self, call: Call) -> Option<Answer> {
        let moment = Moment { now: Instant::now(), wall_clock_ms: 7, nonce: 1 };
        self.coordinator.handle(moment, Caller(1), call);
        let mut work = std::mem::take(&mut self.coordinator.work);
        let body = ShardCommand { changes: work.changes, folding: false }.encode_to_vec();
        self.machine.apply(LogIndex(1), &Command::new(body.into(), None)).unwrap();
        work.answers.pop().map(|(_, answer)| answer)
    }

    /// The offsets in the ruling, or its first objection.
    fn offsets(&mut self, call: Call) -> Result<Vec<u64>, Ground> {
        let Some(Answer::Ruling(ruling)) = self.call(call) else { panic!("no ruling") };
        let each = ruling.pointers.iter().filter_map(|pointer| pointer.objection.as_ref());
        match ruling.objection.iter().chain(each).next() {
            Some(objection) => Err(objection.ground()),
            None => Ok(ruling.pointers.iter().map(Pointer::offset).collect()),
        }
    }

    /// Another replica takes over, from a fold.
    fn fail_over(&mut self) {
        let (saved, other) = (self.machine.save().unwrap(), ShardMachine::default());
        assert!(saved.len() <= self.coordinator.state_bytes() + self.coordinator.owed_bytes() + 16);
        other.restore(saved).unwrap();
        assert_eq!(other.0.lock().ledger, self.machine.0.lock().ledger);
        self.coordinator = Coordinator::new(Instant::now(), other.0.lock().ledger.clone());
        self.machine = other;
    }
}

#[test]
fn a_groups_shard_never_changes() {
    assert_eq!(["a", "billing", "workers-7", "é"].map(shard_of), [4, 0, 2, 2]);
}

#[test]
fn only_a_seek_moves_a_pointer_back() {
    let mut story = Story::default();
    assert_eq!(story.offsets(commit("g", false, vec![at(16, 0, 9), at(16, 0, 4)])), Ok(vec![9, 9]));
    story.fail_over();
    assert_eq!(story.offsets(commit("g", false, vec![at(16, 0, 5)])), Ok(vec![9]));
    assert_eq!(story.offsets(commit("g", true, vec![at(16, 0, 5)])), Ok(vec![5]));
    story.fail_over();
    assert_eq!(story.offsets(all("g")), Ok(vec![5]));
    assert_eq!(story.coordinator.wake_at(), None);
    story.machine.restore(Bytes::new()).unwrap();
    assert!(story.machine.0.lock().ledger.groups.is_empty());
}

#[test]
fn the_lowest_pointers_follow_deletions() {
    let mut story = Story::default();
    story.call(commit("g", false, vec![at(16, 0, 3), at(16, 1, 8), at(17, 0, 1)]));
    story.call(commit("h", false, vec![at(16, 0, 5), at(16, 1, 2)]));
    assert_eq!(story.offsets(Call::Lowest(16)), Ok(vec![3, 2]));
    assert_eq!(story.offsets(Call::Delete("h".into())), Ok(vec![]));
    assert_eq!(story.offsets(Call::Delete("h".into())), Err(Ground::GroupNotFound));
    assert_eq!(story.offsets(Call::Lowest(16)), Ok(vec![3, 8]));
    story.call(commit("late", false, vec![at(16, 1, 7)]));
    assert_eq!(story.offsets(Call::Lowest(16)), Ok(vec![0, 7]), "it has read none of partition 0");
    story.coordinator.handle_topic_deleted(TopicId(16));
    assert_eq!(story.offsets(all("g")), Ok(vec![1]));
    story.fail_over();
    assert_eq!(story.offsets(Call::Lowest(16)), Ok(vec![]));
}

#[test]
fn a_member_protects_its_group_and_the_pointers_that_it_reads_by() {
    let mut story = Story::default();
    story.call(commit("g", false, vec![at(16, 0, 3), at(17, 0, 4)]));
    let metadata = consumer::encode_subscription(&["t16".to_owned()].into());
    story.call(Call::Join(JoinRequest {
        group: "g".into(),
        session_timeout_ms: 10_000,
        protocol_type: consumer::PROTOCOL_TYPE.into(),
        protocols: vec![Protocol { name: "range".into(), metadata }],
        ..JoinRequest::default()
    }));
    let pointers = vec![at(16, 0, 0), at(17, 0, 0)];
    let unset = Call::Unset(Selection { group: "g".into(), pointers, all: false });
    assert_eq!(story.offsets(unset), Err(Ground::SubscribedToTopic));
    assert_eq!(story.offsets(Call::Delete("g".into())), Err(Ground::NonEmptyGroup));
    assert_eq!(story.offsets(commit("g", true, vec![at(16, 0, 0)])), Err(Ground::UnknownMember));
    assert_eq!(story.offsets(all("g")), Ok(vec![3]));
}

#[test]
fn a_refused_request_leaves_no_group_behind() {
    let mut story = Story::default();
    story.call(Call::Join(JoinRequest { group: "g".into(), ..JoinRequest::default() }));
    story.call(Call::Describe("g".into()));
    story.call(commit("g", false, Vec::new()));
    assert_eq!(story.offsets(commit("", false, vec![at(16, 0, 1)])), Err(Ground::InvalidGroupId));
    assert_eq!(story.coordinator.state_bytes(), 0);
}

#[test]
fn a_full_shard_takes_no_new_pointers_but_moves_those_it_has() {
    let noted = |partition, offset| Pointer {
        metadata: "x".repeat(MAX_METADATA_BYTES),
        ..at(16, partition, offset)
    };
    let fitting = (MAX_POINTER_BYTES / (MAX_METADATA_BYTES + limits::ITEM_BYTES)) as u32;
    let mut story = Story::default();
    story.offsets(commit("g", false, (0..fitting).map(|p| noted(p, 1)).collect())).unwrap();
    story.fail_over();
    let both = vec![noted(0, 2), noted(fitting, 2)];
    assert_eq!(story.offsets(commit("g", false, both)), Err(Ground::CoordinatorFull));
    assert_eq!(story.offsets(all("g")).unwrap()[0], 1);
    assert_eq!(story.offsets(commit("g", false, vec![noted(0, 2)])), Ok(vec![2]));
    story.call(Call::Delete("g".into()));
    assert_eq!(story.offsets(commit("h", false, vec![noted(0, 1), noted(1, 1)])), Ok(vec![1, 1]));
}

#[test]
fn a_change_of_a_later_release_is_refused_rather_than_passed_over() {
    use crate::wire::{GroupChange, group_change::Kind};

    let nested = [Kind::Docket(<_>::default()), Kind::Transaction(<_>::default())];
    for kind in nested.into_iter().map(Some).chain([None]) {
        let changes = vec![GroupChange { group: "g".into(), kind }];
        let body = ShardCommand { changes, folding: false }.encode_to_vec();
        let applied = ShardMachine::default().apply(LogIndex(1), &Command::new(body.into(), None));
        assert!(applied.unwrap_err().to_string().contains("newer release"));
    }
}

#[test]
fn groups_stop_at_the_documented_limit() {
    let mut story = Story::default();
    let mut start = |n: usize| story.offsets(commit(&n.to_string(), false, vec![at(16, 0, 1)]));
    let most = crate::documented("Groups in a shard");
    assert!((0..most).all(|n| start(n).is_ok()));
    assert_eq!(start(most), Err(Ground::CoordinatorFull));
    assert_eq!(start(0), Ok(vec![1]));
}
