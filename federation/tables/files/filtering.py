"""The rows of files that pass `filter=`. Opening reads the columns that it names, to count those rows."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from federation.codec.arrow_arrays import Positions
from federation.codec.visible import rebuilt_batch
from federation.errors import ConfigError
from federation.tables.files.schemas import without_views
from federation.tables.files.source import DataFile, conformed, readable, rows_of

_UNFIT = pa.ArrowException, TypeError, ValueError, LookupError
_POSITION = "\0position"


class RowFilter:
    def __init__(self, given: Any) -> None:
        try:
            self._expression = given if isinstance(given, pc.Expression) else pq.filters_to_expression(given)
        except _UNFIT:
            raise ConfigError(
                "filter= must be a pyarrow.compute expression, or a list of conditions such as ('age', '>=', 18)"
            ) from None
        if "FieldPath(" in str(self._expression):
            raise ConfigError("filter= must give columns by name, not by position")

    def may_use(self, name: str) -> bool:
        return bool(name) and name in str(self._expression)

    def columns_in(self, schema: pa.Schema) -> list[str]:
        """Those without which it cannot be evaluated."""
        names = list(filter(self.may_use, schema.names))
        for name in list(names):
            others = [other for other in names if other != name]
            if self._passing_or_none(schema.empty_table().select(others)) is not None:
                names = others
        return names

    def files_that_may_pass(self, folders: dict[str, pa.Array]) -> Positions | None:
        """None unless the folders' values are all that it needs."""
        return self._passing_or_none(pa.table(folders)) if folders else None

    def passing(self, rows: pa.Table | pa.RecordBatch) -> Positions:
        if (positions := self._passing_or_none(pa.table(rows))) is None:
            raise ConfigError("filter= does not fit the table; check the names and types of its columns")
        return positions

    def _passing_or_none(self, table: pa.Table) -> Positions | None:
        from pyarrow import dataset  # It takes a while to import.

        try:
            table = table.cast(pa.schema(map(without_views, table.schema))) if table.num_columns else table
            numbered = dataset.dataset(table.append_column(_POSITION, pa.array(np.arange(len(table)))))
            positions: Positions = numbered.to_table([_POSITION], self._expression, use_threads=False)[0].to_numpy()
        except _UNFIT:  # Their text may quote the filter's values.
            return None
        return positions


def filtered(parts: Sequence[DataFile], rule: RowFilter, used: pa.Schema) -> list[DataFile]:
    """`used` has the columns of the rule. Files with no such rows are left out."""
    rule.passing(used.empty_table())
    every: list[DataFile] = [_Filtered(part, rule, used) for part in parts]
    return [part for part in every if part.rows] or every[:1]


class _Filtered(DataFile):
    def __init__(self, part: DataFile, rule: RowFilter, used: pa.Schema) -> None:
        self._part, self._rule, self._used = part, rule, used
        self.location, self.version, self.schema = part.location, part.version, part.schema
        starts = list(accumulate(part.block_rows(), initial=0))
        self._blocks = list(map(range, starts, starts[1:]))
        with readable(part.location):
            self._block_rows = [self._count(block) for block in self._blocks]
        self.rows = sum(self._block_rows)

    def block_rows(self) -> list[int]:
        return self._block_rows

    def read(self, wanted: range, names: list[str]) -> Iterator[pa.RecordBatch]:
        first_row, names = 0, [*names, *(name for name in self._used.names if name not in names)]
        for block, rows in zip(self._blocks, self._block_rows, strict=True):
            if rows and first_row < wanted.stop and first_row + rows > wanted.start:
                batches = (rebuilt_batch(batch, self._passing(batch)) for batch in self._part.read(block, names))
                yield from rows_of(batches, wanted, first_row)
            first_row += rows

    def _count(self, block: range) -> int:
        batches = self._part.read(block, self._used.names or self.schema.names[:1]) if block else ()
        return sum(len(self._passing(batch)) for batch in batches)

    def _passing(self, batch: pa.RecordBatch) -> Positions:
        used = batch.select(self._used.names)
        return self._rule.passing(conformed(used, self._used, self.location) if used.num_columns else used)
