"""A party is run again, with or without its state."""

import numpy as np
import pytest

from federation import CorruptDataError, DuplicateTransferError, PeerAbortedError, Table
from tests.audit.test_audit_log import entries_of
from tests.faults import checksums, receive_rows, rows, send_rows
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.protocol.pair import in_background, wait_until
from tests.taps import unaltered


def test_a_rerun_under_an_old_session_name_is_refused(job):
    host = job.connect(HOST)
    with job.connect(GUEST) as guest:
        guest.remote("first run", "model", 0, HOST)
    with job.connect(GUEST) as guest, pytest.raises(DuplicateTransferError, match="new session name"):
        guest.remote("second run", "model", 0, HOST)
    assert host.get("model", 0, GUEST) == ["first run"]


def test_a_receiver_that_lost_its_staging_is_an_error_on_both_sides_and_a_new_send_works(job):
    guest, first = job.connect(GUEST), job.connect(HOST)

    def lose_staging():
        wait_until(lambda: job.staged_bytes(GUEST, "out") == 0, "receipts for the first rows")
        first.close()
        job.volumes[HOST].files.clear()

    guest.remote(Table.from_pairs(rows(halfway=lose_staging)), "rows", 0, HOST)
    host = job.connect(HOST)
    fetching = in_background(receive_rows, host)
    with pytest.raises(CorruptDataError, match="lost staged slices"):
        guest.flush(60)
    with pytest.raises(PeerAbortedError, match="lost staged slices"):
        fetching.result(60)
    send_rows(guest)
    assert receive_rows(host) == checksums(rows())


@pytest.mark.parametrize("size", [8, 3 * MIB])
def test_with_first_wins_a_resumed_send_of_another_value_is_a_warning_and_a_record(job, caplog, size):
    host = job.connect(HOST)
    with job.connect(GUEST) as guest:
        for tag in "same", "other":
            guest.remote(noise(size), "value", tag, HOST)
    with job.connect(GUEST, resume=True, max_message_size="64KiB") as guest:
        guest.remote(noise(size), "value", "same", HOST)
        guest.remote(noise(size, 1), "value", "other", HOST, first_wins=True)
    assert [record.getMessage().count("'other'") for record in caplog.records if record.levelname == "WARNING"] == [1]
    [repeat] = [entry for entry in entries_of(job, GUEST) if entry.kind == "repeat"]
    assert (repeat.tag, "differs" in repeat.reason, len(repeat.digest)) == ("other", True, 64)
    assert np.array_equal(host.get("value", "other", GUEST)[0], noise(size))


@pytest.mark.parametrize("size", [30 * KIB, 500 * KIB, 3 * MIB])
def test_an_outbox_that_was_cut_for_larger_messages_is_delivered_within_the_new_limit(job, size):
    job.tap.alter = lambda message: []
    with job.connect(GUEST) as guest:
        guest.remote(noise(size), "value", 0, HOST)
    job.tap.alter, job.tap.sent = unaltered, []
    guest, host = job.connect(GUEST, max_message_size="16KiB"), job.connect(HOST)
    guest.remote(noise(size, 1), "value", 1, HOST)
    assert all(np.array_equal(host.get("value", tag, GUEST)[0], noise(size, tag)) for tag in (0, 1))
    assert max(job.tap.sizes) <= 16 * KIB


@pytest.mark.parametrize("is_receiver_up", [True, False])
def test_a_send_that_returned_is_delivered_by_the_next_process(job, caplog, is_receiver_up):
    caplog.set_level("INFO", "federation")
    job.tap.alter = lambda message: []
    job.connect(GUEST).remote(noise(3 * MIB), "model", 0, HOST)
    job.kill(GUEST)
    job.tap.alter = unaltered
    host = job.connect(HOST) if is_receiver_up else None
    with job.connect(GUEST, resume=True) as guest:
        guest.remote("something else", "model", 0, HOST, first_wins=True)
        assert "sent before" in caplog.text
        with pytest.raises(DuplicateTransferError, match="already sent"):
            guest.remote("a third", "model", 0, HOST)
    assert ((host or job.connect(HOST)).get("model", 0, GUEST)[0] == noise(3 * MIB)).all()
