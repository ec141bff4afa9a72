"""A party is killed, or run again."""

import os
import shutil
import signal

import pytest

from federation import CorruptDataError, DuplicateTransferError, PeerAbortedError, Table
from federation.wire.frames import Slice
from testbed.servers import wait_until
from tests.deployments import on
from tests.faults import ROWS, Tap, checksums, receive_rows, rows, send_rows, start_halfway
from tests.jobs import GUEST, HOST, MIB, in_background, noise


def test_a_restarted_receiver_is_not_sent_again_what_it_had_staged(job, monkeypatch):
    slices = []
    Tap(lambda message, kinds: slices.extend(k for k in kinds if k is Slice) or [message]).install(monkeypatch.setattr)
    first, guest = job.spawn(receive_rows, HOST), job.connect(GUEST)

    def kill_receiver():
        wait_until(lambda: job.staged_bytes(HOST, "in") > (ROWS // 2 - 3) * MIB, "half of the rows", 120)
        first.kill()

    guest.remote(Table.from_pairs(rows(halfway=kill_receiver)), "rows", 0, HOST)
    assert job.spawn(receive_rows, HOST).result() == checksums(rows())
    guest.flush(60)
    assert len(slices) == ROWS + 1


def fetch_and_die(fed, tags):
    for tag in tags:
        fed.get("model", tag, GUEST)
    os.kill(os.getpid(), signal.SIGKILL)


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
    Tap(lambda *_: []).install()


def send_and_die(fed):
    fed.remote(noise(3 * MIB), "model", 0, HOST)
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("is_receiver_up", [True, False])
def test_a_send_that_returned_is_delivered_by_the_next_process(job, caplog, is_receiver_up):
    caplog.set_level("INFO", "federation")
    job.spawn(send_and_die, GUEST, prepare=never_publish).process.join(120)
    host = job.connect(HOST) if is_receiver_up else None
    with job.connect(GUEST, resume=True) as guest:
        guest.remote("something else", "model", 0, HOST)
        assert "sent before" in caplog.text
        with pytest.raises(DuplicateTransferError, match="already sent"):
            guest.remote("a third", "model", 0, HOST)
    assert ((host or job.connect(HOST)).get("model", 0, GUEST)[0] == noise(3 * MIB)).all()


@on("local")
def test_a_rerun_under_an_old_session_name_is_refused_even_with_a_new_state_dir(job):
    host = job.connect(HOST)
    with job.connect(GUEST) as guest:
        guest.remote("first run", "model", 0, HOST)
    with job.connect(GUEST) as guest, pytest.raises(DuplicateTransferError, match="new session name"):
        guest.remote("second run", "model", 0, HOST)
    guest = job.connect(GUEST, state_dir=job.folder / "new")
    guest.remote("third run", "model", 0, HOST)
    with pytest.raises(DuplicateTransferError, match=f"peer refused.*{HOST}"):
        guest.flush(60)
    assert host.get("model", 0, GUEST) == ["first run"]


@on("local")
def test_a_receiver_that_lost_its_staging_is_an_error_on_both_sides_and_a_new_send_works(job):
    guest, first = job.connect(GUEST), job.connect(HOST, state_dir=job.folder / "doomed")

    def lose_staging():
        wait_until(lambda: job.staged_bytes(GUEST, "out") == 0, "receipts for the first rows")
        first.close()
        shutil.rmtree(job.folder / "doomed")

    guest.remote(Table.from_pairs(rows(halfway=lose_staging)), "rows", 0, HOST)
    host = job.connect(HOST)
    fetching = in_background(receive_rows, host)
    with pytest.raises(CorruptDataError, match="lost staged slices"):
        guest.flush(60)
    with pytest.raises(PeerAbortedError, match="lost staged slices"):
        fetching.result(60)
    send_rows(guest)
    assert receive_rows(host) == checksums(rows())
