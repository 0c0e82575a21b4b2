//! TLS, users, ACLs and limits, on real nodes and through every door.

mod backup;
mod doors;
mod import;
#[allow(dead_code)]
#[path = "../kafka/client.rs"]
mod kafka;
mod limits;
mod lineage;
mod rights;
mod rows;
mod sasl;
mod secured;
mod strangers;
#[path = "../support/mod.rs"]
mod support;
mod table;
mod tls;
