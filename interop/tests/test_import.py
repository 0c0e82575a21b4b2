"""A consumer group moves from Apache Kafka to Asof, and carries on at the next record."""

import time

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import (
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
)

from driver.brokers import Cluster, start_kafka
from driver.processes import DEADLINE_S

PARTITIONS = {"orders": 3, "latest": 1}
GROUP = "billing"
CODECS = ["none", "gzip", "snappy", "lz4", "zstd"]
EVERYWHERE = [TopicPartition(t, p) for t, count in PARTITIONS.items() for p in range(count)]


def test_import(processes, binary):
    kafka = start_kafka(processes)
    create_topics(kafka)
    write_orders(kafka, "old")
    compact(processes, kafka)
    member = consumer(kafka, GROUP)
    member.subscribe(list(PARTITIONS))
    before = take(member, 40)

    asof = Cluster(processes, binary, 3)
    following = asof.start("import", "kafka", f"--source={kafka}", "--follow")
    processes.until("the copy exists", lambda: len(asof.ask("topic", "list")) == len(PARTITIONS))
    asof.ask("status", "--wait")
    processes.until(
        "it has records", lambda: any(at["end"] for at in asof.ask("offsets", "orders"))
    )
    processes.kill(following)

    following = asof.start("import", "kafka", f"--source={kafka}", "--follow", "--until-idle=1s")
    write_orders(kafka, "new")
    before += take(member, 40)
    member.commit(asynchronous=False)
    assert following.poll() is None, "it cut over while the group had a member"
    member.close()
    processes.finish(following)

    original = everything(kafka)
    assert everything(asof.brokers) == original
    member = consumer(asof.brokers, GROUP)
    member.subscribe(list(PARTITIONS))
    after = take(member, len(original) - len(before))
    member.close()
    # A stable sort, so that each partition's records must have come in order.
    assert sorted(before + after, key=lambda record: record[:2]) == original

    gaps = [line for t in PARTITIONS for line in asof.ask("consume", t, "--to-end", "--gaps")]
    assert {line["gap"] for line in gaps if "gap" in line} >= {"aborted", "marker", "absent"}
    assert asof.ask("offsets", "orders")[0]["start"] == 3
    [latest] = asof.ask("topic", "describe", "latest")
    assert latest["settings"]["cleanup.policy"] == "compact"


def create_topics(kafka):
    admin = AdminClient({"bootstrap.servers": kafka})
    eager = {"segment.ms": "100", "min.cleanable.dirty.ratio": "0"}
    topics = [
        NewTopic("orders", PARTITIONS["orders"]),
        NewTopic("latest", 1, config={"cleanup.policy": "compact", **eager}),
    ]
    backoff = ConfigEntry(
        "log.cleaner.backoff.ms", "100", incremental_operation=AlterConfigOpType.SET
    )
    broker = ConfigResource("broker", "1", incremental_configs=[backoff])
    for futures in [admin.create_topics(topics), admin.incremental_alter_configs([broker])]:
        for future in futures.values():
            future.result(DEADLINE_S)


def write_orders(kafka, age):
    """Plain batches in every codec, around a transaction that aborts and one that commits."""

    def send(producer, label):
        for n in range(12):
            headers = [("twice", b"\xff"), ("twice", None), ("n", str(n))]
            key, value = (None, b"") if n == 0 else (f"key-{n}", f"{age} {label} {n} " * 20)
            producer.produce("orders", value, key, n % 3, headers=headers, timestamp=now_ms() - n)
        assert producer.flush(DEADLINE_S) == 0

    worker = Producer({"bootstrap.servers": kafka, "transactional.id": "worker"})
    worker.init_transactions(DEADLINE_S)
    for end in [worker.abort_transaction, worker.commit_transaction]:
        worker.begin_transaction()
        send(worker, end.__name__)
        for codec in CODECS:
            send(Producer({"bootstrap.servers": kafka, "compression.type": codec}), codec)
        end(DEADLINE_S)
    admin = AdminClient({"bootstrap.servers": kafka})
    for future in admin.delete_records([TopicPartition("orders", 0, 3)]).values():
        future.result(DEADLINE_S)


def compact(processes, kafka):
    """Has Kafka take records out of the middle of batches, and whole batches."""
    producer = Producer({"bootstrap.servers": kafka})
    for keys in [["kept", "a", "also kept", "b"], ["a", "b"], ["a", "b"]]:
        for key in keys:
            producer.produce("latest", f"of {key}", key)
        producer.flush(DEADLINE_S)

    def is_compacted():
        producer.produce("latest", "a record that may begin a segment", str(now_ms()))
        producer.flush(DEADLINE_S)
        offsets = [record[2] for record in everything(kafka) if record[0] == "latest"]
        return offsets[:4] == [0, 2, 6, 7]

    processes.until("Kafka has compacted", is_compacted)


def now_ms():
    return int(time.time() * 1000)


def consumer(brokers, group, **more):
    settings = {"auto.offset.reset": "earliest", "enable.auto.commit": False, "check.crcs": True}
    return Consumer({"bootstrap.servers": brokers, "group.id": group, **settings, **more})


def poll(reader):
    message = reader.poll(DEADLINE_S)
    assert message is not None, "no record came"
    return message


def content(message):
    assert not message.error()
    place = message.topic(), message.partition(), message.offset()
    return (*place, message.timestamp(), message.key(), message.value(), message.headers())


def take(member, count):
    return [content(poll(member)) for _ in range(count)]


def everything(brokers):
    """What a read-committed consumer finds, in order of topic, partition and offset."""
    reader = consumer(brokers, "nobody", **{"enable.partition.eof": True, "fetch.wait.max.ms": 10})
    reader.assign(EVERYWHERE)
    records, ended = [], set()
    while len(ended) < len(EVERYWHERE):
        message = poll(reader)
        if message.error() and message.error().code() == KafkaError._PARTITION_EOF:
            ended.add((message.topic(), message.partition()))
        else:
            records.append(content(message))
    reader.close()
    return sorted(records, key=lambda record: record[:3])
