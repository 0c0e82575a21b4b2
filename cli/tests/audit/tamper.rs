//! Checkpoints, against someone who can rewrite every replica's files.

use std::{fs, path::Path, sync::Arc};

use asof_log::{Body, Entry, LogIndex, Options, RealDisk, Store};
use asof_proto::{GroupId, TopicId};

use crate::{
    DEFAULT_TRAIL, column, drain, entries, patiently, run,
    support::{TestCluster, asof, paths_under},
};

/// Where a batch's checksum lies, and the bytes that it covers begin.
const CHECKSUM: std::ops::Range<usize> = 17..21;

fn find(bytes: &[u8], needle: &[u8]) -> Option<usize> {
    bytes.windows(needle.len()).position(|window| window == needle)
}

fn forged(entry: &Entry, old: &str, new: &str) -> Option<Entry> {
    let mut body = entry.body.bytes().to_vec();
    let batches = asof_node::stored_batches(entry).unwrap();
    let (batch, at) =
        batches.iter().find_map(|it| Some((it, find(it.bytes(), old.as_bytes())?)))?;
    let start = find(&body, batch.bytes()).unwrap();
    let batch = &mut body[start..start + batch.bytes().len()];
    batch[at..at + new.len()].copy_from_slice(new.as_bytes());
    let checksum = crc32c::crc32c(&batch[CHECKSUM.end..]);
    batch[CHECKSUM].copy_from_slice(&checksum.to_be_bytes());
    Some(Entry { body: Body::new(body.into()), ..entry.clone() })
}

/// Rewrites some text in a record through the store itself, so that every checksum holds.
fn rewrite(dir: &Path, group: GroupId, old: &str, new: &str) {
    let disk = Arc::new(RealDisk::open(dir).unwrap());
    let (store, worker) = Store::open(disk, Options::default()).unwrap();
    let log = store.group(group).unwrap();
    let (last, committed) = (log.last_id().unwrap().index, log.committed().unwrap().index);
    let mut entries = log.read(LogIndex(0)..last.next(), usize::MAX).unwrap();
    let (at, forgery) =
        entries.iter().enumerate().find_map(|(at, it)| Some((at, forged(it, old, new)?))).unwrap();
    entries[at] = forgery;
    log.truncate_from(entries[at].id.index, Box::new(Result::unwrap));
    log.append(entries.split_off(at), Box::new(Result::unwrap));
    log.set_committed(committed);
    worker.close().unwrap();
}

#[test]
fn a_record_that_was_rewritten_with_its_checksums_on_every_replica_is_found() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create t --set audit.required=true");
    patiently(&cluster, "audit checkpoint t").run().exits(3).says("not immutable");
    let checkpoint = |cluster: &TestCluster, input: &str| {
        patiently(cluster, "produce t").input(input).ok();
        drain(cluster, "t");
        run(cluster, "audit checkpoint").lines().remove(0)
    };
    let early = checkpoint(&cluster, "1\n");
    let file = cluster.dir().join("checkpoint.txt");
    fs::write(&file, checkpoint(&cluster, "\"pay Alice\"\n3\n")).unwrap();
    let latest = checkpoint(&cluster, "4\n");
    let verify = |cluster: &TestCluster| patiently(cluster, "audit verify --json").arg(&file).run();
    verify(&cluster).exits(0).says("3 records checked");
    let id = run(&cluster, "topic describe asof.audit --json").json()[0]["id"].as_u64().unwrap();

    let dirs = Vec::from_iter(cluster.nodes().iter().map(|node| node.spec.data.clone()));
    let offline = |dir: &Path| asof("audit verify --json --data").arg(dir).arg(&file).run();
    offline(&dirs[0]).exits(1).says("cannot read");
    cluster.heal();
    // Its latest entries may then be in the journal alone.
    cluster.kill(&[1]);
    let files = || Vec::from_iter(paths_under(&dirs[0]).iter().map(|path| fs::read(path).ok()));
    let before = files();
    offline(&dirs[0]).exits(0);
    assert!(files() == before, "verifying writes nothing");
    cluster.heal();

    cluster.stop(&[1, 2, 3]);
    for dir in &dirs {
        rewrite(dir, GroupId { topic: TopicId(id), partition: 0 }, "Alice", "Molly");
        asof("inspect").arg(dir).ok();
        assert_eq!(offline(dir).exits(1).json()[0]["state"], "altered");
    }
    cluster.heal();
    assert_eq!(column(&entries(&cluster, "t", DEFAULT_TRAIL), "payload")[1], "pay Molly");
    assert_eq!(verify(&cluster).exits(1).says("does not extend").json()[0]["state"], "altered");
    patiently(&cluster, "audit verify -").input(latest).run().exits(1);
    run(&cluster, &format!("audit verify {early}"));

    // A cluster that has been started afresh has lost it all.
    cluster.stop(&[1, 2, 3]);
    dirs.iter().for_each(|dir| fs::remove_dir_all(dir).unwrap());
    cluster.heal();
    run(&cluster, "topic create asof.audit");
    assert_eq!(verify(&cluster).exits(1).json()[0]["state"], "missing");
}
