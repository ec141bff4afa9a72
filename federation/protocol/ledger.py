"""Gathers rows, audit notes and removals into commits, holds back what depends on them, and asks for syncs."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from federation.errors import CorruptDataError, FederationError
from federation.protocol.clock import Clock
from federation.protocol.effects import Chore, Commit, Emit, Log, Wake
from federation.protocol.notes import Note
from federation.protocol.rows import History, Index, Key, Received, Row, StoredSlice

_Found = TypeVar("_Found", bound=Row)
SOON_SECONDS, LATEST_SECONDS = 0.05, 1.0
"""Within which a sync follows a commit: if a receipt or a removal waits for it, and otherwise."""


class Ledger:
    def __init__(self, history: History, clock: Clock, emit: Emit, process: int, on_sync_due: Wake) -> None:
        self._history, self._clock, self._emit, self.process = history, clock, emit, process
        self.sync_due_at, self._on_sync_due = math.inf, on_sync_due
        self.chores: list[tuple[Chore, StoredSlice | Received]] = []
        """Those whose commits are done, and which wait for a sync."""
        self.leaving = self.leaving_outbox = 0
        """The bytes of the received values, and of the outbox's slices, whose files are about to go."""
        self.is_committed = True
        """Whether all that was asked for so far is written."""
        self.faults: dict[str, tuple[FederationError, float]] = {}
        """Of the disk, by the work that fails, with the time of its first failure."""
        self._pending = Commit([], {}, {}, [])
        self._actions: list[Callable[[], None]] = []
        self._writing: tuple[Commit, list[Callable[[], None]]] | None = None
        self._unhurried: list[tuple[float, Note]] = []
        self._unwritten: dict[Key, Row] = {}
        """Finished rows that the history has yet to get."""

    def put(self, row: Row, body: bytes | None = None) -> None:
        """For a live row."""
        self._pending.rows[key := row.key], self.is_committed = row, False
        if body is not None:
            self._pending.bodies[key] = body

    def finish(self, row: Row) -> None:
        """For one that is only ever looked up from now on."""
        self._pending.rows[key := row.key], self.is_committed = row, False
        self._pending.bodies.pop(key, None)
        for name in row.names():
            self._unwritten[name] = row

    def drop(self, row: Row) -> None:
        self._pending.rows[row.key], self.is_committed = None, False

    def find(self, index: Index[_Found], key: Key) -> _Found | None:
        """A finished row."""
        row = self._unwritten.get(name := (index.prefix, *key)) or self._history.find(name)
        return row if isinstance(row, index.kind) else None

    def remove_unrecorded(self, stored: StoredSlice) -> None:
        self._pending.removals.append(stored)
        self.is_committed = False

    def dispose(self, row: StoredSlice | Received, chore: Chore = Chore.REMOVE) -> None:
        """Of its file, once the next commit is synced."""
        self._actions.append(partial(self._add_chore, chore, row))
        self.is_committed = False
        self._count(chore, row, 1)

    def note(self, note: Note, then: Callable[[], None] | None = None) -> None:
        if self._unhurried:
            self.hurry_notes()
        self._pending.audit.append((self._clock.now, note))
        self.is_committed = False
        if then:
            self._actions.append(then)

    def note_soon(self, note: Note) -> None:
        """For one on which nothing depends. It goes with the next, or at the next tick."""
        self._unhurried.append((self._clock.now, note))

    def hurry_notes(self) -> None:
        if self._unhurried:
            self._pending.audit.extend(self._unhurried)
            self._unhurried, self.is_committed = [], False

    def log(self, text: str, level: int = logging.WARNING) -> None:
        self._emit(Log(level, text))

    def then(self, action: Callable[[], None]) -> None:
        """Run `action`, which asks for nothing, once all that was asked for so far is written."""
        if self.is_committed:
            action()
        else:
            self._actions.append(action)

    def take(self) -> Commit:
        if self._writing:  # Its driver was interrupted.
            self.on_failed(None)
        commit = self._pending
        self._writing, self._pending, self._actions = (commit, self._actions), Commit([], {}, {}, []), []
        return commit

    def on_committed(self) -> None:
        assert self._writing is not None
        actions, later, self._writing = self._writing[1], self._pending, None
        self.faults.pop("commit", None)
        if self._unwritten:
            self._unwritten = {name: row for row in later.rows.values() if row for name in row.names()}
        for action in actions:
            action()
        self.is_committed = not (later.audit or later.rows or later.removals or self._actions)
        if self.sync_due_at == math.inf:
            self.sync_within(LATEST_SECONDS)

    def on_failed(self, error: FederationError | None) -> None:
        assert self._writing is not None
        (failed, actions), later = self._writing, self._pending
        rows, bodies = failed.rows | later.rows, failed.bodies | later.bodies
        self._pending = Commit(failed.audit + later.audit, rows, bodies, failed.removals + later.removals)
        self._actions, self._writing, self.is_committed = actions + self._actions, None, False
        if error:
            self.note_fault("commit", error)

    def sync_within(self, seconds: float) -> None:
        if self._clock.now + seconds < self.sync_due_at:
            self.sync_due_at = self._clock.now + seconds
            self._emit(self._on_sync_due)

    def take_chores(self) -> list[tuple[Chore, StoredSlice | Received]]:
        """A sync begins."""
        self.sync_due_at = math.inf
        return list(self.chores)

    def on_synced(self, chores: int) -> None:
        for chore, row in self.chores[:chores]:
            self._count(chore, row, -1)
        del self.chores[:chores]
        self.faults.pop("sync", None)

    def on_sync_failed(self, error: FederationError) -> None:
        self.note_fault("sync", error)
        self.sync_within(4 * SOON_SECONDS)

    def note_fault(self, work: str, error: FederationError) -> None:
        if work not in self.faults:
            self.log(f"{error}; trying again")
        self.faults[work] = error, self.faults.get(work, (error, self._clock.now))[1]

    def clear_fault(self, work: str) -> None:
        self.faults.pop(work, None)

    def is_hopeless(self, error: FederationError, since: float) -> bool:
        """A full or busy disk may recover, but what is missing or damaged stays so."""
        return isinstance(error, CorruptDataError) or self._clock.now - since > self._clock.patience

    def _count(self, chore: Chore, row: StoredSlice | Received, sign: int) -> None:
        if isinstance(row, Received):
            self.leaving += sign * row.space
        elif chore is not Chore.REMOVE_BASE:
            self.leaving_outbox += sign * row.length

    def _add_chore(self, chore: Chore, row: StoredSlice | Received) -> None:
        self.chores.append((chore, row))
        self.sync_within(SOON_SECONDS)
