"""A file system in memory, which knows what has been synced and so can lose the rest."""

import errno
import io
import os
import random
from collections.abc import Callable
from typing import BinaryIO

from federation.storage.disk import Disk, File
from federation.wire.frames import Buffer
from tests.simulation.tasks import Process, Scheduler

AMPLE_BYTES = 1 << 40
_SECTOR_BYTES = 512
_GROWING = ".tfrecord", "/archive"

Hook = Callable[[str, str], None]
"""Is called with an operation and its path before each, and may sleep, raise or kill."""


def _sector(start: int) -> slice:
    return slice(start, start + _SECTOR_BYTES)


class Inode:
    def __init__(self) -> None:
        self.content, self.synced = bytearray(), b""
        self.skipped: set[int] = set()
        """The sectors that a failed sync has marked as clean. Until they are written again, no sync writes them."""


class Volume:
    """What outlasts a party's processes."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.files: dict[str, Inode] = {}
        self.synced_names: dict[str, Inode] = {}
        self.locks: dict[str, Process] = {}

    def clear(self) -> None:
        self.files.clear()
        self.synced_names.clear()

    def reader(self, *, synced: bool = False) -> "SimulatedDisk":
        """For a check. With `synced`, it sees only the bytes that are sure to outlast a power cut."""
        volume = Volume(self.capacity)
        for path, inode in self.files.items():
            volume.files[path] = seen = Inode() if synced else inode
            if synced and path.endswith("/journal"):
                seen.content = bytearray(inode.synced)
        return SimulatedDisk(volume, Process(Scheduler()), lambda operation, path: None)

    def under(self, part: str) -> list[Inode]:
        return [inode for path, inode in self.files.items() if part in path]

    def lose_power(self, chance: random.Random) -> None:
        """Each name, each file's length and each sector that was not synced is kept or lost by itself."""
        for path in sorted(self.files.keys() | self.synced_names.keys()):
            if self.files.get(path) is not self.synced_names.get(path) and chance.random() < 0.5:
                self.files.pop(path, None)
                if path in self.synced_names:
                    self.files[path] = self.synced_names[path]
        are_records_kept = chance.random() < 0.4  # They then name bytes that are gone.
        for path, inode in self.files.items():
            if are_records_kept and path.endswith(("/journal", ".tfrecord")) and not inode.skipped:
                inode.synced = bytes(inode.content)
            if inode.content != inode.synced:
                new, old, share = inode.content, inode.synced, chance.choice([0, 0.5, 0.9, 1])
                size = chance.choice([len(old), len(new), len(new), chance.randint(*sorted([len(old), len(new)]))])
                inode.content = bytearray()
                for start in range(0, size, _SECTOR_BYTES):
                    sector = (new if chance.random() < share else old)[_sector(start)]
                    inode.content += sector.ljust(_SECTOR_BYTES, b"\0")
                del inode.content[size:]
                inode.synced, inode.skipped = bytes(inode.content), set()
        self.synced_names = dict(self.files)


class SimulatedFile(File):
    def __init__(self, disk: "SimulatedDisk", path: str, inode: Inode) -> None:
        super().__init__(-1)
        self._disk, self._path, self._inode = disk, path.removesuffix(".draft"), inode

    def read(self, offset: int, size: int) -> bytes:
        self._disk.before("read", self._path)
        return bytes(self._inode.content[offset : offset + size])

    def write(self, offset: int, *chunks: Buffer) -> None:
        data = b"".join(chunks)
        try:
            self._disk.before("write", self._path)
        except OSError:
            self._put(offset, data[: len(data) // 2])
            raise
        self._put(offset, data)
        self._disk.before("written", self._path)

    def view(self, *, writable: bool) -> memoryview:
        return memoryview(bytearray(self._inode.content))

    def size(self) -> int:
        return len(self._inode.content)

    def is_deleted(self) -> bool:
        return self._inode not in self._disk.volume.files.values()

    def truncate(self, size: int) -> None:
        self._disk.before("truncate", self._path)
        del self._inode.content[size:]

    def sync(self) -> None:
        inode, content = self._inode, bytes(self._inode.content)
        try:
            self._disk.before("sync", self._path)
        except OSError:
            starts = range(0, len(content), _SECTOR_BYTES)
            inode.skipped |= {at for at in starts if content[_sector(at)] != inode.synced[_sector(at)]}
            raise
        if inode.skipped:
            written = bytearray(content)
            for at in inode.skipped:
                written[_sector(at)] = inode.synced[_sector(at)].ljust(_SECTOR_BYTES, b"\0")
            content = bytes(written[: len(content)])
        inode.synced = content

    def _put(self, offset: int, data: bytes) -> None:
        content = self._inode.content
        content += bytes(max(0, offset - len(content)))
        content[offset : offset + len(data)] = data
        if self._inode.skipped:
            self._inode.skipped -= set(range(offset - offset % _SECTOR_BYTES, offset + len(data), _SECTOR_BYTES))


class SimulatedDisk(Disk):
    """One process's way to a volume."""

    def __init__(self, volume: Volume, process: Process, before: Hook) -> None:
        self.volume, self._process, self.before = volume, process, before

    def open(self, path: str, *, write: bool = False) -> File:
        self.before("open", path)
        if write and path not in self.volume.files:
            self.volume.files[path] = Inode()
        return SimulatedFile(self, path, self._inode(path))

    def stream(self, path: str) -> BinaryIO:
        self.before("open", path)
        return io.BytesIO(self._inode(path).content)

    def exists(self, path: str) -> bool:
        return path in self.volume.files

    def remove(self, path: str) -> None:
        self.before("remove", path)
        self.volume.files.pop(path, None)

    def move(self, path: str, target: str) -> None:
        self.before("move", target)
        self.volume.files[target] = self._inode(path)
        del self.volume.files[path]

    def link(self, path: str, target: str) -> None:
        self.before("move", target)
        self.volume.files[target] = self._inode(path)

    def lock(self, path: str, *, wait: bool = False) -> Callable[[], None]:
        locks = self.volume.locks
        if path in locks and not locks[path].is_dead:
            raise BlockingIOError
        locks[path] = self._process

        def release() -> None:
            if locks.get(path) is self._process:
                del locks[path]

        return release

    def make_folder(self, path: str) -> None:
        self._process.check()

    def names(self, folder: str) -> list[str]:
        return [os.path.basename(path) for path in self.volume.files if os.path.dirname(path) == folder]

    def remove_folder(self, path: str) -> None:
        for name in [name for name in self.volume.files if name.startswith(f"{path}/")]:
            self.remove(name)

    def remove_empty_folders(self, path: str) -> None:
        """It has no folders but those of its files."""

    def sync_folder(self, path: str) -> None:
        self.before("sync", path)
        volume, folder = self.volume, f"{path}/"

        def is_within(name: str) -> bool:
            return name.startswith(folder) and "/" not in name[len(folder) :]

        volume.synced_names = {name: inode for name, inode in volume.synced_names.items() if not is_within(name)}
        volume.synced_names |= {name: inode for name, inode in volume.files.items() if is_within(name)}

    def free_bytes(self, folder: str) -> int:
        """The records that only grow are left out. They would dwarf the values of a simulated job."""
        if self.volume.capacity == AMPLE_BYTES:  # It never fills, and adding up a backlog's files would be slow.
            return AMPLE_BYTES
        files = self.volume.files.items()
        return self.volume.capacity - sum(len(inode.content) for path, inode in files if not path.endswith(_GROWING))

    def _inode(self, path: str) -> Inode:
        if (inode := self.volume.files.get(path)) is None:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        return inode
