//! Seeded schedules of faults.
//!
//! Invariant: a schedule follows from its seed, the number of nodes and the
//! shapes asked for, and a fault's actions from the fault and who leads. Each
//! fault undoes itself and stays within what Asof promises to survive: it never
//! destroys the last intact copy, and its repair ends before the next begins.

mod action;
mod order;
mod plan;
mod shape;
mod world;

pub use action::{Action, Cut, Damage, FileKind, Link};
pub use order::{Order, Request, check_settled};
use rand::{Rng, SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
pub use shape::{Need, Shape};
pub use world::World;

/// One fault of a schedule.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    /// What kind of thing happens.
    pub shape: Shape,
    /// Decides to whom, and for how long.
    pub seed: u64,
}

impl Fault {
    /// What to do to nodes 1 to `nodes`, given each partition's leader.
    pub fn actions(self, nodes: u32, leaders: &[u32]) -> Vec<Action> {
        plan::plan(self, nodes, leaders)
    }
}

/// `count` faults, in shuffled rounds that each hold once every shape that fits the cluster.
pub fn schedule(seed: u64, nodes: u32, shapes: &[Shape], count: usize) -> Vec<Fault> {
    let mut dice = Xoshiro256PlusPlus::seed_from_u64(seed);
    let mut round: Vec<_> = shapes.iter().copied().filter(|shape| shape.fits(nodes)).collect();
    let mut faults = Vec::new();
    while faults.len() < count && !round.is_empty() {
        round.shuffle(&mut dice);
        faults.extend(round.iter().map(|&shape| Fault { shape, seed: dice.next_u64() }));
    }
    faults.truncate(count);
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_seed_gives_one_schedule_with_every_shape_once_a_round() {
        let of = |seed| schedule(seed, 5, Shape::ALL, 2 * Shape::ALL.len());
        assert_eq!(of(1), of(1));
        assert_ne!(of(1), of(2));
        for shape in Shape::ALL {
            assert_eq!(of(1).iter().filter(|fault| fault.shape == *shape).count(), 2, "{shape}");
            assert_eq!(shape.to_string().parse(), Ok(*shape));
        }
    }

    #[test]
    fn every_fault_undoes_itself() {
        for nodes in [3, 5] {
            for fault in schedule(3, nodes, Shape::ALL, 1000) {
                let whole = World::new(nodes, vec![(1..=nodes).collect()]);
                let mut world = whole.clone();
                fault.actions(nodes, &[1, 2, 3]).iter().for_each(|action| world.apply(action));
                assert_eq!(world, whole, "{fault:?}");
            }
        }
    }

    #[test]
    fn the_shapes_that_should_take_the_quorum_do() {
        use Shape::*;
        let freezing = [KillMajority, KillAll, PauseMajority, PauseAll, IsolateAll, PowerAll];
        let scripted = [UnsyncedMajority, WipedMajority];
        for nodes in [3, 5] {
            for fault in schedule(4, nodes, Shape::ALL, 1000) {
                let mut world = World::new(nodes, vec![(1..=nodes).collect()]);
                let mut frozen = false;
                for action in fault.actions(nodes, &[2]) {
                    world.apply(&action);
                    frozen |= world.surely_frozen(0);
                }
                let expected = freezing.contains(&fault.shape) || scripted.contains(&fault.shape);
                assert_eq!(frozen, expected, "{fault:?} on {nodes} nodes");
            }
        }
    }
}
