"""The file of a job's saved state. It counts only once a row of the journal names it."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from crc32c import crc32c

from federation.codec.values import decode_own, encode
from federation.errors import FRESH_ADVICE, CorruptDataError, LimitError, UnsafePayloadError
from federation.protocol.rows import Checkpoint
from federation.storage.disk import File, typed_errors
from federation.storage.store import StagedFile, Store
from federation.wire.frames import Buffer

_PREFIX = "checkpoint."
_PART_BYTES = 4 << 20


class _Sink:
    def __init__(self, file: File, store: Store, pause: Callable[[], None], what: str) -> None:
        self._file, self._store, self._pause, self._what = file, store, pause, what
        self.size = self.checksum = self._room = 0

    def expect(self, size: int) -> None:
        pass

    def write(self, data: Buffer) -> None:
        for start in range(0, len(data), _PART_BYTES):
            part = memoryview(data)[start : start + _PART_BYTES]
            if len(part) > self._room:
                self._pause()
                if (free := self._store.free_bytes()) < len(part):  # The journal needs the rest.
                    raise LimitError(f"cannot write {self._what}: the disk under state_dir is full")
                self._room = min(free, _PART_BYTES)
            with typed_errors(f"write {self._what}"):
                self._file.write(self.size, part)
            self.size, self._room = self.size + len(part), self._room - len(part)
            self.checksum = crc32c(part, self.checksum)


def write_own(
    value: Any, staged: StagedFile, store: Store, pause: Callable[[], None], what: str, *, syncs: bool
) -> tuple[int, int]:
    """Returns the file's size and checksum. `pause` is called between its parts, and `what` names it in errors."""
    with typed_errors(f"write {what}"):
        staged.remove()
        file = staged.disk.open(staged.path, write=True)
    try:
        encode(value, sink := _Sink(file, store, pause, what), is_own=True)
        with typed_errors(f"sync {what}"):
            if syncs:
                file.sync()
            staged.sync_name()
    except BaseException:
        with suppress(OSError):
            staged.remove()
        raise
    finally:
        file.close()
    return sink.size, sink.checksum


class Checkpoints:
    def __init__(self, store: Store) -> None:
        self._store = store

    def write(self, state: Any, number: int, now: float, pause: Callable[[], None], *, syncs: bool) -> Checkpoint:
        staged = self._store.file(f"{_PREFIX}{number}")
        return Checkpoint(
            number, *write_own(state, staged, self._store, pause, "the checkpoint", syncs=syncs), int(now)
        )

    def open(self, row: Checkpoint) -> File:
        staged = self._store.file(f"{_PREFIX}{row.number}")
        if not staged.disk.exists(staged.path):
            raise CorruptDataError(f"the checkpoint {staged.path} was deleted; {FRESH_ADVICE}")
        with typed_errors(f"read the checkpoint {staged.path}"):
            return staged.disk.open(staged.path)

    def keep_only(self, row: Checkpoint | None) -> None:
        """Call it once that row is synced."""
        with suppress(OSError):
            for name in self._store.names():
                if name.startswith(_PREFIX) and not (row and name == f"{_PREFIX}{row.number}"):
                    with suppress(OSError):  # The next save tries again.
                        self._store.file(name).remove()


def read_checkpoint(file: File, row: Checkpoint) -> Any:
    """Its arrays are mapped, and a change to them does not reach the file."""
    with typed_errors("read the checkpoint"):
        if file.size() != row.size or crc32c(stream := file.view(writable=True)) != row.checksum:
            raise CorruptDataError(f"the checkpoint in state_dir is damaged; {FRESH_ADVICE}")
    try:
        return decode_own(stream)
    except UnsafePayloadError as error:  # A class was renamed or removed.
        raise CorruptDataError(f"cannot read the checkpoint: {error}; {FRESH_ADVICE}") from None
