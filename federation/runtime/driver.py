"""Gives the core one event at a time, and performs its commits."""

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
from federation.protocol.rows import Received
from federation.runtime import log
from federation.runtime.system import System
from federation.staging.area import StagingArea
from federation.staging.disk import typed_errors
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
        is_same_run: bool,
        on_interrupted: Callable[[], None],
    ) -> None:
        self.config, self.system, self.area, self._audit = config, system, area, audit
        self.clock, self._emitted = Clock(config.timeouts, system.now(), system.wall_clock()), deque[Log | Wake]()
        with typed_errors(f"use {area.folder}"):
            own = incarnation, keyring.own_successions if keyring else [], area.top.free_bytes()
        self.core = Core(config, self.clock, self._emitted.append, area.journal, *own, is_same_run)
        self.lock, self.committing = system.lock(), system.lock()
        self._may_commit, self._tidies_at, self._erases_at = True, -math.inf, -math.inf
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
        if self._may_commit:
            self._may_commit, self._unfetched = False, self.core.recorded_ahead()
        self.core.enter(Life.LEAVING)
        if isinstance(error, Exception):
            self.core.fail(error)
        elif not self.is_interrupted:
            self.is_interrupted = True
            self.core.fail(FederationError(_INTERRUPTED), is_logged=False)
            self._on_interrupted()

    def commit(self) -> bool:
        """True once all that the core has asked for so far is on disk. Threads that wait here share one append."""
        if self._may_commit and self.core.is_committed:
            return True
        with self.committing:
            if not self._may_commit:
                return False
            commit = self.apply(self.core.take_commit)
            try:
                if commit.audit:
                    self._audit.write(commit.audit, self.system.now())
                    commit.audit.clear()
                if commit.rows:
                    self.area.journal.append(commit.rows, commit.bodies)
            except FederationError as error:
                self.fault = error
                self.apply(self.core.on_commit_failed, error)
                return False
            if commit.removals:
                self.area.values.remove(commit.removals)
            if commit.to_keep or commit.unkept:
                self.area.values.keep_as_bases(commit.to_keep, commit.unkept)
            self.apply(self.core.on_committed)
            return True

    def look_for_deletion(self) -> None:
        self._audit.look_for_deletion()
        self.area.journal.look_for_deletion()

    def reload(self, config: Config, keyring: Keyring | None) -> None:
        """Records it. If this raises, nothing has changed."""
        with self.committing:
            if not self.commit():
                raise self.fault
            self._audit.write_keys(notes.Keys(parties=list(map(str, config.everyone))), keyring, self.system.now())
        self.config = config

    def tidy(self) -> None:
        """For background threads, which Ctrl-C cannot interrupt."""
        if self.config.staging.keep_for is not None and self.system.now() >= self._erases_at:
            self._erase()
        if self.area.journal.is_untidy():
            with self.committing:
                if self._may_commit and self.system.now() >= self._tidies_at and self.area.journal.is_untidy():
                    try:
                        self.area.journal.tidy()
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
            if not self._may_commit:
                with self.committing, suppress(FederationError):
                    stored = {row.key for row in self.area.journal.rows()}
                    if rows := {row.key: row for row in self._unfetched if row.key in stored}:
                        self.area.journal.append(rows, {})
                    self._audit.write([(self.clock.now, notes.Close())], self.system.now())
            elif not self.commit():
                return self.fault
            self._erase()
            return None
        finally:
            with self.committing:
                self._may_commit = False
                self._audit.close()

    def _erase(self) -> None:
        """Small values that are no longer kept must not stay on in the journal's file."""
        self._erases_at = self.system.now() + _ERASING_PAUSE_SECONDS
        with self.committing:
            try:
                if self._may_commit and self.area.journal.has_dropped_bodies():
                    self.area.journal.tidy(erase=True)
            except FederationError as error:
                log.warning("small values stay in the journal until we next close: %s", error)
