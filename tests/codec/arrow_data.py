"""Arrow arrays of every type, whose rows say which of them they are, and ways to hide some of those rows."""

from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
from hypothesis import strategies as st

TEXTS = [pa.string(), pa.large_string(), pa.string_view()]
BYTES = [pa.binary(), pa.large_binary(), pa.binary_view()]
FIXED = [
    *(pa.from_numpy_dtype(np.dtype(code)) for code in "bBhHiIqQefd"),
    *(pa.date32(), pa.time32("s"), pa.time64("us"), pa.timestamp("us"), pa.timestamp("ms", "UTC"), pa.duration("s")),
    *(pa.date64(), pa.decimal32(9, 2), pa.decimal64(12, 2), pa.decimal128(20, 2), pa.decimal256(40, 2)),
    *(pa.binary(5), pa.month_day_nano_interval(), pa.uuid()),
]
LEAVES = [pa.null(), pa.bool_(), *TEXTS, *BYTES, *FIXED]
LISTS = ["list", "large_list", "list_view", "large_list_view", "fixed_list"]
NESTINGS = [*LISTS, "map", "struct", "dictionary", "sparse", "dense", "runs"]


def shapes(leaves=LEAVES, nestings=NESTINGS):
    """A leaf's type, or a nesting and a shape."""
    return st.recursive(
        st.sampled_from(leaves), lambda inner: st.tuples(st.sampled_from(nestings), inner), max_leaves=3
    ).filter(is_valid)


def is_valid(shape):
    """Arrow has no dictionary right within a dictionary, and no runs right within runs."""
    if isinstance(shape, pa.DataType):
        return True
    nesting, inner = shape
    return is_valid(inner) and not (
        nesting in ("dictionary", "runs") and isinstance(inner, tuple) and inner[0] == nesting
    )


def array_of(shape, numbers):
    """Row i is made of `numbers[i]` alone, which is from 1 to 99."""
    count, numbers = len(numbers), np.asarray(numbers, np.int64)
    if isinstance(shape, pa.DataType):
        return _leaf(shape, numbers.tolist())
    nesting, inner = shape
    positions = np.arange(count, dtype=np.int32)
    sizes = (numbers % 3).astype(np.int32)
    offsets = np.concatenate([[0], sizes.cumsum()]).astype(np.int32)
    items = numbers.repeat(sizes)
    match nesting:
        case "list" | "large_list":
            return (pa.ListArray if nesting == "list" else pa.LargeListArray).from_arrays(
                offsets, array_of(inner, items)
            )
        case "list_view" | "large_list_view":
            kind = pa.ListViewArray if nesting == "list_view" else pa.LargeListViewArray
            return kind.from_arrays(len(items) - offsets[1:], sizes, array_of(inner, items[::-1]))
        case "fixed_list":
            return pa.FixedSizeListArray.from_arrays(array_of(inner, numbers.repeat(2)), 2)
        case "map":
            return pa.MapArray.from_arrays(offsets, _leaf(pa.string(), items.tolist()), array_of(inner, items))
        case "struct":
            fields = [array_of(inner, numbers), _leaf(pa.int32(), numbers.tolist())]
            return pa.StructArray.from_arrays(
                fields, fields=[pa.field("a", fields[0].type), pa.field("b", pa.int32(), False)]
            )
        case "dictionary":
            return pa.DictionaryArray.from_arrays(positions[::-1].astype(np.int16), array_of(inner, numbers[::-1]))
        case "sparse":
            codes = pa.array(numbers % 2, pa.int8())
            return pa.UnionArray.from_sparse(codes, [array_of(inner, numbers), _leaf(pa.int64(), numbers.tolist())])
        case "dense":
            codes = pa.array(numbers % 2, pa.int8())
            fields = [array_of(inner, numbers), _leaf(pa.int64(), numbers.tolist())]
            return pa.UnionArray.from_dense(codes, pa.array(positions), fields)
        case "runs":
            return pa.RunEndEncodedArray.from_arrays(pa.array(positions + 1), array_of(inner, numbers))


def _leaf(kind, numbers):
    if kind in TEXTS + BYTES:  # Views hold up to 12 bytes within themselves.
        return pa.array([f"<{number}>" * (1 + number % 6) for number in numbers], kind)
    if kind == pa.float16():
        return pa.array(np.array(numbers, np.float16))
    if kind == pa.uuid():
        return pa.ExtensionArray.from_storage(kind, _leaf(pa.binary(16), numbers))
    makers = {
        pa.types.is_null: lambda number: None,
        pa.types.is_boolean: lambda number: number % 2 == 1,
        pa.types.is_fixed_size_binary: lambda number: bytes([number]) * kind.byte_width,
        pa.types.is_decimal: Decimal,
        pa.types.is_interval: lambda number: (number, number, number),
        pa.types.is_date: lambda number: date(1900 + number, 1, 1),
    }
    make = next((make for fits, make in makers.items() if fits(kind)), int)
    return pa.array([None if number % 7 == 0 else make(number) for number in numbers], kind)


def with_nulls(array, is_null):
    """Those rows become null, and keep their data under that. Some types can be null only within a struct."""
    kind, mask = array.type, pa.array(is_null, pa.bool_())
    if isinstance(array, pa.ExtensionArray):
        return pa.ExtensionArray.from_storage(kind, with_nulls(array.storage, is_null))
    if pa.types.is_union(kind) or pa.types.is_run_end_encoded(kind) or pa.types.is_null(kind):
        return pa.StructArray.from_arrays([array], ["x"], mask=mask)
    return pa.StructArray.from_arrays([array], ["x"], mask=mask).flatten()[0]
