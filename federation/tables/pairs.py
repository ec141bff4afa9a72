"""Sources of key-value rows."""

from __future__ import annotations

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterator, MappingView
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import count, islice
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from federation.codec.contents import EVERYTHING, Contents
from federation.codec.layout import PairsEntry, Pickled, StreamWriter
from federation.codec.policy import Policy
from federation.codec.rows import Pair, read_pairs, write_batches, write_pairs
from federation.codec.tabular import Columns
from federation.codec.values import reported
from federation.errors import FederationError
from federation.tables.handing import Handout
from federation.tables.source import Partitioner, RowRange, Source, overlap
from federation.wire.frames import Buffer

if TYPE_CHECKING:
    import pyarrow as pa

_PIECE_BYTES = 1 << 20
_OWN = Policy(trust_code=True)


class PairSource(Source):
    def columns(self) -> Columns | None:
        return "key", "value"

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

    def _for_own_process(self) -> tuple[Any, ...] | None:
        return (HeldPairs, (list(self._pairs),)) if isinstance(self._pairs, MappingView) else None


class EncodedPairs(PairSource):
    """Batches in a stream, each decoded when it is reached."""

    is_encoded = True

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

    def _for_own_process(self) -> tuple[Any, ...]:
        handout, start = self._handout
        batches = [(rows, batch.moved_by(-start)) for rows, batch in self.batches]
        # The rows stay encoded, so the same names are allowed there. The callback belongs to the connection.
        return EncodedPairs, (handout, batches, Policy(self.policy.allow, self.policy.trust_code))

    @cached_property
    def _handout(self) -> tuple[Handout, int]:
        """The part of the stream that has the batches, and where it starts."""
        spans = [span for _, batch in self.batches for span in (batch.pickle, *batch.buffers)] or [(0, 0)]
        return Handout(self._stream[spans[0][0] : sum(spans[-1])]), spans[0][0]


class StreamedPairs(PairSource):
    """An iterator can be read only once, so it is copied to a temporary file, as far as anybody has asked.

    A send follows that copy. So one that fails or is cancelled loses no row, and several can run at once. The copy
    holds all of each row, so a batch with something that needs the sender's consent is encoded again for each send.
    """

    def __init__(self, pairs: Iterator[Pair]) -> None:
        self._file = _Spool()
        self._writer = StreamWriter(self._file)
        self._unread = write_batches(pairs, self._writer)
        self._batches: list[_Copied] = []
        self._copy: EncodedPairs | None = None
        self._is_broken = False
        self._pid, self._lock = os.getpid(), threading.RLock()

    def count(self) -> int:
        return self._copied().count()

    def rows(self, span: RowRange) -> Iterator[Pair]:
        return self._copied().rows(span)

    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> PairsEntry:
        if span != (0, None):
            return super().write_to(stream, span, partitioner)
        batches, numbers = [], count()
        while copied := self._batch_at(next(numbers)):
            rows, batch, stop, contents = copied
            start = batch.pickle[0]
            if contents.has_asked:
                content = memoryview(self._read(start, stop))
                batches += write_pairs(read_pairs(content, rows, batch.moved_by(-start), _OWN), stream)
                continue
            batches.append((rows, batch.moved_by(stream.begin() - start)))
            for offset in range(start, stop, _PIECE_BYTES):
                stream.write(self._read(offset, min(stop, offset + _PIECE_BYTES)))
            stream.contents.add_all(contents)
        return _entry(batches, partitioner)

    def _for_own_process(self) -> tuple[Any, ...]:
        return self._copied()._for_own_process()

    def _turn(self) -> AbstractContextManager[object]:
        """A finished copy needs no lock, which a fork may have left held."""
        if self._copy is not None:
            return nullcontext()
        if os.getpid() != self._pid:  # Its copy of the iterator may share a file's position, or shuffle anew.
            raise FederationError("this table's iterator belongs to another process; call count() before forking")
        return self._lock

    def _batch_at(self, number: int) -> _Copied | None:
        with self._turn():
            if self._copy is None and (number == len(self._batches) or self._is_broken):
                self._copy_batch()
            return self._batches[number] if number < len(self._batches) else None

    def _read(self, start: int, stop: int) -> bytes:
        with self._turn():
            return self._file.read(start, stop)

    def _copied(self) -> EncodedPairs:
        with self._turn():
            while self._copy is None:
                self._copy_batch()
            return self._copy

    def _copy_batch(self) -> None:
        if self._is_broken:
            raise FederationError("this table's iterator was left half read by an error; make a new table")
        self._is_broken, self._writer.contents = True, Contents(EVERYTHING)
        if batch := next(self._unread, None):
            self._batches.append(_Copied(*batch, self._writer.position, self._writer.contents))
            self._file.flush()
        else:
            self._copy = EncodedPairs(self._file.finish(), [each[:2] for each in self._batches], _OWN)
        self._is_broken = False


class _Copied(NamedTuple):
    rows: int
    batch: Pickled
    stop: int
    """Where it ends in the file."""
    contents: Contents


class _Spool:
    """A temporary file, which is made at the first write."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._mapped = memoryview(b"")

    def expect(self, size: int) -> None:
        pass

    def write(self, data: Buffer) -> None:
        if self._file is None:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        self._file.write(data)

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def read(self, start: int, stop: int) -> bytes:
        """Of what has been flushed. It leaves the file's position alone, for the next write."""
        if self._file is None:
            return bytes(self._mapped[start:stop])
        content = b""
        while start + len(content) < stop:  # One call reads at most 2 GiB.
            content += os.pread(self._file.fileno(), stop - start - len(content), start + len(content))
        return content

    def finish(self) -> memoryview:
        if self._file:
            self._mapped = memoryview(mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ))
            self._file.close()
            self._file = None
        return self._mapped


def _entry(batches: list[tuple[int, Pickled]], partitioner: Partitioner) -> PairsEntry:
    return PairsEntry(partitioner(sum(rows for rows, _ in batches)), batches)
