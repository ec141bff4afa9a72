"""Type arguments, such as those of `Box[int]`, which each instance that is made that way refers to.

The arguments travel as descriptions. A pickle that held `list` itself could call it, and pydantic would take a string
for an expression and evaluate it.
"""

import operator
from collections import Counter, OrderedDict, abc, defaultdict, deque
from enum import Enum
from fractions import Fraction
from functools import reduce
from types import GenericAlias, NoneType, UnionType
from typing import Any, Generic, Literal, SupportsAbs, Union, get_args, get_origin
from uuid import UUID

import numpy as np

from federation.codec.libraries import Reducer, require

_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (NoneType, object, bool, int, float, str, bytes, bytearray, Fraction, UUID)},
    **{kind.__name__: kind for kind in (list, tuple, dict, set, frozenset, Counter, OrderedDict, defaultdict, deque)},
    **{kind.__name__: kind for kind in (abc.Mapping, abc.Sequence, np.ndarray)},
    "Any": Any,
    "None": None,
    "...": ...,
}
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
        if origin is not None and origin is kind:
            return name, tuple(map(_describe, arguments)) if hasattr(annotation, "__args__") else None
    if (origin is None and isinstance(annotation, type)) or _is_alias(annotation):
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
    if isinstance(description, type) or _is_alias(description):
        return description
    require(type(description) is tuple, "generic model")
    name, arguments = description
    if arguments is None:
        return _TYPES[name]
    require(type(name) is str and type(arguments) is tuple, "generic model")
    if name == "Literal":
        require(_are_literals(arguments), "generic model")
        return Literal[arguments]
    inner = tuple(map(_annotation, arguments))
    if name == "|":  # pydantic makes a class for each spelling.
        return reduce(operator.or_, inner)
    return Union[inner] if name == "Union" else GenericAlias(_TYPES[name], inner)  # noqa: UP007
