"""No site is held back by another, and none does work for those that it does not deal with."""

import numpy as np
import pytest

from federation import LimitError, PeerAbortedError
from tests.audit.test_audit_log import entries_of
from tests.jobs import GUEST, HOST, HOST2, MIB, noise
from tests.protocol.pair import in_background, sleep

ROUNDS = 6


def take_models(fed, rounds):
    fed.remote(None, "ready", 0, GUEST)
    return [np.array_equal(fed.get("model", round_, GUEST)[0], noise(3 * MIB, round_)) for round_ in rounds]


def play_rounds(guest, host):
    for round_ in range(ROUNDS):
        guest.remote(noise(3 * MIB, round_), "model", round_, [HOST, HOST2])
        assert np.array_equal(host.get("model", round_, GUEST)[0], noise(3 * MIB, round_))


def test_a_receiver_that_has_stopped_holds_back_no_round_and_catches_up(three):
    guest, host = three.connect(GUEST, window="2MiB"), three.connect(HOST)
    stopped = in_background(take_models, three.connect(HOST2), range(ROUNDS))
    guest.get("ready", 0, HOST2)
    with three.not_reading(HOST2):
        play_rounds(guest, host)
        assert guest.stats()[guest.parties()[1]].bytes_sent < 2.1 * MIB
        assert three.staged_bytes(GUEST, "out") < (3 * ROUNDS + 0.1) * MIB
    assert stopped.result() == [True] * ROUNDS


def test_the_backlog_outlasts_its_sender(three, caplog):
    guest = three.connect(GUEST, window="2MiB", timeouts={"join": 1})
    play_rounds(guest, three.connect(HOST))
    guest.close()
    assert f"what {HOST2} is owed beyond its window stays in state_dir" in caplog.text
    three.connect(GUEST, window="2MiB")
    assert take_models(three.connect(HOST2), range(ROUNDS)) == [True] * ROUNDS


def test_closing_waits_for_a_late_receiver_whose_share_does_not_fit_the_window(three):
    guest = three.connect(GUEST, window="2MiB")
    play_rounds(guest, three.connect(HOST))
    closing = in_background(guest.close)
    sleep(10)
    assert not closing.done()
    assert take_models(three.connect(HOST2), range(ROUNDS)) == [True] * ROUNDS
    closing.result(60)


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


def test_clients_speak_to_the_arbiter_alone(job):
    clients = [f"client:{number}" for number in range(12)]
    job.shared["parties"] = [GUEST, *clients]
    guest, feds = job.connect(GUEST), [job.connect(each) for each in clients]
    guest.remote(1, "model", 0, clients)
    for fed in feds:
        fed.remote(fed.get("model", 0, GUEST), "update", 0, GUEST)
        fed.close()
    assert guest.get("update", 0, clients) == [[1]] * len(clients)
    pairs = {frozenset([str(message.opened.sender), message.receiver]) for message in job.tap.sent}
    assert {pair for pair in pairs if len(pair) > 1} == {frozenset([GUEST, each]) for each in clients}


def test_what_a_dead_peer_has_forfeited_does_not_fill_its_backlog(three):
    guest, host = three.connect(GUEST, window="16KiB", staging={"backlog": "16KiB"}), three.connect(HOST)
    for tag in range(500):
        guest.remote(tag, "value", tag, [HOST, HOST2])
    assert [host.get("value", tag, GUEST)[0] for tag in range(500)] == list(range(500))
