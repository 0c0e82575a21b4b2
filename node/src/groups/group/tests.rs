//! Stories of one group, on a clock that the test moves.

use asof_proto::v1::{Assignment, JoinRequest, JoinResponse, Leaver, Protocol};

use super::{join::GATHER_DELAY, *};
use crate::{
    groups::{
        ledger::Ledger,
        limits::{MAX_GROUP_BYTES, MAX_MEMBERS},
    },
    wire::group_change::Kind as Change,
};

const SESSION: Duration = Duration::from_secs(10);
const REBALANCE: Duration = Duration::from_secs(30);
const SECOND: Duration = Duration::from_secs(1);

/// A group, its stored copy, and the answers that have not been looked at.
struct Story {
    now: Instant,
    group: Group,
    ledger: Ledger,
    calls: u64,
    room_bytes: usize,
    joined: BTreeMap<Caller, JoinResponse>,
    synced: BTreeMap<Caller, SyncResponse>,
}

/// A first Join by the client `name`.
fn newcomer(name: &str) -> JoinRequest {
    JoinRequest {
        client_id: name.into(),
        session_timeout_ms: SESSION.as_millis() as u32,
        rebalance_timeout_ms: REBALANCE.as_millis() as u32,
        protocol_type: consumer::PROTOCOL_TYPE.into(),
        protocols: offering(&["range"], "t"),
        ..JoinRequest::default()
    }
}

fn offering(names: &[&str], topic: &str) -> Vec<Protocol> {
    let metadata = consumer::encode_subscription(&[topic.to_owned()].into());
    names.iter().map(|&name| Protocol { name: name.into(), metadata: metadata.clone() }).collect()
}

fn instance(name: &str) -> JoinRequest {
    JoinRequest { instance_id: Some(name.into()), ..newcomer(name) }
}

fn again(who: &Membership) -> JoinRequest {
    let (member_id, instance_id) = (who.member_id.clone(), who.instance_id.clone());
    JoinRequest { member_id, instance_id, ..newcomer("") }
}

fn ground(objection: Option<Objection>) -> Option<Ground> {
    objection.map(|objection| objection.ground())
}

impl Story {
    fn new() -> Self {
        Self {
            now: Instant::now(),
            group: Group::default(),
            ledger: Ledger::default(),
            calls: 0,
            room_bytes: usize::MAX,
            joined: BTreeMap::new(),
            synced: BTreeMap::new(),
        }
    }

    /// A stable group, led by the first. Each member's assignment is its member id.
    fn stable<const N: usize>(requests: [JoinRequest; N]) -> (Self, [Membership; N]) {
        let mut story = Self::new();
        let callers = requests.map(|request| story.join(request));
        story.pass(GATHER_DELAY);
        let members = callers.map(|caller| story.member(caller));
        story.settle(&members);
        (story, members)
    }

    /// The first assigns to all, and all get their assignments.
    fn settle(&mut self, members: &[Membership]) {
        for who in members {
            let caller = self.sync(who, members);
            assert_eq!(self.synced.remove(&caller).unwrap().assignment, who.member_id);
        }
    }

    fn stored(&self) -> Roster {
        self.ledger.groups.get("g").map(|stored| stored.roster.clone()).unwrap_or_default()
    }

    /// Carries out the effects, and checks that nothing is told before it is recorded.
    fn carry_out(&mut self) {
        for effect in self.group.take_effects() {
            match effect {
                Effect::Record(roster) => self.ledger.apply("g", Change::Roster(roster)),
                Effect::RecordDeparture(id) => self.ledger.apply("g", Change::Departed(id)),
                Effect::RecordConsumers(_) => panic!("a classic group has no such members"),
                Effect::Joined(caller, response) => {
                    let stored = self.stored();
                    if response.objection.is_none() {
                        assert_eq!(stored.generation, response.generation);
                        assert!(stored.members.iter().any(|it| it.id == response.member_id));
                    }
                    assert_eq!(self.joined.insert(caller, response), None);
                }
                Effect::Synced(caller, response) => {
                    if response.objection.is_none() {
                        assert_eq!(self.stored().state(), GroupState::Stable);
                    }
                    assert_eq!(self.synced.insert(caller, response), None);
                }
            }
        }
    }

    fn join(&mut self, request: JoinRequest) -> Caller {
        self.calls += 1;
        let caller = Caller(self.calls);
        self.group.handle_join(self.now, caller, &request, self.calls.into(), self.room_bytes);
        self.carry_out();
        caller
    }

    /// A Join that is answered at once.
    fn join_now(&mut self, request: JoinRequest) -> JoinResponse {
        let caller = self.join(request);
        self.joined.remove(&caller).expect("the join is held")
    }

    /// Who a Join's caller has become.
    fn member(&self, caller: Caller) -> Membership {
        let response = self.joined.get(&caller).expect("the join is held");
        assert_eq!(response.objection, None);
        let member_id = response.member_id.clone();
        let instance_id = self.group.members[&member_id].record.instance_id.clone();
        Membership { member_id, instance_id, generation: response.generation }
    }

    fn sync(&mut self, who: &Membership, assigned: &[Membership]) -> Caller {
        self.calls += 1;
        let assignment = |to: &Membership| Assignment {
            member_id: to.member_id.clone(),
            assignment: to.member_id.clone().into(),
        };
        let assignments = assigned.iter().map(assignment).collect();
        let request = SyncRequest { member: Some(who.clone()), assignments, ..<_>::default() };
        self.group.handle_sync(self.now, Caller(self.calls), request, self.room_bytes);
        self.carry_out();
        Caller(self.calls)
    }

    fn beat(&mut self, who: &Membership) -> Option<Ground> {
        ground(self.group.handle_heartbeat(self.now, who).err())
    }

    fn commit(&mut self, who: &Membership) -> Option<Ground> {
        ground(self.group.handle_commit(self.now, who).err())
    }

    fn leave(&mut self, member_id: &str, instance: Option<&str>) -> Option<Ground> {
        let (member_id, instance_id) = (member_id.into(), instance.map(Into::into));
        let mut leavers = [Leaver { member_id, instance_id, objection: None }];
        self.group.handle_leave(self.now, &mut leavers);
        self.carry_out();
        ground(leavers[0].objection.take())
    }

    fn pass(&mut self, time: Duration) {
        let until = self.now + time;
        while let Some(at) = self.group.wake_at().filter(|&at| at <= until) {
            self.now = self.now.max(at);
            self.group.handle_timeout(self.now);
            self.carry_out();
            assert!(self.group.wake_at().is_none_or(|next| next > self.now), "a timer is stuck");
        }
        self.now = until;
    }

    /// Lets time pass while `who` sends a heartbeat each second.
    fn pass_beating(&mut self, time: Duration, who: &Membership) {
        for _ in 0..time.as_secs() {
            self.beat(who);
            self.pass(SECOND);
        }
    }

    fn fail_over(&mut self) {
        self.group = Group::restore(self.now, self.stored());
    }
}

#[test]
fn members_that_start_together_share_one_rebalance() {
    let mut story = Story::new();
    let a = story.join(newcomer("a"));
    story.pass(GATHER_DELAY * 2 / 3);
    let b = story.join(newcomer("b"));
    story.pass(GATHER_DELAY * 2 / 3);
    assert!(story.joined.is_empty());
    story.pass(GATHER_DELAY / 3);
    assert_eq!([a, b].map(|caller| story.joined[&caller].members.len()), [2, 0]);

    let members = [a, b].map(|caller| story.member(caller));
    assert_eq!(members.each_ref().map(|who| who.generation), [1, 1]);
    let follower = story.sync(&members[1], &[]);
    assert!(story.synced.is_empty());
    story.sync(&members[0], &members);
    assert_eq!(story.synced[&follower].assignment, members[1].member_id);
}

#[test]
fn a_member_may_commit_until_the_next_generation_is_formed() {
    let (mut story, [a]) = Story::stable([newcomer("a")]);
    let b = story.join(newcomer("b"));
    assert_eq!(story.beat(&a), Some(Ground::RebalanceInProgress));
    assert_eq!(story.commit(&a), None);

    let a2 = story.join(again(&a));
    let members = [a2, b].map(|caller| story.member(caller));
    assert_eq!(story.commit(&a), Some(Ground::IllegalGeneration));
    assert_eq!(story.commit(&members[0]), Some(Ground::RebalanceInProgress));
    story.settle(&members);
    assert_eq!(story.commit(&members[0]), None);
    assert_eq!(story.beat(&a), Some(Ground::IllegalGeneration));
}

#[test]
fn an_outsider_commits_only_while_the_group_is_empty() {
    let outsider = Membership { generation: -1, ..Membership::default() };
    let (mut story, [a]) = Story::stable([newcomer("a")]);
    assert_eq!(story.commit(&outsider), Some(Ground::UnknownMember));
    assert_eq!(story.leave(&a.member_id, None), None);
    assert_eq!(story.commit(&outsider), None);
    assert_eq!(story.commit(&a), Some(Ground::UnknownMember));
    assert_eq!(story.leave(&a.member_id, None), Some(Ground::UnknownMember));
    assert_eq!((story.stored().state(), story.group.wake_at()), (GroupState::Empty, None));
}

#[test]
fn a_silent_member_is_dropped_when_its_session_ends() {
    let (mut story, [a, b]) = Story::stable([newcomer("a"), newcomer("b")]);
    story.pass_beating(SESSION - SECOND, &b);
    assert_eq!(story.beat(&b), None);
    story.pass(SECOND);
    assert_eq!(story.beat(&b), Some(Ground::RebalanceInProgress));
    assert_eq!(story.commit(&a), Some(Ground::UnknownMember));
    assert_eq!(story.join_now(again(&b)).leader, b.member_id);
}

#[test]
fn a_rebalance_goes_on_without_a_member_that_only_sends_heartbeats() {
    let (mut story, [a]) = Story::stable([newcomer("a")]);
    let b = story.join(newcomer("b"));
    // Far longer than b's session, which does not run while b waits.
    story.pass_beating(REBALANCE - SECOND, &a);
    assert!(!story.joined.contains_key(&b));
    story.pass(SECOND);
    assert_eq!(story.joined[&b].members.len(), 1);
    assert_eq!(story.beat(&a), Some(Ground::UnknownMember));
}

#[test]
fn an_id_that_is_never_used_holds_nobody_up_for_long() {
    let (mut story, _) = Story::stable([newcomer("a")]);
    story.pass(SESSION / 2);
    let ghost = story.join_now(JoinRequest { require_member_id: true, ..newcomer("ghost") });
    assert_eq!(ground(ghost.objection), Some(Ground::MemberIdRequired));
    story.pass(SESSION);
    assert_eq!((story.group.state(), story.group.wake_at()), (GroupState::Empty, None));
    let late = story.join_now(JoinRequest { member_id: ghost.member_id, ..newcomer("ghost") });
    assert_eq!(ground(late.objection), Some(Ground::UnknownMember));

    let member_id =
        story.join_now(JoinRequest { require_member_id: true, ..newcomer("b") }).member_id;
    let b = story.join(JoinRequest { member_id, ..newcomer("b") });
    story.pass(GATHER_DELAY);
    story.settle(&[story.member(b)]);
}

#[test]
fn a_leader_that_never_syncs_is_replaced() {
    let mut story = Story::new();
    let callers = [newcomer("a"), newcomer("b")].map(|request| story.join(request));
    story.pass(GATHER_DELAY);
    let [a, b] = callers.map(|caller| story.member(caller));
    let waiting = story.sync(&b, &[]);
    story.pass_beating(REBALANCE, &a);
    let answer = story.synced.remove(&waiting).unwrap();
    assert_eq!(ground(answer.objection), Some(Ground::RebalanceInProgress));
    assert_eq!(story.beat(&a), Some(Ground::UnknownMember));
    let b = story.join(again(&b));
    story.settle(&[story.member(b)]);
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_fences_its_old_self() {
    let (mut story, [a, old]) = Story::stable([instance("a"), instance("b")]);
    let restarted = story.join(instance("b"));
    let new = story.member(restarted);
    story.fail_over();
    assert_eq!(new.generation, old.generation);
    assert_eq!(
        [&a, &new, &old].map(|who| story.beat(who)),
        [None, None, Some(Ground::FencedInstance)]
    );
    assert_eq!([&new, &old].map(|who| story.commit(who)), [None, Some(Ground::FencedInstance)]);
    assert_eq!(ground(story.join_now(again(&old)).objection), Some(Ground::FencedInstance));
    let synced = story.sync(&new, &[]);
    assert_eq!(story.synced[&synced].assignment, old.member_id);

    assert_eq!(story.leave(&old.member_id, Some("b")), Some(Ground::FencedInstance));
    assert_eq!(story.leave("", Some("b")), None);
    assert_eq!(story.beat(&a), Some(Ground::RebalanceInProgress));
}

#[test]
fn a_static_leader_that_restarts_is_not_asked_to_assign() {
    let (mut story, [old]) = Story::stable([instance("a")]);
    let classic = story.join_now(instance("a"));
    assert_eq!((classic.leader, classic.members.len()), (old.member_id, 0));
    let modern = story.join_now(JoinRequest { can_skip_assignment: true, ..instance("a") });
    assert_eq!((&modern.leader, modern.skip_assignment), (&modern.member_id, true));
    let elsewhere = JoinRequest { protocols: offering(&["range"], "u"), ..instance("a") };
    assert_eq!((modern.generation, story.join_now(elsewhere).generation), (1, 2));
}

#[test]
fn a_static_member_keeps_its_place_through_a_rebalance_that_it_misses() {
    let patient = JoinRequest { session_timeout_ms: 100_000, ..instance("a") };
    let (mut story, [a]) = Story::stable([patient]);
    let b = story.join(newcomer("b"));
    story.pass(REBALANCE);
    let b = story.joined.remove(&b).unwrap();
    assert_eq!((b.members.len(), b.leader), (2, b.member_id));
    assert_eq!(story.beat(&a), Some(Ground::IllegalGeneration));
}

#[test]
fn the_protocol_is_the_favourite_of_those_that_all_speak() {
    let speaking = |name, offer| JoinRequest { protocols: offering(offer, "t"), ..newcomer(name) };
    let (mut story, _) = Story::stable([
        speaking("a", &["sticky", "range", "roundrobin"]),
        speaking("b", &["sticky", "roundrobin", "range"]),
        speaking("c", &["roundrobin", "range"]),
    ]);
    assert_eq!(story.stored().protocol_name, "roundrobin");
    let other_type = JoinRequest { protocol_type: "connect".into(), ..newcomer("d") };
    for stranger in [speaking("d", &["sticky"]), speaking("d", &[]), other_type] {
        assert_eq!(ground(story.join_now(stranger).objection), Some(Ground::InconsistentProtocol));
    }
    assert_eq!(story.group.state(), GroupState::Stable);
}

#[test]
fn a_cooperative_member_starts_a_second_round_and_a_repeat_starts_none() {
    let (mut story, [a, b]) = Story::stable([newcomer("a"), newcomer("b")]);
    assert_eq!(story.join_now(again(&b)).generation, 1);
    assert_eq!(story.beat(&a), None);

    // Having given partitions up, it says so in its subscription.
    let mut lighter = again(&b);
    lighter.protocols[0].metadata =
        [&lighter.protocols[0].metadata[..], b"owns less"].concat().into();
    story.join(lighter.clone());
    assert_eq!(story.beat(&a), Some(Ground::RebalanceInProgress));
    let led = story.join_now(again(&a));
    assert_eq!((led.generation, &led.members[1].metadata), (2, &lighter.protocols[0].metadata));
}

#[test]
fn a_new_coordinator_carries_on_from_every_phase() {
    let (mut story, [a, b]) = Story::stable([newcomer("a"), newcomer("b")]);
    story.pass(SESSION - SECOND);
    story.fail_over();
    story.pass(SESSION - SECOND);
    assert_eq!([&a, &b].map(|who| story.beat(who)), [None, None]);

    story.leave(&b.member_id, None);
    story.fail_over();
    let expected = [Some(Ground::RebalanceInProgress), Some(Ground::UnknownMember)];
    assert_eq!([&a, &b].map(|who| story.beat(who)), expected);

    let a = story.join(again(&a));
    let a = story.member(a);
    story.fail_over();
    story.settle(std::slice::from_ref(&a));
    assert_eq!((a.generation, story.join_now(again(&a)).generation), (2, 3));
    story.fail_over();
    let c = story.join(newcomer("c"));
    story.pass(SESSION);
    assert_eq!(story.member(c).generation, 4);
}

#[test]
fn every_bound_is_a_clear_refusal_that_leaves_the_group_alone() {
    let (mut story, [a]) = Story::stable([newcomer("a")]);
    let mut heavy = newcomer("b");
    heavy.protocols[0].metadata = vec![0; MAX_GROUP_BYTES].into();
    for (request, expected) in [
        (JoinRequest { session_timeout_ms: 999, ..newcomer("b") }, Ground::InvalidSessionTimeout),
        (newcomer(&"b".repeat(1025)), Ground::InvalidRequest),
        (heavy, Ground::InvalidRequest),
    ] {
        assert_eq!(ground(story.join_now(request).objection), Some(expected));
    }
    let asking = JoinRequest { require_member_id: true, ..newcomer("b") };
    story.room_bytes = 0;
    assert_eq!(ground(story.join_now(asking.clone()).objection), Some(Ground::CoordinatorFull));
    story.room_bytes = usize::MAX;
    (1..MAX_MEMBERS).for_each(|_| drop(story.join_now(asking.clone())));
    assert_eq!(ground(story.join_now(asking).objection), Some(Ground::GroupFull));
    assert_eq!(story.beat(&a), None);
}
