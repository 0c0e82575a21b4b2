"""Two schema registry clients, in all three formats, through evolution and a node's death."""

import json
import sys

from driver.processes import ROOT, Admin

CONFLICT = ["error", "409"]
INVALID_RECORD = ["error", "87"]
PROGRAMS = {
    "python": [sys.executable, f"{ROOT}/librdkafka/schemas.py"],
    "js": ["node", f"{ROOT}/kafkajs/schemas.js"],
}


def test_schemas(processes, cluster):
    clients = {
        name: Admin(processes, name, [*program, cluster.brokers])
        for name, program in PROGRAMS.items()
    }
    cases = [(n, kind, f"{n}-{kind}") for n in clients for kind in ("avro", "protobuf", "json")]
    first, second, third = cluster.registries

    for name, kind, topic in cases:
        # The JavaScript library leaves out Protobuf's message index: see docs/schemas.md.
        validation = "id" if topic == "js-protobuf" else "payload"
        cluster.ask("topic", "create", topic, f"--set=schema.validation={validation}")
        assert clients[name]("write", first, kind, topic, "old", 1) == ["0"]
        assert clients[name].ask("write", second, kind, topic, "broken", 9) == CONFLICT
        assert clients[name].ask("plain", third, topic) == INVALID_RECORD

    # The first node is the preferred leader of the metadata group.
    cluster.kill(1)
    # A change waits through the election for as long as its timeout.
    cluster.ask("schema", "config", "--compatibility=BACKWARD_TRANSITIVE")
    # Python's client moves on from a dead address by itself.
    urls = {"python": ",".join(cluster.registries), "js": second}
    for name, kind, topic in cases:
        assert clients[name]("write", urls[name], kind, topic, "new", 2) == ["1"]
        assert clients[name].ask("write", urls[name], kind, topic, "broken", 9) == CONFLICT
        assert clients[name]("write", urls[name], kind, topic, "old", 3) == ["2"]

    cluster.heal()
    for name, kind, topic in cases:
        for reader in [name] if kind == "protobuf" else clients:
            assert clients[reader]("read", first, kind, topic, 3) == ["1:", "2:n2", "3:"]
        versions = cluster.ask("schema", "list", f"{topic}-value")
        assert [version["version"] for version in versions] == [1, 2]
        records = cluster.ask("consume", topic, "--to-end", "--schema")
        assert json.loads(records[1]["value"]) == {"id": 2, "note": "n2"}
