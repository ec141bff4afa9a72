"""Tables as pandas frames. Left to themselves, pyarrow and pandas turn integers beside a null into floats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import pyarrow.compute as pc

from federation.codec.arrow_metadata import index_columns, trimmed

if TYPE_CHECKING:
    import pandas as pd

LARGEST_EXACT = 1 << 53
"""A float holds every integer up to here."""


def frame_of_pairs(pairs: Iterable[tuple[Any, Any]]) -> pd.DataFrame:
    import pandas as pd

    rows = list(pairs)
    frame = pd.DataFrame(rows, columns=["key", "value"])
    for position, dtype in enumerate(frame.dtypes):
        values = [row[position] for row in rows] if dtype.kind in "fc" else []
        if any(isinstance(value, Integral) and abs(int(value)) > LARGEST_EXACT for value in values):
            frame.isetitem(position, pd.Series(values, dtype=object))
    return frame


def frame_of_columns(table: pa.Table) -> pd.DataFrame:
    """Only a table that floats would change gets other dtypes than pyarrow gives it."""
    import pandas as pd

    if not any(map(_would_change, table.columns)):
        return table.to_pandas()
    frame, indexes = table.to_pandas(integer_object_nulls=True), index_columns(trimmed(table.schema))
    columns = [column for name, column in zip(table.schema.names, table.columns, strict=True) if name not in indexes]
    for position, column in enumerate(columns):
        if _is_integer_with_nulls(column) and pd.api.types.is_object_dtype(frame.dtypes.iloc[position]):
            frame.isetitem(position, _nullable(column))
    if len(indexes) == frame.index.nlevels:
        levels = [
            _nullable(table[name]) if _is_integer_with_nulls(table[name]) else frame.index.get_level_values(number)
            for number, name in enumerate(indexes)
        ]
        index = pd.MultiIndex.from_arrays(levels) if len(levels) > 1 else pd.Index(levels[0])
        frame.index = index.set_names(frame.index.names)
    return frame


def _is_integer_with_nulls(column: pa.ChunkedArray) -> bool:
    return bool(pa.types.is_integer(column.type) and column.null_count)


def _nullable(integers: pa.ChunkedArray) -> Any:
    import pandas as pd

    return pd.api.types.pandas_dtype(str(integers.type).replace("int", "Int").replace("u", "U")).__from_arrow__(
        integers
    )


def leaves_of(array: pa.Array) -> Iterator[pa.Array]:
    """The arrays of plain values within a nested one."""
    if isinstance(array, pa.ExtensionArray):
        yield from leaves_of(array.storage)
    elif isinstance(array, pa.StructArray):
        for field in array.flatten():
            yield from leaves_of(field)
    elif isinstance(array, pa.DictionaryArray):
        yield from leaves_of(array.dictionary)
    elif array.type.num_fields and hasattr(array, "values"):
        yield from leaves_of(array.values)
    else:
        yield array


def _would_change(column: pa.ChunkedArray) -> bool:
    if not (column.null_count or pa.types.is_nested(column.type)):
        return False
    leaves = (leaf for chunk in column.chunks for leaf in leaves_of(chunk) if leaf.type in (pa.int64(), pa.uint64()))
    return any(abs(bound or 0) > LARGEST_EXACT for leaf in leaves for bound in pc.min_max(leaf).as_py().values())
