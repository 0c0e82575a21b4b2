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

#[test]
fn a_tree_stops_at_what_the_user_may_not_read() {
    let cluster = Secured::start(1, &[]);
    for topic in ["salaries", "totals"] {
        cluster.admin(&format!("topic create {topic}")).ok();
    }
    cluster.admin("produce salaries").input("confidential\n").ok();
    cluster.admin("pipe salaries totals --group payroll --to-end --timeout 90s -- wc -l").ok();
    cluster.add_user("ann", &["read --topic totals"]);
    let mut secrets = vec!["confidential", "salaries", "payroll"];
    for (cause, right) in [
        ("group_hidden", "read --group payroll"),
        ("topic_hidden", "describe --topic salaries"),
        ("topic_hidden", "read --topic salaries"),
    ] {
        let why = || cluster.by("ann", "why totals/0@0 --json").ok();
        let tree = why();
        assert_eq!(tree.json().last().unwrap()["cause"], cause);
        assert!(!secrets.iter().any(|secret| tree.text().contains(secret)), "{tree:?}");
        cluster.admin(&format!("acl allow ann --operation {right}")).ok();
        assert!(why().text().contains(secrets.pop().unwrap()), "{right}");
    }
}
