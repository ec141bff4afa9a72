"""Ways to interfere with a transfer, and a transfer that stops halfway to be interfered with."""

import os
import signal
import threading
import zlib
from contextlib import contextmanager
from pathlib import Path

from federation import Table
from federation.integrations.spark.spool import CONTROL_BYTES
from federation.storage.disk import Disk, File
from federation.wire.envelope import Envelopes
from federation.wire.frames import Lane
from tests.jobs import GUEST, HOST, MIB, noise, processes
from tests.taps import Tap
from tests.testbed.servers import wait_until

ROWS = 24


class FaultyDisk(Disk):
    """A real disk that calls `before(operation, path)` first, which may raise or kill."""

    def __init__(self, before):
        self.before = before

    def open(self, path, *, write=False):
        self.before("open", path)
        return _FaultyFile(os.open(path, os.O_RDWR | os.O_CREAT if write else os.O_RDONLY, 0o600), path, self)

    def remove(self, path):
        self.before("remove", path)
        super().remove(path)


class _FaultyFile(File):
    def __init__(self, descriptor, path, disk):
        super().__init__(descriptor)
        self._path, self._disk = path.removesuffix(".draft"), disk

    def read(self, offset, size):
        self._disk.before("read", self._path)
        return super().read(offset, size)

    def write(self, offset, *chunks):
        self._disk.before("write", self._path)
        super().write(offset, *chunks)

    def sync(self):
        self._disk.before("sync", self._path)
        super().sync()


class Failing(FaultyDisk):
    """While `error` is set, `operation` raises it for the paths that contain `part`."""

    def __init__(self, operation, part, error=None):
        super().__init__(self._fail)
        self.operation, self.part, self.error, self.failures = operation, part, error, 0

    def _fail(self, operation, path):
        if (error := self.error) and operation == self.operation and self.part in path:
            self.failures += 1
            raise OSError(error, os.strerror(error)) if isinstance(error, int) else error


def watch_opened_slices(job, monkeypatch):
    """Returns a list that takes the size of each message with slices that this process opens from a data topic."""
    sizes, handed, unwrap = [], threading.local(), Envelopes.unwrap
    Tap(job).install(monkeypatch.setattr).before_reading = lambda message: setattr(handed, "lane", message.lane)

    def spy(envelopes, message):
        opened = unwrap(envelopes, message)
        # Values that fit one message come on the control topic, which is never lent to an engine.
        if len(message) > CONTROL_BYTES and getattr(handed, "lane", Lane.DATA) is Lane.DATA:
            sizes.append(len(message))
        return opened

    monkeypatch.setattr(Envelopes, "unwrap", spy)
    return sizes


def rows(seed=0, halfway=lambda: None):
    for index in range(ROWS):
        if index == ROWS // 2:
            halfway()
        yield index, noise(MIB, 1000 * seed + index)


def checksums(pairs):
    return [(key, zlib.crc32(value)) for key, value in pairs]


def send_rows(fed, go_on=None, seed=0):
    fed.remote(Table.from_pairs(rows(seed, go_on.wait if go_on else lambda: None)), "rows", 0, HOST)
    fed.flush()


def receive_rows(fed):
    return checksums(fed.get("rows", 0, GUEST)[0])


@contextmanager
def paused(player):
    os.kill(player.process.pid, signal.SIGSTOP)
    try:
        # The other threads run on, and may answer, until one of them has taken the signal.
        wait_until(lambda: _has_stopped(player.process.pid), "the process to stop", pause=0.001)
        yield
    finally:
        os.kill(player.process.pid, signal.SIGCONT)


def _has_stopped(pid):
    try:
        return all(stat.read_text().rpartition(") ")[2][0] == "T" for stat in Path(f"/proc/{pid}/task").glob("*/stat"))
    except (FileNotFoundError, ProcessLookupError):  # A thread has just ended.
        return False


def start_halfway(job, guest=None, host=None):
    """Returns the sender, the receiver that has staged half of the rows, and the event that lets the rest go."""
    go_on = processes.Event()
    receiver = job.spawn(receive_rows, HOST, **host or {})
    sender = job.spawn(send_rows, GUEST, go_on, **guest or {})
    wait_until(lambda: job.staged_bytes(HOST, "in") > (ROWS // 2 - 3) * MIB, "half of the rows", 120)
    return sender, receiver, go_on


def assert_survives(job, fault, guest=None, host=None):
    """Calls `fault` while half of the rows are staged and the others are on their way."""
    sender, receiver, go_on = start_halfway(job, guest, host)
    with paused(receiver):
        go_on.set()
        wait_until(lambda: job.staged_bytes(GUEST, "out") > ROWS // 2 * MIB, "the other rows")
        fault()
    assert receiver.result() == checksums(rows())
    sender.result()
