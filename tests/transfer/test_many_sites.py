"""No site is held back by another, and none does work for those that it does not deal with."""

from collections import Counter

import numpy as np
import pytest

from federation import LimitError, PeerAbortedError
from federation.audit.verification import verify
from federation.runtime.packing import Packer
from federation.wire.frames import Slice
from testbed.proxy import Proxy
from testbed.servers import wait_until
from tests.audit.test_audit_log import entries_of, log_of
from tests.deployments import NETWORKED, SHARED, on
from tests.faults import Tap, paused, publisher_held_back
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, in_background, noise, peer_of

ROUNDS = 6


@pytest.fixture
def three(job):
    job.shared["parties"] = [GUEST, HOST, HOST2]
    return job


def take_models(fed, rounds):
    fed.remote(None, "ready", 0, GUEST)
    return [np.array_equal(fed.get("model", round_, GUEST)[0], noise(3 * MIB, round_)) for round_ in rounds]


def play_rounds(guest, host):
    for round_ in range(ROUNDS):
        guest.remote(noise(3 * MIB, round_), "model", round_, [HOST, HOST2])
        assert np.array_equal(host.get("model", round_, GUEST)[0], noise(3 * MIB, round_))


@on(*SHARED)
def test_a_receiver_that_has_stopped_holds_back_no_round_and_catches_up(three):
    guest, host = three.connect(GUEST, window="2MiB"), three.connect(HOST)
    stopped = three.spawn(take_models, HOST2, range(ROUNDS))
    guest.get("ready", 0, HOST2)
    with paused(stopped):
        play_rounds(guest, host)
        assert guest.stats()[guest.parties()[1]].bytes_sent < 2.1 * MIB
        assert three.staged_bytes(GUEST, "out") < (3 * ROUNDS + 0.1) * MIB
    assert stopped.result() == [True] * ROUNDS


@on("local")
def test_the_backlog_outlasts_its_sender(three, caplog):
    guest = three.connect(GUEST, window="2MiB", timeouts={"join": 1})
    play_rounds(guest, three.connect(HOST))
    guest.close()
    assert f"what {HOST2} is owed beyond its window stays in state_dir" in caplog.text
    three.connect(GUEST, window="2MiB")
    assert take_models(three.connect(HOST2), range(ROUNDS)) == [True] * ROUNDS


@on("local")
def test_closing_waits_for_a_late_receiver_whose_share_does_not_fit_the_window(three):
    guest = three.connect(GUEST, window="2MiB")
    play_rounds(guest, three.connect(HOST))
    closing = in_background(guest.close)
    wait_until(lambda: guest._endpoint.core.waits, "the wait for receipts")
    assert take_models(three.connect(HOST2), range(ROUNDS)) == [True] * ROUNDS
    closing.result(60)


@on("local")
def test_past_the_backlog_a_peer_forfeits_its_oldest_values_and_both_sides_are_told(three):
    guest = three.connect(GUEST, window="2MiB", staging={"backlog": "5MiB"})
    play_rounds(guest, three.connect(HOST))
    assert three.staged_bytes(GUEST, "out") <= 7 * MIB + 2 * MIB
    late = three.connect(HOST2)
    assert take_models(late, [ROUNDS - 2, ROUNDS - 1]) == [True, True]
    with pytest.raises(PeerAbortedError, match="staging.backlog.*forfeited"):
        late.get("model", 0, GUEST)
    with pytest.raises(LimitError, match=f"forfeited.*{HOST2}, name 'model', tag '0'"):
        guest.flush()
    for party in GUEST, HOST2:
        forfeited = {entry.tag for entry in entries_of(three, party) if entry.kind == "incomplete"}
        assert forfeited == set(map(str, range(ROUNDS - 2)))


@on(*NETWORKED)
@pytest.mark.parametrize("slow_end", [GUEST, HOST])
def test_a_shorter_value_overtakes_a_long_one_on_a_slow_line(job, slow_end):
    proxy = Proxy(job.deployment.url, 4 * MIB)
    try:
        guest, host = (
            job.connect(each, broker={"url": proxy.url} if each == slow_end else {}) for each in (GUEST, HOST)
        )
        guest.remote(noise(60 * MIB), "long", 0, HOST)
        guest.remote(noise(1100 * KIB), "short", 0, HOST)
        host.get("short", 0, GUEST)
        assert host.stats()[guest.party].bytes_received < 20 * MIB
    finally:
        job.end()
        proxy.close()


@on("rabbitmq")
def test_a_sender_on_a_thin_line_is_not_taken_for_lost_by_those_it_has_yet_to_serve(job):
    clients = [f"client:{number}" for number in range(12)]
    job.shared |= {"parties": [GUEST, *clients], "max_message_size": "64KiB"}
    proxy = Proxy(job.deployment.url, 200 * KIB)
    try:
        guest = job.connect(GUEST, broker={"url": proxy.url})
        # One message for each of them takes longer than they would wait.
        waits = [in_background(job.connect(each, timeouts={"peer": 3}).get, "model", 0, GUEST) for each in clients]
        wait_until(lambda: all(peer_of(guest, each).answered for each in clients), "the clients")
        guest.remote(noise(160 * KIB), "model", 0, clients)
        assert all(np.array_equal(wait.result(120)[0], noise(160 * KIB)) for wait in waits)
    finally:
        job.end()
        proxy.close()


@on("local")
def test_clients_speak_to_the_arbiter_alone(job, monkeypatch):
    clients, pairs, pack = [f"client:{number}" for number in range(12)], Counter(), Packer.pack
    job.shared["parties"] = [GUEST, *clients]

    def count(packer, publish):
        pairs[frozenset([packer._driver.core.context.me, str(publish.receiver)])] += 1
        return pack(packer, publish)

    monkeypatch.setattr(Packer, "pack", count)
    guest, feds = job.connect(GUEST), [job.connect(each) for each in clients]
    guest.remote(1, "model", 0, clients)
    for fed in feds:
        fed.remote(fed.get("model", 0, GUEST), "update", 0, GUEST)
        fed.close()
    assert guest.get("update", 0, clients) == [[1]] * len(clients)
    assert {pair for pair in pairs if len(pair) > 1} == {frozenset([GUEST, each]) for each in clients}


@on("local")
def test_small_values_share_messages_and_signatures_and_create_no_file(job, monkeypatch):
    guest, host, counts = job.connect(GUEST), job.connect(HOST), []
    guest.remote(None, "greeting", 0, HOST)
    guest.flush()
    wait_until(lambda: peer_of(guest, HOST).answered and peer_of(host, GUEST).answered, "the greetings")
    Tap(lambda message, kinds: counts.append(kinds.count(Slice)) or [message]).install(monkeypatch.setattr)
    with publisher_held_back(guest):
        for tag in range(100):
            guest.remote(tag, "value", tag, HOST)
        assert not list(job.folder.glob("state/staging/*/out/*"))
    guest.flush()
    assert not list(job.folder.glob("state/staging/*/in/*"))
    assert [host.get("value", tag, GUEST)[0] for tag in range(100)] == list(range(100))
    assert max(counts) == 100
    for party in GUEST, HOST:
        signed = [entry for entry in verify(log_of(job, party)).entries if entry.peer_signature]
        assert (len(signed), len({entry.peer_signature for entry in signed})) == (101, 2)


@on("local")
def test_what_a_dead_peer_has_forfeited_does_not_fill_its_backlog(three):
    guest, host = three.connect(GUEST, window="16KiB", staging={"backlog": "16KiB"}), three.connect(HOST)
    for tag in range(500):
        guest.remote(tag, "value", tag, [HOST, HOST2])
    assert [host.get("value", tag, GUEST)[0] for tag in range(500)] == list(range(500))
