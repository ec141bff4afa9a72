"""Key-value rows, pickled a batch at a time as a column of keys and a column of values.

A column of small arrays with one shape and dtype is packed into one array, which is many times faster to
pickle than its rows.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from federation.codec.layout import MAX_BATCH_ROWS, Pickled, StreamWriter, section
from federation.codec.libraries.numpy import is_raw
from federation.codec.pickling import write_object
from federation.codec.policy import Policy
from federation.codec.unpickling import read_object
from federation.errors import CorruptDataError, EncodingError

Pair = tuple[Any, Any]

_BATCH_BYTES = 2 << 20
_MAX_PACKED_ROW_BYTES = 64 << 10


def write_pairs(pairs: Iterable[Pair], stream: StreamWriter) -> list[tuple[int, Pickled]]:
    return list(write_batches(pairs, stream))


def write_batches(pairs: Iterable[Pair], stream: StreamWriter) -> Iterator[tuple[int, Pickled]]:
    """Yields each batch once it is written, with its number of rows."""
    rows, limit = iter(pairs), 1
    while True:
        keys, values = _next_batch(rows, limit)
        if not keys:
            return
        start = stream.begin()
        yield len(keys), write_object((_pack(keys), _pack(values)), stream)
        # The last batch's real size also covers rows whose bulk is nested out of `_next_batch`'s sight.
        limit = max(1, min(4 * limit, MAX_BATCH_ROWS, len(keys) * _BATCH_BYTES // stream.since(start)[1]))


def read_pairs(stream: memoryview, rows: int, batch: Pickled, policy: Policy) -> list[Pair]:
    # Copied, so that rows are writable and a change to one does not show in the next reading.
    buffers = [memoryview(bytearray(section(stream, span))) for span in batch.buffers]
    match read_object(section(stream, batch.pickle), buffers, policy):
        case (keys, values) if _is_column(keys, rows) and _is_column(values, rows):
            return list(zip(keys, values, strict=True))
    raise CorruptDataError("a batch of rows does not match the table's manifest")


def _next_batch(rows: Iterator[Pair], limit: int) -> tuple[list[Any], list[Any]]:
    keys, values, size = [], [], 0
    for row in rows:
        try:
            key, value = row
        except (TypeError, ValueError):
            raise EncodingError(f"a row must be a (key, value) pair, not this {type(row).__name__}") from None
        keys.append(key)
        values.append(value)
        size += value.nbytes if type(value) is np.ndarray else sys.getsizeof(value)
        if size >= _BATCH_BYTES or len(keys) == limit:
            break
    return keys, values


def _pack(column: list[Any]) -> Sequence[Any] | np.ndarray[Any, Any]:
    first = column[0]
    if (
        set(map(type, column)) == {np.ndarray}
        and first.ndim > 0
        and first.nbytes <= _MAX_PACKED_ROW_BYTES
        and is_raw(first)
        and len(set(map(attrgetter("shape", "dtype"), column))) == 1
    ):
        return np.array(column, dtype=first.dtype)
    return column


def _is_column(column: Any, rows: int) -> bool:
    is_sequence = type(column) is list or (type(column) is np.ndarray and column.ndim > 1)
    return is_sequence and len(column) == rows
