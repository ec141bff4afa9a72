import multiprocessing.util
import os
import subprocess
import tempfile

import pytest

from federation.staging import PlasmaQueue


@pytest.fixture(autouse=True)
def overflow(tmp_path, monkeypatch):
    """The temporary directory, where items go that the queue's own has no room for."""
    multiprocessing.util.get_temp_dir()  # Its sockets' paths would be too long in ours.
    (folder := tmp_path / "overflow").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def queue():
    with PlasmaQueue() as queue:
        yield queue


@pytest.fixture
def small_disk(tmp_path):
    """As large as a container's /dev/shm."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]).returncode:
        assert not os.environ.get("CI"), "CI must be able to mount a small disk"
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)
