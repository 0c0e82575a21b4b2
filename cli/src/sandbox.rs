//! The local cluster behind `dev`, `demo` and `bench`.
//!
//! Invariant: dropping a [`Sandbox`] kills its nodes, then removes the directory
//! if it made one. Only a directory that it made is ever removed.

use std::{
    env,
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use asof_client::Client;
use asof_local::{Cluster, Node};
use tempfile::TempDir;

/// How long a cluster may take to form or recover, or a call to be answered.
pub const PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(25);

pub struct Sandbox {
    // Declared first, so that the nodes die before their directory goes.
    pub cluster: Cluster,
    _temporary: Option<TempDir>,
}

impl Sandbox {
    /// Plans a cluster in `dir`, which stays.
    pub fn kept(dir: &Path, size: u32) -> Result<Self> {
        let binary = env::current_exe().context("cannot find this program's own file")?;
        let cluster = Cluster::new(binary, dir, size)
            .with_context(|| format!("cannot set up a cluster in {dir:?}"))?;
        Ok(Self { cluster, _temporary: None })
    }

    /// Plans a cluster in a new directory under `parent`.
    pub fn temporary(parent: &Path, size: u32) -> Result<Self> {
        let dir = (tempfile::Builder::new().prefix("asof-").tempdir_in(parent))
            .with_context(|| format!("cannot make a directory in {parent:?}"))?;
        let Self { cluster, .. } = Self::kept(dir.path(), size)?;
        Ok(Self { cluster, _temporary: Some(dir) })
    }

    /// A client that talks to these nodes and no others.
    pub fn client_of(&self, ids: &[u32], timeout: Duration) -> Result<Client> {
        let servers = ids.iter().map(|&id| &self.cluster.node(id).spec.listen);
        Ok(Client::builder(servers).only_listed_servers(true).timeout(timeout).build()?)
    }

    /// Starts the nodes that are not running, and waits until each finds the cluster healthy.
    pub async fn heal(&mut self, patience: Duration) -> Result<()> {
        self.cluster.start_all().context("cannot start a node")?;
        let start = Instant::now();
        for id in self.cluster.ids() {
            let client = self.client_of(&[id], Duration::from_millis(500))?;
            while !client.status().await.is_ok_and(|status| status.healthy) {
                if let Some(ending) = self.cluster.nodes_mut().iter_mut().find_map(ending) {
                    bail!("node {ending}");
                }
                if start.elapsed() > patience {
                    let last = self.cluster.node(id).log_tail(1);
                    bail!(
                        "the cluster is not healthy after {patience:?}; node {id} last said: {last}"
                    );
                }
                tokio::time::sleep(POLL).await;
            }
        }
        Ok(())
    }
}

/// `ID ended (HOW)`, with its last words if it chose to, once a node has ended.
pub fn ending(node: &mut Node) -> Option<String> {
    let (status, id) = (node.exit_status()?, node.spec.id);
    Some(match status.code() {
        Some(1..) => format!("{id} ended ({status}): {}", node.log_tail(1)),
        _ => format!("{id} ended ({status})"),
    })
}
