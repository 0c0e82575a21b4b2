"""Judges what clients reported against what the log holds. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Sent(NamedTuple):
    key: str
    headers: str
    value: str


class Record(NamedTuple):
    partition: int
    offset: int
    content: Sent


class Delivery(NamedTuple):
    consumer: str
    record: Record


def ends(log: Iterable[Record]) -> dict[int, int]:
    """Each partition's end offset, given that offsets count from 0 without a gap."""
    counts: Counter[int] = Counter()
    for record in log:
        assert record.offset == counts[record.partition], f"out of place: {record}"
        counts[record.partition] += 1
    return dict(counts)


def check_log(log: Sequence[Record], sent: Sequence[Sent]) -> None:
    """The log holds each sent record once, and each key's in one partition in the order sent."""
    ends(log)
    stored = Counter(record.content for record in log)
    assert not (lost := Counter(sent) - stored), f"lost: {list(lost)[:3]}"
    assert not (extra := stored - Counter(sent)), f"duplicated or invented: {list(extra)[:3]}"
    by_key: defaultdict[str, list[Record]] = defaultdict(list)
    for record in log:
        by_key[record.content.key].append(record)
    for key, records in by_key.items():
        assert len({record.partition for record in records}) == 1, f"{key} is split"
        in_order = [content for content in sent if content.key == key]
        assert [record.content for record in records] == in_order, f"{key} is reordered"


def check_acknowledgements(log: Sequence[Record], acks: Sequence[tuple[int, int, str]]) -> None:
    """Each record was acknowledged once, with the place where it is."""
    places = Counter((record.partition, record.offset, record.content.value) for record in log)
    assert not (wrong := Counter(acks) - places), f"acknowledged elsewhere: {list(wrong)[:3]}"
    assert len(acks) == len(log), "not every record was acknowledged"


def check_deliveries(log: Sequence[Record], deliveries: Iterable[Delivery]) -> None:
    """The group read exactly the log. It may go back after a rebalance, but never skips ahead."""
    stored = set(log)
    reached: Counter[int] = Counter()
    for consumer, record in deliveries:
        assert record in stored, f"{consumer} read what is not in the log: {record}"
        assert record.offset <= reached[record.partition], f"{consumer} skipped to {record}"
        reached[record.partition] = max(reached[record.partition], record.offset + 1)
    assert dict(reached) == ends(log), "the group stopped short"
