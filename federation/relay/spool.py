"""Holds what is being uploaded: in memory while all uploads together take little, and on the disk otherwise."""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import IO

from federation.party import Party
from mq_backends import BackendError

MEMORY_BYTES = 24 << 20
PARTY_BYTES = 2 << 30
"""What one party may have on its way in. Each piece counts as `_LEAST_BYTES` or more, which bounds the open files."""

_LEAST_BYTES, _READ_BYTES, _MOST_LOADED = 2 << 20, 32 << 10, 2


class Spool:
    def __init__(self, folder: Path, memory_bytes: int = MEMORY_BYTES) -> None:
        self._folder, self._free, self._lock = folder, memory_bytes, threading.Lock()
        self._held: Counter[Party] = Counter()
        self._loading = threading.Semaphore(_MOST_LOADED)

    def hold(self, party: Party, size: int) -> "Held":
        """It never waits, so a party that is slow to upload holds up no other."""
        charge = max(size, _LEAST_BYTES)
        with self._lock:
            if self._held[party] + charge > PARTY_BYTES:
                raise BackendError(f"{party} has too many unfinished uploads at the relay")
            reserved = size if size <= self._free else 0
            self._held[party] += charge
            self._free -= reserved
        release = partial(self._release, party, charge, reserved)
        if reserved == size:
            return Held(None, nullcontext(), release)
        try:
            with _translated():
                return Held(tempfile.TemporaryFile(dir=self._folder, buffering=0), self._loading, release)
        except BackendError:
            release()
            raise

    def _release(self, party: Party, charge: int, reserved: int) -> None:
        with self._lock:
            self._held[party] -= charge
            self._free += reserved


class Held:
    """Written once, and then read once."""

    def __init__(
        self, file: IO[bytes] | None, loading: AbstractContextManager[object], release: Callable[[], None]
    ) -> None:
        self._file, self._loading, self._releases = file, loading, [release]
        self._pieces: list[bytes | memoryview] = []
        self.size = 0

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
        with self._loading:
            content, self._pieces = self._read_file(self._file) if self._file else b"".join(self._pieces), []
            yield content

    def _read_file(self, file: IO[bytes]) -> bytes:
        with _translated():
            file.seek(0)
            return file.read()

    def close(self) -> None:
        self._pieces = []
        while self._releases:
            self._releases.pop()()
        if self._file:
            self._file.close()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(f"the relay cannot use its disk: {error.strerror}") from None
