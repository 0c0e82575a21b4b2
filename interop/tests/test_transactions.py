"""Each client copies a topic in transactions, through an abort, a crash and a successor."""

import pytest

from driver.processes import Admin
from driver.traffic import CLIENTS, FRANZ, Traffic

SOURCE, TARGET = "orders", "invoices"
GROUP = TARGET
STEP = 10
VALUES = [f"order-{number:02}" for number in range(4 * STEP)]
# INVALID_PRODUCER_EPOCH, PRODUCER_FENCED, and librdkafka's own code for either.
FENCED = [["error", "47"], ["error", "90"], ["error", "-144"]]


@pytest.mark.parametrize("name", ["kafkajs", "librdkafka", "java"])
def test_transactions(name, processes, cluster):
    client = CLIENTS[name]
    observer = Admin(processes, "observer", [*FRANZ.program, "admin", cluster.brokers])
    cluster.ask("topic", "create", SOURCE)
    cluster.ask("topic", "create", TARGET, "--partitions=3")
    cluster.produce(SOURCE, VALUES)

    # The node that is killed coordinates both the transaction and the group. But librdkafka's
    # send_offsets_to_transaction hangs once the group's coordinator has left the metadata
    # (confluentinc/librdkafka#5511), so there it coordinates only the transaction.
    observer("transaction", "any")
    groups_node = observer.ask("group", GROUP)[1:2]
    transactional_id = next(
        candidate
        for candidate in (f"copier-{number}" for number in range(100))
        if (observer("transaction", candidate) == groups_node) != (name == "librdkafka")
    )

    def begin(log):
        command = [*client.program, "transact", cluster.brokers, SOURCE, TARGET, transactional_id]
        copier = Admin(processes, log, command)
        copier("init")
        copier("begin")
        return copier

    def seen():
        """The copies that a native reader gets, and the group's position."""
        (progress,) = cluster.ask("group", "describe", GROUP)[0]["partitions"]
        return sorted(row["value"] for row in cluster.read(TARGET)), progress["offset"] or 0

    def await_copied(count):
        processes.until(f"{count} are copied", lambda: seen() == (VALUES[:count], count))

    first = begin("first")
    first("copy", STEP)
    assert seen() == ([], 0)
    first("commit")
    await_copied(STEP)

    first("begin")
    first("copy", STEP)
    first("abort")
    assert seen() == (VALUES[:STEP], STEP)

    first("begin")
    first("copy", STEP)
    cluster.kill(int(*observer("transaction", transactional_id)))
    first("copy", STEP)
    first("commit")
    await_copied(3 * STEP)
    cluster.heal()

    first("begin")
    first("copy", STEP)
    second = begin("second")
    assert first.ask("commit") in FENCED
    assert seen() == (VALUES[: 3 * STEP], 3 * STEP)
    processes.finish(first.child)
    second("copy", STEP)
    second("commit")
    await_copied(4 * STEP)

    # The client's own reader must pass over what was aborted.
    traffic = Traffic(processes, client, cluster.brokers, TARGET)
    traffic.start_consumer("readers", "reader")
    expected = {(row["partition"], row["offset"]) for row in cluster.read(TARGET)}

    def read():
        return [delivery.record[:2] for delivery in traffic.deliveries]

    processes.until("the copies are read", lambda: expected <= set(read()))
    assert sorted(read()) == sorted(expected)
