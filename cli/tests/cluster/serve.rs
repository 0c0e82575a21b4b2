//! `asof serve` as a process: its settings, and what it will not start on.

use std::{fs, net::TcpListener};

use asof_local::{Port, Spec};
use rustix::process::Signal;

use crate::{
    assert_everywhere, cluster_with, produce,
    support::{Finished, Grpc, TestCluster, asof, eventually, scratch_dir},
};

/// Runs a node that must exit with status 1 and an error, not a panic.
#[track_caller]
pub fn refused(spec: &Spec) -> Finished {
    let command = spec.arguments().into_iter().fold(asof(""), |command, arg| command.arg(arg));
    let finished = command.run().exits(1);
    assert!(!finished.stderr.contains("panicked"), "{finished:?}");
    finished
}

#[test]
fn a_flag_overrides_a_variable_which_overrides_the_file() {
    let (dir, port) = (scratch_dir(), Port::reserve().unwrap());
    let config = dir.path().join("asof.toml");
    let text = format!("\u{feff}id = 7\r\ndata = 'here'\r\nlisten = '{port}'\r\n");
    fs::write(&config, text + "kafka-listen = '127.0.0.1:0'\r\nhttp-listen = '127.0.0.1:0'")
        .unwrap();

    let serve = |flags: &str| asof(flags).arg("--config").arg(&config);
    let elsewhere = |name: &str| dir.path().join(name);
    for (command, id, data) in [
        (serve("serve"), 7, "here"),
        (serve("serve").env("ASOF_ID", "8").env("ASOF_DATA", elsewhere("b")), 8, "b"),
        (serve("serve --id 9").env("ASOF_ID", "8").env("ASOF_DATA", elsewhere("c")), 9, "c"),
    ] {
        let node = command.spawn();
        let status = eventually("the node answers", || Grpc::new(&port.to_string()).status());
        assert_eq!(status.node, id);
        assert!(elsewhere(data).is_dir());
        node.signal(Signal::INT);
        let finished = node.finish().exits(0).says("serves HTTP on 127.0.0.1:");
        assert!(finished.stdout.is_empty() && !finished.stderr.contains('\x1b'), "{finished:?}");
    }
}

#[test]
fn wrong_settings_are_wrong_usage_and_touch_nothing() {
    let dir = scratch_dir();
    let (data, config) = (dir.path().join("data"), dir.path().join("asof.toml"));
    for (flags, complaint) in [
        ("--id 0", "not a node id"),
        ("--id 2147483648", "not a node id"),
        ("--id 1 --peers 127.0.0.1:1", "not ID=HOST:PORT"),
        ("--id 1 --peers 1=127.0.0.1:1,1=127.0.0.1:2", "listed twice"),
        ("--id 2 --peers 1=127.0.0.1:1", "--id 2 is not in --peers"),
        ("--peers 1=127.0.0.1:1", "--id is required"),
        ("--http-listen 8081", "not HOST:PORT"),
    ] {
        asof(&format!("serve {flags}")).env("ASOF_DATA", &data).run().exits(2).says(complaint);
    }
    let serve = || asof("serve").env("ASOF_DATA", &data).env("ASOF_CONFIG", &config);
    serve().run().exits(2).says("cannot read");
    fs::write(&config, "peer = '1=127.0.0.1:1'").unwrap();
    serve().run().exits(2).says("did you mean \"peers\"?");
    assert!(!data.exists());
}

#[test]
fn a_port_in_use_is_named() {
    let mut cluster = TestCluster::planned(1);
    let spec = cluster.node(1).spec.clone();
    for address in [&spec.listen, &spec.kafka_listen, &spec.http_listen, &spec.peers[&1]] {
        let _holder = TcpListener::bind(address).unwrap();
        refused(&spec).says(address).says("in use");
    }
    cluster.heal();
}

#[test]
fn a_second_process_on_a_directory_is_refused() {
    let cluster = TestCluster::start(1);
    cluster.asof("topic create t --timeout 30s").ok();
    produce(&cluster, &["before"]);

    let ports = TestCluster::planned(1);
    let mut second = ports.node(1).spec.clone();
    second.data = cluster.node(1).spec.data.clone();
    refused(&second).says("another process");

    produce(&cluster, &["after"]);
    assert_everywhere(&cluster, &["before", "after"]);
}

#[test]
fn the_directory_of_another_node_is_refused() {
    let mut cluster = cluster_with(&["kept"]);
    cluster.kill(&[1, 2]);
    let mut mistaken = cluster.node(1).spec.clone();
    mistaken.data = cluster.node(2).spec.data.clone();
    refused(&mistaken).says("node 2");
    cluster.heal();
    assert_everywhere(&cluster, &["kept"]);
}

#[test]
fn the_directory_of_another_cluster_is_refused() {
    let mut theirs = cluster_with(&["theirs", "theirs too"]);
    theirs.kill_all().unwrap();
    let mut ours = cluster_with(&["ours"]);
    ours.kill(&[1]);

    let mut mistaken = ours.node(1).spec.clone();
    mistaken.data = theirs.node(1).spec.data.clone();
    refused(&mistaken).says("cluster");

    ours.heal();
    assert_everywhere(&ours, &["ours"]);
    theirs.heal();
    assert_everywhere(&theirs, &["theirs", "theirs too"]);
}

#[test]
fn a_data_path_that_is_a_file_is_refused() {
    let cluster = TestCluster::planned(1);
    let spec = &cluster.node(1).spec;
    fs::write(&spec.data, "precious").unwrap();
    refused(spec).says("node-1");
    assert_eq!(fs::read(&spec.data).unwrap(), b"precious");
}

#[test]
fn file_sizes_can_be_set_and_changed_between_runs() {
    let mut cluster = TestCluster::planned(1);
    let sizes = [("ASOF_JOURNAL_BYTES", "1048576"), ("ASOF_SEGMENT_BYTES", "65536")];
    cluster.node_mut(1).spec.env.extend(sizes.map(|(name, value)| (name.into(), value.into())));
    cluster.heal();
    cluster.asof("topic create t --timeout 30s").ok();
    let (node, values) = (cluster.grpc(1), vec!["x".repeat(40_000); 40]);
    values.iter().for_each(|value| _ = node.commit("t", 0, &[value]));
    cluster.kill(&[1]);

    let data = &cluster.node(1).spec.data;
    assert_eq!(fs::metadata(data.join("journal")).unwrap().len(), 1 << 20);
    let report = asof("inspect --json").arg(data).ok().json().remove(0);
    assert!(report["groups"][1]["segments"].as_u64() >= Some(15), "{report}");

    cluster.node_mut(1).spec.env.clear();
    cluster.heal();
    assert!(cluster.grpc(1).history("t", 0) == values);
}
