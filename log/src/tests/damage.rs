//! Damage to every block of every file is harmless, or is reported and can be mended.

use super::model::{Model, Workload};
use super::*;
use crate::inspect::inspect_disk;

/// Mends `log` from `truth` until a scrub passes. Returns whether there was anything to mend.
fn heal(log: &GroupLog, truth: &[Entry], batch: usize) -> bool {
    let mut was_damaged = false;
    for _ in 0..=truth.len() {
        match log.read(ALL, usize::MAX) {
            Ok(read) if read == truth => {}
            Ok(read) => assert!(truth.starts_with(&read) && log.damaged().is_some()),
            Err(error) => assert!(matches!(error, ReadError::Damaged(id) if id == truth[0].id)),
        }
        if scrub_all(log).is_ok() {
            assert_eq!(log.damaged(), None);
            return was_damaged;
        }
        was_damaged = true;
        let at = truth.iter().position(|entry| Some(entry.id) == log.damaged()).unwrap();
        assert!(log.repair(&truth[at..truth.len().min(at + batch)]).unwrap() > 0);
    }
    panic!("repair makes no progress");
}

/// Returns whether entries had to be mended.
fn check_damaged(disk: &SimDisk, truth: &Model, batch: usize) -> bool {
    let inspection = inspect_disk(disk.mount()).unwrap();
    let node = Node::open(disk);
    assert_eq!(node.store.generation(), 0);
    let mut mended = false;
    for ((id, log), inspected) in truth.logs.iter().zip(&inspection.groups) {
        assert_eq!((node.log(*id).last_id(), node.log(*id).doubt()), (log.last_id(), None));
        let was_damaged = heal(&node.log(*id), &log.entries, batch);
        assert_eq!(inspected.damaged.is_some(), was_damaged, "{:?}", inspection.problems);
        mended |= was_damaged;
    }
    assert_eq!(inspection.problems.iter().any(|p| p.severity == Severity::Loss), mended);
    disk.power_cut();
    assert_eq!(Model::of(&Node::open(disk).store), *truth);
    mended
}

fn used_disk(seed: u64) -> (SimDisk, Model) {
    let (mut node, mut workload) = (Node::open(&SimDisk::new(seed)), Workload::new(seed));
    for step in 0..40 {
        (0..2).for_each(|_| workload.submit(&node.store));
        if step == 36 { node.worker.idle() } else { node.run() }
    }
    node.worker.settle();
    (node.kill(), workload.now().clone())
}

#[test]
fn any_one_block_can_rot() {
    let (mut mended, mut harmless) = (0, 0);
    for seed in seeds(2) {
        let (original, truth) = used_disk(seed);
        for (path, bytes) in original.files() {
            let blocks = bytes.div_ceil(4096);
            for (block, kind) in (0..blocks).flat_map(|block| (0..5).map(move |kind| (block, kind)))
            {
                println!("seed {seed}: {path}, block {block}, kind {kind}");
                let (disk, start) = (original.fork(block), block * 4096);
                let within =
                    |step: u64| start + (block + seed + 1) * step % (bytes - start).min(4096);
                match kind {
                    0 => disk.overwrite(&path, start, &[0; 4096]),
                    1 => disk.flip_bit(&path, 8 * within(7) + block % 8),
                    2 => disk.flip_bit(&path, 8 * within(1013)),
                    3 => disk.misplace_block((&path, (block + 1) % blocks), (&path, block)),
                    _ => disk.make_unreadable(&path, start),
                }
                .unwrap();
                let batch = [1, 3, 100][block as usize % 3];
                *if check_damaged(&disk, &truth, batch) { &mut mended } else { &mut harmless } += 1;
            }
        }
    }
    assert!(mended > 50 && harmless > 50, "{mended} mended, {harmless} harmless");
}

#[test]
fn any_one_file_but_a_live_journal_can_vanish_or_shrink() {
    for seed in seeds(3) {
        let (original, truth) = used_disk(seed);
        let closed = Node::open(&original.fork(seed)).close();
        for (original, journal_matters) in [(original, true), (closed, false)] {
            for (path, bytes) in original.files() {
                for keep in [None, Some(bytes / 2)] {
                    println!("seed {seed}: {path}, keeping {keep:?}");
                    let disk = original.fork(seed);
                    keep.map_or_else(|| disk.delete_file(&path), |n| disk.truncate_file(&path, n))
                        .unwrap();
                    if path == "journal" && journal_matters {
                        assert_eq!(Node::open(&disk).store.generation(), 1);
                    } else {
                        check_damaged(&disk, &truth, 4);
                    }
                }
            }
        }
    }
}

fn closed_with(entries: &[Entry]) -> SimDisk {
    let mut node = Node::new();
    node.append(A, entries);
    node.close()
}

fn run_of(count: u64, bytes: usize) -> Vec<Entry> {
    (0..count).map(|index| entry(1, index, bytes)).collect()
}

#[test]
fn a_missing_or_short_segment_is_known_as_soon_as_the_store_opens() {
    let entries = run_of(30, 300);
    let disk = closed_with(&entries);
    let path = &files_ending(&disk, ".seg")[0];
    disk.truncate_file(path, position_of(&disk, path, b"<1/20>") + 1).unwrap();
    assert_eq!(Node::open(&disk.fork(0)).log(A).damaged(), Some(id(1, 20)));
    disk.delete_file("groups").unwrap();
    let log = Node::open(&disk).log(A);
    assert_eq!(log.damaged(), Some(id(1, 0)));
    assert_eq!(log.repair(&entries[..10]).unwrap(), 10);
    assert_eq!(log.damaged(), Some(id(1, 10)));
}

#[test]
fn damage_hides_no_other_entry_and_is_remembered_across_a_restart() {
    let entries = run_of(9, 20);
    let disk = closed_with(&entries);
    let path = &files_ending(&disk, ".seg")[0];
    disk.flip_bit(path, 8 * (position_of(&disk, path, b"<1/3>") - 40)).unwrap();
    let node = Node::open(&disk);
    let log = node.log(A);
    assert_eq!(log.read(LogIndex(4)..LogIndex(9), usize::MAX).unwrap(), entries[4..]);
    assert!(matches!(log.find_offset(Offset(31)), Err(ReadError::Damaged(at)) if at == id(1, 3)));
    assert_eq!(read_all(&log), entries[..3]);

    let log = Node::open(&node.close()).log(A);
    assert_eq!((log.damaged(), log.id_at(LogIndex(3))), (Some(id(1, 3)), Some(id(1, 3))));
    log.truncate_from(LogIndex(3), ignore());
    assert_eq!(log.damaged(), None);
}

#[test]
fn entries_can_be_mended_although_their_purged_neighbours_are_lost_too() {
    let mut entries = run_of(30, 300);
    entries[25] = entry(1, 25, LARGE);
    for batch in [1, 2, 30] {
        let mut node = Node::new();
        node.append(A, &entries);
        node.log(A).purge_through(id(1, 4), ignore());
        let disk = node.close();
        disk.overwrite(&files_ending(&disk, ".seg")[0], 0, &[0; 4096]).unwrap();
        assert!(heal(&Node::open(&disk).log(A), &entries[5..], batch));
        disk.power_cut();
        let log = Node::open(&disk).log(A);
        for at in 5..30 {
            assert_eq!(log.read(LogIndex(at as u64)..ALL.end, 0).unwrap(), entries[at..=at]);
        }
    }
}

#[test]
fn repair_takes_only_the_entry_that_was_stored() {
    let entries = run_of(5, 100);
    // With the body damaged, the header says what is right. Without it, only the room does.
    for (back, wrong_sizes) in [(0, [99, 101]), (40, [101, LARGE])] {
        let disk = closed_with(&entries);
        let path = &files_ending(&disk, ".seg")[0];
        disk.flip_bit(path, 8 * (position_of(&disk, path, b"<1/2>") - back)).unwrap();
        let log = Node::open(&disk).log(A);
        assert_eq!(read_all(&log), entries[..2]);
        assert_eq!(log.repair(&[entry(2, 2, 100)]).unwrap(), 0);
        for bytes in wrong_sizes {
            let error = log.repair(&[entry(1, 2, bytes)]).unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::InvalidData);
        }
        assert_eq!(log.damaged(), Some(id(1, 2)));
        assert_eq!(log.repair(&entries[2..]).unwrap(), 1);
        assert_eq!((log.damaged(), read_all(&log)), (None, entries.clone()));
    }
}

#[test]
fn a_scrub_sees_what_the_cache_and_an_open_file_hide() {
    let (mut node, entries) = (Node::new(), run_of(5, 100));
    node.append(A, &entries);
    node.worker.idle();
    node.disk.delete_file(&files_ending(&node.disk, ".seg")[0]).unwrap();
    assert_eq!(read_all(&node.log(A)), entries);
    assert!(matches!(scrub_all(&node.log(A)), Err(ReadError::Damaged(at)) if at == id(1, 0)));
    assert_eq!(node.log(A).repair(&entries).unwrap(), 5);
    node.disk.power_cut_keeping(0.0);
    assert_eq!(read_all(&Node::open(&node.disk).log(A)), entries);
}

#[test]
fn a_scrub_rebuilds_the_index_and_drops_a_bad_slot() {
    let mut node = Node::new();
    node.append(A, &run_of(30, 300));
    assert!(node.log(A).save_checkpoint(id(1, 3), "state".into()).unwrap());
    let disk = node.close();
    let path = &files_ending(&disk, ".idx")[0];
    let index = disk.contents(path).unwrap();
    disk.overwrite(path, 50, &[7; 100]).unwrap();
    disk.flip_bit("groups/16-0/state-a", 99).unwrap();
    assert_eq!(inspect_disk(disk.mount()).unwrap().problems.len(), 2);
    scrub_all(&Node::open(&disk).log(A)).unwrap();
    assert_eq!(disk.contents(path).unwrap(), index);
    assert!(inspect_disk(disk.mount()).unwrap().problems.is_empty());
}

#[test]
fn a_running_store_rewrites_its_damaged_manifest_or_journal() {
    let faults: [fn(&SimDisk) -> io::Result<()>; 5] = [
        |disk| disk.flip_bit("manifest-a", 200),
        |disk| disk.delete_file("manifest-b"),
        |disk| disk.overwrite("journal", 0, &[0; 8192]),
        |disk| disk.truncate_file("journal", 20_000),
        |disk| disk.delete_file("journal"),
    ];
    for fault in faults {
        let (mut node, entries) = (Node::new(), run_of(4, 100));
        node.append(A, &entries[..2]);
        assert!(node.store.scrub_shared().unwrap() > 0);
        assert!(!node.worker.step(), "an intact store needs no checkpoint");
        fault(&node.disk).unwrap();
        node.store.scrub_shared().unwrap();
        node.run();
        node.append(A, &entries[2..]);
        assert!(inspect_disk(node.disk.mount()).unwrap().problems.is_empty());
        node.disk.power_cut_keeping(0.0);
        let node = Node::open(&node.disk);
        assert_eq!((node.store.generation(), read_all(&node.log(A))), (0, entries));
    }
}

#[test]
fn a_transient_read_error_is_not_damage() {
    let entries = run_of(3, 100);
    let node = Node::open(&closed_with(&entries));
    node.disk.fail_next(sim::Operation::Read);
    assert!(matches!(node.log(A).read(ALL, usize::MAX), Err(ReadError::Io(_))));
    assert_eq!((node.log(A).damaged(), read_all(&node.log(A))), (None, entries));
}
