//! `schema.validation`, and the Rust client's helpers.

use asof_client::{Client, Error, Reason as Why, Schema};
use asof_kafka::ErrorCode;
use asof_proto::{
    batch::{Compression, Record},
    v1::{Reason, Refusal, append_response::Outcome},
};
use serde::{Deserialize, Serialize};

use crate::{
    kafka::{Kafka, batch_of, production},
    rest::{Rest, with_id},
    support::{PATIENCE, TestCluster, append_request, block_on},
};

/// The Avro encoding of a record whose one field is the number 1.
pub const ONE: &[u8] = &[2];

pub fn framed(id: u32, payload: &[u8]) -> Vec<u8> {
    [&[0], &id.to_be_bytes()[..], payload].concat()
}

#[track_caller]
pub fn refusal(outcome: Outcome) -> Refusal {
    match outcome {
        Outcome::Refused(refusal) => refusal,
        other => panic!("{other:?}"),
    }
}

pub fn client(cluster: &TestCluster) -> Client {
    Client::builder(cluster.addresses()).timeout(PATIENCE / 2).build().unwrap()
}

pub fn a_bad_record_refuses_its_batch_through_either_door(cluster: &TestCluster) {
    cluster.asof("topic create strict --set schema.validation=id --timeout 60s").ok();
    let (rest, grpc) = (Rest::new(cluster, 1), cluster.grpc(2));
    let id = rest.register("strict-value", &with_id("Strict", "int"));
    let foreign = rest.register("elsewhere-value", &with_id("Foreign", "int"));
    let (good, torn) = (framed(id, ONE), framed(id, &[0x80]));
    let refused = |bad: &[u8]| {
        let refusal = refusal(grpc.append(append_request("strict", 0, &[&good, bad, &good])));
        assert_eq!(refusal.reason(), Reason::SchemaViolation, "{refusal}");
        assert_eq!(Vec::from_iter(refusal.faults.iter().map(|fault| fault.index)), [1]);
        assert!(refusal.message.contains("index 1"), "{refusal}");
        refusal.message
    };
    assert!(refused(br#"{"id":1}"#).contains("magic byte"));
    assert!(refused(b"").contains("no schema id"));
    assert!(refused(&framed(foreign, ONE)).contains("strict-value"));
    assert!(refused(&framed(u32::MAX, ONE)).contains("4294967295"));
    assert_eq!(grpc.commit("strict", 0, &[&good, &torn]), 0);
    cluster.asof("topic alter strict --set schema.validation=payload --timeout 60s").ok();
    assert!(refused(&torn).contains("does not match"));

    let mut kafka = Kafka::connect(&cluster.node(3).spec.kafka_listen);
    let record = |key: &'static str, value: Option<&Vec<u8>>| Record {
        key: Some(key.into()),
        value: value.cloned().map(Into::into),
        ..Record::default()
    };
    let (kept, tombstone) = (record("a", Some(&good)), record("b", None));
    for codec in Compression::ALL {
        let records = [kept.clone(), tombstone.clone(), record("culprit", Some(&torn))];
        let response = kafka.call(&production("strict", 0, batch_of(&records, codec, None)));
        let answer = &response.responses[0].partition_responses[0];
        assert_eq!(answer.error_code, ErrorCode::INVALID_RECORD, "{answer:?}");
        let [fault] = &answer.record_errors[..] else { panic!("{answer:?}") };
        assert_eq!(fault.batch_index, 2);
        assert!(fault.batch_index_error_message.as_ref().unwrap().contains("culprit"));
    }
    assert_eq!(
        kafka.produce("strict", batch_of(&[kept, tombstone], Compression::Gzip, None)),
        Ok(2)
    );

    rest.ok("DELETE /subjects/strict-value");
    let retired = refusal(grpc.append(append_request("strict", 0, &[&good])));
    assert_eq!(retired.reason(), Reason::SchemaViolation);
    assert_eq!(grpc.end("strict", 0), 4);
}

pub fn the_rust_client_encodes_and_decodes_with_serde(cluster: &TestCluster) {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Order {
        price: Money,
        note: Option<String>,
    }
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct Money {
        cents: i64,
    }
    let money = r#"{"type":"record","name":"Money","fields":[{"name":"cents","type":"long"}]}"#;
    let order = r#"{"type":"record","name":"Order","fields":[{"name":"price","type":"Money"},
        {"name":"note","type":["null","string"]}]}"#;
    block_on(async {
        let client = client(cluster);
        client.register_schema("serde-money", &Schema::avro(money)).await.unwrap();
        let order = Schema::avro(order).reference("Money", "serde-money", None);
        client.register_schema("serde-value", &order).await.unwrap();
        let refused = client.register_schema("serde-value", &Schema::avro(money)).await;
        assert_eq!(refused.unwrap_err().reason(), Some(Why::IncompatibleSchema));

        let encoder = client.encoder("serde-value", None).await.unwrap();
        for note in [None, Some("é".to_owned())] {
            let sent = Order { price: Money { cents: i64::MAX }, note };
            let value = encoder.encode(&sent).unwrap();
            assert_eq!(client.decoder().decode(&value).await, Ok(sent));
        }
        assert!(matches!(encoder.encode(&Money { cents: 1 }), Err(Error::InvalidInput(_))));
        let unknown = client.decoder().decode_json(&framed(123_456, ONE)).await;
        assert_eq!(unknown.unwrap_err().reason(), Some(Why::UnknownSchema));
    });
}
