//! A cluster of real `asof serve` processes on this machine.
//!
//! Invariant: no node outlives the process that started it. Dropping a
//! [`Cluster`] kills its nodes; if the owner itself is killed, each node sees
//! its standard input close, and on Linux is sent SIGKILL, paused or not.
//!
//! Nodes are numbered from 1. Nothing here talks to a node: wait for a cluster
//! to form with a client.
//!
//! This crate is implementation, and may change in any release.
//!
//! ```no_run
//! # fn main() -> std::io::Result<()> {
//! let mut cluster = asof_local::Cluster::new("target/debug/asof", "/tmp/cluster", 3)?;
//! cluster.node_mut(2).spec.env.push(("ASOF_LOG".into(), "debug".into()));
//! cluster.start_all()?;
//! cluster.node_mut(1).kill()?;
//! cluster.node_mut(1).start()?;
//! # Ok(()) }
//! ```

pub mod disk;
mod node;
mod port;
mod spawn;

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

pub use node::{Node, Spec};
pub use port::Port;

/// A set of nodes and the ports reserved for them.
#[derive(Debug)]
pub struct Cluster {
    // Declared first, so that the nodes die before their ports are released.
    nodes: Vec<Node>,
    _ports: Vec<Port>,
}

impl Cluster {
    /// Plans `size` nodes on free loopback ports, and starts none of them.
    ///
    /// Node `N` keeps its data in `dir/node-N` and logs to `dir/node-N.log`.
    /// The caller removes `dir`, after dropping the cluster.
    pub fn new(binary: impl Into<PathBuf>, dir: impl AsRef<Path>, size: u32) -> io::Result<Self> {
        let (binary, dir) = (binary.into(), dir.as_ref());
        fs::create_dir_all(dir)?;
        let reserve = || (0..size).map(|_| Port::reserve()).collect::<io::Result<Vec<_>>>();
        let (client_ports, kafka_ports, peer_ports) = (reserve()?, reserve()?, reserve()?);
        let http_ports = reserve()?;
        let peers: BTreeMap<_, _> = (1..).zip(peer_ports.iter().map(Port::to_string)).collect();
        let nodes = (1..).zip(&client_ports).zip(&kafka_ports).map(|((id, port), kafka_port)| {
            Node::new(Spec {
                binary: binary.clone(),
                id,
                data: dir.join(format!("node-{id}")),
                log: dir.join(format!("node-{id}.log")),
                listen: port.to_string(),
                kafka_listen: kafka_port.to_string(),
                http_listen: http_ports[id as usize - 1].to_string(),
                peer_listen: None,
                peers: peers.clone(),
                flags: Vec::new(),
                env: Vec::new(),
                prefix: Vec::new(),
            })
        });
        let nodes = nodes.collect();
        let ports = [client_ports, kafka_ports, http_ports, peer_ports];
        Ok(Self { nodes, _ports: ports.into_iter().flatten().collect() })
    }

    /// Every node's id, in order.
    pub fn ids(&self) -> Vec<u32> {
        self.nodes.iter().map(|node| node.spec.id).collect()
    }

    /// Every node's address for clients, in order of id.
    pub fn addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.spec.listen.clone()).collect()
    }

    /// Every node's address for Kafka's clients, in order of id.
    pub fn kafka_addresses(&self) -> Vec<String> {
        self.nodes.iter().map(|node| node.spec.kafka_listen.clone()).collect()
    }

    /// Every node, in order of id.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// Every node, in order of id.
    pub fn nodes_mut(&mut self) -> &mut [Node] {
        &mut self.nodes
    }

    /// The node numbered `id`. Panics if there is none.
    pub fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize - 1]
    }

    /// The node numbered `id`. Panics if there is none.
    pub fn node_mut(&mut self, id: u32) -> &mut Node {
        &mut self.nodes[id as usize - 1]
    }

    /// Starts every node that is not running.
    pub fn start_all(&mut self) -> io::Result<()> {
        for node in &mut self.nodes {
            if !node.is_running() {
                node.start()?;
            }
        }
        Ok(())
    }

    /// Sends SIGKILL to every node before waiting for any, so that none outlasts the others.
    pub fn kill_all(&mut self) -> io::Result<()> {
        self.nodes.iter().try_for_each(Node::send_kill)?;
        self.nodes.iter_mut().try_for_each(Node::kill)
    }

    /// Asks every node to stop, and kills those still running after `patience`.
    pub fn stop_all(&mut self, patience: Duration) -> io::Result<()> {
        self.nodes.iter().try_for_each(Node::terminate)?;
        let deadline = Instant::now() + patience;
        for node in &mut self.nodes {
            node.wait(deadline.saturating_duration_since(Instant::now()));
        }
        self.kill_all()
    }
}
