"""Parties join and leave a running session."""

import pytest

from federation import ConfigError, PeerAbortedError, PeerLostError, TransferTimeoutError
from tests.audit.test_audit_log import audit, party_file
from tests.consortium.test_members import assert_talk
from tests.jobs import ARBITER, GUEST, HOST, HOST2, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until


def relist(job, fed, *parties):
    job.shared["parties"] = list(parties)
    fed.reload()


def test_a_party_joins_leaves_and_joins_again(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    assert_talk(guest, host, 0)
    relist(job, guest, GUEST, HOST, ARBITER)
    assert list(map(str, guest.parties())) == [HOST, ARBITER]
    newcomer = job.connect(ARBITER)
    assert_talk(guest, newcomer, 0)
    newcomer.remote("in time", "last", 0, GUEST)
    newcomer.flush(60)

    waiting = in_background(guest.get, "never", 0, ARBITER)
    sleep(1)
    relist(job, guest, GUEST, HOST)
    with pytest.raises(PeerLostError, match="removed from our party file"):
        waiting.result(60)
    with pytest.raises(ConfigError, match="not among the parties"):
        guest.remote(1, "new", 0, ARBITER)
    newcomer.remote("too late", "last", 1, GUEST)
    with pytest.raises(ConfigError, match=f"does not list {ARBITER}"):
        newcomer.flush(60)
    assert guest.get("last", 0, ARBITER) == ["in time"]
    with pytest.raises(PeerLostError, match="removed"):
        guest.get("last", 1, ARBITER)
    assert_talk(guest, host, 1)

    relist(job, guest, GUEST, HOST, ARBITER)
    assert guest.get("last", 1, ARBITER) == ["too late"]
    assert_talk(guest, newcomer, 1)
    guest.close()
    assert audit("verify", job.log_of(GUEST), "--keys", party_file(job, GUEST)).exit_code == 0


def test_a_newcomer_is_told_that_it_is_not_listed_and_loses_nothing(job):
    guest = job.connect(GUEST)
    job.shared["parties"] = [GUEST, HOST, HOST2]
    newcomer = job.connect(HOST2)
    newcomer.remote("hello", "greeting", 0, GUEST)
    with pytest.raises(ConfigError, match=f"does not list {HOST2} among its parties"):
        newcomer.get("model", 0, GUEST)
    arrivals = guest.incoming(timeout=60)
    first = in_background(next, arrivals)
    guest.reload()
    assert first.result(90)[1:] == ("greeting", "0", "hello")
    assert_talk(guest, newcomer, 0)


def test_what_waited_for_a_removed_party_is_not_sent(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest = job.connect(GUEST, window="2MiB")
    host = job.connect(HOST)
    guest.remote(noise(20 * MIB), "model", 0, [HOST, HOST2])
    host.get("model", 0, GUEST)
    relist(job, guest, GUEST, HOST)
    guest.flush(60)
    wait_until(lambda: job.staged_bytes(GUEST, "out") == 0, "its share to be removed")
    job.shared["parties"] = [GUEST, HOST, HOST2]
    with pytest.raises(ConfigError, match="does not list"):
        job.connect(HOST2).get("model", 0, GUEST)


def test_what_a_party_delivered_outlasts_its_removal_between_processes(job):
    everyone = {"parties": [job.member(party) for party in (GUEST, HOST, HOST2)]}
    with job.connect(GUEST, **everyone), job.connect(HOST2, **everyone) as leaver:
        leaver.remote("in time", "last", 0, GUEST)
        leaver.flush(60)
    guest = job.connect(GUEST)
    assert guest.get("last", 0, HOST2) == ["in time"]
    with pytest.raises(PeerLostError, match="removed"):
        guest.get("last", 1, HOST2)


@pytest.mark.parametrize(("before", "after"), [({}, {"keep_for": "7d"}), ({"keep_for": "7d"}, {"keep_for": 0})])
def test_a_reload_takes_keep_for(job, before, after):
    job.shared["staging"] = before
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(1, "value", 0, HOST)
    host.get("value", 0, GUEST)
    job.shared["staging"] = after
    host.reload()
    host.close()
    assert bool(job.staged_bytes(HOST, "in")) == bool(after["keep_for"])


@pytest.mark.parametrize("has_returned", [True, False], ids=["after remote", "during remote"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_member_that_was_removed_during_a_transfer_is_told_when_it_is_listed_again(job, has_returned, restarts):
    guest, host = job.connect(GUEST, window="64MiB" if has_returned else "2MiB"), job.connect(HOST)
    job.line(GUEST).upload = 2 * MIB
    in_background(guest.remote, noise(20 * MIB), "model", 0, HOST)
    wait_until(lambda: job.staged_bytes(HOST, "in") > 2 * MIB, "some of it")
    relist(job, guest, GUEST)
    if restarts:
        guest.close()
        guest = job.connect(GUEST)
    relist(job, guest, GUEST, HOST)
    with pytest.raises(PeerAbortedError, match="removed the receiver"):
        host.get("model", 0, GUEST)
    assert job.staged_bytes(HOST, "in") == job.staged_bytes(GUEST, "out") == 0
    guest.remote("again", "model", 0, HOST)
    guest.flush()
    assert host.get("model", 0, GUEST) == ["again"]


def test_a_sender_that_was_removed_during_a_transfer_is_told_and_keeps_none_of_it(job):
    guest, host = job.connect(GUEST, window="2MiB"), job.connect(HOST)
    job.line(GUEST).upload = 2 * MIB
    sending = in_background(guest.remote, noise(20 * MIB), "model", 0, HOST)
    wait_until(lambda: job.staged_bytes(GUEST, "bases") > 2 * MIB, "some of it")
    relist(job, host, HOST)
    relist(job, host, GUEST, HOST)
    for call in sending.result, lambda: host.get("model", 0, GUEST):
        with pytest.raises(PeerAbortedError, match="removed the sender"):
            call()
    sleep(2)
    assert [job.staged_bytes(GUEST, side) for side in ("out", "bases")] == [0, 0]


@pytest.mark.parametrize("size", [80, 3 * MIB])
def test_what_a_member_is_owed_is_sent_when_a_reload_lists_it_again(job, size):
    job.connect(GUEST).remote(noise(size), "model", 0, HOST)
    job.kill(GUEST)
    job.wipe_broker()
    job.shared["parties"] = [GUEST]
    relist(job, guest := job.connect(GUEST), GUEST, HOST)
    with pytest.raises(TransferTimeoutError):
        guest.flush(5)
    host = job.connect(HOST)
    guest.destroy()
    assert (host.get("model", 0, GUEST)[0] == noise(size)).all()


def test_close_hands_over_what_waited_while_a_member_was_not_listed(job):
    job.connect(GUEST).remote("owed", "value", 0, HOST)
    job.kill(GUEST)
    job.wipe_broker()
    for parties in [GUEST], [GUEST, HOST]:
        job.shared["parties"] = parties
        job.connect(GUEST).close()
    assert job.connect(HOST).get("value", 0, GUEST) == ["owed"]
