"""What the parts of the core share: the time, and the effects that they have asked for so far."""

import logging
from collections.abc import Callable
from typing import Any

from federation.config import Config
from federation.errors import CorruptDataError, FederationError
from federation.protocol.effects import AuditKind, AuditNote, Commit
from federation.protocol.rows import History, Key, Row
from federation.wire.frames import Buffer, Feature
from federation.wire.keyring import Succession

NEVER = float("-inf")
GRACE_SECONDS = 1.0
"""How long bad news must stand. A backlog may hold the restart or the new send that undoes it."""
UNLOGGED_BYTES = 4 << 20
"""A value that ends within this size needs no audit record of its beginning."""


class Context:
    def __init__(
        self, config: Config, history: History, incarnation: bytes, run: int, now: float, wall_clock: float
    ) -> None:
        self.config, self.incarnation, self.run = config, incarnation, run
        self.me = str(config.party)
        self.now = self.began = now
        self._epoch = wall_clock - now
        self.own_successions: list[Succession] = []
        timeouts = config.timeouts
        self.ping_interval = min(10.0, timeouts.peer / 5, timeouts.join / 5, timeouts.broker / 8)
        self.patience = timeouts.peer / 2
        """How long the disk may fail, or be too full for a value."""
        self.features = int(~Feature(0) if config.compress else ~Feature.PATCH)
        """Those that we announce."""
        self.pending = Commit()
        self.woken: list[Callable[[], None]] = []
        self.logs: list[tuple[int, str]] = []
        self.urgent: dict[str, None] = {}
        """The peers that are due control frames, in turn."""
        self.ready: dict[str, None] = {}
        """The peers that may have parcels to send, in turn."""
        self.made_at = self.batching_until = NEVER
        """Small values that are sent in quick succession wait for a moment, to share a message."""
        self.disk_faults: dict[str, tuple[FederationError, float]] = {}
        """By the work that fails, with the time of its first failure."""
        self._history = history
        self._unhurried: list[AuditNote] = []
        self._writing: Commit | None = None
        self._unwritten: dict[Key, Row] = {}
        """Finished rows that the history has yet to get."""

    def date(self) -> int:
        """By the wall clock, for what must outlast this process."""
        return int(self._epoch + self.now)

    def put(self, row: Row, body: Buffer | None = None) -> None:
        self.pending.rows[key := row.key()] = row
        if body is not None:
            self.pending.bodies[key] = body
        for name in row.names():
            self._unwritten[name] = row

    def drop(self, row: Row) -> None:
        self.pending.rows[row.key()] = None

    def find(self, *name: str | bytes) -> Any:
        return self._unwritten.get(name) or self._history.find(name)

    def audit(self, kind: AuditKind, **facts: Any) -> None:
        if self._unhurried:
            self.hurry_audit()
        self.pending.audit.append((kind, self.now, facts))

    def audit_soon(self, kind: AuditKind, **facts: Any) -> None:
        """For a record on which nothing depends. It goes with the next one, or at the next tick."""
        self._unhurried.append((kind, self.now, facts))

    def hurry_audit(self) -> None:
        self.pending.audit += self._unhurried
        self._unhurried = []

    def warn(self, text: str) -> None:
        self.logs.append((logging.WARNING, text))

    def end_batching(self) -> None:
        self.made_at = self.batching_until = NEVER

    def is_committed(self) -> bool:
        return self._writing is None and self.pending.is_empty()

    def then(self, action: Callable[[], None]) -> None:
        """Run `action` once all that was asked for so far is on disk."""
        if self.is_committed():
            action()
        else:
            self.pending.then.append(action)

    def take_commit(self) -> Commit | None:
        if self._writing:  # Its driver was interrupted.
            self.on_commit_failed(self._writing, None)
        if self.pending.is_empty():
            return None
        self._writing, self.pending = self.pending, Commit()
        return self._writing

    def on_committed(self, commit: Commit) -> None:
        self._writing = None
        self.disk_faults.pop("commit", None)
        if self._unwritten:
            self._unwritten = {name: row for row in self.pending.rows.values() if row for name in row.names()}
        for action in commit.then:
            action()

    def on_commit_failed(self, commit: Commit, error: FederationError | None) -> None:
        later, self.pending, self._writing = self.pending, commit, None
        commit.audit += later.audit
        commit.rows |= later.rows
        commit.bodies |= later.bodies
        commit.removals += later.removals
        commit.to_keep += later.to_keep
        commit.unkept += later.unkept
        commit.then += later.then
        if error:
            self.note_disk_fault("commit", error)

    def note_disk_fault(self, work: str, error: FederationError) -> None:
        if work not in self.disk_faults:
            self.warn(f"{error}; trying again")
        self.disk_faults[work] = error, self.disk_faults.get(work, (error, self.now))[1]

    def is_hopeless(self, error: FederationError, since: float) -> bool:
        """A full or busy disk may recover, but what is missing or damaged stays so."""
        return isinstance(error, CorruptDataError) or self.now - since > self.patience
