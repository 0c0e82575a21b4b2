//! What takes a mount namespace: names that the test controls, and a small disk.
//!
//! Not every machine lets a user make one, so these run only with `--ignored`.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::Path,
    process::{Command, Stdio},
};

use asof_proto::v1::{Reason, append_response::Outcome};

use crate::{
    assert_everywhere, produce,
    support::{TestCluster, append_request, http_get, wait_until},
};

/// Makes the test's file a node's only source of names.
const WITH_NAMES: &str = r#"mount --bind "$0/hosts" /etc/hosts &&
    mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf && exec "$@""#;

/// Rewrites the file in place, so that the mounts show it.
fn resolve(dir: &Path, names: &[(u32, &str)]) {
    let lines: String = names.iter().map(|(id, at)| format!("{at} node{id}.test\n")).collect();
    fs::write(dir.join("hosts"), lines).unwrap();
}

#[test]
#[ignore = "needs the right to make user namespaces"]
fn a_cluster_forms_once_its_names_resolve_and_follows_a_name_that_moves() {
    let mut cluster = TestCluster::planned(3);
    let dir = cluster.dir().to_owned();
    fs::write(dir.join("nsswitch.conf"), "hosts: files\n").unwrap();
    resolve(&dir, &[(1, "127.0.0.1")]);
    for node in cluster.nodes_mut() {
        let spec = &mut node.spec;
        for (id, address) in &mut spec.peers {
            *address = address.replace("127.0.0.1", &format!("node{id}.test"));
        }
        spec.peer_listen = None;
        spec.flags.push(format!("--advertise-host=node{}.test", spec.id).into());
        spec.prefix = ["unshare", "-rm", "sh", "-c", WITH_NAMES].map(Into::into).into();
        spec.prefix.push(dir.clone().into());
    }
    let ready = |cluster: &TestCluster| {
        http_get(&cluster.node(1).spec.http_listen, "/readyz").map(|it| it.0).ok()
    };

    cluster.launch(&[1]);
    for id in [2, 3] {
        cluster.node_mut(id).start().unwrap();
        wait_until("it waits for its name", || cluster.node(id).log_tail(9).contains("to resolve"));
    }
    assert_eq!(ready(&cluster), Some(503));
    resolve(&dir, &[(1, "127.0.0.1"), (2, "127.0.0.1"), (3, "127.0.0.1")]);
    cluster.heal();
    wait_until("node 1 is ready", || ready(&cluster) == Some(200));
    let advertised = format!("{:?}", cluster.grpc(1).status().unwrap().nodes);
    assert!((1..=3).all(|id| advertised.contains(&format!("node{id}.test:"))), "{advertised}");

    // The commands run outside the namespaces, so from here on only the nodes need the names.
    for node in cluster.nodes_mut() {
        node.spec.flags = vec!["--advertise-host=127.0.0.1".into()];
    }
    cluster.stop(&[1, 2, 3]);
    cluster.heal();
    cluster.asof("topic create t --timeout 30s").ok();
    produce(&cluster, &["before"]);
    cluster.kill(&[3]);
    resolve(&dir, &[(1, "127.0.0.1"), (2, "127.0.0.1"), (3, "127.0.0.3")]);
    cluster.heal();
    cluster.kill(&[2]);
    assert_eq!(produce(&cluster, &["after"]), [1], "nodes 1 and 3 are a quorum");
    cluster.heal();
    assert_everywhere(&cluster, &["before", "after"]);
}

#[test]
#[ignore = "needs the right to make user namespaces"]
fn a_full_disk_refuses_writes_serves_reads_and_takes_writes_again_once_a_topic_goes() {
    let mut cluster = TestCluster::planned(1);
    let data = cluster.node(1).spec.data.clone();
    fs::create_dir_all(&data).unwrap();
    // Keeps the disk through restarts, and ends with its input. The journal and the reserve take
    // 240 MiB of it.
    let script = r#"mount -t tmpfs -o size=256m tmpfs "$0" && echo mounted && exec cat"#;
    let mut holder = Command::new("unshare");
    holder.args(["-rm", "sh", "-c", script]).arg(data).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = holder.spawn().unwrap();
    let said = BufReader::new(holder.stdout.take().unwrap()).lines().next();
    assert_eq!(said.unwrap().unwrap(), "mounted");
    let enter = ["nsenter", "-U", "-m", "--preserve-credentials", "-t", &holder.id().to_string()];
    cluster.node_mut(1).spec.prefix = enter.map(Into::into).into();
    cluster.heal();
    for topic in ["t", "bulk"] {
        cluster.asof(&format!("topic create {topic} --timeout 30s")).ok();
    }
    produce(&cluster, &["kept"]);

    let is_refused = |cluster: &TestCluster, topic, value: &str| match cluster
        .grpc(1)
        .append(append_request(topic, 0, &[value]))
    {
        Outcome::Committed(_) => false,
        Outcome::Refused(refusal) if refusal.reason() == Reason::DiskFull => true,
        other => panic!("{other:?}"),
    };
    let value = "x".repeat(1 << 20);
    let taken = (0..100).position(|_| is_refused(&cluster, "bulk", &value)).unwrap();
    assert!(taken > 0);
    cluster.kill(&[1]);
    cluster.launch(&[1]);
    assert!(is_refused(&cluster, "t", "refused"));
    assert!(cluster.grpc(1).history("bulk", 0) == vec![value; taken]);

    cluster.asof("topic delete bulk --yes --timeout 30s").ok();
    wait_until("writes resume", || !is_refused(&cluster, "t", "resumed"));
    assert_everywhere(&cluster, &["kept", "resumed"]);
    cluster.kill(&[1]);
    drop(holder.stdin.take());
    holder.wait().unwrap();
}
