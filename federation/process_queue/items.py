"""An item is a file in the codec's layout: a draft while it is written, then named for its place in the queue."""

import os
from contextlib import suppress
from io import FileIO
from typing import Any

from federation.codec.values import decode_own
from federation.errors import CorruptDataError, LimitError
from federation.storage.disk import is_disk_full
from federation.storage.mapping import has_spare_mappings, private_view
from federation.storage.store import Store
from federation.wire.frames import Buffer

_GATHER_BYTES = 64 << 10
_MAP_FROM_BYTES = 64 << 10
"""Below this a copy is the quicker."""


class Draft:
    """A sink for the codec, which moves on to the next store when one runs out of room."""

    def __init__(self, stores: list[Store]) -> None:
        self._stores, self._name = stores, f"draft-{os.urandom(12).hex()}"
        self._store, *self._spares = stores
        self._gathered = bytearray()
        self.size = 0

    def expect(self, size: int) -> None:
        # Leaving before the store is full spares its other users: theirs may be a SIGBUS, not an error.
        if size and self._spares and size > self._store.free_bytes():
            self._move_on()

    def write(self, data: Buffer) -> None:
        if len(self._gathered) + len(data) < _GATHER_BYTES:
            self._gathered += data
        else:
            self.flush(data)

    def flush(self, last: Buffer = b"") -> None:
        size = len(self._gathered) + len(last)
        self.expect(size)
        while True:
            try:
                self._store.file(self._name).write(self.size, self._gathered, last)
                break
            except OSError as error:
                if not (is_disk_full(error) and self._spares):
                    raise
            self._move_on()
        self._gathered, self.size = bytearray(), self.size + size

    def publish(self, position: int) -> None:
        remove_item(self._stores, position)  # A producer that was killed here may have left one.
        self._store.file(self._name).move_to(self._store.file(str(position)))

    def discard(self) -> None:
        for store in self._stores:
            store.file(self._name).remove()

    def _move_on(self) -> None:
        written, self._store = self._store.file(self._name), self._spares.pop(0)
        with suppress(FileNotFoundError):
            written.move_to(self._store.file(self._name))


def no_room() -> LimitError:
    return LimitError("the queue has no room for this item, even in the temporary directory; set max_bytes or TMPDIR")


def open_item(stores: list[Store], position: int) -> FileIO:
    for store in stores:
        with suppress(FileNotFoundError):
            return store.file(str(position)).open()
    raise CorruptDataError("the queue's files were deleted while it was in use")


def remove_item(stores: list[Store], position: int) -> None:
    for store in stores:
        store.file(str(position)).remove()


def read_item(file: FileIO) -> Any:
    size = os.fstat(file.fileno()).st_size
    if size >= _MAP_FROM_BYTES and has_spare_mappings():
        return decode_own(private_view(file.fileno(), writable=True))
    rest = content = memoryview(bytearray(size))
    while count := file.readinto(rest):
        rest = rest[count:]
    return decode_own(content)
