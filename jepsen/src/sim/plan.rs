//! A seed's faults: the shapes that real processes get, and those that only a simulator can
//! make.
//!
//! Invariant: they stay within what Asof promises to survive. The last intact copy of an entry
//! is never destroyed, and only one node at a time loses votes or files: its repair ends before
//! the next fault begins.

use rand::{
    Rng, RngExt, SeedableRng,
    seq::{IndexedRandom, SliceRandom},
};

use super::{Dice, Simulation, Trap, Violation};
use crate::{
    history::{Actor, Call, Reply, Step},
    schedule::{Action, Action::*, Cut, Damage, Fault, FileKind, Link, Shape},
};

/// No new fault begins after this much simulated time.
const FAULTS_MS: u64 = 5_000;

type Script = fn(&mut Simulation, &mut Dice) -> Result<(), Violation>;

/// Storms find the most, so they have more than one place.
const SCRIPTS: [(&str, Script); 11] = [
    ("storm", |sim, _| storm(sim, None)),
    ("storm", |sim, _| storm(sim, None)),
    ("storm", |sim, _| storm(sim, None)),
    ("storm-with-damage", storm_with_damage),
    ("storm-with-damage", storm_with_damage),
    ("failed-sync", |sim, dice| fail_once(sim, dice, Trap::FailSync)),
    ("failed-write", |sim, dice| fail_once(sim, dice, Trap::FailWrite)),
    ("failed-reads", failed_reads),
    ("damage-while-running", damage_while_running),
    ("rot-on-every-node", rot_on_every_node),
    ("repeated-power-cuts", repeated_power_cuts),
];

/// Injects faults one after another, and after each demands health and progress. Each seed
/// draws them from a few kinds of its own, so that some runs repeat one kind again and again.
pub fn random_faults(sim: &mut Simulation) -> Result<(), Violation> {
    let mut dice = Dice::from_rng(&mut sim.cluster.dice);
    let nodes = sim.cluster.setup.nodes;
    let fitting: Vec<Shape> =
        Shape::ALL.iter().copied().filter(|shape| shape.fits(nodes)).collect();
    let (shape_count, script_count) = (dice.random_range(1..=8), dice.random_range(1..=4));
    let shapes: Vec<Shape> = fitting.sample(&mut dice, shape_count).copied().collect();
    let scripts: Vec<_> = SCRIPTS.sample(&mut dice, script_count).collect();
    let script_share = [0.0, 0.3, 0.6, 1.0][dice.random_range(0..4)];

    let trace = sim.cluster.trace.clone();
    let deadline_ms = trace.now_ms() + FAULTS_MS;
    while trace.now_ms() < deadline_ms {
        let shape = shapes[dice.random_range(0..shapes.len())];
        let script =
            dice.random_bool(script_share).then(|| scripts[dice.random_range(0..scripts.len())]);
        let name = script.map_or(shape.name(), |(name, _)| name);
        let leaders = sim.leaders(1)?;
        let pending = sim.recorder.invoke(Actor::HARNESS, Call::Fault { shape: name.into() });
        trace.count(&format!("fault: {name}"), 1);
        match script {
            Some((_, script)) => script(sim, &mut dice)?,
            None => sim.act(Fault { shape, seed: dice.next_u64() }.actions(nodes, &leaders))?,
        }
        sim.act([ExpectHealth, ExpectCommits])?;
        pending.complete(Step::Ok(Reply::Over));
    }
    sim.expect_feats()
}

/// Overlapping faults in quick succession, with no recovery between them.
///
/// Only the `victim` has its files harmed, and then only it loses power. A torn last write on
/// one node and a wiped disk on another look the same as the loss of both copies of an
/// acknowledged write, and a partition that cannot tell must stay frozen.
pub fn storm(sim: &mut Simulation, victim: Option<u32>) -> Result<(), Violation> {
    let dice = &mut Dice::from_rng(&mut sim.cluster.dice);
    let all = sim.nodes();
    let longest_hold_ms = [30, 300, 1200][dice.random_range(0..3)];
    for _ in 0..dice.random_range(4..=7000 / (longest_hold_ms + 200)) {
        let node = any_node(sim, dice);
        let count = dice.random_range(1..all.len());
        let some: Vec<u32> = if dice.random_bool(0.7) {
            vec![node]
        } else {
            all.sample(dice, count).copied().collect()
        };
        let cut = if dice.random_bool(0.5) { Cut::Stall } else { Cut::Refuse };
        let is_running = sim.world.running().contains(&node);
        let paused =
            all.iter().copied().filter(|&n| sim.is_up(n) && !sim.world.running().contains(&n));
        let down = all.iter().copied().filter(|&n| !sim.is_up(n));
        let actions = match (dice.random_range(0..20), victim) {
            (0..=1, _) => vec![Kill(some)],
            (2..=4, None) => vec![CutPower(some)],
            (2..=4, Some(victim)) => {
                let down =
                    if dice.random_bool(0.5) { Kill(vec![victim]) } else { CutPower(vec![victim]) };
                let harm =
                    if dice.random_bool(0.4) { Wipe(victim) } else { any_damage(victim, dice) };
                vec![down, harm, Start(vec![victim])]
            }
            (5, _) if is_running => vec![Stop(node)],
            (5..=6, _) if is_running => vec![Pause(vec![node])],
            (7..=8, _) => {
                vec![Action::Cut(cut, links(&all, |a, b| some.contains(&a) != some.contains(&b)))]
            }
            (9, _) => vec![Action::Cut(cut, links(&all, |_, _| dice.random_ratio(1, 4)))],
            (10, _) => vec![
                [Delay(dice.random_range(10..200)), Disrupt(0)][dice.random_range(0..2)].clone(),
            ],
            (11..=13, _) => vec![HealNetwork],
            (14..=15, _) => vec![Resume(paused.collect())],
            _ => vec![Start(down.filter(|_| dice.random_bool(0.8)).collect())],
        };
        sim.act(actions)?;
        sim.act([Hold(dice.random_range(0..longest_hold_ms))])?;
    }
    sim.heal()
}

fn storm_with_damage(sim: &mut Simulation, dice: &mut Dice) -> Result<(), Violation> {
    storm(sim, Some(any_node(sim, dice)))?;
    sim.act([ExpectRepair])
}

/// A node whose sync fails must stop. One whose write fails may, or may do without that file.
fn fail_once(sim: &mut Simulation, dice: &mut Dice, trap: Trap) -> Result<(), Violation> {
    let node = any_holder(sim, dice);
    sim.set_trap(node, Some(trap));
    if trap == Trap::FailSync {
        sim.expect_exit(node)?;
    }
    sim.act([ExpectCommits, Hold(dice.random_range(0..400))])?;
    sim.act([Kill(vec![node]), Start(vec![node])])
}

/// A restart has emptied the node's cache, so that its readers and followers need the disk.
fn failed_reads(sim: &mut Simulation, dice: &mut Dice) -> Result<(), Violation> {
    let node = any_holder(sim, dice);
    sim.act([Kill(vec![node]), Start(vec![node])])?;
    sim.set_trap(node, Some(Trap::FailReads(dice.random_range(1..6))));
    sim.act([KillClients, Hold(dice.random_range(300..1500))])?;
    let has_failed = sim.cluster.machine(node).drive.sprung().is_some();
    sim.cluster.trace.count("disk: spells of failed reads", has_failed.into());
    sim.set_trap(node, None);
    Ok(())
}

fn damage_while_running(sim: &mut Simulation, dice: &mut Dice) -> Result<(), Violation> {
    let node = any_holder(sim, dice);
    let damage = [Damage::FlipBit, Damage::MisplacedBlock][dice.random_range(0..2)];
    let (kind, seed) = (any_kind(dice), dice.next_u64());
    sim.act([
        Action::Damage { node, damage, kind, seed },
        Hold(dice.random_range(0..800)),
        ExpectRepair,
    ])
}

/// Every replica loses an entry, each a different one.
fn rot_on_every_node(sim: &mut Simulation, dice: &mut Dice) -> Result<(), Violation> {
    let mut holders = sim.replicas[0].clone();
    holders.shuffle(dice);
    // Each is acknowledged before the next is sent, so no two share an entry.
    let values: Result<Vec<_>, _> = holders.iter().map(|&node| sim.commit(node, 0)).collect();
    sim.act([ExpectHealth, Hold(dice.random_range(0..600))])?;
    let stopped: Vec<u32> = holders.iter().copied().filter(|_| dice.random_bool(0.7)).collect();
    sim.act([Kill(stopped.clone())])?;
    for (node, value) in holders.into_iter().zip(values?) {
        let has_rotted = sim.rot(node, value);
        sim.cluster.trace.count("damage: records rotted", has_rotted.into());
    }
    sim.act([Start(stopped), ExpectRepair])
}

/// The power fails again during recovery, or during the elections after it.
fn repeated_power_cuts(sim: &mut Simulation, dice: &mut Dice) -> Result<(), Violation> {
    (0..dice.random_range(2..6)).try_for_each(|_| {
        sim.act([CutPower(sim.nodes()), Start(sim.nodes()), Hold(dice.random_range(0..400))])
    })
}

fn any_node(sim: &Simulation, dice: &mut Dice) -> u32 {
    dice.random_range(1..=sim.cluster.setup.nodes)
}

fn any_holder(sim: &Simulation, dice: &mut Dice) -> u32 {
    sim.replicas[0][dice.random_range(0..sim.replicas[0].len())]
}

fn any_kind(dice: &mut Dice) -> FileKind {
    FileKind::ALL[dice.random_range(0..FileKind::ALL.len())]
}

/// An old block is left out: over a journal's last frames it undoes a sync and leaves no sign,
/// which no replica can answer for while the others fail too.
fn any_damage(node: u32, dice: &mut Dice) -> Action {
    let kinds = [Damage::FlipBit, Damage::Truncate, Damage::Remove, Damage::MisplacedBlock];
    let damage = kinds[dice.random_range(0..kinds.len())];
    Action::Damage { node, damage, kind: any_kind(dice), seed: dice.next_u64() }
}

fn links(nodes: &[u32], mut is_cut: impl FnMut(u32, u32) -> bool) -> Vec<Link> {
    let pairs = nodes.iter().flat_map(|&a| nodes.iter().map(move |&b| (a, b)));
    pairs.filter(|&(a, b)| a != b && is_cut(a, b)).collect()
}
