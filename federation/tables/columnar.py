"""Sources of Arrow columns."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa

from federation.codec.arrow_metadata import range_index, with_range_index
from federation.codec.columns import check_batch, read_batches, read_schema, write_columns
from federation.codec.layout import ColumnsEntry, Span, StreamWriter, section
from federation.codec.policy import Policy
from federation.codec.tabular import Columns, columns_of
from federation.codec.values import reported
from federation.tables.handing import Handout
from federation.tables.source import Partitioner, RowRange, Source, overlap

_ROWS_PER_CONVERSION = 4096


class ColumnSource(Source):
    schema: pa.Schema
    keeps_categories = False
    """Whether dictionary entries that no row uses may leave."""

    @abstractmethod
    def batches(self, span: RowRange) -> Iterator[pa.RecordBatch]: ...

    def columns(self) -> Columns:
        return columns_of(self.schema)

    def schema_of(self, span: RowRange) -> pa.Schema:
        """A pandas `RangeIndex` in its metadata is cut to these rows."""
        if (index := range_index(self.schema)) is None:
            return self.schema
        if len(index.labels) != self.count():
            return with_range_index(self.schema, None)
        labels = index.labels[slice(*span)]
        return self.schema if labels == index.labels else with_range_index(self.schema, index._replace(labels=labels))

    def rows(self, span: RowRange) -> Iterator[dict[str, Any]]:
        for batch in self.batches(span):
            for start in range(0, batch.num_rows, _ROWS_PER_CONVERSION):
                yield from batch.slice(start, _ROWS_PER_CONVERSION).to_pylist()

    def to_arrow(self, span: RowRange) -> pa.Table:
        return pa.Table.from_batches(list(self.batches(span)), self.schema_of(span))

    def write_to(self, stream: StreamWriter, span: RowRange, partitioner: Partitioner) -> ColumnsEntry:
        read = partial(self.batches, span)
        where, rows = write_columns(self.schema_of(span), read, stream, keep_categories=self.keeps_categories)
        return ColumnsEntry(partitioner(rows), where)


class EncodedColumns(ColumnSource):
    """An Arrow IPC stream from a peer, used where it lies."""

    is_encoded = True

    def __init__(self, stream: memoryview, where: Span, policy: Policy) -> None:
        self.data, self.where, self._policy = section(stream, where), where, policy
        self.schema = read_schema(self.data)
        self._rows = sum(batch.num_rows for batch in read_batches(self.data))
        self._checked: set[int] = set()
        self._handout = Handout(self.data)

    def count(self) -> int:
        return self._rows

    def batches(self, span: RowRange) -> Iterator[pa.RecordBatch]:
        batches = list(read_batches(self.data))
        for index, part in within(batches, span):
            if index not in self._checked:
                with reported(self._policy):
                    check_batch(batches[index])
                self._checked.add(index)
            yield part

    def _for_own_process(self) -> tuple[Any, ...]:
        return EncodedColumns, (self._handout, (0, len(self.data)), Policy())


def size_of(batch: pa.RecordBatch) -> int:
    """About. In pyarrow 21, `nbytes` raises for the views that polars makes."""
    return int(pa.ipc.get_record_batch_size(batch))


def within(batches: Iterable[pa.RecordBatch], span: RowRange) -> Iterator[tuple[int, pa.RecordBatch]]:
    """The parts of the batches that lie in `span`, each with its batch's index."""
    first_row = 0
    for index, batch in enumerate(batches):
        if wanted := overlap(span, first_row, batch.num_rows):
            yield index, batch.slice(wanted.start, len(wanted))
        first_row += batch.num_rows
        if span[1] is not None and first_row >= span[1]:
            return
