//! The table: each request, and what it needs.
//!
//! Requests name the topic `orders`, the group `billing` and the subject `orders-value`, which
//! exist, unless they would destroy them.

mod grpc;
mod http;
mod kafka;

pub use self::http::fill;
use crate::{
    secured::{ADMIN, Secured, password},
    table::Row,
};

/// Makes what the rows speak of.
pub fn furnish(cluster: &Secured) {
    cluster.admin("topic create orders --set retention.bytes=123456789").ok();
    cluster.admin("produce orders").input("paid\n").ok();
    cluster.admin("group seek billing orders --to latest").ok();
    for topic in ["rates", "invoices"] {
        cluster.admin(&format!("topic create {topic}")).ok();
    }
    cluster.admin("pipe orders invoices --group copying --to-end --timeout 90s -- cat").ok();
    cluster.admin("topic create archive").ok();
    cluster.admin("cut create close archive").ok();
    let register = "POST /subjects/orders-value/versions";
    assert_eq!(cluster.http(1, Some((ADMIN, &password(ADMIN))), register, http::SCHEMA).0, 200);
}

pub fn all() -> Vec<Row> {
    [grpc::rows(), kafka::rows(), http::rows()].into_iter().flatten().collect()
}
