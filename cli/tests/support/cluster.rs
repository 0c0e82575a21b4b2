//! A cluster of real processes that belongs to one test.
//!
//! Invariant: a node that ends without the test having asked for it fails the
//! test, and a failed test shows the end of every node's log.

use std::{
    ops::{Deref, DerefMut},
    path::Path,
    thread,
};

use asof_local::Cluster;
use tempfile::TempDir;

use super::{Asof, BINARY, Grpc, asof, eventually, scratch_dir};

pub struct TestCluster {
    // Declared first, so that the nodes die before their directory goes.
    cluster: Cluster,
    dir: TempDir,
}

impl TestCluster {
    /// A cluster none of whose nodes has been started.
    pub fn planned(size: u32) -> Self {
        let dir = scratch_dir();
        let mut cluster = Cluster::new(BINARY, dir.path(), size).unwrap();
        if let Some(filter) = std::env::var_os("ASOF_LOG") {
            for node in cluster.nodes_mut() {
                node.spec.env.push(("ASOF_LOG".into(), filter.clone()));
            }
        }
        Self { cluster, dir }
    }

    /// A healthy cluster.
    #[track_caller]
    pub fn start(size: u32) -> Self {
        let mut cluster = Self::planned(size);
        cluster.heal();
        cluster
    }

    /// A directory for the test's own files, removed with the cluster.
    pub fn dir(&self) -> &Path {
        self.dir.path()
    }

    /// `asof ARGS`, told of every node. `--servers` in `args` overrides that.
    pub fn asof(&self, args: &str) -> Asof {
        asof(args).env("ASOF_SERVERS", self.addresses().join(","))
    }

    /// `asof ARGS`, told of one node.
    pub fn asof_via(&self, id: u32, args: &str) -> Asof {
        asof(args).env("ASOF_SERVERS", &self.node(id).spec.listen)
    }

    /// Plain gRPC to one node and no other.
    pub fn grpc(&self, id: u32) -> Grpc {
        Grpc::new(&self.node(id).spec.listen)
    }

    /// Resumes or starts every node, and waits until each finds the cluster healthy.
    #[track_caller]
    pub fn heal(&mut self) {
        self.resume(&self.ids());
        self.cluster.start_all().unwrap();
        for id in self.ids() {
            eventually(&format!("node {id} finds the cluster healthy"), || {
                self.assert_no_crash();
                match self.grpc(id).status() {
                    Ok(status) if status.healthy => Ok(()),
                    other => Err(Box::new(other)),
                }
            });
        }
    }

    /// Starts stopped nodes, and waits until they answer.
    #[track_caller]
    pub fn launch(&mut self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.node_mut(id).start().unwrap());
        for &id in ids {
            eventually(&format!("node {id} answers"), || {
                self.assert_no_crash();
                self.grpc(id).status()
            });
        }
    }

    /// SIGKILL.
    pub fn kill(&mut self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.node_mut(id).kill().unwrap());
    }

    /// SIGTERM, after which each node must exit with status 0.
    #[track_caller]
    pub fn stop(&mut self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.node(id).terminate().unwrap());
        for &id in ids {
            let status = self.node_mut(id).wait(super::PATIENCE);
            assert!(status.is_some_and(|status| status.success()), "node {id}: {status:?}");
        }
    }

    /// SIGSTOP.
    pub fn pause(&self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.node(id).pause().unwrap());
    }

    /// SIGCONT.
    pub fn resume(&self, ids: &[u32]) {
        ids.iter().for_each(|&id| self.node(id).resume().unwrap());
    }

    /// The ids of all nodes but `id`.
    pub fn others(&self, id: u32) -> Vec<u32> {
        self.ids().into_iter().filter(|&other| other != id).collect()
    }

    /// Waits until node `via` finds that a partition is led by a node with a quorum.
    #[track_caller]
    pub fn leader_via(&self, via: u32, topic: &str, partition: u32) -> u32 {
        eventually(&format!("node {via} knows a leader of {topic}/{partition}"), || {
            let offsets = self.grpc(via).offsets(topic, partition);
            offsets.as_ref().ok().and_then(|offsets| offsets.leader).ok_or(offsets)
        })
    }

    /// The leader of a topic's first partition, according to node 1.
    #[track_caller]
    pub fn leader(&self, topic: &str) -> u32 {
        self.leader_via(1, topic, 0)
    }

    #[track_caller]
    fn assert_no_crash(&mut self) {
        for node in self.cluster.nodes_mut() {
            let crash = node.exit_status().filter(|status| !status.success());
            assert!(crash.is_none(), "node {} ended by itself: {crash:?}", node.spec.id);
        }
    }
}

impl Deref for TestCluster {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

impl DerefMut for TestCluster {
    fn deref_mut(&mut self) -> &mut Cluster {
        &mut self.cluster
    }
}

impl Drop for TestCluster {
    fn drop(&mut self) {
        let crashed =
            |node: &mut asof_local::Node| node.exit_status().is_some_and(|s| !s.success());
        if thread::panicking() || self.cluster.nodes_mut().iter_mut().any(crashed) {
            for node in self.cluster.nodes() {
                eprintln!("---- node {} ----\n{}", node.spec.id, node.log_tail(40));
            }
        }
        if !thread::panicking() {
            self.assert_no_crash();
        }
    }
}
