"""The table that users see."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from os import PathLike
from typing import TYPE_CHECKING, Any

from federation.codec.contents import Contents
from federation.codec.layout import PairsEntry, StreamWriter, TableEntry
from federation.codec.policy import Policy
from federation.codec.values import Opener, Tabular
from federation.engines import spark
from federation.errors import ConfigError, CorruptDataError, FederationError
from federation.tables.pairs import EncodedPairs, HeldPairs, PairSource, StreamedPairs
from federation.tables.source import RowRange, Source

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa

    from federation.tables.batches import Batch

MAX_PARTITIONS = 1_000_000

Distributor = Callable[[Source, list[tuple[int, int]]], Any]
"""Gives an engine's view of a source, from the start and stop of each partition's rows."""


class Table(Tabular):
    """Ordered rows in consecutive partitions, read as a stream. Make one with `read` or a `from_` method."""

    def __init__(self, source: Source, partitions: int | list[int], span: RowRange = (0, None)) -> None:
        """`partitions` is the rows in each, or how many there are to share the rows evenly."""
        self._source: Source | None = source
        self._partitions, self._span = partitions, span
        self._distribute: Distributor | None = None
        self._on_release: Callable[[], None] | None = None
        number = len(partitions) if type(partitions) is list else partitions
        if type(number) is not int or not 1 <= number <= MAX_PARTITIONS:
            raise ConfigError(f"partitions must be a whole number from 1 to {MAX_PARTITIONS:,}")

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[Any, Any]] | Mapping[Any, Any], partitions: int = 4) -> Table:
        """Key-value rows. An iterator is read when the table is first used, and may be larger than memory."""
        rows = pairs.items() if isinstance(pairs, Mapping) else pairs
        return cls(HeldPairs(rows) if isinstance(rows, Collection) else StreamedPairs(iter(rows)), partitions)

    @classmethod
    def from_arrow(cls, table_or_dataframe: Any, partitions: int = 4, *, keep_categories: bool = False) -> Table:
        """Columns, from a pandas or polars frame, a dict, or an Arrow table, batch, dataset, scanner or reader.

        With `keep_categories`, categories that no row uses are sent and written too.
        """
        from federation.tables.held import columns_of

        source = columns_of(table_or_dataframe)
        source.keeps_categories = keep_categories
        return cls(source, partitions)

    @staticmethod
    def from_spark(rdd_or_dataframe: Any) -> Table:
        """An RDD of pairs or a DataFrame, which its executors encode and publish when the table is sent."""
        table: Table = spark().table_from(rdd_or_dataframe)
        return table

    @classmethod
    def read(
        cls,
        paths: str | PathLike[str] | Iterable[str | PathLike[str]],
        *,
        format: str | None = None,
        columns: Sequence[str] | None = None,
        filter: Any = None,
        partitions: int | None = None,
        keep_categories: bool = False,
        names: Sequence[str] | None = None,
        delimiter: str | None = None,
        quoting: str | None = None,
        encoding: str | None = None,
        skip_rows: int | None = None,
        skip_after_header: int | None = None,
        skip_footer: int | None = None,
        decimal: str | None = None,
        date_format: str | None = None,
        null_values: Sequence[str] | None = None,
        column_types: Mapping[str, pa.DataType | str] | None = None,
        escape_formulas: bool | None = None,
        max_row_bytes: int | None = None,
    ) -> Table:
        """Columns streamed from Parquet, CSV, indexed TSV or Arrow files, or a Delta Lake, Iceberg or Hudi table.

        `paths` is a file, a folder, comma-separated globs or a list of those. By default each of several files is a
        partition, and a lone file makes four. `filter` is a `pyarrow.compute` expression, or a list of conditions such
        as `("age", ">=", 18)`. `names` is for CSV and TSV, and the options after it are for CSV.
        """
        from federation.tables.files.reading import open_files
        from federation.tables.files.source import FileColumns

        source = open_files(
            paths,
            format,
            columns,
            filter,
            names=names,
            delimiter=delimiter,
            quoting=quoting,
            encoding=encoding,
            skip_rows=skip_rows,
            skip_after_header=skip_after_header,
            skip_footer=skip_footer,
            decimal=decimal,
            date_format=date_format,
            null_values=null_values,
            column_types=column_types,
            escape_formulas=escape_formulas,
            max_row_bytes=max_row_bytes,
        )
        source.keeps_categories = keep_categories
        if partitions is None:
            return cls(source, source.rows_per_file if isinstance(source, FileColumns) and source.files[1:] else 4)
        if type(partitions) is not int:
            raise ConfigError("partitions must be a whole number")
        return cls(source, partitions)

    @property
    def partitions(self) -> int:
        return len(self._partitions) if isinstance(self._partitions, list) else self._partitions

    @property
    def schema(self) -> pa.Schema:
        """That of `to_arrow`. For pairs, finding it takes a reading of the rows."""
        from federation.tables.columnar import ColumnSource
        from federation.tables.pair_columns import PairColumns

        source = self._rows
        return (source if isinstance(source, ColumnSource) else PairColumns(source, self._span)).schema_of(self._span)

    def count(self) -> int:
        start, stop = self._span
        return (self._rows.count() if stop is None else stop) - start

    def collect(self) -> Iterator[Any]:
        """Every row in order: a `(key, value)` pair, or a dict for a columnar table."""
        return self._rows.rows(self._span)

    def __iter__(self) -> Iterator[Any]:
        return self.collect()

    def partition(self, index: int) -> Table:
        """One partition, as a table of its own."""
        if not -self.partitions <= index < self.partitions:
            raise IndexError(f"partition {index} of a table with {self.partitions}")
        sizes = self._partition_rows(self.count())
        start = self._span[0] + sum(sizes[:index])
        part = Table(self._rows, 1, (start, start + sizes[index]))
        part._distribute = self._distribute
        return part

    def to_arrow(self) -> pa.Table:
        """Pairs become the columns `key` and `value`."""
        return self._rows.to_arrow(self._span)

    def to_pandas(self) -> pd.DataFrame:
        """Integers that a float would change stay integers, also beside a null."""
        from federation.tables.frames import frame_of_columns, frame_of_pairs

        source = self._rows
        return frame_of_pairs(self.collect()) if isinstance(source, PairSource) else frame_of_columns(self.to_arrow())

    def to_spark(self) -> Any:
        """An RDD of pairs or a DataFrame with the same partitions, which the executors read until `release`."""
        source = self._rows
        if self._distribute is None:
            raise ConfigError("to_spark needs a table that was fetched with get(..., engine=spark)")
        return self._distribute(source, self._partition_spans())

    def write(
        self, path: str | PathLike[str], *, format: str | None = None, escape_formulas: bool | None = None
    ) -> None:
        """One file, in the format of its suffix. A path with no suffix becomes a folder with a file per partition."""
        from federation.tables.files.writing import write_files

        partition_rows = self._partition_rows(self.count())
        write_files(self._rows, self._span, partition_rows, path, format, escape_formulas=escape_formulas)

    def batches(
        self,
        batch_size: int,
        *,
        sparse: Sequence[str] = (),
        dense: Sequence[str] = (),
        labels: Sequence[str] = (),
        reserved: Sequence[str] = (),
        buckets: int | None = None,
        task_index: int = 0,
        task_num: int = 1,
        epochs: int | None = 1,
        drop_remainder: bool = False,
        workers: int = 1,
        shuffle: bool = False,
        seed: int | None = None,
    ) -> Generator[Batch, None, None]:
        """Training batches of numpy arrays, which `workers` processes prepare ahead of the loop."""
        from federation.tables.batches import iterate_batches

        return iterate_batches(
            self._rows,
            self._span,
            self._partition_spans,
            batch_size,
            sparse=sparse,
            dense=dense,
            labels=labels,
            reserved=reserved,
            buckets=buckets,
            task_index=task_index,
            task_num=task_num,
            epochs=epochs,
            drop_remainder=drop_remainder,
            workers=workers,
            shuffle=shuffle,
            seed=seed,
        )

    def release(self) -> None:
        """Let go of the rows now, rather than when the table is collected."""
        self._source = None
        if self._on_release:
            self._on_release()

    def __getstate__(self) -> dict[str, Any]:
        """An engine's hold on the rows stays with the process that fetched them."""
        return vars(self) | {"_distribute": None, "_on_release": None}

    def __repr__(self) -> str:
        return f"<Table with {self.partitions} partitions>"

    @property
    def _rows(self) -> Source:
        if self._source is None:
            raise FederationError("this table was released")
        return self._source

    @property
    def _known_partitions(self) -> int:
        """Zero if finding out would mean computing the table."""
        return self.partitions

    def _partition_rows(self, total: int) -> list[int]:
        if isinstance(self._partitions, list):
            return self._partitions
        each, extra = divmod(total, self._partitions)
        return [each + (index < extra) for index in range(self._partitions)]

    def _partition_spans(self) -> list[tuple[int, int]]:
        return list(pairwise(accumulate(self._partition_rows(self.count()), initial=self._span[0])))

    def _write_to(self, stream: StreamWriter) -> TableEntry:
        if (columns := self._rows.columns()) is not None:
            stream.contents.add_table(columns, rows=0)  # First, so that forbidden ones are not read to the end.
        entry = self._rows.write_to(stream, self._span, self._partition_rows)
        if columns is not None:
            stream.contents.add_table(columns, sum(entry.partition_rows), count=0)
        return entry

    def _add_to(self, contents: Contents) -> None:
        """For a received table. Pairs may be the chunks of a file, and have no names of their own to tell."""
        if not isinstance(self._rows, PairSource):
            contents.add_table(self._rows.columns() or (), self.count())

    def _opener(self) -> Opener[Table]:
        return open_received

    def _attach(self, distribute: Distributor, on_release: Callable[[], None]) -> None:
        """Let an engine read this received table."""
        self._distribute, self._on_release = distribute, on_release


def open_received(entry: TableEntry, stream: memoryview, policy: Policy) -> Table:
    source: Source
    if isinstance(entry, PairsEntry):
        source = EncodedPairs(stream, entry.batches, policy)
    else:
        from federation.tables.columnar import EncodedColumns

        source = EncodedColumns(stream, entry.ipc_stream, policy)
    if source.count() != sum(entry.partition_rows) or not 1 <= len(entry.partition_rows) <= MAX_PARTITIONS:
        raise CorruptDataError("a table's partitions do not add up to its rows")
    return Table(source, entry.partition_rows)
