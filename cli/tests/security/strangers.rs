//! Little is read from a connection before its login, and all of it afterwards.

use crate::secured::{Secured, password};

#[test]
fn a_first_request_may_be_larger_than_a_strangers_share() {
    let cluster = Secured::start(1, &[]);
    cluster.admin("topic create orders").ok();
    // A user each, so that neither password has been hashed before.
    cluster.add_user("shop", &["write --topic orders"]);
    cluster.add_user("app", &["all --subject orders-value"]);

    let append = format!(r#"{{"topic": "orders", "batch": "{}"}}"#, "A".repeat(1 << 20));
    let answer = cluster.rpc(1, Some(("shop", &password("shop"))), "asof.v1.Log/Append", &append);
    let answer = answer.unwrap();
    assert!(answer.contains("REASON_CORRUPT_BATCH"), "{answer}");

    let body = " ".repeat(1 << 20) + r#"{"schema": "\"long\""}"#;
    let register = "POST /subjects/orders-value/versions";
    assert_eq!(cluster.http(1, Some(("app", &password("app"))), register, &body).0, 200);
}
