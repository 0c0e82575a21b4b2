//! Measures stores that share one disk, with no replication.
//!
//! `throughput DIR STORES GROUPS ENTRY_BYTES IN_FLIGHT` appends for five seconds, in a temporary
//! directory inside `DIR`.

use std::error::Error;
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use asof_log::{Body, Entry, GroupId, LogId, LogIndex, Options, RealDisk, Store, Term};

type Failure = Box<dyn Error + Send + Sync>;

const RUN_TIME: Duration = Duration::from_secs(5);

/// Returns entries a second, and the syncs that they took.
fn run(dir: &Path, groups: u64, entry_bytes: u64, in_flight: u64) -> Result<(f64, u64), Failure> {
    let dir = tempfile::tempdir_in(dir)?;
    let opening = Instant::now();
    let (store, worker) = Store::open(Arc::new(RealDisk::open(dir.path())?), Options::default())?;
    println!("opened in {:.0?}", opening.elapsed());
    let threads = worker.spawn()?;
    let body = Body::new((0..entry_bytes).map(|byte| byte as u8).collect());
    let (sender, finished) = mpsc::channel();
    let (start, mut count) = (Instant::now(), 0);
    while start.elapsed() < RUN_TIME {
        if count >= in_flight {
            finished.recv()??;
        }
        let group = GroupId { partition: (count % groups) as u32, ..GroupId::default() };
        let log = store.group(group).unwrap_or_else(|| store.create(group, None, Box::new(drop)));
        let id = LogId { term: Term(1), index: LogIndex(count / groups) };
        let sender = sender.clone();
        let entry = Entry { id, kind: 0, records: None, body: body.clone() };
        log.append(vec![entry], Box::new(move |result| drop(sender.send(result))));
        count += 1;
    }
    finished.iter().take(in_flight.min(count) as usize).try_for_each(|result| result)?;
    let rate = count as f64 / start.elapsed().as_secs_f64();
    threads.stop()?;
    Ok((rate, store.stats().syncs))
}

fn main() -> Result<(), Failure> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let numbers = arguments.iter().skip(1).map(|number| number.parse());
    let [stores, groups @ (1..), entry_bytes, in_flight @ (1..)] =
        numbers.collect::<Result<Vec<u64>, _>>()?[..]
    else {
        return Err("usage: throughput DIR STORES GROUPS ENTRY_BYTES IN_FLIGHT".into());
    };
    let spawn = |_| {
        let dir = arguments[0].clone();
        std::thread::spawn(move || run(Path::new(&dir), groups, entry_bytes, in_flight))
    };
    let (mut rate, mut syncs) = (0.0, 0);
    for thread in (0..stores).map(spawn).collect::<Vec<_>>() {
        let measured = thread.join().map_err(|_| "a store's thread panicked")??;
        (rate, syncs) = (rate + measured.0, syncs + measured.1);
    }
    println!("{rate:.0} entries/s, {:.0} MB/s, {syncs} syncs", rate * entry_bytes as f64 / 1e6);
    Ok(())
}
