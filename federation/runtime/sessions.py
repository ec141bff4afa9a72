"""Finds what a party has stored, in all its sessions.

A folder's name shortens the session and the party, and ends in their fingerprint. So it cannot give the session's name,
but it proves a name that is found elsewhere.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from federation.audit.entries import Entry, decode_entry
from federation.config import Config
from federation.errors import CorruptDataError
from federation.party import Party
from federation.protocol.rows import Run
from federation.staging.area import audit_file, folders_of_all_sessions, is_held, mark_of, staging_folder
from federation.staging.journal import read_rows
from federation.storage.appending import read_intact
from federation.storage.disk import DISK
from federation.wire.envelope import party_slug


class Stored(NamedTuple):
    folder: Path
    """It is gone if only the audit log is left."""
    session: str | None
    """None if nothing records it, as when an earlier release kept no log."""


def stored_sessions(config: Config, *, with_logs: bool = False) -> list[Stored]:
    """Those that have a staging folder. `with_logs` adds those that have only an audit log."""
    own, words = staging_folder(config), _words_of(config.party)
    folders = {folder for folder in own.parent.glob(f"*-{words}-*") if folder.is_dir()}
    logs = audit_file(own).parent.glob(f"*-{words}-*{audit_file(own).suffix}") if with_logs else ()
    found = []
    for folder in sorted(folders | {own.with_name(log.stem) for log in logs}):
        if (session := _session_of(config, folder)) or (folder in folders and _is_ours(config, folder)):
            found.append(Stored(folder, session))
    return found


def running_sessions(config: Config) -> list[str]:
    names = (_session_of(config, folder) for folder in folders_of_all_sessions(config) if is_held(folder))
    return list(filter(None, names))


def bytes_in(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):  # The job is at work.
                total += os.lstat(os.path.join(parent, name)).st_size
    return total


def _words_of(party: Party) -> str:
    return "-".join(party_slug("", party).split("-")[1:3])


def _session_of(config: Config, folder: Path) -> str | None:
    return next((name for name in _likely_names(config, folder) if party_slug(name, config.party) == folder.name), None)


def _likely_names(config: Config, folder: Path) -> Iterator[str]:
    yield config.session
    yield (word := folder.name.partition("-")[0])
    yield word.replace("_", "-")
    with suppress(OSError, UnicodeDecodeError):
        yield (folder / mark_of(config.party)).read_bytes().decode()
    if first := _first_entry(folder):
        yield first.session or ""
    with suppress(OSError, CorruptDataError):
        yield from (row.session for row in read_rows(DISK, str(folder)) if isinstance(row, Run))


def _is_ours(config: Config, folder: Path) -> bool:
    """For a folder whose session is unknown. The first release left no mark, and two parties' words can be alike."""
    if marks := [mark.name for mark in folder.glob("party-*")]:
        return mark_of(config.party) in marks
    if first := _first_entry(folder):
        return first.party == str(config.party)
    return all(_words_of(party) != _words_of(config.party) for party in config.everyone if party != config.party)


def _first_entry(folder: Path) -> Entry | None:
    with suppress(OSError, CorruptDataError):
        for _, record in read_intact(DISK, str(audit_file(folder))):
            return decode_entry(record)
    return None
