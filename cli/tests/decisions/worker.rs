//! The Rust client's workers.

use std::time::Duration;

use asof_client::{Record, Verdict};
use asof_proto::v1::TakeRequest;

use crate::{
    client, delivered, history, run, stage,
    support::{TestCluster, block_on},
    taking,
};

pub fn a_held_window_keeps_its_lease_and_a_dropped_one_does_not(cluster: &TestCluster) {
    stage(cluster, "held", &["a"]);
    let (grpc, client) = (cluster.grpc(1), client(cluster));
    let open = |lease| block_on(client.worker("held", ["held"]).lease(lease).open()).unwrap();
    let (mut forgetful, mut slow) = (open(Duration::from_secs(3600)), open(Duration::from_secs(3)));
    block_on(async { drop(forgetful.next().await.unwrap()) });
    let mut window = block_on(slow.next()).unwrap().unwrap();
    let rival = TakeRequest { wait_ms: 3_500, ..taking("held", "rival") };
    assert_eq!(grpc.try_take(&rival).unwrap().window, None);
    assert!(matches!(block_on(window.decide()), Ok(Verdict::Decided(_))));
}

pub fn a_window_can_be_decided_in_parts(cluster: &TestCluster) {
    stage(cluster, "parts", &["a", "b", "c"]);
    let client = client(cluster);
    block_on(async {
        let mut worker = client.worker("parts", ["parts"]).until_caught_up().open().await?;
        let mut rest = worker.next().await?.unwrap();
        assert!(rest.split_first(0).is_none() && rest.split_first(3).is_none());
        let mut first = rest.split_first(1).unwrap();
        first.emit("parts-out", Record::new("left out"));
        assert!(matches!(rest.decide().await?, Verdict::Superseded(_)), "out of turn");
        first.give_up("no", None).await?;
        rest.emit("parts-out", Record::new("BC"));
        rest.decide().await?;
        worker.next().await.map(|next| assert!(next.is_none()))
    })
    .unwrap();
    let windows: Vec<_> =
        history(cluster, "parts").iter().map(|it| it.window.to_string()).collect();
    assert_eq!(windows, ["parts/0@0", "parts/0@1..3"]);
    assert_eq!(delivered(cluster, "parts-out"), ["BC"]);
}

pub fn partitions_take_turns(cluster: &TestCluster) {
    run(cluster, "topic create turns --partitions 3");
    (0..3).for_each(|partition| _ = cluster.grpc(1).commit("turns", partition, &["a", "b"]));
    let options = client(cluster).worker("turns", ["turns"]).max_records(1).until_caught_up();
    let (mut worker, mut order) = (block_on(options.open()).unwrap(), Vec::new());
    while let Some(mut window) = block_on(worker.next()).unwrap() {
        order.push(window.span().partition);
        block_on(window.decide()).unwrap();
    }
    assert_eq!(order, [0, 1, 2, 0, 1, 2]);
}
