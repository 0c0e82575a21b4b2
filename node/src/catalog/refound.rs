//! The metadata group's rule for beginning a partition again. No I/O.
//!
//! Invariant: a partition is given a new founder only if its placement and its holders are still
//! those that were found to have no copy, and every disk that they had before is fenced with it.

use asof_log::LogId;
use asof_proto::v1::{Reason, Refusal};

use crate::wire::{ClusterRecord, Incarnation, Placement, Refound, TopicRecord};

impl ClusterRecord {
    /// The incarnation that the record has for a node.
    pub(crate) fn incarnation(&self, node: u32) -> Option<Incarnation> {
        self.node(node).map(|it| Incarnation { node, incarnation: it.incarnation })
    }

    pub(super) fn refound(
        &mut self,
        topic: &mut TopicRecord,
        partition: u32,
        command: &Refound,
    ) -> Result<(), Refusal> {
        let mut placement = topic.placement(partition);
        let is_current = |it: &Incarnation| self.incarnation(it.node) == Some(*it);
        let founder = command.founder.filter(|founder| {
            placement.epoch == command.epoch
                && command.holders.iter().chain([founder]).all(is_current)
        });
        let changed = || Refusal::new(Reason::Busy, "the nodes have just changed; try again");
        placement.refound(founder.ok_or_else(changed)?);
        topic.set_placements(&[(partition, placement)].into());
        for &Incarnation { node, incarnation: current } in &command.holders {
            let former = self.node(node).map(|it| it.former.clone()).unwrap_or_default();
            for incarnation in former.into_iter().filter(|&it| it != current) {
                self.fence(Incarnation { node, incarnation });
            }
        }
        Ok(())
    }
}

impl Placement {
    /// Sets out for the same goal, from a new log that `founder` alone holds.
    fn refound(&mut self, founder: Incarnation) {
        self.strays = self.holders().into_iter().filter(|&node| node != founder.node).collect();
        self.floor = Some(asof_raft::floor_anew(self.floor.map(LogId::from)).into());
        (self.from, self.founder, self.epoch) = (vec![founder.node], Some(founder), self.epoch + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::{Floor, Member, NodeRecord};

    fn lost() -> (ClusterRecord, TopicRecord, Refound) {
        let node = |id, former| NodeRecord { id, incarnation: 9, former, ..<_>::default() };
        let nodes = vec![node(1, Vec::new()), node(2, vec![7, 9])];
        let cluster = ClusterRecord { nodes, ..<_>::default() };
        let nodes = vec![Member { node: 2, incarnation: 7 }];
        let topic = TopicRecord { partitions: 1, replicas: 1, nodes, ..<_>::default() };
        let holders = Vec::from_iter(cluster.incarnation(2));
        let command = Refound { founder: cluster.incarnation(1), holders, ..<_>::default() };
        (cluster, topic, command)
    }

    #[test]
    fn the_old_disks_are_fenced_and_the_founder_is_named_until_the_goal_is_reached() {
        let (mut cluster, mut topic, command) = lost();
        cluster.refound(&mut topic, 0, &command).unwrap();
        assert_eq!(cluster.fenced, [Incarnation { node: 2, incarnation: 7 }]);
        let mut placement = topic.placement(0);
        assert_eq!((placement.holders(), placement.founder), (vec![2, 1], command.founder));
        assert!(cluster.refound(&mut topic, 0, &command).is_err(), "a repeat changes nothing");
        placement.arrive(Floor::default());
        assert_eq!((placement.holders(), placement.founder), (vec![2], None));
    }

    #[test]
    fn a_disk_that_has_come_back_meanwhile_prevents_it() {
        let (mut cluster, mut topic, command) = lost();
        cluster.nodes[1].incarnation = 7;
        assert!(cluster.refound(&mut topic, 0, &command).is_err());
        assert_eq!((cluster.fenced.len(), topic.placement(0).founder), (0, None));
    }
}
