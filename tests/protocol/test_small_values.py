"""The short way of a small value, which must give up nothing."""

import errno
from collections import Counter

import pytest

from federation import BrokerError, DuplicateTransferError, LimitError, TransferTimeoutError, UnsafePayloadError
from federation.audit.verification import verify
from federation.protocol.receive import space
from federation.wire.frames import Signature, Slice, Small
from tests.faults import Failing, FaultyDisk
from tests.jobs import GUEST, HOST, HOST2, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep
from tests.taps import dropping


class NotAllowed:
    pass


def greeted(job, **settings):
    guest, host = job.connect(GUEST), job.connect(HOST, **settings)
    guest.remote(None, "hello", 0, HOST)
    host.get("hello", 0, GUEST)
    guest.flush()
    sleep(2)
    return guest, host


def awaited(host, name="value", **options):
    get = in_background(host.get, name, 0, GUEST, **options)
    sleep(0.01)
    return get


def test_an_awaited_value_is_one_frame_and_one_commit_and_is_not_read_back(job):
    operations = Counter()
    guest, host = greeted(job, disk=FaultyDisk(lambda operation, path: operations.update([(operation, path[-7:])])))
    get, sent = awaited(host), len(job.tap.sent)
    operations.clear()
    guest.remote({"loss": 0.5}, "value", 0, HOST)
    assert get.result() == [{"loss": 0.5}]
    assert job.tap.sent[sent].kinds == [Small, Signature]
    assert (operations["write", "journal"], operations["read", "journal"]) == (1, 0)


@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_fetch_is_on_disk_when_get_returns(job, is_awaited):
    guest, host = greeted(job)

    def get_and_die():
        host.get("value", 0, GUEST)
        job.kill(HOST)

    if not is_awaited:
        guest.remote(1, "value", 0, HOST)
        guest.flush()
    get = in_background(get_and_die)
    sleep(0.01)
    if is_awaited:
        guest.remote(1, "value", 0, HOST)
    get.result()
    with pytest.raises(DuplicateTransferError, match="earlier process already fetched"):
        job.connect(HOST).get("value", 0, GUEST)


def test_a_get_that_cannot_decode_its_value_takes_nothing_even_if_it_is_killed_at_once(job):
    guest, host = greeted(job)

    def get_and_die():
        with pytest.raises(UnsafePayloadError):
            host.get("value", 0, GUEST)
        job.kill(HOST)

    get = in_background(get_and_die)
    sleep(0.01)
    guest.remote(NotAllowed(), "value", 0, HOST)
    get.result()
    host = job.connect(HOST, serialization={"allow": [f"{__name__}.NotAllowed"]})
    assert isinstance(host.get("value", 0, GUEST)[0], NotAllowed)


def test_a_value_that_comes_as_its_get_times_out_stays_unfetched(job):
    guest, host = greeted(job, disk=(disk := Failing("write", "journal")))
    get, disk.error = awaited(host, timeout=0.5), errno.EIO
    guest.remote(1, "value", 0, HOST)
    with pytest.raises(TransferTimeoutError):
        get.result()
    disk.error = None
    guest.flush()
    job.kill(HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == [1]


@pytest.mark.parametrize("staging", [{}, {"keep_tags": 0}, {"keep_for": 0}])
def test_a_receiver_that_is_killed_just_as_an_awaited_value_is_stored_finds_it_again(job, staging):
    is_armed = False

    def kill_once_written(operation, path):
        if is_armed and operation == "written" and path.endswith("journal"):
            job.kill(HOST)

    guest, host = greeted(job, disk=FaultyDisk(kill_once_written), staging=staging, resume=True)
    job.start_in(HOST, lambda: host.get("value", 0, GUEST))
    sleep(0.01)
    is_armed = True
    guest.remote(1, "value", 0, HOST)
    sleep(5)
    assert job.connect(HOST, staging=staging, resume=True).get("value", 0, GUEST) == [1]


def test_values_for_an_offline_peer_share_signatures(job):
    guest = job.connect(GUEST)
    for tag in range(2000):
        guest.remote(tag, "value", tag, HOST)
    guest.close()
    assert job.tap.kinds.count(Signature) < 20
    host = job.connect(HOST)
    assert [host.get("value", tag, GUEST)[0] for tag in range(2000)] == list(range(2000))
    assert sum(entry.kind == "receive" for entry in verify(job.log_of(HOST)).entries) == 2000


def test_a_peer_whose_small_values_wait_for_their_batch_holds_up_no_other(three):
    guest, _, other = (three.connect(party) for party in (GUEST, HOST, HOST2))
    guest.remote(None, "hello", 0, [HOST, HOST2])
    guest.flush()
    for tag in range(3):
        guest.remote(tag, "small", tag, HOST)
    sent = len(three.tap.sent)
    guest.remote(noise(2 * MIB), "large", 0, HOST2)
    guest.remote(1, "small", 0, HOST2)
    sleep(0.001)
    assert {(message.receiver, kind) for message in three.tap.sent[sent:] for kind in message.kinds} >= {
        (HOST2, Slice),
        (HOST2, Small),
    }
    assert not [message for message in three.tap.sent[sent:] if message.receiver == HOST and message.values]
    assert other.get("small", 0, GUEST) == [1]


def test_the_number_of_unfetched_values_is_bounded_and_none_is_lost(job, monkeypatch):
    monkeypatch.setattr(space, "LEAST_UNFETCHED", 10)
    guest, host = greeted(job, staging={"limit": 20 * 128 * KIB})
    for tag in range(50):
        guest.remote(tag, "value", tag, HOST)
    with pytest.raises(LimitError, match="full of 20 values that were not fetched"):
        host.get("value", 49, GUEST)
    assert host.get("value", 0, GUEST) == [0]
    sleep(20)
    assert host.stats()[guest.party].slices_received == 1 + 20 + 1
    assert [host.get("value", tag, GUEST)[0] for tag in range(1, 50)] == list(range(1, 50))
    guest.flush()


def test_an_awaited_value_that_may_take_long_to_decode_is_not_yet_recorded_as_fetched(job):
    states = []

    def note_state(operation, path):
        if operation == "written" and path.endswith("journal"):
            states.extend(row.state.name for row in job.rows(HOST) if getattr(row, "name", None) == "value")

    guest, host = job.connect(GUEST), job.connect(HOST, disk=(disk := FaultyDisk(lambda *_: None)))
    get, disk.before = awaited(host), note_state
    guest.remote(noise(KIB), "value", 0, HOST)
    get.result()
    assert (states[0], states[-1]) == ("READY", "FETCHED")


def test_a_commit_that_fails_once_does_not_leave_the_receiver_deaf(job):
    guest, host = greeted(job, disk=(disk := Failing("write", "journal")))
    disk.error = errno.EIO
    guest.remote(1, "value", 0, HOST)
    sleep(0.1)
    disk.error = None
    sleep(1)
    job.tap.alter = dropping(lambda message: True)
    with pytest.raises(BrokerError):
        host.get("never", 0, GUEST)
