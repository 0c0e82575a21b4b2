//! A node that has lost its disk comes back as a newcomer, under its old id.

use asof_proto::v1::ReplicaState;

use crate::{assert_everywhere, cluster_with, numbered, produce};

#[test]
fn a_wiped_node_rejoins_and_gets_the_whole_history() {
    let mut cluster = cluster_with(&numbered(0..1_000));

    // In the end no disk is left of the three that took the first write.
    for (id, end) in cluster.ids().into_iter().zip(1_000..) {
        cluster.kill(&[id]);
        cluster.node_mut(id).wipe().unwrap();
        assert_eq!(produce(&cluster, &numbered(end..end + 1)), [end]);
        cluster.heal();
    }
    assert_everywhere(&cluster, &numbered(0..1_003));

    // The last newcomer votes: with it, two nodes are a quorum.
    cluster.kill(&[1]);
    assert_eq!(produce(&cluster, &["by two newcomers"]), [1_003]);
}

#[test]
fn a_wiped_node_does_not_vote_away_what_it_acknowledged() {
    let mut cluster = cluster_with(&["on all"]);
    let a = cluster.leader("t");
    let [b, c] = cluster.others(a)[..] else { unreachable!() };

    cluster.kill(&[c]);
    assert_eq!(produce(&cluster, &["on A and B"]), [1]);
    cluster.kill(&[a, b]);
    cluster.node_mut(b).wipe().unwrap();
    cluster.launch(&[b, c]);

    // Were B to vote, C would lead and give offset 1 to this write.
    cluster.asof_via(c, "produce t --timeout 6s").input("usurper\n").run().exits(3);
    assert_eq!(cluster.grpc(c).offsets("t", 0).unwrap().leader, None);
    cluster.asof_via(b, "produce t --timeout 3s").input("usurper\n").run().exits(3);
    let status = cluster.grpc(c).status().unwrap();
    let wiped = status.partitions[0].replicas.iter().find(|replica| replica.node == b).unwrap();
    assert_ne!(wiped.state(), ReplicaState::Current);

    cluster.heal();
    assert_everywhere(&cluster, &["on all", "on A and B"]);
}
