"""The examples of workers."""

import sys
from pathlib import Path

from driver.processes import ROOT


def test_workers_in_rust(processes, binary, cluster):
    program = str(Path(binary).with_name("asof-pipeline"))
    output = processes.run("pipeline", [program], {"ASOF_SERVERS": cluster.servers}, 240)
    assert "shipped or rejected exactly once" in output
    steps = cluster.ask("why", "shop.shipments/0@0")
    assert {step.get("group") for step in steps} == {"shipping", "charging", "billing", None}
    assert {step["topic"] for step in steps if step["cause"] == "produced"} == {
        "shop.orders",
        "shop.prices",
    }


def test_workers_in_python(processes, cluster):
    for topic in ["lines", "words", "garbled"]:
        cluster.ask("topic", "create", topic)
    worker = [sys.executable, f"{ROOT.parent}/examples/python-worker/worker.py"]
    workers = [
        processes.start(name, [*worker, f"--servers={cluster.servers}", f"--name={name}"])
        for name in ["first", "second"]
    ]
    expected = []

    def feed(batch):
        words = [f"w{batch}.{number}" for number in range(2000)]
        lines = [" ".join(words[at : at + 2]).encode() for at in range(0, len(words), 2)]
        lines.insert(300, b"\xff")
        file = processes.directory / "lines"
        file.write_bytes(b"\n".join(lines))
        cluster.ask("produce", "lines", str(file))
        expected.extend(words)

    def wait_for(count):
        processes.until("words come", lambda: cluster.ask("offsets", "words")[0]["end"] >= count)

    feed(0)
    wait_for(1)
    processes.kill(workers[0])
    feed(1)
    cluster.kill(1)
    feed(2)
    wait_for(len(expected))
    processes.until(
        "all is decided", lambda: not cluster.ask("group", "describe", "splitter")[0]["lag"]
    )

    # A cut waits for every output that has been decided.
    cluster.ask("cut", "create", "done", "words", "garbled")
    assert [it["value"] for it in cluster.ask("consume", "words", "--as-of=done")] == expected
    assert len(cluster.ask("consume", "garbled", "--as-of=done")) == 3
    decided, line = cluster.ask("why", "garbled/0@0")
    assert "can't decode byte 0xff" in decided["gave_up"]
    assert (line["topic"], line["start"], line["end"]) == ("lines", 300, 301)
