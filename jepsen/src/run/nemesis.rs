//! Carries out faults, and records when partitions surely have no quorum.
//!
//! Invariant: an outage is opened only after an action has taken full effect,
//! and is closed before any action that could change the cluster again.

use std::thread;

use anyhow::Result;

use super::{
    STANDARD,
    recorder::{Pending, Recorder},
    testbed::Testbed,
    watch::Watch,
    workload::{Load, Workload},
};
use crate::{
    history::{Actor, Call, Note, Reply, Step},
    schedule::{Action, Fault, World},
};

/// A seed for each generation of clients. Two with the same would pick the same producer ids, and a
/// node would rightly take the second's batches for repeats.
struct Generations(u64);

impl Generations {
    fn next_seed(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(1 << 32);
        self.0
    }
}

pub struct Nemesis<'a, 'b> {
    testbed: &'a mut Testbed<'b>,
    watch: &'a Watch<'a>,
    load: &'a Load,
    world: World,
    workload: Workload,
    generations: Generations,
    outages: Vec<Pending>,
}

impl<'a, 'b> Nemesis<'a, 'b> {
    /// Starts the clients, which run until this is dropped.
    pub fn start(
        testbed: &'a mut Testbed<'b>,
        watch: &'a Watch<'a>,
        load: &'a Load,
        world: World,
        seed: u64,
    ) -> Result<Self> {
        let mut generations = Generations(seed);
        let workload = Workload::start(load, generations.next_seed())?;
        Ok(Self { testbed, watch, load, world, workload, generations, outages: Vec::new() })
    }

    /// Waits until every workload is under way, and the first fault has something to harm.
    pub fn warm_up(&mut self) -> Result<()> {
        while self.recorder().fewest_acknowledged(self.load.all()) < STANDARD.least_batches {
            self.watch.commits(self.testbed, &self.world)?;
        }
        self.expect_feats()
    }

    /// Waits until every workload has succeeded once more.
    pub fn expect_feats(&mut self) -> Result<()> {
        self.watch.feats(self.testbed, &self.load.recorder)
    }

    /// Injects a fault, undoes it, and waits until the cluster is whole and commits again.
    pub fn inflict(&mut self, fault: Fault) -> Result<()> {
        let leaders = self.watch.leaders(self.testbed)?;
        let pending = self
            .recorder()
            .invoke(Actor::HARNESS, Call::Fault { shape: fault.shape.name().into() });
        let mut actions = fault.actions(self.load.addresses.len() as u32, &leaders);
        if !matches!(actions.last(), Some(Action::ExpectHealth | Action::ExpectRepair)) {
            actions.push(Action::ExpectHealth);
        }
        for action in actions.iter().chain([&Action::ExpectCommits]) {
            self.step(action)?;
        }
        self.watch.consumers(self.testbed, &self.load.recorder)?;
        pending.complete(Step::Ok(Reply::Over));
        Ok(())
    }

    fn step(&mut self, action: &Action) -> Result<()> {
        let (watch, duration) = (self.watch, std::time::Duration::from_millis);
        match *action {
            Action::Hold(ms) => thread::sleep(duration(ms)),
            Action::ExpectCommits => watch.commits(self.testbed, &self.world)?,
            Action::ExpectCalm(ms) => watch.calm(self.testbed, duration(ms))?,
            Action::ExpectReplaced(node) => watch.replaced(self.testbed, node)?,
            Action::ExpectHealth => watch.health(self.testbed)?,
            Action::ExpectRepair => {
                watch.repair(self.testbed)?;
                self.world.apply(action);
            }
            Action::Order(via, order) => {
                self.recorder().note(Note::Action { what: format!("{action:?}") });
                self.world.apply(action);
                watch.order(self.testbed, &self.world, via, order)?;
            }
            Action::ExpectSettled(via) => {
                watch.settled(self.testbed, via)?;
                self.world.apply(action);
            }
            Action::KillClients => {
                self.workload = Workload::start(self.load, self.generations.next_seed())?;
                self.recorder().note(Note::Action { what: format!("{action:?}") });
            }
            _ => self.change(action)?,
        }
        Ok(())
    }

    fn change(&mut self, action: &Action) -> Result<()> {
        if !self.outages.is_empty() {
            self.outages.drain(..).for_each(|outage| _ = outage.complete(Step::Ok(Reply::Over)));
            self.workload.catch_up(&self.world.running());
        }
        if let Action::Resume(nodes) = action {
            nodes.iter().for_each(|&node| self.workload.question(node, self.load.partitions));
        }
        let details = self.testbed.perform(action)?;
        self.recorder()
            .note(Note::Action { what: details.unwrap_or_else(|| format!("{action:?}")) });
        match action {
            Action::Start(nodes) => self.watch.started(self.testbed, nodes)?,
            Action::FillDisks(nodes) if nodes.len() == self.load.addresses.len() => {
                self.watch.refusal_when_full(self.testbed)?;
            }
            _ => {}
        }
        self.world.apply(action);
        for partition in self.load.all().filter(|&p| self.world.surely_frozen(p)) {
            let actor = Actor { partition: Some(partition), ..Actor::HARNESS };
            let outage =
                self.recorder().invoke(actor, Call::Outage { reachable: self.world.running() });
            self.outages.push(outage);
            self.workload.tempt(&self.world.running(), partition);
        }
        Ok(())
    }

    fn recorder(&self) -> &Recorder {
        &self.load.recorder
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn no_two_generations_of_clients_share_a_seed() {
        let mut generations = Generations(u64::MAX);
        let seeds: BTreeSet<u64> = (0..1000).map(|_| generations.next_seed()).collect();
        assert_eq!(seeds.len(), 1000);
    }
}
