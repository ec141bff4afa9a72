"""A peer is absent, gone or has given up, and every wait ends with the right word."""

import pytest

from federation import DuplicateTransferError, PeerAbortedError, PeerLostError, Table, TransferTimeoutError
from federation.party import as_party
from federation.wire.frames import Ping, encode_frame
from tests.audit.test_audit_log import entries_of
from tests.faults import checksums, receive_rows, rows, send_rows
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.protocol.pair import sleep, wait_until
from tests.taps import dropping, unaltered


def test_a_restarted_party_ignores_the_abort_meant_for_its_last_run(job):
    guest = job.connect(GUEST)
    job.connect(HOST).remote(None, "ready", 0, GUEST)
    guest.get("ready", 0, HOST)
    guest.remote(None, "seen", 0, HOST)
    guest.flush(60)
    job.kill(HOST)
    guest.abort("the host is gone")
    with pytest.raises(TransferTimeoutError):
        job.connect(HOST).get("model", 0, GUEST, timeout=1.5)


@pytest.mark.parametrize(
    ("fate", "complaint"),
    [
        ("absent", "never joined .timeouts.join"),
        ("killed", "went silent .timeouts.peer"),
        ("closed", "closed its conn"),
    ],
)
def test_a_lost_peer_is_named_with_the_cause_and_both_calls_can_be_retried(job, fate, complaint):
    guest = job.connect(GUEST, window="1MiB", timeouts={"join": 1.5 if fate == "absent" else 90, "peer": 1.5})
    if fate == "killed":
        job.connect(HOST).remote(None, "ready", 0, GUEST)
        wait_until(lambda: job.staged_bytes(GUEST, "in"), "the host to join")
        job.kill(HOST)
    elif fate == "closed":
        job.connect(HOST).close()
    for call in [lambda: guest.get("answer", 0, HOST), lambda: guest.remote(noise(3 * MIB), "question", 0, HOST)]:
        with pytest.raises(PeerLostError, match=f"{complaint}.*peer {HOST}"):
            call()
    host = job.connect(HOST)
    host.remote(42, "answer", 0, GUEST)
    host.flush(60)
    guest.remote(noise(3 * MIB), "question", 0, HOST)
    assert guest.get("answer", 0, HOST) == [42]
    assert (host.get("question", 0, GUEST)[0] == noise(3 * MIB)).all()


def test_one_lost_receiver_does_not_cost_the_others_their_value(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    guest, host = (
        job.connect(GUEST, window="1MiB", staging={"backlog": "1MiB"}, timeouts={"join": 1.5}),
        job.connect(HOST),
    )
    with pytest.raises(PeerLostError, match=HOST2):
        guest.remote(noise(3 * MIB), "model", 0, [HOST, HOST2])
    assert (host.get("model", 0, GUEST)[0] == noise(3 * MIB)).all()
    late = job.connect(HOST2)
    guest.remote(noise(3 * MIB), "model", 0, [HOST, HOST2])
    assert (late.get("model", 0, GUEST)[0] == noise(3 * MIB)).all()
    with pytest.raises(DuplicateTransferError):
        guest.remote("a third time", "model", 0, HOST)


@pytest.mark.parametrize(
    "make_rows", [lambda fail: rows(halfway=fail), lambda fail: ((n, n or fail()) for n in (1, 0))]
)
def test_a_source_that_raises_is_an_error_at_the_receiver_until_a_new_send(job, make_rows):
    guest, host = job.connect(GUEST), job.connect(HOST)
    with pytest.raises(KeyError):
        guest.remote(Table.from_pairs(make_rows(lambda: {}["patient 1234"])), "rows", 0, HOST)
    with pytest.raises(PeerAbortedError, match=r"its source raised KeyError \["):
        host.get("rows", 0, GUEST)
    send_rows(guest)
    assert receive_rows(host) == checksums(rows())


def test_a_peer_that_nobody_waits_for_is_not_pinged_while_it_is_away(job):
    guest = job.connect(GUEST, timeouts={"peer": 0.5})
    guest.remote(1, "value", 0, HOST)
    sleep(60)
    assert job.tap.kinds.count(Ping) == 1


def test_both_logs_show_what_moved_of_a_table_whose_source_raised(job):
    def fail():
        wait_until(lambda: job.staged_bytes(HOST, "in") > 9 * MIB, "the first rows")
        raise KeyError

    guest, host = job.connect(GUEST), job.connect(HOST)
    with pytest.raises(KeyError):
        guest.remote(Table.from_pairs(rows(halfway=fail)), "rows", 0, HOST)
    with pytest.raises(PeerAbortedError):
        host.get("rows", 0, GUEST)
    [left], [arrived] = (
        [entry for entry in entries_of(job, party) if entry.kind == "incomplete"] for party in (GUEST, HOST)
    )
    assert (left.name, left.sender, left.attempt) == ("rows", GUEST, arrived.attempt)
    assert 9 * MIB < arrived.size <= left.size <= 12 * MIB
    assert left.reason == arrived.reason == "its source raised KeyError"


def test_two_parties_that_each_take_a_late_ping_for_a_restart_find_each_other_again(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    job.wait_until_answered(guest, host)
    for sender, receiver in (GUEST, HOST), (HOST, GUEST):
        wrap = job.tap.envelopes_of(sender, earlier := b"an earlier start").wrap
        job.inject(receiver, wrap(as_party(receiver), [encode_frame(Ping(earlier, 1))]))
    sleep(1)
    job.tap.alter = dropping(lambda message: message.values)
    guest.remote("lost at first", "value", 0, HOST)
    sleep(1)
    job.tap.alter = unaltered
    assert host.get("value", 0, GUEST, timeout=80) == ["lost at first"]
