"""Each client reads a compacted topic: from removed offsets, in every codec, past a last gap."""

import json

import pytest

from driver.brokers import Cluster
from driver.traffic import CLIENTS, Traffic

TOPIC, GROUP, PARTITIONS = "table", "readers", 4
# One batch loses its tail, the next goes whole, and the last offset's tombstone expires.
BATCHES = ["abc", "bcb", "bd", "C"]
SURVIVORS = [0, 6, 7]
STARTS = [0, 2, 4, 8]


@pytest.mark.parametrize("name", CLIENTS)
def test_compacted(name, processes, binary, tmp_path):
    client, cluster = CLIENTS[name], Cluster(processes, binary, 1)

    def write(keys, codec):
        """Writes a record for each key to every partition. A capital is a tombstone."""
        rows = [
            {
                "key": key.lower(),
                "value": None if key.isupper() else key * 500,
                "headers": [{"key": "trace", "value": key}],
            }
            for key in keys
        ]
        file = tmp_path / "records.jsonl"
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        options = ["--format=records", f"--compression={codec}"]
        for partition in range(PARTITIONS):
            cluster.ask("produce", TOPIC, str(file), *options, f"--partition={partition}")

    def stored():
        rows = cluster.ask("consume", TOPIC, "--to-end")
        return [(row["partition"], row["offset"], row["value"]) for row in rows]

    def delivered():
        records = (delivery.record for delivery in traffic.deliveries)
        return sorted({(it.partition, it.offset, it.content.value) for it in records})

    settings = ["cleanup.policy=compact", "max.compaction.lag.ms=1", "delete.retention.ms=0"]
    flags = [f"--set={setting}" for setting in settings]
    cluster.ask("topic", "create", TOPIC, f"--partitions={PARTITIONS}", *flags)
    for number, keys in enumerate(BATCHES):
        write(keys, client.codecs[-1 - number % len(client.codecs)])
    expected = SURVIVORS * PARTITIONS
    processes.until("it is compacted", lambda: [row[1] for row in stored()] == expected)
    for partition, start in enumerate(STARTS):
        cluster.ask("group", "seek", GROUP, TOPIC, f"--partition={partition}", f"--to={start}")

    traffic = Traffic(processes, client, cluster.brokers, TOPIC)
    traffic.start_consumer(GROUP, "reader")
    for keys in ["", "e"]:
        if keys:
            write(keys, "none")
        due = [row for row in stored() if row[1] >= STARTS[row[0]]]
        processes.until("the survivors arrive", lambda due=due: len(delivered()) >= len(due))
        assert delivered() == due
