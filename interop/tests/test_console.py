"""The web console, in Chromium, on real nodes. CONSOLE_SHOTS names a directory for screenshots."""

import http.client
import json
import os
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlencode, urlsplit

import pytest

from driver.brokers import Cluster
from driver.processes import DEADLINE_S, Processes, write_line

playwright = pytest.importorskip("playwright.sync_api", reason="interop/install adds it")
expect = playwright.expect

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)</script>\"'&amp;"
ORDER = {"type": "record", "name": "Order", "fields": [{"name": "id", "type": "long"}]}
NOON_MS = 1_767_268_800_000

# How many pixels of a canvas have the colour that the style sheet gives a condition.
PIXELS = """(canvas, name) => {
  const colour = getComputedStyle(document.body).getPropertyValue(`--${name}`)
  const [r, g, b] = colour.match(/\\w\\w/g).map((hex) => parseInt(hex, 16))
  const { data } = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height)
  return data.filter((it, i) => !(i % 4) && it == r && data[i + 1] == g && data[i + 2] == b).length
}"""

expect.set_options(timeout=DEADLINE_S * 1000)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "the console's tests need chromium on PATH"
    with playwright.sync_playwright() as driver:
        # So that the browser's own services reach nothing.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        yield driver.chromium.launch(executable_path=chromium, args=[only_loopback])


class Console:
    """A tab on one node's console, which notes whatever a page must never do."""

    def __init__(self, browser, origin, **options):
        self.origin, self.faults = origin, []
        self.page = browser.new_page(viewport={"width": 1200, "height": 760}, **options)
        self.page.set_default_timeout(DEADLINE_S * 1000)
        self.page.on("pageerror", self.faults.append)
        self.page.on("dialog", lambda dialog: (self.faults.append(dialog), dialog.dismiss()))
        self.page.on("request", lambda it: it.url.startswith(origin) or self.faults.append(it))
        self.page.on("console", lambda it: "Policy" in it.text and self.faults.append(it.text))

    def open(self, name, **params):
        self.page.goto(f"{self.origin}/console#/{name}?{urlencode(params)}")
        return self.page

    def shoot(self, name):
        if directory := os.environ.get("CONSOLE_SHOTS"):
            self.page.screenshot(path=f"{directory}/{name}.png", full_page=True)

    def shows(self, text):
        expect(self.page.locator("main")).to_contain_text(text)
        expect(self.page.locator("main img, main script")).to_have_count(0)

    def canvas(self, topic):
        return self.page.locator(".block", has_text=topic).locator("canvas")


@pytest.fixture
def tab(browser):
    consoles = []

    def tab(origin, **options):
        consoles.append(Console(browser, origin, **options))
        return consoles[-1]

    yield tab
    for console in consoles:
        console.page.context.close()
        assert console.faults == []


def written(processes, name, lines):
    file = processes.directory / name
    file.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return str(file)


def test_console_shows_a_partition_freezing_and_thawing(tab, cluster, processes, binary):
    cluster.ask("topic", "create", "orders", "--partitions=6")
    cluster.ask("topic", "create", "lonely", "--replicas=1")
    cluster.ask("node", "move", "lonely", "0", "--to=3", "--wait")
    cluster.ask("produce", "orders", written(processes, "three", range(3)), "--partition=0")
    console = tab(cluster.registries[0])
    page = console.open("cluster")
    console.shows("All is well")
    assert console.canvas("lonely").evaluate(PIXELS, "frozen") == 0

    producer = processes.start(
        "produce", [binary, "produce", "orders", "--partition=1", f"--servers={cluster.servers}"]
    )
    for figure in ["records/s", "99th percentile"]:
        drawn = page.locator(".figure", has_text=figure).locator("b", has_text=re.compile("[1-9]"))
        processes.until(
            f"{figure} is drawn", lambda it=drawn: write_line(producer, "x") or it.count()
        )
    processes.finish(producer)

    cluster.kill(3)
    console.shows("1 partition is frozen")
    console.shows("6 under-replicated")
    assert console.canvas("lonely").evaluate(PIXELS, "frozen") > 0
    assert console.canvas("orders").evaluate(PIXELS, "under-replicated") > 0
    console.shoot("frozen")

    console.canvas("orders").click(position={"x": 5, "y": 5})
    page.get_by_role("button", name="Live tail").click()
    expect(page.locator(".as-of")).to_have_text("as of offset 3")
    cluster.kill(2)
    expect(page.locator(".as-of")).to_have_text("frozen, as of offset 3")
    page.reload()
    expect(page.locator(".record")).to_have_count(3)
    console.shows("node 2 down")
    console.shoot("frozen-topic")

    cluster.heal()
    cluster.ask("produce", "orders", written(processes, "one", ["thawed"]), "--partition=0")
    expect(page.locator(".record").last).to_contain_text("thawed")
    expect(page.locator(".as-of")).to_have_text("as of offset 4")
    expect(page.locator(".record")).to_have_count(4)
    page.get_by_role("link", name="Cluster").click()
    console.shows("All is well")
    assert console.canvas("lonely").evaluate(PIXELS, "frozen") == 0
    cluster.kill(1)
    console.shows("This node does not answer")


def test_console_browses_records_groups_and_schemas_and_runs_no_markup(tab, processes, binary):
    cluster = Cluster(processes, binary, 1)
    console = tab(cluster.registries[0])
    cluster.ask("topic", "create", "notes")
    records = [{"value": f"note {n}", "timestamp": NOON_MS + n * 60_000} for n in range(60)]
    records += [
        {"key": MARKUP, "value": MARKUP, "headers": [{"key": MARKUP, "value": MARKUP}]},
        {"value_base64": "/wAB"},
        {"value": "\u202e" + "x" * 100_000},
    ]
    cluster.ask("produce", "notes", written(processes, "notes", records), "--format=records")
    page = console.open("topic", topic="notes")
    expect(page.locator(".as-of")).to_have_text("as of offset 63")
    for offset, text in [(60, MARKUP), (61, "ff 00 01"), (62, "\\u202exxx")]:
        record = page.locator(".record", has=page.get_by_text(str(offset), exact=True))
        record.locator("summary").click()
        expect(record.locator("pre").last).to_contain_text(text)
    console.shows(f"{MARKUP}: {MARKUP}")
    console.shows("cut short")

    first = page.locator(".record b").first
    page.get_by_role("link", name="Older").click()
    expect(first).to_have_text("13")
    for where, offset in [("7", "7"), ("2026-01-01 12:30", "30")]:
        page.get_by_label("From").fill(where)
        page.get_by_role("button", name="Go").click()
        expect(first).to_have_text(offset)
    console.open("topic", topic="notes", offset=999)
    expect(page.get_by_role("alert")).to_contain_text("999")
    console.open("topic", topic=MARKUP)
    console.shows("<img src=x")

    cluster.ask("consume", "notes", f"--group={MARKUP}", "--count=21")
    console.open("groups")
    expect(page.get_by_role("row", name=MARKUP)).to_contain_text("42")
    page.get_by_role("link", name=MARKUP).click()
    console.shows("42 records behind")
    console.shoot("group")
    page.get_by_role("link", name="notes/0").click()
    expect(first).to_have_text("21")

    note = {"name": "note", "type": "string", "default": MARKUP}
    for subject in [MARKUP, "orders-value"]:
        for schema in [ORDER, {**ORDER, "fields": [*ORDER["fields"], note]}]:
            cluster.ask("schema", "register", subject, written(processes, "order.avsc", [schema]))
    console.open("schemas")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("ins", has_text='"note"')).to_have_count(1)
    expect(page.locator("del")).to_have_count(0)
    console.shows("<img src=x")
    console.shoot("schema")
    page.get_by_label("Version").select_option("1")
    console.shows("id 1")
    page.get_by_label("Compared with").select_option("2")
    expect(page.locator("del", has_text='"note"')).to_have_count(1)

    cluster.ask("topic", "create", "orders", "--set=schema.validation=payload")
    cluster.ask(
        "produce", "orders", written(processes, "order", [{"id": 2**63 - 1, "note": MARKUP}])
    )
    console.open("topic", topic="orders")
    page.locator(".record summary").click()
    expect(page.locator(".literal")).to_have_text(str(2**63 - 1))
    console.shows(" v2")
    console.shoot("records")

    # Were a page ever to try, the browser would refuse.
    refusal = "() => { try { document.body.innerHTML = '<b>' } catch (it) { return it.name } }"
    assert page.evaluate(refusal) == "TypeError"
    rebound = http.client.HTTPConnection(urlsplit(console.origin).netloc, timeout=DEADLINE_S)
    rebound.request("GET", "/console/api/records?topic=notes", headers={"Host": "other.example"})
    assert rebound.getresponse().status == 403
    rebound.close()


def test_console_draws_what_a_record_was_made_from(tab, processes, binary):
    cluster = Cluster(processes, binary, 1)
    for topic in ["orders", "priced", "totals"]:
        cluster.ask("topic", "create", topic)
    cluster.produce("orders", [MARKUP, "tea", "milk", "rye", "figs", "salt"])
    for stage in [
        ["orders", "priced", "--group=pricing", "--window=2", "--", "paste", "-s"],
        ["priced", "totals", f"--group={MARKUP}", "--", "wc", "-w"],
    ]:
        command = [binary, "pipe", f"--servers={cluster.servers}", "--timeout=60s", "--to-end"]
        processes.run("pipe", [*command, *stage], {}, DEADLINE_S)
    processes.until("the total is delivered", lambda: cluster.read("totals"))
    console = tab(cluster.registries[0])
    page = console.open("topic", topic="totals")
    page.locator(".record summary").click()
    page.get_by_role("link", name="Why?").click()
    expect(page.locator(".step")).to_have_count(7)
    expect(page.locator(".graph path")).to_have_count(6)
    expect(page.locator(".step").first).to_contain_text(f"decided by {MARKUP}")
    expect(page.locator(".step", has_text="orders/0 @ 0")).to_contain_text(MARKUP)
    console.shows("written by a producer")
    console.shoot("lineage")
    page.get_by_role("link", name="orders/0 @ 4").click()
    expect(page.locator(".record").first).to_contain_text("figs")


def test_console_shows_a_user_only_what_its_acls_allow(tab, processes, binary):
    tls = processes.directory / "tls"
    processes.run("certs", [binary, "certs", str(tls)], {}, DEADLINE_S)
    (tls / "password").write_text("a long password")
    files = {"tls-cert": "tls.crt", "tls-key": "tls.key", "peer-tls-ca": "ca.crt"}
    flags = [f"--{flag}={tls / name}" for flag, name in files.items()]
    flags += ["--auth", f"--admin-password-file={tls / 'password'}"]
    env = {
        "ASOF_TLS_CA": str(tls / "ca.crt"),
        "ASOF_USER": "admin",
        "ASOF_PASSWORD": "a long password",
    }
    cluster = Cluster(processes, binary, 1, *flags, env=env)
    cluster.ask("user", "create", "ann", f"--new-password-file={tls / 'password'}")
    cluster.ask("schema", "register", "orders-value", written(processes, "order.avsc", [ORDER]))
    for topic in ["orders", "salaries"]:
        cluster.ask("topic", "create", topic)
    cluster.ask("produce", "orders", written(processes, "order", [{"id": 7}]), "--schema")
    cluster.ask("acl", "allow", "ann", "--operation=read", "--topic=orders")

    origin = cluster.registries[0].replace("http:", "https:")
    login = {"username": "ann", "password": "a long password"}
    console = tab(origin, http_credentials=login, ignore_https_errors=True)
    page = console.open("cluster")
    console.shows("lacks the right describe on the cluster")
    expect(page.locator("#session")).to_contain_text("ann")
    console.open("topic", topic="salaries")
    console.shows("lacks the right")
    console.open("topics")
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name="orders").click()
    page.locator(".record summary").click()
    console.shows("may read no subject")
    # Neither all of the settings, nor the replicas' positions.
    console.shows("max.message.bytes")
    expect(page.locator("main")).not_to_contain_text("retention.ms")
    expect(page.locator("td .badge").last).to_have_text("node 1 leads")
    cluster.ask("acl", "allow", "ann", "--operation=read", "--subject=orders-value")
    page.reload()
    console.shows('{"id":7}')


@pytest.fixture
def in_memory():
    """Processes whose files are in memory if there is room: a disk deletes that many slowly."""
    has_room = os.path.isdir("/dev/shm") and shutil.disk_usage("/dev/shm").free > 1 << 30
    with (
        TemporaryDirectory(dir="/dev/shm" if has_room else None) as directory,
        Processes(Path(directory)) as children,
    ):
        yield children


def test_console_maps_ten_thousand_partitions(tab, in_memory, binary):
    cluster = Cluster(in_memory, binary, 1)
    cluster.ask("topic", "create", "wide", "--partitions=10000")
    console = tab(cluster.registries[0])
    with console.page.expect_response("**/api/cluster") as answer:
        page = console.open("cluster")
    assert len(answer.value.body()) < 50_000
    console.shows("10,000 healthy")
    assert page.locator("main *").count() < 200
    console.shoot("wide")
    canvas, pitch = console.canvas("wide"), 7
    row, column = divmod(9999, int(canvas.bounding_box()["width"]) // pitch)
    canvas.click(position={"x": column * pitch + 3, "y": row * pitch + 3})
    console.shows("9975 to 9999 of 10,000")
