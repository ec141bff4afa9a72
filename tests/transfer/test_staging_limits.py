import os
import subprocess
import threading

import pytest

from federation import LimitError, Table, TransferTimeoutError
from federation.party import as_party
from federation.wire.frames import Header
from testbed.servers import wait_until
from tests.deployments import SHARED, on
from tests.faults import Tap, rows
from tests.jobs import GUEST, HOST, KIB, MIB, in_background, noise

pytestmark = on(*SHARED)


@pytest.fixture(params=["staging.limit", "full disk"])
def cramped(request, job):
    """Settings under which 10 MiB can be staged."""
    if request.param == "staging.limit":
        yield {"staging": {"limit": "10MiB"}}
        return
    disk = job.folder / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=20m", "tmpfs", disk]).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount a small disk"
        pytest.skip("mounting a small disk needs root")
    yield {"state_dir": disk}
    subprocess.run(["umount", "--lazy", disk], check=True)


def await_being_held_back(guest):
    while True:
        with pytest.raises(TransferTimeoutError) as caught:
            guest.get("answer", 0, HOST, timeout=0.2)
        if "no room in its staging" in str(caught.value):
            return


@pytest.mark.parametrize("size", [4 * MIB, 600 * KIB])
def test_a_sender_is_held_back_until_there_is_room(job, cramped, size):
    guest, host, tags = job.connect(GUEST, window="2MiB"), job.connect(HOST, **cramped), range(20 * MIB // size)
    sending = in_background(lambda: [guest.remote(noise(size, tag), "value", tag, HOST) for tag in tags])
    await_being_held_back(guest)
    assert not sending.done()
    assert job.staged_bytes(HOST, "in") <= 10 * MIB
    for tag in tags:
        assert (host.get("value", tag, GUEST)[0] == noise(size, tag)).all()
    sending.result(60)


@pytest.mark.parametrize("make", [lambda: noise(24 * MIB), lambda: Table.from_pairs(rows())], ids=["array", "table"])
def test_a_value_that_can_never_fit_is_an_error_on_both_sides(job, cramped, make):
    guest, host = job.connect(GUEST, window="2MiB"), job.connect(HOST, timeouts={"peer": 4}, **cramped)
    with pytest.raises(LimitError, match=f"staging.limit.*{HOST}"):
        guest.remote(make(), "value", 0, HOST)
    with pytest.raises(LimitError, match=f"staging.limit.*{GUEST}"):
        host.get("value", 0, GUEST)
    guest.remote("smaller", "value", 0, HOST)
    guest.flush(60)
    assert host.get("value", 0, GUEST) == ["smaller"]


def test_a_refused_value_gives_up_its_room_before_its_header_has_come(job, monkeypatch):
    may_pass = threading.Event()
    Tap(lambda message, kinds: [message] if may_pass.is_set() or Header not in kinds else []).install(
        monkeypatch.setattr
    )
    guest, host = job.connect(GUEST, window="4MiB"), job.connect(HOST, staging={"limit": "10MiB"})
    sending = in_background(guest.remote, Table.from_pairs(rows()), "value", 0, HOST)
    wait_until(lambda: host.stats()[as_party(GUEST)].slices_received >= 5, "some slices")
    wait_until(lambda: job.staged_bytes(HOST, "in") == 0, "the room to be freed")
    may_pass.set()
    with pytest.raises(LimitError, match="needs at least"):
        sending.result(60)
    with pytest.raises(LimitError, match="needs at least"):
        host.get("value", 0, GUEST)


def test_a_sender_that_has_left_loses_nothing_to_full_staging(job, cramped):
    with job.connect(GUEST) as guest:
        for tag in range(5):
            guest.remote(noise(4 * MIB, tag), "value", tag, HOST)
    host = job.connect(HOST, timeouts={"peer": 3}, **cramped)
    with pytest.raises(LimitError, match="fetch those first"):
        host.get("value", 4, GUEST)
    for tag in range(5):
        assert (host.get("value", tag, GUEST)[0] == noise(4 * MIB, tag)).all()


@pytest.mark.parametrize("cramped", ["full disk"], indirect=True)
def test_a_disk_that_something_else_has_filled_holds_the_sender_back_until_it_is_freed(job, cramped):
    guest, host, clutter = job.connect(GUEST), job.connect(HOST, **cramped), cramped["state_dir"] / "clutter"
    clutter.write_bytes(bytes(14 * MIB))
    guest.remote(noise(4 * MIB), "value", 0, HOST)
    await_being_held_back(guest)
    clutter.unlink()
    assert (host.get("value", 0, GUEST)[0] == noise(4 * MIB)).all()


@pytest.mark.parametrize("cramped", ["full disk"], indirect=True)
def test_a_sender_whose_own_disk_is_smaller_than_its_window_still_sends(job, cramped):
    guest, host = job.connect(GUEST, **cramped), job.connect(HOST)
    guest.remote(noise(100 * MIB), "value", 0, HOST)
    assert (host.get("value", 0, GUEST)[0] == noise(100 * MIB)).all()
