"""`flush`, `close`, `abort` and `destroy`, while something is still under way."""

import itertools

import pytest

from federation import FederationError, PeerAbortedError
from federation.wire.frames import Receipt
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until
from tests.taps import dropping


def test_an_abort_is_heard_while_its_senders_values_wait_for_room(job):
    with job.connect(HOST) as host:
        for tag in range(2):
            host.remote(noise(3 * MIB), "value", tag, GUEST)
        host.abort("gone")
    with pytest.raises(PeerAbortedError, match="gone"):
        job.connect(GUEST, staging={"limit": 4 * MIB}).get("another", 0, HOST, timeout=60)


def test_destroying_after_an_abort_does_not_take_it_back(job):
    guest, host = job.connect(GUEST, timeouts={"peer": 10}), job.connect(HOST)
    host.abort("gone")
    host.destroy()
    with pytest.raises(PeerAbortedError, match="gone"):
        guest.get("value", 0, HOST)


def test_flush_does_not_wait_for_what_is_sent_after_it_began(job):
    guest, host, reports = job.connect(GUEST), job.connect(HOST, staging={"limit": 4 * MIB}), []
    host.close()
    guest.remote(noise(3 * MIB), "fits", 0, HOST)
    flushing = in_background(guest.flush, progress=reports.append)
    wait_until(lambda: reports, "the flush to begin")
    guest.remote(noise(3 * MIB), "does not fit beside it", 0, HOST)
    job.connect(HOST, staging={"limit": 4 * MIB})
    flushing.result(60)


def test_destroy_stays_until_its_last_receipt_has_crossed(job):
    receipts = itertools.count()
    job.tap.alter = dropping(lambda message: Receipt in message.kinds and next(receipts) < 3)
    guest, host = job.connect(GUEST, timeouts={"peer": 10}), job.connect(HOST)
    guest.remote(1, "value", 0, HOST)
    host.get("value", 0, GUEST)
    host.destroy()
    guest.flush()


def test_parties_that_have_no_room_for_each_other_can_close(job):
    job.shared |= {"staging": {"limit": "4MiB"}, "timeouts": {"peer": 2, "join": 90, "broker": 90}}
    feds = job.connect(GUEST), job.connect(HOST)
    for tag, fed in itertools.product(range(2), feds):
        fed.remote(noise(3 * MIB), "value", tag, fed.parties())
        if tag == 0:
            fed.flush()
    for closing in [in_background(fed.close) for fed in feds]:
        closing.result(60)


def test_an_abort_stands_while_destroy_waits_for_a_third_party(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(1, "value", 0, HOST2)
    guest.abort("gone")
    destroying = in_background(guest.destroy)
    sleep(1)
    assert not destroying.done()
    with pytest.raises(PeerAbortedError, match="gone"):
        host.get("value", 0, GUEST, timeout=60)
    job.connect(HOST2).get("value", 0, GUEST)
    destroying.result(60)


@pytest.mark.parametrize("ending", ["close", "destroy"])
def test_closing_takes_no_more_sends_while_it_waits_and_delivers_those_it_took(job, ending):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(0, "value", 0, HOST)
    guest.flush()
    with job.not_reading(HOST):
        guest.remote(1, "value", 1, HOST)
        closing = in_background(getattr(guest, ending))
        sleep(0.1)
        with pytest.raises(FederationError, match="closed"):
            guest.remote(2, "value", 2, HOST)
        assert not closing.done()
    closing.result()
    assert [host.get("value", tag, GUEST)[0] for tag in range(2)] == [0, 1]


@pytest.mark.parametrize("ending", ["close", "destroy"])
def test_an_ending_waits_for_no_timer(job, ending):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(1, "value", 0, HOST)
    host.get("value", 0, GUEST)
    sleep(5.1)
    ended = in_background(getattr(guest, ending))
    sleep(0.08)
    assert ended.done()
