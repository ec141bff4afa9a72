"""Parquet, a batch at a time whatever the size of a row group."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from federation.errors import ConfigError
from federation.tables.columnar import size_of
from federation.tables.files.location import Location
from federation.tables.files.source import BATCH_BYTES, BATCH_ROWS, DataFile, readable, rows_of
from federation.tables.frames import leaves_of
from federation.tables.source import overlap

_ROW_GROUP_BYTES = 32 << 20
_MOST_NANOS = (1 << 63) - 1
_READ_BUFFER_BYTES = 64 << 10
_DICTIONARY_BYTES = 128 << 10
"""With Arrow's 1 MiB, most of a write goes on hashing values that never repeat, anew for each row group."""


class ParquetFile(DataFile):
    def __init__(self, location: Location, int96_unit: str = "ns") -> None:
        super().__init__(location)
        self._int96_unit = int96_unit
        with self._open() as file:
            self.schema = file.schema_arrow
            self._group_rows = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
            self._int96_paths = [column.path for column in file.schema if column.physical_type == "INT96"]
        self.rows = sum(self._group_rows)  # Some writers leave the file's own total at zero.

    def block_rows(self) -> list[int]:
        return self._group_rows

    def int96_needs(self, is_wanted: Callable[[str], bool]) -> set[str]:
        """ "us" if a wanted INT96 time lies beyond the years 1677 to 2262, and "ns" if one is finer than "us"."""
        names = [name for name in self.schema.names if is_wanted(name)]
        paths = [path for path in self._int96_paths if any(f"{path}.".startswith(f"{name}.") for name in names)]
        needs: set[str] = set()
        if paths:
            with readable(self.location), self._open("us") as coarse, self._open("ns") as fine:
                for micros, nanos in zip(_instants(coarse, paths), _instants(fine, paths), strict=True):
                    if (np.abs(micros) >= _MOST_NANOS // 1000).any():
                        needs.add("us")
                    if (micros * 1000 != nanos).any():  # Both overflow alike.
                        needs.add("ns")
        return needs

    def read(self, wanted: range, names: list[str]) -> Iterator[pa.RecordBatch]:
        columns = None if names == self.schema.names else names
        with self._open() as file:
            first_row = 0
            for index in range(file.num_row_groups):
                group = file.metadata.row_group(index)
                if overlap((wanted.start, wanted.stop), first_row, group.num_rows):
                    size = min(BATCH_ROWS, 1 + BATCH_BYTES * group.num_rows // max(1, group.total_byte_size))
                    yield from rows_of(file.iter_batches(size, [index], columns, use_threads=False), wanted, first_row)
                first_row += group.num_rows

    @contextmanager
    def _open(self, int96_unit: str | None = None) -> Iterator[pq.ParquetFile]:
        # Pre-buffering keeps all that was read, and with no buffer a column chunk is read whole.
        with self.location.system.open_input_file(self.location.path) as file:
            yield pq.ParquetFile(
                file,
                pre_buffer=False,
                buffer_size=_READ_BUFFER_BYTES,
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit or self._int96_unit,
            )


def open_parquets(locations: Sequence[Location], is_wanted: Callable[[str], bool]) -> list[ParquetFile]:
    """Spark's INT96 times have both a wider range and a finer grain than any one of Arrow's units."""

    def opened(location: Location, int96_unit: str) -> ParquetFile:
        with readable(location):
            return ParquetFile(location, int96_unit)

    files = [opened(location, "ns") for location in locations]
    needs = {unit: file.location for file in files for unit in file.int96_needs(is_wanted)}
    if len(needs) > 1:
        raise ConfigError(
            f"{needs['us']} has INT96 times beyond the years 1677 to 2262, and {needs['ns']} has some with "
            "nanoseconds; no unit holds both, so read them apart with columns="
        )
    return [opened(location, "us") for location in locations] if "us" in needs else files


def _instants(file: pq.ParquetFile, paths: list[str]) -> Iterator[NDArray[np.int64]]:
    for batch in file.iter_batches(BATCH_ROWS, columns=paths, use_threads=False):
        for leaf in chain.from_iterable(map(leaves_of, batch.columns)):
            if pa.types.is_timestamp(leaf.type):
                yield leaf.drop_null().view(pa.int64()).to_numpy()


def write_parquet(location: Location, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    with (
        location.create() as file,
        pq.ParquetWriter(file, schema, dictionary_pagesize_limit=_DICTIONARY_BYTES) as writer,
    ):
        group, size = [], 0
        for batch in batches:
            group.append(batch)
            size += size_of(batch)
            if size >= _ROW_GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group, schema))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group, schema))
