"""Thousands of values wait in the broker for a receiver that starts after their sender has closed."""

import pytest

from federation import LimitError
from federation.wire.frames import Lane
from tests.jobs import GUEST, HOST, KIB
from tests.protocol.pair import wait_until


def value(tag):
    """Two slices, so that each value has messages on both topics."""
    return tag, bytes(5 * KIB)


def leave_values(job, count):
    job.shared["max_message_size"] = "4KiB"
    with job.connect(GUEST) as guest:
        for tag in range(count):
            guest.remote(value(tag), "value", tag, HOST)


@pytest.mark.parametrize("late_lane", [Lane.CONTROL, Lane.DATA], ids=["control", "data"])
def test_all_arrive_though_one_topic_is_read_far_ahead_of_the_other(job, late_lane):
    leave_values(job, 2000)
    with job.not_reading(HOST, [late_lane]):
        host, early = job.connect(HOST), Lane.DATA if late_lane is Lane.CONTROL else Lane.CONTROL
        wait_until(lambda: not job.queue(HOST, early), "one topic to be read")
        assert len(job.queue(HOST, late_lane)) >= 2000
    assert all(host.get("value", tag, GUEST) == [value(tag)] for tag in range(2000))


def test_none_makes_way_while_the_slices_of_older_ones_wait_for_room(job, limit_arrivals):
    limit_arrivals(10)
    leave_values(job, 30)
    host = job.connect(HOST, staging={"limit": "32KiB"}, timeouts={"peer": 2})
    with pytest.raises(LimitError):
        host.get("value", 29, GUEST)
    assert all(host.get("value", tag, GUEST) == [value(tag)] for tag in range(30))
