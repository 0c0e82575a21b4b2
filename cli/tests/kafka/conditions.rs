//! Conditions in reserved headers.

use asof_kafka::{ErrorCode, produce};
use asof_proto::batch::{Compression, Header, Record, Stamp};
use bytes::Bytes;

use crate::{
    client::{LATEST, batch_of, one, production, record, values},
    cluster_with, connect, stories,
    support::TestCluster,
};

const ON: &[(&str, &str)] = &[("condition.headers", "true")];
const EXPECT: &str = "asof.expect.offset";
const WRONG_END: Result<i64, ErrorCode> = Err(ErrorCode::OFFSET_OUT_OF_RANGE);
const FENCED: Result<i64, ErrorCode> = Err(ErrorCode::POLICY_VIOLATION);

#[test]
fn reserved_headers() {
    stories!(
        &cluster_with(3, &[]),
        headers_bind_only_once_the_topic_turns_them_on,
        an_idempotent_producer_carries_on_after_a_refusal,
        a_reused_sequence_is_judged_by_its_own_condition,
        a_claim_is_taken_with_its_batch_or_not_at_all,
    );
}

fn with(value: &str, headers: &[(&'static str, &'static str)]) -> Record {
    let header = |&(key, value): &(&'static str, &'static str)| Header {
        key: key.into(),
        value: Some(value.into()),
    };
    Record { headers: headers.iter().map(header).collect(), ..record(1, value) }
}

fn plain(value: &str, headers: &[(&'static str, &'static str)]) -> Bytes {
    batch_of(&[with(value, headers)], Compression::None, None)
}

fn stamped(record: Record, epoch: i16, sequence: i32) -> Bytes {
    batch_of(&[record], Compression::Gzip, Some(Stamp { id: 7, epoch, sequence }))
}

fn headers_bind_only_once_the_topic_turns_them_on(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 2);
    kafka.create("later", 1, &[]);
    assert_eq!(
        kafka.produce("later", plain("opaque", &[(EXPECT, "9"), ("asof.claim", "x")])),
        Ok(0)
    );
    cluster.asof_via(1, "topic alter later --set condition.headers=true --timeout 30s").ok();
    for id in cluster.ids() {
        let refused =
            connect(cluster, id).call(&production("later", 0, plain("", &[(EXPECT, "9")])));
        let produce::PartitionResponse { error_code, error_message, .. } =
            &refused.responses[0].partition_responses[0];
        assert_eq!(Err(*error_code), WRONG_END);
        assert_eq!(error_message.as_deref(), Some("the partition ends at offset 1, not 9"));
    }
    assert_eq!(kafka.offset_at("later", LATEST).unwrap().0, 1);
    for bad in [(EXPECT, "one"), ("asof.expected.offset", "1")] {
        assert_eq!(kafka.produce("later", plain("", &[bad])), Err(ErrorCode::INVALID_RECORD));
    }
    let pair = [with("a", &[(EXPECT, "1")]), with("b", &[(EXPECT, "2")])];
    assert_eq!(kafka.produce("later", batch_of(&pair, Compression::Zstd, None)), Ok(1));
    assert_eq!(kafka.produce("later", one("unconditional")), Ok(3));
    assert_eq!(values(&kafka.fetch("later", 0)), ["opaque", "a", "b", "unconditional"]);
}

fn an_idempotent_producer_carries_on_after_a_refusal(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("sequence", 1, ON);
    let mut send =
        |record, epoch, sequence| kafka.produce("sequence", stamped(record, epoch, sequence));
    assert_eq!(send(with("a", &[(EXPECT, "0")]), 0, 0), Ok(0));
    assert_eq!(send(with("stale", &[(EXPECT, "0")]), 0, 1), WRONG_END);
    let behind = send(with("behind", &[(EXPECT, "1")]), 0, 2);
    assert_eq!(behind, Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER));
    assert_eq!(send(with("b", &[(EXPECT, "1")]), 0, 1), Ok(1), "as KafkaJS and franz-go do");
    let retry = Record { timestamp: 99, ..with("a", &[(EXPECT, "0")]) };
    assert_eq!(send(retry, 0, 0), Ok(0));
    assert_eq!(send(with("stale", &[(EXPECT, "1")]), 0, 2), WRONG_END);
    assert_eq!(send(with("c", &[(EXPECT, "2")]), 1, 0), Ok(2), "as Java and librdkafka do");
    assert_eq!(values(&kafka.fetch("sequence", 0)), ["a", "b", "c"]);
}

fn a_reused_sequence_is_judged_by_its_own_condition(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 3);
    kafka.create("reused", 1, ON);
    let mut send = |record, sequence| kafka.produce("reused", stamped(record, 0, sequence));
    assert_eq!(send(with("given up on", &[(EXPECT, "0")]), 0), Ok(0));
    assert_eq!(send(with("stale", &[(EXPECT, "0")]), 0), WRONG_END);
    for _repeat in 0..2 {
        assert_eq!(send(with("next", &[(EXPECT, "1")]), 0), Ok(1));
    }
    assert_eq!(send(with("last", &[]), 1), Ok(2));
    assert_eq!(values(&kafka.fetch("reused", 0)), ["given up on", "next", "last"]);
}

fn a_claim_is_taken_with_its_batch_or_not_at_all(cluster: &TestCluster) {
    let mut kafka = connect(cluster, 1);
    kafka.create("claimed", 1, ON);
    let mut send = |batch| kafka.produce("claimed", batch);
    assert_eq!(send(plain("stale", &[("asof.claim.take", "9"), (EXPECT, "1")])), WRONG_END);
    for _repeat in 0..2 {
        assert_eq!(send(stamped(with("mine", &[("asof.claim.take", "5")]), 0, 0)), Ok(0));
    }
    assert_eq!(send(plain("a rival", &[("asof.claim.take", "5")])), FENCED);
    assert_eq!(send(one("no claim")), FENCED);
    assert_eq!(send(plain("still mine", &[("asof.claim", "5")])), Ok(1));
    assert_eq!(cluster.asof("claim take claimed --timeout 30s").ok().text(), "6\n");
    assert_eq!(send(plain("zombie", &[("asof.claim", "5")])), FENCED);
    assert_eq!(send(plain("heir", &[("asof.claim", "6")])), Ok(2));
    assert_eq!(values(&kafka.fetch("claimed", 0)), ["mine", "still mine", "heir"]);
}
