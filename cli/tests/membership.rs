//! Growing, shrinking and recovering a cluster of real processes.

mod support;

use std::{
    collections::BTreeSet,
    io::Write,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use serde_json::{Value, json};
use support::{Finished, PATIENCE, TestCluster, asof, eventually, wait_until};

const SCHEMA: &str = r#"{"type":"record","name":"Order","fields":[{"name":"id","type":"long"}]}"#;

/// `size` nodes, of which the first `founders` are running. The others are set up to join.
fn founded_by(founders: u32, size: u32, flags: impl Fn(u32) -> String) -> TestCluster {
    let mut cluster = TestCluster::planned(size);
    for node in cluster.nodes_mut() {
        let spec = &mut node.spec;
        spec.flags.extend(flags(spec.id).split_whitespace().map(Into::into));
        if spec.id > founders {
            spec.flags.push(format!("--peer-advertise={}", spec.peers[&spec.id]).into());
        }
        spec.peers.retain(|&id, _| id <= founders);
    }
    cluster.launch(&Vec::from_iter(1..=founders));
    run(&cluster, "status --wait").exits(0);
    cluster
}

#[track_caller]
fn run(cluster: &TestCluster, args: &str) -> Finished {
    cluster.asof(&format!("{args} --timeout 60s")).run()
}

#[track_caller]
fn ok(cluster: &TestCluster, args: &str) -> Finished {
    run(cluster, args).exits(0)
}

/// One field of every node, in order of id.
#[track_caller]
fn nodes(cluster: &TestCluster, field: &str) -> Value {
    ok(cluster, "node list --json").json().iter().map(|node| node[field].clone()).collect()
}

#[track_caller]
fn await_nodes(cluster: &TestCluster, field: &str, expected: Value) {
    eventually(&format!("the nodes' {field} is {expected}"), || {
        Some(nodes(cluster, field)).filter(|found| *found != expected).map_or(Ok(()), Err)
    });
}

/// Each partition's nodes.
#[track_caller]
fn placement(cluster: &TestCluster, topic: &str) -> Vec<BTreeSet<u64>> {
    let described = ok(cluster, &format!("topic describe {topic} --json")).json().remove(0);
    let ids = |route: &Value| {
        route["replicas"].as_array().unwrap().iter().filter_map(Value::as_u64).collect()
    };
    described["routes"].as_array().unwrap().iter().map(ids).collect()
}

/// How many groups have files on a node, the metadata group included.
fn stored_groups(cluster: &TestCluster, id: u32) -> usize {
    cluster.node(id).spec.data.join("groups").read_dir().unwrap().count()
}

/// A producer that writes 0, 1, 2 and so on until it is told to stop.
struct Writes {
    topic: &'static str,
    stop: Arc<AtomicBool>,
    producer: JoinHandle<Finished>,
}

impl Writes {
    fn start(cluster: &TestCluster, topic: &'static str) -> Self {
        let mut producer = cluster.asof(&format!("produce {topic} --json --timeout 60s")).spawn();
        let (mut input, stop) = (producer.take_input(), Arc::new(AtomicBool::new(false)));
        let stopped = stop.clone();
        thread::spawn(move || {
            for value in (0..).take_while(|_| !stopped.load(Ordering::Relaxed)) {
                drop(writeln!(input, "{value}"));
                thread::sleep(Duration::from_millis(20));
            }
        });
        Self { topic, stop, producer: thread::spawn(|| producer.finish()) }
    }

    /// The producer saw no error, and the topic holds each record once, where it was acknowledged.
    #[track_caller]
    fn check(self, cluster: &TestCluster) {
        self.stop.store(true, Ordering::Relaxed);
        let acknowledged = self.producer.join().unwrap().exits(0).json();
        let place = |it: &Value| (it["partition"].as_u64(), it["offset"].as_u64());
        let mut expected: Vec<_> =
            (0..).zip(&acknowledged).map(|(n, it)| (place(it), json!(n.to_string()))).collect();
        let read = ok(cluster, &format!("consume {} --to-end --json", self.topic)).json();
        let mut held: Vec<_> = read.iter().map(|it| (place(it), it["value"].clone())).collect();
        expected.sort_by_key(|it| it.0);
        held.sort_by_key(|it| it.0);
        assert!(expected.len() > 10);
        assert_eq!(held, expected);
    }
}

#[test]
fn replacing_every_founder_keeps_the_history_the_groups_and_the_schemas() {
    let mut cluster = founded_by(3, 6, |_| String::new());
    ok(&cluster, "topic create live --partitions 3");
    ok(&cluster, "topic create old");
    ok(&cluster, "topic create single --replicas 1");
    cluster.asof("produce old").input("a\nb\nc\nd\n").ok();
    cluster.asof("produce single").input("only\n").ok();
    ok(&cluster, "topic trim old --before 1 --yes");
    assert_eq!(ok(&cluster, "consume old --group g --count 2").lines(), ["b", "c"]);
    let schema = cluster.dir().join("order.avsc");
    std::fs::write(&schema, SCHEMA).unwrap();
    cluster.asof("schema register orders-value").arg(&schema).ok();
    let registered = ok(&cluster, "schema get orders-value --json").json();
    let writes = Writes::start(&cluster, "live");
    let mut tail = cluster.asof("consume old --from 4 --timeout 60s").spawn();

    run(&cluster, "node drain 1").exits(3).says("add a node first");
    for (old, new) in [(1, 4), (2, 5), (3, 6)] {
        // Each newcomer knows only of the next node to go.
        let seed = cluster.node(old).spec.peers[&old].clone();
        let spec = &mut cluster.node_mut(new).spec;
        spec.peers.clear();
        spec.flags.push(format!("--join={seed}").into());
        cluster.launch(&[new]);
        await_nodes(&cluster, "id", json!([old, old + 1, old + 2, new]));
        run(&cluster, &format!("node remove {old} --yes")).exits(3).says("is not drained");
        ok(&cluster, &format!("node drain {old}"));
        // The moves outlive whoever drives them.
        cluster.kill(&[old + 1]);
        cluster.launch(&[old + 1]);
        ok(&cluster, &format!("node drain {old} --wait"));
        wait_until("only the metadata is left on it", || stored_groups(&cluster, old) <= 1);
        ok(&cluster, &format!("node remove {old} --yes"));
        cluster.stop(&[old]);
    }
    writes.check(&cluster);
    cluster.asof("produce old --timeout 60s").input("e\n").ok();
    assert_eq!(tail.line(), "e");

    cluster.kill(&[4, 5, 6]);
    cluster.launch(&[4, 5, 6]);
    ok(&cluster, "status --wait --verify");
    assert_eq!(
        (nodes(&cluster, "id"), nodes(&cluster, "votes")),
        (json!([4, 5, 6]), json!([true, true, true]))
    );
    assert_eq!(ok(&cluster, "consume old --to-end").lines(), ["b", "c", "d", "e"]);
    assert_eq!(ok(&cluster, "consume single --to-end").lines(), ["only"]);
    assert_eq!(ok(&cluster, "consume old --group g --count 1").lines(), ["d"]);
    assert_eq!(ok(&cluster, "schema get orders-value --json").json(), registered);
}

#[test]
fn three_grow_to_five_and_shrink_and_the_removed_ids_come_back() {
    let rack = |id| ["a", "a", "b", "c", "b"][id as usize - 1];
    let mut cluster = founded_by(3, 5, |id| format!("--rejoin --rack={}", rack(id)));
    ok(&cluster, "topic create t --partitions 8");
    let writes = Writes::start(&cluster, "t");
    cluster.launch(&[4, 5]);
    await_nodes(&cluster, "votes", json!([true, true, true, true, true]));
    let is_spread = |nodes: &BTreeSet<u64>| {
        nodes.len() == 3 && BTreeSet::from_iter(nodes.iter().map(|&id| rack(id as u32))).len() == 3
    };
    wait_until("every partition is in three racks, and every node has some", || {
        let placed = placement(&cluster, "t");
        placed.iter().all(is_spread) && placed.iter().filter(|it| it.contains(&5)).count() >= 3
    });

    ok(&cluster, "topic alter t --replicas 5");
    ok(&cluster, "node moves --wait");
    assert!(placement(&cluster, "t").iter().all(|nodes| nodes.len() == 5));
    run(&cluster, "node drain 5").exits(3).says("\"t\" has 5 replicas");
    ok(&cluster, "topic alter t --replicas 3");
    ok(&cluster, "node drain 3");
    ok(&cluster, "node drain 3 --undo");
    ok(&cluster, "node drain 4 5 --wait");
    assert_eq!(nodes(&cluster, "votes"), json!([true, true, true, false, false]));
    assert_eq!(nodes(&cluster, "replicas"), json!([8, 8, 8, 0, 0]));

    // One is removed while it is down, and the other while it runs.
    cluster.stop(&[4]);
    ok(&cluster, "node remove 4 5 --yes");
    wait_until("node 5 knows", || cluster.node(5).log_tail(50).contains("has been removed"));
    assert_eq!(nodes(&cluster, "id"), json!([1, 2, 3]));
    cluster.stop(&[5]);
    let spec = cluster.node(5).spec.clone();
    let arguments = spec.arguments().into_iter().filter(|argument| argument != "--rejoin");
    arguments.fold(asof(""), |command, it| command.arg(it)).run().exits(1).says("--rejoin");
    cluster.launch(&[4, 5]);
    await_nodes(&cluster, "votes", json!([true, true, true, true, true]));
    ok(&cluster, "status --wait");
    writes.check(&cluster);
}

#[test]
fn one_node_grows_to_three_and_a_throttled_move_shows_its_progress() {
    let mut cluster = founded_by(1, 3, |_| String::new());
    ok(&cluster, "topic create t");
    // A batch is copied whole, and one producer could put all of this in one.
    let quarter = format!("{}\n", "x".repeat(500_000)).repeat(4);
    (0..4).for_each(|_| drop(cluster.asof("produce t --timeout 60s").input(quarter.clone()).ok()));
    let large = quarter.repeat(4);
    ok(&cluster, "consume t --group g --count 1");
    cluster.launch(&[2, 3]);
    await_nodes(&cluster, "votes", json!([true, true, true]));

    run(&cluster, "node balance --bytes-per-second 5").exits(3).says("at least");
    ok(&cluster, "node balance --bytes-per-second 65536");
    for (bad, why) in [("1,2", "1, 3 or 5"), ("1,2,2", "named twice"), ("9", "no node 9")] {
        run(&cluster, &format!("node move t 0 --to {bad}")).exits(3).says(why);
    }
    ok(&cluster, "node move t 0 --to 2");
    let moving = eventually("some is copied", || {
        let moves = ok(&cluster, "node moves --json").json();
        moves.into_iter().find(|it| it["topic"] == "t" && it["copied"] != 0).ok_or(())
    });
    assert!(moving["copied"].as_u64() < Some(16) && moving["end"] == 16, "{moving}");
    // The newcomer serves all of it meanwhile, from the node that has it.
    assert_eq!(cluster.asof_via(2, "consume t --to-end --timeout 60s").ok().text(), large);
    ok(&cluster, "node balance --bytes-per-second 0");
    ok(&cluster, "node moves --wait");
    assert_eq!(placement(&cluster, "t"), [BTreeSet::from([2])]);

    cluster.kill(&[1]);
    run(&cluster, "node move t 0 --to 1").exits(3).says("cost a quorum");
    assert_eq!(ok(&cluster, "consume t --group g --to-end").lines().len(), 15);
}

#[test]
fn a_survivor_recovers_from_a_lost_majority_and_fences_it() {
    let mut cluster = founded_by(3, 3, |_| String::new());
    ok(&cluster, "topic create t");
    ok(&cluster, "topic create elsewhere --replicas 1");
    ok(&cluster, "node move elsewhere 0 --to 2 --wait");
    cluster.asof("produce t").input("a\nb\n").ok();
    assert_eq!(ok(&cluster, "consume t --group g --count 1").lines(), ["a"]);
    cluster.heal();
    let data = cluster.node(1).spec.data.clone();
    let recover = |flags: &str| asof(&format!("node recover {flags} --data")).arg(&data).run();
    recover("--lost 2,3 --yes").exits(1).says("another process");
    cluster.stop(&[1]);
    cluster.asof("produce t --timeout 60s").input("lost\n").ok();
    cluster.kill(&[2, 3]);

    recover("--lost 1,2 --yes").exits(1).says("named as lost");
    recover("--lost 2,9 --yes").exits(1).says("no node 9");
    recover("--lost 2,3").exits(2).says("even if it was acknowledged").says("--yes");
    let report = recover("--lost 2,3 --yes").exits(0).lines();
    assert!(report.iter().any(|line| line.starts_with("t/0 ") && line.contains("on node 1")));
    assert!(report.iter().any(|line| line.starts_with("elsewhere/0 ") && line.contains("no copy")));
    cluster.launch(&[1]);
    cluster.asof("produce t --timeout 60s").input("c\n").ok();
    ok(&cluster, "topic delete elsewhere --yes");

    let node = cluster.node_mut(2);
    node.start().unwrap();
    assert_eq!(node.wait(PATIENCE).and_then(|status| status.code()), Some(1));
    assert!(node.log_tail(5).contains("has been removed"));
    *node = asof_local::Node::new(node.spec.clone());
    node.wipe().unwrap();
    cluster.node_mut(3).spec.flags.push("--rejoin".into());
    cluster.heal();
    ok(&cluster, "node moves --wait");
    cluster.kill(&[1]);
    assert_eq!(ok(&cluster, "consume t --group g --to-end").lines(), ["b", "c"]);
}

#[test]
fn what_only_the_lost_founders_held_is_refounded_and_they_found_no_second_cluster() {
    let mut cluster = founded_by(3, 4, |_| String::new());
    ok(&cluster, "node balance --automatic false");
    ok(&cluster, "topic create ledger --set immutable=true --set audit.required=true");
    cluster.asof("produce ledger --timeout 60s").input("a\nb\nc\n").ok();
    ok(&cluster, "consume ledger --group g --count 2");
    ok(&cluster, "consume asof.audit --count 3");
    cluster.launch(&[4]);
    await_nodes(&cluster, "id", json!([1, 2, 3, 4]));
    // So that the lost log has a floor.
    ok(&cluster, "node move ledger 0 --to 3,2,1 --wait");
    ok(&cluster, "node move asof.audit 0 --to 4 --wait");
    ok(&cluster, "node refound ledger --yes").says("nothing to refound");
    cluster.heal();
    let founded = cluster.grpc(4).status().unwrap().cluster;
    cluster.stop(&[4]);
    cluster.kill(&[1, 2, 3]);

    let data = cluster.node(4).spec.data.clone();
    asof("node recover --lost 1,2,3 --yes --data").arg(&data).ok().says("asof node refound");
    cluster.launch(&[4]);
    let plan = eventually("the lost nodes are fenced", || {
        let plan = run(&cluster, "node refound (groups) --dry-run").lines();
        if plan.iter().all(|line| !line.contains("alone")) && plan.len() > 1 {
            Ok(plan)
        } else {
            Err(plan)
        }
    });
    assert_eq!(plan.iter().filter(|line| line.contains("has no copy left")).count(), 6);
    run(&cluster, "node refound (groups)").exits(2).says("--yes");
    ok(&cluster, "node refound (groups) --yes");
    ok(&cluster, "consume asof.audit --group g --count 1");

    (1..=3).for_each(|id| cluster.node_mut(id).wipe().unwrap());
    cluster.launch(&[1]);
    wait_until("node 4 has called", || cluster.node(1).log_tail(50).contains("existing cluster"));
    cluster.launch(&[2, 3]);
    await_nodes(&cluster, "up", json!([true, true, true, true]));
    assert_eq!(cluster.grpc(1).status().unwrap().cluster, founded);
    wait_until("the new disks are found blank", || {
        run(&cluster, "node refound ledger --yes").stderr.contains("Refounded")
    });
    let written = cluster.asof("produce ledger --json --timeout 60s").input("d\n").ok();
    assert_eq!(written.json(), [json!({"partition": 0, "offset": 0})]);
    let mirrored = ok(&cluster, "consume asof.audit --from 3 --count 1").text().to_owned();
    assert!(mirrored.contains("ledger"), "a reused offset is mirrored too: {mirrored}");

    ok(&cluster, "node moves --wait");
    cluster.heal();
    ok(&cluster, "node drain 4 --wait");
    ok(&cluster, "node remove 4 --yes");
    cluster.kill(&[1, 2, 3, 4]);
    cluster.launch(&[1, 2, 3]);
    assert_eq!(ok(&cluster, "consume ledger --group g --to-end").lines(), ["d"]);
    assert_eq!(ok(&cluster, "consume asof.audit --group g --to-end").lines().len(), 3);
}

#[test]
fn a_copy_that_is_left_alone_is_never_refounded_and_goes_on_once_it_is_trusted() {
    let mut cluster = founded_by(3, 5, |_| String::new());
    ok(&cluster, "node balance --automatic false");
    ok(&cluster, "topic create t");
    cluster.asof("produce t --timeout 60s").input("a\nb\n").ok();
    cluster.launch(&[4, 5]);
    await_nodes(&cluster, "votes", json!([true, true, true, true, true]));
    ok(&cluster, "node moves --wait");
    cluster.heal();
    cluster.kill(&[2, 3]);
    // The copy on node 1 never hears of this move, and cannot tell how far it went.
    ok(&cluster, "node move t 0 --to 1,4,5");
    let kept = run(&cluster, "node refound t --yes").exits(1);
    assert!(kept.text().contains("node 1 holds some of it"), "{}", kept.text());
    let kept = run(&cluster, "node refound t --dry-run --json").exits(1).json().remove(0);
    assert!(kept["topic"] == "t" && kept["partition"] == 0 && kept["lost"] == false, "{kept}");

    cluster.stop(&[1]);
    let data = cluster.node(1).spec.data.clone();
    let recover = |flags: &str| {
        asof(&format!("node recover --lost 2,3 --yes {flags} --data")).arg(&data).run()
    };
    let fate = |report: Finished| report.lines().into_iter().find(|it| it.starts_with("t/0 "));
    assert!(fate(recover("").exits(0).says("--trust")).unwrap().contains("is left alone"));
    cluster.launch(&[1]);
    ok(&cluster, "topic list");
    run(&cluster, "offsets t").exits(3);

    cluster.stop(&[1]);
    recover("--trust t/7").exits(1).says("no partition \"t/7\"");
    assert!(fate(recover("--trust t/0").exits(0)).unwrap().contains("what is on node 1"));
    cluster.launch(&[1]);
    cluster.asof("produce t --timeout 60s").input("c\n").ok();
    wait_until("it has moved", || placement(&cluster, "t") == [BTreeSet::from([1, 4, 5])]);
    cluster.kill(&[1]);
    assert_eq!(ok(&cluster, "consume t --until 3").lines(), ["a", "b", "c"]);
}

/// The nodes see a hosts file of the test's own, and no DNS.
#[test]
#[cfg(target_os = "linux")]
fn names_may_resolve_late_and_then_to_another_address() {
    let unshare = std::process::Command::new("unshare").args(["-rm", "true"]).status();
    if !unshare.is_ok_and(|status| status.success()) {
        return eprintln!("skipped: this user may not make a mount namespace");
    }
    let mut cluster = TestCluster::planned(3);
    let (hosts, switch) = (cluster.dir().join("hosts"), cluster.dir().join("nsswitch.conf"));
    std::fs::write(&switch, "hosts: files\n").unwrap();
    std::fs::write(&hosts, "127.0.0.1 node-1 node-2\n").unwrap();
    let script = r#"mount --bind "$0" /etc/hosts && mount --bind "$1" /etc/nsswitch.conf && shift && exec "$@""#;
    for node in cluster.nodes_mut() {
        node.spec.prefix = ["unshare", "-rm", "sh", "-c", script].map(Into::into).into();
        node.spec.prefix.extend([hosts.clone().into(), switch.clone().into()]);
        node.spec.peer_listen = None;
        for (id, address) in &mut node.spec.peers {
            *address = address.replace("127.0.0.1", &format!("node-{id}"));
        }
    }
    cluster.launch(&[1, 2]);
    cluster.node_mut(3).start().unwrap();
    wait_until("node 3 waits for its name", || cluster.node(3).log_tail(5).contains("own name"));
    wait_until("node 1 cannot find it", || cluster.node(1).log_tail(50).contains("lookup"));
    std::fs::write(&hosts, "127.0.0.1 node-1 node-2 node-3\n").unwrap();
    cluster.heal();
    ok(&cluster, "topic create t");

    cluster.kill(&[3]);
    std::fs::write(&hosts, "127.0.0.1 node-1 node-2\n127.0.0.2 node-3\n").unwrap();
    cluster.heal();
    let old = cluster.node(3).spec.peers[&3].replace("node-3", "127.0.0.1");
    assert!(std::net::TcpStream::connect(old).is_err(), "it has left its old address");
    cluster.kill(&[2]);
    cluster.asof("produce t --timeout 60s").input("by way of node 3\n").ok();
}
