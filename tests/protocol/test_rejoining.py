"""`supersede`, `latest`, `incoming`, and `gather` with a party that is known to be lost."""

import threading

import pytest

from federation import PeerAbortedError, PeerLostError, TransferTimeoutError, UnsafePayloadError
from federation.party import as_party
from tests.jobs import ARBITER, GUEST, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until


class NotAllowed:
    pass


@pytest.mark.parametrize("size", [KIB, 300 * KIB, 6 * MIB])
def test_a_party_that_comes_back_gets_the_current_model(job, size):
    job.shared["parties"] = [ARBITER, HOST, HOST2]
    arbiter, steady = job.connect(ARBITER, window="2MiB"), job.connect(HOST)
    for number in range(5):
        arbiter.remote(noise(size, number), "model", number, [HOST, HOST2], supersede=True)
        assert steady.latest("model", ARBITER)[0] == str(number)
    assert job.staged_bytes(ARBITER, "out") < 2 * size + KIB
    tag, model = (late := job.connect(HOST2)).latest("model", ARBITER)
    assert (tag, (model == noise(size, 4)).all()) == ("4", True)
    arbiter.flush()
    with pytest.raises(TransferTimeoutError):
        late.latest("model", ARBITER, timeout=0.3)


def test_a_get_for_a_superseded_value_says_why_and_other_names_are_left_alone(job):
    guest = job.connect(GUEST)
    with job.sending_together(GUEST):
        guest.remote("kept", "settings", 0, HOST)
        for number in range(2):
            guest.remote(number, "model", number, HOST, supersede=True)
        with pytest.raises(TypeError):
            guest.remote(threading.Lock(), "model", 2, HOST, supersede=True)
    host = job.connect(HOST)
    with pytest.raises(PeerAbortedError, match="superseded by tag '1'"):
        host.get("model", 0, GUEST)
    assert host.get("model", 1, GUEST) + host.get("settings", 0, GUEST) == [1, "kept"]
    guest.flush()


def test_the_newest_is_the_last_sent_whatever_came_last(job):
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(30 * MIB), "model", "b", HOST)
    guest.remote("small", "model", "a", HOST)
    guest.flush()
    assert host.latest("model", GUEST) == ("a", "small")
    waiting = in_background(host.latest, "model", GUEST)
    guest.remote("next", "model", "c", HOST)
    assert waiting.result(60) == ("c", "next")


def test_older_values_give_up_their_room(job):
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"keep_tags": 0})
    for number in range(3):
        guest.remote(noise(MIB, number), "model", number, HOST)
    guest.close()
    assert host.latest("model", GUEST)[0] == "2"
    host.close()
    assert job.staged_bytes(HOST, "in") == 0


def test_under_resume_the_last_one_comes_again(job):
    job.connect(GUEST).remote("weights", "model", 7, HOST)
    for _ in range(2):
        with job.connect(HOST, resume=True) as host:
            assert host.latest("model", GUEST) == ("7", "weights")
            with pytest.raises(TransferTimeoutError):
                host.latest("model", GUEST, timeout=0.2)


def test_latest_raises_as_get_does(job):
    guest, host = job.connect(GUEST), job.connect(HOST, timeouts={"peer": 2})
    guest.remote(NotAllowed(), "model", 0, HOST)
    with pytest.raises(UnsafePayloadError):
        host.latest("model", GUEST)
    guest.abort("no more")
    with pytest.raises(PeerAbortedError, match="no more"):
        host.latest("other", GUEST)


def test_a_party_serves_whatever_comes_until_all_have_closed(job, caplog):
    job.shared["parties"] = [ARBITER, HOST, HOST2]

    def serve(fed):
        for party, name, tag, value in fed.incoming():
            fed.remote((name, len(value)), "answer", tag, party)

    serving = in_background(serve, job.connect(ARBITER))
    for party in HOST, HOST2:
        with job.connect(party) as client:
            client.remote(NotAllowed(), "question", "bad", ARBITER)
            for tag, (name, value) in enumerate([("question", "why"), ("upload", noise(3 * MIB))]):
                client.remote(value, name, tag, ARBITER)
                assert client.get("answer", tag, ARBITER) == [(name, len(value))]
            assert not serving.done()
    serving.result(60)
    assert "going on without a value" in caplog.text


def test_incoming_takes_only_from_those_named_and_leaves_barriers_alone(job):
    job.shared["parties"] = [ARBITER, HOST, HOST2]
    arbiter, one, other = map(job.connect, [ARBITER, HOST, HOST2])
    with pytest.raises(TransferTimeoutError):
        one.barrier(0, ARBITER, timeout=0)
    for fed in other, one:
        fed.remote(1, "x", 0, ARBITER)
        fed.flush()
    arrivals = arbiter.incoming(HOST, timeout=0.3)
    assert next(arrivals) == (as_party(HOST), "x", "0", 1)
    with pytest.raises(TransferTimeoutError):
        next(arrivals)
    arbiter.barrier(0, HOST)
    assert arbiter.get("x", 0, HOST2) == [1]


def test_incoming_raises_once_nobody_is_left(job):
    with pytest.raises(PeerLostError, match="never joined"):
        list(job.connect(GUEST, timeouts={"join": 1}).incoming())


def test_gather_waits_for_a_lost_party_once_and_again_when_it_is_back(job):
    job.shared["parties"] = [ARBITER, HOST, HOST2]
    arbiter, steady = job.connect(ARBITER, timeouts={"join": 2}), job.connect(HOST)

    def answers(number, timeout=None):
        steady.remote(number, "update", number, ARBITER)
        return list(map(str, arbiter.gather("update", number, [HOST, HOST2], at_least=1, timeout=timeout)))

    assert answers(0) == [HOST]
    waited = arbiter.stats()[as_party(HOST2)].seconds_waited
    steady.remote(1, "update", 1, ARBITER)
    steady.flush()
    assert list(arbiter.gather("update", 1, [HOST, HOST2], at_least=1)) == [as_party(HOST)]
    assert arbiter.stats()[as_party(HOST2)].seconds_waited == waited

    (back := job.connect(HOST2)).remote(None, "hello", 0, ARBITER)
    arbiter.get("hello", 0, HOST2)
    gathering = in_background(answers, 2)
    steady.flush()
    back.remote(2, "update", 2, ARBITER)
    assert gathering.result(60) == [HOST, HOST2]


@pytest.mark.parametrize("size", [300 * KIB, 3 * MIB])
def test_nothing_piles_up_on_the_broker_for_a_lost_party(job, size):
    job.shared["parties"] = [ARBITER, HOST, HOST2]
    arbiter = job.connect(ARBITER, timeouts={"join": 1})
    job.connect(HOST)
    arbiter.remote(None, "hello", 0, HOST2)
    sleep(3)  # It is lost by then.
    for number in range(5):
        arbiter.remote(noise(size, number), "model", number, [HOST, HOST2], supersede=True)
    assert arbiter.stats()[as_party(HOST2)].bytes_sent < 20 * KIB
    assert job.connect(HOST2).latest("model", ARBITER)[0] == "4"


def test_a_send_that_fails_halfway_withdraws_nothing(job):
    guest = job.connect(GUEST)
    with job.sending_together(GUEST):
        guest.remote("good", "model", 0, HOST)
        with pytest.raises(TypeError):
            guest.remote([noise(9 * MIB).tobytes(), threading.Lock()], "model", 1, HOST, supersede=True)
    assert job.connect(HOST).latest("model", GUEST) == ("0", "good")


def test_a_resumed_sender_does_not_send_what_it_had_superseded(job):
    host = job.connect(HOST)
    for run in range(2):
        with job.connect(GUEST, resume=True) as guest, job.sending_together(GUEST):
            for number in range(3):
                guest.remote(number, "model", number, HOST, supersede=True)
        if not run:
            assert host.latest("model", GUEST) == ("2", 2)
    with pytest.raises(TransferTimeoutError):
        host.latest("model", GUEST, timeout=0.5)


def test_a_sender_that_lost_its_state_is_still_the_newer(job):
    host = job.connect(HOST)
    for run, tags in enumerate([range(5), [5]]):
        with job.connect(GUEST, state_dir=job.folder / f"run{run}") as guest:
            for tag in tags:
                guest.remote(tag, "model", tag, HOST)
            guest.flush()
        assert host.latest("model", GUEST)[1] == tag


def test_older_values_that_come_afterwards_are_given_up_even_by_the_next_process(job):
    guest, host = job.connect(GUEST), job.connect(HOST, staging={"keep_tags": 0})
    with job.sending_together(GUEST):
        for number, value in enumerate([noise(20 * MIB), noise(20 * MIB, 1), "newest"]):
            guest.remote(value, "model", number, HOST)
    assert host.latest("model", GUEST) == ("2", "newest")
    host.close()
    host = job.connect(HOST, staging={"keep_tags": 0})
    guest.flush()
    with pytest.raises(TransferTimeoutError):
        host.latest("model", GUEST, timeout=0.3)
    wait_until(lambda: job.staged_bytes(HOST, "in") == 0, "their room to be freed")


def test_an_older_send_that_is_made_later_does_not_supersede_a_newer_one(job):
    class Slow:
        def __reduce__(self):
            sleep(2)
            return set, ()

    guest = job.connect(GUEST)
    sending = in_background(guest.remote, Slow(), "model", 1, HOST, supersede=True)
    sleep(1)
    guest.remote(noise(3 * MIB), "model", 2, HOST, supersede=True)
    assert not sending.done()
    sending.result(60)
    host = job.connect(HOST)
    guest.flush()
    assert host.latest("model", GUEST)[0] == "2"
