//! Where each partition belongs, once that differs from how it was dealt. No I/O.
//!
//! Invariant: a partition's holders include every node that may be a member of its group. A node
//! leaves them only when the group's leader reports that the goal has been reached.
//!
//! A topic's row is decoded for every request, so its placements are one run of bytes that is
//! not parsed until a partition is asked for: a count, where each placement ends, and then the
//! placements. The numbers take four bytes, least significant first.

use std::collections::BTreeMap;

use asof_log::{LogId, LogIndex, Term};
use asof_proto::NodeId;
use prost::Message;

use crate::wire::{Floor, PartitionName, Placement, TopicRecord};

fn number(table: &[u8], place: usize) -> Option<usize> {
    Some(u32::from_le_bytes(*table.get(place * 4..)?.first_chunk()?) as usize)
}

impl TopicRecord {
    pub(crate) fn name_of(&self, partition: u32) -> PartitionName {
        PartitionName { topic: self.name.clone(), topic_id: self.id, partition }
    }

    /// A partition's placement as it is stored: nothing, unless it has moved.
    pub(crate) fn placed_bytes(&self, partition: u32) -> &[u8] {
        let (table, index) = (&self.placed[..], partition as usize);
        let find = || {
            let count = number(table, 0).filter(|&count| index < count)?;
            let start = if index == 0 { 0 } else { number(table, index)? };
            table.get((count + 1) * 4..)?.get(start..number(table, index + 1)?)
        };
        find().unwrap_or_default()
    }

    pub(crate) fn placement(&self, partition: u32) -> Placement {
        let mut placement = Placement::decode(self.placed_bytes(partition)).unwrap_or_default();
        if placement.goal.is_empty() {
            placement.goal = self.founders(partition).iter().map(|it| it.node.0).collect();
        }
        placement
    }

    pub(crate) fn set_placements(&mut self, changed: &BTreeMap<u32, Placement>) {
        let (mut table, mut placements) = (self.partitions.to_le_bytes().to_vec(), Vec::new());
        for partition in 0..self.partitions {
            match changed.get(&partition) {
                Some(placement) => placements.extend(placement.encode_to_vec()),
                None => placements.extend(self.placed_bytes(partition)),
            }
            table.extend((placements.len() as u32).to_le_bytes());
        }
        table.extend(placements);
        self.placed = table.into();
    }

    /// The nodes that hold a partition, the preferred leader first and any that are leaving last.
    pub(crate) fn holders(&self, partition: u32) -> Vec<NodeId> {
        self.placement(partition).holders().into_iter().map(NodeId).collect()
    }
}

impl Placement {
    pub(crate) fn is_moving(&self) -> bool {
        !self.from.is_empty()
    }

    pub(crate) fn holders(&self) -> Vec<u32> {
        let mut holders = self.goal.clone();
        for node in self.from.iter().chain(&self.strays) {
            if !holders.contains(node) {
                holders.push(*node);
            }
        }
        holders
    }

    pub(crate) fn arriving(&self) -> impl Iterator<Item = u32> {
        self.goal.iter().copied().filter(|node| self.is_moving() && !self.from.contains(node))
    }

    pub(crate) fn leaving(&self) -> impl Iterator<Item = u32> {
        self.holders().into_iter().skip(self.goal.len())
    }

    /// Sets out for `goal`, even if that is where it is.
    pub(crate) fn aim(&mut self, goal: Vec<u32>) {
        let holders = self.holders();
        if !self.is_moving() {
            self.from = self.goal.clone();
        }
        self.strays = holders.into_iter().filter(|node| !self.from.contains(node)).collect();
        (self.goal, self.epoch) = (goal, self.epoch + 1);
    }

    pub(crate) fn arrive(&mut self, floor: Floor) {
        (self.from, self.strays, self.floor) = (Vec::new(), Vec::new(), Some(floor));
        self.founder = None;
    }
}

impl From<LogId> for Floor {
    fn from(id: LogId) -> Self {
        Self { term: id.term.0, index: id.index.0 }
    }
}

impl From<Floor> for LogId {
    fn from(floor: Floor) -> Self {
        Self { term: Term(floor.term), index: LogIndex(floor.index) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::Member;

    #[test]
    fn a_node_holds_a_partition_until_a_goal_without_it_is_reached() {
        let mut placement = Placement { goal: vec![1, 2, 3], ..Placement::default() };
        placement.aim(vec![1, 2, 4]);
        placement.aim(vec![5, 1, 2]);
        assert_eq!(placement.holders(), [5, 1, 2, 3, 4]);
        assert_eq!(placement.arriving().collect::<Vec<_>>(), [5]);
        assert_eq!(placement.leaving().collect::<Vec<_>>(), [3, 4]);
        placement.arrive(Floor::default());
        assert_eq!((placement.holders(), placement.epoch), (vec![5, 1, 2], 2));
    }

    #[test]
    fn a_placement_changes_its_own_partition_and_no_other() {
        let nodes = (1..=3).map(|node| Member { node, incarnation: 0 }).collect();
        let mut topic = TopicRecord { partitions: 3, replicas: 1, nodes, ..<_>::default() };
        let at = |node| Placement { goal: vec![node], ..Placement::default() };
        topic.set_placements(&[(2, at(9))].into());
        topic.partitions = 5;
        assert_eq!(topic.holders(4), [NodeId(2)]);
        topic.set_placements(&[(0, at(7)), (3, at(8))].into());
        assert_eq!([0, 1, 2, 3, 4].map(|p| topic.holders(p)[0].0), [7, 2, 9, 8, 2]);
    }
}
