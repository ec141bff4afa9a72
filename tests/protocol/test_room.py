"""A receiver's staging or disk is full."""

import itertools
import math

import numpy as np
import pytest

from federation import BrokerError, LimitError, PeerAbortedError, Table, TransferTimeoutError
from federation.party import as_party
from federation.protocol.rows import Received, ReceiveState
from federation.wire.frames import Header, Slice
from tests.faults import rows
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.protocol.pair import in_background, wait_until
from tests.taps import dropping, unaltered


@pytest.fixture(params=["staging.limit", "full disk"])
def cramped(request, job):
    """The host's settings, under which it can stage 10 MiB."""
    if request.param == "staging.limit":
        return {"staging": {"limit": "10MiB"}}
    job.volumes[HOST].capacity = 18 * MIB  # fedbus leaves 8 MiB free.
    return {}


def arriving(job):
    """The name of each value that the host has begun to receive."""
    return [row.name for row in job.rows(HOST) if isinstance(row, Received) and row.state is ReceiveState.PARTIAL]


def await_being_held_back(guest):
    while True:
        with pytest.raises(TransferTimeoutError) as caught:
            guest.get("answer", 0, HOST, timeout=0.2)
        if "no room in its staging" in str(caught.value):
            return


@pytest.mark.parametrize("size", [4 * MIB, 600 * KIB])
def test_a_sender_is_held_back_until_there_is_room(job, cramped, size):
    guest, host, tags = job.connect(GUEST, window="2MiB"), job.connect(HOST, **cramped), range(20 * MIB // size)
    sending = in_background(lambda: [guest.remote(noise(size, tag), "value", tag, HOST) for tag in tags])
    await_being_held_back(guest)
    assert not sending.done()
    assert job.staged_bytes(HOST, "in") <= 10 * MIB
    for tag in tags:
        assert (host.get("value", tag, GUEST)[0] == noise(size, tag)).all()
    sending.result(60)


@pytest.mark.parametrize("make", [lambda: noise(24 * MIB), lambda: Table.from_pairs(rows())], ids=["array", "table"])
def test_a_value_that_can_never_fit_is_an_error_on_both_sides(job, cramped, make):
    guest, host = job.connect(GUEST, window="2MiB"), job.connect(HOST, timeouts={"peer": 4}, **cramped)
    with pytest.raises(LimitError, match=f"staging.limit.*{HOST}"):
        guest.remote(make(), "value", 0, HOST)
    with pytest.raises(LimitError, match=f"staging.limit.*{GUEST}"):
        host.get("value", 0, GUEST)
    guest.remote("smaller", "value", 0, HOST)
    guest.flush(60)
    assert host.get("value", 0, GUEST) == ["smaller"]


def test_a_refused_value_gives_up_its_room_before_its_header_has_come(job):
    job.tap.alter = dropping(lambda message: Header in message.kinds)
    guest, host = job.connect(GUEST, window="4MiB"), job.connect(HOST, staging={"limit": "10MiB"})
    sending = in_background(guest.remote, Table.from_pairs(rows()), "value", 0, HOST)
    wait_until(lambda: host.stats()[as_party(GUEST)].slices_received >= 5, "some slices")
    wait_until(lambda: job.staged_bytes(HOST, "in") == 0, "the room to be freed")
    job.tap.alter = unaltered
    with pytest.raises(LimitError, match="needs at least"):
        sending.result(60)
    with pytest.raises(LimitError, match="needs at least"):
        host.get("value", 0, GUEST)


def test_a_sender_that_has_left_loses_nothing_to_full_staging(job, cramped):
    with job.connect(GUEST) as guest:
        for tag in range(5):
            guest.remote(noise(4 * MIB, tag), "value", tag, HOST)
    host = job.connect(HOST, timeouts={"peer": 3}, **cramped)
    with pytest.raises(LimitError, match="fetch those first"):
        host.get("value", 4, GUEST)
    for tag in range(5):
        assert (host.get("value", tag, GUEST)[0] == noise(4 * MIB, tag)).all()


@pytest.mark.parametrize("call", ["get", "flush", "close"])
def test_full_staging_does_not_hide_a_broker_that_refuses_every_message(job, call):
    with job.connect(GUEST) as guest:
        for tag in range(200):
            guest.remote(noise(8 * KIB, tag), "value", tag, HOST)
    job.line(HOST).refuses_from = 0
    host = job.connect(HOST, staging={"limit": "1MiB"}, timeouts={"peer": 8, "broker": 16})
    host.remote("answer", "value", 0, GUEST)
    waiting = in_background(getattr(host, call), *(("other", 0, GUEST) if call == "get" else ()))
    with pytest.raises(BrokerError, match="could not store a message"):
        waiting.result(30)


def test_a_get_for_a_value_that_is_stuck_at_its_sender_behind_our_full_staging_is_a_limit_error(job):
    values = {"a": noise(8 * MIB), "b": noise(8 * MIB, 1), "c": noise(8)}
    guest, host = job.connect(GUEST, window="4MiB"), job.connect(HOST, staging={"limit": "10MiB"}, timeouts={"peer": 3})
    sending = in_background(lambda: [guest.remote(value, name, 0, HOST) for name, value in values.items()])
    with pytest.raises(LimitError, match="fetch those first"):
        host.get("c", 0, GUEST, timeout=60)
    assert all(np.array_equal(host.get(name, 0, GUEST)[0], value) for name, value in values.items())
    sending.result(60)


def test_a_get_goes_on_waiting_for_a_sender_that_our_full_staging_does_not_block(job):
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "10MiB"}, timeouts={"peer": 2})
    in_background(host.barrier, 0)
    guest.barrier(0)
    for name in "ab":
        guest.remote(noise(8 * MIB), name, 0, HOST)
    with pytest.raises(TimeoutError):
        host.get("c", 0, GUEST, timeout=4)


def test_attempts_that_never_get_past_their_header_are_bounded(job, limit_arrivals):
    limit_arrivals(4)
    job.shared["max_message_size"] = "4KiB"
    guest, host = job.connect(GUEST), job.connect(HOST, timeouts={"peer": 600})
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    job.tap.alter = dropping(lambda message: Slice in message.kinds)
    for tag in range(8):
        guest.remote(noise(10 * KIB, tag), "value", tag, HOST)
    await_being_held_back(guest)
    assert (
        len(
            {
                frame.tag
                for each in job.tap.sent
                for frame in each.frames
                if isinstance(frame, Header) and frame.name == "value"
            }
        )
        == 8
    )
    assert len(arriving(job)) == 4
    job.tap.alter = unaltered
    assert all(np.array_equal(host.get("value", tag, GUEST)[0], noise(10 * KIB, tag)) for tag in range(8))


def test_the_staging_limit_counts_whole_blocks(job):
    job.shared["max_message_size"] = "4KiB"
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "40KiB"}, timeouts={"peer": 2})
    for tag in range(9):
        guest.remote(noise(4200, tag), "value", tag, HOST)
    with pytest.raises(LimitError, match="staging is full"):
        host.get("value", 8, GUEST)
    assert 0 < sum(math.ceil(len(file) / 4096) * 4096 for file in job.files(HOST, "in").values()) <= 40 * KIB


def test_a_value_that_is_refused_before_its_header_has_come_still_fails_its_get(job):
    headers = itertools.count()
    job.tap.alter = dropping(lambda message: Header in message.kinds and not next(headers))
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "500KiB"})
    guest.remote(noise(2 * MIB), "value", 0, HOST)
    with pytest.raises(LimitError, match="needs at least"):
        host.get("value", 0, GUEST, timeout=60)


def test_values_that_are_fetched_in_the_order_sent_never_take_each_others_room(job):
    job.shared["max_message_size"] = "64KiB"
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "4MiB"}, timeouts={"peer": 4})
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    sizes = [3 * MIB, 3 * MIB, 3 * MIB // 2, 3 * MIB, MIB // 2, 2 * MIB]
    with job.sending_together(GUEST):
        for tag, size in enumerate(sizes):
            guest.remote(noise(size), "value", tag, HOST)
    assert [host.get("value", tag, GUEST)[0].nbytes for tag in range(len(sizes))] == sizes


def test_a_header_that_was_lost_is_sent_again_while_the_receiver_has_no_room(job):
    """Until it comes, a `get` takes an earlier failure for the last word, and nobody learns what holds the value up."""
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"limit": "10MiB"}, timeouts={"peer": 4})
    with pytest.raises(ZeroDivisionError):
        guest.remote(Table.from_pairs((1 / 0, 0) for _ in "a"), "value", 0, HOST)
    with pytest.raises(PeerAbortedError):
        host.get("value", 0, GUEST)
    guest.remote(noise(6 * MIB), "in the way", 0, HOST)
    guest.flush(60)
    job.tap.alter = dropping(lambda message: Header in message.kinds)
    guest.remote(noise(6 * MIB, 1), "value", 0, HOST)
    await_being_held_back(guest)
    job.tap.alter = unaltered
    wait_until(lambda: arriving(job) == ["value"], "the header")
    with pytest.raises(LimitError, match="fetch those first"):
        host.get("value", 0, GUEST)
    host.get("in the way", 0, GUEST)
    guest.flush(60)
    assert (host.get("value", 0, GUEST)[0] == noise(6 * MIB, 1)).all()
