//! What reaches a trail, and in what form.

use asof_client::{Client, PublishError};
use asof_proto::{
    batch::{self, BatchBuilder, Compression},
    limits::MAX_MIRRORED_RECORD_BYTES,
    v1::{AppendRequest, Reason, append_request::Payload, append_response::Outcome},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use serde_json::json;

use crate::{
    DEFAULT_TRAIL,
    client::Kafka,
    column, drain, entries, parse, patiently, records, run,
    support::{PATIENCE, TestCluster, append_request, block_on},
};

pub fn batch_of(values: impl IntoIterator<Item = Bytes>, compression: Compression) -> Bytes {
    let mut builder = BatchBuilder::new();
    for value in values {
        builder.push(&batch::Record { value: Some(value), ..<_>::default() });
    }
    builder.finish(compression, None).unwrap().into_bytes()
}

pub fn only_what_asks_and_commits_is_mirrored(cluster: &TestCluster) {
    run(cluster, "topic create orders --set max.message.bytes=1000");
    patiently(cluster, "produce orders").input("unasked\n").ok();
    assert!(!run(cluster, "topic list").text().contains(DEFAULT_TRAIL));

    let record = json!({
        "key": "k", "timestamp": 1_767_225_600_005_i64, "value": r#"{"total": 1.50}"#,
        "headers": [{"key": "a", "value": "1"}, {"key": "a", "value": null}],
    });
    patiently(cluster, "produce orders --audit --format records").input(record.to_string()).ok();
    let too_large = AppendRequest { audit: true, ..append_request("orders", 0, &[[0; 2000]]) };
    assert!(matches!(cluster.grpc(2).append(too_large), Outcome::Refused(_)));
    patiently(cluster, "produce orders").input("unasked\n").ok();
    patiently(cluster, "produce orders --audit").input("not JSON\n").ok();

    drain(cluster, "orders");
    let (source, trail) = (records(cluster, "orders", 0), records(cluster, DEFAULT_TRAIL, 0));
    assert_eq!(trail.len(), 2);
    assert_eq!((&trail[0].key, &trail[0].headers), (&source[1].key, &source[1].headers));
    assert_eq!(
        trail[0].value.as_ref().unwrap(),
        r#"{"originalTopic":"orders","partition":0,"offset":1,"timestamp":"2026-01-01T00:00:00.005Z","principal":"anonymous","payload":{"total": 1.50}}"#
    );
    let last = parse(&trail[1]);
    assert_eq!((&last["offset"], &last["payloadBase64"]), (&json!(3), &json!("bm90IEpTT04=")));
    let described = run(cluster, "topic describe asof.audit --json").json().remove(0);
    assert_eq!(described["trail"], true);
    assert_eq!(described["settings"]["immutable"], "true");
}

pub fn a_required_trail_holds_every_senders_records(cluster: &TestCluster) {
    run(cluster, "topic create payments --set audit.required=true --set audit.topic=ledger");
    for (id, address) in (1..).zip(cluster.kafka_addresses()) {
        let batch = batch_of([id.to_string().into()], Compression::Gzip);
        Kafka::connect(&address).produce("payments", batch).unwrap();
        cluster.grpc(id).commit("payments", 0, &[format!("{id}0")]);
    }
    let found = entries(cluster, "payments", "ledger");
    assert_eq!(column(&found, "payload"), json!([1, 10, 2, 20, 3, 30]));

    let forgery = "[\n{\"principal\":\"admin\"}\r\n]";
    cluster.grpc(1).commit("payments", 0, &[forgery]);
    drain(cluster, "payments");
    for options in ["", "--group auditors"] {
        let printed = run(cluster, &format!("consume ledger --from 6 --count 1 {options}"));
        assert_eq!(printed.lines().len(), 1);
        assert!(printed.text().contains(r#""payload":[ {"principal":"admin"}  ]}"#));
    }
    assert!(run(cluster, "consume ledger --from 6 --count 1 --raw").text().contains(forgery));
}

pub fn a_publisher_is_mirrored_unless_it_opts_out(cluster: &TestCluster) {
    let client = block_on(async { Client::builder(cluster.addresses()).timeout(PATIENCE).build() });
    let bus = client.unwrap().publisher();
    let Err(PublishError::NotWritten(error)) = block_on(bus.publish("events", "early")) else {
        panic!("there is no such topic yet");
    };
    assert_eq!(error.reason(), Some(asof_client::Reason::UnknownTopic));
    run(cluster, "topic create events");
    block_on(bus.publish("events", &json!({"n": 1}))).unwrap();
    block_on(bus.clone().audit(false).publish("events", &json!({"n": 2}))).unwrap();
    let last = block_on(bus.publish_with_key("events", "k", &[3])).unwrap();
    assert_eq!(last.offset.0, 2);
    assert_eq!(records(cluster, "events", 0)[2].key.as_ref().unwrap(), "k");
    let found = entries(cluster, "events", DEFAULT_TRAIL);
    assert_eq!(column(&found, "payload"), json!([{"n": 1}, [3]]));
}

pub fn whatever_is_admitted_fits_the_trail(cluster: &TestCluster) {
    const TINY_RECORDS: usize = 50_000;
    run(cluster, "topic create narrow --replicas 1 --set max.message.bytes=200");
    run(cluster, "topic create dense --set audit.required=true --set audit.topic=narrow");
    let append = |values: Vec<Bytes>| {
        let payload = Some(Payload::Batch(batch_of(values, Compression::Zstd)));
        cluster.grpc(1).append(AppendRequest { payload, ..append_request("dense", 0, &[""]) })
    };
    let binary = |bytes| Bytes::from(vec![0xff; bytes]);
    let Outcome::Refused(refusal) = append(vec![binary(MAX_MIRRORED_RECORD_BYTES)]) else {
        panic!("with its framing, it is over the limit");
    };
    assert_eq!(refusal.reason(), Reason::TooLarge);
    let largest = binary(MAX_MIRRORED_RECORD_BYTES - 16);
    assert!(matches!(append(vec![largest.clone()]), Outcome::Committed(_)));
    assert!(matches!(append(vec!["1".into(); TINY_RECORDS]), Outcome::Committed(_)));

    let found = entries(cluster, "dense", "narrow");
    assert!(
        found.iter().map(|entry| entry["offset"].as_u64().unwrap()).eq(0..=TINY_RECORDS as u64)
    );
    assert!(STANDARD.decode(found[0]["payloadBase64"].as_str().unwrap()).unwrap() == largest);
}
