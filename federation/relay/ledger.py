"""The file in which a relay remembers what each party has waiting, so that a restart frees no quota."""

import os
from pathlib import Path

import msgspec

from federation.errors import ConfigError
from federation.relay.quota import Batch, Counts
from mq_backends.locks import FileLock

VERSION = 1


class _Version(msgspec.Struct):
    version: int


class Ledger(msgspec.Struct):
    version: int = VERSION
    ever_listed: list[str] = []
    batches: dict[str, list[Batch]] = {}
    """By sender."""
    counts: dict[str, Counts] = {}
    """By topic."""


def claim_ledger(folder: Path, number: int = 1) -> tuple[Path, FileLock]:
    """Relays on one machine may share the folder, and each takes the first that no other holds."""
    try:
        return folder / f"ledger-{number}.json", FileLock(folder / f"ledger-{number}.lock")
    except BlockingIOError:
        return claim_ledger(folder, number + 1)


def read_ledger(path: Path) -> Ledger:
    try:
        if msgspec.json.decode(content := path.read_bytes(), type=_Version).version > VERSION:
            raise ConfigError(f"{path} is from a later release; upgrade fedbus")
        return msgspec.json.decode(content, type=Ledger)
    except FileNotFoundError:
        return Ledger()
    except (msgspec.DecodeError, UnicodeError):
        raise ConfigError(f"{path} is damaged; it holds no message, so deleting it only resets the quotas") from None


def write_ledger(path: Path, content: bytes) -> None:
    with (draft := path.with_suffix(".draft")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
