"""Data of each library, taken apart by `reducer_for` and put together by the `build_` constructors.

A constructor's arguments come from a peer, whatever their annotations say. Its module and name are wire format,
listed in `allowlist`. Each module is imported when its first object is sent or received.
"""

import importlib
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from typing import Any

from federation.codec.contents import Contents
from federation.codec.holders import check_for
from federation.codec.tabular import describer_for
from federation.errors import CorruptDataError, EncodingError

Reducer = Callable[[Any], Any]
"""Returns what `__reduce__` would, or `NotImplemented`."""

_BY_PACKAGE = {
    **dict.fromkeys(["builtins", "collections", "federation", "fractions", "uuid", "zoneinfo"], ("python",)),
    **dict.fromkeys(["jax", "jaxlib"], ("jax",)),
    "numpy": ("numpy",),
    "pandas": ("pandas", "pandas_arrays", "pandas_scalars"),
    "polars": ("polars",),
    "pyarrow": ("arrow",),
    "scipy": ("scipy",),
    "torch": ("torch",),
    "typing": ("generics",),
}
_WITH_CLASSES = {"jax", "numpy", "pydantic"}
"""Some of their classes are data, which `reduce_class` takes apart."""

memo: ContextVar[dict[object, Any]] = ContextVar("memo")
"""Where reducers can remember things until the pickle at hand is finished. It has the value's `Contents`."""
ONE_LAYOUT = object()
"""In the memo when arrays are to be written the same way whatever their layout, which is slower for some."""


def _find_reducer(kind: type) -> Reducer | None:
    # A library that has made an object is already imported, so this imports only our module for it.
    for base in kind.__mro__:
        for library in _BY_PACKAGE.get(str(base.__module__).partition(".")[0], ()):
            reducer: Reducer | None = importlib.import_module(f"{__name__}.{library}").reducer_for(kind)
            if reducer:
                return reducer
    return None


def reduce_class(kind: type) -> Any:
    for library in sorted(_WITH_CLASSES.intersection(str(base.__module__).partition(".")[0] for base in kind.__mro__)):
        if (reduced := importlib.import_module(f"{__name__}.{library}").reduce_class(kind)) is not NotImplemented:
            return reduced
    return NotImplemented


def is_encoding() -> bool:
    """Whether the pickle at hand is the codec's, and so may be for a peer."""
    return memo.get(None) is not None


def is_as_is() -> bool:
    """Whether what the value hides is to go along."""
    return bool(memo.get()[Contents].ask().as_is)


def refuse_unless_as_is(obj: object, problem: str) -> None:
    if not is_as_is():
        raise EncodingError(f"a {type(obj).__name__} {problem}. To send all of it, give as_is=True")


def _inspecting(kind: type) -> Reducer | None:
    reducer, describer = _find_reducer(kind), describer_for(kind)
    check = None if reducer else check_for(kind)
    if not (describer or check):
        return reducer

    def reduce(obj: Any) -> Any:
        if check and (problem := check(obj)):
            refuse_unless_as_is(obj, problem)
        if describer and (shape := describer(obj)):
            memo.get()[Contents].add_table(*shape)
        return reducer(obj) if reducer else NotImplemented

    return reduce


library_reducer: Callable[[type], Reducer | None] = lru_cache(1024)(_inspecting)


def require(condition: object, what: str) -> None:
    if not condition:
        raise CorruptDataError(f"the value holds a malformed {what}")


def is_shape(shape: Any) -> bool:
    return type(shape) is tuple and all(type(size) is int and size >= 0 for size in shape)
