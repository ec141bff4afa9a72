"""Arrow batches with nothing in them but what their rows show. All columns pass through here on their way out."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa

from federation.codec.arrow_arrays import KEEP_ALL, Chooser, Entries, Mask, Path, Positions, rebuilt
from federation.codec.arrow_metadata import trimmed

Reading = Callable[[], Iterable[pa.RecordBatch]]
"""Gives the same batches each time."""


def visible(schema: pa.Schema, read: Reading, *, keep_categories: bool) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Finding the dictionary entries that are in use takes a reading of its own."""
    columns = [] if keep_categories else [index for index, field in enumerate(schema) if _has_categories(field.type)]
    survey = _Survey()
    for batch in read() if columns else ():
        for index in columns:
            rebuilt(batch.column(index), None, survey, (index,))
    schema = trimmed(schema, {schema.names[index]: survey.most((index,)) for index in columns})
    choose = _Pruning(None if keep_categories else survey.used)
    return schema, (rebuilt_batch(batch, None, choose, schema) for batch in read())


def rebuilt_batch(
    batch: pa.RecordBatch, rows: Positions | None = None, choose: Chooser = KEEP_ALL, schema: pa.Schema | None = None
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


class _Numbering:
    """Batches in a row that share a dictionary go on sharing one, which keeps its categories in their order."""

    def __init__(self) -> None:
        self._latest: dict[Path, tuple[pa.Array, int]] = {}

    def number(self, path: Path, dictionary: pa.Array) -> int:
        latest, number = self._latest.get(path, (None, -1))
        if latest is None or not (_place_of(latest) == _place_of(dictionary) or latest.equals(dictionary)):
            number += 1
        self._latest[path] = dictionary, number
        return number


class _Survey(Chooser):
    """Notes the entries that are in use, in the first reading."""

    def __init__(self) -> None:
        self.used: defaultdict[Path, list[Mask]] = defaultdict(list)
        self._numbering = _Numbering()

    def entries(self, path: Path, array: pa.DictionaryArray, indices: pa.Array) -> Entries:
        if self._numbering.number(path, array.dictionary) == len(self.used[path]):
            self.used[path].append(np.zeros(len(array.dictionary), bool))
        self.used[path][-1][indices.drop_null().to_numpy()] = True
        return None, array.dictionary

    def most(self, path: Path) -> int:
        return max((int(mask.sum()) for mask in self.used[path]), default=0)


class _Pruning(Chooser):
    def __init__(self, used: defaultdict[Path, list[Mask]] | None) -> None:
        """None keeps all."""
        self._used, self._numbering = used, _Numbering()
        self._latest: dict[Path, tuple[int, Entries]] = {}

    def entries(self, path: Path, array: pa.DictionaryArray, indices: pa.Array) -> Entries:
        dictionary, mask = array.dictionary, None
        number = self._numbering.number(path, dictionary)
        if self._used is not None and not array.type.ordered:
            masks, used = self._used[path], indices.drop_null().to_numpy()
            # A dictionary within another was not surveyed, and a source may have changed.
            if number >= len(masks) or len(mask := masks[number]) != len(dictionary) or not mask[used].all():
                return self._only(dictionary, np.unique(used))
        if self._latest.get(path, (None,))[0] != number:
            self._latest[path] = number, self._only(dictionary, None if mask is None else np.flatnonzero(mask))
        return self._latest[path][1]

    def _only(self, dictionary: pa.Array, kept: Positions | None) -> Entries:
        kept = None if kept is None or len(kept) == len(dictionary) else kept
        return kept, rebuilt(dictionary, kept, KEEP_ALL if self._used is None else _Pruning(defaultdict(list)))


def _place_of(array: pa.Array) -> object:
    """The same only for the very same data. It spares comparing a large dictionary for each batch."""
    if array.type.num_fields:
        return object()
    return array.offset, len(array), [buffer and buffer.address for buffer in array.buffers()]
