"""The bits of an array that none of its values show: between fields, after a long double, above a 4-bit number."""

import math
import sys
from functools import lru_cache
from typing import Any

import numpy as np

_Array = np.ndarray[Any, Any]
_Dtype = np.dtype[Any]

_EXTENDED_MANTISSA_BITS, _EXTENDED_BYTES = 63, 10
"""x86's long double leaves the rest of its 16 bytes as it found them."""
_LONG = np.longdouble, np.clongdouble


def is_ml_type(kind: type) -> bool:
    return kind.__module__ == "ml_dtypes"


def visible_bytes(array: _Array) -> _Array:
    """With zeros for padding, where a view of some of an array's fields has the other fields."""
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if not has_padding(array.dtype):
        return data
    items, (used, signs) = data.reshape(-1, array.itemsize), _bits_in_use(array.dtype)
    visible: _Array = items & used
    if signs.any():
        visible |= (items > used) * signs
    return visible.reshape(-1)


@lru_cache(256)
def has_padding(dtype: _Dtype) -> bool:
    may_have = dtype.names is not None or dtype.type in _LONG or is_ml_type(dtype.type)
    return may_have and bool((_bits_in_use(dtype)[0] != 0xFF).any())


def _bits_in_use(dtype: _Dtype) -> _Array:
    """Two masks for each byte of an item. The second has a narrow float's sign, for which any higher bit counts too."""
    if dtype.subdtype:
        return np.tile(_bits_in_use(dtype.base), math.prod(dtype.shape))
    used, signs = masks = np.zeros((2, dtype.itemsize), np.uint8)
    if dtype.fields is not None:
        for field, offset, *_ in dtype.fields.values():
            masks[:, offset : offset + field.itemsize] |= _bits_in_use(field)
        return masks
    used[:] = 0xFF
    if dtype.type in _LONG and np.finfo(dtype).nmant == _EXTENDED_MANTISSA_BITS:
        floats = used.reshape(-1, np.dtype(np.longdouble).itemsize)
        (floats if dtype.isnative else floats[:, ::-1])[:, _EXTENDED_BYTES:] = 0
    elif is_ml_type(dtype.type) and dtype.itemsize == 1:
        library, is_integer = sys.modules["ml_dtypes"], "int" in dtype.name
        bits = (library.iinfo if is_integer else library.finfo)(dtype.type).bits
        used[:], signs[:] = (1 << bits) - 1, 0 if is_integer or bits == 8 else 1 << bits - 1
    return masks
