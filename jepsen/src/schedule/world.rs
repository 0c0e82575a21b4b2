//! What the actions so far imply about each partition's quorum.
//!
//! Invariant: both answers err towards "not sure". A partition is surely frozen
//! only if no replica could be heard by a majority, and surely live only if a
//! majority is unharmed and wholly connected. Between them nothing is demanded.

use std::collections::BTreeSet;

use super::{Action, Link, Order};

/// Whether the partitions are on the nodes that they were created on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Whereabouts {
    Home,
    Away,
    Returning,
}

/// The state of the nodes and links, as far as the harness has caused it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct World {
    nodes: u32,
    replicas: Vec<Vec<u32>>,
    /// Dead or paused.
    halted: BTreeSet<u32>,
    /// Running on a full or hung disk, or not yet known to be repaired.
    impaired: BTreeSet<u32>,
    /// By partition: wiped, with no quorum since that could have taken them back.
    voteless: Vec<BTreeSet<u32>>,
    cut: BTreeSet<Link>,
    whereabouts: Whereabouts,
}

impl World {
    /// A whole cluster of nodes 1 to `nodes`, with these replicas for each partition.
    pub fn new(nodes: u32, replicas: Vec<Vec<u32>>) -> Self {
        let voteless = vec![BTreeSet::new(); replicas.len()];
        let (halted, impaired, cut) = Default::default();
        Self { nodes, replicas, halted, impaired, voteless, cut, whereabouts: Whereabouts::Home }
    }

    /// Takes an action into account.
    pub fn apply(&mut self, action: &Action) {
        match action {
            Action::Kill(nodes) | Action::CutPower(nodes) | Action::Pause(nodes) => {
                self.halted.extend(nodes)
            }
            Action::Stop(node) => self.halted.extend([node]),
            Action::Start(nodes) | Action::Resume(nodes) => {
                self.halted.retain(|n| !nodes.contains(n))
            }
            Action::Cut(_, links) => self.cut.extend(links),
            Action::HealNetwork => self.cut.clear(),
            Action::Damage { node, .. } | Action::HangDisk(node) => self.impaired.extend([node]),
            Action::FillDisks(nodes) => self.impaired.extend(nodes),
            Action::FreeDisks(_) | Action::ThawDisk(_) | Action::ExpectRepair => {
                self.impaired.clear()
            }
            Action::Wipe(node) => {
                self.impaired.insert(*node);
                self.voteless.iter_mut().for_each(|voteless| voteless.extend([node]));
            }
            Action::Order(_, Order::Restore) => self.whereabouts = Whereabouts::Returning,
            Action::Order(..) => self.whereabouts = Whereabouts::Away,
            Action::ExpectSettled(_) if self.whereabouts == Whereabouts::Returning => {
                self.whereabouts = Whereabouts::Home
            }
            _ => {}
        }
        for partition in 0..self.replicas.len() {
            if !self.surely_frozen(partition as u32) {
                self.voteless[partition].clear();
            }
        }
    }

    /// The nodes that are neither dead nor paused.
    pub fn running(&self) -> Vec<u32> {
        (1..=self.nodes).filter(|node| !self.halted.contains(node)).collect()
    }

    /// Each partition's first nodes.
    pub fn replicas(&self) -> &[Vec<u32>] {
        &self.replicas
    }

    /// Whether no node and no link is harmed.
    pub fn is_whole(&self) -> bool {
        self.halted.is_empty() && self.impaired.is_empty() && self.cut.is_empty()
    }

    /// Whether the partition cannot have a leader with a quorum.
    pub fn surely_frozen(&self, partition: u32) -> bool {
        let (replicas, voteless) =
            (&self.replicas[partition as usize], &self.voteless[partition as usize]);
        let voters =
            || replicas.iter().filter(|n| !self.halted.contains(n) && !voteless.contains(n));
        let parted = |a, b| self.cut.contains(&(a, b)) && self.cut.contains(&(b, a));
        self.whereabouts == Whereabouts::Home
            && voters().all(|&leader| {
                voters().filter(|&&n| !parted(leader, n)).count() <= replicas.len() / 2
            })
    }

    /// Whether the partition must be able to commit.
    pub fn surely_live(&self, partition: u32) -> bool {
        if self.whereabouts != Whereabouts::Home {
            return self.is_whole();
        }
        let replicas = &self.replicas[partition as usize];
        (0..1u32 << replicas.len()).any(|subset| {
            let members = || {
                (0..).zip(replicas).filter(move |(bit, _)| subset >> bit & 1 == 1).map(|(_, &n)| n)
            };
            members().count() > replicas.len() / 2
                && members().all(|n| !self.halted.contains(&n) && !self.impaired.contains(&n))
                && members().all(|a| members().all(|b| !self.cut.contains(&(a, b))))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{super::Cut, *};

    fn after(actions: &[Action]) -> (bool, bool) {
        let mut world = World::new(5, vec![vec![1, 2, 3]]);
        actions.iter().for_each(|action| world.apply(action));
        (world.surely_live(0), world.surely_frozen(0))
    }

    const LIVE: (bool, bool) = (true, false);
    const FROZEN: (bool, bool) = (false, true);
    const UNSURE: (bool, bool) = (false, false);

    #[test]
    fn only_replicas_count() {
        assert_eq!(after(&[Action::Kill(vec![3, 4, 5])]), LIVE);
        assert_eq!(after(&[Action::Pause(vec![2, 3])]), FROZEN);
    }

    #[test]
    fn a_link_cut_one_way_settles_nothing() {
        let cut = |links| after(&[Action::Kill(vec![3]), Action::Cut(Cut::Stall, links)]);
        assert_eq!(cut(vec![(1, 2)]), UNSURE);
        assert_eq!(cut(vec![(1, 2), (2, 1)]), FROZEN);
    }

    #[test]
    fn a_wiped_node_has_no_vote_until_a_quorum_could_have_returned_it() {
        let wiped = [Action::Kill(vec![1, 2]), Action::Wipe(2), Action::Start(vec![2])];
        assert_eq!(after(&wiped), FROZEN);
        let and_back = [Action::Start(vec![1]), Action::Kill(vec![1])];
        assert_eq!(after(&[&wiped[..], &and_back].concat()), UNSURE);
    }
}
