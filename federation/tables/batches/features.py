"""Which columns play which part, and how their Arrow data becomes numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from federation.errors import ConfigError, CorruptDataError
from federation.tables.batches.packing import Chunk
from federation.tables.columnar import ColumnSource, size_of

_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True)
class Features:
    sparse: list[str]
    dense: list[tuple[str, int]]
    """Each with its width."""
    labels: list[str]
    reserved: list[str]
    buckets: int | None

    def select(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """The columns in use, in slices small enough to queue."""
        names = [*self.sparse, *(name for name, _ in self.dense), *self.labels, *self.reserved]
        batch = batch.select(list(dict.fromkeys(names)))
        step = max(1, _CHUNK_BYTES * batch.num_rows // size_of(batch))
        return (batch.slice(start, step) for start in range(0, batch.num_rows, step))

    def convert(self, batch: pa.RecordBatch) -> Chunk:
        columns = {name: _plain(batch[name]) for name in batch.schema.names}
        dense, start = np.empty((batch.num_rows, sum(width for _, width in self.dense)), np.float32), 0
        for name, width in self.dense:
            _fill_dense(name, columns[name], dense[:, start : start + width])
            start += width
        for name in self.labels:
            if columns[name].null_count or _elements(columns[name]).null_count:
                raise CorruptDataError(f"the label {name!r} has a null; list it under reserved to let nulls through")
        return Chunk(
            [_sparse(name, columns[name], self.buckets) for name in self.sparse],
            dense,
            {name: columns[name] for name in self.labels},
            {name: columns[name] for name in self.reserved},
        )


def choose_features(
    source: ColumnSource,
    sparse: Sequence[str],
    dense: Sequence[str],
    labels: Sequence[str],
    reserved: Sequence[str],
    buckets: int | None,
) -> Features:
    schema = source.schema
    sparse, dense, labels, reserved = (
        [names] if isinstance(names, str) else list(names) for names in (sparse, dense, labels, reserved)
    )
    if not (sparse or dense or labels or reserved):
        reserved = schema.names
    for name in [*sparse, *dense, *labels, *reserved]:
        if schema.names.count(name) != 1:
            raise ConfigError(f"{name!r} must name one of the table's columns: {', '.join(schema.names)}")
    _check_types(schema, sparse, "sparse", "integers", pa.types.is_integer)
    _check_types(schema, dense, "dense", "numbers", _is_number)
    return Features(sparse, [(name, _width(source, name)) for name in dense], labels, list(reserved), buckets)


def _check_types(
    schema: pa.Schema, names: list[str], part: str, wanted: str, fits: Callable[[pa.DataType], bool]
) -> None:
    for name in names:
        kind = element = schema.field(name).type
        if _is_list(element):
            element = element.value_type
        if pa.types.is_dictionary(element):
            element = element.value_type
        if not (fits(element) or pa.types.is_null(element)):
            raise ConfigError(f"the {part} column {name!r} must hold {wanted} or lists of them, not {kind}")


def _is_number(kind: pa.DataType) -> bool:
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_decimal
    return any(test(kind) for test in tests)


def _is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _width(source: ColumnSource, name: str) -> int:
    kind = source.schema.field(name).type
    if not _is_list(kind):
        return 1
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size)
    # The first list of the whole table decides, so that all tasks agree.
    for batch in source.batches((0, None)):
        if len(lengths := batch[name].value_lengths().drop_null()):
            return int(lengths[0].as_py())
    return 0


def _plain(column: pa.Array) -> pa.Array:
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _elements(column: pa.Array) -> pa.Array:
    return _plain(column.flatten()) if _is_list(column.type) else column


def _sparse(name: str, column: pa.Array, buckets: int | None) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    ids, offsets = _elements(column), np.arange(len(column) + 1)
    if _is_list(column.type):
        np.cumsum(column.value_lengths().fill_null(0).to_numpy(), out=offsets[1:])
    if ids.null_count:
        kept_before = np.concatenate([[0], np.cumsum(ids.is_valid().to_numpy(zero_copy_only=False))])
        ids, offsets = ids.drop_null(), kept_before[offsets]
    values = (ids if ids.type == pa.uint64() else ids.cast(pa.int64())).to_numpy()
    if buckets:
        values = values % values.dtype.type(buckets)
    if values.dtype == np.uint64 and (values >> np.uint64(63)).any():
        raise CorruptDataError(f"the sparse column {name!r} has an id too large for int64; set buckets")
    return offsets, values.view(np.int64)


def _fill_dense(name: str, column: pa.Array, out: NDArray[np.float32]) -> None:
    width = out.shape[1]
    values = _elements(column).cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
    if _is_list(column.type):
        lengths = column.value_lengths().drop_null().to_numpy()
        if len(others := lengths[lengths != width]):
            raise CorruptDataError(f"the dense column {name!r} has lists of {width} and of {others[0]} numbers")
        if column.null_count:
            out[:] = np.nan
            out[column.is_valid().to_numpy(zero_copy_only=False)] = values.reshape(len(lengths), width)
            return
    out[:] = values.reshape(out.shape)
