"""Arrow IPC. Files (Feather 2) and streams are read; files are written."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from federation.codec.visible import rebuilt_batch
from federation.tables.files.location import Location
from federation.tables.files.source import DataFile, rows_of
from federation.tables.source import overlap

_FILE_MAGIC = b"ARROW1"


class IpcFile(DataFile):
    def __init__(self, location: Location) -> None:
        super().__init__(location)
        with self._open() as reader:
            self.schema = reader.schema
            self._batch_rows = [batch.num_rows for batch in _batches_from(reader, 0)]
        self.rows = sum(self._batch_rows)

    def block_rows(self) -> list[int]:
        return self._batch_rows

    def read(self, wanted: range, names: list[str]) -> Iterator[pa.RecordBatch]:
        skipped = first_row = 0
        while not overlap((wanted.start, wanted.stop), first_row, self._batch_rows[skipped]):
            first_row += self._batch_rows[skipped]
            skipped += 1
        with self._open() as reader:
            yield from rows_of(map(_validated, _batches_from(reader, skipped)), wanted, first_row)

    @contextmanager
    def _open(self) -> Iterator[pa.RecordBatchFileReader | pa.RecordBatchStreamReader]:
        open_file = pa.memory_map if self.location.is_local else self.location.system.open_input_file
        with open_file(self.location.path) as file:
            is_stream = file.read(len(_FILE_MAGIC)) != _FILE_MAGIC
            file.seek(0)
            yield pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)


def _batches_from(
    reader: pa.RecordBatchFileReader | pa.RecordBatchStreamReader, first: int
) -> Iterator[pa.RecordBatch]:
    if isinstance(reader, pa.RecordBatchFileReader):
        return map(reader.get_batch, range(first, reader.num_record_batches))
    return (batch for index, batch in enumerate(reader) if index >= first)


def _validated(batch: pa.RecordBatch) -> pa.RecordBatch:
    batch.validate(full=True)  # Arrow follows a damaged offset without looking.
    return batch


def write_ipc(location: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with location.create() as file, pa.ipc.new_file(file, schema, options=options) as writer:
        previous = None
        for batch in map(rebuilt_batch, batches):
            previous = batch if previous is None else _extending_dictionaries(previous, batch)
            writer.write_batch(previous)


def _extending_dictionaries(previous: pa.RecordBatch, batch: pa.RecordBatch) -> pa.RecordBatch:
    """Within a file a dictionary may grow, but not be replaced."""
    both = pa.Table.from_batches([previous.slice(0, 0), batch]).unify_dictionaries()
    return pa.RecordBatch.from_arrays([column.chunks[-1] for column in both.columns], schema=batch.schema)
