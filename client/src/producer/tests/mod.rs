//! The machine against a model cluster, on simulated time.

mod world;

use std::time::Duration;

use asof_proto::{Offset, limits::PRODUCER_WINDOW};
use rand::{RngExt, SeedableRng, rngs::StdRng};

use crate::{Outcome, Reason, Settlement};
use world::{Health, TIMEOUT, World};

const MOMENT: Duration = Duration::from_millis(100);

fn committed(offset: u64) -> Outcome {
    Outcome::Committed { partition: 0, offset: Offset(offset) }
}

fn reason(outcome: Outcome) -> Option<Reason> {
    match outcome {
        Outcome::Refused(refusal) => Some(refusal.reason),
        _ => None,
    }
}

/// A world whose producer has committed batch 0 through node 0, the leader.
fn warm(fail_stop: bool) -> World {
    let mut world = World::new(0, fail_stop);
    let first = world.send(0);
    assert_eq!(world.outcome(first), committed(0));
    world
}

#[test]
fn batches_are_pipelined_up_to_the_window() {
    let mut world = warm(false);
    world.health[0] = Health::Paused;
    let batches: Vec<_> = (0..20).map(|_| world.send(0)).collect();
    world.run(MOMENT);
    assert_eq!(world.attempts[0], 1 + PRODUCER_WINDOW);
    world.health[0] = Health::Up;
    for (batch, offset) in batches.into_iter().zip(1..) {
        assert_eq!(world.outcome(batch), committed(offset));
    }
    assert_eq!(world.attempts, [21, 0, 0]);
}

#[test]
fn a_commit_whose_answer_is_lost_is_written_once() {
    let mut world = warm(false);
    world.lose_answers = true;
    let (second, third) = (world.send(0), world.send(0));
    world.run(MOMENT);
    assert_eq!(world.log(0), [0, 1, 2]);
    world.kill(0);
    (world.leader, world.lose_answers) = (Some(1), false);
    assert_eq!([world.outcome(second), world.outcome(third)], [committed(1), committed(2)]);
    assert_eq!(world.log(0), [0, 1, 2]);
}

#[test]
fn a_paused_leader_is_left_well_within_the_timeout() {
    let mut world = warm(false);
    (world.health[0], world.leader) = (Health::Paused, Some(2));
    let batch = world.send(0);
    assert_eq!(world.outcome(batch), committed(1));
    assert!(world.elapsed() < Duration::from_secs(2));
}

#[test]
fn without_a_quorum_a_live_node_refuses_whatever_the_others_do() {
    for others in [Health::Dead, Health::Paused] {
        for hold in [Duration::ZERO, TIMEOUT] {
            let mut world = World::new(0, false);
            // The producer has a stream to every node before they fail.
            for leader in [1, 2, 0] {
                world.leader = Some(leader);
                for _ in 0..2 {
                    let batch = world.send(0);
                    world.outcome(batch);
                }
            }
            assert!(world.attempts.iter().all(|&attempts| attempts > 0));
            if others == Health::Dead {
                world.kill(1);
                world.kill(2);
            }
            (world.health, world.leader, world.hold) = ([Health::Up, others, others], None, hold);
            let batches: Vec<_> = (0..12).map(|_| world.send(0)).collect();
            for batch in batches {
                assert_eq!(reason(world.outcome(batch)), Some(Reason::Frozen), "{others:?}");
            }
            (world.health, world.leader) = ([Health::Up; 3], Some(0));
            let after = world.send(0);
            assert_eq!(world.outcome(after), committed(6));
        }
    }
}

#[test]
fn with_no_node_alive_nothing_is_in_doubt() {
    let mut world = World::new(0, false);
    world.health = [Health::Paused, Health::Dead, Health::Paused];
    let batch = world.send(0);
    assert_eq!(reason(world.outcome(batch)), Some(Reason::Unreachable));
}

#[test]
fn a_refused_retry_leaves_the_doubt_and_later_batches_wait_for_the_seal() {
    let mut world = warm(false);
    (world.health[0], world.leader) = (Health::Paused, None);
    let doubtful = world.send(0);
    let Outcome::Unknown(token) = world.outcome(doubtful) else { panic!("it must be unknown") };
    assert!(world.attempts[1] > 0);

    let blocked = world.send(0);
    assert_eq!(reason(world.outcome(blocked)), Some(Reason::Frozen));
    world.leader = Some(1);
    let later = world.send(0);
    assert_eq!(world.outcome(later), committed(1));

    // The paused node wakes and forwards what it held, too late to get in behind.
    world.health[0] = Health::Up;
    world.run(MOMENT);
    assert_eq!(world.log(0), [0, later]);
    assert_eq!(world.settle(&token), Settlement::Sealed);
}

#[test]
fn an_unknown_batch_that_did_commit_settles_to_its_offset() {
    let mut world = warm(false);
    world.lose_answers = true;
    let batch = world.send(0);
    let Outcome::Unknown(token) = world.outcome(batch) else { panic!("it must be unknown") };
    assert_eq!(world.settle(&token), Settlement::Committed(Offset(1)));
}

#[test]
fn a_forgotten_producer_starts_again_unless_it_is_in_doubt() {
    let mut world = warm(false);
    world.forget(0);
    let (second, third) = (world.send(0), world.send(0));
    assert_eq!([world.outcome(second), world.outcome(third)], [committed(1), committed(2)]);

    world.lose_answers = true;
    let doubtful = world.send(0);
    world.run(MOMENT);
    world.forget(0);
    world.kill(0);
    (world.leader, world.lose_answers) = (Some(1), false);
    let Outcome::Unknown(token) = world.outcome(doubtful) else { panic!("it must be unknown") };
    assert_eq!((world.settle(&token), world.log(0)), (Settlement::TooLate, vec![0, 1, 2, 3]));
}

#[test]
fn a_lasting_refusal_is_not_retried_and_fails_all_behind_it() {
    let mut world = warm(false);
    world.disk_full = true;
    let batches: Vec<_> = (0..12).map(|_| world.send(0)).collect();
    for batch in batches {
        assert_eq!(reason(world.outcome(batch)), Some(Reason::DiskFull));
    }
    assert_eq!(world.attempts, [1 + PRODUCER_WINDOW, 0, 0]);
    world.disk_full = false;
    let batch = world.send(0);
    assert_eq!(world.outcome(batch), committed(1));
}

#[test]
fn a_fail_stop_producer_stops_in_every_partition() {
    let mut world = warm(true);
    world.disk_full = true;
    let refused = world.send(0);
    assert_eq!(reason(world.outcome(refused)), Some(Reason::DiskFull));
    world.disk_full = false;
    let other = world.send(1);
    assert_eq!(reason(world.outcome(other)), Some(Reason::Stopped));
    assert_eq!(world.attempts, [2, 0, 0]);
}

#[test]
fn under_random_faults_every_outcome_is_true() {
    let mut seen = [0; 4];
    for seed in 0..120 {
        let mut rng = StdRng::seed_from_u64(seed);
        let fail_stop = seed % 4 == 0;
        let mut world = World::new(seed, fail_stop);
        world.chaos = true;
        let mut sent = Vec::new();
        for _ in 0..40 {
            let node = rng.random_range(0..3);
            match rng.random_range(0..16) {
                0 => world.kill(node),
                1 => world.health[node] = Health::Paused,
                2..=4 => world.health[node] = Health::Up,
                5 => world.leader = None,
                6 | 7 => world.leader = Some(node),
                8 => world.hold = [Duration::ZERO, TIMEOUT / 5, TIMEOUT][node],
                9 => world.disk_full = rng.random_ratio(1, 4),
                10 if seed % 3 == 0 => world.forget(node % 2),
                _ => {
                    let partition = rng.random_range(0..2);
                    sent.extend(
                        (0..rng.random_range(1..12)).map(|_| (partition, world.send(partition))),
                    );
                }
            }
            world.run(Duration::from_millis([2, 20, 200, 1500][rng.random_range(0..4)]));
        }
        let outcomes: Vec<_> = sent.iter().map(|&(_, batch)| world.outcome(batch)).collect();
        world.heal();
        world.run(TIMEOUT);
        if !fail_stop {
            let last = world.send(0);
            assert!(matches!(world.outcome(last), Outcome::Committed { .. }), "seed {seed}");
        }

        let mut has_hole = [false; 2];
        for ((partition, batch), outcome) in sent.into_iter().zip(outcomes) {
            let log = world.log(partition);
            assert!(log.is_sorted_by(|a, b| a < b), "seed {seed}: {log:?}");
            let truth = log.iter().position(|&it| it == batch).map(|at| Offset(at as u64));
            let (kind, claim) = match outcome {
                Outcome::Committed { offset, .. } => (0, Some(offset)),
                Outcome::Refused(_) => (1, None),
                Outcome::Unknown(token) => match world.settle(&token) {
                    Settlement::Committed(offset) => (2, Some(offset)),
                    Settlement::Sealed => (3, None),
                    Settlement::TooLate => continue,
                },
            };
            seen[kind] += 1;
            assert_eq!(claim, truth, "seed {seed}, batch {batch}");
            assert!(!(fail_stop && has_hole[partition as usize] && truth.is_some()), "seed {seed}");
            has_hole[partition as usize] |= truth.is_none();
        }
    }
    assert!(seen.iter().all(|&count| count >= 10), "too few of some outcome: {seen:?}");
}
