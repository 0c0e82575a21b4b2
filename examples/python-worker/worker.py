"""Splits the lines of one topic into the words of another, exactly once.

Run any number of these, and stop them however you like.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterable, Iterator

import grpc

from asof.v1.decision_pb2 import DecideRequest, GiveUp, Output, TakeRequest, TakeResponse
from asof.v1.decision_pb2_grpc import DecisionsStub
from asof.v1.log_pb2 import Record

LEASE_MS = 2_000
# Longer than a node holds a request, so it only ends calls to one that has fallen silent.
CALL_TIMEOUT_S = 15
PASSING = {
    grpc.StatusCode.UNAVAILABLE,
    grpc.StatusCode.UNKNOWN,
    grpc.StatusCode.DEADLINE_EXCEEDED,
}


def words(record: Record) -> Iterator[Output]:
    """The work itself."""
    for word in record.value.decode().split():
        yield Output(topic="words", record=Record(key=word.encode(), value=word.encode()))


def conclude(taken: TakeResponse) -> DecideRequest:
    """Decides on a window as far as its first bad record, or gives up on that one alone."""
    decision = DecideRequest(window=taken.window)
    for place, record in enumerate(taken.records):
        try:
            decision.outputs.extend(list(words(record)))
        except UnicodeDecodeError as error:
            decision.window.span.end = record.offset
            if place == 0:
                decision.window.span.end += 1
                decision.give_up.CopyFrom(GiveUp(reason=str(error), dead_letter_topic="garbled"))
            break
    return decision


def work(servers: Iterable[str], name: str) -> None:
    request = TakeRequest(group="splitter", topics=["lines"], worker=name, lease_ms=LEASE_MS)
    for server in itertools.cycle(servers):
        # A window may hold one record that is larger than gRPC's default limit.
        with grpc.insecure_channel(server, [("grpc.max_receive_message_length", -1)]) as channel:
            stub = DecisionsStub(channel)
            try:
                while True:
                    taken = stub.Take(request, timeout=CALL_TIMEOUT_S)
                    if taken.HasField("window"):
                        # If it is superseded, another worker has the window.
                        stub.Decide(conclude(taken), timeout=CALL_TIMEOUT_S)
            except grpc.RpcError as error:
                if error.code() not in PASSING:
                    sys.exit(f"error: {error.details()}")
                # Whether or not that decision counted, the next window starts in the right place.
                print(f"{server}: {error.details()}", file=sys.stderr)
                time.sleep(0.2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", default="127.0.0.1:7400", help="HOST:PORT,...")
    parser.add_argument("--name", default="", help="recorded with each decision")
    arguments = parser.parse_args()
    work(arguments.servers.split(","), arguments.name)
