"""Type arguments, such as those of `Box[int]`, which each instance that is made that way refers to.

The arguments travel as descriptions. A pickle that held `list` itself could call it, and pydantic would take a string
for an expression and evaluate it.
"""

import operator
import typing
from collections import Counter, OrderedDict, abc, defaultdict, deque
from enum import Enum
from fractions import Fraction
from functools import reduce
from pathlib import PurePosixPath, PureWindowsPath
from types import GenericAlias, NoneType, UnionType
from typing import Any, Generic, Literal, SupportsAbs, Union, cast, get_args, get_origin
from uuid import UUID

import numpy as np

from federation.codec.allowlist import CHECKED
from federation.codec.libraries import Reducer, require
from federation.codec.policy import look_up, not_allowed, not_found

_OLDER = "List Tuple Dict Set FrozenSet Counter OrderedDict DefaultDict Deque Mapping Sequence"
_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (NoneType, object, bool, int, float, str, bytes, bytearray, Fraction, UUID)},
    **{kind.__name__: kind for kind in (list, tuple, dict, set, frozenset, Counter, OrderedDict, defaultdict, deque)},
    **{kind.__name__: kind for kind in (abc.Mapping, abc.Sequence, np.ndarray, PurePosixPath, PureWindowsPath)},
    **{f"typing.{name}": getattr(typing, name) for name in _OLDER.split()},
    "Any": Any,
    "None": None,
    "...": ...,
}
"""pydantic makes a class for each spelling of an argument, so each has a name."""
_CHECKED = {name for name, checked in CHECKED.items() if not checked.preset}
"""These are described too, since a pickle that names one gets a stand-in."""
_ALIAS = type(SupportsAbs[int])
_Description = tuple[str, tuple[Any, ...] | None]
"""A name and its arguments. Any other class stands for itself, and so has to be allowed."""


class _UndescribedError(Exception):
    pass


def reducer_for(kind: type) -> Reducer | None:
    return _reduce_alias if kind is _ALIAS else None


def reduce_generic(build: Any, origin: type, arguments: tuple[Any, ...]) -> Any:
    try:
        return build, (origin, tuple(map(_describe, arguments)))
    except _UndescribedError:  # Such as `Annotated`, which may hold any object. This way takes trust.
        return operator.getitem, (origin, arguments)


def _reduce_alias(alias: Any) -> Any:
    return reduce_generic(build_alias, get_origin(alias), get_args(alias)) if _is_alias(alias) else NotImplemented


def _is_alias(annotation: Any) -> bool:
    return type(annotation) is _ALIAS and _is_generic(get_origin(annotation))


def _is_generic(origin: Any) -> bool:
    return isinstance(origin, type) and Generic in origin.__mro__[1:]


def _describe(annotation: Any) -> Any:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal and _are_literals(arguments):
        return "Literal", arguments
    if origin in (Union, UnionType):
        return "Union" if origin is Union else "|", tuple(map(_describe, arguments))
    for name, kind in _TYPES.items():
        if annotation is kind:
            return name, None
        is_applied = origin is (kind if isinstance(annotation, GenericAlias) else get_origin(kind))
        if origin is not None and is_applied:
            return name, tuple(map(_describe, arguments))
    if origin is None and isinstance(annotation, type):
        name = f"{annotation.__module__}.{annotation.__qualname__}"
        return (name, None) if name in _CHECKED else annotation
    if _is_alias(annotation):
        return annotation
    raise _UndescribedError


def _are_literals(values: tuple[Any, ...]) -> bool:
    return all(isinstance(value, int | str | bytes | Enum | None) for value in values)


def build_alias(origin: Any, arguments: tuple[_Description | type, ...]) -> Any:
    require(_is_generic(origin), "generic model")
    return with_arguments(origin, arguments)


def with_arguments(origin: Any, arguments: tuple[_Description | type, ...]) -> Any:
    require(type(arguments) is tuple, "generic model")
    return origin[tuple(map(_annotation, arguments))]


def _annotation(description: Any) -> Any:
    _refuse_stand_in(description)
    if isinstance(description, type) or _is_alias(description):
        return description
    require(type(description) is tuple, "generic model")
    name, arguments = description
    if arguments is None:
        return _checked_class(name) if name in _CHECKED else _TYPES[name]
    require(type(name) is str and type(arguments) is tuple, "generic model")
    if name == "Literal":
        require(_are_literals(arguments), "generic model")
        return Literal[arguments]
    inner = tuple(map(_annotation, arguments))
    if name == "|":
        return reduce(operator.or_, inner)
    return Union[inner] if name == "Union" else _TYPES[name][inner]  # noqa: UP007


def _checked_class(name: str) -> type:
    try:
        kind = look_up(*name.rsplit(".", 1))
    except (ImportError, AttributeError):
        raise not_found(*name.rsplit(".", 1)) from None
    require(isinstance(kind, type), "generic model")
    return cast(type, kind)


def _refuse_stand_in(argument: Any) -> None:
    """A preset lets in checked instances of such a class, but not the class."""
    if str(getattr(argument, "__module__", "")).startswith("federation.codec."):
        for name, checked in CHECKED.items():
            if checked.build == argument.__name__:
                raise not_allowed(*name.rsplit(".", 1))
