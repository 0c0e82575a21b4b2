"""confluent-kafka's serializers, behind the `schemas` commands of ../README.md.

Usage: schemas.py BROKERS
"""

import json
import sys
from typing import Any

from confluent_kafka import Consumer, KafkaError, Message, Producer, TopicPartition
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufDeserializer, ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Field = descriptor_pb2.FieldDescriptorProto
READER = {"group.id": "unused", "enable.auto.commit": False, "fetch.wait.max.ms": 20}


def avro_schema(shape: str) -> Schema:
    fields: list[dict[str, Any]] = [
        {"name": "id", "type": "string" if shape == "broken" else "int"}
    ]
    if shape != "old":
        fields.append({"name": "note", "type": "string", "default": ""})
    return Schema(json.dumps({"type": "record", "name": "Order", "fields": fields}), "AVRO")


def json_schema(shape: str) -> Schema:
    fields = {"id": {"type": "string" if shape == "broken" else "integer"}}
    if shape != "old":
        fields["note"] = {"type": "string"}
    schema = {"title": "Order", "type": "object", "properties": fields}
    return Schema(json.dumps({**schema, "additionalProperties": False}), "JSON")


def protobuf_class(shape: str) -> Any:
    """What protoc would generate. Order imports a file, and is not its own file's first message."""
    money = descriptor_pb2.FileDescriptorProto(name="money.proto", package="shop", syntax="proto3")
    money.message_type.add(name="Money").field.add(
        name="cents", number=1, type=Field.TYPE_INT32, label=Field.LABEL_OPTIONAL
    )
    file = descriptor_pb2.FileDescriptorProto(
        name="order.proto", package="shop", syntax="proto3", dependency=["money.proto"]
    )
    file.message_type.add(name="Refund").field.add(
        name="sum", number=1, type=Field.TYPE_MESSAGE, type_name=".shop.Money"
    )
    order = file.message_type.add(name="Order")
    kind = Field.TYPE_STRING if shape == "broken" else Field.TYPE_INT32
    order.field.add(name="id", number=1, type=kind, label=Field.LABEL_OPTIONAL)
    if shape != "old":
        order.field.add(name="note", number=2, type=Field.TYPE_STRING, label=Field.LABEL_OPTIONAL)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(money.SerializeToString())
    added = pool.AddSerializedFile(file.SerializeToString())
    return message_factory.GetMessageClass(added.message_types_by_name["Order"])


def encode(registry: SchemaRegistryClient, kind: str, topic: str, shape: str, number: int) -> Any:
    """Each serializer registers its schema by itself, as it does by default."""
    context = SerializationContext(topic, MessageField.VALUE)
    order: dict[str, Any] = {"id": str(number) if shape == "broken" else number}
    if shape != "old":
        order["note"] = f"n{number}"
    serializers: dict[str, Any] = {
        "avro": lambda: AvroSerializer(registry, avro_schema(shape))(order, context),
        "json": lambda: JSONSerializer(json_schema(shape), registry)(order, context),
    }
    if kind in serializers:
        return serializers[kind]()
    message = protobuf_class(shape)
    return ProtobufSerializer(message, registry)(message(**order), context)


def produce(producer: Producer, topic: str, value: bytes) -> list[object]:
    answer: list[object] = []

    def delivered(error: KafkaError | None, message: Message) -> None:
        answer.extend(["error", error.code()] if error else ["ok", message.offset()])

    producer.produce(topic, value, on_delivery=delivered)
    producer.flush()
    return answer


def read(brokers: str, registry: SchemaRegistryClient, kind: str, topic: str, count: int) -> Any:
    deserializers: dict[str, Any] = {
        "avro": lambda: AvroDeserializer(registry),
        "json": lambda: JSONDeserializer(None, schema_registry_client=registry),
        "protobuf": lambda: ProtobufDeserializer(protobuf_class("new"), None, registry),
    }
    decode = deserializers[kind]()
    consumer = Consumer({"bootstrap.servers": brokers, **READER})
    consumer.assign([TopicPartition(topic, 0, 0)])
    for message in consumer.consume(count, timeout=60):
        order = decode(message.value(), SerializationContext(topic, MessageField.VALUE))
        if kind == "protobuf":
            order = {"id": order.id, "note": order.note}
        yield f"{order['id']}:{order.get('note', '')}"
    consumer.close()


def main() -> None:
    brokers = sys.argv[1]
    producer = Producer({"bootstrap.servers": brokers, "enable.idempotence": True, "linger.ms": 0})
    for line in sys.stdin:
        command, urls, *words = line.split()
        # A new client each time, so that no answer comes from its cache. Every request tries a
        # dead address four times before the next, by default with seconds in between.
        registry = SchemaRegistryClient({"url": urls, "retries.wait.ms": 5})
        try:
            match command, words:
                case "write", [kind, topic, shape, number]:
                    value = encode(registry, kind, topic, shape, int(number))
                    answer = produce(producer, topic, value)
                case "plain", [topic]:
                    answer = produce(producer, topic, b'{"id":1}')
                case "read", [kind, topic, count]:
                    answer = ["ok", *read(brokers, registry, kind, topic, int(count))]
                case _:
                    raise ValueError(line)
        except SchemaRegistryError as error:
            print(error, file=sys.stderr)
            answer = ["error", error.http_status_code]
        print(*answer, flush=True)


main()
