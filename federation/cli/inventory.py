"""A party's sessions and runs as `sessions` lists them, and how `clean` finds them by what was listed."""

import difflib
import shlex
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from federation.audit.entries import decode_entry
from federation.audit.runs import run_name
from federation.cli.failures import Failure
from federation.config import Config
from federation.errors import CorruptDataError
from federation.protocol.rows import Process, run_in
from federation.runtime.sessions import Stored, bytes_in, stored_sessions
from federation.staging.area import audit_file, is_held, look_at
from federation.staging.journal import JOURNAL
from federation.staging.migration import LEDGER, version_of
from federation.storage.appending import read_intact
from federation.storage.disk import DISK
from federation.storage.store import Store


class Session:
    """Journals and logs can be long, so each is read only when it is needed."""

    def __init__(self, stored: Stored) -> None:
        self.folder, self.name, self.log = stored.folder, stored.session, audit_file(stored.folder)
        self.is_staged = self.folder.exists()

    @property
    def handle(self) -> str:
        """Its name, unless that is unknown, cannot be typed, or could pass for an option."""
        is_usable = self.name and self.name.isprintable() and not self.name.startswith("--")
        return self.name if self.name and is_usable else self.folder.name

    @cached_property
    def size(self) -> int:
        return bytes_in(self.folder)

    @cached_property
    def active_at(self) -> datetime:
        times = []
        for path in self.folder / JOURNAL, self.folder / LEDGER, self.folder / f"{LEDGER}-wal", self.log:
            with suppress(OSError):
                times.append(path.stat().st_mtime)
        with suppress(OSError):
            times = times or [self.folder.stat().st_mtime]
        return datetime.fromtimestamp(int(max(times, default=0)), UTC)

    @property
    def state(self) -> str:
        return self._stored[0]

    @cached_property
    def run(self) -> str | None:
        """The one whose state the folder holds."""
        if self.state == "damaged" and self._logged_runs:
            last, (state, _) = list(self._logged_runs.items())[-1]
            return None if state == "finished" else last
        return self._stored[1]

    @property
    def earlier_runs(self) -> dict[str, tuple[str, datetime]]:
        """Those of which only audit records are left."""
        return {run: facts for run, facts in self._logged_runs.items() if run != self.run}

    @cached_property
    def _logged_runs(self) -> dict[str, tuple[str, datetime]]:
        """Oldest first, each with how it ended and when it was last logged."""
        runs: dict[str, tuple[str, datetime]] = {}
        run = None
        with suppress(OSError, CorruptDataError):  # `fedbus audit verify` reports these.
            for _, record in read_intact(DISK, str(self.log)):
                if b'"connect"' in record or b'"close"' in record:
                    entry = decode_entry(record)
                    if run := entry.run if entry.kind == "connect" else run:
                        runs[run] = "finished" if entry.finished else "given up", entry.time
        return runs

    @cached_property
    def _stored(self) -> tuple[str, str | None]:
        if not self.is_staged:
            return "log only", None
        is_running = False
        try:
            is_running = is_held(self.folder)
            # The first release knew no runs, and merely opening its ledger may change the folder's size.
            rows = [] if version_of(Store(str(self.folder))) == 1 else look_at(self.folder) or []
        except (CorruptDataError, OSError):
            return "running" if is_running else "damaged", None
        run, has_ended_well = run_in(rows)
        if run:
            return "running" if is_running else "finished" if has_ended_well else "unfinished", run.id
        is_closed = any(isinstance(row, Process) and row.is_closed for row in rows)
        return "running" if is_running else "closed" if is_closed else "stopped", None


def list_sessions(config: Config) -> list[Session]:
    """The newest last."""
    return sorted(map(Session, stored_sessions(config, with_logs=True)), key=lambda each: each.active_at)


def find(sessions: Sequence[Session], word: str) -> tuple[Session, str | None]:
    """With the run, if the word names one. Only a whole name counts, since what is found is going to be removed."""
    found: list[tuple[Session, str | None]] = [
        (each, None) for each in sessions if word in (each.name, each.folder.name)
    ]
    found = found or [(each, None) for each in sessions if word == shlex.quote(each.handle)]
    found += [(each, word) for each in sessions if word == each.run]
    found = found or [(each, word) for each in sessions if word in each.earlier_runs]
    if len(found) > 1:
        folders = " or ".join(each.folder.name for each, _ in found)
        raise Failure(f"nothing was removed, since {word!r:.80} has several meanings; give {folders}")
    if not found:
        raise Failure(f"nothing was removed, since there is no session or run {word!r:.80}; {advice(sessions, word)}")
    return found[0]


def advice(sessions: Sequence[Session], word: str) -> str:
    known = [*(each.handle for each in sessions), *(run_name(each.run) for each in sessions if each.run)]
    alike = difflib.get_close_matches(word, known, 1)
    return "".join(f"did you mean {shlex.quote(each)}? " for each in alike) + "`fedbus sessions` lists them"
