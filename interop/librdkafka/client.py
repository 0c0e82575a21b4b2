"""confluent-kafka, and so librdkafka, behind the line protocol of ../README.md."""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

from confluent_kafka import (
    Consumer,
    ConsumerGroupTopicPartitions,
    KafkaError,
    KafkaException,
    Message,
    Producer,
    TopicPartition,
)
from confluent_kafka.admin import (
    AclBinding,
    AclOperation,
    AclPermissionType,
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    OffsetSpec,
    ResourcePatternType,
    ResourceType,
)
from confluent_kafka.cimpl import NewPartitions, NewTopic

Commands = dict[str, Callable[..., Iterable[object] | None]]


def say(*words: object) -> None:
    line = " ".join(w.decode() if isinstance(w, bytes) else str(w) for w in words)
    os.write(1, f"{line}\n".encode())


def connection(brokers: str) -> dict[str, Any]:
    if "KAFKA_CA" not in os.environ:
        return {"bootstrap.servers": brokers}
    return {
        "bootstrap.servers": brokers,
        "security.protocol": "SASL_SSL",
        "ssl.ca.location": os.environ["KAFKA_CA"],
        "sasl.mechanism": os.environ["KAFKA_MECHANISM"],
        "sasl.username": os.environ["KAFKA_USER"],
        "sasl.password": os.environ["KAFKA_PASSWORD"],
    }


def produce(brokers: str, topic: str) -> None:
    def report(error: KafkaError | None, message: Message) -> None:
        if error:
            print(f"not delivered: {error}", file=sys.stderr)
            os._exit(1)
        say(message.partition(), message.offset(), message.value())

    producers: dict[str, Producer] = {}
    for line in sys.stdin:
        codec, key, value = line.split()
        if codec not in producers:
            producers[codec] = Producer(
                {
                    **connection(brokers),
                    "enable.idempotence": True,
                    "compression.codec": codec,
                }
            )
        producers[codec].produce(topic, value, key, headers={"trace": codec}, on_delivery=report)
        producers[codec].poll(0)
    for producer in producers.values():
        producer.flush()


def consume(brokers: str, topic: str, group: str, name: str, assignor: str, kind: str) -> None:
    _, remote, remote_assignor = assignor.partition("remote:")
    protocol = {"partition.assignment.strategy": assignor}
    if remote:
        protocol = {"group.protocol": "consumer", "group.remote.assignor": remote_assignor}
    consumer = Consumer(
        {
            **connection(brokers),
            "client.id": name,
            "group.id": group,
            "auto.offset.reset": "earliest",
            "auto.commit.interval.ms": 500,
            **protocol,
            **({"group.instance.id": name} if kind == "static" else {}),
        }
    )
    # A pattern, which under the consumer protocol is for the broker to match.
    consumer.subscribe([f"^{topic[:-1]}." if remote else topic])
    until_eof = threading.Thread(target=sys.stdin.read, daemon=True)
    until_eof.start()
    while until_eof.is_alive():
        message = consumer.poll(0.1)
        if message is None:
            continue
        if message.error():
            raise KafkaException(message.error())
        headers = ",".join(
            f"{key}={value.decode() if isinstance(value, bytes) else value}"
            for key, value in dict(message.headers() or []).items()
        )
        say(name, message.partition(), message.offset(), message.key(), headers, message.value())
    consumer.close()


def transact(brokers: str, source: str, target: str, name: str) -> None:
    producer = Producer({**connection(brokers), "transactional.id": name})
    consumer = Consumer(
        {
            **connection(brokers),
            "group.id": target,
            "auto.offset.reset": "earliest",
            "enable.auto.commit": False,
        }
    )

    def copy(count: str) -> None:
        if not consumer.assignment():
            consumer.subscribe([source])
        for message in consumer.consume(int(count)):
            if message.error():
                raise KafkaException(message.error())
            producer.produce(target, message.value(), message.value(), headers={"trace": "copy"})
        producer.flush()
        reached = consumer.position(consumer.assignment())
        producer.send_offsets_to_transaction(reached, consumer.consumer_group_metadata())

    def abort() -> None:
        producer.abort_transaction()
        for committed in consumer.committed(consumer.assignment()):
            consumer.seek(committed)

    serve(
        {
            "init": producer.init_transactions,
            "begin": producer.begin_transaction,
            "copy": copy,
            "commit": producer.commit_transaction,
            "abort": abort,
        }
    )
    consumer.close()


def only(futures: dict[Any, Future[Any]]) -> Any:
    (future,) = futures.values()
    return future.result()


def commands(admin: AdminClient) -> Commands:
    def alter(topic: str, name: str, value: str) -> None:
        entry = ConfigEntry(name, value, incremental_operation=AlterConfigOpType.SET)
        resource = ConfigResource(ResourceType.TOPIC, topic, incremental_configs=[entry])
        only(admin.incremental_alter_configs([resource]))

    def trim(topic: str, offset: str) -> None:
        only(admin.delete_records([TopicPartition(topic, 0, int(offset))]))

    def offset(topic: str, time: str) -> list[int]:
        query = {TopicPartition(topic, 0): OffsetSpec.for_timestamp(int(time))}
        return [only(admin.list_offsets(query)).offset]

    def committed(group: str, _topic: str) -> list[str]:
        answer = only(admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)]))
        return [f"{at.partition}:{at.offset}" for at in answer.topic_partitions]

    def allow(user: str, kind: str, name: str) -> None:
        resource = (ResourceType[kind.upper()], name, ResourcePatternType.LITERAL)
        acl = AclBinding(*resource, f"User:{user}", "*", AclOperation.READ, AclPermissionType.ALLOW)
        only(admin.create_acls([acl]))

    return {
        "allow": allow,
        "create": lambda topic, count, name, value: only(
            admin.create_topics([NewTopic(topic, int(count), config={name: value})])
        ),
        "topics": lambda: admin.list_topics().topics,
        "partitions": lambda topic: [len(admin.list_topics().topics[topic].partitions)],
        "grow": lambda topic, count: only(
            admin.create_partitions([NewPartitions(topic, int(count))])
        ),
        "set": alter,
        "get": lambda topic, name: [
            only(admin.describe_configs([ConfigResource(ResourceType.TOPIC, topic)]))[name].value
        ],
        "trim": trim,
        "offset": offset,
        "groups": lambda: [g.group_id for g in admin.list_consumer_groups().result().valid],
        "members": lambda group: [
            member.client_id for member in only(admin.describe_consumer_groups([group])).members
        ],
        "committed": committed,
        "delete-group": lambda group: only(admin.delete_consumer_groups([group])),
        "delete": lambda topic: only(admin.delete_topics([topic])),
    }


def serve(table: Commands) -> None:
    for line in sys.stdin:
        command, *words = line.split()
        try:
            say("ok", *(table[command](*words) or []))
        except KafkaException as error:
            print(error, file=sys.stderr)
            say("error", error.args[0].code())


if __name__ == "__main__":
    modes: dict[str, Callable[..., None]] = {
        "produce": produce,
        "consume": consume,
        "transact": transact,
        "admin": lambda brokers: serve(commands(AdminClient(connection(brokers)))),
    }
    modes[sys.argv[1]](*sys.argv[2:])
