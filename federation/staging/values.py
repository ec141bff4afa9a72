"""The bytes of values: slices that wait to be acknowledged, and what was received. Reading checks them."""

from collections import deque
from collections.abc import Iterable
from contextlib import suppress

from blake3 import blake3
from crc32c import crc32c
from msgspec import Struct

from federation.codec.values import Views
from federation.errors import CorruptDataError
from federation.protocol.effects import Chore
from federation.protocol.rows import Received, ReceiveState, Row, StoredSlice, add_checksum
from federation.staging.assembly import Assembly, assemblies_in
from federation.staging.journal import Journal
from federation.storage.disk import disk_error, typed_errors
from federation.storage.store import StagedFile, Store
from federation.wire.compression import decompress
from federation.wire.envelope import fingerprint
from federation.wire.frames import Buffer, Slice

_DAMAGED = "the staged value was damaged in state_dir after it had arrived"

Extent = tuple[str, int, int]
"""A path, an offset and a size."""


class InMemory(Struct, frozen=True):
    readable: memoryview
    writable: memoryview


def slice_file(outbox: Store, frame: Slice) -> StagedFile:
    return outbox.file(f"{frame.attempt.hex()}.{frame.position}")


def store_slice(outbox: Store, frame: Slice, payload: Buffer) -> StoredSlice:
    file = slice_file(outbox, frame)
    try:
        file.write(0, payload)
    except OSError as error:
        with suppress(OSError):
            file.remove()
        raise disk_error(error, f"write in {outbox.folder}") from None
    return StoredSlice(frame, len(payload), crc32c(payload))


def value_file(inbox: Store, peer: str, attempt: bytes) -> StagedFile:
    """The peer is part of its name, so that one peer cannot write into another's value by reusing its attempt id."""
    return inbox.file(fingerprint(peer, attempt.hex())[:16].hex())


def checksum_of(stream: memoryview, stride: int) -> int:
    total = 0
    for position, start in enumerate(range(0, len(stream), stride or 1), 1):
        total = add_checksum(total, position, crc32c(stream[start : start + stride]))
    return total


class Values:
    def __init__(self, journal: Journal, inbox: Store, outbox: Store, bases: Store, *, is_grouped: bool) -> None:
        self._journal, self.inbox, self.outbox, self.bases = journal, inbox, outbox, bases
        self._is_grouped = is_grouped
        self.unsynced: list[Extent] = []
        """Of received values, oldest first."""
        self._spares: dict[bytes, deque[StagedFile]] = {}
        """By attempt, while it is being encoded: the files of its slices that are no longer needed."""
        self._unremoved: dict[str, StagedFile | Assembly] = {}

    def store_slice(self, frame: Slice, payload: Buffer) -> StoredSlice:
        """Writing over a spare file takes half the time. Call `end_storing` after the last slice."""
        spares = self._spares.setdefault(frame.attempt, deque())
        if len(payload) == frame.stride:
            try:
                (spare := spares.pop()).move_to(slice_file(self.outbox, frame))
            except IndexError:  # There is none.
                pass
            except OSError:
                self._remove_quietly(spare)
        return store_slice(self.outbox, frame, payload)

    def end_storing(self, attempt: bytes) -> None:
        self._remove_all(self._spares.pop(attempt, deque()))

    def remove_spares(self) -> None:
        """Call it now and then, since a value's source may stall."""
        for spares in list(self._spares.values()):
            self._remove_all(spares)

    def remove_again(self) -> None:
        """What could not be removed before."""
        for path in list(self._unremoved):
            if file := self._unremoved.pop(path, None):
                self._remove_quietly(file)

    def read_slice(self, stored: StoredSlice) -> bytes:
        try:
            if stored.is_inline:
                payload = self._journal.read_body(stored.key)
            else:
                payload = slice_file(self.outbox, stored.frame).read(0, stored.length)
        except OSError as error:
            raise disk_error(error, "read a slice in the sender's state_dir") from None
        if len(payload) != stored.length or crc32c(payload) != stored.checksum:
            raise CorruptDataError("a slice in the sender's state_dir is damaged")
        return payload

    def assembly(self, peer: str, attempt: bytes) -> Assembly:
        return Assembly(value_file(self.inbox, peer, attempt))

    def write(self, assembly: Assembly, offset: int, data: Buffer) -> None:
        self._unremoved.pop(assembly.file.path, None)  # The value is coming again.
        assembly.write(offset, data, may_sync=not self._is_grouped)
        self.unsynced.append((assembly.file.path, offset, len(data)))

    def digest_of(self, row: Received) -> tuple[bytes, int]:
        """Of a value that has all its slices. With its checksum."""
        assembly, digest, checksum = self.assembly(row.peer, row.attempt), blake3(), 0
        with typed_errors("read the value in state_dir"):
            for position, offset in enumerate(range(0, row.extent, row.stride), 1):
                data = assembly.read(offset, min(row.stride, row.extent - offset))
                digest.update(blake3(data).digest())
                checksum = add_checksum(checksum, position, crc32c(data))
        return digest.digest(), checksum

    def read_small(self, row: Received) -> bytes:
        """The stream of a received value that has no file."""
        try:
            body = self._journal.read_body(row.key)
        except OSError as error:
            raise disk_error(error, "read the staged value") from None
        if crc32c(body) != row.checksum:
            raise CorruptDataError(_DAMAGED)
        return body if len(body) == row.extent else bytes(decompress(memoryview(body), row.extent))

    def open(self, row: Received) -> Views:
        """A received value's stream. One that has pieces must have been put together."""
        if row.is_inline:
            return InMemory(view := memoryview(bytearray(self.read_small(row))), view)
        try:
            views = value_file(self.inbox, row.peer, row.attempt).map()
            if len(views.readable) == row.extent and checksum_of(views.readable, row.stride) == row.checksum:
                return views
        except FileNotFoundError:
            raise CorruptDataError("the staged value was deleted from state_dir") from None
        except OSError as error:
            raise disk_error(error, "read the staged value") from None
        raise CorruptDataError(_DAMAGED)

    def remove(self, rows: Iterable[StoredSlice | Received]) -> None:
        for row in rows:
            if isinstance(row, Received):
                self._remove_quietly(self.assembly(row.peer, row.attempt))
                continue
            spares = self._spares.get(row.frame.attempt, deque()) if row.length == row.frame.stride else deque()
            spares.append(slice_file(self.outbox, row.frame))
            # Asked afterwards, as its thread may just have ended.
            if self._spares.get(row.frame.attempt) is not spares:
                self._remove_all(spares)

    def dispose(self, chores: Iterable[tuple[Chore, StoredSlice | Received]]) -> None:
        for chore, row in chores:
            if isinstance(row, Received) or chore is Chore.REMOVE:
                self.remove([row])
            elif chore is Chore.REMOVE_BASE:
                self._remove_quietly(slice_file(self.bases, row.frame))
            else:
                file = slice_file(self.outbox, row.frame)
                try:
                    file.disk.move(file.path, slice_file(self.bases, row.frame).path)
                except OSError:
                    self._remove_quietly(file)

    def sweep(self, rows: list[Row]) -> None:
        """Remove the files that no live row names, and the slices that a crash left beyond their row's extent."""
        wanted = {slice_file(self.outbox, row.frame).path for row in rows if isinstance(row, StoredSlice)}
        received = [row for row in rows if isinstance(row, Received) and row.stride and not row.is_inline]
        wanted |= {value_file(self.inbox, row.peer, row.attempt).path for row in received}
        for file in [
            *map(self.outbox.file, self.outbox.names()),
            *map(self.bases.file, self.bases.names()),
            *map(self.inbox.file, sorted(assemblies_in(self.inbox))),
        ]:
            if file.path not in wanted:
                Assembly(file).remove()
        for row in received:
            if row.state is ReceiveState.PARTIAL:
                value_file(self.inbox, row.peer, row.attempt).cut_to(row.extent)

    def _remove_all(self, files: deque[StagedFile]) -> None:
        with suppress(IndexError):  # Another thread may be emptying it too.
            while True:
                self._remove_quietly(files.pop())

    def _remove_quietly(self, file: StagedFile | Assembly) -> None:
        try:
            file.remove()
        except OSError:
            self._unremoved[(file.file if isinstance(file, Assembly) else file).path] = file
