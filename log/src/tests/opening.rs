//! What `open` accepts, refuses and sets aside.

use super::*;
use crate::codec::enclose;

fn error_of(disk: &SimDisk) -> OpenError {
    Store::open(disk.mount(), options()).err().unwrap()
}

fn replace(disk: &SimDisk, path: &str, bytes: &[u8]) {
    let file = disk.open(path, Access::Create).unwrap();
    file.resize(0).and_then(|()| file.write_at(bytes, 0)).unwrap();
}

fn used() -> SimDisk {
    let mut node = Node::new();
    node.append(A, &[entry(1, 0, 100)]);
    node.close()
}

#[test]
fn a_newer_format_is_refused_untouched() {
    let (disk, mut newer) = (used(), Vec::new());
    enclose(&mut newer, manifest::MAGIC, 0, &2u32, 100);
    replace(&disk, "manifest-b", &newer);
    let mutations = disk.mutations();
    assert!(matches!(error_of(&disk), OpenError::NewerFormat { found: 2, supported: 1 }));
    assert_eq!(disk.mutations(), mutations);
}

#[test]
fn one_flipped_format_number_is_damage_but_two_alike_are_a_newer_format() {
    let disk = used();
    disk.flip_bit("manifest-a", 8 * 8 + 1).unwrap();
    assert_eq!(Node::open(&disk.fork(0)).store.groups(), [A]);
    disk.flip_bit("manifest-b", 8 * 8 + 1).unwrap();
    assert!(matches!(error_of(&disk), OpenError::NewerFormat { found: 3, .. }));
}

#[test]
fn somebody_else_s_directory_is_refused_untouched() {
    let disk = SimDisk::new(0);
    for name in ["node.log", "node.pid", "asof.toml", "view", "lost+found", "set-aside-1"] {
        replace(&disk, name, b"");
    }
    assert_eq!(Node::open(&disk.fork(0)).store.groups(), []);
    replace(&disk, "journal", b"dear diary");
    replace(&disk, "thesis\x1b.tex", b"");
    let mutations = disk.mutations();
    assert!(error_of(&disk).to_string().contains(r#"it holds "thesis\u{1b}.tex""#));
    assert_eq!(disk.mutations(), mutations);
}

#[test]
fn without_a_manifest_everything_is_set_aside_whatever_crashes() {
    let disk = used();
    disk.flip_bit("manifest-a", 300).and_then(|()| disk.delete_file("manifest-b")).unwrap();
    assert!(matches!(error_of(&disk), OpenError::ManifestLost));
    let count = disk.files().len();
    let points = disk.crash_points(|| assert_eq!(Store::set_aside(&disk).unwrap(), "set-aside-1"));
    for disk in points.into_iter().chain([disk]) {
        disk.power_cut();
        if let Err(error) = Store::open(disk.mount(), options()) {
            assert!(matches!(error, OpenError::ManifestLost));
            Store::set_aside(&disk).unwrap();
        }
        assert_eq!(Node::open(&disk).store.groups(), []);
        let aside = disk.files().into_iter().filter(|(path, _)| path.starts_with("set-aside-"));
        assert_eq!(aside.count(), count);
    }
}

#[test]
fn a_stale_manifest_is_outvoted_or_else_noticed() {
    let disk = used();
    let stale = disk.contents("manifest-a").unwrap();
    let mut node = Node::open(&disk);
    node.append(A, &[entry(1, 1, 100)]);
    node.close();
    replace(&disk, "manifest-a", &stale);
    let fork = disk.fork(0);
    let node = Node::open(&fork);
    assert_eq!((node.store.generation(), node.log(A).last_id()), (0, Some(id(1, 1))));
    assert_eq!(fork.contents("manifest-a").unwrap(), fork.contents("manifest-b").unwrap());
    replace(&disk, "manifest-b", &stale);
    assert_eq!(Node::open(&disk).store.generation(), 1);
}

#[test]
fn an_unknown_group_s_directory_is_left_alone() {
    let disk = Node::open(&used()).kill();
    disk.create_dir("groups/99-0").unwrap();
    let path = "groups/99-0/00000000000000000000-0000000200000000.seg";
    replace(&disk, path, b"precious");
    Node::open(&disk).close();
    assert_eq!(disk.contents(path).unwrap(), b"precious");
}

#[test]
fn every_size_may_change_between_runs() {
    let (disk, mut entries) = (SimDisk::new(0), Vec::new());
    for (journal_file_bytes, direct_threshold_bytes) in
        [(1 << 20, 50_000), (0, 0), (99_999, 1 << 30)]
    {
        let options = Options { journal_file_bytes, direct_threshold_bytes, ..Options::tiny() };
        let mut node = Node::with(&disk, options);
        for bytes in [0, 10, 9000, 40_000, 10] {
            entries.push(entry(1, entries.len() as u64, bytes));
            node.append(A, &entries[entries.len() - 1..]);
        }
        disk.power_cut();
    }
    let node = Node::open(&disk);
    assert_eq!((node.store.generation(), read_all(&node.log(A))), (0, entries));
}
