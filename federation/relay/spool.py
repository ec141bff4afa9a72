"""Holds what is being uploaded: in memory while all uploads together take little, and on the disk otherwise."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from mq_backends import BackendError

MEMORY_BYTES = 48 << 20

_READ_BYTES, _MOST_LOADED = 64 << 10, 4


class Spool:
    def __init__(self, folder: Path, memory_bytes: int = MEMORY_BYTES) -> None:
        self.folder, self._free, self._lock = folder, memory_bytes, threading.Lock()
        self.loading = threading.Semaphore(_MOST_LOADED)

    def reserve(self, size: int) -> bool:
        """It never waits, so a party that is slow to upload holds up no other."""
        with self._lock:
            if has_room := size <= self._free:
                self._free -= size
            return has_room

    def release(self, size: int) -> None:
        with self._lock:
            self._free += size


class Held:
    """At most `size` bytes, written once and then read once."""

    def __init__(self, spool: Spool, size: int) -> None:
        self._spool, self.size = spool, 0
        self._pieces: list[bytes | memoryview] = []
        self._file: IO[bytes] | None = None
        self._reserved = size if spool.reserve(size) else 0
        if size > self._reserved:
            with _translated():
                self._file = tempfile.TemporaryFile(dir=spool.folder, buffering=0)  # noqa: SIM115

    def write(self, piece: bytes | memoryview) -> None:
        self.size += len(piece)
        if self._file:
            with _translated():
                if self._file.write(piece) != len(piece):
                    raise OSError(0, "the disk is full")
        elif len(piece) >= 1024 or not self._pieces or len(self._pieces[-1]) >= 1024:
            self._pieces.append(piece)
        else:  # Each piece costs memory of its own, and a caller can make them tiny.
            self._pieces[-1] = b"".join((self._pieces[-1], piece))

    def pieces(self) -> Iterator[bytes | memoryview]:
        yield from self._pieces
        if file := self._file:
            with _translated():
                file.seek(0)
                yield from iter(lambda: file.read(_READ_BYTES), b"")

    @contextmanager
    def whole(self) -> Iterator[bytes]:
        with self._spool.loading:
            content, self._pieces = b"".join(self.pieces()), []
            yield content

    def close(self) -> None:
        reserved, self._reserved, self._pieces = self._reserved, 0, []
        self._spool.release(reserved)
        if self._file:
            self._file.close()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(f"the relay cannot use its disk: {error.strerror}") from None
