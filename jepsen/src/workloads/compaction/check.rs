//! Whether every scan shows each key as the latest write before the scan's end left it.
//!
//! A write of unknown outcome may have been committed and compacted away unseen. So a key's absence
//! is excused if such a tombstone exists, and there is an offset that it could have had.

use std::collections::{BTreeMap, BTreeSet};

use super::{Call, PARTITIONS, Reply, TOMBSTONE_MS, Write};
use crate::{
    check::Anomaly,
    history::{Note, OpId, Step},
    workloads::{Judge, judge::Op},
};

const TOMBSTONE_NS: u64 = TOMBSTONE_MS * 1_000_000;

/// What the history shows of one partition.
#[derive(Default)]
struct Log {
    /// Each write, with the operation that sent it, when that began, and whether it was refused.
    sent: BTreeMap<Write, (OpId, u64, bool)>,
    /// Each offset whose write is known, and the operation that shows it.
    at: BTreeMap<u64, (Write, OpId)>,
    offsets: BTreeMap<Write, u64>,
}

impl Log {
    fn place(&mut self, judge: &mut Judge<'_>, offset: u64, write: Write, op: OpId) {
        let (known, witness) = *self.at.entry(offset).or_insert((write, op));
        let first = *self.offsets.entry(write).or_insert(offset);
        let (anomaly, other, what) = match self.sent.get(&write) {
            None => (Anomaly::AlteredRecord, op, "was never sent there".to_owned()),
            Some(&(put, _, true)) => (Anomaly::AbortedRead, put, "was refused".to_owned()),
            _ if known != write => {
                (Anomaly::InconsistentOffsets, witness, format!("was {known:?}"))
            }
            _ if first != offset => (Anomaly::Duplicate, op, format!("is at offset {first} too")),
            _ => return,
        };
        judge.flag(anomaly, &[other, op], format!("{write:?} at offset {offset} {what}"));
    }

    fn may_hide_tombstone(&self, key: u32, after: u64, end: u64) -> bool {
        let is_unplaced = |(write, (.., is_refused)): (&Write, &(_, _, bool))| {
            write.key == key && write.deletes && !is_refused && !self.offsets.contains_key(write)
        };
        (self.at.range(after..end).count() as u64) < end - after
            && self.sent.iter().any(is_unplaced)
    }
}

fn scan_of<'a>(op: &Op<'a, Call>, partition: u32) -> Option<(u64, &'a [(u64, Write)])> {
    match (op.call, op.answer?) {
        (&(Call::Scan(of) | Call::FinalScan(of, _)), Reply::Scanned(end, records))
            if of == partition =>
        {
            Some((*end, records))
        }
        _ => None,
    }
}

pub(crate) fn check(judge: &mut Judge<'_>) {
    let ops = judge.own::<Call>();
    // A leader's clock says when a tombstone's time is up.
    let clocks_true_until = judge.history.events().iter().find_map(|event| match &event.step {
        Step::Note(Note::Action { what }) if what.contains("Clock") => Some(event.time_ns),
        _ => None,
    });
    let (mut compacted, mut finals, mut expired) = (0, 0, BTreeSet::new());
    for partition in 0..PARTITIONS {
        let (mut log, mut acknowledged) = (Log::default(), Vec::new());
        for op in &ops {
            if let Call::Put(to, writes) = op.call
                && *to == partition
            {
                log.sent.extend(writes.iter().map(|&it| (it, (op.id, op.invoked_ns, op.failed()))));
                if let Some(&Reply::Put(first)) = op.answer {
                    (first..).zip(writes).for_each(|(at, &it)| log.place(judge, at, it, op.id));
                    acknowledged.push((op.completed_at, first + writes.len() as u64, op.id));
                }
            }
        }
        let scans = || ops.iter().filter_map(|op| Some((op, scan_of(op, partition)?)));
        for (op, (_, records)) in scans() {
            records.iter().for_each(|&(offset, write)| log.place(judge, offset, write, op.id));
        }
        for (op, (end, records)) in scans() {
            let is_missed = |&&(at, beyond, _): &&(usize, u64, OpId)| at < op.id.0 && beyond > end;
            if let Some(&(_, beyond, put)) = acknowledged.iter().find(is_missed) {
                let message =
                    format!("a scan ended at {end}, after a write that ended at {beyond}");
                judge.flag(Anomaly::StaleEnd, &[put, op.id], message);
            }
            let ended_ns = op.completion.map_or(u64::MAX, |event| event.time_ns);
            let is_timely = |since_ns: u64| {
                ended_ns.saturating_sub(since_ns) < TOMBSTONE_NS
                    && clocks_true_until.is_none_or(|until_ns| ended_ns < until_ns)
            };
            let is_final = matches!(op.call, Call::FinalScan(..));
            let seen: BTreeMap<_, _> = records.iter().map(|(at, it)| (it.key, *at)).collect();
            let latest: BTreeMap<_, _> =
                log.at.range(..end).map(|(&at, &(write, _))| (write.key, (at, write))).collect();
            for (key, (offset, write)) in latest {
                let Some(&(put, sent_ns, _)) = log.sent.get(&write) else { continue };
                let may_be_hidden = || log.may_hide_tombstone(key, offset, end);
                let (anomaly, what) = match seen.get(&key) {
                    Some(&at) if at == offset => continue,
                    // A reader that takes longer than a tombstone lasts may miss it.
                    Some(_)
                        if !is_final
                            && !is_timely(op.invoked_ns)
                            && (write.deletes || may_be_hidden()) =>
                    {
                        continue;
                    }
                    Some(at) if write.deletes => {
                        (Anomaly::Resurrected, format!("showed offset {at}"))
                    }
                    Some(at) => (Anomaly::LostWrite, format!("showed offset {at}")),
                    None if may_be_hidden() && !is_timely(sent_ns) => continue,
                    None if !write.deletes => (Anomaly::LostWrite, "lacked it".to_owned()),
                    None if is_timely(sent_ns) => (Anomaly::EarlyExpiry, "lacked it".to_owned()),
                    None => {
                        expired.insert(write);
                        continue;
                    }
                };
                let message = format!(
                    "the last of key {key} in partition {partition} before offset {end} is \
                     {write:?} at {offset}, and a scan {what}"
                );
                judge.flag(anomaly, &[put, op.id], message);
            }
            compacted += usize::from((records.len() as u64) < end);
            finals += usize::from(is_final);
        }
    }
    judge.demand("scans with gaps", compacted);
    judge.demand("final scans", finals);
    judge.count("tombstones seen to expire", expired.len());
}
