"""pandas' frames, series and indexes, through public constructors, so that versions 2 and 3 can exchange them."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from federation.codec.contents import noted
from federation.codec.libraries import Reducer, is_as_is, refuse_unless_as_is, require
from federation.codec.libraries.numpy import Array, is_array
from federation.codec.libraries.pandas_arrays import is_values, values_of

_GRID_KINDS = "biufcmMOS"
_MAX_UNMERGED_COLUMNS = 100
"""pandas warns of a frame in more pieces than this."""


def reducer_for(kind: type) -> Reducer | None:
    return _REDUCERS.get(kind, _check_subclass if issubclass(kind, pd.DataFrame | pd.Series) else None)


def _check_subclass(data: Any) -> Any:
    """It goes by its own pickle, in which a column cannot change its type."""
    columns = (column for _, column in pd.DataFrame(data).items() if isinstance(column.dtype, pd.CategoricalDtype))
    if data.attrs or any(column.nunique() < len(column.cat.categories) for column in columns):
        refuse_unless_as_is(data, "holds `attrs` or unused categories; remove those, or make it a plain frame")
    return NotImplemented


def _extras(data: Any) -> tuple[dict[Any, Any], bool]:
    """`attrs` are not printed, and pass from a frame to all that is made of it, even its mean."""
    return data.attrs if data.attrs and is_as_is() else {}, data.flags.allows_duplicate_labels


def _with_extras(data: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    require(type(attrs) is dict, "frame")
    data.attrs, data.flags.allows_duplicate_labels = attrs, allows_duplicates
    return data


def _series(values: Any, index: pd.Index | None = None, name: Any = None) -> pd.Series:
    require(is_values(values), "series")
    # Without the dtype, pandas would turn a column of objects into strings or dates. It refuses to be told bfloat16.
    return pd.Series(values, index, None if values.dtype.kind == "V" else values.dtype, name, copy=False)


def _reduce_frame(frame: pd.DataFrame) -> Any:
    dtype = dtypes.pop() if len(dtypes := set(frame.dtypes)) == 1 else None
    if isinstance(dtype, np.dtype) and dtype.kind in _GRID_KINDS and frame.shape[1] > _MAX_UNMERGED_COLUMNS:
        data = frame.to_numpy()
    else:
        data = [values_of(column) for _, column in frame.items()]
    return build_frame, (frame.index, frame.columns, data, *_extras(frame))


def build_frame(index: pd.Index, columns: pd.Index, data: Array | list[Any], *extras: Any) -> pd.DataFrame:
    """`data` is a list of columns or, for a wide frame of one dtype, a grid."""
    require(isinstance(index, pd.Index) and isinstance(columns, pd.Index), "frame")
    if isinstance(data, list):
        series = {position: _series(values) for position, values in enumerate(data)}
        require(all(len(column) == len(index) for column in series.values()), "frame")
        frame = pd.DataFrame(series, pd.RangeIndex(len(index)), copy=len(data) > _MAX_UNMERGED_COLUMNS)
    else:
        require(is_array(data, _GRID_KINDS, 2), "frame")
        frame = pd.DataFrame(data, dtype=data.dtype, copy=False)
    frame.index, frame.columns = index, columns
    return noted(_with_extras(frame, *extras))


def build_series(index: pd.Index, name: Any, values: Any, *extras: Any) -> pd.Series:
    require(isinstance(index, pd.Index) and len(index) == len(values), "series")
    return _with_extras(_series(values, index, name), *extras)


def _reduce_index(index: pd.Index) -> Any:
    frequency = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    return build_index, (values_of(index), index.name, frequency)


def build_index(values: Any, name: Any, frequency: Any) -> pd.Index:
    require(is_values(values), "index")
    index = pd.Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)
    if frequency is not None:
        require(isinstance(frequency, pd.offsets.BaseOffset), "index")
        with suppress(ValueError):  # Versions disagree on the length of a day when the clocks change.
            index.freq = frequency
    return index


def build_range_index(start: int, stop: int, step: int, name: Any) -> pd.RangeIndex:
    return pd.RangeIndex(range(start, stop, step), name=name)


def _reduce_multi_index(index: pd.MultiIndex) -> Any:
    """Its levels still have the labels of the rows that were left out. pandas' own way to drop them reorders them."""
    levels, codes = list(index.levels), list(index.codes)
    for number, positions in enumerate(codes):
        if len(used := np.unique(positions[positions >= 0])) < len(levels[number]) and not is_as_is():
            levels[number] = levels[number].take(used)
            codes[number] = np.where(positions < 0, -1, np.searchsorted(used, positions)).astype(positions.dtype)
    return build_multi_index, (levels, codes, list(index.names))


def build_multi_index(levels: list[pd.Index], codes: list[Array], names: list[Any]) -> pd.MultiIndex:
    require(type(levels) is type(codes) is type(names) is list, "index")
    require(all(isinstance(level, pd.Index) for level in levels), "index")
    for level, positions in zip(levels, codes, strict=True):
        require(is_array(positions, "i"), "index")
        require(positions.min(initial=0) >= -1 and positions.max(initial=-1) < len(level), "index")
    return pd.MultiIndex(levels, [positions.copy() for positions in codes], names=names, verify_integrity=True)


_REDUCERS: dict[type, Reducer] = {
    pd.DataFrame: _reduce_frame,
    pd.Series: lambda series: (build_series, (series.index, series.name, values_of(series), *_extras(series))),
    pd.RangeIndex: lambda index: (build_range_index, (index.start, index.stop, index.step, index.name)),
    pd.MultiIndex: _reduce_multi_index,
    **dict.fromkeys(
        [pd.Index, pd.CategoricalIndex, pd.DatetimeIndex, pd.TimedeltaIndex, pd.PeriodIndex, pd.IntervalIndex],
        _reduce_index,
    ),
}
