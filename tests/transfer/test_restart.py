"""A party is killed, or run again."""

import os
import signal

import pytest

from federation import DuplicateTransferError, Table, TransferTimeoutError
from federation.wire.frames import Slice
from tests.deployments import SHARED, on
from tests.faults import ROWS, checksums, receive_rows, rows, send_rows, start_halfway
from tests.jobs import ARBITER, GUEST, HOST, HOST2, KIB, MIB, noise
from tests.taps import Tap
from tests.testbed.servers import wait_until


def test_a_restarted_receiver_is_not_sent_again_what_it_had_staged(job, monkeypatch):
    tap = Tap(job).install(monkeypatch.setattr)
    first, guest = job.spawn(receive_rows, HOST), job.connect(GUEST)

    def kill_receiver():
        wait_until(lambda: job.staged_bytes(HOST, "in") > (ROWS // 2 - 3) * MIB, "half of the rows", 120)
        first.kill()

    guest.remote(Table.from_pairs(rows(halfway=kill_receiver)), "rows", 0, HOST)
    assert job.spawn(receive_rows, HOST).result() == checksums(rows())
    guest.flush(60)
    assert tap.kinds.count(Slice) == ROWS + 1


def fetch_and_die(fed, tags):
    for tag in tags:
        fed.get("model", tag, GUEST)
    os.kill(os.getpid(), signal.SIGKILL)


@on("local")
def test_a_receiver_killed_after_get_can_fetch_again_only_with_resume(job):
    guest = job.connect(GUEST)
    for tag in range(3):
        guest.remote(noise(2 * MIB, tag), "model", tag, HOST)
    job.spawn(fetch_and_die, HOST, range(3)).process.join(120)
    with job.connect(HOST) as rerun, pytest.raises(DuplicateTransferError, match="new session name.*resume=True"):
        rerun.get("model", 2, GUEST)
    resumed = job.connect(HOST, resume=True)
    assert all((resumed.get("model", tag, GUEST)[0] == noise(2 * MIB, tag)).all() for tag in (1, 2))
    with pytest.raises(DuplicateTransferError, match="no longer staged.*keep_tags"):
        resumed.get("model", 0, GUEST)
    with pytest.raises(DuplicateTransferError, match="already fetched"):
        resumed.get("model", 2, GUEST)


def test_a_restarted_sender_replaces_its_incomplete_value(job):
    sender, receiver, _ = start_halfway(job)
    sender.kill()
    job.spawn(send_rows, GUEST, None, 1).result()
    assert receiver.result() == checksums(rows(seed=1))
    assert job.staged_bytes(HOST, "in") < (ROWS + 1) * MIB
    assert job.staged_bytes(GUEST, "out") == 0


def never_publish():
    Tap(None, lambda message: []).install()


def send_and_die(fed):
    fed.remote(noise(3 * MIB), "model", 0, HOST)
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_send_that_returned_is_delivered_by_the_next_process(job, caplog):
    caplog.set_level("INFO", "federation")
    job.spawn(send_and_die, GUEST, prepare=never_publish).process.join(120)
    with job.connect(GUEST, resume=True) as guest:
        guest.remote("something else", "model", 0, HOST, first_wins=True)
        assert "sent before" in caplog.text
        with pytest.raises(DuplicateTransferError, match="already sent"):
            guest.remote("a third", "model", 0, HOST)
    assert (job.connect(HOST).get("model", 0, GUEST)[0] == noise(3 * MIB)).all()


@on(*SHARED)
@pytest.mark.parametrize("size", [KIB, 6 * MIB])
def test_a_party_that_comes_back_gets_the_current_model(job, size):
    """`latest` counts on the broker to hand over what it held before anything newer."""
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
