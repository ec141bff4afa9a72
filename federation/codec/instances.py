"""Instances of users' classes. Their state is set by a call that we can check, in place of the BUILD opcode."""

import copyreg
import sys
from enum import Enum
from typing import Any

from federation.codec.policy import Policy, generic_origin, library_part, module_of, not_allowed
from federation.errors import UnsafePayloadError


def reduce_instance(obj: Any) -> Any:
    registered = copyreg.dispatch_table.get(type(obj))
    reduced = registered(obj) if registered else obj.__reduce_ex__(5)
    if isinstance(reduced, tuple) and 3 <= len(reduced) < 6 and reduced[2] is not None:
        return (*reduced, None, None)[:5] + (set_state,)  # noqa: RUF005
    return reduced


def unnamed_class(obj: Any, reduced: Any) -> str | None:
    """The class of an object that a function makes, and whose state is then set. Its pickle need not name it."""
    if type(reduced) is not tuple or reduced[-1] is not set_state:
        return None
    if reduced[0] is (kind := type(obj)) or (reduced[1] and reduced[1][0] is kind):
        return None
    return f"{module_of(kind := generic_origin(kind))}.{kind.__qualname__}"


def reduce_member(member: Enum) -> Any:
    """Some versions of Python would pickle it as a call of `getattr`, which nobody should allow."""
    return type(member), (member._value_,)


def set_state(obj: Any, state: Any) -> None:
    """What BUILD does. A peer that names this gets `set_allowed_state`."""
    if hasattr(obj, "__setstate__"):
        obj.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        own = obj.__dict__
        for name, value in attributes.items():
            own[sys.intern(name) if type(name) is str else name] = value
    if slots:
        for name, value in slots.items():
            setattr(obj, name, value)


def set_allowed_state(policy: Policy, obj: Any, state: Any, /) -> None:
    if not policy.trust_code:
        if isinstance(obj, (type, Enum)):
            raise UnsafePayloadError("the value tries to change a class or an enum's member")
        name = module_of(kind := generic_origin(type(obj))), kind.__qualname__
        if not policy.permits(*name):
            if not ((checked := policy.check_for(*name)) and checked.set_state):
                raise not_allowed(*name)
            library_part(checked, checked.set_state)(obj, state)
            return
    set_state(obj, state)
