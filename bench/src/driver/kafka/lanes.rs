//! An idempotent producer's queues, one for each partition, with no I/O.
//!
//! Invariant: a partition's batches reach one node at a time, in order of sequence. Until a
//! node has taken one of them, only one is under way: Kafka takes any sequence from a producer
//! it does not know, so a second batch could overtake a first that was refused.

use std::collections::{BTreeSet, VecDeque};

use asof_proto::batch::{Batch, Stamp, next_sequence};
use bytes::Bytes;

use super::routes::Leaders;

/// The Java client's `max.request.size`.
const MAX_REQUEST_BYTES: usize = 1 << 20;

/// A stamped batch, and what its sender wants back with it.
#[derive(Debug)]
pub struct Parcel<T> {
    pub partition: u32,
    pub bytes: Bytes,
    pub tag: T,
    number: u64,
}

struct Lane<T> {
    queue: VecDeque<Parcel<T>>,
    sequence: i32,
    under_way: u32,
    node: usize,
    is_flowing: bool,
    is_resting: bool,
}

pub struct Lanes<T> {
    lanes: Vec<Lane<T>>,
    /// Those with a queue.
    waiting: BTreeSet<u32>,
    resting: Vec<u32>,
    producer: (i64, i16),
    numbered: u64,
}

impl<T> Lanes<T> {
    pub fn new(partitions: u32, producer: (i64, i16)) -> Self {
        let lane = |_| Lane {
            queue: VecDeque::new(),
            sequence: 0,
            under_way: 0,
            node: 0,
            is_flowing: false,
            is_resting: false,
        };
        let lanes = (0..partitions).map(lane).collect();
        Self { lanes, waiting: BTreeSet::new(), resting: Vec::new(), producer, numbered: 0 }
    }

    pub fn push(&mut self, partition: u32, batch: &Batch, now_ms: i64, tag: T) {
        let (lane, (id, epoch)) = (&mut self.lanes[partition as usize], self.producer);
        let bytes = restamp(batch, Stamp { id, epoch, sequence: lane.sequence }, now_ms);
        lane.sequence = next_sequence(lane.sequence, batch.count());
        self.numbered += 1;
        lane.queue.push_back(Parcel { partition, bytes, tag, number: self.numbered });
        self.waiting.insert(partition);
    }

    /// A request's worth for `node`: the oldest batch of each partition that can go there.
    pub fn take(&mut self, node: usize, leaders: &Leaders) -> Vec<Parcel<T>> {
        let (mut parcels, mut bytes) = (Vec::new(), 0);
        self.waiting.retain(|&partition| {
            let lane = &mut self.lanes[partition as usize];
            let is_open = lane.under_way == 0 || (lane.is_flowing && lane.node == node);
            let can_go = leaders.get(partition as usize) == Some(&Some(node)) && !lane.is_resting;
            let fits =
                |it: &mut Parcel<T>| bytes == 0 || bytes + it.bytes.len() <= MAX_REQUEST_BYTES;
            if can_go
                && is_open
                && let Some(parcel) = lane.queue.pop_front_if(fits)
            {
                (lane.node, lane.under_way) = (node, lane.under_way + 1);
                bytes += parcel.bytes.len();
                parcels.push(parcel);
            }
            !lane.queue.is_empty()
        });
        parcels
    }

    pub fn committed(&mut self, parcel: &Parcel<T>) {
        let lane = &mut self.lanes[parcel.partition as usize];
        lane.under_way -= 1;
        lane.is_flowing |= lane.under_way == 0;
    }

    /// Puts a batch back in its place. Its partition rests until `wake`.
    pub fn failed(&mut self, parcel: Parcel<T>) {
        self.waiting.insert(parcel.partition);
        let lane = &mut self.lanes[parcel.partition as usize];
        if !lane.is_resting {
            self.resting.push(parcel.partition);
        }
        (lane.under_way, lane.is_flowing, lane.is_resting) = (lane.under_way - 1, false, true);
        lane.queue.insert(lane.queue.partition_point(|it| it.number < parcel.number), parcel);
    }

    pub fn wake(&mut self) {
        self.resting.drain(..).for_each(|it| self.lanes[it as usize].is_resting = false);
    }

    /// Whether a partition is resting, or has a queue and no leader.
    pub fn is_troubled(&self, leaders: &Leaders) -> bool {
        let is_lost =
            |&partition: &u32| leaders.get(partition as usize).is_none_or(Option::is_none);
        !self.resting.is_empty() || self.waiting.iter().any(is_lost)
    }
}

/// A copy of `batch` from this producer at this time. Its records have no times of their own.
fn restamp(batch: &Batch, stamp: Stamp, now_ms: i64) -> Bytes {
    let mut bytes = batch.bytes().to_vec();
    bytes[27..35].copy_from_slice(&now_ms.to_be_bytes());
    bytes[35..43].copy_from_slice(&now_ms.to_be_bytes());
    bytes[43..51].copy_from_slice(&stamp.id.to_be_bytes());
    bytes[51..53].copy_from_slice(&stamp.epoch.to_be_bytes());
    bytes[53..57].copy_from_slice(&stamp.sequence.to_be_bytes());
    let checksum = crc32c::crc32c(&bytes[21..]);
    bytes[17..21].copy_from_slice(&checksum.to_be_bytes());
    bytes.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::load::Payload;

    fn lanes(partitions: &[u32]) -> Lanes<usize> {
        let (mut lanes, payload) = (Lanes::new(3, (7, 2)), Payload::events(8, None).unwrap());
        for (tag, &partition) in partitions.iter().enumerate() {
            lanes.push(partition, &payload.variants[0].batch, 1234, tag);
        }
        lanes
    }

    fn tags(parcels: &[Parcel<usize>]) -> Vec<usize> {
        parcels.iter().map(|parcel| parcel.tag).collect()
    }

    #[test]
    fn a_request_has_one_valid_batch_of_each_partition_that_its_node_leads() {
        let (mut lanes, leaders) = (lanes(&[0, 0, 1, 2]), vec![Some(0), Some(1), Some(0)]);
        let first = lanes.take(0, &leaders);
        assert_eq!(tags(&first), [0, 3]);
        assert!(lanes.take(0, &leaders).is_empty());
        lanes.committed(&first[0]);
        let second = Batch::parse(lanes.take(0, &leaders).remove(0).bytes).unwrap();
        assert_eq!(second.validate(), Ok(1234));
        assert_eq!(second.stamp(), Some(Stamp { id: 7, epoch: 2, sequence: 8 }));
    }

    #[test]
    fn failed_batches_go_again_in_order_once_none_is_under_way() {
        let (mut lanes, old, new) = (lanes(&[0; 4]), vec![Some(0)], vec![Some(1)]);
        let first = lanes.take(0, &old).remove(0);
        lanes.committed(&first);
        let [second, third] = [(); 2].map(|()| lanes.take(0, &old).remove(0));
        lanes.failed(second);
        lanes.wake();
        assert!(lanes.take(1, &new).is_empty());
        lanes.failed(third);
        assert!(lanes.is_troubled(&new) && lanes.take(1, &new).is_empty());
        lanes.wake();
        for tag in 1..4 {
            let again = lanes.take(1, &new);
            assert_eq!(tags(&again), [tag]);
            lanes.committed(&again[0]);
        }
    }
}
