//! The processes, links, disks and clocks of one cluster, and the actions on them.
//!
//! Invariant: an action has taken full effect when [`Testbed::perform`] returns,
//! and any node that ends without an action having ended it is a violation.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, bail};
use asof_local::Cluster;
use tokio::runtime::Runtime;

use super::{
    Options, Violation,
    damage::{self, Memory},
    disk::Disk,
    proxy::{Proxies, Rules},
    sandbox::{Sandbox, faketime_library},
};
use crate::{
    check::Anomaly,
    schedule::{Action, Cut, Link, Need},
};

/// So that within seconds the journal wraps, checkpoints are taken and segments fill.
const SMALL_FILES: [(&str, u64); 2] =
    [("ASOF_JOURNAL_BYTES", 2 << 20), ("ASOF_SEGMENT_BYTES", 512 << 10)];

pub struct Testbed<'a> {
    // Declared before the disks, so that the nodes die before those are unmounted.
    cluster: Cluster,
    disks: BTreeMap<u32, Disk>,
    proxies: Proxies,
    sandbox: Option<&'a Sandbox>,
    /// The links whose packets are dropped, and the percentage dropped on the rest.
    filter: (Vec<Link>, u32),
    remembered: Memory,
    dir: PathBuf,
    patience: Duration,
}

impl<'a> Testbed<'a> {
    /// Prepares what the options' shapes need, and starts the nodes.
    pub fn start(
        options: &Options,
        sandbox: Option<&'a Sandbox>,
        runtime: &Runtime,
    ) -> Result<Self> {
        let needs = |need| options.shapes.iter().any(|shape| shape.need() == Some(need));
        let private = || sandbox.context("these shapes need root");
        let dir = options.dir.canonicalize()?;
        let cluster = Cluster::new(&options.binary, &dir, options.nodes)?;

        let mut peer_ports = BTreeMap::new();
        for (&id, address) in &cluster.node(1).spec.peers {
            peer_ports.insert(id, address.parse::<std::net::SocketAddr>()?.port());
        }
        let proxies = runtime.block_on(Proxies::start(&peer_ports))?;
        let (disks, filter, remembered) = Default::default();
        let patience = options.patience;
        let mut testbed =
            Self { cluster, disks, proxies, sandbox, filter, remembered, dir, patience };

        if needs(Need::Clocks) {
            private()?.hide_shared_memory()?;
        }
        for id in testbed.cluster.ids() {
            let clock = testbed.clock_file(id);
            let spec = &mut testbed.cluster.node_mut(id).spec;
            spec.env
                .extend(SMALL_FILES.map(|(name, bytes)| (name.into(), bytes.to_string().into())));
            spec.peer_listen = spec.peers.get(&id).cloned();
            let own = testbed.proxies.addresses().into_iter().filter(|((from, _), _)| *from == id);
            spec.peers.extend(own.map(|((_, to), proxy)| (to, proxy.to_string())));
            if needs(Need::Disks) {
                testbed.disks.insert(id, Disk::create(private()?, &spec.data)?);
                spec.data.push("data");
            }
            if needs(Need::Clocks) {
                set_clock(&clock, 0)?;
                spec.env.extend([
                    ("LD_PRELOAD".into(), faketime_library()?.into()),
                    ("FAKETIME_TIMESTAMP_FILE".into(), clock.into()),
                    ("FAKETIME_NO_CACHE".into(), "1".into()),
                    ("FAKETIME_DONT_FAKE_MONOTONIC".into(), "1".into()),
                ]);
            }
        }
        testbed.cluster.start_all().with_context(|| format!("starting {:?}", options.binary))?;
        Ok(testbed)
    }

    /// The nodes' addresses for clients, in order of id.
    pub fn addresses(&self) -> Vec<String> {
        self.cluster.addresses()
    }

    pub fn kafka_addresses(&self) -> Vec<String> {
        self.cluster.kafka_addresses()
    }

    /// Does what an action says to the cluster. Returns details that the action itself lacks.
    pub fn perform(&mut self, action: &Action) -> Result<Option<String>> {
        self.expect_no_exit()?;
        match action {
            Action::Kill(nodes) => self.kill(nodes)?,
            &Action::Stop(node) => self.stop(node)?,
            Action::CutPower(nodes) => {
                self.kill(nodes)?;
                nodes.iter().try_for_each(|&node| self.disk(node)?.cut_power())?;
            }
            Action::Start(nodes) => {
                nodes.iter().try_for_each(|&n| self.cluster.node_mut(n).start())?
            }
            Action::Pause(nodes) => nodes.iter().try_for_each(|&n| self.cluster.node(n).pause())?,
            Action::Resume(nodes) => {
                nodes.iter().try_for_each(|&n| self.cluster.node(n).resume())?
            }
            Action::Cut(Cut::Stall, links) => {
                self.proxies.change(|rules| rules.stalled.extend(links))
            }
            Action::Cut(Cut::Refuse, links) => {
                self.proxies.change(|rules| rules.refused.extend(links))
            }
            Action::Cut(Cut::Packets, links) => {
                self.set_filter([&self.filter.0[..], links].concat(), self.filter.1)?
            }
            &Action::DropPackets(percent) => self.set_filter(self.filter.0.clone(), percent)?,
            &Action::Delay(ms) => {
                self.proxies.change(|rules| rules.delay = Duration::from_millis(ms))
            }
            &Action::Disrupt(seed) => self.proxies.change(|rules| rules.disruption = Some(seed)),
            Action::HealNetwork => {
                self.proxies.change(|rules| *rules = Rules::default());
                self.set_filter(Vec::new(), 0)?;
            }
            &Action::RememberFiles(node) => self.remembered = Memory::of(self.data(node))?,
            &Action::Damage { node, damage, kind, seed } => {
                let earlier = std::mem::take(&mut self.remembered);
                return damage::inflict(self.data(node), damage, kind, seed, &earlier).map(Some);
            }
            &Action::Wipe(node) => self.cluster.node_mut(node).wipe()?,
            Action::FillDisks(nodes) => {
                nodes.iter().try_for_each(|&node| self.disk(node)?.fill())?
            }
            Action::FreeDisks(nodes) => {
                nodes.iter().try_for_each(|&node| self.disk(node)?.free())?
            }
            &Action::HangDisk(node) => self.disk(node)?.hang()?,
            &Action::ThawDisk(node) => self.disk(node)?.thaw()?,
            &Action::SetClock(node, seconds) => set_clock(&self.clock_file(node), seconds)?,
            _ => bail!("{action:?} is not done to the cluster"),
        }
        Ok(None)
    }

    /// Undoes whatever a fault that was cut short has left.
    pub fn heal(&mut self) -> Result<()> {
        self.disks.values_mut().try_for_each(Disk::thaw)?;
        self.cluster.nodes().iter().try_for_each(|node| node.resume())?;
        self.cluster.start_all()?;
        self.perform(&Action::HealNetwork).map(drop)
    }

    pub fn expect_no_exit(&mut self) -> Result<()> {
        for node in self.cluster.nodes_mut() {
            if let Some(status) = node.exit_status() {
                let message = format!(
                    "node {} ended by itself ({status}): {}",
                    node.spec.id,
                    node.log_tail(4)
                );
                bail!(Violation(Anomaly::Crash, message));
            }
        }
        Ok(())
    }

    /// A panic in one task need not end its process, so the logs are searched too.
    pub fn expect_no_panic(&self) -> Result<()> {
        for (id, log) in self.logs()? {
            let mut lines = log.lines().skip_while(|line| !line.contains("panicked at"));
            if let Some(place) = lines.next() {
                bail!(Violation(
                    Anomaly::Crash,
                    format!("node {id}: {place} {}", lines.next().unwrap_or(""))
                ));
            }
        }
        Ok(())
    }

    /// How many times each Raft group has gained a leader, by the nodes' logs.
    pub fn elections(&self) -> Result<BTreeMap<String, u32>> {
        let mut counts = BTreeMap::new();
        for (_, log) in self.logs()? {
            for line in log.lines() {
                let group =
                    line.split_once(" leading group=").and_then(|(_, rest)| rest.split(' ').next());
                if let Some(group) = group {
                    *counts.entry(group.to_owned()).or_default() += 1;
                }
            }
        }
        Ok(counts)
    }

    /// Ends the nodes and removes their data. The logs stay.
    pub fn discard(self) -> Result<()> {
        let (dir, ids) = (self.dir.clone(), self.cluster.ids());
        drop(self);
        for id in ids {
            fs::remove_dir_all(dir.join(format!("node-{id}")))?;
            for file in ["img", "clock"].map(|kind| dir.join(format!("node-{id}.{kind}"))) {
                if file.exists() {
                    fs::remove_file(file)?;
                }
            }
        }
        Ok(())
    }

    fn kill(&mut self, nodes: &[u32]) -> Result<()> {
        // Stopping is quicker than dying, so none of them sees another go.
        nodes.iter().try_for_each(|&node| self.cluster.node(node).pause())?;
        Ok(nodes.iter().try_for_each(|&node| self.cluster.node_mut(node).kill())?)
    }

    fn stop(&mut self, id: u32) -> Result<()> {
        let node = self.cluster.node_mut(id);
        node.terminate()?;
        match node.wait(self.patience) {
            // A fresh handle, so that this exit is not taken for a crash.
            Some(status) if status.success() => *node = asof_local::Node::new(node.spec.clone()),
            Some(_) => self.expect_no_exit()?,
            None => {
                bail!(Violation(Anomaly::NoProgress, format!("node {id} did not stop when asked")))
            }
        }
        Ok(())
    }

    fn set_filter(&mut self, cut: Vec<Link>, percent: u32) -> Result<()> {
        if self.filter.0 != cut || self.filter.1 != percent {
            self.sandbox.context("dropping packets needs root")?.filter(
                &self.proxies.addresses(),
                &cut,
                percent,
            )?;
            self.filter = (cut, percent);
        }
        Ok(())
    }

    fn logs(&self) -> Result<Vec<(u32, String)>> {
        let read = |node: &asof_local::Node| {
            Ok((node.spec.id, String::from_utf8_lossy(&fs::read(&node.spec.log)?).into_owned()))
        };
        self.cluster.nodes().iter().map(read).collect()
    }

    fn data(&self, node: u32) -> &Path {
        &self.cluster.node(node).spec.data
    }

    fn disk(&mut self, node: u32) -> Result<&mut Disk> {
        self.disks.get_mut(&node).context("the node has no disk of its own")
    }

    fn clock_file(&self, node: u32) -> PathBuf {
        self.dir.join(format!("node-{node}.clock"))
    }
}

impl Drop for Testbed<'_> {
    fn drop(&mut self) {
        // A node that waits on a hung disk cannot die.
        self.disks.values_mut().for_each(|disk| drop(disk.thaw()));
    }
}

/// Replaces the file whole, as the node reads it at every look at the clock.
fn set_clock(file: &Path, seconds: i64) -> Result<()> {
    let next = file.with_extension("next");
    fs::write(&next, format!("{seconds:+}\n"))?;
    Ok(fs::rename(next, file)?)
}
