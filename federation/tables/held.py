"""The sources behind `Table.from_arrow`: a table in memory, a dataset, or a copy of a stream."""

import logging
import mmap
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from federation.codec.arrow_metadata import RangeIndex, range_index, with_index_column
from federation.codec.visible import rebuilt_batch
from federation.errors import ConfigError, CorruptDataError
from federation.storage.disk import typed_errors
from federation.tables.columnar import ColumnSource, within
from federation.tables.handing import Handout
from federation.tables.pair_columns import table_of
from federation.tables.source import RowRange

log = logging.getLogger(__name__)


def columns_of(data: Any) -> ColumnSource:
    if datasets := sys.modules.get("pyarrow.dataset"):
        if isinstance(data, datasets.Dataset):
            return with_named_index(DatasetColumns(data))
        if isinstance(data, datasets.Scanner):
            data = data.to_reader()
    if isinstance(data, pa.Table | pa.RecordBatch | pa.RecordBatchReader):
        _check_index(data.schema)
    if isinstance(data, pa.RecordBatchReader):
        return with_named_index(copied_to_disk(data.schema, _batches_of(data)))
    try:
        return with_named_index(HeldColumns(data if isinstance(data, pa.Table) else table_of(data)))
    except ConfigError:
        raise
    except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:  # Their text may quote a cell.
        raise ConfigError(
            f"this {type(data).__name__} does not make an Arrow table ({type(error).__name__}); its columns need "
            "different names, one length, and one type each"
        ) from None


def _check_index(schema: pa.Schema) -> None:
    """Sorting an Arrow table leaves its note of a range as it was, which would give each row another's id."""
    if (index := range_index(schema)) and index.name is not None:
        raise ConfigError(
            f"Arrow keeps the pandas index {index.name!r} only as a range, which may no longer fit the rows; "
            "pass the frame itself, make the Arrow table with preserve_index=True, or use Table.read for a file"
        )


def with_named_index(source: ColumnSource) -> ColumnSource:
    """A `RangeIndex` with a name holds ids, and so becomes a column like any other index."""
    if (index := range_index(source.schema)) is None or index.name is None:
        return source
    if len(index.labels) == source.count():
        return _WithIndex(source, index)
    log.warning("the pandas index %r is left out: Arrow noted it as a range, which no longer fits the rows", index.name)
    return source


def labels_array(labels: range) -> pa.Array:
    return pa.array(labels.start + labels.step * np.arange(len(labels)), pa.int64())


class HeldColumns(ColumnSource):
    def __init__(self, table: pa.Table) -> None:
        self._table, self.schema = table, table.schema

    def count(self) -> int:
        return int(self._table.num_rows)

    def batches(self, span: RowRange) -> Iterator[pa.RecordBatch]:
        return (part for _, part in within(self._table.to_batches(), span))


class _CopiedColumns(HeldColumns):
    """An Arrow IPC stream of our own."""

    def __init__(self, stream: memoryview) -> None:
        super().__init__(pa.ipc.open_stream(pa.py_buffer(stream)).read_all())
        self._handout = Handout(stream)

    def __reduce__(self) -> tuple[Any, ...]:
        """For the codec, which must not be given the stream."""
        return HeldColumns, (self._table,), {"keeps_categories": self.keeps_categories}

    def _for_own_process(self) -> tuple[Any, ...]:
        return _CopiedColumns, (self._handout,), {"keeps_categories": self.keeps_categories}


class DatasetColumns(ColumnSource):
    """Scanned anew at each use."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.schema = dataset, dataset.schema

    def count(self) -> int:
        return self._count

    def batches(self, span: RowRange) -> Iterator[pa.RecordBatch]:
        options: dict[str, Any] = {"batch_readahead": 1, "fragment_readahead": 1, "use_threads": False}
        scan: Any = getattr(getattr(self._dataset, "format", None), "default_fragment_scan_options", None)
        if getattr(scan, "pre_buffer", False):  # That keeps all that it has read of a Parquet file.
            scan.pre_buffer = False
            options["fragment_scan_options"] = scan
        with _scanning("dataset"):
            yield from (part for _, part in within(self._dataset.to_batches(**options), span))

    def _for_own_process(self) -> tuple[Any, ...] | None:
        try:
            pickle.dumps(self._dataset)
        except (TypeError, ValueError, pickle.PicklingError):  # As with one that is filtered, or in memory.
            return self._copy._for_own_process()
        return None

    @cached_property
    def _copy(self) -> ColumnSource:
        copy = copied_to_disk(self.schema, self.batches((0, None)))
        copy.keeps_categories = self.keeps_categories
        return copy

    @cached_property
    def _count(self) -> int:
        with _scanning("dataset"):
            return int(self._dataset.count_rows())


class _WithIndex(ColumnSource):
    def __init__(self, source: ColumnSource, index: RangeIndex) -> None:
        self._source, self._labels = source, index.labels
        self.schema, self.keeps_categories = with_index_column(source.schema, index.name), source.keeps_categories

    def count(self) -> int:
        return len(self._labels)

    def batches(self, span: RowRange) -> Iterator[pa.RecordBatch]:
        labels = self._labels[span[0] :]
        for batch in self._source.batches(span):
            yield pa.record_batch([*batch.columns, labels_array(labels[: len(batch)])], schema=self.schema)
            labels = labels[len(batch) :]


def copied_to_disk(schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> ColumnSource:
    """A reader can be read only once, and only until its caller closes it. The copy is mapped, not loaded."""
    with tempfile.TemporaryFile() as file:
        writer = pa.ipc.new_stream(file, schema)
        for batch in batches:
            with typed_errors("copy the reader's batches to the temporary folder"):
                writer.write_batch(rebuilt_batch(batch))
        writer.close()
        file.flush()
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return _CopiedColumns(memoryview(content))


def _batches_of(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    with _scanning("reader"):
        yield from reader


@contextmanager
def _scanning(what: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:  # Their text may quote a cell.
        raise CorruptDataError(
            f"the Arrow {what} failed with {type(error).__name__}; read it alone to see why"
        ) from None
