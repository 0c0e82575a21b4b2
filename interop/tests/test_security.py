"""Each client logs in over TLS with SCRAM, and can do what its ACLs allow and no more."""

import subprocess
from dataclasses import replace

import pytest

from driver.brokers import Cluster
from driver.processes import DEADLINE_S, Admin
from driver.traffic import CLIENTS, WINDOW, Traffic

TOPIC, GROUP = "orders", "billing"
SHA256, SHA512 = "SCRAM-SHA-256", "SCRAM-SHA-512"
PASSWORDS = {"admin": "one for the admin", "app": "one=for,the app"}
TOPIC_AUTHORIZATION_FAILED = ["error", "29"]
CLUSTER_AUTHORIZATION_FAILED = ["error", "31"]
REFUSAL = "the password is wrong"


@pytest.fixture
def tls(processes, binary):
    directory = processes.directory / "tls"
    processes.run("certs", [binary, "certs", str(directory)], {}, DEADLINE_S)
    for user, password in PASSWORDS.items():
        (directory / user).write_text(password)
    return directory


@pytest.fixture
def cluster(processes, binary, tls):
    files = {
        "tls-cert": "tls.crt",
        "tls-key": "tls.key",
        "peer-tls-ca": "ca.crt",
        "admin-password-file": "admin",
    }
    flags = [f"--{flag}={tls / name}" for flag, name in files.items()]
    env = {
        "ASOF_TLS_CA": str(tls / "ca.crt"),
        "ASOF_USER": "admin",
        "ASOF_PASSWORD": PASSWORDS["admin"],
    }
    return Cluster(processes, binary, 3, "--auth", *flags, env=env)


@pytest.mark.parametrize("name", ["kafkajs", "librdkafka", "java"], ids=lambda name: f"{name}-tls")
def test_secured(name, processes, cluster, tls):
    def client(user, mechanism, password=None):
        login = {
            "CA": tls / "ca.crt",
            "MECHANISM": mechanism,
            "USER": user,
            "PASSWORD": password or PASSWORDS[user],
        }
        env = ["env", *(f"KAFKA_{key}={value}" for key, value in login.items())]
        return replace(CLIENTS[name], program=[*env, *CLIENTS[name].program])

    def administrator(user, mechanism):
        command = [*client(user, mechanism).program, "admin", cluster.brokers]
        return Admin(processes, user, command)

    cluster.ask("user", "create", "app", f"--new-password-file={tls / 'app'}")
    cluster.ask("acl", "allow", "app", "--operation=write", f"--topic={TOPIC}")
    admin = administrator("admin", SHA512)
    admin("create", TOPIC, 3, "retention.ms", -1)
    admin("create", "payroll", 1, "retention.ms", -1)
    admin("allow", "app", "topic", TOPIC)
    admin("allow", "app", "group", GROUP)

    app = administrator("app", SHA256)
    assert app("topics") == [TOPIC]
    assert app.ask("delete", TOPIC) == TOPIC_AUTHORIZATION_FAILED
    assert app.ask("allow", "app", "topic", "payroll") == CLUSTER_AUTHORIZATION_FAILED

    guesser = [*client("app", SHA512, "a guess").program, "admin", cluster.brokers]
    guess_log = processes.directory / "guesser.log"
    with guess_log.open("w") as log:
        child = subprocess.Popen(guesser, stdin=subprocess.PIPE, stdout=log, stderr=log, text=True)
    processes.callback(processes.kill, child)
    print("topics", file=child.stdin, flush=True)
    processes.until("a wrong password is refused", lambda: REFUSAL in guess_log.read_text())
    processes.kill(child)

    traffic = Traffic(processes, client("app", SHA256), cluster.brokers, TOPIC)
    consumer = traffic.start_consumer(GROUP, "reader")
    traffic.flow_until("records are read", lambda: len(traffic.consumed) >= WINDOW)
    traffic.send(WINDOW)
    cluster.kill(cluster.ask("offsets", TOPIC)[0]["leader"])
    traffic.stop_producers()
    processes.until("all is read", lambda: len(traffic.consumed) == len(traffic.sent))
    traffic.stop_consumer(consumer)
    stored = [row["value"] for row in cluster.ask("consume", TOPIC, "--to-end")]
    assert sorted(stored) == sorted(record.value for record in traffic.sent)
