"""Arrow's data, each kind as a table in an IPC stream, which is validated in full and then read in place."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from federation.codec.arrow_metadata import range_index, with_range_index
from federation.codec.bulk import attach, claim
from federation.codec.columns import check_batch, read_batches, read_schema, write_columns
from federation.codec.contents import noted
from federation.codec.libraries import ONE_LAYOUT, Reducer, memo, require

_EVEN_ROWS = 1 << 16


def reducer_for(kind: type) -> Reducer | None:
    return next((reducer for base, reducer in _REDUCERS.items() if issubclass(kind, base)), None)


def _stream(schema: pa.Schema, batches: list[pa.RecordBatch]) -> tuple[Any]:
    read = partial(_evenly_cut, schema, batches) if ONE_LAYOUT in memo.get({}) else lambda: batches
    # No size is promised, since a slice's buffers say little about what IPC will write of them.
    return (attach(0, lambda stream: write_columns(schema, read, stream)),)


def _evenly_cut(schema: pa.Schema, batches: list[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    table = pa.Table.from_batches(batches, schema)
    for start in range(0, len(table), _EVEN_ROWS):
        yield from table.slice(start, _EVEN_ROWS).combine_chunks().to_batches()


def _rows(schema: pa.Schema, batches: list[pa.RecordBatch]) -> tuple[Any]:
    """A slice of a pandas frame's table still notes the index of the whole frame."""
    if (index := range_index(schema)) and len(index.labels) != sum(map(len, batches)):
        schema = with_range_index(schema, None)
    return _stream(schema, batches)


def _column(kind: pa.DataType, chunks: list[pa.Array]) -> tuple[Any]:
    schema = pa.schema([("", kind)])
    return _stream(schema, [pa.record_batch([chunk], schema=schema) for chunk in chunks])


def _read(data: memoryview) -> tuple[list[pa.RecordBatch], pa.Schema]:
    data = claim(data)
    batches = list(read_batches(data))
    for batch in batches:
        check_batch(batch)
    return batches, read_schema(data)


def build_table(data: memoryview) -> pa.Table:
    return noted(pa.Table.from_batches(*_read(data)))


def build_batch(data: memoryview) -> pa.RecordBatch:
    (batch,), _ = _read(data)
    return noted(batch)


def build_chunked_array(data: memoryview) -> pa.ChunkedArray:
    return pa.Table.from_batches(*_read(data)).column(0)


def build_array(data: memoryview) -> pa.Array:
    (batch,), _ = _read(data)
    return batch.column(0)


def build_scalar(array: pa.Array) -> pa.Scalar:
    require(isinstance(array, pa.Array), "Arrow scalar")
    return array[0]


def build_schema(data: memoryview) -> pa.Schema:
    return read_schema(claim(data))


def build_field(data: memoryview) -> pa.Field:
    return build_schema(data).field(0)


def build_type(data: memoryview) -> pa.DataType:
    return build_field(data).type


_REDUCERS: dict[type, Reducer] = {
    pa.Table: lambda table: (build_table, _rows(table.schema, table.to_batches())),
    pa.RecordBatch: lambda batch: (build_batch, _rows(batch.schema, [batch])),
    pa.ChunkedArray: lambda array: (build_chunked_array, _column(array.type, array.chunks)),
    pa.Array: lambda array: (build_array, _column(array.type, [array])),
    pa.Scalar: lambda scalar: (build_scalar, (pa.repeat(scalar, 1),)),
    pa.Schema: lambda schema: (build_schema, _stream(schema, [])),
    pa.Field: lambda field: (build_field, _stream(pa.schema([field]), [])),
    pa.DataType: lambda kind: (build_type, _column(kind, [])),
}
