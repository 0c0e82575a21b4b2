//! Group commit: one frame and one sync for everything that is waiting.
//!
//! Invariant: a large entry is durable in its segment before the frame that describes it is
//! written, and a change is reported only once its frame is synced.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use crate::error::duplicate;
use crate::ledger::{Dirty, Ledger};
use crate::live::Group;
use crate::queue::Item;
use crate::record::{Change, Record};
use crate::segment::SegmentId;
use crate::shared::Shared;
use crate::staging::Staging;
use crate::types::LogIndex;

/// A round writes at most this many frames' worth of large entries, so small ones wait little.
const DIRECT_FRAMES: usize = 8;

pub(crate) struct Writer {
    shared: Arc<Shared>,
    staging: Staging,
}

/// An entry or a purge that moves a group's durable index.
struct Advance<'a> {
    group: &'a Group,
    index: LogIndex,
    segment: Option<SegmentId>,
}

impl Writer {
    pub fn new(shared: Arc<Shared>) -> Self {
        Self { staging: Staging::new(&shared.options), shared }
    }

    /// Does one group commit. False if nothing waits, or the journal needs a checkpoint first.
    pub fn round(&mut self) -> bool {
        let shared = self.shared.clone();
        let healthy = shared.check();
        if shared.queue.lock().items.is_empty() || healthy.is_ok() && !shared.journal_has_room() {
            return false;
        }
        shared.queue_hints();
        let mut items = self.take_items();
        let backlog_bytes = items.iter().map(Item::backlog_bytes).sum();
        let result = healthy.and_then(|()| self.commit(&mut items)).and_then(|()| shared.check());
        if let Err(error) = &result {
            shared.fail(error);
        }
        shared.refresh_free_bytes();
        shared.gauges.backlog_bytes.fetch_sub(backlog_bytes, Relaxed);
        shared.gauges.pending.fetch_sub(items.len() as u64, Relaxed);
        shared.files.advance();
        for Item { done, refusal, .. } in items {
            let Some(done) = done else { continue };
            done(refusal.or(result.as_ref().err().map(duplicate)).map_or(Ok(()), Err));
        }
        true
    }

    /// What a quiet moment is for: makes the commit hints and the last seal durable.
    pub fn settle(&mut self) {
        let shared = self.shared.clone();
        shared.queue_hints();
        self.round();
        shared.gauges.settling.store(true, Relaxed);
        let synced =
            shared.check().and_then(|()| shared.ledger.lock().journal.sync_seal(&shared.files));
        shared.gauges.settling.store(false, Relaxed);
        if let Err(error) = synced {
            shared.fail(&error);
        }
    }

    fn take_items(&self) -> Vec<Item> {
        let limit = self.shared.options.frame_bytes();
        let (mut frame_bytes, mut direct_bytes) = (0, 0);
        let mut queue = self.shared.queue.lock();
        let fits = |item: &&Item| {
            frame_bytes += item.record.as_ref().map_or(0, Record::frame_bytes);
            direct_bytes += item.record.as_ref().map_or(0, Record::direct_bytes);
            frame_bytes <= limit && direct_bytes <= DIRECT_FRAMES * limit
        };
        let count = queue.items.iter().take_while(fits).count().max(1).min(queue.items.len());
        queue.items.drain(..count).collect()
    }

    fn commit(&mut self, items: &mut [Item]) -> io::Result<()> {
        if items.iter().all(|item| item.record.is_none()) {
            return Ok(());
        }
        let shared = self.shared.clone();
        let mut ledger = shared.ledger.lock();
        let result = self.write(&mut ledger, items);
        if let Err(error) = &result {
            // The ledger is now ahead of the disk: no checkpoint may take it for durable.
            ledger.poison = Some(duplicate(error));
        }
        result
    }

    fn write(&mut self, ledger: &mut Ledger, items: &mut [Item]) -> io::Result<()> {
        let (mut records, mut bodies, mut advances) = (Vec::new(), Vec::new(), Vec::new());
        let (mut direct, mut garbage, mut dropped) = (BTreeMap::new(), Vec::new(), Vec::new());
        let mut doubtless = BTreeMap::new();
        for Item { record, group, ticket, body, .. } in items {
            let Some(record) = record.take() else { continue };
            let place = ledger.manifest.apply(&record, &mut dropped);
            bodies.extend(body.take());
            if let Some(group) = &*group {
                garbage.extend(dropped.drain(..).map(|dropped| (group.clone(), dropped)));
                if let Some((place, append)) = place.zip(record.append()) {
                    let set = if append.direct { &mut direct } else { &mut ledger.dirty };
                    let dirty = set.entry(group.birth).or_insert_with(|| Dirty {
                        group: group.clone(),
                        through: *ticket,
                        segments: BTreeSet::new(),
                    });
                    dirty.through = *ticket;
                    dirty.segments.insert(place.segment);
                    let (index, segment) = (append.head.id.index, Some(place.segment));
                    advances.push(Advance { group, index, segment });
                } else if let Record::Change(_, Change::Purge(id)) = record {
                    advances.push(Advance { group, index: id.index, segment: None });
                }
                if ledger.manifest.groups.get(&group.id).is_some_and(|state| state.doubt.is_none())
                {
                    doubtless.insert(group.birth, group);
                }
            }
            records.push(record);
        }
        self.write_direct(&direct)?;

        let shared = &self.shared;
        // Losing a frame of hints alone loses nothing, so it needs no second copy.
        let needs_seal = records.iter().any(|r| !matches!(r, Record::Change(_, Change::Commit(_))));
        ledger.journal.commit(&shared.files, ledger.manifest.next_frame, records, &bodies)?;
        ledger.manifest.next_frame += 1;
        if needs_seal {
            ledger.journal.seal(&shared.files, ledger.manifest.next_frame)?;
        }
        shared.gauges.journal_head.store(ledger.journal.head, SeqCst);

        for Advance { group, index, segment } in advances {
            let mut live = group.live.lock();
            if !live.removed && segment.is_none_or(|segment| live.state.holds(segment, index)) {
                live.durable = live.durable.max(Some(index));
            }
        }
        doubtless.values().for_each(|group| group.live.lock().state.doubt = None);
        if !garbage.is_empty() || shared.journal_is_filling() {
            shared.ask_checkpointer(|queue| queue.garbage.extend(garbage));
        }
        Ok(())
    }

    /// Writes all the large entries, then syncs their segments and any new names.
    fn write_direct(&mut self, direct: &BTreeMap<u64, Dirty>) -> io::Result<()> {
        for dirty in direct.values() {
            self.shared.write_out(&dirty.group, dirty.through, &mut self.staging)?;
        }
        let mut unnamed = BTreeSet::new();
        for dirty in direct.values() {
            unnamed.extend(dirty.sync(&self.shared.files)?);
        }
        self.shared.files.sync_names(&unnamed)?;
        direct.values().for_each(Dirty::note_named);
        Ok(())
    }
}
