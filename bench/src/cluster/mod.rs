//! Three server processes of any kind.
//!
//! Invariant: no server outlives the thread that runs the schedule, and only our own
//! unreaped children are signalled. Nodes are numbered from 0 here, and from 1 by the servers.

mod programs;
pub mod usage;

use std::{
    ffi::OsString,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result, bail};
use rustix::{
    fs::{Advice, fadvise, syncfs},
    process::{Pid, Signal, kill_process},
};
use tempfile::TempDir;

pub use programs::Programs;

pub const NODES: usize = 3;

/// Where clients find the nodes.
#[derive(Clone, Debug, Default)]
pub struct Addresses {
    pub kafka: Vec<String>,
    /// Asof's gRPC, or NATS's own protocol.
    pub native: Vec<String>,
    pub http: Vec<String>,
}

struct Node {
    command: Vec<OsString>,
    log: PathBuf,
    child: Option<Child>,
}

pub struct Cluster {
    pub addresses: Addresses,
    nodes: Vec<Node>,
    dir: TempDir,
    /// Whatever keeps the ports reserved.
    _ports: Box<dyn Send>,
}

impl Cluster {
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// Those of the nodes that are running.
    pub fn pids(&self) -> Vec<u32> {
        self.nodes.iter().filter_map(|node| node.child.as_ref().map(Child::id)).collect()
    }

    /// Starts every node that is not running, and returns before they listen.
    pub fn start(&mut self) -> Result<()> {
        for node in self.nodes.iter_mut().filter(|node| node.child.is_none()) {
            let log = File::options().create(true).append(true).open(&node.log)?;
            let mut command = Command::new("setpriv");
            command.arg("--pdeathsig=KILL").args(&node.command);
            command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
            node.child = Some(command.spawn().context("cannot run setpriv, of util-linux")?);
        }
        Ok(())
    }

    pub fn signal(&self, node: usize, signal: Signal) -> Result<()> {
        let child = self.nodes.get(node).and_then(|node| node.child.as_ref());
        Ok(kill_process(Pid::from_child(child.context("that node is not running")?), signal)?)
    }

    /// Sends SIGKILL, and waits for the process to go.
    pub fn kill(&mut self, node: usize) {
        if let Some(mut child) = self.nodes[node].child.take() {
            // It fails only if the process has ended already.
            child.kill().and_then(|()| child.wait()).ok();
        }
    }

    pub fn kill_all(&mut self) {
        (0..NODES).for_each(|node| drop(self.signal(node, Signal::KILL)));
        (0..NODES).for_each(|node| self.kill(node));
    }

    /// Fails if a node has ended by itself.
    pub fn check(&mut self) -> Result<()> {
        for node in &mut self.nodes {
            if let Some(Ok(Some(status))) = node.child.as_mut().map(Child::try_wait) {
                node.child = None;
                bail!("a server ended with {status}: see {}", node.log.display());
            }
        }
        Ok(())
    }

    /// Waits for the file system to write back all that it holds.
    pub async fn write_back(&self) -> Result<()> {
        let dir = File::open(self.dir())?;
        Ok(tokio::task::spawn_blocking(move || syncfs(dir)).await??)
    }

    /// Takes the cluster's files, and no others, out of the page cache.
    pub async fn evict(&self) -> Result<()> {
        self.write_back().await?;
        let mut paths = vec![self.dir().to_owned()];
        while let Some(path) = paths.pop() {
            // A server may delete a file at any moment.
            if let Ok(entries) = fs::read_dir(&path) {
                paths.extend(entries.flatten().map(|entry| entry.path()));
            } else if let Ok(file) = File::open(&path) {
                fadvise(file, 0, None, Advice::DontNeed)?;
            }
        }
        Ok(())
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.kill_all();
    }
}
