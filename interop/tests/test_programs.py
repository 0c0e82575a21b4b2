"""Programs that carry their own checks."""

import re

from driver.brokers import Cluster, start_kafka
from driver.processes import BUILD, ROOT


def test_etl(processes, cluster):
    """franz-go's own TestGroupETL. It skips its KIP-848 cases, as Asof does not offer that."""
    env = {"KGO_SEEDS": cluster.brokers, "KGO_TEST_RF": "3", "KGO_TEST_RECORDS": "50000"}
    command = [f"{BUILD}/kgo.test", "-test.run=TestGroupETL", "-test.v", "-test.timeout=280s"]
    output = processes.run("etl", command, env, 300)
    passed = set(re.findall(r"--- PASS: TestGroupETL/(\S+)", output))
    assert passed == {"range", "cooperative-sticky", "cooperative-sticky/static"}


def test_example(processes, binary):
    command = ["node", f"{ROOT.parent}/examples/event-bus/run.js", binary]
    assert "Nothing was lost." in processes.run("event-bus", command, {}, 240)


def test_differential(processes, binary):
    env = {
        "KAFKA_ADDRESS": start_kafka(processes),
        "ASOF_ADDRESS": Cluster(processes, binary, 1, "--auto-create-topics").brokers,
    }
    processes.run("differential", [f"{BUILD}/differential.test", "-test.timeout=280s"], env, 300)
