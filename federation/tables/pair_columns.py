"""Python's values as Arrow columns. pyarrow's own choice of a type may change them, as a date does a later datetime."""

import sys
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from itertools import chain, islice
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa

from federation.errors import ConfigError
from federation.tables.columnar import ColumnSource
from federation.tables.frames import LARGEST_EXACT
from federation.tables.source import RowRange, Source

_ROWS_PER_BATCH = 1024
_UNFIT = pa.ArrowException, OverflowError, TypeError, ValueError, RecursionError
_ADVICE = "these pairs cannot be written as columns: the keys must share one Arrow type, and so must the values"
_FAMILIES: dict[str, tuple[type, ...]] = {
    "booleans": (bool, np.bool_),
    "durations": (timedelta, np.timedelta64),
    "integers": (int, np.integer),
    "floats": (float, np.floating),
    "decimals": (Decimal,),
    "text": (str,),
    "bytes": (bytes, bytearray, memoryview),
    "datetimes": (datetime, np.datetime64),
    "dates": (date,),
    "times": (time,),
    "lists": (list, tuple, set, np.ndarray),
    "dicts": (dict,),
}
"""A value is of the first that fits."""
_PANDAS_NULLS = "NAType", "NaTType"
_MIXTURES = {"integers", "floats"}, {"integers", "decimals"}


class PairColumns(ColumnSource):
    """Key-value rows as the columns `key` and `value`."""

    def __init__(self, pairs: Source, span: RowRange) -> None:
        """Reads `span` through once, since a late row may widen a type."""
        self._pairs = pairs
        surveys = {"key": _Survey(), "value": _Survey()}
        try:
            for columns in self._columns(span):
                for name, values in columns.items():
                    surveys[name].see(values)
            self.schema = pa.schema({name: survey.type() for name, survey in surveys.items()})
        except _MixtureError as error:
            raise ConfigError(f"{_ADVICE}, but one holds {error}") from None
        except _UNFIT:
            raise ConfigError(_ADVICE) from None

    def count(self) -> int:
        return self._pairs.count()

    def batches(self, span: RowRange) -> Iterator[pa.RecordBatch]:
        for columns in self._columns(span):
            try:
                batch = pa.record_batch(columns, schema=self.schema)
            except _UNFIT:
                raise ConfigError(_ADVICE) from None
            yield batch

    def _columns(self, span: RowRange) -> Iterator[dict[str, list[Any]]]:
        rows = self._pairs.rows(span)
        while some := list(islice(rows, _ROWS_PER_BATCH)):
            yield {"key": [key for key, _ in some], "value": [value for _, value in some]}


def table_of(data: Any) -> pa.Table:
    """As `pyarrow.table`, but for the columns of Python's values in a dict or a pandas frame."""
    if isinstance(data, dict):
        return pa.table(
            {
                name: pa.array(each, _type_of(name, each)) if _holds_objects(each) else each
                for name, each in data.items()
            }
        )
    if not ((pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame)):
        return pa.table(data)
    frame, own = data.copy(deep=False), {}
    for position, (name, column) in enumerate(data.items()):
        kind = _type_of(name, column) if _holds_objects(column) else None
        if kind is not None and kind != pa.infer_type(column.to_numpy(), from_pandas=True):
            own[position] = pa.array(column, kind)
            frame.isetitem(position, np.full(len(frame), None))
    for level in map(data.index.get_level_values, range(data.index.nlevels)):
        if _holds_objects(level):
            _type_of(level.name or "index", level)
    table = pa.table(frame)
    for position, array in own.items():
        table = table.set_column(position, table.schema.names[position], array)
    return table


def _holds_objects(column: Any) -> bool:
    dtype = getattr(column, "dtype", None)
    return isinstance(column, list | tuple) or (isinstance(dtype, np.dtype) and dtype.hasobject)


def _type_of(name: Any, values: Any) -> pa.DataType | None:
    """None leaves the choice to pyarrow, which knows more kinds of value."""
    try:
        (survey := _Survey(is_pandas := hasattr(values, "isna"))).see(values.tolist() if is_pandas else list(values))
        return survey.type()
    except _MixtureError as error:
        raise ConfigError(f"column {name!r} holds {error}, which no one Arrow type keeps as they are") from None
    except _UNFIT:
        return None


class _MixtureError(Exception):
    pass


class _Survey:
    """Finds the type that holds all that it has seen exactly."""

    def __init__(self, from_pandas: bool = False) -> None:
        """With `from_pandas`, NaN, NaT and NA are like None, at any depth."""
        self._from_pandas = from_pandas
        self._families: set[str] = set()
        self._inferred, self._low, self._high = pa.null(), 0, 0
        self._children: dict[str, _Survey] = {}

    def see(self, values: list[Any]) -> None:
        kinds = set(map(type, values))
        nulls = {kind for kind in kinds if kind is NoneType or (self._from_pandas and kind.__name__ in _PANDAS_NULLS)}
        if nulls:
            values = [value for value in values if type(value) not in nulls]
        if self._from_pandas and any(issubclass(kind, float | Decimal) for kind in kinds):
            values = [value for value in values if not (isinstance(value, float | Decimal) and value != value)]
            kinds = set(map(type, values))
        families = {kind: _family_of(kind) for kind in kinds - nulls}
        for family in sorted(set(families.values())):
            alike = values if len(families) == 1 else [each for each in values if families[type(each)] == family]
            self._check_mixture(family, alike)
            self._see_alike(family, alike)

    def type(self) -> pa.DataType:
        if "others" in self._families and len(self._families) > 1:
            raise TypeError
        if "lists" in self._families:
            return pa.list_(self._children["item"].type())
        if "dicts" in self._families:
            return pa.struct({name: child.type() for name, child in self._children.items()})
        if "integers" not in self._families:
            return self._inferred
        largest = max(-self._low, self._high)
        if "floats" in self._families:
            if largest > LARGEST_EXACT:
                raise _MixtureError("floats and integers beyond 2**53")
            return pa.float64()
        if "decimals" in self._families:
            return _unified(self._inferred, pa.infer_type([Decimal(largest)]))
        return self._integer_type(largest)

    def _check_mixture(self, family: str, values: list[Any]) -> None:
        if family in ("datetimes", "times"):
            zoned = {getattr(value, "tzinfo", None) is not None for value in values}
            if family == "times" and True in zoned:
                raise _MixtureError("times of day with a time zone")
            self._families |= {f"{family} with a time zone" if each else family for each in zoned}
        else:
            self._families.add(family)
        known = self._families - {"others"}
        if len(known) > 1 and known not in _MIXTURES:
            raise _MixtureError(" and ".join(sorted(known)))

    def _see_alike(self, family: str, values: list[Any]) -> None:
        if family == "lists":
            self._children.setdefault("item", _Survey(self._from_pandas))._see_items(values)
        elif family == "dicts":
            for name in dict.fromkeys(chain.from_iterable(values)):
                self._children.setdefault(name, _Survey(self._from_pandas)).see([each.get(name) for each in values])
        elif family == "integers":
            self._low, self._high = min(self._low, int(min(values))), max(self._high, int(max(values)))
            if len(self._families) == 1:
                for kind in set(map(type, values)):
                    self._widen(pa.from_numpy_dtype(kind) if issubclass(kind, np.integer) else pa.int64())
        else:
            self._see_plain(family, values)

    def _see_plain(self, family: str, values: list[Any]) -> None:
        if pa.types.is_integer(self._inferred):
            self._inferred = pa.null()
        kinds = set(map(type, values))
        for kind in kinds:
            inferred = pa.infer_type(values if len(kinds) == 1 else [each for each in values if type(each) is kind])
            if family == "datetimes" and any(getattr(each, "nanosecond", 0) > 0 for each in values):
                inferred = pa.timestamp("ns", getattr(inferred, "tz", None))
            if family == "durations" and any(getattr(each, "nanoseconds", 0) > 0 for each in values):
                inferred = pa.duration("ns")
            if getattr(self._inferred, "tz", None) and getattr(inferred, "tz", None):  # The instants are what counts.
                inferred = pa.timestamp(inferred.unit, self._inferred.tz)
            self._widen(inferred)

    def _see_items(self, lists: list[Any]) -> None:
        """Of numpy arrays of numbers, the extremes stand for all."""
        if all(type(each) is np.ndarray and each.ndim == 1 and each.dtype.kind in "biuf" for each in lists):
            for dtype in {each.dtype for each in lists}:
                items = np.concatenate([np.zeros(1, dtype), *(each for each in lists if each.dtype == dtype)])
                self.see([items.min(), items.max()])
        else:
            self.see(list(chain.from_iterable(lists)))

    def _widen(self, kind: pa.DataType) -> None:
        self._inferred = _unified(self._inferred, kind)

    def _integer_type(self, largest: int) -> pa.DataType:
        for kind in self._inferred, pa.uint64():
            limits = np.iinfo(kind.to_pandas_dtype())
            if limits.min <= self._low and self._high <= limits.max:
                return kind
        return pa.decimal128(38) if largest < 10**38 else pa.decimal256(76)


def _family_of(kind: type) -> str:
    return next((name for name, members in _FAMILIES.items() if issubclass(kind, members)), "others")


def _unified(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    return pa.unify_schemas([pa.schema({"": one}), pa.schema({"": other})], promote_options="permissive")[0].type
