//! Random workloads against a model, with a crash at every write and sync.

use rand::RngExt;

use super::model::{Model, Workload};
use super::*;

/// Recovers from one crash, sometimes crashing again at every step of that recovery.
fn check_crash(disk: &SimDisk, workload: &mut Workload, acknowledged: usize) {
    if workload.random.random_bool(0.8) {
        disk.power_cut();
    }
    if workload.random.random_bool(0.02) {
        for again in crash_points_of_open(disk, workload.random.random()) {
            again.power_cut();
            workload.check_recovered(&Node::open(&again).store, acknowledged);
        }
    }
    let found = workload.check_recovered(&Node::open(disk).store, acknowledged);
    if workload.random.random_bool(0.2) {
        disk.power_cut_keeping(0.0);
        assert_eq!(Model::of(&Node::open(disk).store), found, "recovery left something unsynced");
    }
}

fn crash_points_of_open(disk: &SimDisk, seed: u64) -> Vec<SimDisk> {
    let disk = disk.fork(seed);
    disk.crash_points(|| drop(Node::open(&disk)))
}

/// Submits a few changes, and lets the worker do some of its work.
fn advance(
    node: &mut Node,
    workload: &mut Workload,
    mut crashed: impl FnMut(&SimDisk, &mut Workload, usize),
) {
    for _ in 0..workload.random.random_range(1..4) {
        workload.submit(&node.store);
    }
    for _ in 0..workload.random.random_range(0..5) {
        let acknowledged = workload.acknowledged();
        for point in node.disk.crash_points(|| _ = node.worker.step()) {
            crashed(&point, workload, acknowledged);
        }
    }
}

#[test]
fn a_crash_at_any_write_or_sync_keeps_all_that_was_acknowledged() {
    let (mut points, mut laps) = (0, 0);
    for seed in seeds(4) {
        println!("seed {seed}");
        let mut workload = Workload::new(seed);
        let mut node = Node::open(&SimDisk::new(seed));
        for _ in 0..2 {
            for _ in 0..25 {
                advance(&mut node, &mut workload, |disk, workload, acknowledged| {
                    points += 1;
                    check_crash(disk, workload, acknowledged);
                });
            }
            let journal = node.store.shared.ledger.lock().journal.head;
            laps += journal / options().journal_file_bytes;
            node.disk.power_cut();
            node = Node::open(&node.disk);
            workload.restart(workload.check_recovered(&node.store, workload.acknowledged()));
        }
    }
    assert!(points > 500 && laps > 0, "only {points} crash points and {laps} laps");
}

#[test]
fn a_crash_while_closing_or_starting_for_the_first_time_is_harmless() {
    for seed in seeds(4) {
        let (disk, mut workload) = (SimDisk::new(seed), Workload::new(seed));
        for point in crash_points_of_open(&disk, seed) {
            check_crash(&point, &mut workload, 0);
        }
        let mut node = Node::open(&disk);
        (0..20).for_each(|_| workload.submit(&node.store));
        node.run();
        let acknowledged = workload.acknowledged();
        for point in disk.crash_points(|| drop(node.close())) {
            check_crash(&point, &mut workload, acknowledged);
        }
    }
}

#[test]
fn a_long_life_with_restarts_answers_like_the_model() {
    for seed in seeds(12) {
        println!("seed {seed}");
        let mut workload = Workload::new(seed);
        let mut node = Node::open(&SimDisk::new(seed));
        for _ in 0..150 {
            advance(&mut node, &mut workload, |_, _, _| {});
            for (id, log) in workload.now().logs.clone() {
                log.check_queries(&node.log(id), &mut workload.random);
            }
            let disk = match workload.random.random_range(0..40) {
                0 => node.close(),
                1 => node.kill(),
                2 => {
                    node.disk.crash_after(workload.random.random_range(0..20));
                    node.worker.idle();
                    node.disk.power_cut();
                    node.kill()
                }
                _ => continue,
            };
            node = Node::open(&disk);
            workload.restart(workload.check_recovered(&node.store, workload.acknowledged()));
        }
        node.worker.idle();
        assert_eq!(Model::of(&node.store), *workload.now());
        node.store.groups().iter().for_each(|id| scrub_all(&node.log(*id)).unwrap());
    }
}

#[test]
#[should_panic(expected = "promised")]
fn the_check_notices_a_disk_that_lies_about_syncs() {
    let (mut node, mut workload) = (Node::new(), Workload::new(0));
    node.disk.set_sync_lies(true);
    (0..10).for_each(|_| workload.submit(&node.store));
    node.run();
    node.disk.power_cut_keeping(0.0);
    workload.check_recovered(&Node::open(&node.disk).store, workload.acknowledged());
}

#[test]
fn one_seed_gives_one_disk() {
    let run = || {
        let (mut node, mut workload) = (Node::new(), Workload::new(9));
        (0..60).for_each(|_| advance(&mut node, &mut workload, |_, _, _| {}));
        node.disk.power_cut();
        let contents = |(path, _): (String, u64)| (node.disk.contents(&path).unwrap(), path);
        node.disk.files().into_iter().map(contents).collect::<Vec<_>>()
    };
    assert!(run() == run());
}
