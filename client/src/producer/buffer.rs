//! Batches that are still being filled, with no I/O.
//!
//! Invariant: a partition's drafts leave in the order they were begun, and only
//! the newest takes more records.

use std::{collections::VecDeque, sync::Arc};

use asof_proto::{
    Offset,
    batch::{BatchBuilder, Record},
};

use super::receipt::{Receipt, Slot};
use crate::{Reason, Refusal};

/// Keyless records stay with one partition for at least this much.
const STICKY_BYTES: usize = 16 << 10;

/// Records that will be one batch.
#[derive(Debug)]
pub struct Draft {
    pub records: BatchBuilder,
    pub ticket: Ticket,
    /// The offset that the first record must get. With one, the draft takes no more.
    pub expected: Option<Offset>,
}

/// What must be done when a batch has its outcome.
#[derive(Debug, Default)]
pub struct Ticket {
    pub slot: Arc<Slot>,
    /// The buffer room to give back.
    pub charged_bytes: usize,
}

#[derive(Debug, Default)]
struct Queue {
    drafts: VecDeque<Draft>,
    last_slot: Option<Arc<Slot>>,
    /// The size of the previous draft, as a guess at the next one's.
    last_bytes: usize,
}

#[derive(Debug)]
pub struct Buffer {
    queues: Vec<Queue>,
    batch_bytes: usize,
    sticky: u32,
    sticky_bytes: usize,
    stopped: Option<Refusal>,
    /// The partition of each draft begun since the driver last looked.
    pub begun: Vec<u32>,
    /// No `Producer` is left.
    pub abandoned: bool,
}

impl Buffer {
    pub fn new(partitions: u32, batch_bytes: usize, sticky: u32) -> Self {
        Self {
            queues: (0..partitions).map(|_| Queue::default()).collect(),
            batch_bytes,
            sticky,
            sticky_bytes: 0,
            stopped: None,
            begun: Vec::new(),
            abandoned: false,
        }
    }

    /// Adds a record, and says whether it began a draft.
    pub fn push(
        &mut self,
        partition: Option<u32>,
        record: &Record,
        charge_bytes: usize,
    ) -> Result<(Receipt, bool), Refusal> {
        if let Some(refusal) = &self.stopped {
            return Err(refusal.clone());
        }
        let partition = partition.unwrap_or_else(|| self.stick(record, charge_bytes));
        let begins = !self.fits(partition, record);
        let queue = &mut self.queues[partition as usize];
        if begins {
            let capacity_bytes = match queue.drafts.is_empty() {
                true => (queue.last_bytes + queue.last_bytes / 4).min(self.batch_bytes),
                false => self.batch_bytes,
            };
            let records = BatchBuilder::with_capacity(capacity_bytes.max(charge_bytes));
            let ticket = Ticket::default();
            queue.last_slot = Some(ticket.slot.clone());
            queue.drafts.push_back(Draft { records, ticket, expected: None });
            self.begun.push(partition);
        }
        let draft = queue.drafts.back_mut().expect("a draft has room or was just begun");
        let receipt = Receipt::new(draft.ticket.slot.clone(), draft.records.count());
        draft.records.push(record);
        draft.ticket.charged_bytes += charge_bytes;
        Ok((receipt, begins))
    }

    /// Adds a conditional batch, which always begins a draft.
    pub fn push_whole(
        &mut self,
        partition: u32,
        expected: Offset,
        records: BatchBuilder,
        charged_bytes: usize,
    ) -> Result<(Receipt, bool), Refusal> {
        if let Some(refusal) = &self.stopped {
            return Err(refusal.clone());
        }
        let (queue, slot) = (&mut self.queues[partition as usize], Arc::<Slot>::default());
        queue.last_slot = Some(slot.clone());
        let ticket = Ticket { slot: slot.clone(), charged_bytes };
        queue.drafts.push_back(Draft { records, ticket, expected: Some(expected) });
        self.begun.push(partition);
        Ok((Receipt::new(slot, 0), true))
    }

    /// The partition's oldest draft, if it is full or `even_partial` is set.
    pub fn take(&mut self, partition: u32, even_partial: bool) -> Option<Draft> {
        let queue = &mut self.queues[partition as usize];
        let size_bytes = queue.drafts.front()?.records.len_bytes();
        if even_partial || queue.drafts.len() > 1 || size_bytes >= self.batch_bytes {
            queue.last_bytes = size_bytes;
            return queue.drafts.pop_front();
        }
        None
    }

    /// Refuses all further records, because of `cause`.
    pub fn stop(&mut self, cause: &Refusal) {
        self.stopped.get_or_insert_with(|| stopped_by(cause));
    }

    /// A receipt from each partition's newest batch.
    pub fn last_receipts(&self) -> Vec<Receipt> {
        let slots = self.queues.iter().filter_map(|queue| queue.last_slot.clone());
        slots.map(|slot| Receipt::new(slot, 0)).collect()
    }

    fn fits(&self, partition: u32, record: &Record) -> bool {
        let newest =
            self.queues[partition as usize].drafts.back().filter(|it| it.expected.is_none());
        newest.is_some_and(|draft| draft.records.len_bytes_with(record) <= self.batch_bytes)
    }

    /// The partition for a keyless record. It changes only between batches.
    fn stick(&mut self, record: &Record, charge_bytes: usize) -> u32 {
        let had_its_turn = self.sticky_bytes >= STICKY_BYTES.min(self.batch_bytes);
        if had_its_turn && !self.fits(self.sticky, record) {
            self.sticky = (self.sticky + 1) % self.queues.len() as u32;
            self.sticky_bytes = 0;
        }
        self.sticky_bytes = self.sticky_bytes.saturating_add(charge_bytes);
        self.sticky
    }
}

/// What a fail-stop producer tells the records that it will not send.
pub fn stopped_by(cause: &Refusal) -> Refusal {
    if cause.reason == Reason::Stopped {
        return cause.clone();
    }
    Refusal::new(Reason::Stopped, format!("another record failed: {}", cause.message))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn push(buffer: &mut Buffer, partition: Option<u32>, value_bytes: usize) {
        let record = Record { value: Some(vec![0; value_bytes].into()), ..Record::default() };
        buffer.push(partition, &record, BatchBuilder::len_bytes_alone(&record)).unwrap();
    }

    fn counts(buffer: &mut Buffer, partition: u32, even_partial: bool) -> Vec<u32> {
        let drafts = std::iter::from_fn(|| buffer.take(partition, even_partial));
        drafts.map(|draft| draft.records.count()).collect()
    }

    #[test]
    fn a_partial_batch_waits_and_a_large_record_travels_alone() {
        let mut buffer = Buffer::new(1, 1000, 0);
        for value_bytes in [400, 400, 400, 5000, 10] {
            push(&mut buffer, Some(0), value_bytes);
        }
        assert_eq!(counts(&mut buffer, 0, false), [2, 1, 1]);
        assert_eq!(counts(&mut buffer, 0, true), [1]);
    }

    #[test]
    fn keyless_records_fill_a_batch_in_each_partition_in_turn() {
        let mut buffer = Buffer::new(3, 1000, 2);
        (0..7).for_each(|_| push(&mut buffer, None, 440));
        assert_eq!(buffer.begun, [2, 0, 1, 2]);
        assert_eq!(counts(&mut buffer, 2, true), [2, 1]);
    }
}
