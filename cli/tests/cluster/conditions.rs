//! Conditional append and claims, from gRPC, the Rust client and the commands.

use asof_client::{Client, Offset, Record};
use asof_proto::v1::{
    AppendRequest, ClaimRequest, Producer, Reason, Refusal, append_request::Payload,
    append_response::Outcome,
};
use futures_util::future::join_all;
use serde_json::json;

use crate::{
    assert_everywhere, cluster_with,
    support::{PATIENCE, TestCluster, append_request, block_on, wait_until},
};

/// The first offset, or the reason and the real end.
fn told(outcome: Outcome) -> Result<u64, (Reason, Option<u64>)> {
    match outcome {
        Outcome::Committed(at) => Ok(at.offset),
        Outcome::Refused(refusal) => Err((refusal.reason(), refusal.end)),
        Outcome::Unknown(unknown) => panic!("{unknown:?}"),
    }
}

fn first_of(producer: i64, value: &str, expected: u64) -> AppendRequest {
    let mut request = append_request("t", 0, &[value]);
    let Some(Payload::Records(records)) = &mut request.payload else { unreachable!() };
    records.producer = Some(Producer { id: (1 << 62) + producer, epoch: 0, sequence: 0 });
    AppendRequest { expected_offset: Some(expected), ..request }
}

#[test]
fn conditions_and_their_repeats_hold_on_every_node_and_outlast_a_crash() {
    let mut cluster = cluster_with(&["before"]);
    assert_eq!(told(cluster.grpc(1).append(first_of(1, "won", 1))), Ok(1));
    for (id, expected) in [(1, 0), (2, 1), (3, 3)] {
        let lost = cluster.grpc(id).append(first_of(2, "lost", expected));
        assert_eq!(told(lost), Err((Reason::UnexpectedOffset, Some(2))));
    }
    assert_eq!(told(cluster.grpc(2).append(first_of(2, "again", 2))), Ok(2), "the same sequence");

    assert_eq!(cluster.asof("claim take t --timeout 30s").ok().text(), "1\n");
    let made = cluster.asof("claim take t --json --timeout 30s").ok().json();
    assert_eq!(made, [json!({"partition": 0, "claim": 2, "end": 3})]);
    cluster.kill_all().unwrap();
    cluster.heal();

    for id in cluster.ids() {
        assert_eq!(told(cluster.grpc(id).append(first_of(1, "won", 1))), Ok(1), "a repeat");
        for claim in [None, Some(1), Some(3)] {
            let fenced =
                cluster.grpc(id).append(AppendRequest { claim, ..first_of(3, "zombie", 3) });
            assert_eq!(told(fenced), Err((Reason::WriterFenced, Some(3))), "{claim:?}");
        }
    }
    let produce = |flags| cluster.asof(&format!("produce t --timeout 30s {flags}")).input("held\n");
    produce("--claim 1").run().exits(3).says("claim 1 has been replaced by claim 2");
    produce("--claim 2").ok();
    produce("--claim 1").input("").run().exits(3).says("not the partition's current claim");
    produce("--claim 2").input("").ok();
    let listed = cluster.asof("claim list t --json --timeout 30s").ok().json();
    assert_eq!(listed, [json!({"partition": 0, "claim": 2, "end": 4})]);
    cluster.asof("claim release t 1 --timeout 30s").run().exits(3).says("replaced");
    cluster.asof("claim release t 2 --timeout 30s").ok();
    produce("--claim 2").run().exits(3).says("released");
    assert_eq!(cluster.grpc(3).commit("t", 0, &["open"]), 4);
    assert_everywhere(&cluster, &["before", "won", "again", "held", "open"]);
}

#[test]
fn a_repeated_claim_is_made_once_and_no_number_uses_up_the_later_ones() {
    let cluster = TestCluster::start(1);
    cluster.asof("topic create t --timeout 30s").ok();
    let claim = |number: Option<u64>, request_id: u64| {
        let (topic, timeout_ms) = ("t".to_owned(), 30_000);
        let request = ClaimRequest { topic, number, request_id, timeout_ms, ..<_>::default() };
        let made = block_on(cluster.grpc(1).log().claim(request));
        let reason = |status| Refusal::from_status(&status).map(|refusal| refusal.reason());
        made.map(|made| made.into_inner().claim).map_err(reason)
    };
    const HIGHEST: u64 = 1 << 62;
    for number in [0, HIGHEST + 1, u64::MAX] {
        assert_eq!(claim(Some(number), 1), Err(Some(Reason::Invalid)), "{number}");
    }
    let unheld = AppendRequest { claim: Some(u64::MAX), ..first_of(1, "unheld", 0) };
    assert_eq!(told(cluster.grpc(1).append(unheld)), Err((Reason::WriterFenced, Some(0))));
    let beyond = first_of(1, "beyond", u64::MAX);
    assert_eq!(told(cluster.grpc(1).append(beyond)), Err((Reason::UnexpectedOffset, Some(0))));

    assert_eq!([claim(Some(HIGHEST), 2), claim(Some(HIGHEST), 2)], [Ok(HIGHEST); 2]);
    assert_eq!([claim(None, 3), claim(None, 3)], [Ok(HIGHEST + 1); 2]);
    assert_eq!(claim(Some(HIGHEST), 2), Err(Some(Reason::WriterFenced)), "it has been replaced");
    assert_eq!([claim(None, 4), claim(None, 3)], [Ok(HIGHEST + 2), Ok(HIGHEST + 3)]);
    let held = AppendRequest { claim: Some(HIGHEST + 3), ..first_of(1, "held", 0) };
    assert_eq!(told(cluster.grpc(1).append(held)), Ok(0));
}

#[test]
fn racing_writers_each_add_to_exactly_what_they_were_told() {
    let cluster = cluster_with(&["before"]);
    let client = Client::builder(cluster.addresses()).timeout(PATIENCE).build().unwrap();
    let writer = async |_| {
        let (producer, mut end) = (client.producer("t").open().await.unwrap(), Offset(0));
        let mut written = 0;
        while written < 5 {
            let pair = [Record::new(format!("{end} a")), Record::new(format!("{end} b"))];
            match producer.append_at(0, end, pair).await.await {
                asof_client::Outcome::Committed { offset, .. } => {
                    assert_eq!(offset, end);
                    (end, written) = (end.plus(2), written + 1);
                }
                asof_client::Outcome::Refused(refusal) => {
                    assert_eq!(refusal.reason, asof_client::Reason::UnexpectedOffset);
                    assert!(refusal.end > Some(end));
                    end = refusal.end.unwrap();
                }
                unknown => panic!("{unknown:?}"),
            }
        }
    };
    block_on(join_all((0..4).map(writer)));
    let pairs = (1..41).step_by(2).flat_map(|end| [format!("{end} a"), format!("{end} b")]);
    assert_everywhere(&cluster, &Vec::from_iter(["before".to_owned()].into_iter().chain(pairs)));
}

#[test]
fn the_command_writes_all_of_its_input_or_says_where_the_partition_ends() {
    let cluster = TestCluster::start(1);
    cluster.asof("topic create t --set max.message.bytes=1000 --timeout 30s").ok();
    let produce = |offset: u64, input: &str| {
        cluster
            .asof(&format!("produce t --json --timeout 30s --expect-offset {offset}"))
            .input(input)
    };
    assert_eq!(produce(0, "a\nb\n").ok().json()[1], json!({"partition": 0, "offset": 1}));
    produce(1, "\n").run().exits(3).says("ends at offset 2, not 1");
    produce(2, "").ok();
    let refused = produce(1, "c\nd\n").run().exits(3).says("ends at offset 2, not 1");
    assert_eq!(refused.says("Committed: nothing").text(), "");
    produce(2, "{\"value\":\"c\"}\nbad\n").arg("--format=records").run().exits(1).says("nothing");

    // The second of these batches expects the real end, and must not get in by itself.
    let long = format!("{}\n", "x".repeat(400)).repeat(9);
    produce(0, &long).run().exits(3).says("line 1 was refused").says("Committed: nothing");
    assert_eq!(produce(2, &long).ok().json().len(), 9);
    assert_eq!(cluster.grpc(1).end("t", 0), 11);

    cluster.asof("topic create wide --partitions 2 --timeout 30s").ok();
    cluster.asof("produce wide --expect-offset 0").input("a\n").run().exits(2).says("--partition");
    cluster.asof("claim take wide").run().exits(2).says("--partition");
    cluster.asof("claim take wide --partition 2").run().exits(3);
    cluster.asof("claim take wide --partition 1 --timeout 30s").ok();
    assert_eq!(cluster.grpc(1).commit("wide", 0, &["another partition"]), 0);
    cluster.asof("produce wide --partition 1 --claim 1 --audit --timeout 30s").input("a\n").ok();
    wait_until("the record is mirrored", || cluster.grpc(1).end("asof.audit", 0) == 1);
    cluster.asof("claim take asof.audit").run().exits(3).says("audit trail");
}

#[test]
fn a_claim_stops_a_decision_but_not_a_delivery() {
    let cluster = TestCluster::start(1);
    let run = |args: &str| cluster.asof(&args.replacen(" --", " --timeout 30s --", 1));
    for topic in ["in", "out", "trail"] {
        run(&format!("topic create {topic} --partitions 1")).ok();
    }
    for topic in ["out", "trail"] {
        run(&format!("claim take {topic} --partition 0")).ok();
    }
    run("topic alter in --set audit.topic=trail --set audit.required=true").ok();
    cluster.grpc(1).commit("in", 0, &["mirrored"]);
    wait_until("the record is mirrored", || cluster.grpc(1).end("trail", 0) == 1);

    let pipe = || run("pipe in out --group g --to-end -- cat");
    pipe().run().exits(3).says("claim");
    assert_eq!(cluster.grpc(1).end("out", 0), 0);
    run("claim release out 1 --partition 0").ok();
    pipe().ok();
    wait_until("the output is delivered", || cluster.grpc(1).end("out", 0) == 1);
}
