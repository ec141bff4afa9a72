"""Messages are lost, repeated, reordered or damaged, and the value arrives all the same."""

import itertools
import random

import pytest

from federation import BrokerError
from federation.wire.frames import Closing, Header, Query, Receipt, Slice
from tests.faults import ROWS, checksums, receive_rows, rows, send_rows
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.protocol.pair import in_background, wait_until
from tests.taps import dropping


def mangling(seed):
    """Drops, repeats, reorders and damages messages."""
    chance, held = random.Random(seed), []

    def alter(tapped):
        message = tapped.raw
        at = chance.randrange(len(message))
        damaged = message[:at] + bytes([message[at] ^ 0xFF]) + message[at + 1 :]
        if chance.random() < 0.15:
            held.append(message)
            return []
        late = [held.pop()] if held and chance.random() < 0.3 else []
        return chance.choice([[message]] * 4 + [[], [message, message], [damaged], [message[:at] or b"?"]]) + late

    return alter


def exchange_many(job):
    job.shared["max_message_size"] = "64KiB"
    guest, host = job.connect(GUEST), job.connect(HOST)
    for tag in range(12):
        guest.remote(noise(KIB << tag, tag), "value", tag, HOST)
    guest.flush()
    assert [(host.get("value", tag, GUEST)[0] == noise(KIB << tag, tag)).all() for tag in range(12)] == [True] * 12


@pytest.mark.parametrize("seed", range(5))
def test_frames_are_dropped_repeated_reordered_or_damaged(job, seed):
    job.tap.alter = mangling(seed)
    exchange_many(job)


@pytest.mark.parametrize("kind", [Header, Slice, Closing, Receipt])
def test_the_first_frames_of_a_kind_are_lost(job, kind):
    seen = itertools.count()
    job.tap.alter = dropping(lambda message: kind in message.kinds and next(seen) < 2)
    exchange_many(job)
    assert next(seen) > 2


def test_a_paused_reader_is_sent_one_window_and_no_more(job):
    window, tap = ROWS * MIB // 10, job.tap
    guest, host = job.connect(GUEST, window=window, max_message_size="128KiB"), job.connect(HOST)
    host.remote(None, "ready", 0, GUEST)
    host.flush()
    with job.not_reading(HOST):
        sending = in_background(send_rows, guest)
        wait_until(lambda: tap.kinds.count(Query) > 6, "the sender to ask after its slices")
        assert not sending.done()
        assert window - 256 * KIB < sum(tap.sizes) <= window
    assert receive_rows(host) == checksums(rows())
    sending.result(60)
    assert sum(tap.sizes) < 1.01 * ROWS * MIB


def test_our_own_broker_being_away_is_not_the_peers_fault(job):
    guest = job.connect(GUEST, timeouts={"peer": 2, "join": 2, "broker": 4}, window="1MiB")
    host = job.connect(HOST)
    job.line(GUEST).is_down = True
    job.line(GUEST).cut()
    with pytest.raises(BrokerError, match=f"timeouts.broker is 4 s.*{HOST}"):
        guest.get("answer", 0, HOST)
    with pytest.raises(BrokerError):
        guest.remote(noise(3 * MIB), "question", 0, HOST)
    job.line(GUEST).is_down = False
    host.remote(42, "answer", 0, GUEST)
    wait_until(lambda: job.staged_bytes(GUEST, "in"), "the connection to return")
    assert guest.get("answer", 0, HOST) == [42]
    guest.remote(noise(3 * MIB), "question", 0, HOST)
    assert (host.get("question", 0, GUEST)[0] == noise(3 * MIB)).all()
