"""One name and tag, and two values: from a sender that resumes, and from one that has begun again."""

import pytest

from federation import DuplicateTransferError, Table
from tests.audit.test_audit_log import entries_of
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep

SIZES = pytest.mark.parametrize("size", [8, 200 * KIB, 3 * MIB])
FETCHES = {
    "get": lambda fed: fed.get("model", 1, GUEST)[0],
    "gather": lambda fed: fed.gather("model", 1, GUEST, at_least=0).popitem()[1],
    "as_completed": lambda fed: next(fed.as_completed("model", 1, GUEST))[1],
    "latest": lambda fed: fed.latest("model", GUEST)[1],
    "incoming": lambda fed: next(fed.incoming(GUEST))[3],
}


def monday(size=8):
    return noise(size, 1).tobytes()


def tuesday(size=8):
    return noise(size, 2).tobytes()


def send_from_a_container(job, value, tag=1, **options):
    with job.connect(GUEST, **options) as guest:
        guest.remote(value, "model", tag, HOST)
    job.replace(GUEST)


@SIZES
@pytest.mark.parametrize("start", ["connect", "join"])
def test_a_resumed_send_of_another_value_raises_and_reaches_nobody(three, start, size):
    job, start = three, getattr(three, start)
    guest, host, host2 = (start(party, resume=True) for party in (GUEST, HOST, HOST2))
    guest.remote(monday(size), "model", 1, HOST)
    job.kill(GUEST)
    guest = start(GUEST, resume=True)
    with pytest.raises(DuplicateTransferError, match=f"differs.*first_wins=True.*to start over.*{HOST}"):
        guest.remote(tuesday(size), "model", 1, [HOST, HOST2])
    guest.remote(monday(size), "model", 1, [HOST, HOST2])
    assert host.get("model", 1, GUEST) == host2.get("model", 1, GUEST) == [monday(size)]
    assert [each.kind for each in entries_of(job, GUEST)].count("repeat") == 1


def test_a_resumed_send_of_another_table_raises(job):
    for rows, tag in ("abc", 1), ("abc", 2):
        with job.connect(GUEST, resume=True) as guest:
            guest.remote(Table.from_pairs(enumerate(rows)), "rows", tag, HOST)
    with job.connect(GUEST, resume=True) as guest:
        guest.remote(Table.from_pairs(enumerate("abc")), "rows", 1, HOST)
        with pytest.raises(DuplicateTransferError, match="differs"):
            guest.remote(Table.from_pairs(enumerate("abd")), "rows", 2, HOST)


def colliding(numbers, padding=0):
    """These share a slot, so the set's order is that in which they were added."""
    return {"ids": set(numbers), "padding": bytes(padding)}


@pytest.mark.parametrize("padding", [0, MIB])
@pytest.mark.parametrize("was_resuming", [True, False])
def test_a_value_that_is_equal_but_encodes_differently_is_no_difference(job, was_resuming, padding):
    assert list(colliding([0, 8])["ids"]) != list(colliding([8, 0])["ids"])
    with job.connect(GUEST, resume=was_resuming) as guest:
        guest.remote(colliding([0, 8], padding), "ids", 1, HOST)
    with job.connect(GUEST, resume=True) as guest:
        guest.remote(colliding([8, 0], padding), "ids", 1, HOST)
    assert job.connect(HOST).get("ids", 1, GUEST) == [colliding([0, 8], padding)]


@SIZES
@pytest.mark.parametrize("fetch", FETCHES)
@pytest.mark.parametrize("is_receiver_up", [True, False])
def test_the_new_value_takes_the_place_of_one_that_was_not_fetched(job, is_receiver_up, fetch, size):
    host = job.connect(HOST) if is_receiver_up else None
    send_from_a_container(job, monday(size))
    send_from_a_container(job, tuesday(size))
    job.line(HOST).download = 20 * MIB
    with host or job.connect(HOST) as host:
        assert FETCHES[fetch](host) == tuesday(size)
    assert job.staged_bytes(HOST, "in") == 0


@pytest.mark.parametrize("fetch", FETCHES)
@pytest.mark.parametrize("is_receiver_up", [True, False])
def test_a_sender_that_has_begun_again_is_given_time_to_get_to_the_value(job, is_receiver_up, fetch):
    host = job.connect(HOST) if is_receiver_up else None
    send_from_a_container(job, monday())
    guest, host = job.connect(GUEST), host or job.connect(HOST)
    fetching = in_background(FETCHES[fetch], host)
    sleep(30)
    guest.remote(tuesday(), "model", 1, HOST)
    assert fetching.result(1) == tuesday()
    guest.close()
    host.close()


def test_one_that_is_running_the_job_again_is_given_longer(job):
    host = job.connect(HOST, timeouts={"join": 600})
    with job.connect(GUEST) as guest:
        for tag in 1, 2:
            guest.remote(monday(), "model", tag, HOST)
    job.replace(GUEST)
    guest = job.connect(GUEST)
    fetching = in_background(lambda: [host.get("model", tag, GUEST)[0] for tag in (1, 2)])
    for tag in 1, 2:
        guest.remote(tuesday(), "model", tag, HOST)
        sleep(300)
    assert fetching.result() == [tuesday()] * 2


def test_a_gather_that_waits_for_another_party_takes_the_new_value(three):
    job, host = three, three.connect(HOST)
    gathering = in_background(host.gather, "model", 1, [GUEST, HOST2])
    for value in monday(), tuesday():
        send_from_a_container(job, value)
        sleep(5)
    job.connect(HOST2).remote(0, "model", 1, HOST)
    assert list(gathering.result(5).values()) == [tuesday(), 0]
    host.close()


@pytest.mark.parametrize("fetch", FETCHES)
@pytest.mark.parametrize(("sender", "seconds"), [("has left", 1), ("waits for us", 2), ("stays silent", 50)])
def test_an_earlier_value_that_is_not_replaced_is_not_lost(job, sender, seconds, fetch):
    host = job.connect(HOST)
    send_from_a_container(job, monday())
    (guest := job.connect(GUEST)).remote(0, "other", 1, HOST)
    if sender == "has left":
        guest.close()
    elif sender == "waits for us":
        in_background(guest.get, "answer", 1, HOST, timeout=30)
    assert in_background(FETCHES[fetch], host).result(seconds) == monday()


def test_a_timeout_gives_what_there_is(job):
    host = job.connect(HOST)
    for tag in range(4):
        send_from_a_container(job, tag, tag)
    assert host.get("model", 0, GUEST, timeout=0) == [0]
    assert next(host.as_completed("model", 1, GUEST, timeout=0))[1] == 1
    assert next(host.incoming(timeout=0))[3] == 2
    assert host.latest("model", GUEST, timeout=0) == ("3", 3)


@SIZES
@pytest.mark.parametrize("resume", [True, False])
@pytest.mark.parametrize("call", ["get", "latest", "flush", "close"])
def test_if_the_earlier_value_was_given_out_both_sides_get_an_error(job, call, resume, size):
    host = job.connect(HOST)
    send_from_a_container(job, monday(size), resume=resume)
    assert host.get("model", 1, GUEST) == [monday(size)]
    with pytest.raises(DuplicateTransferError, match=r"already has a value.*new session name"):
        send_from_a_container(job, tuesday(size), resume=resume)
    arguments = {"get": ("model", 2, GUEST), "latest": ("model", GUEST)}.get(call, ())
    with pytest.raises(DuplicateTransferError, match=f"began again with new state.*{GUEST}.*tag '1'"):
        getattr(host, call)(*arguments)
    host.close()


@pytest.mark.parametrize("padding", [0, 3 * MIB])
def test_a_resuming_sender_that_lost_its_state_may_send_an_equal_value_again(job, padding):
    with job.connect(HOST) as host:
        send_from_a_container(job, colliding([0, 8], padding), resume=True)
        host.get("model", 1, GUEST)
        send_from_a_container(job, colliding([8, 0], padding), resume=True, max_message_size="64KiB")
    assert job.staged_bytes(HOST, "in") == 0


@SIZES
def test_a_replay_of_the_earlier_value_does_not_take_the_place_of_the_new_one(job, size):
    job.tap.alter = lambda message: []
    send_from_a_container(job, monday(size))
    recorded, job.tap.alter = list(job.tap.sent), lambda message: [message.raw]
    with job.connect(HOST) as host:
        send_from_a_container(job, tuesday(size))
        for each in recorded:
            job.inject(each.receiver, each.raw, each.lane)
        sleep(5)
        assert host.get("model", 1, GUEST) == [tuesday(size)]
