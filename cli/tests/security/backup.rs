//! A backup leaves nothing out for want of a right.

use crate::secured::Secured;

#[test]
fn a_backup_names_each_right_that_it_lacks() {
    let cluster = Secured::start(1, &[]);
    cluster.admin("topic create loans --set audit.topic=trail").ok();
    cluster.add_user("keeper", &["read --topic loans", "describe --cluster"]);
    let dir = cluster.dir().join("backup");
    let backup = |args: &str| cluster.by("keeper", args).arg(&dir).run();
    backup("backup").exits(3).says("lacks the right describe on 1 of the 2 topics");
    for (complaint, right) in [
        ("describe-configs on it", "describe-configs --topic loans"),
        ("describe on the topic \"trail\"", "read,describe-configs --topic trail"),
        ("describe-configs on the cluster", "describe-configs --cluster"),
    ] {
        backup("backup --topic loans").exits(3).says(complaint);
        assert!(!dir.exists());
        cluster.admin(&format!("acl allow keeper --operation {right}")).ok();
    }
    backup("backup").exits(0).says("in 2 topics");
}
