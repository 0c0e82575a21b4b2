//! The machines, the clients' process, and the loop that runs them in turn.
//!
//! Invariant: processes affect each other only through the network, and never within the same
//! millisecond, so the order in which they take their turns hides nothing. A node that stops
//! or panics without an injected cause is a violation.

use std::{
    io,
    sync::{Arc, atomic::AtomicI64},
};

use asof_log::{Store, sim::SimDisk};
use parking_lot::Mutex;
use rand::{Rng, SeedableRng};

use super::{
    Dice, Setup, Violation,
    disk::{Drive, Trap},
    env::SimEnv,
    net::{CLIENTS, Net},
    process::{Moment, Process},
    server::{Life, serve},
    trace::Trace,
};
use crate::check::Anomaly;

pub struct Machine {
    pub drive: Drive,
    pub clock_error_ms: Arc<AtomicI64>,
    pub is_paused: bool,
    /// It last went down by losing power.
    pub lost_power: bool,
    /// The files as they once were.
    pub remembered: Option<SimDisk>,
    /// How often it has started.
    pub starts: u64,
    /// Its store's generation when it last started.
    pub generation: u64,
    running: Option<(Process, Arc<Life>)>,
}

impl Machine {
    pub fn is_up(&self) -> bool {
        self.running.is_some()
    }

    pub fn store(&self) -> Option<&Store> {
        self.running.as_ref()?.1.store.get()
    }

    pub fn ask_to_stop(&self) {
        self.running.iter().for_each(|(_, life)| life.stop.notify_one());
    }
}

pub struct Cluster {
    pub setup: Setup,
    pub trace: Trace,
    pub net: Net,
    pub dice: Dice,
    pub clients: Process,
    machines: Vec<Machine>,
}

impl Cluster {
    /// Machines that have not been started.
    pub fn new(setup: Setup) -> io::Result<Self> {
        let (trace, mut dice) = (Trace::default(), Dice::seed_from_u64(!setup.seed));
        let net = Net::new(trace.clone(), Dice::from_rng(&mut dice), setup.network_latency_ms);
        let machine = |node| Machine {
            drive: Drive::new(node, dice.next_u64(), trace.clone()),
            clock_error_ms: Arc::default(),
            is_paused: false,
            lost_power: false,
            remembered: None,
            starts: 0,
            generation: 0,
            running: None,
        };
        let machines = (1..=setup.nodes).map(machine).collect();
        let clients = Process::new(dice.next_u64(), 0)?;
        Ok(Self { setup, trace, net, dice, clients, machines })
    }

    pub fn machine(&mut self, node: u32) -> &mut Machine {
        &mut self.machines[node as usize - 1]
    }

    pub fn machines(&self) -> &[Machine] {
        &self.machines
    }

    /// Starts a node unless it is up.
    pub fn start(&mut self, node: u32) {
        let machine = &mut self.machines[node as usize - 1];
        if machine.is_up() {
            return;
        }
        let env = Arc::new(SimEnv {
            node,
            setup: self.setup.clone(),
            trace: self.trace.clone(),
            net: self.net.clone(),
            drive: machine.drive.clone(),
            clock_error_ms: machine.clock_error_ms.clone(),
            dice: Mutex::new(Dice::from_rng(&mut self.dice)),
        });
        let mut process = Process::new(self.dice.next_u64(), self.trace.now_ms())
            .expect("the clients' runtime was built in the same way");
        let (life, listener) = (Arc::<Life>::default(), self.net.listen(node));
        let own = life.clone();
        process.spawn(async move {
            let exit = serve(env, &own, listener).await;
            own.exit.get_or_init(|| exit);
        });
        machine.starts += 1;
        machine.running = Some((process, life));
    }

    /// Ends a node's process. What it wrote stays, synced or not.
    pub fn kill(&mut self, node: u32) {
        self.halt(node, true);
        self.machine(node).drive.platter.kill();
    }

    /// Each unsynced sector survives with the probability `keeping`, or else a random one.
    pub fn cut_power(&mut self, node: u32, keeping: Option<f64>) {
        self.halt(node, false);
        let platter = &self.machine(node).drive.platter;
        keeping.map_or_else(|| platter.power_cut(), |share| platter.power_cut_keeping(share));
    }

    fn halt(&mut self, node: u32, has_power: bool) {
        self.net.disconnect(node, has_power);
        let machine = self.machine(node);
        (machine.running, machine.is_paused, machine.lost_power) = (None, false, !has_power);
        machine.drive.set_trap(None);
    }

    /// Runs for `limit_ms`, or until `is_done`. Says whether it is.
    pub fn run_until(
        &mut self,
        limit_ms: u64,
        mut is_done: impl FnMut(&mut Self) -> bool,
    ) -> Result<bool, Violation> {
        let deadline_ms = self.trace.now_ms().saturating_add(limit_ms);
        while !is_done(self) {
            if self.trace.now_ms() >= deadline_ms {
                return Ok(false);
            }
            self.tick(deadline_ms)?;
        }
        Ok(true)
    }

    /// Moves to the next millisecond in which something happens.
    fn tick(&mut self, deadline_ms: u64) -> Result<(), Violation> {
        let awake = self.machines.iter().filter(|machine| !machine.is_paused);
        let due = awake.filter_map(|machine| Some(machine.running.as_ref()?.0.due_ms));
        let next_ms = due.chain(self.net.next_event_ms()).fold(self.clients.due_ms, u64::min);
        let now_ms = next_ms.min(deadline_ms).max(self.trace.now_ms() + 1);
        self.trace.advance_to(now_ms);
        let (woken, seed) = (self.net.deliver(now_ms), self.setup.seed);
        let run = |id: u32, process: &mut Process| match woken >> id & 1 == 1
            || process.due_ms <= now_ms
        {
            true => process.run(Moment { seed, process: id, now_ms }),
            false => Ok(()),
        };

        let mut outcome =
            run(CLIENTS, &mut self.clients).map_err(|panic| format!("a client {panic}"));
        for node in 1..=self.setup.nodes {
            let machine = self.machine(node);
            let (Some((process, _)), false) = (&mut machine.running, machine.is_paused) else {
                continue;
            };
            let ran = run(node, process).inspect_err(|_| self.kill(node));
            let ran = ran.and_then(|()| self.reap(node));
            outcome = outcome.and(ran.map_err(|cause| format!("node {node} {cause}")));
        }
        outcome.map_err(|message| Violation(Anomaly::Crash, message))
    }

    /// Takes a node down if a trap or its own exit calls for that.
    fn reap(&mut self, node: u32) -> Result<(), String> {
        let machine = self.machine(node);
        let exit = machine.running.as_ref().and_then(|(_, life)| life.exit.get());
        let exit =
            exit.map(|exit| exit.as_ref().map_err(|error| format!("stopped: {error:#}")).copied());
        let (what, has_power) = match (machine.drive.sprung(), exit) {
            (Some(Trap::Kill(_)), _) => ("disk: kills between two operations", true),
            (Some(Trap::CutPower(_)), _) => ("disk: power cuts between two operations", false),
            (_, None) => return Ok(()),
            // After a failed sync the page cache holds bytes that the disk may not.
            (Some(Trap::FailSync), Some(Err(_))) => {
                ("disk: failed syncs that stopped a node", false)
            }
            (Some(Trap::FailWrite), Some(Err(_))) => {
                ("disk: failed writes that stopped a node", true)
            }
            (_, Some(Ok(()))) => ("process: clean stops", true),
            // It is restarted as a service manager would. A failure to open its store is not excused.
            (_, Some(Err(_))) if machine.drive.has_hit_bad_block() && machine.store().is_some() => {
                self.trace.count("disk: writes to a bad block that stopped a node", 1);
                self.kill(node);
                self.start(node);
                return Ok(());
            }
            (_, Some(Err(cause))) => {
                self.kill(node);
                return Err(cause);
            }
        };
        self.trace.count(what, 1);
        if has_power {
            self.kill(node)
        } else {
            self.cut_power(node, None)
        }
        Ok(())
    }
}
