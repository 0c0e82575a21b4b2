//! The real disk, with real threads.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use super::*;

fn start(dir: &Path) -> (Store, WorkerThreads) {
    let (store, worker) = Store::open(Arc::new(RealDisk::open(dir).unwrap()), options()).unwrap();
    (store, worker.spawn().unwrap())
}

fn wait(submit: impl FnOnce(Done)) {
    let (done, result) = watch();
    submit(done);
    result.recv().unwrap().unwrap();
}

/// The one entry that has this id.
fn sized(term: u64, index: u64) -> Entry {
    entry(term, index, [30, 700, 3000, LARGE, 0, 30_000][(term + index * index) as usize % 6])
}

/// Appends, truncates and purges; returns the entries that are left.
fn churn(log: &GroupLog) -> Vec<Entry> {
    let (mut held, mut next) = (Vec::new(), 0);
    for term in 1..=30 {
        let entries: Vec<_> = (next..next + 8).map(|index| sized(term, index)).collect();
        held.extend(entries[..6].iter().cloned());
        wait(|done| log.append(entries, done));
        next += 6;
        log.truncate_from(LogIndex(next), ignore());
        if term.is_multiple_of(4) {
            log.purge_through(held.drain(..15).next_back().unwrap().id, ignore());
        }
    }
    held
}

fn read_until(log: &GroupLog, store: &Store, finished: &AtomicBool) {
    while !finished.load(SeqCst) {
        let entries = read_all(log);
        assert!(entries.iter().all(|entry| *entry == sized(entry.id.term.0, entry.id.index.0)));
        let follows = |pair: &[Entry]| {
            pair[0].id.index.next() == pair[1].id.index && pair[0].id.term <= pair[1].id.term
        };
        assert!(entries.windows(2).all(follows));
        log.find_time(500).and_then(|_| log.find_offset(Offset(900))).unwrap();
        scrub_all(log).unwrap();
        assert_eq!(log.repair(&entries[..entries.len().min(3)]).unwrap(), 0);
        store.scrub_shared().unwrap();
    }
}

#[test]
fn readers_that_race_with_writers_see_no_damage() {
    let dir = tempfile::tempdir().unwrap();
    let (store, threads) = start(dir.path());
    let logs = [A, B].map(|id| store.create(id, None, ignore()));
    let finished = AtomicBool::new(false);
    let held = std::thread::scope(|scope| {
        for log in &logs {
            scope.spawn(|| read_until(log, &store, &finished));
        }
        let writers = logs.each_ref().map(|log| scope.spawn(|| churn(log)));
        let held = writers.map(|writer| writer.join());
        finished.store(true, SeqCst);
        held.map(Result::unwrap)
    });
    assert!(logs.iter().all(|log| log.damaged().is_none()));
    threads.stop().unwrap();
    drop((store, logs));

    let (store, _threads) = start(dir.path());
    assert_eq!([A, B].map(|id| read_all(&store.group(id).unwrap())), held);
}

#[test]
fn a_directory_is_locked_while_in_use_and_can_be_inspected_afterwards() {
    let parent = tempfile::tempdir().unwrap();
    let dir = parent.path().join("new/data");
    let (store, threads) = start(&dir);
    store.set_node_state("me".into(), ignore());
    let log = store.create(A, Some(entry(1, 0, 10)), ignore());
    log.save_vote(vote(4), ignore());
    log.append(vec![entry(1, 1, 100), entry(4, 2, LARGE)], ignore());
    assert!(matches!(RealDisk::open(&dir), Err(OpenError::Locked)));
    assert!(matches!(inspect(&dir), Err(OpenError::Locked)));
    threads.stop().unwrap();
    drop((store, log));

    let found = inspect(&dir).unwrap();
    assert!(found.clean_shutdown && found.problems.is_empty() && found.node_state == "me");
    let group = &found.groups[0];
    assert_eq!((group.vote, group.last_id), (Some(vote(4)), Some(id(4, 2))));
    assert_eq!((group.entries, group.records, group.bytes), (3, 10, 5110));

    let mut files = std::fs::read_dir(dir.join("groups/16-0")).unwrap().map(|f| f.unwrap().path());
    let path = files.find(|path| path.extension().is_some_and(|found| found == "seg")).unwrap();
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[5000] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    let found = inspect(&dir).unwrap();
    let [problem] = &found.problems[..] else { panic!("{:?}", found.problems) };
    assert_eq!((dir.join(&problem.file), problem.position), (path, 4096));
    assert_eq!((problem.severity, found.groups[0].damaged), (Severity::Loss, Some(id(4, 2))));
    assert!(matches!(inspect(parent.path()), Err(OpenError::NotADataDirectory { .. })));
}

#[test]
fn a_checkpoint_of_many_groups_keeps_them_all() {
    let dir = tempfile::tempdir().unwrap();
    let (store, threads) = start(dir.path());
    (0..20).for_each(|n| drop(store.create(group(n), Some(entry(1, 0, n as usize)), ignore())));
    threads.stop().unwrap();
    drop(store);
    let found = inspect(dir.path()).unwrap();
    assert!(found.problems.is_empty() && found.groups.iter().map(|group| group.bytes).eq(0..20));
}

#[test]
fn a_quiet_store_saves_its_hints_and_empties_its_journal() {
    let disk = SimDisk::new(0);
    let Node { store, worker, .. } = Node::open(&disk);
    let _threads = worker.spawn().unwrap();
    wait(|done| drop(store.create(A, Some(entry(1, 0, 10)), done)));
    store.group(A).unwrap().set_committed(LogIndex(0));
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
    loop {
        let copy = disk.fork(0);
        copy.power_cut_keeping(0.0);
        copy.delete_file("journal").unwrap();
        if Node::open(&copy).log(A).committed() == Some(id(1, 0)) {
            break;
        }
        assert!(std::time::Instant::now() < deadline, "no checkpoint came");
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
}
