//! `dev`, `demo` and `bench`: they work, and leave no process or file behind.

use std::{
    net::{TcpListener, TcpStream},
    path::Path,
};

use asof_local::Port;
use rustix::process::{Pid, Signal, kill_process};

use crate::support::{Grpc, Running, TestCluster, asof, paths_under, scratch_dir, wait_until};

/// A running `asof dev`, and the address and pid of each node it announced.
struct Dev {
    running: Running,
    nodes: Vec<(String, Pid)>,
}

impl Dev {
    fn start(temporary: &Path, port: &Port, flags: &[&str]) -> Self {
        let command = asof(&format!("dev --listen {port}")).env("TMPDIR", temporary);
        // A node that inherited this would not start.
        let command = command.env("ASOF_CONFIG", temporary.join("missing.toml"));
        let mut running = flags.iter().fold(command, |command, flag| command.arg(flag)).spawn();
        let mut nodes = Vec::new();
        loop {
            match running.line().split_whitespace().collect::<Vec<_>>()[..] {
                ["node", _, address, "pid", pid] => {
                    nodes.push((address.to_owned(), Pid::from_raw(pid.parse().unwrap()).unwrap()));
                }
                ["Ctrl-C", ..] => return Self { running, nodes },
                _ => {}
            }
        }
    }

    fn any_node_listens(nodes: &[(String, Pid)]) -> bool {
        nodes.iter().any(|(address, _)| TcpStream::connect(address).is_ok())
    }

    #[track_caller]
    fn interrupt(self) -> String {
        self.running.signal(Signal::INT);
        let stderr = self.running.finish().exits(0).stderr;
        assert!(!Self::any_node_listens(&self.nodes));
        stderr
    }
}

#[test]
fn dev_outlives_a_node_and_removes_its_temporary_data() {
    let (temporary, port) = (scratch_dir(), Port::reserve().unwrap());
    let dev = Dev::start(temporary.path(), &port, &[]);
    assert_eq!((dev.nodes.len(), &dev.nodes[0].0), (3, &port.to_string()));
    assert!(!paths_under(temporary.path()).is_empty());
    asof(&format!("topic create t --servers {port}")).ok();

    let (_, pid) = dev.nodes[1];
    kill_process(pid, Signal::KILL).unwrap();
    wait_until("dev reaps the node", || rustix::process::test_kill_process(pid).is_err());
    asof(&format!("produce t --servers {port} --timeout 30s")).input("two of three\n").ok();

    let said = dev.interrupt();
    assert!(said.contains("Node 2 ended") && said.contains("serve --id=2"), "{said}");
    assert_eq!(paths_under(temporary.path()), [] as [&Path; 0]);
}

#[test]
fn dev_starts_again_on_the_same_data() {
    let (dir, port) = (scratch_dir(), Port::reserve().unwrap());
    let data = dir.path().join("my data");
    let flags = ["--data", data.to_str().unwrap()];
    let dev = Dev::start(dir.path(), &port, &flags);
    asof(&format!("topic create t --servers {port} --timeout 30s")).ok();
    asof(&format!("produce t --servers {port} --timeout 30s")).input("kept\n").ok();
    dev.interrupt();

    let other_size = asof(&format!("dev --listen {port} --nodes 5 --data")).arg(&data);
    other_size.run().exits(2).says("3 nodes");
    let dev = Dev::start(dir.path(), &port, &flags);
    assert_eq!(Grpc::new(&dev.nodes[2].0).history("t", 0), ["kept"]);
    dev.interrupt();
}

#[test]
fn dev_on_a_busy_port_says_so_once() {
    let (temporary, port) = (scratch_dir(), Port::reserve().unwrap());
    let _holder = TcpListener::bind(port.address()).unwrap();
    let dev = asof(&format!("dev --listen {port}")).env("TMPDIR", temporary.path());
    let finished = dev.run().exits(1).says(&port.to_string()).says("in use");
    assert_eq!(finished.stderr.lines().count(), 1, "{finished:?}");
    assert_eq!(paths_under(temporary.path()), [] as [&Path; 0]);
}

#[test]
fn nodes_die_with_their_parent_even_when_paused() {
    let (temporary, port) = (scratch_dir(), Port::reserve().unwrap());
    let dev = Dev::start(temporary.path(), &port, &[]);
    kill_process(dev.nodes[0].1, Signal::STOP).unwrap();
    dev.running.signal(Signal::KILL);
    wait_until("no node is left", || !Dev::any_node_listens(&dev.nodes));
}

#[test]
fn the_demo_shows_all_seven_invariants_and_cleans_up() {
    let temporary = scratch_dir();
    let demo = asof("demo").env("TMPDIR", temporary.path()).ok();
    for invariant in [
        "1. Truth advances only on success",
        "2. Failure pauses time",
        "3. Published records are immutable",
        "4. Correctness beats freshness",
        "5. Knowledge is historical",
        "6. The log informs and never acts",
        "7. Truth is monotonic",
        "kill -9 worker",
        "written by a producer",
    ] {
        assert!(demo.text().contains(invariant), "{demo:?}");
    }
    assert_eq!(paths_under(temporary.path()), [] as [&Path; 0]);
}

#[test]
fn an_interrupted_demo_fails_and_cleans_up() {
    let temporary = scratch_dir();
    let mut demo = asof("demo").env("TMPDIR", temporary.path()).spawn();
    while !demo.line().contains("1. ") {}
    demo.signal(Signal::INT);
    demo.finish().exits(1).says("interrupted");
    assert_eq!(paths_under(temporary.path()), [] as [&Path; 0]);
}

#[test]
fn bench_measures_its_own_cluster_and_the_disk() {
    let data = scratch_dir();
    let lines = asof("bench --duration 300ms --json --data").arg(data.path()).ok().json();
    let [run] = &lines[..] else { panic!("{lines:?}") };
    for figure in
        ["/records", "/syncs", "/latency_ms/p50", "/disk/bytes_per_second", "/share_of_disk"]
    {
        assert!(run.pointer(figure).unwrap().as_f64().unwrap() > 0.0, "{figure} in {run}");
    }
    assert_eq!(paths_under(data.path()), [] as [&Path; 0]);
}

#[test]
fn bench_compares_partition_counts_on_a_given_cluster_and_removes_its_topics() {
    let cluster = TestCluster::start(3);
    let bench = "bench --compare-partitions 2,20 --rate 200 --duration 500ms --json --data";
    let lines = cluster.asof(bench).arg(cluster.dir()).ok().json();
    let [few, many, comparison] = &lines[..] else { panic!("{lines:?}") };
    assert_eq!((&few["partitions"], &many["partitions"]), (&2.into(), &20.into()));
    assert_eq!((&few["records"], &many["records"]), (&100.into(), &100.into()));
    assert_eq!(comparison["syncs"], serde_json::json!([few["syncs"], many["syncs"]]));
    assert_eq!(cluster.asof("topic list --json").ok().text(), "");
}
