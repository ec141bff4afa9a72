"""Full staging on real brokers, which must hold what cannot be taken, and on a real disk that is full."""

import os
import subprocess

import pytest

from federation import LimitError, TransferTimeoutError
from tests.deployments import NETWORKED, on
from tests.jobs import GUEST, HOST, MIB, in_background, noise

CRAMPED = [("local", "full disk"), *((name, "staging.limit") for name in NETWORKED)]


@pytest.fixture
def cramped(request, job):
    """Settings under which 10 MiB can be staged."""
    if request.param == "staging.limit":
        yield {"staging": {"limit": "10MiB"}}
        return
    disk = job.folder / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=18m", "tmpfs", disk]).returncode:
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


@pytest.mark.parametrize(("deployment", "cramped"), CRAMPED, indirect=True)
def test_a_sender_is_held_back_until_there_is_room(job, cramped):
    size = 4 * MIB
    guest, host, tags = job.connect(GUEST, window="2MiB"), job.connect(HOST, **cramped), range(20 * MIB // size)
    sending = in_background(lambda: [guest.remote(noise(size, tag), "value", tag, HOST) for tag in tags])
    await_being_held_back(guest)
    assert not sending.done()
    assert 0 < job.staged_bytes(HOST, "in") <= 10 * MIB
    for tag in tags:
        assert (host.get("value", tag, GUEST)[0] == noise(size, tag)).all()
    sending.result(60)


@pytest.mark.parametrize(("deployment", "cramped"), CRAMPED, indirect=True)
def test_a_sender_that_has_left_loses_nothing_to_full_staging(job, cramped):
    with job.connect(GUEST) as guest:
        for tag in range(5):
            guest.remote(noise(4 * MIB, tag), "value", tag, HOST)
    host = job.connect(HOST, timeouts={"peer": 3}, **cramped)
    with pytest.raises(LimitError, match="fetch those first"):
        host.get("value", 4, GUEST)
    for tag in range(5):
        assert (host.get("value", tag, GUEST)[0] == noise(4 * MIB, tag)).all()


@on("local")
@pytest.mark.parametrize("cramped", ["full disk"], indirect=True)
def test_a_disk_that_something_else_has_filled_holds_the_sender_back_until_it_is_freed(job, cramped):
    guest, host, clutter = job.connect(GUEST), job.connect(HOST, **cramped), cramped["state_dir"] / "clutter"
    clutter.write_bytes(bytes(14 * MIB))
    guest.remote(noise(4 * MIB), "value", 0, HOST)
    await_being_held_back(guest)
    clutter.unlink()
    assert (host.get("value", 0, GUEST)[0] == noise(4 * MIB)).all()


@on("local")
@pytest.mark.parametrize("cramped", ["full disk"], indirect=True)
def test_a_sender_whose_own_disk_is_smaller_than_its_window_still_sends(job, cramped):
    guest, host = job.connect(GUEST, **cramped), job.connect(HOST)
    guest.remote(noise(100 * MIB), "value", 0, HOST)
    assert (host.get("value", 0, GUEST)[0] == noise(100 * MIB)).all()
