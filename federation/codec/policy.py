"""What one peer may make us build, beyond data."""

import importlib
import re
from collections.abc import Callable
from typing import Any

import msgspec

from federation.codec.allowlist import CHECKED, Checked
from federation.codec.presets import PRESETS, names_in
from federation.errors import CorruptDataError, FederationError, UnsafePayloadError

_MAX_NAME_CHARS = 200
_TYPE_ARGUMENTS = re.compile(r"(?<=\w)\[[\w\[\]., |'~-]*\]_*\Z")


def _ignore(error: FederationError) -> None:
    """Unlike a lambda, it can be pickled along with a table."""


class Policy(msgspec.Struct, frozen=True):
    allow: frozenset[str] = frozenset()
    trust_code: bool = False
    on_error: Callable[[FederationError], None] = _ignore
    """Sees each decoding error before it is raised, a table's late ones too."""

    def permits(self, module: str, name: str) -> bool:
        return self.trust_code or f"{module}.{name}" in self.allow or self.has_in_preset(module, name)

    def has_in_preset(self, module: str, name: str) -> bool:
        return any(preset in self.allow and f"{module}.{name}" in names_in(preset) for preset in PRESETS)

    def check_for(self, module: str, name: str) -> Checked | None:
        """The way in for a name that is not permitted as it is."""
        checked = CHECKED.get(f"{module}.{name}")
        return checked if checked and (not checked.preset or checked.preset in self.allow) else None


def library_part(checked: Checked, name: str) -> Any:
    return getattr(importlib.import_module(f"federation.codec.libraries.{checked.library}"), name)


def module_of(definition: Any) -> str:
    """A process started by `spawn` runs the script as `__mp_main__`, and keeps it as `__main__` too."""
    module = str(definition.__module__)
    return "__main__" if module == "__mp_main__" else module


def generic_origin(kind: type) -> type:
    """`Reply` for pydantic's `Reply[int]`, which is allowed along with it. Any other class is its own."""
    origin: type = vars(kind).get("__pydantic_generic_metadata__", {}).get("origin") or kind
    return origin


def look_up(module: str, name: str) -> Any:
    found: Any = importlib.import_module(module)
    *outer_classes, last = name.split(".")
    for part in outer_classes:
        found = getattr(found, part)
        if not isinstance(found, type):  # Or `a.b.C` could also be read as the attribute `b.C` of the module `a`.
            raise AttributeError(part)
    return getattr(found, last)


def not_allowed(module: str, name: str) -> FederationError:
    if not can_be_listed(f"{module}.{name}"):
        return not_trusted(module, name)
    advice = "add it to serialization.allow, or the peer to serialization.trust_code_from"
    return _refusal(module, name, f"is not allowed; {advice}", can_be_allowed=True)


def not_trusted(module: str, name: str) -> FederationError:
    return _refusal(
        module, name, "can only travel as code; add the peer to serialization.trust_code_from", can_be_allowed=True
    )


def not_sent(module: str, name: str) -> FederationError:
    advice = (
        "define it here, and add it to serialization.allow. Or the sender, if it is in our trust_code_from, must name "
        "every receiver of the value in its serialization.send_code_to, or in an egress rule with `code: true`. The "
        "globals that the code uses must be fit to send too, which for some takes as_is=True"
    )
    return _refusal(module, name, f"came without its code; {advice}")


def not_found(module: str, name: str) -> FederationError:
    return _refusal(module, name, "cannot be imported here")


def not_installed(library: str) -> FederationError:
    return UnsafePayloadError(f"the value needs {library}, which is not installed here")


def can_be_listed(name: str) -> bool:
    """Not one with type arguments, nor the function that applies any such arguments, which may evaluate a string."""
    return "[" not in name and name != "_operator.getitem"


def is_printable_name(name: str) -> bool:
    """A peer chose it, and it ends up in logs."""
    if len(name) > _MAX_NAME_CHARS:
        return False
    return all(part.strip("<>").isidentifier() for part in _TYPE_ARGUMENTS.sub("", name).split("."))


def _refusal(module: str, name: str, problem: str, can_be_allowed: bool = False) -> FederationError:
    full_name = f"{module}.{name}"[:_MAX_NAME_CHARS]
    if not is_printable_name(full_name.rstrip(".")):
        return CorruptDataError("the value holds a class whose name is malformed")
    error = UnsafePayloadError(f"the value holds {full_name}, which {problem}")
    error._refused = full_name if can_be_allowed else None
    return error
