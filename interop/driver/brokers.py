"""The brokers under test: Asof's nodes, and one Apache Kafka to compare them with."""

import json
import socket
from collections.abc import Iterable, Mapping
from typing import Any

from driver.processes import DEADLINE_S, Child, Processes, free_addresses, java


class Cluster:
    """Asof nodes on loopback, ready when constructed."""

    def __init__(
        self,
        processes: Processes,
        binary: str,
        size: int,
        *flags: str,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`flags` are for the nodes, and `env` is for Asof's own commands."""
        self._env = env or {}
        self._processes = processes
        self._binary = binary
        self._flags = flags
        addresses = iter(free_addresses(4 * size))
        self._peer, self._native, self._kafka, self._http = (
            {node: next(addresses) for node in range(1, size + 1)} for _ in range(4)
        )
        self.brokers = ",".join(self._kafka.values())
        self.servers = ",".join(self._native.values())
        self.registries = [f"http://{address}" for address in self._http.values()]
        self._nodes: dict[int, Child] = {}
        self.heal()

    def heal(self) -> None:
        """Starts every node that is down, and waits for all replicas to catch up."""
        peers = ",".join(f"{node}={address}" for node, address in self._peer.items())
        for node in self._peer.keys() - self._nodes.keys():
            options = {
                "id": node,
                "data": self._processes.directory / f"node-{node}",
                "peers": peers,
                "listen": self._native[node],
                "kafka-listen": self._kafka[node],
                "http-listen": self._http[node],
            }
            flags = [f"--{name}={value}" for name, value in options.items()]
            command = [self._binary, "serve", *flags, *self._flags]
            self._nodes[node] = self._processes.start(f"node-{node}", command)
        self.ask("status", "--wait")

    def kill(self, node: int) -> None:
        self._processes.kill(self._nodes.pop(node))

    def produce(self, topic: str, values: Iterable[object]) -> None:
        """Writes one record for each value."""
        file = self._processes.directory / "values"
        file.write_text("".join(f"{value}\n" for value in values))
        self.ask("produce", topic, str(file))

    def read(self, topic: str) -> list[Any]:
        """A topic's committed records, by Asof's own API."""
        return self.ask("consume", topic, "--to-end")

    def ask(self, *words: str) -> list[Any]:
        """Runs one of Asof's own commands, and returns its JSON lines."""
        output = self._processes.run("asof", self._command(words), self._env, DEADLINE_S)
        return [json.loads(line) for line in output.splitlines()]

    def start(self, *words: str) -> Child:
        """Starts one of Asof's own commands, on a cluster that needs no login."""
        return self._processes.start(words[0], self._command(words))

    def _command(self, words: Iterable[str]) -> list[str]:
        servers = ",".join(self._native.values())
        return [self._binary, *words, "--json", f"--servers={servers}", "--timeout=60s"]


def start_kafka(processes: Processes) -> str:
    """Starts one Apache Kafka in KRaft mode, and returns its address once it listens."""
    broker, controller = free_addresses(2)
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://{broker},CONTROLLER://{controller}",
        "log.dirs": processes.directory / "kafka",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "auto.create.topics.enable": "true",
        "offsets.topic.replication.factor": 1,
        "offsets.topic.num.partitions": 1,
        "transaction.state.log.replication.factor": 1,
        "transaction.state.log.min.isr": 1,
        "transaction.state.log.num.partitions": 1,
        # So that an assignment follows from the heartbeat that calls for it.
        "group.consumer.assignment.interval.ms": 0,
        "group.consumer.assignor.offload.enable": "false",
        "group.initial.rebalance.delay.ms": 0,
        "log.cleaner.dedupe.buffer.size": 2 << 20,
    }
    file = processes.directory / "kafka.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    storage = java("kafka.tools.StorageTool", "format", "-t", "A" * 21 + "w", "-c", str(file))
    processes.run("kafka", storage, {}, DEADLINE_S)
    processes.start("kafka", java("kafka.Kafka", str(file), heap_mib=512))

    def listening() -> bool:
        host, port = broker.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0

    processes.until("Kafka listens", listening)
    return broker
