"""Reads a pickle, importing nothing that the allow-list or the policy does not name."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from itertools import repeat
from typing import Any

from federation.codec import instances, shipping
from federation.codec.allowlist import BUILT_IN, CHECKED, CLASSES, CONTAINERS, REHEARSED, Name
from federation.codec.opcodes import PickleFile, check_opcodes
from federation.codec.policy import Policy, library_part, look_up, not_allowed, not_found, not_installed
from federation.errors import CorruptDataError, LimitError, UnsafePayloadError, raise_if_shortage

_BOUND_TO_POLICY: dict[Name, Callable[..., Any]] = {
    (instances.__name__, instances.set_state.__name__): instances.set_allowed_state,
    (shipping.__name__, shipping.shipped.__name__): shipping.receive,
}

_look_up_built_in = cache(look_up)


def read_object(
    data: memoryview,
    buffers: Sequence[memoryview],
    policy: Policy,
    provided: Mapping[tuple[str, str], Any] | None = None,
) -> Any:
    """`provided` gives our own objects for some of the names in the pickle. The `buffers` are used up."""
    cuts = [] if policy.trust_code else check_opcodes(data)
    unpickler = _Unpickler(PickleFile(data, cuts), buffers=buffers, fix_imports=False)
    unpickler.policy, unpickler.provided = policy, provided or {}
    unpickler.unrehearsed = None if policy.trust_code else (data, cuts)
    try:
        return unpickler.load()
    except (UnsafePayloadError, CorruptDataError, LimitError):
        raise
    except Exception as error:  # A pickle can make any constructor fail, and the text may quote the payload.
        raise_if_shortage(error)
        raise CorruptDataError(f"the value cannot be unpickled: {type(error).__name__}") from None


class _Unpickler(pickle.Unpickler):
    policy: Policy
    provided: Mapping[Name, Any]
    unrehearsed: tuple[memoryview, list[int]] | None

    def find_class(self, module: str, name: str) -> Any:
        pair = module, name
        if pair in self.provided:
            return self.provided[pair]
        if pair in _BOUND_TO_POLICY:
            return partial(_BOUND_TO_POLICY[pair], self.policy)
        is_known = pair in BUILT_IN
        is_listed = is_known or self.policy.trust_code or f"{module}.{name}" in self.policy.allow
        if (pair in REHEARSED or not is_listed) and self.unrehearsed is not None:
            self._rehearse(module, name)
        try:
            if is_known:
                return _look_up_built_in(module, name)
            if self.policy.permits(module, name):
                return super().find_class(module, name) if self.policy.trust_code else look_up(module, name)
            if (checked := self.policy.check_for(module, name)) and checked.build:
                return library_part(checked, checked.build)
        except (ImportError, AttributeError) as error:
            raise_if_shortage(error)
            is_ours = is_known or f"{module}.{name}" in CHECKED
            if is_ours and isinstance(error, ModuleNotFoundError) and error.name:
                raise not_installed(error.name.partition(".")[0]) from None
            raise not_found(module, name) from None
        raise not_allowed(module, name)

    def _rehearse(self, module: str, name: str) -> None:
        """Unless the name is about to be refused anyway."""
        if (module, name) in REHEARSED or self.policy.check_for(module, name) or self.policy.permits(module, name):
            assert self.unrehearsed is not None
            _Rehearsal(PickleFile(*self.unrehearsed), buffers=repeat(b""), fix_imports=False).load()
            self.unrehearsed = None


class _Rehearsal(pickle.Unpickler):
    """Runs a pickle on stand-ins, and fails if it would change or call what a constructor has built.

    The opcodes that fill containers call `__setitem__`, `extend` or `add` on anything. On a frame or a tensor
    that is a library's code, run with a peer's arguments after our checks; with a slice, it can double a list.
    """

    def find_class(self, module: str, name: str) -> Any:
        if module == shipping.__name__ or (module, name) in CLASSES:
            return _class_stand_in
        if ((module, name) in BUILT_IN and (module, name) not in CONTAINERS) or f"{module}.{name}" in CHECKED:
            return _Finished
        return _Fillable


class _Finished:
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass


class _Fillable(_Finished):
    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def extend(self, items: Any) -> None:
        pass


def _class_stand_in(*arguments: Any) -> type:
    return _Fillable
