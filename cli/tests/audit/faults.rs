//! The mirror while nodes fail and settings change.

use std::collections::BTreeMap;

use asof_proto::v1::append_response::Outcome;
use serde_json::json;

use crate::{
    column, drain, entries, lags, parse, patiently, records, run,
    support::{TestCluster, append_request, eventually, wait_until},
};

#[test]
fn each_record_has_one_entry_through_failovers_and_changes_of_trail() {
    const LINES: usize = 600;
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create t --partitions 2 --set audit.required=true --set audit.topic=a");
    let mut sent = 0;
    let mut produce = |cluster: &TestCluster| {
        let lines = (sent..sent + LINES).map(|n| format!("{{\"n\":{n}}}\n"));
        sent += LINES;
        patiently(cluster, "produce t --key-field n").input(String::from_iter(lines)).ok();
    };
    for (victim, change) in [
        ("t", "alter a --partitions 3"),
        ("a", "alter t --set audit.topic=b"),
        ("t", "alter t --set audit.topic=a --partitions 3"),
    ] {
        // The leader dies with deliveries under way, and before it has recorded the rest.
        let victim = cluster.leader(victim);
        produce(&cluster);
        cluster.kill(&[victim]);
        produce(&cluster);
        cluster.heal();
        run(&cluster, &format!("topic {change}"));
    }
    produce(&cluster);
    cluster.kill(&[1, 2, 3]);
    cluster.heal();
    drain(&cluster, "t");

    let (mut mirrored, mut lanes) = (BTreeMap::new(), BTreeMap::new());
    for (trail, lane) in [("a", 0), ("a", 1), ("a", 2), ("b", 0)] {
        for entry in records(&cluster, trail, lane).iter().map(parse) {
            let [partition, offset] = ["partition", "offset"].map(|it| entry[it].as_u64().unwrap());
            let before = lanes.insert((trail, partition), (lane, offset));
            assert!(before.is_none_or(|(l, o)| l == lane && o < offset), "{before:?}, {entry}");
            assert_eq!(mirrored.insert((partition, offset), entry["payload"].clone()), None);
        }
    }
    let committed = (0..3).flat_map(|partition| {
        let records = records(&cluster, "t", partition);
        records.into_iter().map(move |record| ((partition.into(), record.offset), parse(&record)))
    });
    assert!(mirrored == committed.collect());
    assert_eq!(mirrored.len(), sent);
}

#[test]
fn a_frozen_trail_shows_as_lag_and_nothing_owed_to_it_goes() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create trail --replicas 1");
    run(&cluster, "topic create t --set audit.topic=trail");
    let holder = cluster.leader("trail");
    let witness = cluster.others(holder)[0];
    cluster.kill(&[holder]);
    patiently(&cluster, "produce t").input("0\n").ok();
    patiently(&cluster, "produce t --audit").input("1\n2\n").ok();
    eventually("the lag shows", || {
        Some(lags(&cluster, "t")).filter(|it| *it == [Some(2)]).ok_or(())
    });
    let status = cluster.asof("status --json").run().exits(3).json().remove(0);
    assert_eq!(status["audit_lags"], json!([{"topic": "t", "partition": 0, "records": 2}]));

    run(&cluster, "topic alter t --set audit.topic=other --set retention.ms=0");
    let start = |cluster: &TestCluster| cluster.grpc(witness).offsets("t", 0).unwrap().start;
    wait_until("retention takes what is not owed", || start(&cluster) > 0);
    let attempts = ["trim t --before end", "delete t", "delete trail"]
        .map(|command| patiently(&cluster, &format!("topic {command} --yes")).spawn());
    for attempt in attempts {
        attempt.finish().exits(3);
    }
    assert_eq!(start(&cluster), 1);
    patiently(&cluster, "produce t").input("a refused deletion leaves it open\n").ok();

    cluster.heal();
    assert_eq!(column(&entries(&cluster, "t", "trail"), "payload"), json!([1, 2]));
    wait_until("retention takes the rest", || start(&cluster) == 4);
    run(&cluster, "topic delete trail --yes");
    run(&cluster, "topic delete t --yes");
}

#[test]
fn a_node_that_slept_through_the_alter_writes_nothing_unmirrored() {
    let mut cluster = TestCluster::start(3);
    run(&cluster, "topic create t");
    let sleeper = cluster.others(cluster.leader("t"))[0];
    let (awake, asleep) = (cluster.others(sleeper)[0], cluster.grpc(sleeper));
    asleep.commit("t", 0, &["0"]);
    cluster.pause(&[sleeper]);
    wait_until("the alter succeeds", || {
        let alter = cluster.asof_via(awake, "topic alter t --set audit.required=true");
        alter.run().code == Some(0)
    });
    let outcome = std::thread::scope(|scope| {
        let write = scope.spawn(|| asleep.append(append_request("t", 0, &["1"])));
        cluster.resume(&[sleeper]);
        write.join().unwrap()
    });
    cluster.heal();
    assert!(!matches!(outcome, Outcome::Refused(_)), "{outcome:?}");
    let later = records(&cluster, "t", 0).len() - 1;
    assert_eq!(entries(&cluster, "t", crate::DEFAULT_TRAIL).len(), later);
}
