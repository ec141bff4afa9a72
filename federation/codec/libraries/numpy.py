"""numpy's arrays, scalars and dtypes. Raw bytes become an array only under a dtype that holds no pointers."""

import math
import re
from functools import lru_cache, partial
from typing import Any

import numpy as np

from federation.codec.bulk import attach, claim
from federation.codec.layout import StreamWriter
from federation.codec.libraries import ONE_LAYOUT, Reducer, is_as_is, is_shape, memo, require
from federation.codec.libraries.numpy_padding import has_padding, is_ml_type, visible_bytes
from federation.codec.shipping import reduce_opaque
from federation.errors import LimitError, UnsafePayloadError

Array = np.ndarray[Any, Any]
Dtype = np.dtype[Any]
Shape = tuple[int, ...]

MAX_PADDING_BYTES = 4096

_CHUNK_BYTES = 1 << 20
_USER_DEFINED = 2
_TYPE_CODE = re.compile(r"\|O|[<>|][biufcSUV]\d{1,10}|[<>][mM]8(\[([1-9]\d{0,8})?[a-zA-Z]{1,2}\])?", re.ASCII)
_SCALAR_TYPES = {code: np.dtype(code).type for code in np.typecodes["All"]}
_VIEWS: dict[str, type[Array]] = {"matrix": np.matrix, "recarray": np.recarray}


def reducer_for(kind: type) -> Reducer | None:
    if kind in (np.ndarray, np.memmap):
        return _reduce_array
    if kind in _VIEWS.values():
        return lambda array: (build_view, (kind.__name__, np.asarray(array)))
    if kind is np.ma.MaskedArray:
        return _reduce_masked_array
    if kind is type(np.ma.masked):
        return lambda _: (build_masked_constant, ())
    if issubclass(kind, np.ndarray):
        return _reduce_subclass  # Whoever may call a subclass may lay any dtype over any bytes.
    if issubclass(kind, np.dtype):
        return _reduce_dtype
    if kind in (np.str_, np.bytes_):
        return lambda text: (build_text_scalar, (text[:],))
    if issubclass(kind, np.void):
        return lambda item: (build_item, (np.asarray(item),))
    if issubclass(kind, np.generic):
        return lambda scalar: (build_scalar, (_describe(scalar.dtype), _scalar_bytes(scalar)))
    return None


def reduce_class(kind: type) -> Any:
    """A scalar type, which often stands for its dtype. A pickle can call a class that it names, but not this one."""
    if not (issubclass(kind, np.generic) and (is_ml_type(kind) or kind in _SCALAR_TYPES.values())):
        return NotImplemented
    dtype = np.dtype(kind)
    is_twin = not is_ml_type(kind) and np.dtype(dtype.str).type is not kind  # As `longlong` is of `int64`.
    return build_scalar_type, (dtype.char if is_twin else dtype,)


def is_raw(array: Array) -> bool:
    """Whether the array is nothing but its bytes, its shape and a dtype without metadata."""
    dtype = array.dtype
    return dtype.kind in "biufcmMSUV" and not dtype.hasobject and dtype.itemsize > 0 and not dtype.metadata


def is_array(array: Any, kinds: str, dimensions: int = 1) -> bool:
    return type(array) is np.ndarray and array.dtype.kind in kinds and array.ndim == dimensions


def _describe(dtype: Dtype) -> str | Dtype:
    """The type code where that says it all, which spares most arrays a second constructor."""
    is_plain = dtype.kind in "biufcmMSUO" and dtype.isbuiltin != _USER_DEFINED
    return dtype.str if is_plain and dtype.metadata is None else dtype


def _as_dtype(description: str | Dtype) -> Dtype:
    return description if isinstance(description, np.dtype) else _parse_type_code(description)


@lru_cache(256)
def _parse_type_code(code: str) -> Dtype:
    require(_TYPE_CODE.fullmatch(code), "dtype")
    return np.dtype(code)


def _pointer_free(description: str | Dtype) -> Dtype:
    dtype = _as_dtype(description)
    if dtype.hasobject:
        raise UnsafePayloadError("the value asks for raw bytes to be read as object pointers")
    return dtype


def _reduce_dtype(dtype: Any) -> Any:
    if dtype.kind == "T":
        return build_string_dtype, (dtype.coerce, *([dtype.na_object] if hasattr(dtype, "na_object") else []))
    if is_ml_type(dtype.type) and dtype.names is None:
        from federation.codec.libraries.ml_dtypes import reduce_dtype

        return reduce_dtype(dtype)
    if dtype.isbuiltin == _USER_DEFINED or dtype.kind not in "biufcmMSUVO":
        return reduce_opaque(dtype)
    metadata = None if dtype.metadata is None else dict(dtype.metadata)
    if dtype.subdtype:
        return build_subarray_dtype, (*dtype.subdtype, metadata)
    if dtype.names is None:
        return build_dtype, (dtype.str, metadata)
    fields = [(name, *dtype.fields[name], None)[:4] for name in dtype.names]
    return build_struct_dtype, (fields, dtype.itemsize, dtype.isalignedstruct, metadata)


def build_dtype(code: str, metadata: dict[str, Any] | None) -> Dtype:
    return _with_metadata(_parse_type_code(code), metadata)


def build_subarray_dtype(base: Dtype, shape: Shape, metadata: dict[str, Any] | None) -> Dtype:
    require(isinstance(base, np.dtype) and is_shape(shape), "dtype")
    return _with_metadata(np.dtype((base, shape)), metadata)


def build_struct_dtype(
    fields: list[tuple[str, Dtype, int, Any]], itemsize: int, aligned: bool, metadata: dict[str, Any] | None
) -> Dtype:
    require(type(fields) is list and type(itemsize) is int and 0 <= itemsize < 1 << 31, "dtype")
    layout: Any = {"names": [], "formats": [], "offsets": [], "titles": []}
    for name, dtype, offset, title in fields:
        require(isinstance(dtype, np.dtype) and type(offset) is int, "dtype")
        require(0 <= offset <= itemsize - dtype.itemsize, "dtype")
        for column, entry in zip(layout.values(), (name, dtype, offset, title), strict=True):
            column.append(entry)
    # numpy refuses a field that overlaps one with objects.
    return _with_metadata(np.dtype(layout | {"itemsize": itemsize}, align=bool(aligned)), metadata)


def build_string_dtype(coerce: bool, *missing: Any) -> Dtype:
    # numpy compares and prints the object that stands for a missing string.
    require(all(type(each).__name__ in ("NoneType", "float", "float64", "str", "NAType") for each in missing), "dtype")
    options = {"na_object": missing[0]} if missing else {}
    return np.dtypes.StringDType(coerce=coerce, **options)


def _with_metadata(dtype: Dtype, metadata: dict[str, Any] | None) -> Dtype:
    return dtype if metadata is None else np.dtype(dtype, metadata=metadata)


def _reduce_array(array: Array) -> Any:
    dtype, flags = array.dtype, array.flags
    fortran = flags.f_contiguous and not flags.c_contiguous and ONE_LAYOUT not in memo.get({})
    in_order = array.T if fortran else array
    if not dtype.hasobject:
        data = attach(array.nbytes, partial(_write_bytes, in_order))
        return build_array, (_describe(dtype), array.shape, fortran, data)
    if dtype.names is not None:
        return build_record_array, (dtype, array.shape, fortran, [array[name] for name in dtype.names])
    build = build_object_array if dtype.kind == "O" else build_string_array
    return build, (_describe(dtype), array.shape, fortran, in_order.ravel().tolist())


def _write_bytes(array: Array, stream: StreamWriter) -> None:
    """In C order. A strided or padded array is copied, but only a little at a time."""
    if not array.nbytes:
        return
    if array.nbytes <= _CHUNK_BYTES or not array.ndim or (array.flags.c_contiguous and not has_padding(array.dtype)):
        stream.write(visible_bytes(array).data)
    elif len(array) == 1:
        _write_bytes(array[0, ...], stream)
    else:
        step = max(1, _CHUNK_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), step):
            _write_bytes(array[start : start + step], stream)


def _scalar_bytes(scalar: np.generic) -> bytes:
    return (visible_bytes(np.asarray(scalar)) if has_padding(scalar.dtype) else scalar).tobytes()


def _reduce_subclass(array: Array) -> Any:
    array = _unmasked_only(array)
    if array.nbytes and not array.dtype.hasobject and has_padding(array.dtype):
        array = array.copy("C")
        plain = np.asarray(array).reshape(-1)
        plain.view(np.uint8)[:] = visible_bytes(plain)
    return reduce_opaque(array)


def _shaped(flat: Array, shape: Shape, fortran: bool) -> Array:
    require(type(shape) is tuple, "array")
    return flat.reshape(shape, order="F" if fortran else "C")


def build_array(description: str | Dtype, shape: Shape, fortran: bool, data: memoryview) -> Array:
    dtype = _pointer_free(description)
    if dtype.itemsize:
        return _shaped(np.frombuffer(claim(data), dtype), shape, fortran)
    require(is_shape(shape), "array")
    return np.ndarray(shape, dtype, bytearray())


def build_object_array(description: str | Dtype, shape: Shape, fortran: bool, items: list[Any]) -> Array:
    dtype = _as_dtype(description)
    require(dtype.kind == "O" and type(items) is list, "array")
    return _shaped(np.fromiter(items, dtype, len(items)), shape, fortran)


def build_string_array(dtype: Dtype, shape: Shape, fortran: bool, items: list[Any]) -> Array:
    require(isinstance(dtype, np.dtype) and dtype.kind == "T" and type(items) is list, "array")
    missing = getattr(dtype, "na_object", "")
    require(all(type(item) is str or type(item) is type(missing) for item in items), "array")
    return _shaped(np.array(items, dtype), shape, fortran)


def build_record_array(dtype: Dtype, shape: Shape, fortran: bool, columns: list[Array]) -> Array:
    """A structured array with objects in it, a field at a time."""
    require(isinstance(dtype, np.dtype) and dtype.hasobject and is_shape(shape) and type(columns) is list, "array")
    fields = dict(zip(dtype.names or (), columns, strict=True))
    for name, column in fields.items():
        require(type(column) is np.ndarray and column.dtype == dtype[name].base, "array")
        require(column.shape == shape + dtype[name].shape, "array")
    filled = sum(column.nbytes for column in columns)
    require(filled or not math.prod(shape), "array")
    if math.prod(shape) * (dtype.itemsize - MAX_PADDING_BYTES) > filled:
        raise LimitError(f"a structured array with objects has over {MAX_PADDING_BYTES} bytes of padding an item")
    array = np.zeros(shape, dtype, order="F" if fortran else "C")
    for name, column in fields.items():
        array[name] = column
    return array


def build_view(kind: str, array: Array) -> Array:
    require(type(array) is np.ndarray, "array")
    return array.view(_VIEWS[kind])


def _unmasked_only(array: Any) -> Any:
    """With zeros in place of whatever lies under its mask, if it has one."""
    mask: Any = np.ma.getmask(array)
    if not (mask.dtype.names or mask.any()) or is_as_is():
        return array
    _blank(np.asarray(array := np.ndarray.copy(array, "K")), mask)
    return array


def _blank(data: Array, mask: Array) -> None:
    for name in data.dtype.names or ():
        _blank(data[name], mask[name])
    if data.dtype.names is None:
        np.copyto(data, np.zeros((), data.dtype), where=mask)


def _reduce_masked_array(array: Any) -> Any:
    mask = None if array.mask is np.ma.nomask else array.mask
    return build_masked_array, (_unmasked_only(array).data, mask, array._fill_value, bool(array.hardmask))


def build_masked_array(data: Array, mask: Array | None, fill_value: Any, is_hard: bool) -> Any:
    require(isinstance(data, np.ndarray), "masked array")
    require(mask is None or (type(mask) is np.ndarray and mask.shape == data.shape), "masked array")
    require(
        fill_value is None or (isinstance(fill_value, np.ndarray | np.generic) and fill_value.size == 1), "masked array"
    )
    known = np.ma.nomask if mask is None else mask
    array: Any = np.ma.MaskedArray(data, known, hard_mask=bool(is_hard), shrink=mask is None)
    # As it was. The setter would refuse numpy's default for a small dtype, which the default need not fit.
    array._fill_value = fill_value
    return array


def build_masked_constant() -> Any:
    return np.ma.masked


def build_scalar(description: str | Dtype, data: bytes) -> Any:
    dtype = _pointer_free(description)
    require(type(data) is bytes and len(data) == dtype.itemsize, "scalar")
    return np.frombuffer(data, dtype)[0]


def build_scalar_type(dtype: str | Dtype) -> type:
    if isinstance(dtype, str):
        return _SCALAR_TYPES[dtype]
    require(isinstance(dtype, np.dtype) and dtype.kind != "T", "dtype")
    kind: type = dtype.type
    return kind


def build_text_scalar(text: str | bytes) -> Any:
    require(type(text) in (str, bytes), "scalar")
    return np.str_(text) if isinstance(text, str) else np.bytes_(text)


def build_item(array: Array) -> Any:
    require(is_array(array, "V", 0), "scalar")
    return array[()]
