//! Workers and their decisions.

use asof_proto::v1::{
    DecideRequest, GiveUp, Output, Record, TakeRequest, decide_response::Outcome,
    decisions_client::DecisionsClient,
};

use crate::{
    case::{Answer, Case, case},
    node::{Node, TIMEOUT_MS, call, text},
    support::eventually,
};

fn taking(node: &Node) -> TakeRequest {
    TakeRequest {
        group: node.fresh(),
        topics: vec!["t".into()],
        max_records: 1,
        timeout_ms: TIMEOUT_MS,
        ..TakeRequest::default()
    }
}

fn take(node: &Node, request: TakeRequest) -> Answer {
    call(DecisionsClient::new(node.channel()).take(request)).map(drop)
}

/// Decides the first record of `t` in a new group.
fn decide(node: &Node, change: impl FnOnce(&mut DecideRequest)) -> Answer {
    let mut client = DecisionsClient::new(node.channel());
    let window = eventually("there is a window", || {
        call(client.take(taking(node)))?.window.ok_or_else(String::new)
    });
    let mut request =
        DecideRequest { window: Some(window), timeout_ms: TIMEOUT_MS, ..Default::default() };
    change(&mut request);
    match call(client.decide(request))?.outcome {
        Some(Outcome::Decided(_)) => Ok(()),
        other => Err(format!("{other:?}")),
    }
}

fn reads(node: &Node, count: usize) -> Answer {
    decide(node, |it| it.reads = vec![it.window.clone().unwrap().span.unwrap(); count])
}

fn output(topic: &str, partition: usize, value_bytes: usize) -> Output {
    let record = Some(Record { value: Some(vec![0; value_bytes].into()), ..Record::default() });
    Output { topic: topic.into(), partition: Some(partition as u32), record }
}

/// In two outputs, since one would not fit a batch. Each value has 5 bytes of framing.
fn large_outputs(node: &Node, bytes: usize) -> Answer {
    let (topic, half) = (node.topic("--partitions 2"), bytes / 2);
    let outputs = vec![output(&topic, 0, half - 64 - 5), output(&topic, 1, bytes - half - 64 - 5)];
    decide(node, |it| it.outputs = outputs)
}

fn wide_outputs(node: &Node, count: usize) -> Answer {
    let topic = node.topic(&format!("--partitions {count}"));
    decide(node, |it| it.outputs = (0..count).map(|at| output(&topic, at, 0)).collect())
}

pub fn cases() -> Vec<Case> {
    vec![
        case("A worker's name", "at most {} bytes", |node, n| {
            take(node, TakeRequest { worker: text(n), ..taking(node) })
        }),
        case("A lease", "a lease lasts", |node, n| {
            take(node, TakeRequest { lease_ms: n as u32, ..taking(node) })
        }),
        case("A decision's other reads", "at most {} other reads", reads),
        case("A reason for giving up", "at most {} bytes", |node, n| {
            decide(node, |it| it.give_up = Some(GiveUp { reason: text(n), ..GiveUp::default() }))
        }),
        case("A decision's outputs, at 64 bytes more for each", "smaller windows", large_outputs),
    ]
}

pub fn wide_cases() -> Vec<Case> {
    vec![
        case("Partitions that a decision has outputs for", "at most {} partitions", wide_outputs)
            .stated(),
    ]
}
