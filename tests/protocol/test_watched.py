"""What a connection does for someone who watches it, and that the job goes as it would have."""

import itertools

import msgspec
import pytest

from federation import PeerLostError, Table
from federation.runtime import posting
from federation.wire.frames import Ping, Slice
from tests.jobs import GUEST, HOST, MIB, noise
from tests.protocol.pair import in_background, sleep


@pytest.fixture
def watch(monkeypatch):
    """Has every party watched from then on, and returns the list that their pulses are added to."""

    def watch():
        pulses, knocks = [], itertools.count(1)
        monkeypatch.setattr(posting, "last_knock", lambda folder: next(knocks))
        make = posting.Pulse
        monkeypatch.setattr(posting, "Pulse", lambda *facts: pulses.append(make(*facts)) or pulses[-1])
        return pulses

    return watch


def test_a_roll_call_is_made_only_for_a_watcher_starts_no_timeout_and_does_not_pile_up(job, watch):
    job.wait_until_answered(guest := job.connect(GUEST), job.connect(HOST))

    def pings_in(seconds):
        job.tap.sent.clear()
        sleep(seconds)
        return sum(Ping in each.kinds and each.receiver == HOST for each in job.tap.sent)

    pings_in(5)
    assert pings_in(30) == 0
    pulses = watch()
    assert 15 <= pings_in(30) <= 30
    assert any(
        pulse.now - pulse.activity.answers[HOST].asked_at < 2 for pulse in pulses[-2:] if HOST in pulse.activity.answers
    )
    job.kill(HOST)
    assert pings_in(300) < 20
    waiting = in_background(guest.get, "never", 0, HOST)
    sleep(80)
    assert not waiting.done()
    with pytest.raises(PeerLostError):
        waiting.result()


@pytest.mark.parametrize("is_stream", [False, True])
def test_both_sides_report_the_same_progress(job, watch, is_stream):
    job.wait_until_answered(guest := job.connect(GUEST, window=4 * MIB), job.connect(HOST))

    def hold_the_third_slice(message):
        if any(isinstance(each, Slice) and each.position == 3 for each in message.frames):
            job.pause(60)

    job.tap.before_reading = hold_the_third_slice
    rows = ((number, noise(MIB, number).tobytes()) for number in range(12))
    in_background(guest.remote, Table.from_pairs(rows) if is_stream else noise(12 * MIB), "model", 1, HOST)
    pulses = watch()
    sleep(10)
    sent, received = sorted(
        (each for pulse in pulses[-2:] for each in pulse.activity.transfers), key=lambda each: each.peer == GUEST
    )
    assert msgspec.structs.replace(sent, peer=GUEST, is_outgoing=False) == received
    assert (sent.name, round(sent.done / MIB), sent.total and sent.total // MIB) == (
        "model",
        2,
        None if is_stream else 12,
    )
