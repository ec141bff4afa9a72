"""How `fedbus run` finds the run that the same command left unfinished.

A session that it makes up ends in a digest of the folder and the command, so nothing else has to be stored.
"""

import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from federation.audit.log import last_finished_run
from federation.config import Config
from federation.errors import CorruptDataError
from federation.protocol.rows import Acquaintance, Contact, Row, Run, run_in
from federation.staging.area import folders_of_all_sessions, is_held, look_at, staging_folder
from federation.storage.disk import DISK


class Sessions:
    """Those that are made up for one folder and command."""

    def __init__(self, configs: Sequence[Config], folder: Path, command: Sequence[str]) -> None:
        self._configs, self._stem = configs, configs[0].session
        self._digest = hashlib.sha256(b"\0".join(map(os.fsencode, [str(folder.resolve()), *command]))).hexdigest()[:8]

    def make_up(self) -> str:
        """The time is for people, who will look for its audit log."""
        return f"{self._stem}-{time.strftime('%m%d-%H%M')}-{secrets.token_hex(4)}{self._digest}"

    def take_unfinished(self, held: ExitStack) -> str | None:
        """The newest in which nobody is running. No other `fedbus run` takes it until `held` is closed."""
        pattern = re.compile(rf"{re.escape(self._stem)}-\d{{4}}-\d{{4}}-[0-9a-f]{{8}}{self._digest}")
        ours = [run for run in self._unfinished() if pattern.fullmatch(run.session)]
        # An id begins with its time, and that of the lobby sorts before any.
        for session in dict.fromkeys(run.session for run in sorted(ours, key=lambda run: run.id, reverse=True)):
            folders = [staging_folder(replace(config, session=session)) for config in self._configs]
            if not any(map(is_held, folders)) and _claim(folders[0].with_suffix(".launch"), held):
                return session
        return None

    def _unfinished(self) -> Iterator[Run]:
        for config in self._configs:
            for rows in map(_rows_in, folders_of_all_sessions(config)):
                if not run_in(rows)[1]:
                    yield from (row for row in rows if isinstance(row, Run) and row.is_resumable)


def run_to_go_on_with(configs: Sequence[Config]) -> tuple[Run | None, set[str]]:
    """With the parties that have finished it. If they were started, they would wait for the next run."""
    rows = {str(config.party): _rows_in(staging_folder(config)) for config in configs}
    stored = {party: run_in(own) for party, own in rows.items()}
    unfinished = {party: run for party, (run, is_finished) in stored.items() if run and not is_finished}
    for run in sorted((run for run in unfinished.values() if run.is_resumable), key=lambda run: run.id, reverse=True):
        within = {party for party, own in unfinished.items() if own.id == run.id}
        finished = {str(config.party) for config in configs if last_finished_run(config, DISK) == run.id}
        finished |= {party for party, (own, is_finished) in stored.items() if own and own.id == run.id and is_finished}
        # A party may keep no log.
        contacts = (row for party in within for row in rows[party] if isinstance(row, Contact))
        finished |= {row.peer for row in contacts if row.acquaintance is Acquaintance.CLOSED}
        if run.leader in within | finished:  # Otherwise it is going to begin another.
            return run, finished - within
    return None, set()


def _rows_in(folder: Path) -> list[Row]:
    with suppress(CorruptDataError, OSError):  # A party that needs it will say what is wrong.
        return look_at(folder) or []
    return []


def _claim(path: Path, held: ExitStack) -> bool:
    """The parties' own locks come too late, since a script may take long to get to `join`."""
    DISK.make_folder(str(path.parent))
    try:
        held.callback(DISK.lock(str(path)))
    except BlockingIOError:
        return False
    held.callback(path.unlink, missing_ok=True)
    return True
