//! Asof, Kafka and NATS side by side.

fn main() {}
