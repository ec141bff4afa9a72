"""Arrow batches with nothing in them but what their rows show. All columns pass through here on their way out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from federation.codec.arrow_arrays import Chooser, Mask, Path, Positions, keep_all, rebuilt
from federation.codec.arrow_metadata import trimmed

Reading = Callable[[], Iterable[pa.RecordBatch]]
"""Gives the same batches each time."""


def visible(schema: pa.Schema, read: Reading, *, keep_categories: bool) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Finding the dictionary entries that are in use takes a reading of its own."""
    columns = [] if keep_categories else [index for index, field in enumerate(schema) if _has_categories(field.type)]
    used = _UsedEntries()
    for batch in read() if columns else ():
        for index in columns:
            rebuilt(batch.column(index), None, used.note, (index,))
    schema = trimmed(schema, {schema.names[index]: used.most((index,)) for index in columns})
    choose = used.replay() if columns else keep_all
    return schema, (rebuilt_batch(batch, None, choose, schema) for batch in read())


def rebuilt_batch(
    batch: pa.RecordBatch, rows: Positions | None = None, choose: Chooser = keep_all, schema: pa.Schema | None = None
) -> pa.RecordBatch:
    if not batch.num_columns:  # Arrow would make it empty.
        return batch.slice(0, None if rows is None else len(rows)).replace_schema_metadata(schema and schema.metadata)
    columns = [rebuilt(column, rows, choose, (index,)) for index, column in enumerate(batch.columns)]
    return pa.RecordBatch.from_arrays(columns, schema=batch.schema if schema is None else schema)


def types_in(kind: pa.DataType) -> Iterator[pa.DataType]:
    """This one, and all within it."""
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from types_in(kind.storage_type)
    elif isinstance(kind, pa.DictionaryType):
        yield from types_in(kind.value_type)
    else:
        for index in range(kind.num_fields):
            yield from types_in(kind.field(index).type)


def _has_categories(kind: pa.DataType) -> bool:
    return any(isinstance(each, pa.DictionaryType) and not each.ordered for each in types_in(kind))


class _UsedEntries:
    """Batches in a row that share a dictionary go on sharing one, which keeps its categories in their order."""

    def __init__(self) -> None:
        self._masks: defaultdict[Path, list[Mask]] = defaultdict(list)
        self._latest: dict[Path, tuple[pa.Array, int]] = {}

    def note(self, path: Path, dictionary: pa.Array, used: Positions) -> None:
        if self._number(path, dictionary) == len(self._masks[path]):
            self._masks[path].append(np.zeros(len(dictionary), bool))
        self._masks[path][-1][used] = True

    def most(self, path: Path) -> int:
        return max((int(mask.sum()) for mask in self._masks[path]), default=0)

    def replay(self) -> Chooser:
        self._latest = {}
        return self._choose

    def _choose(self, path: Path, dictionary: pa.Array, used: Positions) -> Positions:
        masks, number = self._masks[path], self._number(path, dictionary)
        if number < len(masks) and len(masks[number]) == len(dictionary) and masks[number][used].all():
            return np.flatnonzero(masks[number])
        return np.unique(used)  # The second reading was not like the first.

    def _number(self, path: Path, dictionary: pa.Array) -> int:
        latest, number = self._latest.get(path, (None, -1))
        self._latest[path] = dictionary, (number := number + (latest is None or not latest.equals(dictionary)))
        return number
