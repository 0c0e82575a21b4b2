"""Each client produces, consumes in a group and administers, and a leader dies midway."""

import json
from dataclasses import replace

import pytest

from driver import history
from driver.history import Record, Sent
from driver.processes import DEADLINE_S, Admin
from driver.traffic import CLIENTS, FRANZ, KCAT, WINDOW, Traffic

TOPIC, GROUP, PARTITIONS = "orders", "billing", 6
DAY_MS = 86_400_000
TOPIC_ALREADY_EXISTS = ["error", "36"]
INVALID_CONFIG = ["error", "40"]
NON_EMPTY_GROUP = ["error", "68"]


@pytest.mark.parametrize("name", CLIENTS)
def test_client(name, processes, cluster):
    story = Story(CLIENTS[name], processes, cluster)
    story.create_topic()
    story.form_group()
    story.kill_leader()
    if story.client.static:
        story.restart_static_member(stop=processes.kill)
    story.drain()
    story.check_history()
    story.look_up_and_trim()
    story.delete_group()
    cluster.heal()
    story.alter_and_delete_topic()


# A client, the assignor of its second consumer, and that of its first if it is another.
PROTOCOLS = {
    "java-range": ("java", "remote:range", ""),
    "librdkafka-uniform": ("librdkafka", "remote:uniform", ""),
    "librdkafka-mixed": ("librdkafka", "remote:uniform", "cooperative-sticky"),
}


@pytest.mark.parametrize("name", PROTOCOLS)
def test_protocol(name, processes, cluster):
    """The same group under the consumer protocol (KIP-848), or on its way there."""
    client, assignor, first_assignor = PROTOCOLS[name]
    story = Story(replace(CLIENTS[client], assignor=assignor), processes, cluster)
    story.admin("create", TOPIC, PARTITIONS, "retention.ms", DAY_MS)
    story.form_group(first_assignor)
    assert cluster.ask("group", "describe", GROUP)[0]["protocol"] == "consumer"
    story.kill_leader()
    if story.client.static:
        # Such a member's place is not free until it has left it, or its session has ended.
        story.restart_static_member(stop=processes.finish)
    story.drain()
    story.check_history()
    cluster.heal()
    story.delete_group()


class Story:
    def __init__(self, client, processes, cluster):
        self.client = client
        self.processes = processes
        self.cluster = cluster
        self.observer = Admin(processes, "observer", [*FRANZ.program, "admin", cluster.brokers])
        # kcat cannot change topics or groups. It only looks, in `kcat` below.
        self.admin = self.observer
        if client is not KCAT:
            self.admin = Admin(processes, "admin", [*client.program, "admin", cluster.brokers])

    def kcat(self, *args):
        command = ["kcat", "-b", self.cluster.brokers, "-m", "30", *args]
        return self.processes.run("kcat", command, {}, DEADLINE_S)

    def committed(self, admin):
        return dict(map(int, word.split(":")) for word in admin("committed", GROUP, TOPIC))

    def stable_members(self):
        """Client names and their member ids, or nothing while the group is not stable."""
        status, *answer = self.observer.ask("group", GROUP)
        if status != "ok" or answer[1] != "Stable":
            return {}
        members = dict(member.split("=") for member in answer[3:])
        assert "second" not in members or answer[2] == self.client.assignor.removeprefix("remote:")
        return members

    def flow_until_all_read_new_records(self):
        """Both consumers, and every partition, deliver records sent from now on."""
        first_new, seen = len(self.traffic.sent), len(self.traffic.deliveries)

        def done():
            new = [
                delivery
                for delivery in self.traffic.deliveries[seen:]
                if int(delivery.record.content.value.partition("-")[0]) >= first_new
            ]
            return (
                len(new) >= WINDOW
                and {delivery.consumer for delivery in new} == {"first", "second"}
                and len({delivery.record.partition for delivery in new}) == PARTITIONS
            )

        self.traffic.flow_until("both consumers read new records", done)

    def create_topic(self):
        create = ("create", TOPIC, PARTITIONS, "retention.ms", DAY_MS)
        self.admin(*create)
        assert self.admin.ask(*create) == TOPIC_ALREADY_EXISTS
        assert self.admin.ask("create", "other", 1, "no.such.setting", 1) == INVALID_CONFIG
        assert self.admin("topics") == [TOPIC]
        assert self.admin("get", TOPIC, "retention.ms") == [str(DAY_MS)]
        if self.client is KCAT:
            listed = json.loads(self.kcat("-L", "-J"))
            assert ",".join(sorted(b["name"] for b in listed["brokers"])) == self.cluster.brokers
            (topic,) = listed["topics"]
            assert [len(p["replicas"]) for p in topic["partitions"]] == [3] * PARTITIONS

    def form_group(self, first_assignor=""):
        self.traffic = Traffic(self.processes, self.client, self.cluster.brokers, TOPIC)
        self.first = self.traffic.start_consumer(GROUP, "first", assignor=first_assignor)
        self.traffic.flow_until("the first consumer reads", lambda: bool(self.traffic.consumed))
        self.traffic.flow_until(
            "every partition has a commit",
            lambda: sum(at > 0 for at in self.committed(self.observer).values()) == PARTITIONS,
        )
        self.second = self.traffic.start_consumer(GROUP, "second", static=self.client.static)
        self.processes.until("the group has both", lambda: len(self.stable_members()) == 2)
        self.flow_until_all_read_new_records()
        assert self.admin("groups") == [GROUP]
        assert self.admin("members", GROUP) == ["first", "second"]
        assert self.admin.ask("delete-group", GROUP) == NON_EMPTY_GROUP

    def kill_leader(self):
        """Kills a leader with writes in flight: the group's coordinator, if that is one."""
        leaders = [partition["leader"] for partition in self.cluster.ask("offsets", TOPIC)]
        coordinator = int(self.observer.ask("group", GROUP)[1])
        self.traffic.send(WINDOW)
        self.cluster.kill(coordinator if coordinator in leaders else leaders[0])
        self.flow_until_all_read_new_records()

    def restart_static_member(self, stop):
        """A restarted static member takes its own place again, and the other keeps its own."""
        before = self.processes.until("the group is stable", self.stable_members)
        stop(self.second)
        self.second = self.traffic.start_consumer(GROUP, "second", static=True)

        def replaced():
            members = self.stable_members()
            return members.get("second") not in (None, before["second"]) and members

        after = self.processes.until("the member has a new id", replaced)
        assert after["first"] == before["first"]
        self.flow_until_all_read_new_records()

    def drain(self):
        traffic = self.traffic
        traffic.stop_producers()
        self.processes.until("all is read", lambda: len(traffic.consumed) >= len(traffic.sent))
        self.processes.until(
            "all is committed",
            lambda: sum(self.committed(self.observer).values()) >= len(traffic.sent),
        )
        traffic.stop_consumer(self.first)
        traffic.stop_consumer(self.second)

    def check_history(self):
        """The log is read through Asof's own API, so the two doors are compared as well."""
        self.rows = self.cluster.ask("consume", TOPIC, "--to-end")
        log = [
            Record(
                row["partition"],
                row["offset"],
                Sent(
                    row["key"],
                    ",".join(f"{header['key']}={header['value']}" for header in row["headers"]),
                    row["value"],
                ),
            )
            for row in self.rows
        ]
        history.check_log(log, self.traffic.sent)
        history.check_deliveries(log, self.traffic.deliveries)
        if self.client is not KCAT:
            history.check_acknowledgements(log, self.traffic.acknowledged)
        second = [d.record.offset for d in self.traffic.deliveries if d.consumer == "second"]
        assert min(second) > 0, "the second consumer ignored the first one's commits"
        assert self.committed(self.admin) == history.ends(log)
        stored_as = sorted(f"trace={codec}/{codec}/true" for codec in self.client.codecs)
        assert self.observer("batches", TOPIC, len(log)) == stored_as

    def offset_at(self, time_ms):
        if self.client is KCAT:
            return int(self.kcat("-Q", "-t", f"{TOPIC}:0:{time_ms}").split()[-1])
        return int(*self.admin("offset", TOPIC, time_ms))

    def look_up_and_trim(self):
        # This also renews the leaders that librdkafka's admin client would go on assuming.
        assert self.admin("partitions", TOPIC) == [str(PARTITIONS)]
        times = [row["timestamp"] for row in self.rows if row["partition"] == 0]
        middle = len(times) // 2
        expected = next(offset for offset, time in enumerate(times) if time >= times[middle])
        assert self.offset_at(times[middle]) == expected
        self.admin("trim", TOPIC, middle)
        assert self.offset_at(1) == middle
        assert self.cluster.ask("offsets", TOPIC)[0]["start"] == middle

    def delete_group(self):
        if self.client.static:
            assert self.admin("members", GROUP) == ["second"]
            self.observer("evict", GROUP, "second")
        self.admin("delete-group", GROUP)
        assert self.admin("groups") == []

    def alter_and_delete_topic(self):
        """Any node may answer a question, so each change is awaited."""
        admin, until = self.admin, self.processes.until
        admin("set", TOPIC, "retention.ms", 2 * DAY_MS)
        until("it is set", lambda: admin("get", TOPIC, "retention.ms") == [str(2 * DAY_MS)])
        admin("grow", TOPIC, PARTITIONS + 2)
        until("it has grown", lambda: admin("partitions", TOPIC) == [str(PARTITIONS + 2)])
        admin("delete", TOPIC)
        until("it is gone", lambda: admin("topics") == [])
