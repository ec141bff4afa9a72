"""A disk fails for a while, and nothing is lost or acknowledged for it."""

import errno

import numpy as np
import pytest

from federation import FederationError, LimitError, TransferTimeoutError
from federation.wire.frames import Receipt
from tests.faults import Failing
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.protocol.pair import in_background, wait_until

SIZES = pytest.mark.parametrize("size", [KIB, 200 * KIB, 9 * MIB], ids=["small", "one message", "large"])


@SIZES
@pytest.mark.parametrize("part", ["/journal", "/audit/"])
def test_no_receipt_goes_out_for_what_was_not_stored(job, size, part):
    disk = Failing("write", part)
    guest, host = job.connect(GUEST), job.connect(HOST, disk=disk)
    disk.error = errno.EIO
    guest.remote(noise(size), "value", 0, HOST)
    wait_until(lambda: disk.failures > 5, "the commit to be tried again")
    with pytest.raises(TransferTimeoutError):
        guest.flush(0)
    assert part != "/journal" or Receipt not in job.tap.kinds
    host.abort("its disk is broken")
    assert np.array_equal(job.connect(HOST).get("value", 0, GUEST)[0], noise(size))


@SIZES
@pytest.mark.parametrize("party", [GUEST, HOST])
@pytest.mark.parametrize(("operation", "error"), [("write", errno.ENOSPC), ("sync", errno.EIO)])
def test_a_disk_that_fails_for_a_moment_costs_nothing(job, size, party, operation, error):
    job.shared["staging"], disk = {"fsync": True}, Failing(operation, "")
    guest, host = (job.connect(each, disk=disk if each == party else None) for each in (GUEST, HOST))
    disk.error = error
    sending = in_background(lambda: (guest.remote(noise(size), "value", 0, HOST), guest.flush()))
    wait_until(lambda: disk.failures > 3, "the write to be tried again")
    disk.error = None
    assert np.array_equal(host.get("value", 0, GUEST)[0], noise(size))
    sending.result(60)


def test_an_outbox_that_could_not_be_read_for_a_moment_is_not_blamed_later(job):
    disk = Failing("read", "/out/", errno.EIO)
    guest, host = job.connect(GUEST, disk=disk, timeouts={"peer": 4}), job.connect(HOST)
    guest.remote(noise(MIB), "value", 0, HOST)
    wait_until(lambda: disk.failures, "the read")
    disk.error = None
    assert np.array_equal(host.get("value", 0, GUEST)[0], noise(MIB))
    with pytest.raises(TransferTimeoutError):
        guest.get("answer", 0, HOST, timeout=3)


@pytest.mark.parametrize("has_left", [False, True])
@pytest.mark.parametrize("error", [errno.EMFILE, errno.ENOSPC])
def test_a_value_that_cannot_be_written_for_long_still_arrives(job, error, has_left):
    guest = job.connect(GUEST)
    guest.remote(sent := np.random.default_rng(0).bytes(3 * MIB), "value", 0, HOST)
    if has_left:
        guest.close()
    disk = Failing("write", "/in/", error)
    host = job.connect(HOST, disk=disk, timeouts={"peer": 4})
    with pytest.raises(LimitError, match="cannot write in state_dir"):
        host.get("value", 0, GUEST)
    disk.error = None
    assert host.get("value", 0, GUEST) == [sent]


def test_a_sender_that_has_left_loses_nothing_to_a_disk_that_is_full_for_long(job):
    with job.connect(GUEST) as guest:
        guest.remote(noise(3 * MIB), "value", 0, HOST)
    job.volumes[HOST].capacity = 9 * MIB
    host = job.connect(HOST, timeouts={"peer": 4})
    with pytest.raises(LimitError, match="the disk has no room"):
        host.get("value", 0, GUEST)
    job.volumes[HOST].capacity = 900 * MIB
    assert np.array_equal(host.get("value", 0, GUEST)[0], noise(3 * MIB))


def test_nothing_is_sent_while_the_log_cannot_be_written(job):
    guest = job.connect(GUEST, disk=(disk := Failing("write", "/audit/")), timeouts={"peer": 2})
    disk.error = errno.ENOSPC
    with pytest.raises(FederationError, match="cannot write the audit log.*No space"):
        guest.remote(1, "value", 0, HOST)
    disk.error = None
    guest.remote(2, "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == [2]
