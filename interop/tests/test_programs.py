"""Programs that carry their own checks."""

import os
import re

import pytest

from driver.brokers import Cluster, start_kafka
from driver.processes import BUILD, ROOT

ETL_CASES = {
    "range",
    "cooperative-sticky",
    "cooperative-sticky/static",
    "range/848",
    "sticky/848",
    "sticky/848/static",
}


@pytest.mark.parametrize("test", ["TestGroupETL", "TestTxnEtl"])
def test_etl(test, processes, cluster):
    """franz-go's own tests, under both group protocols."""
    records = os.environ.get("KGO_TEST_RECORDS", "50000")
    env = {"KGO_SEEDS": cluster.brokers, "KGO_TEST_RF": "3", "KGO_TEST_RECORDS": records}
    command = [f"{BUILD}/kgo.test", f"-test.run=^{test}$", "-test.v", "-test.timeout=580s"]
    output = processes.run("etl", command, env, 600)
    assert set(re.findall(rf"--- PASS: {test}/(\S+)", output)) == ETL_CASES
    # It passes without checking anything if a member's commit is refused as stale.
    assert "skipping validation" not in output


def test_example(processes, binary):
    command = ["node", f"{ROOT.parent}/examples/event-bus/run.js", binary]
    assert "Nothing was lost." in processes.run("event-bus", command, {}, 240)


def test_differential(processes, binary):
    env = {
        "KAFKA_ADDRESS": start_kafka(processes),
        "ASOF_ADDRESS": Cluster(processes, binary, 1, "--auto-create-topics").brokers,
    }
    processes.run("differential", [f"{BUILD}/differential.test", "-test.timeout=280s"], env, 300)
