//! Cuts and lineage span topics, and show nothing of those that a user has no right to.

use crate::secured::Secured;

#[test]
fn a_cut_is_known_only_to_those_who_may_describe_all_its_topics() {
    let cluster = Secured::start(1, &[]);
    for topic in ["open", "secret"] {
        cluster.admin(&format!("topic create {topic}")).ok();
    }
    cluster.admin("produce open").input("a\n").ok();
    cluster.admin("cut create close open secret").ok();
    cluster.add_user("ann", &["read,alter-configs,delete --topic open"]);
    let ann = |args: &str| cluster.by("ann", args).run();

    assert_eq!(ann("consume open --as-of close").exits(0).lines(), ["a"]);
    ann("consume secret --as-of close").exits(3).says("lacks the right");
    ann("cut delete close --yes").exits(3).says("no cut \"close\"");
    let refused = ann("topic delete open --yes").exits(3).says("a cut holds");
    assert!(!refused.stderr.contains("secret"), "{refused:?}");

    cluster.admin("acl allow ann --operation describe --topic secret").ok();
    ann("cut delete close --yes").exits(3).says("alter-configs on the topic \"secret\"");
    cluster.admin("acl allow ann --operation alter-configs --topic secret").ok();
    ann("cut delete close --yes").exits(0);
}
