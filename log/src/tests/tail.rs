//! Damage or a torn tail: the table of cases, and each case on a disk.

use super::*;
use crate::replay::{Evidence, Verdict, judge};

#[test]
fn the_table_of_cases() {
    let table = [
        // described, bodies intact, followed
        (true, true, true, Verdict::Whole),
        (true, true, false, Verdict::Whole),
        (true, false, true, Verdict::Damaged),
        (true, false, false, Verdict::Ambiguous),
        (false, true, true, Verdict::Lost),
        (false, false, true, Verdict::Lost),
        (false, true, false, Verdict::End),
        (false, false, false, Verdict::End),
    ];
    for (described, bodies_intact, followed, verdict) in table {
        let evidence = Evidence { described, bodies_intact, followed };
        assert_eq!(judge(evidence), verdict, "{evidence:?}");
    }
}

fn entries() -> Vec<Entry> {
    (0..5).map(|index| entry(1, index, 100)).collect()
}

/// Frames in blocks 0 and 2, each followed by its seal. The first creates both groups, and the
/// second holds a vote and entries 2 to 4 of each.
fn two_frames() -> SimDisk {
    let (mut node, entries) = (Node::new(), entries());
    for group in [A, B] {
        let log = node.store.create(group, Some(entries[0].clone()), ignore());
        log.append(entries[1..2].to_vec(), ignore());
    }
    node.run();
    for group in [A, B] {
        node.log(group).append(entries[2..].to_vec(), ignore());
        node.log(group).save_vote(vote(3), ignore());
        node.log(group).set_committed(LogIndex(4));
    }
    node.run();
    node.kill()
}

fn erase(disk: &SimDisk, blocks: &[u64]) {
    blocks.iter().for_each(|block| disk.overwrite("journal", block * 4096, &[0; 4096]).unwrap());
}

/// Damages group A's copy of an entry.
fn rot(disk: &SimDisk, marker: &[u8]) {
    disk.flip_bit("journal", 8 * position_of(disk, "journal", marker)).unwrap();
}

#[test]
fn a_bad_body_in_a_sealed_frame_is_damage() {
    let disk = two_frames();
    rot(&disk, b"<1/3>");
    for _ in 0..2 {
        let log = Node::open(&disk).log(A);
        assert_eq!((log.last_id(), log.damaged()), (Some(id(1, 4)), Some(id(1, 3))));
        assert_eq!(log.doubt(), None);
        disk.power_cut();
    }
    let log = Node::open(&disk).log(A);
    assert_eq!(log.repair(&entries()[3..]).unwrap(), 1);
    assert_eq!(read_all(&log), entries());
}

#[test]
fn a_segment_s_copy_stands_in_for_the_journal_s() {
    let mut node = Node::new();
    node.append(A, &[entry(1, 0, 100)]);
    // A large entry takes the small ones before it to the segment.
    node.append(A, &[entry(1, 1, LARGE)]);
    let disk = node.kill();
    rot(&disk, b"<1/0>");
    assert_eq!(read_all(&Node::open(&disk).log(A)), [entry(1, 0, 100), entry(1, 1, LARGE)]);
}

fn doubting() -> Node {
    let disk = two_frames();
    erase(&disk, &[3]);
    rot(&disk, b"<1/3>");
    Node::open(&disk)
}

#[test]
fn a_bad_body_in_the_last_frame_cuts_its_log_and_leaves_a_doubt() {
    let disk = doubting().kill();
    disk.power_cut_keeping(0.0);
    let node = Node::open(&disk);
    let (a, b) = (node.log(A), node.log(B));
    assert_eq!((read_all(&a), a.doubt()), (entries()[..3].to_vec(), Some(id(1, 4))));
    assert_eq!((a.vote(), a.damaged(), a.committed()), (Some(vote(3)), None, Some(id(1, 2))));
    assert_eq!((read_all(&b), b.doubt()), (entries(), None));
}

#[test]
fn a_doubt_ends_for_good_once_the_log_has_durably_caught_up() {
    let mut node = doubting();
    node.append(A, &entries()[3..4]);
    node.log(A).append(entries()[4..].to_vec(), ignore());
    assert_eq!(node.log(A).doubt(), Some(id(1, 4)));
    node.run();
    assert_eq!(node.log(A).doubt(), None);
    node.finish(|node, done| node.log(A).truncate_from(LogIndex(3), done)).unwrap();
    assert_eq!(Node::open(&node.kill()).log(A).doubt(), None);
}

#[test]
fn a_doubt_can_be_lowered_but_not_raised() {
    let mut node = doubting();
    for (to, left) in [(id(1, 9), Some(id(1, 4))), (id(1, 3), Some(id(1, 3))), (id(1, 2), None)] {
        node.finish(|node, done| node.log(A).lower_doubt(Some(to), done)).unwrap();
        assert_eq!(node.log(A).doubt(), left);
        node = Node::open(&node.kill());
        assert_eq!(node.log(A).doubt(), left);
    }
}

#[test]
fn a_lost_frame_is_described_by_the_next_and_keeps_each_first_entry() {
    for blocks in [&[0][..], &[0, 1]] {
        let disk = two_frames();
        erase(&disk, blocks);
        let node = Node::open(&disk);
        assert_eq!(node.store.generation(), 0);
        assert_eq!(read_all(&node.log(A)), entries()[..1]);
        assert_eq!(
            (node.log(A).damaged(), node.log(A).last_id()),
            (Some(id(1, 1)), Some(id(1, 4)))
        );
    }
}

#[test]
fn an_unreadable_last_frame_was_torn() {
    let disk = two_frames();
    erase(&disk, &[2, 3]);
    let node = Node::open(&disk);
    assert_eq!((node.store.generation(), node.log(A).doubt()), (0, None));
    assert_eq!((read_all(&node.log(A)), node.log(A).vote()), (entries()[..2].to_vec(), None));
}

#[test]
fn losing_both_copies_of_a_synced_frame_raises_the_generation_once_and_deletes_nothing() {
    let mut node = Node::new();
    node.append(A, &[entry(1, 0, 100)]);
    (1..4).for_each(|index| node.append(A, &[entry(1, index, 17_000)]));
    let original = node.kill();
    erase(&original, &[2, 3, 4]);
    let segments = files_ending(&original, ".seg");
    let points = original.crash_points(|| drop(Node::open(&original)));
    for disk in points.into_iter().chain([original]) {
        disk.power_cut();
        let node = Node::open(&disk);
        assert_eq!((node.store.generation(), node.log(A).last_id()), (1, Some(id(1, 0))));
        assert_eq!(files_ending(&disk, ".seg"), segments);
    }
}

#[test]
fn an_erased_journal_raises_the_generation() {
    let disk = two_frames();
    erase(&disk, &(0..24).collect::<Vec<_>>());
    for point in disk.crash_points(|| drop(Node::open(&disk))) {
        point.power_cut();
        assert_eq!(Node::open(&point).store.generation(), 1);
    }
}

#[test]
fn a_body_that_holds_another_store_s_frames_is_only_a_body() {
    let foreign = two_frames().contents("journal").unwrap();
    let options = Options { seed: 77, direct_threshold_bytes: 60_000, ..Options::tiny() };
    let disk = SimDisk::new(0);
    let mut node = Node::with(&disk, options.clone());
    node.append(B, &[entry(1, 0, 30_000)]);
    let start = position_of(&disk, "journal", b"<1/0>") as usize;

    // The same entry again, with every foreign frame at the position that it was made for.
    disk.wipe();
    let mut node = Node::with(&disk, options.clone());
    let body = Body::new(foreign[start..start + 30_000].to_vec().into());
    let entries = [Entry { body, ..entry(1, 0, 0) }];
    node.append(B, &entries);
    assert_eq!(disk.contents("journal").unwrap()[4096..16384], foreign[4096..16384]);
    let node = Node::with(&node.kill(), options);
    assert_eq!((node.store.groups(), node.store.generation()), (vec![B], 0));
    assert_eq!(read_all(&node.log(B)), entries);
}
