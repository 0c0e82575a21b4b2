//! Turns a fault into actions.
//!
//! Invariant: a plan leaves every node running and every link whole, and one
//! that harms a disk harms one node's only and ends by demanding its repair.

use std::ops::Range;

use rand::{
    Rng, RngExt, SeedableRng,
    rngs::Xoshiro256PlusPlus,
    seq::{IndexedRandom, SliceRandom},
};

use super::{Action, Action::*, Cut, Damage, Fault, FileKind, Link, Order, Shape};

/// Shorter than the second of silence after which a peer counts as down.
const BRIEF_MS: Range<u64> = 100..600;
/// On either side of that second, and long enough for writes to be given up.
const LONG_MS: Range<u64> = 800..1500;
/// Several times that second.
const CALM_MS: u64 = 3500;

pub fn plan(fault: Fault, nodes: u32, leaders: &[u32]) -> Vec<Action> {
    let mut dice = Xoshiro256PlusPlus::seed_from_u64(fault.seed);
    let mut all: Vec<u32> = (1..=nodes).collect();
    all.shuffle(&mut dice);
    let (brief, long) = (Hold(dice.random_range(BRIEF_MS)), Hold(dice.random_range(LONG_MS)));
    let (coin, seed) = (dice.random_bool(0.5), dice.next_u64());
    let cut = if dice.random_bool(0.6) { Cut::Stall } else { Cut::Refuse };
    let kind = *FileKind::ALL.choose(&mut dice).unwrap_or(&FileKind::Segment);

    let (one, half) = (all[0], all.len() / 2);
    let wanted = dice.random_range(1..=2);
    let mut leading: Vec<u32> = leaders.sample(&mut dice, wanted).copied().collect();
    leading.dedup();
    let leader = leading.first().copied().unwrap_or(one);
    let except =
        |some: &[u32]| all.iter().copied().filter(|n| !some.contains(n)).collect::<Vec<_>>();
    let followers = except(&[leader]);
    let (minority, majority) = (all[..half].to_vec(), followers[..=half].to_vec());
    // For the scripted faults: A with B is a majority, and so is B with C.
    let (a, b, c) = (all[..half].to_vec(), all[half], all[half + 1..].to_vec());

    let kill = |who: Vec<u32>, hold| vec![Kill(who.clone()), ExpectCommits, hold, Start(who)];
    let pause = |who: Vec<u32>, hold| vec![Pause(who.clone()), ExpectCommits, hold, Resume(who)];
    let sever = |how, links, hold| vec![Action::Cut(how, links), ExpectCommits, hold, HealNetwork];
    let calm = |links| {
        vec![
            Action::Cut(cut, links),
            ExpectCommits,
            ExpectCalm(CALM_MS),
            ExpectCommits,
            HealNetwork,
        ]
    };
    let isolated = |who: &[u32]| both_ways(between(who, &all));
    let split = both_ways(between(&minority, &except(&minority)));
    let one_way = if coin { between(&[one], &all) } else { between(&all, &[one]) };
    let damage = |damage| {
        let down = if coin { Kill(vec![one]) } else { Stop(one) };
        vec![down, Action::Damage { node: one, damage, kind, seed }, Start(vec![one]), ExpectRepair]
    };

    // Neither drained nor cut off, so it can take orders.
    let order = |order| Action::Order(all[1], order);
    let (scatter, settled) = (|nth| order(Order::Scatter(seed ^ nth)), ExpectSettled(all[1]));
    let restore = [ExpectHealth, order(Order::Restore), settled.clone()];
    let upset = |dice: &mut Xoshiro256PlusPlus| {
        let (who, hold) =
            (vec![*all.choose(dice).unwrap_or(&one)], Hold(dice.random_range(0..1500)));
        let (harm, undo) = match dice.random_range(0..5) {
            0 => (Kill(all.clone()), Start(all.clone())),
            1 => (Kill(who.clone()), Start(who)),
            2 => (Pause(who.clone()), Resume(who)),
            3 => (Action::Cut(cut, isolated(&who)), HealNetwork),
            _ => (Action::Cut(cut, split.clone()), HealNetwork),
        };
        vec![Hold(dice.random_range(0..300)), harm, hold, undo]
    };
    let drain = |dice: &mut _| {
        [vec![scatter(0), order(Order::Drain(one))], upset(dice), vec![settled.clone()]].concat()
    };

    match fault.shape {
        Shape::MoveReplicas => [
            vec![scatter(0)],
            upset(&mut dice),
            // One node misses two moves, and returns with members that have since forgotten it.
            vec![Action::Cut(cut, isolated(&[one])), long, scatter(1), brief, scatter(2)],
            vec![HealNetwork],
            upset(&mut dice),
            vec![settled.clone(), ExpectCommits],
            restore.to_vec(),
        ]
        .concat(),
        Shape::DrainNode => {
            [drain(&mut dice), vec![order(Order::Undrain(one))], restore.to_vec()].concat()
        }
        Shape::ReplaceNode => {
            let (remove, kill) = (order(Order::Remove(one)), Kill(vec![one]));
            let gone = if coin { vec![remove, brief, kill] } else { vec![kill, remove] };
            let added = vec![Wipe(one), Start(vec![one])];
            [drain(&mut dice), gone, added, upset(&mut dice), vec![ExpectRepair], restore.to_vec()]
                .concat()
        }
        Shape::KillOne => kill(vec![one], brief),
        Shape::KillLeaders => kill(leading, brief),
        Shape::KillMinority => kill(minority, brief),
        Shape::KillMajority => kill(majority, long),
        Shape::KillAll => kill(all, brief),
        Shape::PauseOne => pause(vec![one], brief),
        Shape::PauseLeaders => pause(leading, brief),
        Shape::PauseMinority => pause(minority, brief),
        Shape::PauseMajority => pause(majority, long),
        Shape::PauseAll => pause(all, long),
        Shape::KillClient => vec![KillClients, brief, KillClients],
        Shape::RollingRestart => {
            all.iter().flat_map(|&node| [Stop(node), Start(vec![node]), ExpectHealth]).collect()
        }
        Shape::IsolateNode => sever(cut, isolated(&[one]), brief),
        Shape::IsolateLeaders => sever(cut, isolated(&leading), brief),
        Shape::IsolateAll => sever(cut, between(&all, &all), long),
        Shape::Split => sever(cut, split, brief),
        Shape::Ring => {
            let across = (0..all.len()).map(|at| (all[at], all[(at + 2) % all.len()]));
            vec![Action::Cut(cut, both_ways(across.collect())), long, brief, HealNetwork]
        }
        Shape::OneLink => sever(cut, both_ways(vec![(one, all[1])]), long),
        Shape::OneWay => sever(cut, one_way, long),
        Shape::Delay => vec![Delay(dice.random_range(10..150)), long, HealNetwork],
        Shape::Loss => vec![Disrupt(seed), long, HealNetwork],
        Shape::CalmOneLink => calm(both_ways(vec![(leader, followers[0])])),
        Shape::CalmOneWay if coin => calm(vec![(leader, followers[0])]),
        Shape::CalmOneWay => calm(vec![(followers[0], leader)]),
        Shape::FlipBit => damage(Damage::FlipBit),
        Shape::TruncateFile => damage(Damage::Truncate),
        Shape::RemoveFile => damage(Damage::Remove),
        Shape::OldBlock => {
            [vec![RememberFiles(one), ExpectCommits, brief], damage(Damage::OldBlock)].concat()
        }
        Shape::MisplacedBlock => damage(Damage::MisplacedBlock),
        Shape::Wipe => vec![Kill(vec![one]), Wipe(one), Start(vec![one]), ExpectRepair],
        Shape::WipedMajority => vec![
            Kill(c.clone()),
            ExpectCommits,
            Kill([&a[..], &[b]].concat()),
            Wipe(b),
            Start([&[b], &c[..]].concat()),
            long,
            Start(a),
            ExpectRepair,
        ],
        Shape::PacketSplit => sever(Cut::Packets, split, brief),
        Shape::PacketOneWay => sever(Cut::Packets, one_way, brief),
        Shape::PacketLoss => vec![DropPackets(dice.random_range(5..25)), long, HealNetwork],
        Shape::PowerOne => vec![CutPower(vec![one]), ExpectCommits, Start(vec![one])],
        Shape::PowerAll => vec![CutPower(all.clone()), Start(all)],
        // C's links are cut as well, or its sockets would hold the records for it.
        Shape::UnsyncedMajority => vec![
            Action::Cut(Cut::Refuse, isolated(&c)),
            Pause(c.clone()),
            ExpectCommits,
            CutPower(vec![b]),
            Pause(a.clone()),
            HealNetwork,
            Action::Cut(Cut::Refuse, isolated(&a)),
            Start(vec![b]),
            Resume(c),
            // B may be unsure of its last write and wait for A, so no commit is demanded.
            long,
            HealNetwork,
            Resume(a),
        ],
        Shape::FullDisk => {
            let who = if coin { vec![leader] } else { all };
            vec![FillDisks(who.clone()), long, FreeDisks(who)]
        }
        Shape::HungDisk => {
            vec![HangDisk(leader), ExpectReplaced(leader), ExpectCommits, ThawDisk(leader)]
        }
        Shape::ClockJump => {
            let mut actions = Vec::new();
            for &node in &all {
                let seconds = *[2, 90, 3600, 86_400].choose(&mut dice).unwrap_or(&0);
                let sign = if dice.random_bool(0.5) { 1 } else { -1 };
                actions.extend([SetClock(node, sign * seconds), Hold(100)]);
            }
            actions.extend([ExpectCommits, brief]);
            actions.extend(all.iter().map(|&node| SetClock(node, 0)));
            actions
        }
    }
}

fn between(from: &[u32], to: &[u32]) -> Vec<Link> {
    let pairs = from.iter().flat_map(|&a| to.iter().map(move |&b| (a, b)));
    pairs.filter(|(a, b)| a != b).collect()
}

fn both_ways(links: Vec<Link>) -> Vec<Link> {
    let mut links: Vec<_> = links.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]).collect();
    links.sort_unstable();
    links.dedup();
    links
}
