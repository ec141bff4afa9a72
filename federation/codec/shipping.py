"""What only cloudpickle can send, such as a lambda or a class of the script's.

Each of these travels as its name. With the sender's consent, a sealed-off pickle goes along, which holds the code and
the globals that it uses. A receiver may resolve the name, and opens the pickle only if it trusts the peer with code.
"""

import io
import pickle
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache, partial
from inspect import signature
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from federation.codec.allowlist import BUILT_IN
from federation.codec.bulk import InBand
from federation.codec.contents import Contents
from federation.codec.libraries import library_reducer, memo, reduce_class
from federation.codec.policy import (
    Policy,
    generic_origin,
    library_part,
    look_up,
    module_of,
    not_allowed,
    not_found,
    not_sent,
    not_trusted,
)
from federation.errors import PolicyError, UnsafePayloadError

_PYTHON = sys.version_info[:2]


def needs_cloudpickle(kind: type) -> bool:
    reducer = cloudpickle.Pickler.dispatch_table.get(kind)
    return str(getattr(reducer, "__module__", "")).startswith("cloudpickle")


def reduce_definition(definition: Any) -> Any:
    """A class or a function."""
    module, name = module_of(definition), definition.__qualname__
    if (module, name) in BUILT_IN or module.startswith("federation.codec."):
        return NotImplemented
    if isinstance(definition, type) and (reduced := reduce_class(definition)) is not NotImplemented:
        return reduced
    if module != "__main__" and cloudpickle.Pickler(io.BytesIO()).reducer_override(definition) is NotImplemented:
        return NotImplemented
    if not _has_name(definition, module, name):
        return shipped, (module, name, False, _dumps(definition))
    code = None
    with suppress(Exception):  # The code has no consent, or uses a global that cannot go. The name can still serve.
        code = _dumps(definition)
    return shipped, (module, name, True, code)


def with_callable_class(reduced: Any) -> Any:
    """No pickle may call a class that arrives as data, such as `numpy.float32`. To be called, it goes by name."""
    if type(reduced) is tuple and reduced and isinstance(reduced[0], type) and _is_data(reduced[0]):
        return _ByName(reduced[0]), *reduced[1:]
    return reduced


@lru_cache(1024)
def _is_data(kind: type) -> bool:
    return generic_origin(kind) is kind and reduce_class(kind) is not NotImplemented


class _ByName(partial[Any]):
    def __reduce__(self) -> Any:
        return shipped, (module_of(self.func), self.func.__qualname__, True, None)


def reduce_opaque(obj: Any) -> Any:
    """An object that no entry in `serialization.allow` could make safe."""
    return shipped, (module_of(type(obj)), type(obj).__qualname__, False, _dumps(obj))


def shipped(module: str, name: str, has_name: bool, code: bytes | None) -> Any:
    """Stands for `receive` in a pickle, which the unpickler binds to the peer's policy."""
    raise LookupError(f"{module}.{name} can be received only under a policy")


def receive(policy: Policy, module: str, name: str, has_name: bool, code: bytes | None, /) -> Any:
    if type(module) is not str or type(name) is not str:
        raise TypeError("not a name")
    if not has_name and not policy.trust_code:
        raise not_trusted(module, name)
    if not (policy.trust_code or f"{module}.{name}" in policy.allow):  # A preset's names never come this way.
        if (checked := policy.check_for(module, name)) and module == "types":  # cloudpickle claims this module.
            return library_part(checked, checked.build)
        raise not_allowed(module, name)
    if has_name:
        with suppress(ImportError, AttributeError):
            ours = look_up(module, name)
            # Our class keeps `isinstance` and `==` working, but a function is sent for the sake of its code.
            if isinstance(ours, type) or f"{module}.{name}" in policy.allow:
                return ours
    if code is None:
        raise not_sent(module, name)
    if not policy.trust_code:
        raise not_found(module, name)
    return pickle.loads(code)


def build_code(python: tuple[int, int], *arguments: Any) -> CodeType:
    """Another version's bytecode would crash the interpreter, or do something else than it did there."""
    if python != _PYTHON:
        theirs, ours = ("{:d}.{:d}".format(*version) for version in (python, _PYTHON))
        raise UnsafePayloadError(
            f"the value holds code from Python {theirs}, which Python {ours} cannot run; use the same Python on both "
            "sides, or define the class or function here and add it to serialization.allow"
        )
    return CodeType(*arguments)


def _dumps(root: Any) -> bytes:
    contents, named = memo.get()[Contents], root if isinstance(root, type | FunctionType) else type(root)
    name = f"{module_of(named)}.{named.__qualname__}"
    is_code = not (root is named and module_of(root) in ("types", "builtins"))  # cloudpickle sends these by name.
    if is_code and not contents.ask().code:
        raise PolicyError(f"it holds the code of {name!r:.200}")
    pickler = _CodePickler(file := io.BytesIO(), 5)
    pickler.root, pickler.variables = root, []
    pickler.dump(root)
    if is_code:
        contents.code[name] = None
        contents.globals |= dict.fromkeys(pickler.variables)
    return file.getvalue()


class _CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes apart the data that code refers to as we do, since a library's own pickle of a slice may hold the whole."""

    root: Any
    variables: list[str]

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is CodeType:
            return build_code, (_PYTHON, *self.dispatch_table[CodeType](obj)[1])
        reducer = None if obj is self.root or isinstance(obj, type) else library_reducer(type(obj))
        if reducer is None or (reduced := reducer(obj)) is NotImplemented:
            reduced = super().reducer_override(obj)
            if type(obj) is FunctionType and reduced is not NotImplemented:
                self.variables += _variables_of(obj, used_globals=reduced[2][1]["__globals__"])
            elif isinstance(obj, type) and reduced is not NotImplemented:
                self.variables += _holding_data(vars(obj))
            return reduced
        build, arguments, *rest = reduced
        if build is shipped:
            return pickle.loads, arguments[-1:]
        contents = memo.get()[Contents]
        return (
            build,
            tuple(InBand(each, contents) if type(each) is pickle.PickleBuffer else each for each in arguments),
            *rest,
        )


def _variables_of(function: FunctionType, used_globals: dict[str, Any]) -> list[str]:
    """Its globals and its closure. Modules go by name, and the methods that `dataclass` makes hold only its own."""
    if function.__code__.co_qualname.startswith(("__create_fn__.", "_recursive_repr.", "recursive_repr.")):
        return []
    names = [name for name, value in used_globals.items() if not isinstance(value, ModuleType)]
    defaults = {name: each.default for name, each in signature(function, follow_wrapped=False).parameters.items()}
    names += [*function.__code__.co_freevars, *_holding_data(defaults)]
    return [name for name in names if not name.startswith("__")]


def _holding_data(attributes: Mapping[str, Any]) -> list[str]:
    """A class's attributes or a function's defaults, but for methods, plain numbers and Python's own notes."""
    return [
        name
        for name, value in attributes.items()
        if not (name.startswith(("__", "_abc_")) or callable(value) or hasattr(value, "__get__"))
        and not isinstance(value, int | float | None)
    ]


def _has_name(definition: Any, module: str, name: str) -> bool:
    try:
        return look_up(module, name) is definition
    except (ImportError, AttributeError):
        return False
