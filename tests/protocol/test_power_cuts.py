"""A machine loses power, and with it whatever was not synced."""

import errno

import pytest

from federation import CorruptDataError, FederationError, TransferTimeoutError
from federation.audit.reconciliation import reconcile
from federation.audit.verification import verify
from federation.config import load_config
from federation.staging.area import HeldArea
from tests.faults import Failing, FaultyDisk
from tests.jobs import GUEST, HOST, KIB, MIB, noise
from tests.protocol.pair import in_background, sleep, wait_until

SIZES = [80, 20 * KIB, 300 * KIB, 3 * MIB]
seeds = pytest.mark.parametrize("seed", range(8))


def send_all(guest):
    for tag, size in enumerate(SIZES):
        guest.remote(noise(size, tag), "value", tag, HOST)


def assert_has_all(host):
    for tag, size in enumerate(SIZES):
        assert (host.get("value", tag, GUEST)[0] == noise(size, tag)).all()


def assert_logs_agree(job):
    assert reconcile([verify(job.log_of(party)) for party in (GUEST, HOST)]) == []


class SlowSyncs(FaultyDisk):
    """Each sync takes some `seconds`. While it `is_stuck`, none ends."""

    def __init__(self, job):
        super().__init__(self._wait)
        self._job, self.is_stuck, self.syncs, self.seconds = job, False, 0, 0

    def _wait(self, operation, path):
        self.syncs += operation == "sync"
        if operation == "sync" and self.seconds:
            self._job.pause(self.seconds)
        while operation == "sync" and self.is_stuck:
            self._job.pause(0.05)


@seeds
def test_what_was_acknowledged_outlasts_a_cut_at_the_receiver(job, seed):
    guest, _ = job.connect(GUEST), job.connect(HOST)
    send_all(guest)
    guest.flush()
    job.cut_power(HOST, seed)
    guest.close()
    assert_has_all(job.connect(HOST))
    assert_logs_agree(job)


@seeds
def test_get_goes_ahead_of_the_sync_and_the_receipt_does_not(job, seed):
    job.shared["resume"] = True
    guest, host = job.connect(GUEST), job.connect(HOST, disk=(disk := SlowSyncs(job)))
    job.wait_until_answered(guest, host)
    disk.is_stuck = True
    for tag, size in enumerate(sizes := [80, 20 * KIB, 300 * KIB, 2 * MIB]):
        guest.remote(noise(size, tag), "value", tag, HOST)
        host.get("value", tag, GUEST)
    with pytest.raises(TransferTimeoutError):
        guest.flush(5)
    job.cut_power(HOST, seed)
    disk.is_stuck, host = False, job.connect(HOST, staging={"keep_tags": 4})
    guest.flush()
    for tag in 2, 3:
        assert (host.get("value", tag, GUEST)[0] == noise(sizes[tag], tag)).all()
    assert_logs_agree(job)


@seeds
def test_what_a_sender_left_with_the_broker_outlasts_a_cut_at_the_receiver(job, seed):
    with job.connect(GUEST) as guest:
        send_all(guest)
    job.connect(HOST)
    wait_until(lambda: not any(job.queue(HOST, lane) for lane in (0, 1)), "the broker to forget it all")
    job.cut_power(HOST, seed)
    assert_has_all(job.connect(HOST))


@seeds
@pytest.mark.parametrize("ending", ["close", "abort", "wait"])
def test_the_outbox_outlasts_a_cut_after_closing_or_a_short_while(job, seed, ending):
    send_all(guest := job.connect(GUEST))
    {"close": guest.close, "abort": lambda: guest.abort("stopped"), "wait": lambda: sleep(1.1)}[ending]()
    job.cut_power(GUEST, seed)
    job.wipe_broker()
    job.connect(GUEST)
    assert_has_all(job.connect(HOST))


@seeds
@pytest.mark.parametrize("have_arrived", [False, True])
def test_a_resumed_sender_repeats_what_a_cut_took_from_it(job, seed, have_arrived):
    job.shared["resume"] = True
    guest = job.connect(GUEST, disk=(disk := SlowSyncs(job)))
    host, disk.is_stuck = have_arrived and job.connect(HOST), True
    send_all(guest)
    sleep(0.5)
    job.cut_power(GUEST, seed)
    job.wipe_broker()
    disk.is_stuck, host = False, host or job.connect(HOST)
    send_all(guest := job.connect(GUEST))
    assert_has_all(host)
    guest.close()


@seeds
def test_a_folder_opens_after_a_cut_at_any_step_of_destroy(job, seed):
    def cut_at_a_removal(operation, path):
        if operation == "remove" and is_destroying and next(removals) == seed:
            job.cut_power(HOST, seed)

    is_destroying, removals = False, iter(range(1000))
    guest, host = job.connect(GUEST), job.connect(HOST, disk=FaultyDisk(cut_at_a_removal))
    send_all(guest)
    guest.flush()
    is_destroying = True
    job.start_in(HOST, host.destroy)
    sleep(30)
    job.cut_power(HOST, seed)
    host = job.connect(HOST)
    guest.remote(1, "next", 0, HOST)
    assert host.get("next", 0, GUEST) == [1]


def test_a_file_takes_no_more_room_after_a_cut_than_its_record_has(job):
    guest, _ = job.connect(GUEST), job.connect(HOST)
    job.line(GUEST).upload = MIB
    guest.remote(noise(4 * MIB), "value", 0, HOST)
    wait_until(lambda: job.staged_bytes(HOST, "in") > MIB, "some of it")
    job.kill(GUEST)
    job.kill(HOST)
    (file,) = job.volumes[HOST].under("/in/")
    file.content += bytes(8 * MIB)
    host = job.connect(HOST)
    assert job.staged_bytes(HOST, "in") < 4 * MIB
    job.connect(GUEST)
    assert (host.get("value", 0, GUEST)[0] == noise(4 * MIB)).all()


def test_damage_to_what_was_synced_is_not_taken_for_a_cut(job):
    guest, _ = job.connect(GUEST), job.connect(HOST)
    send_all(guest)
    guest.flush()
    job.kill(HOST)
    journal = next(inode for path, inode in job.volumes[HOST].files.items() if path.endswith("/journal"))
    journal.content[-2048:-1024] = bytes(1024)
    with pytest.raises(CorruptDataError, match="journal"):
        job.connect(HOST)


@pytest.mark.parametrize("part", ["/in/", "/journal", "/audit/"])
@pytest.mark.parametrize("restarts", [False, True])
def test_nothing_is_acknowledged_while_syncs_fail_and_what_they_missed_is_written_again(job, part, restarts):
    guest, host = job.connect(GUEST), job.connect(HOST, disk=(disk := Failing("sync", part)), timeouts={"peer": 4})
    job.wait_until_answered(guest, host)
    disk.error = errno.EIO
    guest.remote(noise(2 * MIB), "value", 0, HOST)
    flushing = in_background(guest.flush)
    with pytest.raises(FederationError, match="cannot sync"):
        host.get("never", 0, GUEST)
    assert not flushing.done()
    if restarts:
        job.kill(HOST)
        job.connect(HOST)
    disk.error = None
    flushing.result()
    job.cut_power(HOST)
    assert (job.connect(HOST).get("value", 0, GUEST)[0] == noise(2 * MIB)).all()


@pytest.mark.parametrize(("fsync", "fewest", "most"), [(False, 0, 0), (None, 1, 30), (True, 200, 1000)])
def test_an_explicit_fsync_syncs_each_write_or_none(job, fsync, fewest, most):
    job.shared["staging"] = {} if fsync is None else {"fsync": fsync}
    guest, host = job.connect(GUEST), job.connect(HOST, disk=(disk := SlowSyncs(job)))
    job.wait_until_answered(guest, host)
    before = disk.syncs
    for tag in range(100):
        guest.remote(tag, "value", tag, HOST)
        host.get("value", tag, GUEST)
    guest.flush()
    assert fewest <= disk.syncs - before <= most


@seeds
def test_what_was_handed_over_outlasts_a_cut_at_a_receiver_that_was_paused(job, seed):
    guest, host = job.connect(GUEST), job.connect(HOST, disk=(disk := SlowSyncs(job)))
    job.wait_until_answered(guest, host)
    with job.not_reading(HOST):
        guest.remote("result", "value", 0, HOST)
        guest.close()
        disk.is_stuck = True
    sleep(0.2)
    job.cut_power(HOST, seed)
    disk.is_stuck = False
    assert job.connect(HOST).get("value", 0, GUEST) == ["result"]


@seeds
def test_a_repeat_that_the_sender_takes_lightly_does_not_fail_latest(job, seed):
    job.shared["resume"] = True
    job.wait_until_answered(guest := job.connect(GUEST), host := job.connect(HOST))
    guest.remote("first", "model", 1, HOST, supersede=True)
    host.latest("model", GUEST)
    job.cut_power(GUEST, seed)
    (guest := job.connect(GUEST)).remote("first", "model", 1, HOST, supersede=True)
    guest.flush()
    waiting = in_background(host.latest, "model", GUEST)
    sleep(100)
    guest.remote("second", "model", 2, HOST, supersede=True)
    assert waiting.result() == ("2", "second")


@seeds
def test_the_audit_log_goes_on_after_a_cut_and_a_clean(job, seed):
    guest = job.connect(GUEST)
    for tag in range(100):
        guest.remote(tag, "value", tag, HOST)
    job.cut_power(GUEST, seed)
    HeldArea(load_config(job.config(GUEST)), job.disk_of(GUEST)).destroy()
    job.connect(GUEST).close()
    assert verify(job.log_of(GUEST)).entries[-1].kind == "close"


def test_a_backlog_from_a_sender_that_has_left_is_synced_in_groups(job):
    with job.connect(GUEST) as guest:
        for tag in range(500):
            guest.remote(tag, "value", tag, HOST)
            sleep(0.01)
    (disk := SlowSyncs(job)).seconds = 0.01
    assert job.connect(HOST, disk=disk).get("value", 499, GUEST) == [499]
    assert disk.syncs < 100


def test_get_does_not_wait_for_the_syncs_of_a_compaction(job):
    guest, host = job.connect(GUEST), job.connect(HOST, disk=(disk := SlowSyncs(job)))
    job.wait_until_answered(guest, host)
    disk.seconds = 0.2
    for tag in range(300):
        guest.remote(noise(40 * KIB), "value", tag, HOST)
        host.get("value", tag, GUEST, timeout=0.1)
        sleep(0.05)
    assert sum(len(inode.content) for inode in job.volumes[HOST].under("/journal")) < 6 * MIB
