"""Space comes back: in the broker, on the sender's disk and in the receiver's staging."""

import sys

import pytest

from federation import LimitError, PolicyError
from federation.wire.frames import Lane
from tests.jobs import ARBITER, GUEST, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until


def queued(job, party):
    return sum(len(message) for lane in Lane for message in job.queue(party, lane))


@pytest.mark.parametrize("window", [4 * MIB, 256 * MIB])
def test_superseded_models_do_not_pile_up_for_a_slow_site(job, window):
    job.shared |= {"parties": [ARBITER, HOST, HOST2], "max_message_size": 256 * KIB}
    arbiter, fast, slow = job.connect(ARBITER, window=window), job.connect(HOST), job.connect(HOST2)
    job.line(HOST2).download, most = 500_000, 0
    for number in range(30):
        arbiter.remote(noise(2 * MIB, number), "model", number, [HOST, HOST2], supersede=True)
        fast.latest("model", ARBITER)
        most = max(most, queued(job, HOST2))
    assert most <= 4 * MIB
    assert (slow.get("model", 29, ARBITER, timeout=12)[0] == noise(2 * MIB, 29)).all()


@pytest.mark.parametrize("size", [KIB, 200 * KIB, 3 * MIB // 2])
def test_superseded_values_do_not_pile_up_for_a_site_that_is_away(job, size):
    guest, window = job.connect(GUEST, window=max(4 * size, 16 * KIB)), max(4 * size, 16 * KIB)
    for number in range(40):
        guest.remote(noise(size, number), "model", number, HOST, supersede=True)
        sleep(0.1)
    assert queued(job, HOST) <= 1.5 * window
    guest.close()
    assert job.connect(HOST).latest("model", GUEST)[0] == "39"


def test_a_model_that_egress_refuses_supersedes_nothing(job):
    rules = [{"to": ["host"], "names": ["model"], "max_size": 6 * MIB}]
    guest, host = job.connect(GUEST, egress=rules, window=2 * MIB), job.connect(HOST)
    guest.remote("first", "model", 1, HOST, supersede=True)
    guest.flush()
    with job.not_reading(HOST):
        guest.remote(noise(5 * MIB), "model", 2, HOST, supersede=True)
        with pytest.raises(PolicyError):
            guest.remote([noise(4 * MIB), noise(4 * MIB)], "model", 3, HOST, supersede=True)
    assert host.get("model", 2, GUEST)[0].nbytes == 5 * MIB


@pytest.mark.parametrize("size", [7 * MIB, 60 * KIB])
@pytest.mark.parametrize("is_shared", [False, True], ids=["a disk each", "one disk"])
def test_fetched_values_make_way_on_a_small_disk(job, size, is_shared):
    job.volumes[GUEST].capacity = job.volumes[HOST].capacity = 64_000_000 if size > MIB else 24_000_000
    if is_shared:
        job.volumes[HOST] = job.volumes[GUEST]
    guest, host, value = job.connect(GUEST), job.connect(HOST), noise(size)
    for number in range(15 if size > MIB else 400):
        for sender, receiver in (guest, host), (host, guest):
            sender.remote(value, f"value {number}", 0, receiver.party)
            assert receiver.get(f"value {number}", 0, sender.party)[0].nbytes == size


def test_a_fetched_value_makes_way_for_one_of_our_own(job):
    job.volumes[HOST].capacity = 40 * MIB
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(24 * MIB), "model", 0, HOST)
    host.get("model", 0, GUEST)
    guest.close()
    host.remote(noise(24 * MIB, 1), "update", 0, GUEST)
    assert job.staged_bytes(HOST, "in") == 0


def kill_halfway(job, size):
    job.line(HOST).upload = 2 * MIB
    job.connect(HOST).remote(noise(size), "update", 0, GUEST)
    wait_until(lambda: job.staged_bytes(GUEST, "in") > 3 * MIB, "some of it")
    job.kill(HOST)
    job.line(HOST).upload = 1 << 30


@pytest.mark.parametrize(("size", "survives"), [(8 * MIB, True), (13 * MIB, False)])
def test_a_killed_clients_upload_gives_up_as_much_room_as_is_needed(three, size, survives):
    guest = three.connect(GUEST, staging={"limit": 14 * MIB})
    kill_halfway(three, 12 * MIB)
    three.connect(HOST2).remote(noise(size, 2), "update", 0, GUEST)
    assert guest.get("update", 0, HOST2)[0].nbytes == size
    host = three.connect(HOST)
    if not survives:
        with pytest.raises(LimitError, match="stopped halfway"):
            host.flush()
        host.remote(noise(12 * MIB), "update", 0, GUEST)
    assert (guest.get("update", 0, HOST)[0] == noise(12 * MIB)).all()


@pytest.mark.parametrize("is_running", [True, False])
def test_a_killed_clients_upload_goes_when_it_is_removed(three, is_running):
    guest = three.connect(GUEST)
    kill_halfway(three, 12 * MIB)
    three.shared["parties"] = [GUEST, HOST2]
    if is_running:
        guest.reload()
    else:
        guest.close()
        three.connect(GUEST)
    wait_until(lambda: not three.files(GUEST, "in"), "its file to go", 1)


def test_a_stragglers_value_does_not_expire(three):
    guest, host = three.connect(GUEST, staging={"keep_for": 1}), three.connect(HOST)
    assert guest.gather("update", 0, HOST, at_least=0, timeout=0) == {}
    host.remote("late", "update", 0, GUEST)
    sleep(60)
    assert guest.get("update", 0, HOST) == ["late"]


def test_destroy_reports_all_the_forfeits_at_once(three):
    guest, host = three.connect(GUEST, window=16 * KIB, staging={"backlog": 8 * KIB}), three.connect(HOST)
    for tag in range(200):
        guest.remote(noise(KIB, tag), "value", tag, [HOST, HOST2])
        host.get("value", tag, GUEST)
    three.connect(HOST2)
    with pytest.raises(LimitError, match=r"forfeited the value; 1\d\d more sends failed"):
        guest.destroy()
    guest.destroy()


def calls_in(function):
    """Of Python functions, on all tasks."""
    calls = []
    sys.setprofile(lambda frame, event, _: calls.append(None))
    try:
        function()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("call", ["latest", "incoming"])
def test_choosing_a_value_costs_the_same_however_many_others_are_unfetched(three, call):
    guest, host, other = map(three.connect, (GUEST, HOST, HOST2))
    noisy, costs = host if call == "latest" else other, []
    for round_, count in enumerate([0, 0, 2000]):
        for tag in range(count):
            noisy.remote(tag, "unrelated", tag, GUEST)
        host.remote("wanted", "model", round_, GUEST)
        for flushing in [in_background(each.flush) for each in (host, other)]:
            flushing.result()
        choose = {"latest": lambda: guest.latest("model", HOST), "incoming": lambda: next(guest.incoming(HOST))}[call]
        costs.append(calls_in(choose))
    assert costs[2] < 1.5 * costs[1]


def test_a_value_that_is_stuck_in_the_broker_is_not_taken_for_one_that_has_stopped(three):
    for party in HOST, HOST2:
        three.line(party).upload = 2 * MIB
    senders = [three.connect(party) for party in (HOST, HOST2)]
    for sender in senders:
        sender.remote(noise(6 * MIB), "update", 0, GUEST)
    for closing in [in_background(sender.close) for sender in senders]:
        closing.result()
    guest = three.connect(GUEST, staging={"limit": 7 * MIB}, timeouts={"peer": 2})
    with pytest.raises(LimitError, match="staging is full"):
        guest.get("update", 0, [HOST, HOST2])
    sleep(60)
    guest.close()
    assert len(three.connect(GUEST).get("update", 0, [HOST, HOST2])) == 2


def test_a_standing_model_makes_way_for_an_update(job):
    job.volumes[GUEST].capacity = 40 * MIB
    guest, host = job.connect(GUEST), job.connect(HOST)
    guest.remote(noise(7 * MIB), "model", 1, HOST, supersede=True)
    guest.flush()
    in_background(host.remote, noise(28 * MIB, 1), "update", 1, GUEST)
    assert guest.get("update", 1, HOST)[0].nbytes == 28 * MIB


def test_what_a_killed_sender_left_in_the_broker_does_not_block_the_others_for_good(three):
    guest, host = three.connect(GUEST, staging={"limit": 14 * MIB}, timeouts={"peer": 4}), three.connect(HOST)
    three.line(HOST).upload = 2 * MIB
    host.remote(noise(12 * MIB), "update", 0, GUEST)
    wait_until(lambda: three.staged_bytes(GUEST, "in"), "some of it")
    with three.not_reading(GUEST):
        three.connect(HOST2).remote(noise(12 * MIB, 2), "update", 0, GUEST)
        sleep(0.1)
        three.kill(HOST2)
    host.flush(60)
    assert (guest.get("update", 0, HOST)[0] == noise(12 * MIB)).all()
    three.connect(HOST2)
    assert (guest.get("update", 0, HOST2)[0] == noise(12 * MIB, 2)).all()
