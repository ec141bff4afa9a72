"""scipy's sparse matrices and arrays.

Their kernels follow indices without looking, and scipy's own checks have gaps. So indices are copied, out of
reach of any other array in the value, and checked here.
"""

from typing import Any

import numpy as np
from scipy import sparse

from federation.codec.libraries import Reducer, is_shape, require
from federation.codec.libraries.numpy import Array, Shape, is_array

_WHAT = "sparse matrix"
_NUMBERS = "biufc"


def reducer_for(kind: type) -> Reducer | None:
    layout, _, flavour = kind.__name__.partition("_")
    is_sparse = flavour in ("matrix", "array") and getattr(sparse, kind.__name__, None) is kind
    return _REDUCERS.get(layout) if is_sparse else None


def _head(matrix: Any) -> tuple[str, bool, Shape]:
    return matrix.format, isinstance(matrix, sparse.spmatrix), tuple(map(int, matrix.shape))


def _class(layout: str, is_matrix: bool) -> Any:
    return getattr(sparse, f"{layout}_{'matrix' if is_matrix else 'array'}")


def _indices(array: Array, length: int, start: int, stop: int) -> Array:
    require(is_array(array, "i") and len(array) == length, _WHAT)
    require(not length or start <= int(array.min()) <= int(array.max()) < stop, _WHAT)
    return array.astype(np.int64 if array.itemsize > 4 else np.int32)


def _reduce_compressed(matrix: Any) -> Any:
    source = matrix.tocsr() if matrix.format == "lil" else matrix
    used = source.indptr[-1]
    return build_compressed, (*_head(matrix), source.data[:used], source.indices[:used], source.indptr)


def build_compressed(layout: str, is_matrix: bool, shape: Shape, data: Array, indices: Array, starts: Array) -> Any:
    require(type(layout) is str and layout in ("csr", "csc", "bsr", "lil") and is_shape(shape), _WHAT)
    require(is_array(data, _NUMBERS, 3 if layout == "bsr" else 1), _WHAT)
    major, minor = (1, *shape) if len(shape) == 1 else shape[::-1] if layout == "csc" else shape
    if layout == "bsr":
        _, height, width = data.shape
        require(height and width and not major % height and not minor % width, _WHAT)
        major, minor = major // height, minor // width
    starts = _indices(starts, major + 1, 0, len(data) + 1)
    require(starts[0] == 0 and starts[-1] == len(data) and (starts[:-1] <= starts[1:]).all(), _WHAT)
    parts = data, _indices(indices, len(data), 0, minor), starts
    return _class("csr" if layout == "lil" else layout, is_matrix)(parts, shape=shape).asformat(layout)


def _reduce_coordinates(matrix: Any) -> Any:
    source = matrix.tocoo(copy=False)
    axes = source.coords if hasattr(source, "coords") else (source.row, source.col)
    return build_coordinates, (*_head(matrix), source.data, tuple(axes))


def build_coordinates(layout: str, is_matrix: bool, shape: Shape, data: Array, axes: tuple[Array, ...]) -> Any:
    require(type(layout) is str and layout in ("coo", "dok") and is_shape(shape) and is_array(data, _NUMBERS), _WHAT)
    checked = tuple(_indices(axis, len(data), 0, size) for axis, size in zip(axes, shape, strict=True))
    return _class("coo", is_matrix)((data, checked), shape=shape).asformat(layout)


def _reduce_diagonals(matrix: Any) -> Any:
    _, is_matrix, (rows, columns) = _head(matrix)
    inside = (-rows < matrix.offsets) & (matrix.offsets < columns)
    data, offsets = matrix.data[inside], matrix.offsets[inside]
    for diagonal, offset in zip(data, offsets.tolist(), strict=True):  # Its ends lie outside the matrix.
        diagonal[: max(0, offset)] = diagonal[min(columns, rows + offset) :] = 0
    return build_diagonals, (is_matrix, (rows, columns), data, offsets)


def build_diagonals(is_matrix: bool, shape: Shape, data: Array, offsets: Array) -> Any:
    require(is_shape(shape) and is_array(data, _NUMBERS, 2), _WHAT)
    rows, columns = shape
    return _class("dia", is_matrix)((data, _indices(offsets, len(data), 1 - rows, columns)), shape=shape)


_REDUCERS: dict[str, Reducer] = {
    **dict.fromkeys(["csr", "csc", "bsr", "lil"], _reduce_compressed),
    **dict.fromkeys(["coo", "dok"], _reduce_coordinates),
    "dia": _reduce_diagonals,
}
