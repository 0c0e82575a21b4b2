"""Child processes and waiting. Every child ends with its test, and every wait has a deadline."""

import os
import queue
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, TypeVar

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / ".build"
DEADLINE_S = 90
POLL_S = 0.05

T = TypeVar("T")
Child = subprocess.Popen[str]


def free_addresses(count: int) -> list[str]:
    """Loopback addresses below the ephemeral range.

    No outgoing connection can take such a port while its node is down.
    """
    found: list[str] = []
    first = 20000 + os.getpid() % 100 * 100
    for port in range(first, 32768):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        found.append(f"127.0.0.1:{port}")
        if len(found) == count:
            return found
    raise OSError("no free loopback ports")


def java(*args: str, heap_mib: int = 256) -> list[str]:
    """A JVM tuned to start quickly, with Kafka's jars on its class path."""
    path = f"{BUILD}/classes:{BUILD}/jars/*"
    tuning = [f"-Xmx{heap_mib}m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
    return ["java", *tuning, "-cp", path, *args]


class Processes(ExitStack):
    """One test's children. Each one's standard error goes to NAME.log in `directory`."""

    def __init__(self, directory: Path) -> None:
        super().__init__()
        self.directory = directory
        self._running: dict[Child, str] = {}

    def start(self, name: str, command: Sequence[str], stdout: int | None = None) -> Child:
        with (self.directory / f"{name}.log").open("a") as log:
            child = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=stdout or log, stderr=log, text=True
            )
        self._running[child] = name
        self.callback(self.kill, child)
        return child

    def kill(self, child: Child) -> None:
        self._running.pop(child, None)
        child.kill()
        child.wait()

    def finish(self, child: Child) -> None:
        """Ends a child's input, and requires it to exit with success."""
        name = self._running.pop(child)
        assert child.stdin
        child.stdin.close()
        assert child.wait(DEADLINE_S) == 0, f"{name} failed: see {self.directory}/{name}.log"

    def run(self, name: str, command: Sequence[str], env: Mapping[str, str], limit_s: int) -> str:
        """Runs a program that must succeed, and returns its output."""
        with (self.directory / f"{name}.log").open("a") as log:
            done = subprocess.run(
                command,
                env={**os.environ, **env},
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                timeout=limit_s,
                check=False,
            )
        assert done.returncode == 0, f"{name} failed: see {log.name}\n{done.stdout}"
        return done.stdout

    def until(self, what: str, condition: Callable[[], T | None]) -> T:
        """Waits for `condition` to be true. Fails at once if a child dies meanwhile."""
        deadline = time.monotonic() + DEADLINE_S
        while not (result := condition()):
            for child, name in self._running.items():
                assert child.poll() is None, f"{name} exited: see {self.directory}/{name}.log"
            assert time.monotonic() < deadline, f"gave up waiting until {what}"
            time.sleep(POLL_S)
        return result


def read_lines(stream: IO[str] | None, take: Callable[[list[str]], None]) -> threading.Thread:
    """Hands `take` the words of each line, from a thread that ends with the stream."""

    def pump() -> None:
        assert stream
        with stream:
            for line in stream:
                take(line.split())

    thread = threading.Thread(target=pump, daemon=True)
    thread.start()
    return thread


def write_line(child: Child, *words: object) -> None:
    print(*words, file=child.stdin, flush=True)


class Admin:
    """A client program in a mode that takes commands."""

    def __init__(self, processes: Processes, name: str, command: Sequence[str]) -> None:
        self.child = processes.start(name, command, subprocess.PIPE)
        self._answers: queue.Queue[list[str]] = queue.Queue()
        read_lines(self.child.stdout, self._answers.put)

    def ask(self, *words: object) -> list[str]:
        """The whole answer: `ok` and its words, or `error` and Kafka's code."""
        write_line(self.child, *words)
        return self._answers.get(timeout=DEADLINE_S)

    def __call__(self, *words: object) -> list[str]:
        """The sorted words of an answer that must be `ok`."""
        status, *answer = self.ask(*words)
        assert status == "ok", f"{words} failed with {answer}"
        return sorted(answer)
