"""The checks that need no broker."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec

from federation.cli.checks.check import Check, Outcome
from federation.cli.text import size
from federation.codec.policy import look_up, module_of
from federation.codec.presets import PRESETS
from federation.codec.risks import risk_of
from federation.config import Config
from federation.errors import KEYS_ADVICE

_LEAST_FREE_BYTES = 16 << 20


def check_key_file(config: Config) -> Check:
    """Call it once the key has loaded."""
    if config.private_key is None:
        detail = "there are none, so the broker can read and forge messages"
        if config.is_exposed and not config.unsealed:
            return Check("keys", Outcome.FAILED, detail, KEYS_ADVICE)
        return Check("keys", Outcome.WARNING, detail, "give each party a key from `fedbus keygen`")
    if (mode := config.private_key.stat().st_mode & 0o777) & 0o077:
        detail = f"{config.private_key} is open to other users (mode {mode:o})"
        return Check("keys", Outcome.FAILED, detail, f"chmod 600 {shlex.quote(str(config.private_key))}")
    return Check(
        "keys", Outcome.OK, f"our private key matches the public_key of {config.party}, and only we can read it"
    )


def check_allowed(config: Config) -> Iterator[Check]:
    names = config.serialization.allow
    faults = [fault for name in names if (fault := _fault_of(name))]
    for detail, advice in faults:
        yield Check("allow", Outcome.WARNING, detail, advice)
    if names and not faults:
        yield Check("allow", Outcome.OK, "no entry is missing here, or known to give away everything")


def _fault_of(name: str) -> tuple[str, str] | None:
    """What is wrong with an entry of `serialization.allow`, and how to mend it."""
    if risk := risk_of(name):
        return f"with {name}, any peer can {risk}", "remove it; put a peer that needs it in trust_code_from"
    if name in PRESETS:
        package = name.removeprefix("preset:")
        return None if find_spec(package) else (f"{name} needs {package}, which is not installed", "install it")
    if name.startswith("__main__."):  # Only the job's own script can have it.
        return None
    parts = name.split(".")
    for cut in range(len(parts) - 1, 0, -1):
        try:
            found = look_up(".".join(parts[:cut]), ".".join(parts[cut:]))
        except Exception:  # Importing runs a module's code.
            continue
        real = f"{module_of(found)}.{found.__qualname__}" if isinstance(found, type) else name
        return None if real == name else (f"{name} travels under the name {real}", f"write {real} instead")
    return f"{name} cannot be imported here", "correct its spelling, or set PYTHONPATH as the job has it"


def check_staging(config: Config) -> Check:
    staging, limit = config.state_dir / "staging", config.staging.limit
    existing = next(folder for folder in [staging, *staging.parents] if os.path.lexists(folder))
    try:
        tempfile.TemporaryFile(dir=existing).close()
        free = shutil.disk_usage(existing).free
    except OSError as error:
        advice = "let this user write there, or move state_dir"
        return Check("staging", Outcome.FAILED, f"cannot write in {existing}: {error.strerror}", advice)
    detail = f"{config.state_dir} has {size(free)} free, and staging.limit is {size(limit)}"
    if free < _LEAST_FREE_BYTES:
        return Check("staging", Outcome.FAILED, detail, "free some space, or move state_dir")
    if free < limit:
        return Check("staging", Outcome.WARNING, detail, "lower staging.limit, or move state_dir to a larger disk")
    return Check("staging", Outcome.OK, detail)
