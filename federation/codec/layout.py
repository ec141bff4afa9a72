"""How a value lies in its stream: `sections | manifest as MessagePack | u64 manifest length`.

The manifest comes last, so that a value can be sent while it is still being produced.
"""

from typing import IO, Annotated, Protocol

import msgspec

from federation.codec.contents import Contents
from federation.errors import CorruptDataError, LimitError
from federation.wire.frames import Buffer, Count

_ALIGNMENT = 64
_FOOTER_BYTES = 8
MAX_MANIFEST_BYTES = 64 << 20
MAX_BATCH_ROWS = 8192

Span = tuple[Count, Count]
"""Offset and size."""


class Pickled(msgspec.Struct, array_like=True, frozen=True):
    pickle: Span
    buffers: list[Span]
    classes: tuple[str, ...] = ()
    """Those that need allowing though the pickle does not name them. It serves only to make a refusal complete."""

    def moved_by(self, offset: int) -> "Pickled":
        pickle, *buffers = [(start + offset, size) for start, size in (self.pickle, *self.buffers)]
        return Pickled(pickle, buffers, self.classes)

    def shortened(self) -> object:
        """Without empty `classes`, so that a resumed job's repeat has the digest that was stored for it."""
        return self if self.classes else (self.pickle, self.buffers)


class PairsEntry(msgspec.Struct, array_like=True, frozen=True, tag="pairs"):
    partition_rows: list[Count]
    batches: list[tuple[Annotated[int, msgspec.Meta(ge=1, le=MAX_BATCH_ROWS)], Pickled]]
    """Each with its number of rows."""


class ColumnsEntry(msgspec.Struct, array_like=True, frozen=True, tag="columns"):
    partition_rows: list[Count]
    ipc_stream: Span


TableEntry = PairsEntry | ColumnsEntry


class Manifest(msgspec.Struct, array_like=True, frozen=True):
    root: Pickled
    tables: list[TableEntry]
    """The root's pickle refers to these by index."""


class Sink(Protocol):
    def expect(self, size: int) -> None: ...

    def write(self, data: Buffer) -> None: ...


class FileSink:
    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def expect(self, size: int) -> None:
        pass

    def write(self, data: Buffer) -> None:
        self._file.write(data)


class StreamWriter:
    """Knows its position, and is enough of a file for pickle and Arrow to write to."""

    closed = False

    def __init__(self, sink: Sink, position: int = 0, contents: Contents | None = None) -> None:
        self.sink = sink
        self.position = position
        self.contents = contents or Contents()

    def expect(self, size: int) -> None:
        self.sink.expect(size)

    def write(self, data: Buffer) -> int:
        view = memoryview(data)
        if view.nbytes:
            self.sink.write(view.cast("B"))
            self.position += view.nbytes
        return view.nbytes

    def begin(self) -> int:
        """Start a section, aligned so that arrays can be used where they lie."""
        if padding := -self.position % _ALIGNMENT:
            self.write(bytes(padding))
        return self.position

    def since(self, start: int) -> Span:
        return start, self.position - start

    def finish(self, manifest: Manifest) -> None:
        self.write(ending_of(manifest.root.shortened(), list(map(_shortened, manifest.tables))))


_encode, _decoder = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(Manifest)


def ending_of(root: object, tables: object) -> bytes:
    """The manifest with these fields, and its length."""
    if len(encoded := _encode((root, tables))) > MAX_MANIFEST_BYTES:
        raise LimitError("the value has so many buffers or batches that its manifest is larger than 64 MiB; split it")
    return encoded + len(encoded).to_bytes(_FOOTER_BYTES, "little")


def _shortened(entry: TableEntry) -> TableEntry:
    if isinstance(entry, ColumnsEntry):
        return entry
    return msgspec.structs.replace(entry, batches=[(rows, batch.shortened()) for rows, batch in entry.batches])


def read_manifest(stream: memoryview) -> Manifest:
    size = int.from_bytes(stream[-_FOOTER_BYTES:], "little")
    if size > MAX_MANIFEST_BYTES:
        raise CorruptDataError("the value's manifest is larger than 64 MiB")
    start = len(stream) - _FOOTER_BYTES - size
    if start < 0:
        raise CorruptDataError("the value's manifest points outside it")
    try:
        manifest = _decoder.decode(stream[start : start + size])
    except (ValueError, RecursionError, msgspec.DecodeError):
        raise CorruptDataError("the value's manifest is malformed") from None
    _check_apart(manifest, start)
    return manifest


def _check_apart(manifest: Manifest, end: int) -> None:
    """Bytes that two sections shared would be copied twice, or changed through one after a check of the other."""
    spans = [manifest.root.pickle, *manifest.root.buffers]
    for table in manifest.tables:
        if isinstance(table, ColumnsEntry):
            spans.append(table.ipc_stream)
        else:
            for _, batch in table.batches:
                spans += batch.pickle, *batch.buffers
    reached = 0
    for offset, size in spans:
        if offset < reached or offset % _ALIGNMENT or offset + size > end:
            raise CorruptDataError("the value's sections overlap, are misaligned or lie outside it")
        reached = offset + size


def section(stream: memoryview, span: Span) -> memoryview:
    offset, size = span
    if offset < 0 or offset + size > len(stream):
        raise CorruptDataError("the value's manifest points outside it")
    return stream[offset : offset + size]
