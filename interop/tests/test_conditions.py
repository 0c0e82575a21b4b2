"""Conditional append and claims from stock clients, through reserved headers."""

import pytest
from confluent_kafka import Consumer, KafkaException, Producer, TopicPartition

from driver.brokers import Cluster
from driver.processes import DEADLINE_S, ROOT

EXPECT = "asof.expect.offset"


def test_conditions_from_kafkajs(processes, binary):
    command = ["node", f"{ROOT.parent}/examples/account/run.js", binary]
    assert "The account was never overdrawn." in processes.run("account", command, {}, 150)


def test_conditions_from_librdkafka(processes, binary):
    """One idempotent producer goes on through every kind of refusal."""
    cluster = Cluster(processes, binary, 1)
    cluster.ask("topic", "create", "account", "--set", "condition.headers=true")
    producer = Producer({"bootstrap.servers": cluster.brokers, "enable.idempotence": True})

    def send(value, headers):
        outcomes = []

        def report(error, message):
            outcomes.append(error.name() if error else message.offset())

        producer.produce("account", value, headers=headers, on_delivery=report)
        assert producer.flush(DEADLINE_S) == 0
        return outcomes[0]

    assert send("early", {EXPECT: "1"}) == "OFFSET_OUT_OF_RANGE"
    assert send("opened", {EXPECT: "0"}) == 0
    assert send("stale", {EXPECT: "0"}) == "OFFSET_OUT_OF_RANGE"
    reader = Consumer({"bootstrap.servers": cluster.brokers, "group.id": "nobody"})
    _, end = reader.get_watermark_offsets(TopicPartition("account", 0), DEADLINE_S)
    reader.close()
    assert send("claimed", {EXPECT: str(end), "asof.claim.take": "7"}) == 1
    assert send("unclaimed", {}) == "POLICY_VIOLATION"
    assert send("unreadable", {EXPECT: "two"}) == "INVALID_RECORD"
    assert send("held", {"asof.claim": "7"}) == 2
    values = [record["value"] for record in cluster.read("account")]
    assert values == ["opened", "claimed", "held"]


def test_conditions_bind_a_transaction_s_writes_but_not_its_end(processes, binary):
    cluster = Cluster(processes, binary, 1)
    cluster.ask("topic", "create", "account")
    producer = Producer({"bootstrap.servers": cluster.brokers, "transactional.id": "teller"})
    producer.init_transactions(DEADLINE_S)
    producer.begin_transaction()
    producer.produce("account", "before the claim")
    assert producer.flush(DEADLINE_S) == 0

    assert cluster.ask("claim", "take", "account") == [{"partition": 0, "claim": 1, "end": 1}]
    producer.commit_transaction(DEADLINE_S)

    producer.begin_transaction()
    producer.produce("account", "after the claim")
    with pytest.raises(KafkaException, match="POLICY_VIOLATION"):
        producer.commit_transaction(DEADLINE_S)
    producer.abort_transaction(DEADLINE_S)
    assert [record["value"] for record in cluster.read("account")] == ["before the claim"]
