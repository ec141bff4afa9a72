"""A folder of files that are written once and then mapped without a copy."""

import os
from functools import cached_property
from io import FileIO

from federation.storage.disk import DISK, Disk
from federation.wire.frames import Buffer

_MAP_FROM_BYTES = 8 << 20
"""A process may have only so many mappings, so smaller values are copied instead."""
_DISK_MARGIN_BYTES = 8 << 20
"""Left free, so that the journal and the audit log can always be written."""


class Store:
    def __init__(self, folder: str, *, fsync: bool = False, disk: Disk = DISK) -> None:
        self.folder, self._fsync, self._disk = folder, fsync, disk

    def file(self, name: str) -> "StagedFile":
        return StagedFile(f"{self.folder}/{name}", self._fsync, self._disk)

    def names(self) -> list[str]:
        return self._disk.names(self.folder)

    def free_bytes(self) -> int:
        return self._disk.free_bytes(self.folder) - _DISK_MARGIN_BYTES


class StagedFile:
    """Holds no descriptor between calls, so any number can exist."""

    def __init__(self, path: str, fsync: bool = False, disk: Disk = DISK) -> None:
        self.path, self._fsync, self.disk = path, fsync, disk

    def at(self, path: str) -> "StagedFile":
        """Another file, as durable as this one."""
        return StagedFile(path, self._fsync, self.disk)

    def write(self, offset: int, *chunks: Buffer, may_sync: bool = True) -> None:
        with self.disk.open(self.path, write=True) as file:
            file.write(offset, *chunks)
            if self._fsync and may_sync:
                file.sync()
                self.sync_name()

    def replace_with(self, content: Buffer) -> None:
        """It is never seen half written."""
        (draft := self.at(f"{self.path}.draft")).remove()
        try:
            draft.write(0, content)
            draft.move_to(self)
        except BaseException:
            draft.remove()
            raise

    def read(self, offset: int = 0, size: int | None = None) -> bytes:
        with self.disk.open(self.path) as file:
            return file.read(offset, file.size() if size is None else size)

    def size(self) -> int:
        with self.disk.open(self.path) as file:
            return file.size()

    def cut_to(self, size: int) -> None:
        if self.disk.exists(self.path) and self.size() > size:
            with self.disk.open(self.path, write=True) as file:
                file.truncate(size)

    def map(self) -> "Mapped":
        return Mapped(self)

    def open(self) -> FileIO:
        return FileIO(self.path)

    def move_to(self, other: "StagedFile") -> None:
        self.disk.move(self.path, other.path)
        other.sync_name()

    def link_as(self, other: "StagedFile") -> None:
        self.disk.link(self.path, other.path)
        other.sync_name()

    def remove(self) -> None:
        self.disk.remove(self.path)

    def sync_name(self) -> None:
        if self._fsync:
            self.disk.sync_folder(os.path.dirname(self.path))


class Mapped:
    """A finished file's bytes. Views stay valid after the file is removed, and writes never reach it."""

    def __init__(self, file: StagedFile) -> None:
        self._file, self._size = file, file.size()

    @cached_property
    def writable(self) -> memoryview:
        return self._view(writable=True)

    @cached_property
    def readable(self) -> memoryview:
        """Unlike `writable`, this may be larger than memory."""
        return self._view(writable=False) if self._size >= _MAP_FROM_BYTES else self.writable

    def _view(self, *, writable: bool) -> memoryview:
        with self._file.disk.open(self._file.path) as file:
            if self._size >= _MAP_FROM_BYTES:
                return file.view(writable=writable)
            return memoryview(bytearray(file.read(0, self._size)))
