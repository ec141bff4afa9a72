"""A generic model with its type arguments, such as `Reply[int]`. No module need have it under that name.

The arguments travel as descriptions. A pickle that held `list` itself could call it, and pydantic would take a string
for an expression and evaluate it.
"""

import operator
from collections import Counter, OrderedDict, abc, defaultdict, deque
from enum import Enum
from fractions import Fraction
from functools import reduce
from types import GenericAlias, NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin
from uuid import UUID

import numpy as np
import pydantic

from federation.codec.libraries import require
from federation.codec.policy import generic_origin

_TYPES: dict[str, Any] = {
    **{kind.__name__: kind for kind in (NoneType, object, bool, int, float, str, bytes, bytearray, Fraction, UUID)},
    **{kind.__name__: kind for kind in (list, tuple, dict, set, frozenset, Counter, OrderedDict, defaultdict, deque)},
    **{kind.__name__: kind for kind in (abc.Mapping, abc.Sequence, np.ndarray)},
    "Any": Any,
    "None": None,
    "...": ...,
}
_Description = tuple[str, tuple[Any, ...] | None]
"""A name and its arguments. Any other class stands for itself, and so has to be allowed."""


class _UndescribedError(Exception):
    pass


def reduce_class(model: Any) -> Any:
    if (origin := generic_origin(model)) is model:
        return NotImplemented
    arguments = model.__pydantic_generic_metadata__["args"]
    try:
        return build_model, (origin, tuple(map(_describe, arguments)))
    except _UndescribedError:  # Such as `Annotated`, which may hold any object. This way takes trust.
        return operator.getitem, (origin, arguments)


def _describe(annotation: Any) -> _Description | type:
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
    if origin is None and isinstance(annotation, type):
        return annotation
    raise _UndescribedError


def _are_literals(values: tuple[Any, ...]) -> bool:
    return all(isinstance(value, int | str | bytes | Enum | None) for value in values)


def build_model(origin: Any, arguments: tuple[_Description | type, ...]) -> Any:
    require(isinstance(origin, type) and issubclass(origin, pydantic.BaseModel), "generic model")
    require(type(arguments) is tuple, "generic model")
    return origin[tuple(map(_annotation, arguments))]


def _annotation(description: _Description | type) -> Any:
    if isinstance(description, type):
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
