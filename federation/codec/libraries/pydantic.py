"""A generic model with its type arguments, such as `Reply[int]`. No module need have it under that name."""

from typing import Any

import pydantic

from federation.codec.libraries import require
from federation.codec.libraries.generics import reduce_generic, with_arguments
from federation.codec.policy import generic_origin


def reduce_class(model: Any) -> Any:
    if (origin := generic_origin(model)) is model:
        return NotImplemented
    return reduce_generic(build_model, origin, model.__pydantic_generic_metadata__["args"])


def build_model(origin: Any, arguments: tuple[Any, ...]) -> Any:
    require(isinstance(origin, type) and issubclass(origin, pydantic.BaseModel), "generic model")
    return with_arguments(origin, arguments)
