"""Ways to interfere with a transfer, and a transfer that stops halfway to be interfered with."""

import os
import random
import signal
import threading
import zlib
from contextlib import contextmanager
from pathlib import Path

from federation import Table
from federation.integrations.spark.spool import CONTROL_BYTES
from federation.runtime.packing import Packer
from federation.runtime.reader import Reader
from federation.staging.disk import Disk, File
from federation.wire.frames import Lane, Receipt
from testbed.servers import wait_until
from tests.jobs import GUEST, HOST, MIB, noise, processes

ROWS = 24


class Tap:
    """Stands between this process's connections and their backends. `alter` gives the messages to really publish."""

    def __init__(self, alter=lambda message, frames: [message]):
        self._alter, self.sizes = alter, []

    def install(self, patch=setattr):
        pack = Packer.pack

        def tapped(packer, publish):
            messages = pack(packer, publish)
            self.sizes += map(len, messages)
            return [altered for message in messages for altered in self._alter(message, _kinds(publish))]

        patch(Packer, "pack", tapped)
        return self


def _kinds(publish):
    parcels = [(parcel.lead, parcel.slice and parcel.slice.frame, parcel.closing) for parcel, _ in publish.parcels]
    frames = [*publish.control, *(frame for parcel in parcels for frame in parcel if frame)]
    return [*map(type, frames), *(Receipt for _ in publish.receipts)]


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


def watch_opened_slices(monkeypatch):
    """Returns a list that takes the size of each message with slices that a connection in this process opens."""
    sizes, take = [], Reader.take

    def spy(reader, lane, is_connected, message):
        if lane is Lane.DATA and isinstance(message, bytes) and len(message) > CONTROL_BYTES:
            sizes.append(len(message))
        return take(reader, lane, is_connected, message)

    monkeypatch.setattr(Reader, "take", spy)
    return sizes


def mangle_at_random(seed):
    chance, held = random.Random(seed), []

    def alter(message, _):
        at = chance.randrange(len(message))
        damaged = message[:at] + bytes([message[at] ^ 0xFF]) + message[at + 1 :]
        if chance.random() < 0.15:
            held.append(message)
            return []
        late = [held.pop()] if held and chance.random() < 0.3 else []
        return chance.choice([[message]] * 4 + [[], [message, message], [damaged], [message[:at] or b"?"]]) + late

    Tap(alter).install()


def lose_the_first(kind):
    lost = []

    def alter(message, kinds):
        if len(lost) < 2 and kind in set(kinds):
            lost.append(message)
            return []
        return [message]

    Tap(alter).install()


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


@contextmanager
def publisher_held_back(fed):
    """What is sent meanwhile is packed together."""
    is_held, is_over = threading.Event(), threading.Event()

    def hold():
        with fed._endpoint._publisher.held_back():
            is_held.set()
            is_over.wait()

    threading.Thread(target=hold, daemon=True).start()
    is_held.wait()
    try:
        yield
    finally:
        is_over.set()
