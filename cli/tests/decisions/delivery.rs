//! Outputs reach their topics exactly once, whatever fails.

use std::{
    collections::BTreeMap,
    sync::atomic::{AtomicU64, Ordering},
    thread,
};

use asof_client::{Client, Error, Record};
use asof_proto::v1::{AwaitDeliveryRequest, Reason, TakeRequest};

use crate::{
    client, decision, delivered, history, output, patiently, pointer, run, stage,
    support::{TestCluster, block_on, eventually, http_get, wait_until},
    taking,
};

fn coordinator(cluster: &TestCluster, group: &str) -> u32 {
    let client = client(cluster);
    eventually("it is led", || block_on(client.describe_group(group))).group.coordinator.0
}

/// Copies each input to two topics.
async fn copy(client: &Client, decided: &AtomicU64) -> Result<(), Error> {
    let lease = std::time::Duration::from_secs(2);
    let mut worker = client.worker("in", ["in"]).max_records(3).lease(lease).open().await?;
    while let Some(mut window) = worker.next().await? {
        for record in window.records().iter() {
            let value = record.value.clone().unwrap();
            window.emit("one", Record::new(value.clone()));
            window.emit("many", Record::new(value.clone()).key(value));
        }
        window.decide().await?;
        decided.fetch_add(1, Ordering::Relaxed);
    }
    Ok(())
}

#[test]
fn each_output_arrives_once_while_coordinators_and_leaders_are_killed() {
    const ROUND: usize = 60;
    let mut cluster = TestCluster::start(3);
    for topic in ["in --partitions 2", "one", "many --partitions 3"] {
        run(&cluster, &format!("topic create {topic}"));
    }
    let (workers, decided) = (client(&cluster), &AtomicU64::new(0));
    let (stop, stopped) = tokio::sync::oneshot::channel::<()>();
    let mut inputs = Vec::new();
    thread::scope(|scope| {
        scope.spawn(|| {
            tokio::runtime::Runtime::new().unwrap().block_on(async {
                tokio::select! {
                    _ = stopped => {}
                    ended = copy(&workers, decided) => panic!("{ended:?}"),
                    ended = copy(&workers, decided) => panic!("{ended:?}"),
                }
            });
        });
        let _stop = stop;
        for round in 0..3 {
            let before = decided.load(Ordering::Relaxed);
            for partition in 0..2 {
                let values =
                    Vec::from_iter((0..ROUND).map(|n| format!("{partition}-{round}{n:03}")));
                cluster.grpc(1).commit("in", partition, &values);
                inputs.extend(values);
            }
            wait_until("the work is under way", || decided.load(Ordering::Relaxed) >= before + 2);
            let victims = match round {
                0 => vec![coordinator(&cluster, "in")],
                1 => vec![cluster.leader("one")],
                _ => cluster.ids(),
            };
            cluster.kill(&victims);
            let is_done = |cluster: &TestCluster| {
                let described = block_on(client(cluster).describe_group("in"));
                described.is_ok_and(|it| it.partitions.iter().all(|at| at.lag == Some(0)))
            };
            if victims.len() == 1 {
                wait_until("the survivors finish the round", || is_done(&cluster));
            }
            cluster.heal();
            wait_until("the round is decided", || is_done(&cluster));
        }
    });

    inputs.sort();
    let mut by_source = delivered(&cluster, "one");
    by_source.sort_by_key(|value| value.as_bytes()[0]);
    assert_eq!(by_source, inputs, "each input partition's order is kept");
    block_on(client(&cluster).await_delivery()).unwrap();
    let mut scattered = run(&cluster, "consume many --to-end").lines();
    scattered.sort();
    assert_eq!(scattered, inputs);

    // The windows tile the inputs, and the recorded offsets are where the headers are.
    let (mut pointers, mut recorded) = ([0, 0], BTreeMap::new());
    for decision in history(&cluster, "in") {
        let pointer = &mut pointers[decision.window.partition as usize];
        assert_eq!(std::mem::replace(pointer, decision.window.end.0), decision.window.start.0);
        for placed in decision.outputs {
            for offset in (placed.offset.unwrap().0..).take(placed.count as usize) {
                let place = (placed.topic.clone(), u64::from(placed.partition), offset);
                assert_eq!(recorded.insert(place, decision.id.to_string()), None);
            }
        }
    }
    assert_eq!(pointers, [3 * ROUND as u64; 2]);
    let stored = ["one", "many"].into_iter().flat_map(|topic| {
        run(&cluster, &format!("consume {topic} --to-end --json")).json().into_iter().map(|it| {
            let [partition, offset] =
                ["partition", "offset"].map(|name| it[name].as_u64().unwrap());
            let id = it["headers"][0]["value"].as_str().unwrap().to_owned();
            ((topic.to_owned(), partition, offset), id)
        })
    });
    assert!(recorded == stored.collect());
}

#[test]
fn a_frozen_target_holds_up_only_its_own_outputs() {
    let mut cluster = TestCluster::start(3);
    stage(&cluster, "t", &["0"; 8]);
    run(&cluster, "topic create frail --replicas 1");
    let holder = cluster.leader("frail");
    let one = TakeRequest { max_records: 1, ..taking("t", "w") };
    let grpc = cluster.grpc(cluster.others(holder)[0]);
    grpc.decide(&decision(&grpc.take(&one), vec![output("frail", "first")])).unwrap();
    assert_eq!(delivered(&cluster, "frail"), ["first"]);
    cluster.kill(&[holder]);

    // The lease is void if the coordinator has changed, and the window is then taken again.
    let decide = |outputs: Vec<_>| {
        eventually("it is decided", || grpc.decide(&decision(&grpc.take(&one), outputs.clone())))
    };
    let large = "x".repeat(3 << 20);
    let owed = decide(vec![output("frail", &large), output("t-out", "beside")]);
    decide(vec![output("frail", &large)]);
    let refused = grpc.decide_once(&decision(&grpc.take(&one), vec![output("frail", "more")]));
    let refused = refused.unwrap_err();
    assert!(refused.reason() == Reason::Busy && refused.message.contains("frail"), "{refused}");
    decide(vec![output("t-out", "after")]);
    assert_eq!(delivered(&cluster, "t-out"), ["beside", "after"]);
    assert_eq!(pointer(&cluster, "t"), Some(4));

    let wait = AwaitDeliveryRequest { timeout_ms: 300, topics: Vec::new() };
    block_on(grpc.decisions().await_delivery(wait)).unwrap_err();
    let offsets = |cluster: &TestCluster| -> Vec<_> {
        let outputs = block_on(client(cluster).decision(owed.into())).unwrap().outputs;
        outputs.iter().map(|placed| placed.offset.map(|offset| offset.0)).collect()
    };
    assert_eq!(offsets(&cluster), [None, Some(0)]);
    let page =
        http_get(&cluster.node(coordinator(&cluster, "t")).spec.http_listen, "/metrics").unwrap();
    let backlog = page.1.lines().find(|line| line.starts_with("asof_decision_backlog_bytes{"));
    assert!(backlog.unwrap().rsplit(' ').next().unwrap().parse::<f64>().unwrap() > 6e6);
    eventually("the deletion is refused", || {
        let attempt = cluster.asof("topic delete frail --yes --timeout 1s").run();
        // An attempt that its timeout cuts short has an unknown outcome.
        assert!(matches!(attempt.code, Some(3 | 4)), "{attempt:?}");
        (attempt.code == Some(3)).then_some(()).ok_or(attempt)
    });

    // Enough commits by a group of the same shard to fold its log, and then a restart from that fold.
    let (topic, metadata) = ("t".to_owned(), "m".repeat(4000));
    let pointer = asof_proto::v1::Pointer { topic, offset: Some(0), metadata, ..<_>::default() };
    let mut groups = asof_proto::v1::groups_client::GroupsClient::new(grpc.channel.clone());
    for _ in 0..120 {
        let (group, pointers) = ("neighbour-9".into(), vec![pointer.clone()]);
        let commit = asof_proto::v1::CommitRequest { group, pointers, ..<_>::default() };
        eventually("it commits", || block_on(groups.commit(commit.clone())));
    }
    cluster.kill(&cluster.others(holder));
    cluster.heal();
    let lengths: Vec<_> = delivered(&cluster, "frail").iter().map(String::len).collect();
    assert_eq!(lengths, [5, 3 << 20, 3 << 20]);
    assert_eq!(offsets(&cluster), [Some(1), Some(0)]);
    patiently(&cluster, "topic delete frail --yes").ok();
}
