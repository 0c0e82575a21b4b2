//! What each call promises.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use super::*;
use crate::sim::Operation;

#[test]
fn a_change_is_visible_at_once_and_durable_only_when_reported() {
    let mut node = Node::new();
    let (log, (done, result)) = (node.log(A), watch());
    let entries = vec![entry(1, 5, 10), entry(1, 6, LARGE)];
    log.append(entries.clone(), done);
    assert_eq!((log.cached(ALL, usize::MAX), log.durable()), (Some(entries), None));
    let before = node.store.stats();
    assert!(result.try_recv().is_err() && before.busy && before.backlog_bytes > LARGE as u64);
    node.run();
    let after = node.store.stats();
    assert!(result.try_recv().unwrap().is_ok() && !after.busy && after.backlog_bytes == 0);
    assert!(after.progress > before.progress && after.free_bytes < before.free_bytes);
    assert_eq!(log.durable(), Some(LogIndex(6)));
    node.worker.idle();
    assert!(after.journal_bytes > 0 && node.store.stats().journal_bytes == 0);
}

#[test]
fn a_replaced_entry_s_sync_does_not_make_its_successor_durable() {
    let mut node = Node::new();
    let log = node.log(A);
    // Too much for one frame, so that the first round ends before the truncation.
    log.append((0..4).map(|index| entry(1, index, 3500)).collect(), ignore());
    log.truncate_from(LogIndex(1), ignore());
    log.append(vec![entry(2, 1, 10)], ignore());
    node.worker.step();
    assert_eq!(log.durable(), Some(LogIndex(0)));
    assert!(!log.save_checkpoint(id(2, 1), "early".into()).unwrap());
    node.run();
    assert_eq!(log.durable(), Some(LogIndex(1)));
}

#[test]
fn bad_input_is_refused_and_changes_nothing() {
    let mut node = Node::new();
    node.append(A, &[entry(1, 0, 10)]);
    let mut refused = |submit: &dyn Fn(&Node, Done)| {
        assert_eq!(node.finish(submit).unwrap_err().kind(), ErrorKind::InvalidInput);
    };
    for indexes in [&[0][..], &[2], &[1, 3]] {
        let entries: Vec<_> = indexes.iter().map(|index| entry(1, *index, 10)).collect();
        refused(&|node, done| node.log(A).append(entries.clone(), done));
    }
    refused(&|node, done| node.store.set_node_state(vec![0; 65537].into(), done));
    refused(&|node, done| drop(node.store.create(B, Some(entry(1, 0, 65537)), done)));
    assert_eq!((node.store.groups(), node.log(A).last_id()), (vec![A], Some(id(1, 0))));
    assert!(node.store.node_state().is_empty());
}

#[test]
fn the_longest_node_state_and_first_entry_fit_the_tiny_journal() {
    let mut node = Node::with(&SimDisk::new(0), Options::tiny());
    for partition in 0..6 {
        node.store.set_node_state(vec![partition as u8; 65536].into(), ignore());
        node.store.create(group(partition), Some(entry(1, 0, 65536)), ignore());
    }
    node.finish(|node, done| node.store.flush(done)).unwrap();
    let node = Node::open(&node.kill());
    assert_eq!(node.store.node_state(), vec![5; 65536]);
    assert_eq!(read_all(&node.log(group(5))), [entry(1, 0, 65536)]);
}

#[test]
fn an_old_handle_cannot_touch_a_new_group_of_its_name() {
    let mut node = Node::new();
    node.append(A, &[entry(1, 0, LARGE)]);
    let old = node.log(A);
    assert!(old.save_checkpoint(id(1, 0), "old".into()).unwrap());
    node.store.remove(A, ignore());
    let new = node.store.create(A, Some(entry(1, 0, 10)), ignore());
    assert_eq!(new.load_checkpoint(), None);
    let error = node.finish(|_, done| old.save_vote(vote(9), done)).unwrap_err();
    assert_eq!((error.kind(), new.vote()), (ErrorKind::NotFound, None));
    assert!(matches!(old.read(ALL, 1), Err(ReadError::Removed)));
    assert!(!old.save_checkpoint(id(1, 0), "late".into()).unwrap());
    assert_eq!(read_all(&node.store.create(A, Some(entry(5, 0, 10)), ignore())), [entry(1, 0, 10)]);
}

#[test]
fn purged_and_removed_files_go_only_once_that_is_durable() {
    let mut node = Node::new();
    node.append(A, &(0..4).map(|index| entry(1, index, 17_000)).collect::<Vec<_>>());
    node.log(A).purge_through(id(1, 1), ignore());
    assert_eq!(files_ending(&node.disk, ".seg").len(), 4);
    node.run();
    assert_eq!(files_ending(&node.disk, ".seg").len(), 2);
    assert!(node.log(A).save_checkpoint(id(1, 3), "state".into()).unwrap());
    node.finish(|node, done| node.store.remove(A, done)).unwrap();
    assert_eq!(node.disk.list("groups").unwrap(), []);
    node.disk.power_cut_keeping(0.0);
    assert_eq!(Node::open(&node.disk).disk.list("groups").unwrap(), []);
}

#[test]
fn a_commit_hint_costs_no_sync_until_a_flush_or_a_pause() {
    let mut node = Node::new();
    node.append(A, &(0..9).map(|index| entry(1, index, 10)).collect::<Vec<_>>());
    let recovered = |node: &Node| {
        let disk = node.disk.fork(0);
        disk.power_cut_keeping(0.0);
        Node::open(&disk).log(A).committed()
    };
    node.log(A).set_committed(LogIndex(2));
    assert!(!node.worker.step());
    assert_eq!((node.log(A).committed(), recovered(&node)), (Some(id(1, 2)), None));
    node.append(B, &[entry(1, 0, 10)]);
    assert_eq!(recovered(&node), Some(id(1, 2)));
    node.log(A).set_committed(LogIndex(4));
    node.finish(|node, done| node.store.flush(done)).unwrap();
    assert_eq!(recovered(&node), Some(id(1, 4)));
    node.log(A).set_committed(LogIndex(100));
    node.log(A).set_committed(LogIndex(1));
    node.worker.settle();
    assert_eq!(recovered(&node), Some(id(1, 8)));
}

#[test]
fn a_checkpoint_falls_back_to_the_older_slot() {
    let mut node = Node::new();
    node.append(A, &(0..9).map(|index| entry(1, index, 10)).collect::<Vec<_>>());
    for index in [2, 4, 6] {
        assert!(node.log(A).save_checkpoint(id(1, index), index.to_string().into()).unwrap());
        node = Node::open(&node.close());
    }
    let log = node.log(A);
    assert_eq!(log.load_checkpoint(), Some((id(1, 6), "6".into())));
    log.truncate_from(LogIndex(6), ignore());
    node.append(A, &[entry(2, 6, 10)]);
    log.purge_through(id(1, 5), ignore());
    assert_eq!(log.load_checkpoint(), Some((id(1, 4), "4".into())));
    node.disk.flip_bit("groups/16-0/state-b", 80).unwrap();
    assert_eq!(log.load_checkpoint(), None);
}

#[test]
fn a_failed_write_or_sync_is_final() {
    let faults: [fn(&SimDisk); 3] = [
        |disk| disk.fail_next(Operation::Write),
        |disk| disk.fail_next(Operation::Sync),
        |disk| disk.set_capacity(0),
    ];
    for (fault, in_checkpoint) in faults.into_iter().flat_map(|f| [(f, false), (f, true)]) {
        let mut node = Node::new();
        node.append(A, &[entry(1, 0, 10)]);
        let failures = Arc::new(AtomicUsize::new(0));
        let counter = failures.clone();
        node.store.on_failure(Box::new(move |_| _ = counter.fetch_add(1, SeqCst)));
        fault(&node.disk);
        if in_checkpoint {
            node.worker.idle();
        }
        assert!(
            node.finish(|node, done| node.log(A).append(vec![entry(1, 1, LARGE)], done)).is_err()
        );
        let mutations = node.disk.mutations();
        assert!(node.finish(|node, done| node.log(A).save_vote(vote(2), done)).is_err());
        assert!(node.finish(|node, done| node.store.flush(done)).is_err());
        node.worker.idle();
        assert!(node.worker.close().is_err());
        assert_eq!((failures.load(SeqCst), node.disk.mutations()), (1, mutations));
        node.disk.set_capacity(u64::MAX);
        node.disk.power_cut();
        assert_eq!(read_all(&Node::open(&node.disk).log(A)), [entry(1, 0, 10)]);
    }
}

#[test]
fn changes_fail_once_the_worker_is_gone() {
    let (node, (pending, first), (late, second)) = (Node::new(), watch(), watch());
    node.store.flush(pending);
    drop(node.worker);
    node.store.flush(late);
    assert!(first.try_recv().unwrap().is_err() && second.try_recv().unwrap().is_err());
}

#[test]
fn the_waker_hears_of_new_work() {
    let (mut node, wakes) = (Node::new(), Arc::new(AtomicUsize::new(0)));
    let (counter, store) = (wakes.clone(), node.store.clone());
    // Calling back into the store shows that no lock is held.
    node.worker.set_waker(Box::new(move || _ = counter.fetch_add(store.groups().len(), SeqCst)));
    node.log(A);
    assert_eq!(wakes.load(SeqCst), 1);
}

#[test]
fn the_cache_is_bounded_over_all_groups() {
    let mut node = Node::new();
    for partition in 0..20 {
        node.append(group(partition), &[entry(1, 0, LARGE)]);
    }
    let cached = (0..20).filter(|partition| node.log(group(*partition)).cached(ALL, 1).is_some());
    assert_eq!(cached.collect::<Vec<_>>(), [17, 18, 19]);
}

#[test]
fn many_partitions_need_few_more_syncs_than_three() {
    let syncs = |partitions: u64| {
        let mut node = Node::with(&SimDisk::new(0), Options { seed: 1, ..Options::default() });
        let before = node.store.stats().syncs;
        for write in 0..7000 {
            let (id, index) = (group((write % partitions) as u32), write / partitions);
            node.append(id, &[entry(1, index, 200)]);
            node.log(id).set_committed(LogIndex(index));
        }
        node.worker.idle();
        node.store.stats().syncs - before
    };
    let (few, many) = (syncs(3), syncs(300));
    println!("{few} syncs for 3 partitions, {many} for 300");
    assert!(2 * many <= 3 * few, "{few} syncs for 3 partitions, {many} for 300");
}
