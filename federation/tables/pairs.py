"""Sources of key-value rows."""

from __future__ import annotations

import mmap
import tempfile
import threading
from collections.abc import Collection, Iterator
from itertools import islice
from typing import IO, TYPE_CHECKING

from federation.codec.layout import PairsEntry, Pickled, StreamWriter
from federation.codec.policy import Policy
from federation.codec.rows import Pair, read_pairs, write_pairs
from federation.codec.values import reported
from federation.errors import FederationError
from federation.tables.source import Partitioner, RowRange, Source, overlap
from federation.wire.frames import Buffer

if TYPE_CHECKING:
    import pyarrow as pa


class PairSource(Source):
    def to_arrow(self, span: RowRange) -> pa.Table:
        from federation.tables.pair_columns import PairColumns

        return PairColumns(HeldPairs(list(self.rows(span))), (0, None)).to_arrow((0, None))

    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> PairsEntry:
        return _entry(write_pairs(self.rows(span), stream), partitioner)


class HeldPairs(PairSource):
    def __init__(self, pairs: Collection[Pair]) -> None:
        self._pairs = pairs

    def count(self) -> int:
        return len(self._pairs)

    def rows(self, span: RowRange) -> Iterator[Pair]:
        return islice(self._pairs, *span)


class EncodedPairs(PairSource):
    """Batches in a stream, each decoded when it is reached."""

    def __init__(self, stream: memoryview, batches: list[tuple[int, Pickled]], policy: Policy) -> None:
        self._stream, self.batches, self.policy = stream, batches, policy

    def count(self) -> int:
        return sum(rows for rows, _ in self.batches)

    def rows(self, span: RowRange) -> Iterator[Pair]:
        first_row = 0
        for rows, batch in self.batches:
            if wanted := overlap(span, first_row, rows):
                with reported(self.policy):
                    pairs = read_pairs(self._stream, rows, batch, self.policy)
                yield from pairs[wanted.start : wanted.stop]
            first_row += rows


class StreamedPairs(PairSource):
    """An iterator can be read only once, so its first reading is also copied to a temporary file."""

    def __init__(self, pairs: Iterator[Pair]) -> None:
        self._unread: Iterator[Pair] | None = pairs
        self._copy: EncodedPairs | None = None
        self._lock = threading.RLock()

    def count(self) -> int:
        return self._copied().count()

    def rows(self, span: RowRange) -> Iterator[Pair]:
        return self._copied().rows(span)

    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> PairsEntry:
        with self._lock:
            if self._unread is not None and span == (0, None):
                return _entry(self._read(self._unread, stream), partitioner)
        return super().write_to(stream, span, partitioner)

    def _copied(self) -> EncodedPairs:
        with self._lock:
            if self._unread is not None:
                self._read(self._unread, None)
            if self._copy is None:
                raise FederationError("this table's iterator was left half read by an error; make a new table")
            return self._copy

    def _read(self, pairs: Iterator[Pair], also: StreamWriter | None) -> list[tuple[int, Pickled]]:
        self._unread = None
        start = also.begin() if also else 0
        with tempfile.TemporaryFile() as file:
            file.seek(start)  # So that the batches lie at the same offsets in both.
            batches = write_pairs(pairs, StreamWriter(_Tee(file, also), start))
            file.flush()
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if batches else b""
        self._copy = EncodedPairs(memoryview(content), batches, Policy(trust_code=True))
        return batches


class _Tee:
    def __init__(self, file: IO[bytes], also: StreamWriter | None) -> None:
        self._file, self._also = file, also

    def expect(self, size: int) -> None:
        if self._also:
            self._also.expect(size)

    def write(self, data: Buffer) -> None:
        self._file.write(data)
        if self._also:
            self._also.write(data)


def _entry(batches: list[tuple[int, Pickled]], partitioner: Partitioner) -> PairsEntry:
    return PairsEntry(partitioner(sum(rows for rows, _ in batches)), batches)
