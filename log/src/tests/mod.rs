//! The store's tests, and what they share.

mod api;
mod crashes;
mod damage;
mod model;
mod opening;
mod tail;
mod threads;

use std::io;
use std::sync::mpsc::{Receiver, channel};

use asof_proto::TopicId;

use crate::sim::SimDisk;
use crate::*;

const A: GroupId = group(0);
const B: GroupId = group(1);
const ALL: std::ops::Range<LogIndex> = LogIndex(0)..LogIndex(u64::MAX);
/// A body that bypasses the journal under [`options`].
const LARGE: usize = 5000;

const fn group(partition: u32) -> GroupId {
    GroupId { topic: TopicId(16), partition }
}

fn id(term: u64, index: u64) -> LogId {
    LogId { term: Term(term), index: LogIndex(index) }
}

fn vote(term: u64) -> Vote {
    Vote { term: Term(term), node: NodeId(2), incarnation: 7, committed: term.is_multiple_of(2) }
}

/// Bytes that depend on the id, with records `10 * index` to `10 * index + 5` unless the index is
/// a multiple of 7. Timestamps rise, but not steadily.
fn entry(term: u64, index: u64, bytes: usize) -> Entry {
    let mut body = format!("<{term}/{index}>").repeat(bytes / 5 + 1).into_bytes();
    body.truncate(bytes);
    let records = (!index.is_multiple_of(7)).then(|| RecordSpan {
        first: Offset(10 * index),
        end: Offset(10 * index + 5),
        max_timestamp: (10 * index + index * 37 % 50) as i64,
    });
    Entry { id: id(term, index), kind: index as u8, records, body: Body::new(body.into()) }
}

/// Smaller still than `tiny`, so that the journal laps every few frames.
fn options() -> Options {
    Options { journal_file_bytes: 96 << 10, segment_bytes: 16 << 10, ..Options::tiny() }
}

/// The seeds of a property test. `ASOF_LOG_SEEDS` sets how many.
fn seeds(default: u64) -> std::ops::Range<u64> {
    0..std::env::var("ASOF_LOG_SEEDS").map_or(default, |count| count.parse().unwrap())
}

fn ignore() -> Done {
    Box::new(drop)
}

fn watch() -> (Done, Receiver<io::Result<()>>) {
    let (sender, receiver) = channel();
    (Box::new(move |result| drop(sender.send(result))), receiver)
}

fn read_all(log: &GroupLog) -> Vec<Entry> {
    log.read(ALL, usize::MAX).unwrap()
}

fn scrub_all(log: &GroupLog) -> Result<(), ReadError> {
    let mut next = Some(LogIndex(0));
    while let Some(from) = next {
        next = log.scrub(from, 6000)?.next;
    }
    Ok(())
}

/// A store on a simulated disk, driven by hand.
struct Node {
    disk: SimDisk,
    store: Store,
    worker: Worker,
}

impl Node {
    fn new() -> Self {
        Self::open(&SimDisk::new(1))
    }

    fn open(disk: &SimDisk) -> Self {
        Self::with(disk, options())
    }

    fn with(disk: &SimDisk, options: Options) -> Self {
        let (store, worker) = Store::open(disk.mount(), options).unwrap();
        Self { disk: disk.clone(), store, worker }
    }

    fn log(&self, id: GroupId) -> GroupLog {
        self.store.group(id).unwrap_or_else(|| self.store.create(id, None, ignore()))
    }

    fn run(&mut self) {
        while self.worker.step() {}
    }

    /// Submits a change, and runs until there is nothing left to do.
    fn finish(&mut self, submit: impl FnOnce(&Self, Done)) -> io::Result<()> {
        let (done, result) = watch();
        submit(self, done);
        self.run();
        result.try_recv().unwrap()
    }

    fn append(&mut self, id: GroupId, entries: &[Entry]) {
        self.finish(|node, done| node.log(id).append(entries.to_vec(), done)).unwrap();
    }

    fn close(self) -> SimDisk {
        self.worker.close().unwrap();
        self.disk.kill();
        self.disk
    }

    fn kill(self) -> SimDisk {
        self.disk.kill();
        self.disk
    }
}

fn files_ending(disk: &SimDisk, suffix: &str) -> Vec<String> {
    disk.files().into_iter().map(|(path, _)| path).filter(|path| path.ends_with(suffix)).collect()
}

/// Where `needle` first occurs in a file.
fn position_of(disk: &SimDisk, path: &str, needle: &[u8]) -> u64 {
    let bytes = disk.contents(path).unwrap();
    bytes.windows(needle.len()).position(|window| window == needle).unwrap() as u64
}
