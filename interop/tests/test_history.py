"""The checks themselves: each catches the fault it is there for."""

import pytest

from driver import history
from driver.history import Delivery, Record, Sent

A, B, C = (Sent("key", "trace=none", value) for value in "abc")


def log_of(*contents):
    return [Record(0, offset, content) for offset, content in enumerate(contents)]


@pytest.mark.parametrize(
    ("log", "complaint"),
    [
        (log_of(A), "lost"),
        (log_of(A, B, B), "duplicated"),
        (log_of(B, A), "reordered"),
        ([Record(0, 0, A), Record(1, 0, B)], "split"),
        ([Record(0, 0, A), Record(0, 2, B)], "out of place"),
    ],
)
def test_a_wrong_log_is_caught(log, complaint):
    with pytest.raises(AssertionError, match=complaint):
        history.check_log(log, [A, B])


@pytest.mark.parametrize(
    ("acks", "complaint"), [([(0, 1, "a"), (0, 0, "b")], "elsewhere"), ([(0, 0, "a")], "not every")]
)
def test_a_wrong_acknowledgement_is_caught(acks, complaint):
    with pytest.raises(AssertionError, match=complaint):
        history.check_acknowledgements(log_of(A, B), acks)


@pytest.mark.parametrize(
    ("read", "complaint"),
    [(log_of(A, B)[::-1], "skipped"), (log_of(A), "short"), (log_of(A, C), "not in the log")],
)
def test_a_wrong_delivery_is_caught(read, complaint):
    with pytest.raises(AssertionError, match=complaint):
        history.check_deliveries(log_of(A, B), [Delivery("one", record) for record in read])
