"""What others can make a connection remember or record is bounded."""

import re

import pytest

from federation import ConfigError, DuplicateTransferError, LimitError, PeerLostError
from federation.audit.verification import verify
from federation.party import Party, as_party
from federation.protocol.send import failures, sending
from federation.wire import envelope
from federation.wire.envelope import Envelopes
from federation.wire.frames import Ping, encode_frame
from federation.wire.notices import Notice
from tests.jobs import GUEST, HOST, HOST2, KIB, noise
from tests.protocol.pair import in_background, sleep


def test_late_errors_beyond_the_latest_are_counted_and_none_goes_unreported(job, monkeypatch):
    monkeypatch.setattr(failures, "_MOST_FAILURES", 3)
    guest = job.connect(GUEST)
    for tag in range(10):
        guest.remote(noise(8 * KIB), "value", tag, HOST)
    job.connect(HOST, staging={"limit": "4KiB"})
    errors = []
    for _ in range(4):
        with pytest.raises(LimitError) as caught:
            guest.flush()
        errors.append(caught.value)
    guest.flush()
    assert re.match("7 earlier sends failed", str(errors[0]))
    assert [error.tag for error in errors[1:]] == ["7", "8", "9"]


def test_only_the_latest_calls_that_failed_for_one_peer_may_be_repeated(three, monkeypatch):
    monkeypatch.setattr(sending, "_MOST_REPEATABLE", 2)
    guest, host = three.connect(GUEST, window="4KiB", staging={"backlog": 0}), three.connect(HOST)
    for tag in range(3):
        with pytest.raises(PeerLostError):
            guest.remote(noise(2000 * KIB), "value", tag, [HOST, HOST2])
        host.get("value", tag, GUEST)
    guest.remote(noise(2000 * KIB), "value", 2, HOST)
    with pytest.raises(DuplicateTransferError):
        guest.remote(noise(2000 * KIB), "value", 0, HOST)


def test_notices_under_made_up_names_are_counted_in_a_few_records(job):
    host = job.connect(HOST)
    for number in range(5000):
        stranger = Envelopes(job.session, Party("made-up", number), [], bytes(16))
        job.inject(HOST, stranger.wrap_notice(as_party(HOST), Notice.INTRODUCTION))
    sleep(1)
    host.close()
    refusals = [entry for entry in verify(job.log_of(HOST)).entries if entry.kind == "refusal"]
    assert sum(1 + entry.repeats for entry in refusals) == 5000
    assert len(refusals) < 40


def ping_in(version, job, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(envelope, "VERSION", version)
        return job.tap.envelopes_of(GUEST, bytes([version]) * 16).wrap(
            as_party(HOST), [encode_frame(Ping(bytes(16), 1))]
        )


@pytest.mark.parametrize(("version", "who"), [(1, "the peer"), (3, "we")])
def test_a_peer_on_another_wire_version_is_named_with_who_must_upgrade(job, monkeypatch, version, who):
    get = in_background(job.connect(HOST).get, "value", 0, GUEST)
    while not get.done():
        job.inject(HOST, ping_in(version, job, monkeypatch))
        sleep(3)
    with pytest.raises(ConfigError, match=f"version {version}, and ours is 2, so {who} must upgrade"):
        get.result()


def test_a_ping_that_a_peer_left_before_its_upgrade_is_no_mismatch(job, monkeypatch):
    job.inject(HOST, ping_in(1, job, monkeypatch))
    get = in_background(job.connect(HOST).get, "value", 0, GUEST)
    sleep(60)
    job.connect(GUEST).remote(1, "value", 0, HOST)
    assert get.result() == [1]
