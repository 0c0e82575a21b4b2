//! Stories of one group, on a clock that the test moves. After every step, the group is compared
//! with the one that a new coordinator would restore.

use std::time::Duration;

use asof_proto::{
    TopicId,
    v1::{JoinRequest, JoinResponse, Protocol, SyncRequest},
};
use bytes::{BufMut, Bytes};
use prost::Message;
use rand::{RngExt, SeedableRng, rngs::StdRng};

use super::{
    member::{keys, shares},
    *,
};
use crate::{
    groups::{Caller, protocol::AnyGroup},
    wire::{Beat, BeatAnswer, PatternMatches, TopicNames, TopicShape, TopicShares},
};

const SESSION: Duration = Duration::from_secs(45);
const REBALANCE: Duration = Duration::from_secs(10);
const T: TopicId = TopicId(16);
const U: TopicId = TopicId(17);

#[derive(Default)]
struct Topics {
    version: u64,
    shapes: BTreeMap<&'static str, TopicShape>,
    deleted: BTreeSet<TopicId>,
}

impl Topics {
    fn set(&mut self, name: &'static str, id: TopicId, partitions: u32) {
        self.shapes.insert(name, TopicShape { id: id.0, partitions });
        self.version += 1;
    }
}

impl Directory for Topics {
    fn version(&self) -> u64 {
        self.version
    }

    fn shape(&self, name: &str) -> Option<TopicShape> {
        self.shapes.get(name).copied()
    }

    fn has_deleted(&self, topic: TopicId) -> bool {
        self.deleted.contains(&topic)
    }
}

/// A member as it sees itself.
#[derive(Clone, Default)]
struct Client {
    who: Membership,
    topics: Vec<&'static str>,
    assigned: BTreeSet<Key>,
    /// What it reads.
    owned: BTreeSet<Key>,
}

fn client(id: &str) -> Client {
    let who = Membership { member_id: id.into(), ..Membership::default() };
    Client { who, topics: vec!["t"], ..Client::default() }
}

fn instance(id: &str) -> Client {
    let mut client = client(id);
    client.who.instance_id = Some("i".into());
    client
}

impl Client {
    fn beat(&self) -> Beat {
        Beat {
            group: "g".into(),
            member: Some(self.who.clone()),
            rebalance_timeout_ms: Some(REBALANCE.as_millis() as u32),
            topics: Some(TopicNames { names: self.topics.iter().map(|&it| it.into()).collect() }),
            owned: Some(TopicShares { topics: shares(self.owned.iter().map(|&it| (it, None))) }),
            session_timeout_ms: SESSION.as_millis() as u32,
            ..Beat::default()
        }
    }

    /// Starts on new partitions at once, and is slow to give up old ones.
    fn hear(&mut self, answer: BeatAnswer) {
        self.who.generation = answer.epoch;
        self.assigned = keys(&answer.assignment.unwrap().topics).collect();
        self.owned.extend(&self.assigned);
    }

    fn release(&mut self) {
        self.owned.clone_from(&self.assigned);
    }

    fn at(&self, generation: i32) -> Self {
        Self { who: Membership { generation, ..self.who.clone() }, ..self.clone() }
    }

    fn partitions(&self) -> Vec<u32> {
        self.assigned.iter().map(|key| key.1).collect()
    }
}

struct Story {
    now: Instant,
    group: AnyGroup,
    roster: Roster,
    topics: Topics,
    room_bytes: usize,
    steps: u128,
    joined: Option<JoinResponse>,
    synced: Option<v1::SyncResponse>,
}

impl Story {
    fn new(partitions: u32) -> Self {
        let mut topics = Topics::default();
        topics.set("t", T, partitions);
        let (now, group, roster) = (Instant::now(), AnyGroup::default(), Roster::default());
        Self {
            now,
            group,
            roster,
            topics,
            room_bytes: 1 << 20,
            steps: 0,
            joined: None,
            synced: None,
        }
    }

    fn step<R>(&mut self, step: impl FnOnce(&mut AnyGroup, Setting<'_>) -> R) -> R {
        self.steps += 1;
        let Self { now, steps: nonce, room_bytes, .. } = *self;
        let result =
            step(&mut self.group, Setting { now, nonce, room_bytes, directory: &self.topics });
        for effect in self.group.take_effects() {
            match effect {
                Effect::Record(roster) => self.roster = roster,
                Effect::RecordConsumers(change) => self.roster.merge(change),
                Effect::RecordDeparture(_) => {}
                Effect::Joined(_, response) => self.joined = Some(response),
                Effect::Synced(_, response) => self.synced = Some(response),
            }
        }
        if let AnyGroup::Consumer(group) = &self.group {
            let AnyGroup::Consumer(restored) = AnyGroup::restore(now, self.roster.clone()) else {
                panic!("the change of protocol was not recorded");
            };
            let state = |group: &ConsumerGroup| {
                let members = group.members.iter().map(|(id, it)| (id.clone(), it.record()));
                (group.epoch, group.assignor, group.layout.clone(), members.collect::<Vec<_>>())
            };
            assert_eq!(state(group), state(&restored));
            assert!(self.roster.encoded_len() <= group.weight());
        }
        result
    }

    fn send(&mut self, beat: &Beat) -> Result<BeatAnswer, Ground> {
        let checked = check_beat(beat);
        let answer = checked.and_then(|()| self.step(|group, it| group.handle_beat(it, beat)));
        answer.map_err(|objection| objection.ground())
    }

    #[track_caller]
    fn beat(&mut self, client: &mut Client) {
        client.hear(self.send(&client.beat()).unwrap());
    }

    fn refusal(&mut self, client: &Client) -> Option<Ground> {
        self.send(&client.beat()).err()
    }

    fn commit(&mut self, client: &Client, partition: u32) -> Result<(), Ground> {
        let result =
            self.step(|group, it| group.handle_commit(it.now, &client.who, &[(T, partition)]));
        result.map_err(|objection| objection.ground())
    }

    fn wait(&mut self, time: Duration) {
        self.now += time;
        if self.group.wake_at().is_some_and(|at| at <= self.now) {
            self.step(|group, setting| group.handle_timeout(setting.now));
        }
    }

    fn fail_over(&mut self) {
        self.group = AnyGroup::restore(self.now, self.roster.clone());
    }

    fn state(&self) -> GroupState {
        self.group.summary("g").state()
    }

    /// Joins by the classic protocol as a cooperative member does, and syncs. As a leader, it
    /// keeps what it has.
    #[track_caller]
    fn join_classic(&mut self, client: &mut Client) {
        let named = |keys: &BTreeSet<Key>| {
            let partitions = keys.iter().map(|key| key.1).collect();
            consumer::encode_assignment(&[("t".to_owned(), partitions)].into())
        };
        let mut metadata = consumer::encode_subscription(&["t".to_owned()].into()).to_vec();
        metadata[1] = 1;
        metadata.put_slice(&named(&client.owned)[2..]);
        let request = JoinRequest {
            member_id: client.who.member_id.clone(),
            session_timeout_ms: SESSION.as_millis() as u32,
            rebalance_timeout_ms: REBALANCE.as_millis() as u32,
            protocol_type: consumer::PROTOCOL_TYPE.into(),
            protocols: vec![Protocol { name: "sticky".into(), metadata: Bytes::from(metadata) }],
            ..JoinRequest::default()
        };
        self.step(|group, setting| group.handle_join(setting, Caller(1), &request));
        self.wait(Duration::from_secs(1));
        let joined = self.joined.take().unwrap();
        assert_eq!((joined.objection, joined.protocol_name), (None, Some("sticky".into())));
        (client.who.member_id, client.who.generation) = (joined.member_id, joined.generation);
        let (member_id, assignment) = (client.who.member_id.clone(), named(&client.owned));
        let assignments = vec![v1::Assignment { member_id, assignment }];
        let sync = SyncRequest { member: Some(client.who.clone()), assignments, ..<_>::default() };
        self.step(|group, it| group.handle_sync(it.now, Caller(2), sync, it.room_bytes));
        let given = consumer::decode_assignment(&self.synced.take().unwrap().assignment).unwrap();
        client.assigned = given.into_values().flatten().map(|it| (T, it)).collect();
        client.owned.extend(&client.assigned);
    }

    fn classic_heartbeat(&mut self, client: &Client) -> Result<(), Ground> {
        let result = self.step(|group, setting| group.handle_heartbeat(setting, &client.who));
        result.map_err(|objection| objection.ground())
    }
}

/// Two members, of which the first has been told to give up partitions 2 and 3.
fn handing_over() -> (Story, Client, Client) {
    let (mut story, mut a, mut b) = (Story::new(4), client("a"), client("b"));
    story.beat(&mut a);
    assert_eq!((a.who.generation, a.partitions()), (2, vec![0, 1, 2, 3]));
    story.beat(&mut b);
    story.beat(&mut a);
    assert_eq!((a.who.generation, a.partitions(), b.who.generation), (2, vec![0, 1], 3));
    (story, a, b)
}

#[test]
fn a_partition_moves_only_once_it_is_given_up_even_under_a_new_coordinator() {
    let (mut story, mut a, mut b) = handing_over();
    story.fail_over();
    story.beat(&mut a);
    story.beat(&mut b);
    assert_eq!((b.partitions(), story.state()), (vec![], GroupState::CompletingRebalance));
    assert_eq!(story.commit(&a, 3), Ok(()));
    a.release();
    story.beat(&mut a);
    story.beat(&mut b);
    assert_eq!((b.partitions(), story.state()), (vec![2, 3], GroupState::Stable));
}

#[test]
fn an_old_epoch_commits_only_what_has_been_held_since() {
    let (mut story, mut a, mut b) = handing_over();
    a.release();
    story.beat(&mut a);
    story.beat(&mut b);
    assert_eq!(story.commit(&a.at(2), 0), Ok(()));
    assert_eq!(story.commit(&a.at(2), 3), Err(Ground::StaleMemberEpoch));
    assert_eq!(story.commit(&a.at(4), 0), Err(Ground::StaleMemberEpoch));
    story.send(&b.at(-1).beat()).unwrap();
    story.beat(&mut a);
    story.fail_over();
    assert_eq!((a.who.generation, story.commit(&a, 3)), (4, Ok(())));
    assert_eq!(story.commit(&a.at(2), 3), Err(Ground::StaleMemberEpoch), "b has had it between");
    assert_eq!(story.commit(&b, 3), Err(Ground::UnknownMember));
    assert_eq!(story.commit(&client("").at(-1), 3), Err(Ground::UnknownMember));
}

#[test]
fn a_lost_answer_is_forgiven_and_any_other_epoch_is_fenced() {
    let (mut story, mut a, _) = handing_over();
    let greedy = a.clone();
    a.release();
    story.send(&a.beat()).unwrap();
    assert_eq!(story.refusal(&greedy), Some(Ground::FencedMemberEpoch));
    assert_eq!(story.refusal(&a.at(4)), Some(Ground::FencedMemberEpoch));
    story.beat(&mut a);
    assert_eq!(a.who.generation, 3);
}

#[test]
fn a_member_that_is_silent_or_keeps_a_partition_is_dropped() {
    let (mut story, mut a, mut b) = handing_over();
    story.wait(REBALANCE / 2);
    story.beat(&mut a);
    story.wait(REBALANCE / 2);
    assert_eq!(story.refusal(&a), Some(Ground::UnknownMember));
    story.beat(&mut b);
    assert_eq!(b.partitions(), [0, 1, 2, 3]);
    story.wait(SESSION);
    assert_eq!((story.state(), story.group.wake_at()), (GroupState::Empty, None));
}

#[test]
fn a_static_member_returns_to_its_place_once_it_has_left_it() {
    let (mut story, mut old, mut new) = (Story::new(2), instance("old"), instance("new"));
    story.beat(&mut old);
    assert_eq!(story.refusal(&new), Some(Ground::UnreleasedInstance));
    story.send(&old.at(-2).beat()).unwrap();
    assert_eq!(story.commit(&old, 0), Err(Ground::StaleMemberEpoch));
    story.fail_over();
    story.beat(&mut new);
    assert_eq!((new.who.generation, new.partitions()), (2, vec![0, 1]));
    assert_eq!(story.refusal(&old), Some(Ground::FencedInstance));

    story.send(&new.at(-2).beat()).unwrap();
    let mut other = client("other");
    story.beat(&mut other);
    assert_eq!(other.partitions(), [1], "nobody waits for one that is away");
}

#[test]
fn topics_are_followed_but_a_catalog_that_is_behind_takes_nothing_away() {
    let (mut story, mut a) = (Story::new(1), client("a"));
    story.beat(&mut a);
    story.topics.set("t", T, 2);
    story.beat(&mut a);
    story.topics = Topics::default();
    story.fail_over();
    story.beat(&mut a);
    assert_eq!((a.who.generation, a.partitions()), (3, vec![0, 1]));
    story.topics.deleted.insert(T);
    story.topics.set("t", U, 1);
    story.beat(&mut a);
    a.release();
    story.beat(&mut a);
    assert_eq!(a.assigned, [(U, 0)].into());
}

#[test]
fn a_pattern_is_matched_again_whenever_the_catalog_changes() {
    let (mut story, mut a) = (Story::new(1), Client { topics: Vec::new(), ..client("a") });
    let mut beat = |story: &mut Story, found: &[&str], is_checked: bool| {
        let beat = Beat { pattern: Some(".".into()), ..a.beat() };
        let asked = story.send(&beat).unwrap().unmatched?;
        let (topics, version) = (found.iter().map(|&it| it.into()).collect(), asked.version);
        let matches = PatternMatches { topics, version: version.filter(|_| is_checked), ..asked };
        a.hear(story.send(&Beat { matches: Some(matches), ..beat }).unwrap());
        Some(a.assigned.len())
    };
    assert_eq!(beat(&mut story, &["t"], true), Some(1));
    assert_eq!(beat(&mut story, &["t"], true), None);
    story.topics.set("u", U, 2);
    assert_eq!(beat(&mut story, &["u"], false), Some(3), "an unchecked match only adds");
    assert_eq!(beat(&mut story, &["u"], true), Some(2));
}

#[test]
fn a_group_changes_protocol_one_member_at_a_time_and_back() {
    let (mut story, mut old, mut new) = (Story::new(2), client(""), client("new"));
    old.owned = [(T, 0), (T, 1)].into();
    story.join_classic(&mut old);
    story.beat(&mut new);
    story.fail_over();
    assert_eq!((new.partitions(), story.commit(&old, 1)), (vec![], Ok(())));
    assert_eq!(story.classic_heartbeat(&old), Err(Ground::RebalanceInProgress));
    story.join_classic(&mut old);
    story.beat(&mut new);
    assert_eq!((old.partitions(), new.partitions()), (vec![0], vec![]));
    old.release();
    story.join_classic(&mut old);
    story.beat(&mut new);
    assert_eq!((story.classic_heartbeat(&old), new.partitions()), (Ok(()), vec![1]));
    assert_eq!(story.commit(&old.at(1), 1), Err(Ground::IllegalGeneration));

    story.send(&new.at(-1).beat()).unwrap();
    assert_eq!(story.classic_heartbeat(&old), Err(Ground::RebalanceInProgress));
    story.join_classic(&mut old);
    assert_eq!((old.who.generation, old.partitions()), (3, vec![0, 1]));
    story.wait(SESSION);
    let mut last = client("");
    story.join_classic(&mut last);
    assert_eq!((last.who.generation, story.group.summary("g").coordinator_assigns), (5, false));
}

#[test]
fn a_refused_member_changes_nothing() {
    let (mut story, mut old) = (Story::new(100), client(""));
    story.join_classic(&mut old);
    let before = story.roster.clone();
    let joining = client("a").beat();
    let assignor = Some("best".to_owned());
    assert_eq!(story.send(&Beat { assignor, ..joining.clone() }), Err(Ground::UnsupportedAssignor));
    assert_eq!(story.send(&Beat { owned: None, ..joining.clone() }), Err(Ground::InvalidRequest));
    story.room_bytes = 1_000;
    assert_eq!(story.send(&joining), Err(Ground::CoordinatorFull));
    assert_eq!((&story.roster, story.group.summary("g").coordinator_assigns), (&before, false));
}

#[test]
fn no_partition_has_two_readers_and_in_the_end_each_has_one() {
    let subscriptions = [vec!["t"], vec!["u"], vec!["t", "u"]];
    for seed in 0..40 {
        let (mut story, mut rng, mut size) = (Story::new(7), StdRng::seed_from_u64(seed), 1);
        let mut roll = |sides: usize| rng.random_range(0..sides);
        story.topics.set("u", U, size);
        let mut clients = ["a", "b", "c", "d"].map(client);
        for _ in 0..150 {
            let client = &mut clients[roll(4)];
            match roll(12) {
                0 => story.fail_over(),
                1 => client.topics.clone_from(&subscriptions[roll(3)]),
                2 => {
                    size += 1;
                    story.topics.set("u", U, size);
                }
                3 => {
                    // Half of the time without a word, as after being fenced.
                    if roll(2) == 0 {
                        drop(story.send(&client.at(-1).beat()));
                    }
                    (client.who.generation, client.assigned) = (0, BTreeSet::new());
                    client.release();
                }
                4 | 5 => client.release(),
                6 => drop(story.send(&client.beat())),
                _ => match story.send(&client.beat()) {
                    Ok(answer) => client.hear(answer),
                    Err(ground) => {
                        assert_eq!(ground, Ground::FencedMemberEpoch, "seed {seed}");
                        (client.who.generation, client.assigned) = (0, BTreeSet::new());
                        client.release();
                    }
                },
            }
            let mut read = BTreeSet::new();
            assert!(clients.iter().flat_map(|it| &it.owned).all(|it| read.insert(it)), "{seed}");
        }
        for client in &mut clients {
            *client = Client {
                topics: subscriptions[2].clone(),
                who: client.at(0).who,
                ..<_>::default()
            };
        }
        for _ in 0..4 {
            for client in &mut clients {
                story.beat(client);
                client.release();
            }
        }
        let mut loads = clients.each_ref().map(|client| client.owned.len());
        loads.sort_unstable();
        assert_eq!(
            (loads.iter().sum::<usize>(), story.state()),
            (7 + size as usize, GroupState::Stable)
        );
        assert!(loads[3] - loads[0] <= 1, "seed {seed}: {loads:?}");
    }
}

fn assign(assignor: Assignor, members: &[(&[TopicId], &BTreeSet<Key>)]) -> Vec<BTreeSet<Key>> {
    let seats = members.iter().map(|&(topics, previous)| Seat {
        name: "",
        topics: topics.iter().map(|&topic| (topic, 5)).collect(),
        previous,
    });
    assignor.assign(&seats.collect::<Vec<_>>())
}

#[test]
fn range_shares_topics_of_one_size_alike() {
    let none = BTreeSet::new();
    let targets = assign(Assignor::Range, &[(&[T, U], &none), (&[T, U], &none)]);
    assert_eq!(targets[1], [(T, 3), (T, 4), (U, 3), (U, 4)].into());
    assert_eq!(Assignor::elect(["range", "uniform"].into_iter()), Assignor::Uniform);
    assert_eq!(Assignor::elect(["range"].into_iter()), Assignor::Range);
}

#[test]
fn uniform_moves_only_what_balance_needs() {
    let none = BTreeSet::new();
    let [all_t, all_u] = [T, U].map(|topic| (0..5).map(|it| (topic, it)).collect::<BTreeSet<_>>());
    let both: &[TopicId] = &[T, U];
    let three = assign(Assignor::Uniform, &[(both, &all_t), (both, &all_u), (both, &none)]);
    assert!(three[0].is_subset(&all_t) && three[1].is_subset(&all_u) && three[2].len() == 3);
    let again: Vec<_> = three.iter().map(|target| (both, target)).collect();
    assert_eq!(assign(Assignor::Uniform, &again), three);
    let everything = &all_t | &all_u;
    assert_eq!(assign(Assignor::Uniform, &[(both, &everything), (&[U], &none)]), [all_t, all_u]);
}
