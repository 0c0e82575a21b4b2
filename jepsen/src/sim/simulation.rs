//! What a script can do to a simulated cluster.
//!
//! Invariant: an outage is opened only after a change has taken full effect, and is closed
//! before the next change begins.

use std::{collections::BTreeMap, io, sync::atomic::Ordering::Relaxed};

use rand::{RngExt, SeedableRng, seq::IndexedRandom};
use tokio_util::sync::CancellationToken;

use super::{
    Dice, STANDARD, Setup, Trap, Violation,
    client::Client,
    cluster::Cluster,
    damage,
    expect::PATIENCE_MS,
    plan,
    recorder::{Pending, Recorder},
    workload::{self, Habits},
};
use crate::{
    check::Anomaly,
    history::{Actor, Call, Note, Reply, Step, Value},
    schedule::{Action, World},
    workloads::Company,
};

/// How long a crash waits for the disk operation that it is to interrupt.
const AMBUSH_MS: u64 = 80;
/// How many operations it lets through. After one, a journal frame is written and not synced.
const AMBUSH_OPERATIONS: [u32; 10] = [0, 1, 1, 1, 1, 2, 3, 4, 6, 9];
/// Free space at which a node admits no records, and at which it takes none from a leader.
const LOW_SPACE_BYTES: [u64; 2] = [128 << 20, 16 << 20];
const ROOMY_BYTES: u64 = 1 << 40;

/// A running cluster with its clients. Time passes only inside its methods.
pub struct Simulation {
    pub(super) cluster: Cluster,
    pub(super) recorder: Recorder,
    pub(super) world: World,
    /// Each partition's nodes. Empty until the topic exists.
    pub(super) replicas: Vec<Vec<u32>>,
    /// How many entries each run of each node was last known to have mended.
    pub(super) mended: BTreeMap<(u32, u64), u64>,
    outages: Vec<Pending>,
    pub(super) clients: CancellationToken,
    pub(super) company: Company,
}

impl Simulation {
    pub(super) fn new(setup: Setup) -> io::Result<Self> {
        let world = World::new(setup.nodes, Vec::new());
        let company = Company::new(&setup.workloads, setup.nodes, setup.pace_ms);
        let cluster = Cluster::new(setup)?;
        let recorder = Recorder::new(cluster.trace.clone());
        let (replicas, mended, outages, clients) = Default::default();
        Ok(Self { cluster, recorder, world, replicas, mended, outages, clients, company })
    }

    /// Forms the cluster, and lets the clients write enough for a fault to have something to harm.
    pub(super) fn begin(&mut self) -> Result<(), Violation> {
        self.nodes().into_iter().for_each(|node| self.cluster.start(node));
        if self.cluster.setup.forms_in_a_storm {
            self.cluster.trace.count("fault: storm while forming", 1);
            plan::storm(self, None)?;
        }
        self.replicas = self.create_topic()?;
        self.recorder.note(Note::Setup { replicas: self.replicas.clone() });
        self.world = World::new(self.cluster.setup.nodes, self.replicas.clone());
        self.set_up_workloads()?;
        self.start_clients();
        self.expect_feats()?;
        let (recorder, partitions) = (&self.recorder, self.cluster.setup.partitions);
        let is_warm = |p| recorder.progress(p).batches >= STANDARD.least_batches;
        let message = "the clients committed too little before the first fault";
        self.cluster
            .run_until(PATIENCE_MS, |_| (0..partitions).all(is_warm))?
            .then_some(())
            .ok_or_else(|| Violation(Anomaly::NoProgress, message.into()))
    }

    /// Each part is tried whatever came of those before, so that the checkers see all they can.
    pub(super) fn finish(&mut self) {
        self.stop_clients();
        let healed = self.heal();
        self.noting(healed);
        self.recorder.note(Note::Healed);
        for part in [
            Self::expect_repair,
            Self::expect_commits,
            Self::read_every_replica,
            Self::read_trails,
            Self::finish_workloads,
        ] {
            let outcome = part(self);
            self.noting(outcome);
        }
        self.cluster.trace.count("recovery: entries mended from peers", self.mended());
    }

    /// Moves a violation into the history, and says whether there was none.
    pub(super) fn noting(&self, outcome: Result<(), Violation>) -> bool {
        let Err(Violation(anomaly, message)) = outcome else { return true };
        self.recorder.note(Note::Violation { anomaly, message });
        false
    }

    /// Every node's id.
    pub fn nodes(&self) -> Vec<u32> {
        (1..=self.cluster.setup.nodes).collect()
    }

    /// Whether the node's process exists, paused or not.
    pub fn is_up(&self, node: u32) -> bool {
        self.cluster.machines()[node as usize - 1].is_up()
    }

    /// How many entries had been mended from peers when the nodes were last asked for their health.
    pub fn mended(&self) -> u64 {
        self.mended.values().sum()
    }

    pub(super) fn client(&self, node: u32) -> Client {
        Client { node, net: self.cluster.net.clone(), recorder: self.recorder.clone() }
    }

    /// Replaces the background clients with new ones.
    pub fn start_clients(&mut self) {
        std::mem::take(&mut self.clients).cancel();
        self.cluster.clients.spawn(workload::start(Habits {
            setup: self.cluster.setup.clone(),
            net: self.cluster.net.clone(),
            recorder: self.recorder.clone(),
            dice: Dice::from_rng(&mut self.cluster.dice),
            killed: self.clients.clone(),
        }));
        self.start_workloads();
    }

    /// Ends the background clients, so that a script makes the only requests.
    pub fn stop_clients(&mut self) {
        self.clients.cancel();
        self.cluster.clients.due_ms = 0;
    }

    /// Carries out actions, one after another.
    pub fn act(&mut self, actions: impl IntoIterator<Item = Action>) -> Result<(), Violation> {
        actions.into_iter().try_for_each(|action| match action {
            Action::Hold(ms) => self.cluster.run_until(ms, |_| false).map(drop),
            Action::ExpectCommits => self.expect_commits(),
            Action::ExpectCalm(ms) => self.expect_calm(ms),
            Action::ExpectReplaced(node) => self.expect_replaced(node),
            Action::ExpectHealth => self.expect_health(),
            Action::ExpectRepair => self.expect_repair().map(|()| self.world.apply(&action)),
            Action::ExpectSettled(via) => {
                self.expect_settled(via).map(|()| self.world.apply(&action))
            }
            _ => self.change(&action, |sim| sim.perform(&action)),
        })
    }

    /// Cuts the power in this very millisecond. Each unsynced sector survives with the
    /// probability `keeping`.
    pub fn cut_power_now(&mut self, nodes: &[u32], keeping: f64) -> Result<(), Violation> {
        self.change(&Action::CutPower(nodes.to_vec()), |sim| {
            nodes.iter().for_each(|&node| sim.cluster.cut_power(node, Some(keeping)));
            Ok(())
        })
    }

    /// Arms a node's disk, or with `None` disarms it. A node that the trap brings down stays
    /// down until it is started.
    pub fn set_trap(&mut self, node: u32, trap: Option<Trap>) {
        self.recorder.note(Note::Action { what: format!("SetTrap({node}, {trap:?})") });
        self.cluster.machine(node).drive.set_trap(trap);
    }

    /// Flips a bit in every copy of a record on a node's disk, and says whether it has any.
    pub fn rot(&mut self, node: u32, value: Value) -> bool {
        self.recorder.note(Note::Action { what: format!("Rot({node}, {value:?})") });
        damage::rot(&self.cluster.machine(node).drive.platter, value)
    }

    /// Undoes everything done to the processes, links, clocks and drives, but no damage.
    pub fn heal(&mut self) -> Result<(), Violation> {
        self.act([Action::HealNetwork, Action::FreeDisks(self.nodes())])?;
        for node in self.nodes() {
            let machine = self.cluster.machine(node);
            machine.drive.set_hung(false);
            machine.clock_error_ms.store(0, Relaxed);
        }
        self.act([Action::Resume(self.nodes()), Action::Start(self.nodes())])
    }

    /// Does what `action` stands for, and records which partitions then surely have no quorum.
    fn change(
        &mut self,
        action: &Action,
        perform: impl FnOnce(&mut Self) -> Result<(), Violation>,
    ) -> Result<(), Violation> {
        self.outages.drain(..).for_each(|outage| outage.complete(Step::Ok(Reply::Over)));
        self.recorder.note(Note::Action { what: format!("{action:?}") });
        perform(self)?;
        self.world.apply(action);
        for partition in (0..self.replicas.len() as u32).filter(|&p| self.world.surely_frozen(p)) {
            let actor = Actor { partition: Some(partition), ..Actor::HARNESS };
            let outage = Call::Outage { reachable: self.world.running() };
            self.outages.push(self.recorder.invoke(actor, outage));
        }
        Ok(())
    }

    fn perform(&mut self, action: &Action) -> Result<(), Violation> {
        let cluster = &mut self.cluster;
        match *action {
            Action::Kill(ref nodes) => self.crash(nodes, false)?,
            Action::CutPower(ref nodes) => self.crash(nodes, true)?,
            Action::Stop(node) => {
                cluster.machine(node).ask_to_stop();
                self.expect_exit(node)?;
            }
            Action::Start(ref nodes) => nodes.iter().try_for_each(|&node| self.start(node))?,
            Action::Pause(ref nodes) | Action::Resume(ref nodes) => {
                for &node in nodes {
                    cluster.machine(node).is_paused = matches!(action, Action::Pause(_));
                }
            }
            Action::KillClients => self.start_clients(),
            Action::Cut(cut, ref links) => cluster.net.cut(cut, links),
            Action::Delay(ms) => cluster.net.change_weather(|weather| weather.delay_ms = ms),
            Action::Disrupt(_) => cluster.net.change_weather(|weather| weather.is_disrupted = true),
            Action::DropPackets(percent) => {
                cluster.net.change_weather(|weather| weather.loss_percent = percent);
            }
            Action::HealNetwork => cluster.net.heal(),
            Action::RememberFiles(node) => {
                let machine = cluster.machine(node);
                machine.remembered = Some(machine.drive.platter.fork(0));
            }
            Action::Damage { node, damage, kind, seed } => {
                let machine = cluster.machine(node);
                let (disk, earlier) = (&machine.drive.platter, machine.remembered.as_ref());
                if let Some((kind, what)) = damage::inflict(disk, earlier, damage, kind, seed) {
                    cluster.trace.count(&format!("damage: {damage:?} in {kind:?}"), 1);
                    self.recorder.note(Note::Action { what });
                }
            }
            Action::Wipe(node) => cluster.machine(node).drive.platter.wipe(),
            Action::FillDisks(ref nodes) => {
                for &node in nodes {
                    let capacity_bytes = LOW_SPACE_BYTES[cluster.dice.random_range(0..2)];
                    cluster.machine(node).drive.platter.set_capacity(capacity_bytes);
                }
            }
            Action::FreeDisks(ref nodes) => {
                for &node in nodes {
                    cluster.machine(node).drive.platter.set_capacity(ROOMY_BYTES);
                }
            }
            Action::HangDisk(node) => cluster.machine(node).drive.set_hung(true),
            Action::ThawDisk(node) => cluster.machine(node).drive.set_hung(false),
            Action::SetClock(node, seconds) => {
                cluster.machine(node).clock_error_ms.store(seconds * 1000, Relaxed);
            }
            Action::Order(via, order) => self.order(via, order)?,
            Action::Hold(_)
            | Action::ExpectSettled(_)
            | Action::ExpectCommits
            | Action::ExpectCalm(_)
            | Action::ExpectReplaced(_)
            | Action::ExpectHealth
            | Action::ExpectRepair => unreachable!("{action:?} changes nothing"),
        }
        Ok(())
    }

    /// Ends these nodes, more often than not in the middle of writing.
    fn crash(&mut self, nodes: &[u32], loses_power: bool) -> Result<(), Violation> {
        let cluster = &mut self.cluster;
        let victims: Vec<u32> =
            nodes.iter().copied().filter(|&n| cluster.machine(n).is_up()).collect();
        if cluster.dice.random_bool(0.7) {
            let after = *AMBUSH_OPERATIONS.choose(&mut cluster.dice).unwrap_or(&0);
            let trap = if loses_power { Trap::CutPower(after) } else { Trap::Kill(after) };
            victims.iter().for_each(|&node| cluster.machine(node).drive.set_trap(Some(trap)));
            cluster
                .run_until(AMBUSH_MS, |c| victims.iter().all(|&node| !c.machine(node).is_up()))?;
        }
        for &node in nodes {
            if loses_power {
                cluster.cut_power(node, None);
            } else if cluster.machine(node).is_up() {
                cluster.kill(node);
            }
        }
        Ok(())
    }

    /// Starts a node that is down. Now and then its crash repeats during recovery first.
    fn start(&mut self, node: u32) -> Result<(), Violation> {
        let cluster = &mut self.cluster;
        while !cluster.machine(node).is_up() {
            let after = cluster.dice.random_ratio(1, 5).then(|| cluster.dice.random_range(0..30));
            let machine = cluster.machine(node);
            let trap = if machine.lost_power { Trap::CutPower } else { Trap::Kill };
            machine.drive.set_trap(after.map(trap));
            cluster.start(node);
            let has_opened =
                |c: &mut Cluster| !c.machine(node).is_up() || c.machine(node).store().is_some();
            cluster.run_until(PATIENCE_MS, has_opened)?;
            let machine = cluster.machine(node);
            machine.drive.set_trap(None);
            let (is_up, generation) =
                (machine.is_up(), machine.store().map(|store| store.generation()));
            let has_forgotten =
                generation.is_some_and(|now| std::mem::replace(&mut machine.generation, now) < now);
            cluster.trace.count("recovery: interrupted by a crash", (!is_up).into());
            cluster
                .trace
                .count("recovery: new incarnations for a lost journal", has_forgotten.into());
        }
        Ok(())
    }
}
