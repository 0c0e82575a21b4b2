//! The audit mirror, immutability and tamper evidence, on real processes.

#[allow(dead_code)]
#[path = "../kafka/client.rs"]
mod client;
#[path = "../support/mod.rs"]
mod support;

mod faults;
mod mirror;
mod rules;
mod tamper;

use asof_proto::v1::{ReadRequest, Record, read_request::Until};
use serde_json::Value;
use support::{TestCluster, eventually};

const DEFAULT_TRAIL: &str = "asof.audit";

/// Runs a command that must succeed, however slow the machine is.
#[track_caller]
fn run(cluster: &TestCluster, command: &str) -> support::Finished {
    patiently(cluster, command).ok()
}

fn patiently(cluster: &TestCluster, command: &str) -> support::Asof {
    cluster.asof(&format!("{command} --timeout 60s"))
}

/// Each partition's audit lag, as `topic describe` shows it.
#[track_caller]
fn lags(cluster: &TestCluster, topic: &str) -> Vec<Option<u64>> {
    let described = run(cluster, &format!("topic describe {topic} --json")).json().remove(0);
    let routes = described["routes"].as_array().unwrap();
    routes.iter().map(|route| route["audit_lag"].as_u64()).collect()
}

/// Waits until everything that `topic` has committed is in its trails.
#[track_caller]
fn drain(cluster: &TestCluster, topic: &str) {
    for partition in 0..lags(cluster, topic).len() as u32 {
        eventually("the relay catches up", || match cluster.grpc(1).offsets(topic, partition) {
            Ok(offsets) if offsets.audit_lag == Some(0) => Ok(()),
            other => Err(Box::new(other)),
        });
    }
}

#[track_caller]
fn records(cluster: &TestCluster, topic: &str, partition: u32) -> Vec<Record> {
    let (topic, until) = (topic.into(), Some(Until::UntilEnd(true)));
    let request = ReadRequest { topic, partition, until, timeout_ms: 30_000, ..<_>::default() };
    let (records, outcome) = cluster.grpc(1).read(request);
    outcome.unwrap();
    records
}

fn parse(entry: &Record) -> Value {
    serde_json::from_slice(entry.value.as_ref().unwrap()).unwrap()
}

/// What a trail's first partition holds about `topic`, once the relay has caught up.
#[track_caller]
fn entries(cluster: &TestCluster, topic: &str, trail: &str) -> Vec<Value> {
    drain(cluster, topic);
    let all = records(cluster, trail, 0);
    all.iter().map(parse).filter(|entry| entry["originalTopic"] == topic).collect()
}

fn column(entries: &[Value], field: &str) -> Value {
    entries.iter().map(|entry| entry[field].clone()).collect()
}

#[test]
fn the_mirror_and_its_rules() {
    let cluster = TestCluster::start(3);
    mirror::only_what_asks_and_commits_is_mirrored(&cluster);
    mirror::a_required_trail_holds_every_senders_records(&cluster);
    mirror::a_publisher_is_mirrored_unless_it_opts_out(&cluster);
    mirror::whatever_is_admitted_fits_the_trail(&cluster);
    rules::no_door_writes_to_a_trail(&cluster);
    rules::only_a_topic_that_never_held_a_record_becomes_a_trail(&cluster);
    rules::cycles_are_refused(&cluster);
    rules::topics_and_trails_go_once_nothing_is_owed(&cluster);
    rules::no_trim_lands_after_a_topic_was_made_immutable(&cluster);
}
