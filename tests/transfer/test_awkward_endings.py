"""Calls that are interrupted, or crossed by another thread's. They lie above the backends, so the bus will do."""

import threading

import pytest

from federation import FederationError
from federation.codec.plain import decode_plain
from federation.config import load_config
from federation.runtime.status import read_status
from tests.deployments import on
from tests.faults import FaultyDisk
from tests.jobs import GUEST, HOST, MIB, in_background, noise
from tests.testbed.servers import wait_until

pytestmark = on("local")


def test_abort_ends_a_close_that_waits_for_room(job):
    guest, _ = job.connect(GUEST), job.connect(HOST, staging={"limit": 4 * MIB})
    guest.remote(noise(3 * MIB), "value", 0, HOST)
    guest.flush()
    job.wait_until_online(GUEST, HOST)
    guest.remote(noise(3 * MIB), "value", 1, HOST)
    closing = in_background(guest.close)
    wait_until(lambda: any("receipts" in each.what for each in job.status(GUEST).waits), "the wait for receipts")
    guest.abort("enough")
    with pytest.raises(FederationError, match="aborted"):
        closing.result(60)


def test_a_send_that_is_interrupted_as_it_is_recorded_can_be_repeated(job):
    def interrupt(operation, path):
        if threading.current_thread() is threading.main_thread() and path.endswith("journal") and interrupts:
            raise interrupts.pop()

    interrupts = []
    guest = job.connect(GUEST, disk=FaultyDisk(interrupt))
    interrupts.append(KeyboardInterrupt)
    with pytest.raises(KeyboardInterrupt):
        guest.remote("first", "value", 0, HOST)
    assert job.staged_bytes(GUEST, "out") == 0
    guest.remote("second", "value", 0, HOST)
    assert job.connect(HOST).get("value", 0, GUEST) == ["second"]


def test_a_file_systems_hidden_files_in_staging_are_ignored(job):
    with job.connect(GUEST) as guest:
        guest.remote(1, "value", 0, HOST)
    (next(job.folder.glob("state/staging/*/out")) / ".nfs0001").touch()
    job.connect(GUEST)
    assert job.connect(HOST).get("value", 0, GUEST) == [1]


def test_ctrl_c_in_another_threads_step_does_not_take_a_value_whose_get_must_be_repeated(job, monkeypatch):
    guest, host = job.connect(GUEST), job.connect(HOST)
    has_come, may_go_on = threading.Event(), threading.Event()

    def decode_slowly(stream):
        has_come.set()
        assert may_go_on.wait(60)
        return decode_plain(stream)

    def interrupt(*_):
        raise KeyboardInterrupt

    host.remote(0, "hello", 0, GUEST)
    monkeypatch.setattr("federation.runtime.download.decode_plain", decode_slowly)
    get = in_background(host.get, "value", 0, GUEST)
    wait_until(lambda: read_status(load_config(job.config(HOST))).waits, "the get")
    guest.remote(42, "value", 0, HOST)
    assert has_come.wait(60)
    with monkeypatch.context() as patch:
        patch.setattr("federation.protocol.send.sending.Sending.send_at_once", interrupt)
        with pytest.raises(KeyboardInterrupt):
            host.remote(1, "other", 0, GUEST)
    host.stats()  # The connection is opened again by now.
    may_go_on.set()
    with pytest.raises(FederationError):
        get.result()
    assert host.get("value", 0, GUEST) == [42]
