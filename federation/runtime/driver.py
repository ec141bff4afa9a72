"""Gives the core one event at a time, and performs its commits and syncs."""

import math
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, TypeVarTuple

from federation.audit.log import AuditLog
from federation.config import Config
from federation.errors import FederationError
from federation.protocol import notes
from federation.protocol.clock import Clock
from federation.protocol.core import Core, Life
from federation.protocol.effects import Log, Wake
from federation.protocol.rows import Received, Run
from federation.runtime import log
from federation.runtime.system import System
from federation.staging.area import StagingArea
from federation.staging.journal import Snapshot
from federation.storage.disk import typed_errors
from federation.wire.keyring import Keyring

_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")
_INTERRUPTED = "another call was interrupted, and the connection was opened again; repeat this call"
_TIDYING_PAUSE_SECONDS, _ERASING_PAUSE_SECONDS = 5.0, 60.0


class Driver:
    def __init__(
        self,
        config: Config,
        system: System,
        area: StagingArea,
        audit: AuditLog,
        incarnation: bytes,
        keyring: Keyring | None,
        run: Run | None,
        is_same_process: bool,
        on_interrupted: Callable[[], None],
    ) -> None:
        self.config, self.keyring, self.system, self.area, self._audit = config, keyring, system, area, audit
        self.clock, self._emitted = Clock(config.timeouts, system.now(), system.wall_clock()), deque[Log | Wake]()
        with typed_errors(f"use {area.folder}"):
            own = incarnation, area.top.free_bytes()
        self.sync_signal, area.syncs.audit = system.signal(), audit.file
        outputs = self._emitted.append, self.sync_signal.set
        self.core = Core(config, self.clock, *outputs, area.journal, *own, is_same_process, run)
        self.run = run.id if run else ""
        self.syncing, self.committing, self.lock = system.lock(), system.lock(), system.lock()
        """They are taken in this order."""
        self.may_commit, self._tidies_at, self._erases_at = True, -math.inf, -math.inf
        self._unfetched: list[Received] = []
        """What the journal may show as fetched, by calls that have since failed along with the core."""
        self.is_interrupted, self._on_interrupted = False, on_interrupted
        self.fault = FederationError("the connection is closed")
        """Why the latest commit that failed did so."""

    def apply(self, event: Callable[[*_Arguments], _Result], *arguments: *_Arguments) -> _Result:
        try:
            with self.lock:
                self.clock.now = self.system.now()
                try:
                    return event(*arguments)
                except FederationError:
                    raise
                except BaseException as error:
                    if isinstance(error, Exception) and self.is_interrupted:
                        raise FederationError(_INTERRUPTED) from None
                    self.distrust_core(error)
                    raise
        finally:
            while self._emitted:
                try:
                    effect = self._emitted.popleft()
                except IndexError:  # Another thread took it.
                    break
                log.log(effect.level, "%s", effect.text) if isinstance(effect, Log) else effect()

    def distrust_core(self, error: BaseException) -> None:
        """An event stopped halfway. What is on disk is sound, so a new core can go on from it."""
        if self.may_commit:
            self.may_commit, self._unfetched = False, self.core.recorded_ahead()
        self.core.enter(Life.LEAVING)
        if isinstance(error, Exception):
            self.core.fail(error)
        elif not self.is_interrupted:
            self.is_interrupted = True
            self.core.fail(FederationError(_INTERRUPTED), is_logged=False)
            self._on_interrupted()

    def commit(self) -> bool:
        """True once all that the core has asked for so far is written. Threads that wait here share one append."""
        if self.may_commit and self.core.is_committed:
            return True
        with self.committing:
            if not self.may_commit:
                return False
            commit, log_file = self.apply(self.core.take_commit), self._audit.file
            try:
                if commit.audit:
                    self._audit.write(commit.audit, self.system.now())
                    commit.audit.clear()
                if commit.rows:
                    self.area.journal.append(commit.rows, commit.bodies, log_file.end if log_file else 0)
            except FederationError as error:
                self.fault = error
                self.apply(self.core.on_commit_failed, error)
                return False
            if commit.removals:
                self.area.values.remove(commit.removals)
            self.apply(self.core.on_committed)
            return True

    def sync(self, *, takes_all: bool = False, first: Callable[[], None] | None = None) -> bool:
        """True once the commits that have succeeded outlast a power cut. With `takes_all`, so do the newest slices.

        `first` is called at the very point up to which it syncs.
        """
        with self.syncing:
            with self.committing:
                self.commit()
                if not self.may_commit:
                    return False
                if first:
                    first()
                sync, point = self.apply(self.core.take_sync, takes_all), self.area.syncs.point()
            try:
                self.area.syncs.sync(point, sync.slices, is_whole=sync.is_whole)
            except FederationError as error:
                self.fault = error
                self.apply(self.core.on_sync_failed, error)
                return False
            self.area.values.dispose(sync.chores)
            self.apply(self.core.on_synced, sync)
            return True

    def look_for_deletion(self) -> None:
        self._audit.look_for_deletion()
        self.area.journal.look_for_deletion()

    def change_members(self, config: Config, keyring: Keyring | None) -> None:
        """Records it. If this raises, nothing has changed."""
        with self.committing:
            if not self.commit():
                raise self.fault
            self._audit.write_keys(notes.Keys(parties=list(map(str, config.everyone))), keyring, self.system.now())
        self.keyring = keyring

    def is_untidy(self) -> bool:
        return self.area.journal.is_untidy() or self._must_erase()

    def tidy(self) -> None:
        """For the thread that syncs, which Ctrl-C cannot interrupt."""
        if self._must_erase():
            self._erase()
        if (journal := self.area.journal).is_untidy() and self.system.now() >= self._tidies_at:
            try:
                with self.syncing, self.committing:
                    if self.may_commit:
                        journal.archive()
                if journal.is_stale():
                    self._compact()
            except FederationError:  # The next commit reports a disk that fails.
                self._tidies_at = self.system.now() + _TIDYING_PAUSE_SECONDS

    def close(self, has_ended_well: bool = False) -> FederationError | None:
        """The last commit. Returns why it failed, if it did."""
        if self.core.life() is Life.CLOSED:
            return None
        with suppress(FederationError):  # It was interrupted.
            self.apply(self.core.close, has_ended_well)
        self.look_for_deletion()
        try:
            if not self.may_commit:
                with self.syncing, self.committing, suppress(FederationError):
                    stored = {row.key for row in self.area.journal.rows()}
                    if rows := {row.key: row for row in self._unfetched if row.key in stored}:
                        self.area.journal.append(rows, {})
                    self._audit.write([(self.clock.now, notes.Close())], self.system.now())
                    self.area.syncs.sync(self.area.syncs.point(), is_whole=False)
            elif not (self.commit() and self.sync(takes_all=True)):
                return self.fault
            self._erase()
            return None
        finally:
            with self.syncing, self.committing:
                self.may_commit = False
                self._audit.close()

    def _must_erase(self) -> bool:
        is_due = self.config.staging.keep_for is not None and self.system.now() >= self._erases_at
        return is_due and self.area.journal.has_dropped_bodies()

    def _erase(self) -> None:
        """Small values that are no longer kept must not stay on in the journal's file."""
        try:
            if self.area.journal.has_dropped_bodies():
                self._erases_at = self.system.now() + _ERASING_PAUSE_SECONDS
                self._compact()
        except FederationError as error:
            log.warning("small values stay in the journal until we next close: %s", error)

    def _compact(self) -> None:
        """Commits wait for none of its syncs. Receipts do, since the new journal's end is not yet on the disk."""
        journal, snapshots = self.area.journal, list[Snapshot]()
        with self.syncing, typed_errors(f"compact {journal.log.path}"):
            if self.sync(takes_all=True, first=lambda: snapshots.append(journal.snapshot())):
                draft = self.area.syncs.draft(snapshots[0])
                with self.committing:
                    journal.adopt(draft, snapshots[0])
                self.sync(takes_all=True)
            elif self.may_commit:
                raise self.fault
