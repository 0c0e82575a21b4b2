"""One client's producers and consumers at work on one topic, and all they reported."""

import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass

from driver.history import Delivery, Record, Sent
from driver.processes import BUILD, ROOT, Child, Processes, java, read_lines, write_line

ALL_CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
KEYS = 60
# Records sent and not yet consumed. It keeps writes in flight without flooding a slow machine.
WINDOW = 600


@dataclass(frozen=True)
class Client:
    """A client library, and what is asked of it."""

    program: list[str]
    codecs: tuple[str, ...]
    assignor: str
    static: bool


KCAT = Client(["kcat"], ALL_CODECS, "roundrobin", static=False)
FRANZ = Client([f"{BUILD}/franz"], ALL_CODECS, "cooperative-sticky", static=True)
CLIENTS = {
    "kafkajs": Client(
        ["node", f"{ROOT}/kafkajs/client.js"], ("none", "gzip"), "RoundRobinAssigner", static=False
    ),
    "librdkafka": Client(
        [sys.executable, f"{ROOT}/librdkafka/client.py"],
        ALL_CODECS,
        "cooperative-sticky",
        static=False,
    ),
    "kcat": KCAT,
    "java": Client(java("Client"), ALL_CODECS, "range", static=True),
    "franz": FRANZ,
}


class Traffic:
    """Keeps records flowing for as long as the test waits in `flow_until`."""

    def __init__(self, processes: Processes, client: Client, brokers: str, topic: str) -> None:
        self._processes = processes
        self._client = client
        self._brokers = brokers
        self._topic = topic
        self.sent: list[Sent] = []
        self.acknowledged: list[tuple[int, int, str]] = []
        self.deliveries: list[Delivery] = []
        self.consumed: set[str] = set()

        # All consumers write whole lines to one pipe, so its order is the order of events.
        source, self._sink = os.pipe()
        processes.callback(os.close, self._sink)
        read_lines(os.fdopen(source), self._delivered)

        if client is KCAT:
            self._producers = {codec: self._kcat_producer(codec) for codec in client.codecs}
            self._reader = None
        else:
            command = [*client.program, "produce", brokers, topic]
            producer = processes.start("producer", command, subprocess.PIPE)
            self._producers = dict.fromkeys(client.codecs, producer)
            self._reader = read_lines(
                producer.stdout, lambda w: self.acknowledged.append((int(w[0]), int(w[1]), w[2]))
            )

    def _kcat_producer(self, codec: str) -> Child:
        command = ["kcat", "-P", "-b", self._brokers, "-t", self._topic, "-K", " ", "-z", codec]
        command += ["-H", f"trace={codec}", "-X", "enable.idempotence=true"]
        return self._processes.start(f"producer-{codec}", command)

    def _delivered(self, words: list[str]) -> None:
        consumer, partition, offset, *content = words
        record = Record(int(partition), int(offset), Sent(*content))
        self.deliveries.append(Delivery(consumer, record))
        self.consumed.add(record.content.value)

    def start_consumer(
        self, group: str, name: str, *, static: bool = False, assignor: str = ""
    ) -> Child:
        client = self._client
        if client is KCAT:
            command = ["stdbuf", "-oL", "kcat", "-b", self._brokers, "-G", group]
            command += ["-f", f"{name} %p %o %k %h %s\n", "-X", f"client.id={name}"]
            command += ["-X", "auto.offset.reset=earliest", "-X", "auto.commit.interval.ms=500"]
            command += ["-X", f"partition.assignment.strategy={client.assignor}", self._topic]
        else:
            command = [*client.program, "consume", self._brokers, self._topic, group, name]
            command += [assignor or client.assignor, "static" if static else "dynamic"]
        return self._processes.start(name, command, self._sink)

    def stop_consumer(self, consumer: Child) -> None:
        if self._client is KCAT:
            consumer.terminate()
        self._processes.finish(consumer)

    def send(self, count: int) -> None:
        """Sends more records. A key belongs to one codec's producer, which sets its order."""
        codecs = self._client.codecs
        for number in range(len(self.sent), len(self.sent) + count):
            key = number % KEYS
            codec = codecs[key % len(codecs)]
            # The padding compresses, so no client finds it better to send the batch plain.
            record = Sent(f"key-{key}", f"trace={codec}", f"{number}-{'x' * 200}")
            self.sent.append(record)
            words = [record.key, record.value]
            write_line(
                self._producers[codec], *(words if self._client is KCAT else [codec, *words])
            )

    def flow_until(self, what: str, condition: Callable[[], bool]) -> None:
        def step() -> bool:
            self.send(min(KEYS, WINDOW + len(self.consumed) - len(self.sent)))
            return condition()

        self._processes.until(what, step)

    def stop_producers(self) -> None:
        """Waits for the producers to exit, which they do with success only if all is written."""
        for producer in set(self._producers.values()):
            self._processes.finish(producer)
        if self._reader:
            self._reader.join()
