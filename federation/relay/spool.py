"""Holds what is being uploaded: in memory while all uploads together take little, and on the disk otherwise."""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from io import BytesIO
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
            return Held(BytesIO(bytes(size)), nullcontext(), release)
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
    """Written once, and then read once. In memory, it has all its room from the start."""

    def __init__(self, file: IO[bytes], loading: AbstractContextManager[object], release: Callable[[], None]) -> None:
        self._file, self._loading, self._releases = file, loading, [release]
        self.size = 0

    def write(self, part: bytes | memoryview) -> None:
        self.size += len(part)
        with _translated():
            if self._file.write(part) != len(part):
                raise OSError(0, "the disk is full")

    def fill(self, read_into: Callable[[memoryview], int]) -> None:
        if isinstance(self._file, BytesIO):
            room = self._file.getbuffer()
            while count := read_into(room[self.size :]):
                self.size += count
        else:
            buffer = memoryview(bytearray(_READ_BYTES))
            while count := read_into(buffer):
                self.write(buffer[:count])

    def parts(self) -> Iterator[memoryview]:
        if isinstance(self._file, BytesIO):
            yield self._file.getbuffer()[: self.size]
        else:
            with _translated():
                self._file.seek(0)
                while part := self._file.read(_READ_BYTES):
                    yield memoryview(part)

    @contextmanager
    def whole(self) -> Iterator[bytes]:
        with self._loading:
            with _translated():
                self._file.seek(0)
                content = self._file.read()
            yield content

    def close(self) -> None:
        while self._releases:
            self._releases.pop()()
        if not isinstance(self._file, BytesIO):  # That refuses while a view of it is about, and needs no closing.
            self._file.close()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise BackendError(f"the relay cannot use its disk: {error.strerror}") from None
