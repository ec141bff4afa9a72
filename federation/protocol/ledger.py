"""Gathers rows, audit notes and removals into commits, and holds back what depends on them."""

import logging
from collections.abc import Callable, Iterable
from typing import TypeVar

from federation.errors import CorruptDataError, FederationError
from federation.protocol.clock import Clock
from federation.protocol.effects import Commit, Emit, Log
from federation.protocol.notes import Note
from federation.protocol.rows import History, Index, Key, Received, Row, StoredSlice

_Found = TypeVar("_Found", bound=Row)


class Ledger:
    def __init__(self, history: History, clock: Clock, emit: Emit, run: int) -> None:
        self._history, self._clock, self._emit, self.run = history, clock, emit, run
        self.is_committed = True
        """Whether all that was asked for so far is on disk."""
        self.faults: dict[str, tuple[FederationError, float]] = {}
        """Of the disk, by the work that fails, with the time of its first failure."""
        self._pending = Commit([], {}, {}, [], [], [])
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

    def remove_file(self, row: StoredSlice | Received) -> None:
        self._pending.removals.append(row)
        self.is_committed = False

    def keep_file(self, stored: StoredSlice) -> None:
        self._pending.to_keep.append(stored)
        self.is_committed = False

    def remove_kept(self, slices: Iterable[StoredSlice]) -> None:
        self._pending.unkept.extend(slices)
        self.is_committed = False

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
        """Run `action`, which asks for nothing, once all that was asked for so far is on disk."""
        if self.is_committed:
            action()
        else:
            self._actions.append(action)

    def take(self) -> Commit:
        if self._writing:  # Its driver was interrupted.
            self.on_failed(None)
        commit = self._pending
        self._writing, self._pending, self._actions = (commit, self._actions), Commit([], {}, {}, [], [], []), []
        return commit

    def on_committed(self) -> None:
        assert self._writing is not None
        actions, later, self._writing = self._writing[1], self._pending, None
        self.faults.pop("commit", None)
        if self._unwritten:
            self._unwritten = {name: row for row in later.rows.values() if row for name in row.names()}
        for action in actions:
            action()
        self.is_committed = not (
            later.audit or later.rows or later.removals or later.to_keep or later.unkept or self._actions
        )

    def on_failed(self, error: FederationError | None) -> None:
        assert self._writing is not None
        (failed, actions), later = self._writing, self._pending
        rows, bodies = failed.rows | later.rows, failed.bodies | later.bodies
        files = failed.removals + later.removals, failed.to_keep + later.to_keep, failed.unkept + later.unkept
        self._pending = Commit(failed.audit + later.audit, rows, bodies, *files)
        self._actions, self._writing, self.is_committed = actions + self._actions, None, False
        if error:
            self.note_fault("commit", error)

    def note_fault(self, work: str, error: FederationError) -> None:
        if work not in self.faults:
            self.log(f"{error}; trying again")
        self.faults[work] = error, self.faults.get(work, (error, self._clock.now))[1]

    def clear_fault(self, work: str) -> None:
        self.faults.pop(work, None)

    def is_hopeless(self, error: FederationError, since: float) -> bool:
        """A full or busy disk may recover, but what is missing or damaged stays so."""
        return isinstance(error, CorruptDataError) or self._clock.now - since > self._clock.patience
