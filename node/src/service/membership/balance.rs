//! Which partitions should move next, and where to. No I/O.
//!
//! Invariant: every move either does what an operator asked for, or makes the spread over racks,
//! the replicas or the leaders strictly more even, in that order of importance. So moves end.

use std::collections::BTreeMap;

use crate::wire::Placement;

/// Moves that are under way at once, in the whole cluster.
const MAX_MOVES: usize = 16;
/// Nodes whose replicas differ by no more than this, or than a sixteenth, count as even.
const SLACK: usize = 2;

/// A node that may be given replicas.
pub(super) struct Site<'a> {
    pub rack: &'a str,
    pub is_up: bool,
}

/// Each kind is evened out by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Class {
    Metadata,
    Coordinator,
    Topic,
}

pub(super) struct Load {
    pub class: Class,
    pub placement: Placement,
    pub wanted: usize,
    pub is_led: bool,
}

struct Balance<'a> {
    sites: &'a BTreeMap<u32, Site<'a>>,
    replicas: BTreeMap<(Class, u32), usize>,
    leads: BTreeMap<(Class, u32), usize>,
}

/// One reason to move a partition, and the goal that it gives.
type Step = fn(&Balance<'_>, &Load) -> Option<Vec<u32>>;

impl Load {
    /// Whether it has a replica on a node that must lose it, or the wrong number of them.
    pub(super) fn must_move(&self, is_active: impl Fn(u32) -> bool) -> bool {
        let goal = &self.placement.goal;
        goal.len() != self.wanted || !goal.iter().all(|&node| is_active(node))
    }
}

/// New goals, by index in `loads`. Unless `is_evening`, only for the partitions that must move.
pub(super) fn plan(
    sites: &BTreeMap<u32, Site<'_>>,
    loads: &[Load],
    is_evening: bool,
) -> BTreeMap<usize, Vec<u32>> {
    let mut balance = Balance { sites, replicas: BTreeMap::new(), leads: BTreeMap::new() };
    loads.iter().for_each(|load| balance.count(load.class, &load.placement.goal, 1));
    let must_move = |load: &Load| load.must_move(|node| sites.contains_key(&node));
    // A move that waits for a node or a leader holds up no other.
    let is_under_way = |load: &&Load| {
        let is_stalled = load.placement.arriving().any(|node| !balance.is_up(node));
        load.placement.is_moving() && load.is_led && !is_stalled
    };
    let mut room = MAX_MOVES.saturating_sub(loads.iter().filter(is_under_way).count());
    let is_evening =
        is_evening && sites.values().all(|site| site.is_up) && !loads.iter().any(must_move);

    let mut goals = BTreeMap::new();
    let steps: &[Step] = match is_evening {
        true => &[|it, load| it.spread(load), |it, load| it.shed(load), |it, load| it.relead(load)],
        false => &[|it, load| it.refill(load)],
    };
    for step in steps {
        for (index, load) in loads.iter().enumerate().filter(|(_, load)| load.is_led) {
            let is_moving = load.placement.is_moving();
            let is_free = match is_evening {
                true => room > 0 && !is_moving && !load.placement.pinned,
                false => must_move(load) && (room > 0 || is_moving),
            };
            if let Some(goal) =
                (is_free && !goals.contains_key(&index)).then(|| step(&balance, load)).flatten()
            {
                balance.count(load.class, &load.placement.goal, -1);
                balance.count(load.class, &goal, 1);
                goals.insert(index, goal);
                room = room.saturating_sub(1);
            }
        }
    }
    goals
}

impl Balance<'_> {
    fn count(&mut self, class: Class, goal: &[u32], change: isize) {
        let add = |counts: &mut BTreeMap<_, usize>, node: &u32| {
            let count = counts.entry((class, *node)).or_default();
            *count = count.saturating_add_signed(change);
        };
        goal.iter().for_each(|node| add(&mut self.replicas, node));
        goal.iter().take(1).for_each(|node| add(&mut self.leads, node));
    }

    fn is_up(&self, node: u32) -> bool {
        self.sites.get(&node).is_some_and(|site| site.is_up)
    }

    fn held(&self, class: Class, node: u32) -> usize {
        self.replicas.get(&(class, node)).copied().unwrap_or(0)
    }

    /// How many of `others` are in the rack of `node`.
    fn crowd(&self, node: u32, others: &[u32]) -> usize {
        let rack = |node: &u32| self.sites.get(node).map(|site| site.rack);
        others.iter().filter(|other| **other != node && rack(other) == rack(&node)).count()
    }

    /// The best node to hold a partition beside `others`.
    fn best(&self, class: Class, others: &[u32]) -> Option<u32> {
        let free = self.sites.keys().copied().filter(|it| self.is_up(*it) && !others.contains(it));
        free.min_by_key(|&node| (self.crowd(node, others), self.held(class, node)))
    }

    /// The goal without the nodes that are going, and with as many replicas as are wanted.
    fn refill(&self, load: &Load) -> Option<Vec<u32>> {
        let old = &load.placement.goal;
        let mut goal: Vec<u32> =
            old.iter().copied().filter(|it| self.sites.contains_key(it)).collect();
        while goal.len() > load.wanted {
            let burden = |&node: &u32| {
                (!self.is_up(node), self.crowd(node, &goal), self.held(load.class, node))
            };
            let worst = goal.iter().copied().max_by_key(burden)?;
            goal.retain(|&node| node != worst);
        }
        let mut has_lost_its_leader = goal.first() != old.first();
        while goal.len() < load.wanted {
            let place = if std::mem::take(&mut has_lost_its_leader) { 0 } else { goal.len() };
            goal.insert(place, self.best(load.class, &goal)?);
        }
        Some(goal)
    }

    /// The goal with one node replaced by the best other, if `is_better` says so of the two and
    /// the nodes that stay. The fullest node is tried first.
    fn swap(&self, load: &Load, is_better: impl Fn(u32, u32, &[u32]) -> bool) -> Option<Vec<u32>> {
        let goal = &load.placement.goal;
        let exchange = |&from: &u32| {
            let others: Vec<u32> = goal.iter().copied().filter(|&node| node != from).collect();
            let to = self.best(load.class, &others)?;
            is_better(from, to, &others).then_some((from, to))
        };
        let (from, to) = goal
            .iter()
            .filter_map(exchange)
            .max_by_key(|&(from, _)| self.held(load.class, from))?;
        Some(goal.iter().map(|&node| if node == from { to } else { node }).collect())
    }

    fn spread(&self, load: &Load) -> Option<Vec<u32>> {
        self.swap(load, |from, to, others| self.crowd(to, others) < self.crowd(from, others))
    }

    fn shed(&self, load: &Load) -> Option<Vec<u32>> {
        self.swap(load, |from, to, _| {
            let (more, less) = (self.held(load.class, from), self.held(load.class, to));
            more > less + SLACK.max(less / 16)
        })
    }

    fn relead(&self, load: &Load) -> Option<Vec<u32>> {
        let leads = |node: u32| self.leads.get(&(load.class, node)).copied().unwrap_or(0);
        let mut goal = load.placement.goal.clone();
        let least = (0..goal.len()).min_by_key(|&place| leads(goal[place]))?;
        (load.class == Class::Topic && leads(goal[0]) > leads(goal[least]) + 1).then(|| {
            goal.swap(0, least);
            goal
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sites<'a>(racks: &[(u32, &'a str)]) -> BTreeMap<u32, Site<'a>> {
        racks.iter().map(|&(node, rack)| (node, Site { rack, is_up: true })).collect()
    }

    /// Partitions dealt to nodes 1, 2 and 3.
    fn dealt(count: u32) -> Vec<Load> {
        let load = |p: u32| Load {
            class: Class::Topic,
            placement: Placement {
                goal: (0..3).map(|n| (p + n) % 3 + 1).collect(),
                ..<_>::default()
            },
            wanted: 3,
            is_led: true,
        };
        (0..count).map(load).collect()
    }

    /// Makes every move that is planned, and returns how many replicas that copied.
    fn settle(sites: &BTreeMap<u32, Site<'_>>, loads: &mut [Load]) -> usize {
        let mut copied = 0;
        for _ in 0..1000 {
            let goals = plan(sites, loads, true);
            assert!(goals.len() <= MAX_MOVES);
            if goals.is_empty() {
                return copied;
            }
            for (index, goal) in goals {
                let old = std::mem::replace(&mut loads[index].placement.goal, goal.clone());
                copied += goal.iter().filter(|node| !old.contains(node)).count();
            }
        }
        panic!("the moves never end");
    }

    fn tally(loads: &[Load], node: u32) -> (usize, usize) {
        let goals = || loads.iter().map(|load| &load.placement.goal);
        (
            goals().filter(|it| it.contains(&node)).count(),
            goals().filter(|it| it[0] == node).count(),
        )
    }

    #[test]
    fn new_nodes_get_their_share_with_little_copying_and_give_it_back() {
        let mut loads = dealt(100);
        let five = sites(&[1, 2, 3, 4, 5].map(|node| (node, "")));
        assert!(settle(&five, &mut loads) <= 125);
        for node in 1..=5 {
            let (replicas, leads) = tally(&loads, node);
            assert!(replicas.abs_diff(60) <= 3 && leads.abs_diff(20) <= 1, "{replicas} {leads}");
        }
        settle(&sites(&[3, 4, 5].map(|node| (node, ""))), &mut loads);
        assert_eq!([1, 2, 3, 4, 5].map(|node| tally(&loads, node).0), [0, 0, 100, 100, 100]);
    }

    #[test]
    fn racks_come_before_load() {
        let mut loads = dealt(30);
        settle(&sites(&[(1, "a"), (2, "a"), (3, "b"), (4, "c"), (5, "a")]), &mut loads);
        assert_eq!((tally(&loads, 3).0, tally(&loads, 4).0), (30, 30));
        assert!([1, 2, 5].iter().all(|&node| tally(&loads, node).0.abs_diff(10) <= 2));
    }

    #[test]
    fn nothing_is_evened_out_while_a_node_is_down_or_once_it_is_pinned() {
        let (mut four, mut loads) = (sites(&[1, 2, 3, 4].map(|node| (node, ""))), dealt(12));
        assert!(plan(&four, &loads, false).is_empty());
        four.insert(2, Site { rack: "", is_up: false });
        assert!(plan(&four, &loads, true).is_empty());
        four.insert(2, Site { rack: "", is_up: true });
        loads.iter_mut().for_each(|load| load.placement.pinned = true);
        assert!(plan(&four, &loads, true).is_empty());
        four.remove(&1);
        assert_eq!(plan(&four, &loads, false).len(), 12, "a drain moves even what is pinned");
    }

    #[test]
    fn a_smaller_count_keeps_the_replicas_that_are_up() {
        let (mut three, mut loads) = (sites(&[1, 2, 3].map(|node| (node, ""))), dealt(6));
        three.insert(1, Site { rack: "", is_up: false });
        loads.iter_mut().for_each(|load| load.wanted = 1);
        assert_eq!(settle(&three, &mut loads), 0);
        assert_eq!([1, 2, 3].map(|node| tally(&loads, node).0), [0, 3, 3]);
    }
}
