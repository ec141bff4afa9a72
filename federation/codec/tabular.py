"""The columns and rows of each library's frames. A field within a column counts as one, named `column.field`."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any

Columns = tuple[str, ...]
Shape = tuple[Columns, int | None]
"""The rows are None for labels that may be data, such as the name of a row that was taken as a series."""

UNKNOWN_COLUMNS = ("*",)

_TREE_FIELDS = {
    *["left_child", "right_child", "feature", "threshold", "impurity", "n_node_samples", "weighted_n_node_samples"],
    *["value", "count", "feature_idx", "num_threshold", "missing_go_to_left", "left", "right", "gain", "depth"],
    *["is_leaf", "bin_threshold", "is_categorical", "bitset_idx", "idx_start", "idx_end", "radius"],
}
"""scikit-learn keeps the nodes of its trees in structured arrays."""


def describe(obj: Any) -> Shape | None:
    """None unless it has named columns."""
    describer = describer_for(type(obj))
    return describer(obj) if describer else None


def _find_describer(kind: type) -> Callable[[Any], Shape | None] | None:
    """By name, so that no library is imported for it."""
    names = (f"{str(base.__module__).partition('.')[0]}.{base.__name__}" for base in kind.__mro__)
    return next(filter(None, map(_DESCRIBERS.get, names)), None)


describer_for: Callable[[type], Callable[[Any], Shape | None] | None] = lru_cache(1024)(_find_describer)


def columns_of(schema: Any) -> Columns:
    """Of an Arrow schema. Row numbers that pandas added as a column are left out."""
    from federation.codec.arrow_metadata import range_index

    fields = [each for each in schema if not (each.name.startswith("__index_level_") and "int" in str(each.type)[:4])]
    index = range_index(schema)
    named_index = [_label(index.name)] if index and index.name is not None else []
    return *_paths(((field.name, field.type) for field in fields), _arrow_fields), *named_index


def _paths(fields: Iterable[tuple[str, Any]], fields_in: Callable[[Any], list[tuple[str, Any]]]) -> Iterator[str]:
    for name, kind in fields:
        yield from [f"{name}.{path}" for path in _paths(fields_in(kind), fields_in)] or [name]


def _arrow_fields(kind: Any) -> list[tuple[str, Any]]:
    """Through lists, maps and dictionaries, to the fields that somebody named."""
    if hasattr(kind, "extension_name"):
        return []
    if (inner := getattr(kind, "item_type", None) or getattr(kind, "value_type", None)) is not None:
        return _arrow_fields(inner)
    return [(kind.field(number).name, kind.field(number).type) for number in range(kind.num_fields)]


def _polars_fields(kind: Any) -> list[tuple[str, Any]]:
    if hasattr(kind, "inner"):
        return _polars_fields(kind.inner)
    return [(field.name, field.dtype) for field in getattr(kind, "fields", ())]


def _numpy_fields(dtype: Any) -> list[tuple[str, Any]]:
    return [(name, dtype.base[name]) for name in dtype.base.names or ()]


def _label(label: Any) -> str:
    return ".".join(map(str, label)) if isinstance(label, tuple) else str(label)


def _pandas(labels: Iterable[Any], index: Any) -> Shape:
    """An index is a column too, unless it is unnamed row numbers."""
    columns = list(map(_label, labels))
    for number, level in enumerate(getattr(index, "levels", [index])):
        if index.names[number] is not None:
            columns.append(_label(index.names[number]))
        elif level.dtype.kind not in "iu":
            columns.append(f"__index_level_{number}__")
    return tuple(columns), len(index)


def _pandas_series(series: Any) -> Shape | None:
    columns, _ = _pandas([] if series.name is None else [series.name], series.index)
    return (columns, None) if columns else None


def _pandas_index(index: Any) -> Shape | None:
    names = tuple(_label(name) for name in index.names if name is not None)
    return (names, None) if names else None


def _polars_series(series: Any) -> Shape | None:
    fields = [(series.name, series.dtype)] if series.name else _polars_fields(series.dtype)
    return (tuple(_paths(fields, _polars_fields)), len(series)) if fields else None


def _arrow_array(array: Any) -> Shape | None:
    fields = _arrow_fields(array.type)
    return (tuple(_paths(fields, _arrow_fields)), len(array)) if fields else None


def _numpy_array(array: Any) -> Shape | None:
    if not (names := array.dtype.names) or (_TREE_FIELDS.issuperset(names) and {"left_child", "is_leaf"} & {*names}):
        return None
    return tuple(_paths(_numpy_fields(array.dtype), _numpy_fields)), array.size


_DESCRIBERS: dict[str, Callable[[Any], Shape | None]] = {
    "pandas.DataFrame": lambda frame: _pandas(frame.columns, frame.index),
    "pandas.Series": _pandas_series,
    "pandas.Index": _pandas_index,
    "polars.DataFrame": lambda frame: (tuple(_paths(frame.schema.items(), _polars_fields)), frame.height),
    "polars.Series": _polars_series,
    "polars.LazyFrame": lambda plan: (UNKNOWN_COLUMNS, 0),  # It holds all that it starts from.
    "pyarrow.Table": lambda table: (columns_of(table.schema), table.num_rows),
    "pyarrow.RecordBatch": lambda batch: (columns_of(batch.schema), batch.num_rows),
    "pyarrow.Array": _arrow_array,
    "pyarrow.ChunkedArray": _arrow_array,
    "numpy.ndarray": _numpy_array,
}
