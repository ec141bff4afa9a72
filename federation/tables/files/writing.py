"""Writes a source as one file, or as a folder with a file per partition."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from federation.codec.arrow_metadata import range_index, with_range_index
from federation.codec.visible import visible
from federation.errors import ConfigError
from federation.tables.columnar import ColumnSource, EncodedColumns, size_of
from federation.tables.files.csv_writing import write_csv
from federation.tables.files.formats import WRITE_OPTIONS, format_of, given_options
from federation.tables.files.ipc import write_ipc
from federation.tables.files.location import AnyPath, Location
from federation.tables.files.parquet import write_parquet
from federation.tables.files.schemas import without_views
from federation.tables.files.source import BATCH_BYTES
from federation.tables.files.tsv import write_tsv
from federation.tables.held import with_named_index
from federation.tables.pair_columns import PairColumns
from federation.tables.source import RowRange, Source

_WRITERS: dict[str, Callable[..., None]] = {
    "parquet": write_parquet,
    "csv": write_csv,
    "tsv": write_tsv,
    "arrow": write_ipc,
}


def write_files(
    source: Source, span: RowRange, partition_rows: list[int], path: AnyPath, format: str | None, **options: Any
) -> None:
    target = Location.of(path)
    is_folder = os.fspath(path).endswith("/") or target.is_folder or not posixpath.splitext(target.path)[1]
    format = format_of(target, format or ("parquet" if is_folder else None), reading=False)
    write = partial(_WRITERS[format], **given_options(format, options, WRITE_OPTIONS))
    columns = with_named_index(source) if isinstance(source, ColumnSource) else PairColumns(source, span)
    read = partial(columns.batches, span)
    # A received table has only the categories that its sender chose to send.
    keeps = columns.keeps_categories or (isinstance(source, EncodedColumns) and span == (0, None))
    is_text = format in ("csv", "tsv")
    schema, shown = visible(columns.schema_of(span), read, keep_categories=keeps or is_text, joined=not is_text)
    if format != "arrow":
        schema, shown = pa.schema(map(_plain_field, schema), schema.metadata), map(_plain_batch, shown)
    batches = _Cutter(shown)
    try:
        if target.is_local:
            target.system.create_dir(posixpath.dirname(target.path))
        if not is_folder:
            write(target, schema, batches.take(sum(partition_rows)))
            return
        with _new_folder(target) as folder:
            for number, (start, stop) in enumerate(pairwise(accumulate(partition_rows, initial=0))):
                file = folder.at(f"{folder}/part-{number:06}.{format}")
                write(file, _schema_of_part(schema, start, stop), batches.take(stop - start))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
        raise ConfigError(
            f"{target}: format {format!r} cannot hold these columns ({type(error).__name__}); choose another"
        ) from None


def _plain_field(field: pa.Field) -> pa.Field:
    """Only Arrow's own format takes a dictionary of views."""
    return without_views(field) if pa.types.is_dictionary(field.type) else field


def _plain_batch(batch: pa.RecordBatch) -> pa.RecordBatch:
    fields = list(map(_plain_field, batch.schema))
    return batch if fields == list(batch.schema) else batch.cast(pa.schema(fields))


def _schema_of_part(schema: pa.Schema, start: int, stop: int) -> pa.Schema:
    index = range_index(schema)
    return with_range_index(schema, index._replace(labels=index.labels[start:stop])) if index else schema


class _Cutter:
    """Deals out one pass over the batches in small pieces, since a CSV source could only seek by scanning."""

    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._pieces = (piece for batch in batches for piece in _pieces(batch))
        self._rest: pa.RecordBatch | None = None

    def take(self, rows: int) -> Iterator[pa.RecordBatch]:
        while rows:
            batch = self._rest or next(self._pieces)
            piece, self._rest = batch[:rows], batch[rows:]
            rows -= piece.num_rows
            yield piece


def _pieces(batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
    rows = 1 + 2 * BATCH_BYTES * batch.num_rows // size_of(batch)
    return (batch.slice(start, rows) for start in range(0, batch.num_rows, rows))


@contextmanager
def _new_folder(target: Location) -> Iterator[Location]:
    if target.is_file or target.children():
        raise ConfigError(f"{target} already holds data, which would mix with these rows; remove it or choose another")
    # An existing folder may be a mount point, which no file can be renamed into.
    system, draft = target.system, (target.at(f"{target}/") if target.is_folder else target).draft()
    system.create_dir(draft.path)
    try:
        yield draft
        if target.is_local and not target.is_folder:
            system.move(draft.path, target.path)
        else:  # Object stores cannot rename a folder, and an existing one keeps its permissions.
            system.create_dir(target.path)
            with ExitStack() as undo:  # Some of the parts would pass for the whole table.
                for file in draft.children():
                    system.move(file.path, part := f"{target}/{posixpath.basename(file.path)}")
                    undo.callback(system.delete_file, part)
                undo.pop_all()
    finally:
        with suppress(OSError):
            system.delete_dir(draft.path)
