"""Kafka Streams, Kafka Connect and Kafka's command-line tools, as Apache ships them."""

import json
import re
import time
import urllib.request
from collections import Counter, defaultdict

from driver.processes import DEADLINE_S, Admin, free_addresses, java
from driver.traffic import FRANZ

WORDS = 23
BURST = 400


def test_streams(processes, cluster):
    """Every word's counts run 1, 2, 3... to its total, though nodes and the app are killed."""
    observer = Admin(processes, "observer", [*FRANZ.program, "admin", cluster.brokers])
    for topic in ["words", "counts"]:
        cluster.ask("topic", "create", topic, "--partitions=3")
    sent = Counter()

    def start(state):
        # RocksDB unpacks its library into the temporary directory, and a kill leaves it there.
        app = [f"-Djava.io.tmpdir={processes.directory}", "Counter", cluster.brokers]
        state = str(processes.directory / state)
        return processes.start("counter", java(*app, "words", "counts", state))

    def send():
        words = [f"word-{n * n % WORDS}" for n in range(sent.total(), sent.total() + BURST)]
        cluster.produce("words", words)
        sent.update(words)

    def flow():
        """Goes on until records sent from now on are counted, and leaves more under way."""
        before = sent.total()
        send()
        processes.until("new words are counted", lambda: len(cluster.read("counts")) > before)
        send()

    app = start("state")
    flow()
    cluster.kill(int(observer.ask("group", "counter")[1]))
    flow()
    processes.kill(app)
    cluster.heal()
    app = start("state")
    flow()
    # Together, and the store is lost as well, so that it is rebuilt from its changelog.
    cluster.kill(cluster.ask("offsets", "counter-counts-changelog")[0]["leader"])
    processes.kill(app)
    app = start("other-state")
    flow()
    processes.until("all is counted", lambda: len(cluster.read("counts")) >= sent.total())
    processes.until(
        "the app has purged what it repartitioned",
        lambda: any(at["start"] for at in cluster.ask("offsets", "counter-counts-repartition")),
    )
    processes.finish(app)

    counts = defaultdict(list)
    for row in cluster.read("counts"):
        counts[row["key"]].append(int(row["value"]))
    assert counts == {word: list(range(1, total + 1)) for word, total in sent.items()}
    assert observer("get", "counter-counts-changelog", "cleanup.policy") == ["compact"]


def test_connect(processes, cluster):
    """A file passes through a topic into another, while a node and the worker are killed."""
    (rest,) = free_addresses(1)
    source, sink = processes.directory / "source.txt", processes.directory / "sink.txt"
    settings = {
        "bootstrap.servers": cluster.brokers,
        "group.id": "connect",
        "listeners": f"http://{rest}",
        "key.converter": "org.apache.kafka.connect.storage.StringConverter",
        "value.converter": "org.apache.kafka.connect.storage.StringConverter",
        **{f"{kind}.storage.topic": f"connect-{kind}" for kind in ["config", "offset", "status"]},
        "exactly.once.source.support": "enabled",
        "plugin.discovery": "service_load",
        "offset.flush.interval.ms": 500,
        # A killed worker's tasks are given out again once its sessions have ended.
        "scheduled.rebalance.max.delay.ms": 0,
        "session.timeout.ms": 6000,
        "consumer.session.timeout.ms": 6000,
        "heartbeat.interval.ms": 1000,
        "consumer.heartbeat.interval.ms": 1000,
    }
    file = processes.directory / "connect.properties"
    file.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    command = java("org.apache.kafka.connect.cli.ConnectDistributed", str(file))
    lines = []

    def call(method, path, body=None):
        """The answer, or nothing while the worker is starting or rebalancing."""
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://{rest}{path}", data, headers, method=method)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=DEADLINE_S) as response:
                return json.load(response)
        except OSError:
            time.sleep(0.5)
            return None

    def create(name, kind, **config):
        config["connector.class"] = f"org.apache.kafka.connect.file.FileStream{kind}Connector"
        processes.until(
            f"{name} is made", lambda: call("PUT", f"/connectors/{name}/config", config)
        )

    def write():
        new = [f"line-{number}" for number in range(len(lines), len(lines) + BURST)]
        lines.extend(new)
        with source.open("a") as output:
            output.write("".join(f"{line}\n" for line in new))

    def await_copied():
        processes.until("the last line is copied", lambda: f"{lines[-1]}\n" in sink.read_text())

    cluster.ask("topic", "create", "lines")
    sink.touch()
    write()
    worker = processes.start("connect", command)
    create("source", "Source", file=str(source), topic="lines")
    create("sink", "Sink", file=str(sink), topics="lines")
    await_copied()
    cluster.kill(cluster.ask("offsets", "lines")[0]["leader"])
    write()
    await_copied()
    cluster.heal()
    write()
    processes.kill(worker)
    # It finds its connectors and their offsets in its topics.
    processes.start("connect", command)
    write()
    await_copied()
    # The sink also reads transactions that are still open.
    processes.until("all is committed", lambda: len(cluster.read("lines")) >= len(lines))

    assert [row["value"] for row in cluster.read("lines")] == lines
    # The file sink promises each line at least once, and a kill may cut one short.
    copied = re.findall(r"line-\d+(?=\n)", sink.read_text())
    assert list(dict.fromkeys(copied)) == lines

    def is_running(name):
        status = call("GET", f"/connectors/{name}/status")
        return status and [task["state"] for task in status["tasks"]] == ["RUNNING"]

    processes.until("both tasks run", lambda: is_running("source") and is_running("sink"))


TOOLS = {
    "topics": "org.apache.kafka.tools.TopicCommand",
    "configs": "kafka.admin.ConfigCommand",
    "consumer-groups": "org.apache.kafka.tools.consumer.group.ConsumerGroupCommand",
    "transactions": "org.apache.kafka.tools.TransactionsCommand",
}


def test_tools(processes, cluster):
    """What kafka-topics.sh and its siblings run."""

    def tool(line):
        """The output, with single spaces between its words."""
        name, *words = line.split()
        command = java(TOOLS[name], "--bootstrap-server", cluster.brokers, *words)
        return " ".join(processes.run(name, command, {}, DEADLINE_S).split())

    def setting(name):
        return cluster.ask("topic", "describe", "t")[0]["settings"].get(name)

    tool("topics --create --topic t --partitions 1 --config cleanup.policy=compact,delete")
    tool("topics --alter --topic t --partitions 2")
    assert re.search(
        r"PartitionCount: 2 ReplicationFactor: 3 Configs: \S*cleanup.policy=compact,delete"
        r".* Partition: 1 Leader: \d Replicas: \d,\d,\d Isr: \d,\d,\d",
        tool("topics --describe --topic t"),
    )
    changes = "--add-config retention.ms=86400000 --delete-config cleanup.policy"
    tool(f"configs --topic t --alter {changes}")
    assert (setting("retention.ms"), setting("cleanup.policy")) == ("86400000", "delete")
    assert "retention.ms=86400000 sensitive=false" in tool("configs --topic t --describe")

    cluster.produce("t", range(6))
    ends = [partition["end"] for partition in cluster.ask("offsets", "t")]
    tool("consumer-groups --group g --topic t --reset-offsets --to-earliest --execute")
    assert f"g t 1 0 {ends[1]} {ends[1]} - - -" in tool("consumer-groups --group g --describe")

    member = java("Client", "consume", cluster.brokers, "t", "g", "m", "remote:uniform", "dynamic")
    member = processes.start("member", member)
    processes.until("all is read", lambda: cluster.ask("group", "describe", "g")[0]["lag"] == 0)
    assert tool("consumer-groups --list --type --state").endswith("g Consumer Stable")
    assert " t:0,1 " in tool("consumer-groups --group g --describe --members --verbose")
    processes.finish(member)
    tool("consumer-groups --group g --delete")
    assert cluster.ask("group", "list") == []

    copier = Admin(processes, "copier", java("Client", "transact", cluster.brokers, "t", "t", "x"))
    for command in [["init"], ["begin"], ["copy", 1]]:
        copier(*command)
    assert re.search(r" x \d \d+ Ongoing$", tool("transactions list"))
    tool("topics --delete --topic t")
    assert cluster.ask("topic", "list") == []
